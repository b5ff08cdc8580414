"""What a record says about which of its answers are better."""

import itertools
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trueup.configs.errors import UserError
from trueup.data.formats.detect import VALUES_TO_FILL_IN, Mapping, flow
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import plain_name, shown

MAX_ANSWERS = 100  # to one prompt; their pairs grow with the square

# The index of the better and of the worse answer, or None for a tie.
Verdict = tuple[int, int] | None

_PLACES = ("left", "right")  # Label Studio's names for the first and the second answer
_TIES = ("tie", "draw", "equal", "same", "both", "neither", "tie_(bothbad)", "both_bad", "무승부")


def from_scores(scores: Sequence[float]) -> list[Verdict]:
    return [
        None if scores[a] == scores[b] else (a, b) if scores[a] > scores[b] else (b, a)
        for a, b in itertools.combinations(range(len(scores)), 2)
    ]


def from_labels(labels: list[Any], answers: int, mapping: Mapping, where: str) -> list[Verdict]:
    """Two answers take any number of votes. More answers take one label for each two, in order."""
    pairs = list(itertools.combinations(range(answers), 2))
    if answers != 2 and len(labels) != len(pairs):
        raise Malformed(
            where, f"{answers} answers need {len(pairs)} labels in 'winner', one for each two of them"
        )
    sides = [_side(label, mapping, where) for label in labels]
    if answers == 2:
        side, votes = Counter(sides).most_common(1)[0] if sides else (None, 0)
        sides = [side if 2 * votes > len(sides) else None]
    return [
        None if side is None else (pair[side], pair[1 - side])
        for pair, side in zip(pairs, sides, strict=True)
    ]


def _side(label: Any, mapping: Mapping, where: str) -> int | None:
    """0 if the label names the first answer, 1 for the second, None for a tie."""
    if "values" in mapping:
        values = [_spelling(value) for value in mapping["values"]]
        if _spelling(label) not in values:
            raise Malformed(
                where,
                f"the winner is {shown(label)}, which is not among the values {shown(mapping['values'])}",
            )
        return {0: 0, 1: 1}.get(values.index(_spelling(label)))
    names = mapping["answers"] if isinstance(mapping["answers"], list) else []
    for side, name in enumerate(map(plain_name, names) if len(names) == 2 else ()):
        if _spelling(label) in (
            name,
            *((name[-1], f"model_{name[-1]}") if name[-2:] in ("_a", "_b") else ()),
        ):
            return side
    if _spelling(label) in _PLACES:
        return _PLACES.index(_spelling(label))
    if _spelling(label) in _TIES:
        return None
    if not _spelling(label):
        raise Malformed(where, f"'{mapping['winner']}' is empty")
    explicit = flow(mapping | {"values": VALUES_TO_FILL_IN})
    raise UserError(
        f"{where}: the winner is {shown(label)}, and a wrong guess would flip the preferences. "
        f"Say what each label means:\n  columns={shlex.quote(explicit)}"
    )


def _spelling(label: Any) -> str:
    """The same for 1, 1.0 and "1"."""
    try:
        return f"{float(label):g}" if not isinstance(label, bool) else str(label).lower()
    except TypeError, ValueError, OverflowError:
        return plain_name(str(label))
