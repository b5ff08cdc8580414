"""Reading texts with their labels, choices or targets, for `finetune`, `translate` and `eval`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.files import open_text
from trueup.configs.sources import Columns, Source
from trueup.data.formats.detect import fields_named_by_user, inline_yaml
from trueup.data.formats.layouts import ColumnMapping
from trueup.data.io.errors import Malformed, numbered_lines
from trueup.data.io.fields import (
    Fields,
    as_list,
    as_number,
    as_text,
    excerpt,
    fields_of,
    first_of,
    normalize_name,
    require,
)
from trueup.data.io.records import ReadStats, read_records, refuse_other_formats
from trueup.data.io.sources import RECORD_FORMATS, Sources, files_of, suffix
from trueup.data.splits import unit_hash
from trueup.data.types import nothing_usable

# In each of these tables, the first row that a record has wins.
_TEXT_PAIR_FIELDS = (
    ("sentence1", "sentence2"),  # GLUE's RTE, MRPC and STS-B
    ("sentence_1", "sentence_2"),
    ("premise", "hypothesis"),  # SNLI and MNLI
    ("question1", "question2"),  # QQP
    ("question", "sentence"),  # QNLI
    ("text1", "text2"),
    ("text_a", "text_b"),
)
_TEXT_FIELDS = (
    "sentence",  # SST-2 and CoLA
    "text",
    "review",
    "document",  # NSMC
    "query",
    "premise",  # COPA
    "ctx",  # HellaSwag
    "question",
    "continuation",  # Winograd schemas
    "문장",
)
_LABEL_FIELDS = (
    "gold_label",
    "label",
    "gold",
    "sentiment",
    "class",
    "category",
    "score",
    "similarity_score",
    "레이블",
)
_CHOICE_LIST_FIELDS = ("choices", "endings", "options", "context_options")
_NUMBERED_CHOICE_FIELD = re.compile(r"(choice|option|ending)_?\d")
_SOURCE_AND_TARGET_FIELDS = (
    ("source", "target"),
    ("src", "tgt"),
    ("원문", "번역문"),
    ("text", "summary"),
    ("article", "highlights"),  # CNN/Daily Mail
    ("question", "answer"),
    ("q", "a"),
    ("prompt", "completion"),
    ("input", "output"),
)


@dataclass(frozen=True, slots=True)
class LabelledText:
    texts: tuple[str, ...]
    label: str = ""  # as the file spells it; for a translation or a summary, this is the target text
    choices: tuple[str, ...] = ()
    where: str = ""
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class LabelledRecord:
    """What `LabelledReader` finds in one record. Only the label is trimmed."""

    mapping: ColumnMapping
    texts: list[str]
    label: str
    choices: list[str]


class LabelledReader:
    """Finds the texts, the label and any choices in each record of one file.

    With `labelled` false, it finds a source text and its target instead. A record that has all the fields of
    one of the `preferred` mappings is read by that one, and any other by the known field names.
    """

    def __init__(
        self,
        path: Path,
        source: Source,
        stats: ReadStats,
        *,
        labelled: bool,
        preferred: Sequence[ColumnMapping] = (),
    ) -> None:
        self._stats = stats
        self._labelled = labelled
        self._preferred = preferred
        self._text_key = "text" if labelled else "prompt"
        self._label_key = "label" if labelled else "answer"
        self._columns = source.columns or Columns()
        self._given = self._columns.model_dump(exclude_none=True)
        self._layouts: dict[tuple[str, ...], tuple[ColumnMapping, str] | None] = {}
        allowed_keys = {"text", "label", "choices"} if labelled else {"prompt", "answer"}
        useless_keys = self._given.keys() - allowed_keys
        if useless_keys:
            raise UserError(
                f"columns.{min(useless_keys)} has no use for {path}. "
                f"Set columns.{self._text_key} and columns.{self._label_key}."
            )

    def is_header(self, names: list[str]) -> bool:
        normalized = tuple(map(normalize_name, names))
        has_named_fields = all(
            normalize_name(name) in normalized for name in fields_named_by_user(self._columns)
        )
        return has_named_fields and self._layout(normalized) is not None

    def parse(self, record: Any, where: str) -> LabelledRecord:
        fields = fields_of(record)
        # A field that is null still counts for the layout, so that the error can name it.
        names = tuple(normalize_name(str(name)) for name in record) if fields else ()
        layout = self._layout(names)
        if not layout:
            raise Malformed(
                where,
                f"trueup cannot tell which fields are the {self._text_key} and the {self._label_key} "
                f"(found: {', '.join(map(excerpt, fields)) or 'plain text'})",
                f"Name them, as in columns={{{self._text_key}: NAME, {self._label_key}: NAME}}. "
                "Without a header, number them from 1",
            )
        mapping, description = layout
        self._stats.layouts[description] += 1

        texts = _texts_under(self._text_key, mapping, fields, where)
        label = _texts_under(self._label_key, mapping, fields, where)[0].strip()
        choices = _texts_under("choices", mapping, fields, where)
        if "choices" in mapping and len(choices) < 2:
            raise Malformed(where, "it needs two choices or more, as a list or in a field each")
        if choices and label:
            choice_index(label, len(choices), where)
        return LabelledRecord(mapping, texts, label, choices)

    def _layout(self, names: tuple[str, ...]) -> tuple[ColumnMapping, str] | None:
        """The mapping for records with these fields and its description, or None if it is incomplete."""
        if names not in self._layouts:
            mapping = self._detect(names) | self._given
            is_complete = self._text_key in mapping and self._label_key in mapping
            self._layouts[names] = (mapping, inline_yaml(mapping)) if is_complete else None
        return self._layouts[names]

    def _detect(self, names: tuple[str, ...]) -> ColumnMapping:
        for mapping in self._preferred:
            if all(name in names for name in mapping.values()):
                return mapping
        return _detect_labelled(names) if self._labelled else _detect_source_and_target(names)


def choice_index(label: str, choice_count: int, where: str) -> int:
    """The index of the right choice. Raises `Malformed` if the label is not such an index."""
    index = as_number(label, where, "label")
    if index not in range(choice_count):
        raise Malformed(
            where, f"the label must be an index from 0 to {choice_count - 1}, not {excerpt(label)}"
        )
    return int(index)


def labelled_split_hash(example: LabelledText) -> float:
    """The first text decides the split, so that a premise or a sentence is never on both sides of it."""
    return unit_hash(example.texts[0])


def read_labelled_texts(sources: Sources, stats: ReadStats, *, labelled: bool) -> list[LabelledText]:
    """Texts with their labels or, if `labelled` is false, with their target texts."""
    examples: list[LabelledText] = []
    files = iter(files_of(sources))
    for path, source in files:
        if labelled or source.columns or suffix(path) in RECORD_FORMATS:
            file_examples = _from_records(path, source, stats, labelled)
        else:
            file_examples = _from_aligned_lines((path, source), next(files, None), stats)
        for example in file_examples:
            if all((*example.texts, *example.choices, example.label)):
                examples.append(example)
            else:
                stats.dropped["with an empty field"] += 1
    if not examples:
        raise nothing_usable(sources, stats.dropped, "Give a file with records.")
    return examples


def _from_records(path: Path, source: Source, stats: ReadStats, labelled: bool) -> Iterator[LabelledText]:
    reader = LabelledReader(path, source, stats, labelled=labelled)

    def convert(record: Any, where: str) -> LabelledText:
        parsed = reader.parse(record, where)
        texts = tuple(text.strip() for text in parsed.texts)
        choices = tuple(choice.strip() for choice in parsed.choices)
        if choices or not labelled:  # Only entailment and similarity keep two texts apart.
            texts = (" ".join(texts),)
        return LabelledText(texts, parsed.label, choices, where, source.weight)

    return read_records(path, source, stats, reader.is_header, convert)


def _from_aligned_lines(
    first: tuple[Path, Source], second: tuple[Path, Source] | None, stats: ReadStats
) -> Iterator[LabelledText]:
    """Read a parallel corpus: two text files whose lines belong together."""
    text_path, text_source = first
    # Both files must be named directly. In a folder or a glob, the alphabet would decide the direction.
    if not second or any(path != Path(source.path) for path, source in (first, second)):
        raise UserError(
            f"{text_path} is plain text. Name two such files, the source first: [train.en,train.de]. "
            "If its lines have both, divided by a tab, set columns={prompt: 1, answer: 2}."
        )
    target_path, target_source = second
    texts = _read_lines(text_path, text_source, stats)
    targets = _read_lines(target_path, target_source, stats)
    if len(texts) != len(targets):
        raise UserError(
            f"{text_path} has {len(texts):,} lines and {target_path} has {len(targets):,}. "
            "Each line of one must belong to the same line of the other."
        )
    stats.read += len(texts)
    stats.layouts["aligned lines"] += len(texts)
    for number, (text, target) in enumerate(zip(texts, targets, strict=True), start=1):
        yield LabelledText((text,), target, where=f"{text_path}:{number}", weight=text_source.weight)


def _read_lines(path: Path, source: Source, stats: ReadStats) -> list[str]:
    """The file's trimmed lines, without the empty ones at its end."""
    refuse_other_formats(path)
    with open_text(path, source.encoding) as file:
        stats.count_encoding(file)
        lines = [line.strip() for _, line in numbered_lines(file, path)]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _texts_under(key: str, mapping: ColumnMapping, fields: Fields, where: str) -> list[str]:
    texts: list[str] = []
    for name in as_list(mapping.get(key, [])):
        value = require(fields, name, where)
        values = as_list(value) if key == "choices" else [value]
        texts += [as_text(item, where, name) for item in values]
    return texts


def _detect_labelled(names: tuple[str, ...]) -> ColumnMapping:
    text = _first_pair(_TEXT_PAIR_FIELDS, names) or first_of(_TEXT_FIELDS, names)
    numbered_choices = sorted(filter(_NUMBERED_CHOICE_FIELD.fullmatch, names))
    choices = first_of(_CHOICE_LIST_FIELDS, names) or numbered_choices
    if choices and text == "premise" and "question" in names:  # SuperGLUE's COPA
        text = ["premise", "question"]
    mapping = {"text": text, "choices": choices, "label": first_of(_LABEL_FIELDS, names)}
    return {key: field_names for key, field_names in mapping.items() if field_names}


def _detect_source_and_target(names: tuple[str, ...]) -> ColumnMapping:
    pair = _first_pair(_SOURCE_AND_TARGET_FIELDS, names)
    return {"prompt": pair[0], "answer": pair[1]} if pair else {}


def _first_pair(pairs: Sequence[tuple[str, str]], names: tuple[str, ...]) -> list[str] | None:
    for first, second in pairs:
        if first in names and second in names:
            return [first, second]
    return None
