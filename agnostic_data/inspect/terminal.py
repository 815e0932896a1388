"""Draw a report for a terminal, line by line."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.style import Style

from agnostic_data.errors import counted, listing
from agnostic_data.inspect import words
from agnostic_data.inspect.report import (
    CONDITION,
    CONTEXT,
    GLANCE,
    LEARNED,
    PADDING,
    CauseLoss,
    Document,
    DocumentLoss,
    DocumentsReport,
    Drawn,
    DroppedReport,
    Extent,
    FindReport,
    Recipe,
    Refusal,
    Report,
    Row,
    SourceLosses,
    SourceStats,
    Span,
    StatsReport,
    StepsReport,
)
from agnostic_data.inspect.text import near, setting, table_lines, visible

_STYLES = {LEARNED: "bold green", CONDITION: "magenta", CONTEXT: "blue", PADDING: "dim"}
_MARKS = {LEARNED: "«{}»", CONDITION: "⟦{}⟧", CONTEXT: "{}", PADDING: "‹{}›"}
_ROLES_IN_A_ROW = (LEARNED, CONTEXT, PADDING)
_LOSSES = ("tokens_cut", "tokens_dropped", "documents_split", "documents_dropped")
_MOST_STEPS = 12  # How many are listed for one document.
_MOST_SOURCES = 10  # With more, `stats` leaves out each one's tables.
_LONGEST_BAR = 40

Lines = Iterator[str]


class Terminal:
    """Control characters in the data are spelled out, so the only escape codes are our own.

    Args:
        extent: How much to show.
        coloured: Whether colours tell a token's role, or else marks. By default, colours if stdout has them.
        as_settings: Spells a section's options as the user would pass them.
    """

    def __init__(
        self,
        extent: Extent,
        coloured: bool | None = None,
        as_settings: Callable[[str, Any], str] = "{}={}".format,
    ) -> None:
        if coloured is None:
            console = Console(force_jupyter=False)
            coloured = console.color_system is not None and not console.no_color and not console.legacy_windows
        self._extent, self._coloured, self._as_settings = extent, coloured, as_settings

    def print(self, report: Report) -> None:
        """A character that the output's encoding lacks is spelled out."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        for line in self.lines(report):
            print(line.encode(encoding, "backslashreplace").decode(encoding))

    def lines(self, report: Report) -> Lines:
        match report:
            case StepsReport():
                return self._steps(report)
            case DocumentsReport():
                return self._documents(report.documents)
            case FindReport():
                return map(visible, _found(report))
            case DroppedReport():
                return map(visible, self._dropped(report))
            case StatsReport():
                return map(visible, self._stats(report))

    def _title(self, text: str) -> str:
        return Style(bold=True).render(visible(text)) if self._coloured else visible(text)

    def _role(self, role: str, text: str) -> str:
        text = visible(text)
        return Style.parse(_STYLES[role]).render(text) if self._coloured else _MARKS[role].format(text)

    def _key(self, *roles: str) -> str:
        return "key: " + " ".join(self._role(role, role) for role in roles)

    def _tokens(self, roles: Sequence[str], texts: Sequence[str]) -> str:
        runs = itertools.groupby(zip(roles, texts, strict=True), lambda token: token[0])
        return "".join(self._role(role, "".join(text for _, text in run)) for role, run in runs)

    def _documents(self, documents: list[Document]) -> Lines:
        for document in documents:
            yield self._title(words.document_title(document))
            for label, text in words.describe_document(document):
                yield f"  {label:<8}{visible(text)}"
            if self._extent.sft:
                yield from _list_document(document)
                continue
            for _, ids, roles, texts, values in document.stretches:
                if document.has_text:
                    yield f"  ids     {_numbers(ids[:GLANCE])}{_rest(len(ids) - GLANCE)}"
                yield f"  {'text' if document.has_text else 'ids':<8}{self._tokens(roles, texts)}"
                most = self._extent.max_display or GLANCE
                yield from (f"  {line}{_rest(len(ids) - most)}" for line in _value_lines(values, slice(most)))
            if advice := words.describe_cut(document, self._extent):
                yield f"  {advice}"
        if not self._extent.sft:
            yield self._key(*(r for r in (LEARNED, CONDITION, CONTEXT) if any(one.counts[r] for one in documents)))

    def _steps(self, report: StepsReport) -> Lines:
        if report.config:
            yield self._title("Config")
        yield from (visible(f"  {key}: {setting(value)}") for key, value in report.config.items())
        yield self._title("Data")
        yield from (f"  {visible(words.describe_source(source))}" for source in report.sources)
        special = ", ".join(f"{role} {'none' if token is None else token}" for role, token in report.special.items())
        yield f"  special ids: {special}; padded with {report.pad_id}"
        num_steps = report.steps or "endless"
        yield f"  steps: {num_steps:,}" if isinstance(num_steps, int) else f"  steps: {num_steps}"
        yield f"  {self._key(*_ROLES_IN_A_ROW)}"
        for step in report.batches:
            yield from ("", self._title(f"Step {step.step:,} (epoch {step.epoch})"))
            fields = [(one.name, "" if one.shape is None else one.shape, one.dtype, one.device) for one in step.fields]
            yield from table_lines(("field", "shape", "dtype", "device"), fields, "  ")
            yield f"  {words.describe_counts(step.counts)}"
            for row in step.first_rows:
                yield from self._row(row)
            if more := step.num_rows_left_out:
                yield f"  and {counted(more, 'more row')}; raise {self._extent.option('max_rows')} to see them"
        if self._extent.in_python:  # `show` has one step, whose own counts are the totals.
            return
        totals, counts = report.summary, report.summary.counts
        yield from ("", self._title("Totals"))
        yield f"  {counted(totals.batches, 'batch')}, {counted(totals.rows, 'row')}, {totals.filler_rows:,} filler"
        yield f"  {words.describe_counts(counts)}"
        slots = counts.tokens + counts.padding_tokens
        shares = ", ".join(f"{role} {count / slots:.2%}" for role, count in counts.special_tokens.items())
        yield f"  {totals.mean_row_tokens:,} tokens in a mean row; shares of all slots: {shares}"

    def _row(self, row: Row) -> Lines:
        title = f"row {row.number} {row.side}".rstrip()
        yield f"  {title}: {words.describe_counts(row.counts)}"
        windows, most = row.windows(self._extent, GLANCE), self._extent.max_display or GLANCE
        yield from _list_row(row, windows) if self._extent.sft else self._row_text(row, windows[0])
        if row.predicts == "decoder":
            yield f"    labels  {_numbers(row.arrays.labels[:most])}{_rest(len(row.arrays.labels) - most)}"
            yield f"    predict {self._role(LEARNED, ''.join(row.label_texts[:most]))}"
        if row.moved and row.traces:
            yield "    before the transforms, its columns held:"
        for trace in row.traces[:most]:
            columns = f"{trace.start}-{trace.stop - 1}"
            yield visible(
                f"    {columns:<11} {words.named(trace.source)}{near(trace.origin)} (document {trace.document})"
            )
        if (more := len(row.traces) - most) > 0:
            yield f"    and {more:,} more pieces; raise {self._extent.option('max_display')} to see them"

    def _row_text(self, row: Row, window: range) -> Lines:
        shown = slice(window.start, window.stop)
        yield f"    ids     {_numbers(row.arrays.ids[shown])}{_rest(len(row.roles) - window.stop)}"
        if row.predicts != "decoder":
            yield f"    labels  {_numbers(row.arrays.labels[shown])}"
        if row.is_weighted:
            yield f"    weights {' '.join(f'{weight:.3g}' for weight in row.arrays.weights[shown])}"
        yield from (f"    {line}" for line in _value_lines(row.values, shown))
        yield f"    text    {self._tokens(row.roles[shown], row.texts[shown])}"
        if row.predicts == "in_place":
            yield f"    predict {self._tokens(row.roles[shown], row.label_texts[shown])}"

    def _dropped(self, report: DroppedReport) -> Lines:
        for number, source in enumerate(report.sources):
            if number:
                yield ""
            yield from self._losses(source)
        if lines := list(self._rows_in_no_step(report)):
            yield from ("", *lines)
        elif not any(source.causes or source.before_layout for source in report.sources):
            is_sample = any(source.sample for source in report.sources)
            yield "Nothing is lost in what was read." if is_sample else "Nothing is lost."

    def _losses(self, source: SourceLosses) -> Lines:
        size = f"{counted(source.documents, 'document')} and {counted(source.tokens, 'token')}"
        rows = f"{counted(source.rows, 'row')} of {source.length:,}"
        yield f"{words.named(source.name, source.sample)}{size}, which {source.layout} puts in {rows}."
        for group in source.before_layout:
            unit, fate = words.BEFORE_LAYOUT.get(group.cause, ("record", f"left out or cut ({group.cause})"))
            yield f"Before the layout: {counted(group.count, unit)} {fate}."
            yield from (f"  {near(record.origin)}: {record.reason}" for record in group.listed)
            if group.cause == "on_error":
                yield from _not_listed(group.count, len(group.listed))
        if not source.causes:
            yield "The layout keeps every token."
            return
        if source.reshuffle:
            yield "These are the first epoch's losses. With reshuffle, each epoch loses other tokens."
        totals = source.totals
        table = [
            (words.CAUSES[one.cause][0], one.documents, one.tokens_cut, one.tokens_dropped) for one in source.causes
        ]
        num_documents = totals.documents_cut + totals.documents_dropped + totals.documents_empty
        table.append(("in all", num_documents, totals.tokens_cut, totals.tokens_dropped))
        yield from ("", *table_lines(("cause", "documents", "tokens cut", "tokens dropped"), table))
        for cause in source.causes:
            yield from self._cause(cause)

    def _cause(self, cause: CauseLoss) -> Lines:
        yield ""
        yield f"{words.CAUSES[cause.cause][0].capitalize()}: {counted(cause.documents, 'document')}. {cause.reason}"
        if cause.keep:
            yield f"To keep them whole, pass {self._as_settings('layout', cause.keep)}."
        else:
            yield "No length would keep them. Mend their records, or take them out."
        for loss in cause.listed:
            place = f"document {loss.document}, {near(loss.origin)}"
            yield f"  {place}: {_describe_loss(loss)}" if loss.length else f"  {place}"
            if loss.ids:
                yield f'    lost: "{loss.text}"{"..." if loss.tokens_lost > len(loss.ids) else ""}'
            if loss.keep != cause.keep:
                settings = self._as_settings("layout", loss.keep)
                yield f"    kept whole by {settings}" if loss.keep else "    no length would keep it"
        yield from _not_listed(cause.documents, len(cause.listed))

    def _rows_in_no_step(self, report: DroppedReport, by_source: bool = True) -> Lines:
        for source in report.sources:
            if source.rows_not_drawn and by_source:
                yield (
                    f"The mixture leaves out {source.rows_not_drawn:,} of the {counted(source.rows, 'row')} of "
                    f"{source.name!r}. To draw more of them, raise its weight or make the mixture longer."
                )
        if last := report.last:
            left_out = f"up to {counted(last.rows, 'row')} in each epoch"
            if last.documents is not None:
                names = [f"{one.source} {one.document}".lstrip() for one in last.listed]
                names += ["..."] * (len(names) < last.documents)
                held = f"{counted(last.documents, 'document')} ({', '.join(names)})"
                left_out = f"{counted(last.rows, 'row')} of the first epoch, with text of {held}"
            remedy = self._as_settings("batches", {"last": "pad"})
            yield f"Dropping the short last batch leaves out {left_out}. To keep it, pass {remedy}."
        if skip := report.skip:
            left_out = f"{'' if skip.exact else 'up to '}{counted(skip.steps, 'step')}"
            yield f"skip leaves out {left_out}, with {counted(skip.rows, 'row')}. To keep them, take skip out."

    def _stats(self, report: StatsReport) -> Lines:
        are_few = len(report.sources) <= _MOST_SOURCES
        for source in report.sources:
            size = f"{counted(source.contents.documents, 'document')}, {counted(source.contents.tokens, 'token')}"
            lines = [*(_source_tables(source) if are_few else ()), *_source_notes(source)]
            if lines or not report.mixture:
                yield from (
                    words.named(source.name, source.sample) + size + words.describe_shaping(source.contents),
                    *lines,
                )
        if not are_few:
            yield "Each source's lengths and layouts are left out here. To see them, pass --json."
        if report.mixture:
            yield from ("", *_recipe(report.mixture), "")
        if isinstance(report.run, Refusal):
            return
        if report.run:
            yield from self._rows_in_no_step(report.run, are_few)
        if not any(source.warnings for source in report.sources):
            yield "No likely mistakes found."


