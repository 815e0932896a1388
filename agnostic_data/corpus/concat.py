"""Join corpora end to end, without copying any token."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.corpus.views import View
from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.ragged import groups, offsets_of, owners
from agnostic_data.store.documents import SMALL, Documents, Parts
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.manifest import Index
from agnostic_data.store.origins import RECORDS_PER_MEMBER, Lineage, Origin
from agnostic_data.store.token_columns import (
    WEIGHTS,
    Runs,
    common_type,
)
from agnostic_data.store.tokenized import FINISHED_TEXT, ROLES, CorpusType, LossMasks, Special, Vocabulary

_TEXT = CorpusType("text")


def _joined_info(members: list[Documents]) -> CorpusInfo:
    """What these corpora have in common once they are joined. Raises a `DataError` if they can't be."""
    infos = [member.info for member in members]
    labelled = {f"corpus {number} ({info.name})": info for number, info in enumerate(infos)}
    holders = holders_of(members)
    common = np.result_type(*{info.dtype for info in infos})
    tokenized = next((info for info in infos if info.tokenizer_hash), infos[0])
    return CorpusInfo(
        f"{holders[0].info.name} and {len(holders) - 1:,} more",
        _corpus_type(labelled),
        _vocabulary(labelled),
        common if common.kind in "iu" else np.dtype(np.int64),  # No integer holds both uint64 and int64.
        _column_types(labelled),
        tokenized.tokenizer_hash,
        tokenized.load_tokenizer,
        tokenized.live_tokenizer,
        _token_columns(labelled),
    )


def holders_of(members: list[Documents]) -> list[Parts]:
    """What holds the members' tokens, with the members of a join in its place."""
    under = (member.parts for member in members)
    return [one for parts in under for one in (parts.members if isinstance(parts, JoinedParts) else [parts])]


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


def _corpus_type(members: dict[str, CorpusInfo]) -> CorpusType:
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


def _vocabulary(members: dict[str, CorpusInfo]) -> Vocabulary:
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


def _column_types(members: dict[str, CorpusInfo]) -> dict[str, np.dtype]:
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


def _token_columns(members: dict[str, CorpusInfo]) -> dict[str, np.dtype]:
    """The token columns that every member has, and the weights that any has."""
    kept = {}
    for name in dict.fromkeys(name for member in members.values() for name in member.token_columns):
        types = {label: member.token_columns[name] for label, member in members.items() if name in member.token_columns}
        if len(types) == len(members) or name == WEIGHTS:
            shapes = [(label, dtype.shape) for label, dtype in types.items()]
            _shared(f"the rows of the token column {name!r}", shapes, "Give it one shape in every source.")
            kept[name] = common_type(types.values())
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

    def __init__(self, members: list[Parts], info: CorpusInfo) -> None:
        documents_per_part, tokens_per_part = np.concatenate([member.part_sizes() for member in members], axis=1)
        super().__init__(info, documents_per_part, tokens_per_part)
        self.members = members
        self.fingerprint = digest("parts", [member.fingerprint for member in members])
        self.remote = any(member.remote for member in members)
        self.plan_cache = next((member.plan_cache for member in members if member.plan_cache), None)

        parts_per_member = np.array([member.part_sizes().shape[1] for member in members])
        self._member_of_part = owners(parts_per_member)
        first_parts = offsets_of(parts_per_member)
        self._first_parts = first_parts.tolist()
        self._member_documents = self._first_documents[first_parts]
        self._member_tokens = self._first_tokens[first_parts]

        if any(member.info.dtype != info.dtype for member in members):
            self.part_types = [members[member].info.dtype for member in self._member_of_part]
        self.trusted_ids = all(member.trusted_ids and member.info.vocabulary.size for member in members)

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedParts, (self.members, self.info)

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

    @cached_property
    def lineages(self) -> list[Lineage]:
        return [lineage for member in self.members for lineage in member.lineages]

    def origin_at(self, document: int, address: int) -> Origin:
        member = self._member_of_part[self.part_of(document)[0]]
        own_document = int(document - self._member_documents[member])
        return self.members[member].origin_at(own_document, int(address - self._member_tokens[member]))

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


def join(corpora: list[Documents]) -> Documents:
    """The documents of each corpus in turn."""
    if len(corpora) == 1:
        return corpora[0]
    info = _joined_info(corpora)
    members: list[Documents] = []
    for corpus in corpora:
        if corpus.info.corpus_type != info.corpus_type:
            members.append(Bare(corpus, info.vocabulary))
        else:  # Take a join's members in its place, so that joining in a loop doesn't make reads slower.
            members += corpus.members if isinstance(corpus, Joined) else [corpus]
    return Joined(members, info)


