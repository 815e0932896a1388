"""Which of the files in a folder, or of those that a pattern matches, are its data.

`data_names` leaves out those that surely are not, and `Doubts` refuses the rest if they are unlikely to be one data
set. A list of files is never checked.
"""

import collections
import fnmatch
import functools
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import NoReturn

from msgspec.structs import replace

from agnostic_data.errors import DataError, advise, listing
from agnostic_data.sources.decoding import COMPRESSED_SUFFIXES
from agnostic_data.sources.file_formats import DATA_SUFFIXES, format_of, is_stray, may_be_stray
from agnostic_data.sources.patterns import ARCHIVE, Listing
from agnostic_data.sources.plain_text import TEXT
from agnostic_data.sources.split_names import HELD_OUT, is_only_a_split, named_splits
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.locations import is_remote
from agnostic_data.store.origins import SourceFile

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
_CODE = re.compile(
    r".*\.(py[ix]?|ipynb|sh|bash|zsh|bat|ps1|sbatch|slurm|[cm]?[jt]sx?|c|h|cc|[ch]pp|cu|cs|go|rs|java|kt|scala|swift|rb"
    r"|php|pl|lua|r|jl|hs|sql|ya?ml|toml|ini|cfg|lock|out|err|log([.-][\d-]+)?)(\.gz)?"
    r"|(.*/)?(makefile|dockerfile|(cmakelists|requirements[\w-]*)\.txt)",
    re.IGNORECASE,
)
# These hold text in a form that has no reader. To pass over them as we do over images would lose it.
_UNREAD = re.compile(r"\.(xls[xmb]?|ods|docx?|odt|pdf|epub|avro|orc|sqlite3?|7z|rar|lz4|br|zip|tar|tgz)")
_BACKUP = re.compile(r"(~|[._-](bak|backup|orig|old|copy|tmp|part|partial|crdownload|incomplete|save))+\Z", re.I)
_COPY = re.compile(r"( \(\d+\)|( -)? copy( \d+)?|[._-](bak|backup|copy|old))\Z", re.IGNORECASE)
_SHARD = re.compile(r"(?P<start>.*?)(?P<number>\d+)(?P<of>[-_]of[-_])(?P<total>\d+)(-[0-9a-f]{16})?(?P<end>.*)")
_MOST_OPENED = 8  # Of the files that have one unknown suffix. The others are taken to be like the last of these.
_TEXT_IN_CODE = 0.1  # A folder of code may have this share of .txt files.
_LIST_THEM = "If all are meant, pass a list of the files as the source."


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


