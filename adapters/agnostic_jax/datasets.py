"""The Grain dataset."""

from typing import Any

import grain
import jax

from agnostic_data.batching.batches import Batches, check_batches
from agnostic_data.batching.iterator import BatchIterator
from agnostic_jax.placement import Placement, placement_for


def dataset(
    batches: Batches, sharding: jax.sharding.Sharding | None = None, *, pmap: bool = False
) -> grain.IterDataset:
    """Each batch as global arrays. A process builds only the rows that its devices hold, ahead of time.

    `sharding` describes ``[rows, length]``; with `accumulate`, the micro-batch axis is not split. Without one, a
    single process uses its default device, and several share out the rows. With `pmap`, batches are numpy arrays
    with a leading axis for this process's devices. The iterator has `get_state`, `set_state` and `close`.

    >>> import agnostic_data as ad
    >>> rows = ad.blocks(ad.Corpus.from_tokens([[1, 2, 3]]), 2)
    >>> list(dataset(ad.Batches(rows, 1, format="xy")))
    [(Array([[1, 2]], dtype=int32), Array([[2, 3]], dtype=int32))]
    """
    check_batches(batches)
    return _Dataset(placement_for(batches, sharding, pmap))


class _Dataset(grain.IterDataset):
    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement

    def __iter__(self) -> "_Iterator":
        return _Iterator(self._placement)

    def __str__(self) -> str:
        return f"agnostic_jax.dataset({self._placement.local})"


class _Iterator(grain.DatasetIterator):
    def __init__(self, placement: Placement) -> None:
        super().__init__()
        local = placement.local
        self._batches = BatchIterator(local._builder, local._schedule, local._epochs, placement.deliver)

    def __next__(self) -> Any:
        self._assert_not_closed()
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        return self._batches.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._batches.set_state(state)

    def close(self) -> None:
        self._batches.close()
        super().close()

    def __str__(self) -> str:
        return "agnostic_jax.DatasetIterator"
