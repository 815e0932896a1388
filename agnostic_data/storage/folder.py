"""A folder in which a file either exists whole or does not exist.

A large file is written with a checksum for each block, so that a reader can check just the blocks that it uses.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Annotated, Any

import msgspec
from xxhash import xxh3_64_digest as block_sum

from agnostic_data.background import interruptibly
from agnostic_data.errors import DataError
from agnostic_data.hashing import Hasher
from agnostic_data.storage.failures import damaged, unwritable
from agnostic_data.storage.locations import filesystem, inside, is_remote, open_binary, stamp
from agnostic_data.storage.retrying import upload_seconds, with_retries
from agnostic_data.storage.urls import with_options

BLOCK_BYTES = 4096  # A page, so that checking reads no more of a file than using it does.
SUM_BYTES = 8
HASHED_WHOLE = 1 << 18  # A file of up to this many bytes has no sums, since hashing all of it is as quick.
MAPPED_SUFFIXES = (".tokens", ".index", ".columns", ".plan")  # A file with one of these gets sums when it is written.


def sums_name(content_hash: str) -> str:
    """The name of the sums of the file with this hash. They lie in the same folder as that file."""
    return f"{content_hash}.sums"


def num_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


class Summer:
    """Works out the sums of bytes that come in stretches of any size."""

    def __init__(self) -> None:
        self._sums = bytearray()
        self._rest = b""  # The start of a block that is not yet full.

    def update(self, data: Any) -> "Summer":
        view = memoryview(data)
        missing = BLOCK_BYTES - len(self._rest)
        self._rest += view[:missing]
        if len(self._rest) == BLOCK_BYTES:
            stop = len(view) - (len(view) - missing) % BLOCK_BYTES
            self._sums += block_sum(self._rest)
            for start in range(missing, stop, BLOCK_BYTES):
                self._sums += block_sum(view[start : start + BLOCK_BYTES])
            self._rest = bytes(view[stop:])
        return self

    def sums(self) -> bytes:
        return bytes(self._sums) + (block_sum(self._rest) if self._rest else b"")


UNFINISHED = re.compile(r".+\.[0-9a-f]{16}\.tmp")  # The name that a file has while it is being written.
_CHUNK_BYTES = 1 << 22
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)


class Blob(msgspec.Struct, frozen=True, gc=False):
    """The name, size and hash of a finished file. A name read from JSON can't lead out of the folder."""

    name: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]
    size: int
    hash: str


class BlobWriter:
    """Writes to a file, and keeps the size and hash of all that it wrote."""

    def __init__(self, name: str, file: IO[bytes], location: str) -> None:
        self._name = name
        self._location = location
        self._file = file
        self._hasher = Hasher()
        self._size = 0
        self.summer = Summer() if name.endswith(MAPPED_SUFFIXES) else None

    def write(self, data: Any) -> None:
        view = memoryview(data)
        if view.nbytes:
            self._hasher.update(view.cast("B"))
            if self.summer:
                self.summer.update(view.cast("B"))
            try:
                self._file.write(view)
            except OSError as error:
                raise unwritable(self._location, error) from error
            self._size += view.nbytes

    @property
    def blob(self) -> Blob:
        return Blob(self._name, self._size, self._hasher.hexdigest())


