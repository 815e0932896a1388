"""Cut a source into slices and group them into eras, by the files' names and sizes alone.

These rules decide the order of a stream's batches, so they are frozen. tests/unit/streaming/test_eras.py pins them.
A line or a row group belongs to the share in which it starts. So each record is in exactly one, wherever the cuts fall.
"""

import itertools
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
from msgspec.structs import replace

from agnostic_data.hashing import digest, random_key, random_order
from agnostic_data.ragged import offsets_of
from agnostic_data.sources.cutting import can_split
from agnostic_data.sources.decoding import COMPRESSED_SUFFIXES, compression_of, opened, wide_encoding_of
from agnostic_data.sources.file_formats import DATA_SUFFIXES, FORMATS, format_of, is_stray
from agnostic_data.sources.json_files import JSON
from agnostic_data.sources.jsonl import JSONL
from agnostic_data.sources.plain_text import TEXT
from agnostic_data.sources.scanning import hash_slice
from agnostic_data.sources.types import ReadOptions, Slice
from agnostic_data.storage.locations import is_remote
from agnostic_data.streaming.listing import ListedFile

FIRST_ERA_BYTES = 16 << 20
_LINES_BYTES = 4 << 20  # The most that a slice of lines has.
_ROW_GROUPS_BYTES = 16 << 20  # These slices are larger, since each must read its file's footer.
_FEWEST_SLICES = 4  # A small `era_bytes` makes slices smaller, so that an era still mixes this many.
STRAY = "stray"  # In place of a format: the file merely lies in the same folder as the data.
_PEEK_BYTES = 1 << 14  # Small, since whatever is fetched here is fetched again with the records.


class Share(NamedTuple):
    """A slice as it is planned: one of `num_shares` equal shares of a file. Its ends are found when it is read."""

    listed: ListedFile
    number: int
    num_shares: int

    def ends(self, total: int) -> tuple[int, int]:
        """This share of ``range(total)``."""
        return total * self.number // self.num_shares, total * (self.number + 1) // self.num_shares


class Slicing:
    """Which shares of which files each era reads."""

    def __init__(self, files: Sequence[ListedFile], options: ReadOptions, seed: int, era_bytes: int) -> None:
        self._files = files
        self.counts = np.array([_num_shares(file, options, era_bytes) for file in files], np.int64)
        self._firsts = offsets_of(self.counts)
        self._order = random_order(random_key(seed, "slices"), int(self._firsts[-1]))
        sizes = np.array([file.size for file in files], np.int64) // self.counts
        bytes_before = offsets_of(sizes.repeat(self.counts)[self._order])
        self._era_starts = _era_starts(bytes_before, era_bytes)
        self.era_sizes: list[int] = np.diff(bytes_before[self._era_starts]).tolist()

    def __len__(self) -> int:
        return len(self._era_starts) - 1

    def shares(self, era: int) -> list[Share]:
        drawn = self._order[self._era_starts[era] : self._era_starts[era + 1]]
        files = self._firsts.searchsorted(drawn, "right") - 1
        places = zip(files.tolist(), (drawn - self._firsts[files]).tolist(), self.counts[files].tolist(), strict=True)
        return [Share(self._files[file], number, count) for file, number, count in places]


def _num_shares(listed: ListedFile, options: ReadOptions, era_bytes: int) -> int:
    """How many shares to plan for a file, guessing its format from its name.

    If the file turns out to be one that can't be split, its first share reads all of it, and the others nothing.
    """
    format = FORMATS[options.format] if options.format else DATA_SUFFIXES.get(listed.file.suffix, TEXT)
    if format is JSON and not options.format:  # A large file of this name mostly has a record on each line.
        format = JSONL
    is_packed = listed.name.lower().endswith(COMPRESSED_SUFFIXES) or "::" in listed.file.location
    if is_packed or not can_split(format.name, options):
        return 1
    most = min(_ROW_GROUPS_BYTES if format.row_groups else _LINES_BYTES, max(era_bytes // _FEWEST_SLICES, 1))
    return max(-(-listed.size // most), 1)


def _era_starts(bytes_before: np.ndarray, era_bytes: int) -> list[int]:
    """The place of each era's first slice, and then the number of slices. An era ends with the slice that fills it."""
    starts, wanted, count = [0], min(FIRST_ERA_BYTES, era_bytes), len(bytes_before) - 1
    while starts[-1] < count:
        starts.append(min(int(bytes_before.searchsorted(bytes_before[starts[-1]] + wanted)), count))
        wanted = min(2 * wanted, era_bytes)
    return starts


def locate(options: ReadOptions, share: Share) -> tuple[Slice | None, str | None, str]:
    """The slice that a share stands for, if a record starts in it; the file's format, if it was seen; its version."""
    file, version = share.listed.file, share.listed.current_version()
    slice, format = _slice_of(options, share, version)
    # An ETag stands for the content, which saves a download. A local file's times change for other reasons too.
    if slice and not (is_remote(file.location) and share.listed.is_versioned):
        slice = replace(slice, version=hash_slice(file, slice))
    return slice, format, version


def _slice_of(options: ReadOptions, share: Share, version: str) -> tuple[Slice | None, str | None]:
    file, size = share.listed.file, share.listed.size
    key = digest(share.listed.name, share.number, share.num_shares)
    whole = None if share.number else Slice(key, size, version=version)
    if is_stray(file):
        return None, STRAY
    if share.num_shares == 1:
        return whole, None
    with opened(file, _PEEK_BYTES) as stream:
        head = stream.read(16)
        if compression_of(head) or wide_encoding_of(head):
            return whole, None
        format = format_of(file, options, is_plain=not options.encoding)
        if not can_split(format, options):
            return whole, format
        if row_groups := FORMATS[format].row_groups:
            return _of_row_groups(share, key, version, row_groups(file)), format
        first, last = share.ends(size)
        if (start := _next_line(stream, first, last)) == last:
            return None, format
        stop = _next_line(stream, last, size)
        return Slice(key, stop - start, start, stop, version=version, uncounted=start > 0), format


def _next_line(stream: IO[bytes], start: int, stop: int) -> int:
    """The first place in ``range(start, stop)`` that starts the file or follows an LF, or else `stop`."""
    if start in (0, stop):
        return start
    place = stream.seek(start - 1)
    while place < stop and (data := stream.readline(min(_PEEK_BYTES, stop - place))):
        place += len(data)
        if data.endswith(b"\n"):
            return place
    return stop


def _of_row_groups(share: Share, key: str, version: str, groups: list[tuple[int, int]]) -> Slice | None:
    """`groups` has each group's rows and bytes. A byte is added to each, so that an empty one has a place too."""
    starts = [0, *itertools.accumulate(size + 1 for _, size in groups)]
    first, last = share.ends(starts[-1])
    own = [number for number, start in enumerate(starts[:-1]) if first <= start < last]
    if not own:
        return None
    start, stop = own[0], own[-1] + 1
    size = share.listed.size * (starts[stop] - starts[start]) // starts[-1]
    return Slice(key, size, start, stop, 1 + sum(rows for rows, _ in groups[:start]), version=version)
