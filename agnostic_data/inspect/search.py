"""Search documents for a text, by spelling out their tokens a window at a time."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from agnostic_data.errors import DataError, advise, counted, excerpt, warn
from agnostic_data.ragged import offsets_of
from agnostic_data.store.documents import SMALL, Documents
from agnostic_data.tokenizers.spelling import BORDER, Sought
from agnostic_data.tokenizers.tokenizer import Tokenizer

_WINDOW = 1 << 17  # How many tokens are spelled at a time. They should fit in the processor's cache.


def sought_in(documents: Documents, text: str) -> Sought:
    """Check a user's text, and prepare it for a search of any documents that share this tokenizer."""
    if not isinstance(text, str):
        raise DataError(f"find takes one string, not {excerpt(text)}. To search for ids, decode them first.")
    if not text:
        raise DataError("find: the text is empty. Pass the text to look for.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise DataError(f"find: {text[:60]!a} is not valid Unicode, so no document holds it. Pass UTF-8.") from None
    if (tokenizer := documents.info.tokenizer) is None:
        raise DataError(
            f"find needs a tokenizer, and this corpus was made from ids without one. Pass {advise('tokenizer=')} "
            "to ad.tokenize, or to ad.open_corpus for token files."
        )
    return Sought(text, cast(Tokenizer, tokenizer))  # The core knows it only as a `Decoder`.


def documents_with(documents: Documents, sought: Sought, warns: bool = True) -> np.ndarray:
    """The numbers of the documents that hold the text. A warning counts others in which it could be hidden."""
    spellings = sought.spellings
    found, num_doubtful = [np.zeros(0, np.int64)], 0
    for first in range(0, documents.num_documents, SMALL):
        block = _Block(documents, np.arange(first, min(first + SMALL, documents.num_documents)))
        holds, has_unknown = np.zeros((2, len(block.lengths)), bool)
        for ids, places in block.windows(sought):
            holds[block.owners(places[_matches(sought, ids, every=False)[:, 0]])] = True
            if spellings.hides_words:
                has_unknown[block.owners(places[ids == spellings.unknown])] = True
        found.append(first + np.flatnonzero(holds))
        num_doubtful += int(np.count_nonzero(has_unknown & ~holds))
    if num_doubtful and warns:
        warn(
            f"find: the text could also be in {counted(num_doubtful, 'other document')}, inside words that the "
            "tokenizer does not know. Their tokens don't show it. To be sure, search the source files."
        )
    return np.concatenate(found)


def matches_in(documents: Documents, document: int, sought: Sought) -> np.ndarray:
    """``[matches, 2]``: the first and the last token of each match in one document, in order."""
    block = _Block(documents, np.array([document]))
    found = [places[_matches(sought, ids, every=True)] for ids, places in block.windows(sought)]
    return np.unique(np.concatenate(found), axis=0) - block.starts[0]


class _Block:
    """Some documents end to end, with a border before and after each. A *place* is an index into that."""

    def __init__(self, documents: Documents, numbers: np.ndarray) -> None:
        self._documents = documents
        self._addresses, self.lengths = documents.locate(numbers)
        offsets = offsets_of(self.lengths + 1) + 1
        self.starts, self._size = offsets[:-1], int(offsets[-1])

    def owners(self, places: np.ndarray) -> np.ndarray:
        """The index of the document at each place."""
        return self.starts.searchsorted(places, "right") - 1

    def windows(self, sought: Sought) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Ids and their places. Each window repeats enough of the last that every match lies wholly in one."""
        ids = places = np.zeros(0, np.int64)
        for start in range(0, self._size, _WINDOW):
            stop = min(start + _WINDOW, self._size)
            ids = np.concatenate([ids, self._read(start, stop, sought.spellings.border)])
            places = np.concatenate([places, np.arange(start, stop)])
            yield ids, places
            kept: slice | np.ndarray = slice(-sought.reach, None)
            if not sought.spellings.sizes[ids[kept]].all():  # Tokens that spell nothing don't count.
                kept = np.flatnonzero(sought.spellings.sizes[ids])[kept]
            ids, places = ids[kept], places[kept]

    def _read(self, start: int, stop: int, border: int) -> np.ndarray:
        """The ids from one place to another. A long document is read only in part."""
        first, last = np.maximum(self.owners(np.array([start, stop - 1])), 0)
        near = slice(first, last + 1)
        starts, ends = self.starts[near], self.starts[near] + self.lengths[near]
        firsts = np.maximum(starts, start)
        counts = np.maximum(np.minimum(ends, stop) - firsts, 0)
        read = self._documents.gather(self._addresses[near] + firsts - starts, counts, firsts - start, stop - start)
        ids = read.astype(np.int64)  # The border's id may not fit the type of the tokens.
        borders = np.append(0, ends)
        ids[borders[(start <= borders) & (borders < stop)] - start] = border
        return ids


def _matches(sought: Sought, ids: np.ndarray, every: bool) -> np.ndarray:
    """``[matches, 2]``: the first and the last token of `every` match, or else of the first in each document."""
    spelling = sought.spellings.of(ids)
    pattern = sought.pattern_for(spelling)
    spans = []
    match = pattern.search(spelling)
    while match:
        spans.append((match.start(), match.end() - 1))
        resume = match.end() if every else spelling.find(BORDER, match.end())
        match = pattern.search(spelling, resume) if resume >= 0 else None
    if not spans:
        return np.zeros((0, 2), np.int64)
    return sought.spellings.sizes.take(ids).cumsum().searchsorted(spans, "right")
