"""What `Chat`, `Preference` and `Prompt` share: the arguments that say how a chat template is used."""

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import force_setattr

from agnostic_data.chat.choosing import choose_template, choose_tool_template
from agnostic_data.chat.conversations import FIELDS_BESIDE, SET_FOR_EACH_CHAT
from agnostic_data.chat.encoder import ChatEncoder
from agnostic_data.errors import DataError, check_int, excerpt
from agnostic_data.schemas.fields import find, holds_messages
from agnostic_data.schemas.schema import Schema
from agnostic_data.schemas.sides import GEMINI_KEY, Sides
from agnostic_data.tokenizers.tokenizer import Tokenizer


class TemplatedSchema(Schema, frozen=True):
    """A schema whose records a chat template can render."""

    if TYPE_CHECKING:  # Each subclass declares `template` and the rest itself, to choose its arguments' order.

        def __getattr__(self, name: str) -> Any: ...

    _extra_keys = (*(field.partition(".")[0] for field in FIELDS_BESIDE), GEMINI_KEY)

    def _needs_a_template(self, sides: Sides, record: Any, tokenizer: Tokenizer | None) -> bool:
        """Whether the user gave an argument that implies a template, or the record holds messages."""
        if self.template or self.system or self.variables or sides.are_messages(record):
            return True
        lists_tokens = isinstance(self.allow_special, tuple) and self.allow_special
        return bool(lists_tokens and self.template is None and tokenizer and tokenizer.chat_template())

    def _chat_encoder(self, sides: Sides, record: Any, tokenizer: Tokenizer | None, **options: Any) -> ChatEncoder:
        given = None if isinstance(self.template, bool) else self.template
        is_whole_chat = sides.schema_name == "Chat" and not sides.responses
        has_text_prompt = (
            sides.prompt is not None and not is_whole_chat and not holds_messages(find(record, sides.prompt))
        )
        return ChatEncoder(
            sides,
            choose_template(sides.schema_name, given, tokenizer),
            tool_template=choose_tool_template(given, tokenizer),
            system=self.system,
            variables=json.dumps(self.variables or {}),
            reads_history=has_text_prompt and (sides.schema_name == "Chat" or not self._names_fields),
            **options,
        )

    def _check_argument(self, name: str, value: Any, annotation: Any) -> None:
        # A schema is plain data, so paths, sets and other kinds of mapping are brought to one form.
        if name == "variables" and value is not None:
            force_setattr(self, name, _checked_variables(value))
        elif name == "max_tokens" and value is not None:
            force_setattr(self, name, check_int(name, value))
        elif name == "template" and isinstance(value, os.PathLike | Mapping):
            force_setattr(self, name, dict(value) if isinstance(value, Mapping) else os.fspath(value))
        elif not (name == "template" and isinstance(value, bool)):
            super()._check_argument(name, value, annotation)


def _checked_variables(value: Any) -> dict[str, Any]:
    advice = 'Pass a dict that JSON can hold, such as {"enable_thinking": False}.'
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise DataError(f"variables is {excerpt(value)}. {advice}")
    try:
        json.dumps(dict(value))
    except (TypeError, ValueError) as error:
        raise DataError(f"variables is {excerpt(value)} ({error}). {advice}") from None
    for name in SET_FOR_EACH_CHAT:
        if name in value:
            raise DataError(f"variables has {name!r}, which is set for each conversation. Remove it.")
    return dict(value)
