"""What an inspector needs to know about `Batches` that their public methods don't tell."""

from typing import Literal, NamedTuple, Protocol

import numpy as np

from agnostic_data.api.corpus import Corpus
from agnostic_data.batches.run import BatchesLike
from agnostic_data.batches.tracing import Trace, Usage, traces_of, usage
from agnostic_data.formats.masks import Kind
from agnostic_data.inspect.report import Seen
from agnostic_data.inspect.seen import seen
from agnostic_data.tokenizers.tokenizer import Special, Tokenizer


class Inspectable(BatchesLike, Protocol):
    """What the inspector reads from `Batches`. That class has `show`, so this module can't import it."""

    _length: int | None

    def _checked_step(self, step: int) -> int: ...


class Source(NamedTuple):
    """One set of rows that batches draw from. Outside a mixture its name is empty.

    For a stream, the figures are those of one era. They are None if the step in question takes none of its rows.
    """

    name: str
    corpus: Corpus | None
    num_rows: int | None
    fill: float | None
    drawn: Usage | None  # None for a stream.
    era: int | None = None
    num_eras: int | None = None


class StepContents(NamedTuple):
    """What a shard's step holds after its transforms, and before its format."""

    epoch: int
    sides: list[Seen]  # One, or two for padded preferences.
    num_rows: int
    num_filler_rows: int
    traces: list[Trace]


def sources_of(batches: Inspectable, step: int) -> list[Source]:
    """Each source as it stands once this step is taken."""
    builder, order = batches._builder, batches._builder.order
    drawn = usage(builder, *batches._schedule.cursor_before(step + 1))
    layouts = {number: layout for number, layout in enumerate(order.layouts) if number not in order.streams}
    if order.streams:
        _, burst = builder.burst([batches._schedule.places_of(step)])
        layouts |= zip(
            map(builder.order.numbers.index, burst.source_numbers),
            (contents.plan for contents, _ in burst.sources),
            strict=True,
        )
    sources = []
    for number, name in enumerate(order.names):
        num_eras = order.streams[number].num_eras if number in order.streams else None
        if (layout := layouts.get(number)) is None:
            sources.append(Source(name, None, None, None, None, None, num_eras))
        else:
            figures = (Corpus(layout.table), layout.num_rows, layout.stats.fill, drawn.get(name))
            sources.append(Source(name, *figures, layout.era if num_eras else None, num_eras))
    return sources


def build_nothing_ahead(batches: Inspectable) -> None:
    """Keep the batches' streams from building an era before a step needs it."""
    for eras in batches._builder.order.streams.values():
        eras.builds_ahead = False


def special_of(batches: Inspectable) -> Special:
    return Corpus(batches._builder.order.layouts[0].table).special


def tokenizer_of(batches: Inspectable) -> Tokenizer | None:
    """The tokenizer that the sources share, or None if they all came as ids."""
    tokenizers = (layout.table.parts.tokenizer for layout in batches._builder.order.layouts)
    return next(filter(None, tokenizers), None)


def pad_id_of(batches: Inspectable) -> int:
    return batches._builder.order.layouts[0].frame.pad


def mask_kind_of(batches: Inspectable) -> Kind:
    """The attention mask that the batches' format is meant for."""
    return batches._builder.finisher.format.mask_kind


def num_steps(batches: Inspectable) -> int | Literal["unknown"] | None:
    """None if the batches are endless, and "unknown" for a stream that ends."""
    return "unknown" if batches._builder.order.lone_stream and batches._epochs else batches._length


def step_from_start(batches: Inspectable, step: int) -> int:
    """Turn a step that may count from the end into one that counts from 0. Raises IndexError if there is none."""
    return batches._checked_step(step)


def step_contents(batches: Inspectable, step: int, max_traced_rows: int) -> StepContents:
    """Build a step. Only its first rows are traced to their origins."""
    builder = batches._builder
    step_places = batches._schedule.places_of(step)
    fields, places = builder.fields(step_places)
    before = {name: fields[name].copy() for name in fields}  # A transform may write to the arrays that it gets.
    after = builder.finisher_of(step_places).transformed(fields, step_places.epoch, places)
    sides = [
        seen({name: array[number :: len(after)] for name, array in before.items()}, side)
        for number, side in enumerate(after)
    ]
    num_filler_places = int(np.count_nonzero(builder.places(step_places) >= step_places.stop))
    return StepContents(
        epoch=step_places.epoch,
        sides=sides,
        num_rows=len(places),
        num_filler_rows=num_filler_places * builder.lengths.rows_per_place(step_places.planned),
        traces=traces_of(builder, step_places, max_traced_rows),
    )
