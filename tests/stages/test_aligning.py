"""DPO, GRPO, and what they share with PPO: the guard, the verdict and the pretraining mix."""

import shutil
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from trueup.configs.stage_configs import GrpoConfig
from trueup.data.splits import split_of
from trueup.data.types import Example
from trueup.stages import dpo, grpo
from trueup.stages.engine.alignment import guard
from trueup.stages.engine.alignment.advantages import group_advantages
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.alignment.rollouts import Experience
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.statistics import win_rate
from trueup.stages.engine.training.preference_pairs import encode_rankings

ON_CPU = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}


@pytest.fixture
def align(chain, files, tmp_path):
    """Run a stage on the chain's SFT model. Returns its metrics."""

    def run(stage, reward, *settings, judge=None):
        common = [f"model={chain}/sft", f"ppo.data={files}/chats.jsonl", f"{stage}.learning_rate=2e-3"]
        common += [f"ppo.reward={files}/rewards.py:{reward}", "held_out=0.4"]
        common += [f"ppo.judge={files}/rewards.py:{judge}" if judge else "ppo.judge=null"]
        assert tiny.trueup(stage, *common, *settings, "--out", tmp_path) == 0
        return tiny.manifest(tmp_path / stage)["metrics"]

    return run


def test_the_dpo_loss_and_its_gradient_match_trl(chain, tmp_path):
    pairs = tiny.pairs(6)
    rows = [
        {"prompt": [tiny.user(p["prompt"])], **{s: [tiny.assistant(p[s])] for s in ("chosen", "rejected")}}
        for p in pairs
    ]
    words = AutoTokenizer.from_pretrained(chain / "sft")
    # TRL would also score the newline that the template puts after the end of the turn.
    words.chat_template = AutoTokenizer.from_pretrained(chain / "reward").chat_template
    trainer = DPOTrainer(
        *(AutoModelForCausalLM.from_pretrained(chain / stage) for stage in ("ppo", "sft")),
        DPOConfig(tmp_path, beta=0.3, **ON_CPU),
        train_dataset=Dataset.from_list(rows),
        processing_class=words,
    )
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))

    policy, reference = (load_policy(chain / stage, tiny.CPU, "fp32") for stage in ("ppo", "sft"))
    examples = [Example([tiny.user(p["prompt"])], (p["chosen"], p["rejected"])) for p in pairs]
    rankings = [
        dpo.RankingWithReference(
            **vars(r),
            reference_logprobs=[float(x.sum()) for x in Reference(reference).logprobs(*dpo.answers_of([r]))],
        )
        for r in encode_rankings(examples, policy.codec, 256, Counter())
    ]
    ours = dpo.dpo_loss(0.3, policy, rankings)["loss"] / 6
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5) and abs(ours.item() - np.log(2)) > 0.01
    (ours + theirs).backward()
    assert_close(tiny.gradients(policy.model), tiny.gradients(trainer.model), atol=1e-5, rtol=1e-3)


def test_the_grpo_advantages_loss_and_gradient_match_trl(chain, tmp_path):
    rows = [{"prompt": [tiny.user(chat["prompt"])]} for chat in tiny.chats(3) for _ in range(4)]
    scores = torch.rand(12, generator=torch.Generator().manual_seed(0))
    trainer = GRPOTrainer(
        str(chain / "sft"),
        lambda completions, **_: scores.tolist(),
        GRPOConfig(
            tmp_path,
            beta=0.2,
            temperature=0.8,
            num_generations=4,
            per_device_train_batch_size=12,
            max_completion_length=12,
            num_iterations=2,
            **ON_CPU,
        ),
        train_dataset=Dataset.from_list(rows),
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    trainer.ref_model.load_state_dict(AutoModelForCausalLM.from_pretrained(chain / "ppo").state_dict())
    batch = trainer._generate_and_score_completions(rows)
    advantages = group_advantages(scores.view(3, 4)).flatten()
    assert_close(advantages, batch["advantages"])
    # As in a second epoch, so that some ratios are clipped.
    old = batch["old_per_token_logps"] = (
        batch["old_per_token_logps"] + torch.randn(batch["completion_ids"].shape) / 4
    )
    theirs = trainer.compute_loss(trainer.model, batch)

    experiences = []
    for row, (in_prompt, in_answer) in enumerate(
        zip(batch["prompt_mask"].bool(), batch["completion_mask"].bool(), strict=True)
    ):
        ids = (
            torch.cat([batch["prompt_ids"][row][in_prompt], batch["completion_ids"][row][in_answer]])
            .int()
            .numpy()
        )
        sampled = old[row][in_answer]
        log_ratio = sampled - batch["ref_per_token_logps"][row][in_answer]
        experiences.append(Experience(ids, sampled, log_ratio, advantages[row].expand(len(sampled))))
    policy = load_policy(chain / "sft", tiny.CPU, "fp32")
    sums = grpo.grpo_loss(GrpoConfig(temperature=0.8), 0.2, policy, experiences)
    ours = sums["loss"] / batch["completion_mask"].sum()
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5) and sums["clip_fraction"] > 0
    (ours + theirs).backward()
    assert_close(tiny.gradients(policy.model), tiny.gradients(trainer.model), atol=1e-5, rtol=1e-3)


