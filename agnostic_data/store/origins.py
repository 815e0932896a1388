"""The way back from a stored document to the file and the record that it came from.

A store keeps its origins as plain data. Cache keys hash `SourceFile` and `Slice` too, so the names of all fields in
JSON are frozen. To rename one in Python, keep the old name with `msgspec.field(name=...)`.
"""

import bisect
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from agnostic_data.errors import DataError, counted
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.urls import with_options
from agnostic_data.store.info import Decoder
from agnostic_data.store.manifest import Member
from agnostic_data.store.tokenized import Definition

IN_MEMORY = "<records>"  # What messages call the records of an iterable, in place of a path.
NOT_A_RECORD = "not a record"  # The topic of a notice of a title line or the like.
# In a joined corpus, the records of member m are numbered from m times this. So no member's numbers depend on how
# many records another has.
RECORDS_PER_MEMBER = 1 << 40


class Shape(msgspec.Struct, frozen=True, omit_defaults=True):
    """As much of an Arrow field's type as it takes to restore its values. See sources/restoring.py."""

    name: str
    kind: Literal["struct", "list", "map", "json", "bytes", "date", "printed"]
    inner: tuple["Shape", ...] = ()  # A struct's fields that have a shape, or the items of a list or a map.


class SourceFile(msgspec.Struct, frozen=True, gc=False):
    """One file of a source."""

    location: str  # An absolute path or a URL.
    label: str  # What messages and origins call it.
    suffix: str  # The ending that hints at its format: ".jsonl" for both a.jsonl and a.jsonl.gz.
    optional: bool = False  # True if it was found in a folder, where it may turn out not to be data.
    shapes: tuple[Shape, ...] = ()  # If it is the JSONL copy of a `Dataset`, the shapes of that one's columns.

    def __reduce__(self) -> tuple[Any, ...]:
        return with_options(SourceFile, *msgspec.structs.astuple(self))


