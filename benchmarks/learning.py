"""The jobs that ask whether PPO learns as well as it runs. Each repeat has a seed of its own."""

import itertools
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import CPU, Bench, Sides, describe
from measure import HERE, Measurement, Settings, run_process, run_stage, sweep, trueup
from rating import sample, scores

from trueup.data.corpus.documents import read_documents
from trueup.data.formats.load import read_examples
from trueup.data.prompts import Prompt, sample_prompts
from trueup.data.splits import split_of
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.modeling.loading import load_policy

KL_WEIGHT = 0.05  # trueup's default, in standard deviations of the reward
# What counts as the same. Both sides end near one optimum, where two runs differ by about this much.
REWARD_SLACK, KL_SLACK = 0.02, 0.1


class Task:
    """A starting policy, a reward and prompts, with one way to measure any side's result."""

    def __init__(self, start: Path, reward: Path | str, prompts: Path, new_tokens: int) -> None:
        self.settings: Settings = {"model": start, "ppo.reward": reward, "ppo.data": prompts}
        self.settings |= {"ppo.max_new_tokens": new_tokens, "ppo.test_prompts": 0}
        self.settings |= {"ppo.kl_weight": KL_WEIGHT, "ppo.guard": False}  # as the peer has them
        policy = load_policy(start, CPU, "fp32")
        self.codec, self.reference, self.reward = policy.codec, Reference(policy), reward
        self.examples, self.new_tokens = read_examples(prompts, "prompts")[0], new_tokens
        self.deviation = statistics.stdev(self.answer(start, "selection")["reward"])
        self.rated(Measurement(0, 0, 0), start, "test")  # prints where both sides start

    def prompts(self, split: str) -> list[Prompt]:
        own = [example for example in self.examples if split_of(example, 0.1) == split]
        return list(sample_prompts(own, self.codec, 10**6, 0, Counter()))

    def answer(self, folder: Path, split: str) -> dict[str, list[float]]:
        prompts = list(itertools.islice(itertools.cycle(self.prompts(split)), 32_000 // self.new_tokens))
        answers, kl = sample(folder, self.reference, prompts, self.new_tokens)
        tokens = [len(answer["tokens"]) for answer in answers]
        return {"reward": scores(self.reward, prompts, answers), "KL": kl, "tokens": tokens}

    def rated(self, measurement: Measurement, folder: Path, split: str) -> Measurement:
        quality = {name: statistics.fmean(values) for name, values in self.answer(folder, split).items()}
        quality["objective"] = quality["reward"] / self.deviation - KL_WEIGHT * quality["KL"]
        print(f"  {split}: {measurement.seconds:.1f} s, {quality}", file=sys.stderr, flush=True)
        return replace(measurement, quality=quality)


def with_seeds(side: Callable[[str, int], Measurement]) -> Callable[[], Measurement]:
    """Settings are chosen with seed 0 on the selection prompts. The figures come from other ones of both."""
    seeds = itertools.count(1)
    return lambda: side("test", next(seeds))


def same_reward(bench: Bench) -> Sides:
    """TRL gets 2,048 episodes on the demo. trueup gets the fewest that reach its reward at its KL."""
    demo = bench.work / "demo"
    trueup("run", "demo", "--until", "reward", "--out", demo)
    task = Task(demo / "sft", demo / "reward", demo / "demo" / "prompts.jsonl", 32)
    tokens = bench.write("prompts", ({"input_ids": prompt.ids.tolist()} for prompt in task.prompts("train")))
    job = {"model": demo / "sft", "reward": demo / "reward", "tokens": tokens, "samples": 1, "new_tokens": 32}
    job |= {"episodes": 2048, "batch": 64, "micro_batch": 64, "precision": "fp32"}
    options = {"kl_coef": KL_WEIGHT * task.deviation, "missing_eos_penalty": task.deviation}
    options["stop_token_id"] = task.codec.end_of_turn

    def peer(settings: Settings, split: str, seed: int) -> Measurement:
        measurement = bench.peer("ppo", job | settings | {"options": options | {"seed": seed}})
        return task.rated(measurement, bench.work / "peer", split)

    def ours(episodes: int, split: str, seed: int) -> Measurement:
        settings = task.settings | {"ppo.episodes": episodes, "ppo.batch_size": 64, "seed": seed}
        return task.rated(run_stage("ppo", settings, bench.work / "ours"), bench.work / "ours" / "ppo", split)

    trials = []

    def loss(settings: Settings) -> float:
        trials.append(peer(settings, "selection", 0).quality)
        return -trials[-1]["objective"]

    best = sweep(loss, {"rate": [7.5e-4, 2.5e-4, 2e-3], "epochs": [2, 4]})
    goal = max(trials, key=lambda quality: quality["objective"])

    least, most = (1 - REWARD_SLACK) * goal["reward"], (1 + KL_SLACK) * goal["KL"]
    for episodes in (2048, 3072, 4096, 6144):
        reached = ours(episodes, "selection", 0).quality
        if reached["reward"] >= least and reached["KL"] <= most:
            break
    return {
        f"trueup, {episodes} episodes": with_seeds(partial(ours, episodes)),
        f"TRL 1.12.0, 2048 episodes ({describe(best)})": with_seeds(partial(peer, best)),
    }


def critic(bench: Bench) -> Sides:
    """Stories of up to 128 tokens, with trueup's critic and with a whole trained model as the critic."""
    run = bench.work / "stories"
    run_stage("pretrain", {"pretrain.data": bench.text, "pretrain.epochs": 1}, run)
    openings = (" ".join(story.split()[:12]) for story, _ in read_documents(bench.text))
    prompts = bench.write("openings", ({"prompt": opening} for opening in openings))
    task = Task(run / "pretrain", f"{HERE / 'mood.py'}:cheer", prompts, 128)

    def side(rate: float | None, split: str, seed: int) -> Measurement:
        full = partial(run_process, sys.executable, HERE / "full_critic.py", run / "pretrain", rate)
        settings = task.settings | {"ppo.episodes": 1280, "seed": seed}
        measurement = run_stage("ppo", settings, bench.work / "ours", full if rate else trueup)
        return task.rated(measurement, bench.work / "ours" / "ppo", split)

    best = sweep(lambda own: -side(own["rate"], "selection", 0).quality["objective"], {"rate": [5e-4, 2e-3]})
    return {
        "small critic": with_seeds(partial(side, None)),
        f"full critic ({describe(best)})": with_seeds(partial(side, best["rate"])),
    }
