"""Put a report in front of the user: as HTML in a notebook, and as text anywhere else."""

import sys

from agnostic_data.batches.pipeline import Pipeline
from agnostic_data.errors import check_choice, check_index, check_int
from agnostic_data.inspect.documents import described
from agnostic_data.inspect.page import html_of
from agnostic_data.inspect.report import DocumentsReport, Extent, StepsReport
from agnostic_data.inspect.steps import steps_report
from agnostic_data.inspect.terminal import Terminal
from agnostic_data.store.documents import Documents


def show_document(documents: Documents, document: int, first_token: int, max_display: int | None, sft: bool) -> None:
    """`Corpus.show`, for a document that is known to exist."""
    extent = _checked_extent(max_display, sft)
    _display(DocumentsReport(described(documents, document, check_index("first_token", first_token), extent)), extent)


def show_step(pipeline: Pipeline, step: int, batch: object, max_rows: int, max_display: int | None, sft: bool) -> None:
    """`Batches.show`, for a step that is known to exist."""
    extent = _checked_extent(max_display, sft)
    _display(steps_report(pipeline, [(step, batch)], check_int("max_rows", max_rows, 0)), extent)


def _checked_extent(max_display: int | None, sft: bool) -> Extent:
    check_choice("sft", sft, (True, False))
    return Extent(None if max_display is None else check_int("max_display", max_display), sft, in_python=True)


def _display(report: StepsReport | DocumentsReport, extent: Extent) -> None:
    ipython = sys.modules.get("IPython")  # It is loaded already wherever it matters.
    # IPython in a terminal has a shell but no kernel.
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        text = "\n".join(Terminal(extent, coloured=False).lines(report))
        ipython.display.display({"text/html": html_of(report, extent), "text/plain": text}, raw=True)
    else:
        Terminal(extent).print(report)
