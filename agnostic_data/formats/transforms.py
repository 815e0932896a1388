"""What a transform is, and what it is given. The built-in ones are in the package `objectives`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, check_int
from agnostic_data.formats.limits import check_fits
from agnostic_data.hashing import random_bits, random_key, random_table, random_uniform
from agnostic_data.hooks import after_check
from agnostic_data.layouts.layout import Layout
from agnostic_data.tokenizers.tokenizer import Special

Batch = dict[str, np.ndarray]
"""The type of what a transform takes and returns: a dict of numpy arrays, by the names of their fields."""


class Random:
    """A transform's source of random numbers. They are the same at any world size and after a resume.

    A row's numbers depend only on the seed, the epoch and the row's place in it. `Batches` hands one of these to each
    transform; don't construct this class.

    >>> import agnostic_data as ad
    >>> def flip_coins(batch, random):
    ...     return {"heads": random.uniform("coin", len(batch["input_ids"])) < 0.5}
    >>> batches = ad.Batches(ad.pad(ad.Corpus.from_tokens([[1]] * 8), 2), 8, transform=flip_coins)
    >>> batches[0]["heads"][4:].tolist() == batches.shard(1, 2)[0]["heads"].tolist()
    True
    """

    def __init__(self, seed: int, epoch: int, places: np.ndarray, side: str) -> None:
        # `side` is "chosen" or "rejected" for one side of padded preferences, and otherwise "".
        self._key = (seed, "transform", epoch, side)
        self._places = places

    def uniform(self, purpose: str, shape: int | Sequence[int]) -> np.ndarray:
        """Random float64 numbers in [0, 1).

        Args:
            purpose: A name for this draw. The same name gives the same numbers, so use a new one for each draw.
            shape: The result's shape. Its first axis must be the number of rows in the batch.
        """
        axes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if axes[:1] != (len(self._places),):
            raise DataError(f"The shape is {axes}, but its first axis must be the batch's {len(self._places)} rows.")
        axes = tuple(check_int("An axis of shape", size, 0) for size in axes)
        check_fits(self._places, "random numbers", axes, 8, "Draw fewer.")
        return random_table(self._row_keys(purpose), math.prod(axes[1:])).reshape(axes)

    def uniform_at(self, purpose: str, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The numbers ``uniform(purpose, (num_rows, width))[rows, columns]``, without drawing all the others.

        Args:
            purpose: A name for this draw, as for `uniform`.
            rows: Indices of the batch's rows.
            columns: The column in each of those rows, counted from 0.
        """
        return random_uniform(self._row_keys(purpose)[rows], np.asarray(columns))

    def _row_keys(self, purpose: str) -> np.ndarray:
        return random_bits(random_key(*self._key, purpose), self._places)


Transform = Callable[[Batch, Random], Batch]


@dataclass(frozen=True)
class RowFacts:
    """What a transform's `check` is told about the rows.

    Attributes:
        length: The length of the rows. Under a schedule of lengths, `check` is called for each.
        layout: "blocks", "pack" or "pad".
        packed: Whether a row may hold several segments.
        conditioned: Whether documents may have conditions, as pairs, chats and prompts do.
        special: The corpus's ids `bos`, `eos`, `pad`, `unk` and `mask`. Those that it lacks are None.
        vocab_size: The size of the corpus's vocabulary, or None if it is not known.
        splits_chats: Whether a segment may start within a chat, at a token that is not a condition and is not learned.

    >>> import agnostic_data as ad
    >>> class Curious:
    ...     def check(self, rows):
    ...         print(rows.layout, rows.length, rows.special.eos)
    ...
    ...     def __call__(self, batch, random):
    ...         return batch
    >>> batches = ad.Batches(ad.pack(ad.Corpus.from_tokens([[5, 6]], eos=2), 8), 1, transform=Curious())
    pack 8 2
    """

    length: int
    layout: str
    packed: bool
    conditioned: bool
    special: Special
    vocab_size: int | None
    splits_chats: bool = False


def _facts_of(layout: Layout, length: int) -> RowFacts:
    parts = layout.table.parts
    kind, vocabulary = parts.corpus_type.kind, parts.vocabulary
    splits_chats = kind == "chat" and (layout.continues or length < layout.length)
    return RowFacts(
        length, layout.name, layout.packed, kind != "text", vocabulary.special, vocabulary.size, splits_chats
    )


def checked_transforms(transform: Any, layouts: list[Layout], length: int) -> list[Transform]:
    """The transforms to run for the argument `transform`. Each has checked every kind of row that it will get."""
    if transform is None:
        return []
    transforms = list(transform) if isinstance(transform, list | tuple) else [transform]
    if not all(map(callable, transforms)):
        raise DataError(f"transform is {transform!r}. Pass a function fn(batch, random), or a list of them.")
    for rows in dict.fromkeys(_facts_of(layout, length) for layout in layouts):
        transforms = [after_check(one, rows, "transform") for one in transforms]
    return transforms
