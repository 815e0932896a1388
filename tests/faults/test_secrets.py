"""A URL's password and signature reach its server and nothing else, and the default cache is its owner's alone."""

import base64
import http.server
import io
import json
import multiprocessing
import stat
import zipfile
from concurrent.futures import ProcessPoolExecutor
from urllib.parse import parse_qs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import agnostic_data as ad
from agnostic_data.storage import retrying, urls
from agnostic_data.storage.locations import absolute
from command import app
from helpers import texts, write_jsonl
from servers import serving

PASSWORD, SIGNATURE = "hunter2pw", "s1gnature"
LINES = b'{"text": "one"}\n{"text": "two"}\n'


class Guarded(http.server.BaseHTTPRequestHandler):
    """Serves those who have both the password and the server's current signature."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        fields, login = parse_qs(query), base64.b64encode(f"bob:{PASSWORD}".encode()).decode()
        if self.headers["Authorization"] != f"Basic {login}" or fields.get("Signature") != [self.server.signature]:
            return self.send_error(403)
        data = self.server.files.get(path + "".join(fields.get("q", [])), 404)
        if isinstance(data, int):
            return self.send_error(data)
        self.send_response(200)
        self.send_header("ETag", f'"{hash(data)}"')
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.server.gets += self.command == "GET"
        return self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retrying, "RETRY_WAITS", ())
    monkeypatch.setattr(urls, "_by_url", {})
    with serving(Guarded, files={"/a.jsonl": LINES}, signature=SIGNATURE, gets=0) as server:
        yield server


def signed(server, path="/a.jsonl"):
    return f"http://bob:{PASSWORD}@127.0.0.1:{server.server_port}{path}?Expires=9&Signature={server.signature}"


def assert_clean(*things):
    assert not [thing for thing in things if PASSWORD in str(thing) or SIGNATURE in str(thing)]


def contents(folder):
    return [(path, path.read_bytes()) for path in folder.rglob("*") if path.is_file()]


def test_no_store_cache_origin_state_or_page_holds_a_urls_secrets(server, tmp_path):
    corpus = ad.tokenize(signed(server), "bytes", cache_dir=tmp_path / "cache")
    corpus.save(tmp_path / "store")
    assert (texts(corpus), corpus.record(1)) == (["one", "two"], {"text": "two"})
    assert str(corpus.origin(1)) == f"http://127.0.0.1:{server.server_port}/a.jsonl:2"
    stream = ad.stream(signed(server), "bytes", cache_dir=tmp_path / "cache")
    run = iter(ad.Batches(ad.pad(stream, 8), 1))
    next(run)
    page = tmp_path / "page.html"
    shown = CliRunner().invoke(app, ["inspect", signed(server), "--tokenizer", "bytes", "--html", str(page)])
    assert "a.jsonl" in page.read_text()
    assert_clean(corpus, stream, json.dumps(run.get_state()), shown.output, *contents(tmp_path))


@pytest.mark.parametrize("read", [ad.tokenize, ad.stream, lambda url, _: ad.open_corpus(url)])
@pytest.mark.parametrize("reply", [403, 404, 500, b'{"text": \n', b"\x1f\x8b\x08"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.zip"])
def test_no_error_nor_any_behind_it_holds_a_urls_secrets(server, read, reply, name):
    server.files = {f"/{name}": reply}
    with pytest.raises(ad.DataError, match=name) as raised:
        read(signed(server, f"/{name}"), "bytes")
    error = raised.value
    while error is not None:
        assert_clean(error, repr(error))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("path", ["/a.jsonl", "/missing.jsonl"])
def test_the_command_line_prints_no_secret_of_a_source_or_a_config(server, tmp_path, path):
    config = tmp_path / "c.yaml"
    rest = "tokenizer: bytes, layout: {kind: pad, length: 8}, batches: {batch_size: 1}"
    config.write_text(f"{{source: '{signed(server, path)}', {rest}}}")
    for target in ([str(config)], [signed(server, path), "--tokenizer", "bytes"]):
        for command in [["inspect"], ["inspect", "--json"], ["stats"]] + [["prepare", "--json"]] * (len(target) > 1):
            result = CliRunner().invoke(app, [*command, *target])
            assert (result.exit_code == 0) == (path == "/a.jsonl"), result.output
            assert_clean(result.output, result.exception)


def test_a_new_signature_finds_the_same_cache_and_resumes_the_same_stream(server, cache):
    def read():
        run = iter(ad.Batches(ad.pad(ad.stream(signed(server), "bytes"), 8), 1))
        next(run)
        return ad.tokenize(signed(server), "bytes").path, run.get_state(), sorted(cache.iterdir()), server.gets

    before = read()
    server.signature = "renewed"
    assert read() == before


def test_urls_that_differ_only_in_an_unknown_field_are_different_files(server):
    server.files = {"/get1": b"first", f"/get{PASSWORD}": b"second"}
    corpus = ad.tokenize([f"{signed(server, '/get')}&q={q}" for q in (1, PASSWORD)], "bytes")
    assert texts(corpus) == ["first", "second"]
    assert_clean(corpus.origin(1))
    with pytest.raises(ad.DataError, match="twice, with other credentials"):
        ad.tokenize([signed(server), signed(server).replace("bob", "eve")], "bytes")


def test_secrets_reach_a_worker_process_and_the_inside_of_an_archive(server):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", LINES)
    server.files["/a.zip"] = packed.getvalue()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        corpus = ad.tokenize([signed(server), f"zip://a.jsonl::{signed(server, '/a.zip')}"], "bytes", executor=pool)
    assert texts(corpus) == ["one", "two"] * 2
    assert_clean(corpus.origin(3))


def test_a_store_opens_behind_a_password_and_a_signature(server, tmp_path):
    ad.Corpus.from_tokens([[1, 2], [3]]).save(tmp_path / "store")
    server.files = {f"/store/{path.name}": data for path, data in contents(tmp_path / "store")}
    corpus = ad.open_corpus(signed(server, "/store"), cache_dir=tmp_path / "cache")
    assert corpus[0].tolist() == [1, 2]
    assert_clean(corpus, corpus.path, *contents(tmp_path))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from(["https://", "sftp://", "simplecache::https://", "zip://a::https://"]),
    st.sampled_from([f"bob:{PASSWORD}@", f"bob:a@{PASSWORD}@", ""]),
    st.lists(st.sampled_from(["sig", "X-Amz-Credential", "token", "key", "t"]), min_size=1, max_size=3),
)
def test_a_location_hides_the_secrets_that_its_requests_have(start, login, names):
    url = f"{start}{login}example.invalid/a.jsonl?id=1" + "".join(f"&{name}={SIGNATURE}" for name in names)
    assert_clean(location := absolute(url), urls.without_secrets(f"failed: url='{url}'"))
    assert (absolute(location), urls.revealed(location)) == (location, url)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("read", [ad.tokenize, ad.stream])
def test_only_its_owner_can_read_the_default_cache(tmp_path, monkeypatch, read, exists):
    monkeypatch.delenv("AGNOSTIC_DATA_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    default, named = tmp_path / "agnostic-data", tmp_path / "team"
    for folder in [default] * exists + [named]:
        folder.mkdir()
        folder.chmod(0o775)
    write_jsonl(tmp_path / "a.jsonl", [{"text": "private"}])
    for cache_dir in (None, named):
        ad.Batches(ad.pad(read(tmp_path / "a.jsonl", "bytes", cache_dir=cache_dir), 8), 1)[0]
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in (default, named)] == [0o700, 0o775]
