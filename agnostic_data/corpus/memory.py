"""Documents that the user hands over as ids."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, RecordError, a_type, check_int, counted, marked
from agnostic_data.hashing import digest
from agnostic_data.ragged import offsets_of
from agnostic_data.store.documents import Parts
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.manifest import Index, token_type
from agnostic_data.store.tokenized import (
    MAX_ID,
    PLAIN,
    CorpusType,
    Encoded,
    LossMasks,
    Special,
    Vocabulary,
    checked_ids,
)

FROM_TOKENS = "<tokens>"  # What messages call such a corpus.
_EMPTY = np.zeros(0, np.int64)


def plain_index(offsets: np.ndarray) -> Index:
    """The index of documents that have no origins and no loss masks."""
    return Index(offsets, _EMPTY, _EMPTY, _EMPTY.reshape(0, 2), _EMPTY, _EMPTY, _EMPTY)


def given_vocabulary(largest: int | None, **special: int | None) -> Vocabulary:
    """The vocabulary of ids that come with no tokenizer. Layouts add whichever of BOS and EOS the user gave.

    Args:
        largest: The largest id in the documents, or None if it is not known.
        **special: The ids of the special tokens, by role.
    """
    ids = {role: check_int(role, token, 0, MAX_ID) for role, token in special.items() if token is not None}
    size = None if largest is None else max([largest, *ids.values()]) + 1
    return Vocabulary(size, Special(**ids), adds_bos="bos" in ids)


class InMemory(Parts):
    """One part, held in memory. The arguments are those of `Corpus.from_tokens`."""

    def __init__(self, documents: Iterable[Any], conditions: Iterable[Any] | None, **special: int | None) -> None:
        id_lists = _as_list(documents, "documents")
        if conditions is None:
            ids, offsets = _join(id_lists, ("document",))
            self._index = plain_index(offsets)
        else:
            ids, self._index = _join_with_conditions(id_lists, _as_list(conditions, "conditions"))
        if not len(ids):
            raise DataError("The corpus is empty, as no document has any tokens. Pass at least one that has.")
        vocabulary = given_vocabulary(int(ids.max()), **special)
        dtype = np.dtype(token_type(vocabulary.size)).newbyteorder("<")
        self._tokens = ids.astype(dtype).tobytes()
        self.fingerprint = digest(self._tokens, *self._index)
        info = CorpusInfo(FROM_TOKENS, CorpusType("text" if conditions is None else "pair"), vocabulary, dtype)
        super().__init__(info, [len(self._index.offsets) - 1], [len(ids)])

    def buffer(self, part: int, scattered: bool) -> tuple[bytes, int]:
        return self._tokens, 0

    def index(self, part: int) -> Index:
        return self._index


def _as_list(values: Iterable[Any], name: str) -> list[Any]:
    if isinstance(values, str | dict) or not isinstance(values, Iterable):
        raise DataError(f"{name} is {a_type(values)}. Pass a list of lists of token ids.")
    return list(values)


def _join_with_conditions(documents: list[Any], conditions: list[Any]) -> tuple[np.ndarray, Index]:
    """Put each condition before its document. Returns all the ids, and an index whose masks leave out conditions."""
    if len(conditions) != len(documents):
        raise DataError(
            f"from_tokens got {counted(len(documents), 'document')} but {counted(len(conditions), 'condition')}. "
            "Pass one for each."
        )
    pairs = zip(conditions, documents, strict=True)
    alternating = [() if ids is None else ids for pair in pairs for ids in pair]
    ids, edges = _join(alternating, ("condition", "document"))
    offsets = edges[::2]
    condition_ends = edges[1::2]
    is_plain = [condition is None for condition in conditions]
    condition_lengths = np.where(is_plain, PLAIN, condition_ends - offsets[:-1])
    masks = LossMasks.learning_after(condition_lengths, np.diff(offsets))
    return ids, Index(offsets, _EMPTY, _EMPTY, _EMPTY, condition_lengths, offsets_of(masks.span_counts), masks.spans)


def _join(id_lists: list[Any], nouns: tuple[str, ...]) -> Encoded:
    """Check lists of ids and join them. In an error, the lists are called by the `nouns` in turn."""
    try:  # Checking all the ids at once is fast, but can't say which list is at fault.
        offsets = offsets_of(list(map(len, id_lists)))
        if all(type(ids) is list for ids in id_lists):
            return Encoded(checked_ids(list(itertools.chain.from_iterable(id_lists)), ""), offsets)
        return Encoded(checked_ids(np.concatenate([ids for ids in id_lists if len(ids)]), ""), offsets)
    except (TypeError, ValueError):
        pass
    try:
        labels = (f"{noun} {number}" for number in itertools.count() for noun in nouns)
        return Encoded.of(list(map(checked_ids, id_lists, labels)))
    except RecordError as error:
        raise DataError(f"from_tokens: {marked(error)}") from None
