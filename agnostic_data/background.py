"""The one way to work in the background: on a thread that can be told to stop, and that a fork does not harm.

Only the main thread sees Ctrl-C. Any other has an event in `STOP`, and gives up its waits once that is set.
"""

import atexit
import contextlib
import contextvars
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

from agnostic_data import forks
from agnostic_data.errors import WORKING_FOR, Line, users_line

T = TypeVar("T")
POLL_SECONDS = 0.02
_FORK_POLL_SECONDS = 1e-3
_PATIENCE_SECONDS = 5.0  # How long a fork, or Python's exit, waits for a piece of work.
_PAUSE_SECONDS = 30.0  # A paused thread goes on after this long, in case the fork is waiting for it after all.
_QUIET_SECONDS = 0.25  # Stopped work starts again this long after the last fork. A DataLoader makes several.
_MOST_RESTARTS = 3  # After these, forks leave the work alone. Otherwise a program that keeps forking would starve it.

STOP: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)
_pausable: list["Pausable[Any]"] = []
_exiting = threading.Event()


def check_wanted() -> None:
    """Raise `CancelledError` if this thread has been told to stop."""
    if (stop := STOP.get()) and stop.is_set():
        raise CancelledError


def sleep(seconds: float = POLL_SECONDS) -> None:
    """Like `time.sleep`, but raises `CancelledError` as soon as this thread is told to stop."""
    if (STOP.get() or threading.Event()).wait(seconds):
        raise CancelledError


def _enter_thread(stop: threading.Event, line: Line) -> None:
    STOP.set(stop)
    WORKING_FOR.set(line)


@contextlib.contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that give up their requests when the block ends, so that an error or Ctrl-C waits for no server."""
    stop = threading.Event()
    with ThreadPoolExecutor(threads, "agnostic-data", _enter_thread, (stop, users_line())) as pool:
        try:
            yield pool
        finally:
            stop.set()


class Background(threading.Thread, Generic[T]):
    """A daemon thread that calls `work`. Its warnings point at `line`, or else at the line that made it.

    >>> thread = Background("sum", lambda: 1 + 1)
    >>> thread.start()
    >>> thread.wait(), thread.result()
    (True, 2)
    """

    def __init__(self, name: str, work: Callable[[], T], line: Line | None = None) -> None:
        super().__init__(name=f"agnostic-data-{name}", daemon=True)
        self.stop = threading.Event()
        self._work, self._line = work, line or users_line()
        self._future: Future[T] = Future()
        self._generation = forks.generation()
        self._is_cancelled = False

    @property
    def is_left_behind(self) -> bool:
        """Whether this is a fork's child, and the thread stayed with the parent."""
        return self._generation != forks.generation()

    def run(self) -> None:
        _enter_thread(self.stop, self._line)
        try:
            self._future.set_result(self._perform())
        except BaseException as error:
            self._future.set_exception(error)
        finally:
            del self._work  # It may refer to this thread, and the cycle would hold all that it uses.

    def _perform(self) -> T:
        return self._work()

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait for the work, and say whether it has ended. Raises `CancelledError` if the caller is told to stop."""
        deadline = time.monotonic() + seconds
        while not wait([self._future], POLL_SECONDS).done:
            check_wanted()
            if time.monotonic() > deadline:
                return False
        return True

    def result(self) -> T:
        """What the work gave or raised."""
        return self._future.result()

    def cancel(self) -> None:
        """Tell the work to stop. This does not wait, so the garbage collector may call it."""
        if not self.is_left_behind:
            self._is_cancelled = True
            self.stop.set()


def interruptibly(action: Callable[[], T], timeout: float = math.inf) -> T:
    """Call `action` on a thread, which is left behind if the caller is told to stop or `timeout` seconds pass."""
    check_wanted()
    request = Background("request", action)
    request.start()
    try:
        if not request.wait(timeout):
            raise TimeoutError(f"no answer in {timeout:.0f} seconds")
    finally:
        request.cancel()
    return request.result()


class Pausable(Background[T]):
    """Lets a fork fall between two pieces of its work, so that the child gets nothing that is half done.

    The work does each piece in a ``with`` block on this object. No lock is involved, so neither side can hang.
    """

    _busy_since: float | None = None
    _paused_until = 0.0

    def start(self) -> None:
        _watch_forks_and_exit()
        # A thread must pause before any that it draws from. Those are older than it, unless it started them itself.
        _pausable.insert(len(_pausable) if isinstance(threading.current_thread(), Pausable) else 0, self)
        super().start()

    def run(self) -> None:
        super().run()
        if not self.is_left_behind:  # The work itself may have forked.
            _pausable.remove(self)

    @property
    def is_busy(self) -> bool:
        """Whether a piece of work is under way. In a fork's child, that piece will never be finished."""
        return self._busy_since is not None

    def __enter__(self) -> None:
        while True:
            while time.monotonic() < self._paused_until:
                time.sleep(_FORK_POLL_SECONDS)
            self._busy_since = now = time.monotonic()
            if now >= self._paused_until:  # A pause may have begun just before we marked ourselves busy.
                return
            self._busy_since = None

    def __exit__(self, *error: object) -> None:
        self._busy_since = None

    def _pause(self) -> None:
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        while (since := self._busy_since) is not None and time.monotonic() < since + _PATIENCE_SECONDS:
            time.sleep(_FORK_POLL_SECONDS)

    def _resume(self) -> None:
        self._paused_until = 0.0


