"""Plain documents, in which every token is learned."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from agnostic_data.errors import advise
from agnostic_data.schemas.fields import (
    Field,
    find,
    format_string,
    has_field,
    is_format_string,
    parse_format,
    required,
    text_at,
    unclear,
)
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.schema import Allowed, Encoder, Schema
from agnostic_data.schemas.sides import present_pairs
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

    def read(self, record: Any, tokenizer: Tokenizer | None, notices: Notices) -> Sequence[str | LongText]:
        value = find(record, self.field)
        if type(value) is str and len(value) <= LONG and value.isascii():  # The usual case needs no more checks.
            return (value,)
        if isinstance(value, LongText):
            return (value,)
        if is_format_string(self.field) and isinstance(record, dict) and isinstance(record.get("text"), LongText):
            return (_formatted(record, self.field),)
        text = text_at(record, self.field)
        if tokenizer is not None:
            check_cuts(tokenizer, text)
        return (LongText(iter([text])) if len(text) > LONG else text,)

    def encode(self, examples: list[str], tokenizer: Tokenizer) -> Tokenized:
        return Tokenized(allowing(tokenizer, self.allow_special).encode(examples))

    def texts(self, record: Any) -> Sequence[str | LongText]:
        return self.read(record, None, Notices())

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
        return LongText(iter([text_at({"text": "".join(record["text"].chunks)}, field)]))
    stretches: list[Iterable[str]] = []
    for literal, name in parts:
        stretches += [[literal], () if name is None else record["text"].chunks]
    return LongText(itertools.chain.from_iterable(stretches))
