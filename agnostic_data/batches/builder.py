"""Build one shard's batches for any steps, many steps at a time."""

import itertools
import time
from collections.abc import Collection, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from agnostic_data.batches.fields import FieldReader, Fields
from agnostic_data.batches.finishing import Finisher
from agnostic_data.batches.lengths import Lengths
from agnostic_data.batches.shards import Shards
from agnostic_data.errors import DataError
from agnostic_data.layouts.contents import Contents
from agnostic_data.layouts.layout import PARTS_TOGETHER
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor, StepPlaces
from agnostic_data.order.schedule import Schedule

# A burst is several steps whose tokens are read together. It grows until it reaches one of these limits.
_BURST_TOKENS = 1 << 22
_BURST_STEPS = 256
_BURST_SECONDS = 0.02
_PLACES_TO_LOOK_AHEAD = 256
MAX_STEP_TOKENS = 2**28  # In the rows that one shard builds. The six fields then take 5.6 GB.


class Builder:
    """Builds the batch for the places of any step. It has no position; `Run` has that."""

    _fills = True  # Whether filler completes a short batch.

    def __init__(
        self, order: Order, finisher: Finisher, widths: str | Sequence[int], lengths: Lengths, shards: Shards
    ) -> None:
        self.order = order
        self.finisher = finisher
        self.widths = widths
        self.lengths = lengths
        self.shards = shards
        self._layout = order.layouts[0]  # For what all the sources have in common.
        self._own_rows: dict[int, np.ndarray] = {}  # By batch size: which rows of a batch are this shard's.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.order, self.finisher, self.widths, self.lengths, self.shards)

    def shard(self, index: int | Sequence[int], count: int, batch_sizes: Collection[int]) -> "Builder":
        """A builder for one of `count` equal shares of this one's rows, or for several."""
        shards = self.shards.divided(index, count, batch_sizes, self.finisher.accumulate or 1)
        return type(self)(self.order, self.finisher, self.widths, self.lengths, shards)

    def without_filler(self) -> "Builder":
        """A builder for the same shard that leaves a short batch short."""
        return _BuilderWithoutFiller(self.order, self.finisher, self.widths, self.lengths, self.shards)

    def places(self, step: StepPlaces) -> np.ndarray:
        """Where this shard's rows stand in the epoch. Those from `step.stop` on are filler."""
        if step.size not in self._own_rows:
            micro_size = step.size // (self.finisher.accumulate or 1)
            rows_per_share = micro_size // self.shards.total
            micro_starts = np.arange(0, step.size, micro_size)
            share_starts = micro_starts[:, None] + np.array(self.shards.indices) * rows_per_share
            self._own_rows[step.size] = (share_starts[..., None] + np.arange(rows_per_share)).reshape(-1)
        return step.at(self._own_rows[step.size])

    def has_row(self, step: StepPlaces, row: int) -> bool:
        """Whether this row of a step's global batch is among those that `places` gives this shard."""
        micro_size = step.size // (self.finisher.accumulate or 1)
        return row % micro_size // (micro_size // self.shards.total) in self.shards.indices

    def batches_from(self, schedule: Schedule, first: int, epochs: int | None, id_dtype: Any) -> Generator[Any]:
        """Yield the batch of each step from `first` to the end of so many epochs."""
        if not self.order.streams:
            return self.batches(map(schedule.places_of, schedule.steps(first, epochs)), id_dtype)
        return self._era_by_era(schedule, first, epochs, id_dtype)

    def _era_by_era(self, schedule: Schedule, step: int, epochs: int | None, id_dtype: Any) -> Generator[Any]:
        """No burst reaches into a new era, so a wait or a failure comes at the first step that needs that era."""
        while (places := schedule.places_of(step)).epoch < (epochs or np.inf):
            end = Cursor(places.epoch, self.order.end_of_eras(places.after))
            stop = max(schedule.step_at(end), step + 1)
            yield from self.batches(map(schedule.places_of, range(step, stop)), id_dtype)
            step = stop

    def batches(self, steps: Iterable[StepPlaces], id_dtype: Any = np.int32) -> Generator[Any]:
        """Yield the batch of each step.

        Steps are read in bursts, which is much quicker than one by one. The first burst is a single step, so that the
        first batch comes at once. FieldReaders then grow, while they stay quick enough for prefetching to hide them. Their
        size never changes a batch.
        """
        read_as = np.int32 if self.finisher.runs_user_code else id_dtype  # Transforms see int32 under every adapter.
        for _, in_epoch in itertools.groupby(steps, lambda step: step.epoch):
            burst_size = 1
            while in_burst := list(itertools.islice(in_epoch, burst_size)):
                started = time.perf_counter()
                places, burst = self.burst(in_burst)
                for step, own, whole in zip(in_burst, places, map(_checked_size, burst.steps(read_as)), strict=True):
                    if step.num_rows < step.size and self._fills:  # A resume at another batch size can lead here.
                        self.finisher.format.check_filler()
                    fields, numbers = self.lengths.cut(step.planned, whole, own)
                    finisher = self.finisher_of(step)
                    sides = finisher.transformed(fields, step.epoch, numbers)
                    batch = finisher.formatted(sides, fields, id_dtype)
                    if step is in_burst[0]:  # The wait for the first batch includes reading the whole burst.
                        seconds = time.perf_counter() - started + 1e-9
                    yield batch
                self._read_ahead(in_burst[-1])
                # Size the next burst by this one's tokens and time, and let it grow fourfold at most.
                growth = min(_BURST_TOKENS / burst.num_cells, _BURST_SECONDS / seconds, 4)
                burst_size = min(max(int(growth * len(in_burst)), 1), _BURST_STEPS)

    def finisher_of(self, step: StepPlaces) -> Finisher:
        """The finisher whose transforms suit the length of this step's rows."""
        return self.finisher.for_length(self.lengths.at(step.planned))

    def fields(self, step: StepPlaces) -> tuple[Fields, np.ndarray]:
        """One step's fields, and the numbers from which transforms draw for its rows."""
        (places,), burst = self.burst([step])
        return self.lengths.cut(step.planned, _checked_size(next(burst.steps(np.int32))), places)

    def count_targets(self, step: StepPlaces) -> int:
        """The number of targets in the global batch of a step, whichever shard this is."""
        whole = Builder(self.order, self.finisher, self.widths, self.lengths, Shards())
        finisher = self.finisher_of(step)
        if finisher.changes_targets:
            fields, places = whole.fields(step)
            return finisher.count_targets(fields, step.epoch, places)
        _, burst = whole.burst([step])
        _, starts, stops = burst.cells(Contents.learned)
        return int((stops - starts).sum())

    def burst(self, steps: list[StepPlaces]) -> tuple[list[np.ndarray], FieldReader]:
        """The places of each of some steps of one epoch, and the burst that holds their rows."""
        self.order.check_reach(*steps[-1].after)
        places = [self.places(step) for step in steps]
        joined = np.concatenate(places)
        real = np.flatnonzero(joined < steps[-1].stop)
        sources, rows = self.order.at(steps[0].epoch, joined[real])
        filled = []
        for source, layout, indices, own in self.order.by_layout(sources, rows):
            contents = Contents(layout, layout.sequences_of(own))
            filled.append((self.order.numbers[source], contents, layout.sequences_of(real[indices])))
        num_sequences = [len(own) * self._layout.sequences_per_row for own in places]
        widths = self._widths(steps)
        pad = self._layout.frame.pad
        return places, FieldReader(filled, num_sequences, widths, pad, self.order.scattered, self.finisher.extras)

    def _widths(self, steps: list[StepPlaces]) -> list[int]:
        """The width of each step. It is chosen from the global batch, so that every shard has the same shape."""
        if self.widths == "fixed":
            return [self._layout.length] * len(steps)
        places = np.concatenate([step.at(np.arange(step.num_rows)) for step in steps])
        sizes = self.order.sizes(*self.order.at(steps[0].epoch, places))
        longest = np.maximum.reduceat(sizes, places.searchsorted([step.start for step in steps]))
        if self.widths == "longest":
            return longest.tolist()
        return np.array(self.widths)[np.searchsorted(self.widths, longest)].tolist()

    def _read_ahead(self, step: StepPlaces) -> None:
        """Let remote stores start to fetch the parts that the coming rows need.

        It looks at a sample of those rows, about as far ahead as a local shuffle reaches.
        """
        remote = [layout for layout in self.order.layouts if layout.table.parts.remote]
        if not remote:
            return
        reach = max(PARTS_TOGETHER * one.num_rows // (len(one.table.part_starts()) - 1) for one in remote)
        places = np.linspace(step.stop, step.stop + reach, _PLACES_TO_LOOK_AHEAD, dtype=np.int64)
        end = self.order.end_of_eras(step.after) if self.order.streams else self.order.num_rows or np.inf
        for _, layout, _, own in self.order.by_layout(*self.order.at(step.epoch, places[places < end])):
            documents = layout.pieces(layout.sequences_of(own)).documents
            layout.table.parts.read_ahead(layout.table.roots(documents))


class _BuilderWithoutFiller(Builder):
    """Builds only the real rows, so that transforms and formats of any kind see a short batch."""

    _fills = False

    def places(self, step: StepPlaces) -> np.ndarray:
        places = super().places(step)
        real = places[places < step.stop]
        if self.finisher.accumulate is not None and len(real) < len(places):
            raise DataError("Without its filler, a short batch has no equal micro-batches. Leave accumulate= out.")
        return real

    def batches(self, steps: Iterable[StepPlaces], id_dtype: Any = np.int32) -> Generator[Any]:
        """Yield the batch of each step, or None if this shard has no real row in it."""
        for has_rows, alike in itertools.groupby(steps, lambda step: len(self.places(step)) > 0):
            if has_rows:
                yield from super().batches(alike, id_dtype)
            else:
                yield from (None for _ in alike)


def _checked_size(fields: Fields) -> Fields:
    """Refuse a step before any of its fields is built, if they would be too large."""
    num_sequences, width = fields.shape
    if num_sequences * width > MAX_STEP_TOKENS:
        raise DataError(
            f"This batch has {num_sequences:,} rows of {width:,} tokens, and one process may build "
            f"{MAX_STEP_TOKENS:,} tokens in a step. Lower batch_size or length, or share the rows among more ranks."
        )
    return fields
