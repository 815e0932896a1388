"""Look things up in a record, or in each record of a block: by name, dotted path, column number or format string."""

import collections
import contextlib
import functools
import itertools
import json
import math
import operator
import string
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from agnostic_data.errors import DataError, RecordError, advise, excerpt, listing, suggest
from agnostic_data.sources.blocks import MISSING, Block
from agnostic_data.sources.restoring import UNREADABLE_BYTES
from agnostic_data.sources.types import fold

Field = str | int
_PACKED_UNREADABLE = msgspec.msgpack.encode(UNREADABLE_BYTES)


def find(record: Any, field: Field) -> Any:
    """The value at `field`, or MISSING.

    >>> find({"Turns ": [{"text": "hi"}]}, "turns.0.text")
    'hi'
    """
    if isinstance(record, dict) and field in record:
        return record[field]
    found = _step(record, field)
    if found is MISSING and isinstance(field, str) and "." in field:
        return functools.reduce(_step, field.split("."), record)
    return found


def _step(value: Any, key: Field) -> Any:
    """One step of a dotted path: a key, whatever its letter case, or the number of an item or a column."""
    if isinstance(value, dict) and isinstance(key, str):
        if key in value:
            return value[key]
        folded = fold(key)
        alike = [name for name in value if fold(name) == folded]
        if len(alike) > 1:
            raise RecordError(f"the field {key!r} could be any of {listing(alike)}. Spell it exactly.")
        return value[alike[0]] if alike else MISSING
    if isinstance(value, dict | list) and _is_number(key):
        items = list(value.values()) if isinstance(value, dict) else value
        return items[int(key)] if -len(items) <= int(key) < len(items) else MISSING
    return MISSING


def _is_number(key: Field) -> bool:
    return str(key).removeprefix("-").isdecimal()


def block_of(record: Any) -> Block:
    """A block of one record, to ask of it what is asked of blocks."""
    return Block([record], np.ones(1, np.int64))


@contextlib.contextmanager
def suspecting(block: Block, which: Callable[[], Any]) -> Iterator[None]:
    """Have an error name the records that `which` flags as likely causes, so that they are found in fewer tries."""
    try:
        yield
    except RecordError as error:
        error.suspects = block.numbers[which()].tolist()
        raise


def key_of(block: Block, field: Field) -> Any:
    """The one key under which the block's records hold `field`. MISSING if none has it, and None if they differ."""
    key_sets = block.key_sets()
    if key_sets == [None] and _is_number(field):
        return int(field)
    found = {MISSING if keys is None else _key_among(keys, field) for keys in key_sets}
    if _is_number(field) or "." in str(field):  # A record without the key may still have the field.
        return found.pop() if len(found) == 1 and None not in key_sets else None
    found.discard(MISSING)
    return None if len(found) > 1 else next(iter(found), MISSING)


@functools.lru_cache(1024)
def _key_among(keys: tuple[Any, ...], field: Field) -> Any:
    return field if field in keys else _step(dict(zip(keys, keys, strict=True)), field)


def values_at(block: Block, field: Field) -> list[Any]:
    """What `find` gives for each record. The list may be the block's own, so don't change it."""
    key = key_of(block, field)
    if key is None:
        return [find(record, field) for record in block.records()]
    if key is not MISSING:
        return block.values(key)
    top, *steps = str(field).split(".")
    return functools.reduce(_step_each, steps, values_at(block, top)) if steps else [MISSING] * len(block)


def _step_each(values: list[Any], key: str) -> list[Any]:
    is_index = _is_number(key) and set(map(type, values)) == {list}
    try:
        return list(map(operator.itemgetter(int(key) if is_index else key), values))
    except (LookupError, TypeError):
        return [_step(value, key) for value in values]


def each(test: Callable[[Any], Any], values: Collection[Any]) -> np.ndarray:
    """Whether each value passes a test. With a built-in test, no Python runs for each."""
    return np.fromiter(map(test, values), bool, len(values))


