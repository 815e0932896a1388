"""Which Jinja text renders the conversations."""

import json
import os

from agnostic_data.errors import DataError
from agnostic_data.tokenization.detection import Meaning
from agnostic_data.tokenization.tokenizer import Tokenizer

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


def choose_template(meaning: Meaning, tokenizer: Tokenizer | None) -> str | None:
    """None if the records are no conversations."""
    if not meaning.messages or tokenizer is None:
        return None
    given = getattr(meaning.schema, "template", None)
    if given is None:
        if own := tokenizer.chat_template(meaning.tools):
            return own
        schema = type(meaning.schema).__name__
        raise DataError(
            f"These records are conversations, but the tokenizer has no chat template. Pass schema=ad.{schema}"
            f"(template=...) with Jinja text, a file that holds it, or role markers such as {_EXAMPLE}."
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


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
