"""Parquet and Arrow. These files have no lines, so a row's number, from 1, is given as its line."""

import contextlib
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from agnostic_data.errors import DataError, require
from agnostic_data.ragged import offsets_of
from agnostic_data.sources.blocks import MISSING, Block, Blocks, Which, gathered, split_at_faults
from agnostic_data.sources.decoding import compression_of, raw_chunks, unreadable
from agnostic_data.sources.restoring import column_shapes, restored, restorer, shapes_to_restore
from agnostic_data.sources.types import (
    NUMBER_LISTS,
    TOKENIZER_LISTS,
    FileFormat,
    ReadOptions,
    fold,
    plain_name,
    too_large,
)
from agnostic_data.storage.failures import POINTER_BYTES, refuse_pointer
from agnostic_data.storage.locations import open_binary
from agnostic_data.store.origins import Slice, SourceFile

_REQUEST_BYTES = 1 << 16  # pyarrow asks for just what it needs, so little is fetched beyond that.
# Rows are fetched this many at a time, since a file's sizes don't show how large its repeated values will be.
_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 22  # Parquet is read in fewer rows than that, if they would be larger than this.
_SMALLEST_ROW_BYTES = 64  # A smaller row counts as this large, which bounds the rows of a block.

_Batches = tuple[list[str], Iterable[Any]]  # The names of all of a file's columns, and batches of those to read.


class _Table(Block):
    """Rows of an Arrow table. A column becomes Python objects only when its values are asked for."""

    def __init__(self, table: Any, lines: np.ndarray, options: ReadOptions, blamed: Callable[[], Any]) -> None:
        super().__init__(table, lines)
        self._places = {name: place for place, name in enumerate(table.schema.names)}
        self._shapes = {shape.name: shape for shape in shapes_to_restore(column_shapes(table.schema), options)}
        self._blamed = blamed

    def records(self) -> list[Any]:
        columns = map(self._column, self._places)
        return list(map(dict, map(zip, itertools.repeat(self._places), zip(*columns, strict=True))))

    def record(self, index: int) -> Any:
        index = range(len(self))[index]
        return {key: self._as_list(key, self._held.column(at).slice(index, 1))[0] for key, at in self._places.items()}

    def key_sets(self) -> list[tuple[str, ...] | None]:
        return [tuple(self._places)] if len(self) else []

    def number_lists(self, key: Any) -> tuple[np.ndarray, np.ndarray] | None:
        lists = self.typed_lists(key)
        return lists if lists and lists[0].ndim == 1 else None

    def typed_lists(self, key: Any) -> tuple[np.ndarray, np.ndarray] | None:
        if key not in self._places or not len(self):
            return None
        items, lengths = self._held.column(self._places[key]), []
        if not hasattr(getattr(items.type, "storage_type", items.type), "value_field"):
            return None
        items = items.combine_chunks()
        while hasattr((items := getattr(items, "storage", items)).type, "value_field") and not items.null_count:
            size = getattr(items.type, "list_size", None)
            lengths.append(_as_numpy(items.value_lengths()) if size is None else np.full(len(items), size))
            items = items.flatten()
        inner = lengths[1:]
        if (
            items.null_count
            or not _is_number(items.type)
            or len(inner) > 1
            or any(len(np.unique(one)) != 1 for one in inner)
        ):
            return None
        values = _as_numpy(items)
        return values.reshape(len(inner[0]), inner[0][0]) if inner else values, offsets_of(lengths[0])

    def _select(self, which: Which) -> Any:
        arrow = require("pyarrow", "hf")
        rows = np.arange(len(self), dtype=np.int64)[which]
        if (np.diff(rows) == 1).all():
            return self._held.slice(rows[0] if len(rows) else 0, len(rows))
        try:
            return self._held.take(
                arrow.Array.from_buffers(arrow.int64(), len(rows), [None, arrow.py_buffer(rows.copy())])
            )
        except arrow.ArrowNotImplementedError:  # As for views of strings.
            return arrow.concat_tables([self._held.slice(row, 1) for row in rows.tolist()])

    def _column(self, key: Any) -> list[Any]:
        return (
            self._as_list(key, self._held.column(self._places[key])) if key in self._places else [MISSING] * len(self)
        )

    def _as_list(self, key: str, column: Any) -> list[Any]:
        try:
            values = column.to_pylist()
        except Exception:
            with self._blamed():
                raise
        shape = self._shapes.get(key)
        return [restored(value, shape) for value in values] if shape else values


def _as_numpy(numbers: Any) -> np.ndarray:
    """An Arrow array that has no nulls. Its own `to_numpy` would import pandas, which takes half a second."""
    if numbers.type == "bool":
        bits = np.unpackbits(np.frombuffer(numbers.buffers()[1] or b"", np.uint8), bitorder="little")
        return bits[numbers.offset : numbers.offset + len(numbers)].view(bool)
    return np.from_dlpack(numbers)


