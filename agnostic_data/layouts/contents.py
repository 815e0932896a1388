"""What lies where in some sequences of a plan. It is all worked out as intervals, without looking at tokens."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from agnostic_data.layouts.frame import Framed, Intervals
from agnostic_data.layouts.layout import Plan
from agnostic_data.ragged import offsets_of


class Contents:
    """The pieces of some sequences, and the intervals of columns that the fields are made from.

    Columns count from a sequence's first token, whichever side the padding is on. A method that takes `widths`
    gets the width of each sequence, and returns intervals whose owners are indices into the sequences.
    `numbering` gives the numbers that users see for documents, if those are not the plan's own.
    """

    def __init__(
        self, plan: Plan, sequences: np.ndarray, numbering: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> None:
        self.plan = plan
        self.layout = layout = plan.layout
        self._numbering = numbering
        self._sequences = sequences
        self.pieces = plan.pieces(sequences)
        piece_offsets = offsets_of(self.pieces.sizes)
        pieces_per_sequence = np.bincount(self.pieces.sequences, minlength=len(sequences))
        sequence_offsets = piece_offsets[offsets_of(pieces_per_sequence)]
        # The column at which each piece starts, and how many columns of each sequence hold tokens.
        self.columns = piece_offsets[:-1] - sequence_offsets[self.pieces.sequences]
        self.used = np.minimum(sequence_offsets[1:] - sequence_offsets[:-1], layout.length)

    @property
    def document_numbers(self) -> np.ndarray:
        """The number that users see for each piece's document."""
        return self.pieces.documents if self._numbering is None else self._numbering(self.pieces.documents)

    @cached_property
    def located(self) -> tuple[np.ndarray, Framed]:
        """For each piece: the address of its document's tokens, and that document in its frame."""
        addresses, lengths = self.plan.documents.locate(self.pieces.documents)
        return addresses, self.plan.framed(self.pieces.documents, lengths)

    @property
    def _framed(self) -> Framed:
        return self.located[1]

    def segments(self, widths: np.ndarray) -> Intervals:
        """The columns of each segment. Tokens attend only within their segment."""
        if self.layout.train_on_padding or not self.layout.isolate:
            stops = widths if self.layout.train_on_padding else self.used
            return Intervals(np.arange(len(widths)), np.zeros_like(widths), stops)
        return self.piece_columns().nonempty()

    def piece_columns(self) -> Intervals:
        """The columns of each piece. The interval is empty for a piece that only supplies a sequence's last target."""
        stops = np.minimum(self.columns + self.pieces.sizes, self.layout.length)
        return Intervals(self.pieces.sequences, self.columns, stops)

    def first_tokens(self, num_passed: np.ndarray | int = 0) -> np.ndarray:
        """The index of each piece's first token in its stored document. BOS and EOS count as the token beside them.

        With `num_passed`, it is that of the token which comes so many columns later.
        """
        framed = self._framed
        firsts = self.pieces.starts + num_passed - framed.num_bos
        after_cut = firsts >= (0 if framed.seam is None else framed.seam)
        return np.clip(firsts + after_cut * framed.cut, 0, framed.lengths - 1)

    def conditions(self, widths: np.ndarray) -> Intervals:
        """The columns that hold a condition, such as a pair's prompt."""
        sequences, starts, stops = self.piece_columns()
        condition_stops = self._framed.condition_stops() - self.pieces.starts + starts
        return Intervals(sequences, starts, np.minimum(condition_stops, stops)).nonempty()

    def learned(self, widths: np.ndarray) -> Intervals:
        """The columns whose target is learned. Each comes just before a learned token of the same segment."""
        pieces = self.pieces
        span_pieces, starts, stops = self._framed.learned()
        # Keep what lies in the piece. Nothing predicts the first token of a segment, so that one is left out.
        starts_segment = self.layout.isolate | (self.columns == 0)
        starts = np.maximum(starts, (pieces.starts + starts_segment)[span_pieces])
        stops = np.minimum(stops, (pieces.starts + pieces.sizes)[span_pieces])
        # Go from a slot of the document to the column that predicts it, which is one to the left.
        shifts = (self.columns - pieces.starts - 1)[span_pieces]
        learned = Intervals(pieces.sequences[span_pieces], starts + shifts, stops + shifts)
        if self.layout.context:
            first_new_columns = self.layout.context * (self._sequences[learned.owners] > 0)
            learned = learned._replace(starts=np.maximum(learned.starts, first_new_columns))
        if self.layout.train_on_padding:
            padding = Intervals(np.arange(len(widths)), self.used - 1, widths - 1)
            learned = Intervals(*map(np.concatenate, zip(learned, padding, strict=True)))
        return learned.nonempty()

    def without_target(self, widths: np.ndarray) -> Intervals:
        """Each column just before a segment. The next token is in another segment, so it can't be the target."""
        if self.layout.left:  # Column -1 is the last of the padding.
            padded = np.flatnonzero(self.used < widths)
            return Intervals(padded, np.full_like(padded, -1), np.zeros_like(padded))
        later_pieces = np.flatnonzero(self.columns if self.layout.isolate else ())
        columns = self.columns[later_pieces]
        return Intervals(self.pieces.sequences[later_pieces], columns - 1, columns)
