"""Have a stream's eras at hand: build each once on a machine, ahead of need, and hold it while it is in use."""

import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError
from typing import Any

import msgspec

from agnostic_data import forks
from agnostic_data.errors import counted, users_line
from agnostic_data.order.description import Summary
from agnostic_data.sources.rereading import lines_before
from agnostic_data.storage.folder import Folder
from agnostic_data.store.cache import EraFolder
from agnostic_data.store.documents import Documents
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.origins import Origins, Skipped
from agnostic_data.store.reader import Store
from agnostic_data.streaming.eras import Eras
from agnostic_data.streaming.fetching import Fetch
from agnostic_data.streaming.listing import changes
from agnostic_data.streaming.room import Room

_SILENT_SECONDS = 2.0  # A longer wait is announced.
_POLL_SECONDS = 0.02


class EraCache:
    """Gives out a stream's eras, which are kept in the local folder `cache`. It is the core's `Eras`."""

    def __init__(self, eras: Eras, cache: Folder, max_bytes: int) -> None:
        self._arguments = (eras, cache, max_bytes)
        self.eras = eras
        self._line = users_line()  # Warnings from the background point at the line that made the stream.
        self._shelf = EraFolder.of(cache, eras.key)
        self._room = Room(eras, self._shelf, max_bytes)
        self._in_use: weakref.WeakValueDictionary[int, Documents] = weakref.WeakValueDictionary()
        self._fetches: dict[int, Fetch] = {}  # Those whose outcome no `get` has taken yet.
        self._generation = forks.generation()
        self._lock = forks.Lock()
        weakref.finalize(self, _cancel, self._fetches)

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

    def get(self, number: int) -> Documents:
        """Wait for an era, and return its documents. The era is not evicted for as long as anything refers to them.

        If its build failed, this raises that error, and the next call tries again.
        """
        with self._lock.here():
            if (documents := self._in_use.get(number)) is not None:
                return documents
            fetch = self._start(number)
            fetch.waiters += 1
            fetch.is_needed.set()
        try:
            self._wait(number, fetch.background.done)
            documents = fetch.background.result()
            self._remember_skipped_lines(number, documents)
            return self._in_use.setdefault(number, documents)
        finally:
            with self._lock.here():
                fetch.waiters -= 1
                if not fetch.waiters:
                    self._fetches.pop(number).cancel()  # After Ctrl-C, it is still at work.

    def prepare(self, number: int) -> None:
        """Start on an era in the background, in place of any other that is being prepared."""
        with self._lock.here():
            for other, fetch in list(self._own_fetches().items()):
                if other != number and not fetch.waiters:
                    self._fetches.pop(other).cancel()
            if number not in self._in_use:
                self._start(number)

    def recall(self, number: int, key: str) -> dict[str, Any] | None:
        """What `remember` was given, by any process. None if it was not, or if the file is damaged."""
        return self._shelf.recall(number, f"{self.eras.facts_key} {key}")

    def remember(self, number: int, key: str, facts: dict[str, Any]) -> None:
        """Keep a little JSON about an era, which outlasts the era's eviction."""
        self._shelf.remember(number, f"{self.eras.facts_key} {key}", facts)

    def skipped(self) -> list[Skipped]:
        """The bad records of each era that `get` has given, in any process."""
        kept = (self.recall(number, "origins") for number in range(len(self.eras)))
        eras = (msgspec.json.decode(facts["json"], type=Origins) for facts in kept if facts)
        return [record for origins in eras for record in origins.skipped(lines_before)]

    def _remember_skipped_lines(self, number: int, documents: Documents) -> None:
        """The origins are kept as they are, since finding a record's line means reading its file up to there."""
        if isinstance(documents, Store) and documents.manifest.num_notices and documents.origins()[0].skipped_lines:
            self.remember(number, "origins", {"json": msgspec.json.encode(documents.origins()[0]).decode()})

    def _own_fetches(self) -> dict[int, Fetch]:
        if self._generation != forks.generation():  # Their threads stayed with the parent.
            self._fetches.clear()
            self._generation = forks.generation()
        return self._fetches

    def _start(self, number: int) -> Fetch:
        if not 0 <= number < len(self.eras):
            raise IndexError(f"There is no era {number}; this stream has {len(self.eras):,}.")
        if number not in self._own_fetches():
            self._fetches[number] = Fetch(self.eras, self._shelf, self._room, number, self._line)
        return self._fetches[number]

    def _wait(self, number: int, done: threading.Event) -> None:
        announce_at: float | None = time.monotonic() + _SILENT_SECONDS
        while not done.wait(_POLL_SECONDS):
            if forks.is_dismissed():
                raise CancelledError
            if announce_at is not None and time.monotonic() >= announce_at:
                announce_at = None
                first, *others = self.eras.files(number)
                files = f"{first} and {counted(len(others), 'more file')}" if others else first
                era = f"era {number:,} of {len(self.eras):,}, counted from 0,"
                print(f"agnostic-data: waiting for {era} to be tokenized ({files})", file=sys.stderr, flush=True)


def _cancel(fetches: dict[int, Fetch]) -> None:
    for fetch in list(fetches.values()):
        fetch.cancel()
