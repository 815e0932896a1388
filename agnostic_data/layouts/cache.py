"""Plans are made a window of documents at a time. A large one is written once and mapped by every process."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.errors import DataError, advise
from agnostic_data.hashing import digest
from agnostic_data.storage.checked import CheckedArray, CheckedFile, Map, recall, seal, warn_of_remaking
from agnostic_data.storage.folder import Blob, BlobWriter, Folder
from agnostic_data.storage.locks import work_lock
from agnostic_data.store.cache import SavedPlan
from agnostic_data.store.documents import SMALL, Documents

WINDOW = 1 << 20
_PLAN_VERSION = 3  # Raise it if any layout comes to make another plan, so that cached ones are not used.


class PlanArrays(NamedTuple):
    """What a layout works out, for one window of documents or for all. The cache holds these under their names."""

    arrays: dict[str, np.ndarray]  # Each of int64. Those of a cached plan can only be used as a `CheckedArray` can.
    counts: Counter[str]


def windows(documents: Documents, size: int = WINDOW) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The numbers and lengths of each window's documents. With no documents, there is one empty window."""
    for start in range(0, documents.num_documents or 1, size):
        stop = min(start + size, documents.num_documents)
        yield np.arange(start, stop), documents.lengths(start, stop)


def planned(
    documents: Documents, description: str, make: Callable[[], Iterator[PlanArrays]], small: int = sys.maxsize
) -> PlanArrays:
    """A whole corpus's plan: the arrays that `make` yields for each window, joined, and their counts added up.

    A large corpus's plan is cached under `description`, which must name every option that changes it. Large is
    more than `SMALL` documents, or more than `small` if that is less.
    """
    folder = documents.plan_cache
    if folder is not None and documents.num_documents > min(small, SMALL):
        key = digest(_PLAN_VERSION, documents.fingerprint, description)

        def save() -> None:
            _save(folder, key, make(), documents.base.fingerprint)

        if plan := _load(folder, key, save):
            return plan
        with work_lock(folder.path(key)):
            if plan := _load(folder, key, save):  # Another process made it while this one waited.
                return plan
            save()
        if plan := _load(folder, key, save):
            return plan
    window_plans = list(make())
    if len(window_plans) == 1:
        return window_plans[0]
    arrays = {name: np.concatenate([plan.arrays[name] for plan in window_plans]) for name in window_plans[0].arrays}
    return PlanArrays(arrays, sum((plan.counts for plan in window_plans), Counter()))


def read_through(array: np.ndarray | CheckedArray, start: int, stop: int) -> np.ndarray:
    """A long slice of a plan's array. Indexing a cached plan would fetch it from disk a page at a time."""
    return array.read_through(start, stop) if isinstance(array, CheckedArray) else array[start:stop]


class _PlanFile(CheckedFile):
    """An array of a cached plan. If it is damaged, `save` makes the plan again."""

    def __init__(self, folder: Folder, blob: Blob, key: str, save: Callable[[], None]) -> None:
        super().__init__(folder, blob)
        self._key = key
        self._save = save

    def map(self) -> Map:
        mapped = self.open()  # The plan holds it open, so it need not be among the process's recent maps.
        mapped.data(scattered=True)
        return mapped

    def repair(self) -> None:
        warn_of_remaking(self.path)
        with work_lock(self.folder.path(self._key)):
            if not self.folder.holds(self.blob):
                self._save()
        if not self.folder.holds(self.blob):
            raise DataError(
                f"{self.path}: this file is damaged and can't be replaced. Pass another {advise('cache_dir=')}."
            )


def _load(folder: Folder, key: str, save: Callable[[], None]) -> PlanArrays | None:
    """The cached plan, mapped into memory. None if it is missing, or if a file of it is."""
    if (saved := recall(folder, f"{key}.json", SavedPlan)) is None:
        return None
    arrays: dict[str, Any] = {}
    for name, blob in saved.arrays.items():
        file = _PlanFile(folder, blob, key, save)
        try:
            arrays[name] = CheckedArray(file, file.map(), 0, (blob.size // 8,))
        except DataError:
            return None
    return PlanArrays(arrays, Counter(saved.counts))


def _save(folder: Folder, key: str, plans: Iterator[PlanArrays], corpus: str) -> None:
    """Write the windows' plans to the cache as they are made, if the cache can be written."""
    writers: dict[str, BlobWriter] = {}
    counts: Counter[str] = Counter()
    try:
        with contextlib.ExitStack() as files:
            for plan in plans:
                counts += plan.counts
                for name, array in plan.arrays.items():
                    if name not in writers:
                        writers[name] = files.enter_context(folder.create(f"{key}.{name}.plan"))
                    writers[name].write(np.ascontiguousarray(array, "<i8"))
        blobs = {name: writer.blob for name, writer in writers.items()}
        folder.write(f"{key}.json", seal(SavedPlan(blobs, counts, corpus)))
        folder.remove_unfinished(key)
    except DataError as error:
        if not isinstance(error.__cause__, OSError):  # After an OSError, the caller makes the plan in memory.
            raise
