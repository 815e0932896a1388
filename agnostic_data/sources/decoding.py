"""A file as a stream of UTF-8 chunks, however it was compressed, encoded and saved."""

import codecs
import itertools
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, Any

from agnostic_data.errors import DataError
from agnostic_data.sources.types import SourceFile, not_utf8
from agnostic_data.storage.locations import open_binary

CHUNK_BYTES = 1 << 19
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90|.{0,5}\Z)", re.DOTALL),
    "xz": re.compile(rb"\xfd7zXZ"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSIONS.items() if magic.match(head)), None)


def wide_encoding_of(head: bytes) -> str | None:
    return next((name for mark, name in _WIDE_MARKS.items() if head.startswith(mark)), None)


def raw_chunks(file: SourceFile, start: int = 0, stop: int | None = None) -> Generator[bytes]:
    """The file's bytes, decompressed. Only an uncompressed file can be read by range."""
    try:
        with open_binary(file.location) as stream:
            head = b"" if start else stream.read(16)
            stream.seek(start)
            if compression := compression_of(head):
                yield from _decompress(file, stream, compression)
                return
            if not start and len(head) < 6 and file.location.lower().endswith(COMPRESSED_SUFFIXES):
                raise DataError(f"{file.label}: this archive is cut short, at {len(head)} bytes. Fetch it again.")
            left = sys.maxsize if stop is None else stop - start
            while chunk := stream.read(min(CHUNK_BYTES, left)):
                left -= len(chunk)
                yield chunk
    except OSError as error:
        raise unreadable(file, error) from None


def unreadable(file: SourceFile, error: OSError) -> DataError:
    return DataError(f"{file.label}: can't be read ({error.strerror or error}). Check the path and its permissions.")


def _decompress(file: SourceFile, stream: IO[bytes], compression: str) -> Iterator[bytes]:
    import bz2
    import gzip
    import lzma
    import zlib

    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    decompressors = {"bzip2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor, "zstd": zstd.ZstdDecompressor}
    try:
        if compression == "gzip":
            with gzip.GzipFile(fileobj=stream) as archive:
                yield from iter(lambda: archive.read(CHUNK_BYTES), b"")
        else:
            yield from _members(stream, decompressors[compression])
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise DataError(
            f"{file.label}: this {compression} archive is cut short or damaged ({error}). Fetch it again."
        ) from None


def _members(stream: IO[bytes], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Read archives joined end to end. `bz2.open` and `lzma.open` would take a damaged later one for the end."""
    data = b""
    while data := data or stream.read(CHUNK_BYTES):
        if not (data := data.lstrip(b"\0")):  # xz allows padding between members.
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or stream.read(CHUNK_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            if chunk := decompressor.decompress(data, CHUNK_BYTES):
                yield chunk
            data = b""
        data = decompressor.unused_data


def utf8_chunks(file: SourceFile, chunks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    """Drop a byte-order mark, and turn any other encoding into UTF-8."""
    first = next(chunks, b"")
    if first.startswith(codecs.BOM_UTF8):
        first, encoding = first[len(codecs.BOM_UTF8) :], None
    encoding = wide_encoding_of(first) or encoding
    chunks = itertools.chain([first], chunks)
    if encoding is None or codecs.lookup(encoding).name == "utf-8":
        return chunks
    return (text.encode() for text in decode_chunks(file, chunks, encoding))


def decode_chunks(file: SourceFile, chunks: Iterable[bytes], encoding: str = "utf-8") -> Iterator[str]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in chunks:
            text = decoder.decode(chunk)
            line += text.count("\n")
            yield text
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding if "utf" in encoding else "latin-1").count("\n")
        wrong = f"this is not valid {encoding} ({error.reason}). Pass the file's real encoding as encoding=."
        raise DataError(f"{file.label}:{line}: {not_utf8(error) if encoding == 'utf-8' else wrong}") from None
    except UnicodeError as error:
        raise DataError(f"{file.label}:{line}: {error}. Name the byte order, as in encoding='utf-16-le'.") from None


def unix_newlines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    r"""Turn CRLF and CR into LF.

    >>> b"".join(unix_newlines([b"a\r", b"\nb\rc"]))
    b'a\nb\nc'
    """
    after_return = False
    for chunk in filter(None, chunks):
        rest = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def split_at(chunks: Iterable[bytes], marker: bytes, limit: int) -> Iterator[bytes | None]:
    """The stretches between markers. None stands for one over `limit`, and comes as soon as that is known."""
    for run in runs_of_stretches(chunks, marker, limit):
        yield from [None] if run is None else run.split(marker)


def runs_of_stretches(chunks: Iterable[bytes], marker: bytes, limit: int) -> Iterator[bytes | None]:
    """As `split_at`, but neighbours come joined, with their markers between them."""
    held: list[bytes] = []
    size, tail, passing_over = 0, b"", False
    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        if marker in chunk or marker in tail + chunk[: len(marker)]:
            joined = b"".join(held)
            if len(marker) == 1 and size <= limit and not passing_over:
                run, _, rest = joined.rpartition(marker)
                yield run
            else:
                *stretches, rest = joined.split(marker)
                yield from (None if len(one) > limit else one for one in stretches[passing_over:])
            held, size, tail, passing_over = [rest], len(rest), b"", False
        tail = (tail + held[-1][-len(marker) :])[-len(marker) :]  # A marker may lie across two chunks.
        if size >= limit + len(marker):
            if not passing_over:
                yield None
            held, size, passing_over = [tail], len(tail), True
    if size and not passing_over:
        yield None if size > limit else b"".join(held)
