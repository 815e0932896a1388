"""The one policy for remote requests: an idle timeout, a few more tries, and then an error with the real cause."""

import errno
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from agnostic_data.background import interruptibly, sleep
from agnostic_data.errors import DataError
from agnostic_data.storage.urls import Options, Url, without_secrets

T = TypeVar("T")

IDLE_SECONDS = 15.0  # A server that sends nothing for this long has stalled. It is the default of s3fs.
RETRY_WAITS = (0.1, 0.5, 2.0, 8.0)  # The seconds to wait before each new try of a remote request.
_LONGEST_WAIT = 330  # The hub counts requests over five minutes, so it never asks for a longer wait.
_MOST_ASKED_WAITS = 10
_SLOWEST_UPLOAD = 50_000  # Bytes a second.


class RequestError(DataError):
    """A server can't be reached, or keeps failing."""


def with_timeouts(protocol: str, options: Options) -> Options:
    """The options of an fsspec file system, with our timeouts wherever the user has set none."""
    if protocol in ("http", "https") and "timeout" not in options.get("client_kwargs", {}):
        from aiohttp import ClientTimeout

        # Its default limits the whole request, which would end a slow download.
        return {"timeout": ClientTimeout(sock_connect=IDLE_SECONDS, sock_read=IDLE_SECONDS), **options}
    if protocol in ("s3", "s3a"):
        config: Options = {"read_timeout": IDLE_SECONDS}
        if "AWS_MAX_ATTEMPTS" not in os.environ:
            config["retries"] = {"total_max_attempts": 2}
        return {**options, "config_kwargs": config | (options.get("config_kwargs") or {})}
    return options


def upload_seconds(size: int) -> float:
    """How long an upload may take. aiohttp's idle timeout starts only once all is sent, and it reports no progress."""
    return 3 * IDLE_SECONDS + size / _SLOWEST_UPLOAD


def with_retries(url: str, action: Callable[[], T], *, retries: bool = True, stalls: int = 2) -> T:
    """Run a remote request, and try again a few times if it fails. A server that says how long to wait is obeyed.

    A missing file raises `FileNotFoundError` at once. Any other failure ends as a `DataError` that names `url`.
    Timeouts are slow, so the tries end after `stalls` of those.
    """
    waits, asked_waits = (list(RETRY_WAITS), _MOST_ASKED_WAITS) if retries else ([], 0)
    while True:
        try:
            return action() if _is_direct(url) else interruptibly(action)
        except (DataError, CancelledError):
            raise
        except Exception as error:  # Each fsspec backend has error types of its own.
            status, headers = reply_of(error)
            stalled = any("Timeout" in type(cause).__name__ for cause in _causes(error))
            # fsspec's HTTP client says that a file is missing, whatever the failure was.
            hides_failure = stalled or type(error.__cause__).__module__.startswith("aiohttp")
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            if is_missing and (status == 404 or (status is None and not hides_failure)):
                failure: Exception = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
                break
            stalls -= stalled
            is_denied = isinstance(error, PermissionError) or status in (401, 403)
            if status in (429, 503) and asked_waits and (seconds := _asked_wait(headers)) is not None:
                asked_waits -= 1
                sleep(min(seconds, _LONGEST_WAIT))
            elif waits and stalls and not is_denied:
                sleep(waits.pop(0))
            else:
                cause = error.__cause__ or error
                detail = f"{type(cause).__name__}: {' '.join(without_secrets(cause).split())}".removesuffix(": ")
                fault = "the server has stopped answering" if stalled else "the request keeps failing"
                failure = (DataError if is_denied else RequestError)(
                    f"{url}: {fault} ({detail}). Check the server, the connection and your credentials, then run again."
                )
                break
    raise failure  # Out here it has no context. The library's own error quotes the URL with its secrets.


def _is_direct(url: str) -> bool:
    """Whether a request needs no thread of its own, since Ctrl-C reaches it or it only reads a local archive."""
    container = Url.parse(url).container
    return threading.current_thread() is threading.main_thread() or bool(container and "://" not in container)


def reply_of(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The status and headers of the HTTP reply behind an error, if there was a reply."""
    for cause in _causes(error):
        if hasattr(response := getattr(cause, "response", None), "status_code"):  # requests and httpx.
            return response.status_code, response.headers  # type: ignore[union-attr]
        if isinstance(status := getattr(cause, "status", None), int):  # aiohttp.
            return status, getattr(cause, "headers", None) or {}
    return None, {}


def _causes(error: Any) -> Iterator[BaseException]:
    while isinstance(error, BaseException):
        yield error
        error = error.__cause__ or next(iter(error.args), None)  # requests has the cause as an argument.


def _asked_wait(headers: Mapping[str, str]) -> int | None:
    seconds = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    seconds = seconds or re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(seconds[1]) if seconds else None
