"""Local copies of remote files, in a folder of limited size that the processes of a machine share."""

import contextlib
import os
import re

from agnostic_data.background import Background
from agnostic_data.errors import DataError
from agnostic_data.storage.checked import CheckedFile, Map, forget_maps, warn_of_remaking
from agnostic_data.storage.failures import damaged
from agnostic_data.storage.folder import BLOCK_BYTES, SUM_BYTES, Blob, Folder, sums_name
from agnostic_data.storage.locations import filesystem
from agnostic_data.storage.locks import work_lock
from agnostic_data.storage.retrying import with_retries

COPY_NAME = re.compile(r"[0-9a-f]{32}")  # A copy is named by the hash of its content.


class Mirror:
    """Fetches a file when it is first needed, and removes the least recently used to stay under `max_bytes`."""

    def __init__(self, remote: Folder, local: Folder, max_bytes: int) -> None:
        self._remote = remote
        self._local = local
        self._max_bytes = max_bytes
        self._ahead: Background[list[str]] | None = None

    def copy_of(self, blob: Blob) -> CheckedFile:
        """The local copy of a file. Nothing is fetched until it is mapped."""
        return _Copy(self, self._local, blob)

    def map(self, blob: Blob) -> Map:
        """Map the local copy of a file, fetching it first if need be."""
        for _ in range(3):
            path = self._fetch(blob)
            try:
                return Map(path, blob.size)
            except DataError:  # Another process has just made room by removing it.
                self._local.remove(blob.hash)
        raise DataError(f"{self._local.location}: files are removed as fast as they arrive. Raise max_cache_bytes.")

    def touch(self, blob: Blob) -> None:
        """Mark a copy as just used, so that it is among the last to be removed."""
        with contextlib.suppress(OSError):
            os.utime(self._local.path(blob.hash))

    def read_ahead(self, blobs: list[Blob]) -> None:
        """Start to fetch files that will soon be needed, as many as fit in half of the folder."""
        room = self._max_bytes // 2
        wanted = []
        for blob in blobs:
            room -= blob.size
            if room >= 0 and self._local.size(blob.hash) is None:
                wanted.append(blob)
        if wanted and not (self._ahead and self._ahead.is_alive()):
            # A failure is dropped, since the read that needs the file tries again, and reports.
            self._ahead = Background("fetch", lambda: [self._fetch(blob, retries=False) for blob in wanted])
            self._ahead.start()

    def _fetch(self, blob: Blob, retries: bool = True) -> str:
        """Make sure that there is a local copy, and return its path."""
        url, path = self._remote.path(blob.name), self._local.path(blob.hash)
        if not COPY_NAME.fullmatch(blob.hash):
            raise damaged(url, "has no valid hash in the manifest")
        if blob.size > self._max_bytes:
            raise DataError(
                f"{url}: this file has {blob.size:,} bytes, but max_cache_bytes is {self._max_bytes:,}. Raise it."
            )
        with work_lock(path):
            if self._local.size(blob.hash) != blob.size:
                self._make_room(blob)
                try:
                    with_retries(url, lambda: self._download(url, blob), retries=retries)
                except FileNotFoundError:
                    raise damaged(url, "is missing") from None
                self._local.remove_unfinished(blob.hash)
                self._make_room(blob)  # Another thread or process may have taken the same room meanwhile.
        return path

    def _download(self, url: str, blob: Blob) -> None:
        system, path = filesystem(url)
        staging = f"{blob.hash}.{os.urandom(8).hex()}.tmp"
        try:
            system.get_file(path, self._local.path(staging))
            if not self._local.holds(Blob(staging, blob.size, blob.hash)):
                raise OSError("what arrived does not have the size and hash that the manifest gives")
            self._local.publish(self._local.path(staging), Blob(blob.hash, blob.size, blob.hash))
        finally:
            self._local.remove(staging)

    def _make_room(self, blob: Blob) -> None:
        """Remove the least recently used copies of other files, until this file fits beside the rest."""
        copies = []
        for name in filter(COPY_NAME.fullmatch, set(self._local.names()) - {blob.hash}):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self._local.path(name))
                copies.append((status.st_mtime_ns, status.st_size, name))
        room = self._max_bytes - self._max_bytes * SUM_BYTES // BLOCK_BYTES  # The rest is for the copies' sums.
        excess = blob.size + sum(copy_size for _, copy_size, _ in copies) - room
        for _, copy_size, name in sorted(copies):
            if excess <= 0:
                break
            self._local.remove(name)
            self._local.remove(sums_name(name))
            forget_maps(name)
            excess -= copy_size


class _Copy(CheckedFile):
    """A local copy, which is fetched again if it is damaged. Its first reader writes its sums."""

    def __init__(self, mirror: Mirror, local: Folder, original: Blob) -> None:
        super().__init__(local, Blob(original.hash, original.size, original.hash))
        self._mirror = mirror
        self._original = original

    def map(self) -> Map:
        self._mirror.touch(self._original)
        return super().map()

    def open(self) -> Map:
        return self._mirror.map(self._original)

    def repair(self) -> None:
        warn_of_remaking(self.path)
        with contextlib.suppress(OSError):  # If it can't be removed, it is refused.
            self.folder.remove(self.blob.name)
