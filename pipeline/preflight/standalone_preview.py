"""The data of `finetune` and `translate` as those stages will see it, found without loading any weights."""

from collections import Counter
from typing import Any

import numpy as np

from trueup.configs.schema import Recipe
from trueup.data.formats.labelled import LabelledText, split_hash_of_text
from trueup.data.formats.task_encoding import encode_task_inputs, task_of
from trueup.data.io.records import ReadStats
from trueup.data.splits import split_train_held_out
from trueup.data.stats import EXAMPLES_SHOWN, SAMPLE_RECORDS, Report, counted, measured
from trueup.data.types import Tokens
from trueup.stages import finetune, translate
from trueup.stages.engine.generation.translation import sentence_ids


def preview_labels(
    recipe: Recipe, cases: list[LabelledText], stats: ReadStats, tokenizer: Any, context: int
) -> Report:
    task, tokenizer = (
        task_of(cases, recipe.finetune.task),
        finetune.task_tokenizer(recipe, tokenizer, context),
    )
    sample = encode_task_inputs(task, _some(cases), tokenizer, cut=False)
    facts = _facts(recipe, "finetune", cases, stats, sample, tokenizer)
    counts = (
        Counter(task.classes[int(task.target(case))] for case in cases) if task.classes else Counter[str]()
    )
    return Report(facts | {"task": task.kind, "graded": task.graded, "classes": dict(counts.most_common())})


def preview_translations(recipe: Recipe, cases: list[LabelledText], stats: ReadStats) -> Report:
    tokenizer = translate.new_tokenizer(recipe, cases)
    sample = [sentence_ids(tokenizer, [*case.texts, case.label]) for case in _some(cases)]
    return Report(_facts(recipe, "translate", cases, stats, sample, tokenizer), tokenizer=tokenizer)


def _facts(
    recipe: Recipe,
    stage: str,
    cases: list[LabelledText],
    stats: ReadStats,
    sample: list[list[Tokens]],
    tokenizer: Any,
) -> dict[str, Any]:
    lengths, limit = [max(map(len, own)) for own in sample], tokenizer.model_max_length
    facts = counted(stage, stats, len(cases)) | measured(lengths, limit)
    facts["duplicates"] = len(cases) - len({(case.texts, case.choices, case.label) for case in cases})
    facts["with_cut_text" if stage == "finetune" else "too_long_to_use"] = float(
        np.mean(np.array(lengths) > limit)
    )
    facts["training_records"] = len(split_train_held_out(cases, recipe.held_out, split_hash_of_text)[0])
    facts["sequences_per_record"] = float(np.mean(list(map(len, sample))))
    facts["tokens_per_record"] = float(np.mean([sum(min(len(ids), limit) for ids in own) for own in sample]))
    facts["examples"] = [
        [
            [
                [" ".join(map(tokenizer.decode, own)), False],
                *([[case.label, True]] if stage == "finetune" else []),
            ]
        ]
        for case, own in zip(_some(cases)[:EXAMPLES_SHOWN], sample, strict=False)
    ]
    return facts


def _some(cases: list[LabelledText]) -> list[LabelledText]:
    return cases[:: -(-len(cases) // SAMPLE_RECORDS)]
