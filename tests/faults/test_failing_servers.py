"""Servers that stall or fail, and mounts that can't rename. The timeouts are shortened."""

import contextlib
import errno
import http.server
import json
import os
import re
import signal
import subprocess
import threading
import time
import uuid

import aiohttp
import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, models

import agnostic_data as ad
from agnostic_data.storage import retrying
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.urls import use_options
from benchmarks.small_hub import small_hub
from helpers import documents, files_in, python_command, random_corpus, texts
from servers import serving

IDLE = 0.15
STALLED = r"the server has stopped answering \(\w*Timeout"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `files` by ranges. If `stalled` matches the request, it sends nothing, or only the headers."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server = self.server
        server.asked.append(self.requestline)
        stalls = server.stalled is not None and re.search(server.stalled, self.requestline)
        if stalls and not server.sends_headers:
            return self.stall()
        data = server.files.get(self.path)
        time.sleep(server.latency)
        if server.is_down or data is None:
            server.failed += server.is_down
            return self.send_error(500 if server.is_down else 404)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = data[int(span[1]) : int(span[2]) + 1] if span else data
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hash(data)}"')
        self.end_headers()
        if stalls:
            return self.stall()
        step = 1 if server.pause else len(body) + 1
        for at in range(0, len(body) if self.command == "GET" else 0, step):
            time.sleep(server.pause)
            self.wfile.write(body[at : at + step])
        return None

    def stall(self):
        self.close_connection = True
        self.server.has_stalled.set()
        self.server.closing.wait()

    do_HEAD = do_PUT = do_POST = do_GET

    def handle_expect_100(self):
        return True

    def log_message(self, *arguments):
        pass


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(retrying, "IDLE_SECONDS", IDLE)
    monkeypatch.setattr(retrying, "RETRY_WAITS", (0, 0, 0, 0))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def server():
    state = {
        "asked": [],
        "stalled": None,
        "sends_headers": False,
        "is_down": False,
        "pause": 0,
        "latency": 0,
        "failed": 0,
    }
    events = {"has_stalled": threading.Event(), "closing": threading.Event()}
    with serving(Handler, files={}, **state, **events) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.s3 = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
        yield server
        server.closing.set()


