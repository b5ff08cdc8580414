"""Running one side of a job in a process of its own, and finding the peer's best settings."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
Settings = dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    seconds: float  # of the work itself
    wall: float  # of the whole process, with imports, loading and saving
    memory: float  # peak resident gigabytes
    quality: dict[str, float] = field(default_factory=dict)  # on held-out data
    flops: float | None = None  # that the model's matrices need for the work


def run_process(*command: object) -> tuple[str, float, float]:
    """Standard output, seconds and peak gigabytes. `wait4` limits the benchmarks to Linux and macOS."""
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as output,
        tempfile.TemporaryFile("w+", encoding="utf-8") as errors,
    ):
        started = time.perf_counter()
        # Started through a small parent: a child's peak counts its parent's memory at the fork.
        launch = [sys.executable, __file__, *map(str, command)]
        status = subprocess.run(launch, stdout=output, stderr=errors).returncode
        wall = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-3000:]}")
        text, _, peak = output.read().rstrip().rpartition("\n")
        return text, wall, float(peak)


def trueup(*arguments: object) -> tuple[str, float, float]:
    return run_process(sys.executable, "-m", "trueup.pipeline", *arguments)


def run_stage(
    stage: str, settings: Settings, out: Path, command: Callable[..., tuple[str, float, float]] = trueup
) -> Measurement:
    shutil.rmtree(out, ignore_errors=True)
    _, wall, memory = command(stage, *(f"{key}={value}" for key, value in settings.items()), "--out", out)
    metrics = json.loads((out / stage / "manifest.json").read_bytes())["metrics"]
    return Measurement(metrics["train_seconds"], wall, memory)


def run_json(*arguments: object) -> tuple[dict[str, Any], Measurement]:
    """Run a trueup command with --json. Returns its result, and a measurement of the time that it reports."""
    output, wall, memory = trueup(*arguments, "--json")
    result = json.loads(output)
    return result, Measurement(result["seconds"], wall, memory)


def evaluate(model: Path, task: str, data: Path, *options: object) -> dict[str, float]:
    return run_json("eval", model, "--task", task, "--data", data, *options)[0]


def run_script(script: str, job: str, settings: Settings, python: str = sys.executable) -> Measurement:
    output, wall, memory = run_process(python, HERE / script, job, json.dumps(settings, default=str))
    return Measurement(json.loads(output.splitlines()[-1])["seconds"], wall, memory)


def sweep(cost: Callable[[Settings], float], choices: dict[str, list[Any]]) -> Settings:
    """Start from each setting's first choice, and go through the settings in turn, keeping the best."""
    best = {name: values[0] for name, values in choices.items()}
    lowest = None
    for trial in [{}, *({name: value} for name, values in choices.items() for value in values[1:])]:
        value = cost(best | trial)
        print(f"  sweep {best | trial}: {value:.3f}", file=sys.stderr, flush=True)
        if lowest is None or value < lowest:
            best, lowest = best | trial, value
    return best


if __name__ == "__main__":
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
    print(f"\n{usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 1e9}")
    sys.exit(bool(status))
