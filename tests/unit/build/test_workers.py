"""Tasks are shared among worker processes, and nothing but the speed shows it."""

import gzip
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import psutil
import pytest

import agnostic_data as ad
from agnostic_data.build import workers
from agnostic_data.build.workers import Workers, ahead
from agnostic_data.errors import warn
from helpers import MARKERS, chat, files_in, run, write_jsonl

pytestmark = pytest.mark.skipif(not workers.CAN_START, reason="This system has no worker processes.")
FORCED = {"executor": "processes", "threads": 1}
LARGE = 1 << 30


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(workers, "_usable_cores", lambda: 2)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": f"record {n}", "n": n} for n in range(50)])


def texts(corpus):
    return [corpus.decode(document) for document in corpus]


@pytest.mark.parametrize(
    ("cores", "threads", "size", "holds_gil", "processes", "in_all"),
    [
        (2, None, LARGE, False, 0, 3),
        (2, None, LARGE, True, 1, 2),
        (64, None, 1000, True, 0, 8),
        (64, 1, LARGE, True, 0, 1),
        (64, 6, LARGE, False, 1, 6),
        (64, None, LARGE, False, 21, 65),
        (64, None, LARGE, True, 63, 64),
    ],
)
def test_processes_go_by_the_cores_and_the_work(monkeypatch, cores, threads, size, holds_gil, processes, in_all):
    monkeypatch.setattr(workers, "_usable_cores", lambda: cores)
    monkeypatch.setattr(workers, "_usable_memory", lambda: 256 << 30)
    there, here, _ = Workers(None, threads)._plan([size] * 100, holds_gil, portable=True)
    assert (len(there), sum(there) + here) == (processes, in_all)


def test_work_begins_here_and_a_worker_joins_in(tmp_path):
    def task(number, parent=os.getpid()):  # noqa: B008
        if os.getpid() != parent:
            (tmp_path / "joined").touch()
        deadline = time.monotonic() + 60
        while not (tmp_path / "joined").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return number, os.getpid() == parent

    results = Workers(None, None).run(task, range(6), sizes=[LARGE] * 6, holds_gil=True)
    assert results[:2] == [(0, True), (1, False)] and [number for number, _ in results] == list(range(6))


def test_a_lone_task_shares_its_steps_and_a_readers_fault_waits_its_turn():
    done = []

    def items():
        deadline = time.monotonic() + 60
        for number in range(10**6):
            if len({pid for _, pid in done}) > 1 or time.monotonic() > deadline:
                raise ad.DataError(f"damaged at {number}")
            yield number

    def step(number):
        time.sleep(0.01)
        return number, os.getpid()

    def task(_):
        for result in ahead(step, items()):
            done.append(result)

    with pytest.raises(ad.DataError) as caught:
        Workers(None, None).run(task, [0], sizes=[LARGE], holds_gil=True)
    assert str(caught.value) == f"damaged at {len(done)}" and len({pid for _, pid in done}) == 2
    assert [number for number, _ in done] == list(range(len(done)))


def test_the_first_error_is_raised_though_a_later_one_comes_sooner():
    def task(number):
        time.sleep(0.3 if number == 1 else 0)
        if number:
            raise ValueError(number)

    with pytest.raises(ValueError, match="^1$"):
        Workers("processes", 3).run(task, range(6), sizes=[1] * 6)


def test_a_dead_workers_task_is_done_here_and_a_warning_comes_back():
    def task(number, parent=os.getpid()):  # noqa: B008
        if os.getpid() != parent:
            os._exit(3) if number else warn("from afar")
        return number

    with pytest.warns(ad.DataWarning) as caught:
        assert Workers("processes", 1).run(task, range(4), sizes=[1] * 4) == [0, 1, 2, 3]
    assert [str(warning.message)[:21] for warning in caught] == ["from afar", "A worker process died"]


