"""From what the user passed as a source to a list of files."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agnostic_data.errors import DataError, a_type, advise, listing, suggest
from agnostic_data.sources import hub
from agnostic_data.sources.decoding import COMPRESSED_SUFFIXES
from agnostic_data.sources.folder_checks import Doubts, data_names, refuse_merging
from agnostic_data.sources.in_memory import write_records
from agnostic_data.sources.patterns import Listing, as_folder, in_each_archive, list_files
from agnostic_data.sources.split_names import HELD_OUT, Splits, declared_subsets, named_splits, sharded_splits
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import absolute, check_location, is_remote, look_afresh
from agnostic_data.storage.retrying import RequestError
from agnostic_data.storage.snapshots import HubUrl, pin
from agnostic_data.storage.urls import Url, revealed, use_options
from agnostic_data.store.origins import SourceFile

_SHARD_SUFFIX = re.compile(r"(\.tfrecords?|\.array_?record)-\d+-of-\d+")
_DEEPEST_ARCHIVE = 3


class _Found(NamedTuple):
    """The data at one location of a source."""

    files: dict[str, SourceFile]  # By name, in reading order.
    splits: Splits  # Empty if neither the names nor a README show any.
    root: str = ""
    doubts: Doubts | None = None  # None for files that the user or a description named.
    pattern: str = ""

    def checked(self, names: list[str]) -> list[SourceFile]:
        return self.doubts.checked(names, self.pattern) if self.doubts else [self.files[name] for name in names]


def find_files(
    source: Any,
    split: str | None,
    subset: str | None,
    limit: int | None,
    options: ReadOptions,
    scratch: Folder,
    caches: Sequence[str] = (),
    *,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    download: bool = False,
) -> list[SourceFile]:
    """List the files of a source, in reading order.

    Args:
        source: A path, glob, folder or URL, a list of those, a Hugging Face data set, or an iterable of records.
        split: Which split to take, of a source that has splits.
        subset: Which subset to take, of a hub repository or a folder that has subsets.
        limit: The most records to take from an iterable, which may be endless. Files are listed whatever it is.
        options: What the schema will look for in the records of an iterable.
        scratch: Where to write the records of an iterable, which are then read like any other file.
        caches: The folders that we write to. Our files there are never part of a source.
        revision: The branch, tag or commit of the hub's repositories. Their files' locations name the commit.
        storage_options: What fsspec needs to reach the source, and a cache of the same protocol.
        download: Whether to put the hub's files in its cache. If not, they are read by range, and take no disk.
    """
    split, subset = _check_name("split", split), _check_name("subset", subset)
    revision = _check_name("revision", revision)
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif hub.is_dataset_dict(source):
        source = source[hub.choose("the DatasetDict", "split", list(source), split)]
        split = None
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable) or hasattr(source, "read"):
        raise DataError(
            f"The source is {a_type(source)}. "
            "Pass a path, glob, folder or URL, a list of those, or an iterable of dicts."
        )
    items = hub.iterate(source)
    first = list(itertools.islice(items, 1))
    if not first:
        raise DataError("The source is empty. Pass at least one location or record.")
    items = itertools.chain(first, items)
    if not isinstance(first[0], str | os.PathLike):
        _refuse("The source", split=split, subset=subset)
        _refuse_revision(revision, [])
        use_options(caches, storage_options)
        records = itertools.islice(items, limit and min(limit, sys.maxsize))
        return [write_records(records, hub.shapes_of(source), options, scratch)]
    given = _locations_of(items)
    _refuse_revision(revision, given)
    protocols = {location.partition("://")[0] for location in given if is_remote(location)}
    own_caches = [cache for cache in caches if not protocols or cache.partition("://")[0] in protocols]
    use_options([*given, *own_caches], storage_options)
    locations = [location for one in given for location in in_each_archive(one)]
    found = [
        _find_on_hub(location, parts, revision, split, subset, limit, download, options)
        if (parts := HubUrl.parse(location))
        else _find(location, split, subset, caches, options)
        for location in locations
    ]
    if split is None:
        files = [file for one in found for file in one.checked(list(one.files))]
    else:
        files = _files_of_split(locations[0] if len(locations) == 1 else "The source", found, split)
    if download and limit is None:
        hub.download([file.location for file in files if file.location.startswith("hf://")])
    return files


def source_file(location: str, optional: bool = False) -> SourceFile:
    """Describe the file at a location. Its suffix is found past any URL query and any compression's ending."""
    stem, suffix = os.path.splitext(Url.parse(location).address.partition("?")[0] if is_remote(location) else location)
    if suffix.lower() in COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    if shard := _SHARD_SUFFIX.fullmatch(suffix):
        suffix = shard[1]
    return SourceFile(location, location, suffix.lower(), optional)


