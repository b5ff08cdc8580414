"""Reward functions: scorers that are a user's Python function, named as `file.py:function`."""

import copy
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Never

from trueup.configs.errors import UserError
from trueup.configs.scorers import parse_scorer
from trueup.data.types import Conversation, Record
from trueup.stages.engine.runtime.setbacks import ScorerFailure
from trueup.stages.engine.scorers.conventions import Signature, call_reward_function
from trueup.stages.engine.scorers.imports import ScorerCode, read_code
from trueup.stages.engine.scorers.isolation import ScorerImporter

# The files that have been run, by path. A file may load a model, so it runs once however many stages name
# it. It runs again only after it, or a local module that it imports, has changed.
_loaded_files: dict[Path, tuple[ScorerImporter, ModuleType]] = {}


class _MissingColumn(UserError, KeyError):
    """A message for the user, which a function that expects the KeyError can still catch."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class _NoRecord(dict[str, Any]):
    """The empty record of a prompt that was typed in. Asking it for a column says why there is none."""

    def __init__(self, function_name: str) -> None:
        self._function_name = function_name

    def __missing__(self, column: str) -> Never:
        raise _MissingColumn(
            f"{self._function_name} reads the column '{column}', but these prompts come from no file and so "
            "have no columns. Use a scorer that needs only the conversation."
        )


@dataclass(frozen=True)
class RewardFunction:
    """A user's function, called on copies of its arguments and with its result checked."""

    name: str
    function: Callable[..., Any]
    importer: ScorerImporter

    @property
    def takes_record(self) -> bool:
        """Whether the function is given the record that each prompt came from, or that record's columns."""
        signature = Signature.of(self.function)
        return signature.convention != "trueup" or signature.names_a_column

    @property
    def checks_answers(self) -> bool:
        return Signature.of(self.function).names_a_column

    def __call__(
        self,
        conversations: list[Conversation],
        records: list[Record] | None = None,
        token_ids: list[list[int]] | None = None,
    ) -> list[float | None]:
        """The score of each conversation, or None where the function does not apply to it."""
        with _running_user_code(self.name, self.importer):
            rows = copy.deepcopy(records) if records and self.takes_record else [{} for _ in conversations]
            result = call_reward_function(
                self.function,
                copy.deepcopy(conversations),
                [row or _NoRecord(self.name) for row in rows],
                token_ids and [list(ids) for ids in token_ids],
            )
        scores = _as_numbers(result)
        if len(scores) != len(conversations) or not all(math.isfinite(score or 0) for score in scores):
            raise UserError(
                f"{self.name} got {len(conversations)} conversations and returned {repr(result)[:80]}. "
                "It must return a list with one finite number for each."
            )
        return scores


def load_function(name: str) -> RewardFunction:
    """Load the reward function that is named as `file.py:function`."""
    parsed = parse_scorer(name)
    path = Path(parsed.source)
    if not path.is_file():
        raise UserError(f"The scorer's file {path} does not exist. Check the path in '{name}'.")
    importer, module = _run_file_once(name, path)
    with _running_user_code(name, importer):  # If the attribute is a lazy import, reading it runs code.
        function = getattr(module, parsed.function, None)
    if not callable(function):
        raise UserError(f"{path} defines no function '{parsed.function}'. Name one as {path.name}:function.")
    return RewardFunction(name, function, importer)


def _run_file_once(name: str, path: Path) -> tuple[ScorerImporter, ModuleType]:
    code = read_code(path)
    if code.path in _loaded_files:
        importer, module = _loaded_files[code.path]
        if importer.code == code:
            return importer, module
    importer = ScorerImporter(code)
    with _running_user_code(name, importer):
        module = importer.run_file()
    _loaded_files[code.path] = (importer, module)
    return importer, module


def _as_numbers(result: Any) -> list[float | None]:
    """The scores that a function returned, or an empty list if it did not return a sequence of numbers."""
    # Iterating over one of these gives keys or characters, which might pass for scores.
    if isinstance(result, Mapping | Set | str | bytes):
        return []
    try:
        return [None if value is None else float(value) for value in result]
    except TypeError, ValueError, OverflowError, RuntimeError:
        return []


@contextmanager
def _running_user_code(name: str, importer: ScorerImporter) -> Iterator[None]:
    """Activate the scorer's imports, and turn any failure into a message with the user's file and line."""
    with importer.active():
        try:
            yield
        except UserError:
            raise
        except SystemExit as exit_request:
            location = _error_location(exit_request, importer.code) or name
            raise UserError(
                f"{location}: the scorer called exit({exit_request.code!r}). "
                "It must return a list of numbers. Put a script's code under if __name__ == '__main__'."
            ) from None
        except Exception as error:
            if isinstance(error, SyntaxError) and Path(error.filename or "") in importer.code.sources:
                raise UserError(
                    f"{error.filename}:{error.lineno}: {error.msg}. Fix the scorer's source."
                ) from None
            location = _error_location(error, importer.code) or name
            raise ScorerFailure(
                f"{location}: the scorer raised {type(error).__name__}: {str(error).rstrip('.')}. "
                "Fix it, and run the same command again."
            ) from error


def _error_location(error: BaseException, code: ScorerCode) -> str:
    """The lines of the user's files in an exception's traceback, innermost first. Empty if there are none."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    lines = [f"{frame.filename}:{frame.lineno}" for frame in frames if Path(frame.filename) in code.sources]
    return ", called from ".join(dict.fromkeys(lines))
