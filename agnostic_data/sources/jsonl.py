"""JSON Lines: a record on each line. Lines are parsed as bytes, many at a time, for speed."""

import contextlib
import json
from typing import Any

import msgspec
import numpy as np

from agnostic_data.errors import RecordError
from agnostic_data.sources.blocks import MISSING, Block, Blocks, split_at_faults
from agnostic_data.sources.decoding import lines_in_bulk, open_utf8
from agnostic_data.sources.restoring import restorer
from agnostic_data.sources.types import FileFormat, ReadOptions, not_utf8, too_large
from agnostic_data.store.origins import Slice, SourceFile

TOO_DEEP = "this record is nested too deeply to read. Flatten it."
_DECODER = msgspec.json.Decoder()


def _read_jsonl(file: SourceFile, slice: Slice, options: ReadOptions) -> Blocks:
    line = slice.first_line
    with open_utf8(file, slice, options.encoding) as chunks:
        for data in lines_in_bulk(chunks, options.max_record_bytes):
            whole = _parse_at_once(data) if data else None
            if data is None:
                records = [too_large(options.max_record_bytes)]
            else:
                records = whole or list(map(_parse_line, data.split(b"\n")))
            if options.shapes:
                records = list(map(restorer(options.shapes, options), records))
            lines = np.arange(line, line + len(records))
            line += len(records)
            yield from [Block(records, lines)] if whole else split_at_faults(records, lines)


JSONL = FileFormat(name="jsonl", suffixes=(".jsonl", ".ndjson"), read=_read_jsonl, is_line_based=lambda options: True)


def _parse_at_once(lines: bytes) -> list[Any] | None:
    """The record on each line, or None if the lines must be parsed one by one.

    msgspec's `decode_lines` is twice as fast as a call for each line, but it treats a newline as any other space. Its
    result is used only if every newline stands between `}` and `{`, and there are as many records as lines.
    """
    data = np.frombuffer(lines, np.uint8)
    newlines = np.flatnonzero(data == ord("\n"))
    before = data.take(newlines - 1, mode="clip")
    after = data.take(newlines + 1, mode="clip")
    if (before == ord("}")).all() and (after == ord("{")).all():
        with contextlib.suppress(ValueError, RecursionError):
            records = _DECODER.decode_lines(lines)
            if len(records) == len(newlines) + 1:
                return records
    return None


def _parse_line(line: bytes) -> Any:
    """The line's record, a `RecordError`, or `MISSING` if it is blank."""
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError):
        return _parse_leniently(line) if line.strip() else MISSING


def _parse_leniently(line: bytes) -> Any:
    """Try Python's own parser. It is slower, but it takes the NaN that Python writes, and it says where a fault is."""
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        return not_utf8(error)
    except RecursionError:
        return RecordError(TOO_DEEP)
    except ValueError as error:
        return RecordError(f"this line is not valid JSON ({_describe(error)}). Fix it.")


def _describe(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}, near {text_near(error)}"
    return str(error)


def text_near(error: json.JSONDecodeError) -> str:
    """The few characters on each side of a syntax error, quoted for a message."""
    return repr(error.doc[max(error.pos - 12, 0) : error.pos + 12])
