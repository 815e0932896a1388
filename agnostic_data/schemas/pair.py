"""A prompt that is given, and a response that is learned."""

import operator
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from agnostic_data.errors import advise
from agnostic_data.ragged import ranges
from agnostic_data.schemas.fields import Field, lengths_of, texts_at, unclear
from agnostic_data.schemas.schema import Allowed, Encoder, Examples, Schema, items_of
from agnostic_data.schemas.sides import INSTRUCTION, PAIR_KEYS, Sides, only_pair, present_pairs, response_keys
from agnostic_data.sources.blocks import Block
from agnostic_data.store.tokenized import CorpusType, Encoded, LossMasks, Tokenized
from agnostic_data.tokenizers.long_text import LONG, Encodes, check_cuts, encode_texts
from agnostic_data.tokenizers.special_spellings import allowing
from agnostic_data.tokenizers.tokenizer import Tokenizer

_EXAMPLE = advise("ad.Pair", prompt=..., response=...)
_MOST_TOKENS_IN_A_CHARACTER = 4


class Pair(Schema, frozen=True):
    """A schema for a prompt and a response, of which only the response is learned.

    Nothing is put between the two, so end the prompt with any separator that you want. If you name neither field,
    both are detected from the first record, and a record with an empty response is left out.

    Args:
        prompt: Where a record holds its prompt. Give a key, a dotted path ("turns.0.text"), a column number, or a
            format string ("Q: {question}"). If you name only `response`, the prompt is empty.
        response: Where a record holds its response, in the same forms. By default it is detected.
        join: If a field is a list of strings, the text to put between them. Without this, such a list is an error.
        joined: Whether to encode the prompt and the response as one text. A token that covers a part of each is then
            learned. By default this is done only if the tokenizer would put a space between them, as Mistral's would.
        allow_special: Whether a special token becomes its id where a text spells it, as for `Text`.

    >>> import agnostic_data as ad
    >>> corpus = ad.tokenize([{"q": "2+2", "a": "4"}], "bytes", schema=ad.Pair(prompt="{q}=", response="a"))
    >>> batch = ad.Batches(ad.pad(corpus, 8), 1)[0]
    >>> corpus.decode(corpus[0]), corpus.decode(batch["targets"][batch["loss_weights"] > 0])
    ('2+2=4', '4<eos>')
    """

    prompt: Field | None = None
    response: Field | None = None
    join: str | None = None
    joined: bool | None = None
    allow_special: Allowed = None

    _field_arguments = ("prompt", "response")
    _usual_keys = (*(key for pair in PAIR_KEYS for key in pair), "context")

    def _check_argument(self, name: str, value: Any, annotation: Any) -> None:
        if not (name == "join" and value == ""):  # Only `join` may be an empty string.
            super()._check_argument(name, value, annotation)

    @classmethod
    def _detects(cls, record: Any) -> bool:
        return bool(present_pairs(record))

    @property
    def _needs_a_record(self) -> bool:
        return self.response is None

    def _encoder(self, record: Any, tokenizer: Tokenizer | None) -> Encoder:
        return PairEncoder(self._sides(record), self.join, self.joined)

    def _sides(self, record: Any) -> Sides:
        if self.response is not None:
            return Sides("Pair", self.prompt, (self.response,))
        if self.prompt is not None:
            responses = response_keys(record)
            if len(responses) != 1:
                raise unclear(record, _EXAMPLE)
            return Sides("Pair", self.prompt, responses)
        prompt, response = only_pair(record, PAIR_KEYS, _EXAMPLE)
        alpaca = prompt == INSTRUCTION
        return Sides("Pair", prompt, (response,), alpaca, rivals=("history",) if alpaca else (INSTRUCTION,))


