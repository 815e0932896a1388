"""What `pack` and `pad` share: how much of each document goes in a row, and what is left out."""

from collections import Counter
from typing import Literal, NamedTuple

import numpy as np

from agnostic_data.errors import DataError, check_choice, counted
from agnostic_data.layouts.frame import Frame, Framed, Intervals
from agnostic_data.layouts.held import Held
from agnostic_data.layouts.layout import Layout, Stats
from agnostic_data.layouts.losses import Cause, Losses, where
from agnostic_data.layouts.trim import NO_TRIM, Trim, prompt_lengths
from agnostic_data.ragged import owners, ranges
from agnostic_data.store.documents import Table
from agnostic_data.store.tokenized import PLAIN

Overflow = Literal["split", "truncate", "drop", "error"]


class Fitted(NamedTuple):
    """The pieces to be placed, in the order of their documents, and the counts for `Stats`. Arrays are ``[pieces]``.

    Where a split document goes on in another row, its piece has one token more than `length`: the row's last target.
    """

    documents: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    counts: Counter[str]


def overflow_for(table: Table, overflow: Overflow | None) -> Overflow:
    """Check `overflow`, or choose the default for this kind of corpus."""
    check_choice("overflow", overflow, (None, "split", "truncate", "drop", "error"))
    corpus_type = table.parts.corpus_type
    if overflow == "split" and (corpus_type.sides == 2 or corpus_type.kind == "prompt"):
        raise DataError('A preference or a prompt can\'t be split. Pass overflow="truncate", "drop" or "error".')
    if overflow is not None:
        return overflow
    if corpus_type.kind == "text":
        return "split"
    return "drop" if corpus_type.kind == "prompt" else "truncate"


