"""The rows of a stream, which is laid out an era at a time.

An epoch takes the eras one after another. An era's *turn* is how many come before it in that epoch. Which era holds
which row is learned as the run goes on, or taken from a saved state.
"""

import bisect
import math
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec.structs import asdict

from agnostic_data.errors import DataError, warn
from agnostic_data.hashing import random_key
from agnostic_data.layouts.layout import Layout, Plan, Stats
from agnostic_data.order.description import Anchor, State, Streamed, Summary, written
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.shuffle import permute
from agnostic_data.order.source import Edition, Selection, Shuffle, Source
from agnostic_data.store.documents import Documents
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.origins import Skipped

_COUNTS = [name for name in Stats.__struct_fields__ if name.startswith(("tokens", "documents"))]
_FACTS_VERSION = 2  # Raise it if a layout comes to give another number of rows, since each era's is cached.
_DAMAGED = "The state's streams are missing or damaged. Pass the state as it was saved."
_START_AGAIN = "Restore the source, or start this data from its beginning, without the state."


class Eras(Protocol):
    """A stream's documents, in sets that can each be had without the others."""

    @property
    def info(self) -> CorpusInfo: ...

    def __len__(self) -> int: ...

    def get(self, number: int) -> Documents:
        """Wait for an era. It is not evicted for as long as anything refers to its documents."""

    def prepare(self, number: int) -> None:
        """Start on an era in the background."""

    def remember(self, number: int, key: str, facts: dict[str, Any]) -> None:
        """Keep a little JSON about an era, which outlasts the era's eviction."""

    def recall(self, number: int, key: str) -> dict[str, Any] | None:
        """What `remember` was given, by any process."""

    def files(self, number: int) -> list[str]:
        """The labels of the files that an era reads."""

    def skipped(self) -> list[Skipped]:
        """The bad records of the eras that have been read."""

    def describe(self) -> tuple[str, Summary, dict[str, str], str]:
        """For saved state: a hash of the files, their summary, the options, and a hash of how the files are sliced."""

    def changes(self, saved: Summary) -> str:
        """How the files differ from those that `saved` sums up. It is empty if no difference can be seen."""


class EraFacts(NamedTuple):
    """What is kept of an era after its tokens are evicted."""

    num_rows: int
    content: str  # Its plan's `content`.


class StreamPlan:
    """What a stream has in place of a `Plan`: one layout, which is planned for each era when that is needed."""

    num_rows = None

    def __init__(self, eras: Eras, layout: Layout) -> None:
        self.eras = eras
        self.layout = layout
        self._key = f"rows {_FACTS_VERSION} {layout.description} {layout.frame.auto_bos} {layout.frame.auto_eos}"
        self._facts: dict[int, EraFacts] = {}
        self._warns = layout.by_default  # Only the first era with a loss warns.
        self._in_use: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.eras, self.layout), {"_facts": self._facts.copy(), "_warns": self._warns}

    @property
    def stats(self) -> Stats:
        """Running totals over the eras that have been laid out with this cache, by any process. Each counts once."""
        kept = (self.eras.recall(era, f"stats {self._key}") for era in range(len(self.eras)))
        eras = list(filter(None, kept))
        counts = {name: sum(era[name] for era in eras) for name in _COUNTS}
        fill = sum(era["fill"] * era["num_rows"] for era in eras) / (sum(era["num_rows"] for era in eras) or 1)
        most = max((era["max_segments"] for era in eras if era["max_segments"] is not None), default=None)
        return Stats(fill, **counts, max_segments=most)

    def known_facts(self, era: int) -> EraFacts | None:
        """An era's facts, if some process has laid it out before."""
        if era not in self._facts and (kept := self.eras.recall(era, self._key)):
            self._facts[era] = EraFacts(**kept)
        return self._facts.get(era)

    def plan_of(self, era: int) -> Plan:
        """An era's plan, which keeps the era from eviction. This waits until the era is built."""
        if (plan := self._in_use.get(era)) is not None:
            return plan
        plan = self.layout.plan(self.eras.get(era))
        self._learn(era, EraFacts(plan.num_rows, plan.content))
        self.eras.remember(era, f"stats {self._key}", {**asdict(plan.stats), "num_rows": plan.num_rows})
        if self._warns and (loss := plan.describe_loss()):
            self._warns = False
            warn(f"In era {era} of the stream, {loss} rows.stats has the running totals.")
        self._in_use[era] = plan
        return plan

    def _learn(self, era: int, facts: EraFacts) -> None:
        """Keep an era's facts. It is an error if they have changed, since steps were counted from the earlier ones."""
        relied_on = self._facts.get(era, facts)
        self.eras.remember(era, self._key, facts._asdict())
        if relied_on != facts:
            raise DataError(
                f"{self.files_of(era)}: the stream's era {era} has other documents than when it was first read. "
                "Restore the source, or call ad.stream again and start without a saved state."
            )
        self._facts[era] = facts

    def files_of(self, era: int) -> str:
        return ", ".join(self.eras.files(era))


