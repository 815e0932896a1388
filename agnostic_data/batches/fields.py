"""From the `Contents` of some rows to their six fields and their extras, for every layout.

For one batch, numpy's cost per call would outweigh the work. So a `FieldReader` works out the intervals and copies the
tokens of many steps at once. Each step's `Fields` then builds only what is asked for, as new arrays.

A *cell* is one entry of a field ``[sequences, width]``. A reader numbers its cells from 0, sequence after sequence.
A *slot* is one entry of the reader's array of tokens. A sequence has a slot for each cell, and at least one more.
To *paint* a field is to fill its cells from intervals that each have one value.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.batches.token_values import TokenValues
from agnostic_data.errors import DataError, advise
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import Contents
from agnostic_data.ragged import offsets_of
from agnostic_data.store.gather import SPILL
from agnostic_data.store.token_columns import (
    WEIGHTS,
)

FIELDS = ("input_ids", "targets", "loss_weights", "segment_ids", "positions", "condition_mask")
# The extras that every corpus has. Any other name is a column's.
BUILT_IN: dict[str, np.dtype] = {"document": np.dtype(np.int64), "source": np.dtype(np.int32)}


class Extras(NamedTuple):
    """The fields that say whose tokens a row holds: the document, the source, and columns of either kind."""

    types: Mapping[str, np.dtype]
    per_row: bool  # Whether each is ``[sequences]``. Otherwise it is ``[sequences, width]``.
    by_token: frozenset[str]  # Those that have a value for each token, whatever `per_row` says.
    in_place: bool  # Whether such a value stands at its own token, and not where that is a target.
    as_labels: bool = False  # Whether it stands where `labels` has its token. This saves the format a copy.

    def in_padding(self, name: str) -> np.generic:
        """The value of an extra where there is no document."""
        return self.types[name].type(-1 if name in BUILT_IN else 0)

    def of_pieces(self, name: str, source: int, contents: Contents) -> np.ndarray:
        """The value of an extra for each piece of one source's sequences."""
        documents = contents.pieces.documents
        if name == "document":
            return contents.document_numbers
        if name == "source":
            return np.full(len(documents), source, self.types[name])
        stored = contents.plan.documents.column(name, documents)
        with np.errstate(over="ignore"):
            values = stored.astype(self.types[name], copy=False)
        if values.dtype.kind == "f" and (spoiled := np.isinf(values) & np.isfinite(stored)).any():
            raise DataError(
                f"The column {name!r} is {stored[spoiled][0]} in document {documents[spoiled][0]}, and batches "
                f"hold it as {values.dtype}, which is too small for that. Scale the column with {advise('map=')} "
                "in ad.tokenize."
            )
        return values


class Painting:
    """A field over the cells of some steps, held as sorted and disjoint intervals with `background` between them.

    `steps` has each step's first cell, and then the number of cells.
    """

    def __init__(self, intervals: Intervals, steps: list[int], values: Any, background: np.generic) -> None:
        _, starts, stops = intervals
        # Gaps and intervals alternate, starting and ending with a gap. Value i lies between edges i and i + 1.
        self._edges = np.empty(2 * len(starts) + 2, np.int64)
        self._edges[0] = 0
        self._edges[1:-1:2] = starts
        self._edges[2:-1:2] = stops
        self._edges[-1] = steps[-1]
        self._values = np.full(2 * len(starts) + 1, background)
        self._values[1::2] = values
        self._steps = steps
        # For each step: the last edge that is not after its start, and the first that is not before its stop.
        self._firsts = (self._edges.searchsorted(steps[:-1], "right") - 1).tolist()
        self._lasts = self._edges.searchsorted(steps[1:]).tolist()

    def at(self, cells: np.ndarray) -> np.ndarray:
        """The value at each of these cells."""
        return self._values[self._edges.searchsorted(cells, "right") - 1]

    def paint(self, step: int) -> np.ndarray:
        """The values of a step's cells, as a new flat array."""
        first, last = self._firsts[step], self._lasts[step]
        edges = self._edges[first : last + 1].copy()
        edges[0] = self._steps[step]
        edges[-1] = self._steps[step + 1]
        return self._values[first:last].repeat(edges[1:] - edges[:-1])


