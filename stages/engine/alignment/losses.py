"""The arithmetic of PPO (Schulman et al., 2017), as Ziegler et al. (2019) apply it to text."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def token_rewards(log_ratio: Tensor, scores: Tensor, mask: Tensor, kl_weight: float) -> Tensor:
    """Each token pays for its distance from the reference, and the last one earns the score.

    Args:
        log_ratio: (episodes, tokens) policy minus reference log-probabilities.
        scores: (episodes,) rewards of the whole answers.
        mask: (episodes, tokens) true on real tokens, which come first.
    """
    rewards = torch.where(mask, -kl_weight * log_ratio, 0.0)
    return rewards.scatter_add(1, mask.sum(1, keepdim=True) - 1, scores[:, None])


def advantages(rewards: Tensor, values: Tensor, mask: Tensor, gae_lambda: float) -> Tensor:
    """(episodes, tokens) generalised advantages, undiscounted. Nothing is earned after the last token."""
    values = torch.where(mask, values, 0.0)
    errors = torch.where(mask, rewards + torch.nn.functional.pad(values[:, 1:], (0, 1)) - values, 0.0)
    for position in reversed(range(errors.shape[1] - 1)):
        errors[:, position] += gae_lambda * errors[:, position + 1]
    return errors


def whiten(values: Tensor) -> Tensor:
    """Zero mean and unit variance. Values that hardly differ stay small instead of turning into noise."""
    return (values - values.mean()) / values.std(correction=0).clamp(min=1e-2)


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """(tokens,) clipped surrogate losses."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def kl_loss(logprobs: Tensor, old_logprobs: Tensor, reference: Tensor) -> Tensor:
    """(tokens,) estimates of KL from the reference. The ratio makes their gradient that of the KL, too."""
    gap = reference - logprobs
    return (logprobs - old_logprobs).exp() * (gap.expm1() - gap)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """(tokens,) squared errors, with no gain from moving more than `clip` away from the old value."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def explained_variance(values: Tensor, outcomes: Tensor) -> float:
    variance = outcomes.var(correction=0)
    return float(1 - (outcomes - values).var(correction=0) / variance) if variance > 1e-8 else 0.0


def adapted_kl_weight(weight: float, kl: float, target: float) -> float:
    """Ziegler et al.'s proportional controller, moving by at most 5% for each batch."""
    return weight * (1 + 0.25 * min(max(kl / target - 1, -0.2), 0.2))


def braking(kl: float, target: float) -> float:
    """A factor on the KL weight of a batch that is past the target.

    The controller alone lets KL overshoot in a short run, and a faster one makes it swing.
    """
    return min(max(kl / target, 1.0), 3.0) ** 2


@dataclass
class RewardScale:
    """Running moments of all rewards so far. In their units, one KL weight suits any scorer."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def normalise(self, rewards: list[float]) -> Tensor:
        for reward in rewards:
            self.count += 1
            change = reward - self.mean
            self.mean += change / self.count
            self.squares += change * (reward - self.mean)
        deviation = (self.squares / self.count) ** 0.5
        return torch.tensor((np.array(rewards) - self.mean) / (deviation or 1.0), dtype=torch.float32)