def _recipe(recipe: Recipe) -> Lines:
    """A line for each source. Its columns are for the whole mixture, and then for each phase if there are several."""
    parts = {"": recipe.total} if recipe.total else {}
    if len(recipe.phases) > 1 or not parts:
        parts |= {f"{number}: ": phase for number, phase in enumerate(recipe.phases, 1)}
    names = sorted({name for phase in recipe.phases for name in phase.sources})
    table: dict[str, list[Any]] = {"source": names}
    for label, part in parts.items():
        sizes = [counted(count, unit) for count, unit in ((part.rows, "row"), (part.tokens, "token")) if count]
        title = f"Phase {label}from row {part.first_row:,}," if label else "The mixture has"
        yield f"{title} {' and '.join(sizes) or 'with no end'}."
        drawn = [part.sources.get(name, Drawn(0)) for name in names]
        if part.tokens is None:
            table[f"{label}rows"] = [f"{one.share:.2%}" if one.share else None for one in drawn]
        table |= {f"{label}{unit}": [getattr(one, unit) for one in drawn] for unit in ("tokens", "epochs")}
    table = {title: cells for title, cells in table.items() if any(cells)}
    yield from ("", *table_lines(list(table), zip(*table.values(), strict=True)))


def _source_tables(source: SourceStats) -> Lines:
    yield from (
        "",
        *table_lines(["percentile", *map(str, source.percentiles)], [["tokens", *source.percentiles.values()]]),
    )
    most = max(count for _, _, count in source.histogram)
    bars = [(low, high, count, "#" * math.ceil(_LONGEST_BAR * count / most)) for low, high, count in source.histogram]
    yield from ("", *table_lines(("from", "to", "documents", ""), bars))
    rows = []
    for trial in source.layouts:
        fill = f"{trial.stats.fill:.2%}" if trial.stats and trial.rows else ""
        rows.append(
            (trial.length, trial.layout, trial.rows, fill, *(getattr(trial.stats, one, None) for one in _LOSSES))
        )
    yield from (
        "",
        *table_lines(("length", "layout", "rows", "fill", *(one.replace("_", " ") for one in _LOSSES)), rows),
    )
    for error in dict.fromkeys(trial.error for trial in source.layouts):
        if error and "gives no rows" not in error:  # The table shows that much.
            yield f"Refused: {error.partition('. ')[0]}."
    yield ""


