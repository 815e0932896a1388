"""From a block of records to its examples: judge the unused fields, read the used ones, and take the columns."""

from collections.abc import Iterable, Sequence
from operator import itemgetter

import numpy as np

from agnostic_data.build.columns import Column, values_of
from agnostic_data.schemas.schema import Encoder, Examples
from agnostic_data.schemas.unused_fields import UnusedFields
from agnostic_data.sources.blocks import Block
from agnostic_data.store.origins import Notice
from agnostic_data.tokenizers.tokenizer import Tokenizer

_EMPTY = "its response is empty, so this record is left out."


class ExampleReader:
    """Reads the blocks of one task. `also_used` has the fields that the user's filters and columns name."""

    def __init__(
        self,
        encoder: Encoder,
        tokenizer: Tokenizer | None,
        columns: Sequence[Column] = (),
        also_used: Iterable[str] = (),
    ) -> None:
        self._encoder, self._tokenizer, self._columns = encoder, tokenizer, columns
        self._unused = UnusedFields(encoder, also_used)

    @property
    def unused_keys(self) -> list[str]:
        """The keys that nothing reads, in the order in which they were first seen."""
        return list(self._unused.names)

    def read(self, block: Block) -> Examples:
        """The block's examples. Like `Encoder.read`, it raises if any record is bad."""
        notices, weights = [], np.ones(len(block), np.float32)
        for at, verdict in self._unused.verdicts(block):
            if isinstance(verdict, Notice):
                notices.append((at, verdict))
            else:
                weights[at] = verdict
        block, places = _without(block, np.arange(len(block)), [at for at, _ in notices])
        empty = np.flatnonzero(self._encoder.lack_responses(block)).tolist()
        notices += [(int(places[at]), Notice("empty response", _EMPTY)) for at in empty]
        block, places = _without(block, places, empty)
        examples = self._encoder.read(block, self._tokenizer)
        columns = {column.name: values_of(column, block)[examples.records] for column in self._columns}
        notices += [(int(places[at]), notice) for at, notice in examples.notices]
        notices.sort(key=itemgetter(0))
        records = places[examples.records]
        own_weights = weights[records] if (weights != 1).any() else None
        return Examples(examples.items, records, examples.sizes, notices, columns, own_weights)


def _without(block: Block, places: np.ndarray, left_out: list[int]) -> tuple[Block, np.ndarray]:
    if not left_out:
        return block, places
    kept = np.delete(np.arange(len(block)), left_out)
    return block.take(kept), places[kept]
