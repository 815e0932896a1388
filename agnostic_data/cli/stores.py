"""The commands that make, list, remove and check stores."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Exit, Option

from agnostic_data.api.corpus import documents_of
from agnostic_data.cli import options
from agnostic_data.config.shaping import VIEW_KEYS, stream_options
from agnostic_data.errors import DataError, counted, require
from agnostic_data.inspect.as_json import print_json
from agnostic_data.inspect.text import in_units, print_table, visible
from agnostic_data.migrations.cross_checks import cross_check
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import absolute, cache_location, local_cache_location
from agnostic_data.store import cache as caches
from agnostic_data.store import verify as verifying
from agnostic_data.store.cache import InUseError


def prepare(
    source: Annotated[list[str], Argument(help="The data: files, globs, folders, URLs or hf://owner/name.")],
    tokenizer: Annotated[str, Option(help=options.TOKENIZER_HELP)],
    out: Annotated[str | None, Option(help="Also save the store to this folder or URL.")] = None,
    schema: options.Schema = None,
    column: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field to keep beside the tokens. Repeat it for more.")
    ] = None,
    token_column: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A list with a value for each id, to keep. Repeat it for more.")
    ] = None,
    split: Annotated[str | None, Option(help="Which split of the source to read, such as train.")] = None,
    subset: Annotated[str | None, Option(help="Which subset of a Hugging Face data set to read.")] = None,
    revision: Annotated[str | None, Option(help="The branch, tag or commit of a data set on the hub.")] = None,
    storage_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An option for fsspec, such as a token. Repeat it for more.")
    ] = None,
    limit: options.Limit = None,
    filters: options.Filter = None,
    map: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="A function that changes or drops each record.")
    ] = None,
    map_version: Annotated[
        str | None,
        Option(help="A version for --map. While it is the same, cached tokens are used without running the function."),
    ] = None,
    min_length: options.MinLength = None,
    max_length: options.MaxLength = None,
    unique: options.Unique = False,
    shuffle: Annotated[int | None, Option(metavar="SEED", help="Put the documents in a random order.")] = None,
    on_error: Annotated[str | None, Option(help="What to do with a bad record: raise (the default) or skip.")] = None,
    threads: Annotated[
        int | None, Option(min=1, help="How many threads to use. By default, one more than the cores.")
    ] = None,
    dask: Annotated[
        str | None, Option(metavar="ADDRESS", help="Tokenize on the Dask cluster whose scheduler is here.")
    ] = None,
    cache_dir: options.CacheDir = None,
    settings: options.Settings = None,
    as_json: options.AsJson = False,
) -> None:
    """Tokenize data into a store.

    The cache holds the whole corpus, so --min-length, --max-length, --unique and --shuffle need --out.
    """
    started = time.perf_counter()
    given = {
        "source": source,
        "tokenizer": options.tokenizer_setting(tokenizer),
        "columns": column or None,
        "token_columns": token_column or None,
        "split": split,
        "subset": subset,
        "revision": revision,
        "limit": limit,
        "filters": options.filters_setting(filters),
        "map": map,
        "map_version": map_version,
        "shuffle": shuffle,
        "on_error": on_error,
        "threads": threads,
        "cache_dir": cache_dir,
    }
    settings = [*(settings or ()), *options.view_settings(min_length, max_length, unique)]
    settings += [f"storage_options.{option}" for option in storage_option or ()]
    pipeline = options.pipeline_from_options(given, schema, settings)
    if stream_options(pipeline.settings) is not None:
        raise DataError(
            "prepare tokenizes all of a source, and a stream needs no preparing. Take stream out, or look at the "
            "stream with inspect --stream."
        )
    values = {key: pipeline.settings.get(key) for key in ("layout", "batches", "mix", "validation", *VIEW_KEYS)}
    for key in (key for key, value in values.items() if value is not None and value is not False):
        if key not in VIEW_KEYS:
            raise DataError(f"{key} does nothing to a store. Take it out, and set it when you train.")
        if out is None:
            raise DataError(
                f"{key} makes a view, and the cache holds only whole corpora. Pass --out FOLDER to save it."
            )
    with _executor(dask) as executor:
        corpus = pipeline.corpus(pipeline.settings, "train", executor)
    if out is not None:
        corpus.save(out)
    facts = {
        "path": corpus.path if out is None else absolute(out),
        "documents": len(corpus),
        "tokens": corpus.num_tokens,
        "skipped": [record._asdict() for record in corpus.skipped],
        "fingerprint": documents_of(corpus).fingerprint,
        "seconds": round(time.perf_counter() - started, 3),
    }
    if as_json:
        return print_json(facts)
    skipped = f", {counted(len(corpus.skipped), 'record')} skipped" if corpus.skipped else ""
    print(f"{counted(len(corpus), 'document')}, {corpus.num_tokens:,} tokens{skipped}, in {facts['seconds']:.1f} s")
    return print(visible(str(facts["path"])))


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        client = require("distributed", "dask").Client(address)
    except (OSError, ValueError) as error:
        raise DataError(f"{address}: no Dask scheduler answers ({error}). Check the address.") from None
    with client:
        yield client.get_executor(pure=False)  # By default Dask runs calls with equal arguments only once.


def cache(
    action: Annotated[str, Argument(help="What to do: list or remove.")] = "list",
    names: Annotated[list[str] | None, Argument(help="The entries to remove, as the list names them.")] = None,
    everything: Annotated[bool, Option("--all", help="Remove every entry.")] = False,
    cache_dir: options.CacheDir = None,
    as_json: options.AsJson = False,
) -> None:
    """List the cache's stores, or remove some.

    It removes only files that this library wrote, and none that a running program is using.
    """
    folder = Folder(cache_location(cache_dir))
    expected_action = "remove" if names or everything else "list"
    if action != expected_action:
        raise DataError("Write one of: cache list, cache remove NAME..., cache remove --all")
    removed = []
    for name in [entry.name for entry in caches.entries(folder)] if everything else names or []:
        try:
            for path in caches.remove_unused(folder, name):
                print(f"warning: left {visible(path)}, which is not one of ours.", file=sys.stderr)
            removed.append(name)
        except InUseError:
            if not everything:
                raise
            print(f"Kept {name}, which a running program is using.", file=sys.stderr)
    entries = caches.entries(folder)
    if as_json:
        return print_json({"cache": folder.location, "removed": removed, "entries": [one._asdict() for one in entries]})
    if action == "remove":
        return print(f"Removed {len(removed):,} entries from {visible(folder.location)}")
    print(f"{visible(folder.location)}: {in_units(sum(entry.num_bytes for entry in entries))}")
    rows = [(name, status, in_units(size), *rest) for name, status, size, *rest in entries]
    return print_table(("name", "status", "size", "documents", "tokens", "source"), rows) if rows else None


def verify(
    stores: Annotated[
        list[str] | None, Argument(help="The folder or URL of each store. By default, the whole cache.")
    ] = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Check stores for damaged files.

    With no store named, it checks the whole cache, with its plans, exports and local copies.
    """
    cached, local = Folder(cache_location(cache_dir)), Folder(local_cache_location(cache_dir))
    folders = [Folder(absolute(store)) for store in stores or ()]
    findings = (
        verifying.verify_stores(folders, local, cross_check)
        if folders
        else verifying.verify_cache(cached, local, cross_check)
    )
    if not findings:
        raise DataError(f"{cached.location}: this cache has no finished store. Name the store to check.")
    for finding in findings:
        sound = finding.num_files - len(finding.errors)
        print(f"{visible(finding.location)}: {sound:,} of {finding.num_files:,} {finding.noun} are sound")
        for error in finding.errors:
            print(f"error: {visible(error)}", file=sys.stderr)
    raise Exit(1 if any(finding.errors for finding in findings) else 0)
