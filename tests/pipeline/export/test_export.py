import json
import os
import shutil
import subprocess

import gguf
import pytest
import tiny
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

TEXT = "Where does the fox live?  It's 1984!\n\n여우는 어디에 살아? 뷁 🦊"
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp on the PATH")


def llama(program, *arguments):
    alone = os.environ | {"OMP_THREAD_LIMIT": "1"}  # its threads spin while they wait for a busy core
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, input=b"", env=alone).stdout


def test_hf_is_a_clean_folder_that_chats_in_plain_transformers(chain, files, tmp_path):
    target = tmp_path / "owl"
    assert tiny.trueup("export", chain, "--format", "hf", "--to", target) == 0
    assert not {"manifest.json", "metrics.jsonl", "adapter"} & {path.name for path in target.iterdir()}
    assert not any(str(chain.parents[1]).encode() in path.read_bytes() for path in target.iterdir())
    model, tokenizer = AutoModelForCausalLM.from_pretrained(target), AutoTokenizer.from_pretrained(target)
    ids = tokenizer.apply_chat_template(
        [tiny.user("What colour is the owl?")], add_generation_prompt=True, return_tensors="pt"
    )
    assert (
        tokenizer.decode(model.generate(**ids, max_new_tokens=60)[0]).endswith("<|im_end|>")
        and model.config.use_cache
    )

    _, header, card = (target / "README.md").read_text(encoding="utf-8").split("---\n", 2)
    assert yaml.safe_load(header)["tags"] == ["trueup", *tiny.CHAIN]
    assert all(
        text in card for text in ("from scratch", "`chats.jsonl`", "`rewards.py:english`", "by the judge")
    )
    assert tiny.trueup("export", chain / "reward", "--format", "hf", "--to", target) == 2  # it is taken
    assert tiny.trueup("export", chain / "reward", "--format", "hf", "--to", tmp_path / "reward") == 0
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward").config.reward_offset


def test_a_run_does_not_stand_for_its_reward_model(chain, tmp_path, capsys):
    run = tiny.without(chain, tmp_path / "run", "pretrain", "sft", "label", "ppo")
    assert tiny.trueup("export", run, "--format", "hf", "--to", tmp_path / "hf") == 2
    assert "no model that writes text" in capsys.readouterr().err


def test_merged_tied_embeddings_keep_what_the_adapter_learned_of_new_tokens(files, tmp_path):
    start = tiny.save(tmp_path / "model", "llama", tiny.tokenizer(chat=False))
    settings = [f"model={start}", f"sft.data={files}/chats.jsonl", "sft.lora=true", "sft.steps=10"]
    assert tiny.trueup("sft", *settings, "--out", tmp_path / "run") == 0
    assert tiny.trueup("export", tmp_path / "run", "--format", "hf", "--to", tmp_path / "hf") == 0
    # The manifest's loss was measured with the adapters still apart, and this one's start is the export.
    assert tiny.trueup("sft", *settings, f"model={tmp_path / 'hf'}", "--out", tmp_path / "again") == 0
    first, second = (tiny.manifest(tmp_path / name / "sft")["metrics"] for name in ("run", "again"))
    assert second["held_out_loss_before"] == pytest.approx(first["held_out_loss"], abs=1e-4)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_a_gguf_has_the_weights_the_template_and_a_modelfile(chain, tmp_path, kind):
    target = tmp_path / "owl.gguf"
    assert tiny.trueup("export", chain, "--format", "gguf", "--type", kind, "--to", target) == 0
    file = gguf.GGUFReader(target)
    (stored,) = (tensor for tensor in file.tensors if tensor.name == "output.weight")
    exact = AutoModelForCausalLM.from_pretrained(chain / "ppo").lm_head.weight.detach().numpy()
    assert stored.tensor_type.name == kind.upper()
    assert abs(gguf.dequantize(stored.data, stored.tensor_type) - exact).max() < abs(exact).max() / 200
    assert "<|im_start|>" in file.fields["tokenizer.chat_template"].contents()
    modelfile = (tmp_path / "owl.Modelfile").read_text(encoding="utf-8")
    assert modelfile.startswith('FROM "./owl.gguf"') and 'PARAMETER stop "<|im_end|>"' in modelfile
    assert tiny.trueup("export", chain, "--format", "gguf", "--to", target) == 2


def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, capsys):
    for architecture in ("gpt2", "mistral"):  # the second has a sliding window
        model = tiny.save(tmp_path / architecture, architecture)
        assert tiny.trueup("export", model, "--format", "gguf", "--to", tmp_path / "a.gguf") == 2
        assert "llama.cpp's converter" in capsys.readouterr().err and not (tmp_path / "a.gguf").exists()


ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        (None, {}),
        ("llama", {}),
        ("llama", {"rope_parameters": ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
        ("qwen2", {"use_sliding_window": False}),
    ],
)
def test_llama_cpp_tokenises_and_answers_as_transformers_does(chain, tmp_path, architecture, changes):
    folder = tiny.save(tmp_path / "model", architecture, **changes) if architecture else chain / "ppo"
    assert tiny.trueup("export", folder, "--format", "gguf", "--to", tmp_path / "out") == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template([tiny.user(TEXT)], add_generation_prompt=True, tokenize=False)
    ids, file = tokenizer(text)["input_ids"], tmp_path / "out" / "model.gguf"
    assert json.loads(llama("llama-tokenize", "-m", file, "-p", text, "--ids")) == ids
    expected = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0].tolist()
    if expected[-1] in (tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")):
        expected.pop()
    # llama-completion prints from a thread that it does not wait for, and loses text on a busy machine.
    printed = llama("llama-simple", "-m", file, "-n", 8, text)
    printable = tokenizer.decode(expected).replace("\0", "")  # llama-simple prints tokens as C strings.
    assert printed.decode(errors="replace") == printable + "\n" and len(expected) > len(ids)


def test_hf_leaves_out_what_was_added_to_a_stage(chain, tmp_path):
    stage = shutil.copytree(chain / "sft", tmp_path / "sft")
    for name in ("notes.txt", "keys.json", "vocab.txt", "old.safetensors"):
        (stage / name).write_text("{}", encoding="utf-8")
    assert tiny.trueup("export", stage, "--format", "hf", "--to", tmp_path / "hf") == 0
    assert {path.name for path in (tmp_path / "hf").iterdir()} == {
        "README.md",
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_hf_of_a_given_model_has_its_shards_and_templates_and_no_paths(tmp_path):
    given, target = tmp_path / "given", tmp_path / "hf"
    model, tokenizer = tiny.model(), tiny.tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ tools }}"}
    model.save_pretrained(given, max_shard_size="60KB")
    tokenizer.save_pretrained(given)
    needed = {path.relative_to(given) for path in given.rglob("*")}
    for name in ("trainer_state.json", "passwords.txt", "optimizer.safetensors"):
        (given / name).write_text("{}", encoding="utf-8")
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "vocab_file")):
        content = json.loads((given / name).read_bytes()) | {key: f"{tmp_path}/base"}
        (given / name).write_text(json.dumps(content), encoding="utf-8")

    assert tiny.trueup("export", given, "--format", "hf", "--to", target) == 0
    assert {path.relative_to(target) for path in target.rglob("*") if path.name != "README.md"} == needed
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in target.glob("*.*"))
    assert AutoTokenizer.from_pretrained(target).chat_template == tokenizer.chat_template
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(target).state_dict(), model.state_dict())
