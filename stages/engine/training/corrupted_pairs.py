"""Pairs of a prompt's best answer and corruptions of it, to train a reward model on and to probe it with."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.renderer import Unrenderable
from trueup.data.corruptions import corrupt
from trueup.data.types import Example, Tokens
from trueup.stages.engine.training.preference_pairs import Ranking

# In each batch, a prompt gets one kind from each row. The first two share all but their last token with the
# intact answer, so they cost next to nothing. The others add tokens, and so take turns.
KINDS_PER_PROMPT = (("empty",), ("cut_off",), ("doubled", "repeated_sentence"), ("padded", "off_topic"))


@dataclass(frozen=True)
class Corrupted:
    """An intact answer and its corruptions, each after the same prompt."""

    kinds: list[str]
    sequences: list[Tokens]  # the intact answer first and then one for each kind, or nothing without kinds


@dataclass(frozen=True)
class RankingWithCorruptions:
    """An item of a reward model's batch. Only the user's pairs count as terms, so they set the steps."""

    ranking: Ranking
    corrupted: Corrupted

    @property
    def sequences(self) -> list[Tokens]:
        return self.ranking.sequences + self.corrupted.sequences

    @property
    def terms(self) -> int:
        return self.ranking.terms


@dataclass(frozen=True)
class Corrupter:
    """Makes corruptions batch by batch, so that they take no memory and each epoch has new ones."""

    codec: ChatCodec
    max_length: int
    rankings: Sequence[Ranking]  # where the answers to other prompts come from
    kinds: Sequence[str]  # those that may be made

    def for_training(self, batch: Sequence[Ranking], rng: random.Random) -> list[RankingWithCorruptions]:
        items = []
        for ranking in batch:
            kinds = [rng.choice(row) for row in KINDS_PER_PROMPT]
            items.append(RankingWithCorruptions(ranking, self.corrupt(ranking, kinds, rng)))
        return items

    def corrupt(self, ranking: Ranking, kinds: Iterable[str], rng: random.Random) -> Corrupted:
        """Spoil the ranking's best answer in each of those ways that apply to it."""
        prompt = ranking.examples[0].prompt
        intact = best_answer(ranking)
        other_answer = best_answer(rng.choice(self.rankings))
        # An answer that the user's pairs rank keeps the rank that they give it.
        labelled = {answer.strip() for example in ranking.examples for answer in example.answers}
        answers = {}
        for kind in filter(self.kinds.__contains__, kinds):
            answer = corrupt(kind, intact, prompt[-1]["content"], other_answer, rng)
            if answer is not None and answer.strip() not in labelled:
                answers[kind] = answer
        if not answers:
            return Corrupted([], [])
        try:
            first, *others = self.codec.encode(Example(prompt, (intact, *answers.values())), self.max_length)
        except Unrenderable:
            return Corrupted([], [])
        # The score is read at the end of the turn, which an answer that was truncated has lost.
        usable = {
            kind: chat.ids
            for kind, chat in zip(answers, others, strict=True)
            if not (first.cut or chat.cut or np.array_equal(chat.ids, first.ids))
        }
        return Corrupted(list(usable), [first.ids, *usable.values()] if usable else [])


def best_answer(ranking: Ranking) -> str:
    """The answer with the most wins over losses."""
    balance = Counter[str]()
    for example in ranking.examples:
        chosen, rejected = example.answers
        balance[chosen] += 1
        balance[rejected] -= 1
    return max(balance, key=balance.__getitem__)
