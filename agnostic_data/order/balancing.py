"""Deal the rows of some steps so that every rank has about the same attention cost, at any world size.

Any change to the dealing needs a new ORDER_VERSION.
"""

import copy
import itertools
import re
from typing import NamedTuple

import numpy as np

from agnostic_data.hashing import random_bits, random_key
from agnostic_data.order.description import State
from agnostic_data.order.pools import PooledRows
from agnostic_data.order.ramp import Cursor, Ramp
from agnostic_data.order.source import Description, RowSource
from agnostic_data.ragged import ranges

_SAVED = "rows {} to {} in steps of {} and micro-batches of {}"  # The form is frozen, since states hold it.
_PLACES_KEPT = 1 << 21


def deal(costs: np.ndarray, micro_size: int, keys: np.ndarray) -> np.ndarray:
    """An order of each pool's rows, ``[pools, rows]``, given their costs and a random key for each pool.

    Rows of like cost share a micro-batch. There the dearest is paired with the cheapest, then the dearest pair with the
    cheapest, and so on, so that a rank's share is even whichever size it has.

    >>> costs = np.array([[9, 8, 1, 2]])
    >>> costs[0, deal(costs, 4, np.zeros(1, np.uint64))].reshape(2, 2).sum(axis=1).tolist()
    [10, 10]
    """
    num_pools, num_rows = costs.shape
    pools = np.arange(num_pools)[:, None]
    by_cost = np.argsort(-costs, kind="stable").reshape(num_pools, -1, micro_size) + pools[..., None] * num_rows
    draws = random_bits(keys[:, None], np.arange(by_cost.shape[1]))
    teams = by_cost[pools, np.argsort(draws)].reshape(-1, micro_size, 1)  # [micro-batches, teams, members]
    micro_batches = np.arange(len(teams))[:, None]
    while (count := teams.shape[1]) > 1:
        factor = next(number for number in range(2, count + 1) if count % number == 0)
        ranked = teams[micro_batches, np.argsort(-costs.take(teams).sum(axis=2), kind="stable")]
        tiers = ranked.reshape(len(teams), factor, count // factor, -1)
        tiers[:, 1::2] = tiers[:, 1::2, ::-1].copy()
        # Each new team starts at a random tier, or the first rank would always get the longest documents.
        joined = np.arange(count // factor)
        turns = random_bits(draws.reshape(-1, 1), joined + count) % np.uint64(factor)
        order = (turns.astype(np.int64)[..., None] + np.arange(factor)) % factor
        teams = tiers[micro_batches[..., None], order, joined[:, None]].reshape(len(teams), len(joined), -1)
    return teams.reshape(num_pools, -1) - pools * num_rows


class _Pool(NamedTuple):
    start: int
    stop: int
    size: int  # Of a step. Only whole steps are dealt, and any other rows keep their places.
    micro_size: int

    def dealt(self, num_rows: int | None) -> "_Pool":
        """Its whole steps, in an epoch of so many rows."""
        stop = min(self.stop, num_rows or self.stop)
        return self._replace(stop=stop - (stop - self.start) % self.size)


class BalancedRows(PooledRows):
    """A pool is `num_steps` steps of `ramp`, within one epoch and at one batch size.

    A state says how the pool that it lies in was dealt. So a run at another batch size can finish that pool, and then
    counts its own from there.
    """

    def __init__(self, child: RowSource, ramp: Ramp, num_steps: int, accumulate: int) -> None:
        super().__init__(child, "balance", num_steps * max(ramp.sizes.values()))
        self._ramp, self._num_steps, self._accumulate = ramp, num_steps, accumulate
        self.dealing = f"balance={num_steps}, accumulate={accumulate}, batch_size={ramp.sizes}"
        self._held: tuple[Cursor, _Pool] | None = None  # Where a loaded state stood, and its pool, which may be empty.
        self._dealt: dict[tuple[int, _Pool], np.ndarray] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_dealt": {}}

    def holding(self, state: State) -> RowSource:
        saved = re.search(_SAVED.format(*[r"(\d+)"] * 4), " ".join(state.shuffle))
        other = copy.copy(self)
        other._held = state.cursor, _Pool(*map(int, saved.groups())) if saved else _Pool(state.rows, state.rows, 1, 1)
        return other

    def moves(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pools, waiting = [], np.unique(places)
        while len(waiting):
            pool = self._pool_at(Cursor(epoch, int(waiting[0])))
            pools.append(pool.dealt(self.child.reach(pool.stop)))
            waiting = waiting[waiting.searchsorted(pool.stop) :]
        known = self._dealt  # Other threads may be reading it, so it is replaced and never changed.
        found = self._deal(epoch, [pool for pool in pools if (epoch, pool) not in known and pool.stop > pool.start])
        self._dealt = known | found if (len(known) + len(found)) * self._most <= _PLACES_KEPT else found or known
        dealt = np.concatenate([found.get((epoch, pool), known.get((epoch, pool), places[:0])) for pool in pools])
        in_pools = np.sort(dealt)
        own = np.union1d(in_pools, places)
        theirs = own.copy()
        theirs[own.searchsorted(in_pools)] = dealt
        return own, theirs

    def _deal(self, epoch: int, pools: list[_Pool]) -> dict[tuple[int, _Pool], np.ndarray]:
        found: dict[tuple[int, _Pool], np.ndarray] = {}
        for (num_rows, micro_size), group in itertools.groupby(
            pools, lambda one: (one.stop - one.start, one.micro_size)
        ):
            alike = list(group)
            starts = np.array([pool.start for pool in alike])
            costs = self.child.take(epoch, ranges(starts, np.full_like(starts, num_rows))).costs()
            keys = random_bits(random_key(self.sources[0].seed, "balance", epoch), starts)
            orders = deal(costs.reshape(-1, num_rows), micro_size, keys) + starts[:, None]
            found |= {(epoch, pool): order for pool, order in zip(alike, orders, strict=True)}
        return found

    def edges(self, cursor: Cursor) -> tuple[int, int]:
        if cursor.row:
            start, stop, *_ = self._pool_at(Cursor(cursor.epoch, cursor.row - 1)).dealt(self.num_rows)
            if cursor.row < stop:
                return start, stop
        return cursor.row, cursor.row

    def describe(self, cursor: Cursor) -> Description:
        if not self._held or cursor != self._held[0]:  # Before a state is restored, a stream would be read anew.
            self.child.reach(self.edges(cursor)[1] if self.edges(cursor)[1] > cursor.row else 0)
        start, stop = self.edges(cursor)
        described = self.child.describe(Cursor(cursor.epoch, stop))
        if start == stop:
            return described
        pool = _SAVED.format(*self._pool_at(cursor).dealt(self.num_rows))
        return described._replace(shuffle={**described.shuffle, "the pool of balance": pool})

    def _pool_at(self, cursor: Cursor) -> _Pool:
        """The pool that has the row at `cursor`. It may reach past the epoch's end."""
        epoch, row = cursor
        ramp = self._ramp if self._ramp.num_rows == self.num_rows else self._ramp.for_rows(self.num_rows)
        earliest, end = Cursor(epoch), 2**63
        if self._held:
            origin, held = self._held
            if epoch == origin.epoch and held.start <= row < held.stop:
                return held
            if cursor >= origin:
                ramp, earliest = ramp.resumed(origin)[0], max(earliest, Cursor(origin.epoch, held.stop))
            elif epoch == origin.epoch:
                end = held.start
        step, first = ramp.step_at(cursor), ramp.step_at(earliest)
        first += ramp.places_of(first).before < earliest
        if step < first or ramp.places_of(step).epoch > epoch:  # The step is partly in the held pool, or is dropped.
            return _Pool(row, row + 1, 2, 1)
        first = max(first, *(stage for stage in ramp.sizes if stage <= step))
        first = step - (step - first) % self._num_steps
        count = min([self._num_steps, *(stage - first for stage in ramp.sizes if stage > step)])
        _, start, _, size, *_ = ramp.places_of(first)
        return _Pool(start, min(start + count * size, end), size, size // self._accumulate)
