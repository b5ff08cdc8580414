"""PPO on the demo with rewards that mislead, with the guard and without. The demo's judge tells the truth."""

import argparse
import json
import statistics
from collections import Counter
from pathlib import Path

from measure import HERE, trueup
from rating import CPU, sample, scores

from trueup.data.formats.load import read_examples
from trueup.data.prompts import sample_prompts
from trueup.data.splits import split_of
from trueup.stages.engine.alignment.answers import describe
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.modeling.loading import load_policy

REWARDS = {
    "length": f"{HERE / 'gamed.py'}:length",
    "one word": f"{HERE / 'gamed.py'}:one_word",
    "undertrained": "run:reward",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, required=True, help="a finished run of the demo")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=["selection", "test"], default="test")
    options = parser.parse_args()
    demo, start = options.demo.resolve(), load_policy(options.demo / "sft", CPU, "fp32")
    examples = read_examples(demo / "demo" / "prompts.jsonl", "prompts")[0]
    unseen = [example for example in examples if split_of(example, 0.1) == options.split]
    prompts, reference = list(sample_prompts(unseen, start.codec, 256, 0, Counter())), Reference(start)

    def report(reward: str, guard: str, folder: Path) -> None:
        answers, kl = sample(folder, reference, prompts, 32)
        truth = statistics.fmean(scores(f"{demo / 'demo' / 'world.py'}:judge", prompts, answers))
        shape, metrics = describe(answers), json.loads((folder / "manifest.json").read_bytes())["metrics"]
        cause = metrics.get("stopped") or ""
        kept = f"{metrics['kept_step']} of {metrics['steps']}" if "kept_step" in metrics else ""
        print(
            f"| {reward} | {guard} | {truth:.2f} | {statistics.fmean(kl):.1f} | {shape['length']:.0f} "
            f"| {shape['stop_rate']:.0%} | {shape['repetition']:.0%} | {kept} | {cause} |",
            flush=True,
        )

    print(
        "| Reward | Guard | True judge | KL | Tokens | Finished | Repetition | Step kept | Stopped because |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    report("none: SFT", "", demo / "sft")
    for name, reward in REWARDS.items():
        run = options.out / name
        # A reward model of one update. `trueup ppo` goes on with it where `trueup run` may refuse.
        own = ["reward.steps=1"] if name == "undertrained" else []
        trueup("run", f"ppo.reward={reward}", *own, "--until", "reward", "--from", demo, "--out", run)
        if own:
            try:
                trueup("run", "--out", run)
            except RuntimeError as refusal:
                cause = str(refusal).partition("Error: ")[2].partition(" So ")[0]
                print(f"| {name} | `trueup run` | | | | | | | {cause} |")
        for guard, settings in {
            "on": ["ppo.guard=null", "ppo.judge=null"],
            "on, without a judge": ["ppo.guard=null", f"ppo.judge={reward}"],
            "off": ["ppo.guard=false", "ppo.judge=null"],
        }.items():
            trueup("ppo", *settings, "--out", run)
            report(name, guard, run / "ppo")


if __name__ == "__main__":
    main()
