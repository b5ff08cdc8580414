"""Slices of the test prompts, by what is known of them. A gain in the mean can hide a loss in one."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.prompts import Prompt
from trueup.data.scripts import script_of
from trueup.data.types import Example, Record, column_value

MIN_PROMPTS = 8  # A smaller slice could never be clearly worse.
MAX_VALUE_CHARACTERS = 40

type Slices = dict[str, list[int]]  # the indices of the prompts, by a title such as "Korean prompts"


def slice_prompts(prompts: Sequence[Prompt], column: str | None) -> Slices:
    """The slices by source file, by the record's `column`, by script, and by length within each script."""
    by_script = slices_by_script(prompts)
    slices = _grouped([f"prompts from {prompt.file}" for prompt in prompts])
    if column:
        values = [_value_in(prompt.record, column) or "empty" for prompt in prompts]
        slices |= _grouped([f"prompts whose {column} is {value}" for value in values])
    slices |= by_script

    # Token counts differ so much between scripts that all the long prompts could be those of one.
    for title, indices in by_script.items():
        lengths = np.array([len(prompts[index].ids) for index in indices])
        short, long = np.quantile(lengths, [1 / 3, 2 / 3])
        if short < long:
            noun = title if len(by_script) > 1 else "prompts"
            slices[f"short {noun}"] = np.compress(lengths <= short, indices).tolist()
            slices[f"long {noun}"] = np.compress(lengths >= long, indices).tolist()
    return {title: indices for title, indices in slices.items() if MIN_PROMPTS <= len(indices) < len(prompts)}


def slices_by_script(prompts: Sequence[Prompt]) -> Slices:
    return _grouped([f"{prompt_script(prompt) or 'other'} prompts" for prompt in prompts])


def prompt_script(prompt: Prompt) -> str | None:
    return script_of(prompt.turns[-1]["content"])


def check_column(examples: Sequence[Example], column: str | None, stage: str) -> None:
    """Refuse a column that no record has, before any time is spent on training."""
    if column and not any(_value_in(example.record, column) for example in examples):
        names = ", ".join(map(str, examples[0].record or ()))
        raise UserError(f"{stage}.slice_by={column}, but no prompt has that column. The first has: {names}.")


def _value_in(record: Record | None, column: str) -> str:
    """The column's value as a short text, which is empty if there is none."""
    value = column_value(record, column)
    return "" if value is None else " ".join(str(value).split())[:MAX_VALUE_CHARACTERS]


def _grouped(titles: Sequence[str]) -> Slices:
    slices = defaultdict(list)
    for index, title in enumerate(titles):
        slices[title].append(index)
    return dict(sorted(slices.items()))
