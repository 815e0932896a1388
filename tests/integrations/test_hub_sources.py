"""Sources on the hub and the web, against a server on loopback that counts what it is asked."""

import io
import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, models
from typer.testing import CliRunner

import agnostic_data as ad
from agnostic_data.sources.finding import find_files
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage import urls
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import filesystem, open_binary, stamp
from agnostic_data.tokenizers.loading import load_tokenizer
from benchmarks.small_hub import small_hub
from command import app


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(*texts):
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


def texts(source, **options):
    corpus = ad.tokenize(source, "bytes", **options)
    return [corpus.decode(corpus[at]) for at in range(len(corpus))]


LARGE = jsonl(*(f"{number} " + "x" * 1000 for number in range(3000)))
SHARDS = {f"data/train-{at:05}-of-00020.parquet": parquet(f"train {at}") for at in range(20)}
SPLITS = {**SHARDS, "data/test-00000-of-00001.parquet": parquet("test 0", "test 1")}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "_by_start", {})
    with small_hub(tmp_path) as hub:
        yield hub


def test_a_file_is_fetched_once_and_a_cache_hit_is_one_request(hub):
    hub.push("o/d", {"a.jsonl": LARGE})
    assert len(ad.tokenize("hf://datasets/o/d/a.jsonl", "bytes")) == 3000
    assert hub.sent == [("a.jsonl", len(LARGE))]
    assert sum("/api/" in path for path in hub.requests) == 2
    hub.requests.clear()
    ad.tokenize("hf://datasets/o/d/a.jsonl", "bytes")
    assert len(hub.requests) == 1


def test_a_pattern_reads_every_page_of_the_listing(hub):
    hub.push("o/d", SPLITS)
    assert texts("hf://datasets/o/d/data/train-*") == [f"train {at}" for at in range(20)]
    assert sorted(name for name, _ in hub.sent) == list(SHARDS)
    assert sum("/api/" in path for path in hub.requests) == 4


@pytest.mark.parametrize("source", ["hf://o/d", "hf://datasets/o/d@main", "hf://datasets/o/d/data"])
@pytest.mark.parametrize("split", ["train", "test"])
def test_a_limit_fetches_one_file_of_the_split(hub, source, split):
    hub.push("o/d", {**SPLITS, "LICENSE": hub.url.encode() + source.encode()})  # No other test has this commit.
    assert texts(source, split=split, limit=1) == [f"{split} 0"]
    assert len(hub.sent) == 1


def test_a_repository_has_the_fingerprint_of_the_files_that_datasets_makes(hub, tmp_path):
    card = b"---\nconfigs:\n- config_name: en\n  sep: ';'\n  data_files: [b.csv, a.csv]\n---\n"
    files = {"README.md": card, "a.csv": b"text;n\nx,y;1\n", "b.csv": b"text;n\nz;2\n", "c.csv": b"text;n\nno;3\n"}
    hub.push("o/d", files)
    (tmp_path / "d").mkdir()
    for name, data in files.items():
        (tmp_path / "d" / name).write_bytes(data)
    arrow = [file["filename"] for file in datasets.load_dataset(str(tmp_path / "d"))["train"].cache_files]
    assert texts("hf://o/d") == ["z", "x,y"]
    assert ad.tokenize("hf://o/d", "bytes").path == ad.tokenize(arrow, "bytes").path
    assert sorted(name for name, _ in hub.sent) == ["README.md", "a.csv", "b.csv"]


def test_a_revision_picks_the_data_and_its_splits_are_listed(hub):
    hub.push("o/d", {"train.jsonl": jsonl("new"), "test.jsonl": jsonl("held out")})
    commit = hub.push("o/d", {"train.jsonl": jsonl("old")}, "refs/pr/1")
    assert texts("hf://o/d", revision="refs/pr/1") == texts(f"hf://o/d@{commit}") == ["old"]
    assert texts("hf://datasets/o/d@refs/pr/1/train.jsonl") == ["old"]
    with pytest.raises(ad.DataError, match="has the splits .*train.*test"):
        texts("hf://datasets/o/d@main")
    with pytest.raises(ad.DataError, match="no such revision"):
        texts("hf://o/d@v9")
    with pytest.raises(ad.DataError, match="Pass revision=None"):
        texts("hf://o/d@main", revision="v9")


def test_a_revision_picks_the_tokenizer(hub):
    for revision, id in (("main", 1), ("v1", 2)):
        tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": id, "b": 3 - id}, unk_token="?"))
        hub.push("o/t", {"tokenizer.json": tokenizer.to_str().encode()}, revision)
    assert [ad.tokenize([{"text": "a"}], load_tokenizer(name))[0][0] for name in ("o/t", "o/t@v1")] == [1, 2]


def test_a_listing_alone_gives_sizes_and_ranges_take_no_disk(hub, tmp_path):
    commit = hub.push("o/d", {"train.jsonl": LARGE + jsonl("end")})
    (file,) = find_files("hf://o/d", None, None, None, ReadOptions(), Folder(str(tmp_path)))
    assert file.location == f"hf://datasets/o/d@{commit}/train.jsonl"
    assert (stamp(file.location).size, len(hub.requests)) == (len(LARGE + jsonl("end")), 2)
    with open_binary(file.location) as stream:
        stream.seek(len(LARGE))
        assert stream.read() == jsonl("end")
    assert sum(size for _, size in hub.sent) <= 1 << 17
    assert not list(tmp_path.glob("hub/*/blobs/*"))


