"""The first look at a source: which of its files hold data, a hash of their content, and what their records mean."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from agnostic_data.build.columns import Column, past_nulls, settle_columns
from agnostic_data.build.filtering import NONE_KEPT, Sieve, check_fields_were_seen
from agnostic_data.build.filters import Filters, filters_key
from agnostic_data.build.map_outline import settled_once
from agnostic_data.build.mapping import ALL_DROPPED, Mapper
from agnostic_data.build.request import Request
from agnostic_data.errors import DataError, Doubt, RecordError, marked
from agnostic_data.hashing import digest
from agnostic_data.schemas.detection import check_needs_no_template, detect, make_encoder, read_options_for
from agnostic_data.schemas.schema import Encoder, Schema, needs_a_record
from agnostic_data.sources.file_formats import DATA_SUFFIXES, WHOLE_FILE, format_of
from agnostic_data.sources.reading import map_records
from agnostic_data.sources.scanning import Scan, Scanner, scan_start
from agnostic_data.sources.types import ReadOptions, Records
from agnostic_data.storage.folder import Folder
from agnostic_data.store.origins import SourceFile
from agnostic_data.tokenizers.tokenizer import Tokenizer

_RECORDS_TO_TRY = 100


class ScannedSource(NamedTuple):
    """A source that is ready to be read: its files, a scan of each, and how to read and encode their records."""

    files: list[SourceFile]
    scans: list[Scan]
    options: ReadOptions
    encoder: Encoder
    cut_options: ReadOptions | None = None  # If set, these decide which files are cut, in place of `options`.
    filters: Filters | None = None
    mapper: Mapper | None = None
    columns: tuple[Column, ...] = ()
    max_unknown: float = 1.0

    def content(self) -> list[Any]:
        """All that decides which records are read. A file's name counts only as a hint at its format."""
        hashes = [(scan.whole, file.suffix) for file, scan in zip(self.files, self.scans, strict=True)]
        cut_options = [self.cut_options] if self.cut_options else []
        return [hashes, self.options, self.encoder, *cut_options, *filters_key(self.filters)]


def scan_source(
    files: list[SourceFile],
    request: Request,
    tokenizer: Tokenizer | None,
    scanner: Scanner,
    *,
    map_groups: Callable[..., Iterable[list[Scan]]] = map,
    cache: Folder | None = None,
) -> ScannedSource:
    """Hash the files, leave out those that are not data, and call `settle_source` on the rest.

    `map_groups` is like the built-in `map`, and may hash several groups of files at once.
    """
    request = request._replace(user_options=replace(request.user_options, shapes=files[0].shapes))
    if request.limit is None:
        scanned = list(zip(files, scanner.scan(files, map_groups), strict=True))
    else:
        scanned = list(_scan_up_to(files, request.options, request.limit, scanner))
    kept = [(file, scan) for file, scan in scanned if not _is_stray(file, scan)]
    if not kept:
        raise no_documents(files)
    return settle_source([file for file, _ in kept], [scan for _, scan in kept], request, tokenizer, cache)


def settle_source(
    data_files: list[SourceFile],
    scans: list[Scan],
    request: Request,
    tokenizer: Tokenizer | None,
    cache: Folder | None = None,
) -> ScannedSource:
    """Work out the schema and the columns' types from the first record that the filters and the `map` let through.

    If the `map` has a version, `cache` remembers what it gave for these `scans`, so that it need not be called again.
    A stream has neither a cache for this nor scans.
    """
    schema, user_options, _, filters, columns, mapper, skipping, max_unknown = request
    options = request.options

    def settle(format: str | None, record: Any) -> tuple[Schema, Encoder]:
        chosen = schema or detect(record)
        encoder = make_encoder(chosen, record, tokenizer)
        if schema is None:
            check_needs_no_template(encoder, tokenizer)
        return chosen, encoder

    def settle_all(format: str, record: Any) -> tuple[Encoder, tuple[Column, ...]]:
        return settle(format, record)[1], settle_columns(columns, format, record)

    of_first = functools.partial(first_result, files=data_files, skipping=skipping, filters=filters, mapper=mapper)
    if mapper is not None:
        on_first = functools.partial(of_first, options=options)
        if not (columns or needs_a_record(schema)):
            encoder, kinds = settle_all("", None)
        elif mapper.version is None or cache is None:
            encoder, kinds = on_first(settle_all)
        else:
            content = [(scan.whole, file.suffix) for file, scan in zip(data_files, scans, strict=True)]
            key = digest(mapper.key, content, options, schema, columns, skipping, *filters_key(filters))
            encoder, kinds = settled_once(cache, key, settle_all, on_first)
        encoder = mapper.check(tokenizer, encoder)
    else:
        settled, encoder = of_first(settle, options) if needs_a_record(schema) else settle(None, None)
        # A detected schema reads with the options of the same one spelled out, so that the two share a cache entry.
        options = read_options_for(settled, user_options)
        kinds = of_first(functools.partial(settle_columns, columns), options) if columns else ()
    source = ScannedSource(data_files, scans, options, encoder, None, filters, mapper, (), max_unknown)
    return source._replace(columns=past_nulls(source, kinds))


