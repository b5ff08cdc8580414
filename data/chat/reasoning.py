"""Reasoning between `<think>` tags in an answer's text, whatever form the file or the model has for it."""

import re
from collections.abc import Sequence

from trueup.data.types import Example

THINK_START = "<think>"
THINK_END = "</think>"
# A model whose template has no form for reasoning learns these, which have DeepSeek-R1's spacing.
REASONING_OPENING = f"{THINK_START}\n"
REASONING_CLOSING = f"\n{THINK_END}\n\n"

# Some answers lack the start tag, because their prompt had it. One that was cut off lacks the end tag.
_REASONING = re.compile(
    rf"\s*{THINK_START}(.*?)(?:{THINK_END}\s*|\Z)|((?:(?!{THINK_START}).)*?){THINK_END}\s*", re.DOTALL
)


def with_reasoning(reasoning: str, answer: str) -> str:
    """The answer with the reasoning before it, unless it has some already."""
    if not reasoning.strip() or split_reasoning(answer)[0]:
        return answer
    # A field of reasoning may hold the tags too.
    reasoning = split_reasoning(reasoning)[0] or reasoning.strip()
    return REASONING_OPENING + reasoning + REASONING_CLOSING + split_reasoning(answer)[1]


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, which is empty if there is none, and the answer that follows it."""
    has_tag = THINK_START in text or THINK_END in text
    match = _REASONING.match(text) if has_tag else None
    if not match:
        return "", text
    return (match[1] or match[2] or "").strip(), text[match.end() :]


def teaches_reasoning(examples: Sequence[Example]) -> bool:
    """Whether any of the assistant's turns has reasoning."""
    for example in examples:
        earlier_answers = [turn["content"] for turn in example.prompt if turn["role"] == "assistant"]
        for answer in (*example.answers, *earlier_answers):
            reasoning, _ = split_reasoning(answer)
            if reasoning:
                return True
    return False
