"""Turning a record's scores, ranks or winner labels into pairwise comparisons of its answers."""

import itertools
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trueup.configs.errors import UserError
from trueup.data.formats.detect import inline_yaml
from trueup.data.formats.layouts import ColumnMapping
from trueup.data.formats.suggest import VALUES_TO_FILL_IN
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import excerpt, normalize_name

# A prompt may have this many answers. The number of their pairs grows with the square of it.
MAX_ANSWERS = 100

# The indices of the better and of the worse answer, or None for a tie.
type Comparison = tuple[int, int] | None

_POSITIONS = ("left", "right")  # Label Studio's names for the first and the second answer
_TIES = ("tie", "draw", "equal", "same", "both", "neither", "tie_(bothbad)", "both_bad", "무승부")


def from_scores(scores: Sequence[float]) -> list[Comparison]:
    """Compare every two answers. The higher score wins."""
    comparisons: list[Comparison] = []
    for first, second in itertools.combinations(range(len(scores)), 2):
        if scores[first] == scores[second]:
            comparisons.append(None)
        elif scores[first] > scores[second]:
            comparisons.append((first, second))
        else:
            comparisons.append((second, first))
    return comparisons


def from_labels(labels: list[Any], answer_count: int, mapping: ColumnMapping, where: str) -> list[Comparison]:
    """With two answers, the labels are votes. With more, there is one label for each pair, in order."""
    pairs = list(itertools.combinations(range(answer_count), 2))
    if answer_count != 2 and len(labels) != len(pairs):
        raise Malformed(
            where, f"{answer_count} answers need {len(pairs)} labels in 'winner', one for each two of them"
        )
    winners = [_winning_side(label, mapping, where) for label in labels]
    if answer_count == 2:
        winners = [_absolute_majority(winners)]
    return [
        None if side is None else (pair[side], pair[1 - side])
        for pair, side in zip(pairs, winners, strict=True)
    ]


def _absolute_majority(votes: list[int | None]) -> int | None:
    for side, count in Counter(votes).items():
        if 2 * count > len(votes):
            return side
    return None


def _winning_side(label: Any, mapping: ColumnMapping, where: str) -> int | None:
    """0 if the label names the first answer, 1 if it names the second, and None for a tie."""
    normalized = _normalize_label(label)
    if "values" in mapping:
        values = [_normalize_label(value) for value in mapping["values"]]
        if normalized not in values:
            raise Malformed(
                where,
                f"the winner is {excerpt(label)}, which is not among the values {excerpt(mapping['values'])}",
            )
        position = values.index(normalized)
        return position if position < 2 else None

    answer_fields = mapping["answers"]
    if isinstance(answer_fields, list) and len(answer_fields) == 2:
        for side, name in enumerate(answer_fields):
            if normalized in _labels_naming(name):
                return side
    if normalized in _POSITIONS:
        return _POSITIONS.index(normalized)
    if normalized in _TIES:
        return None
    if not normalized:
        raise Malformed(where, f"'{mapping['winner']}' is empty")
    suggestion = inline_yaml(mapping | {"values": VALUES_TO_FILL_IN})
    raise UserError(
        f"{where}: the winner is {excerpt(label)}, and a wrong guess would flip the preferences. "
        f"Say what each label means:\n  columns={shlex.quote(suggestion)}"
    )


def _labels_naming(answer_field: str) -> list[str]:
    """The labels that clearly name a field. For response_a, they are "response_a", "a" and "model_a"."""
    name = normalize_name(answer_field)
    if name.endswith(("_a", "_b")):
        return [name, name[-1], f"model_{name[-1]}"]
    return [name]


def _normalize_label(label: Any) -> str:
    """One spelling for labels that mean the same, such as 1, 1.0 and "1"."""
    if isinstance(label, bool):
        return str(label).lower()
    try:
        return f"{float(label):g}"
    except TypeError, ValueError, OverflowError:
        return normalize_name(str(label))
