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


# What a built-in recipe needs in its run folder, under its own name.
SUPPLIES = {"demo": write_world, "korean": _write_judge}


def resolve(arguments: list[str], out: Path | None, other: Path | None = None) -> tuple[Recipe, Path]:
    """The recipe and folder for `[RECIPE] [key=value ...] [--out DIR] [--from RUN]`."""
    named = _names_a_recipe(arguments)
    source = find_recipe(arguments[0]) if named else None
    overrides = parse_overrides(arguments[named:])
    if other and (source or not out):
        raise UserError("--from takes that run's recipe into a new folder: give --out DIR and no recipe.")
    if other and not is_run(other):
        raise UserError(f"--from {other} is not a run folder: it has no {SAVED_NAME}.")
    run = (out or Path("runs") / (source.stem if source else "default")).expanduser().resolve()
    check_usable(run)

    if not source and (saved := (other or run) / SAVED_NAME).is_file():
        source = saved
    built_in = source is not None and source.parent == BUILT_IN
    settings = read_settings(source, run if built_in else None) if source else {}
    recipe = build_recipe(settings | overrides)
    if source and built_in and source.stem in SUPPLIES and not (run / source.stem).exists():
        _supply(run / source.stem)
    return recipe, run


def without_overrides(arguments: list[str], run: Path, other: Path | None = None) -> Recipe | None:
    """The recipe of the same command without its `key=value` arguments, if that is a valid one."""
    try:
        return resolve(arguments[:1] if _names_a_recipe(arguments) else [], run, other)[0]
    except UserError:
        return None


def _names_a_recipe(arguments: list[str]) -> bool:
    return bool(arguments) and ("=" not in arguments[0] or os.path.lexists(arguments[0]))


def _supply(folder: Path) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / folder.name
            draft.mkdir()
            SUPPLIES[folder.name](draft)
            draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # otherwise another process of the same launch was first
            raise UserError(f"Cannot write {folder} ({error.strerror}). Choose another --out.") from None
