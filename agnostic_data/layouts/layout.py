"""What every layout must provide, and the `Rows` that users hold."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from agnostic_data.corpus.corpus import Corpus
from agnostic_data.errors import counted
from agnostic_data.layouts.exportable import Exportable
from agnostic_data.layouts.frame import Frame, Framed, Intervals
from agnostic_data.layouts.held import Held, find_held
from agnostic_data.layouts.losses import Losses
from agnostic_data.layouts.trim import NO_TRIM
from agnostic_data.store.documents import Table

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


class Layout(ABC):
    """A plan of which pieces go in which sequence. It is made from the documents' lengths, and from `held`.

    A sequence is a row, or one side of a padded preference.

    A subclass passes its own options to `__init__`, in the order in which its constructor takes them. They are used to
    pickle it and to describe it in saved state, so that order can't change.
    """

    name: str
    num_rows: int
    stats: Stats
    isolate = True  # Whether each piece is a segment, with no target beyond its own document.
    packed = False  # Whether a sequence may have several segments.
    continues = False  # Whether a sequence's last column may have a target, because the tokens go on after it.
    context = 0  # How many leading columns have weight 0 in each sequence but the first, since an earlier one had them.
    reshuffle = False  # Whether each epoch joins the documents in an order of its own.
    left = False  # Whether the padding is on the left.
    train_on_padding = False  # Whether the padding is attended to and learned.
    sequences_per_row = 1  # Two where a row is a preference, with each side on a sequence of its own.
    trim = NO_TRIM
    era, num_eras = 0, 1  # Which of a stream's eras the table is. A stored corpus counts as the only one.

    def __init__(self, table: Table, length: int, frame: Frame, *options: Any) -> None:
        self.table = table
        self.length = length
        self.frame = frame
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.table, self.length, self.frame, *self._options)

    @cached_property
    def held(self) -> Held:
        """The documents that get no BOS or EOS, since they hold one already."""
        return find_held(self.table, self.frame, joined=not (self.isolate or self.reshuffle))

    @property
    def description(self) -> str:
        """The layout's name and options. Saved state holds this text, so its form can't change."""
        frame = {name: getattr(self.frame, name) for name in ("bos", "eos", "pad", "max_prompt")}
        options = msgspec.json.encode([*self._options, frame]).decode()
        return f"{self.name} {self.length} {options}{self._own_specials}"

    @property
    def content(self) -> str:
        """For a stream's saved state: what an era holds, which the stream's one `description` can't know."""
        return self.table.fingerprint + self._own_specials

    @property
    def _own_specials(self) -> str:
        return self.held.roles and f" with own{self.held.roles}"

    def over(self, table: Table) -> "Layout":
        """The same layout, planned for other documents."""
        return type(self)(table, self.length, self.frame, *self._options)

    def document_numbers(self, documents: np.ndarray) -> np.ndarray:
        """The numbers that users see for these documents.

        In a stream of three eras, the first era's records are 0, 3, 6 and so on. That makes each number unique without
        knowing how large the other eras are. A preference's two sides get consecutive numbers.
        """
        if self.num_eras == 1:
            return documents
        sides = self.table.parts.corpus_type.sides
        records, side = np.divmod(documents, sides)
        return (records * self.num_eras + self.era) * sides + side

    def framed(self, documents: np.ndarray, lengths: np.ndarray) -> Framed:
        """These documents as the rows hold them. `lengths` are those that are stored."""
        return self.trim.framed(self.table, self.frame, documents, lengths, self.length, self.packed, self.held.flags)

    def sequences_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of these rows' sequences, ``[rows * sequences_per_row]``."""
        return rows if self.sequences_per_row == 1 else (2 * rows[:, None] + np.arange(2)).reshape(-1)

    @abstractmethod
    def stand_for_any_table(self) -> None:
        """Set `stats` and `continues` to what these options could give for any documents, and not only for these.

        A stream needs this, since formats check its layout before any era has been read.
        """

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
    def losses(self, documents: np.ndarray, lengths: np.ndarray) -> Losses:
        """What is left out of one of the table's `windows`, and why. Over all of them, it must add up to `stats`."""

    @abstractmethod
    def options_that_keep_all(self) -> dict[str, int | str]:
        """The options to change so that nothing is lost. Those that depend on the document are in `Losses.needs`."""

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
    def remedy(self) -> str:
        """For a message: what the user can do to lose fewer tokens."""

    @abstractmethod
    def describe_loss(self) -> str:
        """For a warning: what the default for `overflow` or `tail` leaves out, and the remedy. "" if it needs none."""


class Rows(Exportable):
    """A plan that says which tokens go in which row. `blocks`, `pack` and `pad` make one, and `Batches` reads it.

    Args:
        layout: The plan itself. Call `blocks`, `pack` or `pad` to get rows; don't construct this class.
        by_default: Whether `overflow` or `tail` was left to its default.

    >>> import agnostic_data as ad
    >>> rows = ad.pack(ad.Corpus.from_tokens([[1, 2, 3], [4], [5, 6]]), 4)
    >>> len(rows), rows.length, rows.stats.fill
    (2, 4, 0.75)
    """

    def __init__(self, layout: Layout, by_default: bool = False) -> None:
        self._layout = layout
        self._by_default = by_default

    def __len__(self) -> int:
        return self._layout.num_rows

    def __repr__(self) -> str:
        stats = self.stats
        return (
            f"Rows({self._layout.name}: {counted(len(self), 'row')} of {self.length:,}, {stats.fill:.1%} full; tokens: "
            f"{stats.tokens_kept:,} kept, {stats.tokens_cut:,} cut, {stats.tokens_dropped:,} dropped)"
        )

    @property
    def corpus(self) -> Corpus:
        """The documents that the rows are made of."""
        return Corpus(self._layout.table)

    @property
    def length(self) -> int:
        """How many tokens a row has room for, BOS and EOS included."""
        return self._layout.length

    @property
    def stats(self) -> Stats:
        """The `fill`, and how many tokens and documents were kept, cut and dropped."""
        return self._layout.stats