class Doubts:
    """The checks on the files that one location stands for.

    Args:
        location: What errors call them.
        root: The folder from which their names start.
        files: The files, by name.
        options: The user's. With ``format="text"``, no file holds records.
    """

    def __init__(self, location: str, root: str, files: dict[str, SourceFile], options: ReadOptions) -> None:
        self._location, self._root, self._files, self._options = location, root, files, options

    @functools.cached_property
    def _kinds(self) -> dict[str, str]:
        """Whether each file holds "records", "txt", "code" or logs, or "other" text. Binary files are left out."""
        seen: dict[str, list[str]] = collections.defaultdict(list)
        kinds = {}
        for name, file in self._files.items():
            if _CODE.fullmatch(name):
                kinds[name] = "code"
            elif file.suffix in DATA_SUFFIXES:
                is_text = DATA_SUFFIXES[file.suffix] is TEXT or self._options.format == TEXT.name
                kinds[name] = "txt" if is_text else "records"
            else:
                if len(alike := seen[re.sub(r"\d+", "0", file.suffix)]) < _MOST_OPENED:
                    alike.append(self._kind_by_content(file))
                kinds[name] = alike[-1]
        return {name: kind for name, kind in kinds.items() if kind}

    def _kind_by_content(self, file: SourceFile) -> str:
        if self._is_binary(file):
            return ""
        try:
            format = format_of(file, self._options, is_plain=True)
        except DataError:  # Reading it says why.
            return "other"
        return "other" if format == TEXT.name else "records"

    def _is_binary(self, file: SourceFile) -> bool:
        return not re.search("16|32", self._options.encoding or "") and is_stray(file)  # Wide text is full of zeros.

    def _required(self, names: list[str]) -> set[str]:
        """Those that are named as texts here are. If one looks binary, it is damaged, and must not be passed over."""
        families = collections.defaultdict(list)
        for name in names:
            if may_be_stray(file := self._files[name]):
                families[re.sub(r"\d+", "0", file.suffix or posixpath.basename(name))].append(name)
        required: set[str] = set()
        for family in families.values():
            some = family[:_MOST_OPENED]
            if len(some) > 1 and 2 * sum(self._is_binary(self._files[name]) for name in some) <= len(some):
                required.update(family)
        return required

    def check_splits(self) -> None:
        """Refuse held-out files beside others. In prose and code, words such as "test" seldom name a split."""
        if not named_splits(list(self._files)):
            return
        names = [name for name, kind in self._kinds.items() if kind != "code"]
        splits = named_splits(names)
        named = {name for files in splits.values() for name in files}
        if not any(self._kinds[name] == "records" for name in named):
            is_plain = any(map(is_only_a_split, named)) or (len(splits) > 1 and 2 * len(named) >= len(names))
            if not is_plain or self._is_mostly_code(list(self._kinds)):
                return
        if splits.keys() <= HELD_OUT and len(named) < len(names):
            splits = {"train": [name for name in names if name not in named], **splits}
        if len(splits) > 1 and any(len(files) < len(names) for split, files in splits.items() if split != "train"):
            refuse_merging(self._location, "split", list(splits))

    def checked(self, names: list[str], pattern: str) -> list[SourceFile]:
        """Refuse strays, copies and broken sets of shards among these files, which `pattern` or a folder gave."""
        if unread := [name for name in names if _UNREAD.fullmatch(self._files[name].suffix)]:
            self._refuse(f"{listing(unread, 3)} can't be read. Convert or unpack such files", set(names) - {*unread})
        if partial := [name for name in names if name.endswith((".part", ".partial", ".crdownload", ".incomplete"))]:
            self._refuse(f"{listing(partial, 3)} is an unfinished download. Finish it", set(names) - {*partial})
        if len(names) > 1:
            self._check_copies(names)
        if len({self._files[name].suffix for name in names}) > 1:
            self._check_strays([name for name in names if name in self._kinds])
        self._check_shards(names, posixpath.basename(pattern) or "*")
        required = self._required(names)
        return [replace(self._files[name], optional=False) if name in required else self._files[name] for name in names]

    def _is_mostly_code(self, names: list[str]) -> bool:
        counts = collections.Counter(self._kinds[name] for name in names)
        return counts["txt"] <= _TEXT_IN_CODE * len(names) and counts["code"] > counts["txt"] + counts["records"]

    def _check_strays(self, names: list[str]) -> None:
        if data := [name for name in names if self._kinds[name] == "records"]:
            strays = [name for name in names if self._kinds[name] in ("code", "other")]
        else:
            data = [name for name in names if self._kinds[name] == "txt"]
            strays = [name for name in names if self._kinds[name] == "code"]
            if not data or self._is_mostly_code(names):
                return
        if strays:
            self._refuse(f"beside data such as {data[0]!r}, it has {listing(strays, 3)}. Move those", data, strays)

    def _check_copies(self, names: list[str]) -> None:
        """A copy is compressed, in an archive or in another format, or is named as a backup."""
        originals: dict[str, str] = {}
        for name in sorted(names, key=len):
            own, *others = self._identities(name)
            if original := next(filter(None, map(originals.get, (own, *others))), None):
                self._refuse(f"{name!r} looks like a copy of {original!r}. Move one of them", [original], [name])
            originals[own] = name

    def _identities(self, name: str) -> list[str]:
        """The name without what tells one copy from another. Then those of the files that it may be a copy of."""
        plain = _BACKUP.sub("", name)
        stem, suffix = posixpath.splitext(plain)
        if suffix.lower() in COMPRESSED_SUFFIXES:
            stem, suffix = posixpath.splitext(plain := stem)
        if DATA_SUFFIXES.get(suffix.lower(), TEXT) is not TEXT and self._options.format != TEXT.name:
            stems, suffix = [stem, _COPY.sub("", stem)], ".*"
        else:
            stems = [stem]
        if "::" in self._files[name].location:  # It may have been unpacked beside its archive, or into a folder.
            stems += [re.sub(rf"{start}{ARCHIVE.pattern}/", end, stem) for start, end in (("[^/]*", ""), ("", "/"))]
        return [one + suffix for one in stems]

    def _check_shards(self, names: list[str], pattern: str) -> None:
        sets: dict[tuple[str, str], dict[str, list[re.Match[str]]]] = {}
        for name in names:
            folder, _, base = name.rpartition("/")
            if "of" in base and (shard := _SHARD.fullmatch(base)):
                sets.setdefault((shard["start"], shard["end"]), {}).setdefault(folder, []).append(shard)
        for by_folder in sets.values():
            spread = [shard for shards in by_folder.values() for shard in shards]
            is_one_set = len({shard["total"] for shard in spread}) == 1 and _has_each_once(spread)
            for folder, shards in {"": spread}.items() if is_one_set else by_folder.items():
                self._check_set(folder, shards, pattern)

    def _check_set(self, folder: str, shards: list[re.Match[str]], pattern: str) -> None:
        first = shards[0]
        total, numbers = int(first["total"]), {int(shard["number"]) for shard in shards}
        by_total = {int(shard["total"]): shard[0] for shard in shards}
        if len(by_total) > 1 or not _has_each_once(shards):
            some = by_total.values() if len(by_total) > 1 else [shard[0] for shard in shards]
            raise DataError(
                f"{self._location}: {listing((posixpath.join(folder, name) for name in some), 3)} are shards of "
                "different exports, so records may repeat. Remove the stale ones, or pass a glob such as "
                f"{first['start'] + '*' + first['of'] + first['total'] + '*'!r}. {_LIST_THEM}"
            )
        start = int(total in numbers or (0 not in numbers and len(first["number"]) < 3))
        for number in range(start, start + min(total, 1 << 20)):
            name = f"{first['start']}{number:0{len(first['number'])}}{first[0][first.end('number') :]}"
            if number not in numbers and fnmatch.fnmatchcase(name, pattern):  # A pattern may ask for only some.
                raise DataError(
                    f"{self._location}: the shard {posixpath.join(folder, name)!r} is missing, and only "
                    f"{len(numbers):,} of {total:,} are here. Fetch the rest. To read just these, pass a list of the "
                    "files as the source."
                )

    def _refuse(self, fault: str, wanted: Iterable[str], unwanted: Iterable[str] = ()) -> NoReturn:
        """Advise a glob that has the first wanted file and, if a suffix can tell them apart, no unwanted one."""
        name = min(wanted, default="a.jsonl")
        ending = re.search(r"(\.[a-z]\w*)?(\.[a-z]\w*)?\Z", name, re.IGNORECASE)
        last = f"*{ending[0]}" if ending and ending[0] else glob.escape(posixpath.basename(name)[:4]) + "*"
        if any(fnmatch.fnmatchcase(posixpath.basename(other), last) for other in unwanted):
            last = glob.escape(posixpath.basename(name))
        inner = f"**/{last}" if "/" in name else last
        start, link, container = self._root.partition("::") if "://" in self._root else (self._root, "", "")
        advice = f"{start}{'' if start.endswith('/') else '/'}{inner}{link}{container}"
        raise DataError(f"{self._location}: {fault}, or pass a glob such as {advice!r}. {_LIST_THEM}")


def refuse_merging(location: str, kind: str, choices: list[str]) -> NoReturn:
    """`kind` is "split" or "subset"."""
    choice = next((choice for choice in choices if choice.startswith("train")), choices[0])
    raise DataError(
        f"{location} has the {kind}s {listing(choices)}, which would be read as one. Pass "
        + advise(f'{kind}="{choice}"')
        + f" to read one. {_LIST_THEM}"
    )


def _has_each_once(shards: list[re.Match[str]]) -> bool:
    return len({int(shard["number"]) for shard in shards}) == len(shards)
