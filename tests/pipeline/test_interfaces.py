"""The Python API, `init`, best-of-n chat and the built-in recipes."""

import logging
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import transformers

import trueup
from trueup.configs.recipe import BUILT_IN, build_recipe, read_settings
from trueup.configs.sources import hub_dataset
from trueup.configs.stage_specs import STAGES


def test_python_runs_a_recipe_and_scores_with_its_result(chain, files, tmp_path):
    settings = {"model": chain / "sft", "reward.data": [files / "pairs.jsonl"], "reward.learning_rate": 1e-3}
    manifests = trueup.run(None, settings | {"reward.lora": False}, out=tmp_path, until="reward")
    assert list(manifests) == ["reward"] and manifests["reward"]["metrics"]["accuracy"] > 0.9
    pair = tiny.pairs(1)[0]
    chats = [[tiny.user(pair["prompt"]), tiny.assistant(pair[side])] for side in ("chosen", "rejected")]
    scores = trueup.score(tmp_path, chats)
    assert scores[0] > scores[1]
    assert trueup.score(tmp_path, files / "pairs.jsonl")[0] == pytest.approx(scores, abs=1e-4)
    both = [tmp_path, {"path": f"{files}/rewards.py:constant", "weight": 2}]
    assert trueup.score(both, chats) == pytest.approx([score + 6 for score in scores])


def test_python_leaves_the_callers_generators_and_loggers_as_they_were(files, tmp_path):
    def seed():
        random.seed(5)
        np.random.seed(5)
        torch.manual_seed(5)

    def draw():
        return random.random(), np.random.random(), torch.rand(1).item()

    seed()
    expected = draw()
    settings = {"model": tiny.save(tmp_path / "model"), "ppo.data": files / "few.jsonl", "ppo.steps": 1}
    settings |= {"ppo.reward": f"{files}/rewards.py:noisy", "ppo.batch_size": 4, "ppo.max_new_tokens": 4}
    seed()
    transformers.logging.set_verbosity_info()
    transformers.logging.enable_progress_bar()
    try:
        assert list(trueup.run(None, settings, out=tmp_path / "run")) == ["ppo"]
        assert transformers.logging.get_verbosity() == logging.INFO
        assert transformers.logging.is_progress_bar_enabled()
    finally:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    assert draw() == expected


def test_python_skips_a_finished_run_without_torch(run):
    program = "import sys, trueup; assert trueup.run(out=sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", program, run], check=True)


def test_python_gets_the_commands_errors(files, tmp_path):
    with pytest.raises(trueup.UserError, match="Did you mean"):
        trueup.run(files / "tiny.yaml", {"sft.step": 1}, out=tmp_path)
    with pytest.raises(trueup.UserError, match="the answer last"):
        trueup.score(f"{files}/rewards.py:short", [[tiny.user("Q")]])


