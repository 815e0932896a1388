"""Iteration that can be saved and restored."""

from collections.abc import Callable, Generator, Mapping
from typing import Any

from agnostic_data.batching.builder import Builder
from agnostic_data.batching.prefetch import prefetched
from agnostic_data.batching.progress import Progress
from agnostic_data.batching.schedule import Cursor, Schedule
from agnostic_data.errors import DataError


class BatchIterator:
    """What ``iter(batches)`` returns."""

    def __init__(
        self, builder: Builder, schedule: Schedule, epochs: int | None, deliver: Callable[[Any], Any] | None = None
    ) -> None:
        """With `deliver`, which moves a batch to its devices, batches are prefetched."""
        self._builder, self._epochs, self._deliver = builder, epochs, deliver
        self._progress = Progress(builder.order, schedule)
        self._coming: Generator[Any] | None = None

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        if self._coming is None:
            built, deliver = self._builder.batches(self._progress.spans(self._epochs)), self._deliver
            self._coming = built if deliver is None else prefetched(deliver(batch) for batch in built)
        try:
            batch = next(self._coming)
        except BaseException:  # A generator that has raised is finished, and the next call would look like the end.
            self.close()
            raise
        self._progress.step += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        """A small JSON object that counts the batches handed out so far."""
        return self._progress.state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from a state saved in any framework, at any world size and batch size."""
        cursor = self._progress.checked_cursor(state)
        if self._epochs is not None and cursor > Cursor(self._epochs):
            raise DataError(f"This state is in epoch {cursor.epoch}, from 0, but epochs is {self._epochs}. Raise it.")
        self.close()
        self._progress.seek(cursor)

    def close(self) -> None:
        """Let go of whatever was built ahead."""
        coming, self._coming = self._coming, None
        if coming is not None:
            coming.close()
