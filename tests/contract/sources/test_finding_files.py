"""Which files a source means: splits, markers, patterns and URLs."""

import gzip
import http.server
import json
import os
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import agnostic_data as ad
from helpers import documents, texts
from servers import serving


def line(text):
    return json.dumps({"text": text}).encode() + b"\n"


def fill(root, *names):
    """Write files, each with one record that holds its own name."""
    for name in names:
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(line(name))
    return str(root)


def read(source, **options):
    return texts(ad.tokenize(source, "bytes", **options))


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_path):
    return f"{tmp_path}/d" if request.param == "local" else f"memory://{tmp_path.name}/d"


def test_several_splits_are_refused_and_split_picks(root):
    names = ["test-0.jsonl", "train-0.jsonl"]
    listed = [f"{fill(root, *names)}/{name}" for name in names]
    for source in (root, f"{root}/*.jsonl"):
        with pytest.raises(ad.DataError, match="splits 'train', 'test'.*split=\"train\""):
            read(source)
    assert read(listed) == names
    for source in (root, f"{root}/*.jsonl", listed):
        assert read(source, split="train") == ["train-0.jsonl"]
    with pytest.raises(ad.DataError, match="no split 'tset'. Did you mean 'test'"):
        read(root, split="tset")


def test_a_list_of_folders_is_split_by_their_names(root):
    fill(root, "train/a.jsonl", "dev/a.jsonl", "more/a.jsonl")
    assert read([f"{root}/{name}" for name in ("train", "dev", "more")], split="validation") == ["dev/a.jsonl"]


def resumed(corpus, fingerprint):
    """The second batch, by way of the state that the first release saved after one."""
    layout = 'blocks 4 [4,false,"drop",{"bos":null,"eos":256,"pad":258,"max_prompt":null}]'
    state = {"version": 1, "epoch": 0, "rows": 1, "order": 1, "mixture": "", "seed": 0, "shuffle": "True"}
    batches = iter(ad.Batches(ad.blocks(corpus, 4, tail="drop"), 1, seed=0))
    batches.set_state(state | {"corpus": fingerprint, "layout": layout})
    return next(batches)["input_ids"].tolist()


def test_a_first_release_run_on_a_folder_of_splits_resumes_from_the_list_of_files(tmp_path):
    fill(tmp_path, "test-0.jsonl", "train-0.jsonl")
    corpus = ad.tokenize(sorted(tmp_path.iterdir()), "bytes")
    assert resumed(corpus, "64b0682ec25dc43e8a3a19755ecd4a15") == [[256, 116, 114, 97]]


def test_a_first_release_run_that_read_markers_resumes_from_the_list_of_files(tmp_path):
    root, fingerprint = fill(tmp_path, "p.jsonl", "_temporary/0/p.jsonl"), "06df5ef5654b6dda387a2c3d162a8e68"
    Path(root, "_SUCCESS").touch()
    with pytest.raises(ad.DataError, match="saved for other data"):
        resumed(ad.tokenize(root, "bytes"), fingerprint)
    files = sorted(str(path) for path in tmp_path.rglob("*") if path.is_file())
    assert resumed(ad.tokenize(files, "bytes"), fingerprint) == [[115, 111, 110, 108]]


def test_a_name_that_exists_is_no_pattern(root):
    fill(root, "[v2]/a.jsonl", "v/a.jsonl", "b[1].jsonl", "b1.jsonl")
    assert read(f"{root}/[v2]/*.jsonl") == read(f"{root}/[v2]") == ["[v2]/a.jsonl"]
    assert read(f"{root}/b[1].jsonl") == ["b[1].jsonl"]
    assert read(f"{root}/b[12].jsonl") == ["b1.jsonl"]


def test_the_working_directory_and_a_configs_folder_are_no_patterns(tmp_path, monkeypatch):
    fill(tmp_path, "[v2]/a.jsonl", "v/a.jsonl", "v/b.jsonl")
    np.save(tmp_path / "[v2]/a.npy", [1, 2])
    np.save(tmp_path / "v/a.npy", [3])
    monkeypatch.chdir(tmp_path / "[v2]")
    assert read("*.jsonl") == ["[v2]/a.jsonl"]
    assert documents(ad.open_corpus("*.npy")) == [[1, 2]]
    with pytest.raises(ad.DataError, match="no such file"):
        read("b.jsonl")
    rest = "tokenizer: bytes, layout: {kind: pad, length: 16}, batches: {batch_size: 1}"
    Path("c.yaml").write_text(f"{{source: '*.jsonl', cache_dir: 'c[1]', {rest}}}")
    assert bytes(ad.load_config("c.yaml").build()[0]["input_ids"][0, :4].tolist()) == b"[v2]"
    assert Path("c[1]").is_dir()


