"""DPO (Rafailov et al., 2023): the reward model's loss, with gains in log-probability as the scores."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup.data.chat.codec import Encoded
from trueup.data.formats.load import read_examples
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.guard import Guard
from trueup.stages.engine.alignment.trainer import align
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.preference import measure_preferences
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import Indices
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.chat_setup import think_if_taught
from trueup.stages.engine.training.loop import Batch
from trueup.stages.engine.training.preference_pairs import Ranking, preference_loss, split_rankings


@dataclass(frozen=True)
class Anchored(Ranking):
    reference: list[float]  # the SFT model's log-probability of each answer


def run(job: Job) -> Result:
    setting, beta = AlignmentContext(job, lr_scale=0.25), job.config.beta
    examples, dropped = read_examples(job.data, "preference")
    setting.counts.update(dropped - setting.counts)  # the prompts may be from the same file
    think_if_taught(job, setting.policy, examples)
    train, held_out = split_rankings(job, examples, setting.policy.codec, setting.length, setting.counts)
    shuffled, length = supervised.schedule(job, train, 1, lambda ranking: ranking.terms)
    setting.derived |= length
    guard = Guard(setting, length["steps"], length["steps"] * job.config.batch_size)

    def totals(logprobs: Any, rankings: Sequence[Ranking]) -> list[float]:
        def own(share: list[Ranking]) -> list[float]:
            return [float(values.sum()) for values in logprobs(*answers_of(share))]

        return map_across_ranks(job.accelerator, own, rankings)

    def batches(start: int) -> Iterator[Batch[Anchored]]:
        for batch in shuffled(start):
            known = iter(totals(setting.reference.logprobs, batch.items))
            yield Batch(
                [
                    Anchored(**vars(r), reference=list(itertools.islice(known, len(r.chats))))
                    for r in batch.items
                ]
            )

    def measure() -> dict[str, Any]:
        now = totals(partial(infer, setting.policy, token_logprobs), held_out)
        gains = beta * (np.array(now) - totals(setting.reference.logprobs, held_out))
        return measure_preferences(gains.tolist(), held_out)

    return align(
        setting, guard, batches, partial(dpo_loss, beta), length["steps"], measure, {}, ("loss", "accuracy")
    )


def dpo_loss(beta: float, policy: Network, rankings: list[Anchored]) -> dict[str, Tensor]:
    sequences, targets = answers_of(rankings)
    logprobs = token_logprobs(policy, sequences, targets).split([len(own) for own in targets])
    reference = torch.tensor(
        [total for ranking in rankings for total in ranking.reference], device=policy.device
    )
    return preference_loss(beta * (torch.stack([own.sum() for own in logprobs]) - reference), rankings)


def answers_of(rankings: Sequence[Ranking]) -> tuple[list[Any], list[Indices]]:
    chats = [chat for ranking in rankings for chat in ranking.chats]
    return [chat.ids for chat in chats], list(map(_answer_positions, chats))


def _answer_positions(chat: Encoded) -> Indices:
    """Nothing predicts the first token, which is part of the answer if there is no prompt."""
    return np.flatnonzero(chat.answer_mask[1:]) + 1
