"""What a state of version 1 may have called a stream, before the user added an argument that settles a doubt.

Such an argument leaves the documents as they were, so the state still belongs to them. Loading checks that on the era
that the state is in.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from agnostic_data.build.columns import Column
from agnostic_data.build.filters import Filters, with_filtered_columns
from agnostic_data.build.source import ScannedSource
from agnostic_data.chat.encoder import ChatEncoder
from agnostic_data.migrations.stream_identity import identity
from agnostic_data.schemas.pair import PairEncoder
from agnostic_data.schemas.schema import Encoder
from agnostic_data.schemas.sides import INSTRUCTION, choose_sides
from agnostic_data.schemas.tokens import TokensEncoder
from agnostic_data.schemas.unused_fields import BEARINGS
from agnostic_data.sources.types import MAX_RECORD_BYTES, ReadOptions, plain_name
from agnostic_data.streaming.eras import Eras
from agnostic_data.streaming.identity import DETECTED
from agnostic_data.streaming.slices import Slicing


def former_identities(eras: Eras) -> list[str]:
    """The stream's identity, and those from before the user added an argument that changed no document."""
    sources = (eras._source._replace(options=options) for options in _readings(eras))
    return list(dict.fromkeys(identity(eras, former) for source in sources for former in _unsettled(source)))


def _readings(eras: Eras) -> Iterator[ReadOptions]:
    """The options, and the same without any that name what is detected or raise the limit, if the slices stay."""
    options = eras._source.options
    defaults = {**dict.fromkeys(DETECTED), "max_record_bytes": MAX_RECORD_BYTES}
    choices = [dict.fromkeys([getattr(options, name), default]) for name, default in defaults.items()]
    for values in itertools.product(*choices):
        former = replace(options, **dict(zip(defaults, values, strict=True)))
        if np.array_equal(Slicing(eras._files, former, eras._seed, eras._era_bytes)._counts, eras._slicing._counts):
            yield former


def _unsettled(source: ScannedSource) -> Iterator[ScannedSource]:
    """The source, and the same without each argument that may have been added to settle a doubt."""
    ways = itertools.product(_encoders(source.encoder), _columns(source.columns), (source.filters, _active(source)))
    for encoder, columns, filters in ways:
        options = with_filtered_columns(replace(source.options, filtered=UNSET), filters)
        yield (former := source._replace(options=options, encoder=encoder, columns=columns, filters=filters))
        if source.mapper is not None:
            for plain_text in (False, True):
                yield former._replace(mapper=None, options=replace(options, plain_text=plain_text, whole_records=False))


def _columns(columns: tuple[Column, ...]) -> Iterator[tuple[Column, ...]]:
    yield columns
    yield tuple(column for column in columns if plain_name(column.name) not in BEARINGS)
    for number in (column for column in columns if column.kind == "number"):  # It was text if it began with "NA".
        yield tuple(column._replace(kind="string") if column is number else column for column in columns)


def _encoders(encoder: Encoder) -> Iterator[Encoder]:
    yield encoder
    if not encoder.fields_were_named:
        return
    yield (detected := replace(encoder, fields_were_named=False))
    if isinstance(detected, TokensEncoder) and detected.labels == detected.companions.get("labels"):
        yield replace(detected, labels=None)
    if isinstance(detected, PairEncoder | ChatEncoder) and isinstance(prompt := detected.sides.prompt, str):
        name, responses = detected.sides.schema_name, detected.sides.responses
        sides = choose_sides(name, {}, None, prompt, responses)
        yield (detected := replace(detected, sides=replace(sides, rivals=(INSTRUCTION,)) if name == "Pair" else sides))
        if isinstance(detected, ChatEncoder):
            yield replace(detected, reads_history=True)


def _active(source: ScannedSource) -> Filters | None:
    """The filters without the conditions that every record meets."""
    alternatives = [
        tuple(one for one in conditions if one.operator != "not in" or one.values)
        for conditions in (source.filters.alternatives if source.filters else ())
    ]
    return Filters(tuple(alternatives)) if alternatives and all(alternatives) else None
