"""Draw a report as HTML, for a notebook or a file. It has no script and nothing to fetch."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jinja2
import numpy as np

from agnostic_data.errors import DataError, counted
from agnostic_data.formats.masks import pair_by_pair, rule
from agnostic_data.inspect import words
from agnostic_data.inspect.report import (
    CONTEXT,
    LEARNED,
    PADDING,
    PAGEFUL,
    Document,
    DocumentsReport,
    Extent,
    Row,
    StepsReport,
)
from agnostic_data.inspect.text import near, setting, visible

_PICTURE_SIDE = 256
_T = TypeVar("_T")


class _Token(NamedTuple):
    """A token as it is drawn, or else a run of padding or a gap."""

    role: str
    text: str
    hover: str
    label: str | None = None
    first: bool = False  # Whether it starts a document.


class _MaskPicture(NamedTuple):
    """A band of colour for each run of keys with one role, and the cells to blank out."""

    side: int
    bands: list[tuple[str, int, int]]  # The role, the first key and the width.
    hidden: list[tuple[int, int, int]]  # The query, the first key and the width.


def html_of(report: StepsReport | DocumentsReport, extent: Extent) -> str:
    template = "steps.html" if isinstance(report, StepsReport) else "documents.html"
    most_labels = (extent.max_display or PAGEFUL) if extent.in_python else None
    return _render(template, report=report, extent=extent, most_labels=most_labels)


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


def write_page(path: str, report: StepsReport | DocumentsReport, extent: Extent) -> None:
    """Write a file that stands alone."""
    page = _render("page.html", view=html_of(report, extent))
    try:
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise DataError(f"{path}: the page can't be written ({error.strerror}). Choose another --html.") from None


def _render(template: str, **values: object) -> str:
    loader = jinja2.PackageLoader(__name__.rpartition(".")[0], "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        visible=visible,
        near=near,
        setting=setting,
        mask_picture=_mask_picture,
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


def _document_tokens(document: Document) -> Iterator[_Token]:
    expected = 0
    for start, ids, roles, texts, values in document.stretches:
        yield from _gap(start - expected)
        for place, (token, role, text) in enumerate(zip(ids, roles, texts, strict=True), start):
            yield _Token(role, text, f"id {token}, token {place}, {role}{_values_at(values, place - start)}")
        expected = start + len(ids)
    yield from _gap(document.num_tokens - expected)


def _values_at(values: Mapping[str, Any], index: int) -> str:
    return "".join(f", {visible(name)} {words.token_value(one[index])}" for name, one in values.items())


def _row_tokens(row: Row, extent: Extent) -> Iterator[_Token]:
    """A file has whole rows. A notebook keeps its outputs, so a long row is cut there."""
    length = len(row.roles)
    expected = 0
    for window in row.windows(extent, PAGEFUL) if extent.in_python else [range(length)]:
        yield from _left_out(row, range(expected, window.start), extent)
        yield from _tokens(row, window)
        expected = window.stop
    yield from _left_out(row, range(expected, length), extent)


def _left_out(row: Row, columns: range, extent: Extent) -> Iterator[_Token]:
    if set(row.roles[columns.start : columns.stop]) <= {PADDING}:
        return _tokens(row, columns)
    return _gap(len(columns), "" if extent.sft else f"; raise {extent.option('max_display')} to see them")


def _gap(count: int, advice: str = "") -> Iterator[_Token]:
    if count > 0:
        yield _Token("gap", f"… {counted(count, 'token')}{advice} …", "not shown")


def _tokens(row: Row, columns: range) -> Iterator[_Token]:
    """Each token with what its hover shows. A run of padding is one item."""
    traces = [] if row.moved else row.traces
    origins = {at: one for one in traces for at in range(max(one.start, columns.start), min(one.stop, columns.stop))}
    ids, positions = row.arrays.ids, row.arrays.positions
    is_weighted = row.is_weighted
    for column in columns:
        role, text, trace = row.roles[column], row.texts[column], origins.get(column)
        if role != PADDING:
            hover = f"id {ids[column]}, position {positions[column]}, column {column}, {role}"
            label = None
            if role == LEARNED and row.predicts == "in_place":
                label = row.label_texts[column]
                hover += f", label {row.arrays.labels[column]}"
            if role == LEARNED and is_weighted:
                hover += f", weight {row.arrays.weights[column]:.3g}"
            hover += _values_at(row.values, column)
            if trace:
                hover += f"\n{visible(words.named(trace.source) + near(trace.origin))}"
            yield _Token(role, text, hover, label, first=trace is not None and trace.start == column)
        elif not column or row.roles[column - 1] != PADDING:
            yield _Token(role, f"padding × {row.roles.count(PADDING)}", f"id {ids[column]}")


def _mask_picture(row: Row, block: int | None) -> _MaskPicture:
    """A long row is sampled, so that its whole attention mask is never built."""
    length, arrays = len(row.roles), row.arrays
    side = min(length, _PICTURE_SIDE)
    columns = np.linspace(0, length - 1, side).round().astype(np.int64)
    fields = {
        "segment_ids": arrays.segments[None],
        "condition_mask": arrays.conditions[None],
        "positions": arrays.positions[None],
    }
    allowed = pair_by_pair(rule(row.mask, block=block), fields)(0, columns[:, None], columns[None, :])
    is_learned = np.array(row.roles)[columns] == LEARNED
    roles = np.select([arrays.segments[columns] == 0, is_learned], [PADDING, LEARNED], CONTEXT)
    hidden = [
        (query, key, width)
        for query, keys in enumerate(allowed.tolist())
        for is_allowed, key, width in _runs(keys)
        if not is_allowed
    ]
    return _MaskPicture(side, list(_runs(roles.tolist())), hidden)


def _runs(values: Iterable[_T]) -> Iterator[tuple[_T, int, int]]:
    """The value, start and length of each run of equal values."""
    start = 0
    for value, run in itertools.groupby(values):
        length = len(list(run))
        yield value, start, length
        start += length
