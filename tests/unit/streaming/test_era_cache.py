"""A stream's eras are built once and ahead of need, stay within their room, and outlive no one who wants them."""

import contextlib
import gc
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from agnostic_data import background
from agnostic_data.batches.prefetch import prefetched
from agnostic_data.storage.folder import Folder
from agnostic_data.streaming import era_cache as keepers
from agnostic_data.streaming.era_cache import EraCache
from command import app
from helpers import ROOT, python_command, texts, write_jsonl

FILES = 12
ERA_BYTES = 30_000
TWO_ERAS = 180_000  # There are 8 eras, and each takes about 75 kB.


class Watched:
    """Real eras, which log each build. While the file `hold` exists a build waits, and while `fail` does it fails."""

    def __init__(self, eras, folder):
        self.eras, self.folder = eras, folder
        self.key, self.facts_key = eras.key, eras.facts_key
        self.size, self.files, self.open = eras.size, eras.files, eras.open

    def __len__(self):
        return len(self.eras)

    def build(self, number, folder):
        with open(self.folder / "log", "a") as log:
            print(number, file=log)
        while (self.folder / "hold").exists():
            background.sleep(0.005)
        if (self.folder / "fail").exists():
            raise ad.DataError("no luck") from OSError("the cause")
        self.eras.build(number, folder)


def lines_of(file):
    return [f"{file} {line} " + "x" * 1000 for line in range(20)]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "data").mkdir()
    for file in range(FILES):
        write_jsonl(tmp_path / f"data/{file}.jsonl", [{"text": text} for text in lines_of(file)])
    return tmp_path / "data"


@pytest.fixture
def keep(source, tmp_path):
    def keep(max_bytes=1 << 30):
        eras = ad.stream(source, "bytes", era_bytes=ERA_BYTES)._eras.eras
        return EraCache(Watched(eras, tmp_path), Folder(str(tmp_path / "shelf")), max_bytes)

    return keep