def test_a_missing_repository_is_refused_after_one_request(hub):
    with pytest.raises(ad.DataError, match="no such repository"):
        texts("hf://o/missing")
    assert len(hub.requests) == 1


def test_a_token_opens_a_gate_and_reaches_workers_but_no_file(hub, tmp_path):
    commit = hub.push("o/d", {"a.jsonl": jsonl("gated")})
    hub.token, source = "hf_secret", "hf://datasets/o/d/a.jsonl"
    with pytest.raises(ad.DataError, match="gated.*storage_options"):
        texts(source)
    assert len(hub.requests) == 3
    assert texts(source, storage_options={"token": hub.token}, cache_dir=tmp_path / "cache") == ["gated"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()]
    sent = pickle.dumps(Folder(f"hf://datasets/o/d@{commit}"))
    urls._by_start.clear()
    assert urls.options_for(pickle.loads(sent).path("a.jsonl")) == {"token": "hf_secret"}
    assert urls.without_secrets("bad hf_secret") == "bad ***"


def test_a_busy_hub_is_waited_out(hub):
    hub.push("o/d", {"a.jsonl": jsonl("patience")})
    hub.busy = [429, 503] * 3
    assert texts("hf://datasets/o/d/a.jsonl") == ["patience"]


def test_a_web_file_with_no_etag_and_no_ranges_is_fetched_once_and_is_never_stale(hub):
    hub.web["/a.jsonl"] = LARGE
    assert len(ad.tokenize(f"{hub.url}/a.jsonl", "bytes")) == 3000
    assert hub.sent == [("/a.jsonl", len(LARGE))]
    hub.web["/a.jsonl"] = LARGE.replace(b"xx", b"yy")
    assert ad.tokenize(f"{hub.url}/a.jsonl", "bytes")[0][2] == ord("y")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_was_fetched_is_read_again_offline(hub, tmp_path, monkeypatch):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "dump")
    hub.push("o/dump", files_in(tmp_path / "dump"))
    hub.push("o/d", SPLITS)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        hub.requests.clear()
        assert texts("hf://o/dump", split="test") + texts("hf://o/d", split="test") == ["test", "test 0", "test 1"]
    assert hub.requests == []
    assert not [name for name, _ in hub.sent if "train" in name]


def test_a_store_opens_at_a_commit_with_a_token(hub, tmp_path):
    ad.Corpus.from_tokens([[1, 2], [3]]).save(tmp_path / "store")
    commit, hub.token = hub.push("o/d", files_in(tmp_path / "store")), "hf_secret"
    corpus = ad.open_corpus(f"hf://datasets/o/d@{commit}", storage_options={"token": hub.token})
    assert corpus[0].tolist() == [1, 2]


def test_a_worker_process_gets_the_token(hub):
    hub.push("o/d", {"a.jsonl": jsonl("far", "away")})
    hub.token = "hf_secret"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # Under a limit nothing is downloaded first, so the worker must ask the hub itself.
        options = {"storage_options": {"token": hub.token, "endpoint": hub.url}, "limit": 1}
        assert texts("hf://datasets/o/d/a.jsonl", executor=pool, **options) == ["far"]


def test_the_command_line_takes_a_revision_and_a_token(hub):
    hub.push("o/d", {"a.jsonl": jsonl("a")})
    hub.push("o/d", {"a.jsonl": jsonl("a", "b")}, "v1")
    hub.token = "hf_secret"
    command = (
        "prepare hf://datasets/o/d/a.jsonl --tokenizer bytes --revision v1 --json --storage-option token=hf_secret"
    )
    assert json.loads(CliRunner().invoke(app, command.split()).stdout)["documents"] == 2


def test_an_old_time_stands_in_for_an_etag(hub):
    hub.web["/a.jsonl"], hub.web_headers = jsonl("a"), {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    if "Last-Modified" not in filesystem(hub.url)[0].info(f"{hub.url}/a.jsonl"):
        pytest.skip("this fsspec does not report the time")
    assert texts(f"{hub.url}/a.jsonl") == texts(f"{hub.url}/a.jsonl") == ["a"]
    assert len(hub.sent) == 1


def test_a_stream_reads_a_gated_split_at_its_revision_and_downloads_no_data(hub, tmp_path):
    hub.push("o/d", SPLITS)
    hub.push("o/d", {**SHARDS, "data/test-00000-of-00001.parquet": parquet("old")}, "v1")
    hub.token = "hf_secret"
    stream = ad.stream("hf://o/d", "bytes", split="test", revision="v1", storage_options={"token": hub.token})
    batch = next(iter(ad.Batches(ad.pad(stream, 8, bos=False), 1)))
    assert batch["input_ids"][0, :3].tolist() == list(b"old")
    assert [name for name, _ in hub.sent] == ["data/test-00000-of-00001.parquet"]
    assert not list(tmp_path.glob("hub/*/blobs/*"))
