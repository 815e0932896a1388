"""From a step to its documents, and from a document to its steps, without reading any tokens."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agnostic_data.batches.pipeline import Pipeline
from agnostic_data.errors import DataError, advise, check_int, counted, excerpt, listing, suggest
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import Plan
from agnostic_data.order.ramp import Cursor, StepPlaces
from agnostic_data.order.source import Source
from agnostic_data.store.documents import Origin


class Trace(NamedTuple):
    """Columns `start` to `stop` of a row hold a stretch of one document, from its token number `first_token`."""

    row: int
    start: int
    stop: int
    source: str | None  # Its name in the mixture, if there is one.
    document: int
    first_token: int
    origin: Origin


def traces_of(pipeline: Pipeline, step: StepPlaces, max_rows: int | None = None) -> list[Trace]:
    """A trace for each piece in the shard's rows of a step, or in the first `max_rows`, in reading order."""
    pipeline.rows.check_reach(step.after)
    reader = pipeline.reader([step], [pipeline.own_places(step)])
    length, rows_per_place = pipeline.lengths.at(step.planned), pipeline.lengths.rows_per_place(step.planned)
    names = pipeline.mixture.names if pipeline.mixture else [""]
    by_cell = {}
    for source, (contents, sequences) in zip(reader.source_numbers, reader.sources, strict=True):
        name = names[source] or None
        own, starts, stops = contents.piece_columns()
        margins = reader.margins[sequences[own]]  # The padding on the left of each piece's sequence.
        for short_row in range(rows_per_place):  # There is only one, unless a schedule of lengths cuts the rows.
            shifts = margins - short_row * length
            pieces = zip(
                (sequences[own] * rows_per_place + short_row).tolist(),
                np.maximum(starts + shifts, 0).tolist(),
                np.minimum(stops + shifts, length).tolist(),
                contents.pieces.documents.tolist(),
                contents.document_numbers.tolist(),
                contents.first_tokens(np.maximum(-starts - shifts, 0)).tolist(),
                contents.located[1].lengths.tolist(),
                strict=True,
            )
            for sequence, start, stop, document, number, token, num_tokens in pieces:
                row = sequence // pipeline.layout.sequences_per_row
                if stop > start and (max_rows is None or row < max_rows):
                    origin = contents.plan.documents.origin_of(document, min(token, num_tokens - 1))
                    by_cell[sequence, start] = Trace(row, start, stop, name, number, token, origin)
    return [by_cell[cell] for cell in sorted(by_cell)]


def steps_of_each(
    pipeline: Pipeline,
    documents: Sequence[int],
    epoch: int = 0,
    source: str | None = None,
    tokens: Sequence[tuple[int, int]] | None = None,
) -> list[list[int]]:
    """`Batches.steps_of` for many documents at once, which may repeat.

    `tokens` has a ``(start, stop)`` range of stored tokens for each. Only a step that holds one of those counts.
    """
    schedule = pipeline.schedule
    epoch = _checked_epoch(epoch, pipeline.epochs)
    named = _named_source(pipeline, source)
    wanted = _slots(named.whole_plan("batches.steps_of"), documents, tokens)
    run_epoch, indices, places = pipeline.rows.places_with(named, epoch, wanted)
    steps: list[set[int]] = [set() for _ in documents]
    for index, place in zip(indices.tolist(), places.tolist(), strict=True):
        cursor = Cursor(run_epoch, place)
        step = schedule.step_at(cursor)
        taken = schedule.places_of(step)
        row = taken.row_at(cursor)  # None if the row is skipped, or is in a short batch that is dropped.
        if row is not None and pipeline.has_row(taken, row):
            steps[index].add(step)
    return [sorted(own) for own in steps]


def _checked_epoch(epoch: int, epochs: int | None) -> int:
    """Refuse an epoch that a run of so many doesn't have."""
    epoch = check_int("epoch", epoch, 0, sys.maxsize)
    if epochs is not None and epoch >= epochs:
        raise DataError(
            f"epoch is {epoch:,}, but these batches have {counted(epochs, 'epoch')}, counted from 0. Pass a lower "
            f"one, or raise {advise('epochs=')}."
        )
    return epoch


def _named_source(pipeline: Pipeline, source: str | None) -> Source:
    names = [one.name for one in pipeline.rows.sources]
    if pipeline.mixture is None:
        if source is not None:
            raise DataError(f"source is {excerpt(source)}, but these rows are not a mixture. Leave it out.")
    elif source is None:
        if len(names) > 1:
            raise DataError(f"Each source of a mixture numbers its own documents. Pass source=: {listing(names)}.")
    elif not isinstance(source, str) or source not in names:
        raise DataError(f"There is no source {excerpt(source)}.{suggest(source, names)} They are {listing(names)}.")
    return pipeline.rows.sources[0 if source is None else names.index(source)]


def _slots(plan: Plan, documents: Sequence[int], tokens: Sequence[tuple[int, int]] | None) -> Intervals:
    """The slots to look for. A whole document includes its BOS and EOS, and a range of its tokens does not."""
    last = plan.documents.num_documents - 1
    numbers = np.array([check_int("document", document, 0, last) for document in documents], np.int64)
    if tokens is None or not len(numbers):
        return Intervals(numbers, np.zeros_like(numbers), np.full_like(numbers, sys.maxsize))
    starts, stops = np.array(tokens, np.int64).reshape(len(numbers), 2).T
    framed = plan.framed(numbers, plan.documents.locate(numbers)[1])
    return Intervals(numbers, *framed.slots_of(starts, stops))
