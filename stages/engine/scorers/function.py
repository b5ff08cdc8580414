"""Scorers that are a user's Python function."""

import annotationlib
import copy
import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.scorers import split_function
from trueup.data.types import Conversation, Record
from trueup.stages.engine.runtime.setbacks import ScorerFailure
from trueup.stages.engine.scorers.imports import Code, read_code
from trueup.stages.engine.scorers.isolation import Importer

# By path. A file is run once, however many stages name it, and again when it or an import has changed.
_loaded: dict[Path, tuple[Importer, ModuleType]] = {}


@dataclass(frozen=True)
class Function:
    """A user's function, with its results checked."""

    name: str
    function: Callable[..., Any]
    importer: Importer

    @property
    def takes_record(self) -> bool:
        """Whether the function asks for the record that each prompt came from."""
        # As strings, because an annotation may name something that is imported only for type checking.
        signature = inspect.signature(self.function, annotation_format=annotationlib.Format.STRING)
        return "record" in signature.parameters

    def __call__(self, conversations: list[Conversation], records: list[Record] | None = None) -> list[float]:
        with _running(self.name, self.importer):
            extra = {}
            if self.takes_record:
                extra["record"] = copy.deepcopy(records or [{} for _ in conversations])
            result = self.function(copy.deepcopy(conversations), **extra)
            if isinstance(result, Iterator):  # a generator's code runs only now
                result = list(result)
        scores = _as_numbers(result)
        if len(scores) != len(conversations) or not all(map(math.isfinite, scores)):
            raise UserError(
                f"{self.name} got {len(conversations)} conversations and returned {repr(result)[:80]}. "
                "It must return a list with one finite number for each."
            )
        return scores


def load_function(name: str) -> Function:
    """The function in `file.py:function`."""
    path, function_name = split_function(name) or (Path(name), "")
    if not path.is_file():
        raise UserError(f"The scorer's file {path} does not exist. Check the path in '{name}'.")
    code = read_code(path)
    if code.path not in _loaded or _loaded[code.path][0].code != code:
        importer = Importer(code)
        with _running(name, importer):
            _loaded[code.path] = (importer, importer.run_file())
    importer, module = _loaded[code.path]
    with _running(name, importer):  # the name may be a lazy import
        function = getattr(module, function_name, None)
    if not callable(function):
        raise UserError(f"{path} defines no function '{function_name}'. Name one as {path.name}:function.")
    return Function(name, function, importer)


def _as_numbers(result: Any) -> list[float]:
    """The scores in what a function returned, or none if it is not a sequence of numbers."""
    if isinstance(result, Mapping | Set | str | bytes):  # their keys or characters might pass for scores
        return []
    try:
        return [float(value) for value in result]
    except TypeError, ValueError, OverflowError, RuntimeError:
        return []


@contextmanager
def _running(name: str, importer: Importer) -> Iterator[None]:
    """Run a user's code, and turn each way in which it can fail into a message with its file and line."""
    with importer.active():
        try:
            yield
        except UserError:
            raise
        except SystemExit as stop:
            raise UserError(
                f"{_place_of(stop, importer.code) or name}: the scorer called exit({stop.code!r}). "
                "It must return a list of numbers. Put a script's code under if __name__ == '__main__'."
            ) from None
        except Exception as error:
            if isinstance(error, SyntaxError) and Path(error.filename or "") in importer.code.sources:
                raise UserError(
                    f"{error.filename}:{error.lineno}: {error.msg}. Fix the scorer's source."
                ) from None
            raise ScorerFailure(
                f"{_place_of(error, importer.code) or name}: the scorer raised {type(error).__name__}: "
                f"{str(error).rstrip('.')}. Fix it, and run the same command again."
            ) from error


def _place_of(error: BaseException, code: Code) -> str:
    """The lines of the user's files that an exception passed, the innermost first."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames if Path(frame.filename) in code.sources]
    return ", called from ".join(dict.fromkeys(places))
