"""The divisor of the loss after a chain of transforms, found with as little of the batch as possible."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, check_int
from agnostic_data.formats.format import BatchView
from agnostic_data.formats.transforms import Random, Transform
from agnostic_data.hooks import method_of
from agnostic_data.schemas.token_masks import IGNORED

Apply = Callable[[Sequence[Transform], BatchView], BatchView]  # Runs some transforms on a batch.


def only_adds(transform: Transform) -> bool:
    """Whether the transform says that it adds fields and changes none."""
    return describes_call(transform, "only_adds") and getattr(transform, "only_adds", False) is True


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
    return method_of(transform, "num_targets", 2) if describes_call(transform, "num_targets") else None


def describes_call(transform: Transform, name: str) -> bool:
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
