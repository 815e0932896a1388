"""The iterators of the Grain dataset."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grain
import jax
import jax.experimental

from agnostic_data import Batches, DataError
from agnostic_data.adapting import Run, batch_spec
from agnostic_jax.placement import Placement

_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]  # It moved in JAX 0.8.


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
