"""How much a template may do in one rendering. It is counted, not timed, so every machine gives the same verdict.

Work is counted in *units*. A character costs one, and so does a node of the template each time a loop or a macro runs
it. The limits grow with the chat, since some real templates look through all the messages for each message.
"""

from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any, NoReturn

from jinja2.utils import Namespace

from agnostic_data.errors import RecordError

ITEM = 32  # The units for an item of a list or a dict, and for one turn of a loop.
WORK = 1 << 25
TEXT = 1 << 22  # The most that a template may write, or hold in one value.
NUMBER_BITS = 1 << 14

_COLLECTIONS = (list, tuple, set, KeysView, ValuesView, ItemsView)


class OverBudget(RecordError):
    """The template needs more than its budget."""


class Budget:
    """What is left for one rendering. Hot paths subtract from it themselves, and call `settle` if it runs out."""

    work = WORK
    output = TEXT
    largest = TEXT
    chat: Any = None  # The template's variables, until their size has been added to the limits.

    def spend(self, units: int) -> None:
        self.work -= units
        if self.work < 0:
            self.settle()

    def hold(self, size: int) -> None:
        """Pay for a value of this size."""
        self.work -= size
        if self.work < 0 or size > self.largest:
            self.settle(size)

    def size_of(self, value: Any) -> int:
        """A value's size, with all that it holds. One that is too large is refused before it is fully measured."""
        if type(value) is str:
            return len(value)
        if (size := _size_up_to(self.largest, value)) > self.largest:
            self.settle(size)  # If this passes, the limit has grown.
            return self.size_of(value)
        return size

    def settle(self, size: int = 0) -> None:
        """Raise the limits by the chat's size, and refuse if one is still passed. Few renderings get this far."""
        if self.chat is not None:
            chat, self.chat = self.chat, None
            chat_size = _size_up_to(1 << 32, chat)
            self.work += chat_size * (64 + 8 * len(chat["messages"]))
            self.output += chat_size * 32
            self.largest += chat_size * 32
        if size > self.largest or self.output < 0:
            refuse(f"it makes more than {self.largest:,} characters of text")
        if self.work < 0:
            refuse("it loops, calls or copies too much")


def refuse(cause: str) -> NoReturn:
    raise OverBudget(f"the chat template goes over its budget: {cause}. Pass a template that does less.")


def _size_up_to(most: int, value: Any) -> int:
    size = 0
    waiting = [value]
    for item in waiting:
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, dict):
            size += ITEM * len(item)
            waiting += item
            waiting += item.values()
        elif isinstance(item, int):
            size += item.bit_length() // 3
        elif isinstance(item, _COLLECTIONS):
            size += ITEM * len(item)
            waiting += item
        elif isinstance(item, range):
            size += ITEM * len(item)
        elif isinstance(item, Namespace):
            waiting.append(item._Namespace__attrs)
        if size > most:
            break
    return size
