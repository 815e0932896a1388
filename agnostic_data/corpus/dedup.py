"""Find the documents that are equal. Tokens are read a few million at a time, and only their hashes are kept."""

from itertools import pairwise

import numpy as np

from agnostic_data.corpus.views import Selection, sides_of
from agnostic_data.hashing import hash_each, random_bits
from agnostic_data.ragged import offsets_of, ranges
from agnostic_data.store.documents import SMALL, Documents
from agnostic_data.store.tokenized import LossMasks


def content_keys(corpus: Documents) -> np.ndarray:
    """A uint64 hash of each document's ids, or of each preference's. How the ids are stored plays no part."""
    hashes = np.empty(corpus.num_documents, np.uint64)
    for numbers, ((ids, offsets), *_) in corpus.scan():
        wide = ids.astype("<u4", copy=False).data
        hashes[numbers] = hash_each(wide[start:stop] for start, stop in pairwise(offsets.tolist()))
    return hashes if corpus.info.corpus_type.sides == 1 else random_bits(hashes[::2], hashes[1::2])


def without_repeats(corpus: Documents) -> Documents:
    """A view with the first of each set of equal documents, or of equal preferences."""
    kept = np.flatnonzero(~_find_repeats(corpus))
    return Selection(corpus, sides_of(kept, corpus.info.corpus_type.sides), "unique")


def _find_repeats(corpus: Documents) -> np.ndarray:
    """Whether each document, or each preference, is equal to an earlier one."""
    sides = corpus.info.corpus_type.sides
    keys = content_keys(corpus)
    is_repeat = np.zeros(len(keys), bool)
    undecided = np.argsort(keys, kind="stable")
    # Compare each document with the first that has the same hash. If they differ, the hashes collided. Such documents
    # may still equal each other, so the next round compares them among themselves.
    while len(undecided):
        undecided, originals = _followers(undecided, keys)
        in_order = np.argsort(undecided)  # So that the reads go forward through the store.
        for start in range(0, len(in_order), SMALL):
            block = in_order[start : start + SMALL]
            equal = _are_equal(corpus, sides_of(undecided[block], sides), sides_of(originals[block], sides))
            is_repeat[undecided[block]] = equal.reshape(-1, sides).all(axis=1)
        undecided = undecided[~is_repeat[undecided]]
    return is_repeat


def _followers(numbers: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `numbers` whose key an earlier one has, and for each the first with that key. They must be sorted by key."""
    sorted_keys = keys[numbers]
    follows = np.append(False, sorted_keys[1:] == sorted_keys[:-1])
    return numbers[follows], numbers[sorted_keys.searchsorted(sorted_keys[follows])]


def _are_equal(corpus: Documents, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each of `ones` has the ids, the condition and the learned spans of the one beside it in `others`."""
    equal = corpus.locate(ones)[1] == corpus.locate(others)[1]
    alike = np.flatnonzero(equal)
    # The two views have the same lengths, so their scans keep in step.
    scans = (Selection(corpus, documents[alike]).scan() for documents in (ones, others))
    for (numbers, one), (_, other) in zip(*scans, strict=True):
        same = _none_in_each(one.tokens.ids != other.tokens.ids, one.tokens.offsets)
        if one.masks is not None and other.masks is not None:
            same &= _same_masks(one.masks, other.masks)
        equal[alike[numbers]] = same
    return equal


def _same_masks(one: LossMasks, other: LossMasks) -> np.ndarray:
    same = (one.conditions == other.conditions) & (one.span_counts == other.span_counts)
    counts = one.span_counts * same  # Spans are compared only where there are as many on each side.
    spans, other_spans = (masks.spans[ranges(offsets_of(masks.span_counts)[:-1], counts)] for masks in (one, other))
    return same & _none_in_each((spans != other_spans).any(axis=1), offsets_of(counts))


def _none_in_each(flags: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each stretch between two `offsets`, whether none of its flags is set."""
    return np.diff(np.flatnonzero(flags).searchsorted(offsets)) == 0
