"""What the inspector found, as typed data. Fields have the names that they have in JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct, field

from agnostic_data.batches.progress import Usage
from agnostic_data.batches.tracing import Trace
from agnostic_data.formats.masks import Kind
from agnostic_data.layouts.layout import Cause, Stats
from agnostic_data.store.origins import Origin, Skipped

# Context is whatever is neither learned nor padding. A document's report tells its condition apart from the rest of it.
LEARNED, CONDITION, CONTEXT, PADDING = "learned", "condition", "context", "padding"
GLANCE = 20  # How many of a row's tokens a terminal shows by default.
PAGEFUL = 1024  # How many are shown of a document, and of a row in a notebook.
_AROUND = 4  # How many are shown on each side of a place where learning starts or stops.

Span = tuple[int, int]
Bin = tuple[int, int, int]  # The least and the greatest length, and how many documents lie between.
Values = dict[str, list[Any]]  # For each token column: a number, or a list of them, for each of some tokens.
Options = dict[str, int | str]  # Some of a layout's.
# Where a label is predicted: from the column before its own, in its own column, or by a decoder.
Predicts = Literal["next", "in_place", "decoder"]
Status = Literal["in steps", "cut", "dropped", "held out", "left out"]


class Extent(NamedTuple):
    """How much the user asked to see. `in_python` says whether advice names arguments, or else options."""

    max_display: int | None = None
    sft: bool = False
    in_python: bool = False

    def windows(self, length: int, learned: Sequence[Span], first: int, default: int) -> list[range]:
        """The stretches of tokens to show, in order. With `sft`, there is one around each edge of the learned spans.

        >>> Extent().windows(100, [(50, 90)], 0, 20), Extent(sft=True).windows(100, [(50, 90)], 0, 20)
        ([range(0, 20)], [range(46, 54), range(86, 94)])
        """
        edges = [edge for span in learned for edge in span if edge >= first] if self.sft else []
        wanted = [(edge - _AROUND, edge + _AROUND) for edge in edges]
        if self.max_display is not None or not wanted:
            wanted.insert(0, (first, first + (self.max_display or default)))
        merged: list[range] = []
        for start, stop in wanted:
            window = range(max(start, first), min(stop, length))
            if merged and window.start <= merged[-1].stop + 1:  # A gap of one token would take as much room as it.
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, window.stop))
            elif window:
                merged.append(window)
        return merged

    def option(self, name: str, value: object = "") -> str:
        """An argument, as this user would write it.

        >>> Extent().option("max_display", 50), Extent(in_python=True).option("max_display", 50)
        ('--max-display 50', 'max_display=50')
        """
        return f"{name}={value}" if self.in_python else f"--{name.replace('_', '-')} {value}".rstrip()


# What several reports say of a source.


class Sample(Struct):
    """The one era of a stream that the figures beside this describe."""

    era: int | None  # None if there are no figures.
    eras: int


class Contents(Struct):
    documents: int
    tokens: int
    columns: dict[str, str]  # What each holds.
    dropped_records: dict[str, int]  # Those that were dropped on purpose, by cause.


class Amount(Struct):
    amount: int
    amount_unit: str


class Tally(Struct):
    """How much was left out or handled for one cause, and the first case."""

    cause: str
    count: int
    unit: str
    first: str | None
    reason: str
    amount: Amount | None = None  # How much was lost of the things that `count` counts.


# Steps.


class Counts(Struct):
    tokens: int = 0
    padding_tokens: int = 0
    trained_tokens: int = 0
    special_tokens: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Counts") -> "Counts":
        special = self.special_tokens.copy()
        special.update(other.special_tokens)  # Unlike +, this keeps the zeros.
        padding, trained = self.padding_tokens + other.padding_tokens, self.trained_tokens + other.trained_tokens
        return Counts(self.tokens + other.tokens, padding, trained, special)


class Arrays(NamedTuple):
    """Rows as a model meets them: ``[rows, length]``, or ``[length]`` for one. A decoder's labels may differ."""

    ids: np.ndarray
    segments: np.ndarray
    positions: np.ndarray
    conditions: np.ndarray
    labels: np.ndarray  # As transformers has them: the id to predict in a token's own column, else -100.
    weights: np.ndarray  # One for each label.
    num_trained: np.ndarray  # One for each row. It includes the last target, for which `labels` has no column.


