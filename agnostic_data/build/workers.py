"""Spread tasks over this machine's cores, or hand them to the user's executor.

Tasks wait in one queue. Some threads of this process run them here, and others each feed a thread of a worker process.
A call that fails in a worker is made again here, so an error is always the one that a single thread would raise.
"""

import collections
import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, wait
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any, Literal, TypeVar

from agnostic_data.background import STOP, check_wanted, thread_pool
from agnostic_data.build.worker_process import (
    CAN_START,
    POLL_SECONDS,
    REPORT,
    Channel,
    HasFunction,
    Parcel,
    Unportable,
    Work,
    WorkerProcess,
    end_all,
)
from agnostic_data.errors import DataError, a_type, advise, check_int, warn

T = TypeVar("T")

_CORES_PER_PROCESS = 3  # Even work that frees the GIL holds it for about a third of the time.
_MOST_THREADS = 8  # In one process, unless the user asks for more. Others would only wait for the GIL.
# Less than this is done by the time that a worker process has started.
_BYTES_PER_PROCESS = 64 << 20
_BYTES_PER_PROCESS_WITH_GIL = 4 << 20
_WORKERS_PER_TASK = 8  # The one thread that reads a task's records can keep about this many busy.
_STEPS_AHEAD = 4  # For each thread. With fewer, a worker would idle while the task's own thread is busy.
_MEMORY_PER_PROCESS = 800 << 20  # Twice what one needs.

_QUEUE: ContextVar["_Queue | None"] = ContextVar("queue", default=None)


def report(characters: int = 0) -> None:
    """Say that the current task has encoded some more characters. Raises `CancelledError` if it should stop."""
    REPORT.get()(characters)


