"""The local modules that a scorer's file imports, found without running any of them."""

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
# The package name of a scorer's folder that has none, so that relative imports work in it too.
FOLDER_PACKAGE = "trueup_scorer_folder"


@dataclass(frozen=True)
class Code:
    """A scorer's file and the local modules that it imports, directly or not, as they were read."""

    path: Path
    modules: dict[str, Path]  # by name, each one's file, or its folder if it is a namespace package
    sources: dict[Path, bytes]


def read_code(path: Path) -> Code:
    scorer = path.absolute()
    code = Code(scorer, {}, {scorer: _read(scorer)})
    waiting = [(scorer, package_of(scorer))]
    while waiting:
        file, package = waiting.pop()
        for name in _without_stars(_imported_names(code.sources[file], package), scorer):
            found = None if name in code.modules else locate(name, scorer)
            if not found:
                continue
            code.modules[name] = found
            if found.is_file():
                code.sources.setdefault(found, _read(found))
                waiting.append((found, name if package_folder(found) else name.rpartition(".")[0]))
    return code


def imports_hash(path: Path) -> str:
    """Changes with the local modules that a scorer's file imports, and not with where its folder is."""
    code = read_code(path)
    hashes = {
        file.relative_to(code.path.parent, walk_up=True).as_posix(): hashlib.sha256(source).hexdigest()
        for file, source in code.sources.items()
        if file != code.path
    }
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def package_of(scorer: Path) -> str:
    """The package that the relative imports in a scorer's file start from."""
    parts = scorer.parent.relative_to(_package_root(scorer)).parts
    return ".".join(parts) if parts and not _is_library(parts[0]) else FOLDER_PACKAGE


def locate(name: str, scorer: Path) -> Path | None:
    """The file of a local module, or the folder of a namespace package. None for any other name."""
    top, *inner = name.split(".")
    if top == FOLDER_PACKAGE:
        found: Path | None = scorer.parent
    else:
        candidates = [_module_in(root, top) for root in (scorer.parent, _package_root(scorer))]
        # As in Python, a folder without an __init__.py is the last choice.
        found = min(filter(None, candidates), key=Path.is_dir, default=None)
        if found and (_is_library(top) or (found.is_dir() and _file_on_path(top))):
            return None
    for part in inner:
        folder = found and package_folder(found)
        found = folder and _module_in(folder, part)
    return found


def uncovered_file(name: str) -> str | None:
    """The file of a top-level module that is neither local nor a library, such as one on PYTHONPATH."""
    return None if "." in name or _is_library(name) else _file_on_path(name)


def package_folder(module: Path) -> Path | None:
    """Where a located module has its submodules, if it is a package."""
    if module.name == PACKAGE_FILE:
        return module.parent
    return module if module.is_dir() else None


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Each absolute name that a source may import, with its parent packages. `a.*` stands for a star."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError, ValueError:  # reported with its line if the module is ever imported
        return
    for node in ast.walk(tree):
        for written in _names_in(node):
            try:
                parts = resolve_name(written, package).split(".")
            except ImportError:  # it reaches above the top package
                continue
            for length in range(1, len(parts) + 1):
                yield ".".join(parts[:length])


def _names_in(node: ast.AST) -> list[str]:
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


def _without_stars(names: Iterator[str], scorer: Path) -> Iterator[str]:
    """A package's `__all__` may name any of its modules, so a star stands for them all."""
    for name in names:
        if not name.endswith(".*"):
            yield name
            continue
        package = name.removesuffix(".*")
        found = locate(package, scorer)
        folder = found and package_folder(found)
        for path in folder.iterdir() if folder else ():
            if path.name != PACKAGE_FILE and path.stem.isidentifier():
                yield f"{package}.{path.stem}"


def _module_in(folder: Path, name: str) -> Path | None:
    if not name.isidentifier():
        return None
    for path in (folder / name / PACKAGE_FILE, folder / f"{name}.py"):
        if path.is_file():
            return path
    return folder / name if (folder / name).is_dir() else None


def _package_root(scorer: Path) -> Path:
    """The folder above the outermost package that a scorer's file is in, or else its own."""
    folder = scorer.parent
    while (folder / PACKAGE_FILE).is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder


def _is_library(top: str) -> bool:
    """A file beside a scorer never hides a library, since the stages import those too."""
    if top == "trueup" or top in sys.stdlib_module_names:
        return True
    return PathFinder.find_spec(top, [*site.getsitepackages(), site.getusersitepackages()]) is not None


def _file_on_path(top: str) -> str | None:
    spec = PathFinder.find_spec(top)
    return spec.origin if spec else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). Check the path.") from None
