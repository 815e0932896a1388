"""The errors and warnings that users see, and the argument checks that raise them.

A message names an argument or a call with `advise`, and quotes another error with `marked`. The error then knows which
of its words are a remedy, and the command line spells those alone.
"""

import importlib
import json
import numbers
import operator
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

_PACKAGES = ("agnostic_data", "agnostic_torch", "agnostic_jax")


# A remedy travels between these marks, so it outlasts formatting and pickling. They are noncharacters, which Unicode
# keeps for a program's own use, and which `repr` escapes in quoted text.
_OPEN, _OR, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_REMEDY = re.compile(f"{_OPEN}([^{_OPEN}{_OR}{_CLOSE}]*)(?:{_OR}([^{_OPEN}{_CLOSE}]*))?{_CLOSE}")


class Remedy(NamedTuple):
    """An argument or a call that a message advises. `elsewhere` has the words to use for it outside Python."""

    python: str
    elsewhere: str | None = None


def advise(python: str = "", /, *, elsewhere: str | None = None, **arguments: Any) -> str:
    """A `Remedy` to put in a message: one argument, a call with its arguments, or any Python as it is written.

    >>> print(DataError(f"Pass {advise(overflow='drop')}, {advise('ad.Text', field=0)} or {advise('map=')}."))
    Pass overflow="drop", ad.Text(field=0) or map=.
    """
    if listed := ", ".join(f"{name}={_literal(value)}" for name, value in arguments.items()):
        python = f"{python}({listed})" if python else listed
    if _OPEN in python:  # An argument whose value is a remedy already, as in schema=ad.Text().
        return _OPEN + python.replace(_OPEN, "", 1)
    return f"{_OPEN}{python}{'' if elsewhere is None else _OR + elsewhere}{_CLOSE}"


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else "..." if value is ... else repr(value)


def marked(message: object) -> str:
    """The text of an error with its remedies kept, to be quoted in another. `str` gives only their Python."""
    return message.marked if isinstance(message, _Message) else str(message)


def spelled(message: object, spell: Callable[[Remedy], str] = lambda remedy: remedy.python) -> str:
    """The text of an error, a warning or a string, with each remedy as `spell` writes it, and all else as it is."""
    return _REMEDY.sub(lambda found: spell(Remedy(*found.groups())), marked(message))


class _Message(Exception):
    def __init__(self, message: object = "", *more: object) -> None:
        super().__init__(spelled(message), *more)
        self.marked = marked(message)


class DataError(_Message, ValueError):
    """Bad input. The message says where it is, what was found and what to do."""


class RecordError(DataError):
    """A fault in one record. The code that reads the record catches this, and adds the file and line or skips it."""

    suspects: Sequence[int] = ()  # Of a block, the numbers of the records that are likely bad. It saves a search.


class Doubt(RecordError):
    """A sound record whose meaning only the user can settle. ``on_error="skip"`` does not leave it out."""


class TemplateRefusal(RecordError):
    """The template can't express a conversation. The message gives the cause, and whoever catches it adds a remedy."""

    def __init__(self, cause: str, last_resort: str = "Pass a template that can express it.") -> None:
        super().__init__(cause)
        self.last_resort = last_resort


class DataWarning(_Message, UserWarning):
    """A loss that no argument asked for, or a slowdown. The message gives the counts."""


def warn(message: str) -> None:
    """Issue a `DataWarning` that points at the user's own line.

    Args:
        message: What is lost or slow, and why.
    """
    line, level = _find_users_line()
    if level is None:
        warnings.warn_explicit(DataWarning(message), DataWarning, line.filename, line.number, line.module)
    else:
        warnings.warn(DataWarning(message), stacklevel=level)


class Line(NamedTuple):
    """A line of the user's program."""

    filename: str
    number: int
    module: str


# A thread of ours has none of the user's code on its stack. It sets this to the line that it is working for.
WORKING_FOR: ContextVar[Line | None] = ContextVar("working_for", default=None)


def users_line() -> Line:
    """The line that a warning would point at now. Hand it to a new thread, which sets `WORKING_FOR` to it."""
    return _find_users_line()[0]


