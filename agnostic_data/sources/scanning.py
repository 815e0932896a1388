"""Hash files and find where they can be cut, remembering the answer for as long as a file is unchanged."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from agnostic_data.errors import DataError
from agnostic_data.hashing import Hasher, digest
from agnostic_data.sources.columnar import PARQUET, bytes_of_row_groups
from agnostic_data.sources.cutting import BLOCK_BYTES, line_slices, row_group_slices, share_of_work
from agnostic_data.sources.decoding import compression_of, unreadable, wide_encoding_of
from agnostic_data.sources.file_formats import FORMATS, WHOLE_FILE, format_by_magic, format_of
from agnostic_data.sources.reading import map_records
from agnostic_data.sources.types import LongText, ReadOptions, UnreadColumns
from agnostic_data.storage.checked import recall, seal
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Stamp, open_binary, stamp
from agnostic_data.store.origins import Slice, SourceFile

# Files are handed to workers in groups, each of which ends on reaching either size.
_GROUP_FILES = 256
_GROUP_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_HASHED = "hash "


class Scan(msgspec.Struct, frozen=True, gc=False):
    """What one pass over a file found. The cache's memos hold these as JSON, so the names there are frozen."""

    version: str  # The file's `Stamp.version` when it was scanned.
    whole: Slice
    # The same file cut at the ends of lines or row groups. It is empty if the file is too small or can't be cut.
    slices: tuple[Slice, ...] = msgspec.field(default=(), name="pieces")
    binary: bool = False  # Whether it starts with zero bytes that no known format, compression or encoding explains.


def stamp_file(file: SourceFile) -> Stamp:
    """A file's size and version, or a `DataError` if it can't be reached."""
    try:
        return stamp(file.location)
    except OSError as error:
        raise unreadable(file, error) from None


def check_unchanged(file: SourceFile, version: str, slice: Slice | None = None) -> None:
    """Raise a `DataError` if a file has changed since it was at `version`. An empty version is not checked.

    `chmod`, `touch` and another mount give a file another version too. So then the content of `slice` decides.
    """
    if version and (now := stamp_file(file).version) != version and not (slice and _holds(file, slice, now)):
        raise DataError(f"{file.label}: this file changed while it was being read. Run again once it is complete.")


def _holds(file: SourceFile, slice: Slice, version: str) -> bool:
    if slice.version:
        return slice.version.startswith(_HASHED) and hash_slice(file, slice) == slice.version
    return not slice.take and slice in _slices_at(file, version)


@functools.lru_cache(64)
def _slices_at(file: SourceFile, version: str) -> set[Slice]:
    scan = scan_file(file)
    return {scan.whole, *scan.slices}


def hash_slice(file: SourceFile, slice: Slice) -> str:
    """A version for a stream's slice that depends only on its bytes."""
    hasher = Hasher()
    try:
        with open_binary(file.location) as stream:
            if slice.stop is not None and format_by_magic(stream.read(1024)) is PARQUET:
                ranges = bytes_of_row_groups(file, slice)
            else:
                ranges = [(slice.start, stream.seek(0, os.SEEK_END) if slice.stop is None else slice.stop)]
            for start, stop in ranges:
                stream.seek(start)
                for at in range(start, stop, _READ_BYTES):
                    hasher.update(stream.read(min(_READ_BYTES, stop - at)))
    except OSError as error:
        raise unreadable(file, error) from None
    return _HASHED + hasher.hexdigest()


def scan_file(file: SourceFile) -> Scan:
    """Read a file's bytes once, to hash it and to find where it can be cut."""
    before = stamp_file(file)
    try:
        with open_binary(file.location) as stream:
            head = stream.read(1024)
            stream.seek(0)
            format = format_by_magic(head)
            # In these files an LF byte is not the end of a line, so each is hashed as one slice.
            is_opaque = bool(format or compression_of(head) or wide_encoding_of(head))
            slice_bytes = before.size + 1 if is_opaque else share_of_work(before.size)
            slices = list(line_slices(stream, slice_bytes))
    except OSError as error:
        raise unreadable(file, error) from None
    whole = Slice(digest([slice.digest for slice in slices]), before.size)
    if format and format.row_groups and before.size > BLOCK_BYTES:
        slices = list(row_group_slices(whole, format.row_groups(file)))
    check_unchanged(file, before.version)
    return Scan(before.version, whole, tuple(slices) if len(slices) > 1 else (), binary=not is_opaque and b"\0" in head)


