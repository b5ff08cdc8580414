"""From a command's arguments to a recipe and a run folder."""

import os
import shutil
import tempfile
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.recipe import (
    BUILT_IN,
    SAVED_NAME,
    build_recipe,
    find_recipe,
    parse_overrides,
    read_settings,
)
from trueup.configs.schema import Recipe
from trueup.data import demo
from trueup.data.demo.animals import write_world
from trueup.pipeline.run.run_folder import check_usable, is_run


def _write_judge(folder: Path) -> None:
    shutil.copyfile(Path(demo.__file__).with_name("korean_judge.py"), folder / "judge.py")


# These built-in recipes need files, which are written into a folder of that name in the run folder.
_RECIPE_FILE_WRITERS = {"demo": write_world, "korean": _write_judge}


def resolve(arguments: list[str], out: Path | None, other: Path | None = None) -> tuple[Recipe, Path]:
    """The recipe and folder for `[RECIPE] [key=value ...] [--out DIR] [--from RUN]`."""
    recipe_name, settings_arguments = _split_arguments(arguments)
    source = None if recipe_name is None else find_recipe(recipe_name)
    overrides = parse_overrides(settings_arguments)
    if other and (source or not out):
        raise UserError("--from takes that run's recipe into a new folder: give --out DIR and no recipe.")
    if other and not is_run(other):
        raise UserError(f"--from {other} is not a run folder: it has no {SAVED_NAME}.")
    default_out = Path("runs") / (source.stem if source else "default")
    run = (out or default_out).expanduser().resolve()
    check_usable(run)

    saved = (other or run) / SAVED_NAME
    if not source and saved.is_file():
        source = saved
    if not source:
        return build_recipe(overrides), run

    # The paths in a built-in recipe are relative to the run folder.
    is_built_in = source.parent == BUILT_IN
    recipe = build_recipe(read_settings(source, run if is_built_in else None) | overrides)
    if is_built_in and source.stem in _RECIPE_FILE_WRITERS and not (run / source.stem).exists():
        _write_recipe_files(run / source.stem)
    return recipe, run


def without_overrides(arguments: list[str], run: Path, other: Path | None = None) -> Recipe | None:
    """The recipe of the same command without its `key=value` arguments, if that is a valid one."""
    recipe_name, _ = _split_arguments(arguments)
    try:
        return resolve([] if recipe_name is None else [recipe_name], run, other)[0]
    except UserError:
        return None


def _split_arguments(arguments: list[str]) -> tuple[str | None, list[str]]:
    """The recipe's name, if the first argument is one, and the `key=value` arguments."""
    if arguments and ("=" not in arguments[0] or os.path.lexists(arguments[0])):
        return arguments[0], arguments[1:]
    return None, arguments


def _write_recipe_files(folder: Path) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / folder.name
            draft.mkdir()
            _RECIPE_FILE_WRITERS[folder.name](draft)
            draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # otherwise another process of the same launch was first
            raise UserError(f"Cannot write {folder} ({error.strerror}). Choose another --out.") from None
