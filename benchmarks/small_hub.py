"""A small hub on loopback. It counts requests and bytes, pages its listings, and can be told to be busy."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub.file_download
import huggingface_hub.hf_api
from huggingface_hub import constants

_API = re.compile(r"/api/\w+/(\w+/\w+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"(?:/datasets)?/(\w+/\w+)/(resolve)/([^/]+)/(.+)")
_PAGE = 10


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits: dict[tuple[str, str], tuple[str, dict[str, bytes]]] = {}  # By repository and revision.
        self.web: dict[str, bytes] = {}  # Files outside any repository, served with no ETag and no ranges.
        self.web_headers: dict[str, str] = {}
        self.token: str | None = None  # If set, every repository's files are gated.
        self.busy: list[int] = []  # The statuses of the next replies.
        self.stalled: str | None = None  # A pattern of the requests that get no answer, such as "HEAD ".
        self.closing = threading.Event()
        self.requests: list[str] = []
        self.sent: list[tuple[str, int]] = []  # The name and bytes of each file, or range of one.

    def push(self, name: str, files: dict[str, bytes], revision: str = "main") -> str:
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[name, revision] = self.commits[name, commit] = (commit, files)
        return commit


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        if self.server.stalled is not None and re.search(self.server.stalled, self.requestline):
            self.server.closing.wait()
            return
        status, headers, body, file = self._reply()
        if file and self.command == "GET":
            self.server.sent.append((file, len(body)))
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _reply(self) -> tuple[int, dict[str, str], bytes, str]:
        hub, url = self.server, urlsplit(self.path)
        if hub.busy:
            return hub.busy.pop(0), {"Retry-After": "0"}, b"", ""
        if url.path in hub.web:
            return 200, hub.web_headers, hub.web[url.path], url.path
        route = _API.match(url.path) or _FILE.match(url.path)
        if not route or (route[1], "main") not in hub.commits:
            return 401, {"X-Error-Code": "RepoNotFound"}, b"", ""
        if not (found := hub.commits.get((route[1], unquote(route[3] or "main")))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"", ""
        commit, files = found
        if route[2] == "tree":
            start = int(parse_qs(url.query).get("cursor", ["0"])[0])
            page = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in list(files.items())[start : start + _PAGE]
            ]
            link = {"Link": f'<{hub.url}{url.path}?cursor={start + _PAGE}>; rel="next"'}
            return 200, link if start + _PAGE < len(files) else {}, json.dumps(page).encode(), ""
        if route[2] != "resolve":
            return 200, {}, json.dumps({"id": route[1], "sha": commit}).encode(), ""
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b"", ""
        if (name := unquote(route[4])) not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"", ""
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return 206, headers, files[name][int(span[1]) : int(span[2]) + 1], name
        return 200, headers, files[name], name

    def log_message(self, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def small_hub(folder: Path) -> Iterator[Hub]:
    """Serve a hub, and point the clients at it. They read their environment on import, so their settings change too."""
    from datasets import config

    with Hub() as hub, contextlib.ExitStack() as stack:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        caches = {"HF_HUB_CACHE": str(folder / "hub"), "HF_ASSETS_CACHE": str(folder / "assets")}
        for patch in (
            mock.patch.dict("os.environ", HF_ENDPOINT=hub.url, HF_UPDATE_DOWNLOAD_COUNTS="0", **caches),
            mock.patch.multiple(constants, ENDPOINT=hub.url, HUGGINGFACE_CO_URL_TEMPLATE=template, **caches),
            mock.patch.multiple(constants, HF_HUB_OFFLINE=False, HF_HUB_DISABLE_TELEMETRY=True),
            mock.patch.object(huggingface_hub.file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, create=True),
            mock.patch.object(huggingface_hub.hf_api.api, "endpoint", hub.url),
            mock.patch.multiple(config, HF_ENDPOINT=hub.url, S3_DATASETS_BUCKET_PREFIX=hub.url),
            mock.patch.multiple(config, HF_UPDATE_DOWNLOAD_COUNTS=False, HF_DATASETS_CACHE=folder / "datasets"),
        ):
            stack.enter_context(patch)
        assert huggingface_hub.HfApi().endpoint == hub.url
        assert huggingface_hub.hf_hub_url("any/name", "file").startswith(hub.url)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(hub.shutdown)
        stack.callback(hub.closing.set)
        yield hub
