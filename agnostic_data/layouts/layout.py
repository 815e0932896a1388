"""A `Layout` has the options, its `Plan` says which pieces go in which row, and `Contents` say in which columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from agnostic_data.layouts.frame import NO_TRIM, Frame, Framed, Intervals, Trim
from agnostic_data.layouts.held import Held, find_held
from agnostic_data.ragged import offsets_of
from agnostic_data.store.documents import Documents
from agnostic_data.store.info import CorpusInfo

MAX_LENGTH = 2**24 - 1
PARTS_TOGETHER = 4  # How many parts a local shuffle mixes at a time.


class Stats(msgspec.Struct, frozen=True):
    """What a layout did with a corpus. Counts of tokens leave out the BOS and EOS that it adds.

    The tokens kept, cut and dropped add up to the corpus's tokens. The documents kept, dropped and empty add up to its
    documents. A document that was cut or split also counts as kept.
    """

    fill: float = 0.0  # The share of slots that are not padding.
    tokens_kept: int = 0
    tokens_cut: int = 0
    tokens_dropped: int = 0
    documents_kept: int = 0
    documents_cut: int = 0
    documents_split: int = 0
    documents_dropped: int = 0
    documents_empty: int = 0
    max_segments: int | None = None  # The most in one row. None for isolated blocks, which are not counted.


class Pieces(NamedTuple):
    """The pieces of some sequences, in the order of the sequences and from left to right. Each array is ``[pieces]``.

    A piece is the stretch of a document that lies in a sequence. Its start and size count the document's BOS and EOS.
    A sequence has one slot more than the layout's length. A token in that slot is only a target, and has no column.
    """

    sequences: np.ndarray  # An index into the sequences that were asked for.
    documents: np.ndarray
    starts: np.ndarray  # Where the piece starts in its document.
    sizes: np.ndarray


# Why tokens are left out. A report lists the causes in this order.
Cause = Literal[
    "too_long",
    "no_target_left",
    "no_target",
    "other_side",
    "truncated",
    "cut_start",
    "max_prompt",
    "max_response",
    "stride",
    "tail",
    "empty",
]


class Losses(NamedTuple):
    """What a window of documents loses. Arrays are ``[documents]``."""

    documents: np.ndarray
    lengths: np.ndarray
    dropped: np.ndarray  # Whether no row holds any of the document.
    # The stored tokens that each cause takes. The owners are indices into `documents`, in rising order. An interval
    # is empty if the document is empty, or if it loses only its EOS.
    stretches: dict[Cause, Intervals]
    # The least value of each option that keeps the whole document. It is 0 where the present value will do, and
    # where none will.
    needs: dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout(ABC):
    """How to put documents in rows: the options, checked against `info`, and the traits of the rows that they give.

    A *sequence* is a row, or one side of a padded preference.
    """

    name: ClassVar[str]  # For messages and saved state. Code asks about the traits.
    one_per_sequence: ClassVar[bool] = False  # Whether a sequence holds one piece of one document.
    cuts_anywhere: ClassVar[bool] = False  # Whether the documents are joined, and cut with no regard to their ends.

    info: CorpusInfo
    length: int
    frame: Frame
    trim: Trim = NO_TRIM
    by_default: bool = False  # Whether `overflow` or `tail` was left to its default. Only then does a loss warn.

    isolate: bool = True  # Whether each piece is a segment, with no target beyond its own document.
    packed: bool = False  # Whether a sequence may have several segments.
    context: int = 0  # How many leading columns have weight 0 after the first sequence, since an earlier one had them.
    reshuffle: bool = False  # Whether each epoch joins the documents in an order of its own.
    left: bool = False  # Whether the padding is on the left.
    train_on_padding: bool = False  # Whether the padding is attended to and learned.
    multiple_of: int = 1  # Each piece starts at a multiple of this column, with padding before it where needed.
    max_segments: int | None = None
    sequences_per_row: int = 1  # Two where a row is a preference, with each side on a sequence of its own.

    # These allow for any documents. In `plan.layout` they are exact for the plan's documents.
    continues: bool  # Whether a sequence's last column may have a target, because the tokens go on after it.
    has_padding_targets: bool = True  # Whether some column may have padding as its target.
    own_specials: str = ""  # The special tokens that some documents hold themselves, as in " with own bos eos".

    @property
    def description(self) -> str:
        """The layout's name and options. Saved state holds this text, so its form can't change."""
        frame = {name: getattr(self.frame, name) for name in ("bos", "eos", "pad", "max_prompt")}
        rare = {"separator": self.frame.pair.separator, "max_segments": self.max_segments}
        rare["multiple_of"] = self.multiple_of > 1 and self.multiple_of
        frame |= {name: value for name, value in rare.items() if value}
        trim = [] if self.trim == NO_TRIM else [self.trim[:3]]
        options = msgspec.json.encode([*self.saved_options(), *trim, frame]).decode()
        return f"{self.name} {self.length} {options}{self.own_specials}"

    @property
    def truncates(self) -> bool:
        """Whether a document that is longer than a row loses its end."""
        return False

    def for_classifier(self) -> "Layout":
        """The layout for a model that needs each text in one row, and a separator in each pair. It may be `self`."""
        return self

    def rounded(self, sizes: np.ndarray) -> np.ndarray:
        """The columns that pieces of these sizes take up, with the padding after them."""
        return sizes if self.multiple_of == 1 else sizes + -sizes % self.multiple_of

    @property
    def room(self) -> int:
        """How many slots of one record are sure to fit in a row. Two sides may need padding between them."""
        return self.length - (self.multiple_of - 1) * (self.info.corpus_type.sides - 1)

    def sequences_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of these rows' sequences, ``[rows * sequences_per_row]``."""
        return rows if self.sequences_per_row == 1 else (2 * rows[:, None] + np.arange(2)).reshape(-1)

    @abstractmethod
    def plan(self, documents: Documents) -> "Plan":
        """Lay these documents out."""

    @abstractmethod
    def saved_options(self) -> list[Any]:
        """This kind of layout's own options, as `description` lists them. Their order can't change."""

    @abstractmethod
    def options_that_keep_all(self) -> dict[str, int | str]:
        """The options to change so that nothing is lost. Those that depend on the document are in `Losses.needs`."""

    @abstractmethod
    def remedy(self, drops: bool = True) -> str:
        """For a message: what the user can do to lose fewer tokens. `drops` says whether whole documents are lost."""