def test_a_function_gets_the_other_columns_of_each_record(files, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,Bonus\nQ,A,4\nR,B,5\n", encoding="utf-8")
    assert trueup.score(f"{files}/rewards.py:bonus", tmp_path / "a.csv") == [4, 5]


def test_chat_shows_the_best_of_n(chain, files, capsys):
    def answer(*options):
        assert tiny.trueup("chat", chain / "sft", "--prompt", "What colour is the owl?", *options) == 0
        return capsys.readouterr().out

    assert answer("--best-of", 64).startswith("The")
    best = (answer("--best-of", 64, "--scorer", f"{files}/rewards.py:{name}") for name in ("short", "long"))
    assert len(next(best)) < len(next(best))
    assert tiny.trueup("chat", chain, "--prompt", "Hi", "--best-of", 2, "--temperature", 0) == 2


def test_init_puts_each_file_in_its_stage_and_overwrites_nothing(files, tmp_path):
    prompts = tiny.write_jsonl(tmp_path / "질문: #1.jsonl", [{"prompt": c["prompt"]} for c in tiny.chats()])
    data = {
        "pretrain": files / "text.txt",
        "sft": files / "chats.jsonl",
        "reward": files / "pairs.jsonl",
        "ppo": prompts,
    }
    target = tmp_path / "mine.yaml"
    assert tiny.trueup("init", *data.values(), "--to", target) == 0
    recipe, text = build_recipe(read_settings(target)), target.read_text(encoding="utf-8")
    assert {stage: getattr(recipe, stage).data for stage in data} == {
        s: str(path) for s, path in data.items()
    }
    assert recipe.model is None and tiny.trueup("run", target, "--dry-run", "--out", tmp_path / "run") == 0
    assert tiny.trueup("init", "--to", target) == 2 and target.read_text(encoding="utf-8") == text

    target.write_text(re.sub(r"(?m)^  # ", "  ", text), encoding="utf-8")
    assert build_recipe(read_settings(target)).ppo.kl_target == 8  # every suggestion is a valid line
    assert tiny.trueup("init", tiny.write_jsonl(prompts, [{"a": 1}]), "--to", tmp_path / "other.yaml") == 2


@pytest.mark.parametrize("name", ["laptop", "gpu", "gpu-scratch"])
def test_a_built_in_recipe_names_hub_data_and_runs_with_local_files(name, files, tmp_path):
    recipe = build_recipe(read_settings(BUILT_IN / f"{name}.yaml"))
    assert all(hub_dataset(source.path) for stage in STAGES for source in recipe.data_of(stage))
    # With the columns that the hub datasets have.
    chats = [
        {"messages": [tiny.user(c["prompt"]), tiny.assistant(c["completion"])], "source": "x"}
        for c in tiny.chats()
    ]
    pairs = [
        {side: [tiny.user(p["prompt"]), tiny.assistant(p[side])] for side in ("chosen", "rejected")}
        | {"prompt": p["prompt"], "prompt_id": "0", "score_chosen": 8.0, "score_rejected": 2.0}
        for p in tiny.pairs()
    ]
    settings = {
        "sft.data": tiny.write_jsonl(tmp_path / "chats.jsonl", chats),
        "reward.data": tiny.write_jsonl(
            tmp_path / "pairs.jsonl", [p | {"messages": p["chosen"]} for p in pairs]
        ),
    }
    if recipe.model:
        settings["model"] = tiny.save(
            tmp_path / "model", words=tiny.tokenizer(False), max_position_embeddings=2048
        )
    else:
        texts = [{"text": " ".join(c.values()), "id": "0", "url": "x", "score": 3.0} for c in tiny.chats(300)]
        settings |= {"pretrain.data": tiny.write_jsonl(tmp_path / "text.jsonl", texts), "pretrain.size": 2}
    manifests = trueup.run(name, settings | {"ppo.steps": 1, "ppo.max_new_tokens": 8}, out=tmp_path / "run")
    assert manifests["ppo"]["metrics"]["episodes"] == recipe.ppo.batch_size
    assert manifests["reward"]["data"]["training pairs"] + manifests["reward"]["data"]["held-out pairs"] == 60


@pytest.mark.parametrize("name", ["korean", "gpt1", "gpt2"])
def test_a_recipe_of_the_road_runs_on_ones_own_text(name, files, tmp_path):
    recipe = build_recipe(read_settings(BUILT_IN / f"{name}.yaml"))
    assert all(hub_dataset(source.path) for stage in STAGES for source in recipe.data_of(stage))
    settings = {"pretrain.data": files / "text.txt", "pretrain.size": 2, "pretrain.steps": 30}
    # With the columns that the hub datasets have.
    if name == "korean":
        chats = [{"instruction": c["prompt"], "output": c["completion"], "url": "x"} for c in tiny.chats(200)]
        settings |= {
            "sft.data": tiny.write_jsonl(tmp_path / "chats.jsonl", chats),
            "sft.steps": 40,
            "ppo.steps": 1,
        }
        settings["label.data"] = files / "pairs.jsonl"
    if name == "gpt1":
        rows = [{"idx": n, "sentence": c["prompt"], "label": n % 2} for n, c in enumerate(tiny.chats())]
        settings["finetune.data"] = tiny.write_jsonl(tmp_path / "labels.jsonl", rows)
    manifests = trueup.run(name, settings, out=tmp_path / "run")
    assert (
        tuple(manifests)
        == {"korean": tiny.CHAIN, "gpt1": ("pretrain", "finetune"), "gpt2": ("pretrain",)}[name]
    )
    assert manifests["pretrain"]["config"]["architecture"] == name.replace("korean", "modern")
    assert trueup.run(out=(tmp_path / "run").rename(tmp_path / "moved")) == manifests
