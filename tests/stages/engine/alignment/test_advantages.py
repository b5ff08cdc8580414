import math

import pytest
import torch
from torch.testing import assert_close

from trueup.stages.engine.alignment.advantages import (
    RewardNormalizer,
    RunningMeanStd,
    explained_variance,
    gae,
    group_advantages,
    rewards_to_go,
    token_rewards,
    whiten,
)

# Only the end-of-turn token; an ordinary answer; one that was cut off at the limit.
MASK = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 1, 1]]).bool()
LOG_RATIO = torch.tensor([[1.0, 0, 0], [2, -1, 0], [0, 1, 1]])
VALUES = torch.tensor([[0.5, 0, 0], [1, 2, 0], [0, 1, -1]])
SCORES = torch.tensor([1.0, 3, -2])


def padded_with_nan(padding):
    """The mask, the log-ratios and the values, with more columns and with NaN in all the padding."""
    mask = torch.nn.functional.pad(MASK, (0, padding))
    blank = torch.full(mask.shape, torch.nan)
    return mask, blank.masked_scatter(mask, LOG_RATIO[MASK]), blank.masked_scatter(mask, VALUES[MASK])


@pytest.mark.parametrize("padding", [0, 4])
def test_rewards_and_gae_match_hand_calculation_whatever_the_padding_holds(padding):
    mask, log_ratio, values = padded_with_nan(padding)
    rewards = token_rewards(log_ratio, SCORES, mask, kl_coef=0.1)
    assert_close(rewards[mask], torch.tensor([0.9, -0.2, 3.1, 0, -0.1, -2.1]))
    # The TD errors are 0.4 | 0.8, 1.1 | 1, -2.1, -1.1, and each adds half of the advantage after it.
    advantages = gae(rewards, values, mask, gae_lambda=0.5)
    assert_close(advantages[mask], torch.tensor([0.4, 1.35, 1.1, -0.325, -2.65, -1.1]))
    assert not advantages[~mask].any()


@pytest.mark.parametrize("padding", [0, 4])
def test_with_a_lambda_of_one_gae_is_the_reward_to_go_minus_the_value(padding):
    mask, log_ratio, values = padded_with_nan(padding)
    rewards = token_rewards(log_ratio, SCORES, mask, kl_coef=0.1)
    returns = rewards_to_go(rewards)[mask]
    assert_close(returns, torch.tensor([0.9, 2.9, 3.1, -2.2, -2.2, -2.1]))
    assert_close(gae(rewards, values, mask, gae_lambda=1)[mask], returns - values[mask])


def test_group_advantages_compare_only_answers_to_the_same_prompt():
    advantages = group_advantages(torch.tensor([[1.0, 2, 3], [30, 10, 20], [7, 7, 7]]))
    assert_close(advantages, torch.tensor([[-1.0, 0, 1], [1, -1, 0], [0, 0, 0]]), atol=2e-4, rtol=0)


def test_whitening_does_not_blow_up_tiny_differences():
    assert_close(whiten(torch.tensor([1.0, 5])), torch.tensor([-1.0, 1]))
    assert_close(whiten(torch.tensor([-1e-4, 1e-4])), torch.tensor([-0.01, 0.01]))


def test_explained_variance_ignores_an_offset():
    returns = torch.tensor([0.0, 4])
    assert explained_variance(returns + 9, returns) == 1
    assert explained_variance(returns / 2, returns) == 0.75


def test_constant_rewards_give_zeros():
    statistics = RunningMeanStd()
    statistics.update([3.0] * 4)
    assert not statistics.normalize([3.0] * 4).any()
    assert not whiten(torch.ones(1)).any()
    assert explained_variance(torch.zeros(3), torch.ones(3)) == 0


def test_the_penalty_for_an_unfinished_answer_is_in_standard_deviations():
    normalizer = RewardNormalizer(unfinished_penalty=0.5)
    scores = normalizer.update_and_normalize([0.0, 200], torch.tensor([False, True]))
    assert_close(scores, torch.tensor([-1, 0.5]))


def test_scores_are_normalised_by_all_seen_so_far():
    statistics = RunningMeanStd()
    statistics.update([0.0, 200])
    statistics.update([400.0, 600])
    assert_close(statistics.normalize([400.0, 600]), torch.tensor([1.0, 3]) / math.sqrt(5))
