"""A snapshot as an fsspec file system, which answers every question about names from the one listing."""

import functools
import posixpath
from typing import Any

from fsspec import AbstractFileSystem

from agnostic_data.storage.snapshots import Snapshot


class SnapshotSystem(AbstractFileSystem):
    cachable = False
    protocol = "hf"

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    @functools.cached_property
    def _folders(self) -> dict[str, set[str]]:
        """The paths of each folder's entries."""
        folders: dict[str, set[str]] = {"": set()}
        for file in self._snapshot.files():
            path = file
            while path:
                folders.setdefault(posixpath.dirname(path), set()).add(path)
                path = posixpath.dirname(path)
        return folders

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = path.strip("/")
        if file := self._snapshot.files().get(path):
            return {"name": path, "type": "file", "size": file[0], "blob_id": file[1]}
        if path not in self._folders:
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory", "size": 0}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        paths = sorted(self._folders.get(self.info(path)["name"], [path]))
        return [self.info(path) for path in paths] if detail else paths

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        start, end = start or 0, self.info(path)["size"] if end is None else end
        return self._snapshot.read_range(path, start, end) if start < end else b""
