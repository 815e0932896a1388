"""What `Corpus.show` and `Batches.show` hand over to."""

from typing import Any

from agnostic_data.errors import check_index, check_int
from agnostic_data.inspect import display, page, terminal
from agnostic_data.inspect.documents import described
from agnostic_data.inspect.extent import checked_extent


def show_document(documents: Any, document: int, first_token: int, max_display: int | None, sft: bool) -> None:
    extent = checked_extent(max_display, sft)
    found = described(documents, document, check_index("first_token", first_token), extent)
    display.display(
        lambda paint: terminal.document_lines(found, extent, paint), lambda: page.documents_html(found, extent)
    )


def show_step(pipeline: Any, step: int, batch: Any, max_rows: int, max_display: int | None, sft: bool) -> None:
    extent = checked_extent(max_display, sft)
    display.show_step(pipeline, step, batch, check_int("max_rows", max_rows, 0), extent)
