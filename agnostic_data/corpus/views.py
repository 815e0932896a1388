"""Views, which show a corpus's tokens as other documents without copying any, and the ways to choose them."""

import fnmatch
import glob
import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np

from agnostic_data.errors import DataError, check_index, counted, excerpt, listing
from agnostic_data.hashing import digest, random_bits, random_key, random_uniform
from agnostic_data.ragged import offsets_of, owners, ranges
from agnostic_data.store.documents import SMALL, Documents
from agnostic_data.store.token_columns import (
    WEIGHTS,
    Runs,
)
from agnostic_data.store.tokenized import PLAIN, LossMasks

FILLER = -1  # What a batch gives as the document of padding and filler.


def filler_refusal() -> DataError:
    return DataError(
        'Document -1 is no document: in a batch it marks padding and filler. Keep only batch["document"] >= 0. '
        "For the last document, pass len(corpus) - 1."
    )


def in_files(corpus: Documents, patterns: list[str]) -> np.ndarray:
    """What `Corpus.in_files` returns."""
    names = corpus.source_files()
    is_wanted = np.zeros(len(names), bool)
    for pattern in patterns:
        forms = (pattern, f"*/{pattern}", f"*/{glob.escape(pattern)}", glob.escape(os.path.abspath(pattern)))
        spellings = ((name, f"/{name}", os.path.abspath(name)) for name in names)
        if not any(found := [any(fnmatch.filter(own, form) for form in forms) for own in spellings]):
            raise DataError(f"None of this corpus's files is {pattern!r}. They are {listing(dict.fromkeys(names), 5)}.")
        is_wanted |= found
    return is_wanted[corpus.files_of(np.arange(corpus.num_documents))[0]]


def sides_of(records: np.ndarray, sides: int) -> np.ndarray:
    """The document numbers of some preferences if `sides` is 2. If it is 1, the numbers are returned as they are.

    >>> sides_of(np.array([3, 0]), 2).tolist()
    [6, 7, 0, 1]
    """
    if sides == 1:
        return records
    documents = records.repeat(2)
    documents *= 2
    documents[1::2] += 1
    return documents


def sliced(corpus: Documents, span: slice) -> np.ndarray:
    """The documents that ``corpus[span]`` has, as int64."""
    given = {"start": span.start, "stop": span.stop, "step": span.step}
    start, stop, step = (None if at is None else check_index(f"The slice's {name}", at) for name, at in given.items())
    if step == 0:
        raise DataError("The slice's step is 0. Leave it out.")
    numbers = range(corpus.num_documents)[start:stop:step]
    return _with_both_sides(corpus, np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.int64))


def selected(corpus: Documents, which: Any) -> np.ndarray:
    """The documents that ``corpus.select(which)`` has, as a new array of int64."""
    if isinstance(which, slice):
        return sliced(corpus, which)
    values = _as_array(which)
    if values.dtype == bool:
        return _masked(corpus, values)
    count = corpus.num_documents
    lowest, highest = int(values.min(initial=0)), int(values.max(initial=0))
    if lowest < -count or highest >= count:
        wrong = highest if highest >= count else lowest
        raise DataError(f"select: there is no document {wrong}; this corpus has {count:,}. Leave it out.")
    documents = values.astype(np.int64)
    if lowest < 0:
        if hasattr(which, "shape") and (documents == FILLER).any():
            raise filler_refusal()
        documents %= count
    return _with_both_sides(corpus, documents)


def _as_array(which: Any) -> np.ndarray:
    """A flat array of whole numbers or of booleans."""
    try:
        if isinstance(which, range):
            return np.arange(which.start, which.stop, which.step)
        values = np.asarray(list(which) if hasattr(which, "__next__") else which)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "biu"):
        raise DataError(
            f"select got {excerpt(which)}. Pass a flat list or array of indices, or of a boolean for each document."
        )
    return values


def _masked(corpus: Documents, mask: np.ndarray) -> np.ndarray:
    """The documents that a mask keeps. A preference is kept only if both of its sides are."""
    if len(mask) != corpus.num_documents:
        raise DataError(
            f"select: the mask has {counted(len(mask), 'value')}, and this corpus has "
            f"{counted(corpus.num_documents, 'document')}. Pass one for each."
        )
    if corpus.info.corpus_type.sides == 1:
        return np.flatnonzero(mask)
    return sides_of(np.flatnonzero(mask[::2] & mask[1::2]), 2)


