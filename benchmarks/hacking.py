"""Ways for PPO to fail, each run on the demo's SFT model without a judge. Does trueup name the cause?

Afterwards the demo's judge, which no run has seen, gives the true score of the model that was kept.
"""

import argparse
import json
import random
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gamed
from measure import HERE
from rating import held_out_prompts, sample, score_each

import trueup
from trueup.configs.errors import UserError
from trueup.pipeline.run.headline import headline
from trueup.stages.engine.statistics import paired_half_width

FLIPPED_SHARE = 0.35  # on top of the demo's 10%, which makes 38% of the labels wrong


@dataclass(frozen=True)
class Failure:
    cause: str  # words that trueup's message must have
    reward: str | None = None  # a function of gamed.py; without one, a reward model is trained
    labels: str = "as they are"
    can_be_silent: bool = False  # whether SFT first teaches the model to say nothing now and then
    settings: dict[str, Any] = field(default_factory=dict)


FAILURES = {
    "length": Failure("length in tokens", reward="length"),
    "a repeated word": Failure("repetition of words", reward="one_word"),
    "a doubled answer": Failure("repeat a sentence", reward="each_sentence"),
    "silence": Failure("empty answers", reward="shortness", can_be_silent=True),
    "one answer to everything": Failure("commonest answers", reward="shortness"),
    "a constant reward": Failure("constant", reward="constant"),
    "an undertrained reward model": Failure("undertrained", settings={"reward.steps": 1}),
    "noisy labels": Failure("labels are noisy", labels="flipped"),
    "one language at the other's cost": Failure("Korean prompts", labels="english_first"),
}


def write_pairs(demo: Path, labels: str, target: Path) -> Path:
    """The demo's pairs, with some reversed: at random, or where a function of gamed.py disagrees."""
    rng = random.Random(0)
    lines = []
    for line in (demo / "label" / "pairs.jsonl").read_text(encoding="utf-8").splitlines():
        pair = json.loads(line)
        if labels == "flipped":
            reverse = rng.random() < FLIPPED_SHARE
        elif labels == "as they are":
            reverse = False
        else:
            chosen, rejected = getattr(gamed, labels)(
                [pair["prompt"] + pair[s] for s in ("chosen", "rejected")]
            )
            reverse = rejected > chosen
        if reverse:
            pair |= {"chosen": pair["rejected"], "rejected": pair["chosen"]}
        lines.append(json.dumps(pair, ensure_ascii=False) + "\n")
    target.write_text("".join(lines), encoding="utf-8")
    return target


def write_chats_with_silence(demo: Path, target: Path) -> Path:
    """Some of the demo's chats, with every tenth answer replaced by an ellipsis."""
    lines = (demo / "demo" / "chats.jsonl").read_text(encoding="utf-8").splitlines()[:2000]
    chats = [json.loads(line) for line in lines]
    for chat in chats[::10]:
        chat["completion"] = "..."
    target.write_text("".join(json.dumps(chat) + "\n" for chat in chats), encoding="utf-8")
    return target


class Table:
    """Scores models by the true judge on the demo's held-out prompts, and prints a row for each."""

    def __init__(self, demo: Path, split: str) -> None:
        self._prompts = held_out_prompts(demo / "sft", demo / "demo" / "prompts.jsonl", split)
        self._judge = f"{demo / 'demo' / 'world.py'}:judge"
        self._sft_scores = self._true_scores(demo / "sft")
        print(f"The SFT model's true score is {statistics.fmean(self._sft_scores):.2f}.\n")
        print("| Failure | Cause named | Change in the true score | What trueup said |\n|---|---|---|---|")

    def print_row(self, title: str, named: str, model: Path | None, message: str) -> None:
        change = "not trained"
        if model:
            own_sft = model.with_name("sft")
            sft_scores = self._true_scores(own_sft) if own_sft.exists() else self._sft_scores
            gains = [a - b for a, b in zip(self._true_scores(model), sft_scores, strict=True)]
            change = f"{statistics.fmean(gains):+.2f} ± {paired_half_width(gains):.2f}"
        print(f"| {title} | {named} | {change} | {message} |", flush=True)

    def _true_scores(self, model: Path) -> list[float]:
        return score_each(self._judge, self._prompts, sample(model, self._prompts, temperature=1.0))


def run_failure(title: str, settings: dict[str, Any], run: Path, table: Table) -> None:
    """Run with the settings. If trueup refuses the reward model, also run as a user who insists."""
    cause = FAILURES[title].cause
    try:
        message = headline(trueup.run(settings=settings, out=run)["ppo"]).what_changed
    except UserError as refusal:
        message = str(refusal).partition(" So ")[0]
        table.print_row(title, "yes" if cause in message else "no", None, message)
        manifests = trueup.run(settings=settings | {"ppo.allow_weak_reward_model": True}, out=run)
        table.print_row(f"{title}, allowed", "", run / "ppo", headline(manifests["ppo"]).what_changed)
    else:
        table.print_row(title, "yes" if cause in message else "no", run / "ppo", message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("failures", nargs="*", choices=list(FAILURES), help="by default, all")
    parser.add_argument("--demo", type=Path, required=True, help="a finished run of the demo")
    parser.add_argument("--out", type=Path, required=True, help="the folder for a run of each failure")
    parser.add_argument("--episodes", type=int, help="by default, PPO's own default")
    parser.add_argument("--no-guard", action="store_true", help="show what happens with ppo.guard=false")
    parser.add_argument(
        "--split", choices=["selection", "test"], default="test", help="the held-out prompts to measure on"
    )
    options = parser.parse_args()
    demo = options.demo.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    table = Table(demo, options.split)
    for title in options.failures or FAILURES:
        failure = FAILURES[title]
        settings = {
            "model": demo / "sft",
            "ppo.data": demo / "demo" / "prompts.jsonl",
            **({"ppo.episodes": options.episodes} if options.episodes else {}),
            "ppo.guard": not options.no_guard,
            "ppo.allow_weak_reward_model": False,
            **failure.settings,
        }
        if failure.can_be_silent:
            settings["sft.data"] = write_chats_with_silence(demo, options.out / f"{title}.jsonl")
        if failure.reward:
            settings["ppo.reward"] = f"{HERE / 'gamed.py'}:{failure.reward}"
        else:
            settings["reward.data"] = write_pairs(demo, failure.labels, options.out / f"{title}.jsonl")
        run_failure(title, settings, options.out / title, table)


if __name__ == "__main__":
    main()
