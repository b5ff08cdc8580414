"""Failures that come from circumstances and not from a setting, such as a full disk."""

from collections.abc import Iterator
from contextlib import contextmanager

from trueup.configs.errors import UserError

# The libraries that write models and tokenizers raise their own errors, with the system's words in them.
_DISK_FULL = (
    "No space left",
    "not enough space",
    "uota exceeded",
    "File too large",
    "No usable temporary directory",
)


class Setback(UserError):
    """The same settings may work next time, so the run folder keeps them."""


class ScorerFailure(UserError):
    """A scorer broke down. Once its stage has a checkpoint, that is not taken for a mistyped setting."""


@contextmanager
def reporting_full_disk(place: object, reassurance: str = "") -> Iterator[None]:
    """Turn a full disk into a message. `place` says what was being written, or where."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not any(cause in str(error) for cause in _DISK_FULL):
            raise
        sentences = [
            f"There is no room left to write {place}.",
            reassurance,
            "Make room, with 'trueup clean' for one, and run the same command again.",
        ]
        raise Setback(" ".join(filter(None, sentences))) from None
