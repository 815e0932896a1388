"""Prompts with no response, for generation."""

from typing import Any

from agnostic_data.chat.schema import TemplatedSchema
from agnostic_data.errors import advise
from agnostic_data.schemas.fields import Field, has_field, unclear
from agnostic_data.schemas.pair import PairEncoder
from agnostic_data.schemas.schema import Allowed, Encoder, Template
from agnostic_data.schemas.sides import PROMPT_KEYS, choose_sides, is_message_list, prompt_key
from agnostic_data.tokenizers.tokenizer import Tokenizer


class Prompt(TemplatedSchema, frozen=True):
    """A schema for prompts to generate from. Nothing is learned, and by default layouts add no EOS.

    A prompt that is a list of messages loses its final reply, if it has one, and ends with the template's generation
    prompt.

    Args:
        field: Where a record holds its prompt, as a string or as messages. Give a key, a dotted path, a column number
            or a format string. By default it is detected from the first record.
        template: A chat template, as for `Chat`, or True for the tokenizer's. A string then becomes a user's message.
            By default a string is encoded as it is, and messages use the tokenizer's template. So does a nested
            string with `tools` beside it, unless this is False.
        system: The text of a system turn, for the records that have none. It implies ``template=True``.
        variables: Values for the template, as for `Chat`. They imply ``template=True``.
        allow_special: Whether a special token becomes its id where a text spells it, as for `Text`. A list implies
            ``template=True`` if the tokenizer has a template.

    >>> import agnostic_data as ad
    >>> schema = ad.Prompt("question", template={"user": "U:", "assistant": "A:"})
    >>> corpus = ad.tokenize([{"question": "2+2?"}], "bytes", schema=schema)
    >>> corpus.decode(corpus[0])
    'U:2+2?A:'
    """

    field: Field | None = None
    template: Template | bool | None = None
    system: str | None = None
    variables: dict[str, Any] | None = None
    allow_special: Allowed = None

    _field_arguments = ("field",)
    _usual_keys = PROMPT_KEYS

    @classmethod
    def _detects(cls, record: Any) -> bool:
        return has_field(record, "prompt") and len(record) == 1

    def _encoder(self, record: Any, tokenizer: Tokenizer | None) -> Encoder:
        sides = choose_sides("Prompt", record, self.field, prompt_key(record))
        if sides.prompt is None and not is_message_list(record):
            raise unclear(record, advise("ad.Prompt", field=...))
        # Only a template can show the tools of a request that holds the prompt.
        holder = str(sides.prompt).rpartition(".")[0]
        has_tools = self.template is None and holder and has_field(record, f"{holder}.tools")
        if not (has_tools or self._needs_a_template(sides, record, tokenizer)):
            return PairEncoder(sides)
        return self._chat_encoder(sides, record, tokenizer, prompts_only=True)
