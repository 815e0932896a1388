"""Take from each record the values that ``tokenize(columns=...)`` keeps beside its tokens.

The source's first records settle each column's kind before any task starts. So which records are bad does not depend
on how the work is shared out.
"""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from agnostic_data.build.filtering import Sieve
from agnostic_data.build.filters import Filters
from agnostic_data.build.mapping import Mapper, MapRun, Several
from agnostic_data.errors import DataError, RecordError, excerpt, suggest
from agnostic_data.schemas.fields import MISSING, checked_text, describe, find
from agnostic_data.sources.array_record import ARRAY_RECORD
from agnostic_data.sources.file_formats import DATA_SUFFIXES, WHOLE_FILE, format_of
from agnostic_data.sources.reading import map_records
from agnostic_data.sources.tables import CSV, TSV
from agnostic_data.sources.tfrecord import TFRECORD
from agnostic_data.sources.types import ReadOptions, Records, plain_name
from agnostic_data.store.origins import SourceFile

Kind = Literal["number", "boolean", "string", "unknown"]  # It is unknown until `past_nulls` has looked further.

_KINDS: dict[type, Kind] = {int: "number", float: "number", bool: "boolean", str: "string"}
_TABLES = (CSV.name, TSV.name)
_TF_EXAMPLES = (TFRECORD.name, ARRAY_RECORD.name)
_BOOLEANS = {"true": True, "false": False}
_WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})")
_FRACTION = re.compile(r"[-+]?(?=.*[.e])((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_INT64 = range(-(2**63), 2**63)
# How other tools write a missing number. In a column of text these are words, and "NA" is Namibia.
_NULLS = frozenset(("na", "n/a", "#n/a", "<na>", "nan", "null", "none"))
_SAMPLED_FILES = 8
_SAMPLED_RECORDS = 2000


class Column(NamedTuple):
    name: str
    kind: Kind


def check_columns(columns: Any) -> tuple[str, ...]:
    """The names that the user passed, sorted, since their order must not change the cache key."""
    if columns is None:
        return ()
    if not isinstance(columns, list | tuple) or not all(isinstance(name, str) and name for name in columns):
        raise DataError(f'columns is {excerpt(columns)}. Pass a list of names, such as ["label"].')
    return tuple(sorted(set(columns)))


def reading_columns(options: ReadOptions, names: Sequence[str]) -> ReadOptions:
    """Have the readers of Parquet and Arrow read these columns too."""
    keys = {plain_name(key) for name in names for key in (name, name.partition(".")[0])}
    return replace(options, extra_columns=tuple(sorted({*options.extra_columns, *keys})))


def settle_columns(names: Sequence[str], format: str, record: Any) -> tuple[Column, ...]:
    """The columns of a source that starts with `record`, which is from a file of this format."""
    return tuple(Column(name, _kind(_value(record, name, format))) for name in names)


class _Source(Protocol):
    """What it takes to read a source's records."""

    @property
    def files(self) -> list[SourceFile]: ...
    @property
    def options(self) -> ReadOptions: ...
    @property
    def filters(self) -> Filters | None: ...
    @property
    def mapper(self) -> Mapper | None: ...


def past_nulls(source: _Source, columns: Sequence[Column]) -> tuple[Column, ...]:
    """The columns, where each that starts with a value such as "NA" has the kind of its next other value."""

    def settled(name: str) -> Column:
        return Column(name, next((kind for kind in map(_kind, _sample(source, name)) if kind != "unknown"), "string"))

    return tuple(settled(one.name) if one.kind == "unknown" else one for one in columns)


def with_floats(source: _Source, first: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A stream's first values. A whole number becomes a float, if a sample of its column has any float."""
    return {
        name: values.astype(float) if values.dtype.kind == "i" and float in map(type, _sample(source, name)) else values
        for name, values in first.items()
    }


def values_of(columns: Sequence[Column], record: Any, format: str) -> list[Any]:
    """A record's value in each column."""
    values = []
    for name, kind in columns:
        value = _value(record, name, format, keep_text=kind == "string")
        if _KINDS[type(value)] != kind:
            if _kind(value) == "unknown":
                raise RecordError(f"the column {name!r} has no value here, only {value!r}. Give it one.")
            raise RecordError(
                f"the column {name!r} is {excerpt(value)} here, but its first value is a {kind}. "
                "Give it one type in every record."
            )
        values.append(value)
    return values


def as_arrays(columns: Sequence[Column], rows: Sequence[Sequence[Any]]) -> dict[str, np.ndarray]:
    """An array for each column, from what `values_of` gave for some documents."""
    return {
        name: np.array([row[at] for row in rows], object if kind == "string" else None)
        for at, (name, kind) in enumerate(columns)
    }


def _kind(value: Any) -> Kind:
    return "unknown" if type(value) is str and value.strip().lower() in _NULLS else _KINDS[type(value)]


def _sample(source: _Source, name: str) -> Iterator[Any]:
    """A column's values in the first records of a few files from all over the source. Bad records have none."""
    first, *others = source.files
    files = [first, *(file for file in others if not file.optional or file.suffix in DATA_SUFFIXES)]
    files = files[:: math.ceil(len(files) / _SAMPLED_FILES)]
    start = replace(WHOLE_FILE, take=_SAMPLED_RECORDS // len(files))

    def shaped(format: str, records: Records) -> Records:
        kept = Sieve(source.filters, source.options).kept(records, format)
        for line, record in MapRun(source.mapper, source.options).over(kept) if source.mapper else kept:
            yield from ((line, one) for one in (record.records if isinstance(record, Several) else [record]))

    for file in files:
        format = format_of(file, source.options)
        value_in, ahead = functools.partial(_value, name=name, format=format), functools.partial(shaped, format)
        found = map_records(value_in, file, start, source.options, format=format, on_bad=lambda *_: None, ahead=ahead)
        with contextlib.closing(found):
            yield from (value for _, value in found if value is not None)


def _value(record: Any, name: str, format: str, keep_text: bool = False) -> Any:
    """A number, a boolean or a string. Anything else is a `RecordError`."""
    value = record[name] if isinstance(record, dict) and name in record else _look_up(record, name)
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


def _look_up(record: Any, name: str) -> Any:
    # Parquet's other columns are not read, so where columns have names, a number can't stand for one.
    is_a_position = isinstance(record, dict) and name.lstrip("-").partition(".")[0].isdecimal()
    if is_a_position or (value := find(record, name)) is MISSING:
        hint = suggest(name, record if isinstance(record, dict) else ())
        raise RecordError(f"this record lacks the column {name!r}; {describe(record)}.{hint} Give it a value.")
    return value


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
