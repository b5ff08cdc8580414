"""The jobs of run.py that measure how trueup's time and memory grow with the amount of data."""

import random
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import Bench, Sides
from measure import Measurement, run_stage

from trueup.data.corpus.documents import read_documents


def corpus_path(bench: Bench, size: int) -> Path:
    return bench.work / f"corpus-{size}.txt"


def write_corpus(bench: Bench, size: int) -> Path:
    """Write about `size` characters. A document is random five-word phrases, so that none is a duplicate."""
    words = [word for document, _ in read_documents(bench.text) for word in document.split()]
    phrases = [" ".join(words[start : start + 5]) for start in range(len(words) - 5)]
    rng = random.Random(time.time_ns())  # A new text each time, which the token cache cannot have.
    path = corpus_path(bench, size)
    written = 0
    with path.open("w", encoding="utf-8") as file:
        while written < size:
            document = " ".join(rng.choices(phrases, k=rng.randrange(20, 100)))
            written += file.write(document + "\n<|endoftext|>\n")
    return path


def corpus(bench: Bench) -> Sides:
    """The wall time of `trueup pretrain` for one step, which is nearly all cleaning and tokenising."""

    def run(size: int, *, fresh: bool) -> Measurement:
        path = write_corpus(bench, size) if fresh else corpus_path(bench, size)
        settings = {"pretrain.data": path, "pretrain.steps": 1, "pretrain.size": 4, "held_out": 1e-5}
        measurement = run_stage("pretrain", settings, bench.work / "ours")
        return replace(measurement, seconds=measurement.wall)

    return {
        "100 MB": partial(run, 10**8, fresh=True),
        "1 GB": partial(run, 10**9, fresh=True),
        "1 GB, a second run": partial(run, 10**9, fresh=False),
    }


def growth(bench: Bench) -> Sides:
    """SFT and pretraining, each on some data and on ten times as much."""

    def sft(records: int) -> Measurement:
        settings = bench.supervised("sft", bench.examples[:records], 1e-4)
        return run_stage("sft", settings, bench.work / "ours")

    def pretrain(size: int) -> Measurement:
        settings = {
            "pretrain.data": write_corpus(bench, size),
            "pretrain.epochs": 1,
            "pretrain.vocab_size": 4096,
        }
        return run_stage("pretrain", settings, bench.work / "ours")

    sides: Sides = {}
    for factor in (1, 10):
        sides[f"sft, {factor}x"] = partial(sft, factor * bench.records)
        sides[f"pretrain, {factor}x"] = partial(pretrain, factor * 400_000)
    return sides
