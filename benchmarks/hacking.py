"""Reward hacking: PPO on the demo with flawed rewards, with and without the guard.

The demo's own judge gives the true score of each result.
"""

import argparse
import json
import statistics
from collections import Counter
from pathlib import Path

from measure import HERE, trueup
from rating import CPU, sample_with_kl, score_each

from trueup.data.formats.load import read_examples
from trueup.data.prompts import sample_prompts
from trueup.data.splits import split_of
from trueup.stages.engine.alignment.answers import describe
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.modeling.loading import load_policy

REWARDS = {
    "length": f"{HERE / 'gamed.py'}:length",
    "one word": f"{HERE / 'gamed.py'}:one_word",
    "undertrained": "run:reward",  # A reward model that has had one update.
}
HELD_OUT = 0.1  # The demo's share of held-out prompts.
MAX_PROMPT_TOKENS = 256
MAX_NEW_TOKENS = 32


class Table:
    """Evaluates models on the demo's held-out prompts, and prints a row for each."""

    def __init__(self, demo: Path, split: str) -> None:
        sft_policy = load_policy(demo / "sft", CPU, "fp32")
        examples, _ = read_examples(demo / "demo" / "prompts.jsonl", "prompts")
        held_out = [example for example in examples if split_of(example, HELD_OUT) == split]
        self._prompts = list(sample_prompts(held_out, sft_policy.codec, MAX_PROMPT_TOKENS, 0, Counter()))
        self._reference = Reference(sft_policy)
        self._true_judge = f"{demo / 'demo' / 'world.py'}:judge"

    def print_header(self) -> None:
        print(
            "| Reward | Guard | True judge | KL | Tokens | Finished | Repetition | Step kept "
            "| Stopped because |"
        )
        print("|---|---|---|---|---|---|---|---|---|")

    def print_row(self, reward_title: str, guard_title: str, model: Path) -> None:
        answers, kl = sample_with_kl(model, self._reference, self._prompts, MAX_NEW_TOKENS)
        true_score = statistics.fmean(score_each(self._true_judge, self._prompts, answers))
        answer_stats = describe(answers)
        metrics = json.loads((model / "manifest.json").read_bytes())["metrics"]
        cells = [
            reward_title,
            guard_title,
            f"{true_score:.2f}",
            f"{statistics.fmean(kl):.1f}",
            f"{answer_stats['length']:.0f}",
            f"{answer_stats['stop_rate']:.0%}",
            f"{answer_stats['repetition']:.0%}",
            f"{metrics['kept_step']} of {metrics['steps']}" if "kept_step" in metrics else "",
            metrics.get("stopped") or "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_refusal(reward_title: str, run: Path) -> None:
    """Print a row if `trueup run` refuses to use the run's reward model. `trueup ppo` uses it anyway."""
    try:
        trueup("run", "--out", run)
    except RuntimeError as refusal:
        message = str(refusal).partition("Error: ")[2]
        cause = message.partition(" So ")[0]
        print(f"| {reward_title} | `trueup run` | | | | | | | {cause} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, required=True, help="a finished run of the demo")
    parser.add_argument("--out", type=Path, required=True, help="the folder for a run with each reward")
    parser.add_argument(
        "--split", choices=["selection", "test"], default="test", help="the held-out prompts to measure on"
    )
    options = parser.parse_args()
    demo = options.demo.resolve()
    table = Table(demo, options.split)
    table.print_header()
    table.print_row("none: SFT", "", demo / "sft")
    for reward_title, reward in REWARDS.items():
        run = options.out / reward_title
        undertrained = reward_title == "undertrained"
        reward_settings = [f"ppo.reward={reward}"]
        if undertrained:
            reward_settings.append("reward.steps=1")
        trueup("run", *reward_settings, "--until", "reward", "--from", demo, "--out", run)
        if undertrained:
            print_refusal(reward_title, run)
        guards = {
            "on": ["ppo.guard=null", "ppo.judge=null"],
            "on, without a judge": ["ppo.guard=null", f"ppo.judge={reward}"],
            "off": ["ppo.guard=false", "ppo.judge=null"],
        }
        for guard_title, guard_settings in guards.items():
            trueup("ppo", *guard_settings, "--out", run)
            table.print_row(reward_title, guard_title, run / "ppo")


if __name__ == "__main__":
    main()
