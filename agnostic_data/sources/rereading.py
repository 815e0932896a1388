"""Go back to the source of a store, to read a record again or to count the lines before it."""

import contextlib
import functools
import itertools
from typing import Any

import msgspec
from msgspec.structs import replace

from agnostic_data.errors import DataError
from agnostic_data.sources import decoding
from agnostic_data.sources.reading import map_records
from agnostic_data.sources.scanning import check_unchanged, scan_file, scan_start, stamp_file
from agnostic_data.sources.types import LongText, ReadOptions
from agnostic_data.store.origins import Origins, Slice, SliceOrigin, SourceFile


@functools.lru_cache(1024)
def lines_before(file: SourceFile, slice: Slice) -> int:
    """What to add to the lines that were noted for a slice. Those before a stream's slice are counted now."""
    if not slice.uncounted:
        return 0
    check_unchanged(file, slice.version, slice)
    return decoding.lines_before(file, slice)


class RecordReader:
    """Reads records again. It keeps one block of them, since evaluation asks for neighbours."""

    _BLOCK = 4096

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._options = msgspec.convert(origins.options, ReadOptions)
        self._checked: set[tuple[SliceOrigin, str]] = set()
        self._block: tuple[Any, list[Any]] = (None, [])

    def __call__(self, record: int) -> Any:
        origin = self._origins.slice_of(record)
        block, at = divmod(record - origin.first_record, self._BLOCK)
        held, records = self._block
        if held != (origin, block):
            records = self._read_block(origin, block * self._BLOCK)
            self._block = (origin, block), records
        return records[at]

    def _read_block(self, origin: SliceOrigin, start: int) -> list[Any]:
        file = self._origins.files[origin.file]
        self._check_unchanged(file, origin)
        options = replace(self._options, whole_records=True)
        # A bad record was given a number too, so it must keep its place.
        records = map_records(_in_memory, file, origin.slice, options, on_bad=lambda line, error: error)
        with contextlib.closing(records):
            return [record for _, record in itertools.islice(records, start, start + self._BLOCK)]

    def _check_unchanged(self, file: SourceFile, origin: SliceOrigin) -> None:
        if (key := (origin, stamp_file(file).version)) in self._checked:
            return
        if origin.slice.version:  # It is a stream's.
            check_unchanged(file, origin.slice.version, origin.slice)
        else:
            take = origin.slice.take
            scan = scan_start(file, self._options, take) if take else scan_file(file)
            if origin.slice not in (scan.whole, *scan.slices):
                raise DataError(f"{file.label}: this file has changed since it was tokenized. Tokenize it again.")
        self._checked.add(key)


def _in_memory(record: Any) -> Any:
    """The record with all of its text, even if that is a large file which the reader streams."""
    text = record.get("text") if isinstance(record, dict) else None
    return {"text": "".join(text.chunks)} if isinstance(text, LongText) else record