def may_be_stray(file: SourceFile) -> bool:
    """Whether the user did not name this file, and its name does not show that it is data."""
    return file.optional and file.suffix not in DATA_SUFFIXES


def _is_stray(file: SourceFile, scan: Scan) -> bool:
    """Whether this is a binary file, such as an image, that merely lies in the same folder as the data."""
    return scan.binary and may_be_stray(file)


def _scan_up_to(
    files: list[SourceFile], options: ReadOptions, limit: int, scanner: Scanner
) -> Iterator[tuple[SourceFile, Scan]]:
    """Scan only the files that hold the first `limit` records."""
    for file in files:
        if may_be_stray(file) and (scan := scanner.scan([file], map)[0]).binary:
            yield file, scan
            continue
        scan = scan_start(file, options, limit)
        if scan.whole.take:
            yield file, scan
            limit -= scan.whole.take
        if not limit:
            return


def first_results(
    function: Callable[[str, Any], Any],
    options: ReadOptions,
    files: list[SourceFile],
    sieve: Sieve,
    mapper: Mapper | None,
) -> Generator[tuple[str, Any]]:
    """Each record's file and line, and ``function(format, record)`` or its error, after the filters and the `map`."""

    def shaped(format: str, records: Records) -> Records:
        kept = sieve.kept(records, format)
        return mapper.trying(options, kept) if mapper else kept

    for file in files:
        format = format_of(file, options)
        of_record, ahead = functools.partial(function, format), functools.partial(shaped, format)
        results = map_records(of_record, file, WHOLE_FILE, options, format=format, on_bad=_as_result, ahead=ahead)
        with contextlib.closing(results):
            yield from ((f"{file.label}:{line}", result) for line, result in results)


def _as_result(line: int, error: RecordError) -> RecordError:
    return error


def first_result(
    function: Callable[[str, Any], Any],
    options: ReadOptions,
    files: list[SourceFile],
    skipping: bool,
    filters: Filters | None,
    mapper: Mapper | None,
) -> Any:
    """Return ``function(format, record)`` for the source's first record, after the filters and the `map`.

    When `skipping`, a record for which it raises `RecordError` is passed over, and the next one is tried.
    """
    faults: list[DataError] = []
    sieve = Sieve(filters, options)

    with contextlib.closing(first_results(function, options, files, sieve, mapper)) as results:
        for place, result in results:
            if not isinstance(result, RecordError):
                return result
            faults.append(DataError(f"{place}: {marked(result)}"))
            faults[-1].__cause__ = result.__cause__
            if isinstance(result, Doubt):
                raise faults[-1]
            if not skipping or len(faults) == _RECORDS_TO_TRY:
                break
    if faults:
        raise faults[0]
    if filters is None or not sieve.take_notices(0):
        raise no_documents(files, ALL_DROPPED if mapper else "")
    check_fields_were_seen(files[0].label, sieve.unseen, sieve.keys)
    raise no_documents(files, f"Loosen the filters. {ALL_DROPPED}" if mapper else NONE_KEPT)


def check_has_tokenizer(source: ScannedSource, tokenizer: Tokenizer | None) -> None:
    if tokenizer is None and source.encoder.needs_tokenizer:
        raise DataError('These records hold text, so they need a tokenizer. Pass one, such as "bytes" or a hub name.')


def no_documents(files: list[SourceFile], detail: str = "") -> DataError:
    others = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
    return DataError(
        f"{files[0].label}{others}: the corpus is empty, as no record has any tokens. "
        f"{detail or 'Check that this is the right source, and that the schema names the right field.'}"
    )
