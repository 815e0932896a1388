"""Build batches on a thread while the user's step runs."""

import atexit
import queue
import threading
import time
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_DEPTH, _AT_ONCE = 10, 4
_SLOW_SECONDS, _SLOW_STEPS = 1e-3, 2


def prefetched(items: Generator[T]) -> Generator[T]:
    """The same items. The thread starts once the consumer proves slow; beside a fast one it would only fight for the
    GIL. Errors reach the consumer, and closing or dropping this generator ends the thread."""
    try:
        slow_steps = 0
        for item in items:
            handed = time.perf_counter()
            yield item
            slow_steps = slow_steps + 1 if time.perf_counter() - handed > _SLOW_SECONDS else 0
            if slow_steps == _SLOW_STEPS:
                yield from _from_thread(items)
    finally:
        items.close()


def _from_thread(items: Iterator[T]) -> Generator[T]:
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    # The consumer gives batches back and gets as many new ones, so that freeing them is off its thread too.
    returned: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()

    def produce() -> None:
        try:
            while spent := returned.get():
                while spent:
                    spent.pop()
                    ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    def stop() -> None:
        returned.put([])
        if thread is not threading.current_thread():  # The garbage collector may run this anywhere.
            thread.join()

    thread = threading.Thread(target=produce, name="agnostic-data-prefetch", daemon=True)
    returned.put([None] * _DEPTH)
    thread.start()
    atexit.register(stop)  # A daemon thread that is inside a framework when Python exits can crash it.
    handed: list[Any] = []
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            if len(handed) == _AT_ONCE:  # Waking a thread costs more than taking a batch does, so do it seldom.
                returned.put(handed)
                handed = []
            handed.append(item)
            yield item
    finally:
        atexit.unregister(stop)
        stop()
