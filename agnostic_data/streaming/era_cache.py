"""Have a stream's eras at hand: build each once on a machine, ahead of need, and stay within `max_cache_bytes`."""

import contextlib
import functools
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import msgspec

from agnostic_data import forks
from agnostic_data.background import Restartable, check_wanted, sleep
from agnostic_data.errors import DataError, Line, advise, counted, users_line, warn
from agnostic_data.order.description import Summary
from agnostic_data.sources.rereading import lines_before
from agnostic_data.storage.checked import forget_maps_in
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locks import FileLock
from agnostic_data.store.cache import EraFolder
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.origins import Origins, Skipped
from agnostic_data.store.reader import Store
from agnostic_data.streaming.eras import Eras
from agnostic_data.streaming.listing import changes

_SILENT_SECONDS = 2.0  # A longer wait is announced.
_ROOM_POLL_SECONDS = 0.25
_FIRST_GROWTH = 4.0  # The bytes on disk that we expect of each byte of source, until an era has been measured.
_MARGIN = 1.1


class EraCache:
    """Gives out a stream's eras, which are kept in the local folder `cache`. It is the core's `Eras`."""

    def __init__(self, eras: Eras, cache: Folder, max_bytes: int) -> None:
        self.eras, self._arguments = eras, (eras, cache, max_bytes)
        self._line = users_line()  # Warnings from the background point at the line that made the stream.
        self._folder = EraFolder.of(cache, eras.key)
        self._disk = _Disk(eras, self._folder, max_bytes)
        self._in_use: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()
        self._fetches: dict[int, _Fetch] = {}  # Those whose outcome no `get` has taken yet.
        self._lock = forks.Lock()
        weakref.finalize(self, _drop, self._fetches, lambda _: True).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return EraCache, self._arguments, {"_line": self._line}

    @property
    def info(self) -> CorpusInfo:
        return self.eras.info

    def __len__(self) -> int:
        return len(self.eras)

    def files(self, number: int) -> list[str]:
        return self.eras.files(number)

    def describe(self) -> tuple[str, Summary, dict[str, str], str]:
        return self.eras.description

    def changes(self, saved: Summary) -> str:
        return changes(saved, self.eras.listed)

    def get(self, number: int) -> Store:
        """Wait for an era, and return its documents. The era is not evicted for as long as anything refers to them.

        If its build failed, this raises that error, and the next call tries again.
        """
        with self._lock.here():
            if (store := self._in_use.get(number)) is not None:
                return store
            fetch = self._start(number)
            fetch.waiters += 1
            fetch.is_needed.set()
        try:
            if not fetch.wait(_SILENT_SECONDS):
                first, *others = self.eras.files(number)
                files = f"{first} and {counted(len(others), 'more file')}" if others else first
                era = f"era {number:,} of {len(self):,}, counted from 0,"
                print(f"agnostic-data: waiting for {era} to be tokenized ({files})", file=sys.stderr, flush=True)
                fetch.wait()
            store = fetch.result()
            # The origins are kept as they are, since finding a record's line means reading its file up to there.
            if store.manifest.num_notices and (origins := store.origins()[0]).skipped_lines:
                self.remember(number, "origins", {"json": msgspec.json.encode(origins).decode()})
            return self._in_use.setdefault(number, store)
        finally:
            with self._lock.here():
                fetch.waiters -= 1
                if not fetch.waiters:
                    self._fetches.pop(number).cancel()  # After Ctrl-C, it is still at work.

    def prepare(self, number: int) -> None:
        """Start on an era in the background, in place of any other that is being prepared."""
        with self._lock.here():
            _drop(self._fetches, lambda fetch: fetch.number != number and not fetch.waiters)
            if number not in self._in_use:
                self._start(number)

    def recall(self, number: int, key: str) -> dict[str, Any] | None:
        """What `remember` was given, by any process. None if it was not, or if the file is damaged."""
        return self._folder.recall(number, f"{self.eras.facts_key} {key}")

    def remember(self, number: int, key: str, facts: dict[str, Any]) -> None:
        """Keep a little JSON about an era, which outlasts the era's eviction."""
        self._folder.remember(number, f"{self.eras.facts_key} {key}", facts)

    def skipped(self) -> list[Skipped]:
        """The bad records of each era that `get` has given, in any process."""
        kept = (self.recall(number, "origins") for number in range(len(self)))
        eras = (msgspec.json.decode(facts["json"], type=Origins) for facts in kept if facts)
        return [record for origins in eras for record in origins.skipped(lines_before)]

    def _start(self, number: int) -> "_Fetch":
        if not 0 <= number < len(self):
            raise IndexError(f"There is no era {number}; this stream has {len(self):,}.")
        _drop(self._fetches, lambda fetch: fetch.is_left_behind)
        if number not in self._fetches:
            self._fetches[number] = _Fetch(self._disk, number, self._line)
            self._fetches[number].start()
        return self._fetches[number]