def _source_notes(source: SourceStats) -> Lines:
    if source.notes:
        yield "Left out or handled:"
    for tally in source.notes:
        amount = f"{counted(lost.amount, lost.amount_unit)} in " if (lost := tally.amount) and lost.amount else ""
        first = f", first at {near(tally.first)}" if tally.first else ""
        yield f"  {tally.cause}: {amount}{counted(tally.count, tally.unit)}{first}: {tally.reason}"
    if source.unused_keys:
        yield f"Unused keys: {listing(source.unused_keys, 40)}"
    yield from (f"warning: {text}" for text in source.warnings)


def _found(report: FindReport) -> Lines:
    yield f'"{report.text}" is in {counted(report.num_documents, "document")}.'
    if len(report.searches) > 1:
        yield from (f"  {words.place(one.split, one.source)}: {one.num_documents:,}" for one in report.searches)
    yield from (f"  {place}: not searched, since it is a stream" for place in report.not_searched)
    for hit in report.documents:
        document = "A document" if hit.document is None else f"Document {hit.document}"
        times = f", {hit.num_matches:,} times" if hit.num_matches > 1 else ""
        yield from ("", f"{document} ({words.place(hit.split, hit.source)}), {near(hit.origin)}{times}")
        yield f"  {hit.excerpt.before}>>{hit.excerpt.match}<<{hit.excerpt.after}"
        if report.is_shard and hit.status in ("cut", "dropped"):
            yield "  In no step of epoch 0 on this rank. To search every rank, leave out --rank and --world-size."
        elif not hit.steps:
            yield f"  In no step of epoch 0. {words.WHY_IN_NO_STEP[hit.status]}"
        elif hit.steps == hit.document_steps:
            yield f"  In {_steps_listed(hit.steps)} of epoch 0."
        else:
            yield f"  In {_steps_listed(hit.steps)} of epoch 0. The document is in {_steps_listed(hit.document_steps)}."
    if more := report.num_documents - len(report.documents):
        yield from ("", f"{counted(more, 'more document')} not shown. Raise --num-samples to see more.")


