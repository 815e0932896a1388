"""Find where a planned share of a file starts and stops.

A line or a row group belongs to the share in which it starts. So each record is in exactly one, wherever the cuts fall.
"""

import itertools
from typing import IO

from msgspec.structs import replace

from agnostic_data.hashing import digest
from agnostic_data.sources.cutting import can_split
from agnostic_data.sources.decoding import compression_of, unreadable, wide_encoding_of
from agnostic_data.sources.file_formats import FORMATS, format_of, is_stray
from agnostic_data.sources.scanning import hash_slice
from agnostic_data.sources.types import ReadOptions, Slice
from agnostic_data.storage.locations import is_remote, open_binary
from agnostic_data.streaming.slices import Share

STRAY = "stray"  # In place of a format: the file merely lies in the same folder as the data.
_PEEK_BYTES = 1 << 14  # Small, since whatever is fetched here is fetched again with the records.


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
    try:
        with open_binary(file.location, _PEEK_BYTES) as stream:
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
    except OSError as error:
        raise unreadable(file, error) from None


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
