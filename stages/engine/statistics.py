"""Means with their uncertainty."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = Sequence[float] | NDArray[Any]


def mean(values: Numbers) -> float | None:
    return float(np.mean(values)) if len(values) else None


def ci_half_width(groups: Sequence[Sequence[float]]) -> float | None:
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


def win_rate(leads: NDArray[Any], longer: NDArray[Any] | None = None) -> tuple[float, list[float]]:
    """The share of leads above zero, with ties as halves, and its 95% interval.

    With how much `longer` each answer was than its rival, it is the rate to expect at equal length: the
    intercept of a regression on that, as in length-controlled AlpacaEval (Dubois et al., 2024).
    """
    outcomes = (np.sign(leads) + 1) / 2
    # Two wins and two losses more keep the interval honest in a small sample (Agresti and Coull, 1998).
    padded = np.r_[outcomes, 0, 0, 1, 1]
    columns = [np.ones(len(padded))]
    if controlled := longer is not None and longer.any():
        assert longer is not None
        columns.append(np.r_[np.tanh(longer / np.sqrt(np.mean(np.square(longer)))), 0, 0, 0, 0])
    inputs = np.stack(columns, 1)
    solver = np.linalg.pinv(inputs)
    # Each error counts as it would for a fit without its own point (HC3).
    errors = (padded - inputs @ (solver @ padded)) / np.maximum(1 - (inputs * solver.T).sum(1), 1e-6)
    centre, half = solver[0] @ padded, 1.96 * np.linalg.norm(solver[0] * errors)
    low, rate, high = np.clip([centre - half, centre if controlled else outcomes.mean(), centre + half], 0, 1)
    return float(rate), [float(min(low, rate)), float(max(high, rate))]


def correlation(first: Numbers, second: Numbers) -> float | None:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else None


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, within 1%."""
    return {1: 12.71, 2: 4.30}.get(freedom) or 1.96 + 2.3 / freedom + 4.0 / freedom**2


def bits_per_byte(nats: float, size: int) -> float:
    """A text's total loss in nats, per byte of its UTF-8. Unlike perplexity, it ignores the tokenizer."""
    return nats / math.log(2) / size
