"""Fields that rate a record's answer, such as a thumbs-down, told apart from those that classify it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.sources import Columns
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import as_number, fields_of, look_up, plain_name, shown

# A label may be a rating or a category. Its values tell which.
_LABELS = ("label", "레이블")
_RATINGS = frozenset(
    [
        "kto_tag",
        "rating",
        "user_rating",
        "score",
        "reward",
        "stars",
        "feedback",
        "user_feedback",
        "vote",
        "thumb",
        "thumbs",
        "thumbs_up",
        "liked",
        "like",
        "good",
        "desirable",
        "correct",
        "helpful",
        "acceptable",
        "accepted",
        "approved",
        "평가",
        "평점",
        "만족도",
    ]
)
_INVERTED = frozenset(["thumbs_down", "disliked", "dislike", "bad", "incorrect", "wrong"])  # true is bad
_GOOD = frozenset(
    [
        "good",
        "up",
        "thumbs_up",
        "thumbsup",
        "thumb_up",
        "upvote",
        "like",
        "liked",
        "desirable",
        "correct",
        "helpful",
        "acceptable",
        "accepted",
        "approved",
        "chosen",
        "👍",
        "좋음",
        "좋아요",
        "만족",
    ]
)
_BAD = frozenset(
    [
        "bad",
        "down",
        "thumbs_down",
        "thumbsdown",
        "thumb_down",
        "downvote",
        "dislike",
        "disliked",
        "undesirable",
        "incorrect",
        "wrong",
        "unhelpful",
        "not_helpful",
        "unacceptable",
        "rejected",
        "👎",
        "나쁨",
        "싫어요",
        "불만족",
    ]
)
# These rate an answer in a field that is named as a rating. As labels they are as likely to be classes.
_POLAR = {"yes": 1.0, "y": 1.0, "positive": 1.0, "no": 0.0, "n": 0.0, "negative": 0.0}

Marks = dict[str, Any]  # a record's fields that may be ratings, by name


@dataclass(frozen=True)
class Rated:
    """A record, as far as it shows what the file's marks mean."""

    where: str
    marks: Marks
    prompt: str
    answer: str
    field_names: tuple[str, ...]


def marks_of(fields: dict[str, Any], columns: Columns | None, taken: Sequence[str] = ()) -> Marks:
    """The fields that may rate the answer. Those that are `taken` have another use."""
    if columns and columns.rating is not None:
        names = [columns.rating] if isinstance(columns.rating, str) else columns.rating
        return {name: value for name in names if (value := look_up(fields, name)) is not None}
    marks: Marks = {}
    for name, value in fields.items():
        if name in taken or not (_is_rating(name) or name in _LABELS or name == "annotation"):
            continue
        if isinstance(value, dict):
            marks |= {f"{name}.{key}": item for key, item in marks_of(fields_of(value), None).items()}
        elif isinstance(value, str | int | float) and name != "annotation":
            marks[name] = value
    return marks


def is_rated_bad(fields: dict[str, Any]) -> bool:
    """Whether a message's own fields clearly say so. A number alone could be a point on any scale."""
    for name, value in marks_of(fields, None).items():
        meaning = _meaning(name, value)
        clear = _number(value) is None or isinstance(value, bool) or meaning == -1 or name in _LABELS
        if clear and meaning in (0, -1) and not (name in _LABELS and _word(value) in _POLAR):
            return True
    return False


def scores_of(records: Sequence[Rated], columns: Columns | None) -> tuple[list[float | None], list[str]]:
    """Each record's score, for comparing answers to one prompt, and the fields that gave them."""
    fields = _rating_fields(records, columns)
    return [_lowest(record, fields) for record in records], fields


def rejections_of(records: Sequence[Rated], columns: Columns | None) -> tuple[list[bool], list[str]]:
    """Whether each record's answer is rated too low to learn, and the fields that say so."""
    fields = _rating_fields(records, columns)
    threshold = columns.min_rating if columns else None
    if threshold is not None and not fields:
        raise UserError("columns.min_rating is set, but no record has a rating. Name it in columns.rating.")
    if threshold is None:
        scales = [name for name in fields if not _is_binary(_meanings(records, name))]
        for name in scales:
            if len(_meanings(records, name)) > 1:
                raise _unclear(records, name, "is a scale, and nothing says how high is good enough")
        fields, threshold = [name for name in fields if name not in scales], 1
    scores = (_lowest(record, fields) for record in records)
    return [score is not None and score < threshold for score in scores], fields


