"""The fields that say whose tokens a row holds: the document, the source and the document's columns."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.layouts.contents import Contents

# The extras that every corpus has. Any other name is a column's.
BUILT_IN: dict[str, np.dtype] = {"document": np.dtype(np.int64), "source": np.dtype(np.int32)}


class Extras(NamedTuple):
    """Which extras the kernel builds."""

    types: Mapping[str, np.dtype]
    per_row: bool  # Whether each is ``[sequences]``. Otherwise it is ``[sequences, width]``.

    def in_padding(self, name: str) -> np.generic:
        """The value of an extra where there is no document."""
        return self.types[name].type(-1 if name in BUILT_IN else 0)

    def of_pieces(self, name: str, source: int, contents: Contents) -> np.ndarray:
        """The value of an extra for each piece of one source's sequences."""
        documents = contents.pieces.documents
        if name == "document":
            return contents.layout.document_numbers(documents)
        if name == "source":
            return np.full(len(documents), source, self.types[name])
        stored = contents.layout.table.column(name, documents)
        with np.errstate(over="ignore"):
            values = stored.astype(self.types[name], copy=False)
        if values.dtype.kind == "f" and (spoiled := np.isinf(values) & np.isfinite(stored)).any():
            raise DataError(
                f"The column {name!r} is {stored[spoiled][0]} in document {documents[spoiled][0]}, and batches hold it "
                f"as {values.dtype}, which is too small for that. Scale the column with map= in ad.tokenize."
            )
        return values