class WholeDocuments(Layout):
    """The base of `Pack` and `Pad`, which cut a document only if it is longer than a row."""

    def __init__(
        self, table: Table, length: int, frame: Frame, overflow: Overflow, *options: object, trim: Trim
    ) -> None:
        if trim != NO_TRIM:  # The default stays out of the description, which saved states hold.
            options = (*options, trim)
        super().__init__(table, length, frame, overflow, *options)
        self.trim = trim
        self._overflow = overflow

    def fit(self, documents: np.ndarray, lengths: np.ndarray) -> Fitted:
        """Split, truncate or drop these documents so that every piece fits in a row."""
        framed = self.framed(documents, lengths)
        sizes = self._sizes_that_fit(framed, documents)
        num_too_long = int(np.count_nonzero(sizes < self.trim.sizes(self.table, framed)))
        if self.table.parts.corpus_type.kind in ("pair", "chat"):
            sizes = sizes * _keeps_a_target(framed, sizes)
        if self.table.parts.corpus_type.sides == 2:  # A preference that has lost one side is dropped whole.
            sizes = sizes * np.repeat(sizes.reshape(-1, 2).all(axis=1), 2)
        counts = _count(framed, sizes, self.length)
        counts["too_long"] = num_too_long
        if not counts["documents_split"]:
            kept = np.flatnonzero(sizes)
            return Fitted(documents[kept], np.zeros_like(kept), sizes[kept], counts)
        pieces_per_document = -(-sizes // self.length)  # Rounded up.
        piece_documents = owners(pieces_per_document)
        starts = ranges(0, pieces_per_document) * self.length
        piece_sizes = np.minimum(sizes[piece_documents] - starts, self.length + 1)
        return Fitted(documents[piece_documents], starts, piece_sizes, counts)

    def _sizes_that_fit(self, framed: Framed, documents: np.ndarray) -> np.ndarray:
        """How many slots of each document are kept under the rule for overflow. A dropped document has 0."""
        sizes = self.trim.sizes(self.table, framed)
        length = self.length
        if self._overflow == "split":
            return sizes
        sides_share_row = self.packed and self.table.parts.corpus_type.sides == 2
        needed = np.repeat(sizes[::2] + sizes[1::2], 2) if sides_share_row else sizes
        too_long = needed > length
        if not too_long.any():
            return sizes
        if self._overflow == "drop":
            return sizes * ~too_long
        if self._overflow == "error":
            first = too_long.argmax()
            document = documents[[first]]
            addresses, _ = self.table.locate(document)
            origin = self.table.parts.origin(int(self.table.roots(document)[0]), int(addresses[0]))
            raise DataError(
                f"{origin}: this {'preference' if sides_share_row else 'document'} needs {needed[first]:,} slots, but "
                f'length is {length:,}. Raise length, or pass overflow="truncate" or "drop" to cut or skip and count.'
            )
        if not sides_share_row:
            return np.minimum(sizes, length)
        # Each side may take half of the row, and also whatever the other side doesn't need.
        chosen = np.minimum(sizes[::2], np.maximum(length // 2, length - sizes[1::2]))
        rejected = np.minimum(sizes[1::2], length - chosen)
        return np.stack([chosen, rejected], axis=1).reshape(-1)

    def pieces_with(self, wanted: Intervals, documents: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of some pieces hold the wanted slots. As `sequences_with`, but it returns indices of pieces.

        `documents` and `sizes` describe the pieces, in the order in which `fit` gives them.
        """
        firsts, ends = documents.searchsorted(wanted.owners), documents.searchsorted(wanted.owners, "right")
        is_kept = ends > firsts
        num_slots = np.zeros_like(firsts)  # Each piece but a document's last fills a row.
        num_slots[is_kept] = (ends - firsts - 1)[is_kept] * self.length + sizes[ends[is_kept] - 1]
        stops = np.minimum(wanted.stops, num_slots)
        num_before = wanted.starts // self.length  # How many of the document's pieces come before the interval.
        counts = ((stops - 1) // self.length + 1 - num_before) * (stops > wanted.starts)
        return owners(counts), ranges(firsts + num_before, counts)

    def losses(self, documents: np.ndarray, lengths: np.ndarray) -> Losses:
        # This takes the same decisions as `fit`, and also notes the cause of each.
        table = self.table
        framed = self.framed(documents, lengths)
        uncut = Framed(table, self.frame._replace(max_prompt=None), documents, lengths, self.held.flags)
        sizes = self._sizes_that_fit(framed, documents)
        can_learn, learns = lengths > 0, sizes > 0
        if table.parts.corpus_type.kind in ("pair", "chat"):
            can_learn &= _keeps_a_target(uncut, uncut.sizes)
            learns &= _keeps_a_target(framed, sizes)
        kept = self._over_sides(np.logical_and, learns)
        can_be_kept = self._over_sides(np.logical_and, can_learn)
        too_long = can_be_kept & (sizes == 0) & (self._overflow == "drop")
        no_target_left = can_be_kept & ~learns & ~too_long
        stretches: dict[Cause, Intervals] = {
            "too_long": where(too_long, 0, lengths),
            "no_target_left": where(no_target_left, 0, lengths),
            "no_target": where((lengths > 0) & ~can_learn, 0, lengths),
            "other_side": where(can_learn & ~kept & ~too_long & ~no_target_left, 0, lengths),
            **self._cuts(documents, framed, sizes, kept),
            "empty": where(lengths == 0, 0, 0),
        }
        needs = {name: values * can_be_kept for name, values in self._needs(uncut).items()}
        return Losses(documents, lengths, ~kept & (lengths > 0), stretches, needs)

    def options_that_keep_all(self) -> dict[str, int | str]:
        return {"overflow": "split"} if self.table.parts.corpus_type.kind == "text" else {}

    def _cuts(
        self, documents: np.ndarray, framed: Framed, sizes: np.ndarray, kept: np.ndarray
    ) -> dict[Cause, Intervals]:
        """What is cut from the documents that are `kept`, each with `sizes` slots."""
        table, lengths = self.table, framed.lengths
        seam, cut = 0 if framed.seam is None else framed.seam, np.broadcast_to(framed.cut, lengths.shape)
        # Two options may cut one prompt. `length` is blamed for what it would cut alone, and `max_prompt` for the rest.
        frame = self.frame._replace(max_prompt=None)
        for_length = self.trim.framed(table, frame, documents, lengths, self.length, self.packed, self.held.flags).cut
        capped = self.trim.sizes(table, framed)
        num_kept, num_capped = (np.clip(slots - framed.num_bos, 0, lengths - cut) for slots in (sizes, capped))

        # A row that ends before the seam loses a stretch on each side of the prompt's cut.
        ends_before_seam = kept & (cut > 0) & (num_kept < seam)
        before = where(ends_before_seam, num_kept, seam)
        after = where(kept & (sizes < capped), np.where(ends_before_seam, seam, num_kept) + cut, num_capped + cut)
        both = np.concatenate([before, after], axis=1)
        return {
            "truncated": Intervals(*both[:, both[0].argsort(kind="stable")]),
            "cut_start": where(kept & (for_length > 0), seam, seam + for_length),
            "max_prompt": where(kept & (cut > for_length), seam + for_length, seam + cut),
            "max_response": where(kept & (capped < framed.sizes), num_capped + cut, lengths),
        }

    def _needs(self, uncut: Framed) -> dict[str, np.ndarray]:
        """The least `length`, `max_prompt` and `max_response` that keep each document whole. See `Losses.needs`."""
        if uncut.masks is None:
            return {}
        prompts = prompt_lengths(self.table, uncut.masks)
        responses = (uncut.lengths - prompts + uncut.num_eos) * (uncut.masks.conditions != PLAIN)
        slots = self._over_sides(np.add if self.packed else np.maximum, uncut.sizes)
        length_cuts = self._overflow != "split" or self.trim.cut == "start"
        wanted = {
            "length": (slots, self.length if length_cuts else None),
            "max_prompt": (self._over_sides(np.maximum, prompts - uncut.own_bos), self.frame.max_prompt),
            "max_response": (self._over_sides(np.maximum, responses), self.trim.max_response),
        }
        return {name: values * (values > limit) for name, (values, limit) in wanted.items() if limit is not None}

    def _over_sides(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Give both sides of a preference the two sides' combined value. Other documents keep their own."""
        sides = self.table.parts.corpus_type.sides
        return np.repeat(function.reduce(values.reshape(-1, sides), axis=1), sides)

    def set_totals(self, counts: Counter[str], num_sequences: int, max_segments: int) -> None:
        """Set `stats`, `num_rows` and the other totals from the finished plan's counts."""
        totals = {name: counts[name] for name in Stats.__struct_fields__ if name.startswith(("tokens", "documents"))}
        fill = counts["slots"] / (num_sequences * self.length or 1)
        self.stats = Stats(fill, **totals, max_segments=max_segments)
        self.num_rows = num_sequences // self.sequences_per_row
        self.continues = self.stats.documents_split > 0
        self._num_too_long = counts["too_long"]

    def stand_for_any_table(self) -> None:
        self.stats, self.held = Stats(), Held()
        self.continues = self._overflow == "split"

    def why_no_rows(self) -> str:
        lengths = self.table.lengths(0, self.table.num_documents)
        shortest = counted(int(lengths[lengths > 0].min()), "token")
        return (
            f"With length={self.length:,}, every document ({self.stats.documents_dropped:,}) was dropped as too long "
            f"or as having nothing to learn; the shortest has {shortest}. {self.remedy()}"
        )

    def describe_loss(self) -> str:
        if not self._num_too_long:
            return ""
        stats = self.stats
        losses = []
        if stats.documents_cut:
            losses.append(f"cut {counted(stats.tokens_cut, 'token')} from {counted(stats.documents_cut, 'document')}")
        if stats.documents_dropped:
            tokens = counted(stats.tokens_dropped, "token")
            losses.append(f"dropped {counted(stats.documents_dropped, 'document')} with {tokens}")
        total = f"{counted(self.table.num_documents, 'document')} and {counted(self.table.num_tokens, 'token')}"
        return (
            f"{self.name} {' and '.join(losses)}, of {total} in all. {self.remedy()} "
            f'To accept the loss without a warning, pass overflow="{self._overflow}".'
        )

    def remedy(self) -> str:
        corpus_type = self.table.parts.corpus_type
        caps = {"max_prompt": self.frame.max_prompt, "max_response": self.trim.max_response}
        limits = ["length", *(name for name, cap in caps.items() if cap is not None)]
        advice = f"To keep more, raise {' or '.join(limits)}."
        if corpus_type.kind != "text" and self.trim.cut == "end":
            advice += ' To make room by cutting the start of prompts, pass cut="start".'
        if self.stats.documents_dropped and corpus_type.kind in ("pair", "chat"):
            advice += " A pair or chat that is left with nothing to learn is dropped."
        return advice


def _keeps_a_target(framed: Framed, sizes: np.ndarray) -> np.ndarray:
    """Whether each document has something to learn in its first `sizes` slots. Plain text always counts."""
    assert framed.masks is not None
    documents, starts, stops = framed.learned()
    span_is_kept = np.maximum(starts, 1) < np.minimum(stops, sizes[documents])  # Nothing predicts slot 0.
    has_target = framed.masks.conditions == PLAIN
    has_target[documents[span_is_kept]] = True
    return has_target


def _count(framed: Framed, sizes: np.ndarray, length: int) -> Counter[str]:
    """The counts for `Stats`, if each document keeps `sizes` slots. Cached plans hold these names."""
    lengths = framed.lengths
    kept = sizes > 0
    tokens_kept = np.clip(sizes - framed.num_bos, 0, lengths - framed.cut).sum()
    tokens_dropped = lengths[~kept].sum()
    num_nonempty = np.count_nonzero(lengths)
    counts = {
        "slots": sizes.sum(),
        "tokens_kept": tokens_kept,
        "tokens_cut": lengths.sum() - tokens_kept - tokens_dropped,
        "tokens_dropped": tokens_dropped,
        "documents_kept": np.count_nonzero(kept),
        "documents_cut": np.count_nonzero(kept & (sizes < framed.sizes + framed.cut)),
        "documents_split": np.count_nonzero(sizes > length),
        "documents_dropped": num_nonempty - np.count_nonzero(kept),
        "documents_empty": len(lengths) - num_nonempty,
    }
    return Counter({name: int(count) for name, count in counts.items()})
