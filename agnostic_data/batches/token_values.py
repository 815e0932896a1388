"""The fields that have a value for each token: token columns, weights, labels and `target_index`."""

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import Contents
from agnostic_data.ragged import owners, ranges
from agnostic_data.store.documents import Documents
from agnostic_data.store.token_columns import LABELS, WEIGHTS, Runs
from agnostic_data.store.tokenized import IGNORED

TARGET_INDEX = "target_index"
_WIDE_BYTES = 32  # With so many bytes in a cell, it pays to write each cell only once.
_BYTES_TOGETHER = 1 << 22  # Small steps are read together, up to this size.


def blank_of(name: str, in_place: bool) -> int:
    """What such a field holds in a cell that has no value."""
    return IGNORED if in_place and name in LABELS else {TARGET_INDEX: -1, WEIGHTS: 1}.get(name, 0)


class TokenValues:
    """One such field, over the cells of some steps.

    Args:
        name: The field's name.
        dtype: The type of one cell's value.
        in_place: Whether a value stands at its own token. Otherwise it stands where its token is a learned target.
        as_labels: Whether it stands one cell later than that, as the labels of transformers do.
        sources: Each source's `Contents`, with the first cell and the width of each of its sequences.
        steps: Each step's first cell, and then the number of cells.
    """

    def __init__(
        self,
        name: str,
        dtype: np.dtype,
        in_place: bool,
        as_labels: bool,
        sources: list[tuple[Contents, np.ndarray, np.ndarray]],
        steps: list[int],
    ) -> None:
        self._name, self._dtype, self._steps, self._blank = name, dtype, steps, blank_of(name, in_place)
        self._shift = 0 if in_place or as_labels else -1
        self._runs: list[tuple[Documents, Runs]] = []  # In each, the destinations are cells, in rising order.
        for contents, first_cells, widths in sources:
            documents = contents.plan.documents
            if name == TARGET_INDEX or name in documents.info.token_columns:
                self._runs += [(documents, runs) for runs in self._runs_of(contents, first_cells, widths, in_place)]
        self._held = range(0), np.zeros(0)

    def _runs_of(self, contents: Contents, first_cells: np.ndarray, widths: np.ndarray, in_place: bool) -> list[Runs]:
        pieces, (addresses, framed) = contents.pieces, contents.located
        if in_place:
            _, starts, stops = contents.piece_columns()
            slots = Intervals(np.arange(len(starts)), pieces.starts, pieces.starts + stops - starts)
        else:
            slots = contents.learned_slots()
        slot_to_cell = first_cells[pieces.sequences] + contents.columns - pieces.starts + self._shift

        def runs(own: np.ndarray, tokens: np.ndarray | int, counts: np.ndarray, first_slots: np.ndarray) -> Runs:
            found = Runs(pieces.documents[own], addresses[own] + tokens, counts, first_slots + slot_to_cell[own])
            return found if counts.all() else found.at(counts > 0)

        tokens, counts, first_slots = framed.runs(*slots, with_eos=self._blank != IGNORED)
        found = [runs(slots.owners.repeat(1 + (framed.seam is not None)), tokens, counts, first_slots)]
        if (
            self._name == WEIGHTS
        ):  # BOS and learned padding have no place, and weigh as much as the first token and EOS.
            has_bos = np.broadcast_to(framed.num_bos, addresses.shape)[slots.owners] > slots.starts
            found.append(runs(slots.owners, 0, has_bos * 1, slots.starts))
            if contents.layout.train_on_padding:
                own = owners(num_padded := np.maximum(widths[pieces.sequences] - pieces.sizes, 0))
                padding = ranges(pieces.starts + pieces.sizes, num_padded)
                found.append(runs(own, framed.lengths[own], np.ones_like(own), padding))
        return found

    def of_step(self, step: int) -> np.ndarray:
        """The values of a step's cells, ``[cells]`` or ``[cells, k]``. The caller keeps them, so ask only once."""
        start, stop = self._steps[step : step + 2]
        if step not in self._held[0]:
            count = _BYTES_TOGETHER // max((stop - start) * self._dtype.itemsize, 1)
            end = min(step + max(count, 1), len(self._steps) - 1)
            if end == step + 1:
                return self._read(start, stop)
            self._held = range(step, end), self._read(start, self._steps[end])
        first = self._steps[self._held[0].start]
        return self._held[1][start - first : stop - first]

    def _read(self, start: int, stop: int) -> np.ndarray:
        found = []
        for documents, all_runs in self._runs:
            runs = all_runs.at(slice(*all_runs.destinations.searchsorted((start, stop)).tolist()))
            found += [(documents, runs._replace(destinations=runs.destinations - start))] if len(runs.counts) else []
        values = self._blanks(stop - start, [runs for _, runs in found])
        for documents, runs in found:
            if self._name == TARGET_INDEX:
                places = documents.places(runs.documents) + runs.addresses - documents.locate(runs.documents)[0]
                values[ranges(runs.destinations, runs.counts)] = ranges(places, runs.counts)
                continue
            try:
                with np.errstate(over="raise"):
                    documents.copy_values(self._name, runs, values)
            except FloatingPointError:
                raise DataError(
                    f"The token column {self._name!r} has a value that is too large for {values.dtype}, which is its "
                    "type in a batch. Scale it down."
                ) from None
        return values

    def _blanks(self, size: int, found: list[Runs]) -> np.ndarray:
        """An array that is blank wherever these runs may leave it so. A run's last cell may be an EOS with no place."""
        if self._blank or len(found) != 1 or self._dtype.itemsize < _WIDE_BYTES:
            return np.full(size, self._blank, self._dtype) if self._blank else np.zeros(size, self._dtype)
        values = np.empty(size, self._dtype)
        *_, counts, starts = found[0]
        as_bytes = values.view(np.uint8)  # These are the quickest to fill.
        for start, stop in zip([0, *(starts + counts - 1).tolist()], [*starts.tolist(), size], strict=True):
            as_bytes[start:stop] = 0
        return values
