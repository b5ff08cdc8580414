"""PPO (Schulman et al., 2017), as Ziegler et al. (2019) apply it to a language model.

The policy learns to give answers that a scorer prefers, and pays for each nat of KL from the SFT model.
`run` has the whole of an iteration, in order.

Where this departs from the papers:

- The critic is a small head on existing hidden states plus a linear baseline, with a separate optimizer.
- Each epoch is one update on the whole batch. There are no minibatches, no entropy bonus and no discount.
- Scores are normalised by their running mean and deviation, and an answer that is cut off pays a penalty.
- The KL controller has a floor early in the run, and raises the coefficient at once when KL overshoots.
- In bf16, a truncated importance weight corrects for the sampler's rounding.
- A guard stops the run on collapse or on too much KL, and the best policy that it checked is the one saved.
"""

from functools import partial

from torch import Tensor

from trueup.configs.stage_configs import PpoConfig
from trueup.stages.engine.alignment.advantages import (
    explained_variance,
    gae,
    rewards_to_go,
    token_rewards,
    whiten,
)
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.critic import Critic
from trueup.stages.engine.alignment.losses import clipped_policy_loss
from trueup.stages.engine.alignment.on_policy import OnPolicyTrainer
from trueup.stages.engine.alignment.rollouts import (
    Experience,
    collect_rollouts,
    forward_policy,
    make_experiences,
)
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.modeling.network import Network


def run(job: Job[PpoConfig]) -> Result:
    config = job.config
    context = AlignmentContext.load(job)  # the policy, the reference model, the scorers and the prompts
    critic = Critic.for_context(context)
    trainer = OnPolicyTrainer(context, stateful={"critic": critic})

    with trainer.running():
        for iteration, prompts in trainer.prompt_batches():
            # Sample answers, score them, and measure their KL from the reference.
            rollouts = collect_rollouts(context, prompts, iteration, with_critic_features=True)
            if not trainer.guard.approve_rollouts(trainer.step, rollouts.answers, rollouts.mean_kl):
                break

            # Every token pays the KL penalty, and an answer's last token earns its normalised score.
            kl_coef = trainer.kl_controller.update(rollouts.mean_kl, iteration)
            scores = trainer.reward_normalizer.update_and_normalize(rollouts.scores, rollouts.unfinished)
            mask = rollouts.mask
            rewards = token_rewards(rollouts.padded_log_ratios, scores, mask, kl_coef)

            # GAE uses the values from before the critic has learned from these rollouts.
            prediction = critic.predict(rollouts)
            advantages = gae(rewards, prediction.values, mask, config.gae_lambda)[mask]
            value_loss = critic.update(prediction, advantages, scores, iteration)

            logs = {
                "explained_variance": critic_quality(prediction.values, rewards, mask, scores),
                "value_loss": value_loss,
                **trainer.rollout_logs(rollouts, kl_coef),
            }
            batch = make_experiences(rollouts, whiten(advantages))
            for _ in range(config.epochs):
                trainer.update(batch, partial(ppo_loss, config), logs)

    return trainer.evaluate_and_save()


def ppo_loss(config: PpoConfig, policy: Network, batch: list[Experience]) -> dict[str, Tensor]:
    """The clipped surrogate loss of a micro-batch. The KL penalty is already in the advantages."""
    output = forward_policy(policy, batch, config.temperature)
    losses = clipped_policy_loss(output.logprobs, output.old_logprobs, output.advantages, config.clip)
    return output.sum_losses(losses, config.clip)


def critic_quality(values: Tensor, rewards: Tensor, mask: Tensor, scores: Tensor) -> float | None:
    """The critic's explained variance, or None if all scores are equal and there is nothing to explain."""
    if scores.unique().numel() == 1:
        return None
    # This compares with the rewards that really followed, since GAE's returns contain the values themselves.
    return explained_variance(values[mask], rewards_to_go(rewards)[mask])
