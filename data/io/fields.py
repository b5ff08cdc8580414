"""Looking up a record's fields however their names are spelled, and checking them as text or numbers."""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Container, Iterable
from typing import Any, Self

from trueup.configs.sources import Columns
from trueup.data.io.errors import Malformed

# A record's values by their normalized names, without nulls.
type Fields = dict[str, Any]

END_OF_TEXT = "<|endoftext|>"

_ENDINGS = (END_OF_TEXT, "<|end_of_text|>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BOOLEANS = {"true": 1.0, "false": 0.0}
# 4,5 has a decimal comma. 1,234 may have that or a thousands separator, and so is refused.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))")


class FormattedNumber(str):
    """A number as a spreadsheet shows it. As a score, a rank or a label it keeps its exact value."""

    number: float

    @classmethod
    def of(cls, text: str, number: float) -> Self:
        formatted = cls(text)
        formatted.number = number
        return formatted

    def __float__(self) -> float:
        return self.number

    def strip(self, characters: str | None = None, /) -> Self:
        """Readers trim every cell and label, which must not lose the number."""
        return self.of(super().strip(characters), self.number)

    def __eq__(self, other: object) -> bool:
        """Two numbers that are rounded alike still differ, or a cache would return one for the other."""
        if isinstance(other, FormattedNumber) and self.number != other.number:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """A field's name in one spelling, whatever its case, its separators and the width of its characters."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def fields_of(record: Any) -> Fields:
    """The record's values by normalized name. A value that is not an object has no fields.

    A null is left out, and so is the NaN that pandas writes for one, which is not equal to itself.
    """
    if not isinstance(record, dict):
        return {}
    return {
        normalize_name(str(key)): value
        for key, value in record.items()
        if value is not None and value == value
    }


def look_up(fields: Fields, name: str) -> Any:
    """The value of a field or of a path such as `turns.0.text`, or None if there is none."""
    normalized = normalize_name(name)
    if normalized in fields:
        value = fields[normalized]
    else:
        first, *steps = map(normalize_name, name.split("."))
        value = fields.get(first)
        for step in steps:
            value = _follow(value, step)
    if isinstance(value, Malformed):  # A bad cell matters only in a column that is used.
        raise value
    return value


def _follow(value: Any, step: str) -> Any:
    """Follow one step of a path. In a list, a number selects an item, and a name applies to every item."""
    if not isinstance(value, list):
        return fields_of(value).get(step)
    if re.fullmatch(r"_?\d+", step):
        index = int(step.replace("_", "-"))  # `normalize_name` made the minus sign an underscore.
        return value[index] if -len(value) <= index < len(value) else None
    inner_lists = [item for item in value if isinstance(item, list)]
    if inner_lists:
        # Nested lists are flattened, and only the items that have the field are kept.
        items = [fields_of(item) for inner_list in inner_lists for item in inner_list]
        return [item[step] for item in items if step in item]
    return [fields_of(item).get(step) for item in value]


def require(fields: Fields, name: str, where: str) -> Any:
    """Like `look_up`, but raises `Malformed` if the field is missing."""
    value = look_up(fields, name)
    if value is None:
        raise Malformed(where, f"no '{name}' field (found: {', '.join(fields) or 'nothing'})")
    return value


def expand_items(record: dict[str, Any], columns: Columns | None, where: str) -> list[dict[str, Any]]:
    """The record itself or, with `columns.each`, each item of that list with the record's other fields."""
    if not (columns and columns.each):
        return [record]
    items = look_up(fields_of(record), columns.each)
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        raise Malformed(where, f"'{columns.each}' must be a list of objects, not {excerpt(items)}")
    outer = {name: value for name, value in record.items() if value is not items}
    return [outer | item for item in items]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_text(value: Any, where: str, field: str) -> str:
    """A field's text, without the end-of-text marker that some files put at its end."""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Malformed(where, f"'{field}' must be text, not {excerpt(value)}")
    if not value.isascii() and _SURROGATE.search(value):
        raise Malformed(where, f"'{field}' holds half of a \\u surrogate pair")
    trimmed = value.rstrip()
    return trimmed[: trimmed.rindex("<|")] if trimmed.endswith(_ENDINGS) else value


def parse_number(value: Any) -> float | None:
    """The value as a finite number, where true is 1 and false is 0, or None if it is not one."""
    if isinstance(value, FormattedNumber):
        return value.number
    text = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def as_number(value: Any, where: str, field: str) -> float:
    """Like `parse_number`, but raises `Malformed` if the value is not a number."""
    number = parse_number(value)
    if number is None:
        raise Malformed(where, f"'{field}' must be a number such as 4.5, not {excerpt(value)}")
    return number


def parse_json(value: Any) -> Any:
    """The value of JSON that a file keeps inside a string. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


def excerpt(value: Any) -> str:
    """The start of the value as JSON, for an error message."""
    return json.dumps(value, ensure_ascii=False, default=str)[:40]


def first_of(candidates: Iterable[str], present: Container[str]) -> str | None:
    """The first of the candidate names that is present."""
    for name in candidates:
        if name in present:
            return name
    return None
