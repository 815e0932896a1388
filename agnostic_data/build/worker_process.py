"""One worker process: our end of it, its main program, and the pickles that pass between them.

It is a new interpreter with a pipe for each of its threads. It never imports the user's main module, and inherits no
threads or devices. The pools of `multiprocessing` and loky don't suit: a daemonic process may not start them, their
workers outlive a parent that is killed, and each worker runs one call at a time.
"""

import contextlib
import os
import pickle
import select
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from multiprocessing.connection import Connection, Pipe
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from agnostic_data import forks
from agnostic_data.background import STOP, check_wanted
from agnostic_data.errors import DataWarning, marked, warn

# Windows can't hand a child several pipes, and a frozen application has no interpreter to start.
CAN_START = os.name == "posix" and bool(sys.executable) and not getattr(sys, "frozen", False)
POLL_SECONDS = 0.05
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*sys.argv[1:3])"
# There is a thread for each core, so the libraries need none of their own.
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SECONDS_TO_STOP = 1.0  # A task that is told to stop has this long to remove its temporary files.
_REPORT_EVERY = 1 << 22  # In characters.
_LARGEST_MAP = 64 << 20  # Each worker would hold a copy, and pickle it after each task.
_LOCAL_URL = b"memory://"  # Each process has such a file system of its own.

REPORT: ContextVar[Callable[[int], None]] = ContextVar("report", default=lambda _: None)
_pickling = forks.Lock()


class HasFunction(Protocol):
    """Holds the user's `map`."""

    function: Callable[[Any], Any]


class Work(NamedTuple):
    """A function, with what a worker needs in order to call it."""

    function: Callable[[Any], Any]
    mapper: HasFunction | None = None
    warm_up: Callable[[], object] | None = None


class Unportable(Exception):
    """The work can't be done in another process."""


def pickled(value: Any, users_code: bool = False) -> bytes:
    """A value for a worker. With `users_code` their modules go whole, since an import would reset their values."""
    import cloudpickle

    with _pickling.here(), contextlib.ExitStack() as undo:
        for module in _users_modules() if users_code else ():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            data: bytes = cloudpickle.dumps(value)
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise Unportable from error
    if _LOCAL_URL in data:
        raise Unportable
    return data


def _users_modules() -> Iterator[ModuleType]:
    """The modules that are neither ours, nor Python's, nor installed."""
    pythons = sysconfig.get_path("stdlib")
    for name, module in sys.modules.copy().items():
        if type(module) is ModuleType and name == module.__name__ and name.partition(".")[0] != "agnostic_data":
            file = vars(module).get("__file__") or ""
            if file.endswith(".py") and not file.startswith(pythons) and "-packages/" not in file:
                yield module


class Parcel:
    """Work as it was when it was pickled. A `map` that has changed since keeps state, which processes can't share."""

    def __init__(self, work: Work, data: bytes | None = None) -> None:
        self.work = work
        self._state = self._state_now()
        self.data = data or pickled(work, users_code=work.mapper is not None)

    def _state_now(self) -> bytes:
        state = pickled(self.work.mapper.function, users_code=True) if self.work.mapper else b""
        if len(state) > _LARGEST_MAP:
            raise Unportable
        return state

    def check_unchanged(self) -> None:
        if self._state_now() != self._state:
            raise Unportable


