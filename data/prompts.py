"""Drawing the prompts that a stage samples answers for, and choosing how long those answers may be."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.renderer import Unrenderable
from trueup.data.io.sources import Sources
from trueup.data.splits import copies, prompt_key, unit_hash
from trueup.data.types import Conversation, Example, Record, Tokens, nothing_usable

DEFAULT_NEW_TOKENS = 128  # for data that has no answers to go by
MIN_NEW_TOKENS = 16
MAX_NEW_TOKENS = 512
ANSWERS_MEASURED = 1000


@dataclass(frozen=True)
class Prompt:
    original: Conversation
    turns: Conversation  # without its oldest turns, if it was too long
    ids: Tokens
    record: Record | None = None
    file: str = ""  # the source file's name

    @property
    def key(self) -> float:
        """A hash that is equal for prompts that differ at most in case and spacing."""
        return unit_hash("\n".join(turn["content"] for turn in self.original))


def default_max_new_tokens(
    examples: list[Example], codec: ChatCodec, max_length: int, wanted: int | None
) -> int:
    """The limit on new tokens: `wanted`, or 1.5 times the 95th percentile of the data's answers."""
    if wanted is not None and wanted >= max_length:
        raise UserError(
            f"max_new_tokens={wanted} leaves no room for a prompt in {max_length} tokens. "
            "Lower it, or raise max_length."
        )
    if wanted is not None:
        return wanted
    answers = [example.answers[0] for example in examples if example.answers]
    limit = DEFAULT_NEW_TOKENS
    if answers:
        sample = sorted(answers, key=unit_hash)[:ANSWERS_MEASURED]
        lengths = [len(ids) for ids in codec.tokenizer(sample)["input_ids"]]
        limit = limit_for_lengths(lengths)
    return min(limit, MAX_NEW_TOKENS, max_length // 2)


def limit_for_lengths(lengths: list[int]) -> int:
    """A limit on new tokens that leaves room for nearly all answers of such lengths."""
    return max(MIN_NEW_TOKENS, int(1.5 * np.percentile(lengths or [0], 95)))


def sample_prompts(
    examples: list[Example],
    codec: ChatCodec,
    room: int,
    seed: int,
    counts: Counter[str],
    *,
    by_record: bool = False,
) -> Iterator[Prompt]:
    """Yield each distinct prompt that fits `room` tokens, in random order, and add the others to `counts`.

    A prompt is encoded only when it is drawn.
    `by_record` draws a prompt once for each distinct record that has it, for a scorer that reads the columns.
    """

    def identity(example: Example) -> tuple[Any, str]:
        return prompt_key(example.prompt), repr(example.record) if by_record else ""

    # Of equal prompts, the one with the highest weight stays. Sorting makes the files' order irrelevant.
    by_weight = sorted(examples, key=lambda example: example.weight)
    distinct = {identity(example): example for example in by_weight}
    drawn = []
    for key in sorted(distinct):
        example = distinct[key]
        drawn += [example] * copies(example.weight, example.prompt[-1]["content"])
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
            yield Prompt(prompt, turns, ids, example.record, example.file)


def no_prompts(sources: Sources, stage: str, counts: Counter[str]) -> UserError:
    return nothing_usable(sources, counts, f"Add prompts, raise {stage}.max_length or lower held_out.")
