"""Preference pairs as token sequences, grouped by prompt. The reward model and DPO learn from these."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trueup.data.chat.codec import ChatCodec, Encoded
from trueup.data.chat.renderer import Unrenderable
from trueup.data.splits import prompt_key, split_pairs
from trueup.data.types import Example, Tokens, nothing_usable, question_of
from trueup.stages.engine.job import Job
from trueup.stages.engine.statistics import wins

MAX_HELD_OUT_PROMPTS = 2000


@dataclass(frozen=True)
class Ranking:
    """One prompt's pairs. They are correlated, so they share a forward, which reads each answer once."""

    chats: list[Encoded]  # the prompt with each of its distinct answers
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
        """For each pair, 1 if the chosen answer has more characters, 0 if it has fewer, and else a half."""
        return [wins(*map(len, example.answers)) for example in self.examples]


def split_rankings(
    job: Job, examples: list[Example], codec: ChatCodec, max_length: int, counts: Counter[str]
) -> tuple[list[Ranking], list[Ranking]]:
    """Split and encode the pairs, and add to `counts`. Returns the training and the held-out rankings."""
    train_pairs, held_out_pairs = split_pairs(examples, job.recipe.held_out, counts)
    train = encode_rankings(train_pairs, codec, max_length, counts)
    held_out = encode_rankings(held_out_pairs, codec, max_length, counts)[:MAX_HELD_OUT_PROMPTS]
    counts["training pairs"] += sum(ranking.terms for ranking in train)
    counts["held-out pairs"] += len(held_out_pairs)
    if not train:
        raise nothing_usable(job.data, counts, f"Add pairs, raise {job.stage}.max_length or lower held_out.")
    return train, held_out


def encode_rankings(
    examples: list[Example], codec: ChatCodec, max_length: int, counts: Counter[str]
) -> list[Ranking]:
    """One ranking for each prompt that has a usable pair. Dropped and cut pairs are added to `counts`."""
    by_prompt = defaultdict(list)
    for example in examples:
        # Pairs without a prompt have nothing in common, so their answers keep them apart.
        answers = None if question_of(example.prompt) else example.answers
        by_prompt[prompt_key(example.prompt), answers].append(example)
    rankings = []
    for group in by_prompt.values():
        try:
            ranking = _encode_ranking(group, codec, max_length, counts)
        except Unrenderable as error:
            counts[error.reason] += len(group)
            continue
        if ranking.pairs:
            rankings.append(ranking)
    return rankings


def paired(scores: Tensor, rankings: Sequence[Ranking]) -> Tensor:
    """(2, pairs) scores of the chosen and the rejected answers, from (sequences,) scores of the rankings."""
    indices = []
    offset = 0
    for ranking in rankings:
        indices.append(np.array(ranking.pairs) + offset)
        offset += len(ranking.chats)
    return scores[torch.as_tensor(np.concatenate(indices).T, device=scores.device)]


def _encode_ranking(group: list[Example], codec: ChatCodec, max_length: int, counts: Counter[str]) -> Ranking:
    answers = tuple(dict.fromkeys(answer for example in group for answer in example.answers))
    chat_of = dict(zip(answers, codec.encode(Example(group[0].prompt, answers), max_length), strict=True))
    # Answers that truncation has made equal share a chat, so chats are told apart by their token ids.
    chats: dict[bytes, Encoded] = {}
    pairs = []
    kept = []
    for example in group:
        chosen, rejected = (chat_of[answer] for answer in example.answers)
        if np.array_equal(chosen.ids, rejected.ids):
            counts["dropped: identical after truncation"] += 1
            continue
        counts["without their oldest turns"] += chosen.shortened
        counts["with a cut answer"] += chosen.cut or rejected.cut
        chats |= {chat.ids.tobytes(): chat for chat in (chosen, rejected)}
        keys = list(chats)
        pairs.append((keys.index(chosen.ids.tobytes()), keys.index(rejected.ids.tobytes())))
        kept.append(example)
    return Ranking(list(chats.values()), pairs, kept)
