"""Run trueup and its peers in turn on the same work, and print time, peak memory and their ratios."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from flops import matmul_rate
from jobs import JOBS, Bench, model_flops
from measure import Measurement


def print_rows(job: str, results: dict[str, list[Measurement]]) -> None:
    def median(runs: list[Measurement], field: str) -> float:
        return float(statistics.median(getattr(run, field) for run in runs))

    ours = next(iter(results.values()))
    for side, runs in results.items():
        seconds = sorted(run.seconds for run in runs)
        ratios = [median(runs, field) / median(ours, field) for field in ("seconds", "wall", "memory")]
        cells = [
            f"{median(runs, 'seconds'):.2f} ({seconds[0]:.2f}-{seconds[-1]:.2f})",
            f"{median(runs, 'wall'):.1f}",
            f"{median(runs, 'memory'):.2f}",
            "" if runs is ours or job == "light" else ", ".join(f"{ratio:.2f}" for ratio in ratios),
            "" if runs[0].quality is None else f"{runs[0].quality:.3f}",
        ]
        print(f"| {job} | {side} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, required=True, help="preference pairs, such as an HH-RLHF file")
    parser.add_argument("--text", type=Path, required=True, help="a corpus, such as some TinyStories")
    parser.add_argument("--ppo-python", default=sys.executable, help="a Python that has TRL 1.12.0")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--records", type=int, default=32, help="chats or pairs to train on or score")
    parser.add_argument(
        "--lengths", type=int, nargs=2, default=(0, 256), help="fewest and most tokens in a chat"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    print("| Job | Side | Work, s (range) | Process, s | Peak GB | Ratios of these to trueup | Held-out |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        inputs = (options.pairs.resolve(), options.text.resolve(), options.records, tuple(options.lengths))
        bench = Bench(options.model, *inputs, options.ppo_python, Path(work))
        for job in options.jobs:
            sides = JOBS[job](bench)
            # In turn, so that a slow spell of the machine falls on every side.
            rounds = [[measure() for measure in sides.values()] for _ in range(options.repeats)]
            print_rows(job, {side: [runs[index] for runs in rounds] for index, side in enumerate(sides)})
            if flops := model_flops(bench, job):
                rate, limit = flops / statistics.median(runs[0].seconds for runs in rounds), matmul_rate()
                print(f"  {job}: {rate / limit:.0%} of {limit / 1e9:.0f} GFLOP/s", file=sys.stderr)


if __name__ == "__main__":
    main()
