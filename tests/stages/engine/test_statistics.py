"""The shared formulas, against values computed by hand."""

import math

import numpy as np
import pytest

from trueup.stages.engine.statistics import (
    accuracy_metrics,
    best_of_n_kl,
    bits_per_byte,
    pick_best_of_n,
    proportion_interval,
    win_rate,
)


def test_the_interval_from_a_rate_is_the_interval_from_its_outcomes():
    margins = np.array([2.0] * 6 + [0.0] + [-1.0] * 3)
    rate, interval = win_rate(margins)
    assert rate == 0.65
    assert proportion_interval(rate, len(margins)) == pytest.approx(interval)


def test_the_interval_of_a_proportion_is_close_to_that_of_agresti_and_coull():
    centre = (140 + 2) / (200 + 4)
    half_width = 1.96 * math.sqrt(centre * (1 - centre) / (200 + 4))
    expected = [centre - half_width, centre + half_width]
    assert proportion_interval(0.7, 200) == pytest.approx(expected, abs=5e-4)


def test_a_perfect_accuracy_on_few_examples_is_not_certain():
    # With two more wins and two losses, 34 of 36 are right, and Student's t has 35 degrees of freedom.
    margin = 2.030 * (34 / 36 * 2 / 36 / 35) ** 0.5
    expected = {"accuracy": 1.0, "accuracy_margin": pytest.approx(margin, rel=0.01)}
    assert accuracy_metrics([True] * 32) == expected


def test_best_of_n_picks_each_prompts_highest_score():
    samples = [["a1", "b1", "c1"], ["a2", "b2", "c2"]]
    scores = np.array([[0, 5, 1], [3, 2, 1]])
    assert pick_best_of_n(samples, scores) == ["a2", "b1", "c1"]


def test_the_kl_bound_of_best_of_n():
    assert best_of_n_kl(1) == 0
    assert best_of_n_kl(4) == pytest.approx(math.log(4) - 3 / 4)


def test_uniform_guessing_of_bytes_costs_eight_bits_per_byte():
    assert bits_per_byte(10 * math.log(256), 10) == pytest.approx(8)


def test_repeated_prompts_do_not_narrow_a_win_rates_interval():
    margins = np.array([1.0] * 7 + [-1.0] * 3)
    rate, interval = win_rate(np.tile(margins, 20), groups=np.tile(np.arange(10), 20))
    assert rate == 0.7 and interval == pytest.approx(win_rate(margins)[1])
