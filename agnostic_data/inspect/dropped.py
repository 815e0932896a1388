"""All that never reaches a batch, as plain data: records, the tokens that layouts leave out, and whole rows."""

from typing import Any, get_args

import numpy as np

from agnostic_data.api.batches import Batches
from agnostic_data.api.corpus import Corpus
from agnostic_data.inspect.corpora import notes_of
from agnostic_data.inspect.documents import ids_and_texts
from agnostic_data.inspect.sampling import sample_of
from agnostic_data.layouts.cache import windows
from agnostic_data.layouts.layout import Cause, Layout, Losses
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor, Ramp
from agnostic_data.order.skips import gaps_of, rows_of
from agnostic_data.store.documents import Table

_TOTALS = ("tokens_cut", "tokens_dropped", "documents_cut", "documents_dropped", "documents_empty")
# What a report calls the topics of some notices. The others keep their names.
_NOTICES = {"no reply is learned": "no_reply", "dropped turns": "max_tokens"}
_FAR = 2**40  # So many rows or epochs stand for a run with no end.


def dropped(batches: Batches, max_listed: int, max_ids: int) -> dict[str, Any]:
    """What each source loses, and which rows no step takes.

    Args:
        batches: The whole run. A shard loses the same.
        max_listed: How many documents or records to list for each cause. The counts cover them all.
        max_ids: How many of a document's lost ids to read.
    """
    order = batches._builder.order
    sources = []
    for number, name in enumerate(order.names):
        layout, sample = _first_layout(order, number)
        table = layout.table
        facts = {"name": name, **sample, "layout": layout.name, "length": layout.length, "reshuffle": layout.reshuffle}
        facts |= {"documents": table.num_documents, "tokens": table.num_tokens, "rows": layout.num_rows}
        facts |= {"before_layout": _before_layout(table, max_listed), **_by_cause(layout, max_listed, max_ids)}
        sources.append({**facts, "rows_not_drawn": _rows_not_drawn(batches, number)})
    ramp = Ramp(order.num_rows, batches._schedule.sizes, batches._schedule.ramp.drop_last)
    return {"sources": sources, "last": _last(order, ramp, max_listed), "skip": _skip(batches, ramp)}


def _first_layout(order: Order, source: int) -> tuple[Layout, dict[str, int]]:
    """A source's layout as its first epoch has it. For a stream it is that of one era, which `sample_of` names."""
    layout, sample = order.layouts[source], dict[str, int]()
    if source in order.streams:
        rows = order.streams[source].rows
        _, sample = sample_of(rows.corpus)
        layout = rows._layout_of(sample["era"])
    return order.in_epoch(layout, source, 0), sample


def _before_layout(table: Table, max_listed: int) -> list[dict[str, Any]]:
    """The records that gave no document or lost turns, and the stored documents that a view leaves out."""
    corpus = Corpus(table)
    groups = []
    for note in notes_of(corpus):
        cases = [(note["first"], note["reason"])]
        if note["cause"] == "on_error":
            cases = [(f"{path}:{line}", why) for path, line, why in corpus.skipped]
        listed = [{"origin": origin, "reason": reason} for origin, reason in cases[:max_listed]]
        if note["unit"] == "record":
            cause = _NOTICES.get(note["cause"], note["cause"])
            groups.append({"cause": cause, "count": note["count"], "listed": listed})
    if table is not table.parts:
        is_used = np.zeros(table.parts.num_documents, bool)
        for documents, _ in windows(table):
            is_used[table.roots(documents)] = True
        if count := int(np.count_nonzero(~is_used)):
            groups.append({"cause": "view", "count": count, "listed": []})
    return groups


