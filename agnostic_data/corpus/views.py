"""Tables that show another table's tokens as other documents, without copying any."""

from typing import Any

import numpy as np

from agnostic_data.corpus.table import Table
from agnostic_data.hashing import digest, random_bits, random_key, random_uniform
from agnostic_data.ragged import offsets_of


class Chunks(Table):
    """Each document cut into runs of `size` tokens. An empty one gives none."""

    def __init__(self, whole: Table, size: int) -> None:
        self._whole, self._size, self.parts = whole, size, whole.parts
        self._first_chunks = offsets_of(-(-whole.lengths(0, whole.num_documents) // size))
        self.num_documents, self.num_tokens = int(self._first_chunks[-1]), whole.num_tokens
        self.fingerprint = digest(whole.fingerprint, "chunk", size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self._whole, self._size)

    def _owners(self, chunks: np.ndarray) -> np.ndarray:
        return self._first_chunks.searchsorted(chunks, "right") - 1

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners = self._owners(documents)
        addresses, lengths = self._whole.locate(owners)
        skipped = (documents - self._first_chunks[owners]) * self._size
        return addresses + skipped, np.minimum(lengths - skipped, self._size)

    def roots(self, documents: np.ndarray) -> np.ndarray:
        return self._whole.roots(self._owners(documents))

    def record_keys(self) -> np.ndarray:
        return np.arange(self.num_documents)

    def part_starts(self) -> np.ndarray:
        return self._first_chunks[self._whole.part_starts()]


class Share(Table):
    """The documents whose record's hash, as a number from 0 to 1, is at least `low` and less than `high`."""

    def __init__(self, whole: Table, low: float, high: float, seed: int) -> None:
        self._whole, self._bounds, self.parts = whole, (low, high, seed), whole.parts
        self._key = random_key(seed, "split")
        draws = random_uniform(self._key, whole.record_keys())
        self._documents = np.flatnonzero((low <= draws) & (draws < high))
        self.num_documents = len(self._documents)
        self.num_tokens = int(whole.lengths(0, whole.num_documents)[self._documents].sum())
        self.fingerprint = digest(whole.fingerprint, "split", self._documents)

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, (self._whole, *self._bounds)

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._whole.locate(self._documents[documents])

    def roots(self, documents: np.ndarray) -> np.ndarray:
        return self._whole.roots(self._documents[documents])

    def record_keys(self) -> np.ndarray:
        # Hashed, so that a split of a split draws afresh.
        return random_bits(self._key, self._whole.record_keys()[self._documents])

    def part_starts(self) -> np.ndarray:
        return self._documents.searchsorted(self._whole.part_starts())
