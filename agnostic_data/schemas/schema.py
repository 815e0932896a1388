"""What every schema is: the user's options, a way to recognise its records, and a way to make its encoder.

To add a kind of record, subclass `Schema` and `Encoder` in a new file, and list the schema in `detection.SCHEMAS`.
A schema's public names are the user's options. So the hooks that a subclass fills in are private, and only the
functions at the end of this file call them.
"""

import dataclasses
import itertools
import typing
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from agnostic_data.errors import DataError, check_choice, check_int, excerpt
from agnostic_data.schemas.fields import Field, top_level_names
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.types import LongText, ReadOptions, plain_name
from agnostic_data.store.origins import Notice
from agnostic_data.store.tokenized import CorpusType, Tokenized
from agnostic_data.tokenizers.tokenizer import Tokenizer

Template = str | dict[str, str]
Allowed = bool | Sequence[str] | None


@dataclasses.dataclass(slots=True)
class Examples:
    """What a block's records give. An example is whatever `Encoder.encode` needs to make one document."""

    items: Any  # The examples, in a form that only their encoder knows, and that can be sliced.
    records: np.ndarray  # [examples]: the place of each one's record in the block.
    sizes: np.ndarray  # [examples]: in characters or ids. They decide where parts end. A `LongText` has -1.
    # What was rightly left out or changed, each with its record's place, in that order.
    notices: list[tuple[int, Notice]] = dataclasses.field(default_factory=list)
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [examples] each, of Python objects.
    weights: np.ndarray | None = None  # [examples]: the weight of each one's record, unless all are 1.

    def __len__(self) -> int:
        return len(self.records)

    def cut(self, start: int, stop: int) -> "Examples":
        """Some of the examples, without the notices."""
        part = slice(start, stop)
        columns = {name: values[part] for name, values in self.columns.items()}
        weights = None if self.weights is None else self.weights[part]
        return Examples(self.items[part], self.records[part], self.sizes[part], [], columns, weights)


def items_of(batch: Sequence[Examples]) -> list[Any]:
    """A batch's examples, for an encoder that keeps them in lists."""
    return list(itertools.chain.from_iterable(examples.items for examples in batch))


