"""Parsing a file's records into entries: whole conversations, and which of them the record prefers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.sources import Columns, Source
from trueup.configs.stage_specs import ExampleKind
from trueup.data.formats import detect, preferences
from trueup.data.formats.conversations import (
    NO_PROMPT,
    TOOL_FIELDS,
    ConversationBuilder,
    extract_implicit_prompt,
)
from trueup.data.formats.label_studio import flatten_task
from trueup.data.formats.layouts import ColumnMapping
from trueup.data.formats.messages import NOTE, NotText, is_chat, read_tools
from trueup.data.formats.preferences import Comparison
from trueup.data.formats.ratings import rating_candidates
from trueup.data.formats.suggest import unknown_layout_error
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import (
    Fields,
    as_number,
    excerpt,
    expand_items,
    fields_of,
    look_up,
    normalize_name,
    require,
)
from trueup.data.io.records import ReadStats, read_records
from trueup.data.types import Conversation, Record

# A note and a reason for dropping a record, as `ReadStats` counts them.
PREFILL_LEFT_OUT = "prompts without the start of an answer that they end with"
CONTRADICTED = "whose scores prefer the rejected answer"


@dataclass(frozen=True)
class Entry:
    """One parsed record. With neither comparisons nor a score, it is a single chat or prompt."""

    where: str
    conversations: list[Conversation]  # one for each answer, or none if the record has an image or a sound
    comparisons: list[Comparison] | None = None
    score: float | None = None  # the score of a single answer, to compare with those of other records
    record: Record | None = None
    marks: Fields = field(default_factory=dict)  # the fields that may rate a single answer
    drop_reason: str | None = None  # set if the record itself says not to learn from it


def read_entries(path: Path, source: Source, kind: ExampleKind, stats: ReadStats) -> Iterator[Entry]:
    parser = _FileParser(source.columns, kind, stats)
    is_header = partial(detect.is_header, columns=source.columns, kind=kind)
    for entries in read_records(path, source, stats, is_header, parser.parse_record):
        yield from entries
    # Without this check, a misspelt optional field would be left out silently.
    if parser.unseen_fields and parser.descriptions:
        name = min(parser.unseen_fields)
        raise UserError(f"No record of {path} has the field '{name}'. Correct it in the columns key.")


class _FileParser:
    """Parses the records of one file, and keeps track of which fields they use."""

    def __init__(self, columns: Columns | None, kind: ExampleKind, stats: ReadStats) -> None:
        self._columns = columns
        self._kind = kind
        self._stats = stats
        self._prompt_fields: set[str | None] = set()  # None stands for records that have no prompt
        self.descriptions: dict[str, str] = {}  # for each mapping that was met
        self.unseen_fields = set(detect.fields_named_by_user(columns))

    def parse_record(self, record: Any, where: str) -> list[Entry]:
        if isinstance(record, str) and self._kind == "prompts":
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise Malformed(where, f"the record is {excerpt(record)}, not an object with fields")
        items = expand_items(flatten_task(record), self._columns, where)
        return [self._parse_item(item, where) for item in items]

    def _parse_item(self, item: Record, where: str) -> Entry:
        fields = fields_of(item)
        mapping = detect.mapping_for(fields, self._columns)
        marks = self._marks(fields, mapping)
        usable = detect.is_usable(mapping, self._kind, rated=bool(marks))
        if not (usable or self._is_mapped_chat(fields, marks)):
            raise unknown_layout_error(item, self._kind, where, _missing_field(mapping, self._kind))
        try:
            entry = _parse_entry(ConversationBuilder(fields, mapping, where), self._kind)
        except NotText:
            entry = Entry(where, [])
        else:
            readable = {name: value for name, value in item.items() if not isinstance(value, Malformed)}
            entry = replace(entry, record=readable, marks=marks)
            self._track_prompt_field(entry, item, fields, mapping)
        self._track_layout(item, fields, mapping)
        return entry

    def _marks(self, fields: Fields, mapping: ColumnMapping) -> Fields:
        if self._kind == "prompts" or detect.compares_answers(mapping):
            return {}
        mapped = [normalize_name(name) for name in detect.mapped_fields(mapping)]
        return rating_candidates(fields, self._columns, excluded=mapped)

    def _is_mapped_chat(self, fields: Fields, marks: Fields) -> bool:
        """Whether `columns.prompt` names a whole chat, which needs no separate field for its answer."""
        name = self._columns.prompt if self._columns else None
        takes_chats = self._kind == "sft" or bool(marks)
        return takes_chats and isinstance(name, str) and is_chat(look_up(fields, name))

    def _track_prompt_field(self, entry: Entry, item: Record, fields: Fields, mapping: ColumnMapping) -> None:
        """Remember where the record has its prompt, and raise `Malformed` if it seems to have lost it.

        A file may have no prompts, or keep them in "input", but not in only some of its records.
        """
        name = detect.main_prompt_field(mapping)
        declared_absent = mapping.get("prompt") == []
        inside_answers = not name and NO_PROMPT not in entry.conversations[0]
        if declared_absent or inside_answers:
            return
        # An "input" that is an object is OpenAI's prompt. Any other may be Alpaca's, without its instruction.
        doubtful = {None} if isinstance(fields.get("input"), dict) else {None, "input"}
        if name not in doubtful and self._prompt_fields & doubtful:
            raise Malformed(
                entry.where, f"this record has a '{name}', and earlier ones have none", "Give them one"
            )
        unlike_earlier_records = name in doubtful and bool(self._prompt_fields - doubtful)
        # Beside other prose, the prompt is more likely under an unknown name than absent.
        if unlike_earlier_records or (not name and _has_unmapped_prose(fields, mapping)):
            missing_field = "instruction" if "instruction" in self._prompt_fields else "prompt"
            raise unknown_layout_error(item, self._kind, entry.where, missing_field)
        self._prompt_fields.add(name)

    def _track_layout(self, item: Record, fields: Fields, mapping: ColumnMapping) -> None:
        """Count the record's layout, and note which fields it ignores and which of the user's it has."""
        key = str(mapping)
        if key not in self.descriptions:
            self.descriptions[key] = detect.describe(mapping)
            always_read = ["history", *(name for name in TOOL_FIELDS if read_tools(fields.get(name)))]
            unmapped = detect.unmapped_fields(fields, mapping)
            self._stats.ignored.update(name for name in unmapped if name not in always_read)
        self.unseen_fields -= {name for name in self.unseen_fields if _has_field(item, fields, name)}
        self._stats.layouts[self.descriptions[key]] += 1


def _parse_entry(builder: ConversationBuilder, kind: ExampleKind) -> Entry:
    if "chosen" in builder.mapping:
        return _pair_entry(builder, kind)
    if detect.compares_answers(builder.mapping):
        return _ranking_entry(builder, kind)
    return _chat_entry(builder, kind)


def _chat_entry(builder: ConversationBuilder, kind: ExampleKind) -> Entry:
    """Read a prompt with one answer (as in Alpaca), a whole chat (as in ShareGPT), or a bare prompt."""
    name = builder.mapping.get("answer")
    if name:
        answer = require(builder.fields, name, builder.where)
        return Entry(builder.where, [builder.with_answer(name, answer)])
    *earlier, last = builder.prompt
    if kind == "prompts" and last["role"] == "assistant":
        is_prefill = builder.mapping["prompt"] not in detect.WHOLE_CHAT_FIELDS
        if is_prefill:
            last = last | {NOTE: PREFILL_LEFT_OUT}
    return Entry(builder.where, [builder.finish([*earlier, last])])


def _pair_entry(builder: ConversationBuilder, kind: ExampleKind) -> Entry:
    """Read a chosen and a rejected answer. Only preference data needs the rejected one."""
    names = [builder.mapping["chosen"]]
    rejected = builder.mapping.get("rejected", "rejected")
    if kind == "preference" or look_up(builder.fields, rejected) is not None:
        names.append(rejected)
    answers = []
    for name in names:
        answer = require(builder.fields, name, builder.where)
        if isinstance(answer, int | float):  # This is most likely the index of an answer.
            raise Malformed(builder.where, f"'{name}' must be text, not {excerpt(answer)}")
        answers.append((name, answer))
    conversations = _conversations(builder, answers)
    drop_reason = _disagreement_with_scores(builder) if kind == "preference" else None
    return Entry(builder.where, conversations, [(0, len(answers) - 1)], drop_reason=drop_reason)


def _ranking_entry(builder: ConversationBuilder, kind: ExampleKind) -> Entry:
    """Read any number of answers with their winner labels, scores or ranks."""
    mapping = builder.mapping
    where = builder.where
    answers = _values_under(builder, "answers")
    if not 0 < len(answers) <= preferences.MAX_ANSWERS:
        raise Malformed(
            where, f"it has {len(answers)} answers, and 1 to {preferences.MAX_ANSWERS} are allowed"
        )
    conversations = _conversations(builder, answers)
    if kind == "prompts":  # Which answer is better does not matter.
        return Entry(where, conversations[:1])

    if "winner" in mapping:
        labels = [label for _, label in _values_under(builder, "winner")]
        if len(answers) == 2:  # The labels are votes, and an annotation of another kind casts none.
            labels = [label for label in labels if label is not None]
        if not labels:
            return Entry(where, conversations, drop_reason="without a vote")
        return Entry(where, conversations, preferences.from_labels(labels, len(answers), mapping, where))

    key = "scores" if "scores" in mapping else "ranks"
    scores = [as_number(value, where, name) for name, value in _values_under(builder, key)]
    if key == "ranks":
        scores = [-rank for rank in scores]
    if len(scores) != len(answers):
        raise Malformed(where, f"it has {len(answers)} answers, but {len(scores)} {key} in '{mapping[key]}'")
    if len(scores) == 1:
        return Entry(where, conversations, score=scores[0])
    return Entry(where, conversations, preferences.from_scores(scores))


def _conversations(builder: ConversationBuilder, answers: list[tuple[str, Any]]) -> list[Conversation]:
    return extract_implicit_prompt([builder.with_answer(name, answer) for name, answer in answers])


def _values_under(builder: ConversationBuilder, key: str) -> list[tuple[str, Any]]:
    """Each value with its field's name, for a key that names several fields or one field with a list."""
    names = builder.mapping[key]
    if isinstance(names, list):
        return [(name, require(builder.fields, name, builder.where)) for name in names]
    value = require(builder.fields, names, builder.where)
    is_one_value = not isinstance(value, list) or (key == "answers" and is_chat(value))
    if is_one_value:
        return [(names, value)]
    return [(names, item) for item in value]


def _disagreement_with_scores(builder: ConversationBuilder) -> str | None:
    """The reason to drop a pair whose scores do not prefer its chosen answer, or None."""
    names = builder.mapping.get("scores")
    if not isinstance(names, list):
        return None
    scores = {name: look_up(builder.fields, name) for name in names}
    if len(scores) != 2 or any(score in (None, "") for score in scores.values()):
        return None
    chosen, rejected = (as_number(score, builder.where, name) for name, score in scores.items())
    if chosen > rejected:
        return None
    return "tied" if chosen == rejected else CONTRADICTED


def _has_field(item: Record, fields: Fields, name: str) -> bool:
    """Whether the item has the field, even as a null."""
    return normalize_name(name) in map(normalize_name, item) or look_up(fields, name) is not None


def _has_unmapped_prose(fields: Fields, mapping: ColumnMapping) -> bool:
    for name in detect.unmapped_fields(fields, mapping):
        value = fields[name]
        if isinstance(value, list | dict) or (isinstance(value, str) and " " in value.strip()):
            return True
    return False


def _missing_field(mapping: ColumnMapping, kind: ExampleKind) -> str:
    if kind == "preference":
        return "chosen"
    return "completion" if "prompt" in mapping else "prompt"
