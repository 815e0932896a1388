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

    Args:
        source: A path, glob, folder, URL or ``hf://owner/name``, or a list of those. Records in memory can't be
            streamed.
        tokenizer: A name on the Hugging Face hub, a folder, a ``tokenizer.json`` or SentencePiece file, or an object
            from transformers, tokenizers, tiktoken or sentencepiece. "bytes" is built in, and makes each byte a token.
            Pass None if the records already hold token ids.
        seed: Decides the order of the slices, and so what each era holds. The default is 0.
        era_bytes: About how many bytes of source a full era has. The default is 1 GiB. So that training starts soon,
            the first era has at most about 16 MiB, and each next one is twice as large until this size is reached.
        max_cache_bytes: How much disk this stream's eras may take. The default is 32 GiB. Eras that are not in use are
            removed to stay within it. It must hold at least two.
        schema: Which fields of a record to use and what they mean, such as ``ad.Text("body")`` or ``ad.Chat()``.
            By default it is detected from the first record.
        columns: Fields to keep beside the tokens, as keys or dotted paths: ``["label", "meta.score"]``. They must hold
            numbers, booleans or strings. Put them in batches with ``extras=``.
        token_columns: For records of ids, fields that hold a number, or a row of k numbers, for each id. They keep a
            Parquet or Arrow file's type, and other fractions are float32. Put them in batches with ``extras=``.
        split: Which split to read, such as "train". By default the source must have only one.
        subset: Which subset to read, of a hub repository or of a folder whose README declares subsets.
        revision: The branch, tag or commit of a source on the hub. By default it is the one in the URL, as in
            ``hf://owner/name@v1``, or else the main branch. The stream stays at the commit that it first lists.
        storage_options: Options for fsspec, such as the keys and endpoint of an object store. They are sent to the
            workers, but never saved.
        limit: Must be None, since a stream does not read its source from the start. Use `tokenize` for a limit.
        filters: Keep only the records that meet all these conditions, in pyarrow's notation: ``[("score", ">=", 3)]``.
            With a list of such lists, a record is kept if it meets any one list. By default all are kept.
        map: A function that takes a record and returns a record, a list of records, or None to drop it. It runs after
            `filters`, and must return the same each time. A list of functions is applied in order. Without
            `map_version` it runs again over each cached era, so editing it never leaves stale tokens.
        map_version: A label for the current version of `map`. With one, a cached era is used without calling `map` on
            it, so you must change the label whenever you change what the function returns.
        cache_dir: The local folder to keep eras in. By default it is ``$AGNOSTIC_DATA_CACHE``, or else
            ``agnostic-data`` in ``$XDG_CACHE_HOME`` or ``~/.cache``.
        on_error: What to do with a record that can't be used. "raise", the default, stops at the first step that needs
            its era. "skip" leaves it out, and lists it in `Stream.skipped`.
        max_unknown: The largest share of tokens that may be the tokenizer's unknown token, in the whole source and in
            any long stretch of it. The default is 0.1.
        executor: A `concurrent.futures.Executor` to do the work on. A copy of the stream that is sent to another
            process uses threads instead. By default the work is done on this machine. With "processes", worker
            processes on this machine do all of it, however small the source.
        threads: How many threads to use when there is no executor, in all processes together. The default is the number
            of cores plus one. A large source is shared among worker processes; with 1, none is started.
        format: The files' format: "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tfrecord" or
            "array_record". By default each file's is detected from its content and its name.
        encoding: The files' text encoding, such as "cp1252". By default it is UTF-8, or what a byte-order mark says.
        delimiter: The character between the cells of a CSV or TSV file. By default it is detected.
        header: Whether the first row of a CSV or TSV file names its columns. By default it is detected.
        quotes: Whether quote marks in a CSV or TSV file enclose cells (True) or are part of the text (False).
            By default it is detected.
        max_record_bytes: A record that is larger than this counts as a bad record. The default is 64 MiB.
        trust_remote_code: Whether to run the Python code that some tokenizers come with. The default is False.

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
