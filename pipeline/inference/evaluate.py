"""`trueup eval`: how likely a model finds texts and right answers, and how good its own answers are."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from trueup.configs.errors import UserError
from trueup.configs.recipe import sources_in
from trueup.configs.sources import Reading, Source
from trueup.data.corpus.documents import read_documents
from trueup.data.corpus.ngrams import in_batches
from trueup.data.formats import benchmarks
from trueup.data.formats.labelled import LabelledText, read_labelled_texts
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import Sources
from trueup.pipeline.inference import predict
from trueup.pipeline.inference.ngram_baseline import ORDERS, Chains
from trueup.pipeline.run.formatting import shown
from trueup.pipeline.run.models import find_policy, manifest_of, open_policy
from trueup.stages.engine.metrics.classification import answers, task_scores
from trueup.stages.engine.metrics.likelihood import (
    continuations,
    logprobs_and_hits,
    opening_ids,
    plain_ids,
    sliding_windows,
)
from trueup.stages.engine.metrics.text import answer_scores, summary_scores, translation_scores
from trueup.stages.engine.modeling.forward import infer
from trueup.stages.engine.modeling.inference_copy import inference_copy
from trueup.stages.engine.modeling.network import DEFAULT_MAX_LENGTH, Network
from trueup.stages.engine.runtime.console import progress, say
from trueup.stages.engine.statistics import ci_half_width
from trueup.stages.engine.training.causal_lm import Text

PROBLEMS = {"lambada": benchmarks.last_word, "multiple-choice": benchmarks.choice}
WRITTEN = {"translation": translation_scores, "summary": summary_scores, "answer": answer_scores}
CHUNK = 256
MARKOV_TOKENS = 2_000_000  # that the chains learn from; their counts take 200 bytes a token


def evaluate(
    name: str,
    task: str,
    data: str,
    *,
    train: str | None,
    max_length: int | None,
    examples: str | None,
    shots: int | None,
    as_json: bool,
) -> None:
    if task not in (known := ("perplexity", *PROBLEMS, *predict.TASKS)):
        raise UserError(f"--task {task} is not known. Choose from {', '.join(known)}.")
    if task != "perplexity" and (train or max_length):
        raise UserError("--train and --max-length go with --task perplexity. Leave them out.")
    if task in WRITTEN:
        metrics = _of_writing(name, task, data, examples, shots)
    else:
        predict.refuse_examples(examples, shots)
        metrics = (
            _of_labels(name, data)
            if task == "labels"
            else _of_likelihood(name, task, data, train, max_length)
        )
    print(
        json.dumps(metrics)
        if as_json
        else "\n".join(f"{key:<26}{shown(own)}" for key, own in metrics.items())
    )


def _of_labels(name: str, data: str) -> dict[str, Any]:
    folder, _ = predict.find_model(name, "labels")
    trained = Reading(columns=(manifest_of(folder) or {"config": {}})["config"].get("columns"))
    cases = _tested(trained.sources(list(sources_in(data, "finetune"))), labelled=True)
    network, task = predict.open_classifier(folder)
    task.check(cases)
    for case in cases:
        task.target(case)  # an unknown label is found before the work
    given, timing = _in_parts(partial(answers, network, task), cases)
    return task_scores(task, cases, given) | timing


def _of_writing(name: str, task: str, data: str, examples: str | None, shots: int | None) -> dict[str, Any]:
    folder, _ = predict.find_model(name, task)
    cases = _tested(sources_in(data, "translate"), labelled=False)
    write = predict.open_writer(folder, task, examples, shots, cases)
    cases.sort(key=lambda case: len(case.texts[0]))
    written, timing = _in_parts(write, [case.texts[0] for case in cases])
    return WRITTEN[task](written, [case.label for case in cases]) | timing


def _tested(sources: Sources, *, labelled: bool) -> list[LabelledText]:
    stats = ReadStats()
    cases = read_labelled_texts(sources, stats, labelled=labelled)
    for reason, count in stats.dropped.items():
        say(f"Left out of the test: {count:,} {reason}.")
    return cases


def _in_parts(work: Callable[[list[Any]], list[Any]], items: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    started, results = time.perf_counter(), []
    with progress("reading", len(items)) as advance:
        for start in range(0, len(items), CHUNK):
            results += work(items[start : start + CHUNK])
            advance(len(results) - start)
    return results, {"records": len(items), "seconds": time.perf_counter() - started}


def _of_likelihood(
    name: str, task: str, data: str, train: str | None, max_length: int | None
) -> dict[str, Any]:
    folder, sources = find_policy(name), sources_in(data, "pretrain")
    problems = benchmarks.read_problems(sources, PROBLEMS[task]) if task in PROBLEMS else []
    documents = [] if problems else [text for text, _ in read_documents(sources)]
    if not (problems or documents):
        raise UserError(f"{data} has no text. Give a file with some.")
    taught = sources_in(train, "pretrain") if train else []
    network = inference_copy(open_policy(folder, "fp32"))  # published figures are exact ones
    made = manifest_of(folder)
    if made and made["stage"] == "pretrain" and "model" not in made["inputs"]:
        max_length = max_length or made["config"]["max_length"]  # it has never seen a longer text
    started = time.perf_counter()
    metrics = (
        _accuracy(network, problems) if problems else _perplexity(network, documents, taught, max_length)
    )
    return metrics | {"seconds": time.perf_counter() - started}


def _accuracy(network: Network, problems: list[benchmarks.Problem]) -> dict[str, Any]:
    options = [option for problem in problems for option in problem.options]
    logprobs, hits = _measure(network, continuations(network, options)).T
    if len(options) == len(problems):
        right, extra = hits, {"perplexity": math.exp(-logprobs.mean())}
    else:
        ends, gold = np.cumsum([len(own.options) for own in problems])[:-1], [own.right for own in problems]
        right, by_character = (
            np.equal([own.argmax() for own in np.split(scores, ends)], gold)
            for scores in (logprobs, logprobs / [len(text) - 1 for _, text in options])
        )
        extra = {"accuracy_by_character": float(by_character.mean())}
    spread = ci_half_width([[float(own)] for own in right])
    return {"accuracy": float(right.mean()), "accuracy_margin": spread, **extra, "records": len(problems)}


def _perplexity(
    network: Network, documents: list[str], taught: list[Source], length: int | None
) -> dict[str, Any]:
    if length and length > network.max_positions:
        raise UserError(
            f"--max-length {length}, but the model's context is {network.max_positions} tokens. Lower it."
        )
    length = length or min(network.max_positions, DEFAULT_MAX_LENGTH)
    words = network.codec.tokenizer
    opening = opening_ids(network)

    def tokenised(texts: Iterable[str]) -> Iterator[list[int]]:
        return (opening + ids for batch in in_batches(texts) for ids in plain_ids(network, batch))

    sequences = list(tokenised(documents))
    windows = [own for ids in sequences for own in sliding_windows(np.array(ids, np.int32), length)]
    tokens, size = sum(own.terms for own in windows), sum(len(text.encode()) for text in documents)
    chains, learned = Chains(len(words)), 0
    for ids in tokenised(text for text, _ in read_documents(taught)):
        chains.learn(ids)
        if (learned := learned + len(ids)) >= MARKOV_TOKENS:
            break
    nats = {"": -float(_measure(network, windows)[:, 0].sum())}
    nats |= zip(
        (f"markov_{order}_" for order in ORDERS), chains.nats(sequences, learning=not taught), strict=True
    )
    metrics: dict[str, Any] = {}
    for prefix, own in nats.items():
        metrics |= {
            f"{prefix}perplexity": math.exp(own / tokens),
            f"{prefix}bits_per_byte": own / math.log(2) / size,
        }
    return metrics | {"tokens": tokens, "max_length": length}


def _measure(network: Network, texts: list[Text]) -> Any:
    """(texts, 2): the log-probability of each one's targets, and whether all were the likeliest."""

    def measure(own: list[Text]) -> list[tuple[float, float]]:
        found = infer(network, logprobs_and_hits, [text.ids for text in own], [text.targets for text in own])
        return [(float(values[:, 0].double().sum()), float(values[:, 1].all())) for values in found]

    return np.array(_in_parts(measure, texts)[0])
