"""The documents joined end to end, and cut into rows."""

import sys
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

import numpy as np

from agnostic_data.corpus.corpus import Corpus
from agnostic_data.errors import DataError, check_choice, check_int, counted
from agnostic_data.layouts.frame import Auto, Frame, Intervals, frame_for
from agnostic_data.layouts.held import Held
from agnostic_data.layouts.layout import PARTS_TOGETHER, Layout, Pieces, Rows, Stats
from agnostic_data.layouts.losses import Cause, Losses, where
from agnostic_data.layouts.making import checked_rows, checked_table_and_length
from agnostic_data.layouts.plans import Plan, planned, windows
from agnostic_data.ragged import offsets_of, owners, ranges
from agnostic_data.store.documents import SMALL, Table
from agnostic_data.streaming.stream import Stream

_SMALL_TAIL = 0.01  # A tail below this share of the tokens is dropped without a warning.


def blocks(
    corpus: Corpus | Stream,
    length: int,
    *,
    stride: int | None = None,
    overlap: Literal["learn", "context"] = "learn",
    reshuffle: bool = False,
    isolate: bool | None = None,
    tail: Literal["drop", "pad"] | None = None,
    bos: Auto = "auto",
    eos: Auto = "auto",
    pad_id: int | None = None,
) -> Rows:
    """Join the documents end to end, and cut them into rows of equal length, as in most pretraining.

    Row r holds the `length` tokens that start at ``r * stride``. Its last target is the token after those.

    Args:
        corpus: The documents, or a stream. Preferences and prompts are refused, since they must stay whole.
        length: How many tokens a row has, BOS and EOS included.
        stride: How far apart the rows start. It defaults to `length`, and a smaller one gives sliding windows.
        overlap: What happens to a target that two sliding windows share. "learn" learns it in both. "context" gives it
            weight 0 in the later one, so that each target is scored once.
        reshuffle: Whether the documents are joined in a new order in each epoch, drawn from the seed of `Batches`.
            In a stream, documents move only within their era. With ``shuffle="local"``, only within their part.
        isolate: Whether each document in a row is a segment of its own, which doesn't attend to the others. By
            default it is not. Pairs and chats need True or False, since a row may start between prompt and response.
        tail: What happens to the tokens after the last full row. "drop" drops and counts them, and "pad" gives them a
            row with padding. By default they are dropped, with a warning if they are 1% of the tokens or more.
        bos: Whether to add BOS to each document. "auto" adds it if the tokenizer itself would, but not to chats, nor
            to a document that starts with one.
        eos: Whether to add EOS to each document. "auto" adds it if there is one, but not to chats or prompts, nor to a
            document that ends with one.
        pad_id: The id that fills unused slots. It defaults to the tokenizer's, else to EOS, else to 0.

    >>> import agnostic_data as ad
    >>> rows = blocks(Corpus.from_tokens([[5, 6, 7], [8, 9]], eos=2), 3)
    >>> [array.tolist() for array in ad.Batches(rows, 2, shuffle=False, format="xy")[0]]
    [[[5, 6, 7], [2, 8, 9]], [[6, 7, 2], [8, 9, 2]]]
    """
    table, length = checked_table_and_length(corpus, length)
    check_choice("overlap", overlap, ("learn", "context"))
    check_choice("reshuffle", reshuffle, (False, True))
    check_choice("isolate", isolate, (None, False, True))
    check_choice("tail", tail, (None, "drop", "pad"))
    if table.parts.corpus_type.sides == 2 or table.parts.corpus_type.kind == "prompt":
        raise DataError("blocks cuts documents anywhere, and preferences and prompts must stay whole. Use ad.pad.")
    if isolate is None and (kind := table.parts.corpus_type.kind) != "text":
        raise DataError(
            f"blocks cuts {kind}s anywhere, so some responses would be learned without their "
            "prompts. Use ad.pack, which keeps them whole. To cut them anyway, pass isolate=True or isolate=False."
        )
    stride = length if stride is None else check_int("stride", stride, 1, sys.maxsize)
    frame = frame_for(table, bos, eos, pad_id)
    layout = Blocks(table, length, frame, stride, isolate or False, tail or "drop", overlap, bool(reshuffle))
    return checked_rows(corpus, layout, by_default=tail is None)


