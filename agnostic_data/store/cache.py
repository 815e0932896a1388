"""What is in a cache: stores, the eras of streams, and files that can be made again.

Only our own files, and those made from our exports, are ever deleted.
"""

import contextlib
import os
import re
import shutil
from typing import Any, NamedTuple

import msgspec

from agnostic_data.errors import DataError, counted
from agnostic_data.hashing import digest
from agnostic_data.storage.checked import recall, seal
from agnostic_data.storage.failures import obstacle
from agnostic_data.storage.folder import Blob, Folder
from agnostic_data.storage.locks import LEASE_SUFFIX, FileLock, work_lock
from agnostic_data.store.manifest import MANIFEST, STORE_FILE, Manifest, read_manifest
from agnostic_data.store.origins import Origins

STREAM_NAME = re.compile(r"stream-[0-9a-f]{16}")
_ERA_NAME = re.compile(r"era-(\d+)")


class InUseError(DataError):
    """A store or an era can't be removed, since a process is reading or building it."""


class EraFolder(NamedTuple):
    """The eras of one stream, as all the processes of a machine see them.

    An era's *place* names its folder, and is usually its number. If a stream with another `map` is using that
    folder, the era goes at its number plus the count of eras, and so on until a place is free.
    """

    folder: Folder

    @classmethod
    def of(cls, cache: Folder, key: str) -> "EraFolder":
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


_STORE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
# Beside its stores, a cache has these folders. What they hold can be made again when it is needed.
DERIVED_FOLDERS = ("plans", "copies", "scans", "tokenizers", "exports")
_DERIVED_FILE = re.compile(
    r"[0-9a-f]{32}(\.(json|lock|sums|arrow|[a-z_]+\.plan))?(\.[0-9a-f]{16}\.tmp)?"
    rf"|[0-9a-f]{{32}}\.lock{LEASE_SUFFIX}"
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow"  # `Dataset.map` writes its results beside the file that we exported.
)


class SavedPlan(msgspec.Struct):
    """The JSON file that lists a cached plan's arrays, or an export's file. It is written last, once they are whole."""

    arrays: dict[str, Blob]
    counts: dict[str, int]
    corpus: str = ""  # The fingerprint of the store that it was made for.


class Entry(NamedTuple):
    """One folder of a cache. Only a finished store or a stream has counts and a source.

    `status` is "finished", "unfinished" or "unreadable" for a store, "stream" for the eras of a stream, and "derived"
    for any other folder. A stream's counts and source are those of the eras that are at hand.
    """

    name: str
    status: str
    num_bytes: int
    num_documents: int | None = None
    num_tokens: int | None = None
    source: str | None = None

    @property
    def is_meant_to_be_whole(self) -> bool:
        """Whether this is a store with a manifest, which its files can be checked against."""
        return self.status in ("finished", "unreadable")


def entries(cache: Folder) -> list[Entry]:
    """Describe each folder that this library made in a cache."""
    return [_entry(cache.child(name), name) for name in cache.names() if _is_ours(cache, name)]


def _is_ours(cache: Folder, name: str) -> bool:
    is_stream = STREAM_NAME.fullmatch(name) and not os.path.islink(cache.path(name))
    return bool(is_stream or _pattern_of_our_files(cache, name))


def _pattern_of_our_files(cache: Folder, name: str) -> re.Pattern[str] | None:
    """What the files that we write in the folder `name` are called. None for a link, or a folder we did not make."""
    if os.path.islink(cache.path(name)):
        return None
    if _STORE_NAME.fullmatch(name):
        return STORE_FILE
    return _DERIVED_FILE if name in DERIVED_FOLDERS else None


def _entry(folder: Folder, name: str) -> Entry:
    if STREAM_NAME.fullmatch(name):
        return _stream_entry(EraFolder(folder), name)
    size = sum(folder.sizes().values())
    if name in DERIVED_FOLDERS:
        return Entry(name, "derived", size)
    try:
        if (manifest := read_manifest(folder)) is None:
            return Entry(name, "unfinished", size)
        num_documents = sum(part.num_documents for part in manifest.parts)
        num_tokens = sum(part.num_tokens for part in manifest.parts)
        return Entry(name, "finished", size, num_documents, num_tokens, _describe_source(folder, manifest))
    except DataError:
        return Entry(name, "unreadable", size)


def _stream_entry(eras: EraFolder, name: str) -> Entry:
    at_hand = [_entry(eras.era(place), "") for place in eras.places()]
    finished = [era for era in at_hand if era.status == "finished"]
    num_documents = sum(era.num_documents or 0 for era in finished)
    num_tokens = sum(era.num_tokens or 0 for era in finished)
    source = f"{counted(len(finished), 'era')}, the first from {finished[0].source}" if finished else None
    return Entry(name, "stream", eras.num_bytes(), num_documents, num_tokens, source)


def _describe_source(folder: Folder, manifest: Manifest) -> str | None:
    if manifest.origins is None:
        return None
    first, *others = msgspec.json.decode(folder.read_whole(manifest.origins), type=Origins).files
    return f"{first.label} and {len(others):,} more" if others else first.label


def hold(store: Folder) -> FileLock | None:
    """A lock that keeps a cache's store from `remove_unused`. None for any other store, or if it can't be had."""
    if store.remote or not _STORE_NAME.fullmatch(os.path.basename(store.location)):
        return None
    lock = FileLock(store.path(MANIFEST), create=False)
    lock.leave_to_children()
    with contextlib.suppress(DataError):
        if lock.take(shared=True):
            return lock
    return None


def remove_unused(cache: Folder, name: str) -> list[str]:
    """Like `remove`, but raises `InUseError` for a store that some process is building or has open."""
    folder = cache.child(name)
    if cache.remote or _pattern_of_our_files(cache, name) is not STORE_FILE or name not in cache.names():
        return remove(cache, name)
    with work_lock(folder.location, wait=False) as is_free, FileLock(folder.path(MANIFEST), create=False) as readers:
        if not is_free or (folder.size(MANIFEST) is not None and not readers.take()):
            raise InUseError(f"{folder.location}: a running program is using this store. Let it end first.")
        remove(cache, name)
    return _remove_if_empty(folder)  # Until now, the lock kept a file in it.


def remove(cache: Folder, name: str) -> list[str]:
    """Delete an entry. Files in it that this library did not write are kept, and their paths are returned."""
    folder = cache.child(name)
    if not _is_ours(cache, name) or name not in cache.names():
        raise DataError(f"{cache.location}: this cache has no entry {name!r}. List them with: agnostic-data cache")
    try:
        if our_files := _pattern_of_our_files(cache, name):
            # The manifest goes first, so that a store that is half removed never looks finished.
            for file in sorted(filter(our_files.fullmatch, folder.names()), key=lambda file: file != MANIFEST):
                folder.remove(file)
        else:
            EraFolder(folder).clear()
    except OSError as error:
        refusal = DataError(f"{error.filename}: can't be removed ({error.strerror}). Check its permissions.")
        raise obstacle(folder.location, error) or refusal from None
    return _remove_if_empty(folder)


def _remove_if_empty(folder: Folder) -> list[str]:
    if not folder.remote:
        with contextlib.suppress(OSError):
            os.rmdir(folder.location)
    return [folder.path(file) for file in folder.names()]
