"""Opening a user's text file, in any encoding and with any compression."""

import codecs
import re
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

lazy import chardet

from trueup.configs.errors import UserError

# How to open a file, by the last suffix of its name.
COMPRESSIONS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".zst": zstd.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
# The encoding is detected from this many first bytes.
DETECTED_BYTES = 4 << 20
# Most of chardet's wrong guesses on files of a few words have 0.06 or less. Its own threshold of 0.2 would
# refuse ordinary files: 24 kB of JSON Lines in Windows-1252, rightly guessed, had 0.07.
MIN_CONFIDENCE = 0.065

_CONTEXT_BYTES = 16 << 10
_CHUNK_CHARACTERS = 1 << 20
# Recipes are opened here too, and they have no encoding key.
_ADVICE = "Save it as UTF-8 or, if it is a data file, name its encoding with the encoding key."
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as the surrogateescape error handler decodes one


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """The file as text, compressed or not. Its `encoding` attribute says how it is being decoded."""
    try:
        encoding = (encoding or _detect_encoding(path)).lower()
        codec = "utf-8-sig" if encoding in ("utf-8", "utf8") else encoding  # which drops a byte order mark
        try:
            with _open(path, "rt", encoding=codec) as file:
                yield file
        except UnicodeError:
            raise UserError(f"{_describe_first_bad_byte(path, encoding)}. {_ADVICE}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        # The system's errors have a number, and those of gzip and bz2 have none.
        if path.suffix.lower() in COMPRESSIONS and not getattr(error, "errno", None):
            raise UserError(
                f"{path} is damaged, cut short, or not a {path.suffix.lower()} file ({error}). "
                "Download or compress it again."
            ) from None
        raise UserError(f"Cannot read {path}: {error}. Check the path and the file.") from None


def _open(path: Path, mode: str, **options: str) -> Any:
    opener = COMPRESSIONS.get(path.suffix.lower(), open)
    return opener(path, mode, **options)


def _detect_encoding(path: Path) -> str:
    """UTF-8 if the file starts as that, and otherwise the encoding that chardet is sure of."""
    with _open(path, "rb") as file:
        head = file.read(DETECTED_BYTES)
    first_bad = _first_undecodable(head, "utf-8")
    if first_bad is None:
        return "utf-8"
    # chardet weighs only the first 256 kB that it is given, which must hold the byte in question.
    sample = head[max(first_bad - _CONTEXT_BYTES, 0) :]
    # It is sure of Latin-1 for English with a few Korean rows, although Latin-1 almost never has all of its
    # bytes outside ASCII in pairs, as EUC-KR does.
    is_double_byte = _first_undecodable(head, "euc-kr") is None
    if is_double_byte:
        sample = b"".join(line for line in head.splitlines(keepends=True) if not line.isascii())

    detection = chardet.detect(
        sample,
        max_bytes=DETECTED_BYTES,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=["iso8859-15"],  # it ties with Windows-1252, and would turn its ½ into œ
    )
    guess = detection["encoding"]
    is_utf16_or_32 = guess is not None and guess.startswith(("utf-16", "utf-32"))
    if head.startswith(codecs.BOM_UTF8) or (not is_utf16_or_32 and _is_mostly_utf8(path)):
        raise UserError(
            f"{_describe_first_bad_byte(path, 'utf-8')}, though much of the file reads as UTF-8. "
            "Fix that line. If it is a data file with another encoding throughout "
            f"(the best guess is {guess or 'none'}), name that with the encoding key."
        )
    if guess is None:
        raise UserError(f"{path} does not look like text. {_ADVICE}")
    is_implausible = is_double_byte and detection["language"] not in ("ko", "zh", "ja")
    if detection["confidence"] < MIN_CONFIDENCE or is_implausible:
        raise UserError(
            f"{_describe_first_bad_byte(path, 'utf-8')}, and the file's encoding is unclear: "
            f"the best guess is {guess}, with a confidence of {detection['confidence']:.0%}. {_ADVICE}"
        )
    return guess


def _chunks(file: IO[str]) -> Iterator[str]:
    return iter(lambda: file.read(_CHUNK_CHARACTERS), "")


def _first_undecodable(head: bytes, encoding: str) -> int | None:
    """The offset of the first byte that is not valid in the encoding, or None if there is none."""
    try:
        decoder = codecs.getincrementaldecoder(encoding)()
        decoder.decode(head, final=len(head) < DETECTED_BYTES)
    except UnicodeDecodeError as error:
        return error.start
    return None


def _is_mostly_utf8(path: Path) -> bool:
    """Whether at least half of the bytes outside ASCII form UTF-8 characters.

    The confidence cannot tell: one stray byte rules UTF-8 out for chardet, which then rates English as
    Windows-1252 at 0.6, and every curly quote would be garbled.
    """
    valid = 0
    stray = 0
    with _open(path, "rt", encoding="utf-8", errors="surrogateescape") as file:
        for text in _chunks(file):
            decoded = len(text.encode("utf-8", "ignore"))
            valid += decoded - len(text.encode("ascii", "ignore"))
            stray += len(text.encode("utf-8", "surrogateescape")) - decoded
            if stray >= 1000:
                break  # So many are no accident, and the rest of a large file need not be read.
    return valid >= stray


def _describe_first_bad_byte(path: Path, encoding: str) -> str:
    """Say where the file stops being text in `encoding`. The decoder's own error has no line number."""
    line = 1
    try:
        with _open(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            for text in _chunks(file):
                stray = _STRAY_BYTE.search(text)
                if stray:
                    line += text.count("\n", 0, stray.start())
                    byte = ord(stray[0]) - 0xDC00
                    return f"{path}:{line}: the byte 0x{byte:02X} is not {encoding} text"
                line += text.count("\n")
    except UnicodeError:
        pass  # in UTF-16 a bad byte can be below 0x80, which surrogateescape does not take
    return f"{path} is not {encoding} text throughout"
