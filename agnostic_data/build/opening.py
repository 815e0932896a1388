"""Open tokens that are already on a disk or at a URL, and hand the core the means to make sense of them."""

import os
from typing import Any

from agnostic_data.corpus.token_files import Foreign
from agnostic_data.errors import DataError
from agnostic_data.sources.patterns import list_files, local_matches
from agnostic_data.sources.rereading import RecordReader, lines_before
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import inside, is_remote
from agnostic_data.store.documents import Documents
from agnostic_data.store.manifest import MANIFEST, Manifest, read_manifest
from agnostic_data.store.origins import Readers
from agnostic_data.tokenizers.loading import from_definition, load_tokenizer


class _Readers:
    tokenizer = staticmethod(from_definition)
    records = RecordReader
    lines_before = staticmethod(lines_before)


READERS: Readers = _Readers()


def find_stores(locations: list[str]) -> list[tuple[Folder, Manifest]]:
    """The stores that some paths, URLs or globs name. If one of them names a store, all must."""
    found = {location: _stores_at(location) for location in locations}
    stores = [store for location in locations for store in found[location]]
    if stores and (others := [location for location in locations if not found[location]]):
        _find_token_files(others)  # If a path does not exist at all, this raises the better error.
        raise _not_a_store(others[0])
    return stores


def open_token_files(
    locations: list[str],
    tokenizer: Any,
    dtype: str | None,
    separator: int | None,
    special: dict[str, int | None],
    cache: Folder,
) -> Documents:
    """Map other tools' token files. The arguments are those of `open_corpus`."""
    paths = _find_token_files(locations)
    loaded = None if tokenizer is None else load_tokenizer(tokenizer)
    known = (loaded.definition, loaded.vocabulary, from_definition) if loaded else None
    return Foreign(paths, dtype, separator, special, cache, known)


def _find_token_files(locations: list[str]) -> list[str]:
    """The token files that some paths, globs or Megatron prefixes name. An `.idx` stands for its `.bin`."""
    paths: list[str] = []
    for location in locations:
        if is_remote(location):
            raise DataError(f"{location}: there is no {MANIFEST} here. Other token files must be on a local disk.")
        if os.path.isdir(location):
            raise DataError(
                f"{location}: this folder has no {MANIFEST}, so it is no finished store. "
                "For other token files, pass their path or a glob."
            )
        exact = [path for path in (location, f"{location}.idx") if os.path.isfile(path)]
        matches = exact[:1] or local_matches(location)
        if not matches:
            raise DataError(f"{location}: no such store or token file. Check the path.")
        paths += dict.fromkeys(f"{path[:-4]}.bin" if path.endswith(".idx") else path for path in matches)
    if not paths:
        raise DataError("The list of token files is empty. Pass at least one.")
    return paths


def _stores_at(location: str) -> list[tuple[Folder, Manifest]]:
    """The store at a location, or those that a pattern matches, in the order of their names."""
    if manifest := read_manifest(Folder(location)):
        return [(Folder(location), manifest)]
    if is_remote(location) and "*" in location:
        # An object store has no folders, so we work them out from the names of the files.
        files = list_files(inside(location, "*"))
        matches = [files.path(name) for name in sorted({name.rpartition("/")[0] for name in files.names})]
    else:
        matches = [] if is_remote(location) or os.path.exists(location) else local_matches(location)
    manifests = {match: read_manifest(Folder(match)) for match in matches if is_remote(match) or os.path.isdir(match)}
    stores = [(Folder(match), manifest) for match, manifest in manifests.items() if manifest]
    if stores and len(stores) < len(matches):
        raise _not_a_store(next(match for match in matches if not manifests.get(match)))
    return stores


def _not_a_store(location: str) -> DataError:
    return DataError(
        f"{location}: this is no finished store, as it has no {MANIFEST}, but the other paths are stores. "
        "Leave it out. If it is a token file, open it by itself, and join the corpora with ad.concat."
    )
