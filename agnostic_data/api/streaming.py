"""`stream`: from a source to a stream, by listing its files and reading its first records."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

from agnostic_data.api.stream import Stream
from agnostic_data.build.request import check_request
from agnostic_data.build.source import check_start, no_documents, settle_source
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError, a_type, advise, check_int
from agnostic_data.schemas.schema import Schema
from agnostic_data.sources import hub
from agnostic_data.sources.file_formats import is_stray
from agnostic_data.sources.types import MAX_RECORD_BYTES, ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Location, local_cache_location
from agnostic_data.store.reader import MAX_CACHE_BYTES
from agnostic_data.streaming.era_cache import EraCache
from agnostic_data.streaming.eras import Eras
from agnostic_data.streaming.listing import list_source
from agnostic_data.tokenizers.loading import load_tokenizer


def stream(
    source: Any,
    tokenizer: Any,
    *,
    seed: int = 0,
    era_bytes: int = 1 << 30,
    max_cache_bytes: int = MAX_CACHE_BYTES,
    schema: Schema | None = None,
    columns: Sequence[str] | None = None,
    token_columns: Sequence[str] | None = None,
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    storage_options: dict[str, Any] | None = None,
    limit: None = None,
    filters: Sequence[Any] | None = None,
    map: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None,
    map_version: str | int | float | None = None,
    cache_dir: Location | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_unknown: float = 0.1,
    executor: Executor | Literal["processes"] | None = None,
    threads: int | None = None,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    quotes: bool | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    trust_remote_code: bool = False,
) -> Stream:
    """Return a `Stream`, which tokenizes a source a little at a time while you train on it.

    Use it in place of `tokenize` when the source is too large to wait for or to keep on disk, and pass the result to
    `blocks`, `pack` or `pad`. This call only lists the files and reads the first records. Files are cut into slices,
    which are put in a random order and grouped into *eras*. Each era is tokenized in the background while the one
    before it is in use. Rows are shuffled only within an era.

    The arguments that are not listed here are as for `tokenize`.

    Args:
        source: A path, glob, folder, URL or ``hf://owner/name``, or a list of those. Records in memory can't be
            streamed. A source on the hub stays at the commit that it has now.
        seed: Decides the order of the slices, and so what each era holds. The seed of `Batches` orders an era's rows.
        era_bytes: About how many bytes of source a full era has, as they lie on disk. The default is 1 GiB. So that
            training starts soon, the first era has at most about 16 MiB, and each next one is twice as large.
        max_cache_bytes: How much disk this stream's eras may take. The default is 32 GiB. Eras that are not in use are
            removed to stay within it. It must hold at least two, and never changes the batches.
        limit: Must be None, since a stream does not read its source from the start.
        map: As for `tokenize`, but it must return the same each time, since an era may be built again.
        cache_dir: The local folder to keep eras in, with the same default as for `tokenize`.
        on_error: "raise" stops at the first step that needs a bad record's era. "skip" lists it in `Stream.skipped`.
        executor: As for `tokenize`, but a copy of the stream that is sent to another process uses threads instead.

    >>> import pathlib, tempfile
    >>> import agnostic_data as ad
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "play.txt").write_text("to be or not to be")
    ...     plays = ad.stream(folder, "bytes")
    ...     batch = ad.Batches(ad.pack(plays, 16), batch_size=2)[0]
    >>> batch["input_ids"].shape
    (2, 16)
    """
    seed, era_bytes = check_int("seed", seed, 0), check_int("era_bytes", era_bytes, maximum=1 << 60)
    max_cache_bytes = check_int("max_cache_bytes", max_cache_bytes)
    if limit is not None:
        raise DataError(
            "A stream reads from all over its source, so it has no first records. "
            f"{advise('For limit=, use ad.tokenize', elsewhere='Take out either limit or stream')}."
        )
    options = ReadOptions(format, encoding, delimiter, header, quotes, max_record_bytes)
    request = check_request(
        schema, options, limit, filters, columns, map, map_version, on_error, max_unknown, token_columns
    )
    workers = Workers(executor, threads)
    cache = Folder(local_cache_location(cache_dir))
    files = request.find(_locations(source), cache, cache_dir, split, subset, revision, storage_options, download=False)
    listed = list_source(files)
    loaded = None if tokenizer is None else load_tokenizer(tokenizer, trust_remote_code)
    if not (data_files := list(itertools.dropwhile(is_stray, files))):
        raise no_documents(files)
    settled = settle_source(data_files, request, loaded)
    check_start(settled, loaded)
    eras = Eras(listed, settled, loaded, workers, seed=seed, era_bytes=era_bytes)
    return Stream(EraCache(eras, cache, max_cache_bytes))


def _locations(source: Any) -> Any:
    """The source, if it names files. Records in memory can't be listed, or read again on another machine."""
    if isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, Iterable) and not isinstance(source, Mapping) and not hasattr(source, "read"):
        items = hub.iterate(source)
        first = list(itertools.islice(items, 1))
        if all(isinstance(item, str | os.PathLike) for item in first):
            return [*first, *items]
    raise DataError(
        f"The source is {a_type(source)} that names no files, and a stream must list its files. "
        "Pass a path, glob, folder, URL or hf://owner/name, or use ad.tokenize."
    )
