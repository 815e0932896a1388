"""Stay right after a fork, whose child has a copy of every object but none of the other threads."""

import functools
import os
import sys
import threading

_generation = 0


def generation() -> int:
    """How many forks lie between the first process and this one. If it has changed, all other threads are gone."""
    return _generation


class Lock:
    """A reentrant lock that is free in a fork's child, whoever held it. Write ``with lock.here():``."""

    def __init__(self) -> None:
        self._by_generation: dict[int, threading.RLock] = {}

    def here(self) -> threading.RLock:
        """The lock of this process."""
        return self._by_generation.setdefault(_generation, threading.RLock())


def _start_child() -> None:
    global _generation  # noqa: PLW0603
    _generation += 1
    # The threads of `tokenizers` are gone too. It sees to that itself, unless this variable tells it to use them.
    if "tokenizers" in sys.modules and "TOKENIZERS_PARALLELISM" in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if sys.version_info < (3, 12):
        _unlock_cached_properties()


def _unlock_cached_properties() -> None:
    """In Python 3.11 each `cached_property` has one lock for all instances, which another thread may have held."""
    modules = [module for name, module in sys.modules.items() if name.startswith("agnostic_data.") and module]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for member in (member for one in classes for member in vars(one).values()):
        if type(member) is functools.cached_property:
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_child)
