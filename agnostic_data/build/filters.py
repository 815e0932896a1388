"""The notation of `filters=`, which is pyarrow's: check what the user wrote, and bring it into one form."""

import datetime
import decimal
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from agnostic_data.errors import DataError, advise, check_choice, excerpt
from agnostic_data.schemas.fields import top_level_names
from agnostic_data.sources.types import ReadOptions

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
    if isinstance(value, bytes):  # The readers decode those that are UTF-8, too.
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return value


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