def scan_start(file: SourceFile, options: ReadOptions, count: int) -> Scan:
    """Hash only a file's first `count` records, so that a `limit` on a huge source is quick.

    Stores hold the slice's `digest`, and it decides where parts end. So it covers the records as the first release read
    them. More is read from Parquet and Arrow files now. `full_digest` covers that, so the cache is never stale.
    """
    before = stamp_file(file)
    is_binary = FORMATS[format_of(file, options)].binary
    # The first release could miscount the records of a JSON file, so those are hashed as they are read today.
    first_options = replace(
        options, extra_columns=(), shapes=(), restore_records=options.restore_records and not is_binary
    )
    start = _hash_start(file, first_options, count)
    if options != first_options and is_binary:
        start = replace(start, full_digest=_hash_start(file, options, count).digest)
    return Scan(before.version, replace(start, size=min(start.size, before.size)))


def _hash_start(file: SourceFile, options: ReadOptions, count: int) -> Slice:
    """The text that is hashed for each record, note and error must stay as it is."""
    hasher = Hasher()
    size = 0

    def add_to_hash(line: int, found: Any) -> None:
        nonlocal size
        if isinstance(found, UnreadColumns) and not options.extra_columns:
            return
        text = found.get("text") if isinstance(found, dict) else None
        chunks = text.chunks if isinstance(text, LongText) else [f"{line} {found!r}\n"]
        for chunk in chunks:
            hasher.update(chunk.encode())
            size += len(chunk)

    start = replace(WHOLE_FILE, take=count)
    records = map_records(
        lambda record: record, file, start, options, on_bad=lambda _, error: error, on_notice=add_to_hash
    )
    taken = 0
    with contextlib.closing(records):
        for line, record in records:
            add_to_hash(line, record)
            taken += 1
    return Slice(hasher.hexdigest(), size, take=taken or None)


def scan_group(files: list[SourceFile]) -> list[Scan]:
    """Scan several files. This is the unit of work that is sent to a worker."""
    return [scan_file(file) for file in files]


class Scanner:
    """Scans files, skipping those whose size and times are as they were at an earlier scan."""

    def __init__(self, cache: Folder) -> None:
        self._folder = cache.child("scans")
        # A memo holds the scans of one source folder's files. These are keyed by the memo's name, then by location.
        self._memos: dict[str, dict[str, Scan]] = {}
        self._changed: set[str] = set()  # The names of the memos that `remember` has yet to write.
        self.bytes_hashed = 0

    def scan(self, files: list[SourceFile], map_groups: Callable[..., Iterable[list[Scan]]]) -> list[Scan]:
        """Return a scan of each file, in order.

        Args:
            files: The files to scan. One that is listed twice is read once.
            map_groups: Works like `map`. It is given `scan_group` and groups of files, and may run them in parallel.
        """
        stamps = {file: stamp_file(file) for file in files}
        scans: dict[SourceFile, Scan] = {}
        groups: list[list[SourceFile]] = []
        room = 0
        for file, current in stamps.items():
            remembered = self._memo_for(file).get(file.location)
            if remembered and remembered.version == current.version:
                scans[file] = remembered
                continue
            if room <= 0 or len(groups[-1]) == _GROUP_FILES:
                groups.append([])
                room = _GROUP_BYTES
            groups[-1].append(file)
            room -= current.size
        for group, results in zip(groups, map_groups(scan_group, groups), strict=True):
            for file, scan in zip(group, results, strict=True):
                scans[file] = scan
                self.bytes_hashed += scan.whole.size
                is_temporary = file.label != file.location  # It holds records that were passed in memory.
                if stamps[file].settled and not is_temporary:
                    self._memo_for(file)[file.location] = scan
                    self._changed.add(self._memo_name(file))
        return [scans[file] for file in files]

    def remember(self) -> None:
        """Write the new scans to the cache, for later runs."""
        written = []
        for name in self._changed:
            with contextlib.suppress(DataError):  # A memo only saves time, so failing to write it is no error.
                self._folder.write(name, seal(self._memos[name]))
                written.append(name)
        if written:
            with contextlib.suppress(DataError):
                self._folder.remove_unfinished(tuple(written))
        self._changed.clear()

    @staticmethod
    def _memo_name(file: SourceFile) -> str:
        parent = file.location.rpartition("/")[0]
        return Hasher(parent.encode(errors="replace")).hexdigest() + ".json"

    def _memo_for(self, file: SourceFile) -> dict[str, Scan]:
        """The remembered scans of the files in this file's folder. A memo that can't be read counts as empty."""
        name = self._memo_name(file)
        if name not in self._memos:
            self._memos[name] = recall(self._folder, name, dict[str, Scan]) or {}
        return self._memos[name]
