"""Warn if a view mixes up a remote store's parts, so that a local shuffle would need many of them at a time."""

from itertools import pairwise

import numpy as np

from agnostic_data.errors import warn
from agnostic_data.layouts.layout import PARTS_TOGETHER
from agnostic_data.store.documents import Table

_NUM_STRETCHES, _NUM_DOCUMENTS = 16, 256  # How many stretches are sampled, and how many documents of each.


def warn_if_scattered(table: Table) -> None:
    """A local shuffle treats each of some stretches of a view as one part. Count the parts that they really lie in."""
    parts = table.parts
    if not parts.remote or table is parts:
        return
    edges = parts.part_starts()
    stretches = list(pairwise(np.unique(table.part_starts()).tolist()))
    most = 0
    for start, stop in stretches[:: len(stretches) // _NUM_STRETCHES + 1]:
        roots = table.roots(np.linspace(start, stop - 1, _NUM_DOCUMENTS, dtype=np.int64))
        most = max(most, len(np.unique(edges.searchsorted(roots, "right"))))
    if most > PARTS_TOGETHER:
        warn(
            f"{parts.name}: this view puts documents of {most:,} parts side by side, so a local shuffle can't keep to "
            "a few parts, and may download each many times. Leave out corpus.shuffle and select in rising order, "
            "or write the view with corpus.save and open that."
        )
