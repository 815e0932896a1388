"""The Grain dataset and its iterators."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grain
import jax
import jax.experimental

from agnostic_data import Batches, DataError
from agnostic_data.adapting import Run, batch_spec
from agnostic_jax.placement import NOT_IN_WORKERS, OnHost, Placement, placement_for

_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]  # It moved in JAX 0.8.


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


class _Deliver:
    """Places a batch as the consumer's thread would. JAX keeps what a `with` block sets for that thread alone."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.config: tuple[Any, bool] | None = None  # The default device, and whether 64-bit types are on.

    def __call__(self, batch: Any) -> Any:
        if self.config is None or self.config == _current_config():
            return self._placement.deliver(batch)
        with jax.default_device(self.config[0]), _enable_x64(self.config[1]):
            return self._placement.deliver(batch)


def _current_config() -> tuple[Any, bool]:
    config: Any = jax.config
    return config.jax_default_device, config.jax_enable_x64


class EveryStep(grain.DatasetIterator):
    """Goes through all the batches, and delivers them ahead of time."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement
        self._deliver = _Deliver(placement)
        self._run = Run(placement.local, deliver=self._deliver)
        self._is_closed = False
        self._started: tuple[Future[Any], dict[str, Any]] | None = None  # The next batch, and the state before it.

    def __next__(self) -> Any:
        self._get_ready()
        if self._started is None:
            return next(self._run)
        coming, _ = self._started
        coming.exception()  # Wait first, so that Ctrl-C loses no batch.
        self._started = None
        return coming.result()

    def start_prefetch(self) -> None:
        self._get_ready()
        if self._started is None:
            state = self._run.get_state()
            pool = ThreadPoolExecutor(1)
            self._started = pool.submit(next, self._run), state
            pool.shutdown(wait=False)

    def get_state(self) -> dict[str, Any]:
        return self._run.get_state() if self._started is None else dict(self._started[1])

    def set_state(self, state: dict[str, Any]) -> None:
        self._undo_start()
        self._run.set_state(state)

    def close(self) -> None:
        self._is_closed = True
        self._undo_start()
        self._run.close()

    def _undo_start(self) -> None:
        """Put back the batch that `start_prefetch` took."""
        if self._started is not None:
            coming, state = self._started
            coming.exception()  # Waits for the thread to let go of the run.
            self._started = None
            self._run.set_state(state)

    def _get_ready(self) -> None:
        """Compare with the other processes before the first batch, and drop what was placed under another config."""
        if self._is_closed:
            raise ValueError("This iterator is closed. Call iter(dataset) for a new one.")
        if self._deliver.config is None:
            self._placement.check_others(self._run)
        if (config := _current_config()) != self._deliver.config:
            self._undo_start()
            self._run.close()
            self._deliver.config = config

    def __str__(self) -> str:
        return "agnostic_jax.DatasetIterator"


class WorkerSteps(grain.DatasetIterator):
    """Goes through the steps of one worker of `mp_prefetch`: `first`, ``first + stride``, and so on."""

    def __init__(self, local: Batches, deliver: Callable[[Any], Any], first: int, stride: int) -> None:
        super().__init__()
        self._local = local
        self._deliver = deliver
        self._step = first
        self._stride = stride
        self._run = Run(local)
        self._num_steps = self._run.pass_length
        self._is_streamed = batch_spec(local).streamed

    def __next__(self) -> Any:
        if self._run.pass_of(self._step) > 0:
            raise StopIteration
        batch = self._deliver(self._local[self._step])
        self._step += self._stride
        return batch

    def get_state(self) -> dict[str, Any]:
        return {"step": self._step, "stride": self._stride, "batches": self._state_at(self._step)}

    def set_state(self, state: dict[str, Any]) -> None:
        # Grain's own process asks an unsliced iterator for the state of a worker that has handed out nothing.
        if state == self._local.state_at(0):
            self._step %= self._stride
            return
        run = Run(self._local)
        run.set_state(state.get("batches", state))
        if state.get("stride") != self._stride or run.get_state() != self._state_at(state["step"]):
            raise DataError(
                "A state from mp_prefetch restores only with the same batch_size and num_workers. "
                "Use those, or leave mp_prefetch out and restore batches.state_at(step)."
            )
        self._step = state["step"]

    def _state_at(self, step: int) -> dict[str, Any]:
        if self._is_streamed:  # Stand just after our last batch, since the steps up to our next may need another era.
            return self._local.state_at(max(step - self._stride + 1, 0))
        return self._local.state_at(step if self._num_steps is None else min(step, self._num_steps))

    def __str__(self) -> str:
        return "agnostic_jax.WorkerIterator"
