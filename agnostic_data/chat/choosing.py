"""Which Jinja text renders the conversations."""

import json
import os

from agnostic_data.errors import DataError, advise
from agnostic_data.schemas.schema import Template
from agnostic_data.tokenizers.tokenizer import Tokenizer

_EXAMPLE = '{"user": "<user>", "assistant": "<assistant>"}'
_ROLE_MARKERS = """\
{%- for message in messages -%}
  {%- if message.role not in markers -%}
    {{ raise_exception("it has no marker for the role " ~ message.role) }}
  {%- endif -%}
  {{ markers[message.role] }}
  {%- if message.role == "assistant" -%}
    {%- generation -%}{{ message.content ~ eos_token }}{%- endgeneration -%}
  {%- else -%}{{ message.content }}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ markers.assistant }}{%- endif -%}"""


def choose_template(schema_name: str, given: Template | None, tokenizer: Tokenizer | None) -> str | None:
    """The Jinja text for a schema's `template` argument, or None if there is no tokenizer to render for."""
    if tokenizer is None:
        return None
    if given is None:
        if template := tokenizer.chat_template() or tokenizer.chat_template(with_tools=True):
            return template
        raise DataError(
            "These records are conversations, but the tokenizer has no chat template. Pass "
            f"{advise(f'schema=ad.{schema_name}', template=...)} with Jinja text, a file that holds it, or role "
            f"markers such as {_EXAMPLE}."
        )
    if isinstance(given, dict):
        if "assistant" not in given or not all(isinstance(marker, str) for marker in given.values()):
            raise DataError(f"The role markers are {given!r}. Give a string for each role, as in {_EXAMPLE}.")
        if tokenizer.vocabulary.special.eos is None:
            raise DataError("Role markers end each reply with EOS, and this tokenizer has none. Pass Jinja text.")
        return f"{{%- set markers = {json.dumps(given, sort_keys=True, ensure_ascii=False)} -%}}{_ROLE_MARKERS}"
    if is_jinja(given):
        return given
    try:
        with open(os.path.expanduser(given), encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"{given}: the chat template can't be read ({error}). Pass Jinja text or its file.") from None


def choose_tool_template(given: Template | None, tokenizer: Tokenizer | None) -> str | None:
    """The second template that some tokenizers keep for chats with tools, unless the user gave a template."""
    if tokenizer is None or given is not None:
        return None
    template = tokenizer.chat_template(with_tools=True)
    return None if template == tokenizer.chat_template() else template


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
