"""Gather the report of some steps. Whatever the transforms returned is read as inputs and what to predict."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from agnostic_data.batches.fields import Extras
from agnostic_data.batches.pipeline import Pipeline
from agnostic_data.batches.progress import usage
from agnostic_data.batches.token_values import blank_of
from agnostic_data.batches.tracing import traces_of
from agnostic_data.formats.masks import Kind
from agnostic_data.inspect.report import (
    CONTEXT,
    LEARNED,
    PADDING,
    Arrays,
    Counts,
    Field,
    Predicts,
    Row,
    Sample,
    Source,
    Step,
    StepsReport,
    Summary,
)
from agnostic_data.inspect.sources import contents_of, histogram
from agnostic_data.inspect.text import token_texts
from agnostic_data.layouts.layout import Plan
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.tokenized import IGNORED, SIDES


class _Side(NamedTuple):
    """A step's rows after the transforms and before the format. Padded preferences have two."""

    arrays: Arrays
    predicts: Predicts
    moved: bool


def steps_report(
    pipeline: Pipeline,
    batches: Iterable[tuple[int, object]],
    max_rows: int,
    config: Mapping[str, object] | None = None,
    with_histogram: bool = False,
    mask: Kind | None = None,
    block: int | None = None,
) -> StepsReport:
    """Describe some steps, and the first rows of each.

    Args:
        pipeline: The run, or one shard of it.
        batches: Each step's number, and its batch as the model gets it.
        max_rows: How many rows of each step to trace and decode.
        config: The settings to show.
        with_histogram: Whether to read the length of every document.
        mask: The attention mask to picture. By default, the one that the format or the noise is meant for.
        block: The tokens in a block of that mask.
    """
    first = pipeline.rows.sources[0]
    special = msgspec.structs.asdict(first.info.vocabulary.special)
    steps = [_step(pipeline, step, batch, max_rows, special, mask) for step, batch in batches]
    sources, plans = zip(*_sources(pipeline, steps[-1].step), strict=True)
    lengths = [plan.documents.lengths(0, plan.documents.num_documents) for plan in plans if plan and with_histogram]
    rows, filler_rows = sum(step.rows for step in steps), sum(step.filler_rows for step in steps)
    counts = sum((step.counts for step in steps), Counts())
    return StepsReport(
        config=config or {},
        sources=list(sources),
        special=special,
        pad_id=first.layout.frame.pad,
        steps="unknown" if pipeline.rows.open_ended and pipeline.epochs else pipeline.num_steps,
        batches=steps,
        summary=Summary(len(steps), rows, filler_rows, counts, round(counts.tokens / max(rows - filler_rows, 1), 1)),
        histogram=histogram(np.concatenate(lengths)) if lengths else [],
        block=block,
    )


def _sources(pipeline: Pipeline, step: int) -> Iterator[tuple[Source, Plan | None]]:
    """Each source as it stands once this step is taken, and the plan that its figures are from."""
    drawn = usage(pipeline.schedule, pipeline.schedule.cursor_before(step + 1))
    places = pipeline.schedule.places_of(step)
    own = pipeline.own_places(places)
    selection = pipeline.rows.take(places.epoch, own[own < places.stop])
    in_step = {edition.source.name: edition for edition, _, _ in selection.groups()}
    for source in pipeline.rows.sources:
        edition = in_step.get(source.name)
        plan = source.plan or (edition.plan if edition else None)
        sample = Sample(edition.era if edition else None, source.num_eras) if source.num_eras else None
        figures = (contents_of(plan.documents), plan.num_rows, plan.stats.fill, drawn.get(source.name)) if plan else ()
        yield Source(source.name, sample, *figures), plan


def _step(
    pipeline: Pipeline, step: int, batch: object, max_rows: int, special: dict[str, int | None], mask: Kind | None
) -> Step:
    places = pipeline.schedule.places_of(step)
    fields, numbers = pipeline.fields(places)
    before = {name: fields[name].copy() for name in fields}  # A transform may write to the arrays that it gets.
    after = pipeline.finisher_of(places).transformed(fields, places.epoch, numbers)
    extras = pipeline.finisher.extras
    sides = [
        _side(
            {name: array[number :: len(after)] for name, array in before.items()},
            {name: side[name] for name in side if name not in extras.by_token},  # Such `labels` are classes, not ids.
        )
        for number, side in enumerate(after)
    ]
    infos = [source.info for source in pipeline.rows.sources]
    info = next((one for one in infos if one.tokenizer), infos[0])  # Some sources may have come as ids.
    values = [_values(extras, *side) for side in zip(after, sides, strict=True)]
    traces = traces_of(pipeline, places, max_rows)
    rows = []
    for number in range(min(max_rows, len(sides[0].arrays.ids))):
        for side, (arrays, predicts, moved) in enumerate(sides):
            row = Arrays(*(array[number] for array in arrays))
            learned = np.zeros(row.ids.shape, bool) if predicts == "decoder" else row.weights != 0
            rows.append(
                Row(
                    number=number,
                    side=SIDES[side] if len(sides) == 2 else "",
                    arrays=row,
                    predicts=predicts,
                    moved=moved,
                    mask=mask or (pipeline.finisher.format.mask_kind if predicts == "next" else "bidirectional"),
                    roles=np.select([learned, row.segments > 0], [LEARNED, CONTEXT], PADDING).tolist(),
                    texts=token_texts(row.ids.tolist(), info),
                    label_texts=_label_texts(row, predicts, info),
                    values={name: array[number] for name, array in values[side].items()},
                    # A preference's chosen document is even, and its rejected one is odd.
                    traces=[one for one in traces if one.row == number and one.document % len(sides) == side],
                    counts=_counts(row, special),
                )
            )
    filler_places = int(np.count_nonzero(pipeline.own_places(places) >= places.stop))
    filler_rows = filler_places * pipeline.lengths.rows_per_place(places.planned)
    counts = sum((_counts(side.arrays, special) for side in sides), Counts())
    return Step(step, places.epoch, _fields(batch), len(numbers), filler_rows, counts, rows)


