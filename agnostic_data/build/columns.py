"""Take from each record the values that ``tokenize(columns=...)`` keeps beside its tokens.

The source's first records settle each column's kind before any task starts. So which records are bad does not depend
on how the work is shared out.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from agnostic_data.errors import DataError, RecordError, excerpt, suggest
from agnostic_data.schemas.fields import are_missing, are_texts, checked_text, describe, suspecting, values_at
from agnostic_data.schemas.schema import Examples
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.types import ReadOptions, plain_name

Sample = Callable[[Callable[[Block], Any]], Iterator[Any]]  # See `Source.sample`.
Kind = Literal["number", "boolean", "string", "unknown"]  # It is unknown until `past_nulls` has looked further.

_KINDS: dict[type, Kind] = {int: "number", float: "number", bool: "boolean", str: "string"}
_TABLES = ("csv", "tsv")
_TF_EXAMPLES = ("tfrecord", "array_record")
_BOOLEANS = {"true": True, "false": False}
_WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})")
_FRACTION = re.compile(r"[-+]?(?=.*[.e])((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_INT64 = range(-(2**63), 2**63)
# How other tools write a missing number. In a column of text these are words, and "NA" is Namibia.
_NULLS = frozenset(("na", "n/a", "#n/a", "<na>", "nan", "null", "none"))


class Column(NamedTuple):
    name: str
    kind: Kind


def check_columns(columns: Any, argument: str = "columns") -> tuple[str, ...]:
    """The names that the user passed, sorted, since their order must not change the cache key."""
    if columns is None:
        return ()
    if not isinstance(columns, list | tuple) or not all(isinstance(name, str) and name for name in columns):
        raise DataError(f'{argument} is {excerpt(columns)}. Pass a list of names, such as ["label"].')
    return tuple(sorted(set(columns)))


def reading_columns(options: ReadOptions, names: Sequence[str]) -> ReadOptions:
    """Have the readers of Parquet and Arrow read these columns too."""
    keys = {plain_name(key) for name in names for key in (name, name.partition(".")[0])}
    return replace(options, extra_columns=tuple(sorted({*options.extra_columns, *keys})))


def settle_columns(names: Sequence[str], first: Block) -> tuple[Column, ...]:
    """The columns of a source whose first record is alone in this block."""
    return tuple(Column(name, _kind(_values(first, name)[0])) for name in names)


def past_nulls(columns: Sequence[Column], sample: Sample) -> tuple[Column, ...]:
    """The columns, where each that starts with a value such as "NA" has the kind of its next other value."""

    def settled(name: str) -> Column:
        return Column(name, next((kind for kind in map(_kind, _sampled(sample, name)) if kind != "unknown"), "string"))

    return tuple(settled(one.name) if one.kind == "unknown" else one for one in columns)


def with_floats(first: dict[str, np.ndarray], sample: Sample) -> dict[str, np.ndarray]:
    """A stream's first values. A whole number becomes a float, if a sample of its column has any float."""
    return {
        name: values.astype(float)
        if values.dtype.kind == "i" and float in map(type, _sampled(sample, name))
        else values
        for name, values in first.items()
    }


def values_of(column: Column, block: Block) -> np.ndarray:
    """Each record's value in a column, as Python objects."""
    name, kind = column
    values = _values(block, name, keep_text=kind == "string")
    if any(_KINDS[one] != kind for one in set(map(type, values))):
        value = next(value for value in values if _KINDS[type(value)] != kind)
        if _kind(value) == "unknown":
            raise RecordError(f"the column {name!r} has no value here, only {value!r}. Give it one.")
        raise RecordError(
            f"the column {name!r} is {excerpt(value)} here, but its first value is a {kind}. "
            "Give it one type in every record."
        )
    return np.array(values, object)


def as_arrays(columns: Sequence[Column], batch: Sequence[Examples]) -> dict[str, np.ndarray]:
    """An array for each column, with a value for each example of a batch."""
    joined = {column: np.concatenate([examples.columns[column.name] for examples in batch]) for column in columns}
    return {name: values if kind == "string" else np.array(values.tolist()) for (name, kind), values in joined.items()}


def _kind(value: Any) -> Kind:
    return "unknown" if type(value) is str and value.strip().lower() in _NULLS else _KINDS[type(value)]


def _sampled(sample: Sample, name: str) -> Iterator[Any]:
    """A column's values in the sample. Bad records have none."""
    return itertools.chain.from_iterable(sample(lambda block: _values(block, name)))


def _values(block: Block, name: str, keep_text: bool = False) -> list[Any]:
    """Each record's number, boolean or string. Anything else is a `RecordError`."""
    # Parquet's other columns are not read, so where columns have names, a number can't stand for one.
    is_a_position = name.lstrip("-").partition(".")[0].isdecimal()
    is_refused = is_a_position and any(keys is not None and name not in keys for keys in block.key_sets())
    if is_refused or are_missing(values := values_at(block, name)).any():
        record = block.record(0)
        hint = suggest(name, record if isinstance(record, dict) else ())
        raise RecordError(f"this record lacks the column {name!r}; {describe(record)}.{hint} Give it a value.")
    types = set(map(type, values))
    if block.format in _TABLES and types == {str}:
        cells = {cell: _value(cell, name, block.format, keep_text) for cell in set(values)}
        return list(map(cells.__getitem__, values))
    if block.format not in _TABLES and (types == {bool} or (types == {str} and are_texts(values))):
        return values
    if types <= {int, float} and all(map((2.0**63).__gt__, map(abs, values))):
        return values  # NaN fails that test too.
    with suspecting(block, lambda: [value is None for value in values]):
        return [_value(value, name, block.format, keep_text) for value in values]


def _value(value: Any, name: str, format: str, keep_text: bool) -> Any:
    if format in _TF_EXAMPLES and isinstance(value, list) and len(value) == 1:
        value = value[0]  # A `tf.train.Example` stores a number as a list of one.
    elif format in _TABLES and isinstance(value, str):
        value = (value if keep_text else _parsed(value)) if value.strip() else None
    elif isinstance(value, np.generic):
        value = value.item()
    if value is None or (type(value) is float and math.isnan(value)):
        raise RecordError(f"the column {name!r} has no value here. Give it one.")
    if type(value) not in _KINDS:
        raise RecordError(
            f"the column {name!r} is {excerpt(value)}, not a number, a boolean or a string. "
            "Fix the record, or name a value inside it by a dotted path."
        )
    if type(value) is int and value not in _INT64:
        raise RecordError(f"the column {name!r} holds a whole number that does not fit int64. Write it as a string.")
    return checked_text(value, name) if type(value) is str else value


def _parsed(cell: str) -> Any:
    """The number or boolean that a table's cell plainly is, or else its text.

    >>> [_parsed(cell) for cell in ("7", "-0.5", "1e3", "TRUE", "007", "1,000", "nan")]
    [7, -0.5, 1000.0, True, '007', '1,000', 'nan']
    """
    text = cell.strip().lower()
    if _WHOLE_NUMBER.fullmatch(text) and int(text) in _INT64:
        return int(text)
    if _FRACTION.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return _BOOLEANS.get(text, cell)
