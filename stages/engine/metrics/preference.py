"""How well scores agree with held-out preferences, and whether length explains it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trueup.stages.engine.statistics import ci_half_width, correlation, mean
from trueup.stages.engine.training.preference_pairs import Ranking, paired

CONFIDENCE_BINS = 5
MISTAKES_KEPT, SCORES_KEPT, CHARACTERS_KEPT = 5, 300, 600


def measure_preferences(scores: Sequence[float], rankings: Sequence[Ranking]) -> dict[str, Any]:
    """Metrics from a score for each sequence of the rankings, in order."""
    if not rankings:
        return {"accuracy": None, "longer_wins_accuracy": None, "held_out_pairs": 0}
    chosen, rejected = paired(torch.tensor(scores), rankings).double().numpy()
    margins, examples = chosen - rejected, [example for r in rankings for example in r.examples]
    right = (np.sign(margins) + 1) / 2
    prompts = np.repeat(np.arange(len(rankings)), [ranking.terms for ranking in rankings])
    longer = np.concatenate([ranking.longer_wins for ranking in rankings])
    extra_length = np.array([len(example.answers[0]) - len(example.answers[1]) for example in examples])
    files = np.array([example.file for example in examples])

    def accuracy(among: Any) -> dict[str, Any]:
        groups = np.split(right[among], np.flatnonzero(np.diff(prompts[among])) + 1)
        return {
            "accuracy": mean(right[among]),
            # As for a win rate, or a few pairs that are all right would seem certain.
            "accuracy_margin": ci_half_width([*(group.tolist() for group in groups), [0], [0], [1], [1]]),
            "longer_wins_accuracy": mean(longer[among]),
            "held_out_pairs": len(right[among]),
        }

    bins = calibration(margins)
    return accuracy(slice(None)) | {
        "held_out_loss": mean(np.logaddexp(0, -margins)),
        "calibration_error": sum(b["pairs"] * abs(b["confidence"] - b["accuracy"]) for b in bins)
        / len(right),
        # Both orders of each pair, since which answer is named first means nothing.
        "length_correlation": correlation(np.r_[margins, -margins], np.r_[extra_length, -extra_length]),
        "prefers_longer": mean((np.sign(margins * extra_length) + 1) / 2),
        "by_file": {str(name): accuracy(files == name) for name in dict.fromkeys(files)},
        "calibration": bins,
        "scores": np.stack([chosen, rejected], 1)[:SCORES_KEPT].round(3).tolist(),
        "mistakes": [
            {
                "prompt": examples[index].prompt[-1]["content"][:CHARACTERS_KEPT],
                "chosen": examples[index].answers[0][:CHARACTERS_KEPT],
                "rejected": examples[index].answers[1][:CHARACTERS_KEPT],
                "scores": [chosen[index], rejected[index]],
            }
            for index in np.argsort(margins)[:MISTAKES_KEPT]
            if margins[index] < 0
        ],
    }


def calibration(margins: Any) -> list[dict[str, float]]:
    """For bins of equal size, how sure the scores were of their favourite, and how often it was chosen."""
    ordered = margins[np.argsort(np.abs(margins), kind="stable")]
    return [
        {
            "pairs": len(own),
            "confidence": float(np.mean(1 / (1 + np.exp(-np.abs(own))))),
            "accuracy": float(np.mean(np.sign(own) + 1) / 2),
        }
        for own in np.array_split(ordered, min(CONFIDENCE_BINS, len(margins)))
    ]
