"""Checksums for each block of a large file, so that a reader can check just the blocks that it uses."""

from typing import Any

from xxhash import xxh3_64_digest as block_sum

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
