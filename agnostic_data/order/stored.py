"""The rows of a corpus that is stored whole."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from agnostic_data.errors import warn
from agnostic_data.hashing import digest, random_key
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import PARTS_TOGETHER, Plan
from agnostic_data.order.description import Stored
from agnostic_data.order.shuffle import permute, permute_locally, unpermute, unpermute_locally
from agnostic_data.order.source import Edition, Selection, Shuffle, Source
from agnostic_data.store.documents import Documents

_NUM_STRETCHES, _NUM_DOCUMENTS = 16, 256  # How many stretches of a view are sampled, and how many documents of each.


class StoredRows(Source):
    """The rows of one plan, shuffled anew for each epoch."""

    plan: Plan

    def __init__(self, plan: Plan, name: str, seed: int, shuffle: Shuffle) -> None:
        super().__init__(name, plan.layout, seed, shuffle)
        self.plan = plan
        self.neighbourhoods = None
        if shuffle == "local":
            self.neighbourhoods = plan.neighbourhoods()
            _warn_if_scattered(plan.documents)

    @property
    def num_rows(self) -> int:
        return self.plan.num_rows

    def take(self, epoch: int, places: np.ndarray) -> Selection:
        return Selection([self._edition_in(epoch)], np.zeros_like(places), self._shuffled(epoch, places))

    def places_by_epoch(self, epochs: range, wanted: Intervals) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for epoch in epochs:
            if self.layout.reshuffle or epoch == epochs.start:  # Otherwise each epoch has the same rows.
                indices, sequences = self._edition_in(epoch).plan.sequences_with(wanted)
            yield indices, self._shuffled(epoch, sequences // self.layout.sequences_per_row, backwards=True)

    def first_edition(self) -> Edition:
        return self._edition_in(0)

    def entry(self, layout: int) -> Stored:
        documents = self.plan.documents
        parts = digest(self.neighbourhoods[0])[:16] if self.neighbourhoods else ""
        return Stored(self.name, layout, documents.fingerprint[:16], documents.num_documents, parts)

    def _edition_in(self, epoch: int) -> Edition:
        return self._edition(self.plan, epoch, within_parts=self.neighbourhoods is not None)

    def _shuffled(self, epoch: int, numbers: np.ndarray, backwards: bool = False) -> np.ndarray:
        """The rows at these places, or `backwards` the places of these rows."""
        if self.shuffle is False:
            return numbers
        key = random_key(self.seed, "shuffle", self.name, epoch)
        if self.neighbourhoods:
            return (unpermute_locally if backwards else permute_locally)(numbers, *self.neighbourhoods, key)
        return (unpermute if backwards else permute)(numbers, self.num_rows, key)


def _warn_if_scattered(documents: Documents) -> None:
    """A local shuffle treats each of some stretches of a view as one part. Count the parts that they really lie in."""
    if not documents.remote or documents is documents.base:
        return
    edges = documents.base.part_starts()
    stretches = list(pairwise(np.unique(documents.part_starts()).tolist()))
    most = 0
    for start, stop in stretches[:: len(stretches) // _NUM_STRETCHES + 1]:
        roots = documents.roots(np.linspace(start, stop - 1, _NUM_DOCUMENTS, dtype=np.int64))
        most = max(most, len(np.unique(edges.searchsorted(roots, "right"))))
    if most > PARTS_TOGETHER:
        warn(
            f"{documents.info.name}: this view puts documents of {most:,} parts side by side, so a local shuffle can't "
            "keep to a few parts, and may download each many times. Leave out corpus.shuffle and select in rising "
            "order, or write the view with corpus.save and open that."
        )
