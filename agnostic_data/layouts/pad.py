"""One document in each row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, advise, check_choice, check_int
from agnostic_data.layouts.cache import PlanArrays, planned, windows
from agnostic_data.layouts.fit import Fit, Overflow, WholeLayout, WholePlan, overflow_for
from agnostic_data.layouts.frame import NO_TRIM, Auto, Cut, Intervals, frame_for, trim_for
from agnostic_data.layouts.layout import MAX_LENGTH, PARTS_TOGETHER, Layout, Pieces, Plan
from agnostic_data.store.documents import Documents
from agnostic_data.store.info import CorpusInfo


def pad_layout(
    info: CorpusInfo,
    first_token: Callable[[], int | None],
    length: int,
    overflow: Overflow | None,
    max_prompt: int | None,
    cut: Cut,
    max_response: int | None,
    train_on_padding: bool,
    side: str | None,
    bos: Auto,
    eos: Auto,
    pad_id: int | None,
) -> "Pad":
    """Check the options of `ad.pad` for this corpus, and settle their defaults. `first_token` is for `trim_for`."""
    length = check_int("length", length, 1, MAX_LENGTH)
    check_choice("side", side, (None, "right", "left"))
    side = side or ("left" if info.corpus_type.kind == "prompt" else "right")
    check_choice("train_on_padding", train_on_padding, (False, True))
    if train_on_padding and (side == "left" or info.corpus_type.kind == "prompt"):
        raise DataError(
            f"train_on_padding needs padding that follows a response. Use {advise(side='right')}, and pairs or text."
        )
    return Pad(
        info=info,
        length=length,
        trim=trim_for(info, cut, max_response, first_token),
        frame=frame_for(info, bos, eos, pad_id, max_prompt, cut),
        by_default=overflow is None,
        overflow=(overflow := overflow_for(info, overflow)),
        continues=overflow == "split",
        left=side == "left",
        train_on_padding=train_on_padding,
        sequences_per_row=info.corpus_type.sides,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Pad(WholeLayout):
    """The layout of `ad.pad`."""

    name = "pad"
    one_per_sequence = True

    def plan(self, documents: Documents) -> Plan:
        return PadPlan(self, documents)

    def saved_options(self) -> list[Any]:
        return [self.overflow, "left" if self.left else "right", self.train_on_padding]

    def for_classifier(self) -> Layout:
        info, frame = self.info, self.frame
        if self.by_default and self.continues:
            return replace(self, overflow="truncate", continues=False, by_default=False)
        is_bare_pair = info.corpus_type[:2] == ("pair", False) and frame.eos is not None
        if not (is_bare_pair and info.tokenizer and (form := info.tokenizer.pair_form(frame.eos or 0)).separator):
            return self
        is_cut_evenly = self.truncates and self.trim == NO_TRIM and frame.max_prompt is None
        trim = self.trim._replace(cut="longest") if is_cut_evenly else self.trim
        return replace(self, frame=frame._replace(pair=form), trim=trim)


class PadPlan(WholePlan):
    """It has one piece for each sequence."""

    def __init__(self, layout: Pad, documents: Documents) -> None:
        super().__init__(layout, documents)
        self._arrays, counts = planned(documents, self.layout.description, self._plan_windows)
        self.set_totals(counts, len(self._arrays["documents"]), max_segments=1)

    def _plan_windows(self) -> Iterator[PlanArrays]:
        for window in windows(self.documents):
            fit = Fit(self, *window)
            documents, starts, sizes = fit.pieces()
            yield PlanArrays({"documents": documents, "starts": starts, "sizes": sizes}, fit.counts())

    def pieces(self, sequences: np.ndarray) -> Pieces:
        plan = self._arrays
        indices = np.arange(len(sequences))
        return Pieces(indices, plan["documents"][sequences], plan["starts"][sequences], plan["sizes"][sequences])

    def sequences_with(self, wanted: Intervals) -> tuple[np.ndarray, np.ndarray]:
        return self.pieces_with(wanted, self._arrays["documents"], self._arrays["sizes"])

    def neighbourhoods(self) -> tuple[np.ndarray, int]:
        first_sequences = self._arrays["documents"].searchsorted(self.documents.part_starts())
        return first_sequences // self.layout.sequences_per_row, PARTS_TOGETHER
