"""Rows that change places within *pools* of consecutive places, and the kind that sorts each pool by length."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cache

import numpy as np

from agnostic_data.errors import DataError, advise
from agnostic_data.layouts.frame import Intervals
from agnostic_data.order.description import State
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.source import Description, RowSource, Selection, Source, Taken
from agnostic_data.ragged import groups

MAX_POOL = 2**26
_PLACES_AT_ONCE = 2**20  # The inverse looks at pools with about this many places at a time, to bound its memory.


class PooledRows(RowSource):
    """The child's rows, in another order within each pool. `option` asked for it, and `most` bounds a pool's rows."""

    def __init__(self, child: RowSource, option: str, most: int) -> None:
        self._option, self._most = option, min(most, child.num_rows or most)
        if self._most > MAX_POOL:
            raise DataError(f"{option} makes pools of {most:,} rows, and a pool may have {MAX_POOL:,}. Lower it.")
        self.child, self.children, self.sources = child, [child], child.sources
        self.open_ended, self.resizable = child.open_ended, child.resizable

    @abstractmethod
    def moves(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In rising order, all places of the pools that `places` touch; and the child's place that each one gets."""

    @abstractmethod
    def edges(self, cursor: Cursor) -> tuple[int, int]:
        """The start and stop of the pool that has begun by `cursor` and not ended, or else its row twice.

        This never waits for a stream, so the stop may lie beyond the epoch's end.
        """

    @property
    def num_rows(self) -> int | None:
        return self.child.num_rows

    def reach(self, num_rows: int) -> int | None:
        return self.child.reach(num_rows)

    def counts(self, num_rows: int) -> list[int]:
        return self.child.counts(num_rows)

    def take(self, epoch: int, places: np.ndarray) -> Selection:
        return self.child.take(epoch, self._in_child(epoch, places))

    def _in_child(self, epoch: int, places: np.ndarray) -> np.ndarray:
        if not len(places):
            return places
        own, theirs = self.moves(epoch, places)
        return theirs[own.searchsorted(places)]

    def places_with(self, source: Source, epoch: int, wanted: Intervals) -> tuple[int, np.ndarray, np.ndarray]:
        epoch, indices, places = self.child.places_with(source, epoch, wanted)
        if any(one.open_ended for one in self.sources):
            raise DataError(
                f"{self._option} sorts these rows among a stream's, so their steps can't be found without reading "
                "the stream. "
                f"{advise('Use ad.tokenize, not ad.stream', elsewhere='Take stream out, to tokenize it all first')}, "
                f"or leave out {self._option}."
            )
        _, stretches = np.unique(places // self._most, return_inverse=True)
        moved = np.empty_like(places)
        for _, some in groups(stretches * self._most // _PLACES_AT_ONCE):
            own, theirs = self.moves(epoch, places[some])
            moved[some] = own[np.argsort(theirs)[own.searchsorted(places[some])]]
        return epoch, indices, moved

    def unpooled(self, taken: Taken) -> tuple[RowSource, Taken]:
        end = taken.end
        stop = min(self.edges(end)[1], self.num_rows or 2**63)

        @cache
        def holes(epoch: int) -> np.ndarray:
            rest = np.arange(end.row, stop if epoch == end.epoch else 0)
            return self._in_child(epoch, np.append(taken.holes(epoch), rest))

        return self.child.unpooled(Taken(Cursor(end.epoch, stop), holes))

    def ready_until(self, cursor: Cursor) -> int | None:
        end = self.child.ready_until(self._end_of_pool(cursor))
        return None if end is None else max(self.edges(Cursor(cursor.epoch, end))[0], cursor.row)

    def save(self, state: State, cursor: Cursor) -> None:
        self.child.save(state, Cursor(cursor.epoch, self.edges(cursor)[0]))  # The pool is still needed whole.

    def _end_of_pool(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.epoch, self.edges(cursor)[1])


class SortedRows(PooledRows):
    """Rows of similar length side by side, whatever the batch size. Each pool has the longest first."""

    def __init__(self, child: RowSource, pool: int) -> None:
        super().__init__(child, "group_by_length", pool)
        self.pool = pool

    def moves(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pool_places, _, longest_first = self._sorted_pools(epoch, places)
        return pool_places, pool_places[longest_first]

    def edges(self, cursor: Cursor) -> tuple[int, int]:
        return cursor.row - cursor.row % self.pool, cursor.row + -cursor.row % self.pool

    def take(self, epoch: int, places: np.ndarray) -> Selection:
        pool_places, selection, longest_first = self._sorted_pools(epoch, places)
        return selection.at(longest_first[pool_places.searchsorted(places)])

    def describe(self, cursor: Cursor) -> Description:
        described = self.child.describe(self._end_of_pool(cursor))  # A pool that has begun was sorted whole.
        return described._replace(shuffle={**described.shuffle, "group_by_length": self.pool})

    def save(self, state: State, cursor: Cursor) -> None:
        super().save(state, cursor)
        if self._is_in_short_pool(cursor, self.num_rows):
            state.order.epoch_rows = self.num_rows

    def check_state(self, state: State, advice: Mapping[str, str]) -> None:
        self.child.check_state(state, advice)
        num_rows = state.order.epoch_rows
        has_row = state.rows <= (self.num_rows or state.rows)  # If not, that is the better thing to say.
        if has_row and num_rows != self.num_rows and self._is_in_short_pool(state.cursor, num_rows):
            raise DataError(
                f"This state was saved in the last pool of a mixture of {num_rows:,} rows, and group_by_length would "
                "sort that pool anew for another length. Restore num_rows, or load a state from before that pool."
            )

    def _is_in_short_pool(self, cursor: Cursor, num_rows: int | None) -> bool:
        """Whether the cursor is in a pool that is cut short by an end of the first epoch which could be moved."""
        return bool(self.resizable and num_rows and not cursor.epoch and cursor.row > num_rows - num_rows % self.pool)

    def _sorted_pools(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, Selection, np.ndarray]:
        """All places of the pools that `places` touch, the child's rows there, and the indices that sort them."""
        pool_places = (np.unique(places // self._most)[:, None] * self._most + np.arange(self._most)).reshape(-1)
        num_rows = self.child.reach(int(pool_places.max(initial=-1)) + 1)
        pool_places = pool_places[pool_places < (num_rows or np.inf)]
        selection = self.child.take(epoch, pool_places)
        return pool_places, selection, np.lexsort((-selection.sizes(), pool_places // self._most))
