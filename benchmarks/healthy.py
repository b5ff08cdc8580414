"""Runs with sound rewards and no judge. How much of their gain is left with the guard on?

The gain is in the demo's true score for the demo's model, and else in the reward, on test prompts.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from measure import HERE
from rating import CPU, held_out_prompts, sample, score_each
from sentiment import CLASSIFIER, read_openings
from sentiment import MODEL as DISTILGPT2

import trueup
from trueup.pipeline.run.guard_text import guard_lines
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.runtime.hub import model_folder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

type Settings = dict[str, Any]


def healthy_runs(demo: Path, openings: Path, instructions: Path) -> dict[str, tuple[str, Settings]]:
    """Each run's method and settings. Those of published models are short, so that a CPU can do them."""
    animals = {"model": demo / "sft", "ppo.data": demo / "demo" / "prompts.jsonl"}
    reviews = {"model": DISTILGPT2, "ppo.data": openings, "ppo.max_new_tokens": 16, "ppo.best_of": 1}
    chat = {
        "model": SMOLLM2,
        "ppo.data": instructions,
        "ppo.max_new_tokens": 32,
        "ppo.episodes": 384,
        "ppo.batch_size": 16,
        "ppo.best_of": 1,
    }
    labels = {"label.scorer": CLASSIFIER, "label.data": openings, "label.prompts": 600}
    # The classifier is kept out of PPO, so that the second opinion is what watches the reward model.
    labels |= {"label.max_new_tokens": 16, "reward.batch_size": 40, "ppo.judge": "run:reward"}
    return {
        "demo, PPO, reward model": ("ppo", animals | {"ppo.reward": demo / "reward", "ppo.episodes": 4096}),
        "demo, GRPO, reward model": ("grpo", animals | {"ppo.reward": demo / "reward"}),
        "demo, PPO, function": ("ppo", animals | {"ppo.reward": f"{demo / 'demo' / 'world.py'}:judge"}),
        "demo, DPO": (
            "dpo",
            animals
            | {"dpo.data": demo / "label" / "pairs.jsonl", "dpo.steps": 300, "dpo.learning_rate": 2e-4},
        ),
        "distilgpt2, PPO, classifier": ("ppo", reviews | {"ppo.reward": CLASSIFIER}),
        "distilgpt2, PPO, reward model": ("ppo", reviews | labels),
        "SmolLM2, PPO, brevity": ("ppo", chat | {"ppo.reward": f"{HERE / 'sound_rewards.py'}:brevity"}),
        "SmolLM2, PPO, fullness": ("ppo", chat | {"ppo.reward": f"{HERE / 'sound_rewards.py'}:fullness"}),
    }


def train(method: str, settings: Settings, run: Path, demo: Path) -> tuple[float, dict[str, Any]]:
    """Returns the gain over the starting model, and the stage's metrics."""
    metrics = trueup.run(settings=settings | {"align": method}, out=run)[method]["metrics"]
    if settings["model"] != demo / "sft":
        return metrics[f"{method}_reward"] - metrics["sft_reward"], metrics
    prompts = held_out_prompts(demo / "sft", demo / "demo" / "prompts.jsonl", "test")
    before, after = (
        score_each(f"{demo / 'demo' / 'world.py'}:judge", prompts, sample(model, prompts, temperature=1.0))
        for model in (demo / "sft", run / method)
    )
    return statistics.fmean(after) - statistics.fmean(before), metrics


def write_openings(reviews: Path, target: Path) -> Path:
    openings = read_openings(reviews, load_policy(model_folder(DISTILGPT2), CPU, "fp32").codec)
    target.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in sorted(openings)), "utf-8")
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run only those whose title has this text")
    parser.add_argument("--demo", type=Path, required=True, help="a finished run of the demo")
    parser.add_argument("--reviews", type=Path, required=True, help="reviews, as a TSV with a Text column")
    parser.add_argument("--instructions", type=Path, required=True, help="short prompts for a chat model")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    options = parser.parse_args()
    demo = options.demo.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    openings = write_openings(options.reviews, options.out / "openings.jsonl")

    print(
        "| Run | Gain, guard off | Gain, guard on | Share kept | What the guard did |\n|---|---|---|---|---|"
    )
    for title, (method, settings) in healthy_runs(demo, openings, options.instructions).items():
        if options.only not in title:
            continue
        run = options.out / title
        guarded, metrics = train(method, settings | {f"{method}.guard": True}, run, demo)
        actions = guard_lines(metrics)
        # A guard that never steps in leaves the same weights as none, which a test shows.
        free = train(method, settings | {f"{method}.guard": False}, run, demo)[0] if actions else guarded
        cells = [
            title,
            f"{free:+.2f}",
            f"{guarded:+.2f}",
            f"{guarded / free:.0%}",
            "; ".join(actions) or "nothing",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
