"""The interface of everything that puts rows in an order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from agnostic_data.errors import DataError, advise
from agnostic_data.hashing import random_key
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import Contents, Layout, Plan
from agnostic_data.order.description import State, Stored, Streamed
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.reshuffling import reshuffled
from agnostic_data.ragged import groups

Shuffle = bool | Literal["local"]


class UnknownLengthError(DataError, TypeError):
    """What `len` raises for a stream's rows and batches. As a TypeError, it tells libraries that there is none."""


def needs_whole_corpus(what: str) -> str:
    """The message for something that a stream can't do."""
    return (
        f"{what} needs the whole corpus, and a stream has only an era at a time. "
        f"{advise('Use ad.tokenize, not ad.stream', elsewhere='Take stream out, to tokenize it all first')}."
    )


class Edition(NamedTuple):
    """One set of a source's rows. A stream has one for each era, and blocks that reshuffle have one for each epoch."""

    source: "Source"
    plan: Plan
    era: int = 0

    def document_numbers(self, documents: np.ndarray) -> np.ndarray:
        """The numbers that users see for these documents of the plan.

        In a stream of three eras, the first era's records are 0, 3, 6 and so on. That makes each number unique without
        knowing how large the other eras are. A preference's two sides get consecutive numbers.
        """
        if (num_eras := self.source.num_eras) is None:
            return documents
        sides = self.source.info.corpus_type.sides
        records, side = np.divmod(documents, sides)
        return (records * num_eras + self.era) * sides + side

    def contents(self, rows: np.ndarray) -> Contents:
        return Contents(self.plan, self.plan.layout.sequences_of(rows), self.document_numbers)


class Selection(NamedTuple):
    """The rows at some places. Both arrays are ``[places]``."""

    editions: list[Edition]
    edition_of: np.ndarray  # An index into `editions`.
    rows: np.ndarray  # A row of that edition's plan.

    @classmethod
    def joined(cls, num_places: int, parts: Sequence[tuple[np.ndarray, "Selection"]]) -> "Selection":
        """One selection of several, each of which comes after the indices of its places."""
        numbers: dict[Edition, int] = {}
        edition_of, rows = np.empty((2, num_places), np.int64)
        for indices, part in parts:
            own = [numbers.setdefault(edition, len(numbers)) for edition in part.editions]
            edition_of[indices] = own[0] if len(own) == 1 else np.array(own)[part.edition_of]
            rows[indices] = part.rows
        return cls(list(numbers), edition_of, rows)

    def at(self, indices: np.ndarray) -> "Selection":
        return Selection(self.editions, self.edition_of[indices], self.rows[indices])

    def groups(self) -> Iterator[tuple[Edition, np.ndarray, np.ndarray]]:
        """Each edition that has any of the places, the indices of those in rising order, and its rows there."""
        for number, indices in groups(self.edition_of):
            yield self.editions[number], indices, self.rows[indices]

    def sizes(self) -> np.ndarray:
        """How many slots each row uses, ``[places]``. A padded preference counts as its longer side."""
        sizes = np.empty_like(self.rows)
        for edition, indices, rows in self.groups():
            sizes[indices] = edition.contents(rows).used.reshape(len(rows), -1).max(axis=1)
        return sizes

    def costs(self) -> np.ndarray:
        """Each row's attention cost, ``[places]``: the sum of its segments' squared lengths."""
        costs = np.empty_like(self.rows)
        for edition, indices, rows in self.groups():
            contents = edition.contents(rows)
            sequences, starts, stops = contents.segments(np.full_like(contents.used, contents.layout.length))
            costs[indices] = np.bincount(
                sequences // contents.layout.sequences_per_row, (stops - starts) ** 2, len(rows)
            )
        return costs


class Taken(NamedTuple):
    """The places that a run has taken: all those before `end`, less each epoch's `holes`."""

    end: Cursor
    holes: Callable[[int], np.ndarray]


class Description(NamedTuple):
    """All that decided an order up to some cursor. What has not begun by then is left out, so that it may change."""

    sources: list["Source"]
    shuffle: dict[str, Any]
    phases: Sequence[tuple[int, list[int]]] = ()  # Each first row, with a weight for each of `sources`.
    ending: Mapping[str, Any] = {}  # The options that ended a mixture's epoch.


