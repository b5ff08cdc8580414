"""Where the aligned model got worse: on slices of the prompts, on single prompts, and in form."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueup.data.prompts import Prompt
from trueup.data.scripts import script_of
from trueup.stages.engine.alignment.answers import Answer, Floats
from trueup.stages.engine.alignment.collapse import signs_of_collapse
from trueup.stages.engine.alignment.slices import MIN_PROMPTS, Slices, prompt_script, slices_by_script
from trueup.stages.engine.statistics import paired_half_width, win_rate

WORST_KEPT = 5
# The verdict names these kinds of change at a share of the guard's limit, and the others at the whole limit.
LIMIT_SHARES = {
    "silence": 1 / 3,
    "repeated sentence": 1 / 3,
    "repetition": 1 / 3,
    "unfinished": 1 / 3,
    "same answer": 1 / 2,
}
MAX_SCRIPT_MATCH_DROP = 0.15


@dataclass(frozen=True)
class Comparison:
    """Both models' answers to the test prompts with one kind of decoding, sampled or greedy."""

    sft: list[Answer]
    aligned: list[Answer]
    scores: dict[str, Floats]  # by the scorer's role, the (2, prompts) scores of both models' answers

    def gains(self, role: str) -> Floats:
        return self.scores[role][1] - self.scores[role][0]


def measure_slices(
    prompts: Sequence[Prompt], slices: Slices, comparisons: Mapping[str, Comparison], role: str
) -> list[dict[str, Any]]:
    """Each slice's scores and win rate, for each decoding. The intervals all hold together with 95%."""
    prompt_keys = np.array([prompt.key for prompt in prompts])
    rows = []
    for title, indices in slices.items():
        for decoding, comparison in comparisons.items():
            rate, interval = win_rate(
                comparison.gains(role)[indices],
                groups=prompt_keys[indices],
                interval_count=len(slices) * len(comparisons),
            )
            before, after = comparison.scores[role][:, indices].mean(axis=1).tolist()
            rows.append(
                {
                    "slice": title,
                    "decoding": decoding,
                    "prompts": len(set(prompt_keys[indices])),
                    "scores": [before, after],
                    "win_rate": rate,
                    "win_interval": interval,
                    "worse": interval[1] < 0.5,
                }
            )
    return rows


def worst_regressions(
    prompts: Sequence[Prompt], comparisons: Mapping[str, Comparison], role: str
) -> list[dict[str, Any]]:
    """The prompts whose score fell the most. Greedy answers come first, since their falls are not luck."""
    worst: dict[float, dict[str, Any]] = {}
    for decoding in ("greedy", "sampled"):
        comparison = comparisons[decoding]
        gains = comparison.gains(role)
        for index in np.argsort(gains, kind="stable")[: np.count_nonzero(gains < 0)]:
            regression = {
                "prompt": prompts[index].turns[-1]["content"],
                "decoding": decoding,
                "answers": [comparison.sft[index]["text"], comparison.aligned[index]["text"]],
                "scores": comparison.scores[role][:, index].tolist(),
            }
            worst.setdefault(prompts[index].key, regression)
    return list(worst.values())[:WORST_KEPT]


def changes_of_form(
    prompts: Sequence[Prompt], comparisons: Mapping[str, Comparison], ignored: Collection[str]
) -> list[str]:
    """The clear changes for the worse that need no judge, each named once."""
    changes: dict[str, str] = {}
    for decoding, comparison in comparisons.items():
        found = {
            sign.kind: sign.description
            for sign in signs_of_collapse(comparison.sft, comparison.aligned, prompts, ignored)
            if sign.severity > LIMIT_SHARES.get(sign.kind, 1)
        }
        for kind, description in (found | _changes_of_script(prompts, comparison)).items():
            changes.setdefault(kind, description if decoding == "sampled" else f"{description} when greedy")
    return list(changes.values())


def _changes_of_script(prompts: Sequence[Prompt], comparison: Comparison) -> dict[str, str]:
    """For each script whose prompts now get answers in another, a description."""
    changes = {}
    for title, indices in slices_by_script(prompts).items():
        script = prompt_script(prompts[indices[0]])
        if not script or len(indices) < MIN_PROMPTS:
            continue
        # An answer without letters, such as a number, suits any language.
        before, after = (
            np.array([script_of(answers[index]["text"]) not in (script, None) for index in indices], float)
            for answers in (comparison.sft, comparison.aligned)
        )
        if (after - before).mean() > max(MAX_SCRIPT_MATCH_DROP, paired_half_width(after - before)):
            changes[title] = (
                f"the share of {title} that are answered in another language went from "
                f"{before.mean():.0%} to {after.mean():.0%}"
            )
    return changes
