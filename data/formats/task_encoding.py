"""What kind of task some labelled cases are, and the sequences that GPT-1 makes of each."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tokenizers import Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from trueup.configs.errors import UserError
from trueup.configs.schema import TaskKind
from trueup.data.formats.labelled import LabelledText
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import as_number, shown
from trueup.data.tokenizer import PAD, start_of_text
from trueup.data.types import Tokens

START, DELIMITER, EXTRACT = TASK_TOKENS = ("<|start|>", "<|delimiter|>", "<|extract|>")
MAX_CLASSES = 1000
MAX_GRADES_AS_CLASSES = 3  # of a pair: entailment has three, and similarity scales have five or six
_FORMS = {
    "classification": "one text",
    "entailment": "two texts",
    "similarity": "two texts",
    "multiple-choice": "a text and choices",
}


@dataclass(frozen=True)
class Task:
    """Without classes, the answer is one of a case's choices or else a grade, `offset + scale * output`."""

    kind: TaskKind
    classes: list[str] = field(default_factory=list)
    offset: float = 0.0
    scale: float = 1.0

    @property
    def graded(self) -> bool:
        return not self.classes and self.kind != "multiple-choice"

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {_key(name): number for number, name in enumerate(self.classes)}

    def target(self, case: LabelledText) -> float:
        """The number of the case's class or choice, or its grade as the model is to put it out."""
        if self.graded:
            return (_grade(case) - self.offset) / self.scale
        if not self.classes:
            return int(_grade(case))
        if _key(case.label) not in self._numbers:
            raise UserError(
                f"{case.where}: the model has not learned the label {shown(case.label)}. "
                f"Use one of {', '.join(self.classes[:10])}{', ...' * (len(self.classes) > 10)}."
            )
        return self._numbers[_key(case.label)]

    def name(self, case: LabelledText, answer: float) -> str:
        """From a target back to a label, a choice or a grade."""
        if self.graded:
            return f"{self.offset + self.scale * answer:.4g}"
        return (self.classes or case.choices)[int(answer)]

    def check(self, cases: Sequence[LabelledText]) -> None:
        for case in cases:
            if (form := _form(case)) != _FORMS[self.kind]:
                raise UserError(f"{case.where}: {self.kind} takes {_FORMS[self.kind]}, and this is {form}.")

    def inputs(self, case: LabelledText) -> list[Any]:
        """A text or a pair of texts for each of the case's sequences."""
        if self.kind == "multiple-choice":
            return [(case.texts[0], choice) for choice in case.choices]
        if self.kind == "similarity":  # which has no order
            return [case.texts, case.texts[::-1]]
        return [case.texts if self.kind == "entailment" else case.texts[0]]


def task_of(cases: Sequence[LabelledText], kind: TaskKind | None) -> Task:
    first = cases[0]
    spelled = {_key(case.label): case.label for case in reversed(cases)}
    counts = Counter(_key(case.label) for case in cases)
    numbers = [key for key in spelled if isinstance(key, float)]
    numeric = sum(counts[key] for key in numbers) > 0.9 * len(cases)  # an n/a among grades is no class
    fractional = not all(number.is_integer() for number in numbers)
    if not kind:
        scaled = fractional or (numeric and len(numbers) > MAX_GRADES_AS_CLASSES)
        pair: TaskKind = "similarity" if scaled else "entailment"
        kind = "multiple-choice" if first.choices else pair if len(first.texts) > 1 else "classification"
    Task(kind).check(cases)
    if kind == "multiple-choice":
        return Task(kind)
    if len(spelled) < 2:
        raise UserError(
            f"Every label is {shown(first.label)}, so there is nothing to learn. Check columns.label."
        )
    if fractional or (kind == "similarity" and numeric and len(numbers) > 2):
        grades = list(map(_grade, cases))
        return Task(kind, [], float(np.mean(grades)), float(np.std(grades)))
    if len(spelled) > MAX_CLASSES or len(spelled) == len(cases) > 10:
        raise UserError(
            f"{len(cases):,} records have {len(spelled):,} different labels, such as {shown(first.label)}. "
            f"Check columns.label: classes must recur, and be {MAX_CLASSES:,} at most."
        )
    if counts[_key(first.label)] == 1 and sorted(counts.values())[1] >= 10:
        raise UserError(
            f"{first.where}: no other record has the label {shown(first.label)}, so this looks like a "
            "header. Give columns by its names, or remove the record."
        )
    return Task(kind, [spelled[key] for key in sorted(spelled, key=lambda key: (isinstance(key, str), key))])


def with_task_tokens(tokenizer: Any, max_length: int) -> Any:
    """A copy that puts the marks around a text or a pair by itself, and so does in plain transformers."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.add_special_tokens([*TASK_TOKENS, PAD])
    opening = [*tokenizer.convert_ids_to_tokens(start_of_text(tokenizer)), START]
    backend.post_processor = processors.TemplateProcessing(
        [*opening, "$A", EXTRACT],
        [*opening, "$A", DELIMITER, "$B", EXTRACT],
        [(name, backend.token_to_id(name)) for name in {*opening, *TASK_TOKENS}],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=tokenizer.eos_token,
        pad_token=PAD,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,
    )


def encode_task_inputs(
    task: Task, cases: Sequence[LabelledText], tokenizer: Any, *, cut: bool = True
) -> list[list[Tokens]]:
    """Each case's sequences. Where one is too long, its longer text loses its end."""
    inputs = [task.inputs(case) for case in cases]
    flat = [own for case in inputs for own in case]
    encoded = iter(tokenizer(flat, truncation=cut, verbose=False)["input_ids"] if flat else ())
    return [[np.array(next(encoded), np.int32) for _ in case] for case in inputs]


def _grade(case: LabelledText) -> float:
    if isinstance(grade := _key(case.label), str):
        raise UserError(
            f"{case.where}: the label must be a number such as 4.5, not {shown(case.label)}. "
            "Fix the record, or empty the label to leave it out."
        )
    return float(grade)


def _form(case: LabelledText) -> str:
    count = len(case.texts)
    return (
        "a text and choices" if case.choices else {1: "one text", 2: "two texts"}.get(count, f"{count} texts")
    )


@functools.lru_cache(maxsize=4096)
def _key(label: str) -> Any:
    """What makes two labels one class: Positive is positive, and 1.0 is 1."""
    try:
        return as_number(label, "", "")
    except Malformed:
        return unicodedata.normalize("NFKC", label).casefold()
