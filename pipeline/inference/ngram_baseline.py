"""Markov chains over tokens, as baselines for a model's perplexity."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

ORDERS = (1, 2)


class Chains:
    """Counts of what follows up to two tokens, each smoothed towards the shorter (Witten and Bell, 1991)."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._runs, self._totals, self._kinds = (Counter[tuple[int, ...]]() for _ in range(3))

    def learn(self, ids: Sequence[int]) -> None:
        for place in range(1, len(ids)):
            self._count(ids, place)

    def nats(self, documents: Iterable[Sequence[int]], *, learning: bool) -> list[float]:
        """The surprise of each order's chain at all but the first tokens. It may learn as it goes."""
        totals = [0.0] * len(ORDERS)
        for ids in documents:
            for place in range(1, len(ids)):
                chance = 1 / self._vocabulary
                for order in (0, *ORDERS):
                    run = tuple(ids[place - order : place + 1]) if order <= place else None
                    if run and (kinds := self._kinds[run[:-1]]):
                        chance = (self._runs[run] + kinds * chance) / (self._totals[run[:-1]] + kinds)
                    if order:
                        totals[order - 1] -= math.log(chance)
                if learning:
                    self._count(ids, place)
        return totals

    def _count(self, ids: Sequence[int], place: int) -> None:
        for order in range(min(max(ORDERS), place) + 1):
            run = tuple(ids[place - order : place + 1])
            self._kinds[run[:-1]] += run not in self._runs
            self._runs[run] += 1
            self._totals[run[:-1]] += 1
