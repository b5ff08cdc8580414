"""Reading a corpus file as documents. No training sequence spans two documents."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trueup.configs.errors import UserError
from trueup.configs.files import open_text
from trueup.configs.sources import Source
from trueup.data.formats.detect import inline_yaml
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import (
    END_OF_TEXT,
    as_list,
    as_text,
    excerpt,
    expand_items,
    fields_of,
    look_up,
    normalize_name,
)
from trueup.data.io.records import ReadStats, read_records, refuse_other_formats, starts_as_json
from trueup.data.io.sources import RECORD_FORMATS, Sources, files_of, suffix

# Text without end-of-text markers is cut at the first blank line after this many characters.
TARGET_CHARACTERS = 2000
# Any document is cut here, because a tokenizer needs a few hundred bytes of memory for each character.
MAX_CHARACTERS = 100_000


def read_documents(sources: Sources, stats: ReadStats | None = None) -> Iterator[tuple[str, float]]:
    """Each document, with the weight of its source."""
    stats = stats or ReadStats()
    for path, source in files_of(sources):
        read_texts = _texts_of_records if holds_records(path, source) else _texts_of_plain_file
        for text in read_texts(path, source, stats):
            for piece in _cut_to_max_length(text):
                document = piece.strip()
                if document:
                    yield document, source.weight


def holds_records(path: Path, source: Source) -> bool:
    """Whether the file has records with fields, rather than plain text."""
    refuse_other_formats(path)
    if suffix(path) in RECORD_FORMATS:
        return True
    with open_text(path, source.encoding) as file:
        return starts_as_json(file.read(4096))


def _texts_of_records(path: Path, source: Source, stats: ReadStats) -> Iterator[str]:
    wanted = (source.columns and source.columns.text) or "text"
    names = as_list(wanted)
    layout = inline_yaml({"text": wanted})

    def text_of(record: dict[str, Any], where: str) -> str:
        fields = fields_of(record)
        values = [look_up(fields, name) for name in names]
        if values[-1] is None:  # Earlier fields, such as a title, are optional.
            longest = max(fields, key=lambda name: len(str(fields[name])), default="FIELD")
            mapping = shlex.quote(inline_yaml({"text": longest}))
            advice = f"Name the right field, as in columns={mapping}, or fix the record"
            raise Malformed(
                where, f"no '{names[-1]}' field (found: {', '.join(fields) or 'nothing'})", advice
            )
        present = [(name, value) for name, value in zip(names, values, strict=True) if value is not None]
        return "\n\n".join(as_text(value, where, name) for name, value in present)

    def convert(record: Any, where: str) -> list[str]:
        stats.layouts[layout] += 1
        if isinstance(record, str):
            return [as_text(record, where, "text")]
        if not isinstance(record, dict):
            raise Malformed(where, f"the record is {excerpt(record)}, not text or an object with fields")
        return [text_of(item, where) for item in expand_items(record, source.columns, where)]

    def is_header(header: list[str]) -> bool:
        return set(map(normalize_name, names)) <= set(map(normalize_name, header))

    for texts in read_records(path, source, stats, is_header, convert):
        for text in texts:
            stats.dropped["without text"] += not text.strip()
            yield from text.split(END_OF_TEXT)


def _texts_of_plain_file(path: Path, source: Source, stats: ReadStats) -> Iterator[str]:
    with open_text(path, source.encoding) as file:
        stats.count_encoding(file)
        head = file.read(1 << 20)
        if head.count("\0") > max(len(head) // 1000, 2):
            raise UserError(f"{path} does not look like text. If it is, set the encoding key.")
        has_markers = END_OF_TEXT in head.rstrip().removesuffix(END_OF_TEXT)
        is_markdown = suffix(path) in (".md", ".markdown")
        layout = f"text, divided at {END_OF_TEXT if has_markers else 'blank lines'}"
        file.seek(0)
        for text in _divide(file, has_markers=has_markers, is_markdown=is_markdown):
            has_text = bool(text.strip())
            stats.read += has_text
            stats.layouts[layout] += has_text
            yield text


def _divide(file: IO[str], *, has_markers: bool, is_markdown: bool) -> Iterator[str]:
    """Divide text at its end-of-text markers or, if it has none, into pieces of about the target length.

    Markdown is not divided inside a code block or right after a heading.
    """
    lines: list[str] = []
    size = 0
    in_code_block = False
    after_heading = False
    for line in _bounded_lines(file):
        if is_markdown and line.lstrip().startswith(("```", "~~~")):
            in_code_block = not in_code_block
        if is_markdown and not line.isspace():
            after_heading = line.startswith("#")
        *document_ends, rest = line.split(END_OF_TEXT)
        for document_end in document_ends:
            yield "".join(lines) + document_end
            lines = []
            size = 0
        lines.append(rest)
        size += len(rest)
        may_divide = not (has_markers or in_code_block or after_heading)
        # Text that has no blank lines is divided at any line, once it is twice as long.
        long_enough = size >= (TARGET_CHARACTERS if rest.isspace() else 2 * TARGET_CHARACTERS)
        if (may_divide and long_enough) or size >= MAX_CHARACTERS:
            yield "".join(lines)
            lines = []
            size = 0
    yield "".join(lines)


def _bounded_lines(file: IO[str]) -> Iterator[str]:
    """The file's lines. A very long one comes in pieces, which do not end inside a word or a marker."""
    for line in iter(lambda: file.readline(MAX_CHARACTERS), ""):
        while len(line) < 2 * MAX_CHARACTERS and not line[-1].isspace():
            character = file.read(1)
            if not character:
                break
            line += character
        yield line


def _cut_to_max_length(text: str) -> Iterator[str]:
    """Cut a very long text into pieces of one to two times `MAX_CHARACTERS`."""
    start = 0
    while len(text) - start > 2 * MAX_CHARACTERS:
        end = _best_cut(text, start + MAX_CHARACTERS, start + 2 * MAX_CHARACTERS)
        yield text[start:end]
        start = end
    yield text[start:]


def _best_cut(text: str, earliest: int, latest: int) -> int:
    for gap in ("\n\n", "\n", " "):
        position = text.find(gap, earliest, latest)
        if position >= 0:
            return position
    return earliest
