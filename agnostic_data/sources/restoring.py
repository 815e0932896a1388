"""Undo what Arrow does to a record, so that it reads as it would from JSON.

Arrow gives every object in a column the same keys, and fills the missing ones with null. It also has types that JSON
lacks. Only the fields that the schema may use are restored, so `Corpus.record` gives the others as Arrow does.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from agnostic_data.errors import require
from agnostic_data.sources.types import ReadOptions
from agnostic_data.store.origins import Shape

# What the JSONL copy of records in memory has in the place of bytes that are not read as text.
UNREADABLE_BYTES = {"unreadable": "bytes"}
_SCALARS = frozenset((str, int, float, bool, type(None)))


def column_shapes(schema: Any, json_is_parsed: bool = False) -> tuple[Shape, ...]:
    """The shapes of those columns of an Arrow schema that have anything to restore."""
    types = require("pyarrow", "hf").types

    def shape_of(name: str, type: Any, nested: bool = True) -> Shape | None:
        if types.is_dictionary(type):
            return shape_of(name, type.value_type, nested)
        if types.is_struct(type):
            return Shape(name, "struct", tuple(filter(None, (shape_of(field.name, field.type) for field in type))))
        if types.is_map(type):
            return Shape(name, "map", tuple(filter(None, [shape_of("", type.item_type)])))
        if types.is_nested(type) and hasattr(type, "value_field"):  # Any of Arrow's five kinds of list.
            item = shape_of("", type.value_type)
            return Shape(name, "list", (item,)) if item else None
        if getattr(type, "extension_name", None) == "arrow.json":
            return None if json_is_parsed else Shape(name, "json")
        if "binary" in str(type):
            return Shape(name, "bytes")
        # Arrow's JSON reader takes "2024-05-01" for a time in seconds, which Parquet keeps in milliseconds.
        if nested and types.is_timestamp(type) and type.unit in ("s", "ms"):
            return Shape(name, "date")
        return Shape(name, "printed") if types.is_temporal(type) or types.is_decimal(type) else None

    return tuple(filter(None, (shape_of(field.name, field.type, nested=False) for field in schema)))


def shapes_to_restore(columns: tuple[Shape, ...], options: ReadOptions) -> list[Shape]:
    """The shapes of the columns that the schema or a filter may use."""

    def is_wanted(shape: Shape) -> bool:  # A filter compares dates and decimals as Arrow gives them.
        return options.may_use(shape.name) or (options.is_filtered(shape.name) and shape.kind != "printed")

    return list(filter(is_wanted, columns)) if options.restore_records else []


def restorer(columns: tuple[Shape, ...], options: ReadOptions) -> Callable[[Any], Any]:
    """A function that restores a record with these columns, in place, and returns it. It passes errors through."""
    wanted = shapes_to_restore(columns, options)

    def restore(record: Any) -> Any:
        if isinstance(record, dict):
            _restore_fields(record, wanted)
        return record

    return restore


def _restore_fields(fields: dict[str, Any], shapes: Any) -> None:
    for shape in shapes:
        if shape.name in fields:
            fields[shape.name] = restored(fields[shape.name], shape)


def restored(value: Any, shape: Shape) -> Any:
    """A value from Arrow, as it would read from JSON."""
    match shape.kind, value:
        case "struct", dict():
            fields = {key: item for key, item in value.items() if item is not None}
            _restore_fields(fields, shape.inner)
            return fields
        case "list", list():
            return [restored(item, shape.inner[0]) for item in value]
        case "map", list():
            return {str(key): restored(item, shape.inner[0]) if shape.inner else item for key, item in value}
        case "json", str():
            try:
                return json.loads(value)
            except (ValueError, RecursionError):
                return value
        case "bytes", bytes():
            return text_or(value, value)
        case "date" | "printed", _ if value is not None:
            text = str(msgspec.to_builtins(value, enc_hook=str))
            return text.removesuffix("T00:00:00") if shape.kind == "date" else text
    return value


def with_bytes_as_text(value: Any) -> Any:
    """Any value, with the bytes in it decoded. Those that are not UTF-8 become `UNREADABLE_BYTES`."""
    if isinstance(value, bytes | bytearray):
        return text_or(value, UNREADABLE_BYTES)
    if isinstance(value, dict) and not _SCALARS.issuperset(map(type, value.values())):
        return {key: with_bytes_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _SCALARS.issuperset(map(type, value)):
        return [with_bytes_as_text(item) for item in value]
    return value


def text_or(data: bytes | bytearray, otherwise: Any) -> Any:
    """Bytes that are not text may be a picture that no one reads, so only the code that wants text refuses them."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return otherwise
