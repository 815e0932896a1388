"""The benchmarks' instruments: what peak memory counts, and what a run does with failures, files and targets."""

import os
import subprocess
import sys
import time

import pytest

from benchmarks import data
from benchmarks.measuring import Run, in_new_process
from benchmarks.peak_memory import memory
from benchmarks.running import run_groups

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks read /proc.")
SIZE = 100 * 10**6
HOLD = f"import time; held = b'x' * {SIZE}; time.sleep(1)"


def allocate_in_a_grandchild() -> Run:
    relay = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {HOLD!r}], check=True)"
    subprocess.run([sys.executable, "-c", relay], check=True)
    return Run(0, memory("VmHWM"))


def allocate_then_fork() -> Run:
    held = b"x" * SIZE
    if not (child := os.fork()):
        time.sleep(1)
        os._exit(0)
    os.waitpid(child, 0)
    del held
    return Run(0, memory("VmHWM"))


def test_peak_memory_counts_what_a_descendant_allocates():
    run = in_new_process(allocate_in_a_grandchild)
    assert 0.9 * SIZE < run.peak_bytes - run.result < 1.5 * SIZE


def test_peak_memory_counts_pages_shared_by_a_fork_once():
    run = in_new_process(allocate_then_fork)
    assert SIZE < run.result <= run.peak_bytes < run.result + 0.2 * SIZE


def test_a_run_outlives_failures_frees_disk_and_prints_targets_apart(tmp_path, monkeypatch, capfd):
    bodies = {
        "raising": "(folder / 'store').mkdir(); (folder / 'rows.bin').touch(); raise ValueError('no peer')",
        "crashing": "os._exit(1)",
        "racing": "print_speeds('Race', 'MB/s', 6, {OURS: Run(1, 0), 'a': Run(3, 0), 'b': Run(2, 0)}, dict(a=3, b=3))",
    }
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(f"import os\nfrom benchmarks.measuring import *\ndef run(folder): {body}")
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "scratch").mkdir()
    (text := folder / data.TEXT_FILE.format(10)).touch()

    assert not run_groups(list(bodies), folder)
    tables, _, summary = capfd.readouterr().out.partition("## Summary")
    assert "ValueError: no peer" in tables and "crashing FAILED" in tables
    assert "| b | 3.00 | 2.00× |" in tables
    assert not any(word in tables for word in ("target", " met", "missed"))
    assert "÷ a | 3 | at least 3 | met |" in summary and "÷ b | 2 | at least 3 | **missed** |" in summary
    assert list(folder.iterdir()) == [text]
