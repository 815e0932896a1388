"""`tokenize`: from a source to a corpus, by way of the cache."""

import builtins
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

from agnostic_data.api.corpus import Corpus
from agnostic_data.build.map_build import build_for
from agnostic_data.build.request import check_request
from agnostic_data.build.running import bad_record
from agnostic_data.build.source import scan_source
from agnostic_data.build.workers import Workers
from agnostic_data.migrations.first_release import first_release_builder
from agnostic_data.schemas.schema import Schema
from agnostic_data.sources.finding import find_files
from agnostic_data.sources.in_memory import IN_MEMORY
from agnostic_data.sources.scanning import Scanner
from agnostic_data.sources.types import MAX_RECORD_BYTES, ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Location, cache_location, cache_locations, local_cache_location
from agnostic_data.store.reader import Store
from agnostic_data.tokenizers.loading import load_tokenizer

# A cache hit writes nothing, unless it had to hash this many bytes of source. Then it saves the hashes for next time.
_WORTH_REMEMBERING = 256 << 20


def tokenize(
    source: Any,
    tokenizer: Any,
    *,
    schema: Schema | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    storage_options: dict[str, Any] | None = None,
    limit: int | None = None,
    filters: Sequence[Any] | None = None,
    map: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None,
    map_version: str | int | float | None = None,
    cache_dir: Location | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_unknown: float = 0.1,
    executor: Executor | None = None,
    threads: int | None = None,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    quotes: bool | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    trust_remote_code: bool = False,
) -> Corpus:
    """Tokenize a source, keep the tokens on disk, and return them as a `Corpus`.

    A later call finds them in the cache. If the files' content, the tokenizer or any argument that affects the tokens
    has changed, they are made again. No BOS or EOS is added to text here: `blocks`, `pack` and `pad` do that.

    Args:
        source: A path, glob, folder, URL or ``hf://owner/name``, or a list of those. It can also be a
            `datasets.Dataset`, or any iterable of dicts. A string is always a location, never text to tokenize.
        tokenizer: A name on the Hugging Face hub, a folder, a ``tokenizer.json`` or SentencePiece file, or an object
            from transformers, tokenizers, tiktoken or sentencepiece. "bytes" is built in, and makes each byte a token.
            Pass None if the records already hold token ids.
        schema: Which fields of a record to use and what they mean, such as ``ad.Text("body")`` or ``ad.Chat()``.
            By default it is detected from the first record.
        columns: Fields to keep beside the tokens, as keys or dotted paths: ``["label", "meta.score"]``. They must hold
            numbers, booleans or strings. Read them with `Corpus.column`, or put them in batches with ``extras=``.
        split: Which split to read, such as "train". By default the source must have only one.
        subset: Which subset to read, of a hub repository or of a folder whose README declares subsets.
        revision: The branch, tag or commit of a source on the hub. By default it is the one in the URL, as in
            ``hf://owner/name@v1``, or else the main branch.
        storage_options: Options for fsspec, such as the keys and endpoint of an object store. They are sent to the
            workers, but never saved.
        limit: Read only the first this many records, counted before `filters` and `map`. By default all are read.
        filters: Keep only the records that meet all these conditions, in pyarrow's notation: ``[("score", ">=", 3)]``.
            With a list of such lists, a record is kept if it meets any one list. By default all are kept.
        map: A function that takes a record and returns a record, a list of records, or None to drop it. It runs after
            `filters`. A list of functions is applied in order. Without `map_version` it runs on every call, and cached
            tokens are used only if it returns the same as before, so editing it never leaves stale tokens.
        map_version: A label for the current version of `map`. With one, a cached result is used without calling `map`,
            so you must change the label whenever you change what the function returns.
        cache_dir: The folder or URL of the cache. By default it is ``$AGNOSTIC_DATA_CACHE``, or else ``agnostic-data``
            in ``$XDG_CACHE_HOME`` or ``~/.cache``.
        on_error: What to do with a record that can't be used. "raise", the default, stops and names its file and line.
            "skip" leaves it out, and lists it in `Corpus.skipped`.
        max_unknown: The largest share of tokens that may be the tokenizer's unknown token, in the whole source and in
            any long stretch of it. The default is 0.1.
        executor: A `concurrent.futures.Executor` to do the work on, such as Dask's. Its workers must be able to reach
            the source and the cache. By default the work is done on this machine.
        threads: How many threads to use when there is no executor. The default is the number of cores plus one, up to
            8. A large source of chats also uses a process for each core, but no more processes than `threads`.
        format: The files' format: "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tfrecord" or
            "array_record". By default each file's is detected from its content and its name.
        encoding: The files' text encoding, such as "cp1252". By default it is UTF-8, or what a byte-order mark says.
        delimiter: The character between the cells of a CSV or TSV file. By default it is detected.
        header: Whether the first row of a CSV or TSV file names its columns. By default it is detected.
        quotes: Whether quote marks in a CSV or TSV file enclose cells (True) or are part of the text (False).
            By default it is detected.
        max_record_bytes: A record that is larger than this counts as a bad record. The default is 64 MiB.
        trust_remote_code: Whether to run the Python code that some tokenizers come with. The default is False.

    >>> import agnostic_data as ad
    >>> corpus = ad.tokenize([{"text": "hi"}, {"text": "there"}], "bytes")
    >>> corpus.lengths.tolist(), corpus.decode(corpus[1])
    ([2, 5], 'there')
    """
    options = ReadOptions(format, encoding, delimiter, header, quotes, max_record_bytes)
    request = check_request(schema, options, limit, filters, columns, map, map_version, on_error, max_unknown)
    workers, cache = Workers(executor, threads), Folder(cache_location(cache_dir))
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
        map_groups = builtins.map if files[0].label == IN_MEMORY else workers.map
        scanned = scan_source(files, request, loaded, scanner, map_groups=map_groups, cache=cache)
        build = build_for(cache, scanned, loaded, workers)
        manifest = build.cached()
        if manifest is None or scanner.bytes_hashed > _WORTH_REMEMBERING:
            scanner.remember()
        manifest = manifest or build.run(workers, request.skipping)
    moved = None if manifest.sources == build.paths_hash else scanned.files
    recut = None if request.mapper else first_release_builder(cache, scanned, encoding, request.skipping)
    store = Store(build.folder, manifest, Folder(local_cache_location(cache_dir)), moved_files=moved, recut=recut)
    store.live_tokenizer = loaded
    if manifest.num_remarks and store.origins and not request.skipping:
        for skipped in store.origins.passed_over(records=True):  # The store was built with on_error="skip".
            raise bad_record(*skipped)
    return Corpus(store)
