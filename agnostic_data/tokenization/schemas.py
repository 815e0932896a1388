"""Schemas say what a record means. Whatever is left as None is detected from the first record."""

import os
from collections.abc import Mapping
from typing import Literal

import msgspec

from agnostic_data.errors import DataError, check_choice, check_int

Field = str | int
Template = str | dict[str, str]


class _Schema(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower, repr_omit_defaults=True):
    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if name == "template" and isinstance(value, os.PathLike | Mapping):
                plain = dict(value) if isinstance(value, Mapping) else os.fspath(value)
                msgspec.structs.force_setattr(self, name, plain)
            elif name in _CHOICES:
                check_choice(name, value, _CHOICES[name])
            elif isinstance(value, int) and name not in ("template", "separator", "join"):
                check_int(name, value, minimum=0)
            elif value is not None and not (isinstance(value, str) and (value or name == "join")):
                raise DataError(f"{name} is {value!r}. Pass a string that is not empty.")


_CHOICES = {
    "per": ("file", "line", "paragraph"),
    "newlines": ("lf", "keep"),
    "train_on": ("assistant", "last", "all"),
    "reasoning": ("keep", "drop"),
    "per_turn": (False, True),
}


class Text(_Schema, frozen=True):
    """Documents in which every token is learned.

    `field` is where a record holds its text. A plain text file is one document, or one `per` "line" or "paragraph",
    or is split at `separator`. CRLF and CR are read as LF unless `newlines` is "keep".

    >>> import agnostic_data as ad
    >>> ad.tokenize([{"body": "hi"}], "bytes", schema=ad.Text("body"))[0].tolist()
    [104, 105]
    """

    field: Field = "text"
    per: Literal["file", "line", "paragraph"] = "file"
    separator: str | None = None
    newlines: Literal["lf", "keep"] = "lf"


class Pair(_Schema, frozen=True):
    """A prompt that is given and a response that is learned, encoded separately as at inference.

    A side is a field, a dotted path ("turns.0.text"), a column number or a format string ("Q: {question}").
    `join` goes between the items of a side that is a list of strings.

    >>> import agnostic_data as ad
    >>> corpus = ad.tokenize([{"q": "2+2", "a": "4"}], "bytes", schema=ad.Pair(prompt="{q}=", response="a"))
    >>> corpus.decode(corpus[0])
    '2+2=4'
    """

    prompt: Field | None = None
    response: Field | None = None
    join: str | None = None


class Tokens(_Schema, frozen=True):
    """Records that already hold ids. A record's `condition` ids, if it has any, go first and are not learned.

    >>> import agnostic_data as ad
    >>> ad.tokenize([{"input_ids": [7, 8], "condition_input_ids": [5]}], None, schema=ad.Tokens())[0].tolist()
    [5, 7, 8]
    """

    ids: Field | None = None
    condition: Field | None = None


class Chat(_Schema, frozen=True):
    """Conversations in OpenAI's, ShareGPT's or Alpaca's spelling.

    `template` is Jinja text, a file that holds it, or a marker for each role; by default, the tokenizer's.
    `train_on` is "assistant" (every reply and its end-of-turn token), "last" or "all". For a template that leaves
    out earlier reasoning, `per_turn` makes an example of each reply, and ``reasoning="drop"`` discards it all.

    >>> import agnostic_data as ad
    >>> chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]}
    >>> corpus = ad.tokenize([chat], "bytes", schema=ad.Chat(template={"user": "U:", "assistant": "A:"}))
    >>> corpus.decode(corpus[0])
    'U:hiA:yo<eos>'
    """

    field: str | None = None
    template: Template | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    per_turn: bool = False
    reasoning: Literal["keep", "drop"] = "keep"


class Preference(_Schema, frozen=True):
    """A prompt with a chosen and a rejected response, as strings or as messages.

    Record i gives documents 2i (chosen) and 2i + 1 (rejected). Strings are joined as in a `Pair`, unless a
    `template` is given, which makes them a user's message and two replies.

    >>> import agnostic_data as ad
    >>> corpus = ad.tokenize([{"prompt": "2+2=", "chosen": "4", "rejected": "5"}], "bytes")
    >>> [corpus.decode(document) for document in corpus]
    ['2+2=4', '2+2=5']
    """

    prompt: Field | None = None
    chosen: Field | None = None
    rejected: Field | None = None
    template: Template | None = None


class Prompt(_Schema, frozen=True):
    """Prompts with no response, for generation. Messages end with the template's cue for the assistant.

    >>> import agnostic_data as ad
    >>> corpus = ad.tokenize([{"prompt": "a"}, {"prompt": "bc"}], "bytes", schema=ad.Prompt())
    >>> batch = ad.Batches(ad.pad(corpus, 2, side="left"), 2, shuffle=False, format="generation")[0]
    >>> batch["attention_mask"].tolist(), batch["document"].tolist()
    ([[0, 1], [1, 1]], [0, 1])
    """

    field: Field | None = None
    template: Template | None = None


Schema = Text | Pair | Tokens | Chat | Preference | Prompt
SCHEMAS = {"text": Text, "pair": Pair, "tokens": Tokens, "chat": Chat, "preference": Preference, "prompt": Prompt}
