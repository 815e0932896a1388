"""Hash files and find where they can be cut, remembering the answer for as long as a file is unchanged."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from agnostic_data.errors import DataError
from agnostic_data.hashing import Hasher, digest
from agnostic_data.sources.columnar import ARROW, PARQUET, bytes_of_row_groups
from agnostic_data.sources.cutting import BLOCK_BYTES, Stretch, line_slices, row_group_slices, share_of_work, stretches
from agnostic_data.sources.decoding import opened, unreadable
from agnostic_data.sources.file_formats import FORMATS, WHOLE_FILE, format_by_magic, format_of, is_opaque, read_blocks
from agnostic_data.sources.types import LongText, ReadOptions
from agnostic_data.storage.checked import recall, seal
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Stamp, is_remote, stamp
from agnostic_data.store.origins import Slice, SourceFile

# Files are handed to workers in groups, each of which ends on reaching either size.
_GROUP_FILES = 256
_GROUP_BYTES = 64 << 20  # A larger file of lines is shared among workers, if it is local.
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


def has_digest(file: SourceFile, slice: Slice) -> bool:
    """Whether a slice of lines still has the bytes that it was scanned with. Only those are read."""
    return hash_slice(file, slice) == _HASHED + slice.digest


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
    with opened(file) as stream:
        if slice.stop is not None and format_by_magic(stream.read(1024)) is PARQUET:
            ranges = bytes_of_row_groups(file, slice)
        else:
            ranges = [(slice.start, stream.seek(0, os.SEEK_END) if slice.stop is None else slice.stop)]
        for start, stop in ranges:
            stream.seek(start)
            for at in range(start, stop, _READ_BYTES):
                hasher.update(stream.read(min(_READ_BYTES, stop - at)))
    return _HASHED + hasher.hexdigest()


def scan_file(file: SourceFile) -> Scan:
    """Read a file's bytes once, to hash it and to find where it can be cut."""
    before = stamp_file(file)
    with opened(file) as stream:
        head = stream.read(1024)
        stream.seek(0)
        if not is_opaque(head):
            return _scan_of(file, before, head, stretches(stream, share_of_work(before.size)))
        hasher = Hasher()  # Such a file is hashed as one slice.
        while data := stream.read(_READ_BYTES):
            hasher.update(data)
    return _scan_of(file, before, head, [Stretch(hasher.hexdigest(), 0, before.size, 0)])


def has_plain_lines(file: SourceFile) -> bool:
    """Whether the file's LF bytes are the ends of its lines."""
    with opened(file) as stream:
        return not is_opaque(stream.read(1024))


def _scan_of(file: SourceFile, before: Stamp, head: bytes, found: Iterable[Stretch]) -> Scan:
    slices = list(line_slices(found))
    whole = Slice(digest([slice.digest for slice in slices]), before.size)
    if before.size > BLOCK_BYTES and (format := format_by_magic(head)) and format.row_groups:
        slices = list(row_group_slices(whole, format.row_groups(file)))
    check_unchanged(file, before.version)
    binary = b"\0" in head and not is_opaque(head)
    return Scan(before.version, whole, tuple(slices) if len(slices) > 1 else (), binary)


def scan_start(file: SourceFile, options: ReadOptions, count: int) -> Scan:
    """Hash only a file's first `count` records, so that a `limit` on a huge source is quick.

    The slice's `digest` decides where parts end, so what it covers is frozen: Parquet and Arrow records with no extra
    columns, and nothing restored. `full_digest` covers the records as they are read, so the cache is never stale.
    """
    before = stamp_file(file)
    is_binary = FORMATS[format_of(file, options)].binary
    # In JSON, `restore_records` decides what counts as a record, so there it stays on.
    bare_options = replace(
        options, extra_columns=(), shapes=(), restore_records=options.restore_records and not is_binary
    )
    start = _hash_start(file, bare_options, count)
    if options != bare_options and is_binary:
        start = replace(start, full_digest=_hash_start(file, options, count).digest)
    return Scan(before.version, replace(start, size=min(start.size, before.size)))


