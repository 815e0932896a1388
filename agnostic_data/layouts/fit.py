"""What `pack` and `pad` share: how much of each document goes in a row, and what is left out."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from agnostic_data.errors import DataError, advise, check_choice, counted
from agnostic_data.layouts.frame import Framed, Intervals, where
from agnostic_data.layouts.layout import Cause, Layout, Losses, Plan, Stats
from agnostic_data.ragged import owners, ranges
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.tokenized import PLAIN

Overflow = Literal["split", "truncate", "drop", "error"]


def overflow_for(info: CorpusInfo, overflow: Overflow | None) -> Overflow:
    """Check `overflow`, or choose the default for this kind of corpus."""
    check_choice("overflow", overflow, (None, "split", "truncate", "drop", "error"))
    corpus_type = info.corpus_type
    if overflow == "split" and (corpus_type.sides == 2 or corpus_type.kind == "prompt"):
        raise DataError(
            f'A preference or a prompt can\'t be split. Pass {advise(overflow="truncate")}, "drop" or "error".'
        )
    if overflow is not None:
        return overflow
    if corpus_type.kind == "text":
        return "split"
    return "drop" if corpus_type.kind == "prompt" else "truncate"


@dataclass(frozen=True, kw_only=True, eq=False)
class WholeLayout(Layout):
    """The base of `Pack` and `Pad`, which cut a document only if it is longer than a row."""

    overflow: Overflow

    @property
    def truncates(self) -> bool:
        return self.overflow == "truncate"

    def options_that_keep_all(self) -> dict[str, int | str]:
        return {"overflow": "split"} if self.info.corpus_type.kind == "text" else {}

    def remedy(self, drops: bool = True) -> str:
        corpus_type = self.info.corpus_type
        caps = {"max_prompt": self.frame.max_prompt, "max_response": self.trim.max_response}
        limits = ["length", *(name for name, cap in caps.items() if cap is not None)]
        advice = f"To keep more, raise {' or '.join(limits)}."
        if corpus_type.kind != "text" and self.trim.cut == "end":
            advice += f" To make room by cutting the start of prompts, pass {advise(cut='start')}."
        if drops and corpus_type.kind in ("pair", "chat"):
            advice += " A pair or chat that is left with nothing to learn is dropped."
        return advice


class WholePlan(Plan):
    """The base of their plans, which make a `Fit` of each window."""

    layout: WholeLayout

    def set_totals(self, counts: Counter[str], num_sequences: int, max_segments: int) -> None:
        """Set `stats`, `num_rows` and the other totals from the finished plan's counts."""
        totals = {name: counts[name] for name in Stats.__struct_fields__ if name.startswith(("tokens", "documents"))}
        fill = counts["slots"] / (num_sequences * self.layout.length or 1)
        self.stats = Stats(fill, **totals, max_segments=max_segments)
        self.num_rows = num_sequences // self.layout.sequences_per_row
        self.layout = replace(self.layout, continues=self.stats.documents_split > 0)
        self._num_too_long = counts["too_long"]

    def pieces_with(self, wanted: Intervals, documents: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of some pieces hold the wanted slots. As `sequences_with`, but it returns indices of pieces.

        `documents` and `sizes` describe the pieces, in the order in which `Fit.pieces` gives them.
        """
        firsts, ends = documents.searchsorted(wanted.owners), documents.searchsorted(wanted.owners, "right")
        is_kept = ends > firsts
        num_slots = np.zeros_like(firsts)  # Each piece but a document's last fills a row.
        num_slots[is_kept] = (ends - firsts - 1)[is_kept] * self.layout.length + sizes[ends[is_kept] - 1]
        stops = np.minimum(wanted.stops, num_slots)
        num_before = wanted.starts // self.layout.length  # How many of the document's pieces come before the interval.
        counts = ((stops - 1) // self.layout.length + 1 - num_before) * (stops > wanted.starts)
        return owners(counts), ranges(firsts + num_before, counts)

    def losses(self, numbers: np.ndarray, lengths: np.ndarray) -> Losses:
        return Fit(self, numbers, lengths).losses()

    def why_no_rows(self) -> str:
        lengths = self.documents.lengths(0, self.documents.num_documents)
        shortest = counted(int(lengths[lengths > 0].min()), "token")
        return (
            f"With {advise(f'length={self.layout.length:,}')}, every document ({self.stats.documents_dropped:,}) "
            f"was dropped as too long or as having nothing to learn; the shortest has {shortest}. "
            f"{self.layout.remedy()}"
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
        documents, remedy = self.documents, self.layout.remedy(stats.documents_dropped > 0)
        total = f"{counted(documents.num_documents, 'document')} and {counted(documents.num_tokens, 'token')}"
        return (
            f"{self.layout.name} {' and '.join(losses)}, of {total} in all. {remedy} To accept the loss without a "
            f"warning, pass {advise(overflow=self.layout.overflow)}."
        )


class Fit:
    """How many slots each document of a window keeps. Its pieces, its counts and its losses all follow from that.

    Arrays are ``[documents]``. Each of the three sizes is at most the one before, and 0 for a document that is dropped.
    """

    def __init__(self, plan: WholePlan, numbers: np.ndarray, lengths: np.ndarray) -> None:
        self.layout, self.documents, self._held = plan.layout, plan.documents, plan.held.flags
        self._numbers = numbers
        self._sides = self.layout.info.corpus_type.sides
        self._framed = plan.framed(numbers, lengths)
        self._capped = self.layout.trim.sizes(self._framed)  # After `max_prompt`, `cut` and `max_response`.
        self._fitting = self._after_overflow(self._capped)
        self._learns = self._has_a_target(self._framed, self._fitting)
        # A document with nothing to learn is dropped, and so is a preference that has lost one side.
        is_text = self._framed.masks is None
        self._sizes = self._fitting if is_text else self._fitting * self._over_sides(np.logical_and, self._learns)

    def pieces(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The document, start and size of each piece, in the order of the documents.

        Where a split document goes on in another row, its piece has one token more than `length`: the last target.
        """
        sizes, length = self._sizes, self.layout.length
        if sizes.max(initial=0) <= length:
            kept = np.flatnonzero(sizes)
            return self._numbers[kept], np.zeros_like(kept), sizes[kept]
        pieces_per_document = -(-sizes // length)  # Rounded up.
        own = owners(pieces_per_document)
        starts = ranges(0, pieces_per_document) * length
        return self._numbers[own], starts, np.minimum(sizes[own] - starts, length + 1)

    def counts(self) -> Counter[str]:
        """The counts for `Stats`. Cached plans hold these names."""
        framed, sizes, length = self._framed, self._sizes, self.layout.length
        lengths = framed.lengths
        kept = sizes > 0
        tokens_kept = np.clip(sizes - framed.num_bos, 0, lengths - framed.cut).sum()
        tokens_dropped = lengths[~kept].sum()
        num_nonempty = np.count_nonzero(lengths)
        counts = {
            "slots": sizes.sum(),
            "too_long": np.count_nonzero(self._fitting < self._capped),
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

    def losses(self) -> Losses:
        """The tokens that are not kept, each with its cause."""
        lengths, kept = self._framed.lengths, self._sizes > 0
        uncut = Framed(self.documents, self.layout.frame._replace(max_prompt=None), self._numbers, lengths, self._held)
        can_learn = self._has_a_target(uncut, uncut.sizes)
        can_be_kept = self._over_sides(np.logical_and, can_learn)
        too_long = can_be_kept & (self._fitting == 0) & (self.layout.overflow == "drop")
        no_target_left = can_be_kept & ~self._learns & ~too_long
        stretches: dict[Cause, Intervals] = {
            "too_long": where(too_long, 0, lengths),
            "no_target_left": where(no_target_left, 0, lengths),
            "no_target": where((lengths > 0) & ~can_learn, 0, lengths),
            "other_side": where(can_learn & ~kept & ~too_long & ~no_target_left, 0, lengths),
            **self._cuts(kept),
            "empty": where(lengths == 0, 0, 0),
        }
        needs = {name: values * can_be_kept for name, values in self._needs(uncut).items()}
        return Losses(self._numbers, lengths, ~kept & (lengths > 0), stretches, needs)

    def _after_overflow(self, sizes: np.ndarray) -> np.ndarray:
        """How many of these slots are kept under the rule for overflow."""
        length, rounded = self.layout.length, self.layout.rounded
        if self.layout.overflow == "split":
            return sizes
        sides_share_row = self.layout.packed and self._sides == 2
        needed = np.repeat(rounded(sizes[::2]) + sizes[1::2], 2) if sides_share_row else sizes
        too_long = needed > length
        if not too_long.any():
            return sizes
        if self.layout.overflow == "drop":
            return sizes * ~too_long
        if self.layout.overflow == "error":
            first = too_long.argmax()
            origin = self.documents.origin_of(int(self._numbers[first]))
            raise DataError(
                f"{origin}: this {('preference' if sides_share_row else 'document')} needs {needed[first]:,} "
                f'slots, but length is {length:,}. Raise length, or pass {advise(overflow="truncate")} or "drop" '
                "to cut or skip and count."
            )
        if not sides_share_row:
            return np.minimum(sizes, length)
        # Each side may take half of the row, and also whatever the other side doesn't need.
        half = length // 2 - length // 2 % self.layout.multiple_of
        chosen = np.minimum(sizes[::2], np.maximum(half, length - rounded(sizes[1::2])))
        rejected = np.minimum(sizes[1::2], length - rounded(chosen))
        return np.stack([chosen, rejected], axis=1).reshape(-1)

    def _has_a_target(self, framed: Framed, sizes: np.ndarray) -> np.ndarray:
        """Whether each document has something to learn in its first `sizes` slots. Plain text and prompts count."""
        if framed.masks is None or self.layout.info.corpus_type.kind not in ("pair", "chat"):
            return sizes > 0
        own, starts, stops = framed.learned()
        span_is_kept = np.maximum(starts, 1) < np.minimum(stops, sizes[own])  # Nothing predicts slot 0.
        has_target = framed.masks.conditions == PLAIN
        has_target[own[span_is_kept]] = True
        return has_target & (sizes > 0)

    def _cuts(self, kept: np.ndarray) -> dict[Cause, Intervals]:
        """What is cut from the documents that are `kept`."""
        layout, framed, sizes, capped = self.layout, self._framed, self._sizes, self._capped
        lengths = framed.lengths
        seam, cut = 0 if framed.seam is None else framed.seam, np.broadcast_to(framed.cut, lengths.shape)
        # Two options may cut one prompt. `length` is blamed for what it would cut alone, and `max_prompt` for the rest.
        frame = self.layout.frame._replace(max_prompt=None)
        for_length = layout.trim.framed(
            self.documents, frame, self._numbers, lengths, layout.room, layout.packed, self._held
        ).cut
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
        prompts = uncut.prompt_lengths()
        responses = (uncut.lengths - prompts + uncut.num_eos) * (uncut.masks.conditions != PLAIN)
        slots = self._over_sides(np.add if self.layout.packed else np.maximum, self.layout.rounded(uncut.sizes))
        length_cuts = self.layout.overflow != "split" or self.layout.trim.cut == "start"
        wanted = {
            "length": (slots, self.layout.length if length_cuts else None),
            "max_prompt": (self._over_sides(np.maximum, prompts - uncut.own_bos), self.layout.frame.max_prompt),
            "max_response": (self._over_sides(np.maximum, responses), self.layout.trim.max_response),
        }
        return {name: values * (values > limit) for name, (values, limit) in wanted.items() if limit is not None}

    def _over_sides(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Give both sides of a preference the two sides' combined value. Other documents keep their own."""
        return values if self._sides == 1 else np.repeat(function(values[::2], values[1::2]), 2)
