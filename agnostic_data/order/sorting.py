"""Rows of similar length side by side, whatever the batch size."""

from collections.abc import Mapping

import numpy as np

from agnostic_data.errors import DataError, advise
from agnostic_data.layouts.frame import Intervals
from agnostic_data.order.description import State
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.source import Description, RowSource, Selection, Source
from agnostic_data.ragged import groups

MAX_POOL = 2**26
_PLACES_TO_SORT = 2**20  # The inverse sorts pools with about this many places at a time, to bound its memory.


class SortedRows(RowSource):
    """The child's rows, with each *pool* of so many consecutive places sorted by length, longest first."""

    def __init__(self, child: RowSource, pool: int) -> None:
        if min(pool, child.num_rows or pool) > MAX_POOL:
            raise DataError(f"group_by_length is {pool:,}, and a pool may have {MAX_POOL:,} rows. Lower it.")
        self.child, self.children, self.sources = child, [child], child.sources
        self.open_ended, self.resizable = child.open_ended, child.resizable
        self.pool = pool
        self._size = min(pool, child.num_rows or pool)

    @property
    def num_rows(self) -> int | None:
        return self.child.num_rows

    def reach(self, num_rows: int) -> int | None:
        return self.child.reach(num_rows)

    def counts(self, num_rows: int) -> list[int]:
        return self.child.counts(num_rows)

    def take(self, epoch: int, places: np.ndarray) -> Selection:
        pool_places, selection, longest_first = self._sorted_pools(epoch, places)
        return selection.at(longest_first[pool_places.searchsorted(places)])

    def places_with(self, source: Source, epoch: int, wanted: Intervals) -> tuple[int, np.ndarray, np.ndarray]:
        epoch, indices, places = self.child.places_with(source, epoch, wanted)
        if any(one.open_ended for one in self.sources):
            raise DataError(
                "group_by_length sorts these rows among a stream's, so their steps can't be found without reading "
                "the stream. "
                f"{advise('Use ad.tokenize, not ad.stream', elsewhere='Take stream out, to tokenize it all first')}, "
                "or leave out group_by_length."
            )
        _, pool_numbers = np.unique(places // self._size, return_inverse=True)
        moved = np.empty_like(places)
        for _, some in groups(pool_numbers * self._size // _PLACES_TO_SORT):
            pool_places, _, longest_first = self._sorted_pools(epoch, places[some])
            moved[some] = pool_places[np.argsort(longest_first)[pool_places.searchsorted(places[some])]]
        return epoch, indices, moved

    def ready_until(self, cursor: Cursor) -> int | None:
        end = self.child.ready_until(self._end_of_pool(cursor))
        return None if end is None else max(end - end % self.pool, cursor.row)

    def describe(self, cursor: Cursor) -> Description:
        described = self.child.describe(self._end_of_pool(cursor))  # A pool that has begun was sorted whole.
        return described._replace(shuffle={**described.shuffle, "group_by_length": self.pool})

    def save(self, state: State, cursor: Cursor) -> None:
        self.child.save(state, Cursor(cursor.epoch, cursor.row - cursor.row % self.pool))  # It is still needed whole.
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

    def _end_of_pool(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.epoch, -(-cursor.row // self.pool) * self.pool)

    def _sorted_pools(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, Selection, np.ndarray]:
        """All places of the pools that `places` touch, the child's rows there, and the indices that sort them."""
        pool_places = (np.unique(places // self._size)[:, None] * self._size + np.arange(self._size)).reshape(-1)
        num_rows = self.child.reach(int(pool_places.max(initial=-1)) + 1)
        pool_places = pool_places[pool_places < (num_rows or np.inf)]
        selection = self.child.take(epoch, pool_places)
        return pool_places, selection, np.lexsort((-selection.sizes(), pool_places // self._size))
