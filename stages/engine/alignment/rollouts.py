"""The data of one on-policy iteration, in the order in which it is made.

1. `collect_rollouts` samples answers, scores them, and measures their log-ratios to the reference.
2. `make_experiences` joins them with the stage's advantages, as a batch for the trainer.
3. `forward_policy` runs the policy on a micro-batch of those, for the stage's loss function.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trueup.configs.stage_configs import OnPolicyConfig
from trueup.data.chat.codec import ChatCodec
from trueup.data.prompts import Prompt
from trueup.data.types import Tokens
from trueup.stages.engine.alignment.answers import Answer, as_answers, score_locally
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.generation.sampler import Completion, Request, Sampler
from trueup.stages.engine.modeling.forward import token_logprobs
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import Indices
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.base import PartScores

# The largest importance weight of a token that the bf16 sampler found less likely than the policy does.
MAX_IMPORTANCE_WEIGHT = 2.0


@dataclass(frozen=True)
class Rollouts:
    """An iteration's answers. Each list has an entry for each answer, and a prompt's answers are adjacent.

    Each tensor in the lists has a row for each token of its answer, and is on the CPU.
    """

    answers: list[Answer]
    sequences: list[Tokens]  # the token ids of the prompt and the answer
    scores: list[float]  # as the scorer gave them
    part_scores: list[PartScores]  # the terms of those scores, before their weights
    logprobs: list[Tensor]  # as sampled
    reference_log_ratios: list[Tensor]  # those minus the reference's log-probabilities
    critic_features: list[Tensor]  # an empty list unless they were asked for

    @classmethod
    def concatenate(cls, shards: Sequence[Rollouts]) -> Rollouts:
        columns = ([getattr(shard, field.name) for shard in shards] for field in fields(cls))
        return cls(*(list(itertools.chain(*column)) for column in columns))

    @cached_property
    def lengths(self) -> list[int]:
        return [len(logprobs) for logprobs in self.logprobs]

    @cached_property
    def mask(self) -> Tensor:
        """(answers, tokens), true on real tokens and false on the padding after them."""
        return torch.arange(max(self.lengths)) < torch.tensor(self.lengths)[:, None]

    @cached_property
    def mean_kl(self) -> float:
        """The estimate of KL(policy || reference), in nats per answer."""
        return sum(float(log_ratio.sum()) for log_ratio in self.reference_log_ratios) / len(self.answers)

    @property
    def padded_reference_log_ratios(self) -> Tensor:
        """The log-ratios as one (answers, tokens) tensor."""
        return pad_sequence(self.reference_log_ratios, batch_first=True)

    @property
    def unfinished(self) -> Tensor:
        """(answers,), true where an answer was cut off at the token limit."""
        return torch.tensor([not answer["stopped"] for answer in self.answers])

    def per_token(self, values: Tensor) -> Tensor:
        """Repeat (answers,) values for each of the answer's tokens, to the shape (tokens,)."""
        return values.repeat_interleave(torch.tensor(self.lengths))


def collect_rollouts(
    context: AlignmentContext[OnPolicyConfig],
    prompts: Sequence[Prompt],
    iteration: int,
    *,
    with_critic_features: bool = False,
) -> Rollouts:
    """Sample `samples_per_prompt` answers to each prompt from the policy as it is now, and score them.

    The processes share the prompts, and all of them get all the rollouts.
    """
    job = context.job
    config = job.config
    # An answer's seed depends on its place in the iteration, and not on which process samples it.
    seeds = (f"{job.recipe.seed} {iteration} {row}" for row in itertools.count())
    groups = []
    for prompt in prompts:
        requests = [
            Request(
                prompt.ids, context.max_new_tokens, config.temperature, seed, keep_states=with_critic_features
            )
            for seed in itertools.islice(seeds, config.samples_per_prompt)
        ]
        groups.append((prompt, requests))
    shards = map_across_ranks(job.accelerator, lambda shard: [_collect_shard(context, shard)], groups)
    return Rollouts.concatenate(shards)


def _collect_shard(context: AlignmentContext, groups: list[tuple[Prompt, list[Request]]]) -> Rollouts:
    """Sample and score this process's share of an iteration."""
    policy = context.policy
    completions = Sampler(policy).generate([request for _, requests in groups for request in requests])
    answers = as_answers(policy, completions)

    part_scores: list[PartScores]
    reward_states: Sequence[Tensor | None]
    if context.same_tokenizer_reward_model:
        closed = [_closed_by_end_of_turn(completion, policy.codec) for completion in completions]
        last_prompt_positions = [len(completion.request.prompt) - 1 for completion in completions]
        scores, reward_states = context.same_tokenizer_reward_model.read(closed, last_prompt_positions)
        part_scores = [(score,) for score in scores]
    else:
        scorer = context.scorers["reward"]
        upcoming = iter(answers)
        work = [(prompt, list(itertools.islice(upcoming, len(requests)))) for prompt, requests in groups]
        part_scores = list(itertools.chain(*score_locally(scorer, work)))
        scores = list(map(scorer.total, part_scores))
        reward_states = [None] * len(completions)

    return Rollouts(
        answers=answers,
        sequences=[completion.token_ids for completion in completions],
        scores=scores,
        part_scores=part_scores,
        logprobs=[torch.tensor(completion.logprobs) for completion in completions],
        reference_log_ratios=context.reference.log_ratios(completions),
        critic_features=[
            _critic_features(completion, states)
            for completion, states in zip(completions, reward_states, strict=True)
            if completion.request.keep_states
        ],
    )


