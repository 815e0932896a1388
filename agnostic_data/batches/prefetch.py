"""Build batches on a thread while the user's step runs."""

import atexit
import queue
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeVar

from agnostic_data.background import Pausable
from agnostic_data.errors import DataError

T = TypeVar("T")
_DEPTH = 10  # How many items are drawn ahead, at most.
_AT_ONCE = 4  # How many the consumer takes before it asks for as many more.
# A consumer is slow if it holds each of `_SLOW_STEPS` items in a row for over `_SLOW_SECONDS`.
_SLOW_STEPS = 2
_SLOW_SECONDS = 1e-3


def prefetched(items: Iterable[T]) -> Generator[T]:
    """The same items, drawn ahead of time on a thread.

    The thread starts once the consumer proves slow, since beside a fast one it would only compete for the GIL. Errors
    reach the consumer at the item that raised them. Closing or dropping this generator ends the thread.

    A fork waits for the item that is being drawn, and the child goes on with its own copy of `items`. If that item has
    taken over five seconds, the fork goes ahead, and the child gets a `DataError` in its place.

    Args:
        items: What to draw. If it is a generator, it is closed at the end.

    >>> list(prefetched(number * 2 for number in range(3)))
    [0, 2, 4]
    """
    iterator = iter(items)
    try:
        slow_steps = 0
        for item in iterator:
            handed_at = time.perf_counter()
            yield item
            was_slow = time.perf_counter() - handed_at > _SLOW_SECONDS
            slow_steps = slow_steps + 1 if was_slow else 0
            if slow_steps == _SLOW_STEPS:
                if (yield from _from_thread(iterator)):
                    return
                slow_steps = 0
    finally:
        # In a fork's child, a generator may be stuck in a thread that is gone. It can't be closed then.
        if hasattr(iterator, "close") and not getattr(iterator, "gi_running", False):
            iterator.close()


def _from_thread(items: Iterator[T]) -> Generator[T, None, bool]:
    """Yield what a thread draws. Returns True at the end of `items`, and False if a fork left the thread behind."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    # The consumer sends back the items that it has used, and the thread draws a new one for each. So the thread also
    # pays for freeing them. An empty list tells it to stop.
    returned: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()

    def produce() -> None:
        while spent := returned.get():
            while spent:
                with drawing:
                    spent.pop()
                    try:
                        ready.put((next(items), None))
                    except BaseException as error:
                        ready.put((None, error))
                        return

    is_stopped = False

    def stop() -> None:
        nonlocal is_stopped
        is_stopped = True
        returned.put([])
        drawing.cancel()
        # The garbage collector may call this on the thread itself, or in a fork's child. Neither can wait for it.
        if not drawing.is_left_behind and drawing is not threading.current_thread():
            drawing.join()

    drawing = Pausable("prefetch", produce)
    returned.put([None] * _DEPTH)
    drawing.start()
    atexit.register(stop)  # A daemon thread that is inside a framework when Python exits can crash it.
    handed: list[Any] = []
    try:
        while not drawing.is_left_behind or not ready.empty():
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return True
            if error is not None:
                raise error
            if len(handed) == _AT_ONCE:  # Waking a thread costs more than taking a batch does, so do it seldom.
                returned.put(handed)
                handed = []
            handed.append(item)
            yield item
        if drawing.is_busy:
            raise DataError(
                "This process was forked in the middle of drawing a slow item, so the rest can't be drawn here. "
                "Start iterating after the fork."
            )
        return False
    finally:
        if not is_stopped:  # It is once Python exits, when this module's names may be gone.
            atexit.unregister(stop)
            stop()