class Visit(NamedTuple):
    """The places that one era fills in one of the stream's epochs."""

    turn: int
    era: int
    start: int
    stop: int


class StreamedRows(Source):
    """Era after era, each shuffled within itself. Only one is read at a time anyway, so "local" shuffles as True does.

    What it learns never changes a batch, so threads and processes may each learn it at their own pace. `epochs` is how
    many the run will take, if that is known. It only limits what is built ahead.
    """

    open_ended = True
    num_eras: int

    def __init__(self, stream: StreamPlan, name: str, seed: int, shuffle: Shuffle, epochs: int | None) -> None:
        super().__init__(name, stream.layout, seed, shuffle)
        self.stream = stream
        self.num_eras = len(stream.eras)
        self._num_rows: int | None = None
        self._epochs = epochs
        self._at_least = 0  # How many rows an epoch is known to have.
        self._starts: dict[int, list[tuple[int, int]]] = {}  # By epoch: each known first row with its turn, in order.
        # These keep eras from eviction while a step may still need them. One step may call `take` twice.
        self._last_used: deque[list[Plan]] = deque(maxlen=2)
        self._last_entered: Plan | None = None

    def __getstate__(self) -> dict[str, object]:
        starts = {epoch: known.copy() for epoch, known in self._starts.copy().items()}
        return {**vars(self), "_starts": starts, "_last_used": deque(maxlen=2), "_last_entered": None}

    @property
    def num_rows(self) -> int | None:
        return self._num_rows

    def reach(self, num_rows: int) -> int | None:
        if self._num_rows is None and num_rows > self._at_least:
            self._find(0, num_rows - 1)
        return self._num_rows

    def take(self, epoch: int, places: np.ndarray) -> Selection:
        edition_of, rows = np.empty_like(places), np.empty_like(places)
        editions: list[Edition] = []
        used = []
        waiting = np.arange(len(places))
        while len(waiting):
            turn, era, start, stop = self._visit(epoch, int(places[waiting].min()))
            used.append(self._enter(epoch, turn))
            is_inside = places[waiting] < stop
            inside, waiting = waiting[is_inside], waiting[~is_inside]
            own = places[inside] - start
            if self.shuffle is not False:
                own = permute(own, stop - start, random_key(self.seed, "shuffle", self.name, epoch, era))
            edition_of[inside], rows[inside] = len(editions), own
            editions.append(self._edition(used[-1], epoch, era))
        self._last_used.append(used)
        return Selection(editions, edition_of, rows)

    def ready_until(self, cursor: Cursor) -> int:
        """The end of the era that the row before `cursor` is in."""
        if (num_rows := self.reach(cursor.row)) is not None and cursor.row >= num_rows:
            return num_rows
        if cursor.row == self._start_before(*cursor)[0]:
            return cursor.row
        return self._visit(cursor.epoch, cursor.row - 1).stop

    def first_edition(self) -> Edition:
        for era in range(self.num_eras):
            if (plan := self.stream.plan_of(era)).documents.num_documents:
                return self._edition(plan, 0, era)
        raise DataError(f"{self.stream.files_of(0)}: the stream has no documents. Check its source, filters and map.")

    def era_at(self, epoch: int, turn: int) -> int:
        """The era at this turn. The first epoch takes the eras in order, and each later one shuffles them."""
        if epoch == 0 or self.shuffle is False:
            return turn
        return int(permute(np.array([turn]), self.num_eras, random_key(self.seed, "eras", self.name, epoch))[0])

    def entry(self, layout: int) -> Streamed:
        fingerprint, files, options, slices = self.stream.eras.describe()
        return Streamed(self.name, layout, fingerprint, files, written(options), slices)

    def save(self, state: State, cursor: Cursor) -> None:
        """Note the era that the stream is in, so that no earlier one is needed to go on."""
        if entry := state.stream(self.name):
            turn, first_row, content = self._standing_at(cursor)
            era = self.era_at(cursor.epoch, turn) if turn < self.num_eras else None
            entry.anchor = Anchor(cursor.epoch, turn, era, first_row, content, self._num_rows if cursor.epoch else None)

    def check_files(self, state: State) -> None:
        if (entry := state.stream(self.name)) and entry.fingerprint != self.stream.eras.describe()[0]:
            refuse_changes(self.name, self.stream.eras.changes(entry.files))

    def check_state(self, state: State, advice: Mapping[str, str]) -> None:
        """The era must hold what it held when the state was saved, and our own counts must agree with the state's."""
        if (entry := state.stream(self.name)) is None:
            return
        if (anchor := entry.anchor) is None:
            raise DataError(_DAMAGED)
        epoch, turn = anchor.epoch, anchor.turn
        era = self.era_at(epoch, turn) if turn < self.num_eras else None
        if era != anchor.era or turn > self.num_eras or bool(epoch) != bool(anchor.epoch_rows):
            raise DataError(_DAMAGED)
        remedy = _START_AGAIN + advice.get(self.name, "")
        if era is not None and anchor.content and self._enter(epoch, turn).content != anchor.content:
            raise DataError(
                f"{self.stream.files_of(era)}: the stream's era {era} has other documents than when this state was "
                f"saved. {remedy}"
            )
        has_other_length = len({anchor.epoch_rows, self._num_rows} - {None}) > 1
        if has_other_length or any(one == turn and row != anchor.first_row for row, one in self._known_starts(epoch)):
            raise DataError(f"The eras before this state had other rows when it was saved. {remedy}")

    def restore(self, state: State) -> None:
        if (entry := state.stream(self.name)) and (anchor := entry.anchor):
            self._note_start(anchor.epoch, anchor.turn, anchor.first_row)
            self._num_rows = self._num_rows or anchor.epoch_rows
            self.num_restores += 1

    def _visit(self, epoch: int, row: int) -> Visit:
        """The era that holds this row of an epoch. The epoch must be long enough to have it."""
        found = self._find(epoch, row)
        assert found is not None
        return found

    def _standing_at(self, cursor: Cursor) -> tuple[int, int, str]:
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
        turn, _, start, stop = self._visit(epoch, row - 1)
        return (turn + 1, stop, "") if row == stop else (turn, start, self._facts(epoch, turn).content)

    def _enter(self, epoch: int, turn: int) -> Plan:
        """The plan of the era at this turn. The era after it starts to be built."""
        plan = self.stream.plan_of(self.era_at(epoch, turn))
        if plan is not self._last_entered and not any(plan in used for used in self._last_used.copy()):
            self._last_entered = plan
            later_epochs, next_turn = divmod(turn + 1, self.num_eras)
            if self.builds_ahead and (not later_epochs or epoch + 1 != self._epochs):
                self.stream.eras.prepare(self.era_at(epoch + later_epochs, next_turn))
        return plan

    def _facts(self, epoch: int, turn: int) -> EraFacts:
        """The facts of the era at this turn. It is built only if no process has counted it before."""
        era = self.era_at(epoch, turn)
        if (facts := self.stream.known_facts(era)) is not None:
            return facts
        plan = self._enter(epoch, turn)
        return EraFacts(plan.num_rows, plan.content)

    def _note_start(self, epoch: int, turn: int, start: int) -> None:
        """Note the row at which a turn starts, so that later rows are found without the eras before it."""
        known = self._known_starts(epoch)
        if (start, turn) not in known:
            bisect.insort(known, (start, turn))
        self._at_least = max(self._at_least, start)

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
            stop = start + self._facts(epoch, turn).num_rows
            if turn + 1 == self.num_eras:
                self._note_end(stop)
            self._note_start(epoch, turn + 1, stop)
            if row < stop:
                return Visit(turn, self.era_at(epoch, turn), start, stop)
            self._last_entered = None  # So that an era which is passed over can be evicted.
            start = stop
        self._note_end(start)
        return None

    def _note_end(self, num_rows: int) -> None:
        owner = f"the stream {self.name!r}" if self.name else "the stream"
        if not num_rows:
            layout = self.layout
            raise DataError(
                f"{self.stream.files_of(0)}: {layout.name} gives no rows from any era of {owner}. {layout.remedy()}"
            )
        if self._num_rows not in (None, num_rows):
            raise DataError(
                f"An epoch of {owner} had {self._num_rows:,} rows, and this one has {num_rows:,}, so its source has "
                "changed. Restore the source, or start this data from its beginning, without a saved state."
            )
        self._num_rows = num_rows


def refuse_changes(name: str, changes: str) -> None:
    """Refuse a state if `Eras.changes` has found any in the source of this name."""
    if changes:
        source = f"The source {name!r}" if name else "The source"
        raise DataError(f"{source} has changed since this state was saved: {changes}. {_START_AGAIN}")