def _check_name(argument: str, value: Any) -> str | None:
    if value is None or isinstance(value, str) or hub.is_split(value):
        return None if value is None else str(value)
    raise DataError(f"{argument} is {value!r}. Pass the name of one {argument}, as a string.")


def _locations_of(items: Iterable[Any]) -> list[str]:
    locations = []
    in_full: dict[str, str] = {}
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise DataError(f"The source mixes locations with {a_type(item)}. Pass one kind or the other.")
        if not os.fspath(item):
            raise DataError("The source is an empty string. Pass a path, glob, folder or URL.")
        locations.append(location := absolute(check_location("The source", item)))
        if in_full.setdefault(location, revealed(location)) != revealed(location):
            raise DataError(
                f"{location}: the source has this URL twice, with other credentials. If those lead to different "
                "files, tokenize each by itself, and join the corpora with ad.concat."
            )
    return locations


def _refuse_revision(revision: str | None, locations: list[str]) -> None:
    if revision is not None and not any(map(HubUrl.parse, locations)):
        raise DataError(f"The source is not on the hub, so it has no revisions. Pass {advise(revision=None)}.")


def _find_on_hub(
    location: str,
    parts: HubUrl,
    revision: str | None,
    split: str | None,
    subset: str | None,
    limit: int | None,
    download: bool,
    options: ReadOptions,
) -> _Found:
    """The data files of a repository, or of a path in one, at the commit that the revision stands for."""
    if revision and parts.revision and revision != parts.revision:
        raise DataError(f"{location} names a revision, and revision is {revision!r}. Pass {advise(revision=None)}.")
    is_whole = parts.kind == "dataset" and not parts.path
    is_bare = is_whole and not (revision or parts.revision)
    if is_bare and os.path.isdir(parts.name):  # To datasets, a local folder comes before the hub.
        return _already_chosen(hub.files_without_the_hub(location, parts.name, split, subset), split)
    try:
        snapshot = pin(location, parts._replace(revision=revision or parts.revision))
    except RequestError as error:
        if not is_bare:
            raise
        return _already_chosen(hub.files_without_the_hub(location, parts.name, split, subset, error), split)
    # With nothing chosen, hf://datasets/owner/name@revision is a folder, as it is to fsspec.
    is_folder = parts.revision and location.startswith("hf://datasets/") and split is None and subset is None
    if is_folder or not is_whole:
        return _find(snapshot.url(parts.path), split, subset, (), options)
    if (dumped := hub.dump_files(snapshot.url(subset or ""), split)) is not None:
        return _already_chosen(dumped, split)
    if download:
        return _already_chosen(hub.arrow_files(location, snapshot, split, subset, limit), split)
    paths = hub.files_to_stream(location, snapshot, split, subset, options)
    files = {name: file for path in paths for name, file in _files_at(path, path, False).items()}
    return _Found(files, {split: list(files)} if split else {})


