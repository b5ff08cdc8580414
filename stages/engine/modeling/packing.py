"""Packing sequences end to end, with each shared prefix once, and cutting batches to a token budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trueup.data.types import Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Packing:
    """A flattened prefix tree. `tokens[places[i]]` is sequence i, whose first `shared[i]` are shared."""

    tokens: Indices
    positions: Indices
    places: list[Indices]
    shared: list[int]


def round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def common_prefix(first: Tokens, second: Tokens) -> int:
    """The number of tokens with which both sequences start."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def pack(sequences: Sequence[Tokens], multiple: int = 1) -> Packing:
    """Pack the sequences, with unused tokens at the end to make the total a `multiple`."""
    places = [np.empty(0, np.int64)] * len(sequences)
    shared = [0] * len(sequences)
    total = 0
    previous = None
    # In sorted order, a sequence shares its longest prefix with the one just before it.
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        if previous is not None:
            shared[index] = common_prefix(sequences[previous], sequences[index])
            places[index] = places[previous][: shared[index]]
        added = len(sequences[index]) - shared[index]
        places[index] = np.concatenate([places[index], np.arange(total, total + added)])
        total += added
        previous = index
    tokens, positions = np.zeros((2, round_up(total, multiple)), np.int64)
    for sequence, place in zip(sequences, places, strict=True):
        tokens[place] = sequence
        positions[place] = np.arange(len(place))
    return Packing(tokens, positions, places, shared)


def split_by_budget(
    items: Sequence[Sequence[Tokens]], budget: int, parts_multiple: int = 1
) -> list[list[int]]:
    """Split the items' indices into micro-batches of about equal packed size, each near `budget` tokens.

    An item is the sequences that must stay together. The number of parts is a multiple of
    `parts_multiple`, so some may be empty.
    """
    order = sorted(range(len(items)), key=lambda index: items[index][0].tobytes())
    costs = []
    previous = np.empty(0, np.int32)
    for index in order:
        cost = 0
        for sequence in items[index]:
            cost += len(sequence) - common_prefix(previous, sequence)
            previous = sequence
        costs.append(cost)
    total = max(sum(costs), 1)
    count = round_up(math.ceil(total / budget), parts_multiple)
    parts: list[list[int]] = [[] for _ in range(count)]
    for index, cost, end in zip(order, costs, np.cumsum(costs), strict=True):
        middle = end - cost / 2
        parts[min(int(middle * count / total), count - 1)].append(index)
    filled = [part for part in parts if part]
    return filled + [[] for _ in range(-len(filled) % parts_multiple)]
