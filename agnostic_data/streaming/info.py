"""What all the eras of a stream have in common, as its first records show it."""

from functools import partial
from typing import Any

import numpy as np

from agnostic_data.build.columns import as_arrays, values_of, with_floats
from agnostic_data.build.running import named_fields
from agnostic_data.build.source import ScannedSource, first_result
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


def stream_info(source: ScannedSource, tokenizer: Tokenizer | None, skipping: bool) -> CorpusInfo:
    corpus_type, first_values = _traits(source, tokenizer, skipping)
    vocabulary = tokenizer.vocabulary if tokenizer else Vocabulary()
    dtype = np.dtype(token_type(vocabulary.size)).newbyteorder("<")
    column_types = {name: values.dtype for name, values in with_floats(source, first_values).items()}
    traits = (source.files[0].label, corpus_type, vocabulary, dtype, column_types)
    if tokenizer is None:
        return CorpusInfo(*traits)
    # A tokenizer travels as its definition, unless it is written in Python and has none to be loaded from.
    load = partial(_loaded, tokenizer if isinstance(tokenizer, PythonTokenizer) else tokenizer.definition)
    return CorpusInfo(*traits, Hasher(tokenizer.definition.data).hexdigest(), load, tokenizer)


def _loaded(tokenizer: Tokenizer | Definition) -> Tokenizer:
    return from_definition(tokenizer) if isinstance(tokenizer, Definition) else tokenizer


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
