"""SIGKILL a run at random moments, resume it each time, and compare it with an uninterrupted run."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from trueup.configs.stage_specs import CHAIN

# A short demo through every stage. It saves a checkpoint after every step, so that some kills hit a save.
SETTINGS = [
    "demo",
    "align=ppo,dpo,grpo",
    "checkpoint_minutes=0",
    "pretrain.size=2",
    "pretrain.steps=100",
    "sft.steps=150",
    "label.prompts=1500",
    "reward.steps=100",
    "reward.calibration_prompts=16",
    "ppo.episodes=1024",
    "ppo.test_prompts=32",
    "ppo.pretrain_weight=0.1",
    "dpo.steps=60",
    "grpo.steps=20",
]


def without_timings(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if "seconds" not in name}


def read_results(run: Path) -> dict[str, Any]:
    """What must be equal between two runs, by file: all weights and labels, and all metrics but timings."""
    results: dict[str, Any] = {}
    for stage in CHAIN:
        for path in (run / stage).rglob("*"):
            name = str(path.relative_to(run))
            if path.suffix == ".safetensors" or path.name == "pairs.jsonl":
                results[name] = path.read_bytes()
            elif path.name == "metrics.jsonl":
                results[name] = [without_timings(json.loads(line)) for line in path.read_bytes().splitlines()]
            elif path.name == "manifest.json":
                results[name] = without_timings(json.loads(path.read_bytes())["metrics"])
    return results


def run_or_kill(arguments: list[str], run: Path, kill_after: float | None = None) -> bool:
    """Start `trueup run`, and kill it after `kill_after` seconds. Returns whether it finished first."""
    command = [sys.executable, "-m", "trueup.pipeline", "run", *arguments, "--out", str(run)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            status = process.wait(kill_after)
        except subprocess.TimeoutExpired:
            process.kill()
            return False
    if status:
        sys.exit(f"The run in {run.name} ended with status {status}.")
    return True


def seconds_in_stages(run: Path) -> float:
    manifests = [json.loads(path.read_bytes()) for path in run.glob("*/manifest.json")]
    return sum(manifest["metrics"]["seconds"] for manifest in manifests)


def first_unfinished_stage(run: Path) -> str:
    return next((stage for stage in CHAIN if not (run / stage).exists()), "the end")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to trueup run.")
    parser.add_argument("--kills", type=int, default=30, help="how many kills in all, over several runs")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the moments of the kills")
    options, extra_arguments = parser.parse_known_args()
    arguments = [*SETTINGS, *extra_arguments]
    rng = random.Random(options.seed)
    kills_by_stage = Counter[str]()
    kills_during_saves = 0
    differences_by_run: list[list[str]] = []

    with tempfile.TemporaryDirectory() as scratch:
        uninterrupted = Path(scratch, "uninterrupted")
        started = time.perf_counter()
        run_or_kill(arguments, uninterrupted)
        total_seconds = time.perf_counter() - started
        expected = read_results(uninterrupted)
        training_seconds = seconds_in_stages(uninterrupted)
        startup_seconds = total_seconds - training_seconds
        # With these bounds most kills fall after the start-up, and a run finishes after about twenty.
        earliest_kill = startup_seconds / 2
        latest_kill = startup_seconds + training_seconds / 8

        while kills_by_stage.total() < options.kills:
            run = Path(scratch, f"killed-{len(differences_by_run)}")
            while True:
                has_kills_left = kills_by_stage.total() < options.kills
                kill_after = rng.uniform(earliest_kill, latest_kill) if has_kills_left else None
                if run_or_kill(arguments, run, kill_after):
                    break
                kills_by_stage[first_unfinished_stage(run)] += 1
                kills_during_saves += any(run.glob(".work/*/draft"))
            actual = read_results(run)
            differences = [name for name in expected | actual if actual.get(name) != expected.get(name)]
            differences_by_run.append(differences)

    print(
        f"{kills_by_stage.total()} kills, by the stage that was due: {dict(kills_by_stage)}. "
        f"{kills_during_saves} left half a checkpoint."
    )
    print(
        f"Of {len(expected)} files, those that differ in each of {len(differences_by_run)} runs: "
        f"{differences_by_run}"
    )
    sys.exit(any(differences_by_run))


if __name__ == "__main__":
    main()
