"""What `blocks`, `pack` and `pad` do first and last: check the corpus, and turn a layout into `Rows`."""

from agnostic_data.corpus.corpus import Corpus
from agnostic_data.errors import DataError, a_type, check_int, warn
from agnostic_data.layouts.layout import MAX_LENGTH, Layout, Rows
from agnostic_data.layouts.streamed import StreamRows
from agnostic_data.store.documents import Table
from agnostic_data.streaming.stream import Stream


def checked_table_and_length(corpus: Corpus | Stream, length: int) -> tuple[Table, int]:
    """Check the two arguments that every layout takes. Returns the table to lay out, and the length as an int."""
    if not isinstance(corpus, Corpus | Stream):
        raise DataError(f"corpus is {a_type(corpus)}. Pass what ad.tokenize or Corpus.from_tokens returns.")
    table = corpus._eras.prototype if isinstance(corpus, Stream) else corpus._table
    return table, check_int("length", length, 1, MAX_LENGTH)


def checked_rows(corpus: Corpus | Stream, layout: Layout, *, by_default: bool) -> Rows:
    """The layout as `Rows`. An empty plan is an error. Only a loss `by_default` gets a warning."""
    if isinstance(corpus, Stream):
        return StreamRows(corpus, layout, by_default)
    if not layout.num_rows:
        raise DataError(f"{layout.table.parts.name}: {layout.name} gives no rows. {layout.why_no_rows()}")
    if by_default and (loss := layout.describe_loss()):
        warn(loss)
    return Rows(layout, by_default)
