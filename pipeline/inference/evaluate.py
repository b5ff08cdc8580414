"""`trueup eval`: measure a model's perplexity, or how well it does a task."""

import json
from functools import partial
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import sources_in
from trueup.configs.sources import Reading
from trueup.data.formats.labelled import LabelledText, read_labelled_texts
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import Sources
from trueup.pipeline.inference import predict
from trueup.pipeline.inference.chunks import map_in_chunks
from trueup.pipeline.inference.likelihood_tasks import PROBLEM_PARSERS, evaluate_perplexity, evaluate_problems
from trueup.pipeline.run.formatting import format_value
from trueup.pipeline.run.models import find_policy, manifest_of
from trueup.stages.engine.metrics.classification import answers, task_scores
from trueup.stages.engine.metrics.text import answer_scores, summary_scores, translation_scores
from trueup.stages.engine.runtime.console import say

TASKS = ("perplexity", *PROBLEM_PARSERS, *predict.TASKS)
GENERATION_METRICS = {"translation": translation_scores, "summary": summary_scores, "answer": answer_scores}


def print_evaluation(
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
    if task not in TASKS:
        raise UserError(f"--task {task} is not known. Choose from {', '.join(TASKS)}.")
    if task != "perplexity" and (train or max_length):
        raise UserError("--train and --max-length go with --task perplexity. Leave them out.")
    if task not in GENERATION_METRICS:
        predict.refuse_examples(examples, shots)

    if task == "perplexity":
        metrics = evaluate_perplexity(find_policy(name), data, train, max_length)
    elif task in PROBLEM_PARSERS:
        metrics = evaluate_problems(find_policy(name), task, data)
    elif task == "labels":
        metrics = _evaluate_classifier(name, data)
    else:
        metrics = _evaluate_generation(name, task, data, examples, shots)

    if as_json:
        print(json.dumps(metrics))
        return
    for key, value in metrics.items():
        print(f"{key:<26}{format_value(value)}")


def _evaluate_classifier(name: str, data: str) -> dict[str, Any]:
    folder, _ = predict.find_model(name, "labels")
    # The test file is read with the same columns as the training file.
    manifest = manifest_of(folder)
    reading = Reading(columns=manifest["config"].get("columns") if manifest else None)
    records = _read_test_set(reading.sources(list(sources_in(data, "finetune"))), labelled=True)
    network, task = predict.open_classifier(folder)
    task.check(records)
    for record in records:
        task.target(record)  # This raises for an unknown label, before any time is spent on the model.
    predictions, seconds = map_in_chunks("reading", partial(answers, network, task), records)
    return task_scores(task, records, predictions) | {"records": len(records), "seconds": seconds}


def _evaluate_generation(
    name: str, task: str, data: str, examples: str | None, shots: int | None
) -> dict[str, Any]:
    folder, _ = predict.find_model(name, task)
    records = _read_test_set(sources_in(data, "translate"), labelled=False)
    generate = predict.open_generator(folder, task, examples, shots, records)
    records.sort(key=lambda record: len(record.texts[0]))  # Texts of similar length batch more efficiently.
    outputs, seconds = map_in_chunks("reading", generate, [record.texts[0] for record in records])
    references = [record.label for record in records]
    return GENERATION_METRICS[task](outputs, references) | {"records": len(records), "seconds": seconds}


def _read_test_set(sources: Sources, *, labelled: bool) -> list[LabelledText]:
    stats = ReadStats()
    records = read_labelled_texts(sources, stats, labelled=labelled)
    for reason, count in stats.dropped.items():
        say(f"Left out of the test: {count:,} {reason}.")
    return records
