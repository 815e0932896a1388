"""A prompt with a chosen and a rejected response."""

from typing import Any

from agnostic_data.chat.conversations import COMPLETIONS, ranked_prompt_key
from agnostic_data.chat.schema import TemplatedSchema
from agnostic_data.errors import DataError, advise
from agnostic_data.schemas.fields import Field
from agnostic_data.schemas.pair import PairEncoder
from agnostic_data.schemas.schema import Allowed, Encoder, Template
from agnostic_data.schemas.sides import PROMPT_KEYS, Sides, choose_sides, only_pair, present_pairs, prompt_key
from agnostic_data.store.tokenized import SIDES
from agnostic_data.tokenizers.tokenizer import Tokenizer

_USUAL_RESPONSE_KEYS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_LLAMA_FACTORY_KEYS = ("chosen_messages", "rejected_messages")


class Preference(TemplatedSchema, frozen=True):
    """A schema for a prompt with a chosen and a rejected response, as strings or as messages.

    Each record gives two documents, the chosen one and then the rejected one. Both start with the prompt, and only
    the responses are learned. Any field that you don't name is detected from the first record.

    Args:
        prompt: Where a record holds its prompt. Give a key, a dotted path, a column number or a format string. If the
            records have no prompt, it is what the two responses both start with.
        chosen: Where a record holds the better response, in the same forms.
        rejected: Where a record holds the worse response, in the same forms.
        template: A chat template, as for `Chat`, or True for the tokenizer's. Strings then become a user's message
            and two replies. By default strings are joined as in a `Pair`, and messages use the tokenizer's template.
        system: The text of a system turn, for the records that have none. It implies ``template=True``.
        variables: Values for the template, as for `Chat`. They imply ``template=True``.
        allow_special: Whether a special token becomes its id where a text spells it, as for `Text`. A list implies
            ``template=True`` if the tokenizer has a template.
        joined: Whether to encode plain strings as one text, as for `Pair`.
        per_turn: By default each response follows exactly the text that inference would give it. With False, each side
            is as the template renders it whole.

    >>> import agnostic_data as ad
    >>> records = [{"q": "2+2=", "good": "4", "bad": "5"}]
    >>> corpus = ad.tokenize(records, "bytes", schema=ad.Preference(prompt="q", chosen="good", rejected="bad"))
    >>> [corpus.decode(document) for document in corpus]
    ['2+2=4', '2+2=5']
    """

    prompt: Field | None = None
    chosen: Field | None = None
    rejected: Field | None = None
    template: Template | bool | None = None
    system: str | None = None
    variables: dict[str, Any] | None = None
    allow_special: Allowed = None
    joined: bool | None = None
    per_turn: bool | None = None

    _field_arguments = ("prompt", "chosen", "rejected")
    _usual_keys = (*PROMPT_KEYS, *(key for pair in _USUAL_RESPONSE_KEYS for key in pair))
    _extra_keys = (*TemplatedSchema._extra_keys, *_LLAMA_FACTORY_KEYS, COMPLETIONS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_turn:
            raise DataError("per_turn is True, but a preference is always two documents. Pass None or False.")

    @classmethod
    def _detects(cls, record: Any) -> bool:
        return bool(_response_pairs(record) or ranked_prompt_key(record))

    def _encoder(self, record: Any, tokenizer: Tokenizer | None) -> Encoder:
        if not (self._names_fields or _response_pairs(record)) and (key := ranked_prompt_key(record)):
            return self._chat_encoder(
                Sides("Preference", key, SIDES), record, tokenizer, ranked=True, per_turn=self.per_turn
            )
        sides = choose_sides("Preference", record, self.prompt, prompt_key(record), self._responses(record))
        if not self._needs_a_template(sides, record, tokenizer):
            return PairEncoder(sides, joined=self.joined)
        return self._chat_encoder(sides, record, tokenizer, per_turn=self.per_turn)

    def _responses(self, record: Any) -> tuple[Field, Field]:
        if self.chosen is not None and self.rejected is not None:
            return self.chosen, self.rejected
        chosen, rejected = only_pair(
            record, _response_pairs(record), advise("ad.Preference", prompt=..., chosen=..., rejected=...)
        )
        return chosen if self.chosen is None else self.chosen, rejected if self.rejected is None else self.rejected


def _response_pairs(record: Any) -> list[tuple[str, str]]:
    """Each pair of a chosen and a rejected key that the record has."""
    return present_pairs(record, _USUAL_RESPONSE_KEYS) or present_pairs(record, [_LLAMA_FACTORY_KEYS])
