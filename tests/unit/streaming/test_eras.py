"""A stream's eras hold exactly the records that `tokenize` finds, wherever the cuts fall."""

import contextvars
import gzip
import json
import pickle
import sys
import threading
import zlib
from concurrent.futures import CancelledError, ThreadPoolExecutor

import fsspec
import pytest
from fsspec import AbstractFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from agnostic_data.background import STOP
from agnostic_data.build.workers import Workers
from agnostic_data.errors import warn
from agnostic_data.inspect.sources import tallies_of
from agnostic_data.sources.finding import source_file
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.streaming.listing import ListedFile, changes
from agnostic_data.streaming.slices import Slicing
from benchmarks.small_hub import small_hub
from internals import notices


def write(path, count=60, word="record", **fields):
    lines = (json.dumps({"text": f"{word} {number}", **fields}) + "\n" for number in range(count))
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines))
    return path


def described(corpus):
    return [(tuple(corpus.origin(i)), corpus[i].tolist()) for i in range(len(corpus))]


def tables(stream):
    return [stream._eras.get(era) for era in range(len(stream._eras))]


def documents(stream):
    return sorted(one for table in tables(stream) for one in described(ad.Corpus(table)))


def assert_as_tokenize(source, tokenizer="bytes", era_bytes=400, **options):
    stream, corpus = (
        ad.stream(source, tokenizer, era_bytes=era_bytes, **options),
        ad.tokenize(source, tokenizer, **options),
    )
    assert documents(stream) == sorted(described(corpus))
    assert {table.info.corpus_type for table in tables(stream)} == {documents_of(corpus).info.corpus_type}
    assert stream._eras.info.tokenizer_hash == documents_of(corpus).info.tokenizer_hash
    return stream


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    lines=st.lists(
        st.tuples(st.sampled_from([0, 1, 3, 70]), st.sampled_from(["\n", "\r\n", "\r", "\n\n"])), max_size=9
    ),
    kind=st.sampled_from(["jsonl", "jsonl", "text", "array", "gzip", "utf-16"]),
    mark=st.booleans(),
    is_ended=st.booleans(),
    era_bytes=st.integers(24, 160),
)
def test_every_record_falls_in_one_slice(tmp_path_factory, lines, kind, mark, is_ended, era_bytes):
    texts = [(f"{number}{'é' * length}", end) for number, (length, end) in enumerate([(1, "\n"), *lines])]
    if kind == "array":
        content = json.dumps([{"text": text} for text, _ in texts], indent=1)
    else:
        content = "".join((text if kind == "text" else f'{{"text": "{text}"}}') + end for text, end in texts)
    content = content if is_ended else content.rstrip()
    data = content.encode("utf-16" if kind == "utf-16" else "utf-8-sig" if mark else "utf-8")
    path = tmp_path_factory.mktemp("cuts") / ("a.txt" if kind == "text" else "a.jsonl")
    path.write_bytes(gzip.compress(data, mtime=0) if kind == "gzip" else data)
    assert_as_tokenize(path, era_bytes=era_bytes, schema=ad.Text(per="line") if kind == "text" else None)


def test_row_groups_tables_and_strays_are_each_read_once(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (folder := tmp_path / "data").mkdir()
    parquet.write_table(arrow.table({"text": [f"row {n}" for n in range(50)]}), folder / "b.parquet", row_group_size=7)
    (folder / "c.csv").write_text('text\n"two\nlines"\nthird\n')
    (folder / "a.png").write_bytes(b"\x89PNG\0\0")
    assert len(assert_as_tokenize(folder, era_bytes=1200)._eras) > 1


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completion": "b"},
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"input_ids": [1, 2, 3]},
    ],
)
def test_other_schemas_give_the_same_documents(tmp_path, record):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(record)}\n" * 15)
    assert_as_tokenize(path)


def test_a_loss_mask_is_never_taken_for_plain_text(tmp_path):
    plain, masked = '{"input_ids": [1, 2], "labels": [1, 2]}\n', '{"input_ids": [1, 2], "labels": [-100, 2]}\n'
    (path := tmp_path / "a.jsonl").write_text(masked + plain * 20)
    assert_as_tokenize(path)
    path.write_text(plain * 20 + masked)
    stream = ad.stream(path, "bytes", era_bytes=400)
    with pytest.raises(ad.DataError, match="Put such a record first"):
        tables(stream)


