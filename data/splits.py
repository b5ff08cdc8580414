"""Splitting data into train, selection and test sets.

A hash of the prompt decides, so its split is the same in every stage, in any order and with any seed.
"""

import hashlib
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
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
    if draw < held_out / 2:
        return "test"
    return "selection" if draw < held_out else "train"


def split_hash(example: Example) -> float:
    """The hash that decides whether an example is held out. Without a prompt, its answers are hashed."""
    return unit_hash(example.question or "\n".join(sorted(example.answers)))


def with_few_shot_turns(examples: list[Example]) -> list[Example]:
    """The examples, each with the number of its opening turns that are few-shot examples."""
    all_boundaries = [_exchange_boundaries(example.prompt) for example in examples]
    questions_after = defaultdict[int, set[str]](set)
    for example, boundaries in zip(examples, all_boundaries, strict=True):
        for index, prefix_hash in boundaries:
            questions_after[prefix_hash].add(example.prompt[index]["content"])
    marked = []
    for example, boundaries in zip(examples, all_boundaries, strict=True):
        shared = [
            index
            for index, prefix_hash in boundaries
            if len(questions_after[prefix_hash]) >= FEW_SHOT_QUESTIONS
        ]
        marked.append(replace(example, few_shot_turns=shared[-1]) if shared else example)
    return marked


def _exchange_boundaries(prompt: Conversation) -> list[tuple[int, int]]:
    """For each user turn that follows an answer, its index and a hash of the turns before it."""
    boundaries = []
    prefix_hash = 0
    for index, turn in enumerate(prompt):
        follows_answer = index > 0 and prompt[index - 1]["role"] == "assistant"
        if follows_answer and turn["role"] == "user" and turn["content"].strip():
            boundaries.append((index, prefix_hash))
        if turn["role"] != "system":
            prefix_hash = hash((prefix_hash, turn["content"]))
    return boundaries


def split_train_held_out[Item: Weighted](
    records: list[Item], held_out: float, hash_of: Callable[[Any], float] = split_hash
) -> tuple[list[Item], list[Item]]:
    """One epoch's training records, repeated by their weights, and the held-out records.

    The held-out records are ordered by their hash, so that any prefix of them is a fair sample.
    """
    train: list[Item] = []
    held_with_draws = []
    for record in records:
        draw = hash_of(record)
        if draw < held_out:
            held_with_draws.append((draw, record))
        else:
            train += [record] * copies(record.weight, str(draw))
    held_with_draws.sort(key=lambda item: item[0])
    return train, [record for _, record in held_with_draws]


def split_pairs(
    pairs: list[Example], held_out: float, counts: Counter[str]
) -> tuple[list[Example], list[Example]]:
    """Like `split_train_held_out`, but no text of a pair without a prompt ends up on both sides."""
    draws = {id(pair): split_hash(pair) for pair in pairs}
    without_prompt = [pair for pair in pairs if not question_of(pair.prompt)]
    for group in _groups_sharing_texts(without_prompt):
        if len(group) <= MAX_PAIRS_HELD_TOGETHER:
            texts = sorted({text for pair in group for text in pair.answers})
            draws |= dict.fromkeys(map(id, group), unit_hash("\n".join(texts)))
            continue
        # Each pair's draw is rescaled to the side of `held_out` that both of its texts are on.
        for pair, held_texts in zip(group, _count_held_out_texts(group, held_out), strict=True):
            draw = draws.pop(id(pair))
            if held_texts == 0:
                draws[id(pair)] = held_out + draw * (1 - held_out)
            elif held_texts == 2:
                draws[id(pair)] = draw * held_out
            else:
                counts["dropped: one text is held out and the other is not"] += 1
    kept = [pair for pair in pairs if id(pair) in draws]
    return split_train_held_out(kept, held_out, lambda pair: draws[id(pair)])


def _groups_sharing_texts(pairs: list[Example]) -> list[list[Example]]:
    """Group the pairs that a text links, directly or through other pairs, by union-find on text hashes."""
    parents: dict[float, float] = {}

    def find_root(text: str) -> float:
        node = unit_hash(text)
        while parents.setdefault(node, node) != node:
            grandparent = parents[parents[node]]
            parents[node] = grandparent
            node = grandparent
        return node

    for pair in pairs:
        chosen_root, rejected_root = map(find_root, pair.answers)
        parents[chosen_root] = rejected_root
    groups = defaultdict[float, list[Example]](list)
    for pair in pairs:
        groups[find_root(pair.answers[0])].append(pair)
    return list(groups.values())


def _count_held_out_texts(group: list[Example], held_out: float) -> list[int]:
    """For each pair, how many of its two texts are held out."""
    # The square root would hold out that share of the pairs, but lose almost half of them between the sides.
    share = min(2 * held_out, math.sqrt(held_out))
    pair_draws = [[unit_hash(text) for text in pair.answers] for pair in group]
    uses = Counter(draw for draws in pair_draws for draw in draws)
    # Holding out a text that is in many of the pairs would lose them all.
    candidates = {draw for draw, count in uses.items() if draw < share and count <= len(group) / 4}
    # A text is held out only if that gives a held-out pair.
    held_texts = {draw for draws in pair_draws if candidates.issuperset(draws) for draw in draws}
    return [sum(draw in held_texts for draw in draws) for draws in pair_draws]


def copies(weight: float, text: str) -> int:
    """How many times an epoch has a record. With a weight of 2.3, a hash gives 30% of them a third copy."""
    fraction = weight % 1
    has_extra_copy = fraction > 0 and unit_hash(f"weight {text}") < fraction
    return int(weight) + has_extra_copy


def prompt_key(prompt: Conversation) -> tuple[tuple[str, str], ...]:
    """The prompt in a hashable form."""
    return tuple((turn["role"], turn["content"]) for turn in prompt)


def evenly_spaced[Item](items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit` of the items, at equal distances. The others are not read."""
    stride = max(math.ceil(len(items) / limit), 1)
    return [items[index] for index in range(0, len(items), stride)]
