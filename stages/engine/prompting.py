"""GPT-2's way to get a task done without training: write a text that the answer would continue."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.cases import Case
from trueup.data.tokenizer import start_of_text
from trueup.stages.engine.likelihood import plain_ids
from trueup.stages.engine.sampler import Reply, Request, Sampler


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
    sampler: Sampler, task: str, examples: Sequence[Case], texts: Sequence[str]
) -> list[str]:
    """The first line that the model writes after the examples and each text."""
    network, pattern = sampler.network, PATTERNS[task]
    new_tokens, start = min(pattern.new_tokens, network.context // 2), start_of_text(network.codec.tokenizer)
    shown = "".join(f"{pattern.before}{own.texts[0]}{pattern.cue} {own.label}\n" for own in examples)
    *openings, lead, cue = plain_ids(
        network, [*(pattern.before + text for text in texts), shown, pattern.cue]
    )
    room = network.context - new_tokens - len(start + lead + cue)
    longest = max(map(len, openings))
    # The start of an article can stand for it. Half a question cannot.
    if room < (min(longest, network.context // 4) if task == "summary" else longest):
        advice = "Lower --shots, or shorten it" if examples else "Shorten it"
        raise UserError(f"A text does not fit the model's context of {network.context:,} tokens. {advice}.")

    def line(reply: Reply) -> tuple[str, str, str]:
        return network.codec.decode(reply.tokens).lstrip().partition("\n")

    prompts = (np.array(start + lead + own[:room] + cue, np.int32) for own in openings)
    replies = [
        sampler.submit(Request(ids, new_tokens, float(pattern.top_k > 1), text, top_k=pattern.top_k))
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
