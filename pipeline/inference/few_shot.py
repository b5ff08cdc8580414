"""GPT-2's way to get a task done without training: write a text that the answer would continue."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.formats.labelled import LabelledText
from trueup.stages.engine.generation.sampler import Completion, Request, Sampler
from trueup.stages.engine.metrics.likelihood import opening_ids, plain_ids


@dataclass(frozen=True)
class Pattern:
    before: str
    cue: str
    new_tokens: int
    top_k: int = 1


# As in Radford et al. (2019), who sample a summary from the two likeliest tokens because greedy ones repeat.
PATTERNS = {
    "summary": Pattern("", "\nTL;DR:", 100, top_k=2),
    "translation": Pattern("", " =", 128),
    "answer": Pattern("Q: ", "\nA:", 32),
}
SUMMARY_SENTENCES = 3


def continue_pattern(
    sampler: Sampler, task: str, examples: Sequence[LabelledText], texts: Sequence[str]
) -> list[str]:
    """The first line that the model writes after the examples and each text."""
    network, pattern = sampler.network, PATTERNS[task]
    new_tokens, start = min(pattern.new_tokens, network.max_positions // 2), opening_ids(network)
    shown = "".join(f"{pattern.before}{own.texts[0]}{pattern.cue} {own.label}\n" for own in examples)
    # Each prompt is tokenised whole, since a token may span the end of a text and the start of its cue.
    prompts = plain_ids(network, [shown + pattern.before + text + pattern.cue for text in texts])
    lead, cue = plain_ids(network, [shown, pattern.cue])
    room = network.max_positions - new_tokens - len(start)
    # The start of an article can stand for it. Half a question cannot.
    if max(map(len, prompts)) > room and (task != "summary" or len(lead) > room // 2):
        advice = "Lower --shots, or shorten it" if examples else "Shorten it"
        raise UserError(
            f"A text does not fit the model's context of {network.max_positions:,} tokens. {advice}."
        )
    prompts = [ids if len(ids) <= room else ids[: room - len(cue)] + cue for ids in prompts]

    def line(reply: Completion) -> tuple[str, str, str]:
        return network.codec.decode_text(reply.tokens).lstrip().partition("\n")

    replies = [
        sampler.submit(
            Request(
                np.array(start + ids, np.int32),
                new_tokens,
                float(pattern.top_k > 1),
                text,
                top_k=pattern.top_k,
            )
        )
        for ids, text in zip(prompts, texts, strict=True)
    ]
    while running := [reply for reply in replies if not reply.done]:
        sampler.step()
        for reply in running:
            reply.cancelled = bool(reply.tokens and line(reply)[1])
    sampler.reset()
    lines = [line(reply)[0].strip() for reply in replies]
    if task == "summary":
        return [" ".join(re.split(r"(?<=[.!?])\s+", own)[:SUMMARY_SENTENCES]) for own in lines]
    return lines
