"""CSV and TSV. Cells stay text. A record is a dict if the table has a header, and else a list."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator

from agnostic_data.errors import DataError, RecordError, advise, counted, marked
from agnostic_data.sources.decoding import open_utf8
from agnostic_data.sources.dialects import QUOTED_CELL, Dialect, count_filled, csv_reader, find_dialect
from agnostic_data.sources.splitting import split_lines
from agnostic_data.sources.types import FileFormat, ReadOptions, Records, fold, not_utf8, too_large
from agnostic_data.store.origins import NOT_A_RECORD, Notice, Slice, SourceFile

# The dialect is worked out from the file's first lines, up to either limit.
_SAMPLE_LINES = 2000
_SAMPLE_BYTES = 1 << 20

MAX_COLUMNS = 100_000
_IN_QUOTES = re.compile(r'"[^"]*"?')


def _read_table(file: SourceFile, slice: Slice, options: ReadOptions, usual_delimiter: str) -> Records:
    # The csv module has one limit for the whole process, so we only ever raise it.
    csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
    with open_utf8(file, slice, options.encoding, options.keep_newlines) as chunks:
        lines = _Lines(file, chunks, options.max_record_bytes)
        # Working out the dialect parses the sample many times, so a table that is plainly too wide is refused first.
        first_line = _IN_QUOTES.sub("", lines.sample[0]) if lines.sample else ""
        _check_width(file, first_line.count(options.delimiter or usual_delimiter) + 1)
        dialect = find_dialect(file, lines.sample, options, usual_delimiter)
        _check_width(file, len(dialect.first_row))
        rows = _rows(lines, csv_reader(lines, dialect.delimiter, dialect.quotes, spaced=dialect.spaced))
        yield from _records(file, rows, dialect, options)


CSV = FileFormat(name="csv", suffixes=(".csv",), read=functools.partial(_read_table, usual_delimiter=","))
TSV = FileFormat(name="tsv", suffixes=(".tsv", ".tab"), read=functools.partial(_read_table, usual_delimiter="\t"))


def _check_width(file: SourceFile, num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        raise DataError(
            f"{file.label}:1: this table has {num_columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Check that its rows end in line breaks, and leave out the columns that you don't need."
        )


def _records(file: SourceFile, rows: Records, dialect: Dialect, options: ReadOptions) -> Records:
    """Take the titles and the header off the rows, and turn each row after them into a record."""
    header = dialect.first_row
    names: list[str] | None = None
    if dialect.header_at is not None:
        for line, title in itertools.islice(rows, dialect.header_at):
            yield (
                line,
                title
                if isinstance(title, RecordError)
                else Notice(NOT_A_RECORD, "a line above the header was passed over"),
            )
        line, cells = next(rows)
        if not isinstance(cells, RecordError):  # Otherwise make do with the header as the sample had it.
            header = cells
        names = _header_names(file, line, header, options)
    width = len(header)
    guessed_no_quotes = options.quotes is None and not dialect.quotes
    for line, cells in rows:
        if isinstance(cells, RecordError):
            yield line, cells
        elif len(cells) < width or any(cells[width:]):
            remedy = (
                f"Quote cells that hold {dialect.delimiter!r} or a line break, or pass {advise('delimiter=')} or "
                f"{advise('quotes=')}."
            )
            yield line, RecordError(f"this row has {counted(len(cells), 'cell')}, but the first has {width}. {remedy}")
        elif guessed_no_quotes and any(map(QUOTED_CELL.fullmatch, cells)):
            yield (
                line,
                RecordError(
                    f"a cell here looks quoted, unlike those above. Pass {advise(quotes=True)} or "
                    f"{advise(quotes=False)}."
                ),
            )
        elif names is None:
            yield line, cells[:width]
        elif cells == header:
            yield line, Notice(NOT_A_RECORD, "a repeat of the header was passed over")
        else:
            yield line, dict(zip(names, cells, strict=False))


class _Lines:
    """Feeds decoded lines to the csv module, and keeps track of the row that it is reading.

    A line that is not UTF-8 is still passed on, with `fault` set, so that the parser finds the end of that row and the
    rows after it can be read.
    """

    def __init__(self, file: SourceFile, chunks: Iterator[bytes], limit: int) -> None:
        self._file = file
        self._limit = limit
        raw_lines = split_lines(chunks, limit)
        first_lines = []
        sample_bytes = 0
        for line in raw_lines:
            first_lines.append(line)
            sample_bytes += _SAMPLE_BYTES if line is None else len(line)
            if len(first_lines) == _SAMPLE_LINES or sample_bytes >= _SAMPLE_BYTES:
                break
        self.sample = [f"{line.decode(errors='replace')}\n" for line in first_lines if line is not None]
        self._raw = itertools.chain(first_lines, raw_lines)
        self._lines_read = 0
        self.begin_row()

    def begin_row(self) -> None:
        """Call this before asking the parser for a row."""
        self.fault: RecordError | None = None
        self.row_line = self._lines_read + 1
        self._row_bytes = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._raw:
            self._lines_read += 1
            self._row_bytes += 0 if line is None else len(line)
            if line is None or self._row_bytes > self._limit:
                # This row can't be skipped: without its quote marks there is no telling where it ends.
                raise DataError(f"{self._file.label}:{self.row_line}: {marked(too_large(self._limit))}")
            try:
                yield f"{line.decode()}\n"
            except UnicodeDecodeError as error:
                self.fault = not_utf8(error)
                yield f"{line.decode(errors='replace')}\n"

    def quoting_error(self, error: csv.Error) -> RecordError:
        """The error for a row that the parser refused. It is raised if the row can't safely be skipped."""
        message = (
            f"this row's quote marks don't pair up ({error}). Fix it, or pass {advise(quotes=False)} if they are text."
        )
        if self._lines_read > self.row_line:  # An open quote has swallowed later rows: skipping would lose them.
            raise DataError(f"{self._file.label}:{self.row_line}: {message}")
        return RecordError(message)


def _rows(lines: _Lines, reader: Iterator[list[str]]) -> Records:
    """Yield each row's first line with its cells, or with an error. Blank rows are left out."""
    while True:
        lines.begin_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield lines.row_line, lines.quoting_error(error)
            continue
        if count_filled(cells):
            yield lines.row_line, lines.fault or cells


def _header_names(file: SourceFile, line: int, cells: list[str], options: ReadOptions) -> list[str]:
    """The names of the fields. A name that repeats gets its column's number, unless the schema may need it."""
    names = []
    wanted = set(options.columns)
    taken = set()
    for number, cell in enumerate(cells):
        repeated = fold(cell) in taken
        if repeated and (fold(cell) in wanted or fold(cell) in (options.filtered or ())):
            raise DataError(f"{file.label}:{line}: two columns are named {cell!r}. Rename one.")
        names.append(f"{cell}#{number}" if repeated else cell)
        taken.add(fold(names[-1]))
    return names
