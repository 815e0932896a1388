"""The documents joined end to end, and cut into rows."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, advise, check_choice, check_int, counted
from agnostic_data.layouts.cache import PlanArrays, planned, windows
from agnostic_data.layouts.frame import Auto, Intervals, frame_for, where
from agnostic_data.layouts.held import Held
from agnostic_data.layouts.layout import MAX_LENGTH, PARTS_TOGETHER, Cause, Layout, Losses, Pieces, Plan, Stats
from agnostic_data.ragged import offsets_of, owners, ranges
from agnostic_data.store.documents import SMALL, Documents
from agnostic_data.store.info import CorpusInfo

_SMALL_TAIL = 0.01  # A tail below this share of the tokens is dropped without a warning.


def blocks_layout(
    info: CorpusInfo,
    length: int,
    stride: int | None,
    overlap: str,
    reshuffle: bool,
    isolate: bool | None,
    tail: str | None,
    bos: Auto,
    eos: Auto,
    pad_id: int | None,
) -> "Blocks":
    """Check the options of `ad.blocks` for this corpus, and settle their defaults."""
    length = check_int("length", length, 1, MAX_LENGTH)
    check_choice("overlap", overlap, ("learn", "context"))
    check_choice("reshuffle", reshuffle, (False, True))
    check_choice("isolate", isolate, (None, False, True))
    check_choice("tail", tail, (None, "drop", "pad"))
    if info.corpus_type.sides == 2 or info.corpus_type.kind == "prompt":
        raise DataError(
            f"blocks cuts documents anywhere, and preferences and prompts must stay whole. Use {advise('ad.pad')}."
        )
    if isolate is None and (kind := info.corpus_type.kind) != "text":
        raise DataError(
            f"blocks cuts {kind}s anywhere, so some responses would be learned without their prompts. Use "
            f"{advise('ad.pack')}, which keeps them whole. To cut them anyway, pass {advise(isolate=True)} or "
            f"{advise(isolate=False)}."
        )
    stride = length if stride is None else check_int("stride", stride, 1, sys.maxsize)
    return Blocks(
        info=info,
        length=length,
        frame=frame_for(info, bos, eos, pad_id),
        by_default=tail is None,
        stride=stride,
        tail=tail or "drop",
        overlap=overlap,
        reshuffle=bool(reshuffle),
        isolate=isolate or False,
        packed=isolate or False,
        context=max(length - stride, 0) if overlap == "context" else 0,
        continues=True,
        has_padding_targets=isolate or tail == "pad",
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Blocks(Layout):
    """The layout of `ad.blocks`."""

    name = "blocks"
    cuts_anywhere = True

    stride: int
    tail: str
    overlap: str

    def plan(self, documents: Documents) -> Plan:
        return BlocksPlan(self, documents)

    def saved_options(self) -> list[Any]:
        optional = [self.overlap, self.reshuffle] if self.overlap != "learn" or self.reshuffle else []
        return [self.stride, self.isolate, self.tail, *optional]

    def options_that_keep_all(self) -> dict[str, int | str]:
        stride = {"stride": self.length} if self.stride > self.length else {}
        return {**stride, **({"tail": "pad"} if self.tail == "drop" else {})}

    def remedy(self, drops: bool = True) -> str:
        return f"To keep the last tokens, pass {advise(tail='pad')}."


class BlocksPlan(Plan):
    """It holds only each document's offset once all are joined. The rows follow from that."""

    layout: Blocks

    def __init__(self, layout: Blocks, documents: Documents, held: Held | None = None) -> None:
        super().__init__(layout, documents, held)
        arrays, counts = planned(documents, self._plan_name(), self._plan_windows)
        self.starts = arrays["starts"]  # The offset of each document, and then the size of them all.
        self._size = int(self.starts[-1])
        self.num_rows = self._count_rows()
        self.stats = self._count_stats(counts["documents_empty"])
        # The last token has no target, and nor has that of each isolated document.
        reaches_end = self.num_rows > 0 and (self.num_rows - 1) * layout.stride + layout.length >= self._size
        self.layout = replace(self.layout, has_padding_targets=layout.isolate or reaches_end)

    def _plan_name(self) -> str:
        """The plan's key in the cache. Blocks of any length and stride share one plan."""
        frame, apart = self.layout.frame, self.layout.isolate or self.layout.reshuffle
        held = self.held.roles and f" {frame.bos} {frame.eos}{self.held.roles} {apart}"
        return f"stream {frame.num_bos + frame.num_eos}{held}"

    def _num_added(self, places: np.ndarray) -> tuple[np.ndarray | int, np.ndarray | int]:
        """How many BOS and how many EOS are added to the documents at these places."""
        flags = self.held.flags
        return self.layout.frame.num_added(0 if flags is None else flags[self.documents_at(places)])

    def documents_at(self, places: np.ndarray) -> np.ndarray:
        """The documents at these places of the order in which they are joined."""
        return places

    def _sizes_by_window(self) -> Iterator[np.ndarray]:
        """How many slots each document takes, in the order in which they are joined."""
        for documents, lengths in windows(self.documents):
            yield lengths + (lengths > 0) * np.add(*self._num_added(documents))

    def _plan_windows(self) -> Iterator[PlanArrays]:
        num_slots = 0
        for number, sizes in enumerate(self._sizes_by_window()):
            starts = offsets_of(sizes) + num_slots
            num_slots = starts[-1]
            if number > 0:  # The window before this one ended with our first offset.
                starts = starts[1:]
            yield PlanArrays({"starts": starts}, Counter(documents_empty=int(np.count_nonzero(sizes == 0))))

    def _count_rows(self) -> int:
        row_slots = self.layout.length + 1  # One more, for the last target.
        full_rows = max((self._size - row_slots) // self.layout.stride + 1, 0)
        tokens_remain = not full_rows or (full_rows - 1) * self.layout.stride + row_slots < self._size
        next_row_has_target = full_rows * self.layout.stride + 1 < self._size
        return full_rows + 1 if self.layout.tail == "pad" and tokens_remain and next_row_has_target else full_rows

    def _count_stats(self, documents_empty: int) -> Stats:
        stride = self.layout.stride
        row_slots = self.layout.length + 1
        last_row_start = (self.num_rows - 1) * stride
        covered_end = min(last_row_start + row_slots, self._size) if self.num_rows else 0

        def covered_before(offsets: np.ndarray) -> np.ndarray:
            """How many of the slots before each offset are in some row."""
            rows, rest = np.divmod(np.minimum(offsets, covered_end), stride)
            return rows * min(stride, row_slots) + np.minimum(rest, row_slots)

        # Unless rows leave gaps, only documents that reach past the last row can lose anything.
        first_at_risk = 0 if stride > row_slots else self.starts.searchsorted(covered_end, "right") - 1
        starts = self.starts[first_at_risk:]
        nonempty = starts[1:] > starts[:-1]
        num_bos, num_eos = self._num_added(first_at_risk + np.flatnonzero(nonempty))
        token_starts = starts[:-1][nonempty] + num_bos
        token_stops = starts[1:][nonempty] - num_eos
        kept = covered_before(token_stops) - covered_before(token_starts)
        lost = token_stops - token_starts - kept
        dropped = kept == 0
        padding = max(last_row_start + self.layout.length - self._size, 0)
        return Stats(
            fill=1 - padding / (self.num_rows * self.layout.length or 1),
            tokens_kept=self.documents.num_tokens - int(lost.sum()),
            tokens_cut=int(lost[~dropped].sum()),
            tokens_dropped=int(lost[dropped].sum()),
            documents_kept=self.documents.num_documents - documents_empty - int(dropped.sum()),
            documents_cut=int(np.count_nonzero(lost[~dropped])),
            documents_dropped=int(dropped.sum()),
            documents_empty=documents_empty,
            max_segments=None if self.layout.isolate else 1,
        )

    def _documents_in(self, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first document of each sequence, and how many documents it has."""
        sequence_starts = sequences * self.layout.stride
        sequence_stops = np.minimum(sequence_starts + (self.layout.length + 1), self._size)
        first_documents = self.starts.searchsorted(sequence_starts, "right") - 1
        return first_documents, self.starts.searchsorted(sequence_stops) - first_documents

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
        sequence_starts = (sequences * self.layout.stride)[piece_sequences]
        document_starts = self.starts[documents]
        piece_starts = np.maximum(document_starts, sequence_starts)
        piece_stops = np.minimum(self.starts[documents + 1], sequence_starts + (self.layout.length + 1))
        pieces = Pieces(piece_sequences, documents, piece_starts - document_starts, piece_stops - piece_starts)
        if self.stats.documents_empty:
            return Pieces(*(column[pieces.sizes > 0] for column in pieces))
        return pieces

    def sequences_with(self, wanted: Intervals) -> tuple[np.ndarray, np.ndarray]:
        offsets = self.starts[wanted.owners]
        starts = offsets + wanted.starts
        stops = offsets + np.minimum(wanted.stops, self.starts[wanted.owners + 1] - offsets)
        # An interval lies in the rows from the first that ends after its start to the last that begins before its stop.
        firsts = np.maximum((starts - self.layout.length) // self.layout.stride + 1, 0)
        lasts = np.minimum((stops - 1) // self.layout.stride, self.num_rows - 1)
        counts = np.maximum(lasts + 1 - firsts, 0) * (stops > starts)
        return owners(counts), ranges(firsts, counts)

    def losses(self, numbers: np.ndarray, lengths: np.ndarray) -> Losses:
        places = numbers  # With `reshuffle`, other documents stand at these places, and have other lengths.
        num_bos, num_eos = self._num_added(places)
        firsts = self.starts[places] + num_bos  # Where each document's own tokens start.
        lengths = np.maximum(self.starts[places + 1] - num_eos - firsts, 0)
        stride, row_slots, num_rows = self.layout.stride, self.layout.length + 1, self.num_rows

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

    def neighbourhoods(self) -> tuple[np.ndarray, int]:
        part_offsets = self.starts[self.documents.part_starts()]
        first_rows = -(-part_offsets // self.layout.stride)  # Rounded up.
        return np.minimum(first_rows, self.num_rows), PARTS_TOGETHER

    def why_no_rows(self) -> str:
        length = self.layout.length
        return (
            f"The corpus has {counted(self._size, 'token')}, BOS and EOS included, and a row of length {length:,} "
            f"needs {length + 1:,}. Add data, lower length, or pass {advise(tail='pad')}."
        )

    def describe_loss(self) -> str:
        stats, total = self.stats, self.documents.num_tokens
        lost = stats.tokens_cut + stats.tokens_dropped
        # A stride that leaves gaps asks for only some of the tokens.
        if self.layout.stride > self.layout.length + 1 or not lost or lost < _SMALL_TAIL * total:
            return ""
        return (
            f"blocks dropped the last {lost:,} of {counted(total, 'token')}, which don't fill a row. "
            f"{self.layout.remedy()} To drop them without a warning, pass {advise(tail='drop')}."
        )