def lengths_of(values: Collection[Any]) -> np.ndarray:
    return np.fromiter(map(len, values), np.int64, len(values))


def are_missing(values: list[Any]) -> np.ndarray:
    return each(functools.partial(operator.is_, MISSING), values)


def are_given(block: Block, field: Field) -> np.ndarray:
    """Whether each record has the field, with a value that is neither null nor empty."""
    if key_of(block, field) is MISSING and "." not in str(field):
        return np.zeros(len(block), bool)
    values = values_at(block, field)
    return each(bool, values) & ~are_missing(values)


def with_value(record: Any, field: Field, value: Any) -> Any:
    """A copy of the record with `value` where `find` looks for `field`. A key that it lacks is added.

    >>> with_value({"Turns ": [{"text": "hi"}]}, "turns.0.text", "ho")
    {'Turns ': [{'text': 'ho'}]}
    """
    if isinstance(field, str) and "." in field and _step(record, field) is MISSING:
        field, rest = field.split(".", 1)
        value = with_value(_step(record, field), rest, value)
    if isinstance(record, list):
        items = list(record)
        items[int(field)] = value
        return items
    key = _step({name: name for name in record}, field)
    return {**record, field if key is MISSING else key: value}


def optional(record: Any, *names: str) -> Any:
    """The first of these fields that has a value, else None."""
    for name in names:
        value = find(record, name)
        if value is not MISSING and value is not None:
            return value
    return None


def required(record: Any, field: Field) -> Any:
    value = find(record, field)
    if value is MISSING:
        keys = record if isinstance(record, dict) else ()
        raise RecordError(
            f"this record has no field {field!r}; {describe(record)}.{suggest(field, keys)} Add the field, or name "
            f"the right one in {advise('schema=')}."
        )
    return value


def has_field(record: Any, field: Field) -> bool:
    """Whether the record has this field, even if its value is null."""
    return find(record, field) is not MISSING


def first_present(record: Any, names: Iterable[str]) -> str | None:
    """The first of these fields that the record has."""
    return next((name for name in names if has_field(record, name)), None)


def holds_messages(value: Any) -> bool:
    """Whether a field's value is a message or a list of messages, and not text."""
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def unclear(record: Any, example: str) -> RecordError:
    """The error for a record whose fields can't be detected. `example` is the schema to suggest."""
    only_text = isinstance(record, dict) and all(isinstance(value, str) for value in record.values())
    hint = ""
    if isinstance(record, dict) and record.keys() >= {"role", "content"}:
        hint = f" If the source is one line with a chat's messages, pass {advise(format='jsonl')}."
    elif only_text or isinstance(record, list):
        hint = f" For a table with no header, use column numbers: {advise('ad.Pair', prompt=0, response=1)}."
    return RecordError(
        f"it is not clear what this record means; {describe(record)}. Pass {advise(f'schema={example}')}.{hint}"
    )


def describe(record: Any) -> str:
    if isinstance(record, dict):
        return f"its keys are {listing(record)}" if record else "it is empty"
    return f"it is a row of {len(record)} columns" if isinstance(record, list) else f"it is {excerpt(record)}"


def is_format_string(field: Field) -> bool:
    return isinstance(field, str) and "{" in field


def format_string(fields: Iterable[Field]) -> str:
    r"""For advice: the format string, in quotes, that makes a paragraph of each field.

    >>> print(format_string(["context", "question"]))
    "{context}\n\n{question}"
    """
    return json.dumps("\n\n".join(f"{{{field}}}" for field in fields), ensure_ascii=False)


