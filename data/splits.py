"""Which prompts are held out. A hash decides, so the answer is the same in every stage, order and seed."""

import hashlib
import unicodedata
from typing import Literal

from trueup.data.layouts import Conversation, Example

Split = Literal["train", "selection", "test"]


def unit_hash(text: str) -> float:
    """A stable number in [0, 1) that ignores case, spacing and how Hangul is composed."""
    key = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48


def split_of(prompt: Conversation, held_out: float) -> Split:
    draw = _draw(prompt)
    return "test" if draw < held_out / 2 else "selection" if draw < held_out else "train"


def divide(examples: list[Example], held_out: float) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and the held-out ones in an order of which any start is a fair sample."""
    train = [example for example in examples if _draw(example.prompt) >= held_out]
    unseen = [example for example in examples if _draw(example.prompt) < held_out]
    return train, sorted(unseen, key=lambda example: _draw(example.prompt))


def _draw(prompt: Conversation) -> float:
    # The first user turn decides, so that a chat and its continuations never land on different sides.
    return unit_hash(next(turn["content"] for turn in prompt if turn["role"] == "user"))


def prompt_key(prompt: Conversation) -> tuple[tuple[str, str], ...]:
    """The prompt in a form that can be grouped by."""
    return tuple((turn["role"], turn["content"]) for turn in prompt)
