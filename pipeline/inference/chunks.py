"""Runs a model over many records a chunk at a time, with a progress bar."""

import time
from collections.abc import Callable

from trueup.stages.engine.runtime.console import progress

CHUNK_SIZE = 256


def map_in_chunks[Input, Output](
    title: str, work: Callable[[list[Input]], list[Output]], inputs: list[Input], chunk_size: int = CHUNK_SIZE
) -> tuple[list[Output], float]:
    """Return the output for each input, and the seconds that the work took."""
    started = time.perf_counter()
    outputs: list[Output] = []
    with progress(title, len(inputs)) as advance:
        for start in range(0, len(inputs), chunk_size):
            chunk = inputs[start : start + chunk_size]
            outputs += work(chunk)
            advance(len(chunk))
    return outputs, time.perf_counter() - started
