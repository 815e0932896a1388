"""Make a remote request, and try again if the failure may be temporary."""

import errno
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from agnostic_data.errors import DataError
from agnostic_data.files.credentials import without_secrets

T = TypeVar("T")

RETRY_WAITS = (0.1, 0.5, 2.0, 8.0)  # The seconds to wait before each new try of a remote request.
_LONGEST_WAIT = 330  # The hub counts requests over five minutes, so it never asks for a longer wait.
_MOST_ASKED_WAITS = 10


def with_retries(url: str, action: Callable[[], T]) -> T:
    """Run a remote request, and try again a few times if it fails. A server that says how long to wait is obeyed.

    A missing file raises `FileNotFoundError` at once. Any other failure ends as a `DataError` that names `url`.
    """
    waits, asked_waits = list(RETRY_WAITS), 0
    while True:
        try:
            return action()
        except DataError:
            raise
        except Exception as error:  # Each fsspec backend has error types of its own.
            status, headers = reply_of(error)
            if isinstance(error, FileNotFoundError) and status in (None, 404) and not _client_failed(error):
                failure: Exception = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
                break
            if status in (429, 503) and asked_waits < _MOST_ASKED_WAITS and (wait := _asked_wait(headers)) is not None:
                asked_waits += 1
                time.sleep(min(wait, _LONGEST_WAIT))
            elif waits and not isinstance(error, PermissionError) and status not in (401, 403):
                time.sleep(waits.pop(0))
            else:
                cause = " ".join(without_secrets(error.__cause__ or error).split())
                failure = DataError(
                    f"{url}: the request keeps failing ({type(error).__name__}: {cause}). "
                    "Check the server, the connection and your credentials, then run again."
                )
                break
    raise failure  # Out here it has no context. The library's own error quotes the URL with its secrets.


def reply_of(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """The status and headers of the HTTP reply behind an error, if there was a reply."""
    while error is not None:
        if hasattr(response := getattr(error, "response", None), "status_code"):  # requests and httpx.
            return response.status_code, response.headers  # type: ignore[union-attr]
        if isinstance(status := getattr(error, "status", None), int):  # aiohttp.
            return status, getattr(error, "headers", None) or {}
        error = error.__cause__
    return None, {}


def _asked_wait(headers: Mapping[str, str]) -> int | None:
    seconds = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    seconds = seconds or re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(seconds[1]) if seconds else None


def _client_failed(error: FileNotFoundError) -> bool:
    """Whether a `FileNotFoundError` hides another failure. fsspec's HTTP client raises it for more than a 404."""
    cause = error.__cause__
    return type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", None) != 404
