"""The jobs without a peer, which ask how time and memory grow with the data."""

import random
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import Bench, Sides
from measure import Measurement, run_stage

from trueup.data.corpus.documents import read_documents


def write_corpus(bench: Bench, size: int) -> Path:
    """Documents of random five-word pieces of the text, so that none is a duplicate."""
    words = [word for document, _ in read_documents(bench.text) for word in document.split()]
    pieces = [" ".join(words[start : start + 5]) for start in range(len(words) - 5)]
    path, rng = bench.work / f"corpus-{size}.txt", random.Random(time.time_ns())  # new to the cache
    with path.open("w", encoding="utf-8") as file:
        while size > 0:
            size -= file.write(" ".join(rng.choices(pieces, k=rng.randrange(20, 100))) + "\n<|endoftext|>\n")
    return path


def corpus(bench: Bench) -> Sides:
    """A whole `trueup pretrain` of one step, which is nearly all cleaning and tokenising."""

    def run(size: int, *, fresh: bool) -> Measurement:
        path = write_corpus(bench, size) if fresh else bench.work / f"corpus-{size}.txt"
        settings = {"pretrain.data": path, "pretrain.steps": 1, "pretrain.size": 4, "held_out": 1e-5}
        measurement = run_stage("pretrain", settings, bench.work / "ours")
        return replace(measurement, seconds=measurement.wall)

    return {
        "100 MB": partial(run, 10**8, fresh=True),
        "1 GB": partial(run, 10**9, fresh=True),
        "1 GB, a second run": partial(run, 10**9, fresh=False),
    }


def growth(bench: Bench) -> Sides:
    """SFT and pretraining, each on some data and on ten times that."""

    def sft(records: int) -> Measurement:
        return run_stage("sft", bench.supervised("sft", bench.examples[:records], 1e-4), bench.work / "ours")

    def pretrain(size: int) -> Measurement:
        settings = {
            "pretrain.data": write_corpus(bench, size),
            "pretrain.epochs": 1,
            "pretrain.vocab_size": 4096,
        }
        return run_stage("pretrain", settings, bench.work / "ours")

    sides: Sides = {}
    for times in (1, 10):
        sides[f"sft, {times}x"] = partial(sft, times * bench.records)
        sides[f"pretrain, {times}x"] = partial(pretrain, times * 400_000)
    return sides
