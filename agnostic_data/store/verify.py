"""Read every file of some stores, or of a whole cache, and report those that are damaged."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from agnostic_data.errors import DataError
from agnostic_data.storage.checked import BrokenSealError, unseal
from agnostic_data.storage.folder import Blob, Folder, Summer, hash_file, read_chunks, sums_name
from agnostic_data.storage.mirror import COPY_NAME
from agnostic_data.store.cache import DERIVED_FOLDERS, STREAM_NAME, EraFolder, SavedPlan, entries
from agnostic_data.store.manifest import MANIFEST, Manifest, read_manifest

_SEALED_NAME = re.compile(r"[0-9a-f]{32}\.json")
Check = Callable[[Folder, Manifest], None]  # Refuses a manifest that is wrong in a way that no checksum shows.


class Finding(NamedTuple):
    """How many of a folder's files were checked, and a message for each one that is damaged."""

    location: str
    noun: str  # What those files are called.
    num_files: int
    errors: list[str]


def verify_stores(stores: list[Folder], cache: Folder, check: Check) -> list[Finding]:
    """Check these stores or streams, and the plans, exports and local copies that `cache` has of them."""
    streams = [store for store in stores if STREAM_NAME.fullmatch(store.location.rpartition("/")[2]) and store.names()]
    stores = [store for store in stores if store not in streams]
    manifests = [_manifest_of(store, check) for store in stores]
    findings = [finding for pair in zip(stores, manifests, strict=True) for finding in _verify_store(*pair)]
    findings += [finding for stream in streams for finding in _verify_stream(EraFolder(stream), check)]
    hashes = {blob.hash for manifest in manifests for blob in manifest.blobs()}
    fingerprints = {manifest.fingerprint for manifest in manifests}
    copies = cache.child("copies")
    findings += _derived(copies, _copies(copies, hashes.intersection(copies.names())))
    for folder in (cache.child("plans"), cache.child("exports")):
        findings += _derived(folder, _plans(folder, fingerprints))
    return findings


def verify_cache(cache: Folder, local_cache: Folder, check: Check) -> list[Finding]:
    """Check all that is in a cache. Its plans and copies are in `local_cache`, which differs if it is remote."""
    findings = []
    for entry in entries(cache):
        folder = cache.child(entry.name)
        if entry.is_meant_to_be_whole:
            findings += _verify_cached_store(folder, check)
        elif entry.status == "unfinished":
            findings += _derived(folder, _sealed(folder))
    for name in filter(STREAM_NAME.fullmatch, local_cache.names()):
        findings += _verify_stream(EraFolder(local_cache.child(name)), check)
    for folder in dict.fromkeys(root.child(name) for root in (cache, local_cache) for name in DERIVED_FOLDERS):
        findings += _derived(folder, _sealed(folder) | _copies(folder, folder.names()) | _plans(folder))
    return findings


def _verify_cached_store(store: Folder, check: Check) -> list[Finding]:
    try:
        return _verify_store(store, _manifest_of(store, check))
    except DataError as error:
        return [Finding(store.location, "manifests", 1, [str(error)])]


def _verify_stream(eras: EraFolder, check: Check) -> list[Finding]:
    findings = _derived(eras.facts, _sealed(eras.facts))
    for place in eras.places():
        with eras.use_lock(place) as lock:  # So that a running job does not evict the era while it is being read.
            if lock.take(shared=True):
                era, plans = eras.era(place), eras.plans(place)
                findings += _verify_cached_store(era, check) if eras.is_finished(place) else _derived(era, _sealed(era))
                findings += _derived(plans, _plans(plans))
    return findings


def _manifest_of(store: Folder, check: Check) -> Manifest:
    if (manifest := read_manifest(store)) is None:
        raise DataError(f"{store.location}: there is no {MANIFEST} here, so it is no finished store. Check the path.")
    check(store, manifest)
    return manifest


def _verify_store(store: Folder, manifest: Manifest) -> list[Finding]:
    sound = {blob: store.holds(blob) for blob in dict.fromkeys(manifest.blobs())}
    errors = [
        f"{store.path(blob.name)}: this file is missing, cut or altered. "
        "Restore it from a copy, or delete it and tokenize the source again."
        for blob in sound
        if not sound[blob]
    ]
    # A remote store's sums are never read: the local copies get their own.
    sums = {} if store.remote else _sums(store, filter(sound.get, sound))
    return [Finding(store.location, "files", len(sound), errors), *_derived(store, _sealed(store) | sums)]


def _derived(folder: Folder, sound: dict[str, bool]) -> list[Finding]:
    """The finding, if any, for files that can be made again. The functions below say which of those are `sound`."""
    fault = "this file is cut or altered. Delete it, and it is made again when it is needed."
    errors = [f"{folder.path(name)}: {fault}" for name in sound if not sound[name]]
    return [Finding(folder.location, "derived files", len(sound), errors)] if sound else []


def _sealed(folder: Folder) -> dict[str, bool]:
    sound = {}
    for name in filter(_SEALED_NAME.fullmatch, folder.names()):
        try:
            unseal(folder.read(name) or b"")
            sound[name] = True
        except BrokenSealError:
            sound[name] = False
    return sound


def _copies(folder: Folder, names: Iterable[str]) -> dict[str, bool]:
    sound: dict[str, bool] = {}
    for name in filter(COPY_NAME.fullmatch, names):
        with contextlib.suppress(FileNotFoundError):  # A running job has just made room by removing it.
            sound[name] = hash_file(folder.path(name)) == name
            sound |= _sums(folder, [Blob(name, 0, name)] if sound[name] else [])
    return sound


def _plans(folder: Folder, fingerprints: set[str] | None = None) -> dict[str, bool]:
    """Check the plans or exports of the stores with these fingerprints, or of all."""
    sound: dict[str, bool] = {}
    for name in filter(_SEALED_NAME.fullmatch, folder.names()):
        try:
            saved = msgspec.json.decode(unseal(folder.read(name) or b"")[0], type=SavedPlan)
        except BrokenSealError:  # There is no telling whose it was.
            sound[name] = False
            continue
        except msgspec.ValidationError:  # It is no plan.
            continue
        if fingerprints is None or saved.corpus in fingerprints:
            blobs = [blob for blob in saved.arrays.values() if folder.size(blob.name) is not None]
            sound |= {name: True} | {blob.name: folder.holds(blob) for blob in blobs}
            sound |= _sums(folder, [blob for blob in blobs if sound[blob.name]])
    return sound


def _sums(folder: Folder, blobs: Iterable[Blob]) -> dict[str, bool]:
    """Check the sums of these files, which are sound themselves."""
    sound = {}
    for blob in blobs:
        if (stored := folder.read(sums_name(blob.hash))) is not None:
            summer = Summer()
            for chunk in read_chunks(folder.path(blob.name)):
                summer.update(chunk)
            sound[sums_name(blob.hash)] = stored == summer.sums()
    return sound
