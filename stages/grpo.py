"""GRPO (Shao et al., 2024): PPO without a critic, where each answer is compared with others to its prompt.

Where this departs from the paper:

- The loss is the mean over all tokens of the batch, and not the mean of each answer's mean.
- The KL term is weighted by the probability ratio, and a KL controller adapts its coefficient.
- The penalty for a cut-off answer, the optimizer, the importance weight in bf16 and the guard are as in
  `ppo.py`.
"""

from functools import partial

from torch import Tensor

from trueup.configs.stage_configs import GrpoConfig
from trueup.stages.engine.alignment.advantages import group_advantages
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.losses import clipped_policy_loss, kl_penalty
from trueup.stages.engine.alignment.on_policy import OnPolicyTrainer
from trueup.stages.engine.alignment.rollouts import (
    Experience,
    collect_rollouts,
    forward_policy,
    make_experiences,
)
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.modeling.network import Network


def run(job: Job[GrpoConfig]) -> Result:
    config = job.config
    context = AlignmentContext.load(job)
    trainer = OnPolicyTrainer(context)

    with trainer.running():
        for iteration, prompts in trainer.prompt_batches():
            rollouts = collect_rollouts(context, prompts, iteration)
            if not trainer.approve_rollouts(rollouts):
                break

            kl_coef = trainer.kl_controller.update(rollouts.mean_kl, iteration)
            scores = trainer.reward_normalizer.update_and_normalize(rollouts.scores, rollouts.unfinished)
            advantages = group_advantages(scores.view(-1, config.samples_per_prompt)).flatten()

            logs = trainer.rollout_logs(rollouts, kl_coef)
            batch = make_experiences(rollouts, rollouts.per_token(advantages))
            for _ in range(config.epochs):
                trainer.update(batch, partial(grpo_loss, config, kl_coef), logs)

    return trainer.evaluate_and_save()


def grpo_loss(
    config: GrpoConfig, kl_coef: float, policy: Network, batch: list[Experience]
) -> dict[str, Tensor]:
    """PPO's clipped surrogate loss of a micro-batch, plus the KL penalty, which is not in the rewards."""
    output = forward_policy(policy, batch, config.temperature)
    losses = clipped_policy_loss(output.logprobs, output.old_logprobs, output.advantages, config.clip)
    kl = kl_penalty(output.logprobs, output.old_logprobs, output.reference_logprobs)
    return output.sum_losses(losses + kl_coef * kl, config.clip)
