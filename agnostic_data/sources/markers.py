"""Which of the files in a folder, or of those that a pattern matches, are not data."""

import os
import re
from collections.abc import Sequence

from agnostic_data.errors import DataError
from agnostic_data.sources.file_formats import DATA_SUFFIXES
from agnostic_data.sources.patterns import Listing
from agnostic_data.storage.locations import is_remote

# What Spark, Hadoop and their kin write to track a job. These files hold no records.
_MARKER = re.compile(r"_(SUCCESS|FAILURE|(common_)?metadata|(started|committed)_\w+)|.*(\.crc|_\$folder\$)")
# Their folders for unfinished output and for logs.
_WORK_FOLDERS = {"_temporary", "_delta_log", "_spark_metadata", "_logs"}
_PROSE = re.compile(r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?", re.IGNORECASE)
# Beside records these are surely no data. Among texts they may be.
_NOTES = re.compile(
    r"((readme|licen[cs]e|citation|changelog|changes|authors|datasheet|data_?(set_?)?card)([._-].*)?"
    r"|(md5|sha\d+|check)sums?(\.txt)?|.+\.(md5|sha\d+)|desktop\.ini)",
    re.IGNORECASE,
)
_DESCRIPTION = re.compile(r"(dataset_(infos?|dict)|config)\.json|dummy_data\.zip", re.IGNORECASE)
# What TensorFlow Datasets writes beside its shards. Anywhere else, a file of such a name may be data.
_TFDS_DESCRIPTION = re.compile(r"(features|metadata)\.json|.+\.labels\.txt")
_TFDS_SHARD = re.compile(r".+\.(tfrecord|array_record|parquet)-\d+-of-\d+")
# What `datasets` keeps beside the shards of `save_to_disk`: their list, and the results of `map`.
_DUMP_DESCRIPTION = re.compile(r"state\.json|(cache-[0-9a-f]{16}.*|indices)\.arrow")
_DUMP_SHARD = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")
# What we write in a cache: stores, streams, and the folders that store/cache.py lists as derived.
_CACHE_ENTRY = re.compile(
    r"[0-9a-f]{16}-[0-9a-f]{16}(/|\.lock)|stream-[0-9a-f]{16}/"
    r"|(plans|copies|scans|tokenizers|exports)/([0-9a-f]{32}|cache-[0-9a-f]{16})"
)


def data_names(found: Listing, caches: Sequence[str]) -> list[str]:
    """The names of a listing that may hold data."""
    if found.is_file:
        return found.names
    names = _outside_caches(found, caches)
    if not _spells(found, "."):
        names = [name for name in names if not _has_part(name, ".")]
    stores = _stores(names)
    if "" in stores:
        raise DataError(f"{found.root}: this is a store, which holds tokens already. Open it with ad.open_corpus.")
    markers = {name for name in names if _MARKER.fullmatch(_base(name))}
    # pyarrow leaves out every name that starts with an underscore, and datasets does not. So pyarrow's rule holds
    # for the kinds of folder that it is made for, and a folder of code keeps its __init__.py.
    is_table = bool(markers) or any(name.endswith(".parquet") and not _has_part(name, "_") for name in names)
    skipped = {name for name in names if name.startswith(stores) or _is_paperwork(_base(name), found)}
    skipped.update(_beside(names, _TFDS_SHARD, _TFDS_DESCRIPTION), _beside(names, _DUMP_SHARD, _DUMP_DESCRIPTION))
    if not _base(found.pattern).strip("*") and any(_has_records(name) for name in names if name not in skipped):
        skipped.update(name for name in names if _NOTES.fullmatch(_base(name)) and not _has_records(name))
    if _spells(found, "_"):
        markers = set()
    else:
        skipped.update(name for name in names if _is_in_work_folder(name) or (is_table and _has_part(name, "_")))
    return [name for name in names if name not in skipped and name not in markers]


def _has_records(name: str) -> bool:
    return any(f".{ending}" in DATA_SUFFIXES and ending != "txt" for ending in _base(name).lower().split(".")[1:])


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def _has_part(name: str, start: str) -> bool:
    """Whether the file, or a folder on the way to it, has a name with this start."""
    return f"/{start}" in f"/{name}"


def _spells(found: Listing, start: str) -> bool:
    """Whether the user's pattern asks for names with this start."""
    return _has_part(found.pattern, start)


def _is_in_work_folder(name: str) -> bool:
    return any(folder in _WORK_FOLDERS or folder.startswith("__") for folder in name.split("/")[:-1])


def _is_paperwork(base: str, found: Listing) -> bool:
    """Whether a file describes the data. A pattern such as *.md asks for a README, but *.json not for a config."""
    asked = _base(found.pattern)
    return bool(_PROSE.fullmatch(base) and not asked.strip("*")) or bool(_DESCRIPTION.fullmatch(base) and base != asked)


def _beside(names: list[str], shard: re.Pattern[str], description: re.Pattern[str]) -> list[str]:
    """The files that describe the shards in the same folder."""
    folders = {name.removesuffix(_base(name)) for name in names if shard.fullmatch(_base(name))}
    beside_shards = [name for name in names if name.removesuffix(_base(name)) in folders]
    return [name for name in beside_shards if description.fullmatch(_base(name))]


def _stores(names: list[str]) -> tuple[str, ...]:
    """The start of the names in each saved store."""
    with_tokens = {name.removesuffix(_base(name)) for name in names if name.endswith(".tokens")}
    return tuple(with_tokens & {name.removesuffix("manifest.json") for name in names if _base(name) == "manifest.json"})


def _outside_caches(found: Listing, caches: Sequence[str]) -> list[str]:
    """Leave out what we wrote ourselves, so that a cache inside the source does not change the source."""
    names = found.names
    root, *folders = (f"{path if is_remote(path) else os.path.realpath(path)}/" for path in (found.root, *caches))
    for start in (folder.removeprefix(root) for folder in folders if folder.startswith(root)):
        names = [name for name in names if not (name.startswith(start) and _CACHE_ENTRY.match(name, len(start)))]
    return names
