"""Small JSON files that carry their own checksum, as the first key of their object."""

import contextlib
from typing import Any

import msgspec

from agnostic_data.errors import warn
from agnostic_data.hashing import Hasher
from agnostic_data.storage.folder import Folder

_HEAD = b'{"checksum":"%b",'
_HEAD_BYTES = len(_HEAD % bytes(32))


class BrokenSealError(ValueError):
    """A file is not the JSON that was written."""


def seal(value: Any) -> bytes:
    """The JSON of a value, with a checksum. The value must encode as an object that has some key."""
    body = _compact(msgspec.json.encode(value))
    return _HEAD % _checksum(body) + body[1:]


def unseal(data: bytes) -> tuple[bytes, bool]:
    """Check a file's content. Returns its JSON without the checksum, and whether it had one.

    The first release wrote none. Damage to a file that has one leaves either the key or the checksum to know it by.
    """
    try:
        compact = _compact(data)
    except (msgspec.DecodeError, RecursionError):
        raise BrokenSealError from None
    head, body = compact[:_HEAD_BYTES], b"{" + compact[_HEAD_BYTES:]
    checksum = _checksum(body)
    if head == _HEAD % checksum:
        return body, True
    if b"checksum" in head or checksum in head:
        raise BrokenSealError
    return compact, False


def recall(folder: Folder, name: str, kind: Any, accept_unsealed: bool = False) -> Any:
    """Read a sealed file as `kind`. None if it is missing, or (with a warning) damaged. The caller then remakes it."""
    try:
        if (data := folder.read(name)) is None:
            return None
        body, sealed = unseal(data)
        return msgspec.json.decode(body, type=kind) if sealed or accept_unsealed else None
    except BrokenSealError:
        warn_of_remaking(folder.path(name))
        with contextlib.suppress(OSError):  # So that it is told only once.
            folder.remove(name)
    except (msgspec.DecodeError, OSError):  # It is another release's, or another user's.
        pass
    return None


def warn_of_remaking(path: str) -> None:
    warn(f"{path}: this file is damaged, so it is being made again. If that keeps happening, check the disk.")


def _compact(data: bytes) -> bytes:
    """JSON without its white space, which an editor or git may change."""
    return msgspec.json.format(data, indent=-1)


def _checksum(body: bytes) -> bytes:
    return Hasher(body).hexdigest().encode()
