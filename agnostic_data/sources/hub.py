"""Hugging Face data sets: objects, `save_to_disk` folders and hub repositories."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from agnostic_data.errors import DataError, listing, require, suggest
from agnostic_data.storage.folder import Folder


def _is_instance(value: Any, *names: str) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever holds such an object has imported it.
    return datasets is not None and isinstance(value, tuple(getattr(datasets, name, ()) for name in names))


def is_dataset_dict(source: Any) -> bool:
    return _is_instance(source, "DatasetDict", "IterableDatasetDict")


def is_repository(location: str) -> bool:
    """`hf://owner/name`. A longer path names files in a repository, and fsspec reads those."""
    return re.fullmatch(r"hf://(datasets/)?[\w.-]+(/[\w.-]+)?", location) is not None


def iterate(source: Iterable[Any]) -> Iterator[Any]:
    if _is_instance(source, "Dataset"):
        dataset: Any = source
        if dataset.format["type"] != "custom":  # A transform set by the user runs only when rows are read one by one.
            return (row for table in dataset.with_format("arrow").iter(1000) for row in table.to_pylist())
    return iter(source)


def choose_split(name: str, splits: list[str], split: str | None) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if split is None or split not in splits:
        fault = "several splits" if split is None else f"no split {split!r}"
        raise DataError(f"{name} has {fault}.{suggest(split, splits)} Pass split= as one of {listing(splits)}.")
    return split


def dump_files(location: str, split: str | None) -> list[str] | None:
    """The Arrow files of a `save_to_disk` folder in order, or None if this is no such folder."""
    if location.startswith(("http://", "https://")) or "*" in location:
        return None
    folder = Folder(location)
    if splits := _listed(folder, "dataset_dict.json", "splits"):
        folder, split = folder.child(choose_split(location, splits, split)), None
    if (files := _listed(folder, "state.json", "_data_files")) is None:
        return None
    if split is not None:
        choose_split(location, [_listed(folder, "state.json", "_split") or "train"], split)
    return [folder.path(os.path.basename(file["filename"])) for file in files]


def _listed(folder: Folder, name: str, key: str) -> Any:
    try:
        return json.loads(folder.read(name) or b"{}").get(key)
    except (ValueError, AttributeError, OSError):
        return None


def repository_files(location: str, split: str | None, subset: str | None) -> list[str]:
    name = location.removeprefix("hf://").removeprefix("datasets/")
    try:
        if dump := _download_dump(name, subset):
            return dump_files(dump, split) or []
        splits = require("datasets", "hf").load_dataset(name, subset)
    except (DataError, ModuleNotFoundError):
        raise
    except Exception as error:  # The hub's clients raise many kinds, and the first cause is what helps.
        raise DataError(
            f"{location}: can't be loaded ({type(error).__name__}: {error}). "
            "Check the name, subset=, your connection and your access token."
        ) from error
    return [file["filename"] for file in splits[choose_split(location, list(splits), split)].cache_files]


def _download_dump(name: str, subset: str | None) -> str | None:
    """`load_dataset` refuses a repository that holds a `save_to_disk` dump, so look for one first."""
    import huggingface_hub

    prefix = f"{subset}/" if subset else ""
    for marker in ("dataset_dict.json", "state.json"):
        try:
            path = huggingface_hub.hf_hub_download(name, prefix + marker, repo_type="dataset")
        except (huggingface_hub.errors.EntryNotFoundError, OSError):
            continue
        huggingface_hub.snapshot_download(name, repo_type="dataset", allow_patterns=f"{prefix}*")
        return os.path.dirname(path)
    return None
