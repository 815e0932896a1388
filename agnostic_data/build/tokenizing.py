"""From a source to a store, by way of the cache."""

import tempfile
from collections.abc import Callable
from typing import Any

from agnostic_data.build.map_build import build_for
from agnostic_data.build.opening import READERS
from agnostic_data.build.request import Request
from agnostic_data.build.running import bad_record
from agnostic_data.build.source import ScannedSource, scan_source
from agnostic_data.build.workers import Workers
from agnostic_data.sources.finding import find_files
from agnostic_data.sources.scanning import Scanner
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Location, cache_location, cache_locations, local_cache_location
from agnostic_data.store.origins import IN_MEMORY
from agnostic_data.store.reader import Store
from agnostic_data.tokenizers.loading import load_tokenizer

# A cache hit writes nothing, unless it had to hash this many bytes of source. Then it saves the hashes for next time.
_WORTH_REMEMBERING = 256 << 20


def build_store(
    source: Any,
    tokenizer: Any,
    request: Request,
    workers: Workers,
    *,
    split: str | None,
    subset: str | None,
    revision: str | None,
    storage_options: dict[str, Any] | None,
    limit: int | None,
    cache_dir: Location | None,
    trust_remote_code: bool,
    recut_for: Callable[[Folder, ScannedSource], Callable[[Store], Store] | None],
) -> Store:
    """Find a source's store in the cache, or build it there. `recut_for` gives the store its `recut`."""
    cache = Folder(cache_location(cache_dir))
    scanner = Scanner(cache)
    with tempfile.TemporaryDirectory() as scratch:
        files = find_files(
            source,
            split,
            subset,
            limit,
            request.options,
            Folder(scratch),
            cache_locations(cache_dir),
            revision=revision,
            storage_options=storage_options,
            download=True,
        )
        loaded = None if tokenizer is None else load_tokenizer(tokenizer, trust_remote_code)
        map_groups = map if files[0].label == IN_MEMORY else workers.map
        scanned = scan_source(files, request, loaded, scanner, map_groups=map_groups, cache=cache)
        build = build_for(cache, scanned, loaded, workers)
        manifest = build.cached()
        if manifest is None or scanner.bytes_hashed > _WORTH_REMEMBERING:
            scanner.remember()
        manifest = manifest or build.run(workers, request.skipping)
    moved = None if manifest.sources == build.paths_hash else scanned.files
    recut = None if request.mapper else recut_for(cache, scanned)
    local_cache = Folder(local_cache_location(cache_dir))
    store = Store(build.folder, manifest, local_cache, READERS, moved_files=moved, recut=recut, tokenizer=loaded)
    if manifest.num_notices and not request.skipping:
        for skipped in store.skipped():  # The store was built with on_error="skip".
            raise bad_record(*skipped)
    return store
