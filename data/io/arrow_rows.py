"""The rows of an Arrow table, as the JSON records that the table was made from.

Arrow gives all the objects of a column the same fields, and fills those that one lacks with null. Left
in, the arguments of every other tool would be learned as part of each tool call.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from trueup.data.io.fields import fields_of, normalize_name

Converter = Callable[[Any], Any]

_TOOL_ROLES = ("tool", "function", "observation", "tool_response")


def record_converter(schema: Any) -> Converter:
    """A function from a row to its record. A column keeps its key even where it is null."""
    columns = {column.name: _converter(column.type) for column in schema}
    return lambda row: {name: columns[name](value) for name, value in row.items()}


def tool_use_differs(row: dict[str, Any], record: dict[str, Any]) -> bool:
    """Whether the conversion changed anything that a chat holds as JSON. Elsewhere a null is no field."""
    return row != record and list(_tool_json(row)) != list(_tool_json(record))


def _converter(arrow_type: Any) -> Converter:
    """Made once for each column, because inspecting an Arrow type is slow."""
    import pyarrow

    if isinstance(arrow_type, pyarrow.JsonType):  # how `datasets` stores objects of mixed shapes
        return _decoded
    if isinstance(arrow_type, pyarrow.StructType):
        fields = {field.name: _converter(field.type) for field in arrow_type}
        return _unless_null(
            lambda struct: {name: fields[name](value) for name, value in struct.items() if value is not None}
        )
    if isinstance(arrow_type, pyarrow.MapType):  # it has only its own keys, so a null in it is meant
        item = _converter(arrow_type.item_type)
        return _unless_null(lambda pairs: {str(key): item(value) for key, value in pairs})
    if pyarrow.types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):  # any kind of list
        element = _converter(arrow_type.value_type)
        return _unless_null(lambda values: [element(value) for value in values])
    return lambda value: value


def _unless_null(convert: Converter) -> Converter:
    return lambda value: None if value is None else convert(value)


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


def _tool_json(value: Any) -> Iterator[Any]:
    """The tool schemas, the arguments of tool calls and the tool results, wherever they are in `value`."""
    if isinstance(value, list):
        for item in value:
            yield from _tool_json(item)
    elif isinstance(value, dict):
        fields = fields_of(value)
        if "name" in fields and "arguments" in value and value["arguments"] is None:
            yield None
        is_result = normalize_name(str(fields.get("role", fields.get("from")))) in _TOOL_ROLES
        for name, inner in fields.items():
            is_result_object = is_result and name in ("content", "value") and isinstance(inner, dict)
            if name in ("tools", "arguments") or is_result_object:
                yield _decoded(inner)
            else:
                yield from _tool_json(inner)