class Blocks(Layout):
    """The layout of `blocks`. Its plan holds only each document's offset once all are joined. Rows follow from that."""

    name = "blocks"
    continues = True

    def __init__(
        self,
        table: Table,
        length: int,
        frame: Frame,
        stride: int,
        isolate: bool,
        tail: str,
        overlap: str = "learn",
        reshuffle: bool = False,
    ) -> None:
        # Saved states name the last two options only if one of them is set.
        optional = (overlap, reshuffle) if overlap != "learn" or reshuffle else ()
        super().__init__(table, length, frame, stride, isolate, tail, *optional)
        self.context = max(length - stride, 0) if overlap == "context" else 0
        self.reshuffle = reshuffle
        self._stride = stride
        self._tail = tail
        self.isolate = isolate
        self.packed = isolate
        plan, counts = planned(table, self._plan_name(), self._plan_windows)
        self._starts = plan["starts"]  # The offset of each document, and then the size of them all.
        self._size = int(self._starts[-1])
        self.num_rows = self._count_rows()
        self.stats = self._count_stats(counts["documents_empty"])

    def _plan_name(self) -> str:
        """The plan's key in the cache. Blocks of any length and stride share one plan."""
        frame = self.frame
        held = self.held.roles and f" {frame.bos} {frame.eos}{self.held.roles} {self.isolate or self.reshuffle}"
        return f"stream {frame.num_bos + frame.num_eos}{held}"

    def _num_added(self, places: np.ndarray) -> tuple[np.ndarray | int, np.ndarray | int]:
        """How many BOS and how many EOS are added to the documents at these places."""
        flags = self.held.flags
        return self.frame.num_added(0 if flags is None else flags[self.documents_at(places)])

    def documents_at(self, places: np.ndarray) -> np.ndarray:
        """The documents at these places of the order in which they are joined."""
        return places

    def _sizes_by_window(self) -> Iterator[np.ndarray]:
        """How many slots each document takes, in the order in which they are joined."""
        for documents, lengths in windows(self.table):
            yield lengths + (lengths > 0) * np.add(*self._num_added(documents))

    def _plan_windows(self) -> Iterator[Plan]:
        num_slots = 0
        for number, sizes in enumerate(self._sizes_by_window()):
            starts = offsets_of(sizes) + num_slots
            num_slots = starts[-1]
            if number > 0:  # The window before this one ended with our first offset.
                starts = starts[1:]
            yield Plan({"starts": starts}, Counter(documents_empty=int(np.count_nonzero(sizes == 0))))

    def _count_rows(self) -> int:
        row_slots = self.length + 1  # One more, for the last target.
        full_rows = max((self._size - row_slots) // self._stride + 1, 0)
        tokens_remain = not full_rows or (full_rows - 1) * self._stride + row_slots < self._size
        next_row_has_target = full_rows * self._stride + 1 < self._size
        return full_rows + 1 if self._tail == "pad" and tokens_remain and next_row_has_target else full_rows

    def _count_stats(self, documents_empty: int) -> Stats:
        stride = self._stride
        row_slots = self.length + 1
        last_row_start = (self.num_rows - 1) * stride
        covered_end = min(last_row_start + row_slots, self._size) if self.num_rows else 0

        def covered_before(offsets: np.ndarray) -> np.ndarray:
            """How many of the slots before each offset are in some row."""
            rows, rest = np.divmod(np.minimum(offsets, covered_end), stride)
            return rows * min(stride, row_slots) + np.minimum(rest, row_slots)

        # Unless rows leave gaps, only documents that reach past the last row can lose anything.
        first_at_risk = 0 if stride > row_slots else self._starts.searchsorted(covered_end, "right") - 1
        starts = self._starts[first_at_risk:]
        nonempty = starts[1:] > starts[:-1]
        num_bos, num_eos = self._num_added(first_at_risk + np.flatnonzero(nonempty))
        token_starts = starts[:-1][nonempty] + num_bos
        token_stops = starts[1:][nonempty] - num_eos
        kept = covered_before(token_stops) - covered_before(token_starts)
        lost = token_stops - token_starts - kept
        dropped = kept == 0
        padding = max(last_row_start + self.length - self._size, 0)
        return Stats(
            fill=1 - padding / (self.num_rows * self.length or 1),
            tokens_kept=self.table.num_tokens - int(lost.sum()),
            tokens_cut=int(lost[~dropped].sum()),
            tokens_dropped=int(lost[dropped].sum()),
            documents_kept=self.table.num_documents - documents_empty - int(dropped.sum()),
            documents_cut=int(np.count_nonzero(lost[~dropped])),
            documents_dropped=int(dropped.sum()),
            documents_empty=documents_empty,
            max_segments=None if self.isolate else 1,
        )

    def stand_for_any_table(self) -> None:
        self.stats, self.held = Stats(fill=float(self._tail == "drop")), Held()

    def _documents_in(self, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first document of each sequence, and how many documents it has."""
        sequence_starts = sequences * self._stride
        sequence_stops = np.minimum(sequence_starts + (self.length + 1), self._size)
        first_documents = self._starts.searchsorted(sequence_starts, "right") - 1
        return first_documents, self._starts.searchsorted(sequence_stops) - first_documents

    @cached_property
    def _documents_by_sequence(self) -> tuple[np.ndarray, np.ndarray]:
        return self._documents_in(np.arange(self.num_rows))

    def pieces(self, sequences: np.ndarray) -> Pieces:
        # Searching in rising order is far cheaper than at random. So with few rows, we search for them all, once.
        if self.num_rows <= min(SMALL, 64 * len(sequences)):
            first_documents, counts = (column[sequences] for column in self._documents_by_sequence)
        else:
            first_documents, counts = self._documents_in(sequences)
        piece_sequences = owners(counts)
        documents = ranges(first_documents, counts)

        # A piece is where a document and a sequence overlap.
        sequence_starts = (sequences * self._stride)[piece_sequences]
        document_starts = self._starts[documents]
        piece_starts = np.maximum(document_starts, sequence_starts)
        piece_stops = np.minimum(self._starts[documents + 1], sequence_starts + (self.length + 1))
        pieces = Pieces(piece_sequences, documents, piece_starts - document_starts, piece_stops - piece_starts)
        if self.stats.documents_empty:
            return Pieces(*(column[pieces.sizes > 0] for column in pieces))
        return pieces

    def sequences_with(self, wanted: Intervals) -> tuple[np.ndarray, np.ndarray]:
        offsets = self._starts[wanted.owners]
        starts = offsets + wanted.starts
        stops = offsets + np.minimum(wanted.stops, self._starts[wanted.owners + 1] - offsets)
        # An interval lies in the rows from the first that ends after its start to the last that begins before its stop.
        firsts = np.maximum((starts - self.length) // self._stride + 1, 0)
        lasts = np.minimum((stops - 1) // self._stride, self.num_rows - 1)
        counts = np.maximum(lasts + 1 - firsts, 0) * (stops > starts)
        return owners(counts), ranges(firsts, counts)

    def losses(self, documents: np.ndarray, lengths: np.ndarray) -> Losses:
        places = documents  # With `reshuffle`, other documents stand at these places, and have other lengths.
        num_bos, num_eos = self._num_added(places)
        firsts = self._starts[places] + num_bos  # Where each document's own tokens start.
        lengths = np.maximum(self._starts[places + 1] - num_eos - firsts, 0)
        stride, row_slots, num_rows = self._stride, self.length + 1, self.num_rows

        # A row's gap lies between its end and where the next row would start.
        first_rows = firsts // stride
        stop_rows = np.minimum((firsts + lengths - 1) // stride + 1, num_rows)
        counts = np.maximum(stop_rows - first_rows, 0) * (stride > row_slots)
        own = owners(counts)
        row_starts = ranges(first_rows, counts) * stride - firsts[own]
        gaps = Intervals(own, np.maximum(row_starts + row_slots, 0), np.minimum(row_starts + stride, lengths[own]))
        gaps = gaps.nonempty()

        tail_start = (num_rows - 1) * stride + max(stride, row_slots) if num_rows else 0
        before_tail = np.clip(tail_start - firsts, 0, lengths)
        in_gaps = np.bincount(gaps.owners, gaps.stops - gaps.starts, len(places))
        stretches: dict[Cause, Intervals] = {
            "stride": gaps,
            "tail": where(before_tail < lengths, before_tail, lengths),
            "empty": where(lengths == 0, 0, 0),
        }
        return Losses(self.documents_at(places), lengths, (before_tail == in_gaps) & (lengths > 0), stretches, {})

    def options_that_keep_all(self) -> dict[str, int | str]:
        stride = {"stride": self.length} if self._stride > self.length else {}
        return {**stride, **({"tail": "pad"} if self._tail == "drop" else {})}

    def neighbourhoods(self) -> tuple[np.ndarray, int]:
        part_offsets = self._starts[self.table.part_starts()]
        first_rows = -(-part_offsets // self._stride)  # Rounded up.
        return np.minimum(first_rows, self.num_rows), PARTS_TOGETHER

    def why_no_rows(self) -> str:
        return (
            f"The corpus has {counted(self._size, 'token')}, BOS and EOS included, and a row of length {self.length:,} "
            f'needs {self.length + 1:,}. Add data, lower length, or pass tail="pad".'
        )

    def remedy(self) -> str:
        return 'To keep the last tokens, pass tail="pad".'

    def describe_loss(self) -> str:
        stats = self.stats
        lost = stats.tokens_cut + stats.tokens_dropped
        # A stride that leaves gaps asks for only some of the tokens.
        if self._stride > self.length + 1 or not lost or lost < _SMALL_TAIL * self.table.num_tokens:
            return ""
        return (
            f"blocks dropped the last {lost:,} of {counted(self.table.num_tokens, 'token')}, which don't fill a row. "
            f'{self.remedy()} To drop them without a warning, pass tail="drop".'
        )
