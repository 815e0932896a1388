"""Runs the groups, each in a process of its own, so that one's failure, memory and files never reach the next."""

import importlib
import importlib.metadata
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks import data
from benchmarks.measuring import TARGETS, Target, print_table

_PACKAGES = "numpy tokenizers fastokens torch jax grain pyarrow datasets transformers trl litdata zephon"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def print_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    cores, gigabytes = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 1e9
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=Path(__file__).parent, capture_output=True, check=False
    )
    rows = [
        ("Machine", f"{cores} cores of {model}, {gigabytes:.0f} GB of memory, {platform.system()}"),
        ("Python", platform.python_version()),
        ("Packages", ", ".join(f"{package} {_version(package)}" for package in _PACKAGES.split())),
        ("Commit", commit.stdout.decode().strip() or "unknown"),
    ]
    print_table("Machine and versions", ("", ""), rows)


def _run_group(module: str, folder: Path) -> tuple[list[Target], str]:
    """The targets that it got as far as checking, and its traceback if it failed."""
    try:
        importlib.import_module(module).run(folder)
    except Exception:
        return TARGETS, traceback.format_exc()
    finally:
        sys.stdout.flush()
    return TARGETS, ""


def _free_disk(folder: Path) -> None:
    """The text stays, since most groups read it and it is slow to make."""
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif not path.match(data.TEXT_FILE.format("*")):
            path.unlink()


def run_groups(modules: Sequence[str], folder: Path) -> bool:
    """Whether every group ran to its end. A missed target is no failure: times vary too much for that."""
    targets, outcomes, all_ran = [], [], True
    for module in modules:
        group, started = module.rpartition(".")[2], time.perf_counter()
        print(f"\n## {group}", flush=True)
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                checked, error = pool.submit(_run_group, module, folder).result()
        except BrokenExecutor:
            checked, error = [], "Its process crashed or was killed."
        _free_disk(folder)
        seconds = f"{time.perf_counter() - started:,.0f}"
        print(f"\n{group} FAILED after {seconds} s.\n{error}" if error else f"\n{group} took {seconds} s.", flush=True)
        outcomes.append((group, seconds, "**failed**" if error else "ran"))
        targets += [(group, one.what, one.measured, one.wanted, "met" if one.met else "**missed**") for one in checked]
        all_ran &= not error
    print("\n## Summary")
    print_table("Groups", ("group", "seconds", "outcome"), outcomes)
    print_table("Targets", ("group", "what", "measured", "target", "outcome"), targets)
    return all_ran
