"""What an aligning stage works with: the policy, the reference model, the scorers and the prompts."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trueup.configs.stage_configs import AlignmentConfig
from trueup.data.decontaminate import unseen_test_examples
from trueup.data.formats.load import read_examples
from trueup.data.prompts import (
    MAX_NEW_TOKENS,
    Prompt,
    default_max_new_tokens,
    limit_for_lengths,
    sample_prompts,
)
from trueup.data.splits import Split, split_of
from trueup.data.types import Example
from trueup.stages.engine.alignment.answers import (
    Answer,
    Floats,
    as_answers,
    sample_completions,
    score_answers,
)
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.alignment.second_opinion import NgramModel
from trueup.stages.engine.alignment.slices import check_column
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.base import Scorer
from trueup.stages.engine.scorers.loading import open_scorer
from trueup.stages.engine.scorers.reward_model import RewardModel
from trueup.stages.engine.training import supervised

LR_SCALE = 0.25  # an aligning stage's factor on the default learning rate for fine-tuning
LENGTH_PROMPTS = 32


@dataclass(frozen=True)
class AlignmentContext[Config: AlignmentConfig = AlignmentConfig]:
    """Until training starts, the policy answers as the SFT model does, since new adapters add nothing."""

    job: Job[Config]
    policy: Network
    reference: Reference
    scorers: Mapping[str, Scorer]  # by role: "reward", "judge" and "second_opinion", where there are such
    examples: list[Example]  # the prompts of all splits
    dropped: Mapping[str, int]  # the records that could not be read as prompts, by reason
    max_length: int
    max_new_tokens: int
    derived: Mapping[str, Any]  # the values chosen for the keys that are null, such as `learning_rate`

    @staticmethod
    def load[StageConfig: AlignmentConfig](job: Job[StageConfig]) -> AlignmentContext[StageConfig]:
        """Read the prompts, open the scorers, and load the SFT model as the policy to train."""
        assert job.start
        recipe = job.recipe
        device = job.accelerator.device
        examples, dropped = read_examples(recipe.prompts_of(job.stage), "prompts")
        check_column(examples, job.config.slice_by, job.stage)

        scorers = {}
        if job.scorer:
            scorers["reward"] = open_scorer(job.scorer, device, recipe.precision)
        if job.judge and job.judge != job.scorer:
            scorers["judge"] = open_scorer(job.judge, device, recipe.precision)
        elif job.scorer and (second_opinion := _second_opinion_on(scorers["reward"])):
            scorers["second_opinion"] = second_opinion

        policy = load_policy(job.start, device, recipe.precision)
        max_length = supervised.max_length(recipe, job.stage, policy.max_positions)
        max_new_tokens = default_max_new_tokens(examples, policy.codec, max_length, job.config.max_new_tokens)
        if not job.config.max_new_tokens and any(scorer.checks_answers for scorer in scorers.values()):
            # The data's answers are then gold labels, which say nothing of how much working the model needs.
            max_new_tokens = max(max_new_tokens, _limit_for_own_answers(job, policy, examples, max_length))
            say(f"  An answer may have {max_new_tokens} tokens ({job.stage}.max_new_tokens).")
        derived = supervised.make_trainable(job, policy, LR_SCALE)
        derived |= {"max_length": max_length, "max_new_tokens": max_new_tokens}
        reference = Reference(policy)
        return AlignmentContext(
            job, policy, reference, scorers, examples, dropped, max_length, max_new_tokens, derived
        )

    @property
    def deciding_role(self) -> str | None:
        """The scorer that says which policy is better: the judge if there is one, or else the reward."""
        return next((role for role in ("judge", "reward") if role in self.scorers), None)

    def harmless_changes(self, *, reward_rose: bool, judge_confirms: bool) -> set[str]:
        """The kinds of sign in `collapse.py` that are no collapse, given who confirms the policy's gain."""
        harmless = set() if self.policy.codec.is_chat else {"unfinished"}
        if judge_confirms and "judge" in self.scorers:
            harmless |= {"longer", "shorter", "same answer"}
        reward = self.scorers.get("reward")
        if reward_rose and reward and reward.is_program:
            # A program that favours short answers was written to. One that favours long answers is more
            # often counting something that padding raises.
            harmless.add("shorter")
            if reward.checks_answers:
                harmless |= {"longer", "same answer", "diversity"}
        return harmless

    def prompts(self, split: Split, limit: int, counts: Counter[str]) -> list[Prompt]:
        """Up to `limit` prompts of the split, in random order. Those left out are added to `counts`."""
        job = self.job
        if not limit:
            return []
        if split == "test":
            examples = unseen_test_examples(
                job.recipe, job.stage, self.examples, counts, job.split_by_first_turn
            )
        else:
            examples = [e for e in self.examples if split_of(e, job.recipe.held_out) == split]
        by_record = any(scorer.takes_record for scorer in self.scorers.values())
        max_prompt_tokens = self.max_length - self.max_new_tokens
        prompts = sample_prompts(
            examples, self.policy.codec, max_prompt_tokens, job.recipe.seed, counts, by_record=by_record
        )
        return list(itertools.islice(prompts, limit))

    def sample(self, prompts: Sequence[Prompt], title: str = "", *, greedy: bool = False) -> list[Answer]:
        """The policy's answer to each prompt, with a progress bar if there is a title."""
        temperature = 0.0 if greedy else self.job.config.temperature
        completions = sample_completions(
            self.job, self.policy, prompts, self.max_new_tokens, temperature, title
        )
        return as_answers(self.policy, completions)

    def sample_with_kl(self, prompts: Sequence[Prompt], title: str = "") -> tuple[list[Answer], Floats]:
        """The same answers, and each one's estimate of the KL divergence from the reference."""
        job = self.job
        completions = sample_completions(
            job, self.policy, prompts, self.max_new_tokens, job.config.temperature, title
        )
        kl = map_across_ranks(job.accelerator, self.reference.kl, completions)
        return as_answers(self.policy, completions), np.array(kl)

    def score_pairs(
        self, role: str, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Sequence[Answer]]]
    ) -> list[Floats]:
        """For each pair of sets of answers, their (2, prompts) scores by the scorer of that role."""
        scorer = self.scorers[role]
        if scorer.compares:  # A chat judge's score of an answer depends on what it is compared with.
            return [score_answers(self.job, scorer, prompts, *pair) for pair in pairs]
        distinct = {id(answers): answers for pair in pairs for answers in pair}
        scores = dict(
            zip(distinct, score_answers(self.job, scorer, prompts, *distinct.values()), strict=True)
        )
        return [np.stack([scores[id(answers)] for answers in pair]) for pair in pairs]

    @cached_property  # Comparing two vocabularies is too slow to do in each iteration.
    def same_tokenizer_reward_model(self) -> RewardModel | None:
        """The reward model, if it is the whole reward and can read the policy's token ids as they are."""
        (weight, model), *other_parts = self.scorers["reward"].parts
        if other_parts or weight != 1 or not isinstance(model, RewardModel):
            return None
        return model if model.accepts_token_ids_of(self.policy.codec, self.max_length) else None


