"""Finding the local modules that a reward function's file imports, without running any of them.

A stage's fingerprint covers these modules, so that editing one reruns the stage.
"""

import ast
import hashlib
import json
import site
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

from trueup.configs.errors import UserError

PACKAGE_FILE = "__init__.py"
# The package name for a scorer's folder that is not a package, so that relative imports work there too.
FOLDER_PACKAGE = "trueup_scorer_folder"


@dataclass(frozen=True)
class ScorerCode:
    """A snapshot of a scorer's file and of the local modules that it imports, directly or indirectly."""

    path: Path
    modules: dict[str, Path]  # Each module's file by its name. A namespace package has its folder instead.
    sources: dict[Path, bytes]


def read_code(path: Path) -> ScorerCode:
    """Read a scorer's file, and follow its import statements through all local modules."""
    scorer_file = path.absolute()
    modules: dict[str, Path] = {}
    sources = {scorer_file: _read_source(scorer_file)}
    to_scan = [(scorer_file, package_of(scorer_file))]
    while to_scan:
        file, package = to_scan.pop()
        imported_names = _imported_names(sources[file], package)
        for name in _expand_stars(imported_names, scorer_file):
            if name in modules:
                continue
            module_path = locate_module(name, scorer_file)
            if not module_path:
                continue
            modules[name] = module_path
            if module_path.is_file():
                sources.setdefault(module_path, _read_source(module_path))
                module_package = name if _package_folder(module_path) else name.rpartition(".")[0]
                to_scan.append((module_path, module_package))
    return ScorerCode(scorer_file, modules, sources)


def imports_hash(path: Path) -> str:
    """A hash of the local modules that a scorer's file imports. Moving their folder does not change it."""
    code = read_code(path)
    hashes = {
        file.relative_to(code.path.parent, walk_up=True).as_posix(): hashlib.sha256(source).hexdigest()
        for file, source in code.sources.items()
        if file != code.path
    }
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def package_of(scorer_file: Path) -> str:
    """The package that the relative imports in a scorer's file start from."""
    parts = scorer_file.parent.relative_to(_package_root(scorer_file)).parts
    if not parts or _is_library(parts[0]):
        return FOLDER_PACKAGE
    return ".".join(parts)


def locate_module(name: str, scorer_file: Path) -> Path | None:
    """The file of a local module, or the folder of a local namespace package. None for any other name."""
    top_level, *submodules = name.split(".")
    module_path = _locate_top_level(top_level, scorer_file)
    for submodule in submodules:
        folder = _package_folder(module_path)
        if not folder:
            return None
        module_path = _module_in(folder, submodule)
    return module_path


def untracked_file(name: str) -> str | None:
    """The file of a top-level module that is not a library, such as one on PYTHONPATH. Else None."""
    if "." in name or _is_library(name):
        return None
    return _file_on_sys_path(name)


def _locate_top_level(name: str, scorer_file: Path) -> Path | None:
    if name == FOLDER_PACKAGE:
        return scorer_file.parent
    candidates = [_module_in(root, name) for root in (scorer_file.parent, _package_root(scorer_file))]
    # As in Python, a folder without an __init__.py is the last choice, even after a module on sys.path.
    module_path = min(filter(None, candidates), key=Path.is_dir, default=None)
    if not module_path or _is_library(name):
        return None
    if module_path.is_dir() and _file_on_sys_path(name):
        return None
    return module_path


def _package_folder(module_path: Path | None) -> Path | None:
    """The folder with a located module's submodules, or None if it is not a package."""
    if not module_path:
        return None
    if module_path.name == PACKAGE_FILE:
        return module_path.parent
    return module_path if module_path.is_dir() else None


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Each absolute name that a source may import, with its parent packages. A star import gives `a.*`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError, ValueError:  # The error is reported, with its line, if the module is ever imported.
        return
    for node in ast.walk(tree):
        for name in _names_imported_by(node):
            try:
                parts = resolve_name(name, package).split(".")
            except ImportError:  # This relative import reaches above the top-level package.
                continue
            for length in range(1, len(parts) + 1):
                yield ".".join(parts[:length])


def _names_imported_by(node: ast.AST) -> list[str]:
    """The names in an import statement, or in an import function's call with a literal name."""
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            prefix = "." * level + (f"{module}." if module else "")
            return [prefix + alias.name for alias in aliases]
        case ast.Call(
            func=ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(str(name)), *_],
        ):
            return [name]
    return []


def _expand_stars(names: Iterator[str], scorer_file: Path) -> Iterator[str]:
    """Replace `a.*` with every module of the package `a`, because its `__all__` may name any of them."""
    for name in names:
        if not name.endswith(".*"):
            yield name
            continue
        package = name.removesuffix(".*")
        folder = _package_folder(locate_module(package, scorer_file))
        if not folder:
            continue
        for path in folder.iterdir():
            if path.name != PACKAGE_FILE and path.stem.isidentifier():
                yield f"{package}.{path.stem}"


def _module_in(folder: Path, name: str) -> Path | None:
    """The package, module or namespace package of that name in a folder, in Python's order of choice."""
    if not name.isidentifier():
        return None
    for path in (folder / name / PACKAGE_FILE, folder / f"{name}.py"):
        if path.is_file():
            return path
    return folder / name if (folder / name).is_dir() else None


def _package_root(scorer_file: Path) -> Path:
    """The folder above the outermost package that a scorer's file is in, or else the file's folder."""
    folder = scorer_file.parent
    while (folder / PACKAGE_FILE).is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder


def _is_library(top_level: str) -> bool:
    """Whether a module is standard or installed. A local file never shadows one: the stages need it too."""
    if top_level == "trueup" or top_level in sys.stdlib_module_names:
        return True
    site_folders = [*site.getsitepackages(), site.getusersitepackages()]
    return PathFinder.find_spec(top_level, site_folders) is not None


def _file_on_sys_path(top_level: str) -> str | None:
    spec = PathFinder.find_spec(top_level)
    return spec.origin if spec else None


def _read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). Check the path.") from None
