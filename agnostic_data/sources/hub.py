"""Hugging Face data sets: objects, `save_to_disk` folders and repositories on the hub.

A repository's split is loaded as `datasets` would, but only its own files are fetched. The records go through the Arrow
files of `datasets`. Where a store's parts end depends on those files, and so do the fingerprints in saved states.
"""

import contextlib
import glob
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from agnostic_data.background import thread_pool
from agnostic_data.errors import DataError, advise, listing, require, suggest
from agnostic_data.sources.restoring import column_shapes
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locks import work_lock
from agnostic_data.storage.retrying import RequestError
from agnostic_data.storage.snapshots import Snapshot, pinned
from agnostic_data.storage.urls import Url, without_secrets
from agnostic_data.store.origins import Shape

_DESCRIPTIONS = ("README.md", ".huggingface.yaml", "dataset_infos.json")
_DUMP_MARKERS = ("dataset_dict.json", "state.json")
_DOWNLOADS_AT_ONCE = 8
# The settings of a `datasets` builder that don't change its records, and the values of others that our readers follow.
_HARMLESS = {"name", "version", "description", "data_dir", "data_files", "default", "batch_size", "chunksize"}
_DELIMITERS = (",", ";", "\t")
_UNITS = {"line": "line", "paragraph": "paragraph", "document": "file"}


def _is_instance(value: Any, *names: str) -> bool:
    """Whether `value` is of one of these classes of `datasets`, without importing that slow package."""
    datasets = sys.modules.get("datasets")  # If it was never imported, no such object can exist.
    return datasets is not None and isinstance(value, tuple(getattr(datasets, name, ()) for name in names))


def is_dataset_dict(source: Any) -> bool:
    """Whether the source is a `datasets` object that holds several splits."""
    return _is_instance(source, "DatasetDict", "IterableDatasetDict")


def is_split(value: Any) -> bool:
    """Whether this is a name such as `datasets.Split.TRAIN`."""
    return _is_instance(value, "NamedSplit")


def iterate(source: Iterable[Any]) -> Iterator[Any]:
    """Iterate over a source. A `datasets.Dataset` is read in Arrow batches, which is much faster than by row."""
    if _can_be_read_as_arrow(source):
        dataset: Any = source
        return (row for table in dataset.with_format("arrow").iter(1000) for row in table.to_pylist())
    return iter(source)


def _can_be_read_as_arrow(source: Any) -> bool:
    # A transform set by the user runs only when rows are read one by one.
    return _is_instance(source, "Dataset") and source.format["type"] != "custom"


def shapes_of(source: Any) -> tuple[Shape, ...]:
    """The shapes of the columns that `iterate` gives. Only a data set that knows its features has any."""
    if not _is_instance(source, "Dataset", "IterableDataset") or source.features is None:
        return ()
    return column_shapes(source.features.arrow_schema, json_is_parsed=not _can_be_read_as_arrow(source))


def choose(name: str, argument: str, choices: list[str], asked: str | None) -> str:
    """The split or subset to read: the one asked for, or else the only one. `name` is what errors call the data set."""
    if asked is None and len(choices) == 1:
        return choices[0]
    if asked is None or asked not in choices:
        fault = f"several {argument}s" if asked is None else f"no {argument} {asked!r}"
        raise DataError(
            f"{name} has {fault}.{suggest(asked, choices)} Pass {advise(f'{argument}=')} as one of {listing(choices)}."
        )
    return asked


def dump_files(location: str, split: str | None) -> list[str] | None:
    """The Arrow files of a `save_to_disk` folder in order, or None if this is no such folder."""
    if Url.parse(location).is_on_the_web or "*" in location:
        return None
    folder = Folder(location)
    if splits := _json_field(folder, "dataset_dict.json", "splits"):
        folder = folder.child(choose(location, "split", splits, split))
        split = None
    if (files := _json_field(folder, "state.json", "_data_files")) is None:
        return None
    if split is not None:  # The folder holds one split. Check that it is the one asked for.
        choose(location, "split", [_json_field(folder, "state.json", "_split") or "train"], split)
    return [folder.path(os.path.basename(file["filename"])) for file in files]


def _json_field(folder: Folder, name: str, key: str) -> Any:
    """One field of a JSON file in the folder, or None if the file or the field is missing or can't be read."""
    try:
        return json.loads(folder.read(name) or b"{}").get(key)
    except RequestError:
        raise
    except (ValueError, AttributeError, OSError):
        return None


def download(locations: list[str]) -> list[str]:
    """Put the hub's files among these locations in its cache. Returns the locations, with local paths for those."""

    def local(location: str) -> str:
        found = pinned(location)
        return found[0].download(found[1]) if found else location

    with thread_pool(_DOWNLOADS_AT_ONCE) as pool:
        return list(pool.map(local, locations))


def _split_files(
    location: str, snapshot: Snapshot, split: str | None, subset: str | None
) -> tuple[str, list[str], Any]:
    """The name of the chosen split, the URLs of its files, and the builder that reads them. No file is fetched."""
    with _loading(location):
        outline = _outline(snapshot)
        builder = require("datasets", "hf").load_dataset_builder(outline, subset)
    splits = builder.config.data_files
    chosen = choose(location, "split", [str(name) for name in splits], split)
    urls = [path if "://" in path else snapshot.url(os.path.relpath(path, outline)) for path in splits[chosen]]
    return chosen, urls, builder


