"""Where a step's tokens came from, worked out without reading them."""

from typing import NamedTuple

import numpy as np

from agnostic_data.api.corpus import Corpus
from agnostic_data.batches.builder import Builder
from agnostic_data.inspect.report import Trace
from agnostic_data.order.ramp import StepPlaces


class Usage(NamedTuple):
    """How much of a source has been drawn. `tokens` is `rows` times the source's mean, BOS and EOS included."""

    rows: int
    tokens: int
    epochs: float


def traces_of(builder: Builder, step: StepPlaces, max_rows: int | None = None) -> list[Trace]:
    """A trace for each piece in the builder's rows of a step, or in the first `max_rows`, in reading order."""
    _, burst = builder.burst([step])
    length, rows_per_place = builder.lengths.at(step.planned), builder.lengths.rows_per_place(step.planned)
    by_cell = {}
    for source, (contents, sequences) in zip(burst.source_numbers, burst.sources, strict=True):
        layout = contents.plan
        name = builder.order.names[builder.order.numbers.index(source)] or None
        own, starts, stops = contents.piece_columns()
        margins = burst.margins[sequences[own]]  # The padding on the left of each piece's sequence.
        for short_row in range(rows_per_place):  # There is only one, unless a schedule of lengths cuts the rows.
            shifts = margins - short_row * length
            pieces = zip(
                (sequences[own] * rows_per_place + short_row).tolist(),
                np.maximum(starts + shifts, 0).tolist(),
                np.minimum(stops + shifts, length).tolist(),
                contents.pieces.documents.tolist(),
                layout.document_numbers(contents.pieces.documents).tolist(),
                contents.first_tokens(np.maximum(-starts - shifts, 0)).tolist(),
                strict=True,
            )
            for sequence, start, stop, document, number, token in pieces:
                row = sequence // layout.sequences_per_row
                if stop > start and (max_rows is None or row < max_rows):
                    origin = Corpus(layout.table).origin(document, token)
                    by_cell[sequence, start] = Trace(row, start, stop, name, number, token, origin)
    return [by_cell[cell] for cell in sorted(by_cell)]


def usage(builder: Builder, epoch: int, num_rows: int) -> dict[str, Usage]:
    """What each source has given in all the epochs before `epoch`, and in the first `num_rows` rows of that one.

    Streams are left out, since their means and their lengths are unknown.
    """
    order = builder.order
    rows_per_epoch = order.counts(order.num_rows or 0)
    rows_in_this_epoch = order.counts(num_rows)
    found = {}
    for source, (name, layout) in enumerate(zip(order.names, order.layouts, strict=True)):
        if source in order.streams:
            continue
        rows = epoch * rows_per_epoch[source] + rows_in_this_epoch[source]
        tokens_per_row = layout.stats.fill * layout.length * layout.sequences_per_row
        found[name] = Usage(rows, round(rows * tokens_per_row), rows / layout.num_rows)
    return found