def _read(
    format: str, batches_of: Callable[..., _Batches], file: SourceFile, slice: Slice, options: ReadOptions
) -> Blocks:
    line = slice.first_line
    with _opened(file, format) as stream:
        names, batches = batches_of(stream, slice, options)
        for group in gathered(batches, lambda batch: max(batch.nbytes, len(batch) * _SMALLEST_ROW_BYTES)):
            table = require("pyarrow", "hf").Table.from_batches(group)
            lines = np.arange(line, line + len(table))
            line += len(table)
            read = set(table.schema.names)
            for block in _blocks(table, lines, options, functools.partial(_blamed, file, format)):
                block.unread = [name for name in names if name not in read]
                yield block


def _blocks(table: Any, lines: np.ndarray, options: ReadOptions, blamed: Callable[[], Any]) -> Blocks:
    """One block of the table's rows, unless some may be too large."""
    limit = options.max_record_bytes
    shares_storage = any(_shares_storage(field.type) for field in table.schema)
    is_small = not shares_storage and table.nbytes <= limit
    for rows in [table] if is_small else table.to_batches(_BATCH_ROWS):
        own, lines = lines[: len(rows)], lines[len(rows) :]
        if is_small or rows.nbytes <= limit:
            yield _Table(table if is_small else table.from_batches([rows]), own, options, blamed)
        else:
            restore = restorer(column_shapes(table.schema), options)
            records = [restore(_as_dict(rows.slice(at, 1), limit, shares_storage)) for at in range(len(rows))]
            yield from split_at_faults(records, own)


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
    item = kind = getattr(field.type, "storage_type", field.type)
    while hasattr(item, "value_field"):
        item = item.value_type
    return _is_number(item) and item is not kind and plain_name(field.name) not in TOKENIZER_LISTS


def _is_number(kind: Any) -> bool:
    types = require("pyarrow.types", "hf")
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def _parquet_batches(stream: IO[bytes], slice: Slice, options: ReadOptions) -> _Batches:
    parquet = require("pyarrow.parquet", "hf").ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    columns = _columns_to_read(parquet.schema_arrow, options)

    def batches_of(group: int) -> Iterator[Any]:
        metadata = parquet.metadata.row_group(group)
        rows_that_fit = metadata.num_rows * _BATCH_BYTES // max(metadata.total_byte_size, 1)
        return parquet.iter_batches(max(1, min(_BATCH_ROWS, rows_that_fit)), [group], columns, use_threads=False)

    groups = range(slice.start, parquet.num_row_groups if slice.stop is None else slice.stop)
    return parquet.schema_arrow.names, itertools.chain.from_iterable(map(batches_of, groups))


def _arrow_batches(stream: IO[bytes], slice: Slice, options: ReadOptions) -> _Batches:
    ipc = require("pyarrow.ipc", "hf")
    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(-8, os.SEEK_END)
    # pyarrow reads a stream that was cut between two batches without an error, so check for the end marker.
    if not has_footer and not stream.read().endswith(b"\0\0\0\0"):
        raise OSError("the stream has no end marker")
    stream.seek(0)
    reader = ipc.open_file(stream) if has_footer else ipc.open_stream(stream)
    stored = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
    columns = _columns_to_read(reader.schema, options)
    batches = (batch.select(columns) for batch in stored)
    return reader.schema.names, (
        one.slice(at, _BATCH_ROWS) for one in batches for at in range(0, len(one), _BATCH_ROWS)
    )


@contextlib.contextmanager
def _opened(file: SourceFile, format: str) -> Iterator[IO[bytes]]:
    """Open the file for pyarrow."""
    with _blamed(file, format), contextlib.ExitStack() as stack:
        stream = stack.enter_context(open_binary(file.location, _REQUEST_BYTES))
        refuse_pointer(file.label, head := stream.read(POINTER_BYTES.stop))
        if compression_of(head):  # pyarrow needs to seek, so decompress to a temporary file first.
            stream = stack.enter_context(tempfile.TemporaryFile())
            stream.writelines(raw_chunks(file))
        stream.seek(0)
        yield stream


@contextlib.contextmanager
def _blamed(file: SourceFile, format: str) -> Iterator[None]:
    """Turn what pyarrow raises into a `DataError` about the file."""
    arrow = require("pyarrow", "hf")
    try:
        yield
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:  # The system failed, which says nothing of the file's bytes.
            raise unreadable(file, error) from None
        raise DataError(
            f"{file.label}: this {format} file is cut short or damaged ({error}). Fetch or write it again."
        ) from None


PARQUET = FileFormat(
    name="parquet",
    suffixes=(".parquet",),
    read=functools.partial(_read, "parquet", _parquet_batches),
    binary=True,
    magic=re.compile(rb"PAR1[^0-9A-Za-z \r\n]"),  # A text may start with "PAR1" too, so look at the next byte.
    row_groups=_row_groups,
)
ARROW = FileFormat(
    name="arrow",
    suffixes=(".arrow", ".feather"),
    read=functools.partial(_read, "arrow", _arrow_batches),
    binary=True,
    magic=re.compile(rb"ARROW1\x00\x00|\xff\xff\xff\xff"),  # Arrow's file format, or its stream format.
)
