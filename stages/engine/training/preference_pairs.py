"""Preference pairs as token sequences, grouped by prompt. The reward model and DPO learn from these."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trueup.data.chat.codec import ChatCodec, Encoded
from trueup.data.chat.template import Unrenderable
from trueup.data.splits import prompt_key, split_pairs
from trueup.data.types import Example, Tokens, nothing_usable, question_of
from trueup.stages.engine.job import Job
from trueup.stages.engine.statistics import wins

MAX_HELD_OUT_PROMPTS = 2000


@dataclass(frozen=True)
class Ranking:
    """One prompt's pairs. They are correlated, so they share a forward, and each answer is read once."""

    chats: list[Encoded]
    pairs: list[tuple[int, int]]  # indices of the chosen and the rejected chat
    examples: list[Example]  # one for each pair

    @property
    def sequences(self) -> list[Tokens]:
        return [chat.ids for chat in self.chats]

    @property
    def terms(self) -> int:
        return len(self.pairs)

    @property
    def longer_wins(self) -> list[float]:
        return [wins(*map(len, example.answers)) for example in self.examples]


def split_rankings(
    job: Job, examples: list[Example], codec: ChatCodec, max_length: int, counts: Counter[str]
) -> tuple[list[Ranking], list[Ranking]]:
    """The rankings to train on, and held-out ones."""
    taught, unseen = split_pairs(examples, job.recipe.held_out, counts)
    train = encode_rankings(taught, codec, max_length, counts)
    held_out = encode_rankings(unseen, codec, max_length, counts)[:MAX_HELD_OUT_PROMPTS]
    counts.update({"training pairs": sum(ranking.terms for ranking in train), "held-out pairs": len(unseen)})
    if not train:
        raise nothing_usable(job.data, counts, f"Add pairs, raise {job.stage}.max_length or lower held_out.")
    return train, held_out


def encode_rankings(
    examples: list[Example], codec: ChatCodec, max_length: int, counts: Counter[str]
) -> list[Ranking]:
    by_prompt = defaultdict(list)
    for example in examples:  # pairs without a prompt have nothing in common
        by_prompt[prompt_key(example.prompt), not question_of(example.prompt) and example.answers].append(
            example
        )
    rankings = []
    for group in by_prompt.values():
        answers = tuple(dict.fromkeys(answer for example in group for answer in example.answers))
        try:
            sequences = codec.encode(Example(group[0].prompt, answers), max_length)
        except Unrenderable as error:
            counts[error.reason] += len(group)
            continue
        encoded = dict(zip(answers, sequences, strict=True))
        chats: dict[bytes, Encoded] = {}
        pairs, kept = [], []
        for example in group:
            chosen, rejected = (encoded[answer] for answer in example.answers)
            if np.array_equal(chosen.ids, rejected.ids):
                counts["dropped: identical after truncation"] += 1
                continue
            counts["without their oldest turns"] += chosen.shortened
            counts["with a cut answer"] += chosen.cut or rejected.cut
            chats |= {chat.ids.tobytes(): chat for chat in (chosen, rejected)}
            keys = list(chats)
            pairs.append((keys.index(chosen.ids.tobytes()), keys.index(rejected.ids.tobytes())))
            kept.append(example)
        if pairs:
            rankings.append(Ranking(list(chats.values()), pairs, kept))
    return rankings


def paired(scores: Tensor, rankings: Sequence[Ranking]) -> Tensor:
    """(2, pairs) scores of the chosen and the rejected, from the (sequences,) scores of all the rankings."""
    firsts = itertools.accumulate((len(ranking.chats) for ranking in rankings), initial=0)
    pairs = np.concatenate([np.array(r.pairs) + first for r, first in zip(rankings, firsts, strict=False)])
    return scores[torch.as_tensor(pairs.T, device=scores.device)]


def preference_loss(scores: Tensor, rankings: Sequence[Ranking]) -> dict[str, Tensor]:
    """The loss of Bradley and Terry (1952) and the accuracy, summed over pairs. A tie counts half."""
    chosen, rejected = paired(scores, rankings)
    margins = chosen - rejected
    return {"loss": F.softplus(-margins).sum(), "accuracy": (margins.detach().sign() + 1).sum() / 2}
