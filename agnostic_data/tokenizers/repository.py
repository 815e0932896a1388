"""Read the files that come with a tokenizer, from a folder or from the hub."""

import contextlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from agnostic_data.errors import DataError
from agnostic_data.files.retrying import reply_of, with_retries
from agnostic_data.files.snapshots import COMMIT


class _UnreachableError(DataError):
    """A file is not in the local cache, and the hub does not say whether there is such a file."""


class NotJsonError(DataError):
    """A file that should hold a JSON object holds something else."""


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
            raise NotJsonError(
                f"{self.name}/{file}: this is not a JSON object ({error}). Fix or fetch it again."
            ) from None


class LocalRepository(Repository):
    """A folder on this machine."""

    def _read(self, file: str) -> bytes | None:
        return read_file(os.path.join(self.name, file))


class HubRepository(Repository):
    """A repository on the hub. The local cache is asked first, so that many ranks don't all send requests."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name)
        self.revision = revision

    def _read(self, file: str) -> bytes | None:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        if isinstance(cached, str):
            return read_file(cached)
        # The cache may remember that the repository has no such file.
        if cached is not None or self._snapshot_lacks(file):
            return None
        try:
            return read_file(self._download(file))
        except (OSError, ValueError, EntryNotFoundError) as error:
            hub_says_missing = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
            # Some mirrors answer for a missing file as if the request had failed. The list of files tells them apart.
            if not hub_says_missing and (self._files is None or file in self._files):
                kind = _UnreachableError if self._files is None else DataError
                raise kind(
                    f"{self.name}: the tokenizer's {file} can't be fetched ({str(error).strip().splitlines()[0]}). "
                    "Check the name, your connection and your access token, or pass the tokenizer's folder."
                ) from None
        self._remember_missing(file)
        return None

    def _download(self, file: str) -> str:
        """Fetch a file, and wait while the hub is busy. Any other failure is raised as the client raised it."""
        import huggingface_hub

        def attempt() -> str | Exception:
            try:
                return huggingface_hub.hf_hub_download(self.name, file, revision=self.revision)
            except Exception as error:
                if reply_of(error)[0] in (429, 503):
                    raise
                return error

        try:
            outcome = with_retries(self.name, attempt)
        except DataError as error:
            raise OSError(str(error)) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @cached_property
    def _files(self) -> list[str] | None:
        """The names of all the files. None if the hub does not say."""
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(self.name, revision=self.revision)
        except Exception:  # The errors of the hub's HTTP client share no narrower base with its own.
            return None

    @property
    def _cache(self) -> Path:
        """This repository's folder in the hub's cache."""
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))

    def _cached_commit(self) -> str:
        revision = self.revision or "main"
        return revision if COMMIT.fullmatch(revision) else (self._cache / "refs" / revision).read_text()

    def _snapshot_lacks(self, file: str) -> bool:
        """Whether the cache lists all the files, and this is not one. Newer clients leave a list with a snapshot."""
        try:
            tree = json.loads((self._cache / "trees" / f"{self._cached_commit()}.json").read_bytes())
            return tree["format_version"] == 1 and file not in tree["files"]
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def _remember_missing(self, file: str) -> None:
        """Note in the hub's cache that there is no such file. Its client does so only for some servers."""
        with contextlib.suppress(OSError):  # Without the note, the hub is asked again next time.
            note = self._cache / ".no_exist" / self._cached_commit() / file
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def read_file(path: str) -> bytes | None:
    """The content of a local file, or None if there is no such file."""
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DataError(f"{path}: can't be read ({error.strerror}). Check it.") from None