def builds(tmp_path):
    return [int(line) for line in (tmp_path / "log").read_text().split()] if (tmp_path / "log").exists() else []


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def disk(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_size
    return total


def is_ready(keeper, number):
    """Whether the era is finished on disk."""
    return keeper._folder.is_finished(number)


def is_building():
    return any(thread.name == "agnostic-data-era" for thread in threading.enumerate())


def program(code, keeper, tmp_path):
    """Code for another process, in which `keeper` is a copy of this one."""
    (tmp_path / "keeper").write_bytes(pickle.dumps(keeper))
    return (
        f"import os, pickle, sys, time; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
        f"keeper = pickle.load(open({str(tmp_path / 'keeper')!r}, 'rb'))\n{code}"
    )


@contextlib.contextmanager
def started(code):
    with subprocess.Popen(python_command(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_prepared_era_is_built_in_the_background_and_only_once(keep, tmp_path):
    keeper = keep()
    (tmp_path / "hold").touch()
    keeper.prepare(1)
    until(lambda: builds(tmp_path) == [1])
    assert not is_ready(keeper, 1)
    (tmp_path / "hold").unlink()
    until(lambda: is_ready(keeper, 1))
    table = keeper.get(1)
    assert keeper.get(1) is table
    assert is_ready(keep(), 1)
    assert keep().get(1).fingerprint == table.fingerprint
    assert builds(tmp_path) == [1]


def test_a_long_wait_is_announced_once(keep, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(keepers, "_SILENT_SECONDS", 0)
    keeper = keep()
    (tmp_path / "hold").touch()
    threading.Timer(0.2, (tmp_path / "hold").unlink).start()
    keeper.get(0)
    assert re.fullmatch(
        r"agnostic-data: waiting for era 0 of \d+, counted from 0, to be tokenized \(.*jsonl.*\)\n",
        capsys.readouterr().err,
    )


def test_a_failure_that_lasts_is_raised_by_get_and_the_next_get_tries_again(keep, tmp_path):
    keeper = keep()
    (tmp_path / "fail").touch()
    keeper.prepare(2)
    until(lambda: builds(tmp_path) == [2])
    with pytest.raises(ad.DataError, match="no luck") as caught:
        keeper.get(2)
    assert str(caught.value.__cause__) == "the cause"
    (tmp_path / "fail").unlink()
    assert keeper.get(2).num_documents


def test_the_disk_stays_within_the_limit_and_facts_outlast_eviction(keep, tmp_path):
    keeper, found, sizes, done = keep(TWO_ERAS), [], [], threading.Event()

    def watch():
        while not done.wait(0.002):
            sizes.append(disk(tmp_path / "shelf"))

    threading.Thread(target=watch, daemon=True).start()
    for number in range(len(keeper)):
        table = keeper.get(number)
        keeper.prepare(min(number + 1, len(keeper) - 1))
        keeper.remember(number, "rows", {"count": number})
        found += texts(ad.Corpus(table))
    done.set()
    assert sorted(found) == sorted(text for file in range(FILES) for text in lines_of(file))
    assert TWO_ERAS // 2 < max(sizes) <= TWO_ERAS
    assert builds(tmp_path) == list(range(len(keeper)))
    assert not is_ready(keeper, 0)
    assert (keep().recall(0, "rows"), keep().recall(0, "other")) == ({"count": 0}, None)
    if os.path.exists("/proc/self/maps"):  # A deleted file takes room, and memory, for as long as it is mapped.
        assert not re.search(rf"{tmp_path}.*\(deleted\)", Path("/proc/self/maps").read_text())


def test_a_limit_that_is_too_small_is_refused_with_one_that_works(source):
    with pytest.raises(ad.DataError, match="max_cache_bytes is 60,000") as caught:
        ad.stream(source, "bytes", era_bytes=ERA_BYTES, max_cache_bytes=60_000)._eras.get(0)
    advice = int(re.search(r"max_cache_bytes=([\d_]+)", str(caught.value))[1])
    stream = ad.stream(source, "bytes", era_bytes=ERA_BYTES, max_cache_bytes=advice)
    assert sum(stream._eras.get(number).num_documents for number in range(len(stream._eras))) == FILES * 20


def test_eras_in_use_beyond_the_limit_stay_and_are_told_of(keep):
    keeper = keep(TWO_ERAS)
    with pytest.warns(ad.DataWarning, match="none can be evicted") as told:
        tables = [keeper.get(number) for number in range(5)]
    assert len(told) == 1
    assert [texts(ad.Corpus(table)) for table in tables] == [texts(ad.Corpus(keep().get(n))) for n in range(5)]


def test_warnings_from_the_background_point_at_the_line_that_made_the_stream(source, tmp_path):
    options = {"era_bytes": ERA_BYTES, "max_cache_bytes": TWO_ERAS, "cache_dir": tmp_path}
    stream, line = ad.stream(source, "bytes", **options), sys._getframe().f_lineno
    with pytest.warns(ad.DataWarning, match="none can be evicted") as told:
        list(map(pickle.loads(pickle.dumps(stream))._eras.get, range(5)))
    assert [(warning.filename, warning.lineno) for warning in told] == [(__file__, line)]


def test_an_era_that_waits_for_room_does_not_hold_up_one_who_needs_it(keep, tmp_path):
    keeper = keep(TWO_ERAS)
    tables = [keeper.get(0), keeper.get(1)]
    keeper.prepare(2)
    until(lambda: list(tmp_path.glob("shelf/*/era-2")))
    assert builds(tmp_path) == [0, 1]
    with pytest.warns(ad.DataWarning, match="none can be evicted"):
        tables.append(keep(TWO_ERAS).get(2))
    del tables[0]
    assert keeper.get(2).fingerprint == tables[-1].fingerprint


def test_streams_that_differ_only_in_their_map_leave_each_other_s_eras_alone(source):
    streams = [ad.stream(source, "bytes", map=lambda record, mark=mark: {"text": mark}) for mark in "ab"]
    tables = [stream._eras.get(0) for stream in streams]
    assert [set(texts(ad.Corpus(table))) for table in tables] == [{"a"}, {"b"}]


def test_processes_share_the_work(keep, tmp_path):
    keeper = keep()
    code = program("print(flush=True); input(); print([keeper.get(n).fingerprint for n in range(6)])", keeper, tmp_path)
    with started(code) as first, started(code) as second:
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            print(file=process.stdin, flush=True)
        fingerprints = [keeper.get(number).fingerprint for number in range(6)]
        assert first.stdout.read() == second.stdout.read() == f"{fingerprints}\n"
    assert sorted(builds(tmp_path)) == list(range(6))


def test_another_process_keeps_its_era_and_killing_it_frees_its_locks(keep, tmp_path):
    keeper = keep(TWO_ERAS + 80_000)
    code = "table = keeper.get(0); print(flush=True); input(); keeper.get(7)"
    with started(program(code, keeper, tmp_path)) as other:
        other.stdout.readline()
        for number in range(1, 6):
            keeper.get(number)
        assert (is_ready(keeper, 0), is_ready(keeper, 1)) == (True, False)
        (tmp_path / "hold").touch()
        print(file=other.stdin, flush=True)
        until(lambda: 7 in builds(tmp_path))
    (tmp_path / "hold").unlink()
    assert keeper.get(7).num_documents
    for number in (6, 1, 2):
        keeper.get(number)
    assert not is_ready(keeper, 0)


def test_dropping_the_keeper_ends_its_thread(keep, tmp_path):
    keeper = keep()
    (tmp_path / "hold").touch()
    keeper.prepare(0)
    until(lambda: builds(tmp_path))
    del keeper
    until(lambda: not is_building())


def test_dropping_a_loader_that_waits_for_an_era_ends_the_wait(keep, tmp_path):
    keeper = keep()
    (tmp_path / "hold").touch()
    items = prefetched(keeper.get(0) if step == 5 else step for step in range(9))
    for _ in range(4):
        next(items)
        time.sleep(0.005)
    until(lambda: builds(tmp_path))
    items.close()
    until(lambda: not is_building())


def test_a_script_that_ends_does_not_wait_for_the_era_being_built(source, tmp_path):
    code = """
import sys, threading, time
import agnostic_data as ad
from agnostic_data import background

def slowly(record):
    if threading.current_thread() is not threading.main_thread():
        print("called", flush=True)
        working.set()
        time.sleep(0.05)
    return record

working = threading.Event()
stream = ad.stream(sys.argv[1], "bytes", map=slowly, map_version=1, threads=1, cache_dir=sys.argv[2])
stream._eras.prepare(0)
assert working.wait(60)
"""
    with subprocess.Popen(python_command(code, source, tmp_path / "shelf"), stdout=subprocess.PIPE) as process:
        assert 1 <= process.stdout.read().count(b"called") < 60  # Of 240 records, which make one batch.
    assert process.returncode == 0
    [era] = tmp_path.glob("shelf/stream-*/era-0")
    assert not (era / "manifest.json").exists()


def test_a_fork_in_the_middle_of_a_build_leaves_both_sides_working(keep, tmp_path):
    code = f"""
os.chdir({str(tmp_path)!r})
first = keeper.get(0)
open("hold", "w").close()
keeper.prepare(1)
while open("log").read().split() != ["0", "1"]:
    time.sleep(0.005)
if child := os.fork():
    os.unlink("hold")
os.write(1, f"{{keeper.get(0) is first}} {{keeper.get(1).fingerprint}}\\n".encode())
if child:
    assert os.waitpid(child, 0)[1] == 0
"""
    keeper = keep()
    with started(program(code, keeper, tmp_path)) as process:
        assert process.communicate(timeout=60)[0] == f"True {keeper.get(1).fingerprint}\n" * 2
    assert builds(tmp_path) == [0, 1, 1]


def test_damaged_facts_and_eras_are_found_by_verify_and_made_again(keep, tmp_path):
    keeper = keep()
    expected = texts(ad.Corpus(keeper.get(0)))
    keeper.remember(0, "rows", {"count": 12345})
    verify = ["verify", "--cache-dir", str(tmp_path / "shelf")]
    assert CliRunner().invoke(app, verify).exit_code == 0
    [facts] = [path for path in tmp_path.glob("shelf/*/facts/*") if b"12345}" in path.read_bytes()]
    facts.write_bytes(facts.read_bytes().replace(b"12345}", b"12346}"))
    tokens = max(tmp_path.glob("shelf/*/era-0/*"), key=lambda path: path.stat().st_size)
    tokens.write_bytes(tokens.read_bytes().replace(b"x", b"y"))
    for command in (verify, ["verify", str(facts.parent.parent)]):
        result = CliRunner().invoke(app, command)
        assert (result.exit_code, facts.name in result.stderr, tokens.name in result.stderr) == (1, True, True)
    with pytest.warns(ad.DataWarning, match="damaged"):
        assert (keeper.recall(0, "rows"), texts(ad.Corpus(keeper.get(0)))) == (None, expected)
    assert CliRunner().invoke(app, verify).exit_code == 0


def test_the_cache_command_lists_a_stream_and_removes_it_once_it_is_out_of_use(keep, tmp_path):
    keeper = keep()
    tables = [keeper.get(0), keeper.get(1)]
    where = ["--cache-dir", str(tmp_path / "shelf")]
    [entry] = json.loads(CliRunner().invoke(app, ["cache", "--json", *where]).stdout)["entries"]
    assert (entry["status"], entry["num_bytes"]) == ("stream", disk(tmp_path / "shelf"))
    assert entry["num_documents"] == tables[0].num_documents + tables[1].num_documents
    assert CliRunner().invoke(app, ["cache", "remove", entry["name"], *where]).exit_code != 0
    assert "Kept stream-" in CliRunner().invoke(app, ["cache", "remove", "--all", *where]).stderr
    assert len(texts(ad.Corpus(tables[0]))) == tables[0].num_documents
    del tables
    gc.collect()
    assert CliRunner().invoke(app, ["cache", "remove", "--all", *where]).exit_code == 0
    assert not os.listdir(tmp_path / "shelf")


def test_a_stream_has_a_corpus_s_vocabulary_and_points_to_tokenize_for_the_rest(source):
    stream, corpus = pickle.loads(pickle.dumps(ad.stream(source, "bytes"))), ad.tokenize(source, "bytes")
    assert (stream.special, stream.vocab_size) == (corpus.special, corpus.vocab_size)
    assert stream.decode(corpus[0]) == corpus.decode(corpus[0])
    uses = [len, list, lambda one: one[0], lambda one: one.split({"a": 1}), lambda one: one.num_tokens]
    for use in uses:
        with pytest.raises(ad.DataError, match=r"needs the whole corpus.*ad\.tokenize"):
            use(stream)
    assert stream
    assert not hasattr(stream, "unique")
