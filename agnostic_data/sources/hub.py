"""Hugging Face data sets: objects and `save_to_disk` folders."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from agnostic_data.errors import DataError, advise, listing, suggest
from agnostic_data.sources.restoring import column_shapes
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.retrying import RequestError
from agnostic_data.storage.urls import Url
from agnostic_data.store.origins import Shape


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


def choose_split(name: str, splits: list[str], split: str | None) -> str:
    return choose(name, "split", splits, split)


def dump_files(location: str, split: str | None) -> list[str] | None:
    """The Arrow files of a `save_to_disk` folder in order, or None if this is no such folder."""
    if Url.parse(location).is_on_the_web or "*" in location:
        return None
    folder = Folder(location)
    if splits := _json_field(folder, "dataset_dict.json", "splits"):
        folder = folder.child(choose_split(location, splits, split))
        split = None
    if (files := _json_field(folder, "state.json", "_data_files")) is None:
        return None
    if split is not None:  # The folder holds one split. Check that it is the one asked for.
        choose_split(location, [_json_field(folder, "state.json", "_split") or "train"], split)
    return [folder.path(os.path.basename(file["filename"])) for file in files]


def _json_field(folder: Folder, name: str, key: str) -> Any:
    """One field of a JSON file in the folder, or None if the file or the field is missing or can't be read."""
    try:
        return json.loads(folder.read(name) or b"{}").get(key)
    except RequestError:
        raise
    except (ValueError, AttributeError, OSError):
        return None
