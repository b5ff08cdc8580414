"""Errors that are not caused by a wrong setting, such as a full disk.

After any other `UserError`, the runner undoes the settings that the failed command gave.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from trueup.configs.errors import UserError

# The libraries that write models and tokenizers raise their own error types, so a full disk is recognised
# by the operating system's words in the message.
_DISK_FULL_MESSAGES = (
    "No space left",
    "not enough space",
    "uota exceeded",  # "Quota" or "quota", depending on the system.
    "File too large",
    "No usable temporary directory",
)


class Setback(UserError):
    """A transient failure. The same settings may work next time, so the run folder keeps them."""


class ScorerFailure(UserError):
    """A scorer raised or did not reply. It counts as transient once its stage has written a checkpoint."""


@contextmanager
def reporting_full_disk(place: object, reassurance: str = "") -> Iterator[None]:
    """Turn any library's error about a full disk into one message.

    Args:
        place: What was being written, or where. It follows the words "no room left to write".
        reassurance: A sentence that says what has not been lost.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not any(message in str(error) for message in _DISK_FULL_MESSAGES):
            raise
        sentences = [
            f"There is no room left to write {place}.",
            reassurance,
            "Make room, for example with 'trueup clean', and run the same command again.",
        ]
        raise Setback(" ".join(filter(None, sentences))) from None