class Plan(ABC):
    """Which pieces of some documents go in which sequence. It is made from their lengths, and from `held`."""

    num_rows: int
    stats: Stats

    def __init__(self, layout: Layout, documents: Documents, held: Held | None = None) -> None:
        self.documents = documents
        self.held = held or find_held(documents, layout.frame, joined=not (layout.isolate or layout.reshuffle))
        self.layout = replace(layout, own_specials=self.held.roles and f" with own{self.held.roles}")

    def __reduce__(self) -> tuple[Any, ...]:
        return self.layout.plan, (self.documents,)

    @property
    def content(self) -> str:
        """For saved state: what the plan holds, beyond the options of its layout."""
        return self.documents.fingerprint + self.layout.own_specials

    @property
    def tokens_per_row(self) -> Fraction:
        """The mean number that are not padding. It is exact, so every machine gets the same order from it."""
        num_slots = self.num_rows * self.layout.length * self.layout.sequences_per_row
        return Fraction(round(self.stats.fill * num_slots), self.num_rows)

    def framed(self, numbers: np.ndarray, lengths: np.ndarray) -> Framed:
        """These documents as the rows hold them. `lengths` are those that are stored."""
        layout, held = self.layout, self.held.flags
        return layout.trim.framed(self.documents, layout.frame, numbers, lengths, layout.room, layout.packed, held)

    @abstractmethod
    def pieces(self, sequences: np.ndarray) -> Pieces:
        """What lies in the sequences that have these numbers."""

    @abstractmethod
    def sequences_with(self, wanted: Intervals) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `pieces`: the sequences that have a column for any of these slots of documents.

        An interval may reach past its document's end. Returns two arrays with an entry for each match: the index of an
        interval in `wanted`, and a sequence that holds some of it.
        """

    @abstractmethod
    def losses(self, numbers: np.ndarray, lengths: np.ndarray) -> Losses:
        """What is left out of one of the documents' `windows`, and why. Over all of them, it must add up to `stats`."""

    @abstractmethod
    def neighbourhoods(self) -> tuple[np.ndarray, int]:
        """What a local shuffle needs: the edges of the neighbourhoods, and how many of them to mix at a time.

        A neighbourhood is a range of rows whose tokens lie in a few parts. The edges are the first row of each, and
        then the number of rows.
        """

    @abstractmethod
    def why_no_rows(self) -> str:
        """For an error message: why the plan is empty, and what to do about it."""

    @abstractmethod
    def describe_loss(self) -> str:
        """For a warning: what the default for `overflow` or `tail` leaves out, and the remedy. "" if it needs none."""


