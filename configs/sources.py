"""The keys that say where a stage's data is and how to read it."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag

# owner/name:split or owner/name:subset:split. Without the split, a mistyped folder would go to the hub.
_HUB_NAME = re.compile(r"(\w[\w.-]+(?:/\w[\w.-]*)?)(?::([\w.-]+))?:(\w[\w.]*(?:\[[\d:%-]+\])?)")


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("unknown encoding; try utf-8, cp949 or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(_check_encoding)]
Names = str | list[str]


class Section(BaseModel):
    """The base of every part of a recipe. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Columns(Section):
    """Which fields of a record hold what. docs/data.md explains each."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    each: str | None = None
    text: Names | None = None
    system: str | None = None
    prompt: Names | None = None
    answer: str | None = None
    reasoning: Names | None = None
    tools: str | None = None
    rating: Names | None = None
    min_rating: float | None = None
    chosen: str | None = None
    rejected: str | None = None
    answers: Names | None = None
    scores: Names | None = None
    ranks: Names | None = None
    winner: Names | None = None
    values: list[Any] | None = None
    choices: Names | None = None
    label: str | None = None


class Source(Section):
    """A file, a folder, a glob or a hub dataset, and how to read it."""

    path: str
    weight: float = Field(default=1.0, gt=0, le=100)
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    columns: Columns | None = None
    encoding: Encoding | None = None
    skip_malformed: bool | None = None


def shape_of(value: Any) -> str:
    """The tag of the form in which a key is written: a list, a mapping or a plain name."""
    if isinstance(value, list):
        return "list"
    return "entry" if isinstance(value, dict | Section) else "name"


# The forms are tagged, so that a mistake gets the message of the intended form and not one for each.
_Name = Annotated[str, Tag("name")]
_Entry = Annotated[Source, Tag("entry")]
_List = Annotated[list[Annotated[_Name | _Entry, Discriminator(shape_of)]], Field(min_length=1), Tag("list")]
Data = Annotated[_Name | _Entry | _List, Discriminator(shape_of)]


class Reading(Section):
    """How a stage reads its sources, unless one of them says otherwise."""

    columns: Columns | None = Field(
        default=None,
        description="Which fields of a record hold what. Default: detected from the known layouts.",
    )
    encoding: Encoding | None = Field(
        default=None, description="Text encoding of the data files. Default: detected."
    )
    skip_malformed: bool | None = Field(
        default=None,
        description="Skip and count records that cannot be read. Default: stop at the first one.",
    )

    def sources(self, data: Data | None) -> list[Source]:
        """The sources in a `data` key. Each takes this section's settings for those that it does not set."""
        if not data:
            return []
        sources = []
        for entry in data if isinstance(data, list) else [data]:
            source = Source(path=entry) if isinstance(entry, str) else entry
            inherited = {
                key: getattr(self, key) for key in Reading.model_fields if getattr(source, key) is None
            }
            sources.append(source.model_copy(update=inherited))
        return sources


def hub_dataset(name: str) -> tuple[str, str | None, str] | None:
    """The repository, subset and split of a hub dataset's name, or None for a path."""
    match = _HUB_NAME.fullmatch(name)
    if not match or Path(name).exists():
        return None
    repository, subset, split = match.groups()
    return repository, subset, split
