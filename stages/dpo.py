"""DPO (Rafailov et al., 2023): the reward model's loss, with the policy's log-ratios as the scores.

An answer's implicit reward is `beta` times its log-probability under the policy minus that under the
reference.

Where this departs from the paper:

- The pairs of one prompt stay in one batch, which reads each of their answers once.
- The optimizer is AdamW with a trapezoidal schedule, and by default it trains LoRA adapters.
- A guard samples from the policy now and then. On collapse, too much KL or a clear fall in the score, it
  goes back to the best policy so far and halves the learning rate. The best policy is the one that is saved.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup.configs.stage_configs import DpoConfig
from trueup.data.formats.load import read_examples
from trueup.data.types import Tokens
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.guard import Guard
from trueup.stages.engine.alignment.losses import bradley_terry_loss, preference_accuracy
from trueup.stages.engine.alignment.second_opinion import fit_second_opinion
from trueup.stages.engine.alignment.trainer import AlignmentTrainer
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.preference import measure_preferences
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import Indices
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.training.batches import plan_batches
from trueup.stages.engine.training.causal_lm import Text
from trueup.stages.engine.training.chat_setup import think_if_taught
from trueup.stages.engine.training.preference_pairs import Ranking, paired, split_rankings


@dataclass(frozen=True)
class RankingWithReference(Ranking):
    reference_logprobs: list[float]  # the reference's log-probability of each chat's whole answer


def run(job: Job[DpoConfig]) -> Result:
    config = job.config
    context = AlignmentContext.load(job)
    policy = context.policy

    examples, dropped = read_examples(job.data, "preference")
    # The prompts may come from the same file as the pairs, so a record that both dropped counts once.
    counts = Counter(context.dropped) | dropped
    think_if_taught(job, policy, examples)
    train, held_out = split_rankings(job, examples, policy.codec, context.max_length, counts)
    batches, length = plan_batches(job, train, size_of=lambda ranking: ranking.terms)

    if not context.scorers:
        # Otherwise the guard would have no score at all by which to tell that the answers get worse.
        ngram_model, _ = fit_second_opinion(train, held_out)
        if ngram_model:
            context = replace(context, scorers={"second_opinion": ngram_model.as_scorer(policy)})

    trainer = AlignmentTrainer(
        context,
        Guard(context, length.steps, answer_count=length.steps * config.batch_size),
        length.steps,
        derived=length.derived,
        counts=counts,
        progress_metrics=("loss", "accuracy"),
    )
    with trainer.running():
        for rankings in trainer.remaining(batches):
            batch = with_reference_logprobs(context, rankings)
            trainer.update(batch, partial(dpo_loss, config.beta))

    return trainer.evaluate_and_save(evaluate_pairs(context, held_out))


def dpo_loss(beta: float, policy: Network, rankings: list[RankingWithReference]) -> dict[str, Tensor]:
    """The Bradley-Terry loss of the implicit rewards, summed over a micro-batch's pairs."""
    sequences, targets = answers_of(rankings)
    by_answer = token_logprobs(policy, sequences, targets).split([len(positions) for positions in targets])
    logprobs = torch.stack([answer.sum() for answer in by_answer])
    reference_logprobs = [logprob for ranking in rankings for logprob in ranking.reference_logprobs]
    implicit_rewards = beta * (logprobs - torch.tensor(reference_logprobs, device=policy.device))
    chosen, rejected = paired(implicit_rewards, rankings)
    return {
        "loss": bradley_terry_loss(chosen, rejected).sum(),
        "accuracy": preference_accuracy(chosen, rejected).sum(),
    }


def with_reference_logprobs(context: AlignmentContext, rankings: list[Ranking]) -> list[RankingWithReference]:
    logprobs = iter(_answer_logprobs(context.job, context.reference.logprobs, rankings))
    return [
        RankingWithReference(r.chats, r.pairs, r.examples, list(itertools.islice(logprobs, len(r.chats))))
        for r in rankings
    ]


def evaluate_pairs(context: AlignmentContext[DpoConfig], held_out: list[Ranking]) -> dict[str, Any]:
    """How well the implicit rewards agree with the held-out preferences."""
    job = context.job
    logprobs = _answer_logprobs(job, partial(infer, context.policy, token_logprobs), held_out)
    reference_logprobs = _answer_logprobs(job, context.reference.logprobs, held_out)
    implicit_rewards = job.config.beta * (np.array(logprobs) - reference_logprobs)
    return measure_preferences(implicit_rewards.tolist(), held_out)


def answers_of(rankings: Sequence[Ranking]) -> tuple[list[Tokens], list[Indices]]:
    """The token ids of all the rankings' chats, and the positions of each one's answer."""
    texts = [Text(chat.ids, chat.answer_mask) for ranking in rankings for chat in ranking.chats]
    return [text.ids for text in texts], [text.targets for text in texts]


def _answer_logprobs(
    job: Job, model: Callable[[list[Tokens], list[Indices]], list[Tensor]], rankings: Sequence[Ranking]
) -> list[float]:
    """The log-probability of each chat's whole answer, where `model` gives those of its tokens."""

    def logprobs_of(shard: list[Ranking]) -> list[float]:
        return [float(logprobs.sum()) for logprobs in model(*answers_of(shard))]

    return map_across_ranks(job.accelerator, logprobs_of, rankings)
