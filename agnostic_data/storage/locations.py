"""One way to name, stat and open a file, whether it is on a disk or at an fsspec URL.

Recently fetched bytes are kept, since a remote file is opened several times: to hash, detect and read it.
"""

import contextlib
import io
import os
import tempfile
import time
import weakref
from collections import OrderedDict
from typing import IO, Any, NamedTuple

from agnostic_data.errors import DataError, excerpt
from agnostic_data.forks import Lock
from agnostic_data.storage.retrying import with_retries, with_timeouts
from agnostic_data.storage.snapshots import pinned
from agnostic_data.storage.urls import Options, Url, concealed, options_for, revealed, without_secrets

BLOCK_BYTES = 1 << 16
Key = tuple[str, str, bool]  # A file's URL, its version, and whether any change is sure to alter that.

_MOST_BLOCKS = 1024
_MOST_COPIED_BYTES = 4 << 30
_MOST_COPIES = 256


class Copy:
    """A whole file on the local disk. It has no name, so it goes when the process does."""

    def __init__(self, data: bytes) -> None:
        self.size = len(data)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(data)
        self._file.flush()

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self._file.fileno(), stop - start, start)


class Fetched:
    """Blocks in memory, and copies of the files that can only be fetched whole. The oldest make room."""

    def __init__(self, most_blocks: int = _MOST_BLOCKS) -> None:
        self._most_blocks = most_blocks
        self._lock = Lock()
        self._blocks: OrderedDict[tuple[Key, int], bytes] = OrderedDict()
        self._copies: dict[Key, Copy] = {}

    def block(self, key: Key, number: int) -> bytes | None:
        with self._lock.here():
            if (key, number) in self._blocks:
                self._blocks.move_to_end((key, number))
            return self._blocks.get((key, number))

    def add_blocks(self, key: Key, first: int, data: bytes) -> None:
        with self._lock.here():
            for number, start in enumerate(range(0, len(data), BLOCK_BYTES), first):
                self._blocks[key, number] = data[start : start + BLOCK_BYTES]
            while len(self._blocks) > self._most_blocks:
                self._blocks.popitem(last=False)

    def copy(self, key: Key) -> Copy | None:
        return self._copies.get(key)

    def add_copy(self, key: Key, data: bytes) -> Copy:
        copy = Copy(data)
        with self._lock.here():
            copies = self._copies
            while copies and (
                len(copies) >= _MOST_COPIES or copy.size + sum(one.size for one in copies.values()) > _MOST_COPIED_BYTES
            ):
                del copies[next(iter(copies))]
            copies[key] = copy
        return copy

    def forget(self, url: str) -> None:
        """Drop all that is held of a file, if it may have changed without a sign."""

        def is_kept(key: Key) -> bool:
            return key[0] != url or key[2]

        with self._lock.here():
            self._blocks = OrderedDict((at, block) for at, block in self._blocks.items() if is_kept(at[0]))
            self._copies = {key: copy for key, copy in self._copies.items() if is_kept(key)}


FETCHED = Fetched()


Location = str | os.PathLike[str]

REQUEST_BYTES = 1 << 20
_MOST_BLOCKS_AHEAD = 128
# The fields of an fsspec listing that change when a file does. Each backend has only some of them.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")


def is_remote(location: str) -> bool:
    return "://" in location


