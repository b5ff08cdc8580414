"""Detecting the kind of a `finetune` task, and encoding its examples with GPT-1's input transformations."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tokenizers import Tokenizer, processors
lazy from transformers import PreTrainedTokenizerFast

from trueup.configs.errors import UserError
from trueup.configs.stage_configs import TaskKind
from trueup.data.formats.labelled import LabelledText
from trueup.data.io.fields import excerpt, parse_number
from trueup.data.tokenizer import PAD, start_of_text
from trueup.data.types import Tokens

START = "<|start|>"
DELIMITER = "<|delimiter|>"
EXTRACT = "<|extract|>"
TASK_TOKENS = (START, DELIMITER, EXTRACT)

MAX_CLASSES = 1000
# Pairs of texts with more numeric labels than this are similarity data. Entailment has three classes, and
# similarity scales have five or six grades.
MAX_GRADES_AS_CLASSES = 3
_FORMS = {
    "classification": "one text",
    "entailment": "two texts",
    "similarity": "two texts",
    "multiple-choice": "a text and choices",
}


@dataclass(frozen=True)
class Task:
    """What a fine-tuned model predicts: a class, one of an example's choices, or a grade.

    A grade is a regression target, and equals `offset + scale * output`.
    """

    kind: TaskKind
    classes: list[str] = field(default_factory=list)
    offset: float = 0.0
    scale: float = 1.0

    @property
    def graded(self) -> bool:
        return not self.classes and self.kind != "multiple-choice"

    @functools.cached_property
    def _class_indices(self) -> dict[str, int]:
        return {_class_key(name): index for index, name in enumerate(self.classes)}

    def target(self, example: LabelledText) -> float:
        """The index of the example's class or choice, or its standardized grade."""
        if self.graded:
            return (_grade(example) - self.offset) / self.scale
        if not self.classes:
            return int(_grade(example))
        if _class_key(example.label) not in self._class_indices:
            known = [*self.classes[:10], "..."] if len(self.classes) > 10 else self.classes
            raise UserError(
                f"{example.where}: the model has not learned the label {excerpt(example.label)}. "
                f"Use one of {', '.join(known)}."
            )
        return self._class_indices[_class_key(example.label)]

    def name(self, example: LabelledText, answer: float) -> str:
        """The label, the choice or the grade that a target stands for."""
        if self.graded:
            return f"{self.offset + self.scale * answer:.4g}"
        return (self.classes or example.choices)[int(answer)]

    def check(self, examples: Sequence[LabelledText]) -> None:
        """Raise `UserError` unless every example has the texts that this kind of task takes."""
        for example in examples:
            form = _form(example)
            if form != _FORMS[self.kind]:
                raise UserError(
                    f"{example.where}: {self.kind} takes {_FORMS[self.kind]}, and this is {form}."
                )

    def inputs(self, example: LabelledText) -> list[Any]:
        """A text or a pair of texts for each of the example's sequences."""
        if self.kind == "multiple-choice":
            return [(example.texts[0], choice) for choice in example.choices]
        if self.kind == "similarity":  # Similarity is symmetric, so the model reads both orders.
            return [example.texts, example.texts[::-1]]
        return [example.texts if self.kind == "entailment" else example.texts[0]]


def task_of(examples: Sequence[LabelledText], kind: TaskKind | None) -> Task:
    """The task that the examples teach. Unless `kind` is given, their texts and labels decide it."""
    first = examples[0]
    first_spelling = {_class_key(example.label): example.label for example in reversed(examples)}
    counts = Counter(_class_key(example.label) for example in examples)
    numbers = [key for key in counts if isinstance(key, float)]
    # A few labels such as "n/a" do not turn grades into classes.
    mostly_numeric = sum(counts[key] for key in numbers) > 0.9 * len(examples)
    has_fractions = not all(number.is_integer() for number in numbers)
    has_scale = has_fractions or (mostly_numeric and len(numbers) > MAX_GRADES_AS_CLASSES)
    kind = kind or _detect_kind(first, has_scale=has_scale)
    Task(kind).check(examples)
    if kind == "multiple-choice":
        return Task(kind)
    if len(counts) < 2:
        raise UserError(
            f"Every label is {excerpt(first.label)}, so there is nothing to learn. Check columns.label."
        )
    if has_fractions or (kind == "similarity" and mostly_numeric and len(numbers) > 2):
        grades = [_grade(example) for example in examples]
        return Task(kind, offset=float(np.mean(grades)), scale=float(np.std(grades)))
    none_recurs = len(examples) > 10 and len(counts) == len(examples)
    if len(counts) > MAX_CLASSES or none_recurs:
        raise UserError(
            f"{len(examples):,} records have {len(counts):,} different labels, "
            f"such as {excerpt(first.label)}. "
            f"Check columns.label: classes must recur, and be {MAX_CLASSES:,} at most."
        )
    second_rarest_count = sorted(counts.values())[1]
    if counts[_class_key(first.label)] == 1 and second_rarest_count >= 10:
        raise UserError(
            f"{first.where}: no other record has the label {excerpt(first.label)}, so this looks like a "
            "header. Give columns by its names, or remove the record."
        )
    numbers_then_words = sorted(counts, key=lambda key: (isinstance(key, str), key))
    return Task(kind, [first_spelling[key] for key in numbers_then_words])


def _detect_kind(example: LabelledText, *, has_scale: bool) -> TaskKind:
    if example.choices:
        return "multiple-choice"
    if len(example.texts) <= 1:
        return "classification"
    return "similarity" if has_scale else "entailment"


def with_task_tokens(tokenizer: Any, max_length: int) -> Any:
    """A copy of the tokenizer that adds the task tokens to a text or a pair, also in plain transformers."""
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
    task: Task, examples: Sequence[LabelledText], tokenizer: Any, *, cut: bool = True
) -> list[list[Tokens]]:
    """Each example's sequences. Where one is too long, its longer text loses its end."""
    inputs = [task.inputs(example) for example in examples]
    flat = [text for texts in inputs for text in texts]
    encoded = iter(tokenizer(flat, truncation=cut, verbose=False)["input_ids"] if flat else ())
    return [[np.array(next(encoded), np.int32) for _ in texts] for texts in inputs]


def _grade(example: LabelledText) -> float:
    grade = _class_key(example.label)
    if isinstance(grade, str):
        raise UserError(
            f"{example.where}: the label must be a number such as 4.5, not {excerpt(example.label)}. "
            "Fix the record, or empty the label to leave it out."
        )
    return float(grade)


def _form(example: LabelledText) -> str:
    if example.choices:
        return "a text and choices"
    count = len(example.texts)
    return {1: "one text", 2: "two texts"}.get(count, f"{count} texts")


@functools.lru_cache(maxsize=4096)
def _class_key(label: str) -> Any:
    """A value that is equal for labels of one class, such as "Positive" and "positive", or "1.0" and "1"."""
    number = parse_number(label)
    if number is not None:
        return number
    return unicodedata.normalize("NFKC", label).casefold()
