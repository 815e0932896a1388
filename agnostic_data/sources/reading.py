"""The one loop over a file's records. Everything that consumes records goes through it."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from agnostic_data.errors import DataError, RecordError, marked
from agnostic_data.sources.file_formats import read_blocks
from agnostic_data.sources.types import NOT_RECORDS, ReadOptions, Records, UnreadColumns
from agnostic_data.store.origins import Notice, Slice, SourceFile

T = TypeVar("T")


def _one_by_one(file: SourceFile, slice: Slice, options: ReadOptions, format: str | None) -> Records:
    with contextlib.closing(read_blocks(file, slice, options, format)) as blocks:
        for number, block in enumerate(blocks):
            if not number and block.format in ("parquet", "arrow"):
                yield slice.first_line, UnreadColumns(list(block.unread))
            yield from block.skipped
            yield from zip(block.lines.tolist(), block.records(), strict=True)


def map_records(
    function: Callable[[Any], T],
    file: SourceFile,
    slice: Slice,
    options: ReadOptions,
    *,
    format: str | None = None,
    on_bad: Callable[[int, RecordError], T] | None = None,
    on_notice: Callable[[int, Notice | UnreadColumns], object] | None = None,
    ahead: Callable[[Records], Records] | None = None,
) -> Generator[tuple[int, T]]:
    """Yield `(line, function(record))` for each record of a slice. Closing the generator closes the file.

    Args:
        function: Called on each record, in order. It raises `RecordError` for one that it can't use.
        file: The file to read.
        slice: The stretch of the file to read. If its `take` is set, reading stops after that many records.
        options: How to read the file.
        format: The name of the file's format, or None to detect it.
        on_bad: Called with the line and the error of a record that the reader or `function` refused. It raises, or
            returns a result to yield in that record's place. By default a `DataError` names the file and the line.
        on_notice: Called with the line and the notice of whatever the reader passed over that is not a record, such
            as a title above a table. By default they are ignored.
        ahead: Wraps what the reader yields, to work on records before their turn.
    """
    with contextlib.closing(_one_by_one(file, slice, options, format)) as records:
        for line, record in records if ahead is None else ahead(records):
            if isinstance(record, NOT_RECORDS):
                if on_notice is not None:
                    on_notice(line, record)
                continue
            try:
                if isinstance(record, RecordError):
                    raise record
                result = function(record)
            except RecordError as error:
                if on_bad is None:
                    raise DataError(f"{file.label}:{line}: {marked(error)}") from None
                result = on_bad(line, error)
            yield line, result
