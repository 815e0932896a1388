"""Keep recently fetched bytes of remote files, since each is opened several times: to hash, detect and read it."""

import os
import tempfile
import weakref
from collections import OrderedDict

from agnostic_data.forks import Lock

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
