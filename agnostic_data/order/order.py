"""Which row of which source stands at each place of each epoch."""

import bisect
from collections.abc import Iterator
from typing import Literal

import numpy as np

from agnostic_data.errors import DataError, a_type
from agnostic_data.hashing import random_key
from agnostic_data.layouts.contents import Contents
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import Layout
from agnostic_data.layouts.rows import Rows
from agnostic_data.layouts.streamed import StreamRows
from agnostic_data.order.eras import EraOrder
from agnostic_data.order.interleaving import Phase
from agnostic_data.order.locality import warn_if_scattered
from agnostic_data.order.mix import Mix, check_ids
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.reshuffling import reshuffled
from agnostic_data.order.shuffle import permute, permute_locally, unpermute, unpermute_locally
from agnostic_data.ragged import groups

Shuffle = bool | Literal["local"]
MAX_POOL = 2**26
_MAX_DRAWS = 2**62  # So that the number of a row fits in 64 bits.
_MAX_REPEATS = 2**20  # The inverse looks into each of a source's own epochs, and more would take many minutes.
_PLACES_TO_SORT = 2**20  # The inverse sorts pools with about this many places at a time, to bound its memory.


class Order:
    """The order of a run's rows, which can be read at any place. Plain `Rows` count as one source, named "".

    Args:
        rows: What is to be ordered.
        seed: The seed of the shuffles.
        shuffle: True, False or "local", as for `Batches`.
        pool: If given, each pool of this many consecutive places is sorted by length, longest first.
        epochs: How many epochs will be taken, if that is known. A stream builds nothing ahead beyond them.
    """

    def __init__(
        self, rows: Rows | Mix, seed: int, shuffle: Shuffle, pool: int | None, epochs: int | None = None
    ) -> None:
        if not isinstance(rows, Rows | Mix):
            raise DataError(f"rows is {a_type(rows)}. Pass what ad.blocks, ad.pack, ad.pad or ad.mix returns.")
        self.rows = rows
        self.seed = seed
        self.shuffle = shuffle
        self.pool = pool
        self.mix = rows if isinstance(rows, Mix) else None
        sources = rows._sources if isinstance(rows, Mix) else {"": rows}
        self.names = list(sources)
        # What the extra "source" calls each of them.
        self.numbers = list(map(rows.names.index, sources)) if isinstance(rows, Mix) else [0]
        self.layouts = [source._layout for source in sources.values()]
        # By the source's number. A stream reads only one era at a time anyway, so "local" shuffles it as True does.
        self.streams = {
            number: EraOrder(source, name, None if shuffle is False else seed, None if self.mix else epochs)
            for number, (name, source) in enumerate(sources.items())
            if isinstance(source, StreamRows)
        }
        self.lone_stream = None if self.mix else self.streams.get(0)  # A stream that is not in a mixture.
        self._checked_eras: set[tuple[int, int]] = set()  # Each after its source's number.
        self.num_anchors = 0  # How often a loaded state has told a stream where it stands.
        # The rows in an epoch. None for an endless mixture and for a lone stream.
        self.num_rows = rows._num_rows if isinstance(rows, Mix) else None if self.streams else len(rows)
        if pool is not None and min(pool, self.num_rows or pool) > MAX_POOL:
            raise DataError(f"group_by_length is {pool:,}, and a pool may have {MAX_POOL:,} rows. Lower it.")
        # Whether tokens will be read in random order.
        self.scattered = shuffle is not False or any(layout.reshuffle for layout in self.layouts)
        self.neighbourhoods = {}
        for source, layout in enumerate(self.layouts):
            if shuffle == "local" and source not in self.streams:
                self.neighbourhoods[source] = layout.neighbourhoods()
                warn_if_scattered(layout.table)

    def at(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The edition at each place, and which of its rows stands there. Both are ``[places]``.

        An *edition* is a number that says which set of rows is meant. Usually it is just the source's number. A source
        that reshuffles its documents has other rows in each of its epochs, and so an edition for each. Pass both arrays
        to `by_layout` to get the layouts.
        """
        if self.pool is None:
            return self._before_pooling(epoch, places)
        pool_places, editions, rows, longest_first = self._sorted_pools(epoch, places, self.pool)
        wanted = longest_first[pool_places.searchsorted(places)]
        return editions[wanted], rows[wanted]

    def _sorted_pools(self, epoch: int, places: np.ndarray, pool: int) -> tuple[np.ndarray, ...]:
        """All places of the pools that `places` touch, their editions and rows, and the indices that sort them.

        Sorting each pool by length puts rows of similar length side by side, whatever the batch size.
        """
        pool = min(pool, self.num_rows or pool)
        pool_places = (np.unique(places // pool)[:, None] * pool + np.arange(pool)).reshape(-1)
        num_rows = self.num_rows
        if self.lone_stream:
            self.lone_stream.reach(int(pool_places.max(initial=-1)) + 1)
            num_rows = self.lone_stream.num_rows
        pool_places = pool_places[pool_places < (num_rows or np.inf)]
        editions, rows = self._before_pooling(epoch, pool_places)
        return pool_places, editions, rows, np.lexsort((-self.sizes(editions, rows), pool_places // pool))

    def places_with(self, source: int, epoch: int, wanted: Intervals) -> tuple[int, np.ndarray, np.ndarray]:
        """The inverse of `at`: the places whose rows hold these slots of a source's documents. It can't be a stream.

        An endless mixture has only one epoch, so there `epoch` counts the source's own. Returns the epoch of the run,
        and two arrays with an entry for each match: the index of an interval in `wanted`, and a place.
        """
        num_rows = self.layouts[source].num_rows
        # The epoch takes the source's draws from `first` to `stop`. `earlier` were taken before its first place.
        if self.num_rows is None:
            first, stop = epoch * num_rows, min((epoch + 1) * num_rows, self.counts(_MAX_DRAWS)[source])
            epoch = earlier = 0
        else:
            self.check_reach(epoch, self.num_rows)
            first = earlier = self._earlier_draws(epoch)[source]
            stop = first + self.counts(self.num_rows)[source]
        if stop - first > _MAX_REPEATS * num_rows:
            raise DataError(
                f"An epoch of this mixture goes through {self.names[source]!r} {(stop - first) // num_rows:,} times, "
                "too often to list its steps. Leave out num_rows=, and epoch= will choose one of those times."
            )
        found = [np.zeros((2, 0), np.int64)]
        own_epochs = range(first // num_rows, -(-stop // num_rows) if stop > first else 0)
        for own_epoch in own_epochs:
            layout = self.in_epoch(self.layouts[source], source, own_epoch)
            if layout.reshuffle or own_epoch == own_epochs.start:  # Otherwise each epoch has the same rows.
                indices, sequences = layout.sequences_with(wanted)
            own_places = self._unshuffled(source, own_epoch, sequences // layout.sequences_per_row)
            start = own_epoch * num_rows
            is_drawn = (own_places >= first - start) & (own_places < stop - start)
            found.append(np.stack([indices, own_places + (start - earlier)])[:, is_drawn])
        indices, draws = np.concatenate(found, axis=1)
        places = draws if self.mix is None else self.mix._interleaving.rows_of(source, draws)
        return epoch, indices, self._after_pooling(epoch, places)

    def _after_pooling(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """Where the rows at these places stand once each pool is sorted by length."""
        if self.pool is None:
            return places
        if self.streams:
            raise DataError(
                "group_by_length sorts these rows among a stream's, so their steps can't be found without reading the "
                "stream. Use ad.tokenize, not ad.stream, or leave out group_by_length."
            )
        pool = min(self.pool, self.num_rows or self.pool)
        _, pool_numbers = np.unique(places // pool, return_inverse=True)
        moved = np.empty_like(places)
        for _, some in groups(pool_numbers * pool // _PLACES_TO_SORT):
            pool_places, _, _, longest_first = self._sorted_pools(epoch, places[some], pool)
            moved[some] = pool_places[np.argsort(longest_first)[pool_places.searchsorted(places[some])]]
        return moved

    def by_layout(self, editions: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, Layout, np.ndarray, np.ndarray]]:
        """Group what `at` returns by layout.

        Yields the source's number, the layout, the indices into `rows` that belong to it, and its own row for each.
        """
        for edition, in_edition in groups(editions):
            epoch, source = divmod(edition, len(self.layouts))
            if source not in self.streams:
                yield source, self.in_epoch(self.layouts[source], source, epoch), in_edition, rows[in_edition]
                continue
            for layout, indices, own in self.streams[source].by_era(rows[in_edition]):
                if self.mix is not None and (source, layout.era) not in self._checked_eras:
                    check_ids(self.mix._sources, self.names[source], layout.table)
                    self._checked_eras.add((source, layout.era))
                yield source, self.in_epoch(layout, source, epoch), in_edition[indices], own

    def _edition(self, source: int, epoch: int) -> int:
        """The number of a source's edition in one of its own epochs."""
        return source + epoch * len(self.layouts) if self.layouts[source].reshuffle else source

    def in_epoch(self, layout: Layout, source: int, epoch: int) -> Layout:
        """A layout of a source, as it is in one of that source's own epochs."""
        if not layout.reshuffle:
            return layout
        key = random_key(self.seed, "reshuffle", self.names[source], epoch, layout.era)
        return reshuffled(layout, key, within_parts=source in self.neighbourhoods)

    def stream_cursors(self, cursor: Cursor) -> list[tuple[EraOrder, Cursor]]:
        """Where each stream that has begun stands in its own epochs. A pool that has begun is still needed whole."""
        row = cursor.row - cursor.row % (self.pool or 1)
        begun = self.streams_begun(cursor)
        return [
            (eras, self._own_cursor(source, cursor.epoch, row))
            for source, eras in self.streams.items()
            if eras in begun
        ]

    def streams_begun(self, cursor: Cursor) -> list[EraOrder]:
        """The streams that have had a weight in any phase up to here."""
        return [self.streams[source] for source in self.sources_begun(cursor) if source in self.streams]

    def end_of_eras(self, cursor: Cursor) -> int:
        """How far the epoch can be read without another era, once the rows before `cursor` have been read."""
        pool = self.pool or 1
        row = -(-cursor.row // pool) * pool  # Rounded up.
        if self.lone_stream:
            self.lone_stream.reach(row)
        if row >= ((self.lone_stream or self).num_rows or np.inf):
            return cursor.row
        drawn = self.counts(row)
        limits = {
            source: drawn[source] + eras.rest_of_era(self._own_cursor(source, cursor.epoch, row))
            for source, eras in self.streams.items()
        }

        def is_too_far(num_rows: int) -> bool:
            counts = self.counts(num_rows)
            return any(counts[source] > limit for source, limit in limits.items())

        end = bisect.bisect_left(range((self.num_rows or _MAX_DRAWS) + 1), True, lo=row, key=is_too_far) - 1
        return end - end % pool

    def _own_cursor(self, source: int, epoch: int, num_rows: int) -> Cursor:
        """Where a stream stands in its own epochs, after so many rows of this epoch of the run."""
        if self.mix is None:
            return Cursor(epoch, num_rows)
        return self.streams[source].cursor_after(self._earlier_draws(epoch)[source] + self.counts(num_rows)[source])

    def check_reach(self, epoch: int, num_rows: int) -> None:
        """Refuse a place that is too far into a mixture to be worked out."""
        if self.mix is not None and epoch * (self.num_rows or 0) + num_rows > _MAX_DRAWS:
            raise DataError(f"This step lies beyond row {_MAX_DRAWS:,}, where a mixture ends. Take an earlier one.")

    def began_short_pool(self, epoch: int, num_rows: int, epoch_rows: int) -> bool:
        """Whether a mixture's first `num_rows` rows reach a pool that is cut short by the end of its first epoch."""
        if self.mix is None or self.pool is None or epoch:
            return False
        return num_rows > epoch_rows - epoch_rows % self.pool

    def _before_pooling(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same as `at`, but without sorting pools by length."""
        if self.mix is None:
            return np.full_like(places, self._edition(0, epoch)), self._shuffled(0, epoch, places)
        sources, draws = self.mix._interleaving.at(places)
        earlier_draws = self._earlier_draws(epoch)
        editions, rows = np.empty_like(places), np.empty_like(places)
        for source, from_source in groups(sources):
            # Each source goes through epochs of its own, and is shuffled anew for each.
            all_draws = draws[from_source] + earlier_draws[source]
            source_epochs, source_places = np.divmod(all_draws, self._epoch_rows(source, all_draws))
            for source_epoch, in_epoch in groups(source_epochs):
                rows[from_source[in_epoch]] = self._shuffled(source, source_epoch, source_places[in_epoch])
                editions[from_source[in_epoch]] = self._edition(source, source_epoch)
        return editions, rows

    def _epoch_rows(self, source: int, draws: np.ndarray) -> int:
        """How many rows a source's epoch has. For a stream whose end lies beyond these draws, any larger number."""
        if source not in self.streams:
            return self.layouts[source].num_rows
        self.streams[source].reach(int(draws.max()) + 1)
        return self.streams[source].num_rows or _MAX_DRAWS

    def _earlier_draws(self, epoch: int) -> list[int]:
        """How many rows of each source count as drawn when this epoch of the mixture starts.

        If the mixture repeats its sources, each goes on where it was. If it stops, each starts a new epoch of its own.
        """
        if self.mix is not None and self.mix._repeats:
            return [epoch * count for count in self.counts(self.num_rows or 0)]
        return [epoch * layout.num_rows for layout in self.layouts]

    def counts(self, num_rows: int) -> list[int]:
        """How many of an epoch's first `num_rows` rows each source gives."""
        return [num_rows] if self.mix is None else self.mix._interleaving.counts(num_rows)

    def _shuffle_key(self, source: int, epoch: int) -> int:
        return random_key(self.seed, "shuffle", self.names[source], epoch)

    def _shuffled(self, source: int, epoch: int, places: np.ndarray) -> np.ndarray:
        """The rows at these places of one source's own epoch."""
        if source in self.streams:
            return self.streams[source].at(epoch, places)
        if self.shuffle is False:
            return places
        key = self._shuffle_key(source, epoch)
        if self.shuffle == "local":
            return permute_locally(places, *self.neighbourhoods[source], key)
        return permute(places, self.layouts[source].num_rows, key)

    def _unshuffled(self, source: int, epoch: int, rows: np.ndarray) -> np.ndarray:
        """The inverse of `_shuffled`: the places of these rows in one source's own epoch."""
        if self.shuffle is False:
            return rows
        key = self._shuffle_key(source, epoch)
        if self.shuffle == "local":
            return unpermute_locally(rows, *self.neighbourhoods[source], key)
        return unpermute(rows, self.layouts[source].num_rows, key)

    def sizes(self, editions: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How many slots each row uses, ``[rows]``. A padded preference counts as its longer side."""
        sizes = np.empty_like(rows)
        for _, layout, indices, own in self.by_layout(editions, rows):
            used = Contents(layout, layout.sequences_of(own)).used
            sizes[indices] = used.reshape(len(own), -1).max(axis=1)
        return sizes

    def phases_begun(self, cursor: Cursor) -> list[Phase]:
        """The phases of a mixture that have decided a row before `cursor`. The first always counts."""
        if self.mix is None:
            return []
        pool = self.pool or 1
        # A pool that has begun was sorted whole, so round up to its end.
        reached = np.inf if cursor.epoch else -(-cursor.row // pool) * pool
        return [phase for phase in self.mix._interleaving.phases if phase.first_row < max(reached, 1)]

    def sources_begun(self, cursor: Cursor) -> list[int]:
        """The sources that have a weight in those phases."""
        return sorted({source for phase in self.phases_begun(cursor) for source, _ in phase.weights} or {0})
