"""The steps of a run: those of its ramp, without the rows that `skip` leaves out."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.order.ramp import Cursor, Ramp, StepPlaces, check_fills_a_batch
from agnostic_data.order.skips import Gap, Skips, Steps, gaps_of, rows_of
from agnostic_data.order.source import RowSource

_START = Cursor()


class Schedule:
    """Turns steps into places, and back. Steps are counted with the skipped ones left out.

    It asks its rows how far they reach. Until they are seen to end, it counts as if they were endless. The steps within
    the first epoch are the same either way, so it doesn't matter when the end is learned.

    Args:
        rows: What the steps are taken from.
        ramp: The steps before any skipping, for what was known of the rows' length when it was made.
        skips: The rows to leave out, as `ramp` counts them.
        origin: A step and the cursor at which it starts. Later steps follow from there.
        loaded: The cursor of the state from which `skips` got their rows, if there was one.
    """

    def __init__(
        self,
        rows: RowSource,
        ramp: Ramp,
        skips: Skips,
        origin: tuple[int, Cursor] = (0, _START),
        loaded: Cursor = _START,
    ) -> None:
        self.rows = rows
        self.ramp = ramp
        self.skips = skips
        self.sizes = ramp.sizes
        self.earliest_step = origin[0]  # It knows nothing of the steps before its origin.
        self._origin = origin
        self._loaded = loaded
        self._route = _Route(ramp, skips, origin)
        self._lacks_end = rows.open_ended and ramp.num_rows is None
        self._with_end: Schedule | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self.rows, self.ramp, self.skips, self._origin, self._loaded)

    def places_of(self, step: int) -> StepPlaces:
        """The places that a step takes. This waits until the rows are known to reach them."""
        places = self._route.places_of(step)
        if self._lacks_end and self.rows.reach(places.stop) is not None:
            return self._ended().places_of(step)
        return places

    def step_at(self, cursor: Cursor) -> int:
        """The step that takes the row at `cursor`, or the next one if none does."""
        return self._known_at(cursor)._route.step_at(cursor)

    def cursor_before(self, step: int) -> Cursor:
        """Where a run stands once it has taken the steps before this one."""
        return self.places_of(step - 1).after if step else _START

    def epoch_of(self, step: int) -> int:
        # A loader asks this before it has loaded its state, and must not wait for the first rows.
        return 0 if self._lacks_end and step == 0 and not self.skips else self.places_of(step).epoch

    def first_step(self, epoch: int) -> int:
        """The step that opens an epoch. It is also the number of steps in the epochs before."""
        return self.step_at(Cursor(epoch))

    def length(self, epochs: int | None, up_to: int) -> int | None:
        """The number of steps in so many epochs. None if they are endless, or no end is in sight by step `up_to`."""
        if epochs is not None and self._lacks_end and up_to > 0:
            self.places_of(up_to - 1)
        return None if epochs is None or self.rows.num_rows is None else self.first_step(epochs)

    def steps(self, first: int, epochs: int | None) -> Iterable[int]:
        """The steps from `first` to the end of so many epochs, or without end."""
        if epochs is None:
            return itertools.count(first)
        if self.rows.num_rows is None:
            return itertools.takewhile(lambda step: self.places_of(step).epoch < epochs, itertools.count(first))
        return range(first, self.first_step(epochs))

    def holes(self, end: Cursor, epoch: int) -> np.ndarray:
        """The places of an epoch that lie before `end` and that no step takes: skipped, or in a dropped batch."""
        known = self._known_at(end)
        stop = end.row if epoch == end.epoch else known.ramp.num_rows or 0
        holes = [
            (start.row * (start.epoch == epoch), min(after.row if after.epoch == epoch else stop, stop))
            for start, after in gaps_of(known.skips, known.ramp)
            if start.epoch <= epoch <= after.epoch
        ]
        if epoch < end.epoch:
            last = known.first_step(epoch + 1) - 1
            holes.append((known.places_of(last).stop if last >= known.first_step(epoch) else 0, stop))
        return np.unique(np.concatenate([np.arange(*hole) for hole in [(0, 0), *holes]]))

    def changing_epochs(self) -> set[int]:
        """The first epoch, and those in which the batch size changes or a skip starts or stops."""
        edges = itertools.chain.from_iterable(self.skips.values())
        return {*(self.ramp.places_of(step).epoch for step in self.sizes), *(cursor.epoch for cursor in edges)}

    def as_seen_from(self, cursor: Cursor) -> "Schedule":
        """The schedule whose ramp and skips belong in a state at `cursor`, however far the rows have been read."""
        return self._ended() if cursor.epoch else self

    def with_skips(self, skips: Skips, loaded: Cursor) -> "Schedule":
        """This schedule with other skips, which were worked out when a state at the cursor `loaded` was loaded."""
        return Schedule(self.rows, self.ramp, skips, loaded=loaded)

    def resumed(self, cursor: Cursor) -> tuple["Schedule", int]:
        """A schedule in which a step starts at `cursor`, and that step.

        It is this schedule, unless the cursor was saved at another batch size and falls inside one of our steps.
        """
        if cursor == _START:
            return self, 0
        self.rows.reach(cursor.row + 1)  # The cursor may be at the epoch's very end.
        route = self._known_at(cursor)._route
        wrapped = route.ramp.wrapped(cursor)
        step = route.step_at(wrapped)
        if (step and cursor == route.places_of(step - 1).after) or wrapped == route.places_of(step).before:
            return self, step
        known = self.as_seen_from(cursor)
        return Schedule(self.rows, known.ramp, known.skips, (step, cursor), self._loaded), step

    def _known_at(self, cursor: Cursor) -> "Schedule":
        return self._ended() if cursor.epoch or self.rows.num_rows is not None else self

    def _ended(self) -> "Schedule":
        """This schedule with the end of its epochs. The rows are read to there, if they have not been yet."""
        if not self._lacks_end:
            return self
        if self._with_end is None:
            num_rows = self.rows.reach(2**63)
            assert num_rows is not None
            if self.ramp.drop_last:
                check_fills_a_batch(num_rows, self.sizes)
            ramp = Ramp(num_rows, self.sizes, self.ramp.drop_last)
            skips = {steps: self._gap_with_end(steps, gap, ramp) for steps, gap in self.skips.items()}
            self._with_end = Schedule(self.rows, ramp, skips, self._origin)
        return self._with_end

    def _gap_with_end(self, steps: Steps, gap: Gap, ramp: Ramp) -> Gap:
        """A skip's rows, now that epochs end. Only one that reaches past the first epoch gets other rows."""
        if gap.stop.row <= (ramp.num_rows or 0):
            return gap
        for cursor in (_START, self._loaded):
            if gap == rows_of(steps, self.ramp, cursor):
                return rows_of(steps, ramp, cursor)
        # The skip got its rows in a run with another batch size. Dividing its rows by its steps gives that size.
        size, rest = divmod(gap.stop.row - gap.start.row, steps[1] - steps[0])
        if rest or gap.start.row != steps[0] * size:
            raise DataError(
                f"skip has {steps}, which reaches past the stream's first epoch. Its rows can't be known, since the "
                "batch sizes have changed. Restore batch_size, or take the range out."
            )
        return rows_of(steps, Ramp(None, {0: size}, ramp.drop_last).for_rows(ramp.num_rows), _START)


