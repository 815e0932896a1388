"""Which places of which epoch each step takes. Every answer is arithmetic, so any step is as near as the first."""

import bisect
from typing import NamedTuple

import numpy as np

from agnostic_data.errors import DataError, advise


class Cursor(NamedTuple):
    """A position in the data. Unlike a step, it does not depend on the batch size."""

    epoch: int = 0
    row: int = 0  # How many of the epoch's rows are behind it.


class StepPlaces(NamedTuple):
    """The places that one step takes from an epoch's order."""

    epoch: int
    start: int
    stop: int  # An epoch's last batch may reach this before it is full.
    size: int
    planned: int  # The step's number if none were skipped. Batch sizes and row lengths change by this number.
    gaps: tuple[tuple[int, int], ...] = ()  # The start and stop of places that it passes over, for a skip.

    @property
    def before(self) -> Cursor:
        return Cursor(self.epoch, self.start)

    @property
    def after(self) -> Cursor:
        return Cursor(self.epoch, self.stop)

    @property
    def num_rows(self) -> int:
        """How many of its rows are not filler."""
        return self.stop - self.start - (sum(stop - start for start, stop in self.gaps) if self.gaps else 0)

    def at(self, rows: np.ndarray) -> np.ndarray:
        """The places of these rows of the batch. Those from `stop` on are filler."""
        places = rows + self.start
        for start, stop in self.gaps:
            places[places >= start] += stop - start
        return places

    def row_at(self, cursor: Cursor) -> int | None:
        """The inverse of `at`: which row of the batch is the one at `cursor`. None if this step doesn't take it."""
        place = cursor.row
        if not self.before <= cursor < self.after or any(start <= place < stop for start, stop in self.gaps):
            return None
        return place - self.start - sum(stop - start for start, stop in self.gaps if stop <= place)


def check_fills_a_batch(num_rows: int, sizes: dict[int, int]) -> None:
    """Refuse an epoch of which ``last="drop"`` would leave nothing."""
    if num_rows < max(sizes.values()):
        raise DataError(
            f"There are {num_rows:,} rows, too few for a batch of {max(sizes.values()):,} with "
            f"{advise(last='drop')}. Lower batch_size, or pass {advise(last='pad')}."
        )


class _RampStage(NamedTuple):
    """From this step on, which starts at this cursor, batches have this size."""

    step: int
    size: int
    cursor: Cursor


class Ramp:
    """Turns steps into places and back, before any are skipped. A single batch size is a ramp of one stage.

    Args:
        num_rows: The rows in an epoch. None means a single endless epoch.
        sizes: Each batch size, by the step at which it starts.
        drop_last: Whether an epoch's short last batch is left out.
        origin: A step and the cursor at which it starts. Later steps follow from there.
    """

    def __init__(
        self, num_rows: int | None, sizes: dict[int, int], drop_last: bool, origin: tuple[int, Cursor] = (0, Cursor())
    ) -> None:
        self.num_rows = num_rows
        self.sizes = sizes
        self.drop_last = drop_last
        first_step, cursor = origin
        first_size = sizes[max(step for step in sizes if step <= first_step)]
        self._stages = [_RampStage(first_step, first_size, cursor)]
        for step in sorted(step for step in sizes if step > first_step):
            self._stages.append(_RampStage(step, sizes[step], self.places_of(step - 1).after))

    def for_rows(self, num_rows: int | None) -> "Ramp":
        """The same batch sizes, for epochs of another length. An epoch too short for a batch is not dropped."""
        fills_a_batch = num_rows is None or num_rows >= max(self.sizes.values())
        return Ramp(num_rows, self.sizes, self.drop_last and fills_a_batch)

    def wrapped(self, cursor: Cursor) -> Cursor:
        """The cursor, with the end of an epoch written as the start of the next."""
        return Cursor(cursor.epoch + 1) if self.num_rows and cursor.row >= self.num_rows else cursor

    def resumed(self, cursor: Cursor) -> tuple["Ramp", int]:
        """A ramp in which a step starts at `cursor`, and that step. It is this one, unless the cursor is in a step."""
        cursor = self.wrapped(cursor)
        step = self.step_at(cursor)
        if self.places_of(step).before == cursor:
            return self, step
        return Ramp(self.num_rows, self.sizes, self.drop_last, (step, cursor)), step

    def has_filler(self, epochs: int | None) -> bool:
        """Whether any of so many epochs ends in a short batch."""
        if self.num_rows is None:
            return False
        # An epoch ends like the one before it, unless a stage starts in either.
        distinct = {stage.cursor.epoch + later for stage in self._stages for later in (0, 1)}
        last_steps = (self.step_at(Cursor(epoch + 1)) - 1 for epoch in distinct if epochs is None or epoch < epochs)
        return any(last.num_rows < last.size for last in map(self.places_of, last_steps))

    def places_of(self, step: int) -> StepPlaces:
        """The places that a step takes."""
        stage = self._stages[bisect.bisect_left(self._stages, (step + 1,)) - 1]  # The last that starts by this step.
        first_step, size, (epoch, row) = stage
        planned = step
        step -= first_step
        if self.num_rows is None:
            return StepPlaces(0, row + step * size, row + (step + 1) * size, size, planned)
        # The stage may begin in the middle of an epoch. All of its later epochs are whole.
        in_first_epoch = self._steps_for(self.num_rows - row, size)
        if step >= in_first_epoch:
            whole_epochs, step = divmod(step - in_first_epoch, self._steps_for(self.num_rows, size))
            epoch += 1 + whole_epochs
            row = 0
        start = row + step * size
        return StepPlaces(epoch, start, min(start + size, self.num_rows), size, planned)

    def step_at(self, cursor: Cursor) -> int:
        """The step that takes the row at `cursor`, or the next one if none does."""
        at = bisect.bisect_right(self._stages, cursor, key=lambda stage: stage.cursor) - 1
        if at < 0:
            return self._stages[0].step
        step, size, (epoch, row) = self._stages[at]
        if cursor.epoch > epoch and self.num_rows is not None:
            whole_epochs = cursor.epoch - epoch - 1
            step += self._steps_for(self.num_rows - row, size)
            step += whole_epochs * self._steps_for(self.num_rows, size)
            row = 0
        return step + (cursor.row - row) // size

    def _steps_for(self, num_rows: int, size: int) -> int:
        return num_rows // size if self.drop_last else (num_rows + size - 1) // size
