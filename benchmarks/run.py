"""Run trueup and its peers in turn on the same work, and print time, peak memory and their ratios."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import aside
import jobs
import learning
import scale
from bench import DEVICE, Bench, Sides
from costs import matmul_rate
from measure import Measurement

from trueup.stages.engine.runtime.device import pick_dtype

JOBS: dict[str, Callable[[Bench], Sides]] = {
    "sft": jobs.sft,
    "reward": jobs.reward,
    "ppo": jobs.ppo,
    "ppo-4": partial(jobs.ppo, samples=4),
    "pretrain": jobs.pretrain,
    "sample-1": partial(jobs.sample, rows=1),
    "sample-32": partial(jobs.sample, rows=32),
    "score": jobs.score,
    "light": jobs.light,
    "same-reward": learning.same_reward,
    "corpus": scale.corpus,
    "growth": scale.growth,
    "critic": learning.critic,
    "finetune": partial(aside.finetune, lm_weight=0.5),
    "finetune-plain": partial(aside.finetune, lm_weight=0),
    "translate": aside.translate,
    "beams": partial(aside.beams, sentences=1000),
    "beams-1": partial(aside.beams, sentences=1),
    "prompted": aside.prompted,
}
# The options that name a job's data, if that is not --pairs.
NEEDS = {
    **dict.fromkeys(("pretrain", "corpus", "critic"), ("text",)),
    **dict.fromkeys(("finetune", "finetune-plain"), ("labelled",)),
    **dict.fromkeys(("translate", "prompted"), ("parallel",)),
    **dict.fromkeys(("beams", "beams-1"), ("parallel", "translator")),
    "growth": ("pairs", "text"),
    "same-reward": (),
}


def whole_path(name: str) -> Path:
    return Path(name).resolve()


def spread(values: list[float], digits: int) -> str:
    """The median, and the range if there is one."""
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low}-{high})"


def print_rows(job: str, results: dict[str, list[Measurement]], limit: float) -> None:
    def median(runs: list[Measurement], field: str) -> float:
        return float(statistics.median(getattr(run, field) for run in runs))

    ours = next(iter(results.values()))
    for side, runs in results.items():
        ratios = [median(runs, field) / median(ours, field) for field in ("seconds", "wall", "memory")]
        qualities = {name: [run.quality[name] for run in runs if run.quality] for name in runs[0].quality}
        cells = [
            spread([run.seconds for run in runs], 2),
            f"{median(runs, 'wall'):.1f}",
            f"{median(runs, 'memory'):.2f}",
            ""
            if runs is ours or job in ("light", "corpus", "growth")
            else ", ".join(f"{ratio:.2f}" for ratio in ratios),
            f"{median(runs, 'flops') / median(runs, 'seconds') / limit:.0%}" if runs[0].flops else "",
            ", ".join(f"{name} {spread(values, 3)}" for name, values in qualities.items()),
        ]
        print(f"| {job} | {side} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=whole_path, help="preference pairs, such as an HH-RLHF file")
    parser.add_argument("--text", type=whole_path, help="stories, such as some TinyStories")
    parser.add_argument("--labelled", help="texts with classes, such as SST-2")
    parser.add_argument("--parallel", help="translations, such as [train.en,train.de] of Multi30k")
    parser.add_argument("--translator", type=whole_path, help="a run's translate folder, for --parallel")
    parser.add_argument("--ppo-python", default=sys.executable, help="a Python that has TRL 1.12.0")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, help="all that have their data")
    parser.add_argument("--records", type=int, default=32, help="chats or pairs to train on or score")
    parser.add_argument(
        "--batch", type=int, default=8, help="chats or pairs per update; PPO takes twice that"
    )
    parser.add_argument(
        "--lengths", type=int, nargs=2, default=(0, 256), help="fewest and most tokens in a chat"
    )
    parser.add_argument(
        "--quick", action="store_true", help="keep bf16 weights and no checkpointing for TRL's SFT and reward"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    lacking = {
        job: [name for name in NEEDS.get(job, ["pairs"]) if not getattr(options, name)] for job in JOBS
    }
    chosen = options.jobs or [job for job in JOBS if not lacking[job]]
    for job in filter(lacking.get, chosen):
        parser.error(f"{job} needs --{lacking[job][0]}")

    limit = matmul_rate(DEVICE, pick_dtype("auto", DEVICE, 1024), seconds=2)
    print(f"Large matrix products run at {limit / 1e9:.0f} GFLOP/s here.\n")
    print("| Job | Side | Work, s | Process, s | Peak GB | Ratios of these | Of that rate | Held-out |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        os.environ["TRUEUP_CACHE"] = str(Path(work) / "cache")
        inputs = (options.pairs, options.text, options.records, options.batch)
        bench = Bench(
            options.model,
            *inputs,
            tuple(options.lengths),
            options.quick,
            options.ppo_python,
            Path(work),
            options.labelled,
            options.parallel,
            options.translator,
        )
        for job in chosen:
            sides = JOBS[job](bench)
            # In turn, so that a slow spell of the machine falls on every side.
            rounds = [[measure() for measure in sides.values()] for _ in range(options.repeats)]
            print_rows(
                job, {side: [runs[index] for runs in rounds] for index, side in enumerate(sides)}, limit
            )


if __name__ == "__main__":
    main()
