"""Turn the indices, the mask or the slice that a user gives into the numbers of the documents to keep."""

from typing import Any

import numpy as np

from agnostic_data.errors import DataError, check_index, counted, excerpt
from agnostic_data.ragged import ranges
from agnostic_data.store.documents import Documents

FILLER = -1  # What a batch gives as the document of padding and filler.


def filler_refusal() -> DataError:
    return DataError(
        'Document -1 is no document: in a batch it marks padding and filler. Keep only batch["document"] >= 0. '
        "For the last document, pass len(corpus) - 1."
    )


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
