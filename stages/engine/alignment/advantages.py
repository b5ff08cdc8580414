"""From scores to advantages: reward normalisation, per-token rewards, GAE and group advantages.

Tensors of the shape (answers, tokens) are padded on the right. Their `mask` is true on real tokens, and what
the padding holds never matters.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class RunningMeanStd:
    """The mean and standard deviation of all scores so far, by Welford's algorithm.

    Rewards are measured in these units, so that one KL coefficient suits any scorer. Checkpoints store the
    fields under their names.
    """

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared deviations from the mean

    def update(self, scores: Sequence[float]) -> None:
        for score in scores:
            self.count += 1
            deviation = score - self.mean
            self.mean += deviation / self.count
            self.squares += deviation * (score - self.mean)

    def normalize(self, scores: Sequence[float]) -> Tensor:
        """(answers,) scores in standard deviations from the mean. A constant score gives zeros."""
        std = (self.squares / self.count) ** 0.5
        return torch.tensor((np.array(scores) - self.mean) / (std or 1.0), dtype=torch.float32)


@dataclass
class RewardNormalizer:
    """Reward normalisation, with a penalty for answers that were cut off at the token limit."""

    unfinished_penalty: float  # in standard deviations
    statistics: RunningMeanStd = field(default_factory=RunningMeanStd)

    def update_and_normalize(self, scores: Sequence[float], unfinished: Tensor) -> Tensor:
        """Add a batch's raw scores to the statistics, and return its (answers,) normalised scores.

        `unfinished` has the shape (answers,), and is true where an answer was cut off.
        """
        self.statistics.update(scores)
        return self.statistics.normalize(scores) - self.unfinished_penalty * unfinished


def token_rewards(log_ratio: Tensor, scores: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Each token pays a KL penalty, and the last one also earns the answer's score (Ziegler et al., 2019).

    Args:
        log_ratio: (answers, tokens) log-probabilities under the policy minus those under the reference.
        scores: (answers,) scores of the whole answers.
        mask: (answers, tokens) true on real tokens.

    Returns:
        (answers, tokens) rewards, which are zero on padding.
    """
    penalties = torch.where(mask, -kl_coef * log_ratio, 0.0)
    last_positions = mask.sum(1, keepdim=True) - 1
    return penalties.scatter_add(1, last_positions, scores[:, None])


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gae_lambda: float) -> Tensor:
    """Generalised advantage estimation, GAE (Schulman et al., 2016), with a discount factor of 1.

    Args:
        rewards: (answers, tokens) per-token rewards.
        values: (answers, tokens) the critic's value of the state before each token. The state after an
            answer's last token is worth zero.
        mask: (answers, tokens) true on real tokens.

    Returns:
        (answers, tokens) advantages, which are zero on padding.
    """
    values = torch.where(mask, values, 0.0)
    next_values = F.pad(values[:, 1:], (0, 1))
    # These start as the TD errors. Going backwards, each then gains lambda times the advantage after it.
    advantages = torch.where(mask, rewards + next_values - values, 0.0)
    for position in reversed(range(advantages.shape[1] - 1)):
        advantages[:, position] += gae_lambda * advantages[:, position + 1]
    return advantages


def rewards_to_go(rewards: Tensor) -> Tensor:
    """(answers, tokens) sums of the rewards from each token on. The padding's rewards must be zero."""
    return rewards.flip(1).cumsum(1).flip(1)


def group_advantages(scores: Tensor) -> Tensor:
    """GRPO's advantages: (prompts, samples) scores in standard deviations from their prompt's mean."""
    return (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)


def whiten(advantages: Tensor) -> Tensor:
    """Give (tokens,) advantages zero mean and unit variance.

    Advantages that hardly differ stay small, instead of being blown up into noise.
    """
    return (advantages - advantages.mean()) / advantages.std(correction=0).clamp(min=1e-2)


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """The share of the variance of (tokens,) returns that the values predict, or 0 if they have none."""
    variance = returns.var(correction=0)
    if variance <= 1e-8:
        return 0.0
    return float(1 - (returns - values).var(correction=0) / variance)
