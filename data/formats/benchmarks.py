"""Reading the benchmarks that `eval` scores by log-likelihood: LAMBADA and multiple choice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.sources import Source
from trueup.data.formats.labelled import LabelledReader, choice_index
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import as_text, fields_of, normalize_name
from trueup.data.io.records import ReadStats, read_records
from trueup.data.io.sources import Sources, files_of, name_of

# The layouts of LLM Foundry's benchmark files. They win over other fields, such as a "label" beside "gold".
_MULTIPLE_CHOICE = {"text": "query", "choices": "choices", "label": "gold"}
_WINOGRAD_SCHEMA = {"text": "continuation", "choices": "context_options", "label": "gold"}


@dataclass(frozen=True)
class Problem:
    options: list[tuple[str, str]]  # each is a context and its continuation
    right: int = 0  # the index of the right option


def read_problems(sources: Sources, read_file: Callable[[Path, Source], Iterator[Problem]]) -> list[Problem]:
    """The problems of all the sources. `read_file` is one of the two readers below."""
    problems = [problem for path, source in files_of(sources) for problem in read_file(path, source)]
    if not problems:
        raise UserError(f"{name_of(sources)} has no records. Give a file with some.")
    return problems


def read_lambada(path: Path, source: Source) -> Iterator[Problem]:
    """Read passages whose last word is to be predicted, as in LAMBADA."""

    def is_header(names: list[str]) -> bool:
        return "text" in map(normalize_name, names)

    def convert(record: Any, where: str) -> Problem:
        text = fields_of(record).get("text") if isinstance(record, dict) else record
        passage = text.rstrip() if isinstance(text, str) else ""
        context, _, word = passage.rpartition(" ")
        if not context:
            raise Malformed(where, "it needs a 'text' of two words or more")
        return Problem([(as_text(context, where, "text"), " " + as_text(word, where, "text"))])

    return read_records(path, source, ReadStats(), is_header, convert)


def read_multiple_choice(path: Path, source: Source) -> Iterator[Problem]:
    """Read multiple-choice problems, in any layout that `finetune` reads.

    A problem has one context and several continuations. A Winograd schema has several contexts and one.
    """
    stats = ReadStats()
    reader = LabelledReader(
        path, source, stats, labelled=True, preferred=(_MULTIPLE_CHOICE, _WINOGRAD_SCHEMA)
    )

    def convert(record: Any, where: str) -> Problem:
        parsed = reader.parse(record, where)
        if not parsed.choices:
            raise Malformed(
                where,
                f"it has no choices (found: {', '.join(fields_of(record))})",
                "Name their fields in columns.choices",
            )
        text = " ".join(parsed.texts)
        if parsed.mapping["choices"] == _WINOGRAD_SCHEMA["choices"]:
            options = [(context, text) for context in parsed.choices]
        else:
            options = [(text, continuation) for continuation in parsed.choices]
        if not all(continuation.strip() for _, continuation in options):
            raise Malformed(where, "a continuation is empty")
        options = [(context.rstrip(), " " + continuation.strip()) for context, continuation in options]
        return Problem(options, choice_index(parsed.label, len(options), where))

    return read_records(path, source, stats, reader.is_header, convert)
