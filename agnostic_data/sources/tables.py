"""CSV and TSV. Cells stay text. A record is a dict if the table has a header, and else a list.

The dialect, which is a table's delimiter, quoting and header, is worked out from its first lines.
"""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.errors import DataError, RecordError, advise, counted, listing, marked
from agnostic_data.sources.blocks import MISSING, Block, Blocks, Columns, split_at_faults
from agnostic_data.sources.decoding import lines_in_bulk, open_utf8
from agnostic_data.sources.types import FileFormat, ReadOptions, fold, not_utf8, too_large
from agnostic_data.store.origins import NOT_A_RECORD, Notice, Slice, SourceFile

# The dialect is worked out from the file's first lines, up to either limit.
_SAMPLE_LINES = 2000
_SAMPLE_BYTES = 1 << 20

MAX_COLUMNS = 100_000
_IN_QUOTES = re.compile(r'"[^"]*"?')
_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20  # The header is looked for among this many rows.
_TITLES_OF_ONE_COLUMN = 3
_NAME = re.compile(r"[^\W\d][\w -]{0,30}", re.ASCII)  # A cell that could be a column's name.
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*""(?:[^"]|"")*"')  # A cell in quote marks, with a doubled one inside it.
_ALL_QUOTED = re.compile(r'\s*+(?:"(?:[^"]++|"")*+"[\t\n]\s*+)++')  # TSV in which every cell is in quote marks.


class _Dialect(NamedTuple):
    """How one table is written."""

    delimiter: str
    quotes: bool  # Whether quote marks enclose cells. If not, they are text.
    spaced: bool  # Whether spaces after a delimiter belong to it, and not to the next cell.
    header_at: int | None  # How many rows stand above the header, or None if there is no header.
    first_row: list[str]  # The header's cells, or the first record's if there is no header.


def _read_table(file: SourceFile, slice: Slice, options: ReadOptions, usual_delimiter: str) -> Blocks:
    # The csv module has one limit for the whole process, so we only ever raise it.
    csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
    with open_utf8(file, slice, options.encoding, options.keep_newlines) as chunks:
        rows = _Rows(file, chunks, options.max_record_bytes)
        # Working out the dialect parses the sample many times, so a table that is plainly too wide is refused first.
        first_line = _IN_QUOTES.sub("", rows.sample[0]) if rows.sample else ""
        _check_width(file, first_line.count(options.delimiter or usual_delimiter) + 1)
        dialect = _find_dialect(file, rows.sample, options, usual_delimiter)
        _check_width(file, len(dialect.first_row))
        table = _Table(file, dialect, options)
        for batch in rows.batches(dialect):
            yield from table.blocks(batch)


CSV = FileFormat(name="csv", suffixes=(".csv",), read=functools.partial(_read_table, usual_delimiter=","))
TSV = FileFormat(name="tsv", suffixes=(".tsv", ".tab"), read=functools.partial(_read_table, usual_delimiter="\t"))


def _check_width(file: SourceFile, num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        raise DataError(
            f"{file.label}:1: this table has {num_columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Check that its rows end in line breaks, and leave out the columns that you don't need."
        )


class _Batch(NamedTuple):
    """Rows as the parser gave them. A list for each row would keep the garbage collector busy."""

    cells: list[str]  # Those of all the rows, end to end.
    offsets: list[int]  # Where each row's cells start, and where the last one's end.
    lines: np.ndarray  # Each row's first line.
    faults: dict[int, RecordError]  # By the row's index.

    def row(self, at: int) -> Any:
        """A row's cells, or its error."""
        return self.faults.get(at) or self.cells[self.offsets[at] : self.offsets[at + 1]]


class _Table:
    """Takes the titles and the header off the rows, and turns each row after them into a record."""

    def __init__(self, file: SourceFile, dialect: _Dialect, options: ReadOptions) -> None:
        self._file, self._dialect, self._options = file, dialect, options
        self._rows_to_pass = 0 if dialect.header_at is None else dialect.header_at + 1
        self._header = dialect.first_row
        self._names: list[str] | None = None
        self._guessed_no_quotes = options.quotes is None and not dialect.quotes

    def blocks(self, batch: _Batch) -> Blocks:
        first, lines = 0, batch.lines
        while self._rows_to_pass and first < len(lines):
            yield from split_at_faults([self._passed(batch.row(first), int(lines[first]))], lines[first : first + 1])
            first += 1
        if columns := self._regular_columns(batch, first):
            yield self._block(columns, lines[first:])
        else:
            rows = [self._checked(batch.row(at)) for at in range(first, len(lines))]
            yield from split_at_faults(
                rows, lines[first:], lambda kept, lines: self._block(list(map(list, zip(*kept, strict=True))), lines)
            )

    def _passed(self, cells: Any, line: int) -> Any:
        """What to tell of a title or of the header."""
        is_bad = isinstance(cells, RecordError)
        if not is_bad and not _is_filled(cells):
            return MISSING
        self._rows_to_pass -= 1
        if self._rows_to_pass:
            return cells if is_bad else Notice(NOT_A_RECORD, "a line above the header was passed over")
        if not is_bad:  # Otherwise make do with the header as the sample had it.
            self._header = cells
        self._names = _header_names(self._file, line, self._header, self._options)
        return MISSING

    def _regular_columns(self, batch: _Batch, first: int) -> list[list[str]] | None:
        """The columns from row `first` on, if `_checked` would surely leave each of those rows as it is."""
        width, start = len(self._header), batch.offsets[first]
        if batch.faults or not width or batch.offsets[first:] != list(range(start, len(batch.cells) + 1, width)):
            return None
        columns = [batch.cells[start + at :: width] for at in range(width)]
        is_regular = (
            any(all(map(str.strip, column)) for column in columns)
            and any(name not in column for name, column in zip(self._header, columns, strict=True))
            and not (self._guessed_no_quotes and '""' in "\n".join(batch.cells))
        )
        return columns if is_regular else None

    def _checked(self, cells: Any) -> Any:
        """A record's cells, or what stands in their place."""
        if isinstance(cells, RecordError):
            return cells
        if not _is_filled(cells):
            return MISSING
        width = len(self._header)
        if len(cells) < width or any(cells[width:]):
            return RecordError(
                f"this row has {counted(len(cells), 'cell')}, but the first has {width}. Quote cells that hold "
                f"{self._dialect.delimiter!r} or a line break, or pass {advise('delimiter=')} or {advise('quotes=')}."
            )
        if self._guessed_no_quotes and any(map(_QUOTED_CELL.fullmatch, cells)):
            return RecordError(
                f"a cell here looks quoted, unlike those above. Pass {advise(quotes=True)} or {advise(quotes=False)}."
            )
        if self._names is not None and cells == self._header:
            return Notice(NOT_A_RECORD, "a repeat of the header was passed over")
        return cells[:width]

    def _block(self, columns: list[list[str]], lines: np.ndarray) -> Block:
        if self._names is None or not columns:
            return Block(list(map(list, zip(*columns, strict=True))), lines)
        return Columns(dict(zip(self._names, columns, strict=True)), lines)


class _Rows:
    """Feeds decoded lines to the csv module, and keeps track of the row that it is reading.

    A line that is not UTF-8 is still passed on, so that the parser finds the end of that row and the rows after it can
    be read.
    """

    def __init__(self, file: SourceFile, chunks: Iterator[bytes], limit: int) -> None:
        self._file = file
        self._limit = limit
        bulks = lines_in_bulk(chunks, limit)
        first_bulks = []
        self.sample: list[str] = []
        room = _SAMPLE_BYTES
        for bulk in bulks:
            first_bulks.append(bulk)
            for line in [] if bulk is None else bulk.split(b"\n", _SAMPLE_LINES):
                if room > 0 and len(self.sample) < _SAMPLE_LINES:
                    self.sample.append(f"{line.decode(errors='replace')}\n")
                    room -= len(line)
            if bulk is None or room <= 0 or len(self.sample) == _SAMPLE_LINES:
                break
        self._bulks = itertools.chain(first_bulks, bulks)
        self._ends = [0]  # The last line before the batch being read, and that of each of its rows so far.
        self._batch_end = self._lines_at_hand = 0
        self._faults: dict[int, RecordError] = {}  # Those of that batch.

    def batches(self, dialect: _Dialect) -> Iterator[_Batch]:
        """Yield about a chunk's rows at a time, those before a fatal error included."""
        lines = itertools.chain.from_iterable(self._decoded())
        reader: Any = _csv_reader(lines, dialect.delimiter, dialect.quotes, spaced=dialect.spaced)
        while True:
            cells: list[str] = []
            offsets = [0]
            self._faults = {}
            ends = self._ends = self._ends[-1:]
            failure = None
            self._batch_end = self._lines_at_hand
            try:
                for row in reader:
                    cells += row
                    offsets.append(len(cells))
                    ends.append(line := reader.line_num)
                    if line >= self._batch_end:
                        break
            except csv.Error as error:
                message = (
                    f"this row's quote marks don't pair up ({error}). Fix it, or pass {advise(quotes=False)} if they "
                    "are text."
                )
                if reader.line_num > ends[-1] + 1:  # An open quote has swallowed later rows: skipping would lose them.
                    failure = self._error(message)
                else:
                    self._faults[len(ends) - 1] = RecordError(message)
                    offsets.append(len(cells))
                    ends.append(reader.line_num)
            except DataError as error:
                failure = error
            yield _Batch(cells, offsets, np.array(ends[:-1], np.int64) + 1, self._faults)
            if failure:
                raise failure
            if len(ends) == 1:
                return

    def _decoded(self) -> Iterator[list[str]]:
        """Yield the lines, with their LFs. They come one by one where a row may be too large or is not UTF-8."""
        num_lines = 0
        row_bytes = 0  # Of the row that the parser has yet to finish.
        for bulk in self._bulks:
            if bulk is None:
                raise self._error(marked(too_large(self._limit)))
            raw = io.BytesIO(bulk + b"\n").readlines()
            self._lines_at_hand = num_lines + len(raw)
            if len(self._ends) == 1:  # Otherwise a row goes on from the chunk before, and the batch ends with it.
                self._batch_end = self._lines_at_hand
            try:
                decoded = list(map(bytes.decode, raw)) if row_bytes + len(bulk) <= self._limit else None
            except UnicodeDecodeError:
                decoded = None
            for lines in [raw] if decoded else ([line] for line in raw):
                yield decoded or [self._checked(lines[0][:-1], row_bytes)]
                num_lines += len(lines)
                unfinished = num_lines - self._ends[-1]
                row_bytes *= unfinished > len(lines)
                row_bytes += sum(len(line) - 1 for line in lines[max(len(lines) - unfinished, 0) :])

    def _checked(self, line: bytes, row_bytes: int) -> str:
        if row_bytes + len(line) > self._limit:
            # This row can't be skipped: without its quote marks there is no telling where it ends.
            raise self._error(marked(too_large(self._limit)))
        try:
            return f"{line.decode()}\n"
        except UnicodeDecodeError as error:
            self._faults[len(self._ends) - 1] = not_utf8(error)
            return f"{line.decode(errors='replace')}\n"

    def _error(self, message: str) -> DataError:
        return DataError(f"{self._file.label}:{self._ends[-1] + 1}: {message}")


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


def _find_dialect(file: SourceFile, sample: list[str], options: ReadOptions, usual_delimiter: str) -> _Dialect:
    """Work out whatever `options` leaves open. Where a guess would be a gamble, raise an error that names the option.

    Args:
        file: The file, for messages.
        sample: Its first lines, each with its LF.
        options: What the user said of the table, and the columns that the schema looks for.
        usual_delimiter: The delimiter of the file's format. It is tried first.
    """
    delimiter = options.delimiter or _find_delimiter(file, sample, options, usual_delimiter)
    quotes = _uses_quotes(sample, delimiter) if options.quotes is None else options.quotes
    rows = _sample_rows(sample, delimiter, quotes)
    header_at = _find_header(file, rows, options)
    if header_at is None:
        return _Dialect(delimiter, quotes, spaced=False, header_at=None, first_row=rows[0] if rows else [])
    second_cells = [row[1] for row in rows[header_at:] if len(row) > 1]
    spaced = all(cell == "" or cell.startswith(" ") for cell in second_cells)
    return _Dialect(delimiter, quotes, spaced, header_at, rows[header_at])


def _csv_reader(
    lines: Iterable[str], delimiter: str, quotes: bool, strict: bool = True, spaced: bool = False
) -> Iterator[list[str]]:
    """`csv.reader`, with a dialect's options. If `strict`, quote marks that don't pair up are an error."""
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=spaced)  # type: ignore[arg-type]


def _is_filled(cells: list[str]) -> bool:
    """Whether any of the cells is not blank."""
    return bool("".join(cells).strip())


def _count_filled(cells: list[str]) -> int:
    """How many of the cells are not blank."""
    return sum(1 for cell in cells if cell.strip())


def _sample_rows(sample: list[str], delimiter: str, quotes: bool) -> list[list[str]]:
    """The sample's rows that are not blank, or none at all if it can't be parsed this way."""
    try:
        return list(filter(_is_filled, _csv_reader(sample, delimiter, quotes, strict=False)))
    except csv.Error:
        return []


def _row_naming_a_column(rows: list[list[str]], options: ReadOptions) -> int | None:
    """The index of the first row that names a column which the schema wants, or None.

    The rows above it must look like titles, which have fewer cells.
    """
    wanted = set(options.columns)
    widest_above = -1
    for at, cells in enumerate(rows[:_TITLE_ROWS]):
        width = _count_filled(cells)
        if (len(cells) == 1 or widest_above < width) and not wanted.isdisjoint(map(fold, cells)):
            return at
        widest_above = max(widest_above, width)
    return None


def _find_delimiter(file: SourceFile, sample: list[str], options: ReadOptions, usual: str) -> str:
    """Prefer a delimiter that reveals a wanted column's name, and then one that gives most rows the same width."""
    by_header = {}  # The rank of each such delimiter: an earlier header is better, and then a wider one.
    by_shape = []
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        rows = _sample_rows(sample, delimiter, _uses_quotes(sample, delimiter))
        if options.header is not False and (at := _row_naming_a_column(rows, options)) is not None:
            by_header[delimiter] = (-at, len(rows[at]))
        if rows:
            usual_width, count = Counter(map(len, rows)).most_common(1)[0]
            if usual_width > 1 and count >= 0.6 * len(rows):
                by_shape.append(delimiter)
    if by_header:
        return max(by_header, key=lambda delimiter: by_header[delimiter])
    if usual == "\t" and usual in by_shape:  # Commas may well be part of the text, but tabs seldom are.
        return usual
    if len(by_shape) > 1:
        raise DataError(
            f"{file.label}:1: the cells could be parted by any of {listing(by_shape)}. Pass {advise('delimiter=')}."
        )
    return by_shape[0] if by_shape else usual


def _uses_quotes(sample: list[str], delimiter: str) -> bool:
    """Whether quote marks enclose cells. They always do, except in TSV, where they are often just text.

    A TSV file counts as quoted if it parses that way and shows a sign of it: every cell is quoted, or a quoted cell
    has a doubled quote mark, or its rows line up only when quoted cells may hold tabs and line breaks.
    """
    if delimiter != "\t":
        return True
    rows: list[list[str]] = []
    try:
        rows.extend(filter(_is_filled, _csv_reader(sample, delimiter, quotes=True)))
    except csv.Error as error:
        if "end of data" not in str(error):  # The sample may end inside a quoted cell, which is no fault.
            return False
    cells = [cell for line in sample for cell in line.rstrip("\n").split("\t") if cell]
    all_quoted = bool(_ALL_QUOTED.fullmatch("".join(sample)))
    holds_breaks = any("\n" in cell or "\t" in cell for row in rows for cell in row)
    ragged_as_text = len({line.count("\t") for line in sample if line.strip()}) > 1
    return all_quoted or any(map(_QUOTED_CELL.fullmatch, cells)) or (holds_breaks and ragged_as_text)


def _find_header(file: SourceFile, rows: list[list[str]], options: ReadOptions) -> int | None:
    """How many rows stand above the header, or None if there is no header."""
    if options.header is False or not rows:
        return None
    if (at := _row_naming_a_column(rows, options)) is not None:
        # In a table of one column, nothing but their number tells titles from records.
        if options.header is None and len(rows[at]) == 1 and at > _TITLES_OF_ONE_COLUMN:
            raise DataError(
                f"{file.label}:1: {at} rows stand above {rows[at][0]!r}, which may be a header or a record. Pass "
                f"{advise(header=True)} to leave them out, or {advise(header=False)} and "
                f"{advise('schema=ad.Text(0)')} to read every row."
            )
        return at
    usual_width = Counter(map(_count_filled, rows)).most_common(1)[0][0]
    if options.header or not options.numbered:
        return next((at for at, cells in enumerate(rows[:_TITLE_ROWS]) if _count_filled(cells) >= usual_width), 0)
    # The schema names columns by number, so the table is taken to have no header, unless its first row is in doubt.
    if _count_filled(rows[0]) < usual_width:
        raise DataError(
            f"{file.label}:1: the first row, {listing(rows[0])}, has fewer cells than most, so it may be a title. "
            f"Remove it, or pass {advise(header=False)} if it is a record, or {advise(header=True)} if a header "
            "follows."
        )
    # A first row of name-like cells is suspect if most of the other rows don't look like that.
    first_like_names, *others_like_names = [all(_NAME.fullmatch(cell.strip()) for cell in cells) for cells in rows]
    if first_like_names and sum(others_like_names) * 2 < len(others_like_names):
        raise DataError(
            f"{file.label}:1: the first row, {listing(rows[0])}, may be a header. Pass {advise(header=True)} or "
            f"{advise(header=False)}."
        )
    return None
