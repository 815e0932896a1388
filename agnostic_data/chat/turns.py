"""Make a chat fit a number of tokens, by dropping its earliest turns."""

import bisect
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from agnostic_data.chat.messages import Conversation
from agnostic_data.schemas.notices import Notices

if TYPE_CHECKING:
    from agnostic_data.chat.tokenizing import Example


def fitted(
    conversation: Conversation,
    turns: list[int],
    max_tokens: int,
    encode: Callable[[Conversation, list[int]], "Example"],
    notices: Notices,
) -> "Example":
    """The longest ending of the chat that fits. It keeps the system turn, and starts with a message of the user's."""
    messages = conversation.messages
    head = next(number for number, message in enumerate(messages) if message["role"] not in ("system", "developer"))
    starts = [head, *(number for number in range(head + 1, turns[-1]) if messages[number]["role"] == "user")]

    @functools.cache
    def starting_at(start: int) -> "Example":
        shorter = conversation._replace(messages=messages[:head] + messages[start:])
        return encode(shorter, [turn - (start - head) for turn in turns if turn >= start])

    def fits(start: int) -> bool:
        return len(starting_at(start).ids) <= max_tokens

    start = head if fits(head) else starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    if start > head:
        text = f"the earliest turns are dropped to fit max_tokens={max_tokens}. Raise it to keep them."
        notices.tell("dropped turns", text, start - head, "turn")
    if not fits(start):
        notices.tell(
            "over max_tokens",
            f"this chat is over max_tokens={max_tokens} with only its last exchange, which is kept whole. "
            "Raise max_tokens, or let the layout cut it.",
        )
    return starting_at(start)
