"""Work out from a table's first lines how it is written: its delimiter, its quoting and its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agnostic_data.errors import DataError, advise, listing
from agnostic_data.sources.types import ReadOptions, fold
from agnostic_data.store.origins import SourceFile

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20  # The header is looked for among this many rows.
_TITLES_OF_ONE_COLUMN = 3
_NAME = re.compile(r"[^\W\d][\w -]{0,30}", re.ASCII)  # A cell that could be a column's name.
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*""(?:[^"]|"")*"')  # A cell in quote marks, with a doubled one inside it.
_ALL_QUOTED = re.compile(r'\s*+(?:"(?:[^"]++|"")*+"[\t\n]\s*+)++')  # TSV in which every cell is in quote marks.


class Dialect(NamedTuple):
    """How one table is written."""

    delimiter: str
    quotes: bool  # Whether quote marks enclose cells. If not, they are text.
    spaced: bool  # Whether spaces after a delimiter belong to it, and not to the next cell.
    header_at: int | None  # How many rows stand above the header, or None if there is no header.
    first_row: list[str]  # The header's cells, or the first record's if there is no header.


def find_dialect(file: SourceFile, sample: list[str], options: ReadOptions, usual_delimiter: str) -> Dialect:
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
        return Dialect(delimiter, quotes, spaced=False, header_at=None, first_row=rows[0] if rows else [])
    second_cells = [row[1] for row in rows[header_at:] if len(row) > 1]
    spaced = all(cell == "" or cell.startswith(" ") for cell in second_cells)
    return Dialect(delimiter, quotes, spaced, header_at, rows[header_at])


def csv_reader(
    lines: Iterable[str], delimiter: str, quotes: bool, strict: bool = True, spaced: bool = False
) -> Iterator[list[str]]:
    """`csv.reader`, with the options that a `Dialect` has. If `strict`, quote marks that don't pair up are an error."""
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=spaced)  # type: ignore[arg-type]


def is_filled(cells: list[str]) -> bool:
    """Whether any of the cells is not blank."""
    return bool("".join(cells).strip())


def _count_filled(cells: list[str]) -> int:
    """How many of the cells are not blank."""
    return sum(1 for cell in cells if cell.strip())


def _sample_rows(sample: list[str], delimiter: str, quotes: bool) -> list[list[str]]:
    """The sample's rows that are not blank, or none at all if it can't be parsed this way."""
    try:
        return list(filter(is_filled, csv_reader(sample, delimiter, quotes, strict=False)))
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
        rows.extend(filter(is_filled, csv_reader(sample, delimiter, quotes=True)))
    except csv.Error as error:
        if "end of data" not in str(error):  # The sample may end inside a quoted cell, which is no fault.
            return False
    cells = [cell for line in sample for cell in line.rstrip("\n").split("\t") if cell]
    all_quoted = bool(_ALL_QUOTED.fullmatch("".join(sample)))
    holds_breaks = any("\n" in cell or "\t" in cell for row in rows for cell in row)
    ragged_as_text = len({line.count("\t") for line in sample if line.strip()}) > 1
    return all_quoted or any(map(QUOTED_CELL.fullmatch, cells)) or (holds_breaks and ragged_as_text)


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
