"""People's judgements: a log that is only ever added to, and what follows from it."""

import itertools
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError, model_validator

from trueup.configs.errors import UserError
from trueup.configs.schema import Feedback
from trueup.data.io.cache import cached
from trueup.data.types import Conversation, with_answer

LOG = Path("feedback", "judgements.jsonl")
Purpose = Literal["training", "verdict"]


class Candidate(BaseModel):
    text: str
    model: str  # a stage, or "model" for the one that the run starts from
    fingerprint: str


class Question(BaseModel):
    item: str = Field(default_factory=lambda: uuid.uuid4().hex)
    purpose: Purpose
    prompt: Conversation
    answers: list[Candidate]


class Judgement(Question):
    """With neither ranks nor a written answer, the item was skipped."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    person: str
    shown: list[int]  # the answers, in their order on the screen
    ranks: list[int] | None = None  # one for each answer; 1 is best, and equal ones tie
    written: str | None = None

    @model_validator(mode="after")
    def _a_rank_each(self) -> Judgement:
        if self.ranks is not None and len(self.ranks) != len(self.answers):
            raise ValueError("it needs a rank for each answer")
        return self

    @property
    def leanings(self) -> list[int]:
        """For every two answers: 1 if the first was preferred, -1 if the second was, and 0 for a tie."""
        return [(a < b) - (a > b) for a, b in itertools.combinations(self.ranks or (), 2)]


class Undo(BaseModel):
    undo: str  # a judgement's id
    person: str


def append(run: Path, record: Judgement | Undo) -> None:
    """When this returns, the record is on the disk."""
    path = run / LOG
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_name(".lock")), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        torn = file.read(1) not in (b"", b"\n")  # by a power cut; it must not take this record with it
        file.write(b"\n" * torn + record.model_dump_json().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_lines(run: Path) -> list[bytes]:
    return (run / LOG).read_bytes().splitlines() if (run / LOG).is_file() else []


def standing(lines: Sequence[bytes]) -> list[Judgement]:
    """The judgements that nobody has undone. A line that was never finished was never confirmed either."""
    judgements: dict[str, Judgement] = {}
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            # Ours begin with a brace, and some file systems leave zeros after a power cut.
            if not (own_start := line.strip(b" \0")) or (
                own_start.startswith(b"{") and not line.endswith(b"}")
            ):
                continue
            raise UserError(f"{LOG}:{number} is not valid JSON in UTF-8. Mend the line.") from None
        try:
            if isinstance(record, dict) and "undo" in record:
                judgements.pop(Undo(**record).undo, None)
            else:
                own = Judgement.model_validate(record)
                judgements[own.id] = own
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise UserError(
                f"{LOG}:{number} is not a judgement ({where}: {problem['msg']}). Mend the line."
            ) from None
    return list(judgements.values())


def training_files(judgements: Sequence[Judgement]) -> Feedback:
    """Preference pairs and written answers, as files that the stages read like any others."""

    def as_file(text: str) -> str:
        entry = cached("feedback", text, lambda folder: (folder / LOG.name).write_bytes(text.encode()))
        return str(entry / LOG.name)

    return Feedback.model_validate({kind: as_file(text) for kind, text in training_texts(judgements).items()})


def training_texts(judgements: Sequence[Judgement]) -> dict[str, str]:
    """The JSON lines of the "pairs" and of the "chats" that judgements give, for each that there are."""
    taught = [own for own in judgements if own.purpose == "training"]
    pairs = [
        {
            "prompt": own.prompt,
            "chosen": with_answer([], chosen.text),
            "rejected": with_answer([], rejected.text),
        }
        for own in taught
        for pair, leaning in zip(itertools.combinations(own.answers, 2), own.leanings, strict=False)
        if leaning
        for chosen, rejected in [pair[::leaning]]
    ]
    chats = [{"messages": with_answer(own.prompt, own.written)} for own in taught if own.written]
    return {
        kind: "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        for kind, records in {"pairs": pairs, "chats": chats}.items()
        if records
    }


def agreement(judgements: Sequence[Judgement]) -> tuple[int, int]:
    """Of the pairs of answers that two people judged, those on which they agree, and all."""
    by_item = defaultdict[str, dict[str, Judgement]](dict)
    for own in (own for own in judgements if own.ranks):
        by_item[own.item][own.person] = own
    same = [
        first == second
        for people in by_item.values()
        for one, other in itertools.combinations(people.values(), 2)
        for first, second in zip(one.leanings, other.leanings, strict=True)
    ]
    return sum(same), len(same)


def leads(judgements: Sequence[Judgement], fingerprint: str) -> list[int]:
    """For each test prompt, by how many votes the model with that fingerprint beat the SFT model."""
    votes = defaultdict[str, int](int)
    for own in judgements:
        if own.purpose == "verdict" and own.ranks and own.answers[1].fingerprint == fingerprint:
            votes[str(own.prompt)] -= own.leanings[0]
    return list(votes.values())