class Channel:
    """Our end of one of a worker's threads. Its methods raise `Unportable`, `EOFError` or `OSError` if they fail."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loaded: Parcel | None = None

    def load(self, parcel: Parcel) -> None:
        """Wait until the worker is ready to do this work."""
        if parcel is not self._loaded:
            self._loaded = None
            # The user may have set where a protocol's server is.
            self._connection.send(("load", parcel.data, getattr(sys.modules.get("fsspec.config"), "conf", {})))
            self._answer()
            self._loaded = parcel

    def call(self, parcel: Parcel, argument: Any) -> Any:
        self.load(parcel)
        parcel.check_unchanged()
        self._connection.send(("call", pickled(argument), None))
        return self._answer()

    def _answer(self) -> Any:
        while True:
            kind, value = self._connection.recv()
            if kind == "result":
                return value
            if kind == "failure":
                raise Unportable
            warn(value) if kind == "warning" else REPORT.get()(value)


class WorkerProcess:
    """Starts a worker without waiting for it. To end it, call `stop`, and `close` once no channel is in use."""

    def __init__(self, threads: int) -> None:
        with contextlib.ExitStack() as close_theirs:
            pipes = [Pipe() for _ in range(threads)]
            theirs = [close_theirs.enter_context(end).fileno() for _, end in pipes]
            self._process = subprocess.Popen(
                [sys.executable, "-uc", _PROGRAM, str(os.getpid()), ",".join(map(str, theirs)), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=theirs,
                env={**os.environ, **_ONE_THREAD},
                start_new_session=True,  # Ctrl-C reaches us alone, and we end the worker.
            )
        self._connections = [end for end, _ in pipes]
        self.channels = [Channel(end) for end in self._connections]

    def stop(self, gently: bool) -> None:
        """Only a worker that is in the middle of a task has anything to tidy up."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            pipe.write(b".") if gently else self._process.kill()

    def wait(self, deadline: float) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(deadline - time.monotonic())
        finally:
            self._process.kill()
            self._process.wait()
            for connection in self._connections:  # This wakes their readers, even if a fork holds the other end.
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as end:
                    end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


def end_all(workers: list[WorkerProcess], gently: bool) -> None:
    """End workers, and wait until they are gone, so that none writes to a store after its lock is released."""
    for worker in workers:
        worker.stop(gently)
    deadline = time.monotonic() + 2 * _SECONDS_TO_STOP
    for worker in workers:
        worker.wait(deadline)


def serve(parent: str, descriptors: str) -> None:
    """A worker's main program. It ends when its input has a byte or closes, or when the parent is gone."""
    server = _Server()
    for descriptor in descriptors.split(","):
        threading.Thread(target=server.answer, args=(Connection(int(descriptor)),), daemon=True).start()
    # A fork of the parent would keep the input open after the parent's death.
    while not select.select([0], [], [], 5 * POLL_SECONDS)[0] and os.getppid() == int(parent):
        pass
    server.stop.set()
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while server.busy and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 10)
    os._exit(0)


class _Server:
    """What a worker's threads share."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.busy: set[Connection] = set()
        self._parcels: dict[bytes, Parcel] = {}
        self._loading = threading.Lock()
        self._modules = set(_users_modules())
        self._warnings: list[str] = []
        self._show_warning, warnings.showwarning = warnings.showwarning, self._keep_warning

    def _keep_warning(self, message: Any, *place: Any, **more: Any) -> None:
        if isinstance(message, DataWarning):
            self._warnings.append(marked(message))
        else:
            self._show_warning(message, *place, **more)

    def _load(self, data: bytes, fsspec_options: dict[str, Any]) -> Parcel:
        with self._loading:
            if data not in self._parcels:
                if fsspec_options:
                    import fsspec.config

                    fsspec.config.conf.update(fsspec_options)
                work = pickle.loads(data)
                if work.warm_up is not None:
                    work.warm_up()
                self._parcels[data] = Parcel(work, data)
            return self._parcels[data]

    def answer(self, connection: Connection) -> None:
        """Answer one channel. After any failure the parent makes the call itself, and so meets the real error."""
        unreported = 0

        def report(characters: int) -> None:
            nonlocal unreported
            check_wanted()
            if (unreported := unreported + characters) >= _REPORT_EVERY:
                connection.send(("progress", unreported))
                unreported = 0

        STOP.set(self.stop)
        REPORT.set(report)
        while True:
            try:
                kind, data, fsspec_options = connection.recv()
            except (EOFError, OSError):
                return
            result, unreported = None, 0
            try:
                if kind == "load":
                    parcel = self._load(data, fsspec_options)
                else:
                    self.busy.add(connection)
                    result = parcel.work.function(pickle.loads(data))
                    parcel.check_unchanged()
                if parcel.work.mapper and set(_users_modules()) - self._modules:
                    raise Unportable  # A module that was imported here lacks the values that the user gave it.
                answer = pickle.dumps(("result", result))
            except BaseException:
                answer = pickle.dumps(("failure", None))
            self.busy.discard(connection)
            with contextlib.suppress(OSError):
                with contextlib.suppress(IndexError):
                    while True:
                        connection.send(("warning", self._warnings.pop(0)))
                connection.send_bytes(answer)
