"""How much of each source a run has taken by some position, and what it has not. No token is read."""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agnostic_data.corpus.concat import join
from agnostic_data.corpus.views import Stretches
from agnostic_data.layouts.layout import Contents, Plan
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.schedule import Schedule
from agnostic_data.order.source import RowSource, Taken
from agnostic_data.ragged import offsets_of
from agnostic_data.store.documents import Documents

_SLOTS_AT_ONCE = 1 << 26


class Usage(NamedTuple):
    """How much of a source has been drawn. `tokens` is `rows` times the source's mean, BOS and EOS included."""

    rows: int
    tokens: int
    epochs: float

    @classmethod
    def of(cls, plan: Plan, num_rows: int) -> "Usage":
        return cls(num_rows, round(num_rows * plan.tokens_per_row), num_rows / plan.num_rows)


def _taken(schedule: Schedule, cursor: Cursor) -> tuple[RowSource, Taken]:
    return schedule.rows.unpooled(Taken(cursor, functools.cache(functools.partial(schedule.holes, cursor))))


def usage(schedule: Schedule, cursor: Cursor) -> dict[str, Usage]:
    """What each source has given before `cursor`. Streams are left out, since their means and lengths are unknown."""
    rows, (end, holes) = _taken(schedule, cursor)
    counts = {source.name: 0 for source in rows.sources}
    # An epoch takes the same rows from each source as the one before it, unless the schedule changes in either.
    changes = {epoch + later for epoch in schedule.changing_epochs() for later in (0, 1)}
    epochs = sorted({end.epoch, end.epoch + 1, *(epoch for epoch in changes if epoch < end.epoch)})
    for epoch, next_epoch in itertools.pairwise(epochs):
        for name, count in zip(counts, rows.counts(end.row if epoch == end.epoch else rows.num_rows or 0), strict=True):
            counts[name] += count * (next_epoch - epoch)
        for edition, indices, _ in rows.take(epoch, holes(epoch)).groups():
            counts[edition.source.name] -= len(indices) * (next_epoch - epoch)
    return {source.name: Usage.of(source.plan, counts[source.name]) for source in rows.sources if source.plan}


def unseen(schedule: Schedule, cursor: Cursor, epochs: Mapping[str, int]) -> dict[str, Documents]:
    """For each source, what the steps before `cursor` have not held in its current epoch, or in its first `epochs`."""
    rows, taken = _taken(schedule, cursor)
    found = {}
    for source, last, places_in in rows.by_source(taken):
        views = []
        for epoch in range(epochs[source.name]) if source.name in epochs else [last]:
            selection = source.take(min(epoch, last), places_in(epoch) if epoch <= last else np.arange(0))
            views.append(_outside(selection.editions[0].plan, np.sort(selection.rows)))
        found[source.name] = join([view for view in views if view.num_documents] or views[:1])
    return found


def _outside(plan: Plan, rows: np.ndarray) -> Documents:
    """The stretches of the plan's documents that have no column in these rows."""
    documents, layout = plan.documents, plan.layout
    lengths = documents.lengths(0, documents.num_documents)
    firsts = offsets_of(lengths + 1)  # The place after each document counts as seen, which keeps documents apart.
    starts, stops = [np.append(firsts[1:] - 1, -1)], [np.append(firsts[1:], 0)]
    is_begun = np.zeros(len(lengths), bool)
    for some in np.array_split(rows, len(rows) * layout.length // _SLOTS_AT_ONCE + 1):
        contents = Contents(plan, layout.sequences_of(some))
        _, first_columns, stop_columns = contents.piece_columns()
        _, numbers, slots, _ = contents.pieces
        framed = plan.framed(numbers, lengths[numbers])
        tokens, counts, _ = framed.runs(slice(None), slots, slots + stop_columns - first_columns)
        places = (firsts[numbers].repeat(1 + (framed.seam is not None)) + tokens)[counts > 0]
        starts.append(places)
        stops.append(places + counts[counts > 0])
        is_begun[numbers] = True
    if layout.info.corpus_type.kind != "text" and not layout.continues:  # What was cut from these is of no use alone.
        owners = np.flatnonzero(~is_begun)
        return Stretches(documents, owners, np.zeros_like(owners), lengths[owners])
    # Intervals cover the same places, however their starts and stops are paired.
    gap_starts, gap_stops = np.sort(np.concatenate(stops))[:-1], np.sort(np.concatenate(starts))[1:]
    is_gap = gap_stops > gap_starts
    gap_starts, gap_stops = gap_starts[is_gap], gap_stops[is_gap]
    owners = firsts.searchsorted(gap_starts, "right") - 1
    return Stretches(documents, owners, gap_starts - firsts[owners], gap_stops - gap_starts)
