"""The tokens of several corpora, addressed as if they lay end to end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.ragged import groups, offsets_of, owners
from agnostic_data.store.documents import Documents, Origin, Parts
from agnostic_data.store.lineage import RECORDS_PER_MEMBER, Lineage
from agnostic_data.store.manifest import Index
from agnostic_data.store.tokenized import FINISHED_TEXT, ROLES, CorpusType, Special, Vocabulary
from agnostic_data.tokenizers.tokenizer import Tokenizer

_TEXT = CorpusType("text")


class Traits(NamedTuple):
    """What all the documents of a joined corpus have in common."""

    corpus_type: CorpusType
    vocabulary: Vocabulary
    column_types: dict[str, np.dtype]


def agree(members: list[Parts]) -> Traits:
    """The traits of these corpora once they are joined. Raises a `DataError` if they can't be."""
    labelled = {f"corpus {number} ({member.name})": member for number, member in enumerate(members)}
    return Traits(_corpus_type(labelled), _vocabulary(labelled), _column_types(labelled))


def _shared(aspect: str, values: Iterable[tuple[str, Any]], remedy: str) -> Any:
    """The value that all the members have. It is an error if two differ. None means unknown, and agrees with any."""
    known = [(label, value) for label, value in values if value is not None]
    first_label, first = known[0] if known else ("", None)
    for label, value in known:
        if value != first:
            raise DataError(
                f"Can't join {first_label} and {label}. They differ in {aspect}: {first} and {value}. {remedy}"
            )
    return first


def _corpus_type(members: dict[str, Parts]) -> CorpusType:
    types = {label: member.corpus_type for label, member in members.items()}
    if set(types.values()) == {_TEXT, FINISHED_TEXT}:
        return _TEXT
    remedy = "A layout treats all its documents alike, so give each corpus its own, and join the rows with ad.mix."
    if len({one.sides for one in types.values()}) > 1:
        remedy = "Preferences can't share a batch with other documents, so give each corpus its own Batches."
    _shared("type", ((label, _described(one)) for label, one in types.items()), remedy)
    return next(iter(types.values()))


def _described(corpus_type: CorpusType) -> str:
    kind = f"{corpus_type.kind} preference" if corpus_type.sides == 2 else corpus_type.kind
    return f"{kind} documents" + " with special tokens in them" * corpus_type.templated


def _vocabulary(members: dict[str, Parts]) -> Vocabulary:
    """The joined vocabulary. A member with no tokenizer takes the others' tokenizer, and any special id it lacks."""
    remedy = "Make them with one tokenizer, and the same special ids."
    _shared("tokenizer", ((label, member.tokenizer_hash) for label, member in members.items()), remedy)
    vocabularies = {label: member.vocabulary for label, member in members.items()}
    ids = {}
    for role in ROLES:
        given = [(label, getattr(vocabulary.special, role)) for label, vocabulary in vocabularies.items()]
        ids[role] = _shared(f"{role.upper()} id", given, remedy)
    tokenized = {label: vocabularies[label] for label, member in members.items() if member.tokenizer_hash}
    if not tokenized:
        sizes = [vocabulary.size or 0 for vocabulary in vocabularies.values()]
        return Vocabulary(max(sizes) if all(sizes) else None, Special(**ids), adds_bos=ids["bos"] is not None)
    adds_bos = _shared("whether BOS is added", ((label, one.adds_bos) for label, one in tokenized.items()), remedy)
    size = max(vocabulary.size or 0 for vocabulary in tokenized.values())
    for label, vocabulary in vocabularies.items():
        special_ids = [getattr(vocabulary.special, role) or 0 for role in ROLES]
        if (largest := max((vocabulary.size or 0) - 1, *special_ids)) >= size:
            raise DataError(
                f"Can't join {label}. It has the id {largest:,}, and the tokenizer of {next(iter(tokenized))} "
                f"ends at {size - 1:,}. {remedy}"
            )
    return Vocabulary(size, Special(**ids), adds_bos)


def _column_types(members: dict[str, Parts]) -> dict[str, np.dtype]:
    """The columns that every member has. Whole numbers become floats if another member has floats."""
    kinds = {"b": "booleans", "i": "numbers", "f": "numbers", "O": "strings"}
    kept = {}
    for name in dict.fromkeys(name for member in members.values() for name in member.column_types):
        types = {label: member.column_types[name] for label, member in members.items() if name in member.column_types}
        if len(types) < len(members):
            continue
        held = [(label, kinds[dtype.kind]) for label, dtype in types.items()]
        _shared(f"the column {name!r}", held, "Give it one type in every source, or don't keep it.")
        kept[name] = np.result_type(*set(types.values()))
    return kept


def by_member(firsts: np.ndarray, documents: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Group documents by the member that holds them. `firsts` has the number of each member's first document.

    Yields a member's index, the places of its documents in `documents`, and their numbers within that member.
    """
    for member, places in groups(firsts.searchsorted(documents, "right") - 1):
        yield member, places, documents[places] - firsts[member]


def first_records(members: list[Parts]) -> np.ndarray:
    """The number of each member's first record. Each store under a member gets `RECORDS_PER_MEMBER` numbers."""
    return offsets_of([len(member.lineages) for member in members]) * RECORDS_PER_MEMBER


def joined_keys(members: Sequence[Documents]) -> np.ndarray:
    """The members' `record_keys`, each with an offset so that they differ. Appending a member changes no key."""
    firsts = first_records([member.parts for member in members]).astype(np.uint64)
    return np.concatenate(
        [one.record_keys().astype(np.uint64) + first for one, first in zip(members, firsts, strict=False)]
    )


def joined_part_starts(members: Sequence[Documents]) -> np.ndarray:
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
