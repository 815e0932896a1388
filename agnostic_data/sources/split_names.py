"""Which files make up each split and subset of a folder, by the rules that `datasets` follows."""

import itertools
import posixpath
import re
from typing import NamedTuple, TypeVar

import msgspec

from agnostic_data.errors import DataError
from agnostic_data.sources.patterns import Listing
from agnostic_data.storage.folder import Folder

T = TypeVar("T")
Splits = dict[str, list[str]]  # The names of each split's files.

README = "README.md"
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
HELD_OUT = {"validation", "test"}
_GAP = "[-._ 0-9]"
_IN_FOLDER_NAME = {split: re.compile(rf"(^|/|{_GAP})({words})({_GAP}[^/]*)?/") for split, words in _KEYWORDS.items()}
_IN_FILE_NAME = {split: re.compile(rf"(^|/|{_GAP})({words}){_GAP}[^/]*\Z") for split, words in _KEYWORDS.items()}
_ANY_KEYWORD = re.compile("|".join(_KEYWORDS.values()), re.IGNORECASE)
_ONLY_A_SPLIT = re.compile(rf"(^|/)({_ANY_KEYWORD.pattern})({_GAP}|of)*(/|(\.\w+)+\Z)", re.IGNORECASE)
_SHARD = re.compile(r"([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*[\r\n](.*?)[\r\n]---", re.DOTALL)


def named_splits(names: list[str]) -> Splits:
    """The splits that these paths spell. Shards under data/ come first, then folders' names, then files' names.

    `datasets` stops at the first rule that fits. We go on with the other files, in any letter case, for more splits.
    """
    splits = sharded_splits([name for name in names if posixpath.dirname(name) == "data"])
    names = [name for name in names if _ANY_KEYWORD.search(_loosely(name))]
    for any_case, rule in itertools.product((False, True), (_IN_FOLDER_NAME, _IN_FILE_NAME)):
        placed = {name for files in splits.values() for name in files}
        names = [name for name in names if name not in placed]
        for split, pattern in rule.items():
            if files := [name for name in names if pattern.search(_loosely(name) if any_case else name)]:
                splits.setdefault(split, files)
    return splits


def is_only_a_split(name: str) -> bool:
    """Whether a file or its folder is called by a split's name and nothing else, as dev-2.txt is. A page is not."""
    return bool(_ONLY_A_SPLIT.search(_loosely(name))) and not name.endswith((".md", ".rst", ".html"))


def _loosely(name: str) -> str:
    """The name with the splits spelled as `datasets` would know them.

    >>> _loosely("heldOut.csv"), _loosely("testData.csv"), _loosely("myTrainset.csv")
    ('test.csv', 'test.csv', 'my_train.csv')
    """
    name = re.sub("h[eo]ld[-_]?out", "test", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return re.sub(r"(train|test|dev|val|valid|validation|eval)_?(set|data)(?![a-z])", r"\1", name)


def sharded_splits(names: list[str]) -> Splits:
    """The splits of files with names such as test_sft-00000-of-00002.parquet, where a split may have any name."""
    splits: Splits = {}
    for name in names:
        if shard := _SHARD.fullmatch(posixpath.basename(name)):
            splits.setdefault(shard[1], []).append(name)
    return splits


class _SplitFiles(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str
    data_files: str | list[str | _SplitFiles] | None = None
    data_dir: str = ""
    default: str = ""


class Subsets(NamedTuple):
    """The subsets that a folder's README declares."""

    splits: dict[str, Splits]
    default: str | None = None


def declared_subsets(found: Listing, names: list[str]) -> Subsets:
    """Read the `configs` at the top of a folder's README, and share out `names` among them."""
    if found.pattern or README not in found.names:
        return Subsets({})
    header = _FRONT_MATTER.match(Folder(found.root).read(README) or b"")
    if header is None or b"configs" not in header[1]:
        return Subsets({})
    from ruamel.yaml import YAML, YAMLError

    reader = YAML(typ="base", pure=True)  # Every value stays text, so a subset may be called 2024 or no.
    reader.allow_duplicate_keys = True
    reader.composer.warn_double_anchors = False
    try:
        card = reader.load(header[1])
        configs = msgspec.convert((isinstance(card, dict) and card.get("configs")) or [], list[_Config])
        splits = {config.config_name: _splits_of(config, names) for config in configs}
    except (YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{found.path(README)}: its configs can't be read ({cause}). Fix them.") from None
    defaults = (
        config.config_name
        for config in configs
        if len(configs) == 1 or config.config_name == "default" or config.default.lower() in ("true", "yes")
    )
    return Subsets(splits, next(defaults, None))


def _splits_of(config: _Config, names: list[str]) -> Splits:
    from fsspec.utils import glob_translate

    if config.data_files is None:
        start = posixpath.normpath(config.data_dir) + "/" if config.data_dir.strip("./") else ""
        inner = [name.removeprefix(start) for name in names if name.startswith(start)]
        splits = named_splits(inner) or {"train": inner}
        return {split: [start + name for name in files] for split, files in splits.items()}
    splits = {}
    for entry in _as_list(config.data_files):
        split, paths = ("train", entry) if isinstance(entry, str) else (entry.split, entry.path)
        for path in _as_list(paths):
            pattern = re.compile(glob_translate(posixpath.normpath(posixpath.join(config.data_dir, path))))
            splits.setdefault(split, []).extend(filter(pattern.match, names))
    return splits


def _as_list(value: str | list[T]) -> list[str] | list[T]:
    return [value] if isinstance(value, str) else value
