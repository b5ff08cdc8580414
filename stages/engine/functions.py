"""Scorers that are a user's Python function."""

import annotationlib
import copy
import functools
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.scorers import split_function
from trueup.data.examples import Record
from trueup.data.turns import Conversation


@dataclass(frozen=True)
class Function:
    """A user's function, with its results checked."""

    name: str
    function: Callable[..., Any]

    @property
    def takes_record(self) -> bool:
        return (
            "record"
            in inspect.signature(self.function, annotation_format=annotationlib.Format.STRING).parameters
        )

    def __call__(self, conversations: list[Conversation], records: list[Record] | None = None) -> list[float]:
        # As strings, because an annotation may name something that is imported only for type checking.
        signature = inspect.signature(self.function, annotation_format=annotationlib.Format.STRING)
        wanted = "record" in signature.parameters
        extra = {"record": copy.deepcopy(records or [{} for _ in conversations])} if wanted else {}
        result = self.function(copy.deepcopy(conversations), **extra)
        try:
            scores = [float(value) for value in result]
        except TypeError, ValueError:
            scores = []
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
    function = getattr(_import_file(path, path.read_bytes()), function_name, None)
    if not callable(function):
        raise UserError(f"{path} defines no function '{function_name}'. Name one as {path.name}:function.")
    return Function(name, function)


@functools.cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Run the file once, however many stages name it. As for a script, its folder is importable."""
    spec = importlib.util.spec_from_file_location(f"trueup_scorer_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        code = compile(source, path, "exec")
    except SyntaxError as error:
        raise UserError(f"{path}:{error.lineno}: {error.msg}. Fix the scorer's source.") from None
    exec(code, module.__dict__)
    return module
