"""What a transform is, what it is given, and what it may declare. The built-in ones are in `objectives`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, check_int
from agnostic_data.formats.arrays import check_fits
from agnostic_data.formats.format import BatchView, Changes
from agnostic_data.hashing import random_bits, random_key, random_table, random_uniform
from agnostic_data.hooks import after_check, method_of
from agnostic_data.layouts.layout import Layout
from agnostic_data.store.tokenized import IGNORED, Special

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
Apply = Callable[[Sequence[Transform], BatchView], BatchView]  # Runs some transforms on a batch.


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
    kind, vocabulary = layout.info.corpus_type.kind, layout.info.vocabulary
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


def declared_changes(transforms: Sequence[Transform]) -> Changes:
    """What the last transforms say that they do. One that says nothing may undo whatever came before it."""
    added: list[str] = []
    weighted = False
    for transform in reversed(transforms):
        names = getattr(transform, "adds", None)
        if not (isinstance(names, tuple) and _describes_call(transform, "adds")):
            break
        added += names
        weighted |= getattr(transform, "weighs_targets", False) is True
    return Changes(added, "noise_mask" in added or "labels" in added, weighted)


def only_adds(transform: Transform) -> bool:
    """Whether the transform says that it adds fields and changes none."""
    return _describes_call(transform, "only_adds") and getattr(transform, "only_adds", False) is True


def declared_count(transforms: Sequence[Transform], fields: BatchView, random: Random, apply: Apply) -> int | None:
    """The divisor that the last transform with a `num_targets` gives, or None if none has one.

    That method gets the batch that its transform would get. Later transforms are run only if they may change targets.
    """
    last = max((number for number, one in enumerate(transforms) if _counter_of(one)), default=None)
    if last is None:
        return None
    earlier, objective, later = transforms[:last], transforms[last], transforms[last + 1 :]
    batch = _Afterwards(fields, earlier, apply) if earlier else fields
    count = check_int("The result of a transform's num_targets", _counter_of(objective)(batch, random), 0)
    if all(map(only_adds, later)):
        return count
    noised = apply([objective], batch)
    before = _num_learned(noised)
    after = _num_learned(apply(later, noised))
    if after is None or after == before:
        return count
    if count == before:
        return after
    raise DataError(
        f"A transform after {type(objective).__name__} changes which targets are learned, and num_targets can't allow "
        "for that. Put that transform first, or give it a num_targets method."
    )


def _num_learned(batch: BatchView) -> int | None:
    if "loss_weights" in batch:
        return int(np.count_nonzero(batch["loss_weights"]))
    return int(np.count_nonzero(batch["labels"] != IGNORED)) if "labels" in batch else None


def _counter_of(transform: Transform) -> Any:
    return method_of(transform, "num_targets", 2) if _describes_call(transform, "num_targets") else None


def _describes_call(transform: Transform, name: str) -> bool:
    """False for a subclass that has its own `__call__` and inherits `name`, which is then about other code."""
    for owner in (transform, *type(transform).__mro__):
        own = getattr(owner, "__dict__", {})
        if name in own or "__call__" in own:
            return name in own
    return False


class _Afterwards(Mapping[str, np.ndarray]):
    """A batch after some transforms. They are run when something is read that they may have changed."""

    def __init__(self, fields: BatchView, transforms: Sequence[Transform], apply: Apply) -> None:
        self._fields = fields
        self._transforms = transforms
        self._apply = apply
        self._unchanged = set(fields) if all(map(only_adds, transforms)) else set()

    @cached_property
    def _batch(self) -> BatchView:
        return self._apply(self._transforms, self._fields)

    def __getitem__(self, name: str) -> np.ndarray:
        return (self._fields if name in self._unchanged else self._batch)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch)

    def __len__(self) -> int:
        return len(self._batch)
