"""Plain documents, in which every token is learned."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from agnostic_data.errors import advise
from agnostic_data.schemas.fields import (
    Field,
    block_of,
    format_string,
    has_field,
    is_format_string,
    lengths_of,
    parse_format,
    required,
    texts_at,
    unclear,
    values_at,
)
from agnostic_data.schemas.schema import Allowed, Encoder, Examples, Schema, items_of
from agnostic_data.schemas.sides import present_pairs
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.types import LongText, ReadOptions
from agnostic_data.store.tokenized import Tokenized
from agnostic_data.tokenizers.long_text import LONG, check_cuts
from agnostic_data.tokenizers.special_spellings import allowing
from agnostic_data.tokenizers.tokenizer import Tokenizer


class Text(Schema, frozen=True):
    """A schema for plain text, in which every token is learned.

    Args:
        field: Where a record holds its text. Give a key, a dotted path ("meta.body"), a column number, or a format
            string that joins several fields ("{title}: {body}").
        per: How a plain text file is cut into documents: one for the whole "file", or one for each "line" or
            "paragraph".
        separator: If given, a plain text file is cut at this text, whatever `per` says. The separator is left out,
            and so are the newlines around it.
        newlines: With "lf", CRLF and CR in a plain text file are read as LF. With "keep", they stay as they are.
        allow_special: Whether a special token becomes its id where a text spells it: True, False, or a list of the
            tokens that do. By default it stays text, and a source is refused if over 1% of its first thousand records
            spell one.

    >>> import agnostic_data as ad
    >>> corpus = ad.tokenize([{"title": "Hi", "body": "there"}], "bytes", schema=ad.Text("{title}: {body}"))
    >>> corpus.decode(corpus[0])
    'Hi: there'
    """

    field: Field = "text"
    per: Literal["file", "line", "paragraph"] = "file"
    separator: str | None = None
    newlines: Literal["lf", "keep"] = "lf"
    allow_special: Allowed = None

    _field_arguments = ("field",)
    _usual_keys = ("text",)

    @classmethod
    def _detects(cls, record: Any) -> bool:
        if not has_field(record, "text"):
            return False
        if present_pairs(record):
            raise unclear(
                record, f"{advise('ad.Text()')} or {advise('ad.Pair()')}, neither of which applies a chat template"
            )
        return True

    @property
    def _needs_a_record(self) -> bool:
        return False

    def _read_options(self, options: ReadOptions) -> ReadOptions:
        options = super()._read_options(options)
        return msgspec.structs.replace(
            options,
            per=self.per,
            separator=self.separator,
            keep_newlines=self.newlines == "keep",
            plain_text="text" in options.columns,  # A plain text file gives records with that one key.
        )

    def _encoder(self, record: Any, tokenizer: Tokenizer | None) -> Encoder:
        return TextEncoder(self.field)


class TextEncoder(Encoder, frozen=True):
    """An example is the document's text. A long one is a `LongText`, which is encoded a stretch at a time."""

    field: Field
    allow_special: tuple[str, ...] = ()  # The special tokens that become their ids where a text spells them.

    def read(self, block: Block, tokenizer: Tokenizer | None) -> Examples:
        if len(block) == 1 and (long := self._long_file(block)):
            return Examples([long], np.arange(1), np.array([-1]))
        texts: list[Any] = list(texts_at(block, self.field))
        sizes = lengths_of(texts)
        for at in np.flatnonzero(sizes > LONG):
            if tokenizer is not None:
                check_cuts(tokenizer, texts[at])
            texts[at], sizes[at] = LongText(iter([texts[at]])), -1
        return Examples(texts, np.arange(len(texts)), sizes)

    def _long_file(self, block: Block) -> LongText | None:
        """The document of a file that is too long to hold, if that is the block's one record."""
        if isinstance(value := values_at(block, self.field)[0], LongText):
            return value
        if is_format_string(self.field) and isinstance(block.values("text")[0], LongText):
            return _formatted(block.record(0), self.field)
        return None

    def encode(self, batch: Sequence[Examples], tokenizer: Tokenizer) -> Tokenized:
        return Tokenized(allowing(tokenizer, self.allow_special).encode(items_of(batch)))

    def texts(self, block: Block) -> Sequence[str | LongText]:
        return self.read(block, None).items

    def used_fields(self) -> list[Field]:
        return [self.field]

    def spelled_out(self, record: Any, added: dict[str, str]) -> str:
        return advise(f"ad.Text({format_string([self.field, *added])})")


def _formatted(record: dict[str, LongText], field: Field) -> LongText:
    """Fill in a format string with a long file, which is read a stretch at a time."""
    parts = parse_format(str(field))
    names = [name for _, name in parts if name is not None]
    if len(names) != 1 or not isinstance(required(record, names[0]), LongText):
        # The chunks can be read only once, so a format string that uses them twice needs them all in memory.
        return LongText(iter(texts_at(block_of({"text": "".join(record["text"].chunks)}), field)))
    stretches: list[Iterable[str]] = []
    for literal, name in parts:
        stretches += [[literal], () if name is None else record["text"].chunks]
    return LongText(itertools.chain.from_iterable(stretches))
