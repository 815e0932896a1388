"""Interleaved timing, and the tables that come of it.

A table is for users, and holds only what was measured. Our own targets go to `check_target`, which keeps them for the
end of the run.
"""

import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from benchmarks.peak_memory import memory, peak_of_tree

OURS = "agnostic-data"


class Run(NamedTuple):
    seconds: float
    result: Any
    peak_bytes: int = 0


class Target(NamedTuple):
    what: str
    measured: str
    wanted: str
    met: bool


TARGETS: list[Target] = []


def timed(work: Callable[..., Any], *arguments: Any) -> Run:
    gc.collect()
    started = time.perf_counter()
    result = work(*arguments)
    return Run(time.perf_counter() - started, result)


def _with_peak(function: Callable[..., Run], *arguments: Any) -> Run:
    run = function(*arguments)
    return run._replace(peak_bytes=run.peak_bytes or memory("VmHWM"))


def in_new_process(function: Callable[..., Run], *arguments: Any, start: str = "spawn") -> Run:
    """No cache of an engine carries over, and the peak memory is that of this run and its workers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        pid = pool.submit(os.getpid).result()
        work = pool.submit(_with_peak, function, *arguments)
        with_workers, run = peak_of_tree(pid, work), work.result()
    return run._replace(peak_bytes=max(run.peak_bytes, with_workers))


def race(contenders: Mapping[str, Callable[[], Run]], rounds: int, same_result: bool = True) -> dict[str, Run]:
    """Each contender's median time, over rounds in which they take turns. One that has had 30 s takes no more."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            if sum(run.seconds for run in runs[name]) < 30:
                runs[name].append(contender())
    results = {name: own[0].result for name, own in runs.items()}
    if same_result and len(set(results.values())) > 1:
        raise AssertionError(f"These did not do the same work: {results}")
    return {
        name: Run(statistics.median(run.seconds for run in own), results[name], max(run.peak_bytes for run in own))
        for name, own in runs.items()
    }


def race_epochs(epochs: Mapping[str, Callable[[], Iterable[Any]]], rounds: int) -> dict[str, Run]:
    """Each contender makes an epoch and goes through it. All must give as many batches."""

    def count(epoch: Callable[[], Iterable[Any]]) -> int:
        return sum(1 for _ in epoch())

    return race({name: partial(timed, count, epoch) for name, epoch in epochs.items()}, rounds)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def check_target(what: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    """Keep a figure with its bound, for the table of targets. Give one of the two bounds."""
    if at_least is not None:
        TARGETS.append(Target(what, f"{value:,.5g}", f"at least {at_least:,g}", bool(value >= at_least)))
    else:
        TARGETS.append(Target(what, f"{value:,.5g}", f"at most {at_most:,g}", bool(value <= at_most)))


def print_speeds(title: str, unit: str, amount: float, runs: Mapping[str, Run], targets: Mapping[str, float]) -> None:
    """`targets` gives the least ratio wanted against some of the contenders."""
    rows = []
    for name, run in runs.items():
        ratio = run.seconds / runs[OURS].seconds
        if name in targets:
            check_target(f"{title}: our speed ÷ {name}", ratio, at_least=targets[name])
        peak = [f"{run.peak_bytes / 1e6:,.0f}"] if run.peak_bytes else []
        rows.append([name, figure(amount / run.seconds), *peak, "" if name == OURS else f"{figure(ratio)}×"])
    print_table(title, ["", unit, *["peak memory, MB"] * bool(runs[OURS].peak_bytes), "our speed ÷ this row's"], rows)
