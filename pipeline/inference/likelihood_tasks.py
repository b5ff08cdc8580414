"""The tasks of `trueup eval` that need only log-probabilities: perplexity, LAMBADA and multiple choice."""

import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueup.configs.errors import UserError
from trueup.configs.recipe import sources_in
from trueup.configs.sources import Source
from trueup.data.corpus.documents import read_documents
from trueup.data.corpus.ngrams import in_batches
from trueup.data.formats import benchmarks
from trueup.pipeline.inference.chunks import map_in_chunks
from trueup.pipeline.inference.ngram_baseline import ORDERS, MarkovBaseline
from trueup.pipeline.run.models import manifest_of, open_policy
from trueup.stages.engine.metrics.likelihood import (
    continuations,
    document_start_ids,
    encode_plain,
    logprobs_and_hits,
    sliding_windows,
)
from trueup.stages.engine.modeling.forward import infer
from trueup.stages.engine.modeling.inference_copy import inference_copy
from trueup.stages.engine.modeling.network import DEFAULT_MAX_LENGTH, Network
from trueup.stages.engine.statistics import accuracy_metrics, bits_per_byte
from trueup.stages.engine.training.causal_lm import Text

PROBLEM_PARSERS = {"lambada": benchmarks.read_lambada, "multiple-choice": benchmarks.read_multiple_choice}
# The Markov baseline trains on no more tokens than this, because its counts take 200 bytes per token.
MAX_MARKOV_TOKENS = 2_000_000


def evaluate_problems(folder: Path, task: str, data: str) -> dict[str, Any]:
    """Measure accuracy on LAMBADA or multiple-choice problems."""
    problems = benchmarks.read_problems(sources_in(data, "pretrain"), PROBLEM_PARSERS[task])
    network = _open_in_fp32(folder)
    started = time.perf_counter()
    options = [option for problem in problems for option in problem.options]
    logprobs, is_greedy = _score_targets(network, continuations(network, options))
    if len(options) == len(problems):
        # With one option, as in LAMBADA, the model is right if greedy decoding would write that option.
        is_correct = is_greedy
        extra_metrics = {"perplexity": math.exp(-logprobs.mean())}
    else:
        is_correct = _picks_right_option(problems, logprobs)
        # The space that begins each continuation does not count as a character.
        characters = [len(continuation) - 1 for _, continuation in options]
        is_correct_by_character = _picks_right_option(problems, logprobs / characters)
        extra_metrics = {"accuracy_by_character": float(is_correct_by_character.mean())}
    return {
        **accuracy_metrics(is_correct),
        **extra_metrics,
        "records": len(problems),
        "seconds": time.perf_counter() - started,
    }


def evaluate_perplexity(folder: Path, data: str, train: str | None, max_length: int | None) -> dict[str, Any]:
    """Measure the perplexity and bits per byte of a model and of the Markov baselines.

    The baselines are trained on `train`. Without it, they learn from the test text as they go through it.
    """
    documents = [text for text, _ in read_documents(sources_in(data, "pretrain"))]
    if not documents:
        raise UserError(f"{data} has no text. Give a file with some.")
    train_sources = sources_in(train, "pretrain") if train else []
    network = _open_in_fp32(folder)
    window_length = _window_length(network, folder, max_length)
    started = time.perf_counter()

    sequences = list(_tokenise(network, documents))
    windows: list[Text] = []
    for token_ids in sequences:
        windows += sliding_windows(np.array(token_ids, np.int32), window_length)
    token_count = sum(window.terms for window in windows)
    byte_count = sum(len(text.encode()) for text in documents)

    baseline = _train_baseline(network, train_sources)
    logprobs, _ = _score_targets(network, windows)
    nats_by_prefix = {"": -float(logprobs.sum())}
    for order, nats in zip(ORDERS, baseline.nats(sequences, train_online=not train_sources), strict=True):
        nats_by_prefix[f"markov_{order}_"] = nats

    metrics: dict[str, Any] = {}
    for prefix, nats in nats_by_prefix.items():
        metrics[f"{prefix}perplexity"] = math.exp(nats / token_count)
        metrics[f"{prefix}bits_per_byte"] = bits_per_byte(nats, byte_count)
    seconds = time.perf_counter() - started
    return metrics | {"tokens": token_count, "max_length": window_length, "seconds": seconds}


def _open_in_fp32(folder: Path) -> Network:
    """Lower precision would make the figures differ from published ones."""
    return inference_copy(open_policy(folder, "fp32"))


def _window_length(network: Network, folder: Path, max_length: int | None) -> int:
    manifest = manifest_of(folder)
    if not max_length and manifest and manifest["stage"] == "pretrain" and "model" not in manifest["inputs"]:
        # A model that was trained from scratch has never seen a longer sequence than this.
        max_length = manifest["config"]["max_length"]
    if max_length and max_length > network.max_positions:
        raise UserError(
            f"--max-length {max_length} is more than the model's context of {network.max_positions} tokens. "
            "Lower it."
        )
    return max_length or min(network.max_positions, DEFAULT_MAX_LENGTH)


def _tokenise(network: Network, documents: Iterable[str]) -> Iterator[list[int]]:
    start_ids = document_start_ids(network)
    for batch in in_batches(documents):
        for token_ids in encode_plain(network, batch):
            yield start_ids + token_ids


def _train_baseline(network: Network, sources: list[Source]) -> MarkovBaseline:
    baseline = MarkovBaseline(len(network.codec.tokenizer))
    token_count = 0
    for token_ids in _tokenise(network, (text for text, _ in read_documents(sources))):
        baseline.train(token_ids)
        token_count += len(token_ids)
        if token_count >= MAX_MARKOV_TOKENS:
            break
    return baseline


def _picks_right_option(problems: list[benchmarks.Problem], scores: NDArray[Any]) -> NDArray[np.bool_]:
    """For each problem, whether its right option scores highest. `scores` has all options, in order."""
    boundaries = np.cumsum([len(problem.options) for problem in problems])[:-1]
    picks = [option_scores.argmax() for option_scores in np.split(scores, boundaries)]
    return np.equal(picks, [problem.right for problem in problems])


def _score_targets(network: Network, texts: list[Text]) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each text, return its targets' total log-probability, and 1 if each was the likeliest token."""

    def score(chunk: list[Text]) -> list[tuple[float, float]]:
        sequences = [text.ids for text in chunk]
        targets = [text.targets for text in chunk]
        outputs = infer(network, logprobs_and_hits, sequences, targets)
        return [(float(output[:, 0].double().sum()), float(output[:, 1].all())) for output in outputs]

    rows, _ = map_in_chunks("reading", score, texts)
    logprobs, is_greedy = np.array(rows).T
    return logprobs, is_greedy
