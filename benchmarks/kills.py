"""SIGKILL a run at random moments, start it again each time, and compare it with an unbroken one."""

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

from trueup.configs.schema import CHAIN

# The demo, cut short, through every stage and with a checkpoint after every step, so that kills hit saves.
SETTINGS = [
    *("demo", "align=ppo,dpo,grpo", "checkpoint_minutes=0", "pretrain.size=2", "pretrain.steps=100"),
    *("sft.steps=150", "label.prompts=1500", "reward.steps=100", "reward.calibration_prompts=16"),
    *("ppo.episodes=1024", "ppo.test_prompts=32", "ppo.pretrain_weight=0.1", "dpo.steps=60", "grpo.steps=20"),
]


def outcome(run: Path) -> dict[str, Any]:
    """The bytes of all weights and labels, and every metric but the timings."""

    def untimed(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if "seconds" not in name}

    made: dict[str, Any] = {}
    for path in (path for stage in CHAIN for path in (run / stage).rglob("*")):
        name = str(path.relative_to(run))
        if path.suffix == ".safetensors" or path.name == "pairs.jsonl":
            made[name] = path.read_bytes()
        elif path.name == "metrics.jsonl":
            made[name] = [untimed(json.loads(line)) for line in path.read_bytes().splitlines()]
        elif path.name == "manifest.json":
            made[name] = untimed(json.loads(path.read_bytes())["metrics"])
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to trueup run.")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options, others = parser.parse_known_args()
    command = [sys.executable, "-m", "trueup.pipeline", "run", *SETTINGS, *others, "--out"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    rng, places, in_saves = random.Random(options.seed), Counter[str](), 0

    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        subprocess.run([*command, Path(scratch, "unbroken")], check=True, **quiet)
        whole, expected = time.perf_counter() - started, outcome(Path(scratch, "unbroken"))
        training = sum(
            json.loads(path.read_bytes())["metrics"]["seconds"]
            for path in Path(scratch).glob("*/*/manifest.json")
        )
        # Most kills fall after the start-up, and about twenty of them see a run through.
        startup, stretch = whole - training, training / 8
        verdicts = []
        while places.total() < options.kills:
            run = Path(scratch, f"broken-{len(verdicts)}")
            while True:
                process = subprocess.Popen([*command, run], **quiet)
                moment = (
                    rng.uniform(startup / 2, startup + stretch) if places.total() < options.kills else None
                )
                try:
                    if process.wait(moment):
                        sys.exit(f"A restart ended with status {process.returncode}.")
                    break
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()
                places[next((stage for stage in CHAIN if not (run / stage).exists()), "the end")] += 1
                in_saves += any(run.glob(".work/*/draft"))
            made = outcome(run)
            verdicts.append([name for name in expected | made if made.get(name) != expected.get(name)])
    print(
        f"{places.total()} kills, by the stage that was due: {dict(places)}. "
        f"{in_saves} left half a checkpoint."
    )
    print(f"Of {len(expected)} files, those that differ in each of {len(verdicts)} runs: {verdicts}")
    sys.exit(any(verdicts))


if __name__ == "__main__":
    main()
