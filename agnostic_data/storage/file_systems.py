"""Our own fsspec file systems. This module loads fsspec, so it is imported only when one is needed.

A zip or tar archive stays open, since opening one reads its whole index. A snapshot of the hub answers every question
about names from its one listing.
"""

import contextlib
import functools
import io
import lzma
import os
import posixpath
import shutil
import tarfile
import tempfile
import threading
import time
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem

from agnostic_data.errors import DataError
from agnostic_data.forks import Lock
from agnostic_data.storage.failures import refuse_pointer
from agnostic_data.storage.snapshots import Snapshot

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_MOST_OPEN = 64
_TRUSTED_SECONDS = 5  # How long a remote archive is taken to be unchanged. Else each member would cost requests.


class Archive(NamedTuple):
    system: Any
    version: str  # This and `settled` are those of its `Stamp`.
    settled: bool
    checked_at: float

    def path_of(self, url: str) -> str:
        """The path inside the archive that a URL names."""
        return str(self.system._strip_protocol(url))


_lock = Lock()
_open: dict[tuple[int, str, str], Archive] = {}  # A fork has its own, since it would share each file's position.


def archive_at(
    protocol: str,
    location: str,
    stamp: Callable[[str], tuple[int, str, bool]],
    open_binary: Callable[[str], IO[bytes]],
    fresh: bool,
) -> Archive:
    """The "zip" or "tar" archive at a location. If `fresh`, it holds nothing that may have changed since."""
    key = (os.getpid(), protocol, location)
    with _lock.here():
        held = _open.get(key)
    if held and not fresh and "://" in location and time.monotonic() - held.checked_at < _TRUSTED_SECONDS:
        return held
    with reading(location):
        _, version, settled = stamp(location)
        if held is None or held.version != version or (fresh and not held.settled):
            held = Archive(_opened(protocol, location, _SharedFile(open_binary(location))), version, settled, 0)
            held.system.exists("")  # fsspec fills its index on first use, and another thread would find it half full.
    with _lock.here():
        _open.pop(key, None)
        _open[key] = held._replace(checked_at=time.monotonic())
        if len(_open) > _MOST_OPEN:
            del _open[next(iter(_open))]
    return held


@contextlib.contextmanager
def reading(location: str) -> Iterator[None]:
    """Turn what the archive libraries raise into a `DataError`. Trying again would not help."""
    try:
        yield
    except RuntimeError as error:
        raise DataError(f"{location}: this archive can't be read here ({error}). Unpack it first.") from None
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, KeyError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"{location}: can't be opened ({error.strerror}). Check the path.") from None
        raise DataError(f"{location}: this archive is cut short or damaged ({error}). Fetch it again.") from None


def _opened(protocol: str, location: str, file: "_SharedFile") -> Any:
    head = file.read(1024)
    file.seek(0)
    refuse_pointer(location, head)
    if protocol == "zip":
        return ZipFileSystem(file)
    for magic, compression in _COMPRESSIONS.items():
        if head.startswith(magic):  # Each step back in a compressed stream would start it over.
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            packed, file = file, _SharedFile(copy)
            shutil.copyfileobj(compr[compression](packed, mode="rb"), copy)
    system = _Tar(file)
    # tarfile takes a damaged or missing header for the end of the archive.
    file.seek(system.tar.offset)
    if not (end := file.read(1 << 20)) or any(end):
        raise tarfile.ReadError("its members are not followed by an end marker")
    return system


class _Tar(TarFileSystem):
    """It drops the "./" with which `tar -c .` starts each name, and finds a member without a search."""

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return posixpath.normpath("/" + path.removeprefix("tar://")).lstrip("/")

    def _index(self) -> None:
        members = (member for member in self.tar if member.isfile() or member.islnk() or member.issym())
        opened = ((self._strip_protocol(member.name), member, self.tar.extractfile(member)) for member in members)
        self.index = {
            name: ({"name": name, "type": "file", "size": file.seek(0, os.SEEK_END)}, member, None)
            for name, member, file in opened
            if file is not None  # A link to a folder has none.
        }

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        return self.tar.extractfile(self.index[self.info(path)["name"]][1])


class _SharedFile(io.RawIOBase):
    """A file in which each thread has its own position."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock, self._own = file, threading.Lock(), threading.local()
        weakref.finalize(self, file.close)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return getattr(self._own, "position", 0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._lock:
            start = self._file.seek(0, whence) if whence == os.SEEK_END else whence and self.tell()
        if start + offset < 0:
            raise OSError("it is too short")
        self._own.position = start + offset
        return self.tell()

    def readinto(self, buffer: Any) -> int:
        with self._lock:
            self._file.seek(self.tell())
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._own.position = self.tell() + len(data)
        return len(data)


class SnapshotSystem(AbstractFileSystem):
    cachable = False
    protocol = "hf"

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    @functools.cached_property
    def _folders(self) -> dict[str, set[str]]:
        """The paths of each folder's entries."""
        folders: dict[str, set[str]] = {"": set()}
        for file in self._snapshot.files():
            path = file
            while path:
                folders.setdefault(posixpath.dirname(path), set()).add(path)
                path = posixpath.dirname(path)
        return folders

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = path.strip("/")
        if file := self._snapshot.files().get(path):
            return {"name": path, "type": "file", "size": file[0], "blob_id": file[1]}
        if path not in self._folders:
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory", "size": 0}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        paths = sorted(self._folders.get(self.info(path)["name"], [path]))
        return [self.info(path) for path in paths] if detail else paths

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        start, end = start or 0, self.info(path)["size"] if end is None else end
        return self._snapshot.read_range(path, start, end) if start < end else b""
