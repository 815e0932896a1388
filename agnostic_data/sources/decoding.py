"""A file as chunks or lines of UTF-8, however it was compressed, encoded and saved.

Readers get bytes and not an `io.TextIOWrapper`, for three reasons. JSONL is parsed fastest from bytes. Records are
limited by their size in bytes. And the wrapper decodes ahead of its caller, so a bad byte would fail at the wrong
line, and take good records with it.
"""

import bz2
import codecs
import contextlib
import importlib
import itertools
import lzma
import math
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, Any

import numpy as np

from agnostic_data.errors import DataError, advise
from agnostic_data.sources.types import not_utf8
from agnostic_data.storage.failures import POINTER_BYTES, refuse_pointer
from agnostic_data.storage.locations import REQUEST_BYTES, open_binary
from agnostic_data.store.origins import Slice, SourceFile

CHUNK_BYTES = 1 << 19
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b(?!\0\0)"),  # With the zeros, it is the length of a TFRecord's first record.
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90|.{0,5}\Z)", re.DOTALL),
    "xz": re.compile(rb"\xfd7zXZ"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
# Byte-order marks. UTF-32's little-endian one starts with UTF-16's, so it is tried first.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextlib.contextmanager
def open_utf8(
    file: SourceFile, slice: Slice, encoding: str | None, keep_newlines: bool = False
) -> Iterator[Iterator[bytes]]:
    """Open a slice of a text file as chunks of UTF-8. A chunk may end anywhere, even inside a character.

    A file that is UTF-8 already is not checked here, so that a reader can blame a bad byte on one record.

    Args:
        file: The file, which may be compressed.
        slice: The range of bytes to read.
        encoding: The file's encoding, or None for UTF-8. A byte-order mark wins over it.
        keep_newlines: Whether to leave CR and CRLF as they are. Otherwise they become LF.
    """
    with contextlib.closing(raw_chunks(file, slice.start, slice.stop)) as raw:
        # Only UTF-8 files are cut into slices, and only the first slice can have a byte-order mark.
        chunks = raw if slice.start else utf8_chunks(file, raw, encoding)
        yield chunks if keep_newlines else unix_newlines(chunks)


def compression_of(head: bytes) -> str | None:
    """The name of the compression that a file with these first bytes has, if any."""
    return next((name for name, magic in _COMPRESSIONS.items() if magic.match(head)), None)


def wide_encoding_of(head: bytes) -> str | None:
    """The encoding, "utf-16" or "utf-32", whose byte-order mark starts `head`. None if there is no such mark."""
    return next((name for mark, name in _WIDE_MARKS.items() if head.startswith(mark)), None)


@contextlib.contextmanager
def opened(file: SourceFile, request_bytes: int = REQUEST_BYTES, until: int | None = None) -> Iterator[IO[bytes]]:
    """Like `open_binary`, but a failure to open or read the file is a `DataError`."""
    try:
        with open_binary(file.location, request_bytes, until=until) as stream:
            yield stream
    except OSError as error:
        raise unreadable(file, error) from None


def raw_chunks(file: SourceFile, start: int = 0, stop: int | None = None) -> Generator[bytes]:
    """The file's bytes, decompressed. Only an uncompressed file can be read by range."""
    # A range of a remote file is fetched in equal requests, so that the last one does not reach far past its end.
    size = REQUEST_BYTES if stop is None else max(stop - start, 1)
    with opened(file, math.ceil(size / math.ceil(size / REQUEST_BYTES)), until=stop) as stream:
        head = b"" if start else stream.read(POINTER_BYTES.stop)
        refuse_pointer(file.label, head)
        stream.seek(start)
        if compression := compression_of(head):
            yield from _decompress(file, stream, compression)
            return
        if not start and len(head) < 6 and file.location.partition("::")[0].lower().endswith(COMPRESSED_SUFFIXES):
            raise DataError(f"{file.label}: this archive is cut short, at {len(head)} bytes. Fetch it again.")
        left = sys.maxsize if stop is None else stop - start
        while chunk := stream.read(min(CHUNK_BYTES, left)):
            left -= len(chunk)
            yield chunk


def unreadable(file: SourceFile, error: OSError) -> DataError:
    """The error for a file that the system can't open or read."""
    return DataError(f"{file.label}: can't be read ({error.strerror or error}). Check the path and its permissions.")


def _decompress(file: SourceFile, stream: IO[bytes], compression: str) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:  # ISA-L is two or three times as fast as zlib, but it is not built for every processor.
        gzip, zlib = map(importlib.import_module, ("isal.igzip", "isal.isal_zlib"))
    except ImportError:
        gzip, zlib = map(importlib.import_module, ("gzip", "zlib"))

    # By default, zstd refuses the large windows that `zstd --long` writes. So allow the largest that there is.
    window = zstd.DecompressionParameter.window_log_max
    decompressors: dict[str, Callable[[], Any]] = {
        "bzip2": bz2.BZ2Decompressor,
        "xz": lzma.LZMADecompressor,
        "zstd": lambda: zstd.ZstdDecompressor(options={window: window.bounds()[1]}),
    }
    try:
        if compression == "gzip":
            with gzip.GzipFile(fileobj=stream) as archive:
                yield from iter(lambda: archive.read(CHUNK_BYTES), b"")
        else:
            yield from _decompress_members(stream, decompressors[compression])
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:  # The system failed to read it, which says nothing of its bytes.
            raise unreadable(file, error) from None
        raise DataError(
            f"{file.label}: this {compression} archive is cut short or damaged ({error}). Fetch it again."
        ) from None


def inflate(file: SourceFile, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Undo zlib's compression. Text may start as such a stream does, so only a reader can tell that it is one."""
    import zlib

    decompressor = zlib.decompressobj()
    try:
        for chunk in chunks:
            yield decompressor.decompress(chunk, CHUNK_BYTES)
            while data := decompressor.decompress(decompressor.unconsumed_tail, CHUNK_BYTES):
                yield data
        if not decompressor.eof or decompressor.unused_data:
            raise zlib.error("it does not end where its stream does")
    except zlib.error as error:
        raise DataError(f"{file.label}: this zlib archive is cut short or damaged ({error}). Fetch it again.") from None


def _decompress_members(stream: IO[bytes], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Decompress a file of one or more members, which are archives joined end to end.

    The libraries' own `open` won't do. `bz2.open` and `lzma.open` take a damaged later member for the end of the
    file, and lose its records in silence. `lzma.open` and `zstd.open` refuse zero padding at the end.
    """
    data = b""
    while data := data or stream.read(CHUNK_BYTES):
        data = data.lstrip(b"\0")  # Zeros after a member are padding.
        if not data:
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input:
                data = data or stream.read(CHUNK_BYTES)
                if not data:
                    raise EOFError("it ends in the middle of a stream")
            if chunk := decompressor.decompress(data, CHUNK_BYTES):
                yield chunk
            data = b""
        data = decompressor.unused_data


def utf8_chunks(file: SourceFile, chunks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    """Drop a byte-order mark, and turn any other encoding into UTF-8."""
    first = next(chunks, b"")
    if first.startswith(codecs.BOM_UTF8):
        first = first.removeprefix(codecs.BOM_UTF8)
        encoding = None
    encoding = wide_encoding_of(first) or encoding
    chunks = itertools.chain([first], chunks)
    if encoding is None or codecs.lookup(encoding).name == "utf-8":
        return chunks
    return (text.encode() for text in decode_chunks(file, chunks, encoding))


def decode_chunks(file: SourceFile, chunks: Iterable[bytes], encoding: str = "utf-8") -> Iterator[str]:
    """Turn chunks of bytes into text. A byte that can't be decoded raises a `DataError` that names its line."""
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        # Count the lines of the failed chunk up to the bad byte. Outside the UTF family, an LF is always one byte.
        before = error.object[: error.start].decode(error.encoding if "utf" in encoding else "latin-1")
        line += before.count("\n")
        wrong = (
            f"this is not valid {encoding} ({error.reason}). Pass the file's real encoding as {advise('encoding=')}."
        )
        raise DataError(f"{file.label}:{line}: {not_utf8(error) if encoding == 'utf-8' else wrong}") from None
    except UnicodeError as error:
        raise DataError(
            f"{file.label}:{line}: {error}. Name the byte order, as in " + advise("encoding='utf-16-le'") + "."
        ) from None


def unix_newlines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    r"""Turn CRLF and CR into LF.

    `io.IncrementalNewlineDecoder` won't do: it takes only text, and it holds back a CR until it sees what follows.

    >>> b"".join(unix_newlines([b"a\r", b"\nb\rc"]))
    b'a\nb\nc'
    """
    after_return = False
    for chunk in filter(None, chunks):
        rest = chunk.removeprefix(b"\n") if after_return else chunk  # A CRLF may lie across two chunks.
        after_return = chunk.endswith(b"\r")
        if b"\r" in rest:
            codes = np.frombuffer(rest, np.uint8)
            if ((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))).any():
                rest = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            else:  # One byte is found much faster than two.
                rest = rest.replace(b"\r", b"") + b"\n" * after_return
        yield rest


def split_lines(chunks: Iterable[bytes], limit: int) -> Iterator[bytes | None]:
    r"""Yield each line, without its LF.

    None stands for a line of more than `limit` bytes. It is yielded as soon as the limit is passed, so a caller that
    refuses it does not wait for the rest to be read.

    >>> list(split_lines([b"a\nb", b"c\nlong\n", b"d"], limit=3))
    [b'a', b'bc', None, b'd']
    """
    for joined in lines_in_bulk(chunks, limit):
        if joined is None:
            yield None
        else:
            yield from joined.split(b"\n")


def lines_in_bulk(chunks: Iterable[bytes], limit: int) -> Iterator[bytes | None]:
    """Like `split_lines`, but neighbouring lines may come as one, with the LFs still between them.

    This lets a caller parse many lines in one call.
    """
    held: list[bytes | memoryview] = []  # What has been read since the last LF.
    held_bytes = 0
    discarding = False  # Whether the line being read is too large, and None was already yielded for it.
    for chunk in chunks:
        held_bytes += len(chunk)
        if (end := chunk.rfind(b"\n")) < 0:
            held.append(chunk)
        else:
            finished = b"".join([*held, memoryview(chunk)[:end]])
            if held_bytes <= limit and not discarding:
                yield finished
            else:
                lines = finished.split(b"\n")[discarding:]
                for fits, run in itertools.groupby(lines, lambda line: len(line) <= limit):
                    same = list(run)
                    yield from [b"\n".join(same)] if fits else [None] * len(same)
            held = [chunk[end + 1 :]]
            held_bytes = len(held[0])
            discarding = False
        if held_bytes > limit:
            if not discarding:
                yield None
            held = []
            held_bytes = 0
            discarding = True
    if held_bytes and not discarding:
        yield b"".join(held)


def fragments(chunks: Iterable[bytes], marker: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yield what `bytes.split` would, a fragment at a time. Each comes with whether it is the last of its stretch.

    >>> list(fragments([b"a--bc-", b"-d"], b"--"))
    [(b'a', True), (b'bc', False), (b'', True), (b'd', True)]
    """
    rest = b""
    for chunk in chunks:
        *finished, rest = (rest + chunk).split(marker)
        for fragment in finished:
            yield fragment, True
        # The last few bytes are kept back, since they may be the start of a marker.
        if (safe := len(rest) - len(marker) + 1) > 0:
            yield rest[:safe], False
            rest = rest[safe:]
    yield rest, True
