"""Gather the report of all that never reaches a batch: records, the tokens that layouts leave out, and whole rows."""

from collections.abc import Callable
from typing import get_args

import numpy as np

from agnostic_data.batches.pipeline import Pipeline
from agnostic_data.inspect.documents import ids_and_texts
from agnostic_data.inspect.report import (
    CauseLoss,
    DocumentLoss,
    DocumentName,
    DroppedReport,
    LastBatch,
    Options,
    RecordLost,
    RecordsLost,
    Sample,
    SkippedSteps,
    SourceLosses,
    Totals,
)
from agnostic_data.inspect.sources import tallies_of
from agnostic_data.inspect.words import CAUSES
from agnostic_data.layouts.cache import windows
from agnostic_data.layouts.layout import Cause, Losses, Plan
from agnostic_data.order.ramp import Cursor, Ramp
from agnostic_data.order.skips import gaps_of, rows_of
from agnostic_data.order.source import Edition
from agnostic_data.store.documents import Documents

# What a report calls the topics of some notices. The others keep their names.
_NOTICES = {"no reply is learned": "no_reply", "dropped turns": "max_tokens"}
_FAR = 2**40  # So many rows or epochs stand for a run with no end.

Respell = Callable[[object], str]  # Gives a message with its remedies in the form that the user can follow.


def dropped_report(pipeline: Pipeline, max_listed: int, max_ids: int, respell: Respell = str) -> DroppedReport:
    """What each source loses in its first epoch, or in a stream's first era, and which rows no step takes.

    Args:
        pipeline: The whole run. A shard loses the same.
        max_listed: How many documents or records to list for each cause. The counts cover them all.
        max_ids: How many of a document's lost ids to read.
        respell: For the reasons why records were left out.
    """
    sources = []
    for number, source in enumerate(pipeline.rows.sources):
        edition = source.first_edition()
        plan = edition.plan
        totals, causes = _by_cause(edition, max_listed, max_ids)
        sources.append(
            SourceLosses(
                name=source.name,
                sample=Sample(edition.era, source.num_eras) if source.num_eras else None,
                layout=plan.layout.name,
                length=plan.layout.length,
                reshuffle=plan.layout.reshuffle,
                documents=plan.documents.num_documents,
                tokens=plan.documents.num_tokens,
                rows=plan.num_rows,
                before_layout=_before_layout(plan.documents, max_listed, respell),
                totals=totals,
                causes=causes,
                rows_not_drawn=0 if source.num_eras else _rows_not_drawn(pipeline, number, plan.num_rows),
            )
        )
    ramp = Ramp(pipeline.rows.num_rows, pipeline.schedule.sizes, pipeline.schedule.ramp.drop_last)
    return DroppedReport(sources, _last(pipeline, ramp, max_listed), _skip(pipeline, ramp))


def _before_layout(documents: Documents, max_listed: int, respell: Respell) -> list[RecordsLost]:
    """The records that gave no document or lost turns, and the stored documents that a view leaves out."""
    groups = []
    for tally in tallies_of(documents):
        cases = [(str(tally.first), tally.reason)]
        if tally.cause == "on_error":
            cases = [(f"{path}:{line}", reason) for path, line, reason in documents.skipped()]
        if tally.unit == "record":
            listed = [RecordLost(origin, respell(reason)) for origin, reason in cases[:max_listed]]
            groups.append(RecordsLost(_NOTICES.get(tally.cause, tally.cause), tally.count, listed))
    if documents is not documents.base:
        is_used = np.zeros(documents.base.num_documents, bool)
        for numbers, _ in windows(documents):
            is_used[documents.roots(numbers)] = True
        if count := int(np.count_nonzero(~is_used)):
            groups.append(RecordsLost("view", count, []))
    return groups


def _by_cause(edition: Edition, max_listed: int, max_ids: int) -> tuple[Totals, list[CauseLoss]]:
    """The totals, and the causes that take anything."""
    plan, totals = edition.plan, Totals()
    causes = {cause: CauseLoss(cause, CAUSES[cause][1]) for cause in get_args(Cause)}
    for window in windows(plan.documents):
        losses = plan.losses(*window)
        is_hit = np.zeros_like(losses.dropped)
        for cause, (own, starts, stops) in losses.stretches.items():
            if not len(own):
                continue
            found, hit = causes[cause], np.unique(own)
            is_hit[hit] = True
            found.documents += len(hit)
            found.tokens_cut += int((stops - starts)[~losses.dropped[own]].sum())
            found.tokens_dropped += int((stops - starts)[losses.dropped[own]].sum())
            for option, value in _keep(plan, losses, cause, hit).items():
                found.keep[option] = max(value, found.keep.get(option, value))
            for index in hit[: max_listed - len(found.listed)].tolist():
                found.listed.append(_document_loss(edition, losses, cause, index, max_ids))
        totals.documents_cut += int(np.count_nonzero(is_hit & ~losses.dropped & (losses.lengths > 0)))
        totals.documents_dropped += int(np.count_nonzero(losses.dropped))
        totals.documents_empty += int(np.count_nonzero(losses.lengths == 0))
    totals.tokens_cut = sum(found.tokens_cut for found in causes.values())
    totals.tokens_dropped = sum(found.tokens_dropped for found in causes.values())
    return totals, [found for found in causes.values() if found.documents]


