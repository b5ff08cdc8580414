"""Texts with what is to be said of them: a label, the right choice, a translation or a summary."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.files import open_text
from trueup.configs.sources import Columns, Source
from trueup.data.formats.detect import Mapping, flow, names_given
from trueup.data.io.errors import Malformed, numbered_lines
from trueup.data.io.fields import as_number, as_text, fields_of, first_of, look_up, plain_name, shown
from trueup.data.io.records import ReadStats, read_records, refuse_other_formats
from trueup.data.io.sources import RECORD_FORMATS, Sources, files_of, suffix
from trueup.data.splits import unit_hash
from trueup.data.types import nothing_usable

_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
_TEXTS = (
    "sentence",
    "text",
    "review",
    "document",
    "query",
    "premise",
    "ctx",
    "question",
    "continuation",
    "문장",
)
_LABELS = (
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
_CHOICES = ("choices", "endings", "options", "context_options")
_TARGETS = {
    "source": "target",
    "src": "tgt",
    "원문": "번역문",
    "text": "summary",
    "article": "highlights",
    "question": "answer",
    "q": "a",
    "prompt": "completion",
    "input": "output",
}


@dataclass(frozen=True, slots=True)
class LabelledText:
    texts: tuple[str, ...]
    label: str = ""  # as the file has it; of a translation, the target
    choices: tuple[str, ...] = ()
    where: str = ""
    weight: float = 1.0


def split_hash_of_text(case: LabelledText) -> float:
    """The first text decides, so that a premise or a sentence is never on both sides of a split."""
    return unit_hash(case.texts[0])


def read_labelled_texts(sources: Sources, stats: ReadStats, *, labelled: bool) -> list[LabelledText]:
    """Texts with their labels, or else with their targets."""
    cases: list[LabelledText] = []
    files = iter(files_of(sources))
    for path, source in files:
        if labelled or source.columns or suffix(path) in RECORD_FORMATS:
            found = _from_records(path, source, stats, labelled)
        else:
            found = _from_lines((path, source), next(files, None), stats)
        for case in found:
            if all((*case.texts, *case.choices, case.label)):
                cases.append(case)
            else:
                stats.dropped["with an empty field"] += 1
    if not cases:
        raise nothing_usable(sources, stats.dropped, "Give a file with records.")
    return cases


def _from_lines(
    first: tuple[Path, Source], second: tuple[Path, Source] | None, stats: ReadStats
) -> Iterator[LabelledText]:
    # In a folder or a glob, the alphabet would decide the direction.
    if not second or any(path != Path(source.path) for path, source in (first, second)):
        raise UserError(
            f"{first[0]} is plain text. Name two such files, the source first: [train.en,train.de]. "
            "If its lines have both, divided by a tab, set columns={prompt: 1, answer: 2}."
        )

    def lines(path: Path, source: Source) -> list[str]:
        refuse_other_formats(path)
        with open_text(path, source.encoding) as file:
            stats.decoding(file)
            own = [line.strip() for _, line in numbered_lines(file, path)]
        while own and not own[-1]:
            own.pop()
        return own

    texts, targets = lines(*first), lines(*second)
    if len(texts) != len(targets):
        raise UserError(
            f"{first[0]} has {len(texts):,} lines and {second[0]} has {len(targets):,}. "
            "Each line of one must belong to the same line of the other."
        )
    stats.read += len(texts)
    stats.layouts["aligned lines"] += len(texts)
    for number, (text, target) in enumerate(zip(texts, targets, strict=True), start=1):
        yield LabelledText((text,), target, (), f"{first[0]}:{number}", first[1].weight)


def _from_records(path: Path, source: Source, stats: ReadStats, labelled: bool) -> Iterator[LabelledText]:
    roles = ("text", "label") if labelled else ("prompt", "answer")
    given = (source.columns or Columns()).model_dump(exclude_none=True)
    if foreign := given.keys() - {*roles, *["choices"] * labelled}:
        raise UserError(
            f"columns.{min(foreign)} has no use for {path}. Set columns.{' and columns.'.join(roles)}."
        )

    @functools.lru_cache(maxsize=64)
    def layout(names: tuple[str, ...]) -> tuple[Mapping, str] | None:
        mapping = _recognise(names, labelled) | given
        return (mapping, flow(mapping)) if set(roles) <= mapping.keys() else None

    def is_header(names: list[str]) -> bool:
        plain = tuple(map(plain_name, names))
        return bool(layout(plain)) and all(plain_name(name) in plain for name in names_given(source.columns))

    def convert(record: Any, where: str) -> LabelledText:
        fields = fields_of(record) if isinstance(record, dict) else {}
        if not (found := layout(tuple(plain_name(str(name)) for name in record) if fields else ())):
            raise Malformed(
                where,
                f"trueup cannot tell which fields are the {' and the '.join(roles)} "
                f"(found: {', '.join(map(shown, fields)) or 'plain text'})",
                f"Name them, as in columns={{{roles[0]}: NAME, {roles[1]}: NAME}}. "
                "Without a header, number them from 1",
            )
        mapping, described = found
        stats.layouts[described] += 1

        def texts(role: str) -> tuple[str, ...]:
            names = mapping.get(role, [])
            values: list[str] = []
            for name in [names] if isinstance(names, str) else names:
                if (value := look_up(fields, name)) is None:
                    raise Malformed(where, f"no '{name}' field (found: {', '.join(fields)})")
                listed = value if role == "choices" and isinstance(value, list) else [value]
                values += [as_text(own, where, name).strip() for own in listed]
            return tuple(values)

        own, (label,), choices = texts(roles[0]), texts(roles[1]), texts("choices")
        if "choices" in mapping and len(choices) < 2:
            raise Malformed(where, "it needs two choices or more, as a list or in a field each")
        if choices and label and as_number(label, where, "label") not in range(len(choices)):
            raise Malformed(
                where, f"the label must be an index from 0 to {len(choices) - 1}, not {shown(label)}"
            )
        return LabelledText(
            own if labelled and not choices else (" ".join(own),), label, choices, where, source.weight
        )

    return read_records(path, source, stats, is_header, convert)


def _recognise(names: tuple[str, ...], labelled: bool) -> Mapping:
    if not labelled:
        known = ({"prompt": text, "answer": own} for text, own in _TARGETS.items() if {text, own} <= {*names})
        return next(known, {})
    numbered = [name for name in names if re.fullmatch(r"(choice|option|ending)_?\d", name)]
    found = {
        "text": next((list(pair) for pair in _PAIRS if {*pair} <= {*names}), None) or first_of(_TEXTS, names),
        "choices": first_of(_CHOICES, names) or sorted(numbered),
        "label": first_of(_LABELS, names),
    }
    if found["choices"] and found["text"] == "premise" and "question" in names:  # SuperGLUE's COPA
        found["text"] = ["premise", "question"]
    return {role: name for role, name in found.items() if name}
