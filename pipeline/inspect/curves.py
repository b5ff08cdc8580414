"""A stage's log as curves of a few points, however long it is and while it is still being written."""

import json
import math
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from trueup.stages.engine.job import METRICS_FILE

Line = dict[str, Any]
LINES_READ = 4000
_BARS = "▁▂▃▄▅▆▇█"


def read_log(folder: Path) -> list[Line]:
    """The log's lines, or an even sample of them that has the first and the last."""
    try:
        with (folder / METRICS_FILE).open("rb") as file:
            size, lines = file.seek(0, 2), []
            file.seek(0)
            if size <= LINES_READ * 1000:
                lines = file.readlines()
                lines = lines[: -2 : len(lines) // LINES_READ + 1] + lines[-2:]
            else:  # by position, so that the time does not grow with the log
                for place in (*range(0, size, size // LINES_READ), size - 100_000):
                    file.seek(place)
                    file.readline(-1 if place else 0)
                    lines.append(file.readline())
                lines += file.readlines()[-2:]
    except FileNotFoundError:  # the stage has just begun, or has just finished and moved
        return []
    by_step = {}
    for text in lines:
        with suppress(ValueError, KeyError, TypeError):  # the last may be half written
            line = json.loads(text)
            by_step[int(line["step"])] = line
    return [by_step[step] for step in sorted(by_step)]


def curve(log: list[Line], x: str, y: str, points: int) -> tuple[list[float], list[float]]:
    """Up to that many points, each the mean of a run of lines."""
    rows = [(line[x], line[y]) for line in log if _is_number(line.get(x)) and _is_number(line.get(y))]
    count = min(points, len(rows))
    runs = [rows[len(rows) * index // count : len(rows) * (index + 1) // count] for index in range(count)]
    return [fmean(a for a, _ in run) for run in runs], [fmean(b for _, b in run) for run in runs]


def sparkline(values: list[float]) -> str:
    low, span = min(values), max(values) - min(values)
    return "".join(_BARS[round((len(_BARS) - 1) * (value - low) / span) if span else 0] for value in values)


def curve_names(log: list[Line]) -> list[str]:
    """What is worth drawing. The loss of PPO and GRPO says nothing."""
    sampled = bool(log) and "kl" in log[0]
    return [
        name
        for name in (("reward", "kl", "length") if sampled else ("loss", "accuracy"))
        if log and name in log[0]
    ]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