class Contents:
    """The pieces of some sequences, and the intervals of columns that the fields are made from.

    Columns count from a sequence's first token, whichever side the padding is on. A method that takes `widths`
    gets the width of each sequence, and returns intervals whose owners are indices into the sequences.
    `numbering` gives the numbers that users see for documents, if those are not the plan's own.
    """

    def __init__(
        self, plan: Plan, sequences: np.ndarray, numbering: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> None:
        self.plan = plan
        self.layout = layout = plan.layout
        self._numbering = numbering
        self._sequences = sequences
        self.pieces = plan.pieces(sequences)
        piece_offsets = offsets_of(layout.rounded(self.pieces.sizes))
        pieces_per_sequence = np.bincount(self.pieces.sequences, minlength=len(sequences))
        sequence_offsets = piece_offsets[offsets_of(pieces_per_sequence)]
        # The column at which each piece starts, and how many columns of each sequence hold tokens.
        self.columns = piece_offsets[:-1] - sequence_offsets[self.pieces.sequences]
        self.used = np.minimum(sequence_offsets[1:] - sequence_offsets[:-1], layout.length)

    @property
    def document_numbers(self) -> np.ndarray:
        """The number that users see for each piece's document."""
        return self.pieces.documents if self._numbering is None else self._numbering(self.pieces.documents)

    @cached_property
    def located(self) -> tuple[np.ndarray, Framed]:
        """For each piece: the address of its document's tokens, and that document in its frame."""
        addresses, lengths = self.plan.documents.locate(self.pieces.documents)
        return addresses, self.plan.framed(self.pieces.documents, lengths)

    @property
    def _framed(self) -> Framed:
        return self.located[1]

    def segments(self, widths: np.ndarray) -> Intervals:
        """The columns of each segment. Tokens attend only within their segment."""
        if self.layout.train_on_padding or not self.layout.isolate:
            stops = widths if self.layout.train_on_padding else self.used
            return Intervals(np.arange(len(widths)), np.zeros_like(widths), stops)
        return self.piece_columns().nonempty()

    def piece_columns(self) -> Intervals:
        """The columns of each piece. The interval is empty for a piece that only supplies a sequence's last target."""
        stops = np.minimum(self.columns + self.pieces.sizes, self.layout.length)
        return Intervals(self.pieces.sequences, self.columns, stops)

    def first_tokens(self, num_passed: np.ndarray | int = 0) -> np.ndarray:
        """The index of each piece's first token in its stored document. BOS counts as the token after it.

        With `num_passed`, it is that of the token which comes so many columns later.
        """
        framed = self._framed
        firsts = self.pieces.starts + num_passed - framed.num_bos
        after_cut = firsts >= (0 if framed.seam is None else framed.seam)
        return np.clip(firsts + after_cut * framed.cut, 0, framed.lengths)

    def conditions(self, widths: np.ndarray) -> Intervals:
        """The columns that hold a condition, such as a pair's prompt."""
        sequences, starts, stops = self.piece_columns()
        condition_stops = self._framed.condition_stops() - self.pieces.starts + starts
        return Intervals(sequences, starts, np.minimum(condition_stops, stops)).nonempty()

    def learned_slots(self) -> Intervals:
        """The learned targets, as slots of each piece's document. The owners are pieces. Some may be empty."""
        pieces = self.pieces
        own, starts, stops = self._framed.learned()
        # Keep what lies in the piece. Nothing predicts the first token of a segment, so that one is left out.
        firsts = pieces.starts + (self.layout.isolate | (self.columns == 0))
        if self.layout.context:
            first_new_columns = self.layout.context * (self._sequences[pieces.sequences] > 0)
            firsts = np.maximum(firsts, pieces.starts + first_new_columns - self.columns + 1)
        return Intervals(own, np.maximum(starts, firsts[own]), np.minimum(stops, (pieces.starts + pieces.sizes)[own]))

    def learned(self, widths: np.ndarray) -> Intervals:
        """The columns whose target is learned. Each comes just before a learned token of the same segment."""
        own, starts, stops = self.learned_slots()
        shifts = (self.columns - self.pieces.starts - 1)[own]
        learned = Intervals(self.pieces.sequences[own], starts + shifts, stops + shifts)
        if self.layout.train_on_padding:
            padding = Intervals(np.arange(len(widths)), self.used - 1, widths - 1)
            learned = Intervals(*map(np.concatenate, zip(learned, padding, strict=True)))
        return learned.nonempty()

    def without_target(self, widths: np.ndarray) -> Intervals:
        """Each column just before a segment. The next token is in another segment, so it can't be the target."""
        if self.layout.left:  # Column -1 is the last of the padding.
            padded = np.flatnonzero(self.used < widths)
            return Intervals(padded, np.full_like(padded, -1), np.zeros_like(padded))
        later_pieces = np.flatnonzero(self.columns if self.layout.isolate else ())
        columns = self.columns[later_pieces]
        return Intervals(self.pieces.sequences[later_pieces], columns - 1, columns)
