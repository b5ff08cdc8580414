"""How close generated texts are to their references: BLEU, chrF, ROUGE and exact match."""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any

lazy from sacrebleu.metrics import BLEU, CHRF

from trueup.data.final_answers import same_answer
from trueup.stages.engine.statistics import accuracy_metrics


def translation_scores(predictions: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """BLEU and chrF, with sacreBLEU's defaults.

    chrF compares characters, which suits Korean, where particles are attached to words.
    """
    return {
        # `force` only silences the warning about text that looks tokenised already.
        "bleu": BLEU(force=True).corpus_score(predictions, [references]).score,
        "chrf": CHRF().corpus_score(predictions, [references]).score,
    }


def summary_scores(predictions: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """The F1 of ROUGE-1 and ROUGE-2, without stemming, for text in any script."""
    unigram_scores = []
    bigram_scores = []
    for prediction, reference in zip(predictions, references, strict=True):
        predicted_words = _words(prediction)
        reference_words = _words(reference)
        unigram_scores.append(_overlap_f1(predicted_words, reference_words))
        bigram_scores.append(
            _overlap_f1(itertools.pairwise(predicted_words), itertools.pairwise(reference_words))
        )
    return {"rouge_1": fmean(unigram_scores), "rouge_2": fmean(bigram_scores)}


def answer_scores(predictions: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """Exact-match accuracy, ignoring case, punctuation, English articles and how a number is written."""
    correct = list(map(same_answer, predictions, references, strict=True))
    return accuracy_metrics(correct)


def _overlap_f1(predicted: Iterable[Hashable], reference: Iterable[Hashable]) -> float:
    predicted_counts = Counter(predicted)
    reference_counts = Counter(reference)
    overlap = (predicted_counts & reference_counts).total()
    return 2 * overlap / max(predicted_counts.total() + reference_counts.total(), 1)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())