class _Fetch(Restartable[Store]):
    """The thread that gets one era. It does not refer to the cache, so dropping that can stop it."""

    def __init__(self, disk: "_Disk", number: int, line: Line) -> None:
        super().__init__("era", functools.partial(self._fetch, disk), line)
        self.number, self.waiters, self.is_needed = number, 0, threading.Event()

    def _fetch(self, disk: "_Disk") -> Store:
        has_collected = False
        while True:
            try:
                # Once a step needs the era, build it even without room. That same step may be holding the eras
                # that fill the cache, so waiting for them would never end.
                store = disk.take(self.number, needs_room=not (has_collected and self.is_needed.is_set()))
            except (DataError, OSError):
                if self.is_needed.is_set():
                    raise
                _until(self.is_needed.is_set)  # The server or the disk may be well again by then.
                continue
            if store is not None:
                return store
            if has_collected:
                self.is_needed.wait(_ROOM_POLL_SECONDS)
            else:
                gc.collect()  # An era that nobody uses may still be held by a cycle.
                has_collected = True
            check_wanted()


class _Disk:
    """Opens or builds eras in their folder, and evicts the least recently used to make room."""

    def __init__(self, eras: Eras, folder: EraFolder, max_bytes: int) -> None:
        self._eras, self._folder, self._max_bytes = eras, folder, max_bytes
        self._has_warned = False
        self._measured: dict[int, tuple[list[int], int]] = {}  # A finished era's times of change, and its size.

    def take(self, place: int, needs_room: bool) -> Store | None:
        """An era, whose store holds its lock. None if there is no room to build it, and then no lock is held."""
        eras, folder, number = self._eras, self._folder, place % len(self._eras)
        with folder.build_lock(place) as building, contextlib.ExitStack() as cleanup:
            _until(building.take)
            use = cleanup.enter_context(folder.use_lock(place))
            _until(lambda: use.take(shared=True))
            folder.touch(place)
            if (store := eras.open(number, era := folder.era(place))) is None:
                if folder.is_finished(place):
                    if not use.take():  # It suits a stream with another `map`, which is reading it.
                        building.close()
                        return self.take(place + len(eras), needs_room)
                    _until(lambda: use.take(shared=True))
                if not self._make_room(place) and needs_room:
                    return None
                eras.build(number, era)
                if (store := eras.open(number, era)) is None:
                    raise DataError(f"{era.location}: this era was changed as soon as it was built. Check the disk.")
            self._account_for(place, store)
            store.plan_cache = folder.plans(place)  # So that its plans are evicted with it.
            use.leave_to_children()
            weakref.finalize(store, _release, use, era).atexit = False
            cleanup.pop_all()
            return store

    def _make_room(self, place: int) -> bool:
        """Make room for the era at `place`, which the caller is using. False if too many others are in use."""
        folder = self._folder
        os.makedirs(folder.era(place).location, exist_ok=True)  # From here on, all processes leave room for it.
        sizes = {other: self._likely_bytes(other) for other in folder.places()}
        self._measured = {other: kept for other, kept in self._measured.copy().items() if other in sizes}
        excess = sum(sizes.values()) + sum(folder.facts.sizes().values()) - self._max_bytes
        for other in sorted(sizes, key=folder.last_use):
            if excess > 0 and folder.evict(other):
                excess -= sizes[other]
        return excess <= 0

    def _likely_bytes(self, place: int) -> int:
        folder = self._folder
        if folder.is_finished(place):  # There may be thousands, so one is measured again only if it has changed.
            times, kept = folder.times_of_change(place), self._measured.get(place)
            if kept is None or kept[0] != times:
                kept = self._measured[place] = times, folder.num_bytes(place)
            return kept[1]
        # Each era has some files whatever its size, so a larger era grows less than the largest that was measured.
        size, largest = self._eras.size(place % len(self._eras)), folder.recall(None, "largest")
        likely = largest["disk"] * max(size / largest["source"], 1) * _MARGIN if largest else size * _FIRST_GROWTH
        return max(folder.num_bytes(place), int(likely))

    def _account_for(self, place: int, store: Store) -> None:
        """Count an era at its real size. Refuse a limit that two won't fit in, before the large ones come."""
        folder, limit = self._folder, self._max_bytes
        source, disk = max(self._eras.size(place % len(self._eras)), 1), folder.num_bytes(place)
        if (largest := folder.recall(None, "largest")) is None or disk > largest["disk"]:
            folder.remember(None, "largest", {"source": source, "disk": disk})
        tokens = store.num_tokens * store.info.dtype.itemsize
        if (needed := sum(disk + tokens * (size - source) // source for size in self._two_largest)) > limit:
            raise DataError(
                f"max_cache_bytes is {limit:,}, but the era in use and the next one need about {needed:,} bytes. "
                f"Pass {advise(f'max_cache_bytes={2 * needed:_}')}, or a smaller era_bytes, which changes the order."
            )
        if not self._make_room(place) and not self._has_warned and (found := folder.num_bytes()) > limit:
            self._has_warned = True
            warn(
                f"The stream's eras take {found:,} bytes, which is more than {advise(f'max_cache_bytes={limit:_}')}. "
                "All are in use, by a batch that spans several or by loaders at different steps, so none can be "
                "evicted. Raise max_cache_bytes."
            )

    @functools.cached_property
    def _two_largest(self) -> list[int]:
        return sorted(map(self._eras.size, range(len(self._eras))))[-2:]


def _drop(fetches: dict[int, _Fetch], is_unwanted: Callable[[_Fetch], bool]) -> None:
    for fetch in filter(is_unwanted, list(fetches.values())):
        fetches.pop(fetch.number).cancel()


def _release(use: FileLock, era: Folder) -> None:
    forget_maps_in(era.location)
    use.close()


def _until(succeeds: Callable[[], bool]) -> None:
    while not succeeds():
        sleep()
