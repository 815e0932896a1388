"""`filters=`: check what the user wrote, and apply it to blocks of records.

The notation is pyarrow's. Nulls and NaN behave as they do there, and a missing field is null.
"""

import datetime
import decimal
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from agnostic_data.errors import DataError, RecordError, advise, check_choice, excerpt, listing, suggest
from agnostic_data.schemas.fields import are_missing, each, top_level_names, values_at
from agnostic_data.sources.blocks import MISSING, Block
from agnostic_data.sources.restoring import text_or
from agnostic_data.sources.types import ReadOptions, fold

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
OPERATORS = (*COMPARISONS, "in", "not in")

# Only values of one kind can be compared. Messages use these words.
NUMBER, BOOLEAN, TEXT, BYTES = "a number", "a boolean", "text", "bytes"
TIME, ZONED_TIME = "a date or time", "a time with a zone"
KINDS = {int: NUMBER, float: NUMBER, bool: BOOLEAN, str: TEXT, bytes: BYTES}

TOPIC = "filters"  # Of the notice that counts the records that they leave out.
FILTERED = "this is the first record that the filters leave out."
NONE_KEPT = "The filters keep no record. Loosen them."

_NULL_CELLS = frozenset(("", "na", "n/a", "#n/a", "null", "none"))
_BOOLEAN_CELLS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXACT_FLOATS = 2.0**53
_EXAMPLE = advise('filters=[("score", ">=", 3)]')


class Condition(NamedTuple):
    field: str
    operator: str
    values: tuple[Any, ...]  # A comparison has exactly one.
    kind: str | None  # That of the values. None if there are none but null.


class Filters(NamedTuple):
    """A record is kept if it meets every condition of any one of the alternatives."""

    alternatives: tuple[tuple[Condition, ...], ...]

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(condition.field for conditions in self.alternatives for condition in conditions))

    @property
    def waived(self) -> set[str]:
        """The fields of conditions that every record meets, by which the user says to pay them no heed."""
        return {one.field for some in self.alternatives for one in some if one.operator == "not in" and not one.values}


def parse_filters(given: Any) -> Filters | None:
    """Check the user's `filters`. None and an empty list both keep every record."""
    if given is None or (isinstance(given, list | tuple) and not given):
        return None
    if _is_list_of(_is_condition, given):
        given = [given]
    if not _is_list_of(lambda conditions: _is_list_of(_is_condition, conditions), given):
        raise DataError(
            f"filters is {excerpt(given)}. Pass a list of conditions, as in {_EXAMPLE}, "
            "or a list of such lists to keep the records that meet any one."
        )
    return Filters(tuple(tuple(_condition(*condition) for condition in conditions) for conditions in given))


def with_filtered_columns(options: ReadOptions, filters: Filters | None) -> ReadOptions:
    """Tell the readers which fields the filters look at."""
    if filters is None:
        return options
    return replace(
        options, filtered=tuple(sorted({str(top) for one in filters.fields for top in top_level_names(one)}))
    )


def filters_key(filters: Filters | None) -> list[str]:
    """What the filters add to a cache key. It is their repr, since JSON spells NaN, infinity and null alike."""
    return [] if filters is None else [repr(filters)]


def plain_value(value: Any) -> Any:
    """A value in the Python type that stands for its kind."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, decimal.Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    if type(value) is datetime.date:
        return datetime.datetime.combine(value, datetime.time())
    return text_or(value, value) if isinstance(value, bytes) else value  # The readers decode UTF-8, too.


def kind_of(value: Any) -> str | None:
    """The kind of a plain value, or None if it can't be compared."""
    if isinstance(value, datetime.datetime):
        return TIME if value.utcoffset() is None else ZONED_TIME
    return KINDS.get(type(value))


