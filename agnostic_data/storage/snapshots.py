"""A hub repository at one commit. A commit never changes, so its files are listed once and the list is kept."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from agnostic_data.background import interruptibly
from agnostic_data.errors import DataError, advise
from agnostic_data.storage.retrying import RequestError, reply_of, with_retries
from agnostic_data.storage.urls import options_for, use_options

T = TypeVar("T")

COMMIT = re.compile(r"[0-9a-f]{40}")
_URL = re.compile(
    r"hf://(?!buckets/)(?:(?P<kind>dataset|space|model)s/)?(?P<name>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+))?(?:/(?P<path>.*))?"
)
_PAGE_ENTRIES = 1000  # The hub lists this many files in one reply.


class _NoRevisionError(DataError):
    """The hub has the repository, but not this branch or tag."""


class HubUrl(NamedTuple):
    """The parts of ``hf://datasets/owner/name@revision/path``."""

    kind: str
    name: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubUrl | None":
        if not (parts := _URL.fullmatch(url)):
            return None
        path = parts["path"] or ""
        kind = parts["kind"] or ("model" if path else "dataset")
        return cls(kind, parts["name"], unquote(parts["revision"] or ""), path)


class Snapshot(NamedTuple):
    """The files of a repository at one commit."""

    kind: str
    name: str
    commit: str

    def url(self, path: str = "") -> str:
        return f"hf://{self.kind}s/{self.name}@{self.commit}/{path}".rstrip("/")

    @property
    def notes(self) -> Path:
        """Our own folder for this commit, among the hub's caches."""
        return _notes(self.kind, self.name) / self.commit

    def files(self, retries: bool = True) -> dict[str, tuple[int, str]]:
        """The size and hash of each file, by its path."""
        note = self.notes / "files.json"
        with contextlib.suppress(OSError, ValueError):
            return _noted_files(note)
        return _listed_files(self, note, retries)

    def local_copy(self, path: str) -> str | None:
        """Where a file lies in the hub's cache, if it has been downloaded."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, path, revision=self.commit, repo_type=self.kind)
        return found if isinstance(found, str) else None

    def download(self, path: str) -> str:
        """Put a file in the hub's cache, unless it is there, and return its local path."""
        if copy := self.local_copy(path):
            return copy
        from huggingface_hub import get_hf_file_metadata

        client, url = _client(self.url()), self.url(path)
        # The download retries and resumes by itself, but its own look-up waits six minutes for a hub that stalls.
        look_up = functools.partial(get_hf_file_metadata, token=client.token, timeout=_idle_seconds())
        _ask(url, lambda: _limited(lambda: look_up(self._web_url(path))))
        fetch = functools.partial(client.hf_hub_download, self.name, path, repo_type=self.kind, revision=self.commit)
        return _ask(url, fetch, stalls=1)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        """Fetch a stretch of a file. Nothing is written to the disk."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}

        def fetch() -> bytes:
            headers = build_hf_headers(token=_client(self.url()).token, headers=wanted)
            response = get_session().get(self._web_url(path), headers=headers, timeout=_idle_seconds())
            hf_raise_for_status(response)
            return response.content

        return _ask(self.url(path), fetch)

    def _web_url(self, path: str) -> str:
        from huggingface_hub import hf_hub_url

        endpoint = _client(self.url()).endpoint
        return hf_hub_url(self.name, path, repo_type=self.kind, revision=self.commit, endpoint=endpoint)


def pinned(url: str) -> tuple[Snapshot, str] | None:
    """The snapshot that a URL leads into and the path in it, if the URL names a commit."""
    parts = HubUrl.parse(url)
    if parts is None or not COMMIT.fullmatch(parts.revision):
        return None
    return Snapshot(parts.kind, parts.name, parts.revision), parts.path


def pin(url: str, parts: HubUrl, retries: bool = True) -> Snapshot:
    """Find the commit that a revision stands for today, and list its files.

    If the hub fails at the first try, the commit that was last found is used, as in `huggingface_hub`.
    """
    commit = revision = parts.revision or "main"
    note = _notes(parts.kind, parts.name) / "refs" / quote(revision, safe="")
    last = note.read_text() if note.is_file() else None
    if not COMMIT.fullmatch(revision):
        look_up = functools.partial(_client(url).repo_info, repo_type=parts.kind, timeout=_idle_seconds())
        try:
            commit = _ask(
                url, lambda: look_up(parts.name, revision=revision, expand=["sha"]).sha, retries=retries and not last
            )
            retries = True  # The hub answers, so a new commit is worth waiting for.
        except DataError as error:
            if not last or isinstance(error, _NoRevisionError):
                raise
            commit = last
    snapshot = Snapshot(parts.kind, parts.name, commit)
    use_options([snapshot.url()], options_for(url) or None)
    snapshot.files(retries)
    if commit not in (last, revision):
        _write_note(note, commit)
    return snapshot


@functools.lru_cache(16)
def _noted_files(note: Path) -> dict[str, tuple[int, str]]:
    return {path: (size, hash) for path, (size, hash) in json.loads(note.read_bytes()).items()}


@functools.lru_cache(16)
def _listed_files(snapshot: Snapshot, note: Path, retries: bool) -> dict[str, tuple[int, str]]:
    def list_files() -> dict[str, tuple[int, str]]:
        entries = _client(snapshot.url()).list_repo_tree(
            snapshot.name, recursive=True, revision=snapshot.commit, repo_type=snapshot.kind
        )
        files: dict[str, tuple[int, str]] = {}
        while page := _limited(lambda: list(itertools.islice(entries, _PAGE_ENTRIES))):
            files |= {entry.path: (entry.size, entry.blob_id) for entry in page if hasattr(entry, "blob_id")}
        return files

    files = _ask(snapshot.url(), list_files, retries=retries)
    _write_note(note, json.dumps(files))
    return files


def _limited(request: Callable[[], T]) -> T:
    """Make a request for which the hub's client has no timeout, or in some versions too many tries."""
    return interruptibly(request, 3 * _idle_seconds())


