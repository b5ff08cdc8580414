"""trueup's command line with TRL's kind of critic, a whole trained model, in place of the small one.

Usage: full_critic.py CRITIC_MODEL CRITIC_LEARNING_RATE ARGUMENTS...
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from trueup.configs.stage_configs import OnPolicyConfig
from trueup.pipeline.cli import main
from trueup.stages.engine.alignment.critic import Critic, Prediction
from trueup.stages.engine.alignment.rollouts import Rollouts
from trueup.stages.engine.modeling.loading import new_reward_model
from trueup.stages.engine.scorers.reward_model import head_scores


class ValueModel(torch.nn.Module):
    """A language model with a scalar head. It takes whole rollouts where the value head takes features."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.network = new_reward_model(folder, torch.device("cpu"), "auto")
        self.model = self.network.model  # This registers its weights as the module's.

    def forward(self, rollouts: Rollouts) -> Tensor:
        before_each_token = [
            np.arange(len(ids) - length - 1, len(ids) - 1)
            for ids, length in zip(rollouts.sequences, rollouts.lengths, strict=True)
        ]
        return head_scores(self.network, rollouts.sequences, before_each_token)


class NoBaseline:
    """Takes the place of the bag-of-tokens baseline, and learns nothing."""

    def update(self, *_: object) -> None:
        pass

    def state_dict(self) -> None:
        pass


class FullCritic(Critic):
    def __init__(self, config: OnPolicyConfig, model: ValueModel, lr: float) -> None:
        super().__init__(config, model, NoBaseline(), lr)

    @torch.no_grad()
    def predict(self, rollouts: Rollouts) -> Prediction:
        values = self._head(rollouts)
        padded_values = torch.zeros(rollouts.mask.shape).masked_scatter(rollouts.mask, values)
        return Prediction(padded_values, values, features=rollouts, token_vectors=())


if __name__ == "__main__":
    model = ValueModel(Path(sys.argv.pop(1)))
    lr = float(sys.argv.pop(1))
    with mock.patch.object(Critic, "for_context", lambda context: FullCritic(context.job.config, model, lr)):
        main.main()
