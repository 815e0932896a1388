"""Blocks whose documents are joined in a random order. Any change to that order needs a new ORDER_VERSION."""

import weakref
from collections.abc import Iterator

import numpy as np

from agnostic_data.hashing import digest
from agnostic_data.layouts.blocks import BlocksPlan
from agnostic_data.layouts.cache import WINDOW
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import Pieces, Plan
from agnostic_data.order.shuffle import ORDER_VERSION, permute, unpermute, within_edges

_NUM_KEPT = 3  # A step may lie in two epochs of a source, and reading ahead may reach a third.


class Reshuffled(BlocksPlan):
    """One epoch of some blocks. The tokens are the same in any order, so it has as many rows as they have.

    It holds where each document starts. The order itself is not kept, since `documents_at` computes it.

    Args:
        blocks: The same plan, with the documents in their own order.
        key: What the order is drawn from.
        within_parts: Whether each document stays within its part, so that `blocks.neighbourhoods` still hold.
    """

    def __init__(self, blocks: BlocksPlan, key: int, within_parts: bool) -> None:
        documents = blocks.documents
        self._key = key
        self._edges = documents.part_starts() if within_parts else np.array([0, documents.num_documents])
        self._unshuffled_starts = blocks.starts
        super().__init__(blocks.layout, documents, blocks.held)

    def documents_at(self, places: np.ndarray) -> np.ndarray:
        """The documents at these places of the new order. None crosses an edge."""
        return within_edges(permute, places, self._edges, self._key)

    def _plan_name(self) -> str:
        return f"{super()._plan_name()} reshuffled {digest(ORDER_VERSION, str(self._key), self._edges)}"

    def _sizes_by_window(self) -> Iterator[np.ndarray]:
        for start in range(0, self.documents.num_documents, WINDOW):
            documents = self.documents_at(np.arange(start, min(start + WINDOW, self.documents.num_documents)))
            yield self._unshuffled_starts[documents + 1] - self._unshuffled_starts[documents]

    def pieces(self, sequences: np.ndarray) -> Pieces:
        pieces = super().pieces(sequences)
        return pieces._replace(documents=self.documents_at(pieces.documents))

    def sequences_with(self, wanted: Intervals) -> tuple[np.ndarray, np.ndarray]:
        places = within_edges(unpermute, wanted.owners, self._edges, self._key)
        return super().sequences_with(wanted._replace(owners=places))


# The keys are weak, so that a stream's era can be evicted once its own plan is dropped.
_recent: weakref.WeakKeyDictionary[Plan, dict[tuple[int, bool], Reshuffled]] = weakref.WeakKeyDictionary()


def reshuffled(blocks: Plan, key: int, within_parts: bool) -> Reshuffled:
    """These blocks in another order. The last few orders are kept, since each takes a pass over all the lengths."""
    assert isinstance(blocks, BlocksPlan)
    recent = _recent.get(blocks, {})
    if (key, within_parts) not in recent:
        kept = dict(list(recent.items())[1 - _NUM_KEPT :])  # A new dict, since other threads may be reading the old.
        recent = _recent[blocks] = {**kept, (key, within_parts): Reshuffled(blocks, key, within_parts)}
    return recent[key, within_parts]
