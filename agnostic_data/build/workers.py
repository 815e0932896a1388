"""Run a build's work on threads and processes of our own, or on the user's executor."""

import contextlib
import copy
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from typing import Any, TypeVar

from agnostic_data.build.encoding_ahead import encoding_processes
from agnostic_data.build.processes import CAN_START, Processes
from agnostic_data.build.running import Job, run_task
from agnostic_data.build.tasks import Receipt, Task
from agnostic_data.errors import DataError, a_type, check_int
from agnostic_data.schemas.schema import Encoder
from agnostic_data.storage.retrying import thread_pool
from agnostic_data.tokenizers.python_tokenizer import PythonTokenizer
from agnostic_data.tokenizers.tokenizer import Tokenizer

T = TypeVar("T")
_MOST_THREADS = 8  # Tokenizer libraries use every core already. More threads would only wait for the GIL.
_SECONDS_TO_STOP = 0.05  # How often work in the background looks whether it should stop.
_BYTES_PER_PROCESS = 4 << 20  # Less than this is done by the time that a worker process has started.


class Workers:
    """Runs work in parallel, and gives the results in the order of the work.

    Args:
        executor: The user's executor, or None to use threads of our own.
        threads: How many of those threads to use, and the most processes. By default, it depends on the cores.
    """

    def __init__(self, executor: Executor | None, threads: int | None) -> None:
        if executor is not None and not hasattr(executor, "submit"):
            raise DataError(f"executor is {a_type(executor)}. Pass a concurrent.futures.Executor.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # One more thread than there are cores, since one is often waiting for the disk.
        self._threads = min(cores + 1, _MOST_THREADS) if threads is None else check_int("threads", threads)
        self._most_processes = min(cores, self._threads)  # This one included.
        self._executor = executor
        self._processes: Processes | None = None
        self._stop: threading.Event | None = None

    def stopped_by(self, stop: threading.Event) -> "Workers":
        """A copy for work in the background. It shows no progress, and raises `CancelledError` once `stop` is set."""
        workers = copy.copy(self)
        workers._stop = stop
        return workers

    def without_executor(self) -> "Workers":
        """A copy for another process, to which an executor can't be sent."""
        return Workers(None, self._threads)

    @contextlib.contextmanager
    def ready_for(self, encoder: Encoder, tokenizer: Tokenizer | None, num_bytes: int) -> Iterator[None]:
        """Keep worker processes for `run` during the block, if a source of this kind and size repays them."""
        count = min(self._most_processes - 1, num_bytes // _BYTES_PER_PROCESS)
        holds_the_gil = encoder.corpus_type.templated  # Templates run in Python.
        # A tokenizer written in Python may need the user's main module.
        can_start = self._executor is None and not isinstance(tokenizer, PythonTokenizer) and CAN_START
        with contextlib.ExitStack() as stack:
            if count and holds_the_gil and can_start and tokenizer is not None:
                self._processes = stack.enter_context(encoding_processes(count, encoder, tokenizer))
                stack.callback(setattr, self, "_processes", None)
            yield

    def map(self, function: Callable[..., T], items: Iterable[Any]) -> list[T]:
        """Call `function` on each item."""
        with self._pool() as pool:
            return list(_in_order([pool.submit(function, item) for item in items], self._stop))

    def run(self, job: Job, tokenizer: Tokenizer | None, tasks: list[Task]) -> list[Receipt]:
        """Run a build's tasks, with a progress bar if there is a terminal to show it."""
        with _progress_bar(sum(task.size for task in tasks), wanted=self._stop is None) as advance:
            if self._executor is None:
                return self._run_on_threads(job, tokenizer, tasks, advance)
            # Workers load the tokenizer from the store. One written in Python can't be stored, so it is sent along.
            to_send = tokenizer if isinstance(tokenizer, PythonTokenizer) else None
            futures = [self._executor.submit(run_task, job, to_send, task) for task in tasks]
            for task, future in zip(tasks, futures, strict=True):
                future.add_done_callback(lambda _, size=task.size: advance(size))  # type: ignore[misc]
            return list(_in_order(futures, self._stop))

    def _run_on_threads(
        self, job: Job, tokenizer: Tokenizer | None, tasks: list[Task], advance: Callable[[int], None]
    ) -> list[Receipt]:
        """After an error or Ctrl-C, the tasks that are still running stop when they next report progress."""
        stopping = threading.Event()

        def work(task: Task) -> Receipt:
            unreported = task.size

            def report(characters: int) -> None:
                nonlocal unreported
                if stopping.is_set():
                    raise CancelledError
                if amount := min(characters, unreported):  # A compressed file has more characters than bytes.
                    advance(amount)
                    unreported -= amount

            receipt = run_task(job, tokenizer, task, report, self._processes)
            advance(unreported)
            return receipt

        with self._pool() as pool:
            try:
                return list(_in_order([pool.submit(work, task) for task in tasks], self._stop))
            finally:
                stopping.set()

    def _pool(self) -> contextlib.AbstractContextManager[Executor]:
        """A pool to use in a `with`. Ours is shut down afterwards, and the user's is left running."""
        if self._executor is not None:
            return contextlib.nullcontext(self._executor)
        return thread_pool(self._threads)


def _in_order(futures: list[Future[T]], stop: threading.Event | None) -> Iterator[T]:
    """Yield the results in order, and cancel what has not started if one fails.

    The error that is raised is then the first in the data, whichever worker finishes first.
    """
    try:
        for future in futures:
            while stop is not None and not (future.done() or stop.is_set()):
                with contextlib.suppress(TimeoutError):
                    future.exception(_SECONDS_TO_STOP)
            if stop is not None and stop.is_set():
                raise CancelledError
            yield future.result()
    finally:
        for future in futures:
            future.cancel()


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