def _closed_by_end_of_turn(completion: Completion, codec: ChatCodec) -> Tokens:
    """The conversation as the reward model was trained to see it, with the end-of-turn token last."""
    ids = completion.token_ids
    if ids[-1] == codec.end_of_call:
        return ids
    without_stop_token = ids[:-1] if completion.stopped else ids
    return np.append(without_stop_token, np.int32(codec.end_of_turn))


def _critic_features(completion: Completion, reward_states: Tensor | None) -> Tensor:
    """(tokens, features): the models' hidden states before each token, and the token's position."""
    length = len(completion.tokens)
    hidden_states = [torch.stack(completion.states).cpu()]
    if reward_states is not None:
        hidden_states.append(reward_states[:length])
    normalized = [F.layer_norm(states, states.shape[1:]) for states in hidden_states]
    # The penalty for an unfinished answer depends on how near the token limit is, which no model is told.
    # Running from 0 to 4, this feature has about the spread of the normalised ones.
    elapsed = torch.arange(length)[:, None] * (4 / completion.request.max_new_tokens)
    return torch.cat([*normalized, elapsed], dim=1)


def critic_feature_size(context: AlignmentContext) -> int:
    reward_model = context.same_tokenizer_reward_model
    reward_size = reward_model.network.hidden_size if reward_model else 0
    return context.policy.hidden_size + reward_size + 1


@dataclass
class Experience:
    """One row of the rollouts as an item of a training batch. Its tensors have the shape (tokens,).

    `sequences` and `terms` make it `Trainable`: they tell the trainer its size and its share of the loss.
    """

    sequence: Tokens  # the token ids of the prompt and the answer
    sampled_logprobs: Tensor
    reference_log_ratio: Tensor
    advantages: Tensor
    # In bf16, merging the adapters for sampling rounds small updates away, so the sampler is not quite the
    # policy. The old log-probabilities are then recorded by the first training forward.
    recorded_logprobs: Tensor | None = None

    @property
    def targets(self) -> Indices:
        """The positions of the answer's tokens in the sequence."""
        return np.arange(len(self.sequence) - self.terms, len(self.sequence))

    @property
    def sequences(self) -> list[Tokens]:
        return [self.sequence]

    @property
    def terms(self) -> int:
        return len(self.advantages)


def make_experiences(rollouts: Rollouts, advantages: Tensor) -> list[Experience]:
    """The training batch. `advantages` has the shape (tokens,): all answers in turn, without padding."""
    by_answer = advantages.split(rollouts.lengths)
    columns = (rollouts.sequences, rollouts.logprobs, rollouts.reference_log_ratios, by_answer)
    return list(map(Experience, *columns, strict=True))


@dataclass(frozen=True)
class PolicyOutput:
    """What a policy loss is computed from: (tokens,) tensors over all the answers of a micro-batch."""

    logprobs: Tensor  # under the policy as it is now; the only one with a gradient
    old_logprobs: Tensor  # under the policy before this iteration's updates
    sampled_logprobs: Tensor  # under the sampler; in fp32 these are the old ones
    reference_logprobs: Tensor
    advantages: Tensor

    def sum_losses(self, losses: Tensor, clip: float) -> dict[str, Tensor]:
        """The importance-weighted sum of (tokens,) losses, and sums of diagnostics such as the clip fraction.

        The trainer turns these sums into means.
        """
        # A truncated importance weight corrects for the sampler's rounding. In fp32 it is exactly 1.
        sampler_gap = self.old_logprobs - self.sampled_logprobs
        total = (sampler_gap.exp().clamp(max=MAX_IMPORTANCE_WEIGHT) * losses).sum()
        ratio_change = (self.logprobs.detach() - self.old_logprobs).expm1().abs()
        return {
            "loss": total,
            "policy_loss": total,
            "ratio_change": ratio_change.sum(),
            "clip_fraction": (ratio_change > clip).float().sum(),
            "sampler_gap": sampler_gap.abs().sum(),
        }


def forward_policy(policy: Network, batch: list[Experience], temperature: float) -> PolicyOutput:
    """Run the policy on a micro-batch. In bf16, the first call records the batch's old log-probabilities."""

    def joined(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).to(policy.device)

    logprobs = token_logprobs(policy, [e.sequence for e in batch], [e.targets for e in batch], temperature)
    sampled_logprobs = joined([e.sampled_logprobs for e in batch])
    sampler_is_exact = policy.dtype == torch.float32
    return PolicyOutput(
        logprobs=logprobs,
        old_logprobs=sampled_logprobs if sampler_is_exact else _record_old_logprobs(batch, logprobs),
        sampled_logprobs=sampled_logprobs,
        reference_logprobs=sampled_logprobs - joined([e.reference_log_ratio for e in batch]),
        advantages=joined([e.advantages for e in batch]),
    )


def _record_old_logprobs(batch: list[Experience], logprobs: Tensor) -> Tensor:
    """Keep the (tokens,) log-probabilities in the experiences that have none yet. Returns those kept."""
    kept = []
    for experience, current in zip(batch, logprobs.detach().split([e.terms for e in batch]), strict=True):
        if experience.recorded_logprobs is None:
            experience.recorded_logprobs = current
        kept.append(experience.recorded_logprobs)
    return torch.cat(kept)
