"""Whole documents, packed tightly into rows."""

from collections.abc import Iterator

import numpy as np

from agnostic_data.corpus.corpus import Corpus
from agnostic_data.errors import DataError, check_int
from agnostic_data.hashing import random_bits, random_key, random_order
from agnostic_data.layouts.best_fit import best_fit
from agnostic_data.layouts.fit import Overflow, WholeDocuments, overflow_for
from agnostic_data.layouts.frame import Auto, Frame, Intervals, frame_for
from agnostic_data.layouts.layout import Pieces, Rows
from agnostic_data.layouts.making import checked_rows, checked_table_and_length
from agnostic_data.layouts.plans import WINDOW, Plan, planned, read_through, windows
from agnostic_data.layouts.trim import NO_TRIM, Cut, Trim, trim_for
from agnostic_data.ragged import groups, offsets_of, owners, ranges
from agnostic_data.store.documents import Table
from agnostic_data.streaming.stream import Stream


def pack(
    corpus: Corpus | Stream,
    length: int,
    *,
    overflow: Overflow | None = None,
    cut: Cut = "end",
    max_response: int | None = None,
    bos: Auto = "auto",
    eos: Auto = "auto",
    pad_id: int | None = None,
    window: int = WINDOW,
) -> Rows:
    """Fit whole documents into rows with little padding, by best-fit decreasing.

    Each document is a segment of its own. The two sides of a preference lie next to each other in one row.

    Args:
        corpus: The documents, or a stream. Prompts are refused, since generation needs a row for each.
        length: How many tokens a row has room for, BOS and EOS included.
        overflow: What happens to a document that is longer than a row: "split" (the default for text), "truncate"
            (the default for pairs, chats and preferences), "drop" or "error".
        cut: With "start", a document that is too long loses the start of its prompt, down to a sixteenth of the row.
            `overflow` then applies if it still doesn't fit. A chat's prompt is all before its last reply.
            With "end", prompts are left as they are, and only `overflow` applies.
        max_response: The most tokens that a response may have, EOS included. A response that is cut gets no EOS.
        bos: Whether to add BOS to each document. "auto" adds it if the tokenizer itself would, but not to chats, nor
            to a document that starts with one.
        eos: Whether to add EOS to each document. "auto" adds it if there is one, but not to chats or prompts, nor to a
            document that ends with one.
        pad_id: The id that fills unused slots. It defaults to the tokenizer's, else to EOS, else to 0.
        window: How many consecutive documents are packed at a time. A row's documents all come from one window.

    >>> import agnostic_data as ad
    >>> batch = ad.Batches(pack(Corpus.from_tokens([[11, 12, 13], [21, 22]]), 6), 1)[0]
    >>> batch["input_ids"].tolist(), batch["segment_ids"].tolist(), batch["loss_weights"].tolist()
    ([[11, 12, 13, 21, 22, 0]], [[1, 1, 1, 2, 2, 0]], [[1.0, 1.0, 0.0, 1.0, 0.0, 0.0]])
    """
    table, length = checked_table_and_length(corpus, length)
    if table.parts.corpus_type.kind == "prompt":
        raise DataError("Generation needs a row for each prompt. Use ad.pad.")
    window = check_int("window", window, 2, WINDOW) // 2 * 2  # Even, so that a preference's sides share a window.
    frame = frame_for(table, bos, eos, pad_id)
    trim = trim_for(table, cut, max_response)
    layout = Pack(table, length, frame, overflow_for(table, overflow), window, trim)
    return checked_rows(corpus, layout, by_default=overflow is None)


class Pack(WholeDocuments):
    """The layout of `pack`. Its plan lists the pieces row by row, and `offsets` says where each row's pieces start."""

    name = "pack"
    packed = True

    def __init__(
        self, table: Table, length: int, frame: Frame, overflow: Overflow, window: int, trim: Trim = NO_TRIM
    ) -> None:
        super().__init__(table, length, frame, overflow, window, trim=trim)
        self._window = window
        self._plan, counts = planned(table, self.description, self._plan_windows)
        self.set_totals(counts, len(self._plan["offsets"]) - 1, int(self._plan["max_segments"][:].max()))

    def _plan_windows(self) -> Iterator[Plan]:
        sides = self.table.parts.corpus_type.sides
        num_pieces = 0
        for number, (documents, lengths) in enumerate(windows(self.table, self._window)):
            fitted = self.fit(documents, lengths)
            # An item is what best-fit places: one piece, or both sides of a preference.
            item_sizes = fitted.sizes if sides == 1 else fitted.sizes[::2] + fitted.sizes[1::2]
            key = random_key("pack", "rows", number)
            items, items_per_row = _arrange(item_sizes, fitted.documents[::sides], self.length, key)
            order = items if sides == 1 else np.stack([2 * items, 2 * items + 1], axis=1).reshape(-1)
            offsets = offsets_of(items_per_row * sides) + num_pieces
            if number > 0:  # The window before this one ended with our first offset.
                offsets = offsets[1:]
            arrays = {
                "documents": fitted.documents[order],
                "starts": fitted.starts[order],
                "sizes": fitted.sizes[order],
                "offsets": offsets,
                "window_rows": np.array([len(items_per_row)]),
                "max_segments": np.array([items_per_row.max(initial=0) * sides]),
            }
            num_pieces += len(order)
            yield Plan(arrays, fitted.counts)

    def pieces(self, sequences: np.ndarray) -> Pieces:
        plan = self._plan
        first_pieces = plan["offsets"][sequences]
        counts = plan["offsets"][sequences + 1] - first_pieces
        wanted = ranges(first_pieces, counts)
        return Pieces(owners(counts), plan["documents"][wanted], plan["starts"][wanted], plan["sizes"][wanted])

    def sequences_with(self, wanted: Intervals) -> tuple[np.ndarray, np.ndarray]:
        plan = self._plan
        # The plan has no index from documents to pieces, so we read through each window that has a wanted document.
        found = [np.zeros(0, np.int64)]
        for number, in_window in groups(wanted.owners // self._window):
            # The pieces are in order by window, though not within one. That is enough to search for a window's edges.
            start, stop = plan["documents"].searchsorted(np.array([number, number + 1]) * self._window).tolist()
            documents = read_through(plan["documents"], start, stop)
            found.append(start + np.flatnonzero(np.isin(documents, wanted.owners[in_window])))
        pieces = np.concatenate(found)
        pieces = pieces[np.lexsort((plan["starts"][pieces], plan["documents"][pieces]))]
        indices, own = self.pieces_with(wanted, plan["documents"][pieces], plan["sizes"][pieces])
        return indices, plan["offsets"].searchsorted(pieces[own], "right") - 1

    def neighbourhoods(self) -> tuple[np.ndarray, int]:
        return offsets_of(self._plan["window_rows"][:]), 1


def _arrange(sizes: np.ndarray, documents: np.ndarray, length: int, key: int) -> tuple[np.ndarray, np.ndarray]:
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
    bins = best_fit(length - (sort_keys >> np.uint64(40)).view(np.int64), length)
    items = np.concatenate([full, short[sort_keys.view(np.int64) & (WINDOW - 1)]])
    bins = np.concatenate([np.arange(len(full)), bins + len(full)])

    # Give the bins random row numbers, or the rows would go from long documents to short ones. Then sort by row.
    rows = random_order(key, bins.max(initial=-1) + 1)[bins]
    row_and_index = rows << 32 | np.arange(len(rows))
    row_and_index.sort()
    return items[row_and_index & 0xFFFFFFFF], np.bincount(rows)
