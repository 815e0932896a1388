"""Fill in the middle: move a stretch of a text to its end, so that a model learns to write it from both sides."""

import copy
import hashlib
import reprlib
import struct
from collections.abc import Iterator
from typing import Any

from agnostic_data.adapting import DataError, MapFacts, check_int, check_number


class FillInMiddle:
    """A `map` that cuts each text into documents that fit a row, and moves the middle of some of them to the end.

    Texts are cut at line ends where possible. A document's prefix p, middle m and suffix s, which meet at random
    characters, become ``PRE p SUF s MID m``, or for SPM ``PRE SUF s MID p m``. A text that spells a marker is refused.

    Args:
        prefix: The text of the token that marks the prefix, such as "<fim_prefix>".
        middle: The text of the token that marks the middle.
        suffix: The text of the token that marks the suffix.
        rate: The share of the documents that are rearranged. The others stay plain.
        spm_rate: The share of those in which the suffix comes before the prefix.
        seed: Decides, with a document's text, whether and where it is cut.
        max_bytes: The most text that a document holds, in UTF-8 and without its markers. None keeps each text whole.
        field: Where a record holds its text: a key, a dotted path or a column number.

    >>> FillInMiddle("<P>", "<M>", "<S>", rate=1, spm_rate=0)({"text": "def add(a, b):", "stars": 3})
    [{'text': '<P>def ad<S>a, b):<M>d(', 'stars': 3}]
    """

    def __init__(
        self,
        prefix: str,
        middle: str,
        suffix: str,
        rate: float = 0.5,
        spm_rate: float = 0.5,
        seed: int = 0,
        *,
        max_bytes: int | None = 2000,
        field: str | int = "text",
    ) -> None:
        self._markers = markers = (prefix, middle, suffix)
        if not all(isinstance(marker, str) and marker for marker in markers) or len(set(markers)) < 3:
            raise DataError(f"The markers are {markers}. Pass the text of three different tokens.")
        if not isinstance(field, str | int):
            raise DataError(f"field is {field!r}. Pass a key, a dotted path or a column number.")
        self._rate = check_number("rate", rate, maximum=1)
        self._spm_rate = check_number("spm_rate", spm_rate, maximum=1)
        self._seed, self._field = check_int("seed", seed, 0), str(field)
        # One character may take four bytes.
        self._max_bytes = None if max_bytes is None else check_int("max_bytes", max_bytes, 4)
        self._is_read_as_text = False  # Whether the schema reads "text" in place of the field. `check` finds out.
        # With a `map_version`, the cache knows a function by its name. So the name holds every setting.
        self.__name__ = repr(self)

    def __repr__(self) -> str:
        settings = ", ".join(map(repr, (*self._markers, self._rate, self._spm_rate, self._seed)))
        return f"FillInMiddle({settings}, max_bytes={self._max_bytes}, field={self._field!r})"

    def check(self, facts: MapFacts) -> "FillInMiddle | None":
        """Refuse markers that don't suit the tokenizer, and a schema that would not read them.

        Args:
            facts: What is known of the tokenizer and the schema.
        """
        if not facts.reads(self._field) and not facts.reads("text"):
            raise self._not_read(*facts.fields)
        for marker in self._markers:
            facts.check_marker(marker)
        if facts.reads(self._field):
            return None
        knowing = copy.copy(self)
        knowing._is_read_as_text = True
        return knowing

    def __call__(self, record: Any) -> list[dict[str, Any]]:
        """A record for each document, with the other fields as they were.

        Args:
            record: A dict, or a row of a table with no header.
        """
        if isinstance(record, list):
            record = {str(column): cell for column, cell in enumerate(record)}
        if self._is_read_as_text and "text" in record:
            raise self._not_read("text")
        path = [self._field] if self._field in record else self._field.split(".")
        documents = map(self._rearranged, _documents(self._text(record, path), self._max_bytes))
        # A document is also given as "text" where that is free, so that no schema is needed.
        return [{"text": document, **_with_text(record, path, document)} for document in documents]

    def _not_read(self, *fields: str | int) -> DataError:
        return DataError(
            f"FillInMiddle puts its markers in the field {self._field!r}, but the schema reads "
            f"{', '.join(map(repr, fields))}. Give it and a text schema the same field."
        )

    def _text(self, record: dict[str, Any], path: list[str]) -> str:
        text: Any = record
        try:
            for key in path:
                text = text[int(key) if isinstance(text, list) else key]
        except (LookupError, TypeError, ValueError):
            keys = reprlib.repr(list(record))
            raise DataError(
                f"this record has no field {self._field!r}; its keys are {keys}. Give FillInMiddle the right field."
            ) from None
        if not isinstance(text, str):
            raise DataError(
                f"the field {self._field!r} is {reprlib.repr(text)}, not text. Fix the record, or name another field."
            )
        for marker in self._markers:
            if marker in text:
                raise DataError(f"the text spells {marker!r}, which would be read as the marker. Remove it first.")
        return text

    def _rearranged(self, text: str) -> str:
        # Each draw is a whole number below 2**64, so no rounding can differ between machines.
        chance, order, *cuts = struct.unpack("<4Q", hashlib.sha256(f"{self._seed} {text}".encode()).digest())
        if not text or chance >= self._rate * 2**64:
            return text
        start, stop = sorted(cut % (len(text) + 1) for cut in cuts)
        prefix, middle, suffix = self._markers
        if order < self._spm_rate * 2**64:
            return f"{prefix}{suffix}{text[stop:]}{middle}{text[:stop]}"
        return f"{prefix}{text[:start]}{suffix}{text[stop:]}{middle}{text[start:stop]}"


def _with_text(value: Any, path: list[str], text: str) -> Any:
    """A copy of the value, with `text` at the end of the path."""
    if not path:
        return text
    changed: Any = list(value) if isinstance(value, list) else dict(value)
    key = int(path[0]) if isinstance(value, list) else path[0]
    changed[key] = _with_text(value[key], path[1:], text)
    return changed


def _documents(text: str, max_bytes: int | None) -> Iterator[str]:
    """Cut a text after the last line end that fits, or failing that, after the last character that does."""
    try:
        data, start = text.encode(), 0
    except UnicodeEncodeError as error:
        raise DataError(f"the text holds {text[error.start]!a}, half of a surrogate pair. Remove it.") from None
    while max_bytes is not None and len(data) - start > max_bytes:
        stop = data.rfind(b"\n", start, start + max_bytes) + 1 or start + max_bytes
        while data[stop] & 0xC0 == 0x80:  # This byte continues a character.
            stop -= 1
        yield data[start:stop].decode()
        start = stop
    yield data[start:].decode()
