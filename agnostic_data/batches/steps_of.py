"""Which steps hold a document. Each stage of the order is undone in turn: document to rows, to places, to steps."""

import sys
from collections.abc import Sequence

import numpy as np

from agnostic_data.batches.run import BatchesLike
from agnostic_data.errors import DataError, check_int, counted, excerpt, listing, suggest
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import Layout
from agnostic_data.order.mix import Mix
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor
from agnostic_data.streaming.stream import needs_whole_corpus


def steps_of_each(
    batches: BatchesLike,
    documents: Sequence[int],
    epoch: int = 0,
    source: str | None = None,
    tokens: Sequence[tuple[int, int]] | None = None,
) -> list[list[int]]:
    """`Batches.steps_of` for many documents at once, which may repeat.

    `tokens` has a ``(start, stop)`` range of stored tokens for each. Only a step that holds one of those counts.
    """
    builder, schedule, order = batches._builder, batches._schedule, batches._builder.order
    epoch = _checked_epoch(epoch, batches._epochs)
    number = _source_number(order, source)
    run_epoch, indices, places = order.places_with(number, epoch, _slots(order.layouts[number], documents, tokens))
    steps: list[set[int]] = [set() for _ in documents]
    for index, place in zip(indices.tolist(), places.tolist(), strict=True):
        cursor = Cursor(run_epoch, place)
        step = schedule.step_at(cursor)
        taken = schedule.places_of(step)
        row = taken.row_at(cursor)  # None if the row is skipped, or is in a short batch that is dropped.
        if row is not None and builder.has_row(taken, row):
            steps[index].add(step)
    return [sorted(own) for own in steps]


def _checked_epoch(epoch: int, epochs: int | None) -> int:
    """Refuse an epoch that a run of so many doesn't have."""
    epoch = check_int("epoch", epoch, 0, sys.maxsize)
    if epochs is not None and epoch >= epochs:
        raise DataError(
            f"epoch is {epoch:,}, but these batches have {counted(epochs, 'epoch')}, counted from 0. "
            "Pass a lower one, or raise epochs=."
        )
    return epoch


def _source_number(order: Order, source: str | None) -> int:
    names = order.names
    if not isinstance(order.rows, Mix):
        if source is not None:
            raise DataError(f"source is {excerpt(source)}, but these rows are not a mixture. Leave it out.")
    elif source is None:
        if len(names) > 1:
            raise DataError(f"Each source of a mixture numbers its own documents. Pass source=: {listing(names)}.")
    elif not isinstance(source, str) or source not in names:
        raise DataError(f"There is no source {excerpt(source)}.{suggest(source, names)} They are {listing(names)}.")
    number = 0 if source is None else names.index(source)
    if number in order.streams:
        raise DataError(needs_whole_corpus("batches.steps_of"))
    return number


def _slots(layout: Layout, documents: Sequence[int], tokens: Sequence[tuple[int, int]] | None) -> Intervals:
    """The slots to look for. A whole document includes its BOS and EOS, and a range of its tokens does not."""
    last = layout.table.num_documents - 1
    numbers = np.array([check_int("document", document, 0, last) for document in documents], np.int64)
    if tokens is None or not len(numbers):
        return Intervals(numbers, np.zeros_like(numbers), np.full_like(numbers, sys.maxsize))
    starts, stops = np.array(tokens, np.int64).reshape(len(numbers), 2).T
    framed = layout.framed(numbers, layout.table.locate(numbers)[1])
    return Intervals(numbers, *framed.slots_of(starts, stops))
