"""Which prompts are held out. A hash decides, so the answer is the same in every stage, order and seed."""

import hashlib
import unicodedata
from collections.abc import Callable
from typing import Any, Literal, Protocol

from trueup.data.examples import Example, question_of
from trueup.data.turns import Conversation

Split = Literal["train", "selection", "test"]


class Weighted(Protocol):
    @property
    def weight(self) -> float: ...


def unit_hash(text: str) -> float:
    """A stable number in [0, 1) that ignores case, spacing and how Hangul is composed."""
    key = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48


def split_of(prompt: Conversation, held_out: float) -> Split:
    # The first user turn decides, so that a chat and its continuations never land on different sides.
    draw = unit_hash(question_of(prompt))
    return "test" if draw < held_out / 2 else "selection" if draw < held_out else "train"


def draw_of(example: Example) -> float:
    """`split_of`'s number. Where there is no prompt, the texts compared stand for it."""
    return unit_hash(question_of(example.prompt) or "\n".join(sorted(example.answers)))


def divide[Record: Weighted](
    records: list[Record], held_out: float, draw: Callable[[Any], float] = draw_of
) -> tuple[list[Record], list[Record]]:
    """An epoch's records, and the held-out ones in an order of which any start is a fair sample."""
    drawn = [(draw(record), record) for record in records]
    train = [r for own, r in drawn if own >= held_out for _ in range(copies(r.weight, str(own)))]
    return train, [record for own, record in sorted(drawn, key=lambda pair: pair[0]) if own < held_out]


def copies(weight: float, text: str) -> int:
    """How often an epoch has a record of that weight. A fraction is that share of the records."""
    return int(weight) + (weight % 1 > 0 and unit_hash(f"weight {text}") < weight % 1)


def prompt_key(prompt: Conversation) -> tuple[tuple[str, str], ...]:
    """The prompt in a form that can be grouped by."""
    return tuple((turn["role"], turn["content"]) for turn in prompt)
