"""What the readers take and give.

Stores hold `ReadOptions` as JSON, and cache keys hash it, so its fields' names in JSON are frozen. To rename one in
Python, keep the old name with `msgspec.field(name=...)`. `SourceFile` and `Slice` are in store/origins.py.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from agnostic_data.errors import RecordError, advise
from agnostic_data.sources.blocks import Blocks
from agnostic_data.store.origins import Shape, Slice, SourceFile

MAX_RECORD_BYTES = 64 << 20
EVERY_COLUMN = "*"  # In `ReadOptions.extra_columns`, it stands for them all.
NUMBER_LISTS = "[]"  # There, it stands for each column of lists of numbers, other than `TOKENIZER_LISTS`.
# What a tokenizer gives beside the ids, as `plain_name` spells it. None of it says what to learn.
TOKENIZER_LISTS = frozenset(
    [
        "attentionmask",
        "tokentypeids",
        "typeids",
        "specialtokensmask",
        "offsetmapping",
        "offsets",
        "wordids",
        "sequenceids",
        "tokens",
        "overflowingtokens",
        "overflowtosamplemapping",
    ]
)


class ReadOptions(msgspec.Struct, frozen=True):
    """How to read a file: the user's options, and what the schema will look for."""

    # The arguments of `tokenize` with these names. None means "work it out from the file".
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    max_record_bytes: int = MAX_RECORD_BYTES

    # The rest come from the schema.
    per: str = "file"  # What one record of plain text is: a "file", a "line" or a "paragraph".
    separator: str | None = None  # If set, plain text is cut into records here, whatever `per` says.
    keep_newlines: bool = False  # Whether text and tables keep CR and CRLF, which otherwise become LF.
    plain_text: bool = True  # Whether the schema can use a file that has no fields.
    columns: tuple[str, ...] = ()  # The fields that the schema may use, as `fold` spells them.
    numbered: bool = False  # Whether the schema names columns by number.
    whole_records: bool = False  # Whether to read the columns that the schema does not use, too.
    # More columns to read where a file has them, as `plain_name` spells them. They play no part in finding a header.
    extra_columns: tuple[str, ...] = ()
    # Whether to undo what Arrow does to records, and to take an object that has the schema's fields for one record.
    # A build always sets it. A store that lacks it must give its records again as they were read, without either.
    restore_records: bool = False
    shapes: tuple[Shape, ...] = ()  # Those of the source's `SourceFile`. They are here to be in the cache key.
    # The fields that filters look at, as `fold` spells them. While it is unset, it is left out of JSON and of hashes.
    filtered: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET

    def may_use(self, key: Any) -> bool:
        """Whether the schema may look at the field with this name."""
        if EVERY_COLUMN in self.extra_columns:
            return True
        return self.numbered or fold(key) in self.columns or plain_name(key) in self.extra_columns

    def is_filtered(self, key: Any) -> bool:
        """Whether a filter may look at the field with this name. One that names a column by number may look at any."""
        return any(name == fold(key) or name.removeprefix("-").isdecimal() for name in self.filtered or ())

    def marks_a_record(self, key: str) -> bool:
        """Whether an object with this key is a record, even if its values look like records keyed by id."""
        return self.restore_records and fold(key) in self.columns


class LongText(NamedTuple):
    """A text too large to hold in memory. Its chunks can be read once, and only before the next record is."""

    chunks: Iterator[str]


class FileFormat(msgspec.Struct, frozen=True, kw_only=True):
    """All that is known of one file format. Each is made beside its reader, and listed in `file_formats.FORMATS`.

    `is_line_based` and `row_groups` decide where parts end, so a released format's are frozen: see cutting.py.

    Args:
        name: What users pass as `format=`.
        suffixes: The endings of such files' names, in lower case.
        read: Yields the blocks of a slice. The file is closed when the generator is.
        binary: Whether its files are not text.
        magic: Matches the first bytes of such a file, after decompression. A binary format that has none is
            known by its suffixes.
        is_line_based: Says whether, under these options, reading can start at any line.
        row_groups: For a format whose files are split by row group, lists each group's rows and bytes.
    """

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[SourceFile, Slice, ReadOptions], Blocks]
    binary: bool = False
    magic: re.Pattern[bytes] | None = None
    is_line_based: Callable[[ReadOptions], bool] = lambda options: False
    row_groups: Callable[[SourceFile], list[tuple[int, int]]] | None = None


def fold(key: Any) -> str:
    """The form in which fields' names are compared, where letter case and stray spaces don't count."""
    return str(key).strip(" \t\ufeff\xa0").casefold()


def plain_name(key: Any) -> str:
    """A looser form than `fold`'s, in which "systemPrompt", "system_prompt" and "System prompt" are the same."""
    return re.sub(r"[ _-]", "", fold(key))


def too_large(limit: int) -> RecordError:
    """The error for a record of more than `limit` bytes."""
    return RecordError(f"this record is larger than {limit:,} bytes. If that is as meant, raise max_record_bytes.")


def not_utf8(error: UnicodeDecodeError) -> RecordError:
    """The error for a record that can't be decoded, naming the first bad byte."""
    return RecordError(
        f"byte 0x{error.object[error.start]:02x} is not valid UTF-8. If the file is in another encoding, name it, "
        f"as in {advise(encoding='cp1252')}."
    )
