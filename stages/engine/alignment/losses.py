"""The losses of PPO, GRPO, DPO and the reward model. Each takes tensors and returns unreduced tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor


def clipped_policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's clipped surrogate objective (Schulman et al., 2017), negated so that it is minimised.

    Args:
        logprobs: (tokens,) log-probabilities under the policy as it is now.
        old_logprobs: (tokens,) log-probabilities under the policy before this iteration's updates.
        advantages: (tokens,) advantages.
        clip: How far from 1 the probability ratio may move and still lower the loss.

    Returns:
        (tokens,) losses.
    """
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error, with no gain from moving a value more than `clip` away from its old one.

    All three tensors and the result have the shape (tokens,).
    """
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def k3_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference) from sampled tokens: r - 1 - log r, for r = ref / policy.

    It is unbiased and never negative. Both tensors and the result have the shape (tokens,).
    """
    log_r = reference_logprobs - logprobs
    return log_r.expm1() - log_r


def kl_penalty(logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """`k3_kl` as a loss. The probability ratio makes its expected gradient that of the KL divergence.

    All three tensors and the result have the shape (tokens,).
    """
    kl = k3_kl(logprobs, reference_logprobs)
    return (logprobs - old_logprobs).exp() * kl


def bradley_terry_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """The negative log-likelihood that the chosen answer is preferred (Bradley and Terry, 1952).

    Args:
        chosen: (pairs,) scores of the preferred answers.
        rejected: (pairs,) scores of their alternatives.

    Returns:
        (pairs,) losses.
    """
    return F.softplus(rejected - chosen)


def preference_accuracy(chosen: Tensor, rejected: Tensor) -> Tensor:
    """From (pairs,) scores: 1 where the chosen answer scores higher, 0 where lower, and a half for a tie."""
    return ((chosen - rejected).detach().sign() + 1) / 2