@pytest.mark.parametrize("cache", ["", "/cache"])
def test_a_cache_or_a_store_in_the_source_is_not_data(root, cache):
    corpus = ad.tokenize(fill(root, "a.jsonl"), "bytes", cache_dir=root + cache)
    corpus.save(f"{root}/saved")
    assert read(root, cache_dir=root + cache) == ["a.jsonl"]
    with pytest.raises(ad.DataError, match="saved: this is a store"):
        read([f"{root}/saved"] * 2)
    assert len(ad.open_corpus([f"{root}/saved", f"{root}/sav*"])) == 2 * len(corpus)


def test_a_stream_and_an_export_in_a_cache_in_the_source_are_not_data(tmp_path):
    root = str(tmp_path)
    cache = f"{root}/cache"
    ad.pad(ad.tokenize(fill(root, "a.jsonl"), "bytes", cache_dir=cache), 16).to_dataset()
    ad.Batches(ad.pad(ad.stream(f"{root}/a.jsonl", "bytes", cache_dir=cache), 16), 1)[0]
    assert {"exports", "stream"} <= {name.partition("-")[0] for name in os.listdir(cache)}
    assert read(root, cache_dir=cache) == ["a.jsonl"]


def test_chained_urls_keep_their_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long = "x" * 2_500_000
    for number in "12":
        with zipfile.ZipFile(f"{number}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.jsonl", line(f"a{number}"))
            archive.writestr("d/train.jsonl", line(long))
            archive.writestr("d/test.csv", "text\nb\n")
    corpus = ad.tokenize("zip://a.jsonl::1.zip", "bytes")
    assert (texts(corpus), str(corpus.origin(0))) == (["a1"], f"zip://a.jsonl::{tmp_path}/1.zip:1")
    assert read("zip://*.jsonl::*.zip") == ["a1", "a2"]
    assert read("zip://d/::1.zip", split="train") == [long]
    assert read("zip://::1.zip", split="test") == read("zip://**/*.csv::1.zip") == ["b"]
    with pytest.raises(ad.DataError, match="3.zip: can't be opened"):
        read("zip://a.jsonl::3.zip")


class Accounts(MemoryFileSystem):
    """Like Azure's file system, it takes the account and the query out of the path."""

    protocol = "accounts"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("accounts://").replace("@me.net", "").removesuffix("?sig=a/"))

    @staticmethod
    def _get_kwargs_from_urls(url):
        assert "@me.net" in url and url.endswith("?sig=a/")
        return {}


@pytest.mark.parametrize("path", ["/d/a.jsonl", "/d", "/d/*.jsonl", "/*/a.jsonl", ""])
def test_a_url_keeps_its_account_and_query(path):
    fsspec.register_implementation("accounts", Accounts, clobber=True)
    fill("memory://box", "d/a.jsonl")
    corpus = ad.tokenize(f"accounts://box@me.net{path}?sig=a/", "bytes")
    assert (texts(corpus), str(corpus.origin(0))) == (["d/a.jsonl"], "accounts://box@me.net/d/a.jsonl:1")


class Compressing(http.server.BaseHTTPRequestHandler):
    """Serves ranges of the compressed bytes, as object stores do."""

    def do_GET(self):
        if self.path != "/a.jsonl?key=b/":
            return self.send_error(403)
        compress = self.server.always or "gzip" in self.headers["Accept-Encoding"]
        data = gzip.compress(self.server.data, 1) if compress else self.server.data
        first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data)}")[6:].split("-"))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Encoding", "gzip" if compress else "identity")
        self.send_header("Content-Length", len(data[first : last + 1]))
        self.end_headers()
        return self.wfile.write(data[first : last + 1] if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("always", [False, True])
def test_compressed_replies_are_read(always):
    expected = [f"{number} " * 1000 for number in range(400)]
    with serving(Compressing, always=always, data=b"".join(map(line, expected))) as server:
        assert read(f"http://127.0.0.1:{server.server_port}/a.jsonl?key=b/") == expected