class Restartable(Pausable[T]):
    """For work that is too long to wait for. Python's exit stops it, and so does a fork, after which it starts again.

    Otherwise the child would inherit the locks that the work holds in libraries, with nobody to free them.
    """

    _restarts = 0

    def _perform(self) -> T:
        while True:
            with self:
                self.stop.clear()
                if self._is_cancelled or _exiting.is_set():
                    raise CancelledError
                try:
                    return self._work()
                except Exception:
                    if self._is_cancelled or not self.stop.is_set():
                        raise
                self._restarts += 1

    def _pause(self) -> None:
        is_own_fork = threading.current_thread().name.startswith("agnostic-data")  # A `map` may fork.
        if self._restarts < _MOST_RESTARTS and not is_own_fork:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            self._interrupt()

    def _interrupt(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.is_busy and time.monotonic() < deadline:
            self.stop.set()
            time.sleep(_FORK_POLL_SECONDS)

    def _resume(self) -> None:
        self._paused_until = min(self._paused_until, time.monotonic() + _QUIET_SECONDS)


@functools.cache
def _watch_forks_and_exit() -> None:
    """The last hook to be registered runs first. So register late, or others would take locks that our threads need."""
    # At exit, Python lets thread pools finish their work before it runs `atexit`, and that work may be a whole era.
    # The only hook that runs earlier is the private one that the pools use themselves. If a later Python drops it,
    # exiting is slower but still safe.
    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        getattr(threading, "_register_atexit", atexit.register)(_stop_at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_pause_all, after_in_parent=_resume_all, after_in_child=_pausable.clear)


def _stop_at_exit() -> None:
    _exiting.set()
    threads = [thread for thread in _pausable.copy() if isinstance(thread, Restartable)]
    for thread in threads:
        thread.cancel()
    for thread in threads:
        thread._interrupt()  # A daemon thread that is inside a library when Python exits can crash it.


def _pause_all() -> None:
    """Long work is stopped last, since a piece of other work may be waiting for it, or may start it."""
    paused = {threading.current_thread()}
    while left := [thread for thread in _pausable.copy() if thread not in paused]:
        thread = min(left, key=lambda thread: isinstance(thread, Restartable))
        thread._pause()
        paused.add(thread)


def _resume_all() -> None:
    for thread in _pausable.copy():
        thread._resume()
