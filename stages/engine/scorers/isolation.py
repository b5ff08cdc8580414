"""Running a scorer's code apart from other scorers' modules, and away from standard output."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.scorers.imports import Code, locate, package_of, uncovered_file

# sys.modules and the streams belong to the whole process, and the server has several threads.
_ONE_AT_A_TIME = threading.RLock()


class Importer:
    """Imports a scorer's local modules from the sources that were read when it was loaded.

    So an import inside a function gets the source that the fingerprint covers, however late it runs.
    """

    def __init__(self, code: Code) -> None:
        self.code = code
        self._names = set(code.modules)
        self._modules: dict[str, ModuleType] = {}

    def run_file(self) -> ModuleType:
        """Run the scorer's own file. Call it while the importer is active."""
        path = self.code.path
        name = f"{package_of(path)}.trueup_scorer_{path.stem.replace('.', '_')}"
        loader = _SourceLoader(name, path, self.code.sources[path])
        module = module_from_spec(loader.spec())
        self._names.add(name)
        sys.modules[name] = module
        loader.exec_module(module)
        return module

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> ModuleSpec | None:
        """The hook of `sys.meta_path`."""
        found = self.code.modules.get(name) or locate(name, self.code.path)
        if not found:
            if file := uncovered_file(name):
                say(f"{file} is not a module of the scorer's folder, so editing it will not rerun a stage.")
            return None
        self._names.add(name)
        if found.is_dir():
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(found)]
            return spec
        source = self.code.sources.get(found)
        if source is None:
            say(f"No import statement names {found}, so a change to it will not rerun a stage.")
            source = found.read_bytes()
        return _SourceLoader(name, found, source).spec()

    @contextmanager
    def active(self) -> Iterator[None]:
        """The time in which the scorer's code runs. Only then are its modules in `sys.modules`."""
        with _ONE_AT_A_TIME, _printing_to_stderr():
            hidden = _take_modules(self._names)
            sys.modules.update(self._modules)
            sys.meta_path.insert(0, self)
            # For compiled modules, and for processes that the scorer starts.
            folder = str(self.code.path.parent)
            sys.path.append(folder)
            try:
                yield
            finally:
                with suppress(ValueError):  # the scorer may have set sys.path itself
                    del sys.path[-1 - sys.path[::-1].index(folder)]
                sys.meta_path.remove(self)
                self._modules = _take_modules(self._names)
                sys.modules.update(hidden)


class _SourceLoader(SourceFileLoader):
    """Never uses a .pyc file, which would miss an edit of equal size within one second."""

    def __init__(self, name: str, path: Path, source: bytes) -> None:
        super().__init__(name, str(path))
        self._source = source

    def spec(self) -> ModuleSpec:
        # The stubs still ask for load_module, which Python 3.15 has removed.
        spec = spec_from_file_location(self.name, self.path, loader=self)  # type: ignore[arg-type]
        assert spec
        return spec

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


def _take_modules(names: set[str]) -> dict[str, ModuleType]:
    """Remove those modules from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in names if name in sys.modules}


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Standard output is for results. The descriptor is moved too, for programs that a scorer starts."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__:
            sys.__stdout__.flush()
        os.dup2(original, 1)
        os.close(original)
