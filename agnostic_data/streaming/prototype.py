"""A tiny table with a stream's traits, against which layouts and formats check their arguments."""

from functools import partial
from typing import Any

import numpy as np

from agnostic_data.build.columns import as_arrays, values_of, with_floats
from agnostic_data.build.running import named_fields
from agnostic_data.build.source import ScannedSource, first_result
from agnostic_data.corpus.memory import InMemory
from agnostic_data.hashing import Hasher
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.schema import Encoder
from agnostic_data.schemas.unused_fields import UnusedFields
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.manifest import token_type
from agnostic_data.store.tokenized import PLAIN, CorpusType
from agnostic_data.tokenizers.loading import from_definition
from agnostic_data.tokenizers.python_tokenizer import PythonTokenizer
from agnostic_data.tokenizers.tokenizer import Definition, Tokenizer, Vocabulary


class Prototype(InMemory):
    """A table of one made-up record. Its corpus type and column types are those of the source's first records."""

    def __init__(self, source: ScannedSource, tokenizer: Tokenizer | None, skipping: bool, fingerprint: str) -> None:
        corpus_type, first_values = _traits(source, tokenizer, skipping)
        self._values = with_floats(source, first_values)
        ids = [[0]] * corpus_type.sides
        super().__init__(ids, None if corpus_type.kind == "text" else ids)
        self.name, self.fingerprint, self.corpus_type = source.files[0].label, fingerprint, corpus_type
        self.vocabulary = tokenizer.vocabulary if tokenizer else Vocabulary()
        self.dtype = np.dtype(token_type(self.vocabulary.size)).newbyteorder("<")
        self._tokens = np.zeros(self.num_tokens, self.dtype).tobytes()
        self.column_types = {name: values.dtype for name, values in self._values.items()}
        self.tokenizer_hash = Hasher(tokenizer.definition.data).hexdigest() if tokenizer else None
        self._tokenizer: Tokenizer | Definition | None = tokenizer
        load = partial(from_definition, tokenizer.definition) if tokenizer else None
        traits = (self.vocabulary, self.dtype, self.column_types, self.tokenizer_hash)
        self.info = CorpusInfo(self.name, corpus_type, *traits, load, tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        """A tokenizer travels as its definition, unless it is written in Python and has none to be loaded from."""
        if isinstance(self._tokenizer, Tokenizer) and not isinstance(self._tokenizer, PythonTokenizer):
            return {**self.__dict__, "_tokenizer": self._tokenizer.definition}
        return self.__dict__

    @property
    def tokenizer(self) -> Tokenizer | None:
        if isinstance(self._tokenizer, Definition):
            self._tokenizer = from_definition(self._tokenizer)
        return self._tokenizer

    def read_column(self, name: str, documents: np.ndarray) -> np.ndarray:
        return self._values[name].repeat(len(documents))


def _traits(
    source: ScannedSource, tokenizer: Tokenizer | None, skipping: bool
) -> tuple[CorpusType, dict[str, np.ndarray]]:
    def of_record(format: str, record: Any) -> tuple[CorpusType, dict[str, np.ndarray]]:
        UnusedFields(source.encoder, Notices(), named_fields(source.columns, source.filters)).keeps(record)
        corpus_type = _corpus_type(source.encoder, record, tokenizer)
        return corpus_type, as_arrays(source.columns, [values_of(source.columns, record, format)])

    return first_result(of_record, source.options, source.files, skipping, source.filters, source.mapper)


def _corpus_type(encoder: Encoder, record: Any, tokenizer: Any) -> CorpusType:
    """The type of a store that held only this record."""
    corpus_type = encoder.corpus_type
    examples = list(encoder.read(record, tokenizer, Notices()))
    if corpus_type.kind == "pair" and examples:
        masks = encoder.encode(examples, tokenizer).masks
        if masks is None or (masks.conditions == PLAIN).all():
            corpus_type = CorpusType("text")
    return corpus_type._replace(templated=True) if tokenizer and encoder.are_finished(examples) else corpus_type
