"""Rows as a `datasets.Dataset`, which maps an Arrow file in the cache."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from agnostic_data.batches import pipeline as pipelines
from agnostic_data.batches.finishing import Finisher
from agnostic_data.batches.lengths import Lengths
from agnostic_data.batches.pipeline import Data, Pipeline
from agnostic_data.errors import DataError, advise, check_choice, require, warn
from agnostic_data.hashing import Hasher
from agnostic_data.layouts.layout import Contents, Layout, Plan
from agnostic_data.order.mix import Mixture
from agnostic_data.order.ramp import Ramp
from agnostic_data.order.schedule import Schedule
from agnostic_data.order.source import RowSource
from agnostic_data.ragged import offsets_of
from agnostic_data.storage.checked import recall, seal, warn_of_remaking
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import local_cache_location
from agnostic_data.storage.locks import work_lock
from agnostic_data.store.cache import SavedPlan
from agnostic_data.store.token_columns import (
    WEIGHTS,
)
from agnostic_data.store.tokenized import IGNORED, SIDES

_TOKENS_AT_A_TIME = 1 << 18
_TRL_MAX_LENGTH = 1024  # The default in SFTConfig and RewardConfig.
_READ_BY_TRL = ("seq_lengths", "completion_mask", "assistant_masks", "image", "images")

# Each column's lists, as all their values end to end and the size of each list.
Columns = dict[str, tuple[np.ndarray, np.ndarray]]


def to_dataset(data: Data, ordered: bool) -> Any:
    """What `to_dataset` returns for `Rows` or a `Mix`."""
    # A mixture may use only some of a source's rows, so it draws them at random, as `Batches` does.
    rows = pipelines.ordered(data, seed=0, shuffle=isinstance(data, Mixture))
    check_choice("ordered", ordered, (True, False))
    plans = [source.whole_plan("to_dataset") for source in rows.sources]
    _check(data, plans, ordered)
    datasets = require("datasets", "hf")
    folder = _folder_for(plans)
    # The file is named by its content. A fingerprint leaves out columns, and has only samples of other tools' files.
    hasher, longest = Hasher(), 0
    for message, num_tokens in _messages(data, rows):
        hasher.update(message)
        longest = max(longest, num_tokens)
    key = hasher.hexdigest()
    with work_lock(folder.path(key)):
        saved = _load(folder, key) or _save(folder, key, _messages(data, rows), plans[0].documents.base.fingerprint)
    if longest > _TRL_MAX_LENGTH:
        warn(
            f"The longest row has {longest:,} tokens, and by default TRL cuts or drops those over {_TRL_MAX_LENGTH:,}. "
            f"Set max_length=None in the trainer's config, and use a model that has {longest:,} positions."
        )
    return datasets.Dataset.from_file(folder.path(saved.arrays["rows"].name))


def _check(data: Data, plans: list[Plan], ordered: bool) -> None:
    """Refuse rows that TRL has no columns for, and an order that it won't keep."""
    if data.num_rows is None:
        raise DataError(
            f"This mixture is endless, and a dataset has an end. Pass {advise('num_rows=')}"
            f"{advise(' to ad.mix', elsewhere='')}."
        )
    for layout in (plan.layout for plan in plans):
        corpus_type = layout.info.corpus_type
        if corpus_type.sides == 2 and layout.packed:
            raise DataError(f"TRL has no columns for packed preferences. Use {advise('ad.pad')}.")
        if WEIGHTS in layout.info.token_columns:
            raise DataError("TRL has no column for weights. Give the trainer Batches through TrainerMixin.")
        if corpus_type.kind == "prompt":
            raise DataError("Prompts have no targets, and TRL takes them only as text. Give it corpus.record(i).")
    if isinstance(data, Mixture) and len(data.interleaving.phases) > 1 and not ordered:
        raise DataError(
            "This mixture has phases, which are lost when a trainer shuffles the dataset. Give the trainer Batches "
            "through TrainerMixin, or turn its shuffling off and pass ordered=True."
        )


def _folder_for(plans: list[Plan]) -> Folder:
    """A folder of the cache that holds the rows' plans. Rows that are only in memory use the default cache."""
    cache = next(filter(None, (plan.documents.plan_cache for plan in plans)), None)
    return Folder(os.path.dirname(cache.location) if cache else local_cache_location(None)).child("exports")


def _load(folder: Folder, key: str) -> SavedPlan | None:
    """The description of the cached file. None if that file is missing or damaged."""
    saved = recall(folder, f"{key}.json", SavedPlan)
    if saved is None or folder.holds(blob := saved.arrays["rows"]):
        return saved
    if folder.size(blob.name) is not None:
        warn_of_remaking(folder.path(blob.name))
    return None


def _save(folder: Folder, key: str, messages: Iterator[tuple[Any, int]], fingerprint: str) -> SavedPlan:
    with folder.create(f"{key}.arrow") as writer:
        for message, _ in messages:
            writer.write(message)
    saved = SavedPlan({"rows": writer.blob}, {}, fingerprint)
    folder.write(f"{key}.json", seal(saved))
    folder.remove_unfinished(key)
    return saved


