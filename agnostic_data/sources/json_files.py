"""JSON files: an array of records, an object of records keyed by id, or records one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from agnostic_data.errors import DataError
from agnostic_data.sources.blocks import Blocks, Found, in_blocks
from agnostic_data.sources.decoding import decode_chunks, open_utf8
from agnostic_data.sources.jsonl import TOO_DEEP, text_near
from agnostic_data.sources.types import MAX_RECORD_BYTES, FileFormat, ReadOptions, too_large
from agnostic_data.store.origins import Slice, SourceFile

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
# `{"key":` or `,"key":`, where the value that follows is an object.
_KEY_OF_OBJECT = re.compile(r'\s*[{,]\s*"((?:[^"\\]|\\.)*)"\s*:\s*(?=\{)')
_KEY_CHARACTERS = 4096  # How far to look ahead for such a key.
_END_MARGIN = 32  # A number or an error this near the end of the text at hand may be due to the text being cut there.


def _read_json(file: SourceFile, slice: Slice, options: ReadOptions) -> Blocks:
    with open_utf8(file, slice, options.encoding) as chunks:
        cursor = _JsonCursor(file, decode_chunks(file, chunks), options.max_record_bytes)
        yield from in_blocks(_records(cursor, options))


def _records(cursor: "_JsonCursor", options: ReadOptions) -> Found:
    while opening := cursor.peek():
        if opening == "[":
            for _ in cursor.members("]"):
                yield cursor.value()
        elif cursor.holds_records_by_id(options):
            for _ in cursor.members("}"):
                cursor.value()  # The id, which is not part of the record.
                cursor.expect(":")
                yield cursor.value()
        else:
            yield cursor.value()


JSON = FileFormat(name="json", suffixes=(".json",), read=_read_json)


def may_be_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether more text might put this error right."""
    return error.msg.startswith("Unterminated") or error.pos + _END_MARGIN > len(error.doc)


class _JsonCursor:
    """Walks through JSON text, holding about one record at a time.

    A syntax error is raised as a `DataError` and can't be skipped, since nothing shows where the next record starts.
    """

    def __init__(self, file: SourceFile, chunks: Iterator[str], limit: int) -> None:
        self._file = file
        self._chunks = chunks
        self._limit = limit
        # A record that is too large can be skipped only if its end is found, so look further than a low limit.
        self._most_held = max(limit, MAX_RECORD_BYTES)
        self._held = ""  # The text at hand.
        self._at = 0  # The cursor, as an index into that text.
        self._line = 1  # The line that the cursor is on.
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """Move to the next character that is not a space and return it, or "" at the end of the file."""
        while True:
            self._move_to(self._after_space(self._at))
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def expect(self, characters: str) -> str:
        """Move past the next character, which must be one of `characters`, and return it."""
        found = self.peek()
        if not found or found not in characters:
            wanted = " or ".join(map(repr, characters))
            seen = repr(found) if found else "the end of the file"
            raise self._error(f"this is not valid JSON (expected {wanted}, found {seen}). Fix the file.")
        self._at += 1
        return found

    def members(self, closing: str) -> Iterator[None]:
        """Yield before each member of the array or object that opens here. The caller reads the member."""
        self._at += 1
        if self.peek() == closing:
            self._at += 1
            return
        yield
        while self.expect("," + closing) == ",":
            yield

    def value(self) -> tuple[int, Any, int]:
        """Move past the next value, and return its line, the value or an error if it is too large, and its size."""
        self.peek()
        line = self._line
        value, size = self._parse_ahead(0)
        self._move_to(self._at + size)
        return line, value if size <= self._limit else too_large(self._limit), size

    def holds_records_by_id(self, options: ReadOptions) -> bool:
        """Whether the object here holds records keyed by id, and so is not itself a record.

        It does if its first two values, or its only one, are objects under keys that the schema does not look for.
        The cursor does not move.
        """
        self._hold(_KEY_CHARACTERS)
        if not (first := _KEY_OF_OBJECT.match(self._held, self._at)) or options.marks_a_record(first[1]):
            return False
        _, size = self._parse_ahead(first.end() - self._at)
        self._hold(size + _KEY_CHARACTERS)
        after = self._after_space(self._at + size)
        second = _KEY_OF_OBJECT.match(self._held, after)
        return self._held.startswith("}", after) if second is None else not options.marks_a_record(second[1])

    def _parse_ahead(self, offset: int) -> tuple[Any, int]:
        """Parse the value that starts `offset` past the cursor. Return it, and how far past the cursor it ends."""
        while True:
            try:
                value, end = self._decode(self._held, self._at + offset)
                size = end - self._at
                is_complete = isinstance(value, dict | list | str) or end + _END_MARGIN < len(self._held)
                if is_complete or not self._read_more():
                    return value, size
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_be_cut = may_be_cut_short(error)
                if may_be_cut and len(self._held) - self._at > self._most_held:
                    raise self._error(str(too_large(self._limit))) from None
                if not (may_be_cut and self._read_more()):
                    self._move_to(error.pos)
                    fault = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self._error(f"this is not valid JSON ({fault} near {text_near(error)}). Fix it.") from None
            except ValueError as error:
                raise self._error(f"this is not valid JSON ({error}). Fix the file.") from None

    def _hold(self, size: int) -> None:
        """Read until `size` characters past the cursor are at hand, or the file ends."""
        while len(self._held) - self._at < size and self._read_more():
            pass

    def _read_more(self) -> bool:
        """Add to the text at hand, and return False at the end of the file.

        A value that was cut short is parsed again from its start. Doubling the text keeps the total time linear.
        """
        wanted = min(len(self._held) - self._at, self._most_held // 4)
        added = []
        for chunk in filter(None, self._chunks):
            added.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        if added:
            self._held = "".join([self._held[self._at :], *added])
            self._at = 0
        return bool(added)

    def _after_space(self, at: int) -> int:
        space = _SPACE.match(self._held, at)
        return space.end() if space else at

    def _move_to(self, at: int) -> None:
        self._line += self._held.count("\n", self._at, at)
        self._at = at

    def _error(self, message: str) -> DataError:
        return DataError(f"{self._file.label}:{self._line}: {message}")
