"""Memory maps, of which the process keeps a bounded number open."""

import mmap
import os
from collections import OrderedDict
from collections.abc import Callable

from agnostic_data import forks
from agnostic_data.hashing import Hasher
from agnostic_data.storage.failures import damaged, obstacle, open_files_share

MAX_MAPS = 256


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
