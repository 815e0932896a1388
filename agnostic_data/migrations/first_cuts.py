"""Accept a state that the first release saved for the same documents, in a store whose parts ended elsewhere."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.migrations.fingerprints import fingerprint
from agnostic_data.migrations.first_release import as_first_cut
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.source import RowSource
from agnostic_data.store.documents import Documents


def fits_first_cuts(rows: RowSource, state: Mapping[str, Any]) -> bool:
    """Whether this is such a state. If it is, but its batches would differ from ours, it is refused with the reason."""
    stored = {source.name: source.plan.documents for source in rows.sources if source.plan}
    if len(stored) < len(rows.sources):  # The first release had no streams.
        return False
    cursor = Cursor(state["epoch"], state["rows"])
    now = fingerprint(rows, cursor)
    differing = {key for key, value in now.items() if state[key] != value}
    # Building the earlier stores is slow, so first rule out all that other cuts can't explain.
    explicable = {"corpus", "mixture"}  # A mixture's default weights are its sources' numbers of rows.
    if all(str(saved["shuffle"]).startswith("local") for saved in (state, now)):
        explicable.add("shuffle")
    if "corpus" not in differing or not differing <= explicable:
        return False
    earlier = {name: as_first_cut(documents) for name, documents in stored.items()}
    if fingerprint(rows, cursor, earlier)["corpus"] != state["corpus"]:
        return False
    for ours, theirs in zip(stored.values(), earlier.values(), strict=True):
        if ours.fingerprint == theirs.fingerprint:
            continue
        if not _same_documents(ours, theirs):
            raise _refusal(theirs, "which cut some documents in two where a large file has separators")
        if "shuffle" in differing:
            raise _refusal(theirs, 'whose store had other parts, and shuffle="local" goes by parts')
    return differing == {"corpus"}


def _same_documents(ours: Documents, theirs: Documents) -> bool:
    """Cuts move only the ends of plain text's documents, so loss masks need no check."""
    return np.array_equal(ours.lengths(0, ours.num_documents), theirs.lengths(0, theirs.num_documents)) and all(
        np.array_equal(one.tokens.ids, other.tokens.ids)
        for (_, one), (_, other) in zip(ours.scan(), theirs.scan(), strict=True)
    )


def _refusal(theirs: Documents, reason: str) -> DataError:
    return DataError(
        f"This state was saved by an earlier release, {reason}. To go on, use the store as that release made it: "
        f"call ad.open_corpus({theirs.info.name!r}) in place of ad.tokenize. Or start again, without the state."
    )
