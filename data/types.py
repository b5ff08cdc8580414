"""The one shape that records of every layout take: a prompt and its answers, best first."""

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
    """No answer for a bare prompt, one for a chat, two for a preference pair."""

    prompt: Conversation
    answers: tuple[str, ...] = ()
    untaught: tuple[int, ...] = ()  # earlier answers not to learn from, by their index from the prompt's end
    weight: float = field(default=1.0, compare=False)
    file: str = field(default="", compare=False)  # its name, without the folder
    record: Record | None = field(default=None, compare=False)  # kept for prompts only
    few_shot_turns: int = field(default=0, compare=False)  # opening turns that many other prompts share

    @property
    def question(self) -> str:
        """The first thing that the user says after any few-shot turns. It decides the example's split."""
        return question_of(self.prompt[self.few_shot_turns :])


def with_answer(prompt: Conversation, answer: str) -> Conversation:
    return [*prompt, {"role": "assistant", "content": answer}]


def question_of(prompt: Conversation) -> str:
    """The first thing that the user says. It is empty for a pair of texts that answer no prompt."""
    return next(
        (turn["content"] for turn in prompt if turn["role"] == "user" and turn["content"].strip()), ""
    )


def nothing_usable(sources: Sources, dropped: Counter[str], advice: str) -> UserError:
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items() if count)
    return UserError(f"{name_of(sources)} has nothing to train on ({reasons or 'no records'}). {advice}")
