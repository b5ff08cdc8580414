"""The types that all the data code shares. Records of every layout become an `Example`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray

from trueup.configs.errors import UserError
from trueup.data.io.sources import Sources, name_of

type Tokens = NDArray[np.int32]
Conversation = list[dict[str, str]]  # turns, each with a role and a content
# A prompt that was taken from the start of two texts keeps the space that followed it under this key.
SEPARATOR = "separator"
Record = dict[str, Any]  # a record's fields as its file has them


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its answers: none for a bare prompt, one for a chat, or a chosen and a rejected one."""

    prompt: Conversation
    answers: tuple[str, ...] = ()
    untrained_turns: tuple[int, ...] = ()  # earlier answers without loss, as negative indices into `prompt`
    weight: float = field(default=1.0, compare=False)
    file: str = field(default="", compare=False)  # the source file's name, without its folder
    record: Record | None = field(default=None, compare=False)  # kept for prompts only
    few_shot_turns: int = field(default=0, compare=False)  # opening turns that many other prompts share

    @property
    def question(self) -> str:
        """The first thing that the user says after any few-shot turns. It decides the example's split."""
        return question_of(self.prompt[self.few_shot_turns :])


def with_answer(prompt: Conversation, answer: str) -> Conversation:
    return [*prompt, {"role": "assistant", "content": answer}]


def column_value(record: Record | None, column: str) -> Any:
    """The record's value in that column, or None. Case is ignored, and a dot leads into a nested field."""
    values = {str(name).strip().casefold(): value for name, value in (record or {}).items()}
    column = column.strip().casefold()
    outer, _, inner = column.partition(".")
    if column not in values and isinstance(values.get(outer), dict):
        return column_value(values[outer], inner)
    return values.get(column)


def question_of(prompt: Conversation) -> str:
    """The first thing that the user says. It is empty for a pair of texts that answer no prompt."""
    for turn in prompt:
        if turn["role"] == "user" and turn["content"].strip():
            return turn["content"]
    return ""


def nothing_usable(sources: Sources, dropped: Counter[str], advice: str) -> UserError:
    """The error for sources whose records were all dropped."""
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items() if count)
    return UserError(f"{name_of(sources)} has nothing to train on ({reasons or 'no records'}). {advice}")
