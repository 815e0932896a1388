"""Join corpora end to end, without copying any token."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.api.corpus import Corpus
from agnostic_data.corpus.joined_parts import (
    JoinedParts,
    Traits,
    agree,
    by_member,
    joined_keys,
    joined_part_starts,
)
from agnostic_data.corpus.views import View
from agnostic_data.errors import DataError, a_type
from agnostic_data.hashing import digest
from agnostic_data.ragged import offsets_of
from agnostic_data.store.documents import SMALL, Documents, Parts
from agnostic_data.store.tokenized import Vocabulary


def concat(corpora: Iterable[Corpus]) -> Corpus:
    """A view with the documents of each corpus in turn. No token is copied.

    Args:
        corpora: Corpora or views of one type, such as all text or all chats. They must have the same tokenizer and
            special ids. The view keeps the columns that all of them have. Streams can't be joined.

    >>> [ids.tolist() for ids in concat([Corpus.from_tokens([[1, 2]]), Corpus.from_tokens([[3], [4]])])]
    [[1, 2], [3], [4]]
    """
    if isinstance(corpora, Corpus | Mapping | str | bytes) or not isinstance(corpora, Iterable):
        raise DataError(f"corpora is {a_type(corpora)}. Pass a list of corpora, as in ad.concat([a, b]).")
    tables = []
    for number, corpus in enumerate(corpora):
        if not isinstance(corpus, Corpus):
            if hasattr(corpus, "_refusal"):  # It is a `Stream`, which this package may not import.
                raise corpus._refusal("ad.concat")
            raise DataError(
                f"Item {number} of corpora is {a_type(corpus)}. "
                "Pass what tokenize or open_corpus returns. Rows are joined with ad.mix."
            )
        tables.append(corpus._table)
    if not tables:
        raise DataError("The list of corpora is empty. Pass at least one.")
    if len(tables) == 1:
        return Corpus(tables[0])
    traits = agree([table.parts for table in tables])
    members: list[Documents] = []
    for table in tables:
        if table.parts.corpus_type != traits.corpus_type:
            members.append(Bare(table, traits.vocabulary))
        else:  # Take a join's members in its place, so that joining in a loop doesn't make reads slower.
            members += table.members if isinstance(table, Joined) else [table]
    return Corpus(Joined(members, traits))


class Joined(Documents):
    """The documents of each member in turn. A member may be a view, so `parts` joins what lies under the members."""

    def __init__(self, members: list[Documents], traits: Traits) -> None:
        self.members = members
        self._traits = traits
        holders: list[Parts] = []
        for member in members:
            holders += member.parts.members if isinstance(member.parts, JoinedParts) else [member.parts]
        self.parts = JoinedParts(holders, traits)
        self._firsts = offsets_of([member.num_documents for member in members])
        self._first_roots = offsets_of([member.parts.num_documents for member in members])
        self._first_tokens = offsets_of([member.parts.num_tokens for member in members])
        self._has_views = any(member is not member.parts for member in members)
        self.num_documents = int(self._firsts[-1])
        self.num_splits = max(member.num_splits for member in members)
        self.fingerprint = digest("concat", [member.fingerprint for member in members])

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.members, self._traits)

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
        return self.parts.gather(addresses, wanted.astype(np.int64), np.arange(len(addresses)), len(addresses))

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        addresses, lengths = self._whole.locate(documents)
        leading = self._leading[documents]
        return addresses + leading, lengths - leading - self._trailing[documents]

    def roots(self, documents: np.ndarray) -> np.ndarray:
        return self._whole.roots(documents)

    def record_keys(self) -> np.ndarray:
        return self._whole.record_keys()

    def part_starts(self) -> np.ndarray:
        return self._whole.part_starts()
