"""The hashes by which a state of version 1 knows its data. Their bytes are frozen."""

from collections.abc import Sequence
from typing import Any

from agnostic_data.hashing import digest
from agnostic_data.migrations.stream_identity import identity
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.shuffle import ORDER_VERSION
from agnostic_data.store.documents import Table


def fingerprint(order: Order, cursor: Cursor, tables: Sequence[Table] = ()) -> dict[str, Any]:
    """Everything that decided the order up to `cursor`. If given, `tables` stand in for those of the layouts."""
    tables = tables or [layout.table for layout in order.layouts]
    sources = order.sources_begun(cursor)
    mixture = ""
    if order.mix is not None:
        phases = order.phases_begun(cursor)
        shares = [[row, {order.names[source]: weight for source, weight in weights}] for row, weights, _ in phases]
        mixture = digest(shares, [order.num_rows, order.mix._repeats] if cursor.epoch else None)
    layouts = [order.layouts[source].description for source in sources]
    shuffle = str(order.shuffle)
    if order.shuffle == "local":
        edges = [order.neighbourhoods[source][0] for source in sources if source not in order.streams]
        shuffle += f" {digest(*edges)[:16]}"
    streams = {source: eras.rows._stream._eras for source, eras in order.streams.items()}
    streamed = {source: identity(eras, eras._source) for source, eras in streams.items()}
    return {
        "order": ORDER_VERSION,
        "corpus": digest([streamed.get(source) or tables[source].fingerprint for source in sources]),
        "layout": layouts[0] if len(layouts) == 1 else digest(layouts),
        "mixture": mixture,
        "seed": order.seed,
        "shuffle": shuffle if order.pool is None else f"{shuffle}, group_by_length={order.pool}",
    }