def _rating_fields(records: Sequence[Rated], columns: Columns | None) -> list[str]:
    named = bool(columns and columns.rating)
    names = dict.fromkeys(name for record in records for name in record.marks)
    return [name for name in names if _holds_ratings(records, name, named=named)]


def _holds_ratings(records: Sequence[Rated], name: str, *, named: bool) -> bool:
    """Raises `UserError` if that cannot be told."""
    words = {_word(record.marks[name]) for record in records if name in record.marks} - {""}
    meanings = _meanings(records, name)
    is_label = name.rpartition(".")[2] in _LABELS and not named
    if None in meanings:
        has_bad = words & _BAD or (not is_label and meanings & {0, -1})
        if named or has_bad:
            raise _unclear(records, name, "has values that are neither good nor bad")
        return False
    if not is_label or not meanings:
        return bool(meanings)
    if not _is_binary(meanings):
        if meanings == {-1, 0, 1}:
            raise _unclear(records, name, "may be a rating or a category")
        return False
    if meanings == {1} or words & {"true", "false", *_GOOD, *_BAD}:
        return True
    # The label of the Korean Chatbot_data is a topic, and the first thousands of its rows all have topic 0.
    if meanings == {0} and tuple(map(plain_name, records[0].field_names)) == ("q", "a", "label"):
        return False
    # In a classification task each label has its one answer, and neither is the bad one.
    answers, prompts = {record.answer for record in records}, {record.prompt for record in records}
    if words & _POLAR.keys() or meanings == {0} or len(answers) <= 2 < len(records) == len(prompts):
        raise _unclear(records, name, "may be a rating or a category")
    return True


def _is_rating(name: str) -> bool:
    return _stem(name) in _RATINGS or _stem(name) in _INVERTED


def _stem(name: str) -> str:
    return plain_name(name.rpartition(".")[2]).removeprefix("is_").removesuffix("?")


def _is_binary(meanings: set[float | None]) -> bool:
    return meanings <= {0, 1} or meanings <= {-1, 1}


def _meanings(records: Sequence[Rated], name: str) -> set[float | None]:
    """An empty cell is a record that nobody rated."""
    values = (record.marks[name] for record in records if name in record.marks)
    return {_meaning(name, value) for value in values if _word(value)}


def _lowest(record: Rated, fields: list[str]) -> float | None:
    meanings = (_meaning(name, record.marks[name]) for name in fields if name in record.marks)
    return min((meaning for meaning in meanings if meaning is not None), default=None)


def _meaning(name: str, value: Any) -> float | None:
    """The value as a number, where good is 1 and bad is 0, or None if it is no rating."""
    word = _word(value)
    if word in _GOOD or word in _BAD:
        return float(word in _GOOD)
    number = _POLAR.get(word, _number(value))
    return float(not number) if number is not None and _stem(name) in _INVERTED else number


def _number(value: Any) -> float | None:
    try:
        return as_number(value, "", "")
    except Malformed:
        return None


def _word(value: Any) -> str:
    return plain_name(str(value)[:100])


def _unclear(records: Sequence[Rated], name: str, doubt: str) -> UserError:
    rated = [record for record in records if name in record.marks]
    values = list(dict.fromkeys(shown(record.marks[name]) for record in rated))
    listed = ", ".join(values[:6]) + ", ..." * (len(values) > 6)
    return UserError(
        f"{rated[0].where}: the field '{name}' ({listed}) {doubt}. If it rates the answers with numbers, "
        f"give the lowest to learn from:\n  columns={shlex.quote(f'{{rating: {name}, min_rating: 1}}')}\n"
        "If it is no rating, set columns='{rating: []}'. In a run, write sft.columns, and so on."
    )