class Folder(msgspec.Struct, frozen=True):
    """A local folder or an fsspec prefix. Nothing is created until something is written."""

    location: str

    def __reduce__(self) -> tuple[Any, ...]:
        return with_options(Folder, self.location)

    @property
    def remote(self) -> bool:
        return is_remote(self.location)

    def path(self, name: str) -> str:
        return inside(self.location, name)

    def child(self, name: str) -> "Folder":
        return Folder(self.path(name))

    def names(self) -> list[str]:
        """The names of the folder's entries, sorted. A folder that does not exist has none."""
        try:
            if not self.remote:
                return sorted(os.listdir(self.location))
            system, path = filesystem(self.location)
            entries = with_retries(self.location, lambda: system.ls(path, detail=False))
            return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self) -> dict[str, int]:
        """The size of each file. For a remote folder this is one request."""
        if not self.remote:
            return {name: self.size(name) or 0 for name in self.names()}
        system, path = filesystem(self.location)
        entries = with_retries(self.location, lambda: system.find(path, maxdepth=1, detail=True))
        return {name.rpartition("/")[2]: info["size"] for name, info in entries.items()}

    def size(self, name: str) -> int | None:
        """A file's size in bytes, or None if it does not exist."""
        try:
            return stamp(self.path(name)).size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if it does not exist."""
        try:
            return b"".join(read_chunks(self.path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_whole(self, blob: Blob) -> bytes:
        """A file's content. Raises a `DataError` if the file is missing or does not have the blob's hash."""
        data = self.read(blob.name)
        if data is None:
            raise damaged(self.path(blob.name), "is missing")
        if Hasher(data).hexdigest() != blob.hash:
            raise self.refusal(blob)
        return data

    def refusal(self, blob: Blob) -> DataError:
        """The error for a file that does not have its hash.

        A failing disk changes a file but not its time. So we set the time, and `tokenize` then builds the file again.
        """
        if not self.remote:
            with contextlib.suppress(OSError):
                os.utime(self.path(blob.name))
        return damaged(self.path(blob.name), "does not have the hash that the manifest gives")

    def holds(self, blob: Blob) -> bool:
        """Whether the file is there with the right size and hash."""
        return self.size(blob.name) == blob.size and hash_file(self.path(blob.name)) == blob.hash

    def write(self, name: str, data: Any) -> Blob:
        with self.create(name) as writer:
            writer.write(data)
        return writer.blob

    def copy_in(self, name: str, location: str) -> Blob:
        """Copy the file at `location` into this folder."""
        with self.create(name) as writer:
            try:
                for chunk in read_chunks(location):
                    writer.write(chunk)
            except OSError as error:  # A failure to write is a `DataError` already.
                raise DataError(f"{location}: can't be read ({error.strerror or error}). Check the path.") from error
        return writer.blob

    def link_in(self, name: str, location: str) -> None:
        """Put the file at `location` in this folder: as a hard link where that works, and else as a copy."""
        if not self.remote:
            with contextlib.suppress(OSError):
                os.makedirs(self.location, exist_ok=True)
                return os.link(location, self.path(name))
        self.copy_in(name, location)

    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if self.remote:
                system, path = filesystem(self.path(name))
                with_retries(self.path(name), lambda: system.rm_file(path))
            else:
                os.unlink(self.path(name))

    def remove_unfinished(self, prefix: str | tuple[str, ...] = "") -> None:
        """Remove the temporary files that killed writers left, of those whose names start with `prefix`."""
        for name in self.names():
            if UNFINISHED.fullmatch(name) and name.startswith(prefix):
                self.remove(name)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BlobWriter]:
        """Write under a temporary name. The file takes its real one only if the block finishes.

        A failure to write is a `DataError`. Whatever else the block raises is passed on as it is.
        """
        staging = tempfile.gettempdir() if self.remote else self.location
        temporary = f"{staging}/{name}.{os.urandom(8).hex()}.tmp"
        with contextlib.ExitStack() as cleanup:
            with _writing(self.path(name)):
                os.makedirs(staging, exist_ok=True)
                file = open(temporary, "wb")  # noqa: SIM115
            cleanup.callback(remove_quietly, temporary)
            cleanup.callback(_close_quietly, file)
            writer = BlobWriter(name, file, self.path(name))
            yield writer
            with _writing(self.path(name)):
                file.flush()
                os.fsync(file.fileno())
                if os.fstat(file.fileno()).st_size != writer.blob.size:
                    raise OSError("the file came out shorter than what was written")
                file.close()
                self.publish(temporary, writer.blob)
        if writer.summer and writer.blob.size > HASHED_WHOLE:
            self.write(sums_name(writer.blob.hash), writer.summer.sums())

    def publish(self, temporary: str, blob: Blob) -> None:
        """Give a finished temporary file its real name, or upload it under that name."""
        if not self.remote:
            try:
                return os.replace(temporary, self.path(blob.name))
            except FileNotFoundError:
                if self.holds(blob):  # Another builder finished first, and swept up our temporary file.
                    return None
                raise
            except OSError as error:
                if error.errno not in _NO_RENAME:
                    raise
            return self._copy_into_place(temporary, blob)
        # Object stores can't rename, so upload under the real name. That is safe, because readers trust a file only
        # once the manifest, which is written last, gives its hash.
        system, path = filesystem(self.path(blob.name))

        def upload() -> None:
            interruptibly(lambda: system.put_file(temporary, path), upload_seconds(blob.size))
            if system.size(path) != blob.size:
                raise OSError("the upload was cut short")

        return with_retries(self.path(blob.name), upload)

    def _copy_into_place(self, temporary: str, blob: Blob) -> None:
        """For a mount of an object store, which has no rename. There a file appears only once it is closed."""
        if not self.holds(blob):
            self.remove(blob.name)  # Writing over it would change what a reader has mapped.
            try:
                shutil.copyfile(temporary, self.path(blob.name))
            except BaseException:
                remove_quietly(self.path(blob.name))
                raise


@contextlib.contextmanager
def _writing(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unwritable(location, error) from error


def _close_quietly(file: IO[bytes]) -> None:
    """On a full disk closing fails too, which would hide the first error."""
    with contextlib.suppress(OSError):
        file.close()


def remove_quietly(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def read_chunks(location: str) -> Iterator[bytes]:
    with open_binary(location, fresh=True) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def hash_file(location: str) -> str:
    """The hash of a file's content, as a `Blob` holds it."""
    hasher = Hasher()
    for chunk in read_chunks(location):
        hasher.update(chunk)
    return hasher.hexdigest()