def _by_cause(layout: Layout, max_listed: int, max_ids: int) -> dict[str, Any]:
    """The `causes` that take anything, and `totals` in which a document with several causes counts once."""
    totals = dict.fromkeys(_TOTALS, 0)
    causes: dict[Cause, dict[str, Any]] = {}
    for window in windows(layout.table):
        losses = layout.losses(*window)
        is_hit = np.zeros_like(losses.dropped)
        for cause, (own, starts, stops) in losses.stretches.items():
            if not len(own):
                continue
            hit = np.unique(own)
            is_hit[hit] = True
            counts = {"documents": len(hit)}
            counts["tokens_cut"] = int((stops - starts)[~losses.dropped[own]].sum())
            counts["tokens_dropped"] = int((stops - starts)[losses.dropped[own]].sum())
            found = causes.setdefault(cause, {"cause": cause, **dict.fromkeys(counts, 0), "keep": {}, "listed": []})
            for name, count in counts.items():
                found[name] += count
            for option, value in _keep(layout, losses, cause, hit).items():
                found["keep"][option] = max(value, found["keep"].get(option, value))
            for index in hit[: max_listed - len(found["listed"])].tolist():
                found["listed"].append(_entry(layout, losses, cause, index, max_ids))
        totals["documents_cut"] += int(np.count_nonzero(is_hit & ~losses.dropped & (losses.lengths > 0)))
        totals["documents_dropped"] += int(np.count_nonzero(losses.dropped))
        totals["documents_empty"] += int(np.count_nonzero(losses.lengths == 0))
    for name in ("tokens_cut", "tokens_dropped"):
        totals[name] = sum(found[name] for found in causes.values())
    return {"totals": totals, "causes": [causes[cause] for cause in get_args(Cause) if cause in causes]}


def _keep(layout: Layout, losses: Losses, cause: Cause, indices: np.ndarray) -> dict[str, Any]:
    """The layout's options that keep the whole of these documents. It is empty if none does."""
    if cause == "empty":
        return {}
    needs = {option: most for option, values in losses.needs.items() if (most := int(values[indices].max()))}
    return {**layout.options_that_keep_all(), **needs}


def _entry(layout: Layout, losses: Losses, cause: Cause, index: int, max_ids: int) -> dict[str, Any]:
    """What one cause takes from one document. `ids` are the first of its first stretch."""
    own, starts, stops = losses.stretches[cause]
    stretches = np.stack([starts, stops], axis=1)[(own == index) & (stops > starts)].tolist()
    document, length = losses.documents[[index]], int(losses.lengths[index])
    start, stop = stretches[0] if stretches else (max(length - 1, 0),) * 2
    ids, texts = ids_and_texts(layout.table, int(document[0]), range(start, min(stop, start + max_ids)))
    return {
        "document": int(layout.document_numbers(document)[0]),
        "origin": str(Corpus(layout.table).origin(int(document[0]), start)),
        "length": length,
        "dropped": bool(losses.dropped[index]),
        "tokens_lost": sum(stop - start for start, stop in stretches),
        "stretches": stretches[:max_ids],
        "num_stretches": len(stretches),
        "ids": ids,
        "text": "".join(texts),
        "keep": _keep(layout, losses, cause, np.array([index])),
    }


def _rows_not_drawn(batches: Batches, source: int) -> int:
    """How many of a source's rows a mixture never reaches. If it stops at an exhausted source, that is per epoch."""
    order = batches._builder.order
    if order.mix is None or source in order.streams:
        return 0
    epochs = (batches._epochs or _FAR) if order.mix._repeats else 1
    return max(order.layouts[source].num_rows - order.counts(order.num_rows or _FAR)[source] * epochs, 0)


def _last(order: Order, ramp: Ramp, max_listed: int) -> dict[str, Any] | None:
    """The rows that ``last="drop"`` leaves out of the first epoch. For a stream, only a bound is known."""
    if not ramp.drop_last:
        return None
    if order.num_rows is None:
        most = max(ramp.sizes.values()) - 1
        return {"rows": most, "exact": False, "documents": None, "listed": []} if order.lone_stream and most else None
    places = np.arange(ramp.places_of(ramp.step_at(Cursor(1)) - 1).stop, order.num_rows)
    if not len(places):
        return None
    held = set()
    for source, layout, _, rows in order.by_layout(*order.at(0, places)):
        documents = layout.document_numbers(layout.pieces(layout.sequences_of(rows)).documents)
        held |= {(order.names[source], document) for document in documents.tolist()}
    listed = [{"source": name, "document": document} for name, document in sorted(held)[:max_listed]]
    return {"rows": len(places), "exact": True, "documents": len(held), "listed": listed}


def _skip(batches: Batches, ramp: Ramp) -> dict[str, Any] | None:
    """The steps and rows that `skip` leaves out. A stream may end before them, so there these are upper bounds."""
    skips = {steps: rows_of(steps, ramp, Cursor()) for steps in batches._schedule.skips}
    num_steps = num_rows = 0
    run_end = Cursor(batches._epochs if ramp.num_rows and batches._epochs else _FAR)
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
    exact = batches._builder.order.lone_stream is None
    return {"steps": num_steps, "rows": num_rows, "exact": exact} if num_steps else None
