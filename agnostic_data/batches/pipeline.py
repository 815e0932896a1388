"""A batch is a pure function of the corpus, the layout, the seed and the step."""

import math
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.batches.fields import FieldReader, Fields
from agnostic_data.batches.finishing import Finisher
from agnostic_data.batches.lengths import Lengths
from agnostic_data.errors import DataError, advise, check_index, check_int
from agnostic_data.hashing import random_key
from agnostic_data.layouts.layout import PARTS_TOGETHER, Layout, Plan
from agnostic_data.order.mix import MixedRows, Mixture
from agnostic_data.order.pools import SortedRows
from agnostic_data.order.ramp import Cursor, StepPlaces
from agnostic_data.order.schedule import Schedule
from agnostic_data.order.source import RowSource, Shuffle, Source, needs_whole_corpus
from agnostic_data.order.stored import StoredRows
from agnostic_data.order.stream import StreamedRows, StreamPlan

Data = Plan | StreamPlan | Mixture  # Rows that have no order yet.

# Steps are read together, and ever more of them until they reach one of these limits.
_TOKENS_TOGETHER = 1 << 22
_STEPS_TOGETHER = 256
_SECONDS_TOGETHER = 0.02
_SOURCES_TOGETHER = 16  # Each source has a cost of its own in every read, so with more than these the limits grow.
_CELLS_PER_COUNTED_ROW = 128  # To count a row's targets takes about as much memory as to read so many tokens.
_PLACES_TO_LOOK_AHEAD = 256
MAX_STEP_TOKENS = 2**28  # In the rows that one shard builds. The six fields then take 5.6 GB.


def ordered(data: Data, seed: int, shuffle: Shuffle, pool: int | None = None, epochs: int | None = None) -> RowSource:
    """The tree of row sources for some data. `pool` is `group_by_length`, and `epochs` how many will be taken."""

    def source(plan: Plan | StreamPlan, name: str, epochs: int | None) -> Source:
        if isinstance(plan, StreamPlan):
            return StreamedRows(plan, name, seed, shuffle, epochs)
        return StoredRows(plan, name, seed, shuffle)

    rows: RowSource
    if isinstance(data, Mixture):
        rows = MixedRows(data, [source(plan, name, None) for name, plan in data.plans.items()])
    else:
        rows = source(data, "", epochs)
    return rows if pool is None else SortedRows(rows, pool)


