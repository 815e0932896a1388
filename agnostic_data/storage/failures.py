"""Say why a file can't be used: it is damaged, it is only a Git LFS pointer, or something stands in the way."""

import contextlib
import errno
import os
import re

from agnostic_data.errors import DataError, advise

POINTER_BYTES = range(120, 160)
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:\w+\s+size \d+\s*")


def refuse_pointer(label: str, head: bytes) -> None:
    """Raise a `DataError` if these first bytes of a file, 160 or all that it has, are a pointer."""
    if _POINTER.fullmatch(head):
        raise DataError(
            f"{label}: this is only a Git LFS pointer, and the data has not been fetched. "
            "Run `git lfs pull` in its repository."
        )


def open_files_share() -> int:
    """How many files the maps may keep open, and the locks too. That leaves half of the limit to everything else."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit // 4 if limit > 0 else 256


def obstacle(location: str, error: OSError) -> DataError | None:
    """The error to raise if the cause is one of these two, and else None."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return DataError(f"{location}: this process has too many open files. Raise its limit, as with ulimit -n 4096.")
    if isinstance(error, PermissionError) and os.path.isabs(location) and hasattr(os, "geteuid"):
        nearest = location
        while not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        with contextlib.suppress(OSError):
            if (owner := os.stat(nearest).st_uid) != os.geteuid():
                return DataError(
                    f"{location}: permission denied, since {nearest} belongs to another user (uid {owner}). Choose "
                    f"a folder of your own ({advise('cache_dir=')} for the cache). To share one, its owner runs "
                    "chmod -R g+rwX on it, and all its users set umask 002."
                )
    return None


def unwritable(location: str, error: OSError) -> DataError:
    return obstacle(location, error) or DataError(
        f"{location}: can't write here ({error.strerror or error}). Free some space or fix the folder's "
        f"permissions, or choose another folder ({advise('cache_dir=')} for the cache)."
    )


def damaged(path: str, fault: str) -> DataError:
    """The error for a store's file that is not as it should be. `fault` follows the words "this file"."""
    return DataError(f"{path}: this file {fault}. Restore it from a copy, or tokenize the source again.")
