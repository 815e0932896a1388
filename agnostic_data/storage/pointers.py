"""The small files that Git LFS leaves in place of those that it has not fetched."""

import re

from agnostic_data.errors import DataError

POINTER_BYTES = range(120, 160)
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:\w+\s+size \d+\s*")


def refuse_pointer(label: str, head: bytes) -> None:
    """Raise a `DataError` if these first bytes of a file, 160 or all that it has, are a pointer."""
    if _POINTER.fullmatch(head):
        raise DataError(
            f"{label}: this is only a Git LFS pointer, and the data has not been fetched. "
            "Run `git lfs pull` in its repository."
        )
