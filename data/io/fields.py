"""One record's fields, found by name however it is spelled, and checked as text or numbers."""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Container, Iterable
from typing import Any, Self

from trueup.data.io.errors import Malformed

END_OF_TEXT = "<|endoftext|>"

_ENDINGS = (END_OF_TEXT, "<|end_of_text|>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TRUTH = {"true": 1.0, "false": 0.0}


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
def plain_name(name: str) -> str:
    """A field's name without its case, spacing or width."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def fields_of(record: dict[Any, Any]) -> dict[str, Any]:
    """The record under plain names. A null is no field, and neither is the NaN that pandas writes for one."""
    return {
        plain_name(str(key)): value for key, value in record.items() if value is not None and value == value
    }


def look_up(fields: dict[str, Any], name: str) -> Any:
    """The value of `name` or of a path such as `turns.0.text`. A name goes into each item of a list."""
    path = (
        [plain_name(name)] if plain_name(name) in fields else [plain_name(step) for step in name.split(".")]
    )
    value = fields.get(path[0])
    for step in path[1:]:
        if isinstance(value, list) and re.fullmatch(r"_?\d+", step):
            index = int(step.replace("_", "-"))
            value = value[index] if -len(value) <= index < len(value) else None
        elif isinstance(value, list) and any(isinstance(item, list) for item in value):
            # Lists inside a list are one list, of the items that have the field.
            inner = (own for item in value if isinstance(item, list) for own in item if isinstance(own, dict))
            value = [own[step] for own in map(fields_of, inner) if step in own]
        elif isinstance(value, list):
            value = [fields_of(item).get(step) if isinstance(item, dict) else None for item in value]
        else:
            value = fields_of(value).get(step) if isinstance(value, dict) else None
    if isinstance(value, Malformed):  # a bad cell matters only in a column that is used
        raise value
    return value


def as_text(value: Any, where: str, field: str) -> str:
    """A field's text, without the end-of-text marker that some files put at its end."""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Malformed(where, f"'{field}' must be text, not {shown(value)}")
    if not value.isascii() and _SURROGATE.search(value):
        raise Malformed(where, f"'{field}' holds half of a \\u surrogate pair")
    trimmed = value.rstrip()
    return trimmed[: trimmed.rindex("<|")] if trimmed.endswith(_ENDINGS) else value


def as_number(value: Any, where: str, field: str) -> float:
    if isinstance(value, FormattedNumber):
        return value.number
    text = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("\u2212", "-")
    # 4,5 has a decimal comma. 1,234 may have that or a thousands separator, and so is refused.
    text = text.replace(",", ".") if re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", text) else text
    try:
        number = _TRUTH[text] if text in _TRUTH else float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise Malformed(where, f"'{field}' must be a number such as 4.5, not {shown(value)}")
    return number


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)[:40]


def first_of(known: Iterable[str], present: Container[str]) -> str | None:
    return next((name for name in known if name in present), None)
