"""GRPO (Shao et al., 2024): PPO without a critic. An answer's advantage is its lead over its siblings."""

from functools import partial
from typing import Any

from torch import Tensor

from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.on_policy import clipped_loss, learn_online
from trueup.stages.engine.alignment.rollouts import Episode, Rollouts
from trueup.stages.engine.job import Job, Result


def run(job: Job) -> Result:
    setting = AlignmentContext(job, lr_scale=0.25)

    def estimate(episodes: list[Episode], scores: Tensor, *_: Any) -> tuple[list[Tensor], dict[str, Any]]:
        leads = group_advantages(scores.view(-1, job.config.samples_per_prompt)).flatten()
        return [lead.expand(len(e.logprobs)) for lead, e in zip(leads, episodes, strict=True)], {}

    loss = partial(clipped_loss, job.config, with_kl=True)
    return learn_online(setting, Rollouts(setting, for_critic=False), estimate, loss, {})


def group_advantages(scores: Tensor) -> Tensor:
    """(prompts, samples) scores, in standard deviations from their prompt's mean."""
    return (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