def test_dpo_and_grpo_improve_beside_ppo_and_stay_in_the_run(chain, tmp_path, capsys):
    run = shutil.copytree(chain, tmp_path / "run")
    assert tiny.trueup("dpo", "dpo.learning_rate=1e-3", "dpo.epochs=2", "--out", run) == 0
    assert tiny.trueup("grpo", "grpo.learning_rate=2e-3", "grpo.steps=16", "--out", run) == 0
    results = {stage: tiny.manifest(run / stage)["metrics"] for stage in ("ppo", "dpo", "grpo")}
    assert len({metrics["sft_judge"] for metrics in results.values()}) == 1  # against the same answers
    for stage, metrics in results.items():
        assert metrics[f"{stage}_judge"] > metrics["sft_judge"] + 0.2 and not metrics["stopped"]
    assert tiny.read_jsonl(run / "dpo" / "metrics.jsonl")[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    capsys.readouterr()
    assert tiny.trueup("run", "--out", run) == 0
    assert capsys.readouterr().err.count("skip: up to date") == 7
    assert tiny.trueup("run", "align=grpo", "--out", run) == 0
    assert [stage for stage in results if (run / stage).exists()] == ["grpo"]


def test_dpo_needs_only_pairs_and_says_that_nobody_judged(chain, files, tmp_path, capsys):
    assert tiny.trueup("run", f"model={chain}/sft", f"dpo.data={files}/pairs.jsonl", "--out", tmp_path) == 0
    assert "no independent judge: set dpo.judge" in capsys.readouterr().out
    assert tiny.manifest(tmp_path / "dpo")["metrics"]["accuracy"] > 0.9


@pytest.mark.parametrize("stage", ["ppo", "grpo"])
def test_the_guard_holds_back_a_gamed_reward_which_collapses_without_it(align, stage):
    settings = (f"{stage}.steps=28", f"{stage}.learning_rate=5e-3", "ppo.max_new_tokens=40")
    settings += (f"{stage}.kl_weight=0.05",)  # The KL controller would hold the length back too.
    guarded = align(stage, "long", *settings)
    assert "went from" in guarded["recoveries"][0]["reason"]
    assert guarded[f"{stage}_length"] < 1.6 * guarded["sft_length"]
    free = align(stage, "long", *settings, f"{stage}.guard=false")
    assert not free["stopped"] and free[f"{stage}_length"] > 2 * free["sft_length"]


def test_when_the_judge_sees_only_harm_the_sft_model_is_kept(align, chain, tmp_path, capsys):
    metrics = align("ppo", "korean", "ppo.steps=40", judge="english")
    assert metrics["recoveries"] and metrics["kept_step"] == 0 and metrics["judge_win_rate"] == 0.5
    assert "PPO changed nothing: the guard kept the SFT model" in capsys.readouterr().out
    assert (
        tiny.outcome(tmp_path / "ppo")["model.safetensors"]
        == tiny.outcome(chain / "sft")["model.safetensors"]
    )


def test_the_guard_goes_back_twice_with_smaller_steps_before_it_stops(align, tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "eval_budget", lambda _: (16, 10))
    metrics = align("ppo", "english", "ppo.steps=10", "ppo.test_prompts=0", judge="against_the_second")
    assert [(recovery["step"], recovery["back_to"]) for recovery in metrics["recoveries"]] == [(4, 0), (8, 0)]
    assert metrics["steps"] == 12 and "the judge's score fell" in metrics["stopped"]
    log = tiny.read_jsonl(tmp_path / "ppo" / "metrics.jsonl")
    assert [line["learning_rate"] for line in log[::4]] == pytest.approx([2e-3, 1e-3, 5e-4])
    assert [abs(line["kl"]) < 1e-5 for line in log[::2]] == [True, False] * 3


def test_a_run_that_is_stopped_after_going_back_ends_as_an_unbroken_one(align, tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "eval_budget", lambda _: (16, 10))
    align("ppo", "english", "ppo.steps=10", "ppo.test_prompts=0", judge="against_the_second")
    unbroken = tiny.outcome(tmp_path / "ppo")
    shutil.rmtree(tmp_path / "ppo")
    assert tiny.stopped(6, "ppo", "--out", tmp_path) == 143 and tiny.trueup("ppo", "--out", tmp_path) == 0
    assert tiny.outcome(tmp_path / "ppo") == unbroken


def test_a_guard_that_never_steps_in_changes_nothing(align, tmp_path):
    weights = []
    for setting in ("ppo.guard=true", "ppo.guard=false"):
        metrics = align("ppo", "english", "ppo.steps=6", "ppo.test_prompts=0", setting)
        assert metrics["kept_step"] == 12
        weights.append(tiny.outcome(tmp_path / "ppo")["model.safetensors"])
    assert weights[0] == weights[1]


def test_a_constant_reward_is_named_before_the_first_update(align, capsys):
    align("ppo", "constant", "ppo.steps=2", "ppo.test_prompts=8")
    printed = capsys.readouterr()
    assert printed.err.count("The reward is 3 for all 32 answers") == 1
    assert printed.out.lstrip().startswith("PPO learned nothing from its reward, which was constant")


def test_the_second_opinion_keeps_a_misleading_reward_model_from_doing_harm(chain, files, tmp_path):
    """The reward model's head is negated, so that it prefers what its pairs reject."""
    reward = shutil.copytree(chain / "reward", tmp_path / "reward")
    weights = load_file(reward / "model.safetensors")
    save_file(weights | {"score.weight": -weights["score.weight"]}, reward / "model.safetensors")
    settings = (f"model={chain}/sft", f"ppo.data={files}/chats.jsonl", f"ppo.reward={reward}", "held_out=0.4")
    settings += ("ppo.steps=16", "ppo.learning_rate=2e-3", "ppo.test_prompts=0")
    assert tiny.trueup("ppo", *settings, "--out", tmp_path / "run") == 0
    metrics = tiny.manifest(tmp_path / "run" / "ppo")["metrics"]
    assert metrics["kept_step"] == 0 and "second opinion" in metrics["recoveries"][0]["reason"]


def test_the_verdict_slices_by_a_named_column_and_counts_a_repeated_prompt_once(align, tmp_path, capsys):
    rows = [
        {"prompt": chat["prompt"], "Level": len(chat["prompt"]) % 2, "Bonus": bonus}
        for chat in tiny.chats(150)
        for bonus in range(3)
    ]
    data = tiny.write_jsonl(tmp_path / "levels.jsonl", rows)
    settings = (f"ppo.data={data}", "ppo.steps=1", "ppo.best_of=1")
    metrics = align("ppo", "bonus", *settings, "ppo.slice_by=level")
    sizes = {row["slice"]: row["prompts"] for row in metrics["slices"]}
    assert (
        3 * (sizes["prompts whose level is 0"] + sizes["prompts whose level is 1"]) == metrics["test_prompts"]
    )
    assert tiny.trueup("ppo", "ppo.slice_by=topic", "--out", tmp_path) == 2
    assert "no prompt has that column. The first has: prompt, Level" in capsys.readouterr().err


def test_the_guard_never_sees_a_test_prompt_and_the_verdict_no_other(align, files, monkeypatch):
    seen = []
    monkeypatch.setattr("builtins.judged", seen, raising=False)
    align("ppo", "english", "ppo.steps=16", "ppo.best_of=1", judge="recording")
    *checks, verdict = ({split_of(Example(turns), 0.4) for turns in call} for call in seen)
    assert checks == [{"selection"}] * 4 and verdict == {"test"}


def test_best_of_n_is_a_baseline_between_sft_and_perfection(align):
    metrics = align("ppo", "english", "ppo.steps=1", "ppo.best_of=16")
    assert metrics["best_of_n_reward"] > metrics["sft_reward"] + 0.1
    assert metrics["best_of_n_kl"] == pytest.approx(np.log(16) - 15 / 16)


def test_mixing_in_pretraining_text_keeps_more_of_it(align, files):
    text = f"ppo.pretrain_data={files}/text.txt"
    plain, mixed = (align("ppo", "english", "ppo.steps=12", text, f"ppo.pretrain_weight={w}") for w in (0, 1))
    assert plain["bits_per_byte_before"] == mixed["bits_per_byte_before"]
    assert mixed["bits_per_byte"] < plain["bits_per_byte"] - 0.02


def test_a_weighted_sum_with_records_and_the_runs_reward_model(chain, files, tmp_path):
    run = tiny.without(chain, tmp_path / "run", "ppo")
    data = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": c["prompt"], "Bonus": 7} for c in tiny.chats(40)]
    )
    rewards = {
        "half": "{path: run:reward, weight: 0.5}",
        "sum": f"[{{path: run:reward, weight: 2}}, {{path: {files}/rewards.py:bonus, weight: -0.5}}]",
    }
    first = {}
    for name, reward in rewards.items():
        assert (
            tiny.trueup("ppo", f"ppo.data={data}", f"ppo.reward={reward}", "ppo.steps=1", "--out", run) == 0
        )
        first[name] = tiny.read_jsonl(run / "ppo" / "metrics.jsonl")[0]["reward"]
    assert first["sum"] == pytest.approx(4 * first["half"] - 3.5, abs=1e-3)
    assert list(tiny.manifest(run / "ppo")["parents"]) == ["sft", "reward"]


