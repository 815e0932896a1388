"""List and remove what is in a cache. Only our own files, and those made from our exports, are ever deleted."""

import contextlib
import os
import re
from typing import NamedTuple

import msgspec

from agnostic_data.errors import DataError, counted
from agnostic_data.storage.folder import Blob, Folder
from agnostic_data.storage.locks import LEASE_SUFFIX, FileLock, work_lock
from agnostic_data.storage.obstacles import obstacle
from agnostic_data.store.era_folder import STREAM_NAME, InUseError, Shelf
from agnostic_data.store.manifest import MANIFEST, STORE_FILE, Manifest, read_manifest
from agnostic_data.store.origins import Origins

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
        return _stream_entry(Shelf(folder), name)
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


def _stream_entry(shelf: Shelf, name: str) -> Entry:
    eras = [_entry(shelf.era(place), "") for place in shelf.places()]
    finished = [era for era in eras if era.status == "finished"]
    num_documents = sum(era.num_documents or 0 for era in finished)
    num_tokens = sum(era.num_tokens or 0 for era in finished)
    source = f"{counted(len(finished), 'era')}, the first from {finished[0].source}" if finished else None
    return Entry(name, "stream", shelf.num_bytes(), num_documents, num_tokens, source)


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
            Shelf(folder).clear()
    except OSError as error:
        refusal = DataError(f"{error.filename}: can't be removed ({error.strerror}). Check its permissions.")
        raise obstacle(folder.location, error) or refusal from None
    return _remove_if_empty(folder)


def _remove_if_empty(folder: Folder) -> list[str]:
    if not folder.remote:
        with contextlib.suppress(OSError):
            os.rmdir(folder.location)
    return [folder.path(file) for file in folder.names()]
