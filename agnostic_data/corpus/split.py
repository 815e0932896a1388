"""Divide a corpus among named shares."""

import itertools
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from agnostic_data.corpus.dedup import content_keys
from agnostic_data.corpus.memory import FROM_TOKENS
from agnostic_data.corpus.views import Selection, Share
from agnostic_data.errors import DataError, advise, check_int, check_number, counted, excerpt, listing, suggest
from agnostic_data.hashing import digest, hash_each, random_key, random_uniform
from agnostic_data.store.documents import Documents
from agnostic_data.store.origins import RECORDS_PER_MEMBER, Lineage

WAYS = ("record", "chunk", "content", "chunk_content")  # What `by` may be, besides the name of a column.


def split(corpus: Documents, shares: Mapping[str, float], seed: int, by: str | None) -> dict[str, Documents]:
    """The view that each share gets. The arguments are those of `Corpus.split`."""
    if not isinstance(shares, Mapping) or not shares:
        raise DataError(f'shares is {shares!r}. Pass a dict such as {{"train": 0.99, "validation": 0.01}}.')
    weights = [check_number(f"The share of {name!r}", shares[name]) for name in shares]
    seed = check_int("seed", seed, 0)
    _check_by(corpus, by)
    running_totals = list(itertools.accumulate(weights))
    total = running_totals[-1] or 1
    edges = [0.0, *(running_total / total for running_total in running_totals)]
    views = dict(zip(shares, _sides(corpus, edges, seed, by), strict=True))
    for name, view in views.items():
        if not view.num_tokens:
            raise DataError(
                f"The split {name!r} gets no tokens from {counted(corpus.num_documents, 'document')}. "
                f"Raise its share, or {_way_to_more_groups(corpus, by)}."
            )
    return views


def _check_by(corpus: Documents, by: str | None) -> None:
    known = [*WAYS, *corpus.info.column_types]
    if by is None and _parts_a_record(corpus):
        raise DataError(
            "This corpus has several chunks or copies of one record, so a split could train on one and hold out "
            f"another. Pass {advise(by='record')} to keep them together, or {advise(by='chunk')} to place each by "
            "itself."
        )
    if by is not None and (not isinstance(by, str) or by not in known):
        raise DataError(
            f"by is {excerpt(by)}.{suggest(by, known)} Pass one of {listing(known)}. To split by another field, "
            f"name it in {advise('columns=')} when you tokenize."
        )


def _parts_a_record(corpus: Documents) -> bool:
    """Whether two documents of one record have different `record_keys`, as after `chunk` or `concat`."""
    records, keys = _record_numbers(corpus), corpus.record_keys()
    order = np.argsort(records, kind="stable")
    return bool(((np.diff(records[order]) == 0) & (np.diff(keys[order]) != 0)).any())


def _way_to_more_groups(corpus: Documents, by: str | None) -> str:
    if by == "content" and len(np.unique(_record_numbers(corpus))) > len(np.unique(_keys(corpus, by))):
        return f"pass {advise(by='record')}, since records that share a document go to one view"
    if by in (None, "record", "content") and corpus.info.corpus_type.kind == "text":
        return (
            f"make more documents first {advise('with corpus.chunk(size)', elsewhere='with the key chunk')}, and "
            f"pass {advise(by='chunk')}"
        )
    return "add data"


def _sides(corpus: Documents, edges: list[float], seed: int, by: str | None) -> Iterator[Documents]:
    """Each document draws a number from 0 to 1. Yields a view of those whose draws lie between each two edges."""
    if by is None or by == "chunk":
        yield from (Share(corpus, low, high, seed) for low, high in itertools.pairwise(edges))
        return
    purpose = by.removeprefix("chunk_") if by in WAYS else "column"
    draws = random_uniform(random_key(seed, "split", purpose, corpus.num_splits), _keys(corpus, by))
    for low, high in itertools.pairwise(edges):
        yield Selection(corpus, np.flatnonzero((low <= draws) & (draws < high)), "split")


def _keys(corpus: Documents, by: str) -> np.ndarray:
    """A number for each document, which is the same for those that must stay together."""
    if by == "record":
        return _record_numbers(corpus)
    if by not in WAYS:
        return _value_keys(corpus.column(by, np.arange(corpus.num_documents)))
    keys = content_keys(corpus).repeat(corpus.info.corpus_type.sides)
    return _linked(keys, _record_numbers(corpus)) if by == "content" else keys


def _value_keys(values: np.ndarray) -> np.ndarray:
    """A uint64 for each value of a column. 2.0 has the key of 2, since more data may turn the column into floats."""
    if values.dtype.hasobject:
        return hash_each(map(str.encode, values))
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    is_whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
    return np.where(is_whole, np.where(is_whole, values, 0).astype(np.int64), values.view(np.int64)).view(np.uint64)


def _linked(keys: np.ndarray, records: np.ndarray) -> np.ndarray:
    """For each document, the lowest key that it can reach through documents of one record and documents of one key.

    >>> _linked(np.array([7, 5, 5, 3, 9]), np.array([0, 0, 1, 1, 2])).tolist()
    [3, 3, 3, 3, 9]
    """
    order = np.argsort(records, kind="stable")
    ties = np.flatnonzero((np.diff(records[order]) == 0) & (np.diff(keys[order]) != 0))
    if not len(ties):
        return keys
    distinct, nodes = np.unique(keys, return_inverse=True)
    ends = nodes[order[[ties, ties + 1]]]
    # Union-find on all ties at once: hang each tie's higher root under its lower one, then shorten every path.
    roots = np.arange(len(distinct))
    while ends.size:
        np.minimum.at(roots, ends.max(axis=0), ends.min(axis=0))
        while not np.array_equal(shorter := roots[roots], roots):
            roots = shorter
        ends = roots[ends]
        ends = ends[:, ends[0] != ends[1]]
    return distinct[roots[nodes]]


def _record_numbers(corpus: Documents) -> np.ndarray:
    """The number of each document's record. Saving a corpus does not change it.

    If several members of a join hold the same record, it gets its number in the first of them.
    """
    records, _ = corpus.records_and_lines(np.arange(corpus.num_documents))
    if len(lineages := corpus.lineages) == 1:
        return records
    seen: dict[str | int, int] = {}
    firsts = np.array([seen.setdefault(_identity(one) or member, member) for member, one in enumerate(lineages)])
    members, own_records = np.divmod(records, RECORDS_PER_MEMBER)
    return firsts[members] * RECORDS_PER_MEMBER + own_records


def _identity(lineage: Lineage) -> str | None:
    """A hash of a store's source, which its views and saved copies share. None for `from_tokens`, which has none."""
    if lineage.origins:
        return digest(msgspec.json.encode(lineage.origins.slices))
    files = lineage.member.token_files
    return None if files[0][0] == FROM_TOKENS else digest(msgspec.json.encode(files))
