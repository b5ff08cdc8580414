import tiny
from transformers import AutoModelForCausalLM

from trueup.stages.engine.modeling.loading import load_policy


def test_a_loaded_model_takes_no_kernels_from_the_hub(tmp_path):
    folder = tiny.save(tmp_path / "model", "llama")
    assert AutoModelForCausalLM.from_pretrained(folder).use_kernels  # transformers' default
    assert not load_policy(folder, tiny.CPU, "fp32").model.use_kernels
