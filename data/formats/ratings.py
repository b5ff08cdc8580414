"""Finding the fields that rate an answer, such as a KTO label or a thumbs-down, and reading their values.

A field named "label" may just as well hold a class, so the values in the whole file decide what it is.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.sources import Columns
from trueup.data.io.fields import Fields, as_list, excerpt, fields_of, look_up, normalize_name, parse_number

_LABEL_FIELDS = ("label", "레이블")
_RATING_FIELDS = frozenset(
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
# In these fields, true means that the answer is bad.
_INVERTED_FIELDS = frozenset(["thumbs_down", "disliked", "dislike", "bad", "incorrect", "wrong"])
_GOOD_WORDS = frozenset(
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
_BAD_WORDS = frozenset(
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
_YES_NO_WORDS = {"yes": 1.0, "y": 1.0, "positive": 1.0, "no": 0.0, "n": 0.0, "negative": 0.0}


@dataclass(frozen=True)
class RatedRecord:
    """The parts of a record that help to tell whether a field rates its answer."""

    where: str
    candidates: Fields  # the fields that may be ratings
    prompt: str
    answer: str
    field_names: tuple[str, ...]


def rating_candidates(fields: Fields, columns: Columns | None, excluded: Sequence[str] = ()) -> Fields:
    """The fields that `columns.rating` names, or else those whose names suggest that they rate the answer."""
    if columns and columns.rating is not None:
        values = {name: look_up(fields, name) for name in as_list(columns.rating)}
        return {name: value for name, value in values.items() if value is not None}
    candidates: Fields = {}
    for name, value in fields.items():
        if name in excluded or not (_is_rating_name(name) or name in _LABEL_FIELDS or name == "annotation"):
            continue
        if isinstance(value, dict):
            nested = rating_candidates(fields_of(value), None)
            candidates |= {f"{name}.{key}": item for key, item in nested.items()}
        elif isinstance(value, str | int | float) and name != "annotation":
            candidates[name] = value
    return candidates


def is_rated_bad(fields: Fields) -> bool:
    """Whether the fields of one message clearly rate it as bad."""
    for name, value in rating_candidates(fields, None).items():
        score = _score(name, value)
        if score not in (0, -1):
            continue
        if name in _LABEL_FIELDS:
            is_clear = _word(value) not in _YES_NO_WORDS
        else:
            # A bare zero could be a point on any scale.
            is_clear = score == -1 or isinstance(value, bool) or parse_number(value) is None
        if is_clear:
            return True
    return False


def scores_of(
    records: Sequence[RatedRecord], columns: Columns | None
) -> tuple[list[float | None], list[str]]:
    """Each record's score, for comparing the answers to one prompt, and the fields that gave the scores."""
    names = _rating_fields(records, columns)
    return [_lowest_score(record, names) for record in records], names


def rejections_of(records: Sequence[RatedRecord], columns: Columns | None) -> tuple[list[bool], list[str]]:
    """Whether each record's answer is rated too low for SFT, and the fields that decided it."""
    names = _rating_fields(records, columns)
    threshold = columns.min_rating if columns else None
    if threshold is not None and not names:
        raise UserError("columns.min_rating is set, but no record has a rating. Name it in columns.rating.")
    if threshold is None:
        scales = [name for name in names if not _is_binary(_distinct_scores(records, name))]
        for name in scales:
            if len(_distinct_scores(records, name)) > 1:
                raise _unclear_rating_error(
                    records, name, "is a scale, and nothing says how high is good enough"
                )
        names = [name for name in names if name not in scales]
        threshold = 1
    scores = (_lowest_score(record, names) for record in records)
    return [score is not None and score < threshold for score in scores], names


def _rating_fields(records: Sequence[RatedRecord], columns: Columns | None) -> list[str]:
    named_by_user = bool(columns and columns.rating)
    names = dict.fromkeys(name for record in records for name in record.candidates)
    return [name for name in names if _holds_ratings(records, name, named_by_user=named_by_user)]


