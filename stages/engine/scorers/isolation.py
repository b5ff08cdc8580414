"""Running a reward function's code in isolation from other scorers' modules and from standard output.

Two scorers may each have a `utils.py`, so a scorer's modules are in `sys.modules` only while its code runs.
This is not a sandbox: the code has all the rights of the process.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.scorers.imports import ScorerCode, locate_module, package_of, untracked_file

# sys.modules and the streams belong to the whole process, and the server has several threads.
_USER_CODE_LOCK = threading.RLock()


class ScorerImporter:
    """Imports a scorer's local modules from the sources that were read when it was loaded.

    An import inside a function therefore gets the source that the fingerprint covers, however late it runs.
    """

    def __init__(self, code: ScorerCode) -> None:
        self.code = code
        self._module_names = set(code.modules)
        self._modules: dict[str, ModuleType] = {}
        # Printing a warning can import Rich, so warnings wait until this importer has left sys.meta_path.
        self._warnings: list[str] = []

    def run_file(self) -> ModuleType:
        """Run the scorer's own file. Call it while the importer is active."""
        path = self.code.path
        name = f"{package_of(path)}.trueup_scorer_{path.stem.replace('.', '_')}"
        loader = _SourceLoader(name, path, self.code.sources[path])
        module = module_from_spec(loader.spec())
        self._module_names.add(name)
        sys.modules[name] = module
        loader.exec_module(module)
        return module

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> ModuleSpec | None:
        """Find a local module. Python calls this for every new import while the importer is active."""
        module_path = self.code.modules.get(name) or locate_module(name, self.code.path)
        if not module_path:
            file = untracked_file(name)
            if file:
                self._warnings.append(
                    f"{file} is not a module of the scorer's folder, so editing it will not rerun a stage."
                )
            return None
        self._module_names.add(name)
        if module_path.is_dir():
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(module_path)]
            return spec
        source = self.code.sources.get(module_path)
        if source is None:
            self._warnings.append(
                f"No import statement names {module_path}, so a change to it will not rerun a stage."
            )
            source = module_path.read_bytes()
        return _SourceLoader(name, module_path, source).spec()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put the scorer's modules in `sys.modules` for the block, in place of any with the same names."""
        with _USER_CODE_LOCK, _stdout_to_stderr():
            shadowed_modules = _pop_modules(self._module_names)
            sys.modules.update(self._modules)
            sys.meta_path.insert(0, self)
            # Compiled modules, and processes that the scorer starts, find the folder through sys.path.
            folder = str(self.code.path.parent)
            sys.path.append(folder)
            try:
                yield
            finally:
                _remove_last(sys.path, folder)
                sys.meta_path.remove(self)
                self._modules = _pop_modules(self._module_names)
                sys.modules.update(shadowed_modules)
                while self._warnings:
                    say(self._warnings.pop(0))


class _SourceLoader(SourceFileLoader):
    """Loads a module from given source. A .pyc file would miss an edit of equal size within one second."""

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


def _pop_modules(names: set[str]) -> dict[str, ModuleType]:
    """Remove the named modules from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in names if name in sys.modules}


def _remove_last(entries: list[str], entry: str) -> None:
    """Remove the last occurrence. There may be none, because a scorer can replace `sys.path`."""
    for index in reversed(range(len(entries))):
        if entries[index] == entry:
            del entries[index]
            return


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send what a scorer prints to standard error, because standard output is for results.

    The file descriptor is redirected too, for programs that the scorer starts.
    """
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__:
            sys.__stdout__.flush()
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)
