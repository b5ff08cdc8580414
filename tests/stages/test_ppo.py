from collections import Counter
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from trueup.stages import ppo
from trueup.stages.engine.alignment import kl_control
from trueup.stages.engine.alignment.advantages import token_rewards
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.rollouts import collect_rollouts, make_experiences
from trueup.stages.engine.generation.sampler import Completion, Request
from trueup.stages.engine.modeling.forward import hidden_states, token_logprobs
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.scorers.loading import load_scoring_model
from trueup.stages.engine.training.loop import Trainer
from trueup.stages.engine.training.optim import adamw


@pytest.fixture
def align(chain, files, tmp_path):
    """Run PPO on the chain's SFT model with a function reward. Returns its metrics and its log."""

    def run(*settings, reward="english"):
        base = [
            f"model={chain}/sft",
            f"ppo.data={files}/chats.jsonl",
            f"ppo.reward={files}/rewards.py:{reward}",
        ]
        assert tiny.trueup("ppo", *base, "ppo.learning_rate=2e-3", *settings, "--out", tmp_path) == 0
        return tiny.manifest(tmp_path / "ppo")["metrics"], tiny.read_jsonl(tmp_path / "ppo" / "metrics.jsonl")

    return run


def column(log, name):
    return np.array([line[name] for line in log if line[name] is not None])


def context_and_prompts(start, reward, files, folder, lora=True):
    keys = {
        "ppo__reward": str(reward),
        "ppo__data": f"{files}/chats.jsonl",
        "ppo__max_new_tokens": 24,
    }
    job = tiny.job(folder, "ppo", model=str(start), ppo__temperature=0.7, ppo__lora=lora, **keys)
    context = AlignmentContext.load(job)
    return context, context.prompts("train", 12, Counter())


# At these rates the rewards still vary midway, so the critic has something to explain.
@pytest.mark.parametrize(("lora", "rate"), [("true", 1e-3), ("false", 3e-4)])
def test_a_function_reward_improves_on_held_out_prompts_and_the_critic_learns(align, lora, rate):
    metrics, log = align("ppo.steps=70", "held_out=0.4", f"ppo.lora={lora}", f"ppo.learning_rate={rate}")
    assert metrics["test_prompts"] > 40 and metrics["sft_reward"] < 0.6 and metrics["ppo_reward"] > 0.85
    assert metrics["kl"] > 0.2
    explained = column(log, "explained_variance")
    assert explained[0] == pytest.approx(0, abs=1e-5) and explained[16:32].mean() > 0.3


def test_a_learned_reward_improves_what_the_labels_wanted_and_the_critic_learns(chain):
    metrics, log = tiny.manifest(chain / "ppo")["metrics"], tiny.read_jsonl(chain / "ppo" / "metrics.jsonl")
    assert metrics["ppo_judge"] > metrics["sft_judge"] + 0.2
    explained = column(log, "explained_variance")
    assert explained[0] == pytest.approx(0, abs=1e-5) and explained[8:24].mean() > 0.3
    assert {"kl", "length", "stop_rate", "entropy", "sample", "reward", "clip_fraction"} <= set(log[0])


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "lfm2"])  # the first two have dropout configured
def test_kl_starts_at_zero_after_lora_sft_and_one_epoch_keeps_the_ratio_at_one(files, tmp_path, architecture):
    start = tiny.save(tmp_path / "model", architecture)
    settings = [f"model={start}", f"sft.data={files}/chats.jsonl", "sft.lora=true", "sft.steps=10"]
    settings += [f"ppo.reward={files}/rewards.py:short", "ppo.steps=3", "ppo.epochs=1", "ppo.temperature=0.7"]
    settings += ["ppo.max_new_tokens=12", "ppo.test_prompts=0", "gradient_checkpointing=true"]
    assert tiny.trueup("run", *settings, "--out", tmp_path / "run") == 0
    log = tiny.read_jsonl(tmp_path / "run" / "ppo" / "metrics.jsonl")
    assert abs(log[0]["kl"]) < 1e-4 < abs(log[2]["kl"])
    assert column(log, "ratio_change").max() < 1e-5


def test_in_bf16_the_ratio_starts_from_the_training_forward_and_the_gap_is_logged(align):
    _, log = align("ppo.steps=2", "precision=bf16")
    assert not column(log, "ratio_change")[::2].any() and column(log, "ratio_change")[1::2].all()
    assert 0 < log[-1]["sampler_gap"] < 0.1


def test_constant_rewards_move_nothing_far(align):
    metrics, log = align("ppo.steps=3", reward="constant")
    assert np.isfinite(column(log, "loss")).all() and abs(metrics["kl"]) < 0.5


@pytest.mark.parametrize("guard", ["true", "false"])
def test_passing_the_kl_budget_stops_with_a_checkpoint(align, tmp_path, guard):
    metrics, log = align("ppo.steps=40", "ppo.kl_budget=0.3", f"ppo.guard={guard}")
    assert "kl_budget" in metrics["stopped"] and 0 < metrics["episodes"] < 40 * 32
    assert column(log, "kl").max() <= 0.3
    assert (tmp_path / "ppo" / "model.safetensors").is_file()


