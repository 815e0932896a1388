"""Files that are checked as they are read.

A small JSON file is *sealed*: it carries its own checksum, as the first key of its object. A large file is mapped, and
each of its blocks is checked when it is first used. The process keeps a bounded number of maps open.
"""

import contextlib
import itertools
import mmap
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from agnostic_data import forks
from agnostic_data.errors import DataError, warn
from agnostic_data.hashing import Hasher
from agnostic_data.storage.failures import damaged, obstacle, open_files_share
from agnostic_data.storage.folder import (
    BLOCK_BYTES,
    HASHED_WHOLE,
    SUM_BYTES,
    Blob,
    Folder,
    Summer,
    block_sum,
    num_blocks,
    sums_name,
)

MAX_MAPS = 256
_HEAD = b'{"checksum":"%b",'
_HEAD_BYTES = len(_HEAD % bytes(32))


class Map:
    """A read-only memory map of a file, which must have the given size."""

    def __init__(self, path: str, size: int) -> None:
        self._path = path
        self._size = size
        self._scattered = False
        self.is_damaged = False  # Set by whoever finds that it is, for the others who hold this map.
        try:
            with open(path, "rb") as file:
                self._check_size(os.fstat(file.fileno()).st_size)
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else None
        except OSError as error:
            raise obstacle(path, error) or damaged(path, f"can't be opened ({error.strerror})") from None

    def data(self, scattered: bool = False) -> mmap.mmap | bytes:
        """The file's bytes. Pass `scattered=True` before reading small stretches here and there."""
        if self._map is not None:
            self._check_size(self._map.size())  # Reading past the end of a cut file would be a bus error.
            if scattered != self._scattered and hasattr(mmap, "MADV_RANDOM"):
                # Otherwise the kernel reads ahead, and fetches 512 kB from disk for a row of 2 kB.
                self._map.madvise(mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL)
                self._scattered = scattered
        return self.buffer

    @property
    def buffer(self) -> mmap.mmap | bytes:
        """The file's bytes, without the check of its size. Use this only just after a call to `data`."""
        return b"" if self._map is None else self._map

    def hash(self) -> str:
        """The hash of the file's content, as a `Blob` holds it."""
        scattered = self._scattered
        found = Hasher(self.data()).hexdigest()
        self.data(scattered)
        return found

    def _check_size(self, found: int) -> None:
        if found != self._size:
            raise damaged(self._path, f"has {found:,} bytes but should have {self._size:,}")


_open: OrderedDict[str, Map] = OrderedDict()  # The least recently used comes first.
_lock = forks.Lock()


def cached_map(key: str, opener: Callable[[], Map]) -> Map:
    """Return the map known by `key`, calling `opener` if it is not open.

    Past `MAX_MAPS`, or the maps' share of open files, the least recently used map is forgotten. It closes once nothing
    else refers to it.
    """
    with _lock.here():
        if key in _open:
            _open.move_to_end(key)
            return _open[key]
    opened = opener()
    with _lock.here():
        _open[key] = opened
        while len(_open) > min(MAX_MAPS, open_files_share()):
            _open.popitem(last=False)
    return opened


def forget_maps(ending: str) -> None:
    """Forget the maps whose keys end this way. A deleted file's space is not freed while it is mapped."""
    _forget(lambda key: key.endswith(ending))


def forget_maps_in(folder: str) -> None:
    """Forget the maps of the files in a folder."""
    _forget(lambda key: key.startswith(f"{folder}/"))


def _forget(is_unwanted: Callable[[str], bool]) -> None:
    with _lock.here():
        for key in filter(is_unwanted, list(_open)):
            _open.pop(key, None)  # The garbage collector may have come here in the meantime.


class BrokenSealError(ValueError):
    """A file is not the JSON that was written."""


def seal(value: Any) -> bytes:
    """The JSON of a value, with a checksum. The value must encode as an object that has some key."""
    body = _compact(msgspec.json.encode(value))
    return _HEAD % _checksum(body) + body[1:]