def _hash_start(file: SourceFile, options: ReadOptions, count: int) -> Slice:
    """The text that is hashed for each record, note and error must stay as it is."""
    hasher = Hasher()
    size = 0

    def add_to_hash(line: int, found: Any) -> None:
        nonlocal size
        text = found.get("text") if isinstance(found, dict) else None
        chunks = text.chunks if isinstance(text, LongText) else [f"{line} {found!r}\n"]
        for chunk in chunks:
            hasher.update(chunk.encode())
            size += len(chunk)

    taken = 0
    with contextlib.closing(read_blocks(file, replace(WHOLE_FILE, take=count), options)) as blocks:
        for block in blocks:
            if not taken and options.extra_columns and block.format in (PARQUET.name, ARROW.name):
                hasher.update(f"1 UnreadColumns(names={list(block.unread)!r})\n".encode())
            for line, found in [*block.skipped, *zip(block.lines.tolist(), block.records(), strict=True)]:
                add_to_hash(line, found)
            taken = block.stop
    return Slice(hasher.hexdigest(), size, take=taken or None)


class Group(NamedTuple):
    """The unit of work that is sent to a worker: whole files, or the stretch of one file that starts at `start`."""

    files: list[SourceFile]
    start: int | None = None
    slice_bytes: int = 0


def scan_group(group: Group) -> list[Any]:
    """A `Scan` of each of the group's files, or its `Stretch`."""
    if group.start is None:
        return [scan_file(file) for file in group.files]
    with opened(group.files[0]) as stream:
        stream.seek(group.start)
        return list(itertools.islice(stretches(stream, group.slice_bytes), 1))


def _groups(stamps: dict[SourceFile, Stamp]) -> Iterator[Group]:
    """Share out the work of scanning these files."""
    files: list[SourceFile] = []
    total = 0
    for file, (size, _, _) in stamps.items():
        if size > _GROUP_BYTES and not is_remote(file.location) and has_plain_lines(file):
            with opened(file) as stream:
                for one in stretches(stream, share_of_work(size), skim=True):
                    yield Group([file], one.start, share_of_work(size))
            continue
        files.append(file)
        total += size
        if total >= _GROUP_BYTES or len(files) == _GROUP_FILES:
            yield Group(files)
            files, total = [], 0
    if files:
        yield Group(files)


class Scanner:
    """Scans files, skipping those whose size and times are as they were at an earlier scan."""

    def __init__(self, cache: Folder) -> None:
        self._folder = cache.child("scans")
        # A memo holds the scans of one source folder's files. These are keyed by the memo's name, then by location.
        self._memos: dict[str, dict[str, Scan]] = {}
        self._changed: set[str] = set()  # The names of the memos that `remember` has yet to write.
        self.bytes_hashed = 0

    def scan(self, files: list[SourceFile], map_groups: Callable[..., Iterable[list[Any]]]) -> list[Scan]:
        """Return a scan of each file, in order.

        Args:
            files: The files to scan. One that is listed twice is read once.
            map_groups: Works like `map`. It is given `scan_group` and a list of `Group`s, and may run them in parallel.
        """
        stamps = {file: stamp_file(file) for file in files}
        scans: dict[SourceFile, Scan] = {}
        for file, current in stamps.items():
            remembered = self._memo_for(file).get(file.location)
            if remembered and remembered.version == current.version:
                scans[file] = remembered
        new = {file: current for file, current in stamps.items() if file not in scans}
        groups = list(_groups(new))
        found: dict[SourceFile, list[Any]] = {file: [] for file in new}
        for group, results in zip(groups, map_groups(scan_group, groups), strict=True):
            for file, result in zip(group.files, results, strict=False):  # No stretch starts at a file's end.
                found[file].append(result)
        for file, before in new.items():
            if found[file] and isinstance(found[file][0], Scan):
                scans[file] = found[file][0]
            else:
                with opened(file) as stream:
                    scans[file] = _scan_of(file, before, stream.read(1024), found[file])
            self.bytes_hashed += scans[file].whole.size
            is_temporary = file.label != file.location  # It holds records that were passed in memory.
            if before.settled and not is_temporary:
                self._memo_for(file)[file.location] = scans[file]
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
