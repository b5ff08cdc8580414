"""The data of `finetune` and `translate` as those stages will see it, found without loading any weights."""

from collections import Counter
from typing import Any

import numpy as np

from trueup.configs.schema import Recipe
from trueup.data.formats.labelled import LabelledText, labelled_split_hash
from trueup.data.formats.task_encoding import encode_task_inputs, task_of
from trueup.data.io.records import ReadStats
from trueup.data.splits import evenly_spaced, split_train_held_out
from trueup.data.stats import EXAMPLES_SHOWN, SAMPLE_RECORDS, Report, length_facts, reading_facts
from trueup.data.types import Tokens
from trueup.stages import finetune, translate
from trueup.stages.engine.generation.translation import sentence_ids


def preview_labels(
    recipe: Recipe, records: list[LabelledText], stats: ReadStats, model_tokenizer: Any, max_positions: int
) -> Report:
    task = task_of(records, recipe.finetune.task)
    tokenizer = finetune.task_tokenizer(recipe, model_tokenizer, max_positions)
    sample = encode_task_inputs(task, evenly_spaced(records, SAMPLE_RECORDS), tokenizer, cut=False)
    facts = _facts(recipe, "finetune", records, stats, sample, tokenizer)
    class_counts: Counter[str] = Counter()
    if task.classes:
        class_counts.update(task.classes[int(task.target(record))] for record in records)
    facts |= {"task": task.kind, "graded": task.graded, "classes": dict(class_counts.most_common())}
    return Report(facts)


def preview_translations(recipe: Recipe, records: list[LabelledText], stats: ReadStats) -> Report:
    tokenizer = translate.prepare_data(recipe, records).tokenizer
    sample = [
        sentence_ids(tokenizer, [*record.texts, record.label])
        for record in evenly_spaced(records, SAMPLE_RECORDS)
    ]
    return Report(_facts(recipe, "translate", records, stats, sample, tokenizer), tokenizer=tokenizer)


def _facts(
    recipe: Recipe,
    stage: str,
    records: list[LabelledText],
    stats: ReadStats,
    sample: list[list[Tokens]],
    tokenizer: Any,
) -> dict[str, Any]:
    """`sample` has the sequences of each of the `evenly_spaced` records."""
    max_length = tokenizer.model_max_length
    lengths = [max(map(len, sequences)) for sequences in sample]
    facts = reading_facts(stage, stats, len(records)) | length_facts(lengths, max_length)

    distinct = {(record.texts, record.choices, record.label) for record in records}
    facts["duplicates"] = len(records) - len(distinct)
    # Fine-tuning cuts a text that is too long, and translation leaves the pair out.
    too_long_name = "with_cut_text" if stage == "finetune" else "too_long_to_use"
    facts[too_long_name] = float(np.mean(np.array(lengths) > max_length))
    facts["training_records"] = len(_training_split(recipe, records))
    facts["sequences_per_record"] = float(np.mean([len(sequences) for sequences in sample]))
    token_counts = [sum(min(len(ids), max_length) for ids in sequences) for sequences in sample]
    facts["tokens_per_record"] = float(np.mean(token_counts))

    # An example is a list of sequences, and a sequence is a list of [text, whether it is learned].
    facts["examples"] = []
    for record, sequences in zip(
        evenly_spaced(records, SAMPLE_RECORDS)[:EXAMPLES_SHOWN], sample, strict=False
    ):
        pieces = [[" ".join(map(tokenizer.decode, sequences)), False]]
        if stage == "finetune":
            pieces.append([record.label, True])
        facts["examples"].append([pieces])
    return facts


def _training_split(recipe: Recipe, records: list[LabelledText]) -> list[LabelledText]:
    return split_train_held_out(records, recipe.held_out, labelled_split_hash)[0]
