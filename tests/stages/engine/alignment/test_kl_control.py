import pytest

from trueup.configs.stage_configs import PpoConfig
from trueup.stages.engine.alignment.kl_control import (
    AdaptiveKLController,
    adapted_kl_coef,
    kl_overshoot_factor,
)


def coefficients(kls, **keys):
    """The coefficient of each iteration, in a run whose rollouts have these KLs."""
    controller = AdaptiveKLController.from_config(PpoConfig(steps=len(kls), **keys))
    return [controller.update(kl, iteration) for iteration, kl in enumerate(kls)]


def test_the_coefficient_moves_towards_its_target_by_at_most_five_percent():
    assert adapted_kl_coef(1.0, 100, 5) == pytest.approx(1.05)
    assert adapted_kl_coef(1.0, 0, 5) == pytest.approx(0.95)
    assert adapted_kl_coef(1.0, 5.5, 5) == pytest.approx(1.025)


def test_the_overshoot_factor_is_the_squared_excess_up_to_nine():
    assert [kl_overshoot_factor(kl, 5) for kl in (-1, 5, 10, 100)] == [1, 1, 4, 9]


def test_an_overshoot_raises_only_its_own_iteration_by_the_factor():
    assert coefficients([16, 8, 8]) == pytest.approx([0.05 * 4, 0.05 * 1.05, 0.05 * 1.05])


def test_the_coefficient_falls_below_its_start_only_for_a_set_target_and_in_the_second_half():
    assert coefficients([0] * 5) == [0.05] * 5
    assert coefficients([0] * 5, kl_target=8) == pytest.approx([0.05] * 4 + [0.05 * 0.95])


@pytest.mark.parametrize("kl_weight", [0, 0.3])
def test_a_set_coefficient_without_a_target_is_fixed(kl_weight):
    assert coefficients([0, 100, 100], kl_weight=kl_weight) == [kl_weight] * 3