def _steps_listed(steps: list[int]) -> str:
    more = f" and {len(steps) - _MOST_STEPS:,} more" if len(steps) > _MOST_STEPS else ""
    return f"{'steps' if len(steps) > 1 else 'step'} {', '.join(map(str, steps[:_MOST_STEPS]))}{more}"


def _describe_loss(loss: DocumentLoss) -> str:
    length = counted(loss.length, "token")
    if not loss.tokens_lost:
        return f"loses only the EOS after its {length}"
    if loss.tokens_lost == loss.length:
        return f"loses all {length}"
    where = f"from token {loss.stretches[0][0]:,}"
    if loss.num_stretches > 1:
        where = f"in {loss.num_stretches:,} stretches, the first {where}"
    return f"loses {loss.tokens_lost:,} of {length}, {where}"


def _not_listed(count: int, num_listed: int) -> Lines:
    if count > num_listed:
        yield f"  {count - num_listed:,} not listed. To list them all, pass --max-rows {count}."


def _list_document(document: Document) -> Lines:
    rows = [
        (number, str(token), role, *[_quoted(text)] * document.has_text, *map(words.token_value, own))
        for start, ids, roles, texts, values in document.stretches
        for number, (token, role, text, *own) in enumerate(zip(ids, roles, texts, *values.values(), strict=True), start)
    ]
    header = ("token", "id", "role", *["text"] * document.has_text, *document.eos_values)
    if rows:
        yield from _token_table(header, rows, document.learned, document.num_tokens)


