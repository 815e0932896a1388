"""The Grain dataset."""

from typing import Any

import grain
import jax

from agnostic_data import Batches, DataError
from agnostic_data.adapting import Run
from agnostic_jax.iterators import EveryStep, WorkerSteps
from agnostic_jax.placement import NOT_IN_WORKERS, OnHost, Placement, placement_for


def dataset(
    batches: Batches, sharding: jax.sharding.Sharding | None = None, *, pmap: bool = False
) -> grain.IterDataset:
    """Each batch as global arrays. A process builds only the rows that its devices hold, ahead of time.

    The dataset's iterator has `get_state`, `set_state`, `start_prefetch` and `close`. Each one starts at step 0.

    Args:
        batches: The global batches.
        sharding: How to split ``[rows, length]``. With `accumulate`, the axis of micro-batches is not split. By
            default a single process uses its default device, and several processes share out the rows.
        pmap: Give numpy arrays with a leading axis for this process's devices, in place of global arrays.

    >>> import agnostic_data as ad
    >>> rows = ad.blocks(ad.Corpus.from_tokens([[1, 2, 3]]), 2)
    >>> list(dataset(ad.Batches(rows, 1, format="xy")))
    [(Array([[1, 2]], dtype=int32), Array([[2, 3]], dtype=int32))]
    """
    return _Dataset(placement_for(batches, sharding, pmap))


class _Dataset(grain.experimental.WithOptionsIterDataset):
    """The batches of a placement.

    Grain has no public way for a source to state its element spec, but a map may state one, and our base class passes
    its parent's on. So the parent is a map that only states the spec, and is never iterated.
    """

    def __init__(self, placement: Placement) -> None:
        described = grain.MapDataset.range(1).to_iter_dataset().map(_StatesSpec(placement))
        super().__init__(described, grain.experimental.DatasetOptions())
        self._placement = placement
        self._worker: tuple[int, int] | None = None  # Its first step, and its stride.

    def __iter__(self) -> grain.DatasetIterator:
        if self._worker is None:
            return EveryStep(self._placement)
        return WorkerSteps(self._placement.local, self._placement.deliver, *self._worker)

    def mp_prefetch(self, options: Any = None, *args: Any, **kwargs: Any) -> grain.IterDataset:
        """Workers build numpy batches, and this process places them, since device arrays can't leave a process."""
        self._placement.check_others(Run(self._placement.local))  # Workers can't reach the other processes.
        if not self._placement.uses_devices or (options is not None and options.num_workers == 0):
            return super().mp_prefetch(options, *args, **kwargs)
        on_host = _Dataset(OnHost(self._placement.local))
        return on_host.mp_prefetch(options, *args, **kwargs).map(_Places(self._placement))

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Grain calls this on each worker's copy, to give it a share of the steps."""
        if self._placement.uses_devices:
            raise DataError(NOT_IN_WORKERS)
        if sequential_slice or sl.stop is not None:
            raise DataError("Workers take the steps in turn, which keeps their order. Leave sequential_slice out.")
        self._worker = sl.start or 0, sl.step or 1

    def __str__(self) -> str:
        return f"agnostic_jax.dataset({self._placement.local})"


class _StatesSpec:
    """A Grain map that changes nothing, and gives a placement's element spec as its own."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def __call__(self, element: Any) -> Any:
        return element

    def output_spec(self, input_spec: Any) -> Any:
        return self._placement.described(grain.experimental.ShapeDtypeStruct)


class _Places(_StatesSpec):
    """A Grain map that places the numpy batches of workers."""

    def __call__(self, element: Any) -> Any:
        return self._placement.deliver(element)
