"""A prompt that is given, and a response that is learned."""

import os
from typing import Any

import msgspec
import numpy as np

from agnostic_data.errors import advise
from agnostic_data.schemas.fields import Field, text_at, unclear
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.schema import Allowed, Encoder, Schema
from agnostic_data.schemas.sides import INSTRUCTION, PAIR_KEYS, Sides, only_pair, present_pairs, response_keys
from agnostic_data.store.tokenized import CorpusType, Encoded, LossMasks, Tokenized
from agnostic_data.tokenizers.long_text import Encodes, check_cuts, encode_texts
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


class _Example(msgspec.Struct, gc=False):
    prompt: str
    response: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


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

    def texts(self, record: Any) -> list[str]:
        prompt = self.sides.prompt_text(record, self.join)
        return [prompt, *(text_at(record, field, self.join) for field in self.sides.responses)]

    def read(self, record: Any, tokenizer: Tokenizer, notices: Notices) -> list[_Example]:
        self.sides.check_rivals(record)
        prompt, *responses = self.texts(record)
        if self.sides.prompt is None and len(responses) == 2:
            prompt = _shared_words(responses)
            responses = [response[len(prompt) :] for response in responses]
        for text in (prompt, *responses):
            check_cuts(tokenizer, text)
        return [_Example(prompt, response) for response in responses or [""]]

    def joins(self, tokenizer: Tokenizer | None) -> bool:
        """Whether the prompt and the response are encoded as one text."""
        if self.joined is None:
            return bool(self.sides.responses and tokenizer and tokenizer.invents_spaces)
        return self.joined

    def encode(self, examples: list[_Example], tokenizer: Tokenizer) -> Tokenized:
        encodes = allowing(tokenizer, self.allow_special)
        if self.joins(tokenizer):
            return _encode_joined(examples, encodes, tokenizer)
        texts = [text for example in examples for text in (example.prompt, example.response)]
        ids, offsets = encode_texts(encodes, texts)
        document_offsets, response_starts = offsets[::2], offsets[1::2]
        masks = LossMasks.learning_after(response_starts - document_offsets[:-1], np.diff(document_offsets))
        return Tokenized(Encoded(ids, document_offsets), masks)


def _encode_joined(examples: list[_Example], encodes: Encodes, tokenizer: Tokenizer) -> Tokenized:
    tokens = encode_texts(encodes, [example.prompt + example.response for example in examples])
    prompts = encode_texts(encodes, [example.prompt for example in examples])
    conditions = [_count_given(*both, tokenizer) for both in zip(tokens.split(), prompts.split(), strict=True)]
    return Tokenized(tokens, LossMasks.learning_after(np.array(conditions, np.int64), np.diff(tokens.offsets)))


def _count_given(ids: np.ndarray, prompt: np.ndarray, tokenizer: Tokenizer) -> int:
    """How many of a whole pair's ids lie within its prompt. `prompt` holds the ids that it has alone."""
    shorter = min(len(ids), len(prompt))
    differences = np.flatnonzero(ids[:shorter] != prompt[:shorter])
    if not len(differences):
        return shorter
    # The response has changed how the prompt's last word is cut, so the rest is compared as text.
    given = int(differences[0])
    start = max(given - _MOST_TOKENS_IN_A_CHARACTER, 0)
    prompt_end = tokenizer.decode(prompt[start:].tolist())
    for stop in range(given + 1, len(ids) + 1):
        text = tokenizer.decode(ids[start:stop].tolist())
        if prompt_end.startswith(text):
            given = stop
        elif not text.endswith("\N{REPLACEMENT CHARACTER}"):  # If it does, the next token ends the character.
            break
    return given


def _shared_words(texts: list[str]) -> str:
    """The whole words that the texts start with. A space is left to the word after it, as tokenizers do."""
    shared = os.path.commonprefix(texts)
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)]
