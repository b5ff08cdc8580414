"""Reading, overriding and saving recipes.

Before validation a recipe is a flat dict of dotted keys, with local paths made absolute.
"""

import difflib
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from trueup.configs.errors import UserError
from trueup.configs.schema import STAGES, Recipe, describe_keys

BUILT_IN = Path(__file__).parent / "recipes"
SAVED_NAME = "recipe.yaml"
SAVED_HEADER = "# The resolved recipe of this trueup run. Paths are relative to this file.\n"

DATA_KEYS = tuple(f"{stage}.data" for stage in STAGES)
SCORER_KEYS = ("label.scorer", "ppo.reward", "ppo.judge")
PATH_KEYS = ("model", *DATA_KEYS, *SCORER_KEYS)

Settings = dict[str, Any]


def find_recipe(name: str) -> Path:
    """The file behind a path or a built-in name."""
    built_in = {path.stem: path for path in BUILT_IN.glob("*.yaml")}
    if Path(name).is_file():
        return Path(name)
    if name in built_in:
        return built_in[name]
    raise UserError(
        f"No recipe '{name}'. Give a YAML file or a built-in name ({', '.join(sorted(built_in))}). "
        "A setting is written key=value, and a run folder --out DIR."
    )


def read_settings(path: Path, base: Path | None = None) -> Settings:
    """A recipe file's settings. Its paths are relative to `base`, by default the file's folder."""
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Fix it at: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold 'key: value' lines, such as 'seed: 1'.")
    return _checked(flatten(content), base or path.parent, str(path))


def parse_overrides(arguments: list[str]) -> Settings:
    """`key=value` arguments. Values stay text until the schema gives them a type."""
    settings: Settings = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not value:
            raise UserError(f"'{argument}' is not a setting. Write key=value, or key=null for the default.")
        settings[key] = None if value == "null" else value
    return _checked(settings, Path.cwd(), "the command line")


def build_recipe(settings: Settings) -> Recipe:
    try:
        return Recipe.model_validate(_nest({k: v for k, v in settings.items() if v is not None}))
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            where = f"{key}={settings[key]}" if key in settings else key or "The recipe"
            problems.append(f"{where}: {problem['msg'].removeprefix('Value error, ')}.")
        raise UserError("\n".join(problems)) from None


def save_recipe(recipe: Recipe, folder: Path) -> None:
    """Write `folder/recipe.yaml`, with paths inside the folder relative so that it can be moved."""
    settings = flatten(recipe.model_dump())
    for key in PATH_KEYS:
        if settings[key] and Path(settings[key]).is_relative_to(folder):
            settings[key] = Path(settings[key]).relative_to(folder).as_posix()
    text = SAVED_HEADER + yaml.safe_dump(_nest(settings), sort_keys=False, allow_unicode=True)
    draft = folder / f".{SAVED_NAME}.new"
    draft.write_text(text, encoding="utf-8")
    draft.replace(folder / SAVED_NAME)


def split_function(scorer: str) -> tuple[Path, str] | None:
    """The file and name in `file.py:function`, or None for a scorer that is a model."""
    file, _, name = scorer.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else None


def flatten(content: dict[Any, Any]) -> Settings:
    flat: Settings = {}
    for key, value in content.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        elif value is not None or key not in (*STAGES, "lora"):  # an empty section sets nothing
            flat[str(key)] = value
    return flat


def _nest(settings: Settings) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _checked(settings: Settings, base: Path, where: str) -> Settings:
    known = describe_keys()
    for key, value in settings.items():
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"Did you mean '{close[0]}'? " if close else ""
            raise UserError(f"Unknown key '{key}' in {where}. {hint}'trueup STAGE --help' lists the keys.")
        if key in PATH_KEYS and isinstance(value, str):
            path = base / Path(value).expanduser()
            # A model or scorer that is not on disk may be a hub name, which must stay as typed.
            if key in DATA_KEYS or split_function(value) or path.exists():
                # A link to a file keeps its own name, because the extension tells the format.
                settings[key] = str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    return settings
