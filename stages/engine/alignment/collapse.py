"""The signs of a collapsed policy that need no judge. Each compares its answers with the SFT model's."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trueup.data.prompts import Prompt
from trueup.stages.engine.alignment.answers import Answer, answer_statistics, diversity
from trueup.stages.engine.statistics import paired_half_width

# Changes beyond these count as a collapse.
MAX_SILENCE_RISE = 0.15
MAX_REPEATED_SENTENCE_RISE = 0.15
MAX_REPETITION_RISE = 0.15
MAX_STOP_RATE_DROP = 0.25
MAX_LENGTH_RATIO = 2.0
MIN_LENGTH_RATIO = 0.25
MIN_DIVERSITY_RATIO = 0.25
MAX_COMMONEST_SHARE_RISE = 0.5
COMMONEST_ANSWERS = 3


class Sign(NamedTuple):
    kind: str
    severity: float  # the change as a multiple of its limit, so that 1 is a collapse
    description: str


def signs_of_collapse(
    sft_answers: Sequence[Answer],
    answers: Sequence[Answer],
    prompts: Sequence[Prompt] | None,
    ignored: Collection[str] = (),
) -> list[Sign]:
    """Each change for the worse, however small.

    Args:
        prompts: Those that both models answered, in which case a change counts only if it is too large to be
            chance. None if they answered different ones.
        ignored: The kinds of sign to leave out.
    """
    sft_values = answer_statistics(sft_answers)
    values = answer_statistics(answers)
    signs = []

    def add(kind: str, name: str, title: str, limit: float, *, as_ratio: bool = False) -> None:
        before = float(sft_values[name].mean())
        after = float(values[name].mean())
        if prompts and abs(after - before) <= paired_half_width(values[name] - sft_values[name]):
            return
        severity = math.log(after / before, limit) if as_ratio else (after - before) / limit
        style = ".0f" if as_ratio else ".0%"
        signs.append(Sign(kind, severity, f"{title} went from {before:{style}} to {after:{style}}"))

    add("silence", "silence", "the share of empty answers", MAX_SILENCE_RISE)
    add(
        "repeated sentence",
        "repeated_sentence",
        "the share of answers that repeat a sentence",
        MAX_REPEATED_SENTENCE_RISE,
    )
    add("repetition", "repetition", "the repetition of words", MAX_REPETITION_RISE)
    add("longer", "length", "the length in tokens", MAX_LENGTH_RATIO, as_ratio=True)
    add("unfinished", "stop_rate", "the share of finished answers", -MAX_STOP_RATE_DROP)
    add("shorter", "length", "the length in tokens", MIN_LENGTH_RATIO, as_ratio=True)

    # These two depend on the prompts and their number, so they can be compared only on the same ones.
    if prompts:
        before, after = (_commonest_share(side, prompts) for side in (sft_answers, answers))
        description = f"the share of the commonest answers went from {before:.0%} to {after:.0%}"
        signs.append(Sign("same answer", (after - before) / MAX_COMMONEST_SHARE_RISE, description))
        before, after = diversity(sft_answers), diversity(answers)
        if before and after:
            severity = math.log(after / before, MIN_DIVERSITY_RATIO)
            signs.append(Sign("diversity", severity, f"diversity went from {before:.0%} to {after:.0%}"))
    return [sign for sign in signs if sign.severity > 0 and sign.kind not in ignored]


def _commonest_share(answers: Sequence[Answer], prompts: Sequence[Prompt]) -> float:
    """The share of the distinct prompts that get one of the few commonest answers."""
    by_prompt = {prompt.key: answer["text"].strip() for prompt, answer in zip(prompts, answers, strict=True)}
    commonest = Counter(by_prompt.values()).most_common(COMMONEST_ANSWERS)
    return sum(count for _, count in commonest) / len(by_prompt)
