"""What every reader yields: consecutive records, which are worked on together and not one by one."""

import contextlib
import copy
import enum
import itertools
import operator
import struct
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from agnostic_data.errors import RecordError
from agnostic_data.store.origins import Notice

T = TypeVar("T")
Which = slice | np.ndarray


class _Missing(enum.Enum):  # Unlike a plain object, it is still itself after pickling.
    MISSING = 0


MISSING: Any = _Missing.MISSING  # In the place of a field that a record lacks.
# A reader that gathers its records ends a block at either size.
_MOST_BYTES = 1 << 20
_MOST_RECORDS = 1 << 13


class Block:
    """Good records of one slice, in order. Where blocks end means nothing, so nothing stored may depend on it.

    This class holds a list of records. A subclass holds columns, and makes records only on demand.

    Attributes:
        lines: Each record's line, counted from 1.
        numbers: Each record's number in its slice, from 0. Bad records have numbers too.
        stop: How many of the slice's records, good or bad, have been read by the end of this block.
        skipped: The bad records and the notices that come before the first record, each with its line.
        unread: The file's columns that are left out of the records.
        format: The name of the file's format.

    >>> block = Block([{"text": "a"}, {"text": "b", "ids": [7]}], np.array([1, 3]))
    >>> block.values("text"), block.key_sets(), block.take(np.array([1])).lines.tolist()
    (['a', 'b'], [('text',), ('text', 'ids')], [3])
    """

    skipped: Sequence[tuple[int, RecordError | Notice]] = ()
    unread: Sequence[str] = ()
    format = ""

    def __init__(self, records: Any, lines: np.ndarray, numbers: np.ndarray | None = None) -> None:
        self._held = records
        self._values: dict[str | int, list[Any]] = {}
        self._key_sets: list[tuple[str, ...] | None] | None = None
        self.lines = lines
        self.numbers = np.arange(len(lines)) if numbers is None else numbers
        self.stop = len(lines)

    def __len__(self) -> int:
        return len(self.lines)

    def records(self) -> list[Any]:
        return self._held

    def record(self, index: int) -> Any:
        return self._held[index]

    def key_sets(self) -> list[tuple[str, ...] | None]:
        """The distinct sequences of keys, in order of first appearance. None stands for records that are not dicts."""
        if self._key_sets is None:
            self._key_sets = _key_sets(self.records())
        return self._key_sets

    def values(self, key: str | int) -> list[Any]:
        """Each record's value under exactly this key or index, or `MISSING`. The list must not be changed."""
        if key not in self._values:
            self._values[key] = self._column(key)
        return self._values[key]

    def number_lists(self, key: str | int) -> tuple[np.ndarray, np.ndarray] | None:
        """A field's lists end to end, and int64 offsets. None unless all are lists of ints, or Arrow's of numbers."""
        lists = self.values(key)
        # As in numpy, a boolean among ints counts as one. A list that starts with a boolean is left to the caller.
        if set(map(type, lists)) != {list} or any(one and type(one[0]) is not int for one in lists):
            return None
        try:  # This is twice as fast as numpy's own conversion, and it refuses floats.
            packed = bytearray().join([struct.pack(f"{len(one)}q", *one) for one in lists])
        except (struct.error, TypeError):
            return None
        return np.frombuffer(packed, np.int64), np.cumsum([0, *map(len, lists)], dtype=np.int64)

    def typed_lists(self, key: str | int) -> tuple[np.ndarray, np.ndarray] | None:
        """Like `number_lists`, where a list's items may be rows of one length. None unless the file has a type."""
        return None

    def take(self, which: Which) -> Self:
        """The records that a slice, an array of indices or a mask picks, with nothing `skipped` before them."""
        which = np.flatnonzero(which) if isinstance(which, np.ndarray) and which.dtype == bool else which
        block = copy.copy(self)
        block.lines, block.numbers, block.skipped = self.lines[which], self.numbers[which], ()
        block._held, block._values = self._select(which), {}
        block._key_sets = self._key_sets if len(block) and len(self._key_sets or ()) == 1 else None
        return block

    def with_records(self, records: list[Any], which: Which | None = None) -> "Block":
        """Other records in the places of these, or of those that `which` picks."""
        which = slice(None) if which is None else which
        block = Block(records, self.lines[which], self.numbers[which])
        block.stop, block.unread, block.format = self.stop, self.unread, self.format
        return block

    def _select(self, which: Which) -> Any:
        return _picked(self._held, which)

    def _column(self, key: str | int) -> list[Any]:
        records = self.records()
        if isinstance(key, str) or set(map(type, records)) == {list}:  # A string would give one of its characters.
            with contextlib.suppress(LookupError, TypeError):
                return list(map(operator.itemgetter(key), records))
        return [_value_of(record, key) for record in records]


