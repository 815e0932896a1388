"""The store of a source whose `map` has no version, and so is known only by what it gives.

The function runs again over each task that the cache holds, and a task's parts are reused if the hashes agree. Other
tasks call the function as they tokenize, and hash that very result. So no store is named for anything but what it
holds, even if the function never gives the same result twice.
"""

import functools
import os
from collections.abc import Iterator

from agnostic_data.build.build import Build
from agnostic_data.build.running import hash_mapped
from agnostic_data.build.source import ScannedSource
from agnostic_data.build.tasks import Receipt, Task, cut_into_tasks
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError, warn
from agnostic_data.hashing import digest
from agnostic_data.storage.checked import recall
from agnostic_data.storage.folder import Folder, sums_name
from agnostic_data.storage.locks import work_lock
from agnostic_data.store.cache import remove
from agnostic_data.store.manifest import MANIFEST, Manifest
from agnostic_data.store.origins import IN_MEMORY
from agnostic_data.tokenizers.tokenizer import Tokenizer


def build_for(cache: Folder, source: ScannedSource, tokenizer: Tokenizer | None, workers: Workers) -> Build:
    """The build that suits a source. Its `folder` is settled once `cached` or `run` has given a manifest."""
    if source.mapper is not None and source.mapper.version is None:
        return _MapBuild(cache, source, tokenizer, workers)
    return Build(cache, source, tokenizer)


class _MapBuild(Build):
    """Builds in a draft folder, since the store's name depends on the function's results. Then links the files in."""

    def __init__(self, cache: Folder, source: ScannedSource, tokenizer: Tokenizer | None, workers: Workers) -> None:
        super().__init__(cache, source, tokenizer)
        self._tasks = cut_into_tasks(source)
        self._map_tasks = map if source.files[0].label == IN_MEMORY else workers.map
        self._results: dict[str, str] = {}  # By a task's key, the hash of what the function gives for it.
        # An object store has no locks, so there each build needs a draft of its own.
        self._draft = self._name(os.urandom(8).hex() if cache.remote else "draft")

    def _name(self, detail: object) -> str:
        return f"{self._recipe}-{digest(self._source.content(), detail)[:16]}"

    def cached(self) -> Manifest | None:
        names = {name for folder in self._siblings() for name in folder.names()}
        known = {task.key: task for task in self._tasks if task.receipt_name in names and task.key not in self._results}
        assert self._source.mapper is not None
        rerun = functools.partial(hash_mapped, self._source.filters, self._source.mapper, self._source.options)
        self._results.update(zip(known, self._map_tasks(rerun, known.values()), strict=True))
        return self._store_of_results() if all(task.key in self._results for task in self._tasks) else None

    def _store_of_results(self) -> Manifest | None:
        self.folder = self._cache.child(self._name(self._results))
        return super().cached()

    def _adopt(self, folder: Folder, name: str) -> Receipt | None:
        receipt = recall(folder, name, Receipt)
        if receipt is None or receipt.mapped != self._results.get(name.removesuffix(".json")):
            return None
        return super()._adopt(folder, name)

    def run(self, workers: Workers, skipping: bool) -> Manifest:
        draft = self._cache.child(self._draft)
        with work_lock(draft.location):
            if manifest := self.cached():  # Another process built it while this one waited.
                return manifest
            self.folder = draft
            num_bytes = sum(task.size for task in self._tasks)
            with workers.ready_for(self._source.encoder, self._tokenizer, num_bytes):
                manifest = self._build(workers, skipping)
            self._results = {task.key: _mapped_hash(draft, task) for task in self._tasks}
            manifest = self._store_of_results() or self._publish(draft, manifest)
            remove(self._cache, self._draft)
        return manifest

    def _publish(self, draft: Folder, manifest: Manifest) -> Manifest:
        if self.folder.size(MANIFEST) is not None:
            warn(f"{self.folder.location}: this store was damaged, so the damaged parts were built again.")
        for name in set(self._file_names(manifest)).intersection(draft.names()):
            self.folder.link_in(name, draft.path(name))
        manifest.write(self.folder)
        manifest.forget_maps()
        return manifest

    def _file_names(self, manifest: Manifest) -> Iterator[str]:
        yield from (task.receipt_name for task in self._tasks)
        for blob in manifest.blobs():
            yield from (blob.name, sums_name(blob.hash))


def _mapped_hash(folder: Folder, task: Task) -> str:
    if (receipt := recall(folder, task.receipt_name, Receipt)) is None:
        raise DataError(f"{folder.location}: this store was removed while it was being built. Tokenize it again.")
    return receipt.mapped