def _find(location: str, split: str | None, subset: str | None, caches: Sequence[str], options: ReadOptions) -> _Found:
    """The data files that one path, glob, folder, archive or URL stands for."""
    look_afresh(location)
    if (dumped := hub.dump_files(location, split)) is not None:
        _refuse(location, subset=subset)
        return _already_chosen(dumped, split)
    found = list_files(location)
    if found.is_file and (inside := as_folder(location)):
        return _find(inside, split, subset, (), options)
    files = {found.names[0]: source_file(location)} if found.is_file else _files_in(found, caches)
    if not files:
        fault = "no such file or folder" if found.pattern and not found.names else "this holds no data"
        raise DataError(
            f"{location[:300]}: {fault}. Check the path. "
            'A string is always a location: to tokenize text itself, pass [{"text": ...}].'
        )
    names, doubts = list(files), None if found.is_file else Doubts(location, found.root, files, options)
    if split is None and subset is None:
        if doubts:
            _refuse_merging_declared(location, found, names)
            doubts.check_splits()
        return _Found(files, {}, found.root, doubts, found.pattern)
    subsets = declared_subsets(found, names)
    if not subsets.splits:
        _refuse(location, subset=subset)
        return _Found(files, named_splits(names), found.root, doubts, found.pattern)
    splits = subsets.splits[hub.choose(location, "subset", list(subsets.splits), subset or subsets.default)]
    chosen = hub.choose(location, "split", list(splits), split)
    if not splits[chosen]:
        raise DataError(f"{location}: no file fits the paths that README.md gives for {chosen!r}. Check those.")
    return _Found({name: files[name] for name in splits[chosen]}, {chosen: splits[chosen]}, "", doubts)


def _files_in(found: Listing, caches: Sequence[str] = ()) -> dict[str, SourceFile]:
    """The files of a folder or a pattern that may hold data, by name."""
    each = (_files_at(found.path(name), name, not found.pattern) for name in data_names(found, caches))
    return {name: file for files in each for name, file in files.items()}


def _files_at(location: str, name: str, optional: bool) -> dict[str, SourceFile]:
    """The file at a location, or those in it if it is an archive."""
    if location.count("::") >= _DEEPEST_ARCHIVE or not (inside := as_folder(location)):
        return {name: source_file(location, optional)}
    look_afresh(inside)
    return {f"{name}/{member}": file for member, file in _files_in(list_files(inside)).items()}


def _already_chosen(paths: list[str], split: str | None) -> _Found:
    return _Found({path: source_file(path) for path in paths}, {split: paths} if split else {})


def _refuse_merging_declared(location: str, found: Listing, names: list[str]) -> None:
    """Refuse to read as one the subsets or splits that a README declares, of those whose files are here."""
    try:
        subsets = declared_subsets(found, names).splits
    except DataError:  # The README matters only to a choice, and none was made.
        return
    here = {subset: [split for split, files in splits.items() if files] for subset, splits in subsets.items()}
    if len(choices := [subset for subset, splits in here.items() if splits]) > 1:
        refuse_merging(location, "subset", choices)
    if choices and len(here[choices[0]]) > 1:
        refuse_merging(location, "split", here[choices[0]])


def _files_of_split(source: str, found: list[_Found], split: str) -> list[SourceFile]:
    """Take one split. Where a location's own files show none, its folder's name may, as in ["d/train", "d/test"]."""
    common = os.path.commonprefix([f"{one.root}/" for one in found if one.root]).rpartition("/")[0]
    chosen: list[list[str]] = []
    unplaced: list[list[str]] = []
    choices: dict[str, None] = {}
    for files, own, root, *_ in found:
        splits = own or {name: list(files) for name in named_splits([f"{root.removeprefix(common)}/"])}
        choices |= dict.fromkeys(splits)
        chosen.append(splits[split] if split in splits else sharded_splits(list(files)).get(split, []))
        placed = set().union(*splits.values())
        unplaced.append([name for name in files if name not in placed])
    if split == "train" and not any(chosen) and choices.keys() <= HELD_OUT:  # It is whatever is not held out.
        chosen = unplaced
    if not any(chosen):
        _refuse(source, split=None if choices else split)
        raise DataError(
            f"{source} has no split {split!r}.{suggest(split, choices)} Pass {advise('split=')} as one of "
            f"{listing(choices)}."
        )
    return [file for one, names in zip(found, chosen, strict=True) for file in one.checked(names)]


def _refuse(name: str, **arguments: str | None) -> None:
    for argument, value in arguments.items():
        if value is not None:
            raise DataError(
                f"{name} has no {argument}s to choose from. Leave {advise(f'{argument}=')} out, or "
                f"{advise('use Corpus.split', elsewhere='share the records out with the key splits')}."
            )
