"""How a recipe names a scorer, and the one parser of such a name.

| Name | Scorer |
|---|---|
| `rewards.py:function` | A reward function in a Python file |
| `check:KIND`, `check:KIND:COLUMN` | A built-in check of the answer against a column of its record |
| `chat:MODEL` | A chat model as an LLM judge, run in this process |
| `chat:MODEL@URL` | An LLM judge behind an OpenAI-compatible API |
| `run:reward` | The reward model that this run trains |
| anything else | A reward model or classifier, as a folder or a hub name |
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Discriminator, Field, Tag

from trueup.configs.sources import Section, shape_of

RUN_REWARD = "run:reward"  # The plan replaces this name with the folder of the run's reward model.
CHAT_PREFIX = "chat:"


@dataclass(frozen=True)
class ScorerName:
    """The parts of a scorer's name."""

    kind: Literal["function", "check", "chat_judge", "model"]
    source: str  # A function's file, a model's folder or name, or a check's kind.
    function: str = ""  # The function's name in that file.
    column: str = ""  # The column that a check compares with, if it is named.
    url: str | None = None  # The API of a chat judge that runs on a server.

    @property
    def local_path(self) -> Path | None:
        """Where the source is if it is on this disk. None for a check, and for a judge on a server."""
        return None if self.url or self.kind == "check" else Path(self.source)


def parse_scorer(name: str) -> ScorerName:
    """Split a scorer's name into its parts, without looking at the disk."""
    # A judge is tried first, because its URL can look like a function's name: http://host.py:8000.
    judge = re.fullmatch(rf"{CHAT_PREFIX}(?P<model>.+?)(?:@(?P<url>https?://.+))?", name)
    if judge:
        return ScorerName("chat_judge", judge["model"], url=judge["url"])
    if check := re.fullmatch(r"check:(?P<kind>\w*)(?::(?P<column>.+))?", name):
        return ScorerName("check", check["kind"], column=check["column"] or "")
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        return ScorerName("function", file, function=function)
    return ScorerName("model", name)


def _refuse_key_in_url(name: str) -> str:
    """The recipe is saved in the run folder, so a judge's URL may have no password and no query."""
    url = urlsplit(parse_scorer(name).url or "")
    if "@" in url.netloc or url.query:
        raise ValueError("the run folder would keep a key in the URL; put it in TRUEUP_JUDGE_API_KEY")
    return name


_CheckedName = Annotated[str, AfterValidator(_refuse_key_in_url)]


class Term(Section):
    """One scorer in a weighted sum of scorers."""

    path: _CheckedName
    weight: float = 1.0
    question: str | None = None  # What a chat judge is asked about two answers.


# A key such as ppo.reward takes a name, a mapping of the fields of Term, or a list of those.
_Name = Annotated[_CheckedName, Tag("name")]
_Entry = Annotated[Term, Tag("entry")]
_NameOrEntry = Annotated[_Name | _Entry, Discriminator(shape_of)]
_List = Annotated[list[_NameOrEntry], Field(min_length=1), Tag("list")]
Scoring = Annotated[_Name | _Entry | _List, Discriminator(shape_of)]


def terms_of(scoring: Scoring | None) -> list[Term]:
    """The value of a scorer key as the terms of a weighted sum. An unset key has no terms."""
    if not scoring:
        return []
    entries = scoring if isinstance(scoring, list) else [scoring]
    return [Term(path=entry) if isinstance(entry, str) else entry for entry in entries]


def short_names(terms: Sequence[Term]) -> list[str]:
    """A distinct name for each term, without any folder or URL, such as "correct" or "check:number"."""
    names: list[str] = []
    for number, term in enumerate(terms, start=1):
        scorer = parse_scorer(term.path)
        name = term.path if scorer.kind == "check" else scorer.function or Path(scorer.source).name
        names.append(f"{name}_{number}" if name in names else name)
    return names
