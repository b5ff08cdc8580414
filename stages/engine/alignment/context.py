"""What an aligning stage works with: the policy, its scorers, and prompts for each purpose."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueup.data.decontaminate import unseen_test_examples
from trueup.data.formats.load import read_examples
from trueup.data.prompts import Prompt, default_max_new_tokens, sample_prompts
from trueup.data.splits import Split, split_of
from trueup.data.types import Example
from trueup.stages.engine.alignment.answers import Answer, as_answers, sample_answers, score_answers
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.base import open_scorer
from trueup.stages.engine.training import supervised

Scores = NDArray[np.float64]


class AlignmentContext:
    """Until the loop starts, the policy answers as the SFT model: its adapters add nothing yet."""

    def __init__(self, job: Job, lr_scale: float) -> None:
        assert job.start
        self.job, recipe, device = job, job.recipe, job.accelerator.device
        self._examples, self.counts = read_examples(recipe.prompts_of(job.stage), "prompts")
        named = {"reward": job.scorer, "judge": job.judge if job.judge != job.scorer else ()}
        self.scorers = {
            role: open_scorer(own, device, recipe.precision) for role, own in named.items() if own
        }
        self.policy = load_policy(job.start, device, recipe.precision)
        self.length = supervised.max_length(recipe, job.stage, self.policy.max_positions)
        self.new_tokens = default_max_new_tokens(
            self._examples, self.policy.codec, self.length, job.config.max_new_tokens
        )
        self.derived: dict[str, Any] = supervised.make_trainable(job, self.policy, lr_scale)
        self.derived |= {"max_length": self.length, "max_new_tokens": self.new_tokens}
        self.reference = Reference(self.policy)

    def prompts(self, split: Split, most: int, counts: Counter[str] | None = None) -> list[Prompt]:
        recipe, counts = self.job.recipe, self.counts if counts is None else counts
        own: list[Example] = []
        if split != "test":
            own = [example for example in self._examples if split_of(example, recipe.held_out) == split]
        elif most:
            own = unseen_test_examples(
                recipe, self.job.stage, self._examples, counts, self.job.split_by_first_turn
            )
        by_record = any(scorer.takes_record for scorer in self.scorers.values())
        room = self.length - self.new_tokens
        drawn = sample_prompts(own, self.policy.codec, room, recipe.seed, counts, by_record=by_record)
        return list(itertools.islice(drawn, most))

    def answer(self, prompts: Sequence[Prompt], title: str, temperature: float | None = None) -> list[Answer]:
        temperature = self.job.config.temperature if temperature is None else temperature
        replies = sample_answers(self.job, self.policy, prompts, self.new_tokens, temperature, title)
        return as_answers(self.policy, replies)

    def answer_with_kl(self, prompts: Sequence[Prompt], title: str = "") -> tuple[list[Answer], Scores]:
        job = self.job
        replies = sample_answers(job, self.policy, prompts, self.new_tokens, job.config.temperature, title)
        return as_answers(self.policy, replies), np.array(
            map_across_ranks(job.accelerator, self.reference.kl, replies)
        )

    def contest(
        self, role: str, prompts: Sequence[Prompt], base: Sequence[Answer], *others: Sequence[Answer]
    ) -> list[Scores]:
        """For each of the others, the (2, prompts) scores of the base answers and of its own."""
        scorer = self.scorers[role]
        if scorer.compares:
            return [score_answers(self.job, scorer, prompts, base, own) for own in others]
        first, *rest = score_answers(self.job, scorer, prompts, base, *others)
        return [np.stack([first, own]) for own in rest]
