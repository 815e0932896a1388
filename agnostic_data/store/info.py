"""What a corpus is, without its documents. Layouts and formats are checked against this alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from agnostic_data.store.tokenized import CorpusType, Definition, PairForm, Vocabulary


class Decoder(Protocol):
    """What the core asks of a tokenizer. It never encodes."""

    definition: Definition

    def decode(self, ids: Sequence[int]) -> str: ...

    def token_bytes(self, token: int) -> bytes: ...

    def newlines_in(self, token: int) -> int: ...

    def pair_form(self, eos: int) -> PairForm: ...


@dataclass(frozen=True, eq=False)
class CorpusInfo:
    """What all the documents of a corpus or a stream have in common."""

    name: str  # What messages call the corpus.
    corpus_type: CorpusType
    vocabulary: Vocabulary
    dtype: np.dtype  # The type of the ids that `Documents.gather` returns.
    column_types: Mapping[str, np.dtype] = field(default_factory=dict)  # Each is bool, int64, float64 or object.
    tokenizer_hash: str | None = None  # A hash of the data in the tokenizer's `Definition`.
    load_tokenizer: Callable[[], Decoder | None] | None = None
    live_tokenizer: Decoder | None = None  # If set, it is used in place of loading one. It stays in this process.
    token_columns: Mapping[str, np.dtype] = field(default_factory=dict)  # See token_columns.py.

    @cached_property
    def tokenizer(self) -> Decoder | None:
        """The tokenizer that made the ids, if it is known. It is loaded when it is first asked for."""
        return self.live_tokenizer or (self.load_tokenizer() if self.load_tokenizer else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return CorpusInfo, tuple(
            None if one.name == "live_tokenizer" else getattr(self, one.name) for one in fields(self)
        )