def test_filters_map_and_columns_apply_and_are_counted(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("".join(f'{{"text": "t{n}", "n": {n}}}\n' for n in range(80)))
    options = {"filters": [("n", ">=", 76)], "map": lambda one: [one, one], "columns": ["n"]}
    eras = [ad.Corpus(table) for table in tables(ad.stream(path, "bytes", era_bytes=100, **options))]
    assert sum(int(one.split()[-2]) for era in eras for one in notices(era)) == 76
    assert min(map(len, eras)) == 0
    assert sorted(n for era in eras for n in era.column("n").tolist()) == sorted([*range(76, 80)] * 2)


def test_a_bad_record_is_named_by_its_line_in_the_file(tmp_path):
    path = write(tmp_path / "a.jsonl")
    path.write_text(path.read_text().replace('"record 47"', "oops"))
    with pytest.raises(ad.DataError, match=r"a\.jsonl:48: this line is not valid"):
        tables(ad.stream(path, "bytes", era_bytes=400))
    stream = ad.stream(path, "bytes", era_bytes=400, on_error="skip")
    assert len(documents(stream)) == 59
    (note,) = (note for table in tables(stream) for note in tallies_of(table))
    assert (note.cause, note.count, note.first) == ("on_error", 1, f"{path}:48")


def test_warnings_from_a_worker_thread_point_at_the_line_that_asked_for_the_work():
    with pytest.warns(ad.DataWarning) as told:
        _, line = Workers(None, 1).run(warn, ["from a worker"]), sys._getframe().f_lineno
    assert [(warning.filename, warning.lineno) for warning in told] == [(__file__, line)]


def test_a_document_leads_back_to_its_record(tmp_path):
    era = ad.Corpus(tables(ad.stream(write(tmp_path / "a.jsonl"), "bytes", era_bytes=400))[0])
    assert [era.record(i)["text"] for i in range(len(era))] == [era.decode(era[i]) for i in range(len(era))]


def test_eras_depend_on_neither_workers_nor_place(tmp_path):
    here = ad.stream(write(tmp_path / "a" / "x.jsonl"), "bytes", era_bytes=400, threads=1)
    with ThreadPoolExecutor(3) as pool:
        there = ad.stream(write(tmp_path / "b" / "x.jsonl"), "bytes", era_bytes=400, executor=pool)
        copy = pickle.loads(pickle.dumps(there))
        first, *others = ([table.fingerprint for table in tables(stream)] for stream in (here, there, copy))
    assert others == [first, first]
    assert here._eras.eras.description == there._eras.eras.description


def test_a_stream_with_a_real_tokenizer_can_be_pickled(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"record 1": 0, "</s>": 1, "?": 2}, "?"))
    copy = pickle.loads(pickle.dumps(ad.stream(write(tmp_path / "a.jsonl", 3), tokenizer, max_unknown=1)))
    assert [ids for _, ids in documents(copy)] == [[2], [0], [2]]


def test_an_edited_file_is_refused_in_a_run_and_read_afresh_in_the_next(tmp_path):
    stream = ad.stream(path := write(tmp_path / "a.jsonl"), "bytes", era_bytes=400)
    stream._eras.get(0)
    write(path, word="RECORD")
    with pytest.raises(ad.DataError, match=r"a\.jsonl: this file has changed"):
        stream._eras.get(1)
    assert_as_tokenize(path)


def add_ending(record):
    return {"text": record["text"] + ENDING}


ENDING = "!"


