"""Name what stands in the way of a sound file: the limit on open files, or another user's ownership."""

import contextlib
import errno
import os

from agnostic_data.errors import DataError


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
                    f"{location}: permission denied, since {nearest} belongs to another user (uid {owner}). Choose a "
                    "folder of your own (cache_dir= for the cache). To share one, its owner runs chmod -R g+rwX on "
                    "it, and all its users set umask 002."
                )
    return None


def unwritable(location: str, error: OSError) -> DataError:
    return obstacle(location, error) or DataError(
        f"{location}: can't write here ({error.strerror or error}). "
        "Free some space or fix the folder's permissions, or choose another folder (cache_dir= for the cache)."
    )
