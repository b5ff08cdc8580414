import math

import pytest
import torch
from torch.testing import assert_close

from trueup.stages.engine.alignment import losses
from trueup.stages.engine.statistics import ci_half_width

# Only the end-of-turn token; an ordinary answer; one that was cut off at the limit.
MASK = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 1, 1]]).bool()
LOG_RATIO = torch.tensor([[1.0, 0, 0], [2, -1, 0], [0, 1, 1]])
VALUES = torch.tensor([[0.5, 0, 0], [1, 2, 0], [0, 1, -1]])
SCORES = torch.tensor([1.0, 3, -2])


@pytest.mark.parametrize("padding", [0, 4])
def test_rewards_and_advantages_match_hand_calculation_whatever_the_padding_holds(padding):
    mask = torch.nn.functional.pad(MASK, (0, padding))
    log_ratio, values = (
        torch.full(mask.shape, torch.nan).masked_scatter(mask, table[MASK]) for table in (LOG_RATIO, VALUES)
    )
    rewards = losses.token_rewards(log_ratio, SCORES, mask, kl_weight=0.1)
    assert_close(rewards[mask], torch.tensor([0.9, -0.2, 3.1, 0, -0.1, -2.1]))
    # Errors are 0.4 | 0.8, 1.1 | 1, -2.1, -1.1, and each adds half of the advantage after it.
    advantages = losses.advantages(rewards, values, mask, gae_lambda=0.5)
    assert_close(advantages[mask], torch.tensor([0.4, 1.35, 1.1, -0.325, -2.65, -1.1]))
    assert not advantages[~mask].any()


def test_the_policy_gains_nothing_beyond_the_clip_but_is_never_spared_a_loss():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    found = losses.policy_loss(logprobs, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), 0.2)
    assert_close(found, torch.tensor([-1.2, 1.5, -0.5, 0.8]))
    losses.sum().backward()
    assert_close(logprobs.grad, torch.tensor([0, 1.5, -0.5, 0]))


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    found = losses.value_loss(torch.tensor([1.0, -1, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert_close(found, torch.tensor([0.32, 2, 0.405]))


def test_constant_rewards_give_zeros():
    assert not losses.RewardScale().normalise([3.0] * 4).any()
    assert not losses.whiten(torch.ones(1)).any()
    assert losses.explained_variance(torch.zeros(3), torch.ones(3)) == 0


def test_rewards_are_scaled_by_all_seen_so_far():
    scale = losses.RewardScale()
    scale.normalise([0.0, 200])
    assert_close(scale.normalise([400.0, 600]), torch.tensor([1.0, 3]) / math.sqrt(5))


def test_the_kl_weight_moves_towards_its_target():
    assert losses.adapted_kl_weight(1.0, 100, 5) == pytest.approx(1.05)
    assert losses.adapted_kl_weight(1.0, 0, 5) == pytest.approx(0.95)


def test_copies_within_a_group_do_not_narrow_an_interval():
    values = [0.0, 1.0] * 5
    assert ci_half_width([[value] for value in values]) == pytest.approx(2.262 / 6, rel=0.01)
    assert ci_half_width([[value] * 6 for value in values]) == pytest.approx(2.262 / 6, rel=0.01)
