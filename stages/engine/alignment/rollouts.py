"""Episodes: answers sampled from the policy, with their rewards and their distance from the reference."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trueup.data.prompts import Prompt
from trueup.data.types import Tokens
from trueup.stages.engine.alignment.answers import score_texts, whole_ids
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.generation.sampler import Completion, Request, Sampler
from trueup.stages.engine.modeling.packing import Indices
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.models import RewardModel


@dataclass(frozen=True)
class Episode:
    """One answer. The tensors have a row for each of its tokens, and are on the CPU."""

    ids: Tokens  # prompt and answer
    text: str
    stopped: bool
    score: float
    logprobs: Tensor  # as sampled
    log_ratio: Tensor  # those, minus the reference's
    features: Tensor  # for a critic: what the models knew just before each token

    @property
    def targets(self) -> Indices:
        return np.arange(len(self.ids) - len(self.logprobs), len(self.ids))


class Rollouts:
    def __init__(self, setting: AlignmentContext, *, for_critic: bool) -> None:
        self._setting, self._policy, self._for_critic = setting, setting.policy, for_critic
        (weight, model), *others = setting.scorers["reward"].parts
        self._reader: RewardModel | None = None  # a reward model that takes the sampled ids as they are
        if isinstance(model, RewardModel) and weight == 1 and not others:
            self._reader = model if model.reads_ids_of(self._policy.codec, setting.length) else None
        self.feature_width = (
            self._policy.hidden_size + (self._reader.network.hidden_size if self._reader else 0) + 1
        )

    def collect(self, prompts: Sequence[Prompt], samples: int, number: int) -> list[Episode]:
        """The episodes of round `number`, `samples` for each prompt in turn, whichever process drew them."""
        job, new_tokens = self._setting.job, self._setting.new_tokens
        seeds = (f"{job.recipe.seed} {number} {row}" for row in itertools.count())
        temperature = job.config.temperature
        work = [
            (
                p,
                [
                    Request(p.ids, new_tokens, temperature, next(seeds), self._for_critic)
                    for _ in range(samples)
                ],
            )
            for p in prompts
        ]
        return map_across_ranks(job.accelerator, self._episodes, work)

    def _episodes(self, work: list[tuple[Prompt, list[Request]]]) -> list[Episode]:
        replies = Sampler(self._policy).generate([request for _, own in work for request in own])
        texts = [self._policy.codec.decode(reply.tokens) for reply in replies]
        read: Sequence[Tensor | None] = [None] * len(replies)
        if self._reader:
            starts = [len(reply.request.prompt) - 1 for reply in replies]
            scores, read = self._reader.read([self._ended(reply) for reply in replies], starts)
        else:
            remaining = iter(texts)
            groups = [(prompt, list(itertools.islice(remaining, len(own)))) for prompt, own in work]
            scores = list(itertools.chain(*score_texts(self._setting.scorers["reward"], groups)))
        ratios = self._setting.reference.log_ratios(replies)
        return [
            Episode(
                whole_ids(r), text, r.stopped, score, torch.tensor(r.logprobs), ratio, self._features(r, rows)
            )
            for r, text, score, ratio, rows in zip(replies, texts, scores, ratios, read, strict=True)
        ]

    def _features(self, reply: Completion, read: Tensor | None) -> Tensor:
        count = len(reply.tokens)
        if not self._for_critic:
            return torch.empty(count, 0)
        states = [torch.stack(reply.states).cpu(), *([] if read is None else [read[:count]])]
        # How near the token limit is decides about the penalty for not finishing, and no model is told it.
        elapsed = torch.arange(count)[:, None] * (4 / self._setting.new_tokens)
        return torch.cat([*(F.layer_norm(rows, rows.shape[1:]) for rows in states), elapsed], dim=1)

    def _ended(self, reply: Completion) -> Tokens:
        """The conversation as the reward model was trained to see it: closed by the end-of-turn token."""
        ids, codec = whole_ids(reply), self._policy.codec
        if ids[-1] == codec.end_of_call:
            return ids
        return np.append(ids[:-1] if reply.stopped else ids, np.int32(codec.end_of_turn))
