"""Sort out a message's other keys. Each is a flag for the loss, goes to the template, is metadata, or is a doubt."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from agnostic_data.errors import Doubt, advise, excerpt
from agnostic_data.schemas.notices import Notices
from agnostic_data.sources.types import fold, plain_name

# Each flag's value that means "don't learn this message". OpenAI writes weight; axolotl, train or training; torchtune,
# masked; LLaMA-Factory, loss_weight; ms-swift, loss or loss_scale; and trainers for agents, loss_mask.
_FLAGS = {
    **dict.fromkeys(("weight", "lossweight", "lossscale", "loss", "lossmask", "steplossmask"), 0),
    **dict.fromkeys(("train", "training", "trainable", "learn"), 0),
    **dict.fromkeys(("masked", "ignore"), 1),
}
_PARTIAL_FLAGS = ("traindetail", "trainingdetail")  # With these axolotl learns some of a message's characters.
# Keys that hold a part of the message, or say how to learn it. Any other key is taken for metadata.
_MATTERS = re.compile(
    r"(content|value|part|refusal|context|document|recipient|channel|mask|weight)s?|(tool|function)(call)?s?"
    r"|(reasoning|thinking|thought|analysis|rationale)(content|text)?s?|(image|audio|video|file|attachment)(url)?s?"
)
_VERDICTS = ("label", "good", "isgood", "correct", "iscorrect", "desirable")  # False marks a bad reply.


class MessageKeys:
    """Looks at the keys of one record's messages, other than those of their roles, text, reasoning and calls."""

    def __init__(
        self, template: str, train_on: str | None, notices: Notices, doubt: Callable[[str, str], None]
    ) -> None:
        """`train_on` is None where nothing is learned. `doubt` is as in `ConversationReader`."""
        self._template, self._train_on, self._notices, self._doubt = template, train_on, notices, doubt

    def kept(self, fields: dict[str, Any], role: str, where: str) -> dict[str, Any]:
        """The keys that stay in the message. A message that must not be learned gets a `weight` of 0."""
        kept = {}
        for key, value in fields.items():
            is_read = _reads(self._template, key)
            if is_read or fold(key) in ("name", "tool_call_id"):
                kept[key if is_read else fold(key)] = value
            if plain_name(key) in _FLAGS or is_read or (role == "tool" and fold(key) == "name"):
                continue
            self.check_unused([(key, value)], where)
        learned = [self._is_learned(key, fields[key], role, where) for key in fields if plain_name(key) in _FLAGS]
        return kept if all(learned) else {**kept, "weight": 0}

    def check_unused(self, items: Iterable[tuple[str, Any]], where: str) -> None:
        for key, value in items:
            if value in (None, "", [], {}):
                continue
            name = plain_name(key)
            if name in _PARTIAL_FLAGS and self._train_on is not None:
                raise _partly_learned(key, value, where, "Remove it")
            if (value is False) if name in _VERDICTS else (value and _MATTERS.fullmatch(name)):
                found = (
                    f"the key {key!r} of the message {where} is {excerpt(value)}, and the template does not read it."
                )
                self._doubt(f"message key {key}", f"{found} Pass a {advise('template=')} that does.")
            else:
                self._notices.tell(f"message key {key}", f"the key {key!r} of a message is left out.", unit="message")

    def _is_learned(self, key: str, value: Any, role: str, where: str) -> bool:
        if self._train_on is None or value == "":
            return True
        number, off = _number(value), _FLAGS[plain_name(key)]
        if number not in (0, 1):
            raise _partly_learned(key, value, where, "Set it to 0 or 1")
        if number == off and role == "assistant" and self._train_on == "all":
            conflict = (
                f"{advise(train_on='all')} learns every message. Pass {advise(train_on='assistant')} to follow it."
            )
        elif number != off and role != "assistant" and self._train_on == "assistant":
            conflict = (
                f"only the assistant's messages are learned. Pass {advise('ad.Chat', train_on='all')} to learn "
                "every message."
            )
        else:
            return number != off
        self._doubt(f"overruled {key}", f"the key {key!r} of the message {where} is {excerpt(value)}, but {conflict}")
        return number != off


def _partly_learned(key: str, value: Any, where: str, remedy: str) -> Doubt:
    """Naming the fields does not settle this, since it says nothing of whether to learn the message."""
    return Doubt(
        f"the key {key!r} of the message {where} is {excerpt(value)}, but a message is learned in full or not at "
        f"all. {remedy}, in the records or with {advise('map=')}."
    )


def _number(flag: Any) -> float | None:
    try:
        return float({"true": 1, "yes": 1, "false": 0, "no": 0}.get(fold(flag), flag))
    except (TypeError, ValueError, OverflowError):
        return None


@functools.lru_cache(1024)
def _reads(template: str, key: str) -> bool:
    """Whether the template looks up `key` in a message. A tool's key of the same name does not count."""
    loop_names = re.findall(r"\bfor\s+(\w+)\s+in\s+[^%]*messages", template)
    message = rf"\b(?:{'|'.join([*loop_names, '[a-z_]*(?:message|msg)[a-z_]*'])})\b(?:\[[^]'\"]*\])?"
    name = re.escape(str(key))
    quoted = f"['\"]{name}['\"]"
    lookups = (
        rf"{message}\.{name}\b",
        rf"{message}(?:\[|\.get\()\s*{quoted}",
        rf"{quoted}\s+(?:not\s+)?in\s+{message}",
    )
    return any(re.search(lookup, template) for lookup in lookups)
