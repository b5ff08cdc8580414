"""The keys that say where a stage's data is and how to read it."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag

# owner/name:split or owner/name:subset:split. Without the split, a mistyped folder would go to the hub.
_HUB_NAME = re.compile(r"(\w[\w.-]+(?:/\w[\w.-]*)?)(?::([\w.-]+))?:(\w[\w.]*(?:\[[\d:%-]+\])?)")


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("unknown encoding; try utf-8, cp949 or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(_text_encoding)]
Names = str | list[str]


class Section(BaseModel):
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
    path: str
    weight: float = Field(default=1.0, gt=0, le=100)
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    columns: Columns | None = None
    encoding: Encoding | None = None
    skip_malformed: bool | None = None


def shape_of(value: Any) -> str:
    return "list" if isinstance(value, list) else "entry" if isinstance(value, dict | Section) else "name"


# Tagged, so that a mistake gets the message of the form that was meant and not one for each form.
_Name = Annotated[str, Tag("name")]
_Entry = Annotated[Source, Tag("entry")]
_List = Annotated[list[Annotated[_Name | _Entry, Discriminator(shape_of)]], Field(min_length=1), Tag("list")]
Data = Annotated[_Name | _Entry | _List, Discriminator(shape_of)]


class Reading(Section):
    """How a stage reads its sources, unless one of them says otherwise."""

    columns: Columns | None = Field(default=None, description="Which fields hold what; a known layout")
    encoding: Encoding | None = Field(default=None, description="Of the files; detected")
    skip_malformed: bool | None = Field(default=None, description="Count bad records and go on; stop")

    def sources(self, data: Data | None) -> list[Source]:
        entries = data if isinstance(data, list) else [data] if data else []
        sources = [Source(path=entry) if isinstance(entry, str) else entry for entry in entries]
        return [
            source.model_copy(
                update={
                    key: getattr(self, key) for key in Reading.model_fields if getattr(source, key) is None
                }
            )
            for source in sources
        ]


def hub_dataset(name: str) -> tuple[str, str | None, str] | None:
    """The repository, subset and split of a hub dataset's name, or None for a path."""
    match = _HUB_NAME.fullmatch(name)
    return (match[1], match[2], match[3]) if match and not Path(name).exists() else None