def _keep(plan: Plan, losses: Losses, cause: Cause, indices: np.ndarray) -> Options:
    """The layout's options that keep the whole of these documents. It is empty if none does."""
    if cause == "empty":
        return {}
    needs = {option: most for option, values in losses.needs.items() if (most := int(values[indices].max()))}
    return {**plan.layout.options_that_keep_all(), **needs}


def _document_loss(edition: Edition, losses: Losses, cause: Cause, index: int, max_ids: int) -> DocumentLoss:
    plan, (own, starts, stops) = edition.plan, losses.stretches[cause]
    stretches = np.stack([starts, stops], axis=1)[(own == index) & (stops > starts)].tolist()
    document, length = losses.documents[[index]], int(losses.lengths[index])
    start, stop = stretches[0] if stretches else (max(length - 1, 0),) * 2
    ids, texts = ids_and_texts(plan.documents, int(document[0]), range(start, min(stop, start + max_ids)))
    return DocumentLoss(
        document=int(edition.document_numbers(document)[0]),
        origin=plan.documents.origin_of(int(document[0]), start),
        length=length,
        dropped=bool(losses.dropped[index]),
        tokens_lost=sum(stop - start for start, stop in stretches),
        stretches=stretches[:max_ids],
        num_stretches=len(stretches),
        ids=ids,
        text="".join(texts),
        keep=_keep(plan, losses, cause, np.array([index])),
    )


def _rows_not_drawn(pipeline: Pipeline, source: int, num_rows: int) -> int:
    """How many of a source's rows a mixture never reaches. If it stops at an exhausted source, that is per epoch."""
    if pipeline.mixture is None:
        return 0
    epochs = (pipeline.epochs or _FAR) if pipeline.mixture.repeats else 1
    return max(num_rows - pipeline.rows.counts(pipeline.rows.num_rows or _FAR)[source] * epochs, 0)


def _last(pipeline: Pipeline, ramp: Ramp, max_listed: int) -> LastBatch | None:
    if not ramp.drop_last:
        return None
    if ramp.num_rows is None:
        most = max(ramp.sizes.values()) - 1
        return LastBatch(most, False, None, []) if pipeline.rows.open_ended and most else None
    places = np.arange(ramp.places_of(ramp.step_at(Cursor(1)) - 1).stop, ramp.num_rows)
    if not len(places):
        return None
    held = set()
    for edition, _, rows in pipeline.rows.take(0, places).groups():
        numbers = edition.document_numbers(edition.contents(rows).pieces.documents)
        held |= {(edition.source.name, number) for number in numbers.tolist()}
    return LastBatch(len(places), True, len(held), [DocumentName(*name) for name in sorted(held)[:max_listed]])


def _skip(pipeline: Pipeline, ramp: Ramp) -> SkippedSteps | None:
    skips = {steps: rows_of(steps, ramp, Cursor()) for steps in pipeline.schedule.skips}
    num_steps = num_rows = 0
    run_end = Cursor(pipeline.epochs if ramp.num_rows and pipeline.epochs else _FAR)
    for gap in gaps_of(skips, ramp):
        start, stop = min(gap.start, run_end), min(gap.stop, run_end)
        steps = range(ramp.step_at(start), ramp.step_at(stop))
        num_steps += len(steps)
        if ramp.drop_last:  # Every step is full, and the rows at an epoch's end are not the skip's.
            stages = zip(ramp.sizes.items(), [*list(ramp.sizes)[1:], steps.stop], strict=True)
            for (first, size), end in stages:
                num_rows += size * max(min(end, steps.stop) - max(first, steps.start), 0)
        else:
            num_rows += (stop.epoch - start.epoch) * (ramp.num_rows or 0) + stop.row - start.row
    return SkippedSteps(num_steps, num_rows, not pipeline.rows.open_ended) if num_steps else None
