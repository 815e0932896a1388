"""JSON Lines: a record on each line. Lines are parsed as bytes, many at a time, for speed."""

import contextlib
import json
from typing import Any

import msgspec
import numpy as np

from agnostic_data.errors import RecordError
from agnostic_data.sources.decoding import open_utf8
from agnostic_data.sources.restoring import restorer
from agnostic_data.sources.splitting import lines_in_bulk
from agnostic_data.sources.types import FileFormat, ReadOptions, Records, not_utf8, too_large
from agnostic_data.store.origins import Slice, SourceFile

TOO_DEEP = "this record is nested too deeply to read. Flatten it."
_BLANK = object()  # Stands for a blank line, since None is what the line `null` gives.


def _read_jsonl(file: SourceFile, slice: Slice, options: ReadOptions) -> Records:
    decoder = msgspec.json.Decoder()
    next_line = slice.first_line
    with open_utf8(file, slice, options.encoding) as chunks:
        for lines in lines_in_bulk(chunks, options.max_record_bytes):
            records = [too_large(options.max_record_bytes)] if lines is None else _parse_lines(decoder, lines)
            if options.shapes:
                records = list(map(restorer(options.shapes, options), records))
            numbered = enumerate(records, next_line)
            if _BLANK in records:
                yield from ((line, record) for line, record in numbered if record is not _BLANK)
            else:
                yield from numbered
            next_line += len(records)


JSONL = FileFormat(name="jsonl", suffixes=(".jsonl", ".ndjson"), read=_read_jsonl, is_line_based=lambda options: True)


def _parse_lines(decoder: msgspec.json.Decoder[Any], lines: bytes) -> list[Any]:
    """Give exactly one item for each line: its record, a `RecordError` or `_BLANK`.

    msgspec's `decode_lines` is twice as fast as a call for each line, but it treats a newline as any other space. Its
    result is used only if every newline stands between `}` and `{`, and there are as many records as lines.
    """
    data = np.frombuffer(lines, np.uint8)
    newlines = np.flatnonzero(data == ord("\n"))
    before = data.take(newlines - 1, mode="clip")
    after = data.take(newlines + 1, mode="clip")
    if (before == ord("}")).all() and (after == ord("{")).all():
        with contextlib.suppress(ValueError, RecursionError):
            records = decoder.decode_lines(lines)
            if len(records) == len(newlines) + 1:
                return records
    return [_parse_line(decoder, line) for line in lines.split(b"\n")]


def _parse_line(decoder: msgspec.json.Decoder[Any], line: bytes) -> Any:
    try:
        return decoder.decode(line)
    except (ValueError, RecursionError):
        return _parse_leniently(line) if line.strip() else _BLANK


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
