"""Open tokens that are already on a disk or at a URL."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from agnostic_data.api.corpus import Corpus
from agnostic_data.corpus.concat import concat
from agnostic_data.corpus.token_files import Foreign, find_token_files
from agnostic_data.errors import DataError, check_int
from agnostic_data.migrations.cross_checks import cross_check
from agnostic_data.storage.credentials import use_options
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Location, absolute, check_location, inside, is_remote, local_cache_location
from agnostic_data.storage.patterns import list_files, local_matches
from agnostic_data.store.manifest import MANIFEST, Manifest, read_manifest
from agnostic_data.store.reader import MAX_CACHE_BYTES, Store
from agnostic_data.tokenizers.loading import load_tokenizer


def open_corpus(
    path: Location | Sequence[Location],
    *,
    tokenizer: Any = None,
    dtype: str | None = None,
    separator: int | None = None,
    bos: int | None = None,
    eos: int | None = None,
    pad: int | None = None,
    cache_dir: Location | None = None,
    max_cache_bytes: int = MAX_CACHE_BYTES,
    storage_options: dict[str, Any] | None = None,
) -> Corpus:
    """Open stores, on disk or at URLs, or map Megatron, llm.c, `.npy` or raw token files in place.

    Args:
        path: A store's folder or URL, a token file, a glob, or a list of those. Stores are joined as by `concat`.
        tokenizer: The tokenizer that made other tools' files, as `tokenize` takes it. With it they can be decoded,
            and their ids are checked.
        dtype: The type of the ids in a raw file, such as "uint16".
        separator: An id at which to cut a file that has no index. Without it, such a file is one document.
        bos: The id that layouts put before each document of other tools' files. By default they add none.
        eos: The id that layouts put after each document of other tools' files. By default they add none.
        pad: The id that layouts pad with, for other tools' files.
        cache_dir: Where large plans and copies of a remote store's parts are kept.
        max_cache_bytes: The most bytes that the copies of remote parts may take up.
        storage_options: What fsspec needs to reach the stores, such as keys. Workers get them too, and they are
            never saved.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Corpus.from_tokens([[1, 2], [3]]).save(folder)
    ...     open_corpus(folder).lengths.tolist()
    [2, 1]
    """
    check_int("max_cache_bytes", max_cache_bytes)
    cache = Folder(local_cache_location(cache_dir))
    given = path if isinstance(path, Iterable) and not isinstance(path, str | bytes) else [path]
    locations = [absolute(check_location("path", one)) for one in given]
    use_options(locations, storage_options)
    found = {location: _stores_at(location) for location in locations}
    stores = [store for location in locations for store in found[location]]
    if not stores:
        paths = find_token_files(locations)
        loaded = None if tokenizer is None else load_tokenizer(tokenizer)
        known = (loaded.definition, loaded.vocabulary) if loaded else None
        return Corpus(Foreign(paths, dtype, separator, {"bos": bos, "eos": eos, "pad": pad}, cache, known))
    if others := [location for location in locations if not found[location]]:
        find_token_files(others)  # If a path does not exist at all, this raises the better error.
        raise _not_a_store(others[0])
    if any(value is not None for value in (tokenizer, dtype, separator, bos, eos, pad)):
        raise DataError(
            f"{stores[0][0].location}: a store knows its own type and special ids, and its tokenizer. "
            "Leave those arguments out."
        )
    for folder, manifest in stores:
        cross_check(folder, manifest, cache)
    return concat(Corpus(Store(folder, manifest, cache, max_cache_bytes)) for folder, manifest in stores)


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
