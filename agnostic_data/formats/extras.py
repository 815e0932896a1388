"""Check the extras that a user asks for against the corpora and the format, before any batch is built."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from agnostic_data.batches.extra_fields import BUILT_IN, Extras
from agnostic_data.batches.fields import FIELDS
from agnostic_data.errors import DataError, excerpt, listing, suggest
from agnostic_data.formats.format import Format
from agnostic_data.layouts.layout import Layout


def checked_names(extras: Any) -> tuple[str, ...]:
    """The names in the argument `extras`, each once."""
    if extras is None:
        return ()
    names = list(extras) if isinstance(extras, Iterable) and not isinstance(extras, str) else [extras]
    if isinstance(extras, Mapping) or not all(isinstance(name, str) for name in names):
        raise DataError(f'extras is {excerpt(extras)}. Pass a list of names, such as ["document", "source"].')
    return tuple(dict.fromkeys(map(str, names)))


def extras_for(names: tuple[str, ...], format: Format, sources: Mapping[str, Layout]) -> Extras:
    """What the kernel must build: the extras in `names`, and the columns that the format reads."""
    types = {}
    for name in dict.fromkeys((*names, *format.columns)):
        if name == "loss_weights":  # The kernel has it already.
            continue
        if name in (*FIELDS, *format.own_keys):
            raise DataError(
                f"extras has {name!r}, which is the name of one of the batch's own fields. Leave it out. "
                "If you mean a column, give it another name with map= in ad.tokenize."
            )
        if name not in BUILT_IN:
            reader = "extras" if name in names else "The format"
            stored = np.result_type(*(_column_type(name, reader, *source) for source in sources.items()))
            # JAX would round float64 and PyTorch would not, so their batches would differ.
            types[name] = np.dtype(np.float32) if stored.kind == "f" else stored
            continue
        types[name] = BUILT_IN[name]
        columns = (layout.table.parts.column_types.get(name) for layout in sources.values())
        # A batch can't hold a column of text, so that is no doubt. But "source" would say nothing outside a mixture.
        if any(one is not None and (one.kind in "biuf" or (name == "source" and "" in sources)) for one in columns):
            raise DataError(
                f"extras has {name!r}, which is both the number of each token's {name} and a column. For the column, "
                "give it another name with map= in ad.tokenize. For the number, leave it out of columns=."
            )
    return Extras(types, per_row=all(layout.name == "pad" for layout in sources.values()))


def _column_type(name: str, reader: str, source: str, layout: Layout) -> np.dtype:
    """The type of a column that a batch can hold. `reader` is what asks for it, and `source` is "" outside a mix."""
    types = layout.table.parts.column_types
    owner = f"the source {source!r}" if source else "the corpus"
    if name not in types:
        others = f" Its columns are {listing(types)}." if types else ""
        raise DataError(
            f"{reader} needs the column {name!r}, which {owner} lacks.{suggest(name, [*BUILT_IN, *types])}{others} "
            f"Pass columns={[*types, name]!r} to ad.tokenize. If the records have no such field, add it with map=."
        )
    if types[name].kind not in "biuf":
        raise DataError(
            f"{reader} needs the column {name!r}, which is text in {owner}, and a batch holds only numbers. "
            "Number the values in ad.tokenize, as in "
            f"map=lambda record: {{**record, {name!r}: names.index(record[{name!r}])}}."
        )
    return types[name]
