"""Plans are made a window of documents at a time. A large one is written once and mapped by every process."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from agnostic_data.corpus.table import SMALL, Table
from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.storage.folder import Blob, BlobWriter, Folder, work_lock
from agnostic_data.storage.maps import Map

WINDOW = 1 << 20
_PLAN_VERSION = 1


class Plan(NamedTuple):
    arrays: dict[str, np.ndarray]  # Each of int64.
    counts: Counter[str]


class _Saved(msgspec.Struct):
    arrays: dict[str, Blob]
    counts: dict[str, int]


def windows(table: Table, size: int = WINDOW) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The numbers and lengths of each window's documents."""
    for start in range(0, table.num_documents, size):
        stop = min(start + size, table.num_documents)
        yield np.arange(start, stop), table.lengths(start, stop)


def planned(table: Table, description: str, make: Callable[[], Iterator[Plan]]) -> Plan:
    """The windows' arrays joined, and their counts added."""
    folder = table.parts.plan_cache
    if folder is not None and table.num_documents > SMALL:
        key = digest(_PLAN_VERSION, table.fingerprint, description)
        if plan := _load(folder, key):
            return plan
        with work_lock(folder.path(key)):
            if plan := _load(folder, key) or _save(folder, key, make()):
                return plan
    made = list(make())
    arrays = {name: np.concatenate([plan.arrays[name] for plan in made]) for name in made[0].arrays}
    return Plan(arrays, sum((plan.counts for plan in made), Counter()))


def _load(folder: Folder, key: str) -> Plan | None:
    try:
        saved = msgspec.json.decode(folder.read(f"{key}.json") or b"", type=_Saved)
        maps = {name: Map(folder.path(blob.name), blob.size) for name, blob in saved.arrays.items()}
    except (msgspec.DecodeError, DataError, OSError):
        return None
    arrays = {name: np.frombuffer(file.data(scattered=True), "<i8") for name, file in maps.items()}
    return Plan(arrays, Counter(saved.counts))


def _save(folder: Folder, key: str, plans: Iterator[Plan]) -> Plan | None:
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
        folder.write(f"{key}.json", msgspec.json.encode(_Saved(blobs, counts)))
        folder.remove_unfinished(key)
    except DataError as error:
        if not isinstance(error.__cause__, OSError):  # Where the cache can't be written, memory will do.
            raise
    return _load(folder, key)