def test_workers_do_not_change_the_store(tmp_path):
    lines = [json.dumps(chat(f"Q{n}", "\u00e9" * (n % 9 + 1))) for n in range(200)]
    lines[11] = "{not JSON"
    (path := tmp_path / "chats.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    stores = []
    for name, way in {"alone": {"threads": 1}, "shared": FORCED}.items():
        ad.tokenize(path, "bytes", schema=ad.Chat(template=MARKERS), on_error="skip", cache_dir=tmp_path / name, **way)
        stores += [files_in(manifest.parent) for manifest in (tmp_path / name).glob("*/manifest.json")]
    assert stores[0] == stores[1]


TAGGING = """
import functools, os
WORD = "default"

def word():
    return WORD

class Tag:
    def __call__(self, record):
        return {"text": f"{word()} {os.getpid()}"}
"""


@pytest.mark.parametrize("cached", [False, True])  # A cached function can be pickled only by its name.
def test_a_map_sees_the_values_that_its_module_was_given(tmp_path, source, monkeypatch, cached):
    (tmp_path / f"tagging_{cached}.py").write_text(TAGGING + "word = functools.cache(word)" * cached)
    monkeypatch.syspath_prepend(tmp_path)
    tagging = importlib.import_module(f"tagging_{cached}")
    tagging.WORD = "set"
    word, pid = texts(ad.tokenize(source, "bytes", map=tagging.Tag(), schema=ad.Text(), **FORCED))[-1].split()
    assert word == "set" and (int(pid) == os.getpid()) == cached


def test_a_map_that_keeps_state_or_cannot_be_pickled_runs_here(tmp_path, source):
    seen, lock = [], threading.Lock()

    def noting(record):
        if record["n"] == 40:
            seen.append(os.getpid())
        return record

    def locking(record):
        with lock:
            return {"text": str(os.getpid())}

    assert len(ad.tokenize(source, "bytes", map=noting, cache_dir=tmp_path / "one", **FORCED)) == 50
    assert seen == [os.getpid()]
    assert set(texts(ad.tokenize(source, "bytes", map=locking, **FORCED))) == {str(os.getpid())}


def test_a_maps_error_has_its_line_and_traceback(source):
    def fragile(record):
        return {"text": str(1 / (record["n"] - 40))}

    with pytest.raises(ad.DataError, match="a.jsonl:41: map raised ZeroDivisionError") as caught:
        ad.tokenize(source, "bytes", map=fragile, **FORCED)
    assert "in fragile" in "".join(traceback.format_exception(caught.value))


def test_a_cache_in_memory_is_filled_here(source):
    assert texts(ad.tokenize(source, "bytes", cache_dir="memory://workers", **FORCED))[49] == "record 49"


# It has no guard. The worker runs the code in place of IN_WORKER.
SCRIPT = """
import multiprocessing, os, signal, time
import agnostic_data as ad

print("imported", flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)

def work():
    parent = os.getpid()

    def where(record):
        if os.getpid() != parent and record["n"] == 49:
            print("worker")
            IN_WORKER
        return record

    corpus = ad.tokenize("a.jsonl", "bytes", map=where, cache_dir="cache", executor="processes", threads=1)
    print(len(corpus), flush=True)
"""


def test_an_unguarded_script_can_tokenize_in_a_forked_daemonic_process(tmp_path, source):
    start = "child = multiprocessing.get_context('fork').Process(target=work, daemon=True); child.start(); child.join()"
    (tmp_path / "script.py").write_text(SCRIPT.replace("IN_WORKER", "") + start)
    done = run([sys.executable, "script.py"], cwd=tmp_path)
    assert (done.stdout.split(), done.stderr) == (["imported", "worker", "50"], "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_a_parent_that_is_stopped(tmp_path, source, number):
    script = SCRIPT.replace("IN_WORKER", f"os.kill(parent, {int(number)}); time.sleep(100)") + "work()"
    # The worker shares the parent's output, so this returns only when both have ended.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout.split()) == (-number, [b"imported", b"worker"])
    assert done.stderr.count(b"Traceback") == (number == signal.SIGINT)
