"""Means with their uncertainty."""

from collections.abc import Sequence

import numpy as np


def mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if len(values) else None


def margin(groups: Sequence[Sequence[float]]) -> float | None:
    """Half the 95% interval of the mean of all values, where values in one group may be correlated."""
    if len(groups) < 2:
        return None
    values = [value for group in groups for value in group]
    centre = np.mean(values)
    spread = (
        sum((sum(group) - len(group) * centre) ** 2 for group in groups) * len(groups) / (len(groups) - 1)
    )
    return float(_student(len(groups) - 1) * spread**0.5 / len(values))


def wins(first: float, second: float) -> float:
    """1, 0, or a half for a tie."""
    return 0.5 if first == second else float(first > second)


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, within 1%."""
    return {1: 12.71, 2: 4.30}.get(freedom) or 1.96 + 2.3 / freedom + 4.0 / freedom**2
