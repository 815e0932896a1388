"""Worker processes that call one function for us, for work that holds the GIL.

Each is a new interpreter that talks over a socket. It never imports the user's main module and inherits no threads or
devices. It ends when the socket closes, which the system sees to if we are killed. The pools of `multiprocessing` and
loky don't suit: a daemonic process may not start them, and their workers outlive a parent that is killed.
"""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Windows can't give a child a socket as its input, and a frozen application has no interpreter to start.
CAN_START = os.name == "posix" and bool(sys.executable) and not getattr(sys, "frozen", False)
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# There is a process for each core, so the libraries in it need no threads of their own.
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MOST_WAITING = 3  # Calls for each process. With fewer, it would idle while we are too busy to send the next.
_SIZE_BYTES = 8


class Processes:
    """Shares the calls of a function between this process and some workers. Get one from `worker_processes`."""

    def __init__(self, function: Callable[[Any], Any], workers: list["_Worker"]) -> None:
        self._function, self._workers = function, workers
        self._choosing = threading.Lock()
        # With this many calls under way, a caller keeps every process busy, this one included.
        self.capacity = 2 * _MOST_WAITING * (len(workers) + 1)

    def submit(self, argument: Any) -> Future[Any]:
        """Hand a call to a worker. If all are busy or still starting, make it here and now."""
        with self._choosing:
            free = [worker for worker in self._workers if worker.is_free()]
            if free:
                return min(free, key=lambda worker: len(worker.waiting)).submit(argument)
        future: Future[Any] = Future()
        future.set_result(self._function(argument))
        return future


@contextlib.contextmanager
def worker_processes(
    count: int, function: Callable[[Any], Any], make_function: Callable[[], Callable[[Any], Any]]
) -> Iterator[Processes]:
    """Start workers without waiting for them, and end them with the block.

    Args:
        count: How many to start.
        function: What this process calls.
        make_function: It is pickled, and each worker calls it once to get its own copy of `function`.
    """
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(_Worker(make_function))) for _ in range(count)]
        yield Processes(function, workers)


class _Worker:
    """Our end of one worker. It answers in the order in which it was asked."""

    def __init__(self, make_function: Callable[[], Any]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # Whatever default timeout the user has set.
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
                stdin=theirs.fileno(),
                env={**os.environ, **_ONE_THREAD},
                start_new_session=True,  # Ctrl-C reaches us alone, and we end the worker.
            )
        self._sender = ThreadPoolExecutor(1, "agnostic-data-send")
        self._receiver = ThreadPoolExecutor(1, "agnostic-data-receive")
        self.waiting: list[Future[Any]] = []
        self.started = self.submit(make_function)

    def is_free(self) -> bool:
        self.waiting = [future for future in self.waiting if not future.done()]
        return self.started.done() and len(self.waiting) < _MOST_WAITING and self._process.poll() is None

    def submit(self, argument: Any) -> Future[Any]:
        self._sender.submit(_send, self._socket, pickle.dumps(argument))
        self.waiting.append(self._receiver.submit(self._answer))
        return self.waiting[-1]

    def _answer(self) -> Any:
        try:
            return _receive(self._socket)
        except (EOFError, ConnectionError):
            status = self._process.wait()
            raise ChildProcessError(
                f"A worker process ended with status {status}. To work in one process, pass threads=1."
            ) from None

    def close(self) -> None:
        self._process.kill()  # It writes no files, so nothing is left half done.
        self._process.wait()
        self._sender.shutdown(cancel_futures=True)
        self._receiver.shutdown(cancel_futures=True)
        self._socket.close()


def serve() -> None:
    """A worker's main program. Its standard input is the socket."""
    with socket.socket(fileno=0) as parent, contextlib.suppress(EOFError, ConnectionError):
        function = _receive(parent)()
        _send(parent, pickle.dumps("started"))
        while True:
            _send(parent, pickle.dumps(function(_receive(parent))))


def _send(connection: socket.socket, pickled: bytes) -> None:
    connection.sendall(len(pickled).to_bytes(_SIZE_BYTES) + pickled)


def _receive(connection: socket.socket) -> Any:
    size = int.from_bytes(_read(connection, _SIZE_BYTES))
    return pickle.loads(_read(connection, size))


def _read(connection: socket.socket, size: int) -> bytes:
    """Ask for all the bytes in one call, since after each call this thread must wait its turn for the GIL."""
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data
