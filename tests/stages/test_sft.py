from collections import Counter

import pytest
import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from trueup.data.chat.codec import ChatCodec
from trueup.data.types import Example
from trueup.stages.sft import chat_loss, encode_chats


def examples(chats):
    return [Example([tiny.user(chat["prompt"])], (chat["completion"],)) for chat in chats]


def test_the_loss_matches_trl_on_one_batch(tmp_path):
    network, chats = tiny.network("llama"), tiny.chats(6)
    # TRL would also teach the newline after the end of the turn, so both get a template without it.
    words = tiny.tokenizer()
    words.chat_template = words.chat_template.replace("<|im_end|>\\n", "<|im_end|>")
    rows = [
        {"prompt": [tiny.user(c["prompt"])], "completion": [tiny.assistant(c["completion"])]} for c in chats
    ]
    config = SFTConfig(tmp_path, use_cpu=True, bf16=False, activation_checkpointing=False, report_to="none")
    data = Dataset.from_list(rows)
    trainer = SFTTrainer(tiny.model("llama"), config, train_dataset=data, processing_class=words)
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))

    texts = encode_chats(examples(chats), ChatCodec(words), 256, Counter())
    ours = chat_loss(network, texts)["loss"] / sum(text.terms for text in texts)
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)


def test_chats_left_without_a_supervised_token_are_dropped_and_counted():
    counts = Counter()
    chats = [{"prompt": "long " * 50, "completion": "a"}, {"prompt": "Hi", "completion": "long " * 50}]
    (text,) = encode_chats(examples(chats), ChatCodec(tiny.tokenizer()), 32, counts)
    assert text.terms > 0
    assert +counts == {"dropped: prompt fills max_length": 1, "with a cut answer": 1}


def base_tokenizer():
    """One that has never heard of turns or padding, as GPT-2's."""
    backend = tiny.tokenizer().backend_tokenizer
    text = backend.to_str()
    for number, name in enumerate(("<|im_start|>", "<|im_end|>", "<|pad|>")):
        text = text.replace(name, f"<unused{number}>")
    return PreTrainedTokenizerFast(tokenizer_object=type(backend).from_str(text), eos_token="<|endoftext|>")


@pytest.mark.parametrize(
    ("architecture", "precision"), [("llama", "fp32"), ("qwen3", "fp32"), ("gpt2", "bf16")]
)
def test_lora_teaches_a_base_model_to_end_every_reply(tmp_path, architecture, precision):
    start, chats = tiny.save(tmp_path / "base", architecture, base_tokenizer()), tiny.chats(8)
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", chats)
    settings = [
        "sft.lora=true",
        "sft.steps=200",
        "sft.learning_rate=1e-2",
        "held_out=0",
        f"precision={precision}",
    ]
    assert tiny.trueup("sft", f"model={start}", f"sft.data={data}", *settings, "--out", tmp_path / "run") == 0

    result = tmp_path / "run" / "sft"
    model, words = AutoModelForCausalLM.from_pretrained(result), AutoTokenizer.from_pretrained(result)
    for chat in chats:
        prompt = words.apply_chat_template(
            [tiny.user(chat["prompt"])], add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**prompt, max_new_tokens=60)[0, prompt["input_ids"].shape[1] :]
        assert words.decode(reply) == chat["completion"] + "<|im_end|>"
    known = AutoModelForCausalLM.from_pretrained(start).get_input_embeddings().weight
    assert torch.equal(model.get_input_embeddings().weight[: len(known)], known)


def test_training_in_bf16_does_not_round_the_saved_weights(tmp_path):
    start, data = tiny.save(tmp_path / "model"), tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(8))
    settings = ["sft.lora=true", "sft.steps=1", "sft.learning_rate=1e-9", "precision=bf16"]
    assert tiny.trueup("sft", f"model={start}", f"sft.data={data}", *settings, "--out", tmp_path / "run") == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (start, tmp_path / "run" / "sft"))
    torch.testing.assert_close(after, before, atol=1e-7, rtol=0)


def test_sft_says_when_its_held_out_loss_has_turned_upwards(chain, files, tmp_path, capsys):
    settings = (
        f"model={chain}/pretrain",
        f"sft.data={files}/few.jsonl",
        "held_out=0.4",
        "sft.learning_rate=5e-3",
    )
    for epochs, turned in ((3, False), (120, True)):
        assert tiny.trueup("sft", *settings, f"sft.epochs={epochs}", "--out", tmp_path) == 0
        assert ("turned upwards" in " ".join(capsys.readouterr().out.split())) == turned
    metrics = tiny.manifest(tmp_path / "sft")["metrics"]
    lowest = metrics["held_out_loss_upturn"]
    assert 0 < lowest["step"] < 120 and lowest["loss"] < metrics["held_out_loss"]
