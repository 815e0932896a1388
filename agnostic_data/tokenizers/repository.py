"""Read the files that come with a tokenizer, from a folder or from the hub."""

import contextlib
import json
import os
from typing import Any

import msgspec

from agnostic_data.background import interruptibly
from agnostic_data.errors import DataError
from agnostic_data.storage.retrying import IDLE_SECONDS
from agnostic_data.storage.snapshots import HubUrl, Snapshot, pin


class _UnreachableError(DataError):
    """A file is not in the local cache, and the hub does not say whether there is such a file."""


class Repository:
    """A set of files with a name. This base class holds none."""

    revision: str | None = None  # A branch, tag or commit on the hub.

    def __init__(self, name: str) -> None:
        self.name = name

    def _read(self, file: str) -> bytes | None:
        return None

    def read(self, file: str, needed: bool = True) -> bytes | None:
        """The content of a file, or None if there is no such file.

        A failed fetch is an error, unless the hub is out of reach and the file is not `needed`. The cache then decides,
        as it does for transformers, which fetches such a file with the tokenizer if there is one.
        """
        try:
            return self._read(file)
        except _UnreachableError:
            if needed:
                raise
        return None

    def read_json(self, file: str, needed: bool = True) -> dict[str, Any]:
        """The object in a config file, which is empty if there is no such file."""
        data = self.read(file, needed)
        try:
            return msgspec.convert(json.loads(data or b"{}"), dict[str, Any])
        except ValueError as error:
            raise DataError(
                f"{self.name}/{file}: this is not a JSON object ({error}). Fix or fetch it again."
            ) from None


class LocalRepository(Repository):
    """A folder on this machine."""

    def _read(self, file: str) -> bytes | None:
        return read_file(os.path.join(self.name, file))


class HubRepository(Repository):
    """A repository on the hub, at the commit that its revision stands for. If the hub fails, its cache is used."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name)
        self.revision = self._branch = revision
        self._snapshot: Snapshot | None = None
        is_cached = any(isinstance(self._cached(file), str) for file in ("tokenizer.json", "tokenizer_config.json"))
        try:
            self._snapshot = pin(name, HubUrl("model", name, revision or "", ""), retries=not is_cached)
            self.revision = self._snapshot.commit
        except DataError as error:
            if not is_cached:
                raise
            self._failure = error

    def _read(self, file: str) -> bytes | None:
        if self._snapshot:
            return read_file(self._download(self._snapshot, file)) if file in self._snapshot.files() else None
        if isinstance(cached := self._cached(file), str):
            return read_file(cached)
        if cached is not None or self._is_unlisted(file):  # The cache may know that there is no such file.
            return None
        raise _UnreachableError(f"{self.name}: the tokenizer's {file} can't be fetched. {self._failure}")

    def _download(self, snapshot: Snapshot, file: str) -> str:
        from huggingface_hub import hf_hub_download

        is_new = not snapshot.local_copy(file)
        path = snapshot.download(file)
        if is_new and self._cached(file) != path:
            # Asking by the branch moves it in the hub's cache, so that a copy of that cache alone works offline.
            with contextlib.suppress(Exception):
                interruptibly(lambda: hf_hub_download(self.name, file, revision=self._branch), IDLE_SECONDS)
        return path

    def _cached(self, file: str) -> Any:
        from huggingface_hub import try_to_load_from_cache

        with contextlib.suppress(ValueError):  # No repository can have this name.
            return try_to_load_from_cache(self.name, file, revision=self._branch)

    def _is_unlisted(self, file: str) -> bool:
        """Whether the cache lists all the files, and this is not one. Newer clients leave a list with a snapshot."""
        import huggingface_hub

        with contextlib.suppress(Exception):  # An older client has neither the function nor its errors.
            return all(
                entry.path != file for entry in huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
            )
        return False


def read_file(path: str) -> bytes | None:
    """The content of a local file, or None if there is no such file."""
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DataError(f"{path}: can't be read ({error.strerror}). Check it.") from None