def unseal(data: bytes) -> tuple[bytes, bool]:
    """Check a file's content. Returns its JSON without the checksum, and whether it had one.

    A manifest may have none. Damage to a file that has one leaves either the key or the checksum to know it by.
    """
    try:
        compact = _compact(data)
    except (msgspec.DecodeError, RecursionError):
        raise BrokenSealError from None
    head, body = compact[:_HEAD_BYTES], b"{" + compact[_HEAD_BYTES:]
    checksum = _checksum(body)
    if head == _HEAD % checksum:
        return body, True
    if b"checksum" in head or checksum in head:
        raise BrokenSealError
    return compact, False


def recall(folder: Folder, name: str, kind: Any) -> Any:
    """Read a sealed file as `kind`. None if it is missing, or (with a warning) damaged. The caller then remakes it."""
    try:
        if (data := folder.read(name)) is None:
            return None
        body, sealed = unseal(data)
        return msgspec.json.decode(body, type=kind) if sealed else None
    except BrokenSealError:
        warn_of_remaking(folder.path(name))
        with contextlib.suppress(OSError):  # So that it is told only once.
            folder.remove(name)
    except (msgspec.DecodeError, OSError):  # It has another form, or is another user's.
        pass
    return None


def warn_of_remaking(path: str) -> None:
    warn(f"{path}: this file is damaged, so it is being made again. If that keeps happening, check the disk.")


def _compact(data: bytes) -> bytes:
    """JSON without its white space, which an editor or git may change."""
    return msgspec.json.format(data, indent=-1)


def _checksum(body: bytes) -> bytes:
    return Hasher(body).hexdigest().encode()


QUICK_TO_HASH = 32 << 20
_CALL_COST = 16  # A check takes about as long as hashing this many blocks, besides those that it hashes.
_SUMS_PER_READ = 512


class CheckedFile:
    """A local file that is read through a map. Damage is refused, unless a subclass knows how to `repair` it.

    A block is checked against its sum when it is first read. If that fails, the whole file is hashed, and the blob's
    hash decides. So damage to the sums alone loses nothing: they are written again.
    """

    def __init__(self, folder: Folder, blob: Blob) -> None:
        self.folder = folder
        self.blob = blob
        self.path = folder.path(blob.name)
        self.settled = False  # Whether there is nothing left to check.
        self._work = 0  # What the checks have cost so far, in blocks.
        # Which blocks are yet to be checked. This goes when the map is closed, so that memory stays bounded.
        self._unchecked: WeakKeyDictionary[Map, np.ndarray] = WeakKeyDictionary()

    def map(self) -> Map:
        """The file's map. Pass it through `checked` before reading from it."""
        return cached_map(f"{self.path} {self.blob.hash}", self.open)

    def open(self) -> Map:
        return Map(self.path, self.blob.size)

    def repair(self) -> None:
        """Put a sound file in the place of the damaged one."""
        raise self.folder.refusal(self.blob)

    def current(self, mapped: Map) -> Map:
        """`mapped`, unless it shows a damaged file that has been repaired since."""
        return self.map() if mapped.is_damaged else mapped

    def checked(self, mapped: Map, blocks: np.ndarray) -> Map:
        """A map in which these blocks are sound: `mapped` itself, unless the file had to be repaired."""
        if self.settled:
            return self.current(mapped)
        size = self.blob.size
        self._work += _CALL_COST + len(blocks)
        # A file that is in steady use is hashed once and for all, after which reading it costs nothing extra.
        if size <= HASHED_WHOLE or size <= min(self._work * BLOCK_BYTES, QUICK_TO_HASH):
            return self._checked_whole(mapped)
        if (unchecked := self._unchecked.get(mapped)) is None:
            unchecked = self._unchecked[mapped] = np.ones(num_blocks(size), bool)
        blocks = blocks[unchecked[blocks]]
        try:
            if not len(blocks) or self._have_their_sums(mapped, sorted(set(blocks.tolist()))):
                unchecked[blocks] = False
                return mapped
            sums_were_found = True
        except OSError:
            sums_were_found = False
        sound = self._checked_whole(mapped)
        if sound is mapped and sums_were_found:
            warn_of_remaking(self.folder.path(sums_name(self.blob.hash)))
        with contextlib.suppress(DataError):  # In a read-only folder, the next reader hashes the file too.
            self.folder.write(sums_name(self.blob.hash), Summer().update(sound.buffer).sums())
        return sound

    def _have_their_sums(self, mapped: Map, blocks: list[int]) -> bool:
        data = mapped.buffer
        file = os.open(self.folder.path(sums_name(self.blob.hash)), os.O_RDONLY)
        try:
            for page, neighbours in itertools.groupby(blocks, lambda block: block // _SUMS_PER_READ):
                sums = os.pread(file, _SUMS_PER_READ * SUM_BYTES, page * _SUMS_PER_READ * SUM_BYTES)
                for block in neighbours:
                    found = block_sum(data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES])
                    if not sums.startswith(found, block % _SUMS_PER_READ * SUM_BYTES):
                        return False
        finally:
            os.close(file)
        return True

    def _checked_whole(self, mapped: Map) -> Map:
        if mapped.hash() != self.blob.hash:
            mapped.is_damaged = True
            forget_maps(self.blob.hash)
            if not self.folder.holds(self.blob):  # Otherwise another process has repaired it since it was mapped.
                self.repair()
            mapped = self.map()
            if mapped.hash() != self.blob.hash:
                raise self.folder.refusal(self.blob)
        self.settled = True
        return mapped