class Columns(Block):
    """Records that all have the same keys, held as a list for each key."""

    _held: dict[str, list[Any]]

    def records(self) -> list[Any]:
        return list(map(dict, map(zip, itertools.repeat(self._held), zip(*self._held.values(), strict=True))))

    def record(self, index: int) -> Any:
        return {key: values[index] for key, values in self._held.items()}

    def key_sets(self) -> list[tuple[str, ...] | None]:
        return [tuple(self._held)] if len(self) else []

    def _select(self, which: Which) -> Any:
        return {key: _picked(values, which) for key, values in self._held.items()}

    def _column(self, key: Any) -> list[Any]:
        return self._held.get(key) or [MISSING] * len(self)


def _key_sets(records: list[Any]) -> list[tuple[str, ...] | None]:
    if set(map(type, records)) == {dict}:
        keys = list(records[0])
        if len(keys) == 1:  # The same test as below, in half the time.
            is_uniform = all(records) and len(set().union(*records)) == 1
        else:
            is_uniform = list(itertools.chain.from_iterable(records)) == keys * len(records)
        if is_uniform:
            return [tuple(keys)]
    return list(dict.fromkeys([tuple(record) if isinstance(record, dict) else None for record in records]))


def _picked(items: list[Any], which: Which) -> list[Any]:
    return items[which] if isinstance(which, slice) else list(map(items.__getitem__, which.tolist()))


def _value_of(record: Any, key: str | int) -> Any:
    if isinstance(record, dict):
        return record.get(key, MISSING)
    is_index = isinstance(record, list) and isinstance(key, int) and -len(record) <= key < len(record)
    return record[key] if is_index else MISSING


Blocks = Generator[Block]
# For each record: its line, the record, and its size in bytes. A `RecordError` or a `Notice` may stand in the record's
# place. The error is yielded and not raised, so that reading can go on after it.
Found = Iterator[tuple[int, Any, int]]


def in_blocks(found: Found) -> Blocks:
    """Make blocks for a reader that finds its records one by one."""
    for group in gathered(found, _size_of):
        yield from split_at_faults([record for _, record, _ in group], [line for line, _, _ in group])


def _size_of(found: tuple[int, Any, int]) -> int:
    """A bad record ends its group, so that a caller who refuses it does not wait for more to be read."""
    _, record, size = found
    return _MOST_BYTES if isinstance(record, RecordError) else max(size, _MOST_BYTES // _MOST_RECORDS)


def gathered(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group items until each group has a block's bytes. If they end in an error, those before it are yielded first."""
    group: list[T] = []
    size = 0
    try:
        for item in items:
            group.append(item)
            size += size_of(item)
            if size >= _MOST_BYTES:
                full, group, size = group, [], 0
                yield full
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group


def split_at_faults(
    items: list[Any], lines: Sequence[int] | np.ndarray, make: Callable[[list[Any], np.ndarray], Block] = Block
) -> Blocks:
    """Make a block of each run of good records. An item may also be an error, a notice, or `MISSING` for a blank."""
    skipped: list[tuple[int, Any]] = []
    records: list[Any] = []
    kept: list[int] = []

    def finished() -> Block:
        block = make(records, np.array(kept, np.int64))
        block.skipped = skipped
        return block

    for line, item in zip(lines.tolist() if isinstance(lines, np.ndarray) else lines, items, strict=True):
        if isinstance(item, (RecordError, Notice)):
            if records:
                yield finished()
                skipped, records, kept = [], [], []
            skipped.append((line, item))
        elif item is not MISSING:
            records.append(item)
            kept.append(line)
    if records or skipped:
        yield finished()
