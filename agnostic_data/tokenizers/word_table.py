"""A table from words to their ids, in which numpy looks up a whole batch at once, without the GIL."""

from collections.abc import Callable

import numpy as np

from agnostic_data import forks
from agnostic_data.ragged import ranges
from agnostic_data.store.tokenized import Encoded

# A word's *key* is its bytes, filled up to this width with 0xFF, which UTF-8 never has. So no two words share a key.
_WIDTH = 32
_FILLS = np.triu(np.full((_WIDTH + 1, _WIDTH), 0xFF, np.uint8)).view(np.uint64)  # By a word's length.
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93, 0xA0761D6478BD642F], np.uint64)
_SLOT_BITS = 18
_EFFORT_PER_WORD = 10  # A word that is encoded alone takes as long as this many more bytes would.
_ENTRY_BYTES = 110  # What Python needs for an entry of the dict, beyond its word.


class WordTable:
    """Remembers the ids of words. Threads can share it.

    A word's *place* says where its ids are in one long array: their start in the high 32 bits, their count in the low.
    A dict has every word's place. In front of it are *slots*, each with the latest short word whose key hashed to it.

    Args:
        encode: Gives the ids of words that are new.
    """

    def __init__(self, encode: Callable[[list[bytes]], Encoded]) -> None:
        self._encode = encode
        self._lock = forks.Lock()
        self._ids = np.zeros(0, np.uint32)
        self._num_ids = 0
        self._places: dict[bytes, int] = {}
        self._slot_keys = np.zeros((1 << _SLOT_BITS, _WIDTH // 8), np.uint64)
        self._slot_places = np.zeros(1 << _SLOT_BITS, np.int64)
        self.generation = forks.generation()
        self.size = 0  # About how many bytes the words and their ids take.

    def look_up(self, data: bytes, starts: np.ndarray) -> tuple[np.ndarray, int]:
        """Look up the words of `data`, each of which goes from its start to the next one's.

        Returns:
            Their ids, joined, and about how many bytes of whole text take as long to encode as the new words did.
        """
        lengths = np.diff(starts, append=len(data))
        windows = np.ndarray(len(data), f"V{_WIDTH}", data + bytes(_WIDTH), strides=(1,))
        keys = windows[starts].view(np.uint64).reshape(len(starts), -1)
        keys |= _FILLS.take(lengths, axis=0, mode="clip")
        slots = ((keys @ _MULTIPLIERS) >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        with self._lock.here():
            held, places = self._slot_keys.take(slots, axis=0), self._slot_places.take(slots)
        differs = (held != keys).view(np.uint32).ravel()  # The four answers for a key, read as one number.
        missed = np.flatnonzero(np.logical_or(differs, lengths >= _WIDTH))
        bounds = zip(starts[missed].tolist(), (starts[missed] + lengths[missed]).tolist(), strict=True)
        words = [data[start:stop] for start, stop in bounds]
        if new := list(set(words).difference(self._places)):
            self._add(new, self._encode(new))
        places[missed] = list(map(self._places.__getitem__, words))
        short = missed[lengths[missed] < _WIDTH]
        short = short[np.unique(slots[short], return_index=True)[1]]  # One word for each slot.
        with self._lock.here():
            self._slot_keys[slots[short]], self._slot_places[slots[short]] = keys[short], places[short]
        effort = sum(map(len, new)) + _EFFORT_PER_WORD * len(new)
        return self._ids.take(ranges(places >> 32, places & 0xFFFFFFFF)), effort

    def _add(self, words: list[bytes], encoded: Encoded) -> None:
        ids, offsets = encoded
        with self._lock.here():
            start, stop = self._num_ids, self._num_ids + len(ids)
            if stop > len(self._ids):
                self._ids = np.pad(self._ids, (0, stop))
            self._ids[start:stop] = ids
            self._num_ids = stop
            self._places.update(zip(words, ((start + offsets[:-1]) << 32 | np.diff(offsets)).tolist(), strict=True))
            self.size += len(words) * _ENTRY_BYTES + sum(map(len, words)) + 2 * ids.nbytes