def _limit_for_own_answers(job: Job, policy: Network, examples: list[Example], max_length: int) -> int:
    """A limit on new tokens that suits what the policy writes for some training prompts."""
    most = min(MAX_NEW_TOKENS, max_length // 2)

    def measure() -> int:
        if job.checkpoints.last:  # An earlier release began the stage, and went by the labels.
            return 0
        train = [example for example in examples if split_of(example, job.recipe.held_out) == "train"]
        shuffled = sample_prompts(train, policy.codec, max_length - most, job.recipe.seed, Counter())
        prompts = list(itertools.islice(shuffled, LENGTH_PROMPTS))
        completions = sample_completions(
            job, policy, prompts, most, job.config.temperature, "measuring answers"
        )
        return min(limit_for_lengths([len(completion.tokens) for completion in completions]), most)

    return job.checkpoints.once("max_new_tokens", measure)


def _second_opinion_on(reward: Scorer) -> Scorer | None:
    """The n-gram model that was fitted beside the reward model, if that model is the whole reward."""
    (weight, model), *other_parts = reward.parts
    if other_parts or weight <= 0 or not isinstance(model, RewardModel):
        return None
    assert model.network.folder
    ngram_model = NgramModel.load(model.network.folder)
    return ngram_model.as_scorer(model.network) if ngram_model else None
