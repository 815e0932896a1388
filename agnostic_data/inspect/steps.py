"""Gather what the inspector shows of a run and of its steps."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from agnostic_data.formats.masks import Kind, pair_by_pair, rule
from agnostic_data.inspect import runs as inspection
from agnostic_data.inspect.corpora import shaping
from agnostic_data.inspect.report import CONTEXT, LEARNED, PADDING, Field, MaskPicture, Row, Seen, Step, added
from agnostic_data.inspect.runs import Inspectable, mask_kind_of
from agnostic_data.inspect.text import token_texts
from agnostic_data.schemas.token_masks import IGNORED
from agnostic_data.store.tokenized import SIDES
from agnostic_data.tokenizers.tokenizer import Tokenizer

_PICTURE_SIDE = 256


def mask_picture(batches: Inspectable, row: Row, kind: Kind | None = None, block: int | None = None) -> MaskPicture:
    """By default, the kind of mask is the one that the format or the noise is meant for.

    A long row is sampled, so that its whole mask is never built.
    """
    kind = kind or (mask_kind_of(batches) if row.seen.predicts == "next" else "bidirectional")
    length = len(row.roles)
    side = min(length, _PICTURE_SIDE)
    columns = np.linspace(0, length - 1, side).round().astype(np.int64)
    segments, conditions, positions = row.seen.segments, row.seen.conditions, row.seen.positions
    fields = {"segment_ids": segments[None], "condition_mask": conditions[None], "positions": positions[None]}
    allowed = pair_by_pair(rule(kind, block=block), fields)(0, columns[:, None], columns[None, :])
    is_learned = np.array(row.roles)[columns] == LEARNED
    roles = np.select([segments[columns] == 0, is_learned], [PADDING, LEARNED], CONTEXT)
    hidden = [
        (query, key, width)
        for query, seen in enumerate(allowed.tolist())
        for is_allowed, key, width in _runs(seen)
        if not is_allowed
    ]
    return MaskPicture(kind, side, list(_runs(roles.tolist())), hidden)


def _runs(values: Iterable[Any]) -> Iterator[tuple[Any, int, int]]:
    """The value, start and length of each run of equal values."""
    start = 0
    for value, run in itertools.groupby(values):
        length = len(list(run))
        yield value, start, length
        start += length


def heading(settings: dict[str, Any], batches: Inspectable, sources: list[inspection.Source]) -> dict[str, Any]:
    """The facts about the whole run and its sources."""
    return {
        "config": settings,
        "sources": [_source_facts(source) for source in sources],
        "special": _special_ids(batches),
        "pad_id": inspection.pad_id_of(batches),
        "steps": inspection.num_steps(batches),
    }


def _source_facts(source: inspection.Source) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": source.name}
    if source.num_eras is not None:
        facts |= {"era": source.era, "eras": source.num_eras}
    if source.corpus is not None:
        facts |= {"documents": len(source.corpus), "tokens": source.corpus.num_tokens}
        facts |= {"rows": source.num_rows, "fill": source.fill, **shaping(source.corpus)}
    if source.drawn is not None:
        facts["drawn"] = source.drawn._asdict()
    return facts


def _special_ids(batches: Inspectable) -> dict[str, int | None]:
    return msgspec.structs.asdict(inspection.special_of(batches))


def describe_fields(batch: Any, name: str = "") -> list[Field]:
    """The shape, type and device of each array in a batch, however it is nested."""
    if isinstance(batch, Mapping | tuple | list):
        members = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
        return [field for key, value in members for field in describe_fields(value, f"{name}.{key}".lstrip("."))]
    if not hasattr(batch, "shape"):
        return [Field(name, None, f"{type(batch).__name__} {batch}", "")]
    if hasattr(batch, "devices"):
        device = ", ".join(sorted(f"{one.platform}:{one.id}" for one in batch.devices()))
    else:
        device = str(getattr(batch, "device", ""))
    return [Field(name, list(batch.shape), str(batch.dtype), device)]


def inspect_step(batches: Inspectable, step: int, drawn: Any, max_rows: int) -> Step:
    """Describe a step and its first rows. `drawn` is its batch as the model gets it, in the user's format."""
    contents = inspection.step_contents(batches, step, max_rows)
    special = _special_ids(batches)
    tokenizer = inspection.tokenizer_of(batches)
    side_names = SIDES if len(contents.sides) == 2 else ("",)
    rows = []
    for number in range(min(max_rows, len(contents.sides[0].ids))):
        for side_number, side in enumerate(contents.sides):
            one = side.row(number)
            traces = [trace for trace in contents.traces if trace.row == number]
            if len(contents.sides) == 2:  # A preference's chosen document is even, and its rejected one is odd.
                traces = [trace for trace in traces if trace.document % 2 == side_number]
            texts = token_texts(one.ids.tolist(), tokenizer), _label_texts(one, tokenizer)
            rows.append(Row(number, side_names[side_number], one, _roles(one), *texts, traces, _count(one, special)))
    token_counts = added([_count(side, special) for side in contents.sides])
    counts = {"rows": contents.num_rows, "filler_rows": contents.num_filler_rows, **token_counts}
    return Step(step, contents.epoch, describe_fields(drawn), rows, counts)


def _roles(row: Seen) -> list[str]:
    learned = np.zeros(row.ids.shape, bool) if row.predicts == "decoder" else row.weights != 0
    return np.select([learned, row.segments > 0], [LEARNED, CONTEXT], PADDING).tolist()


def _label_texts(row: Seen, tokenizer: Tokenizer | None) -> list[str]:
    if row.predicts == "next":
        return []
    if row.predicts == "decoder":
        texts = iter(token_texts(row.labels[row.labels != IGNORED].tolist(), tokenizer))
        return ["" if label == IGNORED else next(texts) for label in row.labels.tolist()]
    # The other tokens are decoded too, since a label may be only part of a character.
    return token_texts(np.where(row.labels == IGNORED, row.ids, row.labels).tolist(), tokenizer)


def _count(rows: Seen, special: dict[str, int | None]) -> dict[str, Any]:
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
    return {
        "tokens": real.size,
        "padding_tokens": num_padding,
        "trained_tokens": int(rows.num_trained.sum()),
        "special_tokens": {**special_counts, "pad": num_padding},
    }
