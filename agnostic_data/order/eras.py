"""Which era of a stream holds each of its rows. It is learned as the run goes on, or taken from a saved state.

An epoch takes the eras one after another. An era's *turn* is how many come before it in that epoch.
"""

import bisect
import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.hashing import random_key
from agnostic_data.layouts.layout import Layout
from agnostic_data.layouts.streamed import EraFacts, StreamRows
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.shuffle import permute
from agnostic_data.ragged import groups

ROWS_PER_ERA = 1 << 40  # A stream's row is named by one number: its era times this, plus its row within the era.


class Visit(NamedTuple):
    """The places that one era fills in one of the stream's epochs."""

    turn: int
    era: int
    start: int
    stop: int


class EraOrder:
    """The order of one stream's rows: era after era, each shuffled within itself.

    What it learns never changes a batch, so threads and processes may each learn it at their own pace.

    Args:
        rows: The stream's rows.
        name: The stream's name in its mixture, or "".
        seed: The seed of the shuffles. With None, every epoch keeps the eras and their rows in order.
        epochs: How many epochs the run is expected to take, if that is known. It only limits what is built ahead.
    """

    def __init__(self, rows: StreamRows, name: str, seed: int | None, epochs: int | None) -> None:
        self.rows = rows
        self.name = name
        self.num_eras = len(rows._stream._eras)
        self.num_rows: int | None = None  # In an epoch. None until the last era has been counted.
        self.builds_ahead = True
        self._seed = seed
        self._epochs = epochs
        self._at_least = 0  # How many rows an epoch is known to have.
        self._starts: dict[int, list[tuple[int, int]]] = {}  # By epoch: each known first row with its turn, in order.
        # These keep eras from eviction while a step may still need them. One step may call `at` twice.
        self._last_used: deque[list[Layout]] = deque(maxlen=2)
        self._last_entered: Layout | None = None

    def __getstate__(self) -> dict[str, object]:
        starts = {epoch: known.copy() for epoch, known in self._starts.copy().items()}
        return {**vars(self), "_starts": starts, "_last_used": deque(maxlen=2), "_last_entered": None}

    def era_at(self, epoch: int, turn: int) -> int:
        """The era at this turn. The first epoch takes the eras in order, and each later one shuffles them."""
        if epoch == 0 or self._seed is None:
            return turn
        return int(permute(np.array([turn]), self.num_eras, random_key(self._seed, "eras", self.name, epoch))[0])

    def reach(self, num_rows: int) -> None:
        """Count eras until an epoch is known to have so many rows, or until its length is known."""
        if self.num_rows is None and num_rows > self._at_least:
            self._find(0, num_rows - 1)

    def cursor_after(self, num_draws: int) -> Cursor:
        """Where the stream stands after so many draws. An epoch that they just finish is not yet over."""
        self.reach(num_draws)
        if self.num_rows is None or num_draws <= self.num_rows:
            return Cursor(0, num_draws)
        epoch, last_row = divmod(num_draws - 1, self.num_rows)
        return Cursor(epoch, last_row + 1)

    def visit(self, epoch: int, row: int) -> Visit:
        """The era that holds this row of an epoch. The epoch must be long enough to have it."""
        found = self._find(epoch, row)
        assert found is not None
        return found

    def standing_at(self, cursor: Cursor) -> tuple[int, int, str]:
        """For saved state: the turn that a cursor is in, that turn's first row, and the fingerprint of its era.

        A cursor between two eras is in the later one. The fingerprint is then "", since that era may not be built yet
        and saving a state must not wait for it.
        """
        epoch, row = cursor
        if not row:
            return 0, 0, ""
        # Eras with no rows share their first row with the next. The earliest is the one that every process knows.
        if turns := [turn for start, turn in self._known_starts(epoch) if start == row]:
            return turns[0], row, ""
        turn, _, start, stop = self.visit(epoch, row - 1)
        return (turn + 1, stop, "") if row == stop else (turn, start, self.facts(epoch, turn).content)

    def rest_of_era(self, cursor: Cursor) -> int:
        """How many rows can be drawn from here on before another era is needed."""
        if cursor.row == self._start_before(*cursor)[0]:
            return 0
        return self.visit(cursor.epoch, cursor.row - 1).stop - cursor.row

    def at(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """The rows at these places of one of the stream's epochs, named as `ROWS_PER_ERA` says."""
        rows = np.empty_like(places)
        used = []
        waiting = np.arange(len(places))
        while len(waiting):
            turn, era, start, stop = self.visit(epoch, int(places[waiting].min()))
            used.append(self.enter(epoch, turn))
            is_inside = places[waiting] < stop
            inside, waiting = waiting[is_inside], waiting[~is_inside]
            own = places[inside] - start
            if self._seed is not None:
                own = permute(own, stop - start, random_key(self._seed, "shuffle", self.name, epoch, era))
            rows[inside] = era * ROWS_PER_ERA + own
        self._last_used.append(used)
        return rows

    def by_era(self, rows: np.ndarray) -> Iterable[tuple[Layout, np.ndarray, np.ndarray]]:
        """For each era among these rows: its layout, the indices of its rows, and their numbers within it."""
        eras, own = np.divmod(rows, ROWS_PER_ERA)
        return [(self.rows._layout_of(era), indices, own[indices]) for era, indices in groups(eras)]

    def enter(self, epoch: int, turn: int) -> Layout:
        """The layout of the era at this turn. The era after it starts to be built."""
        layout = self.rows._layout_of(self.era_at(epoch, turn))
        if layout is not self._last_entered and not any(layout in used for used in self._last_used.copy()):
            self._last_entered = layout
            later_epochs, next_turn = divmod(turn + 1, self.num_eras)
            if self.builds_ahead and (not later_epochs or epoch + 1 != self._epochs):
                self.rows._stream._keeper.prepare(self.era_at(epoch + later_epochs, next_turn))
        return layout

    def facts(self, epoch: int, turn: int) -> EraFacts:
        """The facts of the era at this turn. It is built only if no process has counted it before."""
        era = self.era_at(epoch, turn)
        if (facts := self.rows._known_facts(era)) is not None:
            return facts
        layout = self.enter(epoch, turn)
        return EraFacts(layout.num_rows, layout.content)

    def contradicts(self, epoch: int, turn: int, start: int, num_rows: int | None) -> bool:
        """Whether our own counts disagree with a saved state on where a turn starts, or on how long an epoch is."""
        if None not in (num_rows, self.num_rows) and num_rows != self.num_rows:
            return True
        return any(one == turn and row != start for row, one in self._known_starts(epoch))

    def anchor(self, epoch: int, turn: int, start: int, num_rows: int | None = None) -> None:
        """Note the row at which a turn starts, so that later rows are found without the eras before it."""
        known = self._known_starts(epoch)
        if (start, turn) not in known:
            bisect.insort(known, (start, turn))
        self._at_least = max(self._at_least, start)
        self.num_rows = self.num_rows or num_rows

    def _known_starts(self, epoch: int) -> list[tuple[int, int]]:
        return self._starts.setdefault(epoch, [(0, 0)])

    def _start_before(self, epoch: int, row: int) -> tuple[int, int]:
        """The last known first row up to this row, and its turn."""
        known = self._known_starts(epoch).copy()  # Another thread may add to it.
        return known[bisect.bisect_right(known, (row, math.inf)) - 1]

    def _find(self, epoch: int, row: int) -> Visit | None:
        """Count eras from the nearest known start to this row. None if the epoch ends before it."""
        start, first_turn = self._start_before(epoch, row)
        for turn in range(first_turn, self.num_eras):
            stop = start + self.facts(epoch, turn).num_rows
            if turn + 1 == self.num_eras:
                self._note_end(stop)
            self.anchor(epoch, turn + 1, stop)
            if row < stop:
                return Visit(turn, self.era_at(epoch, turn), start, stop)
            self._last_entered = None  # So that an era which is passed over can be evicted.
            start = stop
        self._note_end(start)
        return None

    def _note_end(self, num_rows: int) -> None:
        owner = f"the stream {self.name!r}" if self.name else "the stream"
        if not num_rows:
            layout = self.rows._layout
            raise DataError(
                f"{self.rows._files_of(0)}: {layout.name} gives no rows from any era of {owner}. {layout.remedy()}"
            )
        if self.num_rows not in (None, num_rows):
            raise DataError(
                f"An epoch of {owner} had {self.num_rows:,} rows, and this one has {num_rows:,}, so its source has "
                "changed. Restore the source, or start this data from its beginning, without a saved state."
            )
        self.num_rows = num_rows
