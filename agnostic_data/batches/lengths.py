"""A length schedule cuts each planned row into shorter ones. A step keeps its tokens, so the order and state do too."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.batches.fields import Fields
from agnostic_data.errors import DataError, advise, check_int
from agnostic_data.layouts.layout import Layout


class ShortRows(Fields):
    """The same cells as `whole` has, in rows of `length`. Each row numbers its own segments and positions.

    A cell keeps its target, so the last cell before a cut still learns the first token after it.
    """

    def __init__(self, whole: Fields, length: int) -> None:
        self._whole = whole
        self._rows_per_sequence = whole.shape[1] // length
        num_rows = whole.shape[0] * self._rows_per_sequence
        super().__init__(whole.reader, whole.step, 0, (num_rows, length), whole.id_dtype)

    def _build(self, name: str) -> np.ndarray:
        if name == "segment_ids":
            segments = self._cut(name)
            num_earlier = np.maximum(segments[:, :1] - 1, 0)
            return np.maximum(segments - num_earlier, 0)
        if name == "positions":
            # Only a segment that began before the cut has positions beyond their columns.
            return np.minimum(self._cut(name), np.arange(self.shape[1], dtype=np.int32))
        if self._whole[name].ndim > 1:
            return self._cut(name)
        values = self._whole[name].repeat(self._rows_per_sequence)  # An extra with one value for each row.
        values[~self._cut("segment_ids").any(axis=1)] = self.reader.extras.in_padding(name)
        return values

    def documents(self, packed: bool) -> np.ndarray:
        by_cell = self._whole.documents(True).reshape(self.shape)
        if packed:
            return by_cell
        return by_cell[np.arange(len(by_cell)), (by_cell >= 0).argmax(axis=1)]

    def _cut(self, name: str) -> np.ndarray:
        return self._whole[name].reshape(*self.shape, *self._whole[name].shape[2:])


class Lengths(NamedTuple):
    """How long the rows of each step are. Steps count as a ramp's do, before any are skipped."""

    whole: int  # The layout's length.
    stages: tuple[tuple[int, int], ...]  # Each length after the step at which it starts, in order.

    @classmethod
    def uncut(cls, whole: int) -> "Lengths":
        return cls(whole, ((0, whole),))

    @property
    def distinct(self) -> tuple[int, ...]:
        """Each length once, in rising order."""
        return tuple(sorted({length for _, length in self.stages}))

    @property
    def cuts_rows(self) -> bool:
        return self.distinct != (self.whole,)

    def at(self, planned_step: int) -> int:
        return self.stages[bisect.bisect_left(self.stages, (planned_step + 1,)) - 1][1]

    def rows_per_place(self, planned_step: int) -> int:
        """How many rows a step makes of each planned row."""
        return self.whole // self.at(planned_step)

    def row_counts(self, sizes: Mapping[int, int]) -> tuple[int, ...]:
        """Each number of rows that a batch may have under a ramp of batch sizes, in rising order."""
        changes = {*sizes, *(step for step, _ in self.stages)}
        size_at = {step: sizes[max(first for first in sizes if first <= step)] for step in changes}
        return tuple(sorted({size * self.rows_per_place(step) for step, size in size_at.items()}))

    def cut(self, planned_step: int, fields: Fields, places: np.ndarray) -> tuple[Fields, np.ndarray]:
        """A step's fields at its length, and for each row the number from which transforms draw.

        A short row is numbered by where its first cell stands in the epoch. Its number is negative, so that it shares
        no random numbers with a whole row, whose number is its place.
        """
        length = self.at(planned_step)
        if length == self.whole:
            return fields, places
        first_cells = places[:, None] * self.whole + np.arange(0, self.whole, length)
        return ShortRows(fields, length), -1 - first_cells.reshape(-1)


def checked_lengths(length: Any, layouts: list[Layout], widths: str | Sequence[int]) -> Lengths:
    """The schedule that the argument `length` asks for. It is refused unless every source's rows can be cut."""
    whole = layouts[0].length
    if length is None:
        return Lengths.uncut(whole)
    given = length if isinstance(length, Mapping) else {0: length}
    stages = {check_int("A step in length", step, 0): check_int("length", one) for step, one in given.items()}
    if 0 not in stages:
        raise DataError(f"length is {length!r}, which gives no length for step 0. Add one.")
    for one in stages.values():
        _check_divides(one, whole)
    lengths = Lengths(whole, tuple(sorted(stages.items())))
    if lengths.cuts_rows:
        _check_can_be_cut(layouts, widths)
    return lengths


def _check_divides(length: int, whole: int) -> None:
    if whole % length == 0:
        return
    below = next(one for one in range(min(length, whole), 0, -1) if whole % one == 0)
    above = next((one for one in range(length, whole + 1) if whole % one == 0), below)
    nearest = " or ".join(map(str, sorted({below, above})))
    raise DataError(f"length has {length}, which does not divide the layout's rows of {whole}. Use {nearest}.")


def _check_can_be_cut(layouts: list[Layout], widths: str | Sequence[int]) -> None:
    remedy = "Take length out of the batches' settings."
    for layout in layouts:
        corpus_type = layout.info.corpus_type
        if corpus_type.sides == 2:
            raise DataError(f"length would cut preferences, whose two sides are compared as wholes. {remedy}")
        if corpus_type.kind == "prompt":
            raise DataError(f"length would cut prompts, which a model must see whole to answer. {remedy}")
        if corpus_type.kind != "text" and not layout.cuts_anywhere:  # With blocks, the user has chosen to cut them.
            raise DataError(
                f"length would cut {corpus_type.kind}s anywhere, so some responses would be learned without their "
                f"prompts. {remedy} Give the length to {advise('ad.pack')}, which keeps them whole. To cut them "
                f"anyway, use {advise('ad.blocks')} with {advise(isolate=True)}."
            )
    if widths not in ("fixed", [layouts[0].length]):
        raise DataError(
            f"length cuts rows of one width into equal parts, and width lets it vary. Pass {advise(width='fixed')}."
        )