def test_a_map_whose_edit_does_not_show_leaves_no_old_tokens(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", 20)
    first = assert_as_tokenize(path, map=add_ending)._eras.eras
    monkeypatch.setitem(globals(), "ENDING", "?!")
    second = assert_as_tokenize(path, map=add_ending)._eras.eras
    assert first.key == second.key
    assert first.facts_key != second.facts_key


def test_a_stopped_build_keeps_its_finished_tasks(tmp_path):
    seen, stop, folder = [], threading.Event(), Folder(str(tmp_path / "era"))
    path = write(tmp_path / "a.jsonl")
    eras = ad.stream(path, "bytes", map=lambda one: seen.append(one) or one, map_version=1)._eras.eras
    eras.build(0, folder)
    stop.set()
    (stopped := contextvars.copy_context()).run(STOP.set, stop)
    with pytest.raises(CancelledError):
        stopped.run(eras.build, 0, folder)
    assert eras.open(0, folder) is None
    seen.clear()
    eras.build(0, folder)
    assert (eras.open(0, folder).num_documents, seen) == (60, [])


@pytest.mark.parametrize("count", [3, 200])
def test_a_changed_file_is_named_from_a_small_listing(tmp_path, count):
    paths = [write(tmp_path / "data" / f"{number}.jsonl", 1) for number in range(count)]
    saved = ad.Batches(ad.pad(ad.stream(tmp_path / "data", "bytes"), 16), 1).state_at(0)
    write(paths[2], 2)
    assert len(json.dumps(saved)) < 1300
    with pytest.raises(ad.DataError, match=f"new or changed: '{paths[2]}'. Restore"):
        iter(ad.Batches(ad.pad(ad.stream(tmp_path / "data", "bytes"), 16), 1)).set_state(saved)


class Counting(AbstractFileSystem):
    """Remote files in one folder. It notes which are looked up, and how many bytes are sent."""

    protocol, cachable = "counting", False
    files, looked_up, sent = {}, set(), []

    def _entry(self, path):
        data = self.files[path]
        return {"name": path, "type": "file", "size": len(data), "ETag": f'"{zlib.crc32(data)}"'}

    def ls(self, path, detail=True, **_):
        return [self._entry(name) if detail else name for name in self.files]

    def info(self, path, **_):
        if path == "data":
            return {"name": path, "type": "directory", "size": 0}
        if path not in self.files:
            raise FileNotFoundError(path)
        self.looked_up.add(path)
        return self._entry(path)

    def cat_file(self, path, start=None, end=None, **_):
        self.sent.append(len(data := self.files[path][start:end]))
        return data


def test_remote_shards_are_listed_at_once_and_an_era_is_fetched_about_once(monkeypatch):
    fsspec.register_implementation("counting", Counting, clobber=True)
    shard = (json.dumps({"text": "a", "id": "x" * 9000}) + "\n").encode() * 1300
    monkeypatch.setattr(Counting, "files", {f"data/{n}.jsonl": shard + b"\n" * n for n in range(8)})
    stream = ad.stream("counting://data", "bytes")
    assert Counting.looked_up == {"data/0.jsonl"}
    Counting.sent.clear()
    stream._eras.get(0)
    assert 0.99 < sum(Counting.sent) / stream._eras.eras.size(0) < 1.1
    Counting.files.update({name: data.replace(b"x", b"y") for name, data in Counting.files.items()})
    with pytest.raises(ad.DataError, match="this file has changed"):
        stream._eras.get(1)


def test_a_hub_source_keeps_to_the_commit_that_was_listed(tmp_path):
    data = write(tmp_path / "a.jsonl", 20).read_bytes()
    with small_hub(tmp_path) as hub:
        commit = hub.push("o/d", {"data/train-0.jsonl": data, "data/train-1.jsonl": data})
        stream = ad.stream("hf://o/d", "bytes", split="train", era_bytes=400)
        hub.push("o/d", {"data/train-0.jsonl": data, "data/train-1.jsonl": data.replace(b"record", b"RECORD")})
        assert sorted(stream.decode(ids) for _, ids in documents(stream)) == sorted(
            [f"record {n}" for n in range(20)] * 2
        )
        later = ad.stream("hf://o/d", "bytes", split="train", era_bytes=400)._eras.eras
        assert later.description != stream._eras.eras.description
        assert f"""train-1.jsonl'; revision="{commit}\"""" in str(
            ad.DataError(changes(stream._eras.eras.description[1], later.listed))
        )
        pinned = ad.stream("hf://o/d", "bytes", split="train", era_bytes=400, revision=commit)._eras.eras
        assert pinned.description == stream._eras.eras.description


def test_what_can_not_be_streamed_points_to_tokenize(tmp_path):
    for source, options in (([{"text": "a"}], {}), (write(tmp_path / "a.jsonl"), {"limit": 3})):
        with pytest.raises(ad.DataError, match=r"use ad\.tokenize"):
            ad.stream(source, "bytes", **options)
        assert len(ad.tokenize(source, "bytes", **options))


def test_the_order_of_slices_is_frozen():
    sizes = {"a.jsonl": 90 << 20, "b.parquet": 50 << 20, "c.jsonl.gz": 9 << 20, "d.csv": 5 << 20}
    files = [ListedFile(source_file(f"/{name}"), name, size, "") for name, size in sizes.items()]
    slicing = Slicing(files, ReadOptions(), 7, 64 << 20)
    eras = [" ".join(f"{one.listed.name[0]}{one.number}" for one in slicing.shares(n)) for n in range(len(slicing))]
    assert eras == [
        "b0 a19",
        "a16 b3 a20 a18 a2 a12",
        "a9 a1 a21 a6 a7 a17 a0 a15 b2 a8 c0 a5 a3",
        "a14 a13 a4 b1 d0 a10 a22 a11",
    ]