def _messages(data: Data, rows: RowSource) -> Iterator[tuple[Any, int]]:
    """An Arrow stream, which is a schema and then batches of a few rows. Each comes with its longest row's length."""
    arrow = require("pyarrow", "hf")
    layouts = {source.name: source.layout for source in rows.sources}
    first, num_rows = rows.sources[0].layout, rows.num_rows or 0
    size = min(num_rows, max(1, _TOKENS_AT_A_TIME // first.length))
    packed = any(layout.packed for layout in layouts.values())
    schedule = Schedule(rows, Ramp(num_rows, {0: size}, drop_last=False), {})
    by_token = [
        name for name in first.info.token_columns if all(name in one.info.token_columns for one in layouts.values())
    ]
    finisher = Finisher(layouts, 0, None, None, None, by_token, (first.length,))
    pipeline = Pipeline(data, schedule, 1, finisher, "fixed", Lengths.uncut(first.length), filler=False)
    types = _column_types(list(layouts.values()))
    for step, real in enumerate(pipeline.serve(0, 1)):
        places = np.arange(step * size, min((step + 1) * size, num_rows))
        columns = _reward_columns(real) if first.sequences_per_row == 2 else _sft_columns(real, packed, by_token)
        if clashes := {*types, *by_token} & {*(columns.keys() - by_token), "labels", *_READ_BY_TRL}:
            raise DataError(
                f"The corpus has a column {min(clashes)!r}, a name that has its own meaning for TRL. Give it "
                f"another name with {advise('map=')} in ad.tokenize, or leave it out of {advise('columns=')}."
            )
        arrays = {name: _list_array(arrow, *column) for name, column in columns.items()}
        batch = arrow.RecordBatch.from_pydict(arrays | _corpus_columns(arrow, rows, places, types))
        if step == 0:
            yield batch.schema.serialize(), 0
        yield batch.serialize(), max(int(sizes.max()) for _, sizes in columns.values())


def _list_array(arrow: Any, values: Any, sizes: np.ndarray) -> Any:
    if getattr(values, "ndim", 1) == 2:
        values = arrow.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
    return arrow.ListArray.from_arrays(offsets_of(sizes).astype(np.int32), values)


def _column_types(layouts: list[Layout]) -> dict[str, np.dtype]:
    """Every column of any source. One that is text in some source is text in all."""
    tables = [layout.info.column_types for layout in layouts]
    names = dict.fromkeys(name for types in tables for name in types)
    return {name: functools.reduce(np.promote_types, (one[name] for one in tables if name in one)) for name in names}


def _corpus_columns(arrow: Any, source: RowSource, places: np.ndarray, types: dict[str, np.dtype]) -> dict[str, Any]:
    """The columns' values for the documents of the rows at these places. They are null where a source has none."""
    if not types:
        return {}
    kinds = {name: arrow.string() if kind.hasobject else arrow.from_numpy_dtype(kind) for name, kind in types.items()}
    rows, chunks = [], {name: list[Any]() for name in types}
    for (_, plan, _), indices, own in source.take(0, places).groups():
        layout = plan.layout
        contents = Contents(plan, own * layout.sequences_per_row)  # The sides of a preference share their values.
        sequences, starts, stops = contents.piece_columns()
        documents = contents.pieces.documents[starts < stops]
        rows.append(indices[sequences[starts < stops]])
        for name, kind in kinds.items():
            has_it = name in layout.info.column_types
            values = arrow.array(plan.documents.column(name, documents)) if has_it else arrow.nulls(len(documents))
            chunks[name].append(values.cast(kind, safe=False))
    row_of_value = np.concatenate(rows)
    in_order = np.argsort(row_of_value, kind="stable")
    columns = {name: arrow.concat_arrays(chunks[name]).take(in_order) for name in types}
    if all(one.layout.one_per_sequence for one in source.sources):
        return columns
    sizes = np.bincount(row_of_value, minlength=len(places))
    return {name: _list_array(arrow, values, sizes) for name, values in columns.items()}


def _reward_columns(batch: Mapping[str, np.ndarray]) -> Columns:
    return {f"{side}_ids": _lists(batch[f"{side}_input_ids"], batch[f"{side}_segment_ids"] > 0) for side in SIDES}


def _sft_columns(batch: Mapping[str, np.ndarray], packed: bool, by_token: list[str]) -> Columns:
    # A label stands one place after its target, so we add a column for the target of a row's last position.
    learned, targets = batch["loss_weights"] != 0, batch["targets"]
    ids = np.hstack([batch["input_ids"], targets[:, -1:]])
    labels = np.pad(np.where(learned, targets, IGNORED), ((0, 0), (1, 0)), constant_values=IGNORED)
    segments = np.hstack([batch["segment_ids"], batch["segment_ids"][:, -1:] * learned[:, -1:]])
    is_token = segments > 0
    columns = {"input_ids": _lists(ids, is_token), "labels": _lists(labels, is_token)}
    for name in by_token:
        columns[name] = _lists(np.insert(batch[name], 0, 0, axis=1), is_token)
    if packed:
        is_start = is_token & (np.diff(segments, prepend=0) != 0)
        starts = np.flatnonzero(is_start[is_token])
        columns["seq_lengths"] = np.diff(starts, append=is_token.sum()), is_start.sum(axis=1)
    return columns


def _lists(field: np.ndarray, is_token: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return field[is_token], is_token.sum(axis=1)
