"""The list of file formats, how a file's format is told, and `read_blocks`, through which all records are read."""

import contextlib
import itertools
import json
import re
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, RecordError, advise
from agnostic_data.sources.blocks import Blocks
from agnostic_data.sources.columnar import ARROW, PARQUET
from agnostic_data.sources.decoding import (
    compression_of,
    opened,
    raw_chunks,
    unix_newlines,
    utf8_chunks,
    wide_encoding_of,
)
from agnostic_data.sources.json_files import JSON, may_be_cut_short
from agnostic_data.sources.jsonl import JSONL
from agnostic_data.sources.plain_text import TEXT
from agnostic_data.sources.tables import CSV, TSV
from agnostic_data.sources.tfrecord import ARRAY_RECORD, TFRECORD, inflated_start
from agnostic_data.sources.types import FileFormat, ReadOptions
from agnostic_data.store.origins import Slice, SourceFile

# To add a format, make a `FileFormat` in a file of its own and list it here.
FORMATS = {format.name: format for format in (TEXT, JSONL, JSON, CSV, TSV, PARQUET, ARROW, TFRECORD, ARRAY_RECORD)}
DATA_SUFFIXES = {suffix: format for format in FORMATS.values() for suffix in format.suffixes}
WHOLE_FILE = Slice("", 0)

_HEAD_BYTES = 1 << 16
_PLAIN_HEAD_BYTES = 2 * _HEAD_BYTES + 4  # Enough for a head, even after a byte-order mark and with nothing but CRLFs.
_SHORTEST_BINARY_BYTES = 8
_OPENS_JSON_RECORDS = re.compile(rb'\[?\s*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')  # `{"key":` or `[{"key":`.
_OPENS_JSON_ARRAY = re.compile(rb"\[\s*(\{|\]|$)")  # An array of objects, or one that may prove to be.
_UNREAD = {
    rb"PK\x03\x04.*(xl/|opendocument\.spreadsheet)": ("a spreadsheet (xlsx or ods)", "Save it as CSV"),
    rb"PK\x03\x04.*(word/|opendocument\.text|epub\+zip)": ("a document (docx, odt or epub)", "Save it as text"),
    rb"\xd0\xcf\x11\xe0": ("an Excel or Word file (xls or doc)", "Save it as CSV or as text"),
    rb"%PDF-\d": ("a PDF file", "Extract its text first"),
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": ("a 7z, rar or lz4 archive", "Unpack it first"),
    rb"PK\x03\x04": ("a zip archive that is not named as one", "To read its files, pass 'zip://::{}'"),
    rb".{257}ustar[\0 ][0 ]": ("a tar archive that is not named as one", "To read its files, pass 'tar://::{}'"),
}


def read_blocks(file: SourceFile, slice: Slice, options: ReadOptions, format: str | None = None) -> Blocks:
    """Yield a slice's blocks, with their records numbered. Closing the generator closes the file.

    Args:
        file: The file to read.
        slice: The stretch of it to read. If its `take` is set, reading stops after that many records, good or bad.
        options: How to read the file.
        format: The name of the file's format, or None to detect it.
    """
    format = format or format_of(file, options)
    count = 0
    with contextlib.closing(FORMATS[format].read(file, slice, options)) as blocks:
        for whole in blocks:
            skipped = []
            for found in whole.skipped:
                if count != slice.take:
                    skipped.append(found)
                    count += isinstance(found[1], RecordError)
            fits = slice.take is None or count + len(whole) <= slice.take
            block = whole if fits else whole.take(np.s_[: (slice.take or 0) - count])
            block.numbers += count
            count += len(block)
            block.skipped, block.stop, block.format = skipped, count, format
            if skipped or len(block):
                yield block
            if count == slice.take:
                return


def format_by_magic(head: bytes) -> FileFormat | None:
    """The format whose magic bytes start `head`, if there is one."""
    if TFRECORD.magic and TFRECORD.magic.match(inflated_start(head)):
        return TFRECORD
    return next((format for format in FORMATS.values() if format.magic and format.magic.match(head)), None)


def is_opaque(head: bytes) -> bool:
    """Whether this starts a file of a known kind in which an LF byte is not the end of a line."""
    return bool(format_by_magic(head) or compression_of(head) or wide_encoding_of(head))


def may_be_stray(file: SourceFile) -> bool:
    """Whether the user did not name this file, and its name does not show that it is data."""
    return file.optional and file.suffix not in DATA_SUFFIXES


def is_stray(file: SourceFile) -> bool:
    """Whether this is a binary file, such as an image, that was found in a folder."""
    if not may_be_stray(file):
        return False
    with opened(file, 1 << 14) as stream:
        head = stream.read(1024)
    return b"\0" in head and not is_opaque(head)


def format_of(file: SourceFile, options: ReadOptions, is_plain: bool = False) -> str:
    """The name of a file's format: the one that `options` names, or else the one that the file's start suggests.

    `is_plain` says that the file has no compression or encoding to undo. Then less of it is read, to the same result.
    """
    return options.format or _detect(file, options, _PLAIN_HEAD_BYTES if is_plain else None).name