class FieldReader:
    """The tokens and intervals of several steps, each worked out once, when a step first needs it.

    Args:
        sources: For each plan: its source's number, its `Contents` and which of the reader's sequences they fill,
            in rising order. A sequence that no source fills is all padding.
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
        self._token_values: dict[str, TokenValues] = {}
        self.weighted = any(WEIGHTS in contents.plan.documents.info.token_columns for contents, _ in self.sources)
        self._shapes = list(zip(num_sequences, widths, strict=True))
        self.step_starts = [0, *accumulate(map(math.prod, self._shapes))]  # In cells, and then the number of cells.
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
        first_sequence = 0
        for step, shape in enumerate(self._shapes):
            yield Fields(self, step, first_sequence, shape, id_dtype)
            first_sequence += shape[0]

    def count_targets(self) -> list[int]:
        """How many targets the plans have in each step. No token is read."""
        if self.weighted:  # A learned token may have the weight 0.
            return [int(np.count_nonzero(fields[WEIGHTS])) for fields in self.steps(np.int32)]
        counts = np.zeros_like(self.widths)
        for contents, sequences in self.sources:
            owners, starts, stops = contents.learned(self.widths[sequences])
            counts[sequences] = np.bincount(owners, stops - starts, len(sequences))
        return np.diff(offsets_of(counts)[self.sequence_starts.searchsorted(self.step_starts)]).tolist()

    @cached_property
    def extra_slots(self) -> int:
        """How many slots each sequence has beyond its width: one for its last target, and any room for a spill.

        A copy *spills* when it writes past the end of its tokens, which lets it copy whole blocks and is quicker.
        """
        num_slots = self.num_cells + len(self.widths)
        is_wide = self.num_cells >= 2 * SPILL * len(self.widths)  # Beside a narrow row, that room costs too much.
        spills = is_wide and len(self.sources) == 1 and _may_spill(self.sources[0][0], num_slots)
        return 1 + SPILL * spills

    @cached_property
    def slots(self) -> np.ndarray:
        """All the tokens, ``[cells + sequences * extra_slots]``."""
        if len(self.sources) == 1:
            contents, sequences = self.sources[0]
            first_slots = self.sequence_starts[sequences] + sequences * self.extra_slots + self.margins[sequences]
            num_slots = self.num_cells + len(self.widths) * self.extra_slots
            return _read_tokens(contents, first_slots, num_slots, self._scattered, spills=self.extra_slots > 1)
        # Read each source into an array of its own, and then join their sequences in the reader's order.
        padding = np.full(self.widths.max() + 1, self.pad, np.min_scalar_type(self.pad))
        slots_by_sequence = [padding[: width + 1] for width in self.widths.tolist()]
        for contents, sequences in self.sources:
            edges = offsets_of(self.widths[sequences] + 1)
            tokens = _read_tokens(contents, edges[:-1] + self.margins[sequences], edges[-1], self._scattered)
            for sequence, start, stop in zip(sequences.tolist(), edges.tolist(), edges[1:].tolist(), strict=False):
                slots_by_sequence[sequence] = tokens[start:stop]
        return np.concatenate(slots_by_sequence)

    def cells(self, intervals_of: Callable[[Contents, np.ndarray], Intervals]) -> Intervals:
        """One kind of interval from every source, as sorted intervals of cells whose owners are the reader's sequences.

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

    @cached_property
    def without_target(self) -> np.ndarray:
        """The cells whose next token is in another segment. Their target is the padding id."""
        return self.cells(Contents.without_target).starts

    @cached_property
    def loss_weights(self) -> Painting:
        return Painting(self.cells(Contents.learned), self.step_starts, 1, np.float32(0))

    @cached_property
    def condition_mask(self) -> Painting:
        return Painting(self.cells(Contents.conditions), self.step_starts, True, np.False_)

    @cached_property
    def _segments(self) -> Intervals:
        return self.cells(Contents.segments)

    @cached_property
    def segment_ids(self) -> Painting:
        """Each sequence numbers its segments from 1. Padding is 0."""
        sequences = self._segments.owners
        first_of_sequence = sequences.searchsorted(sequences)
        numbers = np.arange(1, len(sequences) + 1) - first_of_sequence
        return Painting(self._segments, self.step_starts, numbers, np.int32(0))

    @cached_property
    def segment_columns(self) -> Painting:
        """The column at which each cell's segment starts. Padding gets a huge one, which makes its positions 0."""
        columns = self._segments.starts - self.sequence_starts[self._segments.owners]
        return Painting(self._segments, self.step_starts, columns, np.int32(2**31 - 1))

    @cached_property
    def documents(self) -> Painting:
        """The number of each cell's document in its corpus. Padding is -1."""
        cells = self.cells(lambda contents, _: contents.piece_columns())
        documents = self._in_cell_order([one.document_numbers for one, _ in self.sources])
        return Painting(cells, self.step_starts, documents, np.int64(-1))

    def token_values(self, name: str) -> TokenValues:
        """The weights, or one of `extras.by_token`."""
        if name not in self._token_values:
            sources = [
                (one, (self.sequence_starts[:-1] + self.margins)[own], self.widths[own]) for one, own in self.sources
            ]
            types, _, _, in_place, as_labels = self.extras
            if name == WEIGHTS:
                types, in_place, as_labels = {name: np.dtype(np.float32)}, False, False
            self._token_values[name] = TokenValues(name, types[name], in_place, as_labels, sources, self.step_starts)
        return self._token_values[name]

    def extra_by_cell(self, name: str) -> Painting:
        """An extra, with the value of the document that each cell's input token belongs to."""
        if name not in self._extras_by_cell:
            padding = self.extras.in_padding(name)
            self._extras_by_cell[name] = Painting(
                self._owned_cells, self.step_starts, self._extra_by_piece(name), padding
            )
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
        """Join the sources' arrays ``[pieces]``, in the order in which the pieces lie in the reader."""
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
        self, reader: FieldReader, step: int, first_sequence: int, shape: tuple[int, int], id_dtype: Any
    ) -> None:
        self.reader = reader
        self.step = step  # Counted among the reader's.
        self.shape = shape
        self._sequences = slice(first_sequence, first_sequence + shape[0])
        self._start, self._stop = reader.step_starts[step : step + 2]
        self.id_dtype = id_dtype
        self._names = reader.names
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
        reader = self.reader
        if name == "input_ids":
            return self._tokens(0).astype(self.id_dtype, order="C")
        if name == "targets":
            targets = self._tokens(1).astype(self.id_dtype, order="C")
            if len(reader.without_target):
                first, last = reader.without_target.searchsorted((self._start, self._stop)).tolist()
                targets.reshape(-1)[reader.without_target[first:last] - self._start] = reader.pad
            return targets
        if name == "positions":
            # The column minus the segment's first column, and at least 0. It is done in place to save two arrays.
            starts = self._paint(reader.segment_columns)
            columns = _columns(self.shape[1])
            return np.subtract(columns, np.minimum(starts, columns, out=starts), out=starts)
        if name == WEIGHTS and reader.weighted:
            weights = reader.token_values(name).of_step(self.step).reshape(self.shape)
            return np.multiply(weights, self._paint(reader.loss_weights), out=weights)
        if name in reader.extras.by_token:
            values = reader.token_values(name).of_step(self.step)
            return values.reshape(*self.shape, *values.shape[1:])
        if name in FIELDS:
            return self._paint(getattr(reader, name))
        if name not in reader.extras.types:
            raise KeyError(name)
        if reader.extras.per_row:
            return reader.extra_by_sequence(name)[self._sequences].copy()
        return self._paint(reader.extra_by_cell(name))

    def documents(self, packed: bool) -> np.ndarray:
        """Each cell's document if `packed`, ``[sequences, width]``. Otherwise each sequence's first, ``[sequences]``.

        The number is -1 where there is no document.
        """
        if packed:
            return self._paint(self.reader.documents)
        sequences = self._sequences
        return self.reader.documents.at(self.reader.sequence_starts[sequences] + self.reader.margins[sequences])

    def _tokens(self, shift: int) -> np.ndarray:
        """This step's tokens from column `shift` on, as a view ``[sequences, width]`` of the reader's."""
        slots, extra = self.reader.slots, self.reader.extra_slots
        first_slot = self._start + self._sequences.start * extra + shift
        size = slots.itemsize
        return np.ndarray(self.shape, slots.dtype, slots, first_slot * size, ((self.shape[1] + extra) * size, size))

    def _paint(self, painting: Painting) -> np.ndarray:
        return painting.paint(self.step).reshape(self.shape)


