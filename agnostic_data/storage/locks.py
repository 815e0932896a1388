"""The one kind of lock between processes. The lock of a process that is killed comes free by itself."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from weakref import WeakSet

from agnostic_data.background import Background, sleep
from agnostic_data.errors import DataError
from agnostic_data.storage.failures import open_files_share, unwritable
from agnostic_data.storage.folder import remove_quietly
from agnostic_data.storage.locations import is_remote

LEASE_SUFFIX = r"\.[0-9a-f]{16}\.(shared|alone)"
LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 10
_SILENT_SECONDS = 5.0  # A longer wait is announced.
_POLL_SECONDS = 0.05

_locks: "WeakSet[FileLock]" = WeakSet()
_descriptors: set[int] = set()


class FileLock:
    """A lock that many may share or one may have alone. It is held until this object is closed or dropped.

    It is an `flock` on the file at `path`, which is made if `create` is set. Where the file system has no `flock`, or
    the process is short of open files, it is a `_Lease`. A fork's child does not hold it, unless `leave_to_children`
    was called.
    """

    def __init__(self, path: str, create: bool = True) -> None:
        self._path, self._create = path, create
        self._descriptor: int | None = None
        self._lease: _Lease | None = None
        self._is_for_children = False
        _locks.add(self)

    def take(self, shared: bool = False) -> bool:
        """Take the lock if that needs no wait, and say whether it was taken. If it was not, nothing is held."""
        try:
            is_taken = self._hold(shared) and not _has_rival_lease(self._path, shared, self._lease)
        except OSError as error:
            self.close()
            raise unwritable(self._path, error) from error
        if not is_taken:
            self.close()
        return is_taken

    def _hold(self, shared: bool) -> bool:
        if self._create:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
        while self._descriptor is not None or not shared or len(_descriptors) < open_files_share():
            if self._descriptor is None:
                self._descriptor = self._open(shared)
                _descriptors.add(self._descriptor)
            try:
                import fcntl

                fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except (OSError, ImportError):
                break
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                    return True
            self._close_file()  # Its last holder removed the file, so others will lock a new one.
        self._close_file()
        former, self._lease = self._lease, _Lease(self._path, shared)
        if former:
            former.end()
        return True

    def _open(self, shared: bool) -> int:
        if self._create or not shared:  # NFS locks a file for one alone only if it is open for writing.
            with contextlib.suppress(PermissionError):
                return os.open(self._path, os.O_RDWR | os.O_CREAT * self._create, 0o666)
        return os.open(self._path, os.O_RDONLY | os.O_CREAT * self._create, 0o666)

    def leave_to_children(self) -> None:
        """Let a fork's child hold the lock too, until it closes its own copy."""
        self._is_for_children = True

    def _enter_child(self) -> None:
        parents, self._lease = self._lease, None
        if not self._is_for_children:
            self._close_file()
        elif parents:
            with contextlib.suppress(OSError):
                self._lease = _Lease(self._path, parents.shared)

    def _close_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            _descriptors.discard(descriptor)
            os.close(descriptor)

    def close(self) -> None:
        self._close_file()
        lease, self._lease = self._lease, None
        if lease:
            lease.end()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then this module's names may be gone, and the system frees the lock.
            self.close()

    def __enter__(self) -> "FileLock":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Lease:
    """An empty file beside a lock's own, which counts as a holder for as long as a thread keeps setting its time.

    Each taker writes its lease before it looks for the others, so of two that come at once, at least one gives way.
    """

    def __init__(self, lock_path: str, shared: bool) -> None:
        self.shared = shared
        self.path = f"{lock_path}.{os.urandom(8).hex()}.{'shared' if shared else 'alone'}"
        open(self.path, "xb").close()
        self._renewing = Background("lease", self._renew)
        self._renewing.start()

    def _renew(self) -> None:
        while not self._renewing.stop.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with contextlib.suppress(OSError):
                os.utime(self.path)

    def end(self) -> None:
        self._renewing.cancel()
        remove_quietly(self.path)


def _has_rival_lease(lock_path: str, shared: bool, own: _Lease | None) -> bool:
    """Whether a live lease stands in the way. Those that have run out are removed."""
    folder, name = os.path.split(lock_path)
    for other in os.listdir(folder):
        path = os.path.join(folder, other)
        found = other.startswith(name) and re.fullmatch(LEASE_SUFFIX, other[len(name) :])
        if not found or (own and path == own.path) or (shared and found[1] == "shared"):
            continue
        with contextlib.suppress(FileNotFoundError):
            # Where it can, this goes by the file system's own clock, from which this machine's may differ.
            if (_time_of(own.path) if own else time.time()) - _time_of(path) < LEASE_SECONDS:
                return True
            remove_quietly(path)
    return False


def _time_of(path: str) -> float:
    with contextlib.suppress(PermissionError):
        open(path, "rb").close()  # This makes NFS ask its server.
    return os.stat(path).st_mtime


@contextlib.contextmanager
def work_lock(location: str, wait: bool = True) -> Iterator[bool]:
    """Let one process at a time do the job that makes `location`. Gives False if another is at it and not `wait`.

    The lock only saves repeated work. So where none can be written, as in an object store, the job runs without one.
    """
    path = f"{location}.lock"
    with FileLock(path) as lock, contextlib.ExitStack() as stack:
        is_free = True
        if not is_remote(location):
            with contextlib.suppress(DataError):
                if is_free := lock.take() or (wait and _wait_for(lock, location)):
                    stack.callback(remove_quietly, path)
        yield is_free


def _wait_for(lock: FileLock, location: str) -> bool:
    announce_at = time.monotonic() + _SILENT_SECONDS
    while not lock.take():
        if time.monotonic() >= announce_at:
            announce_at = float("inf")
            print(f"agnostic-data: waiting for another process to finish {location}", file=sys.stderr, flush=True)
        sleep(_POLL_SECONDS)
    return True


def _enter_child() -> None:
    for lock in list(_locks):
        lock._enter_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_enter_child)
