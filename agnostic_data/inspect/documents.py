"""Gather the report of a document. Only the tokens that are shown are read."""

from collections.abc import Mapping

import msgspec
import numpy as np

from agnostic_data.errors import DataError, counted
from agnostic_data.inspect.report import (
    CONDITION,
    CONTEXT,
    LEARNED,
    PAGEFUL,
    Document,
    DocumentsReport,
    Extent,
    Span,
    Stretch,
    Values,
)
from agnostic_data.inspect.text import token_texts
from agnostic_data.order.stream import Eras
from agnostic_data.store.documents import Documents
from agnostic_data.store.token_columns import Runs, blank
from agnostic_data.store.tokenized import SIDES

_MARGIN = 3  # A character has at most four bytes, so this many tokens on each side complete any that a window cuts.


def documents_report(
    sources: Mapping[str, Documents | Eras], split: str, number: int, first_token: int, extent: Extent
) -> DocumentsReport:
    """The document of each source that has one with this number, as a step's report gives it."""
    found, lacking = [], []
    for name, data in sources.items():
        try:
            documents, index = _locate(data, number)
        except IndexError as error:
            lacking.append(f"{name!r} {error}" if name else f"the split {split!r} {error}")
            continue
        shift = number - index if number >= 0 else 0  # A stream's numbers differ from those within its eras.
        for one in described(documents, index, first_token, extent):
            found.append(msgspec.structs.replace(one, source=name, number=one.number + shift))
    if not found:
        raise DataError(f"There is no document {number}: {', and '.join(lacking)}. Pass another --document.")
    return DocumentsReport(found)


def _locate(data: Documents | Eras, number: int) -> tuple[Documents, int]:
    """The corpus or the era that holds a document, and its index there. If none does, an `IndexError` says why.

    A stream deals its numbers to its eras in turn, so only the one era is built.
    """
    if isinstance(data, Documents):
        if not -data.num_documents <= number < data.num_documents:
            raise IndexError(f"has {counted(data.num_documents, 'document')}")
        return data, number % data.num_documents
    if number < 0:
        raise IndexError("is a stream, whose end is not known")
    sides = data.info.corpus_type.sides
    record, era = divmod(number // sides, len(data))
    documents, index = data.get(era), record * sides + number % sides
    if index >= documents.num_documents:
        raise IndexError(f"would have it in era {era:,}, which has only {counted(documents.num_documents, 'document')}")
    return documents, index


def described(documents: Documents, document: int, first_token: int, extent: Extent) -> list[Document]:
    """A document, or both sides of the preference that it belongs to. `first_token` may count from the end."""
    sides = documents.info.corpus_type.sides
    first = document - document % sides
    longest = int(documents.lengths(first, first + sides).max())
    if first_token >= max(longest, 1):
        raise DataError(
            f"Document {document} has no token {first_token:,}, since its length is {longest:,}. "
            f"Pass a lower {extent.option('first_token')} to see it."
        )
    return [_described(documents, number, first_token, extent) for number in range(first, first + sides)]


def ids_and_texts(documents: Documents, document: int, window: range) -> tuple[list[int], list[str]]:
    """Some of a document's tokens. A character that the window cuts is shown whole if its last token is inside."""
    address, length = (int(values[0]) for values in documents.locate(np.array([document])))
    start, stop = max(window.start - _MARGIN, 0), min(window.stop + _MARGIN, length)
    ids = documents.read(address + start, stop - start).tolist()
    inner = slice(window.start - start, window.stop - start)
    return ids[inner], token_texts(ids, documents.info)[inner]


def _described(documents: Documents, document: int, first_token: int, extent: Extent) -> Document:
    info, numbers = documents.info, np.array([document])
    length = int(documents.locate(numbers)[1][0])
    condition, learned = _condition_and_learned(documents, numbers, length)
    first = first_token if first_token >= 0 else max(length + first_token, 0)

    def stretch(window: range) -> Stretch:
        ids, texts = ids_and_texts(documents, document, window)
        return Stretch(
            window.start, ids, _roles(window, condition, learned), texts, _values(documents, numbers, window)
        )

    num_learned = sum(stop - start for start, stop in learned)
    num_condition = condition - sum(max(min(stop, condition) - start, 0) for start, stop in learned)
    has_sides = info.corpus_type.sides == 2
    return Document(
        number=document,
        source="",
        kind="preference" if has_sides else info.corpus_type.kind,
        side=SIDES[document % 2] if has_sides else "",
        origin=documents.origin_of(document, min(first, max(length - 1, 0))),
        num_tokens=length,
        counts={LEARNED: num_learned, CONDITION: num_condition, CONTEXT: length - num_learned - num_condition},
        learned=learned,
        columns={name: documents.column(name, numbers).tolist()[0] for name in info.column_types},
        eos_values={name: one[0] for name, one in _values(documents, numbers, range(length, length + 1)).items()},
        has_text=info.tokenizer is not None,
        stretches=[stretch(window) for window in extent.windows(length, learned, first, PAGEFUL)],
    )


def _values(documents: Documents, numbers: np.ndarray, window: range) -> Values:
    """What the token columns hold at some of one document's places."""
    run = Runs(numbers, documents.locate(numbers)[0] + window.start, np.array([len(window)]), np.array([0]))
    values = {}
    for name, dtype in documents.info.token_columns.items():
        documents.copy_values(name, run, array := blank(name, len(window), dtype))
        values[name] = array.tolist()
    return values


def _condition_and_learned(documents: Documents, numbers: np.ndarray, length: int) -> tuple[int, list[Span]]:
    """How many tokens the condition has, and the learned spans. Spans that touch are joined."""
    masks = documents.masks(numbers)
    learned: list[Span] = []
    for start, stop in [(0, length)] if masks is None else masks.spans.tolist():
        if learned and start == learned[-1][1]:
            learned[-1] = (learned[-1][0], stop)
        elif start < stop:
            learned.append((start, stop))
    return 0 if masks is None else max(int(masks.conditions[0]), 0), learned


def _roles(window: range, condition: int, learned: list[Span]) -> list[str]:
    places = np.array(window)
    # A learned token has an odd number of edges at or before it.
    is_learned = np.searchsorted(np.ravel(learned), places, "right") % 2 == 1
    return np.select([is_learned, places < condition], [LEARNED, CONDITION], CONTEXT).tolist()