class PairEncoder(Encoder, frozen=True):
    """Encodes plain strings: a pair, a preference with its two responses, or a prompt with none."""

    sides: Sides
    join: str | None = None
    joined: bool | None = None
    allow_special: tuple[str, ...] = ()  # The special tokens that become their ids where a text spells them.

    @property
    def corpus_type(self) -> CorpusType:
        num_responses = len(self.sides.responses)
        return CorpusType("pair", sides=num_responses) if num_responses else CorpusType("prompt")

    def used_fields(self) -> list[Field]:
        return self.sides.used_fields()

    def spelled_out(self, record: Any, added: dict[str, str]) -> str | None:
        return self.sides.spelled_out(record, added)

    def _sides_of(self, block: Block) -> list[list[str]]:
        """The records' prompts, and then their responses, field by field."""
        prompts = self.sides.prompt_texts(block, self.join)
        return [prompts, *(texts_at(block, field, self.join) for field in self.sides.responses)]

    def texts(self, block: Block) -> list[str]:
        return list(chain.from_iterable(zip(*self._sides_of(block), strict=True)))

    def read(self, block: Block, tokenizer: Tokenizer) -> Examples:
        """An example is a prompt and a response."""
        self.sides.check_rivals(block)
        prompts, *responses = self._sides_of(block)
        if self.sides.prompt is None and len(responses) == 2:
            prompts = list(map(_shared_words, *responses))
            responses = [list(map(str.removeprefix, side, prompts)) for side in responses]
        sides = [prompts, *(responses or [[""] * len(block)])]
        lengths = np.stack([lengths_of(side) for side in sides], axis=1)
        for record, side in np.argwhere(lengths > LONG):
            check_cuts(tokenizer, sides[side][record])
        pairs = zip(*(zip(prompts, side, strict=True) for side in sides[1:]), strict=True)
        records = np.arange(len(block)).repeat(len(sides) - 1)
        return Examples(list(chain.from_iterable(pairs)), records, (lengths[:, :1] + lengths[:, 1:]).ravel())

    def joins(self, tokenizer: Tokenizer | None) -> bool:
        """Whether the prompt and the response are encoded as one text."""
        if self.joined is None:
            return bool(self.sides.responses and tokenizer and tokenizer.invents_spaces)
        return self.joined

    def encode(self, batch: Sequence[Examples], tokenizer: Tokenizer) -> Tokenized:
        pairs, encodes = items_of(batch), allowing(tokenizer, self.allow_special)
        if self.joins(tokenizer):
            return _encode_joined(pairs, encodes, tokenizer)
        ids, offsets = encode_texts(encodes, list(chain.from_iterable(pairs)))
        document_offsets, response_starts = offsets[::2], offsets[1::2]
        masks = LossMasks.learning_after(response_starts - document_offsets[:-1], np.diff(document_offsets))
        return Tokenized(Encoded(ids, document_offsets), masks)


def _encode_joined(pairs: list[tuple[str, str]], encodes: Encodes, tokenizer: Tokenizer) -> Tokenized:
    tokens = encode_texts(encodes, list(map("".join, pairs)))
    prompts = encode_texts(encodes, list(map(operator.itemgetter(0), pairs)))
    lengths = np.diff(tokens.offsets)
    given = np.minimum(lengths, np.diff(prompts.offsets))
    places = ranges(tokens.offsets[:-1], given)
    differences = places[tokens.ids[places] != prompts.ids[ranges(prompts.offsets[:-1], given)]]
    changed, firsts = np.unique(tokens.offsets.searchsorted(differences, "right") - 1, return_index=True)
    for at, difference in zip(changed.tolist(), differences[firsts].tolist(), strict=True):
        ids, prompt = (one.ids[one.offsets[at] : one.offsets[at + 1]] for one in (tokens, prompts))
        given[at] = _count_given(ids, prompt, difference - int(tokens.offsets[at]), tokenizer)
    return Tokenized(tokens, LossMasks.learning_after(given, lengths))


def _count_given(ids: np.ndarray, prompt: np.ndarray, given: int, tokenizer: Tokenizer) -> int:
    """How many of a whole pair's ids lie within its prompt, whose own ids are the same only for the first `given`.

    The response has changed how the prompt's last word is cut, so the rest is compared as text.
    """
    start = max(given - _MOST_TOKENS_IN_A_CHARACTER, 0)
    prompt_end = tokenizer.decode(prompt[start:].tolist())
    for stop in range(given + 1, len(ids) + 1):
        text = tokenizer.decode(ids[start:stop].tolist())
        if prompt_end.startswith(text):
            given = stop
        elif not text.endswith("\N{REPLACEMENT CHARACTER}"):  # If it does, the next token ends the character.
            break
    return given


def _shared_words(*texts: str) -> str:
    """The whole words that the texts start with. A space is left to the word after it, as tokenizers do."""
    shared = os.path.commonprefix(texts)
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)]
