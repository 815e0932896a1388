"""Plain text as records: by file, by line, by paragraph or between separators."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from agnostic_data.sources.blocks import Block, Blocks, Columns, Found, in_blocks
from agnostic_data.sources.decoding import decode_chunks, fragments, lines_in_bulk, open_utf8, split_lines
from agnostic_data.sources.types import FileFormat, LongText, ReadOptions, not_utf8, too_large
from agnostic_data.store.origins import Slice, SourceFile

_HELD_BYTES = 1 << 20  # A file that is one record is held in memory up to this size, and streamed beyond it.

# Each record's first line and its bytes. None stands for a record that is too large.
_RawRecords = Iterable[tuple[int, bytes | bytearray | None]]


def _read_text(file: SourceFile, slice: Slice, options: ReadOptions) -> Blocks:
    limit = options.max_record_bytes
    with open_utf8(file, slice, options.encoding, options.keep_newlines) as chunks:
        if options.separator is not None:
            yield from in_blocks(_decode(_between_separators(chunks, options.separator.encode(), limit), limit))
        elif options.per == "line":
            yield from _lines(chunks, slice.first_line, limit)
        elif options.per == "paragraph":
            yield from in_blocks(_decode(_paragraphs(chunks, limit), limit))
        else:
            yield from _whole_file(file, chunks, options)


def _is_line_based(options: ReadOptions) -> bool:
    """A record between separators may have many lines, whatever `per` says.

    And slices number their lines as if a lone CR ended one, which is not so when newlines are kept.
    """
    return options.per == "line" and options.separator is None and not options.keep_newlines


TEXT = FileFormat(name="text", suffixes=(".txt",), read=_read_text, is_line_based=_is_line_based)


def _decode(raw_records: _RawRecords, limit: int) -> Found:
    """Decode each record on its own, so that a bad byte spoils only one. Its error has the line of that byte."""
    for line, data in raw_records:
        try:
            yield line, too_large(limit) if data is None else {"text": data.decode()}, len(data or b"")
        except UnicodeDecodeError as error:
            yield line + error.object.count(b"\n", 0, error.start), not_utf8(error), 0


def _whole_file(file: SourceFile, chunks: Iterator[bytes], options: ReadOptions) -> Blocks:
    """Only a schema for plain text can take a `LongText`. For any other, the file is a record like the rest."""
    limit = options.max_record_bytes
    held = bytearray()
    for chunk in chunks:
        held += chunk
        if len(held) > _HELD_BYTES and options.plain_text:
            all_chunks = itertools.chain([bytes(held)], chunks)
            yield Block([{"text": LongText(decode_chunks(file, all_chunks))}], np.ones(1, np.int64))
            return
        if len(held) > max(limit, _HELD_BYTES):
            yield from in_blocks(_decode([(1, None)], limit))
            return
    yield from in_blocks(_decode([(1, held)], limit))


def _lines(chunks: Iterator[bytes], line: int, limit: int) -> Blocks:
    """Each line that is not blank is a record. The first has the number `line`."""
    for data in lines_in_bulk(chunks, limit):
        if data is None:
            yield from in_blocks(_decode([(line, None)], limit))
            line += 1
            continue
        raw = data.split(b"\n")
        is_filled = bytes(map(bool, map(bytes.strip, raw)))
        lines = line + np.flatnonzero(np.frombuffer(is_filled, bool))
        line += len(raw)
        try:
            texts = list(map(bytes.decode, itertools.compress(raw, is_filled)))
        except UnicodeDecodeError:
            numbered = zip(lines.tolist(), itertools.compress(raw, is_filled), strict=True)
            yield from in_blocks(_decode(numbered, limit))
        else:
            yield Columns({"text": texts}, lines)


def _between_separators(chunks: Iterator[bytes], separator: bytes, limit: int) -> _RawRecords:
    """Yield what lies between separators, without the newlines at its ends. Blank stretches are no records."""
    line = 1  # The line that reading has reached.
    first_line = 1  # The line on which the stretch being read starts.
    held = bytearray()  # That stretch, which stops growing once it is too large.
    for fragment, is_last in fragments(chunks, separator):
        line += fragment.count(b"\n")
        if len(held) <= limit:
            held += fragment[: limit + 1 - len(held)]
            if len(held) > limit:
                yield first_line + _leading_newlines(held), None
            elif is_last and held.strip():
                yield first_line + _leading_newlines(held), held.strip(b"\r\n")
        if is_last:
            line += separator.count(b"\n")
            first_line = line
            held = bytearray()


def _leading_newlines(stretch: bytearray) -> int:
    return stretch.count(b"\n", 0, len(stretch) - len(stretch.lstrip(b"\r\n")))


def _paragraphs(chunks: Iterator[bytes], limit: int) -> _RawRecords:
    """Yield each run of lines that are not blank."""
    lines = enumerate(split_lines(chunks, limit), 1)
    for has_text, paragraph in itertools.groupby(lines, key=_has_text):
        if not has_text:
            continue
        held = bytearray()
        first_line = 0
        for number, line in paragraph:
            first_line = first_line or number
            if line is None or len(held) + len(line) > limit:
                yield first_line, None
                break
            held += line + b"\n"
        else:
            yield first_line, held[:-1]


def _has_text(numbered_line: tuple[int, bytes | None]) -> bool:
    _, line = numbered_line
    return line is None or bool(line.strip())
