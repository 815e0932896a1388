"""Jinja's sandbox, with a budget, and with shortcuts for what a chat template does at every message."""

from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from agnostic_data.chat.budget import Budget
from agnostic_data.chat.growth import ESTIMATES, pay_for_call, pay_for_operator
from agnostic_data.chat.metering import MeteredContext, is_lazy

_DICT_ATTRIBUTES = frozenset(dir(dict))
_FREE_METHODS = {"get", "items", "keys", "values", "startswith", "endswith"}
_READ_ONLY = {
    str: {name for name in dir(str) if not name.startswith(("_", "format"))},  # Formatting can reach attributes.
    dict: {"get", "items", "keys", "values"},
    LoopContext: {"first", "last", "index", "index0", "length", "previtem", "nextitem"},
}


class Sandbox(ImmutableSandboxedEnvironment):
    """Allows and forbids what its parent does. It skips the parent's checks where their answer is always yes."""

    context_class = MeteredContext
    intercepted_binops = frozenset(("*", "**", "%"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _READ_ONLY.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if isinstance(value, str | int):
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(subject := function.__self__) in (str, dict):
            kwargs.pop("_loop_vars", None)  # Jinja adds these two for functions that take the context.
            kwargs.pop("_block_vars", None)
            if function.__name__ not in _FREE_METHODS:
                if type(subject) is str and function.__name__ not in ESTIMATES:
                    context.budget.hold(len(subject))
                else:
                    args = _pay_for(context.budget, function, args, kwargs)
            return function(*args, **kwargs)
        if function is not Namespace and not isinstance(function, Macro | LoopContext):  # `Meter` charges these.
            given = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
            args = _pay_for(context.budget, function, args, given)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator != "%" or type(left) is not int:
            pay_for_operator(context.budget, operator, left, right)
        return self.binop_table[operator](left, right)


def _pay_for(budget: Budget, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Pay for a call. Returns its arguments, in which lazy ones have become lists."""
    args = tuple(list(value) if is_lazy(value) else value for value in args)
    method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
    name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
    if name == "join" and len(args) == 1:  # The method has the filter's arguments the other way round.
        pay_for_call(budget, name, args[0], [subject], kwargs)
    else:
        pay_for_call(budget, name, subject, args, kwargs)
    return args
