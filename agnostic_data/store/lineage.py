"""Where the records of one corpus came from. A joined corpus has a lineage for each of its members."""

import bisect
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from agnostic_data.errors import DataError
from agnostic_data.sources.in_memory import IN_MEMORY
from agnostic_data.sources.types import SourceFile
from agnostic_data.storage.folder import Folder
from agnostic_data.store.manifest import Member
from agnostic_data.store.origins import Origins, RecordReader

# In a joined corpus, the records of member m are numbered from m times this. So no member's numbers depend on how
# many records another has.
RECORDS_PER_MEMBER = 1 << 40


class Lineage:
    """Leads from a record's number to its file, and to the record itself.

    Args:
        name: What messages call the corpus.
        member: The files that tell of the records.
        folder: The store that holds those files. None for ids that are in no store.
        moved_files: Where the source files are now, if they were elsewhere when the store was built.
    """

    def __init__(
        self, name: str, member: Member, folder: Folder | None = None, moved_files: list[SourceFile] | None = None
    ) -> None:
        self._name = name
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
        if self.origins is None:
            files = self.member.token_files
            name, first = files[bisect.bisect_right(files, record, key=lambda file: file[1]) - 1]
            return name, line - first, False
        stretch = self.origins.slice_of(record)
        return self.origins.files[stretch.file].label, line + self.origins.lines_before(stretch), stretch.plain_text

    @cached_property
    def _reader(self) -> RecordReader:
        if self.folder is None or self.origins is None:
            raise DataError(f"{self._name}: this corpus was made from ids, so it has no records. Use corpus[i].")
        records = self.member.records
        if not records and self.origins.files[0].label == IN_MEMORY:
            raise DataError(
                f"{self._name}: this store has no records, since its source was in memory and it was saved without "
                "them. Tokenize the source again, and pass records=True to save."
            )
        if records and not self.folder.remote and not self.folder.holds(records):
            raise self.folder.refusal(records)
        return RecordReader(self.origins)

    def record(self, record: int) -> Any:
        return self._reader.read(record)
