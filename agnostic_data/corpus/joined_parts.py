"""The tokens of several corpora, addressed as if they lay end to end."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.corpus.concat import Traits
from agnostic_data.hashing import digest
from agnostic_data.ragged import groups, offsets_of, owners
from agnostic_data.store.documents import Origin, Parts, Table
from agnostic_data.store.lineage import RECORDS_PER_MEMBER, Lineage
from agnostic_data.store.manifest import Index
from agnostic_data.tokenizers.tokenizer import Tokenizer


def by_member(firsts: np.ndarray, documents: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Group documents by the member that holds them. `firsts` has the number of each member's first document.

    Yields a member's index, the places of its documents in `documents`, and their numbers within that member.
    """
    for member, places in groups(firsts.searchsorted(documents, "right") - 1):
        yield member, places, documents[places] - firsts[member]


def first_records(members: list[Parts]) -> np.ndarray:
    """The number of each member's first record. Each store under a member gets `RECORDS_PER_MEMBER` numbers."""
    return offsets_of([len(member.lineages) for member in members]) * RECORDS_PER_MEMBER


def joined_keys(members: Sequence[Table]) -> np.ndarray:
    """The members' `record_keys`, each with an offset so that they differ. Appending a member changes no key."""
    firsts = first_records([member.parts for member in members]).astype(np.uint64)
    return np.concatenate(
        [one.record_keys().astype(np.uint64) + first for one, first in zip(members, firsts, strict=False)]
    )


def joined_part_starts(members: Sequence[Table]) -> np.ndarray:
    """The members' `part_starts`, renumbered for the joined documents."""
    firsts = offsets_of([member.num_documents for member in members])
    starts = [member.part_starts()[:-1] + first for member, first in zip(members, firsts, strict=False)]
    return np.concatenate([*starts, firsts[-1:]])


class JoinedParts(Parts):
    """All the parts of some members, one after another. A member that is given twice counts as two."""

    def __init__(self, members: list[Parts], traits: Traits) -> None:
        documents_per_part, tokens_per_part = np.concatenate([member.part_sizes() for member in members], axis=1)
        super().__init__(documents_per_part, tokens_per_part)
        self.members = members
        self._traits = traits
        self.corpus_type, self.vocabulary, self.column_types = traits
        self.name = f"{members[0].name} and {len(members) - 1:,} more"
        self.fingerprint = digest("parts", [member.fingerprint for member in members])
        self.remote = any(member.remote for member in members)
        self.plan_cache = next((member.plan_cache for member in members if member.plan_cache), None)
        self._tokenized = next((member for member in members if member.tokenizer_hash), members[0])
        self.tokenizer_hash = self._tokenized.tokenizer_hash

        parts_per_member = np.array([member.part_sizes().shape[1] for member in members])
        self._member_of_part = owners(parts_per_member)
        first_parts = offsets_of(parts_per_member)
        self._first_parts = first_parts.tolist()
        self._member_documents = self._first_documents[first_parts]
        self._member_tokens = self._first_tokens[first_parts]

        types = {member.dtype for member in members}
        common = np.result_type(*types)
        self.dtype = common if common.kind in "iu" else np.dtype(np.int64)  # No integer holds both uint64 and int64.
        if types != {self.dtype}:
            self.part_types = [members[member].dtype for member in self._member_of_part]
        self.trusted_ids = all(member.trusted_ids and member.vocabulary.size for member in members)

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedParts, (self.members, self._traits)

    def _holder_of_part(self, part: int) -> tuple[Parts, int]:
        member = self._member_of_part[part]
        return self.members[member], part - self._first_parts[member]

    def buffer(self, part: int, scattered: bool) -> tuple[Any, int]:
        member, own_part = self._holder_of_part(part)
        return member.buffer(own_part, scattered)

    def index(self, part: int) -> Index:
        member, own_part = self._holder_of_part(part)
        return member.index(own_part)

    def checked_buffers(
        self, parts: np.ndarray, starts: np.ndarray, counts: np.ndarray, scattered: bool
    ) -> Callable[[int], tuple[Any, int]]:
        buffers = {}
        for member, runs in groups(self._member_of_part[parts]):
            own_parts = parts[runs] - self._first_parts[member]
            buffers[member] = self.members[member].checked_buffers(own_parts, starts[runs], counts[runs], scattered)

        def checked_buffer(part: int) -> tuple[Any, int]:
            member = self._member_of_part[part]
            return buffers[member](part - self._first_parts[member])

        return checked_buffer

    def read_ahead(self, documents: np.ndarray) -> None:
        for member, _, numbers in by_member(self._member_documents, documents):
            self.members[member].read_ahead(numbers)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenized.tokenizer

    @cached_property
    def lineages(self) -> list[Lineage]:
        return [lineage for member in self.members for lineage in member.lineages]

    def origin(self, document: int, address: int) -> Origin:
        member = self._member_of_part[self.part_of(document)[0]]
        own_document = int(document - self._member_documents[member])
        return self.members[member].origin(own_document, int(address - self._member_tokens[member]))

    def record(self, document: int) -> Any:
        member = self._member_of_part[self.part_of(document)[0]]
        return self.members[member].record(int(document - self._member_documents[member]))

    def records_and_lines(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts = first_records(self.members)
        records, lines = np.empty((2, len(documents)), np.int64)
        for member, places, numbers in by_member(self._member_documents, documents):
            own_records, lines[places] = self.members[member].records_and_lines(numbers)
            records[places] = own_records + firsts[member]
        return records, lines

    def record_keys(self) -> np.ndarray:
        return joined_keys(self.members)

    def part_starts(self) -> np.ndarray:
        return joined_part_starts(self.members)

    def read_column(self, name: str, documents: np.ndarray) -> np.ndarray:
        values = np.empty(len(documents), self.column_types[name])
        for member, places, numbers in by_member(self._member_documents, documents):
            values[places] = self.members[member].read_column(name, numbers)
        return values
