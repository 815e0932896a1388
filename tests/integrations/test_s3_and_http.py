"""Sources and stores on a real S3 server and a plain web server, behind a relay that can fail."""

import functools
import gzip
import http.server
import logging
import threading
import uuid

import fsspec
import pytest
from moto.server import ThreadedMotoServer

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.mirror import Mirror
from helpers import assert_same, cli, documents, files_in, random_corpus, texts
from servers import relay_to, serving

CORPUS = random_corpus(600, longest=60)


@pytest.fixture(scope="module")
def relay():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with relay_to(server.get_host_and_port()[1]) as relay, pytest.MonkeyPatch.context() as patch:
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setattr("agnostic_data.storage.retrying.RETRY_WAITS", (0, 0, 0, 0))
        yield relay
    server.stop()


@pytest.fixture
def bucket(relay, cache):
    relay.faults, relay.fetched, relay.watched = [], [], ".tokens"
    fsspec.filesystem("s3").mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def store(bucket, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("agnostic_data.store.writer.PART_DOCUMENTS", 1)
        patch.setattr("agnostic_data.store.documents._TOKENS_AT_ONCE", 800)
        CORPUS.save(f"{bucket}/store")
    return f"{bucket}/store"


def wait_for_fetches():
    for thread in threading.enumerate():
        if thread.name == "agnostic-data-fetch":
            thread.join()


def test_sources_and_the_cache_may_both_be_on_s3(bucket, encoded):
    files = {"a.jsonl": b'{"text": "one"}\n', "b/c.jsonl.gz": gzip.compress(b'{"text": "two"}'), ".hidden": b"x"}
    fsspec.filesystem("s3").pipe({f"{bucket}/data/{name}": data for name, data in files.items()})
    for source in (f"{bucket}/data", f"{bucket}/data/**/*.jsonl*"):
        corpus = ad.tokenize(source, "bytes", cache_dir=f"{bucket}/cache")
        assert (texts(corpus), corpus.origin(1).path) == (["one", "two"], f"{bucket}/data/b/c.jsonl.gz")
    assert corpus.path.startswith(f"{bucket}/cache/") and encoded == ["one", "two"]
    assert "4 of 4 files are sound" in cli("verify", corpus.path).stdout
    fsspec.filesystem("s3").pipe(f"{bucket}/data/a.jsonl", b'{"text": "uno"}\n')
    assert texts(ad.tokenize(f"{bucket}/data", "bytes", cache_dir=f"{bucket}/cache")) == ["uno", "two"]


def test_parts_are_fetched_on_demand_and_then_kept(store, relay):
    corpus = ad.open_corpus(store)
    assert not relay.fetched
    assert corpus[300].tolist() == CORPUS[300].tolist() and len(relay.fetched) == 1
    assert_same(ad.Batches(ad.pack(corpus, 64), 16, epochs=2), ad.Batches(ad.pack(CORPUS, 64), 16, epochs=2))
    assert len(relay.fetched) == len(documents_of(corpus).manifest.parts) > 20


def test_a_local_shuffle_fetches_each_part_about_once_through_a_small_cache(store, relay, cache, monkeypatch):
    monkeypatch.setattr("agnostic_data.batches.pipeline._STEPS_TOGETHER", 1)  # These parts are smaller than one read.
    fetches = {}
    for shuffle in ("local", True):
        relay.fetched.clear()
        rows = ad.pad(ad.open_corpus(store, max_cache_bytes=18_000, cache_dir=cache / str(shuffle)), 64)
        batches = ad.Batches(rows, 8, shuffle=shuffle)
        seen = [row[row != 2].tolist() for batch in batches for row in batch["input_ids"]]
        assert sorted(seen) == sorted(documents(CORPUS)) != seen
        wait_for_fetches()
        assert sum(map(len, files_in(cache / str(shuffle)).values())) <= 18_000
        fetches[shuffle] = len(relay.fetched) / len(set(relay.fetched))
    assert fetches["local"] < 1.5 and fetches[True] > 5


def test_parts_are_read_ahead(store, relay):
    iterator = iter(ad.Batches(ad.pad(ad.open_corpus(store), 64), 1, shuffle=False))
    next(iterator), next(iterator)
    wait_for_fetches()
    assert 3 < len(relay.fetched) < 8


@pytest.mark.parametrize("fault", ["fail", "cut", "alter"])
def test_a_bad_reply_is_retried_and_a_server_that_stays_bad_is_a_clear_error(store, relay, fault):
    corpus = ad.open_corpus(store)
    relay.faults = [fault] * 2
    assert corpus[0].tolist() == CORPUS[0].tolist() and len(relay.fetched) == 3
    relay.faults = [fault] * 99
    with pytest.raises(ad.DataError, match=r"\.tokens: the request keeps failing.*Check the server"):
        corpus[599]
    relay.faults = []
    assert documents(corpus) == documents(CORPUS)


@pytest.mark.parametrize("fault", ["fail", "cut"])
def test_a_source_that_arrives_cut_is_never_a_shorter_corpus(bucket, relay, fault):
    fsspec.filesystem("s3").pipe(f"{bucket}/a.jsonl", b'{"text": "one"}\n{"text": "two"}\n')
    relay.watched, relay.faults = ".jsonl", [fault] * 999
    with pytest.raises(ad.DataError, match="a.jsonl: the request keeps failing"):
        ad.tokenize(f"{bucket}/a.jsonl", "bytes")
    relay.faults = [None, fault] * 20
    assert texts(ad.tokenize(f"{bucket}/a.jsonl", "bytes")) == ["one", "two"]


def test_a_plain_web_server_serves_sources_and_stores(tmp_path, cache):
    (tmp_path / "a.txt").write_text("from the web")
    CORPUS.save(tmp_path / "store")
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        assert texts(ad.tokenize(f"{url}/a.txt", "bytes")) == ["from the web"]
        assert documents(ad.open_corpus(f"{url}/store")) == documents(CORPUS)
        with pytest.raises(ad.DataError, match="missing.txt: can't be read"):
            ad.tokenize(f"{url}/missing.txt", "bytes")


def test_two_fetches_at_once_leave_the_cache_within_its_limit(tmp_path, monkeypatch):
    for name in ("remote", "local"):
        (tmp_path / name).mkdir()
    remote = Folder(str(tmp_path / "remote"))
    old, *new = (remote.write(name, name.encode() * 400) for name in "abc")
    mirror = Mirror(remote, Folder(str(tmp_path / "local")), 1000)
    mirror.map(old)
    both_have_room, download = threading.Barrier(2, timeout=30), Mirror._download
    monkeypatch.setattr(Mirror, "_download", lambda *arguments: (both_have_room.wait(), download(*arguments)))
    mirror.read_ahead(new[:1])
    mirror.map(new[1])
    wait_for_fetches()
    assert sorted(data for data in files_in(tmp_path / "local").values() if data) == [b"b" * 400, b"c" * 400]