class CheckedArray:
    """An array of int64 in a mapped file. Indexing it gives plain numpy values, once their blocks are checked.

    A slice checks all that it spans, so write ``array[numbers + 1]`` and not ``array[1:][numbers]``.
    """

    __slots__ = ("_file", "_first_byte", "_map", "_values")

    def __init__(self, file: CheckedFile, mapped: Map, first_byte: int, shape: tuple[int, ...]) -> None:
        self._file = file
        self._first_byte = first_byte
        self._view(mapped, shape)

    def _view(self, mapped: Map, shape: tuple[int, ...]) -> None:
        self._values = np.ndarray(shape, "<i8", mapped.buffer, self._first_byte)
        self._map = mapped

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, key: Any) -> Any:
        """Index as numpy does. An array of indices may not hold negative ones."""
        self._check(key)
        return self._values[key]

    def read_through(self, start: int, stop: int) -> np.ndarray:
        """A copy of a long slice of a map that is otherwise read here and there. The kernel reads ahead for it."""
        self._map.data(scattered=False)
        values: np.ndarray = self[start:stop].copy()
        self._map.data(scattered=True)
        return values

    def searchsorted(self, values: Any, side: Literal["left", "right"] = "left") -> Any:
        """Search as numpy does. A place is right if the values on both sides of it are, so only those are checked."""
        mapped = self._map
        places = self._values.searchsorted(values, side)
        if len(self) and (mapped.is_damaged or not self._file.settled):
            self._check(np.clip(np.append(places, places - 1), 0, len(self) - 1))
        return places if self._map is mapped else self._values.searchsorted(values, side)

    def _check(self, key: Any) -> None:
        file = self._file
        mapped = file.current(self._map) if file.settled else file.checked(self._map, self._blocks_of(key))
        if mapped is not self._map:
            self._view(mapped, self._values.shape)

    def _blocks_of(self, key: Any) -> np.ndarray:
        row_bytes = self._values.strides[0]
        if isinstance(key, np.ndarray) and key.dtype != bool:
            starts = key.reshape(-1) * row_bytes + self._first_byte
            return (starts if self._values.ndim == 1 else np.append(starts, starts + row_bytes - 1)) // BLOCK_BYTES
        rows = range(len(self))
        if isinstance(key, int | np.integer):
            rows = rows[rows[key] :][:1]
        elif isinstance(key, slice) and key.step is None:
            rows = rows[key]
        start, stop = (self._first_byte + row * row_bytes for row in (rows.start, rows.stop))
        return np.arange(start // BLOCK_BYTES, num_blocks(stop))
