"""The one loop over a source: each block passes through the filters, the user's `map`, and the caller's step.

Every step works on a whole block, and raises `RecordError` if any record of it is bad. The same step is then run on
smaller blocks, down to the one record whose line is wanted.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from agnostic_data.build.filters import Filters, RecordFilter
from agnostic_data.build.mapping import Mapper, MapRun
from agnostic_data.build.workers import report
from agnostic_data.errors import RecordError
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.file_formats import read_blocks
from agnostic_data.sources.types import ReadOptions
from agnostic_data.store.origins import Notice, Slice, SourceFile

T = TypeVar("T")
Passed = tuple[int, RecordError | Notice]  # The line of a bad record, or of something that is no record, and why.


class Dropped:
    """Counts the records of a slice that a step left out."""

    def __init__(self) -> None:
        self.count = 0
        self.first_line = 0

    def add(self, lines: np.ndarray) -> None:
        if len(lines) and not self.count:
            self.first_line = int(lines[0])
        self.count += len(lines)


class Reading:
    """One pass over some slices.

    Args:
        trial: Whether this only looks at a source's first records. The `map` then sees no more of them than are asked
            for, and what it gives is kept, so that it need not see them again.

    Attributes:
        num_records: How many records of the last slice were read, good or bad.
        filtered: Those of them that the filters left out.
        unmapped: Those for which the `map` gave nothing.
        has_filtered: Whether the filters left out a record of any slice.
    """

    def __init__(self, options: ReadOptions, filters: Filters | None, mapper: Mapper | None, trial: bool = False):
        self._options, self._has_filters, self._trial = options, filters is not None, trial
        self.has_filtered = False
        self.filter = RecordFilter(filters, options)
        self.map = MapRun(mapper, options, trial) if mapper else None
        self.num_records, self.filtered, self.unmapped = 0, Dropped(), Dropped()

    def over(
        self,
        step: Callable[[Block], T],
        file: SourceFile,
        slice: Slice,
        format: str | None = None,
        *,
        singly: bool = False,
        spread: Callable[..., Iterable[Any]] = map,
    ) -> Generator[tuple[int, T | RecordError | Notice]]:
        """Yield ``step(block)`` for a slice's blocks, and whatever was passed over, each with its first line.

        Closing the generator closes the file. With `singly`, each block has one record. `spread` works like `map`.
        """
        self.num_records, self.filtered, self.unmapped = 0, Dropped(), Dropped()
        singly |= self._trial and self.map is not None
        with contextlib.closing(read_blocks(file, slice, self._options, format)) as blocks:
            shaped = self._kept(blocks)
            if singly:
                shaped = _singles(shaped)
            if self.map is not None:
                shaped = _singles(self._mapped(self.map, shaped)) if singly else self._mapped(self.map, shaped)
            yield from _results(step, shaped, spread)

    def _kept(self, blocks: Iterator[Block]) -> Iterator[Block | Passed]:
        for block in blocks:
            report()
            self.num_records = block.stop
            yield from block.skipped
            if not len(block):
                continue
            if not self._has_filters:
                yield block
                continue
            for line, found in _results(lambda some: (some, self.filter.keeps(some)), [block]):
                if isinstance(found, RecordError):
                    yield line, found
                    continue
                some, keeps = found
                self.filtered.add(some.lines[~keeps])
                self.has_filtered |= self.filtered.count > 0
                if keeps.any():
                    yield some if keeps.all() else some.take(keeps)

    def _mapped(self, run: MapRun, items: Iterator[Block | Passed]) -> Iterator[Block | Passed]:
        for item in items:
            if not isinstance(item, Block):
                yield item
                continue
            for start, counts, records, error in run.over(item.records()):
                self.unmapped.add(item.lines[start : start + len(counts)][counts == 0])
                if records:
                    yield item.with_records(records, np.arange(start, start + len(counts)).repeat(counts))
                if error is not None:
                    yield int(item.lines[start + len(counts)]), error


def _singles(items: Iterator[Block | Passed]) -> Iterator[Block | Passed]:
    for item in items:
        yield from (item.take(slice(at, at + 1)) for at in range(len(item))) if isinstance(item, Block) else [item]


class _Failed(NamedTuple):
    """A block for which a step raised, with a bad record among others."""

    block: Block
    suspects: Sequence[int]


def _results(
    step: Callable[[Block], Any], items: Iterable[Block | Passed], spread: Callable[..., Iterable[Any]] = map
) -> Iterator[tuple[int, Any]]:
    for found in spread(functools.partial(_attempt, step), items):
        if not isinstance(found, _Failed):
            yield found
            continue
        block, numbers = found.block, found.block.numbers
        if numbers[0] == numbers[-1]:  # What a `map` gave for one record stands or falls together.
            each = list(_results(step, _singles(iter([block]))))
            yield from [one for one in each if isinstance(one[1], RecordError)][:1] or each
            continue
        middle = numbers[len(block) // 2]
        half = numbers.searchsorted(middle, "left" if middle > numbers[0] else "right")
        around = [numbers.searchsorted(found.suspects, side) for side in ("left", "right")]
        cuts = np.unique(np.concatenate([[0, half, len(block)], *around])).tolist()
        yield from _results(step, map(block.take, itertools.starmap(slice, itertools.pairwise(cuts))))


def _attempt(step: Callable[[Block], Any], item: Block | Passed) -> Any:
    if not isinstance(item, Block):
        return item
    try:
        return int(item.lines[0]), step(item)
    except RecordError as error:
        return _Failed(item, error.suspects) if len(item) > 1 else (int(item.lines[0]), error)
