"""PPO (Schulman et al., 2017), as Ziegler et al. (2019) apply it to a language model.

The policy learns to give answers that a scorer prefers, and pays for each nat of KL from the SFT model.
`run` has the whole of an iteration in order, with each formula beside the call that computes it.
`engine/alignment/rollouts.py` has the sampling and the policy's forward pass, and `engine/training/step.py`
has the backward pass and the optimizer step.

Where this departs from the papers:

- The critic is no second language model. It is a small head on hidden states that the rollouts compute
  anyway, plus a linear baseline on the answer's tokens, and it has a separate optimizer.
- Each epoch is one update on the whole batch. There are no minibatches, no entropy bonus and no discount.
- Scores are normalised by their running mean and deviation, and an answer that is cut off pays a penalty.
  Advantages are whitened, and the value loss is clipped.
- The KL controller moves the coefficient by up to 5% in an iteration, and multiplies it at once when KL
  overshoots. The coefficient stays above its starting value, except in the second half of a run that sets
  `kl_target`. Setting `kl_weight` alone turns the controller off.
- The optimizer is AdamW with a trapezoidal schedule, and by default it trains LoRA adapters.
  `pretrain_weight` adds a pretraining loss (PPO-ptx).
- In bf16, a truncated importance weight corrects for the sampler's rounding.
- A guard evaluates the policy now and then. On collapse, too much KL or a clear fall in the score, it goes
  back to the best policy so far and halves the learning rate. The best policy is the one that is saved.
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
        # The prompts are the training split of `ppo.data`, or else of the reward, label or SFT stage's data,
        # tokenised with the chat template and shuffled. Between two iterations, the trainer saves checkpoints
        # and lets the guard evaluate the policy when they are due, and it ends the loop if the guard says so.
        for iteration, prompts in trainer.prompt_batches():
            # Sample answers, score them, and measure their KL from the reference.
            rollouts = collect_rollouts(context, prompts, iteration, with_critic_features=True)
            if not trainer.approve_rollouts(rollouts):
                break

            # The KL controller raises the coefficient while KL is above its target. While KL is below the
            # target, the coefficient falls, but not past its floor.
            kl_coef = trainer.kl_controller.update(rollouts.mean_kl, iteration)

            # score = (raw score - running mean) / running std - unfinished_penalty if it was cut off
            scores = trainer.reward_normalizer.update_and_normalize(rollouts.scores, rollouts.unfinished)

            # reward[t] = -kl_coef * log(policy / reference)[t], plus the score on an answer's last token
            mask = rollouts.mask
            rewards = token_rewards(rollouts.padded_reference_log_ratios, scores, mask, kl_coef)

            # GAE: advantage[t] = reward[t] + value[t + 1] - value[t] + gae_lambda * advantage[t + 1]
            prediction = critic.predict(rollouts)
            advantages = gae(rewards, prediction.values, mask, config.gae_lambda)[mask]

            # Only now does the critic learn from these rollouts, with return = advantage + value as target.
            # Its linear baseline is fitted to the scores.
            value_loss = critic.update(prediction, advantages, scores, iteration)

            logs = {
                "explained_variance": critic_quality(prediction.values, rewards, mask, scores),
                "value_loss": value_loss,
                **trainer.rollout_logs(rollouts, kl_coef),
            }
            batch = make_experiences(rollouts, whiten(advantages))
            for _ in range(config.epochs):
                # This calls `ppo_loss` on each micro-batch, backpropagates the mean over all the batch's
                # tokens, clips the gradient's norm and makes one AdamW step (`Updater.update`).
                trainer.update(batch, partial(ppo_loss, config), logs)

    return trainer.evaluate_and_save()


def ppo_loss(config: PpoConfig, policy: Network, batch: list[Experience]) -> dict[str, Tensor]:
    """The clipped surrogate loss of a micro-batch. The KL penalty is already in the advantages."""
    output = forward_policy(policy, batch, config.temperature)
    # loss = -min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage), for ratio = new / old
    losses = clipped_policy_loss(output.logprobs, output.old_logprobs, output.advantages, config.clip)
    return output.sum_losses(losses, config.clip)


def critic_quality(values: Tensor, rewards: Tensor, mask: Tensor, scores: Tensor) -> float | None:
    """The critic's explained variance, or None if all scores are equal and there is nothing to explain."""
    if scores.unique().numel() == 1:
        return None
    # This compares with the rewards that really followed, since GAE's returns contain the values themselves.
    return explained_variance(values[mask], rewards_to_go(rewards)[mask])
