"""The statistics that stages report: confidence intervals, win rates, best-of-n and bits per byte."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = Sequence[float] | NDArray[Any]

Z_95 = 1.96  # A 95% interval of a normal distribution reaches this many standard deviations to each side.
# Adding two losses and two wins keeps a proportion's interval near its 95% coverage in a small sample,
# where equal outcomes would otherwise look certain (Agresti and Coull, 1998).
PSEUDO_OUTCOMES = (0, 0, 1, 1)


def mean(values: Numbers) -> float | None:
    """The mean, or None if there are no values."""
    return float(np.mean(values)) if len(values) else None


def correlation(first: Numbers, second: Numbers) -> float | None:
    """Pearson's correlation, or None if either side is constant."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return None
    return float(np.corrcoef(first, second)[0, 1])


def ci_half_width(groups: Sequence[Sequence[float]]) -> float | None:
    """Half the width of the 95% confidence interval of the mean of all values. None for under two groups.

    The standard error is cluster-robust: values in one group, such as one prompt's, may be correlated.
    """
    group_count = len(groups)
    if group_count < 2:
        return None
    values = [value for group in groups for value in group]
    overall_mean = np.mean(values)
    squared_residuals = sum((sum(group) - len(group) * overall_mean) ** 2 for group in groups)
    variance_of_sum = squared_residuals * group_count / (group_count - 1)
    return float(_t_critical_value(group_count - 1) * variance_of_sum**0.5 / len(values))


def paired_half_width(differences: Numbers) -> float:
    """Half the width of the 95% interval of the mean of independent differences, or 0 for fewer than two."""
    return ci_half_width([[float(difference)] for difference in differences]) or 0.0


def group_means(values: NDArray[Any], groups: NDArray[Any]) -> NDArray[Any]:
    """One mean for each distinct entry of `groups`, which has an entry for each value."""
    _, numbers = np.unique(groups, return_inverse=True)
    return np.bincount(numbers, values) / np.bincount(numbers)


def _t_critical_value(degrees_of_freedom: int) -> float:
    """The 97.5% quantile of Student's t distribution, to within 1%."""
    if degrees_of_freedom == 1:
        return 12.71
    if degrees_of_freedom == 2:
        return 4.30
    return Z_95 + 2.3 / degrees_of_freedom + 4.0 / degrees_of_freedom**2


def accuracy_metrics(correct: Numbers, groups: Sequence[Sequence[float]] | None = None) -> dict[str, Any]:
    """The metrics `accuracy` and `accuracy_margin`, from a 1 or a 0 for each example.

    `groups` has the same outcomes, with correlated ones together. Without it, all are independent.
    """
    if groups is None:
        groups = [[float(outcome)] for outcome in correct]
    pseudo_groups = [[outcome] for outcome in PSEUDO_OUTCOMES]
    return {"accuracy": mean(correct), "accuracy_margin": ci_half_width([*groups, *pseudo_groups])}


def wins(first: float, second: float) -> float:
    """1 if the first is greater, 0 if the second is, and 0.5 for a tie."""
    return 0.5 if first == second else float(first > second)


def win_outcomes(margins: NDArray[Any]) -> NDArray[Any]:
    """1 for each positive margin, 0 for each negative one, and 0.5 for a tie."""
    return (np.sign(margins) + 1) / 2


def win_rate(
    margins: NDArray[Any],
    extra_length: NDArray[Any] | None = None,
    *,
    groups: NDArray[Any] | None = None,
    interval_count: int = 1,
) -> tuple[float, list[float]]:
    """The share of comparisons won, with a tie as half a win, and its 95% confidence interval.

    Args:
        margins: (comparisons,) each answer's score minus that of its rival.
        extra_length: (comparisons,) each answer's length minus that of its rival. With it, the result is
            the win rate to expect at equal length. That is the intercept of a regression on length, as in
            length-controlled AlpacaEval (Dubois et al., 2024).
        groups: (comparisons,) each one's prompt. Those of one prompt are correlated, and count once together.
        interval_count: The number of intervals that are to hold all at once (Bonferroni's correction).
    """
    outcomes = win_outcomes(margins)
    if groups is not None:
        outcomes = group_means(outcomes, groups)
        extra_length = None if extra_length is None else group_means(extra_length, groups)
    if extra_length is None or not extra_length.any():
        rate = outcomes.mean()
        centre, half_width = _estimate_proportion(outcomes)
    else:
        length_scale = np.sqrt(np.mean(np.square(extra_length)))
        centre, half_width = _estimate_proportion(outcomes, np.tanh(extra_length / length_scale))
        rate = centre
    if interval_count > 1:
        half_width *= NormalDist().inv_cdf(1 - 0.025 / interval_count) / Z_95
    low, rate, high = np.clip([centre - half_width, rate, centre + half_width], 0, 1)
    return float(rate), [float(min(low, rate)), float(max(high, rate))]


def proportion_interval(rate: float, count: int) -> list[float]:
    """The interval that `win_rate` gives, when only the rate and the number of comparisons are known.

    As few ties as possible are assumed, which gives the widest interval.
    """
    win_count, tie_count = divmod(round(2 * rate * count), 2)
    loss_count = count - win_count - tie_count
    _, interval = win_rate(np.repeat([1, 0, -1], [win_count, tie_count, loss_count]))
    return interval


def _estimate_proportion(
    outcomes: NDArray[Any], covariate: NDArray[Any] | None = None
) -> tuple[float, float]:
    """The centre and half-width of a proportion's 95% interval, at a value of 0 for the covariate.

    The centre is the intercept of a least-squares fit, which without a covariate is the mean.
    """
    targets = np.concatenate([outcomes, PSEUDO_OUTCOMES])
    columns = [np.ones(len(targets))]
    if covariate is not None:
        columns.append(np.concatenate([covariate, np.zeros(len(PSEUDO_OUTCOMES))]))
    design = np.stack(columns, axis=1)
    pseudo_inverse = np.linalg.pinv(design)
    residuals = targets - design @ (pseudo_inverse @ targets)
    # HC3 standard errors: each residual is scaled to what it would be in a fit that leaves its point out.
    leverage = (design * pseudo_inverse.T).sum(axis=1)
    leave_one_out_residuals = residuals / np.maximum(1 - leverage, 1e-6)
    intercept_weights = pseudo_inverse[0]
    standard_error = np.linalg.norm(intercept_weights * leave_one_out_residuals)
    return float(intercept_weights @ targets), float(Z_95 * standard_error)


def pick_best_of_n[Answer](samples: Sequence[Sequence[Answer]], scores: NDArray[Any]) -> list[Answer]:
    """Each prompt's highest-scoring answer, from (n, prompts) samples and scores. The first wins a tie."""
    return [samples[best][prompt] for prompt, best in enumerate(scores.argmax(axis=0))]


def best_of_n_kl(n: int) -> float:
    """An upper bound, in nats, on the KL of best-of-n sampling from its policy (Beirami et al., 2024)."""
    return math.log(n) - 1 + 1 / n


def bits_per_byte(nats: float, size: int) -> float:
    """A text's total loss in bits, per byte of its UTF-8. Unlike perplexity, it suits any two tokenizers.

    Args:
        nats: The negative log-likelihood, summed over the text's tokens.
        size: The text's length in bytes.
    """
    return nats / math.log(2) / size
