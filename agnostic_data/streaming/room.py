"""Keep a stream's eras within `max_cache_bytes`."""

import functools
import os

from agnostic_data.errors import DataError, advise, warn
from agnostic_data.store.cache import EraFolder
from agnostic_data.store.documents import Documents
from agnostic_data.streaming.eras import Eras

_FIRST_GROWTH = 4.0  # The bytes on disk that we expect of each byte of source, until an era has been measured.
_MARGIN = 1.1


class Room:
    """Evicts the least recently used eras, so that the one about to be built fits."""

    def __init__(self, eras: Eras, shelf: EraFolder, max_bytes: int) -> None:
        self._eras, self._shelf, self._max_bytes = eras, shelf, max_bytes
        self._has_warned = False
        self._measured: dict[int, tuple[list[int], int]] = {}  # A finished era's times of change, and its size.

    def make(self, place: int) -> bool:
        """Make room for the era at `place`, which the caller is using. False if too many others are in use.

        Eras that are being built count at their likely size.
        """
        shelf = self._shelf
        os.makedirs(shelf.era(place).location, exist_ok=True)  # From here on, all processes leave room for it.
        sizes = {other: self._likely_bytes(other) for other in shelf.places()}
        self._measured = {other: kept for other, kept in self._measured.copy().items() if other in sizes}
        excess = sum(sizes.values()) + sum(shelf.facts.sizes().values()) - self._max_bytes
        for other in sorted(sizes, key=shelf.last_use):
            if excess > 0 and shelf.evict(other):
                excess -= sizes[other]
        return excess <= 0

    def _likely_bytes(self, place: int) -> int:
        if self._shelf.is_finished(place):
            return self._finished_bytes(place)
        found = self._shelf.num_bytes(place)
        # Each era has some files whatever its size, so a larger era grows less than the largest that was measured.
        size = self._eras.size(place % len(self._eras))
        if (largest := self._shelf.recall(None, "largest")) is None:
            return max(found, int(size * _FIRST_GROWTH))
        return max(found, int(largest["disk"] * max(size / largest["source"], 1) * _MARGIN))

    def _finished_bytes(self, place: int) -> int:
        """There may be thousands of small eras, so one's files are added up again only if its folders have changed."""
        times = self._shelf.times_of_change(place)
        kept = self._measured.get(place)
        if kept is None or kept[0] != times:
            kept = self._measured[place] = times, self._shelf.num_bytes(place)
        return kept[1]

    def account_for(self, place: int, documents: Documents) -> None:
        """Count a finished era at its real size, and evict others if it is larger than was expected."""
        self._measure(place, documents)
        if not self.make(place) and not self._has_warned and (found := self._shelf.num_bytes()) > self._max_bytes:
            self._has_warned = True
            warn(
                f"The stream's eras take {found:,} bytes, which is more than "
                f"{advise(f'max_cache_bytes={self._max_bytes:_}')}. All are in use, by a batch that spans several "
                "or by loaders at different steps, so none can be evicted. Raise max_cache_bytes."
            )

    def _measure(self, place: int, documents: Documents) -> None:
        """Note an era's size. Refuse a limit that two eras won't fit in, without waiting for the large ones to come."""
        source, disk = max(self._eras.size(place % len(self._eras)), 1), self._shelf.num_bytes(place)
        largest = self._shelf.recall(None, "largest")
        if largest is None or disk > largest["disk"]:
            self._shelf.remember(None, "largest", {"source": source, "disk": disk})
        tokens = documents.num_tokens * documents.info.dtype.itemsize
        needed = sum(disk + tokens * (size - source) // source for size in self._two_largest)
        if needed > self._max_bytes:
            raise DataError(
                f"max_cache_bytes is {self._max_bytes:,}, but the era in use and the next one need about "
                f"{needed:,} bytes. Pass {advise(f'max_cache_bytes={2 * needed:_}')}, or a smaller era_bytes, "
                "which changes the order."
            )

    @functools.cached_property
    def _two_largest(self) -> list[int]:
        return sorted(map(self._eras.size, range(len(self._eras))))[-2:]
