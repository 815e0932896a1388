"""A manifest of the first release has no checksum, so compare what it says with the rest of its store.

Such a store has no sums either. Its small files are hashed as they are opened, `verify` hashes the rest, and `save`
writes a copy that has every check. If it is a saved view it lacks `inherited`, so it splits by its records' numbers and
shuffles locally by its own parts.
"""

import contextlib
from typing import Any

import msgspec

from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.storage.checked import recall, seal
from agnostic_data.storage.failures import damaged
from agnostic_data.storage.folder import Folder
from agnostic_data.store.manifest import MANIFEST, Manifest
from agnostic_data.store.origins import Origins
from agnostic_data.tokenizers.loading import from_definition


def cross_check(store: Folder, manifest: Manifest, cache: Folder | None = None) -> None:
    """Refuse a manifest that contradicts its store. Loading a tokenizer is slow, so `cache` remembers a pass."""
    if manifest.checksum:
        return
    memo = f"{digest(manifest)}.json"
    if cache and recall(cache.child("scans"), memo, dict):
        return
    if fault := _contradiction(store, manifest):
        raise damaged(store.path(MANIFEST), fault)
    if cache:
        with contextlib.suppress(DataError):  # A memo only saves time.
            cache.child("scans").write(memo, seal({"store": store.location}))


def _contradiction(store: Folder, manifest: Manifest) -> str | None:
    if key := _garbled_key(msgspec.json.decode(store.read(MANIFEST) or b"{}"), msgspec.to_builtins(manifest)):
        return f"has the unknown key {key!r} in place of one that it should have"
    if manifest.sources:  # Otherwise it is a saved view, whose fingerprint and parts are its own.
        if manifest.fingerprint != digest([part.fingerprint for part in manifest.parts], manifest.corpus_type):
            return "has a fingerprint that does not fit its parts and traits"
        if manifest.origins:
            origins = msgspec.json.decode(store.read_whole(manifest.origins), type=Origins)
            if {part.first_record for part in manifest.parts} - {origin.first_record for origin in origins.slices}:
                return "gives a first_record that the origins file does not have"
    with contextlib.suppress(ModuleNotFoundError):  # A store serves batches without its tokenizer's library.
        own = from_definition(manifest.tokenizer.read(store)).vocabulary if manifest.tokenizer else manifest.vocabulary
        if own != manifest.vocabulary:
            return f"gives {manifest.vocabulary}, but the store's tokenizer has {own}"
    return None


def _garbled_key(written: Any, understood: Any) -> str | None:
    """An unknown key in an object that lacks a known one, which then took its default."""
    if isinstance(written, list):
        return next(filter(None, map(_garbled_key, written, understood)), None)
    if not isinstance(written, dict):
        return None
    if (unknown := written.keys() - understood.keys()) and understood.keys() - written.keys():
        return min(unknown)
    shared = written.keys() & understood.keys()
    return next(filter(None, (_garbled_key(written[key], understood[key]) for key in shared)), None)
