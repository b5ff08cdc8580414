"""How well a model's scores agree with held-out preferences, and whether answer length explains that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trueup.data.types import Example
from trueup.stages.engine.statistics import accuracy_metrics, correlation, mean, win_outcomes
from trueup.stages.engine.training.preference_pairs import Ranking, paired

CALIBRATION_BINS = 5
MAX_ANSWERS_FOR_CYCLES = 200  # to one prompt; the work grows with the cube of their number
# Limits on what the manifest keeps for the report.
MAX_SCORE_PAIRS = 300
MAX_MISTAKES = 5
MAX_MISTAKE_CHARACTERS = 600


def measure_preferences(scores: Sequence[float], rankings: Sequence[Ranking]) -> dict[str, Any]:
    """The held-out metrics of a reward model or of DPO's implicit reward.

    `scores` has one score for each sequence of each ranking, in order.
    """
    if not rankings:
        return {"accuracy": None, "longer_wins_accuracy": None, "held_out_pairs": 0}

    # Each of these has one entry for each pair.
    examples = [example for ranking in rankings for example in ranking.examples]
    chosen, rejected = paired(torch.tensor(scores), rankings).double().numpy()
    margins = chosen - rejected
    correct = win_outcomes(margins)
    longer_wins = np.concatenate([ranking.longer_wins for ranking in rankings])
    prompt_indices = np.repeat(np.arange(len(rankings)), [len(ranking.examples) for ranking in rankings])
    extra_length = np.array([len(example.answers[0]) - len(example.answers[1]) for example in examples])
    files = np.array([example.file for example in examples])

    by_file = {}
    for file in dict.fromkeys(files):
        in_file = files == file
        by_file[str(file)] = _accuracy(correct[in_file], longer_wins[in_file], prompt_indices[in_file])
    bins = _calibration_bins(margins)
    return (
        _accuracy(correct, longer_wins, prompt_indices)
        | {
            "held_out_loss": mean(np.logaddexp(0, -margins)),  # The Bradley-Terry loss.
            "calibration_error": _expected_calibration_error(bins),
            "length_correlation": _symmetric_correlation(margins, extra_length),
            "prefers_longer": mean(win_outcomes(margins * extra_length)),
            "by_file": by_file,
            "calibration": bins,
            "scores": np.stack([chosen, rejected], 1)[:MAX_SCORE_PAIRS].round(3).tolist(),
            "mistakes": _worst_mistakes(examples, chosen, rejected),
        }
    )


def count_cycles(rankings: Sequence[Ranking]) -> dict[str, int]:
    """The triples of answers whose three pairs are all labelled, and how many of them go round in a circle.

    Labels that agree with each other have no cycle, and coin flips make one of every fourth triple.
    """
    triples = cycles = 0
    for ranking in rankings:
        if len(ranking.pairs) < 3 or len(ranking.chats) > MAX_ANSWERS_FOR_CYCLES:
            continue
        votes = np.zeros((len(ranking.chats),) * 2)
        np.add.at(votes, tuple(np.transpose(ranking.pairs)), 1)
        beats = (votes > votes.T).astype(float)
        compared = beats + beats.T
        # The diagonal of a cubed adjacency matrix counts the closed walks of three steps.
        cycles += round(np.trace(beats @ beats @ beats) / 3)
        triples += round(np.trace(compared @ compared @ compared) / 6)
    return {"labelled_triples": triples, "cyclic_triples": cycles}


def _accuracy(
    correct: NDArray[Any], longer_wins: NDArray[Any], prompt_indices: NDArray[Any]
) -> dict[str, Any]:
    """The accuracy on some pairs, beside that of always preferring the longer answer."""
    # One prompt's pairs are correlated, so they form one group of the confidence interval.
    prompt_starts = np.flatnonzero(np.diff(prompt_indices)) + 1
    groups = [group.tolist() for group in np.split(correct, prompt_starts)]
    return {
        **accuracy_metrics(correct, groups),
        "longer_wins_accuracy": mean(longer_wins),
        "held_out_pairs": len(correct),
    }


def _calibration_bins(margins: NDArray[Any]) -> list[dict[str, float]]:
    """A reliability diagram: the pairs in equal bins by confidence, with the accuracy in each.

    The confidence is the Bradley-Terry probability of the answer that has the higher score.
    """
    by_confidence = margins[np.argsort(np.abs(margins), kind="stable")]
    bins = []
    for bin_margins in np.array_split(by_confidence, min(CALIBRATION_BINS, len(margins))):
        confidences = 1 / (1 + np.exp(-np.abs(bin_margins)))
        bins.append(
            {
                "pairs": len(bin_margins),
                "confidence": float(confidences.mean()),
                "accuracy": float(win_outcomes(bin_margins).mean()),
            }
        )
    return bins


def _expected_calibration_error(bins: list[dict[str, float]]) -> float:
    total_error = sum(row["pairs"] * abs(row["confidence"] - row["accuracy"]) for row in bins)
    return total_error / sum(row["pairs"] for row in bins)


def _symmetric_correlation(margins: NDArray[Any], extra_length: NDArray[Any]) -> float | None:
    """The correlation over both orders of each pair, because it should not matter which answer is first."""
    return correlation(np.concatenate([margins, -margins]), np.concatenate([extra_length, -extra_length]))


def _worst_mistakes(
    examples: Sequence[Example], chosen: NDArray[Any], rejected: NDArray[Any]
) -> list[dict[str, Any]]:
    """The pairs whose rejected answer outscores the chosen one by the most."""
    margins = chosen - rejected
    return [
        {
            "prompt": examples[index].prompt[-1]["content"][:MAX_MISTAKE_CHARACTERS],
            "chosen": examples[index].answers[0][:MAX_MISTAKE_CHARACTERS],
            "rejected": examples[index].answers[1][:MAX_MISTAKE_CHARACTERS],
            "scores": [chosen[index], rejected[index]],
        }
        for index in np.argsort(margins)[:MAX_MISTAKES]
        if margins[index] < 0
    ]
