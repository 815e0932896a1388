"""Put a view in front of the user: as HTML in a notebook, and as text anywhere else."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from agnostic_data.inspect import steps as report
from agnostic_data.inspect.extent import Extent
from agnostic_data.inspect.page import steps_html
from agnostic_data.inspect.paint import Paint, paint_for_stdout
from agnostic_data.inspect.runs import Inspectable, sources_of
from agnostic_data.inspect.steps import mask_picture
from agnostic_data.inspect.terminal import step_lines


def show_step(batches: Inspectable, step: int, batch: Any, max_rows: int, extent: Extent) -> None:
    """There is no histogram, since it would need the length of every document."""
    steps = [report.inspect_step(batches, step, batch, max_rows)]
    heading = report.heading({}, batches, sources_of(batches, step))
    display(
        lambda paint: step_lines(heading, steps, extent, paint),
        lambda: steps_html(heading, steps, extent, [], lambda row: mask_picture(batches, row)),
    )


Lines = Callable[[Paint], Iterable[str]]


def print_lines(lines: Lines) -> None:
    """A character that the output's encoding lacks is spelled out."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    for line in lines(paint_for_stdout()):
        print(line.encode(encoding, "backslashreplace").decode(encoding))


def display(lines: Lines, html: Callable[[], str]) -> None:
    """Show the view now. Nothing is returned, so that a prompt has nothing to show a second time."""
    ipython = sys.modules.get("IPython")  # It is loaded already wherever it matters.
    # IPython in a terminal has a shell but no kernel.
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        forms = {"text/html": html(), "text/plain": "\n".join(lines(Paint(coloured=False)))}
        ipython.display.display(forms, raw=True)
    else:
        print_lines(lines)