def ahead(step: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """`map(step, items)` inside a task. Worker processes that find no task to run take some of the items.

    `step` must keep no state that matters, and must not call the user's `map`.
    """
    queue = _QUEUE.get()
    return queue.ahead(step, iter(items)) if queue else map(step, items)


class Workers:
    """Runs tasks in parallel, and gives the results in the order of the tasks.

    On a background thread it shows no progress, and raises `CancelledError` once that thread is told to stop.

    Args:
        executor: The user's executor, "processes" to run every task in our worker processes, or None to choose.
        threads: How many threads to use, in all processes together. By default, it depends on the cores.
    """

    def __init__(self, executor: Executor | Literal["processes"] | None, threads: int | None) -> None:
        self._forced = isinstance(executor, str) and executor == "processes"
        if executor is not None and not self._forced and not hasattr(executor, "submit"):
            raise DataError(f'executor is {a_type(executor)}. Pass a concurrent.futures.Executor, or "processes".')
        self._executor = None if isinstance(executor, str) else executor
        self._threads = None if threads is None else check_int("threads", threads)

    @property
    def works_here(self) -> bool:
        """Whether this process runs some of the tasks itself."""
        return self._executor is None and not self._forced

    def without_executor(self) -> "Workers":
        """A copy for another process, to which an executor can't be sent."""
        return Workers(None, self._threads)

    def run(
        self,
        function: Callable[[Any], T],
        tasks: Iterable[Any],
        *,
        sizes: Sequence[int] | None = None,
        holds_gil: bool = False,
        portable: bool = True,
        mapper: HasFunction | None = None,
        warm_up: Callable[[], object] | None = None,
        bar: bool = False,
    ) -> list[T]:
        """Call `function` on each task. If several fail, the error is that of the first.

        Args:
            function: It may call `report` and `ahead`. A worker process gets a pickled copy.
            tasks: Its arguments.
            sizes: Each task's bytes of source. Without them, no process is started.
            holds_gil: Whether the work is mostly Python, so that a process can use only one core.
            portable: Whether worker processes may be used at all.
            mapper: Holds the user's function that the work calls. If that keeps state, the work stays here.
            warm_up: What a worker process calls before it takes a task.
            bar: Whether to show progress, if there is a terminal.
        """
        tasks, work = list(tasks), Work(function, mapper, warm_up)
        portable = portable and CAN_START and bool(sizes)
        sizes = sizes or [0] * len(tasks)
        with _progress_bar(sum(sizes), wanted=bar and STOP.get() is None) as advance:
            if self._executor is not None:
                futures = [self._executor.submit(function, task) for task in tasks]
                for size, future in zip(sizes, futures, strict=True):
                    future.add_done_callback(lambda _, size=size: advance(size))  # type: ignore[misc]
                return _in_order(futures, lambda future: future.result())
            queue = _Queue(work, [_Call(function, *pair) for pair in zip(tasks, sizes, strict=True)], advance)
            with queue.running(*self._plan(sizes, holds_gil, portable)) as calls:
                return _in_order(calls, queue.result)

    def _plan(self, sizes: Sequence[int], holds_gil: bool, portable: bool) -> tuple[list[int], int, int]:
        """The threads of each worker process; and those of this one, while the workers help and if they don't."""
        cores = _usable_cores()
        threads = self._threads or cores + 1  # One is often waiting for the disk.
        alone = self._threads or min(threads, _MOST_THREADS)
        count = math.ceil(min(cores, threads) / (1 if holds_gil else _CORES_PER_PROCESS))  # This process included.
        if not self._forced:
            count = min(count, 1 + sum(sizes) // (_BYTES_PER_PROCESS_WITH_GIL if holds_gil else _BYTES_PER_PROCESS))
        if not portable or (count == 1 and not self._forced):
            return [], alone, alone
        count = min(count, max(1, _usable_memory() // _MEMORY_PER_PROCESS))
        most = 1 if holds_gil and threads <= cores + 1 else alone  # A user who asks for more has a map that waits.
        each = [min(most, len(range(number, threads, count))) for number in range(count)]
        return (each, 0, alone) if self._forced else (each[1:], each[0], alone)


def _in_order(futures: Sequence[Any], result: Callable[[Any], T]) -> list[T]:
    """The results. If one is an error, what has not started is cancelled."""
    results = []
    try:
        for future in futures:
            while (stop := STOP.get()) and not (future.done() or stop.is_set()):
                with contextlib.suppress(TimeoutError):
                    future.exception(POLL_SECONDS)
            check_wanted()
            results.append(result(future))
    finally:
        for future in futures:
            future.cancel()
    return results


class _Call(Future[Any]):
    """A call that any thread may make. One from `ahead` has its own parcel."""

    def __init__(
        self, function: Callable[[Any], Any], argument: Any, size: int = 0, parcel: Parcel | None = None
    ) -> None:
        super().__init__()
        self.function, self.argument, self.parcel = function, argument, parcel
        self.unreported = size

    def make(self, function: Callable[[Any], Any]) -> None:
        try:
            self.set_result(function(self.argument))
        except BaseException as error:
            self.set_exception(error)


class _Queue:
    """The calls of one `Workers.run`, and the threads that make them."""

    def __init__(self, work: Work, tasks: list[_Call], advance: Callable[[int], None]) -> None:
        self._work, self._advance = work, advance
        self._tasks, self._num_tasks = collections.deque(tasks), len(tasks)
        self._steps: collections.deque[_Call] = collections.deque()
        self._changed = threading.Condition()
        self._stopping = False
        self._alone = False  # Whether a worker has failed, so that the rest of the work is done here.
        self._num_ready = 0  # The channels that have loaded the work.
        self._workers: list[WorkerProcess] = []
        self._unstarted: list[int] = []  # The threads of each worker that may yet start.
        self._starting = threading.Lock()

    @contextlib.contextmanager
    def running(self, threads_of_workers: list[int], num_here: int, num_alone: int) -> Iterator[list[_Call]]:
        """Gives the tasks. When the block ends, those that are still running stop at their next `report`."""
        tasks = list(self._tasks)
        if threads_of_workers:
            with contextlib.suppress(Unportable):
                self._parcel = Parcel(self._work)
                self._unstarted = threads_of_workers
        self._alone = not self._unstarted
        with contextlib.ExitStack() as self._closing, thread_pool(num_alone + sum(self._unstarted)) as self._pool:
            try:
                for number in range(min(num_alone, len(tasks))):
                    self._pool.submit(self._work_here, is_spare=number >= num_here)
                self._start_workers(len(tasks) - num_here)
                yield tasks
            finally:
                with self._changed:
                    self._stopping = True
                    self._changed.notify_all()
                with self._starting:
                    end_all(self._workers, gently=not all(task.done() for task in tasks))

    def _start_workers(self, num_threads: int) -> None:
        """Start workers until they have this many threads, or there may be no more."""
        with self._starting:
            while self._unstarted and sum(len(worker.channels) for worker in self._workers) < num_threads:
                if self._alone or self._stopping:
                    return
                try:
                    self._workers.append(worker := WorkerProcess(self._unstarted.pop(0)))
                except OSError:  # The system allows no more processes or open files.
                    return None if self._workers else self._go_alone()
                self._closing.callback(worker.close)
                for channel in worker.channels:
                    self._pool.submit(self._feed, channel)

    def result(self, call: _Call) -> Any:
        """Wait for a call, and make it again here if it failed in a worker."""
        failure = call.exception()
        if not isinstance(failure, Unportable):
            return call.result()
        result = copy_context().run(self._reporting, call, call.function, call.argument)
        if isinstance(failure.__cause__, EOFError | ConnectionError) and not self._stopping:
            warn(f"A worker process died, so the work went on in this one. To save memory, lower {advise('threads=')}.")
        return result

    def _take(self, *queues: collections.deque[_Call]) -> _Call | None:
        with self._changed:
            for queue in queues:
                while queue and not self._stopping:
                    if (call := queue.popleft()).set_running_or_notify_cancel():
                        return call
        return None

    def _go_alone(self) -> None:
        with self._changed:
            self._alone = True
            self._changed.notify_all()

    def _reporting(self, call: _Call, function: Callable[[Any], T], argument: Any) -> T:
        def report(characters: int) -> None:
            check_wanted()
            if self._stopping:
                raise CancelledError
            if amount := min(characters, call.unreported):  # A compressed file has more characters than bytes.
                self._advance(amount)
                call.unreported -= amount

        REPORT.set(report)
        result = function(argument)
        report(call.unreported)
        return result

    def _work_here(self, is_spare: bool) -> None:
        _QUEUE.set(self)
        with self._changed:
            self._changed.wait_for(lambda: not is_spare or self._alone or self._stopping)
        while call := self._take(self._tasks):
            call.make(functools.partial(self._reporting, call, call.function))

    def _feed(self, channel: Channel) -> None:
        """Pass calls to one thread of a worker, once it is ready."""

        def send(parcel: Parcel, argument: Any) -> Any:
            try:
                return channel.call(parcel, argument)
            except Exception as error:
                # A step may fail on a record that the task then skips.
                if parcel is self._parcel or not isinstance(error, Unportable):
                    self._go_alone()
                raise Unportable from error

        try:
            channel.load(self._parcel)
            with self._changed:
                self._num_ready += 1
            while not (self._alone or self._stopping):
                if call := self._take(self._tasks, self._steps):
                    function = functools.partial(send, call.parcel or self._parcel)
                    call.make(functools.partial(self._reporting, call, function))
                with self._changed:
                    self._changed.wait_for(lambda: self._tasks or self._steps or self._alone or self._stopping)
        finally:
            self._go_alone()

    def ahead(self, step: Callable[[Any], T], items: Iterator[Any]) -> Iterator[T]:
        self._start_workers(_WORKERS_PER_TASK * self._num_tasks)
        while self._tasks or self._alone or not self._num_ready:
            if (item := next(items, self)) is self:
                return
            yield step(item)
        try:
            parcel = Parcel(Work(step))
        except Unportable:
            yield from map(step, items)
            return
        calls: collections.deque[_Call] = collections.deque()
        try:
            while True:
                while len(calls) < _STEPS_AHEAD * (min(self._num_ready, _WORKERS_PER_TASK) + 1):
                    try:
                        calls.append(_Call(step, next(items), parcel=parcel))
                    except Exception as error:  # The end, or a fault that must wait for those before it.
                        while calls:
                            yield self._first_result(calls)
                        if isinstance(error, StopIteration):
                            return
                        raise
                    with self._changed:
                        self._steps.append(calls[-1])
                        self._changed.notify_all()
                yield self._first_result(calls)
        finally:
            for call in calls:
                call.cancel()

    def _first_result(self, calls: collections.deque[_Call]) -> Any:
        """While waiting for it, make the calls that no worker has taken."""
        while not calls[0].done():
            report()
            if call := self._take(self._steps):
                call.make(call.function)
            else:
                wait([calls[0]], POLL_SECONDS)
        return self.result(calls.popleft())


def _cgroup_limit(*names: str) -> list[int]:
    """The numbers in some of a container's files of limits. There are none where there is no limit."""
    try:
        numbers = [int(word) for name in names for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_limit("cpu.max") or _cgroup_limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def _usable_memory() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_cgroup_limit("memory.max"), *_cgroup_limit("memory/memory.limit_in_bytes")])


@contextlib.contextmanager
def _progress_bar(total_bytes: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar by some bytes. It does nothing unless stderr is a terminal."""
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import console, progress

    columns = ("Tokenizing", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total_bytes)
        yield lambda amount: bar.advance(task, amount)
