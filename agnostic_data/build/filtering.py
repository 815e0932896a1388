"""Apply filters to records. Nulls and NaN behave as they do in pyarrow, and a missing field is null."""

import datetime
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from agnostic_data.build.filters import (
    BOOLEAN,
    COMPARISONS,
    KINDS,
    NUMBER,
    TEXT,
    TIME,
    ZONED_TIME,
    Condition,
    Filters,
    kind_of,
    plain_value,
)
from agnostic_data.errors import DataError, RecordError, excerpt, listing, suggest
from agnostic_data.schemas.fields import MISSING, find
from agnostic_data.sources.columnar import ARROW, PARQUET
from agnostic_data.sources.tables import CSV, TSV
from agnostic_data.sources.types import NOT_RECORDS, ReadOptions, Records, UnreadColumns, fold
from agnostic_data.store.origins import Notice

Test = Callable[[Any], bool]

FILTERED_OUT: Any = object()  # Stands in the place of a record that the filters drop, so that it keeps its number.
TOPIC = "filters"  # Of the notice that counts those.
NONE_KEPT = "The filters keep no record. Loosen them."

_NULL_CELLS = frozenset(("", "na", "n/a", "#n/a", "null", "none"))
_BOOLEAN_CELLS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXACT_FLOATS = 2.0**53
_PASSED_ON = (RecordError, *NOT_RECORDS)


class Sieve:
    """Sifts the records of one slice after another. Without filters it leaves them as they are."""

    def __init__(self, filters: Filters | None, options: ReadOptions) -> None:
        self._filters = filters
        # The columns whose decimals and dates became text when a `Dataset` was copied to JSONL.
        self._printed = {fold(shape.name) for shape in options.shapes if shape.kind == "printed"}
        # The formats whose values may be text that spells a number. Parquet and Arrow are such when read for a `map`.
        self._tables = (CSV.name, TSV.name, *((PARQUET.name, ARROW.name) if options.whole_records else ()))
        self.unseen = filters.fields if filters else []  # The filters' fields that no record has had so far.
        self.keys: list[str] = []  # Those of the first record, for advice.
        self._num_dropped = 0
        self._first_dropped = 0

    def sift(self, records: Records, format: str) -> Records:
        """What a reader yields, with `FILTERED_OUT` or an error in the place of each record that is not kept."""
        if self._filters is None:
            return records
        is_table = format in self._tables
        alternatives = [
            functools.reduce(_both, [_test(one, is_table or fold(one.field) in self._printed) for one in conditions])
            for conditions in self._filters.alternatives
        ]
        return self._sifted(records, functools.reduce(_either, alternatives))

    def kept(self, records: Records, format: str) -> Records:
        """Like `sift`, for a caller that does not number the records."""
        return (found for found in self.sift(records, format) if found[1] is not FILTERED_OUT)

    def take_notices(self, file: int) -> list[Notice]:
        """What was dropped since the last call, which all came from this file."""
        count, self._num_dropped = self._num_dropped, 0
        text = "this is the first record that the filters leave out."
        return [Notice(TOPIC, text, amount=count, num_records=count, file=file, line=self._first_dropped)] * bool(count)

    def _sifted(self, records: Records, is_kept: Test) -> Records:
        unread: list[str] = []
        for line, record in records:
            if type(record) is dict or not isinstance(record, _PASSED_ON):
                try:
                    if self.unseen:
                        self._look_for_fields(record, unread)
                    if not is_kept(record):
                        if not self._num_dropped:
                            self._first_dropped = line
                        self._num_dropped += 1
                        record = FILTERED_OUT  # noqa: PLW2901
                except RecordError as error:
                    record = error  # noqa: PLW2901
            elif isinstance(record, UnreadColumns):
                unread = record.names
            yield line, record

    def _look_for_fields(self, record: Any, unread: list[str]) -> None:
        if not self.keys and isinstance(record, dict):
            self.keys = [*map(str, record), *unread]
        self.unseen = [field for field in self.unseen if find(record, field) is MISSING]


def check_fields_were_seen(label: str, unseen: Iterable[str], keys: list[str]) -> None:
    """Refuse a filter on a field that no record of the whole source has, since its name is surely wrong."""
    for field in unseen:
        known = f" Their fields include {listing(keys)}.{suggest(field, keys)}" if keys else ""
        raise DataError(f"{label}: no record has the field {field!r}.{known} Name the right one in the filters.")


def _both(first: Test, second: Test) -> Test:
    return lambda record: first(record) and second(record)


def _either(first: Test, second: Test) -> Test:
    return lambda record: first(record) or second(record)


def _test(condition: Condition, has_cells: bool) -> Test:
    """A function that says whether a record meets the condition. It runs for every record, so it must be quick."""
    field, path = condition.field, condition.field.split(".")
    is_nested = len(path) > 1
    ready_types = {type for type, kind in KINDS.items() if kind == condition.kind}
    if condition.operator in COMPARISONS:
        holds, wanted, null_is_kept = COMPARISONS[condition.operator], condition.values[0], False
    else:
        holds = _is_in if condition.operator == "in" else _is_not_in
        wanted = frozenset(value if value == value else _NAN for value in condition.values)
        null_is_kept = holds(None, wanted)

    def test(record: Any) -> bool:
        try:  # Try the exact spelling first, since `find` is slow.
            value = (
                functools.reduce(operator.getitem, path, record) if is_nested and field not in record else record[field]
            )
        except (KeyError, TypeError):
            value = find(record, field)
        if type(value) not in ready_types and (value := _comparable(value, condition, has_cells)) is None:
            return null_is_kept
        return holds(value, wanted)

    return test


_NAN = object()  # Stands for NaN in a set. In pyarrow NaN equals nothing, yet it is found in a list that has one.


def _is_in(value: Any, values: Any) -> bool:
    return (value if value == value else _NAN) in values


def _is_not_in(value: Any, values: Any) -> bool:
    return (value if value == value else _NAN) not in values


def _comparable(found: Any, condition: Condition, has_cells: bool) -> Any:
    """A field's value as one of the condition's kind, or None if it is null."""
    if found is None or found is MISSING:
        return None
    kind = condition.kind
    if type(found) is str and (has_cells or kind in (TIME, ZONED_TIME)):  # JSON has dates only as text.
        value = _read_cell(found, kind)
        if value is None or (kind == NUMBER and type(value) is float):
            return value
    elif kind == TEXT and isinstance(found, datetime.date):  # A config has dates only as text.
        value = found.isoformat()
    else:
        value = plain_value(found)
    if kind is None:
        return True  # The condition only asks whether it is null.
    if kind_of(value) != kind:
        raise RecordError(
            f"the field {condition.field!r} is {excerpt(found)}, but a filter compares it with {kind}. "
            "Fix the record or the filter."
        )
    return value


def _read_cell(cell: str, kind: str | None) -> Any:
    """The value of this kind that the text spells, None if it spells null, or else the text itself."""
    try:
        if kind == NUMBER:
            number = float(cell)
            return int(cell) if abs(number) >= _EXACT_FLOATS and cell.strip(" +-").isdecimal() else number
        if kind == BOOLEAN:
            return _BOOLEAN_CELLS[cell.strip().lower()]
        if kind in (TIME, ZONED_TIME):
            return datetime.datetime.fromisoformat(cell.strip())
    except (ValueError, KeyError):
        return None if cell.strip().lower() in _NULL_CELLS else cell
    return None if kind is None and not cell else cell