def serve_store(server, folder):
    random_corpus(20).save(folder)
    server.files |= {f"/store/{path.name}": path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("protocol", ["http", "s3"])
@pytest.mark.parametrize("call", ["open", "list", "read"])
def test_a_stall_is_named_within_two_minutes(server, protocol, call):
    bucket = uuid.uuid4().hex
    root, options = (f"s3://{bucket}", server.s3) if protocol == "s3" else (f"{server.url}/{bucket}", None)
    server.files[f"/{bucket}/a.jsonl"] = jsonl("a")
    server.stalled, server.sends_headers = ("GET .*jsonl", True) if call == "read" else ("", False)
    with pytest.raises(ad.DataError, match=STALLED):
        if call == "open":
            ad.open_corpus(f"{root}/store", storage_options=options)
        else:
            ad.tokenize(f"{root}/a.jsonl", "bytes", storage_options=options)
    assert sum(bool(re.search(server.stalled, line)) for line in server.asked) * 15 < 120


def test_a_stalled_upload_is_named(server):
    bucket = uuid.uuid4().hex
    server.stalled = "PUT"
    use_options([f"s3://{bucket}"], server.s3)
    with pytest.raises(ad.DataError, match=STALLED):
        Folder(f"s3://{bucket}").write("part", b"tokens")


def test_a_slow_download_goes_on(server, monkeypatch):
    monkeypatch.setattr(retrying, "IDLE_SECONDS", 0.6)
    monkeypatch.setattr(retrying, "RETRY_WAITS", ())
    server.files["/a.jsonl"], server.pause = jsonl("slow"), 0.06
    assert texts(ad.tokenize(f"{server.url}/a.jsonl", "bytes")) == ["slow"]


def test_the_users_own_timeout_holds(server):
    server.stalled = "HEAD"
    threading.Timer(3 * IDLE, server.closing.set).start()
    server.files["/a.jsonl"], began = jsonl("a"), time.monotonic()
    options = {"timeout": aiohttp.ClientTimeout(sock_read=60)}
    assert texts(ad.tokenize(f"{server.url}/a.jsonl", "bytes", storage_options=options)) == ["a"]
    assert time.monotonic() - began > 2 * IDLE


PROGRAMS = {
    "tokenize": ("GET /a", "ad.tokenize([f'{url}/a.jsonl', f'{url}/a2.jsonl'], 'bytes')"),
    "stream": ("GET /a", "ad.stream([f'{url}/a.jsonl', f'{url}/a2.jsonl'], 'bytes')"),
    "prefetch": (
        r"GET .*\.tokens",
        "from agnostic_data.batches.prefetch import _from_thread\n"
        "list(_from_thread(iter(ad.Batches(ad.pad(ad.open_corpus(f'{url}/store'), 64), 4))))",
    ),
}


@contextlib.contextmanager
def running(code, url):
    command = python_command(f"url = sys.argv[1]\n{code}", url)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program:
        try:
            yield program
        finally:
            program.kill()


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_ctrl_c_ends_a_stall(server, tmp_path, name):
    serve_store(server, tmp_path / "store")
    server.files |= {"/a.jsonl": jsonl("a"), "/a2.jsonl": jsonl("b")}
    server.stalled, code = PROGRAMS[name]
    with running(f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{code}", server.url) as run:
        assert server.has_stalled.wait(60)
        run.send_signal(signal.SIGINT)
        assert run.communicate(timeout=12)[1].splitlines()[-1] == b"KeyboardInterrupt"


def shards(server):
    server.files |= {f"/{at}.jsonl": jsonl(*(f"{at} {n} {'x' * 20}" for n in range(40))) for at in range(4)}
    return [f"{server.url}/{at}.jsonl" for at in range(4)]


def test_a_program_ends_while_the_next_era_stalls(server):
    code = f"""
stream = ad.stream({shards(server)}, "bytes", era_bytes=1500)
batches = iter(ad.Batches(ad.pad(stream, 64), 4, epochs=9))
print(flush=True)
input()
import threading
threading.Thread(target=list, args=(batches,), daemon=True).start()
input()
"""
    with running(code, server.url) as program:
        program.stdout.readline()
        server.stalled = ""
        program.stdin.write(b"\n")
        program.stdin.flush()
        assert server.has_stalled.wait(60)
        program.communicate(b"\n", timeout=12)
        assert program.returncode == 0


def test_a_step_tries_again_after_an_era_failed_ahead_of_it(server, tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "IDLE_SECONDS", 15)

    def batches(cache):
        stream = ad.stream(shards(server), "bytes", era_bytes=1500, cache_dir=tmp_path / cache)
        return (batch["input_ids"].tolist() for batch in ad.Batches(ad.pad(stream, 64), 4))

    expected, run = list(batches("calm")), batches("outage")
    server.latency = 0.04  # So the second era is still being built when the first batch is there.
    first = next(run)
    server.is_down, server.latency, failed = True, 0, None
    while failed != server.failed:
        failed = server.failed
        time.sleep(0.5)
    server.is_down = False
    assert failed and [first, *run] == expected


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    with small_hub(tmp_path) as hub:
        yield hub


def push_tokenizer(hub, id):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": id, "b": 3 - id}, unk_token="?"))
    return hub.push("o/t", {"tokenizer.json": tokenizer.to_str().encode()})


def first_id(source="hf://datasets/o/d/a.jsonl", tokenizer="o/t"):
    return ad.tokenize(source, tokenizer)[0][0]


@pytest.mark.parametrize("stalled", ["/revision/", "/tree/", "HEAD "])
def test_a_stalled_hub_is_named(hub, monkeypatch, stalled):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    push_tokenizer(hub, 1)
    hub.push("o/d", {"a.jsonl": jsonl("a")})
    hub.stalled = stalled
    for source, tokenizer in (("hf://o/d", "bytes"), ([{"text": "a"}], "o/t")):
        with pytest.raises(ad.DataError, match=STALLED):
            ad.tokenize(source, tokenizer)


@pytest.mark.parametrize("fault", ["500", "stall"])
def test_cached_files_are_used_at_once_when_the_hub_fails(hub, fault):
    push_tokenizer(hub, 1)
    hub.push("o/d", {"a.jsonl": jsonl("a")})
    assert first_id() == first_id("hf://o/d") == 1
    hub.requests.clear()
    hub.busy, hub.stalled = [500] * 99, "" if fault == "stall" else None
    assert first_id() == first_id("hf://o/d") == 1
    assert len(hub.requests) == 4


def test_a_tokenizer_follows_main_and_a_commit_keeps_it(hub):
    old = push_tokenizer(hub, 1)
    assert first_id([{"text": "a"}]) == 1
    push_tokenizer(hub, 2)
    assert first_id([{"text": "a"}]) == 2
    hub.requests.clear()
    assert (first_id([{"text": "a"}], f"o/t@{old}"), hub.requests) == (1, [])


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM])
def test_a_mount_without_rename_holds_the_same_files(server, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    serve_store(server, tmp_path / "usual")
    (tmp_path / "a.jsonl").write_bytes(jsonl("one", "two"))
    for name in ("replace", "rename", "link"):
        monkeypatch.setattr(os, name, refuse)
    random_corpus(20).save(tmp_path / "mount")
    assert files_in(tmp_path / "mount") == files_in(tmp_path / "usual")
    assert documents(ad.open_corpus(f"{server.url}/store")) == documents(random_corpus(20))
    assert texts(ad.tokenize(tmp_path / "a.jsonl", "bytes")) == ["one", "two"]
    assert len(list(ad.Batches(ad.pad(ad.stream(tmp_path / "a.jsonl", "bytes"), 8), 1))) == 2
