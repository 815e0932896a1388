"""The plain types that pass from ingest into the core: ids, loss masks, and what is known of a tokenizer."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from agnostic_data.errors import RecordError, excerpt
from agnostic_data.ragged import offsets_of, ranges

MAX_ID = 2**31 - 1
"""The highest token id that a batch can hold, since batches hold int32."""
SIDES = ("chosen", "rejected")  # The two documents of a preference, in their order.
PLAIN = -1  # In place of a condition's length: this document has none, and all of it is learned.
IGNORED = -100  # The label of a token that is not learned. torch's cross-entropy passes over it.
ROLES = ("bos", "eos", "pad", "unk", "mask")


class Special(msgspec.Struct, frozen=True):
    """The ids of a tokenizer's special tokens; None for those that it lacks."""

    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    unk: int | None = None
    mask: int | None = None


class Vocabulary(msgspec.Struct, frozen=True):
    """What layouts need to know of a tokenizer."""

    size: int | None = None  # One more than the largest id.
    special: Special = Special()
    adds_bos: bool = False  # Whether the tokenizer, left to itself, would put BOS before a text.


class Definition(msgspec.Struct, frozen=True):
    """All that decides a tokenizer's ids, in a form that a store can keep."""

    kind: str  # Says which subclass of `Tokenizer` reads the data.
    data: bytes  # Such as the content of a tokenizer.json.
    roles: dict[str, str | int] = {}  # Special tokens by role, as text or as ids.
    # Special tokens by the names that chat templates use, with None for a name that has none. Like the templates, these
    # are neither stored nor part of the fingerprint.
    names: dict[str, str | None] = {}


class PairForm(NamedTuple):
    """How a tokenizer joins the two texts of a pair for a classifier."""

    separator: tuple[int, ...] = ()
    type_ids: tuple[int, ...] = ()  # That of the first text, of each id of the separator, and of the second text.


class Encoded(NamedTuple):
    """The ids of several texts: text i has ``ids[offsets[i]:offsets[i + 1]]``."""

    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, documents: Sequence[Sequence[int] | np.ndarray]) -> "Encoded":
        """Join lists or arrays of ids, as uint32."""
        offsets = offsets_of([len(document) for document in documents])
        if documents and all(isinstance(document, np.ndarray) for document in documents):
            return cls(np.concatenate(documents).astype(np.uint32, copy=False), offsets)
        return cls(np.fromiter(itertools.chain.from_iterable(documents), np.uint32, offsets[-1]), offsets)

    def split(self) -> list[np.ndarray]:
        """Each text's ids, as a view of `ids`."""
        return [self.ids[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]


class CorpusType(NamedTuple):
    """What layouts need to know about a corpus's documents. A store's manifest holds these fields in this order."""

    kind: Literal["text", "pair", "chat", "prompt"]
    templated: bool = False  # The special tokens are in already, from a chat template or from whoever made the ids.
    sides: int = 1  # Two for preferences, whose chosen and rejected documents alternate.


class LossMasks(NamedTuple):
    """Which tokens of some documents are given to the model, and which it learns to predict."""

    conditions: np.ndarray  # [documents]: how many leading tokens are the condition.
    span_counts: np.ndarray  # [documents]
    spans: np.ndarray  # [spans, 2]: the start and stop of each learned stretch, within its document.

    @classmethod
    def learning_after(cls, conditions: np.ndarray, lengths: np.ndarray) -> "LossMasks":
        """For documents in which everything after the condition is learned."""
        spans = np.stack([np.maximum(conditions, 0), lengths], axis=1)
        return cls(conditions, np.ones(len(lengths), np.int64), spans)

    @classmethod
    def merged(cls, count: int, parts: Sequence[tuple[np.ndarray, "LossMasks"]]) -> "LossMasks":
        """The masks of `count` documents, from several that each come after the indices of their documents."""
        conditions, span_counts = np.empty((2, count), np.int64)
        for indices, part in parts:
            conditions[indices], span_counts[indices] = part.conditions, part.span_counts
        offsets = offsets_of(span_counts)
        spans = np.empty((offsets[-1], 2), np.int64)
        for indices, part in parts:
            spans[ranges(offsets[indices], part.span_counts)] = part.spans
        return cls(conditions, span_counts, spans)

    @classmethod
    def of(cls, conditions: Sequence[int], spans: Sequence[Sequence[tuple[int, int]]]) -> "LossMasks":
        """From lists that have an item for each document."""
        flat = np.array(list(itertools.chain.from_iterable(spans)), np.int64).reshape(-1, 2)
        return cls(np.array(conditions, np.int64), np.array(list(map(len, spans)), np.int64), flat)


class Tokenized(NamedTuple):
    """Some documents' ids. Plain text has no masks, as all of it is learned."""

    tokens: Encoded
    masks: LossMasks | None = None
    values: Mapping[str, np.ndarray] = {}  # Each token column's, for the places of these documents.


def checked_ids(value: Any, what: str, passed_over: int | None = None) -> np.ndarray:
    """`value` as uint32, if it is a flat list of token ids. Any that equal `passed_over` are left out."""
    try:
        ids = np.asarray(value)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise RecordError(f"{what} is {excerpt(value)}, not a list of whole numbers. Pass token ids.")
    if passed_over is not None:
        ids = ids[ids != passed_over]
    if ids.size and not 0 <= ids.min() <= ids.max() <= MAX_ID:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise RecordError(f"{what} holds {wrong}. Token ids run from 0 to {MAX_ID:,}.")
    return ids.astype(np.uint32)


FINISHED_TEXT = CorpusType("text", templated=True)  # Text that has its special tokens in it.
