"""Chats are shared among worker processes, and nothing but the speed shows it."""

import functools
import gzip
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import agnostic_data as ad
from agnostic_data.build import encoding_ahead, processes, running, workers
from agnostic_data.store import writer
from helpers import MARKERS, chat, files_in, run, write_jsonl
from internals import notices

SCHEMA = ad.Chat(template=MARKERS, per_turn=True)


@pytest.fixture
def calls(monkeypatch):
    """Make a small source worth a worker, and wait for that to start. Gives what the worker is sent."""
    sent, submit = [], processes._Worker.submit

    def watched(worker, argument):
        sent.append(argument)
        future = submit(worker, argument)
        if len(sent) == 1:
            future.result()
        return future

    monkeypatch.setattr(processes._Worker, "submit", watched)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(workers, "_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(encoding_ahead, "_BUNDLE_RECORDS", 7)
    monkeypatch.setattr(running, "BATCH_CHARACTERS", 300)
    monkeypatch.setattr(writer, "PART_TOKENS", 1000)
    return sent


def write_chats(path):
    lines = [json.dumps(chat(f"Q{n}", "\u00e9" * (n % 9 + 1), "More", f"A{n}")) for n in range(200)]
    lines[3] = lines[90] = json.dumps({**chat("Q", "<eos>"), "id": "left out"})
    lines[11] = lines[150] = json.dumps(chat("No reply"))
    lines[40] = lines[41] = json.dumps({**chat("Q", "A"), "weight": 0})
    lines[12] = "{not JSON"
    path.write_bytes(gzip.compress("\n".join(lines).encode()))
    return path


def test_workers_change_neither_the_store_nor_the_counts(tmp_path, calls):
    path, before, results = write_chats(tmp_path / "chats.jsonl.gz"), psutil.Process().children(), []
    for threads in (1, 2):
        assert not calls
        cache = tmp_path / str(threads)
        corpus = ad.tokenize(path, "bytes", schema=SCHEMA, on_error="skip", threads=threads, cache_dir=cache)
        [manifest] = cache.glob("*/manifest.json")
        results.append((files_in(manifest.parent), notices(corpus)))
    assert results[0] == results[1]
    assert any(":41: its 'weight' is 0" in one and one.endswith(" 2 records.") for one in notices(corpus))
    assert len(calls) > 3 and len(list(cache.glob("*/*.tokens"))) > 3
    assert [line for _, line, _ in corpus.skipped] == [12, 13, 151]
    assert set(psutil.Process().children()) <= set(before)


def test_the_first_bad_record_is_named_by_its_line(tmp_path, calls):
    with pytest.raises(ad.DataError, match=r"chats.jsonl.gz:12: this conversation has no reply"):
        ad.tokenize(write_chats(tmp_path / "chats.jsonl.gz"), "bytes", schema=SCHEMA)
    assert len(calls) > 2


def test_a_doubt_is_named_by_its_line_and_never_skipped(tmp_path, calls):
    records = [chat("Q", "A")] * 50 + [{**chat("Q", "A"), "context": "It is blue."}]
    with pytest.raises(ad.DataError, match=r"a.jsonl:51: the field 'context'"):
        ad.tokenize(write_jsonl(tmp_path / "a.jsonl", records), "bytes", schema=SCHEMA, on_error="skip")
    assert len(calls) > 2


def test_a_worker_that_dies_is_an_error():
    with processes.worker_processes(1, abs, functools.partial(functools.partial, os._exit)) as pool:
        pool._workers[0].started.result()
        with pytest.raises(ChildProcessError, match="status 3.*threads=1"):
            pool.submit(3).result()


# It has no guard. Once the worker has started, it runs the code in place of WHEN_STARTED.
SCRIPT = f"""
import multiprocessing, os, signal
import agnostic_data as ad
from agnostic_data.build import processes, workers

print("imported", flush=True)
os.sched_getaffinity = lambda _: {{0, 1}}
workers._BYTES_PER_PROCESS = 1
signal.signal(signal.SIGINT, signal.default_int_handler)
submit = processes.Processes.submit

def watched(pool, argument):
    pool._workers[0].started.result()
    future = submit(pool, argument)
    print(pool._workers[0]._process.pid, flush=True)
    WHEN_STARTED
    return future

processes.Processes.submit = watched
work = lambda: print(len(ad.tokenize([{chat("Q", "A")}] * 3, "bytes", schema=ad.Chat(template={MARKERS}))), flush=True)
"""


def test_an_unguarded_script_can_tokenize_in_a_daemonic_process(tmp_path):
    start = "child = multiprocessing.get_context('fork').Process(target=work, daemon=True); child.start(); child.join()"
    (tmp_path / "script.py").write_text(SCRIPT.replace("WHEN_STARTED", "") + start)
    done = run([sys.executable, tmp_path / "script.py"], env={"AGNOSTIC_DATA_CACHE": str(tmp_path / "cache")})
    imported, _, count = done.stdout.split()
    assert (imported, count, done.stderr) == ("imported", "3", "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_a_parent_that_is_stopped(tmp_path, number):
    script = SCRIPT.replace("WHEN_STARTED", f"os.kill(os.getpid(), {int(number)})") + "work()"
    environment = {**os.environ, "AGNOSTIC_DATA_CACHE": str(tmp_path)}
    # The worker shares the parent's output, so this returns only when both have ended.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, env=environment, check=False)
    assert done.returncode == -number and done.stdout.split()[1].isdigit()
    assert done.stderr.count(b"Traceback") == (number == signal.SIGINT)