def check_location(name: str, value: Any) -> str:
    """Return the argument called `name` as a string, if it can be a path or a URL."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise DataError(f"{name} is {excerpt(value)}. Pass a path or a URL.")
    return text


def absolute(location: Location, folder: str = "") -> str:
    """A location in its one standard form: an absolute path, or a URL with no secrets and no slash at its end.

    A relative path starts from `folder`, or else from the working directory. So does that of an archive in a URL.
    """
    text = check_location("The path", location).removeprefix("file://")
    if not is_remote(text):
        return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))
    url = Url.parse(text)
    if url.container:
        url = url._replace(container=f"::{absolute(url.container.removeprefix('::'), folder)}")
    return str(concealed(Url.parse(url.at(url.address))))


def inside(folder: str, name: str) -> str:
    """The location of `name` in a folder. In a URL, the name goes before any query or archive."""
    return Url.parse(folder).child(name) if is_remote(folder) else f"{folder}/{name}"


def cache_location(cache_dir: Location | None) -> str:
    """The cache's folder: `cache_dir`, or else $AGNOSTIC_DATA_CACHE, or else one in the user's own cache."""
    return _chosen(cache_locations(cache_dir))


def local_cache_location(cache_dir: Location | None) -> str:
    """Like `cache_location`, but never a URL. Plans and copies of remote parts go here, so they can be mapped."""
    return _chosen([location for location in cache_locations(cache_dir) if not is_remote(location)])


def _chosen(caches: list[str]) -> str:
    """The first cache. If that is the default, it is closed to other users, since the sources may be private."""
    if len(caches) == 1:
        with contextlib.suppress(OSError):  # Whatever writes there says why it can't.
            os.makedirs(caches[0], 0o700, exist_ok=True)
            if (mode := os.stat(caches[0]).st_mode) & 0o077:
                os.chmod(caches[0], mode & 0o7700)
    return caches[0]


def cache_locations(cache_dir: Location | None) -> list[str]:
    """The places where the cache may be, the preferred one first."""
    if not isinstance(cache_dir, int | None) or cache_dir:  # False is taken for None.
        check_location("cache_dir", cache_dir)
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "agnostic-data")
    return [absolute(location) for location in (cache_dir, os.environ.get("AGNOSTIC_DATA_CACHE"), default) if location]


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path inside it."""
    import fsspec

    if found := pinned(url):
        from agnostic_data.storage.file_systems import SnapshotSystem

        return SnapshotSystem(found[0]), found[1]
    if (parts := Url.parse(url)).archive:
        archive = _archive(*parts.archive)
        return archive.system, archive.path_of(parts.address + parts.query)
    try:
        protocol, options = (parts.container[2:] or parts.address).partition("://")[0], options_for(url)
        if parts.wrappers or parts.container:  # The last link of a chain makes the requests.
            options = {**options, protocol: _with_defaults(protocol, options.get(protocol, {}))}
        else:
            options = _with_defaults(protocol, options)
        system, path = fsspec.core.url_to_fs(revealed(url), **options)
        if protocol in ("s3", "s3a"):  # s3fs nests two loops of its own around botocore's, which has 25 times the wait.
            getattr(system, "fs", system).retries = 1
        system.invalidate_cache()  # A remembered listing would hide what other machines wrote.
        return system, path
    except (ImportError, ValueError) as error:
        fault = f"{without_secrets(error)}. Check the URL, and install the fsspec package for its protocol."
    except Exception as error:  # An archive is opened at once, and each kind has error types of its own.
        fault = f"can't be opened ({type(error).__name__}: {without_secrets(error)}). Check the URL."
    raise DataError(f"{url}: {fault}")  # Out here it has no context, which would quote the URL's secrets.


def _with_defaults(protocol: str, options: Options) -> Options:
    # Threads share an object store's client, so a listing that one began before a write would hide it from another.
    unlisted = {"use_listings_cache": False} if protocol in _OBJECT_STORES else {}
    return {**unlisted, **with_timeouts(protocol, options)}


def look_afresh(url: str) -> None:
    """Drop whatever this process holds of a file, or of the archive around it, that may have changed since."""
    parts = Url.parse(url)
    if parts.is_on_the_web:
        FETCHED.forget(url)
    if parts.archive:
        look_afresh(parts.archive[1])
        _archive(*parts.archive, fresh=True)


def _archive(protocol: str, location: str, fresh: bool = False) -> Any:
    from agnostic_data.storage.file_systems import archive_at

    return archive_at(protocol, location, stamp, open_binary, fresh)


class Stamp(NamedTuple):
    """What can be known of a file without reading it."""

    size: int
    version: str  # Made from its size and times, or from its ETag, so it changes when the file does.
    settled: bool  # Whether any later change is sure to alter `version`.


def stamp(location: str) -> Stamp:
    """Look up a file's size and version."""
    if is_remote(location):
        return _RemoteFile(location, FETCHED).stamp
    status = os.stat(location)
    # Two writes within one tick of the file system's clock get the same time, so a file is settled only once a tick
    # has passed. A time in whole seconds suggests a coarse clock.
    tick_ns = 2e9 if status.st_ctime_ns % 10**9 == 0 else 2e7
    version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return Stamp(status.st_size, version, time.time_ns() - status.st_ctime_ns > tick_ns)


def listed_stamps(folder: str) -> dict[str, Stamp]:
    """A stamp for each file in a remote folder, by its URL, from one listing.

    Its version is only a part of the one that `stamp` gives, since a listing may spell the other fields differently.
    """
    system, path = filesystem(folder)
    stamps = {}
    for info in with_retries(folder, lambda: system.ls(path, detail=True)):
        version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), "")
        if info["type"] == "file" and version and info.get("size") is not None:
            stamps[f"{folder}/{info['name'].rpartition('/')[2]}"] = Stamp(info["size"], version, True)
    return stamps


def open_binary(
    location: str, request_bytes: int = REQUEST_BYTES, fresh: bool = False, until: int | None = None
) -> IO[bytes]:
    """Open a local or remote file for reading. The stream can seek.

    A remote read fetches at least `request_bytes`. If `fresh`, it uses nothing that may have changed since.
    `until` is the byte at which the caller will stop reading, so nothing is fetched ahead beyond it.
    """
    if not is_remote(location):
        return open(location, "rb")
    if found := pinned(location):
        snapshot, path = found
        # What is read afresh describes the data. It is small, and offline it can be had only from the hub's cache.
        copy = snapshot.download(path) if fresh and path in snapshot.files() else snapshot.local_copy(path)
        if copy:
            return open(copy, "rb")
    is_kept = not fresh and bool(found or Url.parse(location).is_on_the_web)
    fetched = FETCHED if is_kept else Fetched(_MOST_BLOCKS_AHEAD)
    return io.BufferedReader(_RemoteFile(location, fetched, request_bytes, until), request_bytes)


