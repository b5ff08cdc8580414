"""Files to records and documents, each with its place in the file."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trueup.configs.errors import UserError

END_OF_TEXT = "<|endoftext|>"
# Text without end-of-text markers is cut at the first blank line after this many characters.
DOCUMENT_CHARACTERS = 2000

_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def suffix(path: Path) -> str:
    """The extension that tells the format, whatever its case and whether or not it is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Check the path and the file.") from None


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value of a JSON array or of JSON Lines, or each line of a .txt file, with its `file:line`."""
    with open_text(path) as file:
        text = file.read()
    if suffix(path) == ".txt" and not text.lstrip().startswith('{"'):
        lines = enumerate(text.split("\n"), start=1)
        yield from ((f"{path}:{number}", line.strip()) for number, line in lines if line.strip())
        return

    def skip_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    decoder = json.JSONDecoder()
    position = skip_space(0)
    in_array = text.startswith("[", position)
    position = skip_space(position + in_array)
    line, counted = 1, 0
    while position < len(text) and not (in_array and text[position] == "]"):
        line, counted = line + text.count("\n", counted, position), position
        try:
            record, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}:{line}: this record is not valid JSON ({error}). "
                "Fix or remove it. The file must be a JSON array or hold one JSON object per line."
            ) from None
        yield f"{path}:{line}", record
        position = skip_space(end)
        position = skip_space(position + text.startswith(",", position))
    if in_array and text[position:].strip() != "]":
        raise UserError(f"{path}:{line}: the JSON array does not end with the file. Is the file whole?")


def checked_text(value: Any, where: str, field: str) -> str:
    """A field's text, without the end-of-text marker that some files put at its end."""
    if not isinstance(value, str):
        shown = json.dumps(value, ensure_ascii=False)[:40]
        raise UserError(f"{where}: '{field}' must be text, not {shown}. Fix or remove the record.")
    if _SURROGATE.search(value):
        raise UserError(f"{where}: '{field}' holds half of a \\u surrogate pair. Fix or remove the record.")
    return value.rstrip().removesuffix(END_OF_TEXT) if value.rstrip().endswith(END_OF_TEXT) else value


def read_documents(path: Path) -> Iterator[str]:
    """The documents of a corpus: plain text, or JSON records with a `text` field."""
    documents = _json_documents(path) if suffix(path) in (".json", ".jsonl") else _plain_documents(path)
    found = False
    for document in filter(None, map(str.strip, documents)):
        found = True
        yield document
    if not found:
        raise UserError(f"{path} holds no text. Give a file with something to learn from.")


def _json_documents(path: Path) -> Iterator[str]:
    for where, record in read_records(path):
        if isinstance(record, dict):
            fields = {key.lower(): value for key, value in record.items()}
            if "text" not in fields:
                raise UserError(
                    f"{where}: no 'text' field (found: {', '.join(record)}). "
                    "Pretraining reads plain text, or records with a 'text'."
                )
            record = fields["text"]
        yield from checked_text(record, where, "text").split(END_OF_TEXT)


def _plain_documents(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        head = file.read(1 << 20)
        if "\0" in head:
            raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
        marked = END_OF_TEXT in head.rstrip().removesuffix(END_OF_TEXT)
        file.seek(0)
        lines: list[str] = []
        size = 0
        for line in file:
            *ended, rest = line.split(END_OF_TEXT)
            for piece in ended:
                yield "".join(lines) + piece
                lines, size = [], 0
            lines.append(rest)
            size += len(rest)
            if not marked and size >= DOCUMENT_CHARACTERS * (1 if rest.isspace() else 2):
                yield "".join(lines)
                lines, size = [], 0
        yield "".join(lines)