def _idle_seconds() -> float:
    from huggingface_hub import constants

    return constants.HF_HUB_DOWNLOAD_TIMEOUT


def _client(url: str) -> Any:
    from huggingface_hub import HfApi

    options = options_for(url)
    if unknown := sorted(options.keys() - {"token", "endpoint"}):
        raise DataError(f"{url}: the hub takes only token and endpoint in storage_options. Leave out {unknown[0]}.")
    return HfApi(**options)


def _ask(url: str, request: Callable[[], T], **policy: Any) -> T:
    """Make a request of the hub. An answer that waiting can't change is an error at once."""
    from huggingface_hub import constants

    def attempt() -> T:
        try:
            return request()
        except Exception as error:  # The errors of the hub's HTTP client share no narrower base with its own.
            status, headers = reply_of(error)
            # Some mirrors answer for an unknown name with a web page.
            if status in (401, 403, 404) or type(error).__name__ in ("HFValidationError", "JSONDecodeError"):
                raise _refusal(url, headers.get("X-Error-Code", "")) from None
            raise

    if constants.HF_HUB_OFFLINE:
        raise RequestError(f"{url}: this is not in the hub's cache, and HF_HUB_OFFLINE is set. Unset it.")
    return with_retries(url, attempt, **policy)


def _refusal(url: str, code: str) -> DataError:
    is_tokenizer = "://" not in url or url.startswith("hf://models/")
    token = "set HF_TOKEN" + ("" if is_tokenizer else (" or pass " + advise('storage_options={"token": ...}')))
    if code == "GatedRepo":
        return DataError(f"{url}: this repository is gated. Ask for access on its page, then {token}.")
    if code == "RevisionNotFound":
        return _NoRevisionError(f"{url}: the repository has no such revision. Name a branch, a tag or a commit.")
    prefix = "" if is_tokenizer or url.startswith("hf://datasets/") else " A data set's files are under hf://datasets/."
    return DataError(
        f"{url}: the hub has no such repository or file. Check the name.{prefix} If it is private, {token}."
    )


def _notes(kind: str, name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "agnostic-data", "--".join([f"{kind}s", *name.split("/")]))


def _write_note(note: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # Without the note, the hub is asked again next time.
        note.parent.mkdir(parents=True, exist_ok=True)
        unfinished = note.with_name(f"{os.urandom(8).hex()}.tmp")
        unfinished.write_text(text)
        unfinished.replace(note)