def files_to_stream(
    location: str, snapshot: Snapshot, split: str | None, subset: str | None, options: ReadOptions
) -> list[str]:
    """The URLs of a split's files, if our own readers make of them the records that `datasets` does."""
    _, urls, builder = _split_files(location, snapshot, split, subset)
    kind, config = builder.info.builder_name, builder.config
    usual = vars(type(config)())
    asked = {key: value for key, value in vars(config).items() if not _is_same(value, usual.get(key))}
    followed = {"sep": _DELIMITERS, "delimiter": _DELIMITERS, "encoding": [options.encoding], "sample_by": _UNITS}
    unfollowed = sorted(key for key in asked.keys() - _HARMLESS if asked[key] not in followed.get(key, ()))
    as_they_are = f"To stream the files as they are, name them, as in {urls[0]!r}."
    if unfollowed or kind not in ("parquet", "arrow", "json", "csv", "text"):
        fault = f"its card sets {listing(unfollowed)}" if unfollowed else f"it is of the kind {kind!r}"
        raise DataError(f"{location}: {fault}, which a stream can't follow. Use ad.tokenize. {as_they_are}")
    if kind == "text" and (options.per, options.separator) != (per := _UNITS[config.sample_by], None):
        raise DataError(
            f"{location}: each {per} of this data set's text files is a record. Pass "
            f"{advise('schema=ad.Text', per=per)}. {as_they_are}"
        )
    return urls


def _is_same(value: Any, usual: Any) -> bool:
    return type(value) is type(usual) and value == usual


def arrow_files(
    location: str, snapshot: Snapshot, split: str | None, subset: str | None, limit: int | None
) -> list[str]:
    """Download a split, or as many of its files as hold `limit` records, and return its local Arrow files."""
    chosen, urls, _ = _split_files(location, snapshot, split, subset)

    def load(urls: list[str]) -> Any:
        files = {chosen: [path if "://" in path else glob.escape(path) for path in download(urls)]}
        with _loading(location):  # The README's counts are for all the splits, so they can't be checked.
            return require("datasets", "hf").load_dataset(
                _outline(snapshot), subset, data_files=files, split=chosen, verification_mode="no_checks"
            )

    count = len(urls) if limit is None else 1
    while len(dataset := load(urls[:count])) < (limit or 0) and count < len(urls):
        count += max(1, count // 2)  # Each round converts the files again, so the rounds must be few.
    return [file["filename"] for file in dataset.cache_files]


def files_without_the_hub(
    location: str, name: str, split: str | None, subset: str | None, failure: DataError | None = None
) -> list[str]:
    """The Arrow files of a repository that is a local folder, or that other tools left in their caches.

    `failure` says why the hub can't be asked. It is raised if the caches don't have the repository.
    """
    from unittest import mock

    from huggingface_hub import try_to_load_from_cache

    for marker in _DUMP_MARKERS:
        path = try_to_load_from_cache(name, f"{subset}/{marker}" if subset else marker, repo_type="dataset")
        if isinstance(path, str):
            return dump_files(os.path.dirname(path), split) or []
    datasets = require("datasets", "hf")
    # No argument keeps `datasets` from waiting for the same hub again.
    offline = mock.patch.object(datasets.config, "HF_HUB_OFFLINE", True) if failure else contextlib.nullcontext()
    with _loading(location), offline:
        try:
            splits = datasets.load_dataset(name, subset)
        except ConnectionError as error:
            raise failure or error from None
    return [file["filename"] for file in splits[choose(location, "split", list(splits), split)].cache_files]


def _outline(snapshot: Snapshot) -> str:
    """A local folder with the repository's names and descriptions, in which `datasets` finds splits with no request."""
    folder = snapshot.notes / "outline" / snapshot.name.rpartition("/")[2]
    finished = snapshot.notes / "outlined"
    with work_lock(str(finished)):
        if not finished.exists():
            for name in snapshot.files():
                path = folder / name
                if not path.resolve().is_relative_to(folder.resolve()):
                    raise DataError(f"{snapshot.url()}: the name {name!r} leads out of the repository. Check the hub.")
                path.parent.mkdir(parents=True, exist_ok=True)
                # Only its content tells what kind of data an archive holds.
                if name in _DESCRIPTIONS or (name.endswith(".zip") and _is_all_archives(snapshot)):
                    shutil.copyfile(snapshot.download(name), path)
                else:
                    path.touch()
            finished.touch()
    return str(folder)


def _is_all_archives(snapshot: Snapshot) -> bool:
    suffixes = {"parquet", "arrow", "json", "jsonl", "csv", "tsv", "txt"}
    return not any(suffixes.intersection(name.split(".")[1:]) for name in snapshot.files() if name not in _DESCRIPTIONS)


@contextlib.contextmanager
def _loading(location: str) -> Iterator[None]:
    try:
        yield
    except (DataError, ModuleNotFoundError):
        raise
    except Exception as error:  # The hub's clients raise errors of many types.
        raise DataError(
            f"{location}: can't be loaded ({type(error).__name__}: {without_secrets(error)}). Check the name, "
            f"{advise('subset=')}, your connection and your access token."
        ) from error
