"""The hashes by which a state of version 1 knows its data. Their bytes are frozen."""

from collections.abc import Mapping
from typing import Any

from agnostic_data.hashing import digest
from agnostic_data.migrations.stream_identity import identity
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.shuffle import ORDER_VERSION
from agnostic_data.order.source import RowSource, Source
from agnostic_data.order.stored import StoredRows
from agnostic_data.order.stream import StreamedRows
from agnostic_data.store.documents import Documents
from agnostic_data.streaming.era_cache import EraCache
from agnostic_data.streaming.eras import Eras


def fingerprint(rows: RowSource, cursor: Cursor, instead: Mapping[str, Documents] = {}) -> dict[str, Any]:
    """Everything that decided the order up to `cursor`. `instead` has other documents for some sources, by name."""
    sources, options, phases, ending = rows.describe(cursor)
    mixture = ""
    if phases:
        names = [source.name for source in sources]
        shares = [
            [row, {name: one for name, one in zip(names, weights, strict=True) if one}] for row, weights in phases
        ]
        mixture = digest(shares, [ending["num_rows"], ending["when_exhausted"] == "repeat"] if ending else None)
    layouts = [source.layout.description for source in sources]
    shuffle = str(options["shuffle"])
    if shuffle == "local":
        edges = [one.neighbourhoods[0] for one in sources if isinstance(one, StoredRows) and one.neighbourhoods]
        shuffle += f" {digest(*edges)[:16]}"
    if pool := options.get("group_by_length"):
        shuffle += f", group_by_length={pool}"
    return {
        "order": ORDER_VERSION,
        "corpus": digest([instead[one.name].fingerprint if one.name in instead else data_hash(one) for one in sources]),
        "layout": layouts[0] if len(layouts) == 1 else digest(layouts),
        "mixture": mixture,
        "seed": sources[0].seed,
        "shuffle": shuffle,
    }


def data_hash(source: Source) -> str:
    if source.plan:
        return source.plan.documents.fingerprint
    eras = eras_in(source)
    return identity(eras, eras.recipe)


def eras_in(source: Source) -> Eras:
    """The files and settings behind a source that has no plan."""
    assert isinstance(source, StreamedRows) and isinstance(source.stream.eras, EraCache)
    return source.stream.eras.eras
