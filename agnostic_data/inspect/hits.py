"""From a text to the documents that hold it, and on to their steps."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from agnostic_data.api.batches import Batches
from agnostic_data.api.corpus import Corpus
from agnostic_data.batches.tracing import steps_of_each
from agnostic_data.corpus.search import documents_with, matches_in, sought_in
from agnostic_data.errors import DataError
from agnostic_data.inspect.documents import ids_and_texts
from agnostic_data.store.documents import Origin

_CONTEXT = 12  # How many tokens an excerpt has on each side of a match.


class Hit(NamedTuple):
    """A document that holds the text. `origin` and `excerpt` are those of its first match."""

    document: int
    origin: Origin
    matches: list[tuple[int, int]]  # The range of tokens of each.
    excerpt: tuple[str, str, str]  # The text before the match's tokens, their own, and that after them.


class Found:
    """The documents of a corpus that hold a text.

    Args:
        corpus: What to search.
        text: What to search for.
        warns: Whether to count the documents whose unknown words could hide the text.
    """

    def __init__(self, corpus: Corpus, text: str, warns: bool = True) -> None:
        self._corpus, self._text, self._table = corpus, text, corpus._table
        self._sought = sought_in(self._table, text)
        self.documents = documents_with(self._table, self._sought, warns)

    def hits(self, count: int) -> list[Hit]:
        """The first few, in detail."""
        return [self._hit(document) for document in self.documents[:count].tolist()]

    def _hit(self, document: int) -> Hit:
        matches = [(first, last + 1) for first, last in matches_in(self._table, document, self._sought).tolist()]
        start, stop = matches[0]
        first = max(start - _CONTEXT, 0)
        _, texts = ids_and_texts(self._table, document, range(first, stop + _CONTEXT))
        before, own, after = texts[: start - first], texts[start - first : stop - first], texts[stop - first :]
        excerpt = ("".join(before), "".join(own), "".join(after))
        return Hit(document, self._corpus.origin(document, start), matches, excerpt)

    def left_out(self, others: Iterable["Found"]) -> "Found":
        """The stored documents under this view that hold the text, though neither it nor the others found it there."""
        parts = self._table.parts
        rest = Found(Corpus(parts), self._text, warns=False)
        for view in (self, *others):
            if view._table.parts.fingerprint == parts.fingerprint:
                rest.documents = np.setdiff1d(rest.documents, view._table.roots(view.documents))
        return rest

    @property
    def store(self) -> str:
        """What identifies the stored documents under the corpus."""
        return self._table.parts.fingerprint


def corpora_of(batches: Batches) -> dict[str, Corpus]:
    """Each source's corpus, by its name in the mixture. Outside one, the name is empty. Streams are left out."""
    order = batches._builder.order
    if len(order.streams) == len(order.names):
        raise DataError("--find needs the whole corpus, and a stream has only an era at a time. Turn stream off.")
    named = enumerate(zip(order.names, order.layouts, strict=True))
    return {name: Corpus(layout.table) for number, (name, layout) in named if number not in order.streams}


def steps_of_matches(batches: Batches, source: str, hits: list[Hit]) -> list[tuple[list[int], list[int]]]:
    """For each hit, the steps of the first epoch that hold some of a match, and those that hold any of the document.

    All are asked for together, since `group_by_length` has to sort a pool of rows to answer.
    """
    if not hits:
        return []
    documents = [hit.document for hit in hits for _ in hit.matches]
    matches = [match for hit in hits for match in hit.matches]
    of_matches = iter(steps_of_each(batches, documents, 0, source or None, matches))
    of_hits = [sorted(set().union(*itertools.islice(of_matches, len(hit.matches)))) for hit in hits]
    return list(zip(of_hits, steps_of_each(batches, [hit.document for hit in hits], 0, source or None), strict=True))