class Shards(NamedTuple):
    """Some of the `total` equal shares that the rows of each batch, or of each micro-batch, are cut into."""

    indices: tuple[int, ...] = (0,)
    total: int = 1

    def divided(
        self, index: int | Sequence[int], count: int, batch_sizes: Collection[int], accumulate: int
    ) -> "Shards":
        """Cut these rows into `count` again, and keep number `index`, or several. Each batch size must divide."""
        count = check_int("count", count)
        wanted = index if isinstance(index, Sequence) and index else [index]
        wanted_indices = [check_int("index", one, 0, count - 1) for one in wanted]
        num_held = len(self.indices)
        for batch_size in batch_sizes:
            rows_per_share = batch_size // accumulate // self.total
            _check_divides(batch_size, rows_per_share * num_held, count, accumulate)
        total = self.total * count
        if any(batch_size // accumulate % total for batch_size in batch_sizes):
            raise DataError(f"Each of the runs that this shard joins must divide by {count}. Shard the whole instead.")
        # Cut each share that is held into `count` small ones. Every new shard is then `num_held` small ones in a row.
        small = [held * count + offset for held in self.indices for offset in range(count)]
        chosen: list[int] = []
        for one in wanted_indices:
            chosen += small[one * num_held : (one + 1) * num_held]
        return Shards(tuple(chosen), total)


def _check_divides(batch_size: int, num_rows: int, count: int, accumulate: int) -> None:
    """If `count` does not divide `num_rows`, name the nearest batch sizes and the counts that would work."""
    if num_rows % count == 0:
        return
    small_divisors = [number for number in range(1, math.isqrt(num_rows) + 1) if num_rows % number == 0]
    divisors = sorted({*small_divisors, *(num_rows // number for number in small_divisors)})
    multiple = batch_size // num_rows * count
    below = batch_size // multiple * multiple
    sizes = " or ".join(str(size) for size in (below, below + multiple) if size)
    micro = f" in {accumulate} micro-batches" if accumulate > 1 else ""
    raise DataError(
        f"batch_size is {batch_size}{micro}, which can't be shared equally among {count} ranks or devices. "
        f"Use a batch_size of {sizes}, or one of these numbers of ranks: {', '.join(map(str, divisors))}."
    )


@lru_cache(64)
def _own_rows(shards: Shards, size: int, accumulate: int) -> np.ndarray:
    """Which rows of a batch of this size are the shards'."""
    micro_size = size // accumulate
    rows_per_share = micro_size // shards.total
    share_starts = np.arange(0, size, micro_size)[:, None] + np.array(shards.indices) * rows_per_share
    return (share_starts[..., None] + np.arange(rows_per_share)).reshape(-1)


StepFields = tuple[StepPlaces, Fields, np.ndarray]  # The array has the number from which transforms draw for each row.


@dataclass(frozen=True, eq=False)
class Pipeline:
    """All that decides one shard's batches. It has no position; `Run` has that."""

    data: Data
    schedule: Schedule
    epochs: int | None  # None if the batches are endless.
    finisher: Finisher
    widths: str | Sequence[int]
    lengths: Lengths
    key: str = ""  # What the ranks know these batches by.
    shards: Shards = Shards()  # noqa: RUF009
    id_dtype: Any = np.int32
    filler: bool = True  # Without it a short batch stays short, and a shard with no real row gets None.
    rotates: bool = False  # Whether each step starts at a random row of its own, so that no rank is tied to a source.

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, tuple(getattr(self, name) for name in self.__dataclass_fields__)  # Without what is cached.

    def batch(self, read: StepFields) -> Any:
        """The batch of a step, from what was read of it."""
        places, fields, numbers = read
        if not len(numbers):
            return None
        finisher = self.finisher_of(places)
        return finisher.formatted(finisher.transformed(fields, places.epoch, numbers), fields, self.id_dtype)

    def reader(self, steps: list[StepPlaces], own: list[np.ndarray]) -> FieldReader:
        """What builds the fields of some steps of one epoch. `own` has this shard's places in each."""
        places = np.concatenate(own)
        real = np.flatnonzero(places < steps[-1].stop)
        layout = self.layout
        filled = [
            (self._source_numbers[edition.source.name], edition.contents(rows), layout.sequences_of(real[indices]))
            for edition, indices, rows in self.rows.take(steps[0].epoch, places[real]).groups()
        ]
        num_sequences = [len(one) * layout.sequences_per_row for one in own]
        widths = self._widths(steps)
        return FieldReader(filled, num_sequences, widths, layout.frame.pad, self._scattered, self.finisher.extras)

    def serve(self, step: int, epochs: int | None) -> Generator[Any]:
        """Yield the `batch` of each step from this one to the end of so many epochs."""
        return self._together(self._batches, step, epochs)

    def count_targets(self, step: int) -> Generator[int]:
        """Yield the number of targets in the global batch of each step from this one on, whichever shard this is."""
        return self._together(self._whole._counts, step, None)

    def _batches(self, steps: list[StepPlaces]) -> Iterator[tuple[Any, int]]:
        for read in self._read(steps):
            yield self.batch(read), math.prod(read[1].shape)
        self._download_ahead(steps[-1])

    def _counts(self, steps: list[StepPlaces]) -> list[tuple[int, int]]:
        if self.finisher_of(steps[0]).changes_targets:
            return [
                (self.finisher_of(step).count_targets(fields, step.epoch, numbers), math.prod(fields.shape))
                for step, fields, numbers in self._read(steps)
            ]
        self.rows.check_reach(steps[-1].after)
        counts = self.reader(steps, list(map(self.own_places, steps))).count_targets()
        return [(count, step.size * _CELLS_PER_COUNTED_ROW) for count, step in zip(counts, steps, strict=True)]

    def _together(
        self, work: Callable[[list[StepPlaces]], Iterable[tuple[Any, int]]], step: int, epochs: int | None
    ) -> Generator[Any]:
        """Yield what `work` gives for each step. It also says how many cells it read for that step.

        Several steps are read together, which is much quicker and never changes a result. The first comes alone, and so
        at once. Their number then grows, while they stay quick enough for prefetching to hide them. They never reach
        beyond the rows that are ready, so a wait or a failure comes at the first step that needs those rows.
        """
        schedule, count = self.schedule, 1
        scale = min(max(len(self.rows.sources) // _SOURCES_TOGETHER, 1), 8)
        ready: float = 0  # The first step that may have to wait.
        while (first := schedule.places_of(step)).epoch < (epochs or math.inf):
            if step >= ready:
                end, count = self.rows.ready_until(first.after), 1
                ready = math.inf if end is None else max(schedule.step_at(Cursor(first.epoch, end)), step + 1)
            steps = [first]
            for places in map(schedule.places_of, range(step + 1, int(min(step + count, ready)))):
                if places.epoch != first.epoch:
                    break
                steps.append(places)
            started, seconds, num_cells = time.perf_counter(), 0.0, 1
            for result, cells in work(steps):
                seconds = seconds or time.perf_counter() - started + 1e-9  # The first waits for all the reading.
                num_cells += cells
                step += 1
                yield result
            most_seconds = _SECONDS_TOGETHER * max(len(self.rows.sources) / 8, 1)
            growth = min(scale * _TOKENS_TOGETHER / num_cells, most_seconds / seconds, 4 * scale)
            count = min(max(round(growth * len(steps)), 1), scale * _STEPS_TOGETHER)

    @property
    def rows(self) -> RowSource:
        return self.schedule.rows

    @property
    def mixture(self) -> Mixture | None:
        return self.data if isinstance(self.data, Mixture) else None

    @cached_property
    def layout(self) -> Layout:
        """The first source's, for what all of them have in common."""
        return self.rows.sources[0].layout

    @cached_property
    def seed(self) -> int:
        return self.rows.sources[0].seed

    @property
    def shuffle(self) -> Shuffle:
        return self.rows.sources[0].shuffle

    @cached_property
    def num_steps(self) -> int | None:
        """None if the batches are endless, or if their end is learned only by reading to it."""
        return None if self.rows.open_ended else self.schedule.length(self.epochs, 0)

    def checked_step(self, step: int) -> int:
        """The step, counted from 0. As in a list, a negative one counts from the end."""
        step = check_index("step", step)
        if step < 0 and self.rows.open_ended:
            raise DataError(needs_whole_corpus("Counting steps from the end"))
        length = self.num_steps or self.schedule.length(self.epochs, step + 1)
        if length is None:
            if step < 0:
                raise IndexError(f"There is no step {step:,}; the steps are counted from 0.")
            return step
        if not -length <= step < length:
            raise IndexError(f"There is no step {step:,}. The last step is {length - 1:,}.")
        return step % length

    def shard(self, index: int | Sequence[int], count: int) -> "Pipeline":
        """The pipeline for one of `count` equal shares of this one's rows, or for several."""
        shards = self.shards.divided(index, count, self.schedule.sizes.values(), self.finisher.accumulate or 1)
        return replace(self, shards=shards)

    def own_places(self, step: StepPlaces) -> np.ndarray:
        """Where this shard's rows stand in the epoch. Those from `step.stop` on are filler."""
        rows = _own_rows(self.shards, step.size, self.finisher.accumulate or 1)
        if self.rotates:
            turned = (rows + self._rotation(step)) % (num_real := step.num_rows)
            rows = turned if num_real == step.size else np.where(rows < num_real, turned, rows)
        places = step.at(rows)
        if self.filler:
            return places
        real = places[places < step.stop]
        if self.finisher.accumulate is not None and len(real) < len(places):
            raise DataError(
                f"Without its filler, a short batch has no equal micro-batches. Leave {advise('accumulate=')} out."
            )
        return real

    def _rotation(self, step: StepPlaces) -> int:
        """A mixture's sources take turns in a fixed pattern, which may well repeat with each step."""
        return random_key(self.seed, "rotation", step.epoch, step.start) % step.num_rows if self.rotates else 0

    def has_row(self, step: StepPlaces, row: int) -> bool:
        """Whether the step's row of this number, as `StepPlaces.at` counts them, is among this shard's."""
        row = (row - self._rotation(step)) % step.num_rows
        micro_size = step.size // (self.finisher.accumulate or 1)
        return row % micro_size // (micro_size // self.shards.total) in self.shards.indices

    def finisher_of(self, step: StepPlaces) -> Finisher:
        """The finisher whose transforms suit the length of this step's rows."""
        return self.finisher.for_length(self.lengths.at(step.planned)) if self._cuts_rows else self.finisher

    def fields(self, step: StepPlaces) -> tuple[Fields, np.ndarray]:
        """One step's fields, and the numbers from which transforms draw for its rows."""
        return next(replace(self, id_dtype=np.int32)._read([step]))[1:]

    def _read(self, steps: list[StepPlaces]) -> Iterator[StepFields]:
        self.rows.check_reach(steps[-1].after)
        own = [self.own_places(step) for step in steps]
        id_dtype = (
            np.int32 if self.finisher.runs_user_code else self.id_dtype
        )  # Transforms see int32 under any adapter.
        for step, places, fields in zip(steps, own, self.reader(steps, own).steps(id_dtype), strict=True):
            _check_size(fields)
            if self.filler and step.num_rows < step.size:  # A resume at another batch size can lead here.
                self.finisher.format.check_filler()
            yield (step, *self.lengths.cut(step.planned, fields, places)) if self._cuts_rows else (step, fields, places)

    @cached_property
    def _cuts_rows(self) -> bool:
        return self.lengths.cuts_rows

    @cached_property
    def _whole(self) -> "Pipeline":
        return replace(self, shards=Shards(), filler=True, id_dtype=np.int32)

    @cached_property
    def _source_numbers(self) -> dict[str, int]:
        """What the extra "source" calls each."""
        return {name: number for number, name in enumerate(self.mixture.names if self.mixture else [""])}

    @cached_property
    def _scattered(self) -> bool:
        """Whether tokens will be read in random order."""
        return self.shuffle is not False or any(source.layout.reshuffle for source in self.rows.sources)

    @cached_property
    def _download_reach(self) -> int:
        """About how many rows a local shuffle of a remote store mixes. It is 0 if no store is remote."""
        remote = [plan for source in self.rows.sources if (plan := source.plan) and plan.documents.remote]
        return max(
            (PARTS_TOGETHER * one.num_rows // (len(one.documents.part_starts()) - 1) for one in remote), default=0
        )

    def _widths(self, steps: list[StepPlaces]) -> list[int]:
        """The width of each step. It is chosen from the global batch, so that every shard has the same shape."""
        if self.widths == "fixed":
            return [self.layout.length] * len(steps)
        places = np.concatenate([step.at(np.arange(step.num_rows)) for step in steps])
        sizes = self.rows.take(steps[0].epoch, places).sizes()
        longest = np.maximum.reduceat(sizes, places.searchsorted([step.start for step in steps]))
        if self.widths == "longest":
            return longest.tolist()
        return np.array(self.widths)[np.searchsorted(self.widths, longest)].tolist()

    def _download_ahead(self, step: StepPlaces) -> None:
        """Let remote stores start to fetch the parts that a sample of the coming rows need."""
        if not self._download_reach:
            return
        places = np.linspace(step.stop, step.stop + self._download_reach, _PLACES_TO_LOOK_AHEAD, dtype=np.int64)
        end = self.rows.ready_until(step.after) or self.rows.num_rows or math.inf
        for (_, plan, _), _, rows in self.rows.take(step.epoch, places[places < end]).groups():
            plan.documents.read_ahead(plan.pieces(plan.layout.sequences_of(rows)).documents)


class Server:
    """Gives a pipeline's batches by number, for any thread. Steps that are asked for in order are read together."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._batches: dict[int, Generator[Any]] = {}  # By the step that it gives next.
        self._counts: dict[int, Generator[int]] = {}
        self._last_count = -1, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, (self.pipeline,)

    def batch(self, step: int) -> Any:
        coming = self._batches.pop(step, None) or self.pipeline.serve(step, None)  # Taken out, so no threads share it.
        batch = next(coming)
        self._batches = {step + 1: coming}
        return batch

    def num_targets(self, step: int) -> int:
        if (last := self._last_count)[0] != step:
            coming = self._counts.pop(step, None) or self.pipeline.count_targets(step)
            last = self._last_count = step, next(coming)
            self._counts = {step + 1: coming}
        return last[1]


def _check_size(fields: Fields) -> None:
    """Refuse a step before any of its fields is built, if they would be too large."""
    num_sequences, width = fields.shape
    if num_sequences * width > MAX_STEP_TOKENS:
        raise DataError(
            f"This batch has {num_sequences:,} rows of {width:,} tokens, and one process may build "
            f"{MAX_STEP_TOKENS:,} tokens in a step. Lower batch_size or length, or share the rows among more ranks."
        )
