"""Go back to the source of a store, to read a record again or to count the lines before it."""

import bisect
import codecs
import collections
import functools
import os
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from agnostic_data.errors import DataError, RecordError
from agnostic_data.forks import Lock
from agnostic_data.sources import decoding
from agnostic_data.sources.blocks import Block, Blocks
from agnostic_data.sources.columnar import ARROW, PARQUET
from agnostic_data.sources.cutting import can_split
from agnostic_data.sources.file_formats import FORMATS, format_of, read_blocks
from agnostic_data.sources.scanning import (
    check_unchanged,
    has_digest,
    has_plain_lines,
    scan_file,
    scan_start,
    stamp_file,
)
from agnostic_data.sources.types import LongText, ReadOptions
from agnostic_data.storage.locations import is_remote
from agnostic_data.store.origins import Origins, Slice, SliceOrigin, SourceFile

_MARK_BYTES = 1 << 14  # About this much is read for a record that is asked for out of order.
_HELD_BLOCKS = 4
_HELD_TABLES = 128  # Arrow's blocks are compact, and can be reached only by reading their row group from its start.


@functools.lru_cache(1024)
def lines_before(file: SourceFile, slice: Slice) -> int:
    """What to add to the lines that were noted for a slice. Those before a stream's slice are counted now."""
    if not slice.uncounted:
        return 0
    check_unchanged(file, slice.version, slice)
    return sum(chunk.count(b"\n") for chunk in decoding.unix_newlines(decoding.raw_chunks(file, 0, slice.start)))


