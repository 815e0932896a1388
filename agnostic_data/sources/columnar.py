"""Parquet and Arrow. These files have no lines, so a row's number, from 1, is given as its line."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from agnostic_data.errors import DataError, require
from agnostic_data.sources.decoding import compression_of, raw_chunks, unreadable
from agnostic_data.sources.restoring import column_shapes, restorer
from agnostic_data.sources.types import (
    NUMBER_LISTS,
    TOKENIZER_LISTS,
    FileFormat,
    ReadOptions,
    Records,
    UnreadColumns,
    fold,
    plain_name,
    too_large,
)
from agnostic_data.storage.failures import POINTER_BYTES, refuse_pointer
from agnostic_data.storage.locations import open_binary
from agnostic_data.store.origins import Slice, SourceFile

_REQUEST_BYTES = 1 << 16  # pyarrow asks for just what it needs, so little is fetched beyond that.
_BATCH_ROWS = 256  # At most this many rows become Python objects at once.
_BATCH_BYTES = 1 << 22  # Parquet is read in fewer rows than that, if they would be larger than this.


def _read_parquet(file: SourceFile, slice: Slice, options: ReadOptions) -> Records:
    with _opened(file, "parquet") as stream:
        yield from _numbered_records(_parquet_batches(stream, slice, options), slice, options)


def _read_arrow(file: SourceFile, slice: Slice, options: ReadOptions) -> Records:
    with _opened(file, "arrow") as stream:
        yield from _numbered_records(_arrow_batches(stream, options), slice, options)


def _row_groups(file: SourceFile) -> list[tuple[int, int]]:
    """The rows and uncompressed bytes of each of a Parquet file's row groups."""
    with _opened(file, "parquet") as stream:
        metadata = require("pyarrow.parquet", "hf").ParquetFile(stream).metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return [(group.num_rows, group.total_byte_size) for group in groups]


def bytes_of_row_groups(file: SourceFile, slice: Slice) -> list[tuple[int, int]]:
    """The ranges of a Parquet file that a slice's records depend on: its row groups' columns, and the footer."""
    with _opened(file, "parquet") as stream:
        metadata = require("pyarrow.parquet", "hf").ParquetFile(stream).metadata
        size = stream.seek(0, 2)
        ranges = [(size - 8 - metadata.serialized_size, size)]
        for group in map(metadata.row_group, range(metadata.num_row_groups)[slice.start : slice.stop]):
            for column in map(group.column, range(group.num_columns)):
                start = column.dictionary_page_offset or column.data_page_offset
                ranges.append((start, start + column.total_compressed_size))
        return ranges


PARQUET = FileFormat(
    name="parquet",
    suffixes=(".parquet",),
    read=_read_parquet,
    binary=True,
    magic=re.compile(rb"PAR1[^0-9A-Za-z \r\n]"),  # A text may start with "PAR1" too, so look at the next byte.
    row_groups=_row_groups,
)
ARROW = FileFormat(
    name="arrow",
    suffixes=(".arrow", ".feather"),
    read=_read_arrow,
    binary=True,
    magic=re.compile(rb"ARROW1\x00\x00|\xff\xff\xff\xff"),  # Arrow's file format, or its stream format.
)


def _numbered_records(batches: Iterable[Any], slice: Slice, options: ReadOptions) -> Records:
    line = slice.first_line
    restore = None
    for batch in batches:
        if isinstance(batch, UnreadColumns):
            yield line, batch
            continue
        restore = restore or restorer(column_shapes(batch.schema), options)
        for start in range(0, len(batch), _BATCH_ROWS):
            rows = batch.slice(start, _BATCH_ROWS)
            yield from enumerate(map(restore, _as_dicts(rows, options.max_record_bytes)), line)
            line += len(rows)


def _as_dicts(rows: Any, limit: int) -> list[Any]:
    """A dict for each row of a batch, or an error for a row of more than `limit` bytes."""
    if rows.nbytes <= limit:
        return rows.to_pylist()
    shares_storage = any(_shares_storage(field.type) for field in rows.schema)
    return [_as_dict(rows.slice(at, 1), limit, shares_storage) for at in range(len(rows))]


def _as_dict(row: Any, limit: int, shares_storage: bool) -> Any:
    if shares_storage and _size_of(record := row.to_pylist()[0]) <= limit:
        return record
    return row.to_pylist()[0] if _own_bytes(row) <= limit else too_large(limit)


