"""The cache under other processes, other users, and file systems that lack locks."""

import errno
import fcntl
import gc
import os
import pickle
import subprocess
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from agnostic_data.storage import locks
from command import app
from helpers import python_command, run_python, texts, write_jsonl

TEXTS = [f"record {number:03}" for number in range(60)]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.fixture(params=["flock", "no flock"])
def any_file_system(request):
    if request.param == "no flock":
        request.getfixturevalue("no_flock")


def command(*arguments):
    return CliRunner().invoke(app, ["cache", *arguments])


def test_a_stream_without_flock_evicts_only_what_is_not_in_use(tmp_path, cache, no_flock):
    long = [text * 100 for text in TEXTS]
    path = write_jsonl(tmp_path / "long.jsonl", [{"text": text} for text in long])
    stream = ad.stream(path, "bytes", era_bytes=8000, max_cache_bytes=100_000)
    batches = ad.Batches(ad.pad(stream, 1001), 1)
    paused = iter(ad.Batches(ad.pad(stream, 1001), 1))
    next(paused)
    assert sorted(stream.decode(batch["input_ids"][0][:1000]) for batch in batches) == long
    assert list(cache.glob("stream-*/era-0")) and not list(cache.glob("stream-*/era-1"))


def test_a_lock_keeps_others_out_for_longer_than_its_lease(tmp_path, any_file_system, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    first, second, alone = (locks.FileLock(str(tmp_path / "lock")) for _ in range(3))
    assert first.take(shared=True) and second.take(shared=True) and not alone.take()
    first.close()
    threading.Event().wait(0.6)
    assert not alone.take()
    assert second.take() and not first.take(shared=True)
    second.close()
    assert alone.take()


def test_a_build_that_was_killed_without_flock_is_waited_out_aloud(source, cache, no_flock, monkeypatch, capsys):
    killed = """
import fcntl, os
from agnostic_data.schemas.text import TextEncoder
def refuse(*_): raise OSError(38, "Function not implemented")
fcntl.flock, TextEncoder.encode = refuse, lambda *_: os._exit(9)
ad.tokenize(sys.argv[1], "bytes")
"""
    assert subprocess.run(python_command(killed, source), check=False).returncode == 9
    (lease,) = cache.glob("*.alone")
    lease.touch()
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(locks, "_SILENT_SECONDS", 0)
    assert texts(ad.tokenize(source, "bytes")) == TEXTS
    assert capsys.readouterr().err.count("waiting for another process") == 1
    assert not list(cache.glob("*.lock*"))


def test_removing_all_keeps_the_stores_that_are_open(source, cache, any_file_system):
    idle = Path(ad.tokenize(source, "bytes", limit=3).path)
    corpus = pickle.loads(pickle.dumps(ad.tokenize(source, "bytes")))
    gc.collect()
    store, removal = Path(corpus.path), command("remove", "--all")
    assert removal.exit_code == 0 and f"Kept {store.name}" in removal.stderr
    assert command("remove", store.name).exit_code == 1
    assert texts(corpus) == TEXTS and not idle.exists()
    del corpus
    gc.collect()
    assert command("remove", store.name).exit_code == 0 and not store.exists()


def test_removing_all_keeps_a_store_that_is_being_built(source, cache, monkeypatch):
    from agnostic_data.schemas.text import TextEncoder

    encode, removals = TextEncoder.encode, []

    def encode_after_a_removal(*given):
        removals.append(command("remove", "--all").stderr)
        return encode(*given)

    monkeypatch.setattr(TextEncoder, "encode", encode_after_a_removal)
    assert texts(ad.tokenize(source, "bytes", threads=1)) == TEXTS
    assert "Kept" in removals[-1]


def test_many_stores_are_read_and_kept_under_a_low_limit_on_open_files(cache):
    code = """
import resource
from agnostic_data.cli.stores import cache
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
corpora = [ad.tokenize([{"text": str(number)}], "bytes") for number in range(42)]
cache("remove", everything=True)
print(*(corpus.decode(corpus[0]) for corpus in corpora))
corpus, files = ad.tokenize([{"text": "last"}], "bytes"), []
try:
    while True:
        files.append(open(sys.executable, "rb"))
except OSError:
    try:
        corpus[0]
    except ad.DataError as error:
        print(error)
"""
    _, read, error = run_python(code).stdout.splitlines()
    assert read.split() == list(map(str, range(42)))
    assert "too many open files" in error and "ulimit -n" in error


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give files to another user.")
def test_a_second_user_reads_stores_and_streams_and_is_told_whose_folder_is_in_the_way(source, cache):
    from faults.test_process_failures import obey_permissions

    ad.tokenize(source, "bytes")
    ad.Batches(ad.pad(ad.stream(source, "bytes"), 16), 2)[0]
    unfinished = Path(ad.tokenize(source, "bytes", limit=3).path)
    (unfinished / "manifest.json").unlink()
    for path in cache.rglob("*"):
        os.chown(path, 4321, os.getegid())
        path.chmod(0o755 if path.is_dir() else 0o644)
    code = """
print(len(ad.tokenize(sys.argv[1], "bytes")), len(ad.tokenize(sys.argv[1], "bytes", limit=5)))
print(sum(1 for _ in ad.Batches(ad.pad(ad.stream(sys.argv[1], "bytes"), 16), 2)))
try:
    print(len(ad.tokenize(sys.argv[1], "bytes", limit=3)))
except ad.DataError as error:
    print(error)
"""
    stores, steps, error = run_python(code, source, preexec_fn=obey_permissions).stdout.splitlines()
    assert (stores, steps) == ("60 5", "30")
    assert "belongs to another user" in error and "chmod -R g+rwX" in error
    subprocess.run(["chmod", "-R", "g+rwX", cache], check=True)
    assert run_python(code, source, preexec_fn=obey_permissions).stdout.splitlines() == ["60 5", "30", "3"]
