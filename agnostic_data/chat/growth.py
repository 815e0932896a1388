"""Estimate the size of a result that can be far larger than its arguments, to refuse it before it is made."""

import re
from collections.abc import Callable
from typing import Any

from agnostic_data.chat.budget import ITEM, NUMBER_BITS, Budget, refuse

_FIELD = re.compile(r"%(?:\([^)]*\))?[-+ #*.\d]*|\{[^{}]*")
_NESTED_FIELD = re.compile(r"\{[^{}:]*:[^{}]*\{")
# Gives an upper bound from the budget, the thing that is worked on, and the values of the other arguments.
Estimate = Callable[[Budget, Any, list[Any]], int]


def _amount(budget: Budget, arguments: list[Any]) -> int:
    """What the arguments add each time that they are applied. A number is a width or a count."""
    return sum(abs(value) if isinstance(value, int) else budget.size_of(value) for value in arguments)


def _once(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    return _amount(budget, arguments)


def _as_items(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    return ITEM * _amount(budget, arguments)


def _for_each_item(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    return len(subject if hasattr(subject, "__len__") else str(subject)) * _amount(budget, arguments)


def _for_each_line(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    return (len(str(subject).splitlines()) + 1) * _amount(budget, arguments)


def _for_each_tab(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    return subject.count("\t" if isinstance(subject, str) else b"\t") * _amount(budget, arguments)


def _wrapped(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    return _for_each_item(budget, subject, [value for value in arguments if isinstance(value, str)])


def _translated(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    table = arguments[0].values() if isinstance(arguments[0], dict) else arguments[0]
    return len(subject) * max(map(budget.size_of, table), default=0)


def _replaced(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    old, new = arguments[:2]
    if not isinstance(subject, bytes):
        subject, old, new = str(subject), str(old), str(new)
    return subject.count(old) * len(new)


def _summed(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    """A sum of lists copies what it has so far at each step."""
    return len(subject) ** 2 if any(isinstance(value, list | tuple) for value in arguments) else 0


def _as_json(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    """Each item gets a separator, and an indent for each level above it."""
    count, depth, level = 0, 1, [subject]
    while level := [item for value in level for item in _items(value)]:
        count += depth * len(level)
        depth += 1
    return (2 * count + 1) * _amount(budget, arguments)


def _items(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()


def _formatted(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    """Any field may show the largest argument. A width is written in the field, or is one of the arguments."""
    pattern = subject.decode("latin-1") if isinstance(subject, bytes) else str(subject)
    fields = _FIELD.findall(pattern)
    values = [*arguments, *(item for value in arguments for item in _items(value))]
    widest = max(map(budget.size_of, values), default=0)
    if any("*" in field for field in fields) or _NESTED_FIELD.search(pattern):
        widths = [abs(int(value)) for value in values if re.fullmatch(r"-?\d{1,18}", str(value))]
        widest += max(widths, default=0)
    return len(fields) * widest + sum(int(digits) for field in fields for digits in re.findall(r"\d+", field))


def _paragraphs(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    return ITEM * (_amount(budget, arguments) + 100) ** 2


def _rounded(budget: Budget, subject: Any, arguments: list[Any]) -> int:
    _check_bits(_amount(budget, arguments))
    return 0


# By the name of a filter, a method or a function. Any other gives at most a few times the size of its arguments.
ESTIMATES: dict[str, Estimate] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _once),
    **dict.fromkeys(("batch", "slice"), _as_items),
    **dict.fromkeys(("format", "format_map"), _formatted),
    **dict.fromkeys(("wordwrap", "urlize"), _wrapped),
    "expandtabs": _for_each_tab,
    "generate_lorem_ipsum": _paragraphs,
    "indent": _for_each_line,
    "join": _for_each_item,
    "replace": _replaced,
    "round": _rounded,
    "sum": _summed,
    "tojson": _as_json,
    "translate": _translated,
}


def pay_for_call(budget: Budget, name: str, subject: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Pay for the filter, method or function with this name, before it works on `subject`."""
    size = budget.size_of(subject)
    if args or kwargs:
        arguments = [*args, *(kwargs[key] for key in sorted(kwargs, key=lambda key: key != "old"))]
        size += sum(map(budget.size_of, arguments))
        if name in ESTIMATES:
            size += ESTIMATES[name](budget, subject, arguments)
    budget.hold(ITEM + size)


def pay_for_operator(budget: Budget, operator: str, left: Any, right: Any) -> None:
    """Pay for ``*``, ``**`` or ``%``, before it is applied."""
    if operator == "%":
        if isinstance(left, str | bytes):
            pay_for_call(budget, "format", left, [right], {})
    elif isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() + right.bit_length() if operator == "*" else (abs(left) - 1).bit_length() * right
        _check_bits(bits)
        budget.spend(max(bits, 0))
    elif operator == "*" and isinstance(right, int):
        budget.hold(budget.size_of(left) * max(right, 0))
    elif operator == "*" and isinstance(left, int):
        budget.hold(budget.size_of(right) * max(left, 0))


def _check_bits(bits: int) -> None:
    if bits > NUMBER_BITS:
        refuse(f"it makes a number of more than {NUMBER_BITS:,} bits")
