"""Gather what the inspector shows of a document. Only the tokens that are shown are read."""

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.inspect.extent import PAGEFUL, Extent, Span
from agnostic_data.inspect.report import CONDITION, CONTEXT, LEARNED, Document, Stretch
from agnostic_data.inspect.text import token_texts
from agnostic_data.store.documents import Table
from agnostic_data.store.tokenized import SIDES

_MARGIN = 3  # A character has at most four bytes, so this many tokens on each side complete any that a window cuts.


def described(table: Table, document: int, first_token: int, extent: Extent) -> list[Document]:
    """A document, or both sides of the preference that it belongs to. `first_token` may count from the end."""
    sides = table.parts.corpus_type.sides
    first = document - document % sides
    longest = int(table.lengths(first, first + sides).max())
    if first_token >= max(longest, 1):
        raise DataError(
            f"Document {document} has no token {first_token:,}, since its length is {longest:,}. "
            f"Pass a lower {extent.option('first_token')} to see it."
        )
    return [_described(table, number, first_token, extent) for number in range(first, first + sides)]


def ids_and_texts(table: Table, document: int, window: range) -> tuple[list[int], list[str]]:
    """Some of a document's tokens. A character that the window cuts is shown whole if its last token is inside."""
    address, length = (int(values[0]) for values in table.locate(np.array([document])))
    start, stop = max(window.start - _MARGIN, 0), min(window.stop + _MARGIN, length)
    ids = table.parts.read(address + start, stop - start).tolist()
    inner = slice(window.start - start, window.stop - start)
    return ids[inner], token_texts(ids, table.parts.tokenizer)[inner]


def _described(table: Table, document: int, first_token: int, extent: Extent) -> Document:
    parts, numbers = table.parts, np.array([document])
    address, length = (int(values[0]) for values in table.locate(numbers))
    condition, learned = _condition_and_learned(table, numbers, length)
    first = first_token if first_token >= 0 else max(length + first_token, 0)

    def stretch(window: range) -> Stretch:
        ids, texts = ids_and_texts(table, document, window)
        return Stretch(window.start, ids, _roles(window, condition, learned), texts)

    num_learned = sum(stop - start for start, stop in learned)
    num_condition = condition - sum(max(min(stop, condition) - start, 0) for start, stop in learned)
    has_sides = parts.corpus_type.sides == 2
    return Document(
        number=document,
        source="",
        kind="preference" if has_sides else parts.corpus_type.kind,
        side=SIDES[document % 2] if has_sides else "",
        origin=parts.origin(int(table.roots(numbers)[0]), address + min(first, max(length - 1, 0))),
        num_tokens=length,
        counts={LEARNED: num_learned, CONDITION: num_condition, CONTEXT: length - num_learned - num_condition},
        learned=learned,
        columns={name: table.column(name, numbers).tolist()[0] for name in parts.column_types},
        has_text=parts.tokenizer is not None,
        stretches=[stretch(window) for window in extent.windows(length, learned, first, PAGEFUL)],
    )


def _condition_and_learned(table: Table, numbers: np.ndarray, length: int) -> tuple[int, list[Span]]:
    """How many tokens the condition has, and the learned spans. Spans that touch are joined."""
    masks = table.masks(numbers)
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
