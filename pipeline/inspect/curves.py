"""Reduces a stage's metrics log to curves of a few points, even if it is huge or is still being written."""

import itertools
import json
import math
import os
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO

from trueup.stages.engine.job import METRICS_FILE

LogLine = dict[str, Any]
Curve = tuple[list[float], list[float]]  # These are the x values and the y values.

MAX_LINES = 4000
# A larger log is sampled by byte offset, so that the time to read it does not grow with its size.
MAX_BYTES_READ_WHOLE = 4_000_000
TAIL_BYTES = 100_000
_BARS = "▁▂▃▄▅▆▇█"


def read_log(folder: Path) -> list[LogLine]:
    """Return a log's lines in order of step. A long log is sampled evenly, with its first and last line."""
    try:
        with (folder / METRICS_FILE).open("rb") as file:
            texts = _sample_lines(file)
    except FileNotFoundError:  # The stage has only just begun, or has just finished and been moved.
        return []
    lines_by_step = {}
    for text in texts:
        with suppress(ValueError, KeyError, TypeError):  # The last line may be half written.
            line = json.loads(text)
            lines_by_step[int(line["step"])] = line
    return [lines_by_step[step] for step in sorted(lines_by_step)]


def _sample_lines(file: BinaryIO) -> list[bytes]:
    """The sample ends with the last two lines, because the very last may be incomplete."""
    size = os.fstat(file.fileno()).st_size
    if size <= MAX_BYTES_READ_WHOLE:
        lines = file.readlines()
        stride = len(lines) // MAX_LINES + 1
        return lines[:-2:stride] + lines[-2:]
    lines = []
    for offset in (*range(0, size, size // MAX_LINES), size - TAIL_BYTES):
        file.seek(offset)
        if offset:
            file.readline()  # Skip the rest of the line that the offset fell in.
        lines.append(file.readline())
    return lines + file.readlines()[-2:]


def curve(log: list[LogLine], x_name: str, y_name: str, max_points: int) -> Curve:
    """Return one metric against another, with each point the mean of some consecutive lines."""
    lines = [line for line in log if _is_number(line.get(x_name)) and _is_number(line.get(y_name))]
    if not lines:
        return [], []
    count = min(max_points, len(lines))
    boundaries = [len(lines) * index // count for index in range(count + 1)]
    buckets = [lines[start:end] for start, end in itertools.pairwise(boundaries)]

    def means(name: str) -> list[float]:
        return [fmean(line[name] for line in bucket) for bucket in buckets]

    return means(x_name), means(y_name)


def sparkline(values: list[float]) -> str:
    low = min(values)
    span = max(values) - low or 1
    return "".join(_BARS[round((len(_BARS) - 1) * (value - low) / span)] for value in values)


def is_on_policy_log(log: list[LogLine]) -> bool:
    """Whether a log is of a stage that samples rollouts at every step, and so measures their KL."""
    return bool(log) and "kl" in log[0]


def curve_names(log: list[LogLine]) -> list[str]:
    """Return the metrics that are worth plotting. A policy-gradient loss says nothing about progress."""
    if not log:
        return []
    names = ("reward", "kl", "length") if is_on_policy_log(log) else ("loss", "accuracy")
    return [name for name in names if name in log[0]]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
