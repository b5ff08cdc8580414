"""PPO: move the SFT model towards answers that a scorer prefers, at a cost for each nat it strays."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trueup.configs.schema import PpoConfig
from trueup.stages.engine.alignment import losses as ppo_math
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.critic import BagOfTokensBaseline
from trueup.stages.engine.alignment.on_policy import clipped_loss, learn_online
from trueup.stages.engine.alignment.rollouts import Episode, Rollouts
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.training.optim import (
    MAX_GRAD_NORM,
    adamw,
    load_optimizer_state,
    moments,
    trapezoidal_schedule,
)

CRITIC_RATE = 3e-3


def run(job: Job) -> Result:
    setting = AlignmentContext(job, lr_scale=0.25)
    rollouts = Rollouts(setting, for_critic=True)
    critic = Critic(job.config, setting.policy, rollouts.feature_width)
    return learn_online(
        setting, rollouts, critic.estimate, partial(clipped_loss, job.config), {"critic": critic}
    )


def new_head(width: int) -> nn.Module:
    """It reads hidden states that the rollouts compute anyway, and starts at the mean reward, zero."""
    output = nn.Linear(64, 1)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(nn.Linear(width, 64), nn.LayerNorm(64), nn.GELU(), output, nn.Flatten(-2))


class Critic:
    """It is so small that every process trains a copy of its own on all the episodes."""

    def __init__(self, config: PpoConfig, policy: Network, width: int) -> None:
        self._config, self._device, self._head = config, policy.device, new_head(width).to(policy.device)
        self._weights = list(self._head.parameters())
        self._optimizer = adamw(self._weights, CRITIC_RATE)
        self._tally = BagOfTokensBaseline(policy.model.get_input_embeddings().weight)

    def estimate(
        self, episodes: list[Episode], scores: Tensor, kl_weight: float, number: int
    ) -> tuple[list[Tensor], dict[str, Any]]:
        """Every token's advantage, by what the critic knew before this round. Then it learns."""
        lengths = [len(episode.logprobs) for episode in episodes]
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        log_ratio = pad_sequence([episode.log_ratio for episode in episodes], batch_first=True)
        rewards = ppo_math.token_rewards(log_ratio, scores, mask, kl_weight)
        features = torch.cat([episode.features for episode in episodes]).to(self._device)
        with torch.no_grad():
            guesses = self._head(features).cpu()
        tallied = self._tally.values([episode.ids[episode.targets] for episode in episodes], scores)
        values = tallied + torch.zeros(mask.shape).masked_scatter(mask, guesses)
        advantages = ppo_math.advantages(rewards, values, mask, self._config.gae_lambda)[mask]
        # Measured against what really followed: GAE's returns contain the critic's own guesses.
        outcomes = rewards.flip(1).cumsum(1).flip(1)[mask]
        varied = scores.unique().numel() > 1  # otherwise there is nothing to explain, and the ratio is noise
        logs = {
            "explained_variance": ppo_math.explained_variance(values[mask], outcomes) if varied else None,
            # The head learns what the tally leaves.
            "value_loss": self._learn(features, guesses, advantages + guesses, number),
        }
        return list(ppo_math.whiten(advantages).split(lengths)), logs

    def _learn(self, features: Tensor, old_values: Tensor, returns: Tensor, number: int) -> float:
        config, losses = self._config, []
        for step in range(number * config.epochs, (number + 1) * config.epochs):
            rate = CRITIC_RATE * trapezoidal_schedule(step, config.rounds * config.epochs, 0.05)
            self._optimizer.param_groups[0]["lr"] = rate
            losses.append(
                ppo_math.value_loss(self._head(features).cpu(), old_values, returns, config.clip).mean()
            )
            losses[-1].backward()
            nn.utils.clip_grad_norm_(self._weights, MAX_GRAD_NORM)
            self._optimizer.step()
            self._optimizer.zero_grad()
        return losses[0].item()

    def state(self) -> Any:
        return [self._head.state_dict(), moments(self._optimizer, self._weights), self._tally.memory]

    def restore(self, state: Any) -> None:
        self._head.load_state_dict(state[0])
        load_optimizer_state(self._optimizer, self._weights, state[1])
        self._tally.memory = state[2]
