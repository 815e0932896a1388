"""TRANSITION"""

from agnostic_data.layouts.rows import Rows
from agnostic_data.layouts.streamed import StreamRows
from agnostic_data.order.mix import Mix


def one_row_each(rows: Rows | Mix) -> Rows | Mix:
    """The rows with long texts truncated, where `pad` would split them by default. A label is for a whole text."""
    if isinstance(rows, Mix):
        sources = {name: _unsplit(source) for name, source in rows._sources.items()}
        return rows if sources == rows._sources else rows._remake(sources)
    return _unsplit(rows) if isinstance(rows, Rows) else rows


def _unsplit(rows: Rows) -> Rows:
    layout = getattr(rows._layout, "layout", rows._layout)
    if (cut := layout.unsplit()) is layout:
        return rows
    return StreamRows(rows.corpus, cut, False) if isinstance(rows, StreamRows) else Rows(cut.plan(rows._layout.table))