def test_the_kl_weight_adapts_unless_it_is_fixed(align, monkeypatch):
    falling = column(align("ppo.steps=6", "ppo.kl_target=50")[1], "kl_weight")[::2]
    assert falling == pytest.approx([0.05] * 4 + [0.05 * 0.95, 0.05 * 0.95**2])  # only in the second half
    monkeypatch.setattr(kl_control, "DEFAULT_KL_TARGET", 0.01)
    weights = column(align("ppo.steps=8", "ppo.kl_target=null")[1], "kl_weight")
    assert weights.min() == 0.05 and weights[-1] > 0.08
    assert set(column(align("ppo.steps=8", "ppo.kl_weight=0.05")[1], "kl_weight")) == {0.05}


def test_an_answer_without_an_end_is_penalised(align, monkeypatch):
    stopped = []
    rewards = []

    def recording_rollouts(*arguments, **options):
        rollouts = collect_rollouts(*arguments, **options)
        stopped.extend(answer["stopped"] for answer in rollouts.answers)
        return rollouts

    def recording_rewards(log_ratio, scores, *rest):
        rewards.extend(scores.tolist())
        return token_rewards(log_ratio, scores, *rest)

    monkeypatch.setattr(ppo, "collect_rollouts", recording_rollouts)
    monkeypatch.setattr(ppo, "token_rewards", recording_rewards)
    align("ppo.steps=1", "ppo.max_new_tokens=8", "ppo.guard=false", "ppo.test_prompts=0", reward="constant")
    assert set(zip(stopped, rewards, strict=True)) == {(True, 0.0), (False, -1.0)}


@pytest.mark.parametrize("lora", [True, False])
def test_training_changes_neither_reward_nor_reference_and_keeps_no_logits(chain, files, tmp_path, lora):
    context, prompts = context_and_prompts(chain / "sft", chain / "reward", files, tmp_path, lora=lora)
    policy = context.policy
    rollouts = collect_rollouts(context, prompts, 0, with_critic_features=True)
    batch = make_experiences(rollouts, torch.ones(sum(rollouts.lengths)))
    trainer = Trainer(context.job, policy, [adamw(policy.model.parameters(), 1e-2)], 3)
    trainer.fit([batch] * 3, partial(ppo.ppo_loss, context.job.config))

    now = token_logprobs(policy, [batch[0].sequence], [batch[0].targets], 0.7)
    assert not torch.allclose(now, rollouts.logprobs[0], atol=1e-2)
    completions = [
        Completion(Request(prompt.ids, 24, 0.7), answer["tokens"], logprobs.tolist())
        for prompt, answer, logprobs in zip(prompts, rollouts.answers, rollouts.logprobs, strict=True)
    ]
    assert context.reference.kl(completions) == pytest.approx([0] * len(completions), abs=1e-4)
    finished = [row for row, answer in enumerate(rollouts.answers) if answer["stopped"]]
    scores_now = context.same_tokenizer_reward_model.score_ids([rollouts.sequences[row] for row in finished])
    assert scores_now == pytest.approx([rollouts.scores[row] for row in finished], abs=1e-4)
    tensors = [*rollouts.logprobs, *rollouts.reference_log_ratios, *rollouts.critic_features]
    assert max(t.untyped_storage().nbytes() / 4 / len(t) for t in tensors) < policy.model.config.vocab_size


def test_a_reward_model_with_another_tokenizer_of_the_same_size_gets_text(chain, files, tmp_path):
    scorer = load_scoring_model(chain / "reward", tiny.CPU, "fp32")
    words = tiny.tokenizer(vocab_size=400)
    words.add_tokens([f"filler{n}" for n in range(len(scorer.network.codec.tokenizer) - 400)])
    other = tiny.save(tmp_path / "other", words=words)
    context, prompts = context_and_prompts(other, chain / "reward", files, tmp_path)
    assert context.policy.model.config.vocab_size == scorer.network.model.config.vocab_size
    rollouts = collect_rollouts(context, prompts, 0, with_critic_features=True)
    replies = [tiny.assistant(answer["text"]) for answer in rollouts.answers]
    expected = scorer([[*prompt.turns, reply] for prompt, reply in zip(prompts, replies, strict=True)])
    assert rollouts.scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("stage", ["pretrain", "sft", "ppo", "ppo/adapter"])
def test_folders_load_in_plain_transformers_and_peft_with_our_logits(chain, stage):
    if stage == "ppo/adapter":
        plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(chain / "sft"), chain / stage)
    else:
        plain = AutoModelForCausalLM.from_pretrained(chain / stage)
    ours = load_policy(chain / stage.removesuffix("/adapter"), tiny.CPU, "fp32")
    ids = ours.codec.encode_prompt([tiny.user("Where does the fox live? 여우는 어디에 살아?")])
    logits = ours.model.lm_head(hidden_states(ours, [ids], [np.arange(len(ids))]))
    assert_close(logits, plain(torch.tensor(ids).long()[None]).logits[0], atol=1e-4, rtol=0)


def test_the_aligned_model_chats_and_stops_in_plain_transformers(chain):
    model, words = (
        AutoModelForCausalLM.from_pretrained(chain / "ppo"),
        AutoTokenizer.from_pretrained(chain / "ppo"),
    )
    prompt = words.apply_chat_template(
        [tiny.user("What colour is the owl?")], add_generation_prompt=True, return_tensors="pt"
    )
    assert words.decode(model.generate(**prompt, max_new_tokens=60)[0]).endswith(".<|im_end|>")
    assert model.config.use_cache
