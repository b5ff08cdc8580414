"""PPO's critic, or value function. It is not a second language model, but the sum of two small models.

- The value head is an MLP on hidden states that the rollouts compute anyway.
- The bag-of-tokens baseline is a ridge regression of scores on summed token embeddings. A hidden state says
  little about what was written long before, so on long answers the head cannot tell which token made the
  difference. The regression can, from few episodes.

The critic is so small that every process trains a copy of it on all the rollouts, outside DDP and DeepSpeed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trueup.configs.stage_configs import OnPolicyConfig
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.losses import clipped_value_loss
from trueup.stages.engine.alignment.rollouts import Rollouts, critic_feature_size
from trueup.stages.engine.training.optim import (
    MAX_GRAD_NORM,
    adamw,
    load_optimizer_state,
    optimizer_state,
    trapezoidal_schedule,
)

VALUE_HEAD_LR = 3e-3
VALUE_HEAD_SIZE = 64
BASELINE_DECAY = 0.95  # older batches count less by this factor per iteration, since the policy moves on


@dataclass(frozen=True)
class Prediction:
    """The critic's values for some rollouts, with what `Critic.update` needs in order to learn from them."""

    values: Tensor  # (answers, tokens): the value of the state before each token
    head_values: Tensor  # (tokens,): the value head's part of those
    features: Tensor  # the value head's input
    token_vectors: Sequence[Tensor]  # the baseline's input


class Critic:
    def __init__(
        self, config: OnPolicyConfig, head: nn.Module, baseline: BagOfTokensBaseline, lr: float
    ) -> None:
        self._config = config
        self._head = head
        self._baseline = baseline
        self._peak_lr = lr
        self._weights = list(head.parameters())
        self._optimizer = adamw(self._weights, lr)

    @classmethod
    def for_context(cls, context: AlignmentContext[OnPolicyConfig]) -> Critic:
        """A new critic, which predicts zero everywhere: the mean of normalised rewards."""
        policy = context.policy
        head = new_value_head(critic_feature_size(context)).to(policy.device)
        baseline = BagOfTokensBaseline(policy.model.get_input_embeddings().weight)
        return cls(context.job.config, head, baseline, VALUE_HEAD_LR)

    @torch.no_grad()
    def predict(self, rollouts: Rollouts) -> Prediction:
        features = torch.cat(rollouts.critic_features).to(self._weights[0].device)
        head_values = self._head(features).cpu()
        token_vectors = self._baseline.embed([answer["tokens"] for answer in rollouts.answers])
        padded_head_values = torch.zeros(rollouts.mask.shape).masked_scatter(rollouts.mask, head_values)
        values = self._baseline.predict(token_vectors) + padded_head_values
        return Prediction(values, head_values, features, token_vectors)

    def update(self, prediction: Prediction, advantages: Tensor, scores: Tensor, iteration: int) -> float:
        """Train both parts on one iteration's rollouts. Returns the value loss before the update.

        Args:
            advantages: (tokens,) advantages from GAE, before whitening.
            scores: (answers,) normalised scores.
        """
        self._baseline.update(prediction.token_vectors, scores)

        # The returns are the advantages plus the values. The head learns what the baseline leaves of them.
        head_returns = advantages + prediction.head_values
        config = self._config
        losses = []
        for step in range(iteration * config.epochs, (iteration + 1) * config.epochs):
            lr_factor = trapezoidal_schedule(step, config.iterations * config.epochs)
            self._optimizer.param_groups[0]["lr"] = self._peak_lr * lr_factor
            head_values = self._head(prediction.features).cpu()
            loss = clipped_value_loss(head_values, prediction.head_values, head_returns, config.clip).mean()
            loss.backward()
            nn.utils.clip_grad_norm_(self._weights, MAX_GRAD_NORM)
            self._optimizer.step()
            self._optimizer.zero_grad()
            losses.append(loss.item())
        return losses[0]

    def state_dict(self) -> Any:
        moments = optimizer_state(self._optimizer, self._weights)
        return [self._head.state_dict(), moments, self._baseline.state_dict()]

    def load_state_dict(self, state: Any) -> None:
        head, moments, baseline = state
        self._head.load_state_dict(head)
        load_optimizer_state(self._optimizer, self._weights, moments)
        self._baseline.load_state_dict(baseline)


def new_value_head(feature_size: int) -> nn.Module:
    """An MLP from (tokens, features) to (tokens,) values, whose output starts at zero."""
    output = nn.Linear(VALUE_HEAD_SIZE, 1)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    hidden = nn.Linear(feature_size, VALUE_HEAD_SIZE)
    return nn.Sequential(hidden, nn.LayerNorm(VALUE_HEAD_SIZE), nn.GELU(), output, nn.Flatten(-2))


class BagOfTokensBaseline:
    """Predicts what the tokens of an answer so far add to its score, by ridge regression on embeddings."""

    def __init__(self, embeddings: Tensor) -> None:
        self._embeddings = embeddings
        hidden_size = embeddings.shape[1]
        # The regression's running sums, where a row of X is the sum of one answer's token vectors.
        self._gram = torch.zeros(hidden_size, hidden_size)  # X'X
        self._moment = torch.zeros(hidden_size)  # X'y
        self._count = 0.0

    @torch.no_grad()
    def embed(self, answers: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        """For each answer, its (tokens, hidden_size) embeddings, normalised and centred over the batch."""
        token_ids = torch.cat([torch.as_tensor(tokens, dtype=torch.int64) for tokens in answers])
        embedded = self._embeddings[token_ids.to(self._embeddings.device)].float().cpu()
        vectors = F.layer_norm(embedded, embedded.shape[1:])
        return (vectors - vectors.mean(0)).split([len(tokens) for tokens in answers])

    def predict(self, token_vectors: Sequence[Tensor]) -> Tensor:
        """(answers, tokens) predicted contributions of all the tokens before each position."""
        # This ridge penalty expects the tokens to explain about half of the scores' variance.
        penalty = self._gram.trace() / max(self._count, 1) + 1e-3
        weights = torch.linalg.solve(self._gram + penalty * torch.eye(len(self._gram)), self._moment)
        contributions = pad_sequence([vectors @ weights for vectors in token_vectors], batch_first=True)
        return contributions.cumsum(1) - contributions

    def update(self, token_vectors: Sequence[Tensor], scores: Tensor) -> None:
        """Add a batch of answers and their (answers,) scores to the regression."""
        sums = torch.stack([vectors.sum(0) for vectors in token_vectors])
        self._gram = BASELINE_DECAY * self._gram + sums.T @ sums
        self._moment = BASELINE_DECAY * self._moment + sums.T @ (scores - scores.mean())
        self._count = BASELINE_DECAY * self._count + len(token_vectors)

    def state_dict(self) -> Any:
        return [self._gram, self._moment, self._count]

    def load_state_dict(self, state: Any) -> None:
        self._gram, self._moment, self._count = state
