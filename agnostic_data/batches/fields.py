"""The one kernel that builds every field of every layout.

For one batch, numpy's cost per call would outweigh the work. So a `Burst` works out the intervals and copies the
tokens of many steps at once. Each step then builds only the fields that are asked for, as new arrays.

A *cell* is one entry of a field ``[sequences, width]``. A burst numbers its cells from 0, sequence after sequence.
A *slot* is one entry of the burst's array of tokens. A sequence has a slot for each cell, and at least one more.
To *paint* a field is to fill its cells from intervals that each have one value.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from agnostic_data.batches.copying import may_spill, read_tokens
from agnostic_data.batches.extra_fields import Extras
from agnostic_data.batches.painting import Painting
from agnostic_data.layouts.contents import Contents
from agnostic_data.layouts.frame import Intervals
from agnostic_data.ragged import offsets_of
from agnostic_data.store.gather import SPILL

FIELDS = ("input_ids", "targets", "loss_weights", "segment_ids", "positions", "condition_mask")


class Burst:
    """The tokens and intervals of several steps, each worked out once, when a step first needs it.

    Args:
        sources: For each layout: its source's number, its `Contents` and which of the burst's sequences they fill,
            in rising order. A stream has a layout for each era. A sequence that no source fills is all padding.
        num_sequences: How many sequences each step has.
        widths: The width of each step's sequences.
        pad: The id of the padding.
        scattered: Whether the rows are in random order, which is a hint for reading them.
        extras: The fields to offer besides `FIELDS`.
    """

    def __init__(
        self,
        sources: list[tuple[int, Contents, np.ndarray]],
        num_sequences: list[int],
        widths: list[int],
        pad: int,
        scattered: bool,
        extras: Extras,
    ) -> None:
        self.source_numbers = [number for number, _, _ in sources]
        self.sources = [(contents, sequences) for _, contents, sequences in sources]
        self.pad = pad
        self.extras = extras
        self.names = (*FIELDS, *extras.types)
        self._extras_by_cell: dict[str, Painting] = {}
        self._extras_by_sequence: dict[str, np.ndarray] = {}
        self._shapes = list(zip(num_sequences, widths, strict=True))
        self._scattered = scattered
        self.widths = np.repeat(widths, num_sequences)  # One for each sequence.
        self.sequence_starts = offsets_of(self.widths)  # Each sequence's first cell, and then the number of cells.
        self.num_cells = int(self.sequence_starts[-1])
        self.margins = np.zeros_like(self.widths)  # How much padding each sequence has on its left.
        for contents, sequences in self.sources:
            if contents.layout.left:
                self.margins[sequences] = self.widths[sequences] - contents.used

    def steps(self, id_dtype: Any) -> Iterator["Fields"]:
        """Each step's fields, with token ids of the type `id_dtype`."""
        first_sequence = first_cell = 0
        for num_sequences, width in self._shapes:
            yield Fields(self, first_sequence, num_sequences, width, first_cell, id_dtype)
            first_sequence += num_sequences
            first_cell += num_sequences * width

    @cached_property
    def extra_slots(self) -> int:
        """How many slots each sequence has beyond its width: one for its last target, and any room for a spill.

        A copy *spills* when it writes past the end of its tokens, which lets it copy whole blocks and is quicker.
        """
        num_slots = self.num_cells + len(self.widths)
        is_wide = self.num_cells >= 2 * SPILL * len(self.widths)  # Beside a narrow row, that room costs too much.
        spills = is_wide and len(self.sources) == 1 and may_spill(self.sources[0][0], num_slots)
        return 1 + SPILL * spills

    @cached_property
    def slots(self) -> np.ndarray:
        """All the tokens, ``[cells + sequences * extra_slots]``."""
        if len(self.sources) == 1:
            contents, sequences = self.sources[0]
            first_slots = self.sequence_starts[sequences] + sequences * self.extra_slots + self.margins[sequences]
            num_slots = self.num_cells + len(self.widths) * self.extra_slots
            return read_tokens(contents, first_slots, num_slots, self._scattered, spills=self.extra_slots > 1)
        # Read each source into an array of its own, and then join their sequences in the burst's order.
        padding = np.full(self.widths.max() + 1, self.pad, np.min_scalar_type(self.pad))
        slots_by_sequence = [padding[: width + 1] for width in self.widths.tolist()]
        for contents, sequences in self.sources:
            edges = offsets_of(self.widths[sequences] + 1)
            tokens = read_tokens(contents, edges[:-1] + self.margins[sequences], edges[-1], self._scattered)
            for sequence, start, stop in zip(sequences.tolist(), edges.tolist(), edges[1:].tolist(), strict=False):
                slots_by_sequence[sequence] = tokens[start:stop]
        return np.concatenate(slots_by_sequence)

    def cells(self, intervals_of: Callable[[Contents, np.ndarray], Intervals]) -> Intervals:
        """One kind of interval from every source, as sorted intervals of cells whose owners are the burst's sequences.

        `intervals_of` is a method of `Contents`, such as `Contents.learned`.
        """
        by_source = [np.zeros((3, 0), np.int64)]
        for contents, sequences in self.sources:
            owners, starts, stops = intervals_of(contents, self.widths[sequences])
            first_cells = (self.sequence_starts[sequences] + self.margins[sequences])[owners]
            by_source.append(np.stack([sequences[owners], starts + first_cells, stops + first_cells]))
        joined = np.concatenate(by_source, axis=1)
        # Sort by slot. By cell, an empty interval at a sequence's end would tie with the start of the next sequence.
        start_slots = joined[0] + joined[1]
        if (start_slots[1:] < start_slots[:-1]).any():
            joined = joined[:, start_slots.argsort(kind="stable")]
        return Intervals(*joined)

    def _painting(self, intervals: Intervals, values: Any, background: np.generic) -> Painting:
        return Painting(intervals.starts, intervals.stops, self.num_cells, values, background)

    @cached_property
    def without_target(self) -> np.ndarray:
        """The cells whose next token is in another segment. Their target is the padding id."""
        return self.cells(Contents.without_target).starts

    @cached_property
    def loss_weights(self) -> Painting:
        return self._painting(self.cells(Contents.learned), 1, np.float32(0))

    @cached_property
    def condition_mask(self) -> Painting:
        return self._painting(self.cells(Contents.conditions), True, np.False_)

    @cached_property
    def _segments(self) -> Intervals:
        return self.cells(Contents.segments)

    @cached_property
    def segment_ids(self) -> Painting:
        """Each sequence numbers its segments from 1. Padding is 0."""
        sequences = self._segments.owners
        first_of_sequence = sequences.searchsorted(sequences)
        numbers = np.arange(1, len(sequences) + 1) - first_of_sequence
        return self._painting(self._segments, numbers, np.int32(0))

    @cached_property
    def segment_columns(self) -> Painting:
        """The column at which each cell's segment starts. Padding gets a huge one, which makes its positions 0."""
        columns = self._segments.starts - self.sequence_starts[self._segments.owners]
        return self._painting(self._segments, columns, np.int32(2**31 - 1))

    @cached_property
    def documents(self) -> Painting:
        """The number of each cell's document in its corpus. Padding is -1."""
        cells = self.cells(lambda contents, _: contents.piece_columns())
        documents = self._in_cell_order([one.layout.document_numbers(one.pieces.documents) for one, _ in self.sources])
        return self._painting(cells, documents, np.int64(-1))

    def extra_by_cell(self, name: str) -> Painting:
        """An extra, with the value of the document that each cell's input token belongs to."""
        if name not in self._extras_by_cell:
            padding = self.extras.in_padding(name)
            self._extras_by_cell[name] = self._painting(self._owned_cells, self._extra_by_piece(name), padding)
        return self._extras_by_cell[name]

    def extra_by_sequence(self, name: str) -> np.ndarray:
        """An extra as ``[sequences]``, where no sequence has more than one piece."""
        if name not in self._extras_by_sequence:
            values = np.full(len(self.widths), self.extras.in_padding(name))
            values[self._owned_cells.owners] = self._extra_by_piece(name)
            self._extras_by_sequence[name] = values
        return self._extras_by_sequence[name]

    def _extra_by_piece(self, name: str) -> np.ndarray:
        sources = zip(self.source_numbers, self.sources, strict=True)
        return self._in_cell_order([self.extras.of_pieces(name, number, contents) for number, (contents, _) in sources])

    @cached_property
    def _owned_cells(self) -> Intervals:
        """The cells of each piece. Padding that is learned counts as its document's, so that every loss has one."""
        return self.cells(
            lambda one, widths: one.segments(widths) if one.layout.train_on_padding else one.piece_columns()
        )

    def _in_cell_order(self, by_source: list[np.ndarray]) -> np.ndarray:
        """Join the sources' arrays ``[pieces]``, in the order in which the pieces lie in the burst."""
        if len(by_source) < 2:
            return by_source[0] if by_source else np.zeros(0, np.int64)
        return np.concatenate(by_source)[self._piece_order]

    @cached_property
    def _piece_order(self) -> np.ndarray:
        piece_sequences = [sequences[contents.pieces.sequences] for contents, sequences in self.sources]
        return np.concatenate(piece_sequences).argsort(kind="stable")


