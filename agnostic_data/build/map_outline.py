"""Remember the outline of the first record that a `map` gave, so that a cache hit can detect the schema without it."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from agnostic_data.build.mapping import pack, unpack
from agnostic_data.errors import DataError, RecordError
from agnostic_data.storage.checked import recall, seal
from agnostic_data.storage.folder import Folder

T = TypeVar("T")
_KEPT_CHARACTERS = 12  # Enough for the name of a role.


class _Outline(msgspec.Struct):
    format: str
    record: bytes


def settled_once(
    cache: Folder, key: str, settle: Callable[[str, Any], T], on_first: Callable[[Callable[..., T]], T]
) -> T:
    """Return ``settle(format, record)`` for the first record that the `map` gives, running the `map` only if need be.

    An *outline* is that record with its strings cut short. It is kept in `cache` under `key`. If there is none yet,
    ``on_first(function)`` is used, which runs the `map` and returns ``function(format, record)``.
    """
    folder, name = cache.child("scans"), f"{key}.json"
    if outline := recall(folder, name, _Outline):
        with contextlib.suppress(RecordError):
            return settle(outline.format, unpack(outline.record))

    def settle_and_remember(format: str, record: Any) -> T:
        settled = settle(format, record)
        with contextlib.suppress(DataError):
            if settle(format, short := _shortened(record)) == settled:
                record = short
        with contextlib.suppress(DataError, OSError):  # The cache may be read-only.
            folder.write(name, seal(_Outline(format, pack(record))))
        return settled

    return on_first(settle_and_remember)


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    return value[:_KEPT_CHARACTERS] if isinstance(value, str) else value
