"""Things go wrong in real processes. Each ends in the right data or a clear error."""

import ctypes
import gc
import os
import pty
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import agnostic_data as ad
from helpers import cli, documents, files_in, python_command, run, run_python, texts, write_jsonl

RECORDS = [{"text": f"{number} " * 1500} for number in range(1000)]
# Builds on one thread, and at the n-th call of some function says so and hangs.
HANGING = """
    import importlib, itertools, time
    owner = importlib.import_module(sys.argv[2])
    *inner, name = sys.argv[3].split(".")
    owner = getattr(owner, inner[0]) if inner else owner
    real, calls = getattr(owner, name), itertools.count(1)
    def hang(*arguments):
        if next(calls) == int(sys.argv[4]):
            print(flush=True)
            time.sleep(100)
        return real(*arguments)
    setattr(owner, name, hang)
    ad.tokenize(sys.argv[1], "bytes", threads=1)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("faults") / "a.jsonl", RECORDS)


@pytest.fixture(scope="module")
def clean(source):
    return files_in(ad.tokenize(source, "bytes", cache_dir=source.parent / "clean").path)


def kill_at(source, *place):
    with subprocess.Popen(python_command(HANGING, source, *place), stdout=subprocess.PIPE) as builder:
        assert builder.stdout.readline() == b"\n"
        assert not psutil.Process(builder.pid).children()  # Threads can't outlive it.
        builder.kill()


def test_a_build_killed_half_way_is_resumed(source, clean, cache, encoded):
    kill_at(source, "agnostic_data.schemas.text", "TextEncoder.encode", 6)
    corpus = ad.tokenize(source, "bytes")
    assert texts(corpus) == [record["text"] for record in RECORDS]
    assert 500 < len(encoded) < 750
    assert files_in(corpus.path) == clean


@pytest.mark.parametrize("call", [1, 2, 3, 4, 5, -2, -1, 0])
def test_a_kill_between_any_two_writes_leaves_nothing_wrong(source, clean, cache, call):
    kill_at(source, "os", "replace", call if call > 0 else len(clean) + 1 + call)
    assert files_in(ad.tokenize(source, "bytes").path) == clean
    assert not [*cache.rglob("*.lock"), *cache.rglob("*.tmp")]


def test_ctrl_c_stops_a_build_promptly(source, cache):
    code = """
        import time
        from agnostic_data.schemas.text import TextEncoder
        real = TextEncoder.encode
        TextEncoder.encode = lambda *given: print(flush=True) or time.sleep(1) or real(*given)
        ad.tokenize(sys.argv[1], "bytes", threads=1)
    """
    handle_it = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    command = python_command(code, source)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=handle_it) as builder:  # noqa: PLW1509
        builder.stdout.readline()
        builder.send_signal(signal.SIGINT)
        more_batches, error = builder.stdout.read(), builder.stderr.read()
    assert (more_batches, error.splitlines()[-1]) == (b"", b"KeyboardInterrupt")
    assert not list(cache.rglob("*.tmp"))


@pytest.mark.parametrize("locks", [True, False])
def test_four_builders_at_once_leave_one_sound_store(source, clean, cache, locks):
    unlock = "import agnostic_data.build.build as build, contextlib; build.work_lock = contextlib.nullcontext" * (
        not locks
    )
    code = f"{unlock}\ninput(); print(sum(int(ids.sum()) for ids in ad.tokenize(sys.argv[1], 'bytes')))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    builders = [subprocess.Popen(python_command(code, source), **pipes) for _ in range(4)]
    for builder in builders:
        builder.stdin.write(b"\n")
        builder.stdin.flush()
    expected = sum(sum(record["text"].encode()) for record in RECORDS)
    assert [int(builder.communicate()[0]) for builder in builders] == [expected] * 4
    (store,) = (entry for entry in cache.iterdir() if entry.name != "scans")
    assert files_in(store) == clean


def test_a_full_disk_is_a_clear_error_and_the_next_build_is_whole(source, clean, cache):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))  # noqa: E731
    done = cli("prepare", source, "--tokenizer", "bytes", preexec_fn=limit, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "can't write here" in done.stderr and "Free some space" in done.stderr
    assert files_in(ad.tokenize(source, "bytes").path) == clean


def obey_permissions():
    if os.geteuid() == 0:
        drop_capability, override_permissions = 24, 1
        ctypes.CDLL(None).prctl(drop_capability, override_permissions, 0, 0, 0)


def test_a_read_only_cache_serves_hits_and_refuses_builds(source, cache):
    ad.tokenize(source, "bytes")
    run(["chmod", "-R", "a-w", cache])
    try:
        assert "1,000 documents" in cli("prepare", source, "--tokenizer", "bytes", preexec_fn=obey_permissions).stdout
        miss = cli("prepare", source, "--tokenizer", "bytes", "--limit", 3, preexec_fn=obey_permissions, check=False)
        assert "Permission denied" in miss.stderr and "cache_dir=" in miss.stderr
    finally:
        run(["chmod", "-R", "u+w", cache])


def test_a_source_that_changes_during_the_build_is_an_error(tmp_path, cache, monkeypatch):
    from agnostic_data.schemas.text import TextEncoder

    path, encode = write_jsonl(tmp_path / "a.jsonl", RECORDS), TextEncoder.encode

    def encode_as_another_process_writes(*given):
        run(["sh", "-c", f"printf X | dd of={path} bs=1 seek=10 conv=notrunc"])
        return encode(*given)

    with monkeypatch.context() as patch, pytest.raises(ad.DataError, match="a.jsonl: this file changed while"):
        patch.setattr(TextEncoder, "encode", encode_as_another_process_writes)
        ad.tokenize(path, "bytes", threads=1)
    assert texts(ad.tokenize(path, "bytes"))[0].startswith("X 0")
    assert texts(ad.tokenize(write_jsonl(path, RECORDS), "bytes"))[0].startswith("0 0")


def cut(path):
    os.truncate(path, path.stat().st_size - 2)


def alter(path):
    with path.open("r+b") as file:
        file.write(b"\x07")


@pytest.mark.parametrize("ending", ["tokens", "index"])
@pytest.mark.parametrize("damage", [cut, alter, Path.unlink])
def test_a_damaged_part_is_refused_by_name_and_rebuilt(source, clean, cache, damage, ending):
    store = ad.tokenize(source, "bytes").path
    part = next(Path(store).glob(f"*.{ending}"))
    damage(part)
    with pytest.raises(ad.DataError, match=part.name):
        documents(ad.open_corpus(store))
    checked = cli("verify", store, check=False)
    assert checked.returncode == 1 and part.name in checked.stderr
    with pytest.warns(ad.DataWarning, match="damaged"):
        assert files_in(ad.tokenize(source, "bytes").path) == clean
    assert "files are sound" in cli("verify").stdout


def test_verify_finds_a_change_that_left_the_time_alone(source, cache):
    part = next(Path(ad.tokenize(source, "bytes").path).glob("*.tokens"))
    alter(part)
    os.utime(part, (1e9, 1e9))
    assert part.name in cli("verify", check=False).stderr


def test_a_part_that_is_cut_while_it_is_mapped_gives_no_bus_error(source, cache):
    code = """
        import glob, os
        corpus = ad.tokenize(sys.argv[1], "bytes")
        list(corpus)
        for path in glob.glob(corpus.path + "/*.tokens"):
            os.truncate(path, 10)
        corpus[900]
    """
    done = run_python(code, source, check=False)
    assert done.returncode == 1 and "has 10 bytes but should have" in done.stderr


def test_removing_a_cache_deletes_only_our_own_files(source, cache, tmp_path):
    store = Path(ad.tokenize(source, "bytes").path)
    ad.Corpus.from_tokens([[1]]).save(tmp_path / "elsewhere")
    (cache / f"{'a' * 16}-{'b' * 16}").symlink_to(tmp_path / "elsewhere")
    theirs = [store / "notes.txt", cache / "manifest.json", cache / "scans" / "mine.json"]
    for path in theirs:
        path.write_text("mine")
    assert "no entry '../elsewhere'" in cli("cache", "remove", "../elsewhere", check=False).stderr
    assert "notes.txt" in cli("cache", "remove", "--all").stderr
    assert {cache / name for name in files_in(cache)} == set(theirs)
    assert documents(ad.open_corpus(tmp_path / "elsewhere")) == [[1]]


def test_a_terminal_gets_a_progress_bar(source, cache):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "agnostic_data", "prepare", source, "--tokenizer", "bytes"]
    subprocess.run(command, stderr=terminal, stdout=subprocess.PIPE, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"Tokenizing" in os.read(reader, 10_000)
    os.close(reader)
    os.close(terminal)


def fail_at_row_13(batch, random):
    if (batch["input_ids"] == 13).any():
        raise ad.DataError("row 13 is bad")
    return batch


def iterators(batches):
    import agnostic_jax
    import agnostic_torch

    return {
        "torch": lambda: iter(agnostic_torch.dataloader(batches)),
        "workers": lambda: iter(agnostic_torch.dataloader(batches, num_workers=1)),
        "jax": lambda: iter(agnostic_jax.dataset(batches)),
    }


def prefetching():
    return [thread for thread in threading.enumerate() if thread.name == "agnostic-data-prefetch"]


@pytest.mark.parametrize("kind", ["torch", "workers", "jax"])
def test_an_error_in_the_background_reaches_the_loop_at_its_own_step(kind):
    rows = ad.pad(ad.Corpus.from_tokens([[number] for number in range(30)]), 1)
    seen = 0
    with pytest.raises(ad.DataError, match="row 13 is bad"):
        for _ in iterators(ad.Batches(rows, 1, shuffle=False, transform=fail_at_row_13))[kind]():
            seen += 1
            time.sleep(0.003)
    assert seen == 13 and not prefetching()


@pytest.mark.parametrize("kind", ["torch", "workers", "jax"])
def test_an_abandoned_loader_leaves_no_thread_and_no_worker(kind):
    gc.collect()
    before = set(psutil.Process().children())
    iterator = iterators(ad.Batches(ad.pad(ad.Corpus.from_tokens([[1]]), 1), 1, epochs=None))[kind]()
    for _ in range(6):
        next(iterator)
        time.sleep(0.003)
    assert prefetching()
    del iterator
    gc.collect()
    assert not prefetching() and set(psutil.Process().children()) <= before


def test_a_script_may_end_in_the_middle_of_an_epoch():
    code = """
        import time, agnostic_jax
        iterator = iter(agnostic_jax.dataset(ad.Batches(ad.pad(ad.Corpus.from_tokens([[1]]), 1), 1, epochs=None)))
        print(len([time.sleep(0.003) or next(iterator) for _ in range(9)]))
    """
    done = run_python(code)
    assert (done.stdout, "Traceback" in done.stderr) == ("9\n", False)