@lru_cache(16)
def _columns(width: int) -> np.ndarray:
    return np.arange(width, dtype=np.int32)


def _may_spill(contents: Contents, num_slots: int) -> bool:
    """Whether the pieces fill all these slots, and each sequence has its pieces in the order of their addresses."""
    if contents.pieces.sizes.sum() != num_slots:
        return False
    addresses, _ = contents.located
    return bool(((addresses[1:] >= addresses[:-1]) | (contents.columns[1:] == 0)).all())


def _read_tokens(
    contents: Contents, sequence_starts: np.ndarray, size: int, scattered: bool, spills: bool = False
) -> np.ndarray:
    """Read the tokens into an array ``[size]`` that is padding elsewhere.

    Each sequence goes at its index in `sequence_starts`. `scattered` says that the reads are in random order.
    `spills` is quicker, for sequences that `_may_spill`. Each needs `SPILL` spare slots behind it, which get any ids.
    """
    pieces = contents.pieces
    frame = contents.layout.frame
    documents = contents.plan.documents
    addresses, framed = contents.located
    piece_slots = sequence_starts[pieces.sequences] + contents.columns

    slot_shifts, piece_stops = piece_slots - pieces.starts, pieces.starts + pieces.sizes
    sources, counts, destinations = framed.runs(slice(None), pieces.starts, piece_stops)
    runs_per_piece = 1 if framed.seam is None else 2
    sources, destinations = (
        sources + addresses.repeat(runs_per_piece),
        destinations + slot_shifts.repeat(runs_per_piece),
    )

    frame_fits_dtype = max(frame.bos or 0, frame.eos or 0, frame.pad) <= np.iinfo(documents.info.dtype).max
    fill = frame.pad if frame_fits_dtype else 0
    tokens = documents.gather(sources, counts, destinations, size, None if spills else fill, scattered)
    if not frame_fits_dtype:  # Widen the tokens first, and then fill in the padding between the copies.
        edges = np.append(np.stack([destinations, destinations + counts], axis=1), size)
        is_padding = np.repeat(np.arange(len(edges)) % 2 == 0, np.diff(edges, prepend=0))
        tokens = np.where(is_padding, np.int32(frame.pad), tokens.astype(np.int32))
    if frame.bos is not None:
        tokens[piece_slots[pieces.starts < framed.num_bos]] = frame.bos
    if frame.eos is not None:
        eos_slots = framed.lengths - framed.cut + framed.num_bos
        tokens[(eos_slots + slot_shifts)[piece_stops > eos_slots]] = frame.eos
    return tokens