def _detect(file: SourceFile, options: ReadOptions, stop: int | None) -> FileFormat:
    """Content wins over the name, which only settles what the content leaves open."""
    by_suffix = DATA_SUFFIXES.get(file.suffix, TEXT)
    with contextlib.closing(raw_chunks(file, stop=stop)) as chunks:
        raw_head = next(chunks, b"")
        if by_magic := format_by_magic(raw_head):
            return by_magic
        if by_suffix.binary and by_suffix.magic is None:
            return by_suffix
        if by_suffix in (TFRECORD, ARRAY_RECORD) and (not raw_head or b"\0" in raw_head + inflated_start(raw_head)):
            return by_suffix  # It is empty, damaged at its start, or holds something other than Examples.
        _refuse_unread(file, raw_head)
        utf8 = utf8_chunks(file, itertools.chain([raw_head], chunks), options.encoding)
        start = next(unix_newlines(utf8), b"")[:_HEAD_BYTES]
        head = start.lstrip()

    named_as_json = by_suffix in (JSON, JSONL)
    # In JSON, a zero byte past the very start spoils only one record, which can be skipped.
    if b"\0" in head[: 4 if named_as_json else 1024]:
        before = start[: start.index(b"\0")]
        if _is_past_a_line_of_utf8(before):
            line = before.count(b"\n") + 1
            raise DataError(
                f"{file.label}:{line}: this line holds a zero byte (NUL), which text seldom does. Remove it, or to "
                f'read the file as it is, name its format, as in {advise(format="text")} or "csv".'
            )
        raise DataError(
            f"{file.label}:1: this file holds zero bytes, so it is not UTF-8 text, Parquet or Arrow. If it is "
            f'UTF-16, pass {advise(encoding="utf-16-le")} or "utf-16-be". To read it as it is, name its format, '
            f'as in {advise(format="text")} or "csv".'
        )
    if by_suffix.binary and len(raw_head) < _SHORTEST_BINARY_BYTES:
        raise DataError(f"{file.label}: this file is cut short, at {len(raw_head)} bytes. Fetch it again.")

    asks_to_cut_text = options.per != "file" or options.separator is not None
    if named_as_json or (not asks_to_cut_text and _looks_like_json(head)):
        return _json_or_jsonl(head, by_suffix, options)
    if by_suffix is not TEXT and not by_suffix.binary:
        return by_suffix
    # The name says nothing. If the schema needs fields, or a delimiter was given, the file must be a table.
    return TEXT if options.plain_text and not options.delimiter else TSV


def _refuse_unread(file: SourceFile, head: bytes) -> None:
    """Name the kinds of file that hold text, but that no reader takes."""
    for magic, (kind, remedy) in _UNREAD.items():
        if re.match(magic, head, re.DOTALL):
            raise DataError(f"{file.label}: this is {kind}. {remedy.format(file.location)}.")


def _is_past_a_line_of_utf8(before: bytes) -> bool:
    """Whether the bytes before a file's first zero show that it is text with a stray zero in it.

    UTF-16 has a zero at its first line break, if not sooner, and archives have one in their headers.
    """
    try:
        return bool(before.decode().partition("\n")[2])
    except UnicodeDecodeError:
        return False


def _looks_like_json(head: bytes) -> bool:
    """Whether `head` opens with JSON records, and nothing but more JSON follows its first value."""
    if not _OPENS_JSON_RECORDS.match(head):
        return False
    text = head.decode(errors="replace")
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        may_go_on = len(head) > _HEAD_BYTES // 2  # The first value may be longer than the head.
        return may_go_on and may_be_cut_short(error)
    except (ValueError, RecursionError):
        return False
    return text[end:].lstrip()[:1] in ("", "{")


def _json_or_jsonl(head: bytes, by_suffix: FileFormat, options: ReadOptions) -> FileFormat:
    """Choose JSONL wherever the file allows, since its lines can be shared among workers and skipped one by one."""
    lines = [line for line in head.split(b"\n", 8)[:8] if line.strip()]
    if not lines:
        return JSON
    first = _parse_or_none(lines[0])
    if len(lines) > 1 and first is not None:
        return JSONL
    if by_suffix is JSON or _OPENS_JSON_ARRAY.match(lines[0]):
        return JSON
    is_indented = len(lines) > 1 and lines[1].lstrip().startswith(b'"')
    return JSON if is_indented or _is_keyed_by_id(first, options) else JSONL


def _is_keyed_by_id(value: Any, options: ReadOptions) -> bool:
    """Whether this is an object of several objects, and none of its keys is a field that the schema looks for."""
    if not isinstance(value, dict) or len(value) < 2:
        return False
    return all(isinstance(one, dict) and not options.marks_a_record(key) for key, one in value.items())


def _parse_or_none(line: bytes) -> Any:
    try:
        return json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
