"""The reference of all keys, made from the schema. Run this module to print docs/keys.md."""

from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from trueup.configs.recipe import COLUMN_KEYS, DATA_KEYS, SCORER_KEYS
from trueup.configs.schema import key_fields
from trueup.configs.stage_specs import SPECS

COMMAND = "python -m trueup.configs.key_reference > docs/keys.md"

_INTRODUCTION = f"""\
# Keys

This page lists every key of a recipe. Set a key in a YAML file, or as `key=value` on the command line.
`key=null` restores the default. Where the default is null, the meaning says what happens instead, and the
stage's manifest records any value that was derived. `trueup STAGE --help` prints the keys of one stage.

- **Data** is a file, a folder, a glob, a hub dataset as `name:split`, or a list of these.
- A **scorer** is a model's folder or hub name, `file.py:function`, `chat:MODEL`, or a weighted list of these.

The page is generated from the schema with `{COMMAND}`.
"""

_TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text"}
_BOUND_NAMES = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "multiple_of": "a multiple of"}


def default_as_typed(field: FieldInfo) -> str:
    """A key's default as a user would write it."""
    return "null" if field.default is None else str(field.default).lower()


def keys_of_section(section: str | None) -> dict[str, FieldInfo]:
    """The keys of one stage, or with None, the keys that belong to no stage."""
    fields = {}
    for key, field in key_fields().items():
        prefix = key.partition(".")[0]
        stage = prefix if prefix in SPECS else None
        if stage == section:
            fields[key] = field
    return fields


def reference_page() -> str:
    parts = [_INTRODUCTION, "## Shared by all stages\n", _table(keys_of_section(None))]
    for stage, spec in SPECS.items():
        parts += [f"## {stage}\n", f"{spec.help}\n", _table(keys_of_section(stage))]
    return "\n".join(parts)


def _table(fields: dict[str, FieldInfo]) -> str:
    lines = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for key, field in fields.items():
        lines.append(
            f"| `{key}` | {_values(key, field)} | `{default_as_typed(field)}` | {field.description} |"
        )
    return "\n".join(lines) + "\n"


def _values(key: str, field: FieldInfo) -> str:
    if key in DATA_KEYS:
        return "data"
    if key in SCORER_KEYS:
        return "scorer"
    if key in COLUMN_KEYS:
        return "mapping"
    parts = [_type_name(field.annotation)]
    for constraint in field.metadata:
        for attribute, name in _BOUND_NAMES.items():
            if hasattr(constraint, attribute):
                parts.append(f"{name} {getattr(constraint, attribute)}")
    return ", ".join(parts)


def _type_name(annotation: Any) -> str:
    if annotation in _TYPE_NAMES:
        return _TYPE_NAMES[annotation]
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if get_origin(annotation) is list:
        return f"list of {_type_name(arguments[0])}"
    return _type_name(arguments[0])  # it is `X | None` or `Annotated[X, ...]`


if __name__ == "__main__":
    print(reference_page(), end="")
