"""The way back from a stored document to the file and the record that it came from."""

import bisect
import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from agnostic_data.errors import DataError
from agnostic_data.schemas.notices import Notice
from agnostic_data.sources.decoding import lines_before
from agnostic_data.sources.reading import map_records
from agnostic_data.sources.scanning import check_unchanged, scan_file, scan_start, stamp_file
from agnostic_data.sources.types import LongText, ReadOptions, Slice, SourceFile


class Skipped(NamedTuple):
    """A record that ``on_error="skip"`` left out."""

    path: str
    line: int
    reason: str


class Remark(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A line of a source file that gave no document, and why."""

    file: int
    line: int
    text: str
    is_record: bool  # If not, it is a title line or the like.


class SliceOrigin(msgspec.Struct, frozen=True, gc=False):
    """Which records a slice of a source file gave: those from `first_record` up to the next slice's."""

    file: int
    slice: Slice
    first_record: int
    plain_text: bool  # Whether a newline in a document is a newline in the file.


class Origins(msgspec.Struct, frozen=True):
    """A store's origins file, which is read only when someone asks."""

    files: list[SourceFile]
    slices: list[SliceOrigin] = msgspec.field(name="stretches")
    options: ReadOptions = msgspec.field(name="reading")
    remarks: list[Remark]
    notices: list[Notice] = []
    unused_keys: list[str] = []  # The keys of the records that played no part in the tokens.

    def slice_of(self, record: int) -> SliceOrigin:
        return self.slices[bisect.bisect_right(self.slices, record, key=lambda origin: origin.first_record) - 1]

    def lines_before(self, origin: SliceOrigin) -> int:
        """What to add to the lines that the index gives for a slice. In a stream's store, they are counted now."""
        return _lines_before(self.files[origin.file], origin.slice) if origin.slice.uncounted else 0

    def passed_over(self, records: bool) -> list[Skipped]:
        """The bad records that were skipped, or else the lines that were not records."""
        chosen = [remark for remark in self.remarks if remark.is_record == records]
        files = {remark.file for remark in chosen}  # A stream's store lists a file once for each of its slices.
        before = {origin.file: self.lines_before(origin) for origin in self.slices if origin.file in files}
        return [Skipped(self.files[one.file].label, one.line + before.get(one.file, 0), one.text) for one in chosen]


@functools.lru_cache(1024)
def _lines_before(file: SourceFile, slice: Slice) -> int:
    check_unchanged(file, slice.version, slice)
    return lines_before(file, slice)


class RecordReader:
    """Reads records again. It keeps one block of them, since evaluation asks for neighbours."""

    _BLOCK = 4096

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._checked: set[tuple[SliceOrigin, str]] = set()
        self._block: tuple[Any, list[Any]] = (None, [])

    def read(self, record: int) -> Any:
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
        options = replace(self._origins.options, whole_records=True)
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
            scan = scan_start(file, self._origins.options, take) if take else scan_file(file)
            if origin.slice not in (scan.whole, *scan.slices):
                raise DataError(f"{file.label}: this file has changed since it was tokenized. Tokenize it again.")
        self._checked.add(key)


def _in_memory(record: Any) -> Any:
    """The record with all of its text, even if that is a large file which the reader streams."""
    text = record.get("text") if isinstance(record, dict) else None
    return {"text": "".join(text.chunks)} if isinstance(text, LongText) else record