def _list_row(row: Row, windows: list[range]) -> Lines:
    columns = [column for window in windows for column in window]
    table: dict[str, Sequence[Any]] = {"column": columns, "id": list(map(str, row.arrays.ids[columns]))}
    table["role"] = [row.roles[column] for column in columns]
    if row.predicts != "decoder":
        table["label"] = list(map(str, row.arrays.labels[columns]))
    if row.is_weighted:
        table["weight"] = [f"{weight:.3g}" for weight in row.arrays.weights[columns]]
    table["text"] = [_quoted(row.texts[column]) for column in columns]
    if row.predicts == "in_place":
        table["predict"] = [_quoted(row.label_texts[at]) if row.roles[at] == LEARNED else "" for at in columns]
    values = (map(words.token_value, one[columns]) for one in row.values.values())
    lines = list(zip(*table.values(), *values, strict=True))
    yield from _token_table([*table, *row.values], lines, row.boundaries, len(row.roles))
    yield f"    {', '.join(f'{row.roles.count(role):,} {role}' for role in _ROLES_IN_A_ROW)}"


def _token_table(header: Sequence[str], rows: Sequence[Any], learned: list[Span], length: int) -> Lines:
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


def _value_lines(values: Mapping[str, Any], shown: slice) -> Lines:
    return (f"values  {visible(name)}: {' '.join(map(words.token_value, one[shown]))}" for name, one in values.items())


def _numbers(ids: np.ndarray | list[int]) -> str:
    return " ".join(map(str, ids))


def _rest(count: int) -> str:
    return f" ... {count:,} more" if count > 0 else ""


def _quoted(text: str) -> str:
    return f'"{text}"' if text else "(part of the next character)"
