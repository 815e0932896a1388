"""What to advise when a template can't express a record. An option is advised only after it has been seen to work."""

from collections.abc import Callable
from typing import Any

from agnostic_data.errors import RecordError, advise

# Arguments of `ad.Chat` that may help, each with its effect.
_OPTIONS: list[tuple[dict[str, Any], str]] = [
    ({"per_turn": True}, "to make an example of each reply"),
    ({"reasoning": "drop"}, "to train without reasoning"),
    ({"train_on": "assistant"}, "to learn every reply"),
]
_BOTH = ({"per_turn": True, "reasoning": "drop"}, "to make an example of each reply, without reasoning")


class TemplateRefusal(RecordError):
    """The template can't express a conversation. The message gives the cause, and whoever catches it adds a remedy."""

    def __init__(self, cause: str, last_resort: str = "Pass a template that can express it.") -> None:
        super().__init__(cause)
        self.last_resort = last_resort


def working_options(attempt: Callable[[dict[str, Any]], object]) -> str | None:
    """Advice on the arguments of `ad.Chat` with which `attempt` raises no error, if there are any."""

    def works(arguments: dict[str, Any]) -> bool:
        try:
            attempt(arguments)
        except RecordError:
            return False
        return True

    for candidates in (_OPTIONS, [_BOTH]):
        if advice := [f"{_spelled(arguments)} {effect}" for arguments, effect in candidates if works(arguments)]:
            return f"Pass {', or '.join(advice)}."
    return None


def _spelled(arguments: dict[str, Any]) -> str:
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return advise(f"ad.Chat({listed})").replace("'", '"')
