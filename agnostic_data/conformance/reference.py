"""The layouts and masks, written to be obviously right: one token at a time, in lists."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Document(NamedTuple):
    ids: list[int]
    condition: int | None = None  # How many leading ids are given. None for plain text.
    spans: Sequence[tuple[int, int]] | None = None  # What is learned, if not all that follows the condition.


class Token(NamedTuple):
    id: int
    learned: bool
    condition: bool
    document: int


class Cell(NamedTuple):
    token: Token
    target: Token | None


Segment = list[Cell]
Row = list[Segment]


def framed(
    documents: Sequence[Document], bos: int | None = None, eos: int | None = None, max_prompt: int | None = None
) -> list[list[Token]]:
    """The tokens of each document that is not empty."""
    found = []
    for number, (ids, condition, spans) in enumerate(documents):
        plain, given = condition is None, condition or 0
        tokens = [] if bos is None else [Token(bos, plain, not plain, number)]
        for place, token in enumerate(ids):
            learned = place >= given if spans is None else any(start <= place < stop for start, stop in spans)
            if max_prompt is None or not max_prompt <= place < given:
                tokens.append(Token(token, learned, place < given, number))
        if eos is not None:
            tokens.append(Token(eos, spans is None or spans[-1][1] == len(ids), False, number))
        if ids:
            found.append(tokens)
    return found


def _cells(tokens: list[Token]) -> Segment:
    return [Cell(token, target) for token, target in zip(tokens, [*tokens[1:], None], strict=False)]


def block_rows(documents: list[list[Token]], length: int, stride: int, isolate: bool, tail: str) -> list[Row]:
    stream = [token for tokens in documents for token in tokens]
    rows: list[Row] = []
    start = covered = 0
    while start + length + 1 <= len(stream) or (tail == "pad" and covered < len(stream) and start + 1 < len(stream)):
        row: Row = []
        for token, target in _cells(stream[start : start + length + 1])[:length]:
            if not row or (isolate and row[-1][-1].token.document != token.document):
                row.append([])
            crosses = isolate and target is not None and target.document != token.document
            row[-1].append(Cell(token, None if crosses else target))
        rows.append(row)
        start, covered = start + stride, start + length + 1
    return rows


def pieces(documents: list[list[Token]], length: int, overflow: str, plain: Sequence[bool]) -> list[Segment]:
    """What `pad` gives a row each, and `pack` shares out. `plain` says which documents are plain text."""
    found = []
    for tokens in documents:
        if overflow == "drop" and len(tokens) > length:
            continue
        cells = _cells(tokens if overflow == "split" else tokens[:length])
        if cells and (plain[tokens[0].document] or any(target and target.learned for _, target in cells)):
            found += [cells[start : start + length] for start in range(0, len(cells), length)]
    return found


def best_fit_rows(sizes: Sequence[int], length: int) -> int:
    """How many rows best-fit decreasing needs."""
    rooms: list[int] = []
    for size in sorted(sizes, reverse=True):
        tightest = min((room for room in rooms if room >= size), default=None)
        if tightest is not None:
            rooms.remove(tightest)
        rooms.append((length if tightest is None else tightest) - size)
    return len(rooms)


def fields(
    rows: Sequence[Row], width: int, pad: int, side: str = "right", train_on_padding: bool = False
) -> dict[str, np.ndarray]:
    table = []
    for row in rows:
        if train_on_padding and row and (missing := width - len(row[0])):
            row = [_cells([cell.token for cell in row[0]] + [Token(pad, True, False, -1)] * missing)]  # noqa: PLW2901
        real = [
            (token.id, target.id if target else pad, bool(target and target.learned), number, position, token.condition)
            for number, segment in enumerate(row, 1)
            for position, (token, target) in enumerate(segment)
        ]
        padding = [(pad, pad, False, 0, 0, False)] * (width - len(real))
        table.append(real + padding if side == "right" else padding + real)
    types: dict[str, Any] = {
        "input_ids": np.int32,
        "targets": np.int32,
        "loss_weights": np.float32,
        "segment_ids": np.int32,
        "positions": np.int32,
        "condition_mask": np.bool_,
    }
    return {
        name: np.array([[cell[at] for cell in line] for line in table], kind)
        for at, (name, kind) in enumerate(types.items())
    }


def attention(segments: Sequence[int], conditions: Sequence[bool], kind: str, window: int | None) -> list[list[bool]]:
    """One row's mask."""

    def allowed(q: int, k: int) -> bool:
        if segments[q] != segments[k] or (window is not None and abs(q - k) >= window):
            return False
        if kind == "condition":
            return conditions[k] if conditions[q] else True
        return kind == "bidirectional" or k <= q or (kind == "prefix" and conditions[k])

    return [[allowed(q, k) for k in range(len(segments))] for q in range(len(segments))]