class RowSource(ABC):
    """Rows in an order that can be read at any place of any epoch. Each kind knows only its `children`."""

    children: Sequence["RowSource"] = ()
    sources: list["Source"]  # The leaves of the tree, in the order of their names.
    open_ended = False  # Whether an epoch's length is learned only by reading to its end.
    resizable = False  # Whether a state from the first epoch still holds once the epochs have another length.
    dealing: str | None = None  # The options by which rows are dealt to steps, if they are.

    @property
    @abstractmethod
    def num_rows(self) -> int | None:
        """The rows in an epoch. None if there is a single endless one, or if its end has not been reached yet."""

    @property
    def endless(self) -> bool:
        return self.num_rows is None and not self.open_ended

    @abstractmethod
    def take(self, epoch: int, places: np.ndarray) -> Selection:
        """The rows at these places of an epoch."""

    @abstractmethod
    def places_with(self, source: "Source", epoch: int, wanted: Intervals) -> tuple[int, np.ndarray, np.ndarray]:
        """The inverse of `take`: the places whose rows hold these slots of a source's documents.

        Endless rows have only one epoch, so there `epoch` counts the source's own. Returns the epoch of the places, and
        two arrays with an entry for each match: the index of an interval in `wanted`, and a place.
        """

    @abstractmethod
    def counts(self, num_rows: int) -> list[int]:
        """How many of an epoch's first `num_rows` rows each of the `sources` gives."""

    def reach(self, num_rows: int) -> int | None:
        """Read on until an epoch is known to have so many rows, or to end. Returns `num_rows`, the property."""
        return self.num_rows

    def ready_until(self, cursor: Cursor) -> int | None:
        """The place up to which the epoch can be taken without a wait, once all before `cursor` is. None for any."""
        return None

    def unpooled(self, taken: Taken) -> tuple["RowSource", Taken]:
        """The mixture or source under any pools, and the same rows as places of that."""
        return self, taken

    def by_source(self, taken: Taken) -> Iterator[tuple["Source", int, Callable[[int], np.ndarray]]]:
        """Each source, the last epoch of its own that is reached, and what gives the places taken in any such epoch.

        Ask only `unpooled` rows.
        """
        (last, row), holes = taken

        def places_in(epoch: int) -> np.ndarray:
            return np.delete(np.arange(row if epoch == last else self.num_rows or 0), holes(epoch))

        yield self.sources[0], last, places_in

    def holding(self, state: State) -> "RowSource":
        """The rows for a run that goes on from `state`, if the order from there depends on it."""
        return self

    def check_reach(self, cursor: Cursor) -> None:
        """Refuse a position that is too far to be worked out."""
        for child in self.children:
            child.check_reach(cursor)

    @abstractmethod
    def describe(self, cursor: Cursor) -> Description:
        """The settings that a state at `cursor` holds. It reads no data."""

    def save(self, state: State, cursor: Cursor) -> None:
        """Add to a described state what is needed to go on from `cursor`, besides the cursor."""
        for child in self.children:
            child.save(state, cursor)

    def check_state(self, state: State, advice: Mapping[str, str]) -> None:
        """Refuse a state whose `save` doesn't fit these rows. `advice` has a sentence for the error, by source."""
        for child in self.children:
            child.check_state(state, advice)

    def restore(self, state: State) -> None:
        """Take over what `save` added to a state that has been checked."""
        for child in self.children:
            child.restore(state)


class Source(RowSource):
    """The rows of one corpus or stream: a leaf of the tree.

    Args:
        name: Its name in a mixture, or "".
        layout: The options of its rows.
        seed: The seed of the shuffles.
        shuffle: As for `Batches`.
    """

    plan: Plan | None = None  # Of all its documents, if they are at hand.
    num_eras: int | None = None
    builds_ahead = True  # Whether data may be prepared before a step needs it.
    num_restores = 0  # How often a loaded state has told it something that its copies don't know.

    def __init__(self, name: str, layout: Layout, seed: int, shuffle: Shuffle) -> None:
        self.name = name
        self.layout = layout
        self.info = layout.info
        self.seed = seed
        self.shuffle = shuffle

    @property
    def sources(self) -> list["Source"]:  # type: ignore[override]
        return [self]

    def whole_plan(self, purpose: str) -> Plan:
        """`plan`, for a purpose that can't do without it."""
        if self.plan is None:
            raise DataError(needs_whole_corpus(purpose))
        return self.plan

    def counts(self, num_rows: int) -> list[int]:
        return [num_rows]

    def describe(self, cursor: Cursor) -> Description:
        return Description([self], {"shuffle": self.shuffle})

    def places_with(self, source: "Source", epoch: int, wanted: Intervals) -> tuple[int, np.ndarray, np.ndarray]:
        return epoch, *next(self.places_by_epoch(range(epoch, epoch + 1), wanted))

    def places_by_epoch(self, epochs: range, wanted: Intervals) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The two arrays of `places_with`, for each of some epochs."""
        raise DataError(needs_whole_corpus("batches.steps_of"))

    @abstractmethod
    def first_edition(self) -> Edition:
        """The first that has documents, as the first epoch has it."""

    @abstractmethod
    def entry(self, layout: int) -> Stored | Streamed:
        """What a state says of its data. `layout` is the index of its layout there."""

    def check_files(self, state: State) -> None:
        """Refuse a state by naming the files that have changed, where that can be told."""

    def _edition(self, plan: Plan, epoch: int, era: int = 0, within_parts: bool = False) -> Edition:
        if self.layout.reshuffle:
            plan = reshuffled(plan, random_key(self.seed, "reshuffle", self.name, epoch, era), within_parts)
        return Edition(self, plan, era)
