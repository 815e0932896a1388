"""The inspector's views for a terminal, line by line."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from agnostic_data.errors import counted
from agnostic_data.inspect.extent import GLANCE, Extent, Span
from agnostic_data.inspect.paint import Paint
from agnostic_data.inspect.report import CONDITION, CONTEXT, LEARNED, PADDING, Document, Row, Step, summary
from agnostic_data.inspect.text import near, setting, table_lines, visible
from agnostic_data.inspect.words import (
    describe_counts,
    describe_cut,
    describe_document,
    describe_source,
    document_title,
)

_ROLES_IN_A_ROW = (LEARNED, CONTEXT, PADDING)


def step_lines(heading: dict[str, Any], steps: list[Step], extent: Extent, paint: Paint) -> Iterator[str]:
    yield from _heading(heading, paint)
    for step in steps:
        yield from _step(step, extent, paint)
    if not extent.in_python:  # `show` has one step, whose own counts are the totals.
        yield from _totals(summary(steps), paint)


def document_lines(documents: list[Document], extent: Extent, paint: Paint) -> Iterator[str]:
    for document in documents:
        yield paint.title(document_title(document))
        for label, text in describe_document(document):
            yield f"  {label:<8}{visible(text)}"
        yield from _list_document(document) if extent.sft else _document_text(document, paint)
        if advice := describe_cut(document, extent):
            yield f"  {advice}"
    if not extent.sft:
        yield paint.key(*(role for role in (LEARNED, CONDITION, CONTEXT) if any(one.counts[role] for one in documents)))


def _document_text(document: Document, paint: Paint) -> Iterator[str]:
    for stretch in document.stretches:
        if document.has_text:
            yield f"  ids     {_numbers(stretch.ids[:GLANCE])}{_rest(len(stretch.ids) - GLANCE)}"
        yield f"  {'text' if document.has_text else 'ids':<8}{paint.tokens(stretch.roles, stretch.texts)}"


def _list_document(document: Document) -> Iterator[str]:
    rows = [
        (number, str(token), role, _quoted(text))[: 4 if document.has_text else 3]
        for stretch in document.stretches
        for number, (token, role, text) in enumerate(zip(*stretch[1:], strict=True), stretch.start)
    ]
    header = ("token", "id", "role", "text")[: 4 if document.has_text else 3]
    if rows:
        yield from _token_table(header, rows, document.learned, document.num_tokens)


def _heading(heading: dict[str, Any], paint: Paint) -> Iterator[str]:
    if heading["config"]:
        yield paint.title("Config")
    for key, value in heading["config"].items():
        yield visible(f"  {key}: {setting(value)}")
    yield paint.title("Data")
    for source in heading["sources"]:
        yield f"  {visible(describe_source(source))}"
    special = ", ".join(f"{role} {'none' if token is None else token}" for role, token in heading["special"].items())
    yield f"  special ids: {special}; padded with {heading['pad_id']}"
    steps = heading["steps"] or "endless"
    yield f"  steps: {steps:,}" if isinstance(steps, int) else f"  steps: {steps}"
    yield f"  {paint.key(*_ROLES_IN_A_ROW)}"


def _step(step: Step, extent: Extent, paint: Paint) -> Iterator[str]:
    yield ""
    yield paint.title(f"Step {step.step:,} (epoch {step.epoch})")
    fields = [(name, "" if shape is None else shape, dtype, device) for name, shape, dtype, device in step.fields]
    yield from table_lines(("field", "shape", "dtype", "device"), fields, "  ")
    yield f"  {describe_counts(step.counts)}"
    for row in step.rows:
        yield from _row(row, extent, paint)
    if step.num_rows_left_out:
        yield f"  and {counted(step.num_rows_left_out, 'more row')}; raise {extent.option('max_rows')} to see them"


def _totals(totals: dict[str, Any], paint: Paint) -> Iterator[str]:
    yield ""
    yield paint.title("Totals")
    batches, rows = counted(totals["batches"], "batch"), counted(totals["rows"], "row")
    yield f"  {batches}, {rows}, {totals['filler_rows']:,} filler"
    yield f"  {describe_counts(totals)}"
    slots = totals["tokens"] + totals["padding_tokens"]
    shares = ", ".join(f"{role} {count / slots:.2%}" for role, count in totals["special_tokens"].items())
    yield f"  {totals['mean_row_tokens']:,} tokens in a mean row; shares of all slots: {shares}"


def _row(row: Row, extent: Extent, paint: Paint) -> Iterator[str]:
    title = f"row {row.number} {row.side}".rstrip()
    yield f"  {title}: {describe_counts(row.counts)}"
    windows, most = row.windows(extent, GLANCE), extent.max_display or GLANCE
    yield from _list_row(row, windows) if extent.sft else _row_text(row, windows[0], paint)
    if row.seen.predicts == "decoder":
        yield f"    labels  {_numbers(row.seen.labels[:most])}{_rest(len(row.seen.labels) - most)}"
        yield f"    predict {paint.role(LEARNED, ''.join(row.label_texts[:most]))}"
    if row.seen.moved and row.traces:
        yield "    before the transforms, its columns held:"
    for trace in row.traces[:most]:
        source = f"{trace.source}: " if trace.source else ""
        columns = f"{trace.start}-{trace.stop - 1}"
        yield visible(f"    {columns:<11} {source}{near(trace.origin)} (document {trace.document})")
    if (more := len(row.traces) - most) > 0:
        yield f"    and {more:,} more pieces; raise {extent.option('max_display')} to see them"


def _row_text(row: Row, window: range, paint: Paint) -> Iterator[str]:
    shown = slice(window.start, window.stop)
    yield f"    ids     {_numbers(row.seen.ids[shown])}{_rest(len(row.roles) - window.stop)}"
    if row.seen.predicts != "decoder":
        yield f"    labels  {_numbers(row.seen.labels[shown])}"
    if row.is_weighted:
        yield f"    weights {' '.join(f'{weight:.3g}' for weight in row.seen.weights[shown])}"
    yield f"    text    {paint.tokens(row.roles[shown], row.texts[shown])}"
    if row.seen.predicts == "in_place":
        yield f"    predict {paint.tokens(row.roles[shown], row.label_texts[shown])}"


def _list_row(row: Row, windows: list[range]) -> Iterator[str]:
    columns = [column for window in windows for column in window]
    table: dict[str, Sequence[Any]] = {"column": columns, "id": list(map(str, row.seen.ids[columns]))}
    table["role"] = [row.roles[column] for column in columns]
    if row.seen.predicts != "decoder":
        table["label"] = list(map(str, row.seen.labels[columns]))
    if row.is_weighted:
        table["weight"] = [f"{weight:.3g}" for weight in row.seen.weights[columns]]
    table["text"] = [_quoted(row.texts[column]) for column in columns]
    if row.seen.predicts == "in_place":
        table["predict"] = [_quoted(row.label_texts[at]) if row.roles[at] == LEARNED else "" for at in columns]
    yield from _token_table(list(table), list(zip(*table.values(), strict=True)), row.boundaries, len(row.roles))
    yield f"    {', '.join(f'{row.roles.count(role):,} {role}' for role in _ROLES_IN_A_ROW)}"


def _token_table(header: Sequence[str], rows: Sequence[Any], learned: list[Span], length: int) -> Iterator[str]:
    """A line for each token, whose first cell is its place. Other lines say what is left out and what is learned."""
    notes = {stop: "learning stops" for _, stop in learned} | {start: "learning starts" for start, _ in learned}
    title, *lines = table_lines(header, rows, "    ")
    yield title
    expected = 0
    for (place, *_), line in zip(rows, lines, strict=True):
        if place > expected:
            yield f"    ... {counted(place - expected, 'token')}"
        if place in notes:
            yield f"    -- {notes[place]} --"
        yield line
        expected = place + 1
    if expected < length:
        yield f"    ... {counted(length - expected, 'token')}"
    elif length in notes:
        yield "    -- learning runs to the end --"


def _numbers(ids: np.ndarray | list[int]) -> str:
    return " ".join(map(str, ids))


def _rest(count: int) -> str:
    return f" ... {count:,} more" if count > 0 else ""


def _quoted(text: str) -> str:
    return f'"{text}"' if text else "(part of the next character)"
