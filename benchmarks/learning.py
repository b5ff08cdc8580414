"""The jobs of run.py that measure how well PPO learns, as well as how fast. Each repeat has its own seed."""

import itertools
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import DEVICE, Bench, Sides, describe
from measure import HERE, Measurement, Settings, run_process, run_stage, sweep, trueup
from rating import sample_with_kl, score_each

from trueup.data.corpus.documents import read_documents
from trueup.data.formats.load import read_examples
from trueup.data.prompts import Prompt, sample_prompts
from trueup.data.splits import split_of
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.modeling.loading import load_policy

KL_COEF = 0.05  # This is trueup's default, in standard deviations of the reward.
# The relative differences that still count as the same result. Both sides end near one optimum, where two
# runs differ by about this much.
REWARD_TOLERANCE = 0.02
KL_TOLERANCE = 0.1
HELD_OUT = 0.1  # This is trueup's default share of held-out prompts.
EVALUATION_TOKENS = 32_000  # The most tokens that one evaluation samples.


class RlTask:
    """A starting policy, a reward and prompts, with one evaluation for the result of every side."""

    def __init__(self, start: Path, reward: Path | str, prompts_file: Path, max_new_tokens: int) -> None:
        self.settings: Settings = {
            "model": start,
            "ppo.reward": reward,
            "ppo.data": prompts_file,
            "ppo.max_new_tokens": max_new_tokens,
            "ppo.test_prompts": 0,
            # TRL has a fixed KL coefficient and no guard.
            "ppo.kl_weight": KL_COEF,
            "ppo.guard": False,
        }
        policy = load_policy(start, DEVICE, "fp32")
        self.codec = policy.codec
        self._reference = Reference(policy)
        self._reward = reward
        self._examples, _ = read_examples(prompts_file, "prompts")
        self._max_new_tokens = max_new_tokens
        self.reward_std = statistics.stdev(self._sample_and_score(start, "selection")["reward"])
        self.with_quality(Measurement(0, 0, 0), start, "test")  # This prints where both sides start.

    def prompts(self, split: str) -> list[Prompt]:
        examples = [example for example in self._examples if split_of(example, HELD_OUT) == split]
        return list(sample_prompts(examples, self.codec, 10**6, 0, Counter()))

    def with_quality(self, measurement: Measurement, model: Path, split: str) -> Measurement:
        """Evaluate a model, print the result, and add it to the measurement of that model's training."""
        per_answer = self._sample_and_score(model, split)
        quality = {name: statistics.fmean(values) for name, values in per_answer.items()}
        quality["objective"] = quality["reward"] / self.reward_std - KL_COEF * quality["KL"]
        print(f"  {split}: {measurement.seconds:.1f} s, {quality}", file=sys.stderr, flush=True)
        return replace(measurement, quality=quality)

    def _sample_and_score(self, model: Path, split: str) -> dict[str, list[float]]:
        answer_count = EVALUATION_TOKENS // self._max_new_tokens
        prompts = list(itertools.islice(itertools.cycle(self.prompts(split)), answer_count))
        answers, kl = sample_with_kl(model, self._reference, prompts, self._max_new_tokens)
        return {
            "reward": score_each(self._reward, prompts, answers),
            "KL": kl,
            "tokens": [len(answer["tokens"]) for answer in answers],
        }


def with_seeds(side: Callable[[str, int], Measurement]) -> Callable[[], Measurement]:
    """Run a side on the test prompts, with the seeds 1, 2 and so on.

    Settings are tuned with seed 0 on the selection prompts, so the reported figures use neither.
    """
    seeds = itertools.count(1)
    return lambda: side("test", next(seeds))


