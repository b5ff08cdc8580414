"""Prompts to sample answers for."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.template import Unrenderable
from trueup.data.io.sources import Sources
from trueup.data.splits import copies, prompt_key, unit_hash
from trueup.data.types import Conversation, Example, Record, Tokens, nothing_usable

DEFAULT_NEW_TOKENS = 128


@dataclass(frozen=True)
class Prompt:
    original: Conversation
    turns: Conversation  # without its oldest turns, if it was too long
    ids: Tokens
    record: Record | None = None


def default_max_new_tokens(
    examples: list[Example], codec: ChatCodec, max_length: int, wanted: int | None
) -> int:
    """Tokens allowed per sampled answer: by default, half as much again as the data's long answers take."""
    if wanted is not None and wanted >= max_length:
        raise UserError(
            f"max_new_tokens={wanted} leaves no room for a prompt in {max_length} tokens. "
            "Lower it, or raise max_length."
        )
    if wanted is not None:
        return wanted
    answers = [example.answers[0] for example in examples if example.answers]
    sample = sorted(answers, key=unit_hash)[:1000]
    lengths = [len(ids) for ids in codec.tokenizer(sample)["input_ids"]] if sample else []
    room = max(16, int(1.5 * np.percentile(lengths, 95))) if lengths else DEFAULT_NEW_TOKENS
    return min(room, 512, max_length // 2)


def sample_prompts(
    examples: list[Example],
    codec: ChatCodec,
    room: int,
    seed: int,
    counts: Counter[str],
    *,
    by_record: bool = False,
) -> Iterator[Prompt]:
    """Each distinct prompt that fits `room` tokens, in random order, encoded only when it is drawn.

    `by_record` draws a prompt once for each distinct record that has it, for a scorer that reads the columns.
    """

    def identity(example: Example) -> tuple[Any, str]:
        return prompt_key(example.prompt), repr(example.record) if by_record else ""

    distinct = sorted({identity(e): e for e in sorted(examples, key=lambda e: e.weight)}.items())
    drawn = [e for _, e in distinct for _ in range(copies(e.weight, e.prompt[-1]["content"]))]
    random.Random(seed).shuffle(drawn)
    for example in drawn:
        prompt = example.prompt
        try:
            turns = codec.fit_prompt(prompt, room)
            ids = codec.encode_prompt(turns)
        except Unrenderable as error:
            counts[error.reason] += 1
            continue
        if len(ids) > room:
            counts["prompts too long"] += 1
        else:
            counts["prompts without their oldest turns"] += len(turns) < len(prompt)
            yield Prompt(prompt, turns, ids, example.record)


def no_prompts(sources: Sources, stage: str, counts: Counter[str]) -> UserError:
    return nothing_usable(sources, counts, f"Add prompts, raise {stage}.max_length or lower held_out.")