class Slice(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A stretch of a file that can be read on its own. With the defaults it is the whole file."""

    digest: str  # A hash of its content.
    size: int  # In bytes.
    start: int = 0  # `start` and `stop` count bytes, or row groups in a format that has them.
    stop: int | None = None
    first_line: int = 1
    take: int | None = None  # If set, the slice ends after this many records, bad ones included.
    # With `take`, a hash of what `digest` leaves out of a table's records. See `scanning.scan_start`.
    full_digest: str = ""
    # A stream's `digest` only names a slice. This is its `scanning.hash_slice`, or a remote file's `Stamp.version`.
    version: str = ""
    uncounted: bool = False  # Whether lines are numbered from the slice's start, as those before it were not counted.


class Origin(NamedTuple):
    """Where a document came from. Lines count from 1; in Parquet and Arrow files they are rows."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


class Notice(msgspec.Struct, gc=False):
    """One count, over all the records that it applies to. A store keeps it."""

    topic: str  # Notices with the same topic are added up, and told in the words of the first.
    text: str  # What was found, and what became of it.
    unit: str = ""  # What `amount` counts, such as "turn". Without a unit, only records are counted.
    amount: int = 1
    num_records: int = 1
    file: int = 0  # Where it was first found: the file's place among the source's files, and the line.
    line: int = 1

    def message(self, path: str) -> str:
        amount = f"{counted(self.amount, self.unit)} in " if self.unit else ""
        return f"{path}:{self.line}: {self.text} In all: {amount}{counted(self.num_records, 'record')}."


class Skipped(NamedTuple):
    """A record that ``on_error="skip"`` left out."""

    path: str
    line: int
    reason: str


class SkippedLine(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A line of a source file that gave no document, and why. There may be many, so each is stored as a short array."""

    file: int
    line: int
    text: str
    is_record: bool  # If not, it is a title line or the like.


class SliceOrigin(msgspec.Struct, frozen=True, gc=False):
    """Which records a slice of a source file gave: those from `first_record` up to the next slice's."""

    file: int
    slice: Slice
    first_record: int
    plain_text: bool  # Whether a newline in a document is a newline in the file.


class Origins(msgspec.Struct, frozen=True):
    """A store's origins file, which is read only when someone asks."""

    files: list[SourceFile]
    slices: list[SliceOrigin] = msgspec.field(name="stretches")
    options: dict[str, Any] = msgspec.field(name="reading")  # How the files were read. Only `Readers` know the keys.
    skipped_lines: list[SkippedLine] = msgspec.field(name="remarks")
    notices: list[Notice] = []
    unused_keys: list[str] = []  # The keys of the records that played no part in the tokens.

    def slice_of(self, record: int) -> SliceOrigin:
        return self.slices[bisect.bisect_right(self.slices, record, key=lambda origin: origin.first_record) - 1]

    def all_notices(self) -> list[Notice]:
        """A notice for each skipped line, and then the others."""
        topics = {True: "on_error", False: NOT_A_RECORD}
        skipped = (Notice(topics[one.is_record], one.text, file=one.file, line=one.line) for one in self.skipped_lines)
        return [*skipped, *self.notices]

    def skipped(self, lines_before: Callable[[SourceFile, Slice], int]) -> list[Skipped]:
        """The bad records that were skipped. `lines_before` is that of `Readers`."""
        chosen = [line for line in self.skipped_lines if line.is_record]
        files = {line.file for line in chosen}  # A stream's store lists a file once for each of its slices.
        before = {one.file: lines_before(self.files[one.file], one.slice) for one in self.slices if one.file in files}
        return [Skipped(self.files[one.file].label, one.line + before.get(one.file, 0), one.text) for one in chosen]


class Readers(Protocol):
    """The means to make sense of what a store keeps of its tokenizer and its source. They must pickle."""

    def tokenizer(self, definition: Definition) -> Decoder: ...

    def records(self, origins: Origins) -> Callable[[int], Any]:
        """A function that reads the record with a number from the source again."""

    def lines_before(self, file: SourceFile, slice: Slice) -> int:
        """What to add to the lines that were noted for a slice."""


class Lineage:
    """Leads from a record's number to its file, and to the record itself.

    Args:
        name: What messages call the corpus.
        member: The files that tell of the records.
        folder: The store that holds those files. None for ids that are in no store.
        readers: What reads the source again. It is needed only with a `folder`.
        moved_files: Where the source files are now, if they were elsewhere when the store was built.
    """

    def __init__(
        self,
        name: str,
        member: Member,
        folder: Folder | None = None,
        readers: Readers | None = None,
        moved_files: list[SourceFile] | None = None,
    ) -> None:
        self._name = name
        self._readers = readers
        self._moved_files = moved_files
        self.member = member if member.origins or member.token_files else replace(member, token_files=[(name, 0)])
        self.folder = folder

    @cached_property
    def origins(self) -> Origins | None:
        """Which files the records came from, and where those files can be read now. None if it was not kept."""
        if self.folder is None or self.member.origins is None:
            return None
        origins = msgspec.json.decode(self.folder.read_whole(self.member.origins), type=Origins)
        if records := self.member.records:  # The source was in memory, so the store has its own copy.
            copy = replace(origins.files[0], location=self.folder.path(records.name))
            return replace(origins, files=[copy])
        return replace(origins, files=self._moved_files or origins.files)

    @cached_property
    def has_plain_text(self) -> bool:
        """Whether the tokens of some document can lie on several lines."""
        return self.origins is not None and any(origin.plain_text for origin in self.origins.slices)

    def place(self, record: int, line: int) -> tuple[str, int, bool]:
        """The path and line of a record whose index gives `line`, and whether the record is plain text."""
        if self.origins is None or self._readers is None:
            files = self.member.token_files
            name, first = files[bisect.bisect_right(files, record, key=lambda file: file[1]) - 1]
            return name, line - first, False
        stretch = self.origins.slice_of(record)
        file = self.origins.files[stretch.file]
        return file.label, line + self._readers.lines_before(file, stretch.slice), stretch.plain_text

    def skipped(self) -> list[Skipped]:
        """The bad records that were skipped."""
        return self.origins.skipped(self._readers.lines_before) if self.origins and self._readers else []

    def file_starts(self) -> list[tuple[str, int]]:
        """Each source file's name and the number of its first record, in order."""
        if self.origins is None:
            return self.member.token_files
        firsts = {origin.file: origin.first_record for origin in reversed(self.origins.slices)}
        return [(self.origins.files[file].label, first) for file, first in sorted(firsts.items())]

    @cached_property
    def _read_record(self) -> Callable[[int], Any]:
        if self.folder is None or self.origins is None or self._readers is None:
            raise DataError(f"{self._name}: this corpus was made from ids, so it has no records. Use corpus[i].")
        records = self.member.records
        if not records and self.origins.files[0].label == IN_MEMORY:
            raise DataError(
                f"{self._name}: this store has no records, since its source was in memory and it was saved without "
                "them. Tokenize the source again, and pass records=True to save."
            )
        if records and not self.folder.remote and not self.folder.holds(records):
            raise self.folder.refusal(records)
        return self._readers.records(self.origins)

    def record(self, record: int) -> Any:
        return self._read_record(record)