class Joined(Documents):
    """The documents of each member in turn. A member may be a view, so `parts` joins what lies under the members."""

    def __init__(self, members: list[Documents], info: CorpusInfo) -> None:
        self.members = members
        self.info = info
        self.parts = JoinedParts(holders_of(members), info)
        self.remote, self.plan_cache = self.parts.remote, self.parts.plan_cache
        self._firsts = offsets_of([member.num_documents for member in members])
        self._first_roots = offsets_of([member.parts.num_documents for member in members])
        self._first_tokens = offsets_of([member.parts.num_tokens for member in members])
        self._has_views = any(member is not member.parts for member in members)
        self.num_documents = int(self._firsts[-1])
        self.num_splits = max(member.num_splits for member in members)
        self.fingerprint = digest("concat", [member.fingerprint for member in members])

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.members, self.info)

    @cached_property
    def num_tokens(self) -> int:  # type: ignore[override]
        return sum(member.num_tokens for member in self.members)

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._has_views:
            return self.parts.locate(documents)
        addresses, lengths = np.empty((2, len(documents)), np.int64)
        for member, places, numbers in by_member(self._firsts, documents):
            own_addresses, lengths[places] = self.members[member].locate(numbers)
            addresses[places] = own_addresses + self._first_tokens[member]
        return addresses, lengths

    def lengths(self, start: int, stop: int) -> np.ndarray:
        return super().lengths(start, stop) if self._has_views else self.parts.lengths(start, stop)

    def roots(self, documents: np.ndarray) -> np.ndarray:
        if not self._has_views:
            return documents
        roots = np.empty(len(documents), np.int64)
        for member, places, numbers in by_member(self._firsts, documents):
            roots[places] = self.members[member].roots(numbers) + self._first_roots[member]
        return roots

    def read_masks(self, documents: np.ndarray) -> LossMasks:
        members = by_member(self._firsts, documents)
        return LossMasks.merged(len(documents), [(at, self.members[one].read_masks(own)) for one, at, own in members])

    def column(self, name: str, documents: np.ndarray) -> np.ndarray:
        values = np.empty(len(documents), self.info.column_types[name])
        for member, places, numbers in by_member(self._firsts, documents):
            values[places] = self.members[member].column(name, numbers)
        return values

    def copy_values(self, name: str, runs: Runs, target: np.ndarray) -> None:
        for member, places, numbers in by_member(self._firsts, runs.documents):
            if name in self.members[member].info.token_columns:
                _, addresses, counts, destinations = runs.at(places)
                own = Runs(numbers, addresses - self._first_tokens[member], counts, destinations)
                self.members[member].copy_values(name, own, target)

    def left_out(self) -> Counter[tuple[str, str]]:
        return sum((member.left_out() for member in self.members), Counter())

    def record_keys(self) -> np.ndarray:
        return joined_keys(self.members)

    def part_starts(self) -> np.ndarray:
        return joined_part_starts(self.members)


class Bare(View):
    """The documents of `whole`, without the BOS and EOS at their ends.

    Token files may hold special tokens, and stores don't. To join the two kinds, we hide those tokens, so that a layout
    can add them to every document alike.
    """

    def __init__(self, whole: Documents, vocabulary: Vocabulary) -> None:
        super().__init__(whole)
        bos = vocabulary.special.bos if vocabulary.adds_bos else None
        eos = vocabulary.special.eos
        self._leading, self._trailing = np.zeros((2, whole.num_documents), bool)
        for start in range(0, whole.num_documents, SMALL):
            documents = np.arange(start, min(start + SMALL, whole.num_documents))
            addresses, lengths = whole.locate(documents)
            firsts, lasts = (self._ids_at(places, lengths > 0) for places in (addresses, addresses + lengths - 1))
            # llm.c puts EOS before a document, and the others put it after.
            leading = np.isin(firsts, [token for token in (bos, eos) if token is not None]) & (lengths > 0)
            self._leading[documents] = leading
            self._trailing[documents] = (lasts == eos) & (lengths > leading)
        self.num_documents = whole.num_documents
        self.num_tokens = whole.num_tokens - int(self._leading.sum() + self._trailing.sum())
        self.fingerprint = digest(whole.fingerprint, "bare", self._leading, self._trailing)

    def _ids_at(self, addresses: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return self.gather(addresses, wanted.astype(np.int64), np.arange(len(addresses)), len(addresses))

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        addresses, lengths = self.whole.locate(documents)
        leading = self._leading[documents]
        return addresses + leading, lengths - leading - self._trailing[documents]