class RecordReader:
    """Reads records again. It keeps the latest blocks and its place in the file, since evaluation goes in order."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._options = msgspec.convert(origins.options, ReadOptions)
        self._whole_options = replace(self._options, whole_records=True)
        self._lock = Lock()
        self._scanned: dict[tuple[SourceFile, str], set[Slice]] = {}
        self._checked: dict[tuple[SliceOrigin, str], tuple[str, _Marks | None]] = {}  # With the file's format.
        self._held: collections.OrderedDict[range, Block] = collections.OrderedDict()  # By their records' numbers.
        # For each process, since a fork shares open files: the slice being read, its next record, and the rest of it.
        self._cursors: dict[int, tuple[tuple[SliceOrigin, str], int, Blocks]] = {}

    def __call__(self, record: int) -> Any:
        with self._lock.here():
            numbers = next((held for held in reversed(self._held) if record in held), None) or self._read(record)
            self._held.move_to_end(numbers)
            return self._held[numbers].record(record - numbers.start)

    def _read(self, record: int) -> range:
        """Read on to the block that has this record, and return the numbers under which it is held."""
        origin = self._origins.slice_of(record)
        file = self._origins.files[origin.file]
        key = (origin, stamp_file(file).version)
        if key not in self._checked:
            self._checked[key] = self._check(file, *key)
        format, marks = self._checked[key]
        cursor = self._cursors.pop(os.getpid(), None)
        if marks:
            is_next = any(held.stop == record for held in self._held)
            size = decoding.CHUNK_BYTES // 2 if is_next else _MARK_BYTES
            number, slice = marks.slice_around(record - origin.first_record, size)
            first, blocks = origin.first_record + number, read_blocks(file, slice, self._whole_options, format)
        elif cursor and cursor[0] == key and cursor[1] <= record:
            first, blocks = origin.first_record, cursor[2]
        else:
            first, blocks = origin.first_record, read_blocks(file, origin.slice, self._whole_options, format)
        is_table = format in (PARQUET.name, ARROW.name)
        for block in blocks:
            numbers = range(first + block.stop - len(block), first + block.stop)
            if record >= numbers.stop and not is_table:
                continue
            if record < numbers.start:  # It is too large when all of its columns are read.
                errors = [found for _, found in block.skipped if isinstance(found, RecordError)]
                numbers = range(numbers.start - len(errors), numbers.start)
                self._held[numbers] = Block(errors, np.array(numbers))
                return numbers
            self._held[numbers] = block if is_table else _in_memory(block)
            self._held.move_to_end(numbers)
            while len(self._held) > (_HELD_TABLES if is_table else _HELD_BLOCKS):
                self._held.popitem(last=False)
            if record in numbers:
                if not marks:
                    self._cursors[os.getpid()] = (key, numbers.stop, blocks)
                return numbers
        raise _changed(file)

    def _check(self, file: SourceFile, origin: SliceOrigin, version: str) -> tuple[str, "_Marks | None"]:
        """Refuse a slice that has changed. Return its format, and marks if it can be read from any line."""
        slice = origin.slice
        if slice.version:  # It is a stream's.
            check_unchanged(file, slice.version, slice)
        elif slice.take:
            if scan_start(file, self._options, slice.take).whole != slice:
                raise _changed(file)
        elif slice.stop is None or slice.stop - slice.start != slice.size or not has_digest(file, slice):
            if (file, version) not in self._scanned:
                scan = scan_file(file)
                self._scanned[file, version] = {scan.whole, *scan.slices}
            if slice not in self._scanned[file, version]:
                raise _changed(file)
        format = format_of(file, self._options)
        has_lines = can_split(format, self._options) and not FORMATS[format].binary
        # From a server, a request costs more than reading on does.
        if not has_lines or is_remote(file.location) or (slice.stop is None and not has_plain_lines(file)):
            return format, None
        return format, _Marks(file, slice, self._options.max_record_bytes)


class _Marks:
    """Where some of a slice's records start, found without parsing any, and only as far as has been asked for."""

    def __init__(self, file: SourceFile, slice: Slice, limit: int) -> None:
        self._file, self._limit = file, limit
        self._stop = stamp_file(file).size if slice.stop is None else slice.stop
        # Places at which a line starts, and how many records lie before each.
        self._places = [slice.start]
        self._numbers = [0]

    def slice_around(self, number: int, size: int) -> tuple[int, Slice]:
        """A slice of about `size` bytes that has the record with this number, and the number of its first record."""
        if self._numbers[-1] <= number:
            self._mark_past(number)
        first = bisect.bisect_right(self._numbers, number) - 1
        start = self._places[first]
        stop = self._places[min(bisect.bisect_left(self._places, start + size), len(self._places) - 1)]
        return self._numbers[first], Slice("", stop - start, start, stop)

    def _mark_past(self, number: int) -> None:
        with decoding.opened(self._file) as stream:
            while self._numbers[-1] <= number and (start := stream.seek(self._places[-1])) < self._stop:
                data = stream.read(min(decoding.CHUNK_BYTES, self._stop - start))
                if not data:
                    raise _changed(self._file)
                if end := data.rfind(b"\n") + 1:
                    self._mark(data, end)
                else:
                    data += stream.readline(self._stop - start - len(data))
                    self._mark(data, len(data))

    def _mark(self, data: bytes, size: int) -> None:
        """Count the records in the next `size` bytes. As for the readers, each line that is not blank is one."""
        codes = np.frombuffer(data, np.uint8, size)
        is_end = (codes == ord("\n")) | (codes == ord("\r")) if b"\r" in data else codes == ord("\n")
        stops = np.append(np.flatnonzero(is_end), size)
        starts = np.append(
            len(codecs.BOM_UTF8) * (self._places[-1] == 0 and data.startswith(codecs.BOM_UTF8)), stops[:-1] + 1
        )
        starts, stops = starts[starts < stops], stops[starts < stops]
        spaced = np.flatnonzero((codes[starts] <= ord(" ")) & (stops - starts <= self._limit))
        starts = np.delete(starts, [at for at in spaced.tolist() if data[starts[at] : stops[at]].isspace()])
        marked = np.flatnonzero(np.diff(starts // _MARK_BYTES)) + 1
        self._numbers += (self._numbers[-1] + np.append(marked, len(starts))).tolist()
        self._places += (self._places[-1] + np.append(starts[marked], size)).tolist()


def _changed(file: SourceFile) -> DataError:
    return DataError(f"{file.label}: this file has changed since it was tokenized. Tokenize it again.")


def _in_memory(block: Block) -> Block:
    """The block with all of its text, even if that is a large file which the reader streams."""
    text = block.values("text")[0] if len(block) == 1 else None
    return block.with_records([{"text": "".join(text.chunks)}]) if isinstance(text, LongText) else block
