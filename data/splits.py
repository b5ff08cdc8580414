"""Which prompts are held out. A hash decides, so the answer is the same in every stage, order and seed."""

import hashlib
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Protocol

from trueup.data.types import Conversation, Example, question_of

Split = Literal["train", "selection", "test"]

# Opening turns that this many different questions follow are few-shot examples, and not a chat's own start.
FEW_SHOT_QUESTIONS = 8
# Pairs that share texts are held out together, up to this many. A larger group is divided by its texts.
MAX_PAIRS_HELD_TOGETHER = 20


class Weighted(Protocol):
    @property
    def weight(self) -> float: ...


def unit_hash(text: str) -> float:
    """A stable number in [0, 1) that ignores case, spacing and how Hangul is composed."""
    key = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48


def split_of(example: Example, held_out: float) -> Split:
    # The first question decides, so that a chat and its continuations never land on different sides.
    draw = unit_hash(example.question)
    return "test" if draw < held_out / 2 else "selection" if draw < held_out else "train"


def split_hash(example: Example) -> float:
    """`split_of`'s number. Where there is no prompt, the texts compared stand for it."""
    return unit_hash(example.question or "\n".join(sorted(example.answers)))


def with_few_shot_turns(examples: list[Example]) -> list[Example]:
    """The examples, each with the number of its opening turns that are few-shot examples."""

    def openings(prompt: Conversation) -> list[tuple[int, int]]:
        """For each user turn that follows an answer, its index and a hash of the turns before it."""
        found, before = [], 0
        for index, turn in enumerate(prompt):
            follows_answer = index and prompt[index - 1]["role"] == "assistant"
            if follows_answer and turn["role"] == "user" and turn["content"].strip():
                found.append((index, before))
            if turn["role"] != "system":
                before = hash((before, turn["content"]))
        return found

    all_openings = [openings(example.prompt) for example in examples]
    questions = defaultdict[int, set[str]](set)
    for example, found in zip(examples, all_openings, strict=True):
        for index, before in found:
            questions[before].add(example.prompt[index]["content"])
    marked = []
    for example, found in zip(examples, all_openings, strict=True):
        shared = [index for index, before in found if len(questions[before]) >= FEW_SHOT_QUESTIONS]
        marked.append(replace(example, few_shot_turns=shared[-1]) if shared else example)
    return marked


def split_train_held_out[Record: Weighted](
    records: list[Record], held_out: float, draw: Callable[[Any], float] = split_hash
) -> tuple[list[Record], list[Record]]:
    """An epoch's records, and the held-out ones in an order of which any start is a fair sample."""
    drawn = [(draw(record), record) for record in records]
    train = [r for own, r in drawn if own >= held_out for _ in range(copies(r.weight, str(own)))]
    return train, [record for own, record in sorted(drawn, key=lambda pair: pair[0]) if own < held_out]


def split_pairs(
    pairs: list[Example], held_out: float, counts: Counter[str]
) -> tuple[list[Example], list[Example]]:
    """As `split_train_held_out`, except that no text of a pair without a prompt is on both sides."""
    draws = {id(pair): split_hash(pair) for pair in pairs}
    for group in _sharing_texts([pair for pair in pairs if not question_of(pair.prompt)]):
        if len(group) <= MAX_PAIRS_HELD_TOGETHER:
            texts = sorted({text for pair in group for text in pair.answers})
            draws |= dict.fromkeys(map(id, group), unit_hash("\n".join(texts)))
            continue
        for pair, held_texts in zip(group, _count_held_out_texts(group, held_out), strict=True):
            draw = draws.pop(id(pair))
            if held_texts == 1:
                counts["dropped: one text is held out and the other is not"] += 1
            else:
                draws[id(pair)] = draw * held_out if held_texts else held_out + draw * (1 - held_out)
    return split_train_held_out(
        [pair for pair in pairs if id(pair) in draws], held_out, lambda pair: draws[id(pair)]
    )


def _sharing_texts(pairs: list[Example]) -> list[list[Example]]:
    """The groups of pairs that a text links, directly or through other pairs."""
    parents: dict[float, float] = {}

    def root(text: float) -> float:
        while (parent := parents.setdefault(text, text)) != text:
            parents[text] = parents[parent]
            text = parents[text]
        return text

    for pair in pairs:
        first, second = (root(unit_hash(text)) for text in pair.answers)
        parents[first] = second
    groups = defaultdict[float, list[Example]](list)
    for pair in pairs:
        groups[root(unit_hash(pair.answers[0]))].append(pair)
    return list(groups.values())


def _count_held_out_texts(group: list[Example], held_out: float) -> list[int]:
    """For each pair, how many of its texts are held out. Only texts that give a held-out pair are."""
    # The square root would hold out that share of the pairs, but lose almost half of them between the sides.
    share = min(2 * held_out, math.sqrt(held_out))
    draws = [[unit_hash(text) for text in pair.answers] for pair in group]
    uses = Counter(draw for pair in draws for draw in pair)
    # Holding out a text that is in many of the pairs would lose them all.
    held = {draw for draw, count in uses.items() if draw < share and count <= len(group) / 4}
    held &= {draw for pair in draws if held.issuperset(pair) for draw in pair}
    return [sum(draw in held for draw in pair) for pair in draws]


def copies(weight: float, text: str) -> int:
    """How often an epoch has a record of that weight. A fraction is that share of the records."""
    return int(weight) + (weight % 1 > 0 and unit_hash(f"weight {text}") < weight % 1)


def prompt_key(prompt: Conversation) -> tuple[tuple[str, str], ...]:
    """The prompt in a form that can be grouped by."""
    return tuple((turn["role"], turn["content"]) for turn in prompt)
