"""The layouts and masks, written to be obviously right: one token at a time, in lists."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Document(NamedTuple):
    ids: list[int]
    condition: int | None = None  # How many ids come before the first response. None for plain text.
    spans: Sequence[tuple[int, int]] | None = None  # What is learned, if not all that follows the condition.
    values: Mapping[str, Any] = {}  # For each token column: a value for each id, and one more for an added EOS.

    def learns(self, index: int) -> bool:
        if self.spans is None:
            return index >= (self.condition or 0)
        return any(start <= index < stop for start, stop in self.spans)


class Token(NamedTuple):
    id: int
    learned: bool
    condition: bool
    document: int
    number: int  # Within its document. BOS has that of the first id, and EOS the one after the last.
    values: Mapping[str, Any] = {}  # Its own in each token column, and its place in the corpus as `target_index`.


class Cell(NamedTuple):
    """One position of a row: its token, and the token that is predicted there."""

    token: Token
    target: Token | None


Segment = list[Cell]
Row = list[Segment]
Fields = dict[str, Any]  # One sequence's part of a batch: for each field, a list or a single value.
GAP = Cell(Token(0, learned=False, condition=False, document=-1, number=0), None)  # Padding between two segments.


class Frame(NamedTuple):
    """What a layout puts around each document."""

    bos: int | None
    eos: int | None
    auto_bos: bool  # Whether only a document that has no BOS of its own gets one.
    auto_eos: bool
    max_prompt: int | None = None


def framed(documents: Sequence[Document], frame: Frame, joined: bool = False) -> list[list[Token]]:
    """Each document's tokens between BOS and EOS. An empty document gets neither.

    If the documents are `joined` in this order, an EOS at the start of one also closes the one before it.
    """
    result = []
    places = range(0)
    for number, document in enumerate(documents):
        places = range(places.stop, places.stop + len(document.ids) + 1)
        placed = document._replace(values={**document.values, "target_index": places})
        following = documents[number + 1].ids[:1] if number + 1 < len(documents) else []
        is_closed = joined and frame.auto_eos and frame.bos is None and following == [frame.eos]
        result.append(_frame(placed, number, frame._replace(eos=None) if is_closed else frame) if document.ids else [])
    return result


def _frame(document: Document, number: int, frame: Frame) -> list[Token]:
    ids, condition, plain = document.ids, document.condition or 0, document.condition is None
    has_bos = frame.auto_bos and ids[0] == frame.bos
    has_eos = frame.auto_eos and ids[-1] == frame.eos and len(ids) > max(has_bos, condition)
    values = [{name: column[index] for name, column in document.values.items()} for index in range(len(ids) + 1)]
    tokens = []
    if frame.bos is not None and not has_bos:  # It has no values, but takes the weight of the token beside it.
        weight = {"loss_weights": values[0].get("loss_weights", 1.0)}
        tokens.append(Token(frame.bos, learned=plain, condition=not plain, document=number, number=0, values=weight))
    for index, token in enumerate(ids):
        in_condition = index < condition
        if in_condition and frame.max_prompt is not None and index >= frame.max_prompt + has_bos:
            continue
        tokens.append(Token(token, document.learns(index), in_condition, number, index, values[index]))
    if frame.eos is not None and not has_eos:
        learned = document.spans is None or document.learns(len(ids) - 1)  # Even an empty response learns to stop.
        tokens.append(Token(frame.eos, learned, condition=False, document=number, number=len(ids), values=values[-1]))
    return tokens


def _response_start(tokens: list[Token], last_reply: bool) -> int:
    """Where the condition ends, or with `last_reply` where the last run of learned tokens starts, if that is later."""
    starts = [sum(token.condition for token in tokens)]
    if last_reply:
        starts += [at for at in range(1, len(tokens)) if tokens[at].learned and not tokens[at - 1].learned]
    return max(starts)


def trimmed(
    sides: list[list[Token]], length: int, num_bos: int, packed: bool, cut: str, max_response: int | None
) -> list[list[Token]]:
    """One pair or chat, or both sides of a preference, after `max_response` and `cut`."""
    starts = [_response_start(tokens, last_reply=len(sides) == 1) for tokens in sides]
    sides = [tokens[: start + (max_response or len(tokens))] for tokens, start in zip(sides, starts, strict=True)]
    copies = len(sides) if packed else 1
    prompt = min(starts) - num_bos
    while cut == "start" and prompt > max(length // copies // 16, 1):
        if (sum(map(len, sides)) if packed else max(map(len, sides))) <= length:
            break
        for tokens in sides:
            del tokens[num_bos]
        prompt -= 1
    return sides


def with_targets(tokens: list[Token]) -> Segment:
    """Each token's target is the next one. The last has none."""
    return [Cell(token, target) for token, target in zip(tokens, [*tokens[1:], None], strict=False)]


def block_rows(
    documents: list[list[Token]], length: int, stride: int, isolate: bool, tail: str, overlap: str
) -> list[Row]:
    """The rows of `blocks`."""
    joined = [token for tokens in documents for token in tokens]
    rows = []
    covered = 0  # Where the last row ended, its last target included.
    for start in range(0, len(joined) - 1, stride):
        stop = start + length + 1
        if stop > len(joined) and (tail == "drop" or covered >= len(joined)):
            break
        cells = with_targets(joined[start:stop])[:length]
        rows.append(_isolated(cells) if isolate else [cells])
        if overlap == "context":  # No later row learns these tokens.
            joined[start:stop] = [token._replace(learned=False) for token in joined[start:stop]]
        covered = stop
    return rows


def _isolated(cells: list[Cell]) -> Row:
    """A segment for each document, with no target in the next document."""
    row: Row = []
    for token, target in cells:
        if not row or row[-1][-1].token.document != token.document:
            row.append([])
        crosses = target is not None and target.document != token.document
        row[-1].append(Cell(token, None if crosses else target))
    return row


