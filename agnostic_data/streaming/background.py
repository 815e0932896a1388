"""Work on a thread that stops when it is no longer wanted, when Python exits, and for the moment of a fork."""

import atexit
import functools
import importlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

from agnostic_data.errors import WORKING_FOR, Line
from agnostic_data.storage.retrying import STOP

T = TypeVar("T")
_PATIENCE_SECONDS = 5.0  # A fork waits this long for the work to stop.
_QUIET_SECONDS = 0.25  # The work goes on when there has been no fork for this long. A DataLoader makes several.
_MOST_RESTARTS = 3  # After these, forks leave the work alone. Otherwise a program that keeps forking would starve it.
_POLL_SECONDS = 0.01

_running: list["Background[Any]"] = []
_quiet_from = 0.0
_exiting = False


class Background(Generic[T]):
    """Calls `work` on a thread, with an event that tells it to stop. If a fork stopped it, it is called again.

    It stops for a fork because the child would inherit the locks that it holds in libraries, with nobody to free them.
    Warnings from the work point at `line`.
    """

    def __init__(self, work: Callable[[threading.Event], T], line: Line) -> None:
        _stop_at_exit_and_forks()
        if _exiting:
            raise CancelledError("Python is exiting.")
        self.done = threading.Event()
        self.error: BaseException | None = None
        self._result: T
        self._stop = threading.Event()
        self._cancelled = False
        self._is_working = False
        self._restarts = 0
        _running.append(self)
        threading.Thread(target=self._run, args=(work, line), name="agnostic-data-era", daemon=True).start()

    def result(self) -> T:
        """What the work gave or raised, once it is `done`."""
        if self.error is not None:
            raise self.error
        return self._result

    def cancel(self) -> None:
        """Tell the work to stop. This does not wait, so the garbage collector may call it."""
        self._cancelled = True
        self._stop.set()

    def _run(self, work: Callable[[threading.Event], T], line: Line) -> None:
        WORKING_FOR.set(line)
        STOP.set(self._stop)
        try:
            while not self._attempt(work):
                self._restarts += 1
        except BaseException as error:
            self.error = error
        finally:
            _running.remove(self)
            self.done.set()

    def _attempt(self, work: Callable[[threading.Event], T]) -> bool:
        """Returns False if a fork stopped the work."""
        try:
            self._wait_for_forks()
            if self._cancelled:
                raise CancelledError
            self._result = work(self._stop)
        except Exception:
            if self._cancelled or not self._stop.is_set():
                raise
            return False
        finally:
            self._is_working = False
        return True

    def _wait_for_forks(self) -> None:
        while True:
            self._stop.clear()
            self._is_working = True  # Set before we look, so that a fork that begins just now is sure to see it.
            if self._cancelled or self._restarts >= _MOST_RESTARTS or time.monotonic() >= _quiet_from:
                return
            self._is_working = False
            time.sleep(_POLL_SECONDS)


@functools.cache
def _stop_at_exit_and_forks() -> None:
    # At exit, Python lets thread pools finish their work before it runs `atexit`, and that work may be a whole era.
    # The only hook that runs earlier is the private one that the pools use themselves. Hooks run in reverse order, so
    # we import the pools first. If a later Python drops that hook, exiting is slower but still safe.
    importlib.import_module("concurrent.futures.thread")
    getattr(threading, "_register_atexit", atexit.register)(_stop_all)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_child)


def _stop_all() -> None:
    global _exiting  # noqa: PLW0603
    _exiting = True
    for background in _running.copy():
        background.cancel()
    _wait_until_idle(_running.copy())  # A daemon thread that is inside a library when Python exits can crash it.


def _before_fork() -> None:
    global _quiet_from  # noqa: PLW0603
    if threading.current_thread().name.startswith("agnostic-data"):  # The work itself is forking, as a `map` may.
        return
    _quiet_from = time.monotonic() + 2 * _PATIENCE_SECONDS
    stopping = [background for background in _running.copy() if background._restarts < _MOST_RESTARTS]
    for background in stopping:
        background._stop.set()
    _wait_until_idle(stopping)


def _wait_until_idle(backgrounds: list[Background[Any]]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(background._is_working for background in backgrounds) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _after_fork() -> None:
    global _quiet_from  # noqa: PLW0603
    _quiet_from = min(_quiet_from, time.monotonic() + _QUIET_SECONDS)


def _start_child() -> None:
    global _quiet_from  # noqa: PLW0603
    _quiet_from = 0.0
    _running.clear()