class Row(Struct):
    number: int
    side: str  # Empty unless it is a side of a preference.
    arrays: Arrays
    predicts: Predicts
    moved: bool  # Whether the transforms moved the tokens out of the columns that their traces name.
    mask: Kind  # The attention mask to picture.
    roles: list[str]
    texts: list[str]
    label_texts: list[str]  # The text of each label, where the inputs don't show it. Empty for a causal model.
    values: dict[str, np.ndarray]  # The extras that have a value for each token. Each is in its own token's column.
    traces: list[Trace]
    counts: Counts

    @property
    def is_weighted(self) -> bool:
        return not np.isin(self.arrays.weights, (0, 1)).all()

    @property
    def learned(self) -> list[Span]:
        """The first column of each run of learned tokens, and the column after its last."""
        edges = np.flatnonzero(np.diff(np.array(self.roles) == LEARNED, prepend=False, append=False))
        return [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    @property
    def boundaries(self) -> list[Span]:
        """The spans whose edges `sft` shows. Noise has none, since it scatters its targets over the whole row."""
        return self.learned if self.predicts == "next" else []

    def windows(self, extent: Extent, default: int) -> list[range]:
        """The columns to show. They start after any padding on the left, which would otherwise fill the view."""
        first = next((column for column, role in enumerate(self.roles) if role != PADDING), 0)
        return extent.windows(len(self.roles), self.boundaries, first, default)


class Field(Struct):
    name: str
    shape: list[int] | None
    dtype: str
    device: str


class Step(Struct):
    step: int
    epoch: int
    fields: list[Field]
    rows: int
    filler_rows: int
    counts: Counts
    first_rows: list[Row]

    @property
    def num_rows_left_out(self) -> int:
        return self.rows - len({row.number for row in self.first_rows})


class Summary(Struct):
    batches: int
    rows: int
    filler_rows: int
    counts: Counts
    mean_row_tokens: float


class Source(Struct):
    """A source as it stands after the last step shown. A stream has no figures if that step takes none of its rows."""

    name: str  # Empty outside a mixture.
    sample: Sample | None
    contents: Contents | None = None
    rows: int | None = None
    fill: float | None = None
    drawn: Usage | None = None  # None for a stream.


class StepsReport(Struct):
    config: Mapping[str, object]
    sources: list[Source]
    special: dict[str, int | None]
    pad_id: int
    steps: int | Literal["unknown"] | None  # How many the run has. None if it is endless.
    batches: list[Step]
    summary: Summary
    histogram: list[Bin]  # Empty unless it was asked for, since it needs the length of every document.
    block: int | None  # The tokens in a block of the rows' attention masks.


# A document.


class Stretch(NamedTuple):
    """Some consecutive tokens of a document, from its token number `start`."""

    start: int
    ids: list[int]
    roles: list[str]
    texts: list[str]
    values: Values


class Document(Struct):
    """The figures are those of the whole document, however little of it `stretches` holds."""

    number: int
    source: str  # Its name in a mixture, or else empty.
    kind: str
    side: str  # Empty unless it is a side of a preference.
    origin: Origin
    num_tokens: int
    counts: dict[str, int]  # How many tokens have each role.
    learned: list[Span]
    columns: dict[str, object]
    eos_values: dict[str, Any]  # What each token column holds for an EOS that a layout adds.
    has_text: bool  # Without a tokenizer, a token's text is its id.
    stretches: list[Stretch]


class DocumentsReport(Struct):
    documents: list[Document]


# Where a text is.


class Excerpt(Struct):
    before: str
    match: str
    after: str


class Hit(Struct):
    """A document that holds the text. `origin`, `first_token` and `excerpt` are those of its first match."""

    split: str | None  # None for stored documents that are in no split.
    source: str | None
    document: int | None
    origin: Origin
    num_matches: int
    first_token: int
    excerpt: Excerpt
    status: Status
    steps: list[int]  # Those that hold some of a match.
    document_steps: list[int]


class Search(Struct):
    split: str | None
    source: str | None
    num_documents: int


class FindReport(Struct):
    text: str
    split: str
    epoch: int
    num_documents: int
    searches: list[Search] = field(name="counts")
    documents: list[Hit]
    not_searched: list[str]  # The streams.
    is_shard: bool


# What never reaches a batch.


class RecordLost(Struct):
    origin: str
    reason: str


class RecordsLost(Struct):
    cause: str
    count: int
    listed: list[RecordLost]


class DocumentLoss(Struct):
    """What one cause takes from one document. `ids` are the first of its first stretch."""

    document: int
    origin: Origin
    length: int
    dropped: bool
    tokens_lost: int
    stretches: list[Span]
    num_stretches: int
    ids: list[int]
    text: str
    keep: Options  # Those that keep the whole document. It is empty if none does.


class CauseLoss(Struct):
    cause: Cause
    reason: str
    documents: int = 0
    tokens_cut: int = 0
    tokens_dropped: int = 0
    keep: Options = {}
    listed: list[DocumentLoss] = []


class Totals(Struct):
    """A document with several causes counts once."""

    tokens_cut: int = 0
    tokens_dropped: int = 0
    documents_cut: int = 0
    documents_dropped: int = 0
    documents_empty: int = 0


class SourceLosses(Struct):
    name: str
    sample: Sample | None
    layout: str
    length: int
    reshuffle: bool
    documents: int
    tokens: int
    rows: int
    before_layout: list[RecordsLost]
    totals: Totals
    causes: list[CauseLoss]
    rows_not_drawn: int


class DocumentName(Struct):
    source: str
    document: int


class LastBatch(Struct):
    """The rows that ``last="drop"`` leaves out of the first epoch. For a stream, only a bound is known."""

    rows: int
    exact: bool
    documents: int | None
    listed: list[DocumentName]


class SkippedSteps(Struct):
    """What `skip` leaves out. A stream may end before them, so there these are upper bounds."""

    steps: int
    rows: int
    exact: bool


class DroppedReport(Struct):
    sources: list[SourceLosses]
    last: LastBatch | None
    skip: SkippedSteps | None


# Lengths and likely mistakes.


class Trial(Struct):
    """What a layout would do at one length, or why it would be refused."""

    layout: str
    length: int
    rows: int = 0
    stats: Stats | None = None
    error: str | None = None


class SourceStats(Struct):
    name: str
    sample: Sample | None
    contents: Contents
    percentiles: dict[int, int]
    histogram: list[Bin]
    layouts: list[Trial]
    unused_keys: list[str]
    skipped: list[Skipped]
    warnings: list[str]
    notes: list[Tally]


class Refusal(Struct):
    """Why a config's batches can't be built."""

    error: str
    sources: list[SourceLosses] = []


class Drawn(Struct):
    """What a source gives. A phase with no end has only the share, and a stream has no tokens or epochs."""

    share: float  # Of the rows.
    rows: int | None = None
    tokens: int | None = None
    epochs: float | None = None


class Phase(Struct):
    first_row: int
    rows: int | None  # None if it has no end.
    tokens: int | None  # None also if a stream has a share.
    sources: dict[str, Drawn]  # Those that have a share.


class Recipe(Struct):
    """One epoch of a mixture as it is planned, whatever `skip` and `last` leave out."""

    phases: list[Phase]
    total: Phase | None  # None if the mixture is endless.


class StatsReport(Struct):
    sources: list[SourceStats]
    run: DroppedReport | Refusal | None  # None if there are no batches.
    mixture: Recipe | None = None


Report = StepsReport | DocumentsReport | FindReport | DroppedReport | StatsReport
