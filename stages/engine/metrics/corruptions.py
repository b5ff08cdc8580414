"""Probing a reward model: answer by answer, how often an intact answer beats its own corruption."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from trueup.data.types import Tokens
from trueup.stages.engine.statistics import accuracy_metrics, wins
from trueup.stages.engine.training.corrupted_pairs import Corrupter
from trueup.stages.engine.training.preference_pairs import Ranking

PROBED_PROMPTS = 128


def probe_with_corruptions(
    score: Callable[[list[Tokens]], list[float]],
    corrupter: Corrupter,
    held_out: Sequence[Ranking],
    trained_kinds: Sequence[str],
) -> dict[str, dict[str, Any]]:
    """For each kind of corruption, the share of held-out answers that score above their corrupted form."""
    rng = random.Random(0)
    probes = [corrupter.corrupt(ranking, corrupter.kinds, rng) for ranking in held_out[:PROBED_PROMPTS]]
    # All are scored in one call, so that each prompt is read once.
    scores = iter(score([ids for probe in probes for ids in probe.sequences]))
    outcomes = defaultdict(list)
    for probe in filter(lambda probe: probe.kinds, probes):
        intact, *corrupted = itertools.islice(scores, len(probe.sequences))
        for kind, corrupted_score in zip(probe.kinds, corrupted, strict=True):
            outcomes[kind].append(wins(intact, corrupted_score))
    return {
        kind: {
            **accuracy_metrics(outcomes[kind]),
            "answers": len(outcomes[kind]),
            "trained": kind in trained_kinds,
        }
        for kind in corrupter.kinds
        if kind in outcomes
    }
