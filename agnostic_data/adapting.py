"""What you need to extend the library with an adapter, a transform or a map. To train a model, you need none of it.

The built-in adapters and objectives use only these names and those in `agnostic_data`, so you can write their like.

An **adapter** turns numpy batches into a framework's arrays.

- `Run` goes through the batches, and saves and restores its position.
- `with_note` puts a value of your own in a state, and `note_of` reads it.
- `batch_spec` describes the batches before any is built, and `for_evaluation` gives those to evaluate on.
- `map_arrays` converts a batch, `holds_ids` says which fields hold ids, and `prefetched` hides the time that takes.
- `check_ranks` refuses ranks that would take their shares from different batches.
- `mask_rule` gives an attention mask as a function, for kernels that never build the whole mask.

A **transform** changes a batch. It is called with a `Batch` and a `Random`, and its `check` method with `RowFacts`.

A **map** changes a record before it is tokenized. Its `check` method is called with `MapFacts`.

All three can report bad input as the library does, with `check_int`, `check_number`, `warn` and `DataError`, which is
`ad.DataError`. `MAX_ID` is the highest token id that a batch can hold.

>>> import agnostic_data as ad
>>> batches = ad.Batches(ad.blocks(ad.Corpus.from_tokens([[1, 2, 3]]), 2), 1, format="xy")
>>> list(Run(batches, deliver=lambda batch: map_arrays(lambda name, array: array.tolist(), batch)))
[([[1, 2]], [[2, 3]])]
"""

from typing import TYPE_CHECKING, Any

from agnostic_data.api.adapting import BatchSpec, batch_spec, check_ranks, for_evaluation
from agnostic_data.api.batches import Run
from agnostic_data.batches.prefetch import prefetched
from agnostic_data.batches.state import note_of, with_note
from agnostic_data.errors import DataError, check_int, check_number, warn
from agnostic_data.formats.arrays import holds_ids, map_arrays
from agnostic_data.formats.masks import mask_rule
from agnostic_data.formats.transforms import Batch, Random, RowFacts
from agnostic_data.store.tokenized import MAX_ID

if TYPE_CHECKING:
    from agnostic_data.build.mapping import MapFacts

__all__ = [
    "MAX_ID",
    "Batch",
    "BatchSpec",
    "DataError",
    "MapFacts",
    "Random",
    "RowFacts",
    "Run",
    "batch_spec",
    "check_int",
    "check_number",
    "check_ranks",
    "for_evaluation",
    "holds_ids",
    "map_arrays",
    "mask_rule",
    "note_of",
    "prefetched",
    "warn",
    "with_note",
]


def __getattr__(name: str) -> Any:
    """`MapFacts` loads the schemas and tokenizers, which an adapter has no use for."""
    if name != "MapFacts":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from agnostic_data.build.mapping import MapFacts

    return MapFacts
