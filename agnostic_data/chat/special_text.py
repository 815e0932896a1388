"""Keep text that spells a special token from becoming that token.

Only the template may write special tokens, besides those that the user allows. Where a message spells another, that
text is *hidden*: it is swapped for a placeholder character while the template runs, and then encoded as ordinary text.
"""

import re
from collections.abc import Callable
from typing import Any

from agnostic_data.chat.messages import REASONING_KEYS, Conversation, Message
from agnostic_data.chat.spans import any_of
from agnostic_data.chat.template import FIRST_MARKER, ChatTemplate
from agnostic_data.chat.tools import JsonArguments
from agnostic_data.errors import RecordError
from agnostic_data.schemas.notices import Notices
from agnostic_data.tokenizers.special_spellings import spellable
from agnostic_data.tokenizers.tokenizer import LAST_ALIAS, Tokenizer

TOPIC = "special tokens"  # Of the notice that counts them.
_FIRST_PLACEHOLDER = 0xFC000  # This character plus n stands for the text of hidden token n.
_RESERVED = re.compile(f"[{chr(FIRST_MARKER)}-{chr(LAST_ALIAS)}\ud800-\udfff]")
_THINK, _END_THINK = "<think>", "</think>"


class SpecialText:
    """Hides what conversations spell of one tokenizer's special tokens, and brings it back."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, allowed: tuple[str, ...]) -> None:
        spelled = spellable(tokenizer)
        hidden = [text for text in spelled if text not in allowed]
        self._placeholders = {text: chr(code) for code, text in enumerate(hidden, _FIRST_PLACEHOLDER)}
        self.hidden = {placeholder: text for text, placeholder in self._placeholders.items()}
        self._spelled, self._any_placeholder = any_of(spelled), any_of(list(self.hidden))
        self._template_reads_tags = self._reads_tags(template)

    def _reads_tags(self, template: ChatTemplate) -> bool:
        """Whether hiding the tags around reasoning would change what the template does, as it would Qwen3's."""
        reply = f"{_THINK}Thought{_END_THINK}Answer"
        if self._hide(reply) == reply:
            return False

        def render(content: str) -> str:
            turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": content}]
            return self._any_placeholder.sub(
                lambda match: self.hidden[match[0]], template.render(Conversation(turns * 2, None))
            )

        try:
            return render(reply) != render(self._hide(reply))
        except RecordError:
            return False

    def hide(self, conversation: Conversation, notices: Notices) -> tuple[Conversation, bool]:
        """The conversation with a placeholder wherever it spells a special token, and whether there were any."""
        rest = [conversation.tools, conversation.variables]
        all_text = "\0".join(_strings([conversation.messages, rest]))
        if not all_text.isascii() and (reserved := _RESERVED.search(all_text)):
            raise RecordError(f"this conversation holds the reserved character {reserved.group()!a}. Remove it.")
        if not self._spelled.search(all_text):
            return conversation, False
        messages = [self._hide_in_message(message) for message in conversation.messages]
        tools, variables = rest = _map_strings(rest, self._hide)
        placeholders = self._any_placeholder.findall("".join(_strings([messages, rest])))
        if placeholders:
            text = f"this chat spells {self.hidden[placeholders[0]]!r}, which stays text."
            notices.tell(TOPIC, text, len(placeholders), "special token")
        return conversation._replace(messages=messages, tools=tools, variables=variables), bool(placeholders)

    def _hide(self, text: str) -> str:
        return self._spelled.sub(lambda match: self._placeholders.get(match[0], match[0]), text)

    def _hide_in_message(self, message: Message) -> Message:
        """A template that reads the tags around a reply's reasoning gets to see them, and writes its own."""
        hidden: Message = _map_strings(message, self._hide)
        if not self._template_reads_tags or message["role"] != "assistant" or any(map(message.get, REASONING_KEYS)):
            return hidden
        reasoning, closing, answer = message["content"].partition(_END_THINK)
        if closing:
            parts = reasoning.split(_THINK, 1)  # The opening tag may have been the end of the prompt.
            hidden["content"] = _THINK.join(map(self._hide, parts)) + closing + self._hide(answer)
        return hidden


def _strings(value: Any) -> list[str]:
    """Every string in some JSON, keys included."""
    strings: list[str] = []
    items = [value]
    for item in items:  # The list grows as we go.
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            items += item
            items += item.values()
        elif isinstance(item, list):
            items += item
    return strings


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, JsonArguments):
        return JsonArguments(_map_strings(dict(value), change), change(value.text))
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
