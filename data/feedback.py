"""Human feedback: an append-only log of judgements, and the training data and statistics that it gives."""

import itertools
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
Purpose = Literal["training", "verdict"]  # "verdict" is the final evaluation, which nothing trains on


class Candidate(BaseModel):
    """One answer to be judged, and the model that wrote it."""

    text: str
    model: str  # a stage, or "model" for the one that the run starts from
    fingerprint: str


class Question(BaseModel):
    """A prompt with the answers that a person is asked to rank."""

    item: str = Field(default_factory=lambda: uuid.uuid4().hex)
    purpose: Purpose
    prompt: Conversation
    answers: list[Candidate]


class Judgement(Question):
    """A person's reply to a question. With neither ranks nor a written answer, the question was skipped."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    person: str
    shown: list[int]  # the answers, in their order on the screen
    ranks: list[int] | None = None  # one for each answer; 1 is best, and equal ones tie
    written: str | None = None

    @model_validator(mode="after")
    def _check_rank_count(self) -> Judgement:
        if self.ranks is not None and len(self.ranks) != len(self.answers):
            raise ValueError("it needs a rank for each answer")
        return self

    @property
    def pairwise_preferences(self) -> list[int]:
        """For every two answers: 1 if the first was preferred, -1 if the second was, and 0 for a tie."""
        rank_pairs = itertools.combinations(self.ranks or (), 2)
        return [(first < second) - (first > second) for first, second in rank_pairs]


class Undo(BaseModel):
    undo: str  # a judgement's id
    person: str


def append(run: Path, record: Judgement | Undo) -> None:
    """Append the record to the run's log. When this returns, the record is on the disk."""
    path = run / LOG
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_name(".lock")), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        line = record.model_dump_json().encode() + b"\n"
        if file.read(1) not in (b"", b"\n"):
            line = b"\n" + line  # A power cut left the last line unfinished. It must not spoil this one.
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


def read_log_lines(run: Path) -> list[bytes]:
    return (run / LOG).read_bytes().splitlines() if (run / LOG).is_file() else []


def active_judgements(lines: Sequence[bytes]) -> list[Judgement]:
    """The judgements that nobody has undone. An unfinished line is skipped: it was never confirmed."""
    judgements: dict[str, Judgement] = {}
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            if _is_unfinished(line):
                continue
            raise UserError(f"{LOG}:{number} is not valid JSON in UTF-8. Mend the line.") from None
        try:
            if isinstance(record, dict) and "undo" in record:
                judgements.pop(Undo(**record).undo, None)
            else:
                judgement = Judgement.model_validate(record)
                judgements[judgement.id] = judgement
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise UserError(
                f"{LOG}:{number} is not a judgement ({where}: {problem['msg']}). Mend the line."
            ) from None
    return list(judgements.values())


def _is_unfinished(line: bytes) -> bool:
    """Whether a power cut may have left the line. Some file systems fill the lost part with zeros."""
    content = line.strip(b" \0")
    return not content or (content.startswith(b"{") and not line.endswith(b"}"))


def training_files(judgements: Sequence[Judgement]) -> Feedback:
    """Preference pairs and written answers, as files that the stages read like any others."""

    def as_file(text: str) -> str:
        entry = cached("feedback", text, lambda folder: (folder / LOG.name).write_bytes(text.encode()))
        return str(entry / LOG.name)

    return Feedback.model_validate({kind: as_file(text) for kind, text in training_texts(judgements).items()})


def training_texts(judgements: Sequence[Judgement]) -> dict[str, str]:
    """The JSON Lines that the judgements give, under "pairs" and "chats". An empty kind is left out."""
    records: dict[str, list[dict[str, Conversation]]] = {"pairs": [], "chats": []}
    for judgement in judgements:
        if judgement.purpose != "training":
            continue
        records["pairs"] += _preference_pairs(judgement)
        if judgement.written:
            records["chats"].append({"messages": with_answer(judgement.prompt, judgement.written)})
    return {
        kind: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        for kind, rows in records.items()
        if rows
    }


def _preference_pairs(judgement: Judgement) -> Iterator[dict[str, Conversation]]:
    answer_pairs = itertools.combinations(judgement.answers, 2)
    # A judgement without ranks has no pairwise_preferences, and so gives no pairs.
    for (first, second), preference in zip(answer_pairs, judgement.pairwise_preferences, strict=False):
        if preference == 0:
            continue
        chosen, rejected = (first, second) if preference > 0 else (second, first)
        yield {
            "prompt": judgement.prompt,
            "chosen": with_answer([], chosen.text),
            "rejected": with_answer([], rejected.text),
        }


def agreement(judgements: Sequence[Judgement]) -> tuple[int, int]:
    """Of the pairs of answers that two people both judged, the number they agree on, and the total."""
    latest_by_item = defaultdict[str, dict[str, Judgement]](dict)
    for judgement in judgements:
        if judgement.ranks:
            latest_by_item[judgement.item][judgement.person] = judgement
    agrees = []
    for by_person in latest_by_item.values():
        for one, other in itertools.combinations(by_person.values(), 2):
            agrees += [
                first == second
                for first, second in zip(one.pairwise_preferences, other.pairwise_preferences, strict=True)
            ]
    return sum(agrees), len(agrees)


def vote_margins(judgements: Sequence[Judgement], fingerprint: str) -> list[int]:
    """For each test prompt, by how many votes the model with that fingerprint beat the SFT model."""
    margins = defaultdict[str, int](int)
    for judgement in judgements:
        # In the final evaluation, the SFT model's answer is the first and the aligned model's the second.
        if (
            judgement.purpose == "verdict"
            and judgement.ranks
            and judgement.answers[1].fingerprint == fingerprint
        ):
            margins[str(judgement.prompt)] -= judgement.pairwise_preferences[0]
    return list(margins.values())
