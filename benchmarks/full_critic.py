"""trueup's command line with TRL's kind of critic, a whole trained model, in place of its own.

Usage: full_critic.py CRITIC_MODEL CRITIC_RATE ARGUMENTS...
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from trueup.pipeline.cli import main
from trueup.stages import ppo
from trueup.stages.engine.alignment.rollouts import Episode, Rollouts
from trueup.stages.engine.modeling.loading import new_reward_model
from trueup.stages.engine.scorers.models import head_scores


class FullCritic(torch.nn.Module):
    """A token's only feature is the number of its episode, from which this finds the text."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.network = new_reward_model(folder, torch.device("cpu"), "auto")
        self.model = self.network.model
        self.episodes: list[Episode] = []

    def numbered(self, episodes: list[Episode]) -> list[Episode]:
        self.episodes = episodes
        return [replace(e, features=torch.full((len(e.logprobs),), n)) for n, e in enumerate(episodes)]

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        episodes = [self.episodes[number] for number in features.unique_consecutive().tolist()]
        return head_scores(self.network, [e.ids for e in episodes], [e.targets - 1 for e in episodes])


if __name__ == "__main__":
    critic, rate = FullCritic(Path(sys.argv.pop(1))), float(sys.argv.pop(1))
    collect = Rollouts.collect
    with (
        mock.patch.multiple(ppo, new_head=lambda _: critic, CRITIC_RATE=rate),
        mock.patch.object(ppo.Tally, "values", lambda *_: 0),
        mock.patch.object(Rollouts, "collect", lambda *call: critic.numbered(collect(*call))),
    ):
        main.main()
