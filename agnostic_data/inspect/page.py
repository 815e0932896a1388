"""The inspector's views as HTML, for a notebook or a file. They have no script and nothing to fetch."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import jinja2
import numpy as np

from agnostic_data.errors import DataError, counted
from agnostic_data.inspect import words
from agnostic_data.inspect.extent import PAGEFUL, Extent
from agnostic_data.inspect.report import LEARNED, PADDING, Document, MaskPicture, Row, Step, histogram, summary
from agnostic_data.inspect.text import near, setting, visible


def steps_html(
    heading: dict[str, Any],
    steps: list[Step],
    extent: Extent,
    lengths: list[np.ndarray],
    mask_picture: Callable[[Row], MaskPicture],
) -> str:
    """`lengths` has the lengths of each source's documents. If it is empty, no histogram is drawn."""
    return _render(
        "steps.html",
        heading=heading,
        config={key: setting(value) for key, value in heading["config"].items()},
        steps=steps,
        extent=extent,
        most_labels=(extent.max_display or PAGEFUL) if extent.in_python else None,
        totals=summary(steps),
        histogram=histogram(np.concatenate(lengths)) if lengths else [],
        mask_picture=mask_picture,
    )


def documents_html(documents: list[Document], extent: Extent) -> str:
    return _render("documents.html", documents=documents, extent=extent)


def check_page_path(path: str) -> None:
    """Refuse a path that holds anything but a page of ours."""
    path = os.path.expanduser(path)
    if os.path.isfile(path):
        start = _render("page.html", view="").partition("</title>")[0]
        with open(path, encoding="utf-8", errors="replace") as file:
            if file.read(len(start)) not in ("", start):
                raise DataError(
                    f"{path}: this file is no page that inspect wrote, so it is kept. Choose another --html."
                )


def write_page(path: str, view: str) -> None:
    """Write the HTML of a view as a file that stands alone."""
    page = _render("page.html", view=view)
    try:
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise DataError(f"{path}: the page can't be written ({error.strerror}). Choose another --html.") from None


def _render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader(__name__.rpartition(".")[0], "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        visible=visible,
        near=near,
        counted=counted,
        counts=words.describe_counts,
        source=words.describe_source,
        document_title=words.document_title,
        describe_document=words.describe_document,
        describe_cut=words.describe_cut,
        row_tokens=_row_tokens,
        document_tokens=_document_tokens,
    )
    return environment.get_template(template).render(values)


def _document_tokens(document: Document) -> Iterator[dict[str, Any]]:
    expected = 0
    for start, ids, roles, texts in document.stretches:
        yield from _gap(start - expected)
        for place, (token, role, text) in enumerate(zip(ids, roles, texts, strict=True), start):
            yield {"role": role, "text": text, "hover": f"id {token}, token {place}, {role}"}
        expected = start + len(ids)
    yield from _gap(document.num_tokens - expected)


def _row_tokens(row: Row, extent: Extent) -> Iterator[dict[str, Any]]:
    """A file has whole rows. A notebook keeps its outputs, so a long row is cut there."""
    length = len(row.roles)
    expected = 0
    for window in row.windows(extent, PAGEFUL) if extent.in_python else [range(length)]:
        yield from _left_out(row, range(expected, window.start), extent)
        yield from _tokens(row, window)
        expected = window.stop
    yield from _left_out(row, range(expected, length), extent)


def _left_out(row: Row, columns: range, extent: Extent) -> Iterator[dict[str, Any]]:
    if set(row.roles[columns.start : columns.stop]) <= {PADDING}:
        return _tokens(row, columns)
    return _gap(len(columns), "" if extent.sft else f"; raise {extent.option('max_display')} to see them")


def _gap(count: int, advice: str = "") -> Iterator[dict[str, Any]]:
    if count > 0:
        yield {"role": "gap", "text": f"… {counted(count, 'token')}{advice} …", "hover": "not shown"}


def _tokens(row: Row, columns: range) -> Iterator[dict[str, Any]]:
    """Each token with what its hover shows. A run of padding is one item."""
    traces = [] if row.seen.moved else row.traces
    origins = {at: one for one in traces for at in range(max(one.start, columns.start), min(one.stop, columns.stop))}
    ids, positions = row.seen.ids, row.seen.positions
    is_weighted = row.is_weighted
    for column in columns:
        role, text, trace = row.roles[column], row.texts[column], origins.get(column)
        if role != PADDING:
            hover = f"id {ids[column]}, position {positions[column]}, column {column}, {role}"
            label = None
            if role == LEARNED and row.seen.predicts == "in_place":
                label = row.label_texts[column]
                hover += f", label {row.seen.labels[column]}"
            if role == LEARNED and is_weighted:
                hover += f", weight {row.seen.weights[column]:.3g}"
            if trace:
                source = f"{trace.source}: " if trace.source else ""
                hover += f"\n{visible(source + near(trace.origin))}"
            is_first = trace and trace.start == column
            yield {"role": role, "text": text, "label": label, "hover": hover, "first": is_first}
        elif not column or row.roles[column - 1] != PADDING:
            yield {"role": role, "text": f"padding × {row.roles.count(PADDING)}", "hover": f"id {ids[column]}"}
