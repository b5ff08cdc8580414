"""`inspect`, with and without a prompt, and `compare`."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import trueup
from trueup.pipeline.inspect import status
from trueup.pipeline.inspect.curves import curve, read_log, sparkline
from trueup.pipeline.inspect.token_trace import token_texts
from trueup.pipeline.run.models import open_policy

PROMPT = "What colour is the owl? 뷁"


@pytest.fixture
def output(capsys):
    def command(*arguments):
        capsys.readouterr()
        assert tiny.trueup(*arguments) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return command


def states(run):
    return [(entry.name, entry.state) for entry in status.survey(run)]


def test_a_stale_stage_says_why_and_so_do_those_built_on_it(run, files, tmp_path):
    recipe = run / "recipe.yaml"
    chats = shutil.copy(files / "chats.jsonl", tmp_path)
    recipe.write_text(
        recipe.read_text(encoding="utf-8").replace(str(files / "chats.jsonl"), chats), encoding="utf-8"
    )
    assert states(run) == [(stage, "finished") for stage in tiny.CHAIN]
    tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(9))
    assert states(run)[:2] == [("pretrain", "finished"), ("sft", "stale: sft.data changed")]
    assert "sft changed" in dict(states(run))["ppo"] and states(run / "sft") == [states(run)[1]]
    (tmp_path / "chats.jsonl").unlink()
    recipe.write_text(recipe.read_text(encoding="utf-8").replace("steps: 16", "steps: 2"), encoding="utf-8")
    assert dict(states(run))["sft"] == "finished: sft.data is gone"
    assert dict(states(run))["ppo"] == "stale: ppo.steps changed from 16 to 2"


def test_large_inputs_and_results_are_read_only_when_asked(run, output, monkeypatch):
    monkeypatch.setattr(status, "MAX_HASHED_RESULT_BYTES", 10)
    monkeypatch.setattr(status, "MAX_HASHED_INPUT_BYTES", 10)
    quick = output("inspect", run, "--json")["stages"]["sft"]
    thorough = output("inspect", run, "--json", "--verify")["stages"]["sft"]
    assert "--verify" in quick["hashes"] and "--verify" in quick["why"]
    assert (thorough["hashes"], thorough["why"]) == ("match", None)


def test_a_changed_file_is_named(run, output):
    with (run / "ppo" / "adapter" / "adapter_model.safetensors").open("ab") as file:
        file.write(b"0")
    hashes = {name: facts["hashes"] for name, facts in output("inspect", run, "--json")["stages"].items()}
    assert hashes.pop("ppo").startswith("adapter_model.safetensors has changed")
    assert set(hashes.values()) == {"match"}


def test_a_run_shows_as_running_and_then_as_interrupted(chain, tmp_path, output):
    run = tiny.without(chain, tmp_path / "run", "reward", "ppo")
    settings = ["reward.steps=100000", "checkpoint_minutes=0.001", "--out", run]
    with subprocess.Popen([sys.executable, "-m", "trueup.pipeline", "run", *settings]) as process:
        try:
            tiny.wait_for_checkpoint(run, "reward", lambda: process.poll() is None)
            for _ in range(20):  # while checkpoints come and go
                assert output("inspect", run, "--json")["unfinished"]["reward"]["status"] == "running"
        finally:
            process.send_signal(signal.SIGTERM)
    shown = output("inspect", run)
    assert "interrupted: at step" in shown and "ppo  not started" in shown and shown.count("loss  ") == 3
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize("stage", ["pretrain", "sft", "ppo"])
def test_a_checkpoint_can_be_inspected_and_is_the_model_of_its_step(
    files, tmp_path, stage, output, monkeypatch
):
    start = tiny.save(tmp_path / "model", "llama", tiny.tokenizer(chat=False))
    given = [
        f"model={start}",
        "pretrain.data=null",
        "pretrain.size=null",
        "pretrain.vocab_size=null",
        "sft.lora=true",
    ]
    command = [files / "tiny.yaml", "pretrain.steps=3", "sft.steps=3", "ppo.steps=2", "ppo.guard=false"]
    command += [f"ppo.reward={files}/rewards.py:short", "label.scorer=null", "ppo.test_prompts=0"]
    command += [*(given if stage != "pretrain" else []), "--out", tmp_path / "run", "--until", stage]
    if stage == "ppo":
        assert tiny.trueup("run", *command[:-1], "sft") == 0
    monkeypatch.setattr("trueup.pipeline.run.run_folder.finish_work", lambda *_: None)
    assert tiny.trueup("run", *command) == 0
    (checkpoint,) = (tmp_path / "run" / ".work").glob("*/checkpoint-*")
    facts = output("inspect", checkpoint, "--json")
    assert (facts["status"], facts["stage"], facts["hashes"]) == ("checkpoint", stage, "match")
    assert "trained parameters" in output("inspect", checkpoint)
    restored = open_policy(checkpoint).model.state_dict()
    saved = open_policy(checkpoint.with_name("result")).model.state_dict()
    torch.testing.assert_close(restored, saved)
    assert bool(output("inspect", checkpoint, "--prompt", "Hi", "--json")["log_ratios"]) == (stage == "ppo")


def test_any_hugging_face_folder_is_described(chain, tmp_path, output):
    facts = output("inspect", tiny.save(tmp_path, "gpt2"), "--json")
    assert facts["parameters"] == tiny.model("gpt2").num_parameters() and facts["hashes"] == "none recorded"
    assert facts["model"] == {
        "type": "gpt2",
        "layers": 2,
        "width": 32,
        "vocabulary": 400,
        "chat_template": True,
    }
    assert "rank 16" in output("inspect", chain / "ppo" / "adapter")


def test_two_runs_show_only_what_differs(chain, run, files, output):
    assert "do not differ" in output("inspect", chain, run)
    assert tiny.trueup("ppo", "ppo.steps=1", f"ppo.data={files}/pairs.jsonl", "--out", run) == 0
    differing = output("inspect", chain, run, "--json")["differences"]
    assert differing["ppo config.steps"] == [16, 1] and {"ppo inputs.ppo.data", "ppo metrics.kl"} <= set(
        differing
    )
    assert "ppo data.training prompts" in differing and all(key.startswith("ppo") for key in differing)
    assert "config.steps" in output("inspect", chain / "ppo", run / "ppo")
    assert tiny.trueup("inspect", chain, run / "ppo") == 2


@pytest.mark.parametrize("count", [1, 2, 5000, 60_000])
def test_a_long_or_half_written_log_keeps_its_ends_and_its_shape(tmp_path, count):
    lines = (
        json.dumps({"step": n, "loss": count - n, "sample": "x" * 80}) + "\n" for n in range(1, count + 1)
    )
    (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 9, "lo', encoding="utf-8")
    log = read_log(tmp_path)
    assert (log[0]["step"], log[-1]["step"]) == (1, count) and len(log) < 4010
    assert sparkline(curve(log, "step", "loss", 8)[1]) == {1: "▁", 2: "█▁"}.get(count, "█▇▆▅▄▃▂▁")


def test_the_trace_of_a_prompt_agrees_with_plain_transformers(chain, output):
    trace = output("inspect", chain, "--prompt", PROMPT, "--json")
    ids, prompt_length = torch.tensor([trace["ids"]]), trace["prompt_tokens"]
    aligned, sft = (
        AutoModelForCausalLM.from_pretrained(chain / stage, attn_implementation="eager")(
            ids, output_attentions=True
        )
        for stage in ("ppo", "sft")
    )
    logprobs, reference = (
        out.logits[0, prompt_length - 1 : -1].log_softmax(-1).detach() for out in (aligned, sft)
    )
    assert logprobs.argmax(-1).tolist() == trace["ids"][prompt_length:]
    assert trace["log_ratios"] == pytest.approx(
        (logprobs - reference).gather(1, ids[0, prompt_length:, None])[:, 0].tolist(), abs=1e-4
    )
    assert [probability for _, probability in trace["next"][0]] == pytest.approx(
        logprobs[0].exp().topk(8).values.tolist(), abs=1e-4
    )
    assert (
        np.abs(trace["attention"]["weights"] - torch.cat(aligned.attentions).detach().numpy()).max() < 0.003
    )

    shown = output("inspect", chain, "--prompt", PROMPT, "--layer", 1, "--head", 0)
    assert "vs SFT" in shown and "layer 1, head 0" in shown and max(map(len, shown.splitlines())) <= 80
    assert "vs SFT" not in output("inspect", chain / "pretrain", "--prompt", PROMPT * 9)
    assert tiny.trueup("inspect", chain, "--prompt", PROMPT, "--layer", 2) == 2


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2"])  # the second has layers without attention
def test_other_architectures_can_be_traced(tmp_path, architecture, output):
    trace = output("inspect", tiny.save(tmp_path, architecture), "--prompt", "Hi", "--json")
    assert trace["attention"]["shape"][:2] == [2 if architecture == "gpt2" else 1, 4]


def test_a_character_that_tokens_share_is_shown_in_each():
    network = tiny.network()
    texts = token_texts(network, network.codec.tokenizer("x🦊y")["input_ids"])
    assert texts == ["x", "🦊…", "…🦊…", "…🦊…", "…🦊", "y"]


def test_compare_sets_the_models_side_by_side_with_their_rewards(chain, output):
    (comparison,) = output("compare", chain, "--prompt", PROMPT, "--temperature", 0, "--json")["comparisons"]
    assert list(comparison["answers"]) == ["pretrain", "sft", "ppo"]
    answer = comparison["answers"]["ppo"]
    assert output("chat", chain, "--prompt", PROMPT, "--temperature", 0) == answer["text"] + "\n"
    assert trueup.score(chain, [[tiny.user(PROMPT), tiny.assistant(answer["text"])]]) == pytest.approx(
        [answer["score"]], abs=1e-4
    )
    assert output("compare", chain).count("ppo, reward") == 3
    assert tiny.trueup("compare", chain.parent) == 2


def test_text_from_models_and_files_cannot_steer_the_terminal(run, output, monkeypatch):
    hostile = "\x1b[2J[bold]x[/]:fire:"
    monkeypatch.setattr("trueup.data.chat.codec.ChatCodec.decode", lambda *_: hostile)
    monkeypatch.setattr(
        "trueup.pipeline.inspect.token_trace.token_texts", lambda _, tokens: [hostile] * len(tokens)
    )
    manifest = tiny.manifest(run / "ppo")
    manifest["metrics"]["stopped"] = manifest["config"]["data"] = manifest["metrics"]["samples"][0]["ppo"] = (
        hostile
    )
    (run / "ppo" / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")
    monkeypatch.setenv("COLUMNS", "200")
    commands = [("compare", run), ("inspect", run), ("inspect", run, "--prompt", "Hi"), ("run", "--out", run)]
    for command in [*commands, ("inspect", run / "sft", run / "ppo")]:
        shown = output(*command)
        assert "\x1b" not in shown and "\\x1b[2J[bold]x[/]:fire:" in shown
