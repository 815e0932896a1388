"""A stream tells an edit of its source from a touch, and counts what it leaves out."""

import http.server
import json
import os
import pickle
import shutil

import pytest

import agnostic_data as ad
from agnostic_data.schemas.text import TextEncoder
from helpers import texts, write_jsonl
from servers import serving

TEXTS = [f"record {number:03}" for number in range(60)]
EDITED = [text.replace("record 031", "RECORD 031") for text in TEXTS]


def write(path, lines):
    if path.suffix == ".jsonl":
        return write_jsonl(path, [{"text": text} for text in lines])
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    table = pyarrow.table({"text": lines})
    parquet.write_table(table, path, row_group_size=5, compression="none", write_statistics=False)
    return path


def batches_of(source):
    return ad.Batches(ad.pad(ad.stream(source, "bytes", era_bytes=400), 11), 1)


def read(batches):
    return sorted(bytes(batch["input_ids"][0, :10].tolist()).decode() for batch in batches)


def with_another_inode(path):
    os.replace(shutil.copy2(path, f"{path}.copy"), path)


HARMLESS = {
    "chmod": lambda path: path.chmod(0o640),
    "touch": lambda path: os.utime(path, (1, 1)),
    "link": lambda path: os.link(path, f"{path}.{os.urandom(4).hex()}"),
    "mount": with_another_inode,
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_a_file_with_the_same_bytes_stops_no_run_and_strands_no_era(tmp_path, cache, monkeypatch, change, name):
    run = iter(batches_of(path := write(tmp_path / name, TEXTS)))
    first = next(run)
    change(path)
    assert read([first, *run]) == TEXTS
    change(path)
    monkeypatch.setattr(TextEncoder, "encode", lambda *_: pytest.fail("An era was tokenized again."))
    assert read(batches_of(path)) == TEXTS
    assert len(list(cache.glob("stream-*"))) == 1


def test_a_file_may_get_other_times_while_it_is_read(tmp_path, monkeypatch):
    path, encode = write(tmp_path / "a.jsonl", TEXTS), TextEncoder.encode
    monkeypatch.setattr(TextEncoder, "encode", lambda *given: os.utime(path) or encode(*given))
    assert texts(ad.tokenize(path, "bytes")) == read(batches_of(path)) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_an_edit_that_keeps_the_size_and_time_is_caught(tmp_path, cache, name):
    path = write(tmp_path / name, TEXTS)
    before, begun = path.stat(), batches_of(path)
    write(path, EDITED)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    with pytest.raises(ad.DataError, match="make the stream again"):
        read(begun)
    assert read(batches_of(path)) == sorted(EDITED)
    write(path, TEXTS)
    assert read(batches_of(path)) == TEXTS


class Undated(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *arguments):
        pass


def test_an_edit_on_a_server_without_etag_or_date_gives_fresh_tokens(tmp_path):
    with serving(Undated) as server:
        for lines in (TEXTS, EDITED):
            server.content = write(tmp_path / "a.jsonl", lines).read_bytes()
            assert read(batches_of(f"http://127.0.0.1:{server.server_port}/a.jsonl")) == sorted(lines)


def test_running_totals_count_each_era_once_whoever_reads_it(tmp_path):
    records = (json.dumps({"text": "x" * (1 + number % 20)}) if number % 7 else "{bad" for number in range(1, 100))
    (path := tmp_path / "a.jsonl").write_text("\n".join(records))
    stream, corpus = (
        ad.stream(path, "bytes", era_bytes=400, on_error="skip"),
        ad.tokenize(path, "bytes", on_error="skip"),
    )
    rows, whole = (ad.pad(data, 12, overflow="truncate") for data in (stream, corpus))
    assert (stream.skipped, rows.stats.documents_cut) == ([], 0)
    ad.Batches(rows, 1)[0]
    assert 0 < rows.stats.documents_kept < whole.stats.documents_kept
    assert sum(1 for _ in ad.Batches(pickle.loads(pickle.dumps(rows)), 1, epochs=2)) == 2 * len(corpus)
    assert sorted(stream.skipped) == corpus.skipped and len(corpus.skipped) == 14
    for name in ("fill", "tokens_kept", "tokens_cut", "documents_kept", "documents_cut", "max_segments"):
        assert getattr(rows.stats, name) == pytest.approx(getattr(whole.stats, name))


@pytest.mark.parametrize("layout", [ad.pad, ad.pack])
def test_preferences_cut_at_the_start_go_on_past_an_emptied_era(tmp_path, layout):
    records = [{"prompt": "p" * 20, "chosen": f"a{n}", "rejected": "b", "n": n} for n in range(60)]
    path, options = write_jsonl(tmp_path / "a.jsonl", records), {"filters": [("n", "<", 3)], "schema": ad.Preference()}
    streamed, whole = (
        sorted(str(batch) for batch in ad.Batches(layout(data, 16, overflow="drop", cut="start"), 1))
        for data in (ad.stream(path, "bytes", era_bytes=400, **options), ad.tokenize(path, "bytes", **options))
    )
    assert streamed == whole and len(whole) == 3
