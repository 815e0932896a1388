"""A stream's folder in the cache: a store for each era that is at hand, and the locks and facts of all eras."""

import contextlib
import os
import re
import shutil
from typing import Any, NamedTuple

from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locks import FileLock
from agnostic_data.storage.sealed import recall, seal
from agnostic_data.store.manifest import MANIFEST

STREAM_NAME = re.compile(r"stream-[0-9a-f]{16}")
_ERA_NAME = re.compile(r"era-(\d+)")


class InUseError(DataError):
    """A store or an era can't be removed, since a process is reading or building it."""


class Shelf(NamedTuple):
    """The eras of one stream, as all the processes of a machine see them.

    An era's *place* names its folder, and is usually its number. If a stream with another `map` is using that
    folder, the era goes at its number plus the count of eras, and so on until a place is free.
    """

    folder: Folder

    @classmethod
    def of(cls, cache: Folder, key: str) -> "Shelf":
        folder = cache.child(f"stream-{digest(key)[:16]}")
        if os.path.exists(folder.location) and not os.access(folder.location, os.W_OK):
            return cls(cache.child(f"stream-{digest(key, os.geteuid())[:16]}"))  # The usual one is another user's.
        return cls(folder)

    def era(self, place: int) -> Folder:
        """The era's store. All that is in this folder goes when the era is evicted."""
        return self.folder.child(f"era-{place}")

    def plans(self, place: int) -> Folder:
        return self.era(place).child("plans")

    @property
    def facts(self) -> Folder:
        return self.folder.child("facts")

    def places(self) -> list[int]:
        """The places that have an era, whether it is finished or not."""
        return sorted(int(match[1]) for match in map(_ERA_NAME.fullmatch, self.folder.names()) if match)

    def is_finished(self, place: int) -> bool:
        return self.era(place).size(MANIFEST) is not None

    def num_bytes(self, place: int | None = None) -> int:
        """The size of an era's files, or of all the stream's."""
        total = 0
        for parent, _, names in os.walk((self.folder if place is None else self.era(place)).location):
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # A builder has just renamed it.
                    total += os.lstat(f"{parent}/{name}").st_size
        return total

    def times_of_change(self, place: int) -> list[int]:
        """When files last came or went, in an era's store and among its plans."""
        return [_time_of_change(folder.location) for folder in (self.era(place), self.plans(place))]

    def use_lock(self, place: int) -> FileLock:
        """All who read or build an era share this lock. To evict the era, one must have it alone."""
        return FileLock(self._lock_path(f"{place}.use"))

    def build_lock(self, place: int) -> FileLock:
        return FileLock(self._lock_path(f"{place}.build"))

    def _lock_path(self, name: str) -> str:
        return self.folder.child("locks").path(name)

    def touch(self, place: int) -> None:
        """Mark an era as just used, so that it is among the last to be evicted."""
        with contextlib.suppress(OSError):
            os.utime(self._lock_path(f"{place}.use"))

    def last_use(self, place: int) -> int:
        return _time_of_change(self._lock_path(f"{place}.use"))

    def evict(self, place: int) -> bool:
        """Remove an era, unless some process is using it. Returns whether it is gone."""
        with self.use_lock(place) as lock:
            if not lock.take():
                return False
            self.era(place).remove(MANIFEST)  # First, so that an era that is half removed never looks finished.
            shutil.rmtree(self.era(place).location, ignore_errors=True)
        return not os.path.exists(self.era(place).location)

    def clear(self) -> None:
        """Evict all eras, and remove the facts and the locks. An era that is in use stays, and is an error."""
        for place in self.places():
            self.evict(place)
        if left := self.places():
            raise InUseError(f"{self.era(left[0]).location}: a running program is using this era. Let it end first.")
        for folder in (self.facts, self.folder.child("locks")):
            shutil.rmtree(folder.location, ignore_errors=True)

    def recall(self, number: int | None, key: str) -> dict[str, Any] | None:
        """What was remembered under `key` of an era, or of the whole stream."""
        kept = recall(self.facts, f"{digest(number, key)}.json", dict[str, dict[str, Any]])
        return kept and kept.get("facts")

    def remember(self, number: int | None, key: str, facts: dict[str, Any]) -> None:
        if self.recall(number, key) != facts:
            self.facts.write(f"{digest(number, key)}.json", seal({"facts": facts}))


def _time_of_change(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except FileNotFoundError:
        return 0
