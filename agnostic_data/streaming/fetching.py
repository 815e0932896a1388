"""Get hold of one era: open it, after building it if no other process of this machine has."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError

from agnostic_data import forks
from agnostic_data.errors import DataError, Line
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locks import FileLock
from agnostic_data.storage.maps import forget_maps_in
from agnostic_data.store.cache import EraFolder
from agnostic_data.store.documents import Documents
from agnostic_data.store.reader import Store
from agnostic_data.streaming.background import Background
from agnostic_data.streaming.eras import Eras
from agnostic_data.streaming.room import Room

_POLL_SECONDS = 0.02
_ROOM_POLL_SECONDS = 0.25


class Fetch:
    """One try at having an era, in the background. Its documents hold the era's lock.

    The thread refers neither to this object nor to the cache, so that they can be dropped while it runs.
    """

    def __init__(self, eras: Eras, shelf: EraFolder, room: Room, number: int, line: Line) -> None:
        self.waiters = 0
        self.is_needed = threading.Event()
        self._generation = forks.generation()
        fetch = functools.partial(_fetch, eras, shelf, room, number, self.is_needed)
        self.background = Background(functools.partial(_again_when_needed, fetch, self.is_needed), line)

    def cancel(self) -> None:
        if self._generation == forks.generation():
            self.background.cancel()


def _again_when_needed(
    fetch: Callable[[threading.Event], Documents], is_needed: threading.Event, stop: threading.Event
) -> Documents:
    """A server or a disk that failed ahead of need may be well again by the step that needs the era."""
    try:
        return fetch(stop)
    except (DataError, OSError):
        if is_needed.is_set():
            raise
    _poll(is_needed.is_set, stop)
    return fetch(stop)


def _fetch(
    eras: Eras, shelf: EraFolder, room: Room, number: int, is_needed: threading.Event, stop: threading.Event
) -> Documents:
    """Open an era, or build it. An era that no step needs yet waits until there is room for it in the cache."""
    place, has_collected = number, False
    while True:
        with shelf.build_lock(place) as building:
            _poll(building.take, stop)
            use = shelf.use_lock(place)
            try:
                _poll(functools.partial(use.take, shared=True), stop)
                shelf.touch(place)
                folder = shelf.era(place)
                documents = eras.open(number, folder)
                if documents is None and shelf.is_finished(place):
                    # A finished era that doesn't suit us may suit a stream with another `map`. If that stream
                    # is reading it, leave it alone and build ours at another place.
                    if not use.take():
                        use.close()
                        place += len(eras)
                        continue
                    _poll(functools.partial(use.take, shared=True), stop)
                # Once a step needs the era, build it even without room. That same step may be holding the eras
                # that fill the cache, so waiting for them would never end.
                if documents is None and (room.make(place) or (has_collected and is_needed.is_set())):
                    documents = _build(eras, number, folder, stop)
                if documents is not None:
                    room.account_for(place, documents)
                    _hold(documents, use, shelf, place)
                    return documents
            except BaseException:
                use.close()
                raise
            use.close()
        # Wait for room with no lock held, since another process may need this era first.
        if has_collected:
            is_needed.wait(_ROOM_POLL_SECONDS)
        else:
            gc.collect()  # An era that nobody uses may still be held by a cycle.
            has_collected = True
        if stop.is_set():
            raise CancelledError


def _build(eras: Eras, number: int, folder: Folder, stop: threading.Event) -> Store:
    eras.build(number, folder, stop)
    if (documents := eras.open(number, folder)) is None:
        raise DataError(f"{folder.location}: this era was changed as soon as it was built. Check the disk.")
    return documents


def _hold(documents: Store, use: FileLock, shelf: EraFolder, place: int) -> None:
    """Keep an era from eviction until its documents are dropped. Its plans go where they are evicted with it."""
    documents.plan_cache = shelf.plans(place)
    use.leave_to_children()
    weakref.finalize(documents, _release, use, shelf.era(place)).atexit = False


def _release(use: FileLock, folder: Folder) -> None:
    forget_maps_in(folder.location)
    use.close()


def _poll(succeeds: Callable[[], bool], stop: threading.Event) -> None:
    while not succeeds():
        if stop.wait(_POLL_SECONDS):
            raise CancelledError
