"""What the inspector found, as plain data that the terminal, JSON and the page all show."""

from collections import Counter
from typing import Any, Literal, NamedTuple

import numpy as np

from agnostic_data.inspect.extent import Extent, Span
from agnostic_data.store.documents import Origin

# Context is whatever is neither learned nor padding. A document's view tells its condition apart from the rest of it.
LEARNED, CONDITION, CONTEXT, PADDING = "learned", "condition", "context", "padding"
# Where a label is predicted: from the column before its own, in its own column, or by a decoder.
Predicts = Literal["next", "in_place", "decoder"]


class Seen(NamedTuple):
    """Rows as a model meets them. Each array is ``[rows, length]``, but a decoder's labels have their own length."""

    ids: np.ndarray
    segments: np.ndarray
    positions: np.ndarray
    conditions: np.ndarray
    labels: np.ndarray  # As transformers has them: the id to predict in a token's own column, else -100.
    weights: np.ndarray  # One for each label.
    num_trained: np.ndarray  # ``[rows]``. It includes a row's last target, for which `labels` has no column.
    predicts: Predicts
    moved: bool  # Whether the transforms moved the tokens out of the columns that their traces name.

    def row(self, number: int) -> "Seen":
        """One row, whose arrays lack the first axis."""
        values: list[Any] = [value[number] if isinstance(value, np.ndarray) else value for value in self]
        return Seen(*values)


class Field(NamedTuple):
    name: str
    shape: list[int] | None
    dtype: str
    device: str


class Trace(NamedTuple):
    """Columns `start` to `stop` of a row hold a stretch of one document, from its token number `first_token`."""

    row: int
    start: int
    stop: int
    source: str | None  # Its name in the mixture, if there is one.
    document: int
    first_token: int
    origin: Origin


class Row(NamedTuple):
    number: int
    side: str
    seen: Seen
    roles: list[str]
    texts: list[str]
    label_texts: list[str]  # The text of each label, where the inputs don't show it. Empty for a causal model.
    traces: list[Trace]
    counts: dict[str, Any]

    @property
    def is_weighted(self) -> bool:
        return not np.isin(self.seen.weights, (0, 1)).all()

    @property
    def learned(self) -> list[Span]:
        """The first column of each run of learned tokens, and the column after its last."""
        edges = np.flatnonzero(np.diff(np.array(self.roles) == LEARNED, prepend=False, append=False))
        return [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    @property
    def boundaries(self) -> list[Span]:
        """The spans whose edges `sft` shows. Noise has none, since it scatters its targets over the whole row."""
        return self.learned if self.seen.predicts == "next" else []

    def windows(self, extent: Extent, default: int) -> list[range]:
        """The columns to show. They start after any padding on the left, which would otherwise fill the view."""
        first = next((column for column, role in enumerate(self.roles) if role != PADDING), 0)
        return extent.windows(len(self.roles), self.boundaries, first, default)


class MaskPicture(NamedTuple):
    """A row's attention mask: a band of colour for each run of keys with one role, and the cells to blank out."""

    kind: str
    side: int
    bands: list[tuple[str, int, int]]  # The role, the first key and the width.
    hidden: list[tuple[int, int, int]]  # The query, the first key and the width.


class Step(NamedTuple):
    step: int
    epoch: int
    fields: list[Field]
    rows: list[Row]
    counts: dict[str, Any]

    @property
    def num_rows_left_out(self) -> int:
        return self.counts["rows"] - len({row.number for row in self.rows})


class Stretch(NamedTuple):
    """Some consecutive tokens of a document, from its token number `start`."""

    start: int
    ids: list[int]
    roles: list[str]
    texts: list[str]


class Document(NamedTuple):
    """The figures are those of the whole document, however little of it `stretches` holds."""

    number: int
    source: str  # Its name in a mixture, or else empty.
    kind: str
    side: str  # Empty unless it is a side of a preference.
    origin: Origin
    num_tokens: int
    counts: dict[str, int]  # How many tokens have each role.
    learned: list[Span]
    columns: dict[str, Any]
    has_text: bool  # Without a tokenizer, a token's text is its id.
    stretches: list[Stretch]

    def renamed(self, source: str, number: int) -> "Document":
        """The document as a run knows it. A stream's numbers differ from those within its eras."""
        return self._replace(source=source, number=number)


def added(counts: list[dict[str, Any]]) -> dict[str, Any]:
    special: Counter[str] = Counter()
    for one in counts:
        special.update(one["special_tokens"])
    totals = {name: sum(one[name] for one in counts) for name in counts[0] if name != "special_tokens"}
    return {**totals, "special_tokens": dict(special)}


def summary(steps: list[Step]) -> dict[str, Any]:
    totals = added([step.counts for step in steps])
    mean = totals["tokens"] / max(totals["rows"] - totals["filler_rows"], 1)
    return {"batches": len(steps), **totals, "mean_row_tokens": round(mean, 1)}


def histogram(lengths: np.ndarray) -> list[tuple[int, int, int]]:
    """The least and greatest length, and the count, of bins that double in width."""
    _, bit_lengths = np.frexp(lengths)
    counts = np.bincount(bit_lengths)
    bins = [(2**bits // 2, 2**bits - 1, int(count)) for bits, count in enumerate(counts)]
    return bins[int(bit_lengths.min()) :]
