"""How close written texts are to their references."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from trueup.stages.engine.statistics import ci_half_width


def translation_scores(written: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """sacreBLEU's defaults. chrF counts characters, which suits Korean: its words carry their particles."""
    from sacrebleu.metrics import BLEU, CHRF

    metrics = {"bleu": BLEU(force=True), "chrf": CHRF()}
    return {name: own.corpus_score(written, [references]).score for name, own in metrics.items()}


def summary_scores(written: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """ROUGE's F-measure of words and of pairs of words, without stemming, in any script."""

    def shared(ours: Counter[Any], theirs: Counter[Any]) -> float:
        return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)

    pairs = [(_words(ours), _words(theirs)) for ours, theirs in zip(written, references, strict=True)]
    return {
        "rouge_1": fmean(shared(*map(Counter, pair)) for pair in pairs),
        "rouge_2": fmean(shared(*(Counter(itertools.pairwise(own)) for own in pair)) for pair in pairs),
    }


def answer_scores(written: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """Exact match, but for case, punctuation and English articles."""
    ours, theirs = (
        [[word for word in _words(text) if word not in ("a", "an", "the")] or text for text in own]
        for own in (written, references)
    )
    right = [float(first == second) for first, second in zip(ours, theirs, strict=True)]
    return {"accuracy": fmean(right), "accuracy_margin": ci_half_width([[own] for own in right])}


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())
