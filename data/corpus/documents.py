"""A corpus file as documents: the stretches of text that no training sequence leaves."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trueup.configs.errors import UserError
from trueup.configs.files import open_text
from trueup.configs.sources import Source
from trueup.data.formats.detect import flow
from trueup.data.formats.parse import each_item
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import END_OF_TEXT, as_text, fields_of, look_up, plain_name, shown
from trueup.data.io.records import ReadStats, read_records, refuse_other_formats, starts_as_json
from trueup.data.io.sources import RECORD_FORMATS, Sources, files_of, suffix

# Text without end-of-text markers is cut at the first blank line after this many characters.
USUAL_CHARACTERS = 2000
# Any document is cut here, because a tokenizer needs a few hundred bytes of memory for each character.
MAX_CHARACTERS = 100_000


def read_documents(sources: Sources, stats: ReadStats | None = None) -> Iterator[tuple[str, float]]:
    """Each document, with the weight of its source."""
    stats = stats or ReadStats()
    for path, source in files_of(sources):
        texts = _fields(path, source, stats) if holds_records(path, source) else _plain(path, source, stats)
        for text in texts:
            for document in filter(None, map(str.strip, _pieces(text))):
                yield document, source.weight


def holds_records(path: Path, source: Source) -> bool:
    refuse_other_formats(path)
    if suffix(path) in RECORD_FORMATS:
        return True
    with open_text(path, source.encoding) as file:
        return starts_as_json(file.read(4096))


def _fields(path: Path, source: Source, stats: ReadStats) -> Iterator[str]:
    wanted = (source.columns and source.columns.text) or "text"
    names = wanted if isinstance(wanted, list) else [wanted]
    layout = flow({"text": wanted})

    def text_of(record: dict[str, Any], where: str) -> str:
        fields = fields_of(record)
        values = [look_up(fields, name) for name in names]
        if values[-1] is None:
            longest = max(fields, key=lambda name: len(str(fields[name])), default="FIELD")
            mapping = shlex.quote(flow({"text": longest}))
            advice = f"Name the right field, as in columns={mapping}, or fix the record"
            raise Malformed(
                where, f"no '{names[-1]}' field (found: {', '.join(fields) or 'nothing'})", advice
            )
        return "\n\n".join(
            as_text(v, where, name) for name, v in zip(names, values, strict=True) if v is not None
        )

    def convert(record: Any, where: str) -> list[str]:
        stats.layouts[layout] += 1
        if isinstance(record, str):
            return [as_text(record, where, "text")]
        if not isinstance(record, dict):
            raise Malformed(where, f"the record is {shown(record)}, not text or an object with fields")
        return [text_of(item, where) for item in each_item(record, source.columns, where)]

    def is_header(header: list[str]) -> bool:
        return set(map(plain_name, names)) <= set(map(plain_name, header))

    for texts in read_records(path, source, stats, is_header, convert):
        for text in texts:
            stats.dropped["without text"] += not text.strip()
            yield from text.split(END_OF_TEXT)


def _plain(path: Path, source: Source, stats: ReadStats) -> Iterator[str]:
    with open_text(path, source.encoding) as file:
        stats.decoding(file)
        head = file.read(1 << 20)
        if head.count("\0") > max(len(head) // 1000, 2):
            raise UserError(f"{path} does not look like text. If it is, set the encoding key.")
        marked = END_OF_TEXT in head.rstrip().removesuffix(END_OF_TEXT)
        layout = f"text, divided at {END_OF_TEXT if marked else 'blank lines'}"
        file.seek(0)
        for text in _divide(file, marked, markdown=suffix(path) in (".md", ".markdown")):
            stats.read += bool(text.strip())
            stats.layouts[layout] += bool(text.strip())
            yield text


def _divide(file: IO[str], marked: bool, markdown: bool) -> Iterator[str]:
    lines: list[str] = []
    size, fenced, heading = 0, False, False
    while line := file.readline(MAX_CHARACTERS):
        while len(line) < 2 * MAX_CHARACTERS and not line[-1].isspace() and (more := file.read(1)):
            line += more  # an endless line is read in pieces, which must not end inside a word or a marker
        if markdown:
            fenced ^= line.lstrip().startswith(("```", "~~~"))
            heading = heading if line.isspace() else line.startswith("#")
        *ended, rest = line.split(END_OF_TEXT)
        for piece in ended:
            yield "".join(lines) + piece
            lines, size = [], 0
        lines.append(rest)
        size += len(rest)
        usual = not (marked or fenced or heading) and size >= USUAL_CHARACTERS * (1 if rest.isspace() else 2)
        if usual or size >= MAX_CHARACTERS:
            yield "".join(lines)
            lines, size = [], 0
    yield "".join(lines)


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > 2 * MAX_CHARACTERS:
        near = (start + MAX_CHARACTERS, start + 2 * MAX_CHARACTERS)
        end = next((at for gap in ("\n\n", "\n", " ") if (at := text.find(gap, *near)) > 0), near[0])
        yield text[start:end]
        start = end
    yield text[start:]