class Fields(Mapping[str, np.ndarray]):
    """One step's `FIELDS`, each ``[sequences, width]``, and its extras. A field is built when it is first read."""

    def __init__(
        self, burst: Burst, first_sequence: int, num_sequences: int, width: int, first_cell: int, id_dtype: Any
    ) -> None:
        self._burst = burst
        self._sequences = slice(first_sequence, first_sequence + num_sequences)
        self.shape = (num_sequences, width)
        self._start = first_cell
        self._stop = first_cell + num_sequences * width
        self._id_dtype = id_dtype
        self._names = burst.names
        self._built: dict[str, np.ndarray] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._built:
            self._built[name] = self._build(name)
        return self._built[name]

    def _build(self, name: str) -> np.ndarray:
        burst = self._burst
        if name == "input_ids":
            return self._tokens(0).astype(self._id_dtype, order="C")
        if name == "targets":
            targets = self._tokens(1).astype(self._id_dtype, order="C")
            if len(burst.without_target):
                first, last = burst.without_target.searchsorted((self._start, self._stop)).tolist()
                targets.reshape(-1)[burst.without_target[first:last] - self._start] = burst.pad
            return targets
        if name == "positions":
            # The column minus the segment's first column, and at least 0. It is done in place to save two arrays.
            starts = self._paint(burst.segment_columns)
            columns = _columns(self.shape[1])
            return np.subtract(columns, np.minimum(starts, columns, out=starts), out=starts)
        if name in FIELDS:
            return self._paint(getattr(burst, name))
        if name not in burst.extras.types:
            raise KeyError(name)
        if burst.extras.per_row:
            return burst.extra_by_sequence(name)[self._sequences].copy()
        return self._paint(burst.extra_by_cell(name))

    def documents(self, packed: bool) -> np.ndarray:
        """Each cell's document if `packed`, ``[sequences, width]``. Otherwise each sequence's first, ``[sequences]``.

        The number is -1 where there is no document.
        """
        if packed:
            return self._paint(self._burst.documents)
        sequences = self._sequences
        return self._burst.documents.at(self._burst.sequence_starts[sequences] + self._burst.margins[sequences])

    def _tokens(self, shift: int) -> np.ndarray:
        """This step's tokens from column `shift` on, as a view ``[sequences, width]`` of the burst's."""
        slots, extra = self._burst.slots, self._burst.extra_slots
        first_slot = self._start + self._sequences.start * extra + shift
        size = slots.itemsize
        return np.ndarray(self.shape, slots.dtype, slots, first_slot * size, ((self.shape[1] + extra) * size, size))

    def _paint(self, painting: Painting) -> np.ndarray:
        return painting.paint(self._start, self._stop).reshape(self.shape)


@lru_cache(16)
def _columns(width: int) -> np.ndarray:
    return np.arange(width, dtype=np.int32)