def _with_both_sides(corpus: Documents, documents: np.ndarray) -> np.ndarray:
    """Add the missing side of each preference.

    A preference goes where either side is first named, and it comes again each time that a side is repeated. So the
    documents [3, 0, 2, 3] become [2, 3, 0, 1, 2, 3].
    """
    if corpus.info.corpus_type.sides == 1 or _are_pairs(documents):
        return documents
    order = np.argsort(documents, kind="stable")
    repeats = np.empty_like(documents)  # How many times each document has been named before.
    repeats[order] = ranges(0, np.unique(documents, return_counts=True)[1])
    _, firsts = np.unique(repeats * corpus.num_documents + documents // 2, return_index=True)
    return sides_of(documents[np.sort(firsts)] // 2, 2)


def _are_pairs(documents: np.ndarray) -> bool:
    chosen, rejected = documents[::2], documents[1::2]
    return len(chosen) == len(rejected) and not (chosen % 2).any() and bool((rejected - chosen == 1).all())


class View(Documents):
    """A corpus that shows the tokens of one other, `whole`. By default it shows each document as it is."""

    cuts = False  # Whether a document may end before the one that it lies in.

    def __init__(self, whole: Documents) -> None:
        self.whole = whole
        self.info, self.parts = whole.info, whole.parts
        self.remote, self.plan_cache = whole.remote, whole.plan_cache
        self.num_splits = whole.num_splits

    def left_out(self) -> Counter[tuple[str, str]]:
        return self.whole.left_out()

    def owners(self, documents: np.ndarray) -> np.ndarray:
        """The document of `whole` that each of these lies in."""
        return documents

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.whole.locate(self.owners(documents))

    def roots(self, documents: np.ndarray) -> np.ndarray:
        return self.whole.roots(self.owners(documents))

    def record_keys(self) -> np.ndarray:
        return self.whole.record_keys()[self.owners(np.arange(self.num_documents))]

    def part_starts(self) -> np.ndarray:
        return self.whole.part_starts()

    def read_masks(self, documents: np.ndarray) -> LossMasks:
        return self.whole.read_masks(self.owners(documents))

    def column(self, name: str, documents: np.ndarray) -> np.ndarray:
        return self.whole.column(name, self.owners(documents))

    def copy_values(self, name: str, runs: Runs, target: np.ndarray) -> None:
        outer = runs._replace(documents=self.owners(runs.documents))
        if self.cuts:  # After a cut, the next place belongs to another token, and not to this document's EOS.
            ends, outer_ends = np.add(*self.locate(runs.documents)), np.add(*self.whole.locate(outer.documents))
            overruns = (runs.addresses + runs.counts > ends) & (ends < outer_ends)
            if name == WEIGHTS and overruns.any():
                eos = Runs(outer.documents, ends - 1, np.ones_like(ends), runs.destinations + runs.counts - 1)
                self.whole.copy_values(name, eos.at(overruns), target)
            outer = outer._replace(counts=runs.counts - overruns).at(runs.counts > overruns)
        if len(outer.counts):
            self.whole.copy_values(name, outer, target)


class Chunks(View):
    """The documents of `whole`, each cut into chunks of `size` tokens. An empty document gives no chunk."""

    cuts = True

    def __init__(self, whole: Documents, size: int) -> None:
        super().__init__(whole)
        self.size = size
        lengths = whole.lengths(0, whole.num_documents)
        chunks_per_document = -(-lengths // size)  # Rounded up.
        self._first_chunks = offsets_of(chunks_per_document)
        self.num_documents = int(self._first_chunks[-1])
        self.num_tokens = whole.num_tokens
        self.fingerprint = digest(whole.fingerprint, "chunk", size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self.whole, self.size)

    def owners(self, documents: np.ndarray) -> np.ndarray:
        return self._first_chunks.searchsorted(documents, "right") - 1

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outer = self.owners(documents)
        addresses, lengths = self.whole.locate(outer)
        tokens_before = (documents - self._first_chunks[outer]) * self.size
        return addresses + tokens_before, np.minimum(lengths - tokens_before, self.size)

    def record_keys(self) -> np.ndarray:
        return np.arange(self.num_documents)

    def part_starts(self) -> np.ndarray:
        return self._first_chunks[self.whole.part_starts()]


class Stretches(View):
    """For each of `outer`, a document of `whole`, so many `lengths` of its tokens from `starts` on. `outer` rises."""

    cuts = True

    def __init__(self, whole: Documents, outer: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
        super().__init__(whole)
        self._outer, self._starts, self._lengths = outer, starts, lengths
        self.num_documents, self.num_tokens = len(outer), int(lengths.sum())
        self.fingerprint = digest(whole.fingerprint, "stretches", outer, starts, lengths)

    def owners(self, documents: np.ndarray) -> np.ndarray:
        return self._outer[documents]

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.whole.locate(self._outer[documents])[0] + self._starts[documents], self._lengths[documents]

    def lengths(self, start: int, stop: int) -> np.ndarray:
        return self._lengths[start:stop].copy()

    def part_starts(self) -> np.ndarray:
        return self._outer.searchsorted(self.whole.part_starts())

    def read_masks(self, documents: np.ndarray) -> LossMasks:
        conditions, counts, spans = super().read_masks(documents)
        starts, lengths, own = self._starts[documents], self._lengths[documents], owners(counts)
        clipped = np.clip(spans - starts[own, None], 0, lengths[own, None])
        # An empty span at the very end says that EOS is learned.
        kept = (clipped[:, 1] > clipped[:, 0]) | (
            (spans[:, 0] == spans[:, 1]) & (spans[:, 0] == (starts + lengths)[own])
        )
        conditions = np.where(conditions == PLAIN, PLAIN, np.clip(conditions - starts, 0, lengths))
        return LossMasks(conditions, np.bincount(own[kept], minlength=len(documents)), clipped[kept])


class Share(View):
    """One side of a split.

    Each record's key is hashed to a number from 0 to 1. This view has the documents whose number is at least `low` and
    less than `high`.
    """

    def __init__(self, whole: Documents, low: float, high: float, seed: int) -> None:
        super().__init__(whole)
        self.low, self.high, self.seed = low, high, seed
        self._key = random_key(seed, "split")
        draws = random_uniform(self._key, whole.record_keys())
        self._documents = np.flatnonzero((low <= draws) & (draws < high))
        self.num_documents = len(self._documents)
        lengths = whole.lengths(0, whole.num_documents)
        self.num_tokens = int(lengths[self._documents].sum())
        self.fingerprint = digest(whole.fingerprint, "split", self._documents)

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, (self.whole, self.low, self.high, self.seed)

    def owners(self, documents: np.ndarray) -> np.ndarray:
        return self._documents[documents]

    def record_keys(self) -> np.ndarray:
        # With the same keys and seed, a split of this view would repeat the draws that chose its documents.
        return random_bits(self._key, self.whole.record_keys()[self._documents])

    def part_starts(self) -> np.ndarray:
        return self._documents.searchsorted(self.whole.part_starts())


class Selection(View):
    """Some documents of `whole`, in any order, and each any number of times.

    Args:
        whole: The corpus to take from.
        documents: Their numbers there, as int64. The array is kept, and must not change.
        method: The method of `Corpus` that chose them, if it may have passed over others.
    """

    def __init__(
        self, whole: Documents, documents: np.ndarray, method: Literal["select", "unique", "split"] | None = None
    ) -> None:
        super().__init__(whole)
        self._documents = documents
        self._method = method
        self.num_splits += method == "split"
        self.num_documents = len(documents)
        self.fingerprint = digest(whole.fingerprint, "select", documents.astype("<i8", copy=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.whole, self._documents, self._method)

    def left_out(self) -> Counter[tuple[str, str]]:
        counts = super().left_out()
        if self._method is None or self._method == "split":  # What one side of a split lacks is on another.
            return counts
        lengths = np.delete(self.whole.lengths(0, self.whole.num_documents), self._documents)
        return counts + Counter(
            {(self._method, "documents"): len(lengths), (self._method, "tokens"): int(lengths.sum())}
        )

    def _blocks(self) -> Iterator[np.ndarray]:
        """The documents' numbers in the whole corpus, few enough at a time that work on them takes little memory."""
        return (self._documents[start : start + SMALL] for start in range(0, self.num_documents, SMALL))

    @cached_property
    def num_tokens(self) -> int:  # type: ignore[override]
        return sum(int(self.whole.locate(block)[1].sum()) for block in self._blocks())

    def has_tokens(self) -> bool:
        """Whether any document has a token. This seldom needs to look at them all."""
        return any(self.whole.locate(block)[1].any() for block in self._blocks())

    def owners(self, documents: np.ndarray) -> np.ndarray:
        return self._documents[documents]

    def part_starts(self) -> np.ndarray:
        return self._part_starts

    @cached_property
    def _part_starts(self) -> np.ndarray:
        edges = self.whole.part_starts()
        return sum((np.sort(block).searchsorted(edges) for block in self._blocks()), np.zeros_like(edges))


class Shuffled(Selection):
    """All the documents of `whole`, in an order drawn from `seed`. A preference moves as one."""

    def __init__(self, whole: Documents, seed: int) -> None:
        sides = whole.info.corpus_type.sides
        order = _lean_order(random_key(seed, "shuffle documents"), whole.num_documents // sides)
        super().__init__(whole, sides_of(order, sides))
        self._seed = seed
        self.num_tokens = whole.num_tokens

    def __reduce__(self) -> tuple[Any, ...]:
        return Shuffled, (self.whole, self._seed)


def _lean_order(key: int, count: int) -> np.ndarray:
    """A random permutation of ``range(count)``, made in half the memory of `random_order` and several times as fast.

    Each uint64 holds a number in its low bits and that number's hash in the rest, so one sort in place orders them.
    """
    low_bits = np.uint64((1 << count.bit_length()) - 1)
    packed = np.arange(count, dtype=np.uint64)
    for start in range(0, count, SMALL):
        block = packed[start : start + SMALL]
        block |= random_bits(key, block) & ~low_bits
    packed.sort()
    packed &= low_bits
    return packed.view(np.int64)