def texts_at(block: Block, field: Field, join: str | None = None, in_format: bool = False) -> list[str]:
    """Each record's text for a field or a format string. A number counts as text only inside a format string."""
    if is_format_string(field):
        pieces: list[list[str]] = []
        for literal, name in parse_format(str(field)):
            pieces += [[literal] * len(block), *([texts_at(block, name, join, True)] if name else [])]
        return list(map("".join, zip(*pieces, strict=True)))
    values = values_at(block, field)
    if are_texts(values):
        return values
    with suspecting(block, lambda: [type(value) is not str for value in values]):
        return [
            _as_text(required(block.record(at), field) if value is MISSING else value, field, join, in_format)
            for at, value in enumerate(values)
        ]


def text_at(record: Any, field: Field) -> str:
    return texts_at(block_of(record), field)[0]


def are_texts(values: list[Any]) -> bool:
    """Whether all are strings that have no half of a surrogate pair."""
    try:
        collections.deque(map(str.encode, itertools.filterfalse(str.isascii, values)), maxlen=0)
    except (TypeError, UnicodeEncodeError):
        return False
    return True


def _as_text(value: Any, field: Field, join: str | None, in_format: bool) -> str:
    if in_format and isinstance(value, list) and len(value) == 1 and type(value[0]) is int:
        value = value[0]  # A `tf.train.Example` stores a number as a list of one.
    if isinstance(value, list) and (value or join is not None) and all(isinstance(item, str) for item in value):
        if join is None:
            raise RecordError(
                f'the field {field!r} is a list of strings. Pick one, as in "{field}.0". For a side of a pair, '
                f"{advise('ad.Pair', join=' ')} joins them."
            )
        value = join.join(value)
    elif in_format and type(value) in (int, float) and abs(value) < math.inf:  # NaN fails this test too.
        value = str(value)
    return checked_text(value, field)


def check_no_bytes(value: Any, what: str) -> None:
    """Refuse a value with bytes anywhere in it. The readers decode those that are UTF-8, so any others are not."""
    if isinstance(value, str) or _surely_has_no_bytes(value):
        return
    items = [value]
    for item in items:  # The list grows as we go.
        if isinstance(item, str):
            continue
        if isinstance(item, bytes) or item == UNREADABLE_BYTES:
            raise RecordError(f"{what} holds bytes that are not valid UTF-8. Decode them to text first.")
        if isinstance(item, dict):
            items += item.values()
        elif isinstance(item, list):
            items += item


def _surely_has_no_bytes(value: Any) -> bool:
    """MessagePack starts any bytes with one of three marks, and packs a value many times faster than we can walk it."""
    try:
        packed = msgspec.msgpack.encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return False
    return not (0xC4 in packed or 0xC5 in packed or 0xC6 in packed or _PACKED_UNREADABLE in packed)


def is_text(value: Any) -> bool:
    return type(value) is str and (value.isascii() or are_texts([value]))


def checked_text(value: Any, field: Field) -> str:
    if not isinstance(value, str):
        check_no_bytes(value, f"the field {field!r}")
        found = "null" if value is None else excerpt(value)
        raise RecordError(f"the field {field!r} is {found}, not text. Fix the record, or name another field.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise RecordError(f"the field {field!r} holds {half}, half of a surrogate pair. Remove it.") from None
    return value


def top_level_names(field: Field) -> list[Field]:
    """The keys or column numbers of a record that `field` may use."""
    if is_format_string(field):
        return [top for _, name in parse_format(str(field)) if name for top in top_level_names(name)]
    if isinstance(field, int) or field.isdecimal():
        return [int(field)]
    return [fold(field), fold(field.partition(".")[0])]


@functools.lru_cache
def parse_format(pattern: str) -> list[tuple[str, str | None]]:
    """Each literal text with the field name that follows it. `str.format` is unsafe: it follows attributes too."""
    try:
        parsed = list(string.Formatter().parse(pattern))
        if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            raise ValueError("only a field's name may stand in braces")
    except ValueError as error:
        raise DataError(f"The format string {pattern!r} is wrong ({error}). Write a brace itself twice.") from None
    return [(text, name) for text, name, _, _ in parsed]