def _side(before: Mapping[str, np.ndarray], after: Mapping[str, Any]) -> _Side:
    """Describe a batch, given its fields before the transforms and after them.

    Fields that a transform dropped are taken from `before`, if they still fit.
    """
    ids = np.asarray(after.get("input_ids", before["input_ids"]))
    if not _are_tokens(ids):
        return _side(before, before)

    def field(name: str, otherwise: Any, *other_names: str) -> np.ndarray:
        found: tuple[Any, ...] = (*(after.get(one) for one in (name, *other_names)), before.get(name))
        return np.asarray(next((one for one in found if np.shape(one) == ids.shape), np.full(ids.shape, otherwise)))

    segments = field("segment_ids", 1, "attention_mask").astype(np.int32)
    if len(ids) == len(before["input_ids"]):  # A filler row's attention_mask has a 1, for the kernels' sake.
        segments = segments * before["segment_ids"].any(axis=1, keepdims=True)
    predicts: Predicts
    labels = np.asarray(after.get("labels", ()))
    if _are_tokens(labels) and len(labels) == len(ids):
        all_weights = weights = (labels != IGNORED).astype(np.float32)
        if _agree(labels, ids, weights) and "noise_mask" not in after:
            predicts = "next"
        else:
            is_aligned = "noise_mask" in after or _agree(labels, before["input_ids"], weights)
            predicts = "in_place" if is_aligned and labels.shape == ids.shape else "decoder"
    else:
        labels = field("targets", IGNORED)
        all_weights = weights = field("loss_weights", 0.0)
        is_unshifted = _agree(labels, before["input_ids"], weights) and not _agree(labels, before["targets"], weights)
        predicts = "in_place" if "noise_mask" in after or is_unshifted else "next"
        if predicts == "next":
            labels, weights = (np.pad(array[:, :-1], ((0, 0), (1, 0))) for array in (labels, weights))
    arrays = Arrays(
        ids=ids,
        segments=segments,
        positions=field("positions", np.arange(ids.shape[1]), "position_ids"),
        conditions=field("condition_mask", False) != 0,
        labels=np.where(weights != 0, labels, np.int64(IGNORED)),
        weights=weights,
        num_trained=np.count_nonzero(all_weights, axis=1),
    )
    return _Side(arrays, predicts, moved=predicts == "decoder" or ids.shape != before["input_ids"].shape)


def _values(extras: Extras, fields: Mapping[str, Any], side: _Side) -> dict[str, np.ndarray]:
    """A side's fields that have a value for each token, with each value moved to its own token."""
    values = {}
    for name in extras.types:
        if name in extras.by_token and (array := np.asarray(fields.get(name, ()))).shape[:2] == side.arrays.ids.shape:
            if not (extras.in_place or extras.as_labels):
                array = np.roll(array, 1, axis=1)
                array[:, 0] = blank_of(name, in_place=False)
            values[name] = array
    return values


def _are_tokens(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.dtype.kind in "iu"


def _agree(labels: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> bool:
    """Whether every label that has a weight is the id in the same column."""
    return labels.shape == ids.shape and bool(((labels == ids) | (weights == 0)).all())


def _fields(batch: Any, name: str = "") -> list[Field]:
    """The shape, type and device of each array in a batch, however it is nested."""
    if isinstance(batch, Mapping | tuple | list):
        members = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
        return [field for key, value in members for field in _fields(value, f"{name}.{key}".lstrip("."))]
    if not hasattr(batch, "shape"):
        return [Field(name, None, f"{type(batch).__name__} {batch}", "")]
    if hasattr(batch, "devices"):
        device = ", ".join(sorted(f"{one.platform}:{one.id}" for one in batch.devices()))
    else:
        device = str(getattr(batch, "device", ""))
    return [Field(name, list(batch.shape), str(batch.dtype), device)]


def _label_texts(row: Arrays, predicts: Predicts, info: CorpusInfo) -> list[str]:
    if predicts == "next":
        return []
    if predicts == "decoder":
        texts = iter(token_texts(row.labels[row.labels != IGNORED].tolist(), info))
        return ["" if label == IGNORED else next(texts) for label in row.labels.tolist()]
    # The other tokens are decoded too, since a label may be only part of a character.
    return token_texts(np.where(row.labels == IGNORED, row.ids, row.labels).tolist(), info)


def _counts(rows: Arrays, special: dict[str, int | None]) -> Counts:
    """Count tokens by kind. Padding is found from the segments, since the pad id is often the EOS id too."""
    real = rows.ids[rows.segments > 0]
    num_padding = rows.ids.size - real.size
    # An id with several roles is counted once, under the last of them in this list.
    role_of_id = {special[role]: role for role in ("mask", "unk", "bos", "eos")}
    special_counts = {
        role: int(np.count_nonzero(real == token)) if role_of_id.get(token) == role else 0
        for role, token in special.items()
        if token is not None
    }
    return Counts(real.size, num_padding, int(rows.num_trained.sum()), Counter({**special_counts, "pad": num_padding}))
