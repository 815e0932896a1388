"""Whole documents, packed tightly into rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, advise, check_int
from agnostic_data.hashing import random_bits, random_key, random_order
from agnostic_data.layouts.best_fit import best_fit
from agnostic_data.layouts.cache import WINDOW, PlanArrays, planned, read_through, windows
from agnostic_data.layouts.fit import Fit, Overflow, WholeLayout, WholePlan, overflow_for
from agnostic_data.layouts.frame import Auto, Cut, Intervals, frame_for, trim_for
from agnostic_data.layouts.layout import MAX_LENGTH, Pieces, Plan
from agnostic_data.ragged import groups, offsets_of, owners, ranges
from agnostic_data.store.documents import Documents
from agnostic_data.store.info import CorpusInfo


def pack_layout(
    info: CorpusInfo,
    first_token: Callable[[], int | None],
    length: int,
    overflow: Overflow | None,
    cut: Cut,
    max_response: int | None,
    bos: Auto,
    eos: Auto,
    pad_id: int | None,
    window: int,
    multiple_of: int,
    max_segments: int | None,
) -> "Pack":
    """Check the options of `ad.pack` for this corpus, and settle their defaults. `first_token` is for `trim_for`."""
    length = check_int("length", length, 1, MAX_LENGTH)
    if info.corpus_type.kind == "prompt":
        raise DataError(f"Generation needs a row for each prompt. Use {advise('ad.pad')}.")
    if length % check_int("multiple_of", multiple_of):
        raise DataError(f"length is {length:,}, which multiple_of={multiple_of} does not divide. Pass a multiple.")
    if max_segments is not None:
        max_segments = check_int("max_segments", max_segments, info.corpus_type.sides)
    return Pack(
        multiple_of=int(multiple_of),
        max_segments=max_segments,
        info=info,
        length=length,
        window=check_int("window", window, 2, WINDOW) // 2 * 2,  # Even, so that a preference's sides share a window.
        frame=frame_for(info, bos, eos, pad_id),
        trim=trim_for(info, cut, max_response, first_token),
        by_default=overflow is None,
        overflow=(overflow := overflow_for(info, overflow)),
        continues=overflow == "split",
        packed=True,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Pack(WholeLayout):
    """The layout of `ad.pack`."""

    name = "pack"

    window: int

    def plan(self, documents: Documents) -> Plan:
        return PackPlan(self, documents)

    def saved_options(self) -> list[Any]:
        return [self.overflow, self.window]


class PackPlan(WholePlan):
    """It lists the pieces row by row, and `offsets` says where each row's pieces start."""

    layout: Pack

    def __init__(self, layout: Pack, documents: Documents) -> None:
        super().__init__(layout, documents)
        self._arrays, counts = planned(documents, self.layout.description, self._plan_windows)
        self.set_totals(counts, len(self._arrays["offsets"]) - 1, int(self._arrays["max_segments"][:].max()))

    def _plan_windows(self) -> Iterator[PlanArrays]:
        sides = self.layout.info.corpus_type.sides
        num_pieces = 0
        for number, window in enumerate(windows(self.documents, self.layout.window)):
            fit = Fit(self, *window)
            documents, starts, sizes = fit.pieces()
            # An item is what best-fit places: one piece, or both sides of a preference.
            taken = self.layout.rounded(np.minimum(sizes, self.layout.length))
            item_sizes = taken if sides == 1 else taken[::2] + taken[1::2]
            most = self.layout.max_segments and self.layout.max_segments // sides
            key = random_key("pack", "rows", number)
            items, items_per_row = _arrange(item_sizes, documents[::sides], self.layout.length, most, key)
            order = items if sides == 1 else np.stack([2 * items, 2 * items + 1], axis=1).reshape(-1)
            offsets = offsets_of(items_per_row * sides) + num_pieces
            if number > 0:  # The window before this one ended with our first offset.
                offsets = offsets[1:]
            arrays = {
                "documents": documents[order],
                "starts": starts[order],
                "sizes": sizes[order],
                "offsets": offsets,
                "window_rows": np.array([len(items_per_row)]),
                "max_segments": np.array([items_per_row.max(initial=0) * sides]),
            }
            num_pieces += len(order)
            yield PlanArrays(arrays, fit.counts())

    def pieces(self, sequences: np.ndarray) -> Pieces:
        plan = self._arrays
        first_pieces = plan["offsets"][sequences]
        counts = plan["offsets"][sequences + 1] - first_pieces
        wanted = ranges(first_pieces, counts)
        return Pieces(owners(counts), plan["documents"][wanted], plan["starts"][wanted], plan["sizes"][wanted])

    def sequences_with(self, wanted: Intervals) -> tuple[np.ndarray, np.ndarray]:
        plan = self._arrays
        # The plan has no index from documents to pieces, so we read through each window that has a wanted document.
        found = [np.zeros(0, np.int64)]
        for number, in_window in groups(wanted.owners // self.layout.window):
            # The pieces are in order by window, though not within one. That is enough to search for a window's edges.
            start, stop = plan["documents"].searchsorted(np.array([number, number + 1]) * self.layout.window).tolist()
            documents = read_through(plan["documents"], start, stop)
            found.append(start + np.flatnonzero(np.isin(documents, wanted.owners[in_window])))
        pieces = np.concatenate(found)
        pieces = pieces[np.lexsort((plan["starts"][pieces], plan["documents"][pieces]))]
        indices, own = self.pieces_with(wanted, plan["documents"][pieces], plan["sizes"][pieces])
        return indices, plan["offsets"].searchsorted(pieces[own], "right") - 1

    def neighbourhoods(self) -> tuple[np.ndarray, int]:
        return offsets_of(self._arrays["window_rows"][:]), 1


def _arrange(
    sizes: np.ndarray, documents: np.ndarray, length: int, most: int | None, key: int
) -> tuple[np.ndarray, np.ndarray]:
    """Put the items in rows. Returns their indices row by row, ``[items]``, and how many each row has, ``[rows]``.

    Each sort packs its columns into one 64-bit number, since numpy sorts those several times faster than it argsorts.
    """
    full = np.flatnonzero(sizes >= length)  # Each of these fills a row alone.
    short = np.flatnonzero(sizes < length)

    # Sort the short items from largest to smallest. A hash breaks ties, or neighbours in the corpus would share rows.
    # A sort key has 24 bits for the room that the item leaves, 20 for the hash and 20 for its index in the window.
    tie_breakers = random_bits(random_key("pack", "ties"), documents[short]) >> np.uint64(44)
    sort_keys = ((length - sizes[short]).view(np.uint64) << np.uint64(40)) | (tie_breakers << np.uint64(20))
    sort_keys |= np.arange(len(short), dtype=np.uint64)
    sort_keys.sort()
    bins = best_fit(length - (sort_keys >> np.uint64(40)).view(np.int64), length, most)
    items = np.concatenate([full, short[sort_keys.view(np.int64) & (WINDOW - 1)]])
    bins = np.concatenate([np.arange(len(full)), bins + len(full)])

    # Give the bins random row numbers, or the rows would go from long documents to short ones. Then sort by row.
    rows = random_order(key, bins.max(initial=-1) + 1)[bins]
    row_and_index = rows << 32 | np.arange(len(rows))
    row_and_index.sort()
    return items[row_and_index & 0xFFFFFFFF], np.bincount(rows)
