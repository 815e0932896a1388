"""Tokenized documents, on their way to a store."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from agnostic_data.errors import RecordError, excerpt
from agnostic_data.tokenizers.tokenizer import Encoded

MAX_ID = 2**31 - 1
"""The highest token id that a batch can hold, since batches hold int32."""
SIDES = ("chosen", "rejected")  # The two documents of a preference, in their order.
PLAIN = -1  # In place of a condition's length: this document has none, and all of it is learned.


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
    def of(cls, conditions: Sequence[int], spans: Sequence[Sequence[tuple[int, int]]]) -> "LossMasks":
        """From lists that have an item for each document."""
        flat = np.array(list(itertools.chain.from_iterable(spans)), np.int64).reshape(-1, 2)
        return cls(np.array(conditions, np.int64), np.array(list(map(len, spans)), np.int64), flat)


class Documents(NamedTuple):
    """Some documents' ids. Plain text has no masks, as all of it is learned."""

    tokens: Encoded
    masks: LossMasks | None = None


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
