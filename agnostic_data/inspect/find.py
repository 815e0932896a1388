"""Gather the report of where a text is: the documents that hold it, and the steps that they are in."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from agnostic_data.batches.pipeline import Pipeline
from agnostic_data.batches.tracing import steps_of_each
from agnostic_data.errors import DataError
from agnostic_data.inspect.documents import ids_and_texts
from agnostic_data.inspect.report import Excerpt, FindReport, Hit, Search, Status
from agnostic_data.inspect.search import documents_with, matches_in, sought_in
from agnostic_data.inspect.words import place
from agnostic_data.order.stream import Eras
from agnostic_data.store.documents import Documents

_CONTEXT = 12  # How many tokens an excerpt has on each side of a match.


class SplitSource(NamedTuple):
    """One source's data in one split."""

    split: str
    name: str
    data: Documents | Eras | None  # None in the split of the batches, which hold it.
    leaves_out: bool  # Whether some of its stored text may be in no split.


class _Found(NamedTuple):
    split: str | None  # None for stored documents that are in no split.
    source: str | None
    documents: Documents
    numbers: np.ndarray  # Those that hold the text.


def find_report(
    pipeline: Pipeline, split: str, sources: Iterable[SplitSource], text: str, max_documents: int, is_shard: bool
) -> FindReport:
    """Search the sources in their order, and then what they leave out. `pipeline` has the batches of `split`."""
    own = {source.name: source.plan.documents for source in pipeline.rows.sources if source.plan}
    if not own:
        raise DataError("--find needs the whole corpus, and a stream has only an era at a time. Turn stream off.")
    found, streams, shaped = [], [], {}
    for source in sources:
        documents = own.get(source.name) if source.data is None else source.data
        if not isinstance(documents, Documents):
            streams.append(place(source.split, source.name))
            continue
        numbers = documents_with(documents, sought_in(documents, text))
        found.append(_Found(source.split, source.name or None, documents, numbers))
        if source.leaves_out:
            shaped[documents.base.fingerprint] = found[-1]
    found += [_left_out(view, found, text) for view in shaped.values()]
    hits: list[Hit] = []
    for one in found:
        hits += _hits(one, text, max_documents - len(hits), pipeline if one.split == split else None)
    searches = [Search(one.split, one.source, len(one.numbers)) for one in found]
    return FindReport(text, split, 0, sum(one.num_documents for one in searches), searches, hits, streams, is_shard)


def _left_out(view: _Found, views: list[_Found], text: str) -> _Found:
    """The stored documents under a view that hold the text, though none of the views found it there."""
    base = view.documents.base
    numbers = documents_with(base, sought_in(base, text), warns=False)
    for other in views:
        if other.documents.base.fingerprint == base.fingerprint:
            numbers = np.setdiff1d(numbers, other.documents.roots(other.numbers))
    return _Found(None, view.source, base, numbers)


def _hits(found: _Found, text: str, count: int, pipeline: Pipeline | None) -> Iterator[Hit]:
    """The first few documents in detail, with their steps if they are the pipeline's."""
    documents, numbers = found.documents, found.numbers[:count].tolist()
    sought = sought_in(documents, text)
    matches = [[(first, last + 1) for first, last in matches_in(documents, one, sought).tolist()] for one in numbers]
    of_matches: list[list[int]] = []
    of_documents: list[list[int]] = [[] for _ in numbers]
    if pipeline and numbers:  # All are asked for together, since `group_by_length` has to sort a pool to answer.
        owners = [number for number, own in zip(numbers, matches, strict=True) for _ in own]
        of_matches = steps_of_each(pipeline, owners, 0, found.source, list(itertools.chain(*matches)))
        of_documents = steps_of_each(pipeline, numbers, 0, found.source)
    remaining = iter(of_matches)
    for number, own, document_steps in zip(numbers, matches, of_documents, strict=True):
        steps: list[int] = sorted(set().union(*itertools.islice(remaining, len(own))))
        status: Status = "held out" if found.split else "left out"
        if pipeline:
            status = "in steps" if steps else "cut" if document_steps else "dropped"
        start, stop = own[0]
        yield Hit(
            split=found.split,
            source=found.source,
            document=number if found.split else None,
            origin=documents.origin_of(number, start),
            num_matches=len(own),
            first_token=start,
            excerpt=_excerpt(documents, number, start, stop),
            status=status,
            steps=steps,
            document_steps=document_steps,
        )


def _excerpt(documents: Documents, document: int, start: int, stop: int) -> Excerpt:
    first = max(start - _CONTEXT, 0)
    _, texts = ids_and_texts(documents, document, range(first, stop + _CONTEXT))
    return Excerpt(*map("".join, (texts[: start - first], texts[start - first : stop - first], texts[stop - first :])))
