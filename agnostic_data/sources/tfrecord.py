"""TFRecord files. They have no lines, so a record's number, from 1, is given as its line.

A record is stored as its length in 8 bytes, a checksum of that, its bytes, and a checksum of those. We step through
these ourselves, since the readers that do without TensorFlow skip the checksums, or take only local files.
"""

import contextlib
import itertools
import re
import zlib
from collections.abc import Iterator

from agnostic_data.errors import DataError, RecordError
from agnostic_data.sources.decoding import CHUNK_BYTES, inflate, raw_chunks
from agnostic_data.sources.tf_examples import Parser, require_for
from agnostic_data.sources.types import FileFormat, ReadOptions, Records, too_large
from agnostic_data.store.origins import NOT_A_RECORD, Notice, Slice, SourceFile


def _read_tfrecord(file: SourceFile, slice: Slice, options: ReadOptions) -> Records:
    crc32c = require_for("TFRecord", "google_crc32c").value
    parser = Parser("TFRecord", options)

    def is_sound(data: bytes, checksum: bytes) -> bool:
        crc = crc32c(data)
        masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF  # The format stores each CRC in this form.
        return masked == int.from_bytes(checksum, "little")

    with contextlib.closing(raw_chunks(file)) as chunks:
        head = next(chunks, b"")
        whole = itertools.chain([head], chunks)
        is_packed = not is_sound(head[:8], head[8:12]) and inflated_start(head)
        stream = _Stream(inflate(file, whole) if is_packed else whole)
        if not stream.has(1):
            yield 1, Notice(NOT_A_RECORD, "this TFRecord file is empty.")
        for line in itertools.count(1):
            if not stream.has(1):
                return
            try:
                header = stream.take(12)
                if not is_sound(header[:8], header[8:]):
                    raise _damaged(file, line, "the record's length fails its checksum")
                size = int.from_bytes(header[:8], "little")
                if size > options.max_record_bytes:
                    yield line, too_large(options.max_record_bytes)
                    stream.skip(size + 4)
                elif is_sound(data := stream.take(size), stream.take(4)):
                    yield line, parser.parse(data)
                else:
                    yield line, RecordError("this record is damaged: it fails its checksum. Fetch the file again.")
            except EOFError:
                raise _damaged(file, line, "it ends inside this record") from None


TFRECORD = FileFormat(
    name="tfrecord",
    suffixes=(".tfrecord", ".tfrecords", ".tfrec"),
    read=_read_tfrecord,
    binary=True,
    # The format has no signature. This is a length under 4 GiB, a checksum, and the way that an Example starts.
    magic=re.compile(rb".{4}\0{4}.{4}\n[\x80-\xff]{0,4}[\0-\x7f]\n", re.DOTALL),
)


def inflated_start(head: bytes) -> bytes:
    """The first bytes of a file that was written with ``compression_type="ZLIB"``. It is empty for any other."""
    try:
        return zlib.decompressobj().decompress(head, 32)
    except zlib.error:
        return b""


def _damaged(file: SourceFile, line: int, cause: str) -> DataError:
    return DataError(
        f"{file.label}:{line}: this TFRecord file is cut short or damaged ({cause}). Fetch or write it again."
    )


class _Stream:
    """Chunks of any size, from which exact numbers of bytes are taken."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._held = bytearray()

    def has(self, count: int) -> bool:
        while len(self._held) < count and (chunk := next(self._chunks, None)) is not None:
            self._held += chunk
        return len(self._held) >= count

    def take(self, count: int) -> bytes:
        if not self.has(count):
            raise EOFError
        data = bytes(self._held[:count])
        del self._held[:count]
        return data

    def skip(self, count: int) -> None:
        for done in range(0, count, CHUNK_BYTES):
            self.take(min(CHUNK_BYTES, count - done))