def test_no_command_optimises_a_reward_model_that_is_no_better_than_chance(chain, tmp_path, capsys):
    rng = np.random.default_rng(0)
    answers = (
        [f"Take {number}." for number in rng.choice(range(10, 99), 2, replace=False)] for _ in range(300)
    )
    pairs = [
        pair | {"chosen": a, "rejected": b} for pair, (a, b) in zip(tiny.pairs(300), answers, strict=True)
    ]
    settings = (f"model={chain}/sft", f"reward.data={tiny.write_jsonl(tmp_path / 'noise.jsonl', pairs)}")
    assert tiny.trueup("run", *settings, "ppo.steps=9", "--out", tmp_path / "run") == 2
    stderr = capsys.readouterr().err
    assert "better than chance" in stderr and "What would help" in stderr
    assert not (tmp_path / "run" / "ppo").exists()
    assert tiny.trueup("ppo", "--out", tmp_path / "run") == 2
    assert "ppo.allow_weak_reward_model=true" in capsys.readouterr().err
    assert tiny.trueup("ppo", "ppo.allow_weak_reward_model=true", "--out", tmp_path / "run") == 0
    assert "better than chance" in capsys.readouterr().err


@pytest.mark.parametrize("count", [8, 30, 200])
def test_a_win_rates_interval_seldom_misses_the_truth(count):
    rng = np.random.default_rng(count)
    for chances in ([0.5, 0, 0.5], [0.1, 0.8, 0.1], [0.05, 0.15, 0.8]):
        truth = chances[2] + chances[1] / 2
        intervals = [win_rate(rng.choice([-1, 0, 1], count, p=chances))[1] for _ in range(400)]
        assert np.mean([low <= truth <= high for low, high in intervals]) > 0.91


def test_a_gain_that_is_only_length_is_none_at_equal_length():
    rng = np.random.default_rng(0)
    longer = rng.normal(30, 40, 400)
    leads = longer + rng.normal(0, 30, 400)
    assert win_rate(leads)[1][0] > 0.6
    low, high = win_rate(leads, longer)[1]
    assert low < 0.5 < high < 0.6
    assert win_rate(rng.normal(1, 1, 400), longer)[1][0] > 0.7  # one that length has no part in stays
