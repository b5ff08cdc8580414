"""Reading a Parquet file's rows as the JSON records that it was made from.

Arrow gives all the objects of a column the same fields, and fills those that one lacks with null. Left
in, the arguments of every other tool would be learned as part of each tool call.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow
lazy from pyarrow.parquet import ParquetFile

from trueup.configs.errors import UserError
from trueup.data.io.errors import RECORD_CHARACTERS, too_large
from trueup.data.io.fields import fields_of, normalize_name, parse_json

type Converter = Callable[[Any], Any]

# A note for `ReadStats`. It counts only the records whose text differs from what trueup 0.3 read.
PARQUET_NULLS = "records without the nulls that Parquet adds"

_TOOL_ROLES = ("tool", "function", "observation", "tool_response")


def parquet_records(path: Path, notes: Counter[str]) -> Iterator[tuple[str, Any]]:
    """Each row as a record with its place. A top-level column keeps its key even where it is null."""
    try:
        file = ParquetFile(path, pre_buffer=False)
        converters = {column.name: _converter(column.type) for column in file.schema_arrow}
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            where = f"{path}, row {number}"
            if any(isinstance(value, str) and len(value) > RECORD_CHARACTERS for value in row.values()):
                raise too_large(where)
            record = {name: converters[name](value) for name, value in row.items()}
            if _tool_use_differs(row, record):
                notes[PARQUET_NULLS] += 1
            yield where, record
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}). Is it whole?") from None


def _tool_use_differs(row: dict[str, Any], record: dict[str, Any]) -> bool:
    """Whether the conversion changed anything that a chat holds as JSON. Other nulls were never read."""
    return row != record and list(_tool_json(row)) != list(_tool_json(record))


def _converter(arrow_type: Any) -> Converter:
    """A function that removes the added nulls. It is built once per column, as inspecting a type is slow."""
    if isinstance(arrow_type, pyarrow.JsonType):  # how `datasets` stores objects of mixed shapes
        return parse_json
    if isinstance(arrow_type, pyarrow.StructType):
        fields = {field.name: _converter(field.type) for field in arrow_type}
        return _unless_null(
            lambda struct: {name: fields[name](value) for name, value in struct.items() if value is not None}
        )
    if isinstance(arrow_type, pyarrow.MapType):  # a map has no added keys, so its nulls are meant
        item = _converter(arrow_type.item_type)
        return _unless_null(lambda pairs: {str(key): item(value) for key, value in pairs})
    if pyarrow.types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):  # any kind of list
        element = _converter(arrow_type.value_type)
        return _unless_null(lambda values: [element(value) for value in values])
    return lambda value: value


def _unless_null(convert: Converter) -> Converter:
    return lambda value: None if value is None else convert(value)


def _tool_json(value: Any) -> Iterator[Any]:
    """The tool schemas, the arguments of tool calls and the tool results, wherever they are in `value`."""
    if isinstance(value, list):
        for item in value:
            yield from _tool_json(item)
    elif isinstance(value, dict):
        fields = fields_of(value)
        if "name" in fields and "arguments" in value and value["arguments"] is None:
            yield None
        role = fields.get("role", fields.get("from"))
        is_result = normalize_name(str(role)) in _TOOL_ROLES
        for name, inner in fields.items():
            is_result_object = is_result and name in ("content", "value") and isinstance(inner, dict)
            if name in ("tools", "arguments") or is_result_object:
                yield parse_json(inner)
            else:
                yield from _tool_json(inner)