def has_something_to_learn(cells: Segment) -> bool:
    return any(target is not None and target.learned for _, target in cells)


def document_pieces(tokens: list[Token], length: int, overflow: str, needs_target: bool) -> list[Segment]:
    """What `pad` and `pack` keep of one document: nothing, one piece, or several if it is split."""
    if overflow == "drop" and len(tokens) > length:
        return []
    cells = with_targets(tokens if overflow == "split" else tokens[:length])
    if needs_target and not has_something_to_learn(cells):
        return []
    return [cells[start : start + length] for start in range(0, len(cells), length)]


def preference_pieces(chosen: list[Token], rejected: list[Token], length: int, overflow: str, packed: bool) -> Row:
    """What is kept of a preference: both sides or neither. Only packed sides share `length` between them."""
    needed = len(chosen) + len(rejected) if packed else max(len(chosen), len(rejected))
    if overflow == "drop" and needed > length:
        return []
    chosen = chosen[:length]
    rejected = rejected[:length]
    while packed and len(chosen) + len(rejected) > length:
        longer = chosen if len(chosen) >= len(rejected) else rejected
        longer.pop()
    sides = [with_targets(chosen), with_targets(rejected)]
    return sides if all(map(has_something_to_learn, sides)) else []


def best_fit_rows(sizes: Sequence[int], length: int, most: int) -> int:
    """How many rows best-fit decreasing needs, with at `most` so many items in each. A tie goes to the newest."""
    rows: list[list[int]] = []
    for size in sorted(sizes, reverse=True):
        able = [at for at, row in enumerate(rows) if sum(row) + size <= length and len(row) < most]
        fullest = rows.pop(max(able, key=lambda at: (sum(rows[at]), at))) if able else []
        rows.append([*fullest, size])
    return len(rows)


def spaced(row: Row, multiple: int) -> Row:
    """Each segment, and then a segment of gaps if it doesn't end at a multiple."""
    return [one for segment in row for one in (segment, [GAP] * (-len(segment) % multiple)) if one]


def num_cells(row: Row) -> int:
    return sum(len(segment) for segment in row)


def stretch(row: Row, start: int, stop: int) -> Row:
    """The cells from `start` to `stop` of a row that is padded on the right, as a row of their own."""
    numbered = [(number, cell) for number, segment in enumerate(row) for cell in segment][start:stop]
    segments = [[cell for owner, cell in numbered if owner == number] for number in range(len(row))]
    return [segment for segment in segments if segment]


def fields(row: Row, width: int, pad: int, side: str = "right", train_on_padding: bool = False) -> Fields:
    """The six fields of one sequence. A row with no segments is filler."""
    if train_on_padding and row and num_cells(row) < width:
        learned_pad = Token(pad, learned=True, condition=False, document=-1, number=0)
        row = [with_targets([cell.token for cell in row[0]] + [learned_pad] * (width - num_cells(row)))]
    cells = [cell for segment in row for cell in segment]
    numbers = list(itertools.accumulate(int(segment[0] is not GAP) for segment in row))
    real: Fields = {
        "input_ids": [token.id for token, _ in cells],
        "targets": [target.id if target else pad for _, target in cells],
        "loss_weights": [float(_learned(target).get("loss_weights", 0)) for _, target in cells],
        "segment_ids": [number for number, segment in zip(numbers, row, strict=True) for _ in segment],
        "positions": [position for segment in row for position in range(len(segment))],
        "condition_mask": [token.condition for token, _ in cells],
    }
    for name, filling in in_padding(pad).items():
        values = [filling if cell is GAP else value for cell, value in zip(cells, real[name], strict=True)]
        real[name] = padded(values, width, filling, side)
    return real


def _learned(target: Token | None) -> Mapping[str, Any]:
    """A target's values and its weight, or nothing if it is not learned."""
    return {"loss_weights": 1.0, **target.values} if target and target.learned else {}


def token_values(row: Row, name: str, nothing: Any, in_place: bool) -> list[Any]:
    """For each cell, the value of its learned target, or with `in_place` that of its own token."""
    cells = [cell for segment in row for cell in segment]
    return [(token.values if in_place else _learned(target)).get(name, nothing) for token, target in cells]


def in_padding(pad: int) -> Fields:
    """What each of the six fields holds where there is no token."""
    return {
        "input_ids": pad,
        "targets": pad,
        "loss_weights": 0.0,
        "segment_ids": 0,
        "positions": 0,
        "condition_mask": False,
    }


def padded(values: list[Any], width: int, filling: Any, side: str = "right") -> list[Any]:
    padding = [filling] * (width - len(values))
    return values + padding if side == "right" else padding + values


def attention(
    segments: Sequence[int], conditions: Sequence[bool], kind: str, window: int | None, block: int = 1
) -> list[list[bool]]:
    """One sequence's mask, with a list of keys for each query."""

    def allowed(query: int, key: int) -> bool:
        if segments[query] != segments[key]:
            return False
        if window is not None and abs(query - key) >= window:
            return False
        if kind == "bidirectional":
            return True
        if kind == "block_causal":
            start = segments.index(segments[query])
            return segments[query] == 0 or (key - start) // block <= (query - start) // block
        if kind == "earlier":  # The suite's predicate. A segment's first token has no earlier one, so it sees itself.
            return segments[query] == 0 or key < query or key == query == segments.index(segments[query])
        if kind == "condition":
            return conditions[key] or not conditions[query]
        return key <= query or (kind == "prefix" and conditions[key])

    return [[allowed(query, key) for key in range(len(segments))] for query in range(len(segments))]