def _holds_ratings(records: Sequence[RatedRecord], name: str, *, named_by_user: bool) -> bool:
    """Whether the field rates the answers. Raises `UserError` if its values leave that unclear."""
    words = {_word(value) for value in _values(records, name)}
    scores = _distinct_scores(records, name)
    may_be_class = name.rpartition(".")[2] in _LABEL_FIELDS and not named_by_user
    if None in scores:
        has_bad_rating = words & _BAD_WORDS or (not may_be_class and scores & {0, -1})
        if named_by_user or has_bad_rating:
            raise _unclear_rating_error(records, name, "has values that are neither good nor bad")
        return False
    if not scores:
        return False
    if not may_be_class:
        return True
    if not _is_binary(scores):
        if scores == {-1, 0, 1}:
            raise _unclear_rating_error(records, name, "may be a rating or a category")
        return False
    if scores == {1} or words & {"true", "false", *_GOOD_WORDS, *_BAD_WORDS}:
        return True
    # The label of the Korean Chatbot_data is a topic, and the first thousands of its rows all have topic 0.
    if scores == {0} and set(map(normalize_name, records[0].field_names)) >= {"q", "a", "label"}:
        return False
    if words & _YES_NO_WORDS.keys() or scores == {0} or _looks_like_classification(records):
        raise _unclear_rating_error(records, name, "may be a rating or a category")
    return True


def _looks_like_classification(records: Sequence[RatedRecord]) -> bool:
    """In binary classification all prompts differ and each label has one answer, of which neither is bad."""
    answers = {record.answer for record in records}
    prompts = {record.prompt for record in records}
    return len(records) > 2 and len(answers) <= 2 and len(prompts) == len(records)


def _is_rating_name(name: str) -> bool:
    return _stem(name) in _RATING_FIELDS or _stem(name) in _INVERTED_FIELDS


def _stem(name: str) -> str:
    """The core of a field's name: "helpful" for "annotation.is_helpful"."""
    return normalize_name(name.rpartition(".")[2]).removeprefix("is_").removesuffix("?")


def _is_binary(scores: set[float | None]) -> bool:
    return scores <= {0, 1} or scores <= {-1, 1}


def _values(records: Sequence[RatedRecord], name: str) -> list[Any]:
    return [record.candidates[name] for record in records if name in record.candidates]


def _distinct_scores(records: Sequence[RatedRecord], name: str) -> set[float | None]:
    # An empty cell is a record that nobody rated.
    return {_score(name, value) for value in _values(records, name) if _word(value)}


def _lowest_score(record: RatedRecord, names: list[str]) -> float | None:
    scores = (_score(name, record.candidates[name]) for name in names if name in record.candidates)
    return min((score for score in scores if score is not None), default=None)


def _score(name: str, value: Any) -> float | None:
    """The value as a number, where good is 1 and bad is 0, or None if it is not a rating."""
    word = _word(value)
    if word in _GOOD_WORDS:
        return 1.0
    if word in _BAD_WORDS:
        return 0.0
    number = _YES_NO_WORDS.get(word, parse_number(value))
    if number is not None and _stem(name) in _INVERTED_FIELDS:
        return 0.0 if number else 1.0
    return number


def _word(value: Any) -> str:
    return normalize_name(str(value)[:100])


def _unclear_rating_error(records: Sequence[RatedRecord], name: str, problem: str) -> UserError:
    where = next(record.where for record in records if name in record.candidates)
    values = list(dict.fromkeys(map(excerpt, _values(records, name))))
    if len(values) > 6:
        values = [*values[:6], "..."]
    suggestion = shlex.quote(f"{{rating: {name}, min_rating: 1}}")
    return UserError(
        f"{where}: the field '{name}' ({', '.join(values)}) {problem}. If it rates the answers with numbers, "
        f"give the lowest to learn from:\n  columns={suggestion}\n"
        "If it is no rating, set columns='{rating: []}'. In a run, write sft.columns, and so on."
    )
