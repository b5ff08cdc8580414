"""Reading, overriding and saving recipes.

Before validation, a recipe is a flat dict of dotted keys, with local paths made absolute.
"""

import difflib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from trueup.configs.atomic import write_atomically
from trueup.configs.errors import UserError
from trueup.configs.files import open_text
from trueup.configs.schema import Recipe, describe_keys
from trueup.configs.scorers import CHAT_PREFIX, parse_scorer
from trueup.configs.sources import Source, hub_dataset
from trueup.configs.stage_specs import ALIGNING, STAGES

BUILT_IN = Path(__file__).parent / "recipes"
SAVED_NAME = "recipe.yaml"
SAVED_HEADER = "# The resolved recipe of this trueup run. Paths are relative to this file.\n"

DATA_KEYS = (
    *(f"{stage}.data" for stage in STAGES),
    "pretrain.exclude",
    *(f"{stage}.pretrain_data" for stage in ALIGNING),
)
COLUMN_KEYS = tuple(f"{stage}.columns" for stage in STAGES)
SCORER_KEYS = ("label.scorer", *(f"{stage}.{role}" for stage in ALIGNING for role in ("reward", "judge")))
PATH_KEYS = ("model", *DATA_KEYS, *SCORER_KEYS)
NESTED_KEYS = (*DATA_KEYS, *COLUMN_KEYS, *SCORER_KEYS)  # their values may be lists and mappings

Settings = dict[str, Any]


def find_recipe(name: str) -> Path:
    """The recipe file that a path or a built-in name refers to."""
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
    with open_text(path) as file:
        text = _tidy_pasted_text(file.read())
    content = _parse_yaml(text, str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold 'key: value' lines, such as 'seed: 1'.")
    return _check_and_locate(flatten(content), base or path.parent, str(path))


def parse_overrides(arguments: list[str]) -> Settings:
    """Parse `key=value` arguments. Values stay text until the schema gives them a type."""
    settings: Settings = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not value:
            raise UserError(f"'{argument}' is not a setting. Write key=value, or key=null for the default.")
        section, _, role = key.rpartition(".")
        if section in COLUMN_KEYS:
            columns = settings.get(section) or {}
            settings[section] = columns | {role: _parse_collection(value, key)}
        elif value == "null":
            settings[key] = None
        elif key in NESTED_KEYS:
            settings[key] = _parse_collection(value, key)
        else:
            settings[key] = value
    return _check_and_locate(settings, Path.cwd(), "the command line")


def build_recipe(settings: Settings) -> Recipe:
    """Validate the settings. A key that is null gets its default."""
    given = {key: value for key, value in settings.items() if value is not None}
    try:
        return Recipe.model_validate(_nest(given))
    except ValidationError as error:
        messages = []
        for problem in error.errors():
            # pydantic puts the tag of a union's member, such as "list", into the location.
            key = ".".join(str(part) for part in problem["loc"] if part not in ("name", "entry", "list"))
            subject = key or "The recipe"
            if key in settings and key not in SCORER_KEYS:  # a judge's URL may hold a secret
                subject = f"{key}={settings[key]}"
            messages.append(f"{subject}: {problem['msg'].removeprefix('Value error, ')}.")
        raise UserError("\n".join(messages)) from None


def sources_in(data: str, stage: str) -> list[Source]:
    """The sources in a command's `--data`, read as that stage's `data` key would be."""
    return build_recipe(parse_overrides([f"{stage}.data={data}"])).data_of(stage)


def settings_of(recipe: Recipe, change_path: Callable[[str], str]) -> Settings:
    """The recipe as dotted keys, with `change_path` applied to every path and name in it."""
    settings = flatten(recipe.model_dump())
    for key in (*PATH_KEYS, *COLUMN_KEYS):
        settings[key] = _without_nulls(settings[key])
    for key in PATH_KEYS:
        settings[key] = _map_paths(settings[key], change_path)
    # A null in place of a real default only says that the key is not set.
    keys = describe_keys()
    return {key: value for key, value in settings.items() if value is not None or keys[key].default is None}


def save_recipe(recipe: Recipe, folder: Path) -> None:
    """Write `folder/recipe.yaml`. Paths inside the folder are made relative, so that it can be moved."""

    def relative_if_inside(path: str) -> str:
        return Path(path).relative_to(folder).as_posix() if Path(path).is_relative_to(folder) else path

    content = _nest(settings_of(recipe, relative_if_inside))
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    write_atomically(folder / SAVED_NAME, SAVED_HEADER + text)


def names_in(value: Any) -> list[str]:
    """The paths and names in the value of a data or scorer key, as a manifest has it."""
    if not value:
        return []
    entries = value if isinstance(value, list) else [value]
    return [entry["path"] if isinstance(entry, dict) else entry for entry in entries]


def is_run_folder(folder: Path) -> bool:
    """Whether the folder has a recipe.yaml that trueup wrote."""
    saved = folder / SAVED_NAME
    return saved.is_file() and saved.read_bytes().startswith(SAVED_HEADER.strip().encode())


def flatten(content: dict[Any, Any], prefix: str = "") -> Settings:
    """Turn nested sections into dotted keys."""
    flat: Settings = {}
    for name, value in content.items():
        key = prefix + str(name).lower()
        if isinstance(value, dict) and key not in NESTED_KEYS:
            flat |= flatten(value, f"{key}.")
        elif value is not None or key not in (*STAGES, "lora"):  # an empty section sets nothing
            flat[key] = value
    return flat


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would let a second `sft:` silently replace the first."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _tidy_pasted_text(text: str) -> str:
    """Editors indent with tabs, and text from a web page has no-break spaces and code fences."""
    text = text.replace("\xa0", " ")
    text = re.sub(r"(?m)^\s+", lambda indent: indent[0].expandtabs(2), text)
    return re.sub(r"(?m)^```.*", "", text)


def _parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{where} is not valid YAML. Fix it at: {error}") from None


def _parse_collection(value: str, key: str) -> Any:
    """A list or mapping on the command line is written as in YAML."""
    bracketed = value[0] + value[-1] in ("[]", "{}") and not os.path.lexists(value)
    return _parse_yaml(value, key) if bracketed else value


def _map_paths(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_map_paths(entry, change) for entry in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _map_paths(value["path"], change)}
    if not isinstance(value, str):
        return value
    scorer = parse_scorer(value)
    if scorer.kind == "check":
        return value
    if scorer.kind != "chat_judge":
        return change(value)
    return value if scorer.url else CHAT_PREFIX + change(scorer.source)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _nest(settings: Settings) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        target = nested.setdefault(section, {}) if section else nested
        target[name] = value
    return nested


def _check_and_locate(settings: Settings, base: Path, where: str) -> Settings:
    """Refuse unknown keys, and make the paths absolute. `where` names the origin in messages."""
    known = describe_keys()
    for key, value in settings.items():
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"Did you mean '{close[0]}'? " if close else ""
            raise UserError(f"Unknown key '{key}' in {where}. {hint}'trueup STAGE --help' lists the keys.")
        if key in PATH_KEYS:
            settings[key] = _map_paths(value, partial(_absolute_if_local, base, key in DATA_KEYS))
    return settings


def _absolute_if_local(base: Path, is_data: bool, name: str) -> str:
    path = base / Path(name).expanduser()
    # What is not on disk may be a hub name, which must stay as typed.
    if not (path.exists() or parse_scorer(name).kind == "function" or (is_data and not hub_dataset(name))):
        return name
    # A link to a file keeps its own name, because the extension tells the format.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
