"""Whole stages on models as users bring them: with their own templates, end tokens and added tokens."""

import json

import pytest
import templates
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from trueup import score
from trueup.data.chat.reasoning import split_reasoning, with_reasoning
from trueup.pipeline.run.models import open_policy

OVERFIT = ["sft.lora=true", "sft.steps=80", "sft.learning_rate=2e-2", "held_out=0"]
RECORDING = """
import json, pathlib
def seen(conversations, record):
    with pathlib.Path(__file__).with_name("seen.jsonl").open("a", encoding="utf-8") as file:
        for turns, columns in zip(conversations, record):
            print(json.dumps([turns[-1]["content"], columns]), file=file)
    return [len(turns[-1]["content"]) for turns in conversations]
"""


def chat(capsys, model, prompt, *options):
    capsys.readouterr()
    assert tiny.trueup("chat", model, "--prompt", prompt, "--temperature", 0, *options) == 0
    return capsys.readouterr().out.removesuffix("\n")


def embeddings(folder):
    return AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings().weight


@pytest.mark.parametrize("name", ["gptoss", "deepseek_r1_distill", "glm4moe", "gemma", "qwen3_5_nothink"])
def test_a_model_writes_back_the_reasoning_and_answer_that_it_learned(tmp_path, capsys, name):
    start = tiny.save(tmp_path / "model", words=templates.tokenizer(name), max_position_embeddings=1024)
    asked = [{"role": "system", "content": "Be brief."}, tiny.user("Fox?")]
    good, bad = with_reasoning("It is a fox.", "Red."), with_reasoning("No idea.", "Red.")
    rows = [{"prompt": asked, "chosen": good, "rejected": bad}]
    data, run = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "run"
    settings = [f"sft.data={data}", "sft.steps=40", "sft.learning_rate=1e-2", "held_out=0", "align=ppo,dpo"]
    settings += [f"reward.data={data}", "reward.steps=3", "reward.calibration_prompts=1", "dpo.steps=1"]
    settings += ["ppo.steps=1", "ppo.batch_size=2", "ppo.guard=false", "dpo.guard=false"]
    assert tiny.trueup("run", f"model={start}", *settings, "--out", run) == 0

    written = chat(capsys, run / "sft", "Fox?", "--system", "Be brief.")
    assert split_reasoning(written) == ("It is a fox.", "Red.")
    # Plain transformers prompts the saved model as training did, and scores as trueup does.
    words = AutoTokenizer.from_pretrained(run / "ppo")
    prompt = words.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert prompt == open_policy(run / "sft").codec.encode_prompt(asked).tolist()
    conversations = [[*asked, tiny.assistant(answer)] for answer in (good, bad)]
    reward = AutoModelForSequenceClassification.from_pretrained(run / "reward")
    batch = AutoTokenizer.from_pretrained(run / "reward").apply_chat_template(
        conversations, padding=True, return_tensors="pt"
    )
    stock = (reward(**batch).logits[:, 0] - reward.config.reward_offset).tolist()
    assert score(run, conversations) == pytest.approx(stock, abs=1e-4) and stock[0] > stock[1]


def test_lora_trains_the_turn_tokens_of_a_base_model_that_ships_a_template_and_only_then(tmp_path):
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(4))
    start = tiny.save(tmp_path / "base", "llama")
    assert tiny.trueup("sft", f"model={start}", f"sft.data={data}", *OVERFIT, "--out", tmp_path / "a") == 0
    changed = (embeddings(start) != embeddings(tmp_path / "a" / "sft")).any(1).nonzero()[:, 0]
    assert tiny.tokenizer().convert_ids_to_tokens(changed) == ["<|im_start|>", "<|im_end|>"]

    again = [f"model={tmp_path / 'a' / 'sft'}", f"sft.data={data}", *OVERFIT, "sft.steps=2"]
    assert tiny.trueup("sft", *again, "--out", tmp_path / "b") == 0
    assert torch.equal(embeddings(tmp_path / "a" / "sft"), embeddings(tmp_path / "b" / "sft"))


def test_all_of_a_models_end_of_sequence_ids_are_kept_and_stop_it(tmp_path):
    words = tiny.tokenizer()
    words.add_tokens(["<|stop|>"], special_tokens=True)
    start = tiny.save(tmp_path / "model", words=words, eos_token_id=[0, 400])
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(4))
    assert (
        tiny.trueup("sft", f"model={start}", f"sft.data={data}", "sft.steps=1", "--out", tmp_path / "a") == 0
    )
    saved = json.loads((tmp_path / "a" / "sft" / "generation_config.json").read_bytes())["eos_token_id"]
    assert saved[0] == 2 and set(saved) == open_policy(start).codec.stop_tokens == {0, 2, 400}


def test_the_users_added_tokens_are_learned_and_reach_a_function_with_each_record(tmp_path, capsys):
    words = tiny.tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["<answer>", "</answer>"]})
    start, run = tiny.save(tmp_path / "model", words=words), tmp_path / "run"
    rows = [{"prompt": "Fox?", "completion": "<answer>red</answer>", "gold": gold} for gold in "abc"]
    (tmp_path / "reward.py").write_text(RECORDING, encoding="utf-8")
    settings = [f"model={start}", f"sft.data={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}", *OVERFIT]
    settings += [f"grpo.reward={tmp_path}/reward.py:seen", "grpo.steps=1", "grpo.batch_size=12"]
    settings += ["grpo.guard=false", "grpo.temperature=0.01"]

    assert tiny.stopped(70, "run", *settings, "--out", run) == 143
    (checkpoint,) = run.glob(".work/sft-*/checkpoint-*")
    assert chat(capsys, checkpoint, "Fox?") == "<answer>red</answer>"
    assert tiny.trueup("run", "--out", run) == 0
    seen = tiny.read_jsonl(tmp_path / "seen.jsonl")
    assert {(text, record["gold"]) for text, record in seen} == {("<answer>red</answer>", g) for g in "abc"}
    assert (embeddings(start)[400:] != embeddings(run / "sft")[400:]).any(1).all()


def test_added_tokens_that_start_out_alike_are_moved_apart_and_trained_ones_stay(tmp_path):
    words = tiny.tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["<trained>", "<answer>", "</answer>"]})
    model = tiny.model(vocab_size=401)
    model.resize_token_embeddings(403)
    model.save_pretrained(tmp_path / "model")
    words.save_pretrained(tmp_path / "model")
    rows = [{"prompt": "Fox?", "completion": "<trained><answer>red</answer>"}]
    settings = [f"sft.data={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}", "held_out=0", "sft.steps=1"]
    settings += [f"model={tmp_path / 'model'}", "sft.learning_rate=1e-9"]
    assert tiny.trueup("sft", *settings, "--out", tmp_path / "run") == 0

    before, after = embeddings(tmp_path / "model"), embeddings(tmp_path / "run" / "sft")
    assert torch.dist(before[401], before[402]) < 1e-3 and torch.dist(after[401], after[402]) > 0.05
    assert torch.allclose(before[400], after[400], atol=1e-6)
