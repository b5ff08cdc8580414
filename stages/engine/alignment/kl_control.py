"""The adaptive KL controller, which sets the KL coefficient (the key `kl_weight`) of each iteration.

KL is measured in nats per answer. The coefficient is in standard deviations of reward per nat.
"""

import math

from trueup.configs.stage_configs import OnPolicyConfig

DEFAULT_KL_COEF = 0.05
DEFAULT_KL_TARGET = 8.0


class AdaptiveKLController:
    """The proportional KL controller of Ziegler et al. (2019), with a floor and an overshoot factor."""

    def __init__(self, kl_coef: float, target: float | None, floor_until: float = math.inf) -> None:
        """Start at `kl_coef`. Without a target, the coefficient stays there.

        Before the iteration `floor_until`, the coefficient does not fall below its starting value.
        """
        self.kl_coef = kl_coef
        self.target = target
        self._initial_kl_coef = kl_coef
        self._floor_until = floor_until

    @classmethod
    def from_config(cls, config: OnPolicyConfig) -> AdaptiveKLController:
        kl_coef = DEFAULT_KL_COEF if config.kl_weight is None else config.kl_weight
        if config.kl_target:
            # KL starts at zero. A coefficient that fell all the while KL rose could not hold it at the
            # target, so it may fall only in the second half of the run.
            return cls(kl_coef, config.kl_target, floor_until=config.iterations / 2)
        if config.kl_weight is None:
            # The floor stays, so that a policy that needs less than the default target is not pushed there.
            return cls(kl_coef, DEFAULT_KL_TARGET)
        return cls(kl_coef, target=None)

    def update(self, kl: float, iteration: int) -> float:
        """Return the coefficient for an iteration whose rollouts have this KL, and adapt it for the next."""
        current = self.kl_coef
        if not self.target:
            return current
        floor = self._initial_kl_coef if iteration < self._floor_until else 0
        self.kl_coef = max(adapted_kl_coef(current, kl, self.target), floor)
        return current * kl_overshoot_factor(kl, self.target)


def adapted_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    """One step of the proportional controller, which moves the coefficient by at most 5%."""
    relative_error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + 0.25 * relative_error)


def kl_overshoot_factor(kl: float, target: float) -> float:
    """A factor from 1 to 9 on the coefficient of an iteration whose KL is above the target.

    The proportional controller alone lets KL overshoot in a short run, and a faster one makes it oscillate.
    """
    return min(max(kl / target, 1.0), 3.0) ** 2