def _find_users_line() -> tuple[Line, int | None]:
    """The line, and its `stacklevel` for the caller. That is None if the line is not on this thread's stack."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((*_PACKAGES, "contextlib")):
        frame = frame.f_back
        level += 1
    module = frame.f_globals.get("__name__", "")
    if module in ("threading", "concurrent.futures.thread") and (line := WORKING_FOR.get()):
        return line, None
    return Line(frame.f_code.co_filename, frame.f_lineno, module), level


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it.

    Args:
        module: The module to import and return.
        extra: The extra of agnostic-data that installs it.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        raise ModuleNotFoundError(
            f"{error.name} is not installed. In your clone of agnostic-data, run: {command}", name=error.name
        ) from None


def check_int(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return an argument as an `int`, or raise a `DataError` that says what to pass.

    Args:
        name: What the message calls the argument.
        value: What the user gave. A bool is refused.
        minimum: The lowest value allowed.
        maximum: The highest value allowed, if there is one.
    """
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < minimum or (maximum is not None and value > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
        raise DataError(f"{name} is {excerpt(value)}. Pass a whole number {bounds}.")
    return int(value)


def check_index(name: str, value: Any) -> int:
    """Return the argument called `name` as an `int`, if a list would take it as an index."""
    try:
        return operator.index(value)
    except TypeError:
        raise DataError(f"{name} is {excerpt(value)}. Pass a whole number.") from None


def check_number(name: str, value: Any, *, maximum: float | None = None) -> float:
    """Return an argument as a `float`, or raise a `DataError` that says what to pass.

    Args:
        name: What the message calls the argument.
        value: What the user gave. A bool or a number below 0 is refused.
        maximum: The highest value allowed, if there is one.

    >>> check_number("rate", 1, maximum=1)
    1.0
    """
    highest = sys.float_info.max if maximum is None else maximum
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    # A Python int may be too large to be made a float.
    if not is_number or not 0 <= (value if isinstance(value, int) else float(value)) <= highest:
        bounds = "of at least 0" if maximum is None else f"from 0 to {maximum:g}"
        raise DataError(f"{name} is {value!r}. Pass a number {bounds}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Check that the argument called `name` is one of `choices`. The type must match too, so 1 is not True."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise DataError(f"{name} is {value!r}.{suggest(value, choices)} Pass one of {listing(choices)}.")


def suggest(word: Any, options: Iterable[Any]) -> str:
    """A " Did you mean ...?" to add to a message, or an empty string if no option is close to `word`."""
    import difflib

    nearest = difflib.get_close_matches(str(word), [option for option in options if isinstance(option, str)], n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def listing(items: Iterable[Any], most: int = 12) -> str:
    """Quote a few items for a message.

    >>> listing(["a", "b", "c"], most=2)
    "'a', 'b' and 1 more"
    """
    items = list(items)
    shown = ", ".join(excerpt(item, 200) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def excerpt(value: Any, most: int = 60) -> str:
    """The repr of `value` for a message, cut to `most` characters."""
    text = repr(value[: most + 1] if isinstance(value, str | list) else value)
    return text if len(text) <= most else f"{text[:most]}..."


def a_type(value: Any) -> str:
    """The name of a value's type, with its article.

    >>> a_type([]), a_type(1)
    ('a list', 'an int')
    """
    name = type(value).__name__
    # A leading "u" mostly sounds like a consonant, as in uint8 and UserDict.
    starts_with_a_vowel = name.lower().lstrip("_").startswith(("a", "e", "i", "o", "ndarray"))
    return f"{'an' if starts_with_a_vowel else 'a'} {name}"


def counted(count: int, noun: str) -> str:
    """A count with its noun, in the plural where it is needed.

    >>> counted(1, "row"), counted(1200, "batch"), counted(2, "epoch")
    ('1 row', '1,200 batches', '2 epochs')
    """
    if count != 1:
        noun += "es" if noun.endswith("tch") else "s"
    return f"{count:,} {noun}"
