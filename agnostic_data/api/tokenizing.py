"""The functions that make a corpus: `tokenize`, `open_corpus` and `concat`."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

from agnostic_data.api.corpus import Corpus, documents_of
from agnostic_data.api.stream import Stream
from agnostic_data.corpus.concat import join
from agnostic_data.errors import DataError, a_type, check_int
from agnostic_data.order.source import needs_whole_corpus
from agnostic_data.schemas.schema import Schema
from agnostic_data.sources.types import MAX_RECORD_BYTES, ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Location, absolute, cache_location, check_location, local_cache_location
from agnostic_data.storage.urls import use_options
from agnostic_data.store.reader import MAX_CACHE_BYTES, Store

# A cache hit writes nothing, unless it had to hash this many bytes of source. Then it saves the hashes for next time.
_WORTH_REMEMBERING = 256 << 20


def tokenize(
    source: Any,
    tokenizer: Any,
    *,
    schema: Schema | None = None,
    columns: Sequence[str] | None = None,
    token_columns: Sequence[str] | None = None,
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
    executor: Executor | Literal["processes"] | None = None,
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
        token_columns: For records of ids, fields that hold a number, or a row of k numbers, for each id. They keep a
            Parquet or Arrow file's type, and other fractions are float32. Put them in batches with ``extras=``.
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
            tokens are used only if it returns the same as before, so editing it never leaves stale tokens. That
            check runs on a copy of the function, so with one that can't be pickled every call tokenizes again.
        map_version: A label for the current version of `map`. With one, a cached result is used without calling `map`,
            so you must change the label whenever you change what the function returns.
        cache_dir: The folder or URL of the cache. By default it is ``$AGNOSTIC_DATA_CACHE``, or else ``agnostic-data``
            in ``$XDG_CACHE_HOME`` or ``~/.cache``.
        on_error: What to do with a record that can't be used. "raise", the default, stops and names its file and line.
            "skip" leaves it out, and lists it in `Corpus.skipped`.
        max_unknown: The largest share of tokens that may be the tokenizer's unknown token, in the whole source and in
            any long stretch of it. The default is 0.1.
        executor: A `concurrent.futures.Executor` to do the work on, such as Dask's. Its workers must be able to reach
            the source and the cache. By default the work is done on this machine. With "processes", worker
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

    >>> import agnostic_data as ad
    >>> corpus = ad.tokenize([{"text": "hi"}, {"text": "there"}], "bytes")
    >>> corpus.lengths.tolist(), corpus.decode(corpus[1])
    ([2, 5], 'there')
    """
    from agnostic_data.build.build import cached_store  # Ingest is slow to import, and serving needs none of it.
    from agnostic_data.build.opening import READERS
    from agnostic_data.build.recipe import bad_record
    from agnostic_data.build.request import check_request
    from agnostic_data.build.source import scan_source
    from agnostic_data.build.workers import Workers
    from agnostic_data.migrations.first_release import first_release_builder
    from agnostic_data.sources.scanning import Scanner
    from agnostic_data.tokenizers.loading import load_tokenizer

    options = ReadOptions(format, encoding, delimiter, header, quotes, max_record_bytes)
    request = check_request(
        schema, options, limit, filters, columns, map, map_version, on_error, max_unknown, token_columns
    )
    workers, cache = Workers(executor, threads), Folder(cache_location(cache_dir))
    scanner = Scanner(cache)
    with tempfile.TemporaryDirectory() as scratch:
        files = request.find(source, Folder(scratch), cache_dir, split, subset, revision, storage_options)
        loaded = None if tokenizer is None else load_tokenizer(tokenizer, trust_remote_code)
        scanned = scan_source(files, request, loaded, scanner, workers, cache)
        if scanner.bytes_hashed > _WORTH_REMEMBERING:
            scanner.remember()
        folder, manifest = cached_store(cache, scanned, loaded, workers, on_miss=scanner.remember)
    moved = None if manifest.sources == scanned.paths_hash else scanned.files
    recut = first_release_builder(cache, scanned, encoding)
    local_cache = Folder(local_cache_location(cache_dir))
    store = Store(folder, manifest, local_cache, READERS, moved_files=moved, recut=recut, tokenizer=loaded)
    if manifest.num_notices and not request.skipping:
        for skipped in store.skipped():  # The store was built with on_error="skip".
            raise bad_record(*skipped)
    return Corpus(store)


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
    from agnostic_data.build.opening import READERS, find_stores, open_token_files
    from agnostic_data.migrations.cross_checks import cross_check

    check_int("max_cache_bytes", max_cache_bytes)
    cache = Folder(local_cache_location(cache_dir))
    given = path if isinstance(path, Iterable) and not isinstance(path, str | bytes) else [path]
    locations = [absolute(check_location("path", one)) for one in given]
    use_options(locations, storage_options)
    if not (stores := find_stores(locations)):
        return Corpus(
            open_token_files(locations, tokenizer, dtype, separator, {"bos": bos, "eos": eos, "pad": pad}, cache)
        )
    if any(value is not None for value in (tokenizer, dtype, separator, bos, eos, pad)):
        raise DataError(
            f"{stores[0][0].location}: a store knows its own type and special ids, and its tokenizer. "
            "Leave those arguments out."
        )
    for folder, manifest in stores:
        cross_check(folder, manifest, cache)
    return Corpus(join([Store(folder, manifest, cache, READERS, max_cache_bytes) for folder, manifest in stores]))


def concat(corpora: Iterable[Corpus]) -> Corpus:
    """A view with the documents of each corpus in turn. No token is copied.

    Args:
        corpora: Corpora or views of one type, such as all text or all chats. They must have the same tokenizer and
            special ids. The view keeps the columns that all of them have. Streams can't be joined.

    >>> [ids.tolist() for ids in concat([Corpus.from_tokens([[1, 2]]), Corpus.from_tokens([[3], [4]])])]
    [[1, 2], [3], [4]]
    """
    if isinstance(corpora, Corpus | Mapping | str | bytes) or not isinstance(corpora, Iterable):
        raise DataError(f"corpora is {a_type(corpora)}. Pass a list of corpora, as in ad.concat([a, b]).")
    members = []
    for number, corpus in enumerate(corpora):
        if isinstance(corpus, Stream):
            raise DataError(needs_whole_corpus("ad.concat"))
        if not isinstance(corpus, Corpus):
            raise DataError(
                f"Item {number} of corpora is {a_type(corpus)}. "
                "Pass what tokenize or open_corpus returns. Rows are joined with ad.mix."
            )
        members.append(documents_of(corpus))
    if not members:
        raise DataError("The list of corpora is empty. Pass at least one.")
    return Corpus(join(members))
