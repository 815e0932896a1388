"""Token columns, which hold a number or a row of numbers for each place of a corpus.

A token's *place* counts the tokens before it, and one more for each earlier document. So each document is followed by a
place for the EOS that a layout adds. A column's type is a numpy dtype whose `shape` is that of one place's value.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

WEIGHTS = "loss_weights"  # The token column that weighs the loss. Documents that lack it have the weight 1.
LABELS = ("labels", "label")  # The token columns that give each token a class.


class Runs(NamedTuple):
    """Stretches of documents whose values are to be copied. Each array is ``[runs]``."""

    documents: np.ndarray
    addresses: np.ndarray  # Of each run's first token. The address after a document's last token stands for its EOS.
    counts: np.ndarray
    destinations: np.ndarray  # Where each run starts in the array that is filled.

    def at(self, which: np.ndarray | slice) -> "Runs":
        return Runs(*(column[which] for column in self))


def type_of(values: np.ndarray) -> np.dtype:
    """The type of a column that holds these ``[places]`` or ``[places, k]``."""
    return np.dtype((values.dtype, values.shape[1:]))


def common_type(types: Iterable[np.dtype]) -> np.dtype:
    """The type that holds values of all these, which have one shape. Whole numbers beside floats become floats."""
    first, *_ = distinct = set(types)
    bases = [one.base for one in distinct]
    floats = [base for base in bases if base.kind == "f"]
    base = np.result_type(np.float32, *floats) if 0 < len(floats) < len(bases) else np.result_type(*bases)
    return np.dtype((base, first.shape))


def joined_values(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Some values end to end. An empty array has no say in the type."""
    filled = [array for array in arrays if len(array)] or arrays[:1]
    return np.concatenate(filled, dtype=common_type(map(type_of, filled)).base, casting="unsafe")


def blank(name: str, size: int, dtype: np.dtype) -> np.ndarray:
    """An array for so many places, with what a place holds if it has no value."""
    return np.ones(size, dtype) if name == WEIGHTS else np.zeros(size, dtype)


def with_eos_places(name: str, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The values of some documents' tokens, with a place after each. EOS weighs as much as the token before it.

    >>> with_eos_places(WEIGHTS, np.array([1, 2, 3]), np.array([0, 2, 3])).tolist()
    [1, 2, 2, 3, 3]
    """
    ends = offsets[1:]
    return np.insert(values, ends, values[ends - 1] if name == WEIGHTS and len(values) else 0, axis=0)
