"""The set-up that PPO, GRPO and other on-policy methods share. Their loops are in their stage files."""

import copy
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, override

import torch

from trueup.configs.scorers import short_names
from trueup.configs.stage_configs import OnPolicyConfig
from trueup.data.prompts import Prompt, no_prompts
from trueup.stages.engine.alignment.advantages import RewardNormalizer, RunningMeanStd
from trueup.stages.engine.alignment.answers import describe
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.guard import Guard
from trueup.stages.engine.alignment.kl_control import AdaptiveKLController
from trueup.stages.engine.alignment.rollouts import Rollouts
from trueup.stages.engine.alignment.trainer import AlignmentTrainer
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.statistics import mean
from trueup.stages.engine.training.loop import Stateful

EPISODES_TO_TELL_CONSTANT = 32


class OnPolicyTrainer(AlignmentTrainer):
    """A trainer whose iterations each take a batch of prompts and make `epochs` updates.

    Attributes:
        kl_controller: Sets each iteration's KL coefficient. It is saved in checkpoints.
        reward_normalizer: Normalises scores by their running statistics. It is saved in checkpoints.
    """

    def __init__(
        self, context: AlignmentContext[OnPolicyConfig], stateful: Mapping[str, Stateful] | None = None
    ) -> None:
        """`stateful` holds the method's other objects to save in checkpoints, by file name."""
        job = context.job
        config = job.config
        self.kl_controller = AdaptiveKLController.from_config(config)
        self.reward_normalizer = RewardNormalizer(unfinished_penalty(context))

        counts = Counter(context.dropped)
        self._prompts_per_iteration = config.batch_size // config.samples_per_prompt
        self._prompts = context.prompts("train", config.iterations * self._prompts_per_iteration, counts)
        counts["training prompts"] = len(self._prompts)
        if not self._prompts:
            raise no_prompts(job.data, job.stage, counts)

        steps = config.iterations * config.epochs
        super().__init__(
            context,
            Guard(context, steps, config.iterations * config.batch_size, self.kl_controller.target),
            steps,
            derived={
                "steps": config.iterations,  # the key of that name counts iterations, and not updates
                "unfinished_penalty": self.reward_normalizer.unfinished_penalty,
                "kl_weight": self.kl_controller.kl_coef,
                "kl_target": self.kl_controller.target,
            },
            counts=counts,
            progress_metrics=("reward", "kl"),
            steps_per_iteration=config.epochs,
            stateful={"controls": self, **(stateful or {})},
        )

    @property
    def episodes(self) -> int:
        """The number of answers that have been trained on."""
        return self.reward_normalizer.statistics.count

    @property
    @override
    def metrics(self) -> dict[str, Any]:
        statistics = self.reward_normalizer.statistics
        constant_reward = statistics.mean if statistics.count > 1 and not statistics.squares else None
        return {"episodes": self.episodes, "constant_reward": constant_reward} | super().metrics

    def prompt_batches(self) -> Iterator[tuple[int, Sequence[Prompt]]]:
        """Yield the index and the prompts of each remaining iteration. Each pass has a new order.

        Between two iterations, this saves a checkpoint and runs the guard's evaluation when they are due.
        It ends early if the guard stops the run.
        """
        rng = random.Random(self._job.recipe.seed)
        passes = (rng.sample(self._prompts, len(self._prompts)) for _ in itertools.count())
        prompts = itertools.chain.from_iterable(passes)
        batches = itertools.batched(prompts, self._prompts_per_iteration, strict=True)
        return self.remaining(enumerate(batches))

    def approve_rollouts(self, rollouts: Rollouts) -> bool:
        """Look at an iteration's rollouts before training on them. Returns whether to go on."""
        statistics = copy.copy(self.reward_normalizer.statistics)
        statistics.update(rollouts.scores)
        if self.episodes < EPISODES_TO_TELL_CONSTANT <= statistics.count and not statistics.squares:
            say(
                f"  The reward is {statistics.mean:g} for all {statistics.count:,} answers so far. "
                f"While it is constant, it teaches nothing. Check {self._job.stage}.reward."
            )
        return self.guard.approve_rollouts(self.step, rollouts.answers, rollouts.mean_kl)

    def rollout_logs(self, rollouts: Rollouts, kl_coef: float) -> dict[str, Any]:
        """What to log with each update on these rollouts."""
        return {
            "episodes": self.episodes,
            "reward": mean(rollouts.scores),
            **self._part_logs(rollouts),
            "kl": rollouts.mean_kl,
            "kl_weight": kl_coef,
            # The mean negative log-probability of sampled tokens is an unbiased estimate of the entropy.
            "entropy": -float(torch.cat(rollouts.logprobs).mean()),
            **describe(rollouts.answers),
            "sample": rollouts.answers[0]["text"],
        }

    def _part_logs(self, rollouts: Rollouts) -> dict[str, float | None]:
        """For a summed reward, each part's mean over the answers that it applies to."""
        names = short_names(self._job.scorer)
        return {
            f"reward/{name}": mean([score for score in scores if score is not None])
            for name, scores in zip(names, zip(*rollouts.part_scores, strict=True), strict=True)
            if len(names) > 1
        }

    def state_dict(self) -> Any:
        """The checkpoint file `controls`: the KL coefficient, the episode count and the score statistics."""
        return [self.kl_controller.kl_coef, self.episodes, asdict(self.reward_normalizer.statistics)]

    def load_state_dict(self, state: Any) -> None:
        kl_coef, _, statistics = state
        self.kl_controller.kl_coef = kl_coef
        self.reward_normalizer.statistics = RunningMeanStd(**statistics)


def unfinished_penalty(context: AlignmentContext[OnPolicyConfig]) -> float:
    """The config's penalty. By default it is 1 for a chat model, and 0 for one that only continues text."""
    configured = context.job.config.unfinished_penalty
    if configured is not None:
        return configured
    return 1.0 if context.policy.codec.is_chat else 0.0
