import math

import torch
from torch.testing import assert_close

from trueup.stages.engine.alignment.losses import (
    bradley_terry_loss,
    clipped_policy_loss,
    clipped_value_loss,
    k3_kl,
    kl_penalty,
    preference_accuracy,
)


def test_the_policy_gains_nothing_beyond_the_clip_but_is_never_spared_a_loss():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    losses = clipped_policy_loss(logprobs, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), 0.2)
    assert_close(losses, torch.tensor([-1.2, 1.5, -0.5, 0.8]))
    losses.sum().backward()
    assert_close(logprobs.grad, torch.tensor([0, 1.5, -0.5, 0]))


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    losses = clipped_value_loss(torch.tensor([1.0, -1, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert_close(losses, torch.tensor([0.32, 2, 0.405]))


def test_k3_is_zero_at_the_reference_and_positive_on_both_sides():
    estimates = k3_kl(torch.tensor([0.2, 0.1, 0.4]).log(), torch.tensor([0.2, 0.2, 0.2]).log())
    assert_close(estimates, torch.tensor([0, 1 - math.log(2), math.log(2) - 0.5]))


def test_the_kl_penalty_has_the_expectation_and_the_gradient_of_the_exact_kl():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    logprobs = logits.log_softmax(0)
    sampling = torch.tensor([0.5, 0.2, 0.3])
    reference_logprobs = torch.tensor([0.1, 0.6, 0.3]).log()
    expected_penalty = sampling @ kl_penalty(logprobs, sampling.log(), reference_logprobs)
    exact_kl = logprobs.exp() @ (logprobs - reference_logprobs)
    assert_close(expected_penalty, exact_kl)
    assert_close(
        torch.autograd.grad(expected_penalty, logits, retain_graph=True),
        torch.autograd.grad(exact_kl, logits),
    )


def test_the_bradley_terry_loss_is_the_negative_log_of_the_chance_of_winning():
    chosen = torch.tensor([math.log(3), 5, -200])
    rejected = torch.tensor([0.0, 5, 0])
    assert_close(bradley_terry_loss(chosen, rejected), torch.tensor([math.log(4 / 3), math.log(2), 200]))
    assert preference_accuracy(chosen, rejected).tolist() == [1, 0.5, 0]