def _remote_stamp(info: dict[str, Any]) -> tuple[list[str], bool]:
    """The fields of a listing that change with the file, and whether any later change is sure to alter them."""
    if versions := [str(info[field]) for field in _VERSION_FIELDS if info.get(field)]:
        return versions, True
    from email.utils import mktime_tz, parsedate_tz

    # A web server gives whole seconds, so two writes within a second get the same time.
    modified = parsedate_tz(info.get("Last-Modified"))
    return ([info["Last-Modified"]], time.time() - mktime_tz(modified) > 2) if modified else ([], False)


class _RemoteFile(io.RawIOBase):
    """A remote file, read by ranges. Each reply's length is checked, so a cut one is never taken for the end."""

    def __init__(
        self, url: str, fetched: Fetched, request_bytes: int = REQUEST_BYTES, until: int | None = None
    ) -> None:
        self._until = until
        self._url, self._fetched = url, fetched
        self._fewest_blocks = min(-(-request_bytes // BLOCK_BYTES), _MOST_BLOCKS_AHEAD)
        self._system, self._path = filesystem(url)
        self._position = 0
        self._member: IO[bytes] | None = None
        self._next_block, self._blocks_ahead = -1, 1
        info = with_retries(url, lambda: self._system.info(self._path))
        versions, settled = _remote_stamp(info)
        if archive := Url.parse(url).archive:
            around = _archive(*archive)
            versions, settled = [around.version], around.settled
        self._size = info.get("size")
        self._key = (url, f"{self._size} {versions}", settled)
        self._whole = fetched.copy(self._key)
        if self._size is None:  # As when a server compresses its replies. A range of one could not be decompressed.
            self._whole = self._whole or fetched.add_copy(
                self._key, with_retries(url, lambda: self._system.cat_file(self._path))
            )
            self._size = self._whole.size
        self.stamp = Stamp(self._size, f"{self._size} {versions}", settled)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        stop = min(start + len(buffer), self._size)
        if stop <= start:
            return 0
        while self._position < stop:
            at = self._position
            data = self._whole.read(at, stop) if self._whole else self._from_block(at, stop)
            buffer[at - start : at - start + len(data)] = data
            self._position += len(data)
        return stop - start

    def _from_block(self, start: int, stop: int) -> bytes:
        """As much of the range as lies in its first block."""
        number, offset = divmod(start, BLOCK_BYTES)
        block = self._fetched.block(self._key, number) or with_retries(self._url, lambda: self._fetch(number))
        return block[offset : offset + stop - start]

    def _fetch(self, number: int) -> bytes:
        """Fetch a block. The longer a file is read in order, the more of the next blocks come with it."""
        count = min(2 * self._blocks_ahead, _MOST_BLOCKS_AHEAD) if number == self._next_block else self._fewest_blocks
        if self._until is not None:
            count = max(min(count, -(-self._until // BLOCK_BYTES) - number), 1)
        count = next((ahead for ahead in range(1, count) if self._fetched.block(self._key, number + ahead)), count)
        start, stop = number * BLOCK_BYTES, min((number + count) * BLOCK_BYTES, self._size)
        data = self._read_range(start, stop)
        if len(data) == stop - start:
            self._fetched.add_blocks(self._key, number, data)
            self._next_block, self._blocks_ahead = number + count, count
            return data[:BLOCK_BYTES]
        if len(data) != self._size:
            raise OSError(f"asked for {stop - start:,} bytes and got {len(data):,}")
        self._whole = self._fetched.add_copy(self._key, data)  # Simple HTTP servers ignore the range.
        return data[start : start + BLOCK_BYTES]

    def _read_range(self, start: int, stop: int) -> bytes:
        url = Url.parse(self._url)
        if url.container:  # An archive's member stays open, or it would be decompressed from its start for each range.
            from agnostic_data.storage.file_systems import reading

            with reading(self._url) if url.archive else contextlib.nullcontext():
                member, self._member = self._member or self._system.open(self._path, "rb"), None
                member.seek(start)
                data = member.read(stop - start)
            self._member = member  # One that failed is not used again.
            return data
        if url.is_on_the_web and not url.wrappers:  # The range must count the file's own bytes, not compressed ones.
            headers = {**self._system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
            return self._system.cat_file(self._path, start=start, end=stop, headers=headers)
        return self._system.cat_file(self._path, start=start, end=stop)