class Encoder(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """Turns records into documents, in two steps: `read` takes a block, and `encode` a batch of what it gave.

    An encoder is plain data, with every field name settled. So it can be sent to a worker, and its hash is part of
    the cache key. The tokenizer is large, so it is passed to each call instead.
    """

    fields_were_named: bool = False  # If so, the user means the others to be left out.
    doubts_spellings: bool = False  # Whether the user has yet to say what such spellings mean.

    needs_tokenizer: ClassVar[bool] = True

    if typing.TYPE_CHECKING:  # Each encoder of text has `allow_special`, and all but the plainest have `sides`.

        def __getattr__(self, name: str) -> Any: ...

    @property
    def corpus_type(self) -> CorpusType:
        """What layouts need to know about the documents."""
        return CorpusType("text")

    @property
    def schema_name(self) -> str:
        """The schema to name in advice."""
        return str(self.sides.schema_name) if hasattr(self, "sides") else "Text"

    def by_spelling(self, block: Block) -> Iterable[tuple["Encoder", int, Block]]:
        """Each run of records that have one spelling: an encoder with their fields, where they start, and the run."""
        return [(self, 0, block)]

    def lack_responses(self, block: Block) -> np.ndarray:
        """Whether each record has nothing to learn in a response that was only detected, as in a table's total row."""
        if self.fields_were_named or not hasattr(self, "sides"):
            return np.zeros(len(block), bool)
        return np.concatenate([encoder.sides.lack_responses(run) for encoder, _, run in self.by_spelling(block)])

    @abstractmethod
    def read(self, block: Block, tokenizer: Any) -> Examples:
        """The examples of a block's records.

        This raises `RecordError` if any record is bad. Its message is exact only for a block of one record, so the
        caller tries smaller blocks. How records fall into blocks must change nothing else.
        """

    @abstractmethod
    def encode(self, batch: Sequence[Examples], tokenizer: Any) -> Tokenized:
        """The documents of examples from one block or several. It is too late to refuse a record here."""

    def are_finished(self, batch: Sequence[Examples]) -> bool:
        """Whether any of these examples already has its special tokens, so that layouts should add no BOS or EOS."""
        return False

    @abstractmethod
    def texts(self, block: Block) -> Sequence[str | LongText]:
        """The records' own words, without any template, to train a tokenizer on."""

    @abstractmethod
    def used_fields(self) -> Iterable[Field]:
        """Every field of a record that `read` uses. `UnusedFields` checks whether the others matter."""

    def spelled_out(self, record: Any, added: dict[str, str]) -> str | None:
        """A schema for an error to suggest, such as ``ad.Pair(prompt="q", response="a")``, or None if none would work.

        It names the fields that this encoder reads. `added` maps more keys to "prompt" or "response", and the
        suggested schema puts their text in front of that side.
        """
        return None


class Schema(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower, repr_omit_defaults=True):
    """The base of `Text`, `Pair` and the rest. A field that the user left as None is detected from the first record."""

    _field_arguments: ClassVar[tuple[str, ...]] = ()  # The arguments that name a field of the record.
    _usual_keys: ClassVar[tuple[str, ...]] = ()  # Every key that this schema looks for when it detects fields.
    # Other keys that it reads. Unlike the usual keys, they don't show which row of a table is its header.
    _extra_keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _detects(cls, record: Any) -> bool:
        """Whether the record is of this kind, for a user who passed no schema."""
        return False

    @classmethod
    def _claims(cls, record: Any) -> bool:
        """Whether the record is surely of this kind. Every schema is asked this before any is asked `_detects`."""
        return False

    @property
    def _needs_a_record(self) -> bool:
        """Whether `_encoder` has to see the source's first record. If not, it is given None."""
        return True

    @property
    def _names_fields(self) -> bool:
        """Whether the user named any field."""
        defaults = type(self)()
        return any(getattr(self, argument) != getattr(defaults, argument) for argument in self._field_arguments)

    @abstractmethod
    def _encoder(self, record: Any, tokenizer: Tokenizer | None) -> Encoder:
        """The encoder for a source that starts with `record`. Raises `RecordError` if that record is unclear."""

    def _read_options(self, options: ReadOptions) -> ReadOptions:
        """The user's options, with what the readers should know of this schema."""
        fields: list[Field | None] = [getattr(self, argument) for argument in self._field_arguments]
        names = {name for field in fields if field is not None for name in top_level_names(field)}
        columns = sorted(name for name in names if isinstance(name, str))
        numbered = any(isinstance(name, int) for name in names)
        return msgspec.structs.replace(options, plain_text=False, columns=tuple(columns), numbered=numbered)

    def __post_init__(self) -> None:
        for argument in msgspec.structs.fields(self):
            self._check_argument(argument.name, getattr(self, argument.name), argument.type)

    def _check_argument(self, name: str, value: Any, annotation: Any) -> None:
        if name == "allow_special":
            msgspec.structs.force_setattr(self, name, _checked_tokens(value))
        elif name in ("joined", "per_turn"):
            check_choice(name, value, (None, False, True))
        elif typing.get_origin(annotation) is Literal:
            check_choice(name, value, typing.get_args(annotation))
        elif annotation is bool:
            check_choice(name, value, (False, True))
        elif name in self._field_arguments and isinstance(value, int):
            check_int(name, value, minimum=0)
        elif value is not None and not (isinstance(value, str) and value):
            raise DataError(f"{name} is {value!r}. Pass a string that is not empty.")


def detect_among(kinds: Collection[type[Schema]], record: Any) -> Schema | None:
    """The first kind that claims the record, or else the first that detects it."""
    kind = next((kind for kind in kinds if kind._claims(record)), None)
    kind = kind or next((kind for kind in kinds if kind._detects(record)), None)
    return kind() if kind else None


def needs_a_record(schema: Schema | None) -> bool:
    """Whether the first record must be read, to detect the schema or some of its fields."""
    return schema is None or schema._needs_a_record


def read_options_among(kinds: Collection[type[Schema]], schema: Schema | None, options: ReadOptions) -> ReadOptions:
    """The options, with the columns that `schema` reads, and those that detection among these kinds looks at."""
    if schema is not None:
        options = schema._read_options(options)
    usual = [key for kind in kinds for key in kind._usual_keys]
    columns = tuple(sorted({*options.columns, *usual})) if needs_a_record(schema) else options.columns
    extra = [plain_name(key) for kind in kinds for key in kind._extra_keys]
    return msgspec.structs.replace(options, columns=columns, extra_columns=(*options.extra_columns, *extra))


def names_fields(schema: Schema | None) -> bool:
    """Whether the user named any field."""
    return schema is not None and schema._names_fields


def encoder_of(schema: Schema, record: Any, tokenizer: Tokenizer | None) -> Encoder:
    """The encoder for a source that starts with `record`."""
    return msgspec.structs.replace(schema._encoder(record, tokenizer), fields_were_named=schema._names_fields)


def _checked_tokens(value: Any) -> Allowed:
    if value is None or isinstance(value, bool):
        return value
    tokens = [value] if isinstance(value, str) else value
    if not isinstance(tokens, Collection) or not all(isinstance(token, str) and token for token in tokens):
        raise DataError(
            f'allow_special is {excerpt(value)}. Pass True, False or a list of special tokens, such as ["<think>"].'
        )
    return tuple(sorted(set(tokens)))