def same_reward(bench: Bench) -> Sides:
    """TRL gets 2,048 episodes on the demo. trueup gets the fewest that reach TRL's reward at TRL's KL."""
    demo = bench.work / "demo"
    trueup("run", "demo", "--until", "reward", "--out", demo)
    max_new_tokens = 32
    batch_size = 64
    task = RlTask(demo / "sft", demo / "reward", demo / "demo" / "prompts.jsonl", max_new_tokens)
    prompt_rows = [{"input_ids": prompt.ids.tolist()} for prompt in task.prompts("train")]
    trl_job = {
        "model": demo / "sft",
        "reward": demo / "reward",
        "tokens": bench.write("prompts", prompt_rows),
        "samples": 1,
        "new_tokens": max_new_tokens,
        "episodes": 2048,
        "batch": batch_size,
        "micro_batch": batch_size,
        "precision": "fp32",
    }
    # TRL does not normalise rewards, so what trueup gives in standard deviations is scaled for it.
    trl_options = {
        "kl_coef": KL_COEF * task.reward_std,
        "missing_eos_penalty": task.reward_std,
        "stop_token_id": task.codec.end_of_turn,
    }

    def run_trl(settings: Settings, split: str, seed: int) -> Measurement:
        measurement = bench.peer("ppo", trl_job | settings | {"options": trl_options | {"seed": seed}})
        return task.with_quality(measurement, bench.work / "peer", split)

    def run_trueup(episodes: int, split: str, seed: int) -> Measurement:
        settings = task.settings | {"ppo.episodes": episodes, "ppo.batch_size": batch_size, "seed": seed}
        measurement = run_stage("ppo", settings, bench.work / "ours")
        return task.with_quality(measurement, bench.work / "ours" / "ppo", split)

    trl_trials = []

    def try_trl_settings(settings: Settings) -> float:
        quality = run_trl(settings, "selection", 0).quality
        trl_trials.append(quality)
        return -quality["objective"]

    best_settings = sweep(try_trl_settings, {"rate": [7.5e-4, 2.5e-4, 2e-3], "epochs": [2, 4]})
    best_trial = max(trl_trials, key=lambda quality: quality["objective"])
    min_reward = (1 - REWARD_TOLERANCE) * best_trial["reward"]
    max_kl = (1 + KL_TOLERANCE) * best_trial["KL"]
    for episodes in (2048, 3072, 4096, 6144):
        quality = run_trueup(episodes, "selection", 0).quality
        if quality["reward"] >= min_reward and quality["KL"] <= max_kl:
            break
    return {
        f"trueup, {episodes} episodes": with_seeds(partial(run_trueup, episodes)),
        f"TRL 1.12.0, 2048 episodes ({describe(best_settings)})": with_seeds(partial(run_trl, best_settings)),
    }


def critic(bench: Bench) -> Sides:
    """PPO on stories of up to 128 tokens, with trueup's small critic and with a full model as the critic."""
    run = bench.work / "stories"
    run_stage("pretrain", {"pretrain.data": bench.text, "pretrain.epochs": 1}, run)
    openings = (" ".join(story.split()[:12]) for story, _ in read_documents(bench.text))
    prompts_file = bench.write("openings", ({"prompt": opening} for opening in openings))
    task = RlTask(run / "pretrain", f"{HERE / 'mood.py'}:cheer", prompts_file, 128)

    def run_ppo(full_critic_lr: float | None, split: str, seed: int) -> Measurement:
        command = trueup
        if full_critic_lr:
            script = HERE / "full_critic.py"
            command = partial(run_process, sys.executable, script, run / "pretrain", full_critic_lr)
        settings = task.settings | {"ppo.episodes": 1280, "seed": seed}
        measurement = run_stage("ppo", settings, bench.work / "ours", command)
        return task.with_quality(measurement, bench.work / "ours" / "ppo", split)

    def try_full_critic(settings: Settings) -> float:
        return -run_ppo(settings["rate"], "selection", 0).quality["objective"]

    best_settings = sweep(try_full_critic, {"rate": [5e-4, 2e-3]})
    return {
        "small critic": with_seeds(partial(run_ppo, None)),
        f"full critic ({describe(best_settings)})": with_seeds(partial(run_ppo, best_settings["rate"])),
    }
