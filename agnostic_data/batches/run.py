"""Where a run stands: which batch comes next, how to save that, and which pass it is in."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from agnostic_data import forks
from agnostic_data.batches.pipeline import Pipeline, Server
from agnostic_data.batches.prefetch import prefetched
from agnostic_data.batches.state import Upgrade, restored, state_of
from agnostic_data.errors import DataError, check_index, check_int
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.schedule import Schedule


class PipelineRun:
    """A pipeline and a position in it. Users hold it as `adapting.Run`, whose docstring explains passes.

    Args:
        pipeline: What builds the batches.
        upgrade: Turns a state of version 1 into one of the present version.
        deliver: What `next` applies to each batch, on a thread.
    """

    def __init__(self, pipeline: Pipeline, upgrade: Upgrade, deliver: Callable[[Any], Any] | None = None) -> None:
        self._upgrade = upgrade
        self._deliver = deliver
        self._epochs = pipeline.epochs
        self._given = pipeline
        self._server = Server(pipeline)  # Its pipeline has the run's own shard and schedule.
        self._shard: tuple[int, int] | None = None
        # A run has three schedules, which are the same unless it loads a state that was saved at another batch size.
        # `_given` has that of the batches. `_unshifted` skips the rows that the saved run skipped. And if the state
        # lies inside one of our steps, `_schedule` is a copy of that whose steps start at the state's row.
        self._unshifted = pipeline.schedule
        self._move_to(Cursor())
        self._left_open = False  # Whether the last `take_pass` has not run to its end.
        self._pass_is_chosen = False  # Whether `set_pass` was called since a pass last began.
        self._coming: Generator[Any] | None = None  # What `next` draws from.
        self._generation = forks.generation()  # A fork's child has another, and must make `_coming` anew.

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position, and none of the work in progress."""
        return {**vars(self), "_coming": None}

    def __iter__(self) -> "PipelineRun":
        return self

    def __next__(self) -> Any:
        if self._coming is None or self._generation != forks.generation():
            self._generation = forks.generation()
            self._coming = self._pipeline.serve(self._step, self._epochs)
            if (deliver := self._deliver) is not None:
                self._coming = prefetched(deliver(batch) for batch in self._coming)
        try:
            batch = next(self._coming)
        except BaseException:  # A generator that has raised is finished, and the next call would look like the end.
            self.close()
            raise
        self._step += 1
        return batch

    def close(self) -> None:
        """Drop the batches that were built ahead for `next`, and end their thread. The position stays."""
        coming = self._coming
        self._coming = None
        if coming is not None:
            coming.close()

    def seek(self, step: int) -> None:
        """Go to a step, as if all the batches before it had been handed out.

        Args:
            step: The step to take next, from 0 to ``len(batches)``.
        """
        step = check_int("step", step, 0, self._given.schedule.length(self._epochs, check_index("step", step)))
        self.close()
        self._unshifted = self._given.schedule
        self._follow(self._unshifted)
        self._step = self._start_step = step
        self._start_cursor = self._schedule.cursor_before(step)

    def get_state(self) -> dict[str, Any]:
        """A small JSON object that counts the batches handed out so far. It is the same for every shard."""
        cursor = self._schedule.cursor_before(self._step) if self._has_moved else self._start_cursor
        return state_of(self._schedule, cursor)

    def set_state(self, state: Mapping[str, Any], *, any_pass: bool = False) -> None:
        """Go on from a state saved in any framework, at any world size and batch size.

        Args:
            state: What `get_state` returned.
            any_pass: Also accept a state that lies beyond the batches' `epochs`, for `take_pass` to go on from.
        """
        cursor, schedule = restored(self._given.schedule, state, self._upgrade)
        if not any_pass and self._epochs is not None and cursor > Cursor(self._epochs):
            raise DataError(f"This state is in epoch {cursor.epoch}, from 0, but epochs is {self._epochs}. Raise it.")
        self.close()
        self._unshifted = schedule
        self._move_to(cursor)

    def set_shard(self, index: int, count: int) -> None:
        """Build ``batches.shard(index, count)`` from now on, for a loader that learns its rank late.

        Args:
            index: Which share of each batch's rows to build, from 0.
            count: How many equal shares there are.
        """
        if self._shard != (index, count):
            self._server = Server(replace(self._given.shard(index, count), schedule=self._schedule))
            self._shard = (index, count)
            self.close()

    def num_targets(self) -> int:
        """The divisor of the loss for the batch that was handed out last. See `Batches.num_targets`."""
        return self._server.num_targets(self._last_step("num_targets"))

    def num_real_rows(self) -> int:
        """How many rows are not filler in the batch that was handed out last, on all ranks together.

        Filler comes last, once the ranks' rows are joined in order.
        """
        places = self._schedule.places_of(self._last_step("num_real_rows"))
        return places.num_rows * self._pipeline.lengths.rows_per_place(places.planned)

    @property
    def pass_length(self) -> int | None:
        """The number of steps in the whole current pass, even after a resume. None if it is endless or a stream's."""
        if self._epochs is None or self._pipeline.rows.open_ended:
            return None
        first_epoch = self.pass_of(self._step) * self._epochs
        return self._unshifted.first_step(first_epoch + self._epochs) - self._unshifted.first_step(first_epoch)

    @property
    def next_step(self) -> int:
        """The step that comes next. Steps are counted across passes."""
        return self._step

    def pass_of(self, step: int) -> int:
        """The pass that a step is in, from 0. For a stream, this may wait for the step's era.

        Args:
            step: A step, counted across passes.
        """
        return self._schedule.epoch_of(step) // self._epochs if self._epochs else 0

    def set_pass(self, number: int) -> None:
        """Go to the start of a pass. A run that is already within that pass keeps its position.

        Args:
            number: The pass, from 0.
        """
        number = check_int("number", number, 0)
        self._pass_is_chosen = True
        if self._epochs is not None and number != self.pass_of(self._step):
            self.close()
            self._move_to(Cursor(number * self._epochs))

    def begin_pass(self) -> Iterable[int]:
        """Get ready for a pass, and return its steps. `take_pass` does this itself; call it to feed `batch_at`.

        A shuffled pass that was left unfinished gives way to the next. A stream's, or an endless one, goes on instead.
        A pass starts again, from the loaded state if that lies within it, if it is not shuffled, if only one batch was
        drawn from it, or if `set_pass` chose it.
        """
        self.close()
        if self._epochs is None:
            return self._schedule.steps(self._step, None)
        if self._has_moved:
            self._move_to(self._next_start(self._epochs))
        self._pass_is_chosen = False
        return self._schedule.steps(self._step, (self.pass_of(self._step) + 1) * self._epochs)

    def take_pass(self, pipeline: Callable[[Iterator[Any]], Generator[Any]] = prefetched) -> Generator[Any]:
        """Yield the batches of one pass, and count each as it is handed out. The pass begins with the first `next`.

        Args:
            pipeline: A function from the pass's numpy batches to a generator of what to yield, one item for each.
                It may read ahead. It may also leave them unread, and get the same steps from workers.
                After a fork, the child calls it again with the batches that are left.

        >>> import agnostic_data as ad
        >>> run = iter(ad.Batches(ad.pad(ad.Corpus.from_tokens([[1], [2], [3]]), 2), 2))
        >>> [len(list(run.take_pass())) for _ in range(3)], run.next_step, run.pass_of(5)
        ([2, 2, 2], 6, 2)
        """
        self.begin_pass()
        epochs = self._epochs and (self.pass_of(self._step) + 1) * self._epochs
        schedule = self._schedule
        serve = self._pipeline.serve
        step = self._step
        generation = None
        self._left_open = True
        while generation != forks.generation():  # A fork's child comes round again, for the rest of the pass.
            generation = forks.generation()
            with contextlib.closing(pipeline(serve(step, epochs))) as coming:
                for batch in coming:
                    step += 1
                    # Set both, so that the position describes this batch even if the run was moved in the meantime.
                    self._follow(schedule)
                    self._step = step
                    yield batch
                    if generation != forks.generation():
                        break
        self._left_open = False

    def batch_at(self, step: int) -> Any:
        """Build the numpy batch of any step, and leave the position alone. Steps asked for in order share their work.

        Args:
            step: A step, counted across passes. After a state from another batch size, the steps before that
                state may not exist.
        """
        return self._server.batch(check_int("step", step, self._schedule.earliest_step))

    @property
    def worker_key(self) -> object:
        """A value to compare with ``==``. When it changes, workers that call `batch_at` need a new copy of the run.

        It changes with the shard, with a state that was saved at another batch size, and with any state of a stream.
        """
        pipeline = self._pipeline
        return (
            pipeline.shards,
            pipeline.filler,
            pipeline.schedule,
            sum(one.num_restores for one in pipeline.rows.sources),
        )

    @property
    def _pipeline(self) -> Pipeline:
        return self._server.pipeline

    @property
    def _schedule(self) -> Schedule:
        return self._server.pipeline.schedule

    @property
    def _has_moved(self) -> bool:
        """Whether a batch was handed out since the position was last set."""
        return self._step != self._start_step

    def _last_step(self, asked_for: str) -> int:
        if not self._has_moved:
            raise DataError(f"{asked_for} describes the last batch, and none has been drawn yet. Call it in the loop.")
        return self._step - 1

    def _move_to(self, cursor: Cursor) -> None:
        schedule, self._step = self._unshifted.resumed(cursor)
        self._follow(schedule)
        self._start_step = self._step
        self._start_cursor = cursor

    def _next_start(self, epochs: int) -> Cursor:
        """Where a pass begins, now that batches have been drawn."""
        if self._left_open and self._step == self._start_step + 1 and not self._pass_is_chosen:
            return self._start_cursor  # A look at one batch uses up nothing.
        number, pipeline = self.pass_of(self._step), self._pipeline
        if number != self.pass_of(self._start_step):
            return Cursor(number * epochs)
        if self._pass_is_chosen or pipeline.shuffle is False:
            return self._start_cursor
        # To find a stream's next pass, all the rest of this one would have to be tokenized.
        return self._schedule.cursor_before(self._step) if pipeline.rows.open_ended else Cursor((number + 1) * epochs)

    def _follow(self, schedule: Schedule) -> None:
        if schedule is not self._schedule:
            self._server = Server(replace(self._pipeline, schedule=schedule))