def _is_list_of(is_item: Callable[[Any], bool], given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(map(is_item, given))


def _is_condition(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 3 and isinstance(given[1], str)


def _condition(field: Any, operator: str, given: Any) -> Condition:
    if _is_list_of(lambda key: isinstance(key, str), field):  # This is how pyarrow names a nested field.
        field = ".".join(field)
    if not isinstance(field, str | int) or isinstance(field, bool) or field == "" or "{" in str(field):
        raise DataError(f"A filter's field is {excerpt(field)}. Pass its name first, as in {_EXAMPLE}.")
    check_choice(f"The operator of the filter on {field!r}", operator, OPERATORS)
    start = f"The filter on {field!r} has {operator!r} before {excerpt(given)}."
    is_collection = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    if operator not in COMPARISONS and not is_collection:
        raise DataError(f"{start} Pass a list of values there.")
    if operator in COMPARISONS and (is_collection or given is None):
        raise DataError(f"{start} To look for null or for several values, use 'in' or 'not in' with a list of them.")
    values = [plain_value(value) for value in (given if is_collection else [given])]
    kinds = {kind_of(value) for value in values if value is not None}
    if None in kinds or len(kinds) > 1:
        raise DataError(f"{start} Pass numbers, text, booleans or dates, and only one of these kinds.")
    # Sorted, since the order of a set changes from run to run.
    return Condition(str(field), operator, tuple(sorted(values, key=repr)), next(iter(kinds), None))


class RecordFilter:
    """Applies the filters to one block after another. Without any, it keeps every record."""

    def __init__(self, filters: Filters | None, options: ReadOptions) -> None:
        self._filters = filters
        # The columns whose decimals and dates became text when a `Dataset` was copied to JSONL.
        self._printed = {fold(shape.name) for shape in options.shapes if shape.kind == "printed"}
        # The formats whose values may be text that spells a number. Parquet and Arrow are such when read for a `map`.
        self._tables = ("csv", "tsv", *(("parquet", "arrow") if options.whole_records else ()))
        self.unseen = filters.fields if filters else []  # The filters' fields that no record has had so far.
        self.keys: list[str] = []  # Those of the first record, for advice.

    def keeps(self, block: Block) -> np.ndarray:
        """Whether each record is kept. As with `and` and `or`, a condition sees only the records that it can decide."""
        if self._filters is None or not len(block):
            return np.ones(len(block), bool)
        if self.unseen:
            if not self.keys and (keys := next(filter(None, block.key_sets()), None)):
                self.keys = [*map(str, keys), *block.unread]
            self.unseen = [field for field in self.unseen if are_missing(values_at(block, field)).all()]
        kept = np.zeros(len(block), bool)
        for conditions in self._filters.alternatives:
            passing = ~kept
            for condition in conditions:
                if passing.any():
                    values = list(itertools.compress(values_at(block, condition.field), passing.tolist()))
                    has_cells = block.format in self._tables or fold(condition.field) in self._printed
                    passing[passing.copy()] = _meet(values, condition, has_cells)
            kept |= passing
        return kept


def check_fields_were_seen(label: str, unseen: Iterable[str], keys: list[str]) -> None:
    """Refuse a filter on a field that no record of the whole source has, since its name is surely wrong."""
    for field in unseen:
        known = f" Their fields include {listing(keys)}.{suggest(field, keys)}" if keys else ""
        raise DataError(f"{label}: no record has the field {field!r}.{known} Name the right one in the filters.")


def _meet(values: list[Any], condition: Condition, has_cells: bool) -> np.ndarray:
    """Whether each value meets the condition."""
    ready = {type for type, kind in KINDS.items() if kind == condition.kind}
    if not ready.issuperset(map(type, values)):
        values = [value if type(value) in ready else _comparable(value, condition, has_cells) for value in values]
    if condition.operator in COMPARISONS:
        met = each(functools.partial(operator.is_not, None), values)
        given = itertools.compress(values, met.tolist())
        met[met.copy()] = list(map(COMPARISONS[condition.operator], given, itertools.repeat(condition.values[0])))
        return met
    found = each(frozenset(condition.values).__contains__, values)
    if any(value != value for value in condition.values):  # NaN equals nothing, yet a list that has one finds it.
        found |= np.fromiter(map(operator.ne, values, values), bool, len(values))
    return found if condition.operator == "in" else ~found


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
