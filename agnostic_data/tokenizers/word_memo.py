"""Encode each distinct word once, and look it up after that. `word_cuts` says why the ids are the reference's."""

import functools
from collections.abc import Sequence

import numpy as np

from agnostic_data import forks
from agnostic_data.ragged import offsets_of, ranges
from agnostic_data.store.tokenized import Encoded
from agnostic_data.tokenizers.spot_checks import Encode, SpotCheck
from agnostic_data.tokenizers.word_cuts import WordCuts
from agnostic_data.tokenizers.word_table import WordTable

_END = b"\xfe"  # A word that ends each text. UTF-8 never has this byte.
# No vocabulary has these ids. They stand for the end of a text, and for a word that the cuts don't cover.
_END_ID, _UNCOVERED_ID = 0xFFFFFFFE, 0xFFFFFFFF

_MEMO_BYTES = 96 << 20  # A memo that grows past this is started afresh.
_FEWEST_CHARACTERS = 1 << 12  # A smaller batch is quicker without the memo.
_LONGEST_MEAN_WORD = 48  # In bytes. Longer words seldom come again, as in text without spaces.
_BATCHES_OF_REST = 8  # After a batch that the memo made no quicker, this many are left to the reference.


class WordMemo:
    """Remembers the ids of words, and checks itself against the reference. Threads can share it.

    Args:
        cuts: How to cut texts into words, and how to encode those.
        reference: Encodes whole texts with `tokenizers`.
    """

    def __init__(self, cuts: WordCuts, reference: Encode) -> None:
        self._cuts = cuts
        self._reference = reference
        between = cuts.between.copy()
        between[ord(_END)] = between[:, ord(_END)] = True
        self._between = between.T.ravel()  # By a pair of bytes, read as a little-endian number.
        self._table = self._new_table()
        self._resting = 0  # How many more batches go to the reference. Only speed depends on it, so it has no lock.
        self.spot_check = SpotCheck(reference, "Word-by-word encoding")

    def _new_table(self) -> WordTable:
        return WordTable(functools.partial(_encode_words, self._cuts))

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Encode texts word by word, or leave them to the reference where that is likely to be quicker."""
        if self._resting > 0:
            self._resting -= 1
        elif sum(map(len, texts)) >= _FEWEST_CHARACTERS:
            return self.spot_check.encode(self._encode, texts)
        return self._reference(texts)

    def _encode(self, texts: Sequence[str]) -> Encoded:
        words = self._words(texts)
        if words is None:
            return self._reference(texts)
        # A fork may have caught another thread halfway through a change to the table.
        if self._table.size > _MEMO_BYTES or self._table.generation != forks.generation():
            self._table = self._new_table()
        data, starts = words
        ids, effort = self._table.look_up(data, starts)
        is_end = ids == _END_ID
        ends = np.flatnonzero(is_end)
        encoded = Encoded(ids[~is_end], np.append(0, ends - np.arange(len(ends))))
        uncovered = np.unique(np.searchsorted(ends, np.flatnonzero(ids == _UNCOVERED_ID))).tolist()
        # The work done on new words and on uncovered texts, as a share of what the reference alone would have done.
        if effort / len(data) + len(uncovered) / len(texts) > 0.9:
            self._resting = _BATCHES_OF_REST
        if not uncovered:
            return encoded
        documents = encoded.split()
        for number, whole in zip(uncovered, self._reference([texts[at] for at in uncovered]).split(), strict=True):
            documents[number] = whole
        return Encoded.of(documents)

    def _words(self, texts: Sequence[str]) -> tuple[bytes, np.ndarray] | None:
        """The texts, with `_END` after each, and where their words start. None if they are better left whole."""
        try:
            data = _END.join([*map(str.encode, map(self._cuts.prepare, texts)), b""])
        except UnicodeEncodeError:  # The reference reports it.
            return None
        if self._cuts.ignored:
            array = np.frombuffer(data, np.uint8)
            is_space = functools.reduce(np.logical_or, (array == byte for byte in self._cuts.ignored))
            data = array[np.append(~(is_space[:-1] & is_space[1:]), True)].tobytes()
        pairs = np.ndarray(len(data) - 1, "<u2", data, strides=(1,))
        starts = np.flatnonzero(np.append(True, self._between.take(pairs)))
        return (data, starts) if len(starts) * _LONGEST_MEAN_WORD >= len(data) else None


def _encode_words(cuts: WordCuts, words: list[bytes]) -> Encoded:
    """The ids of each word. `_END`, and a word that is not covered, get the one id that stands for them."""
    texts = {number: text for number, word in enumerate(words) if word != _END and cuts.covers(text := word.decode())}
    encoded, covered = cuts.encode(list(texts.values())), np.fromiter(texts, np.int64)
    counts = np.ones(len(words), np.int64)
    counts[covered] = np.diff(encoded.offsets)
    offsets = offsets_of(counts)
    ids = np.full(offsets[-1], _UNCOVERED_ID, np.uint32)
    ids[ranges(offsets[covered], counts[covered])] = encoded.ids
    if _END in words:
        ids[offsets[words.index(_END)]] = _END_ID
    return Encoded(ids, offsets)