class _Leg(NamedTuple):
    """The steps between two gaps. They start at `step` and `cursor`, and follow `ramp` from its step `planned`.

    A bridge is a leg of its own, with one step.
    """

    step: int
    cursor: Cursor
    ramp: Ramp
    planned: int
    bridge: StepPlaces | None = None


class _Route:
    """The arithmetic of a schedule: a ramp's steps, which go around the gaps that skips leave.

    A skip from a run at another batch size may start inside one of our steps. That step is a *bridge*: it takes rows
    from both sides of the gap.
    """

    def __init__(self, ramp: Ramp, skips: Skips, origin: tuple[int, Cursor]) -> None:
        self.ramp = ramp
        self._legs: list[_Leg] = []
        step, cursor = origin
        ramp, _ = ramp.resumed(cursor)
        gaps = deque(gaps_of(skips, ramp))
        while True:
            cursor = ramp.wrapped(cursor)
            while gaps and gaps[0].start <= cursor:
                cursor = max(cursor, gaps.popleft().stop)
            ramp, planned = ramp.resumed(cursor)
            self._legs.append(_Leg(step, cursor, ramp, planned))
            if not gaps:
                break
            at_gap = ramp.step_at(gaps[0].start)
            step += at_gap - planned
            places = ramp.places_of(at_gap)
            cursor = places.before
            if cursor < gaps[0].start:
                bridge = self._bridged(places, gaps)
                if bridge.num_rows == bridge.size or not ramp.drop_last:
                    self._legs.append(_Leg(step, cursor, ramp, at_gap, bridge))
                    step += 1
                cursor, ramp = bridge.after, self.ramp
        self._first_steps = [leg.step for leg in self._legs]

    def places_of(self, step: int) -> StepPlaces:
        leg = self._legs[bisect.bisect_right(self._first_steps, step) - 1]
        return leg.bridge or leg.ramp.places_of(leg.planned + step - leg.step)

    def step_at(self, cursor: Cursor) -> int:
        num_begun = bisect.bisect_right(self._legs, cursor, key=lambda leg: leg.cursor)
        if not num_begun:
            return self._legs[0].step
        leg = self._legs[num_begun - 1]
        if leg.bridge:
            return leg.step if cursor < leg.bridge.after else leg.step + 1
        step = leg.step + leg.ramp.step_at(cursor) - leg.planned
        return step if num_begun == len(self._legs) else min(step, self._legs[num_begun].step)

    def _bridged(self, places: StepPlaces, gaps: deque[Gap]) -> StepPlaces:
        """The step, stretched over the gaps that it meets until it is full or its epoch ends."""
        epoch_end = self.ramp.num_rows
        stop = places.start + places.size
        crossed = []
        for gap in gaps:
            if gap.start >= Cursor(places.epoch, stop):
                break
            end = epoch_end if epoch_end and gap.stop.epoch > places.epoch else gap.stop.row
            crossed.append((gap.start.row, end))
            stop += end - gap.start.row
        return places._replace(stop=min(stop, epoch_end or stop), gaps=tuple(crossed))