def _own_bytes(row: Any) -> int:
    """A row's `nbytes`, less the byte of bitmap that a column has only because another row holds a null."""
    return row.nbytes - sum(not column.null_count and column.buffers()[0] is not None for column in row.columns)


def _shares_storage(kind: Any) -> bool:
    """Whether rows of this Arrow type point into common buffers, all of which `nbytes` counts for each row."""
    types = require("pyarrow.types", "hf")
    kind = getattr(kind, "storage_type", kind)
    tests = (
        types.is_dictionary,
        types.is_string_view,
        types.is_binary_view,
        types.is_list_view,
        types.is_large_list_view,
    )
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return any(test(kind) for test in tests) or any(map(_shares_storage, inner))


def _size_of(value: Any) -> int:
    """About how many bytes a value would take in Arrow if it shared nothing."""
    if isinstance(value, str | bytes):
        return len(value.encode() if isinstance(value, str) else value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return 4


def _columns_to_read(schema: Any, options: ReadOptions) -> list[str]:
    """Only the columns that the schema or a filter may use. If the schema finds none, read all, for the error."""
    names: list[str] = schema.names
    if options.whole_records or options.numbered or not any(fold(name) in options.columns for name in names):
        return names
    lists = [field.name for field in schema if NUMBER_LISTS in options.extra_columns and _lists_numbers(field)]
    return [name for name in names if options.may_use(name) or options.is_filtered(name) or name in lists]


def _lists_numbers(field: Any) -> bool:
    """Whether an Arrow field is one of `NUMBER_LISTS`. Its lists may be nested."""
    types = require("pyarrow.types", "hf")
    item = kind = getattr(field.type, "storage_type", field.type)
    while hasattr(item, "value_field"):
        item = item.value_type
    is_number = types.is_integer(item) or types.is_floating(item) or types.is_boolean(item)
    return is_number and item is not kind and plain_name(field.name) not in TOKENIZER_LISTS


def _unread(names: list[str], columns: list[str]) -> UnreadColumns:
    read = set(columns)
    return UnreadColumns([name for name in names if name not in read])


def _parquet_batches(stream: IO[bytes], slice: Slice, options: ReadOptions) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "hf").ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    columns = _columns_to_read(parquet.schema_arrow, options)
    yield _unread(parquet.schema_arrow.names, columns)
    stop = parquet.num_row_groups if slice.stop is None else slice.stop
    for group in range(slice.start, stop):
        metadata = parquet.metadata.row_group(group)
        rows_that_fit = metadata.num_rows * _BATCH_BYTES // max(metadata.total_byte_size, 1)
        batch_rows = max(1, min(_BATCH_ROWS, rows_that_fit))
        yield from parquet.iter_batches(batch_rows, [group], columns, use_threads=False)


def _arrow_batches(stream: IO[bytes], options: ReadOptions) -> Iterator[Any]:
    ipc = require("pyarrow.ipc", "hf")
    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(-8, os.SEEK_END)
    # pyarrow reads a stream that was cut between two batches without an error, so check for the end marker.
    if not has_footer and not stream.read().endswith(b"\0\0\0\0"):
        raise OSError("the stream has no end marker")
    stream.seek(0)
    reader = ipc.open_file(stream) if has_footer else ipc.open_stream(stream)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
    columns = _columns_to_read(reader.schema, options)
    yield _unread(reader.schema.names, columns)
    for batch in batches:
        yield batch.select(columns)


@contextlib.contextmanager
def _opened(file: SourceFile, format: str) -> Iterator[IO[bytes]]:
    """Open the file for pyarrow, and turn what pyarrow raises while it is open into a `DataError`."""
    import tempfile

    arrow = require("pyarrow", "hf")
    try:
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(open_binary(file.location, _REQUEST_BYTES))
            refuse_pointer(file.label, head := stream.read(POINTER_BYTES.stop))
            if compression_of(head):  # pyarrow needs to seek, so decompress to a temporary file first.
                stream = stack.enter_context(tempfile.TemporaryFile())
                stream.writelines(raw_chunks(file))
            stream.seek(0)
            yield stream
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:  # The system failed, which says nothing of the file's bytes.
            raise unreadable(file, error) from None
        raise DataError(
            f"{file.label}: this {format} file is cut short or damaged ({error}). Fetch or write it again."
        ) from None
