"""One rank of 512 on a store of 10^11 tokens, 10^8 documents and 1,000 parts, against one a hundredth the size."""

import itertools
import shutil
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import agnostic_data as ad
from benchmarks import data
from benchmarks.measuring import Run, figure, in_new_process, memory, print_table, race, timed, verdict

LENGTH, ROWS_PER_RANK = 4096, 8


def shard(store: Path, ranks: int = 512) -> ad.Batches:
    return ad.Batches(ad.pack(ad.open_corpus(store), LENGTH), ROWS_PER_RANK * ranks).shard(7, ranks)


def plan(store: Path) -> Run:
    return timed(lambda: len(shard(store)))


def first_batch(store: Path) -> Run:
    """From opening the store. Private memory is taken after a hundred more steps."""
    run = timed(lambda: shard(store)[0]["input_ids"].shape)
    batches = shard(store)
    for step in range(min(len(batches), 100)):
        batches[step]
    return run._replace(peak_bytes=memory("RssAnon"))


def seeking(batches: ad.Batches, steps: range) -> Run:
    return Run(statistics.median(timed(batches.__getitem__, step).seconds for step in steps), None)


def in_order(batches: ad.Batches) -> Run:
    return Run(timed(lambda: sum(1 for _ in itertools.islice(batches, 500))).seconds / 500, None)


def run(folder: Path) -> None:
    lengths = np.random.default_rng(0).geometric(1 / 1000, 10**5)
    small, large = (data.sparse_store(folder / f"sparse-{parts}", parts, lengths) for parts in (10, 1000))
    planned = [in_new_process(plan, store) for store in (small, large)]
    firsts = race({store: partial(in_new_process, first_batch, store) for store in (small, large)}, 9)
    batches = shard(large)
    ends = {"first": range(0, 40, 2), "last": range(len(batches) - 2, len(batches) - 42, -2)}
    seeks = race({name: partial(seeking, batches, steps) for name, steps in ends.items()}, 3)
    steady = race({ranks: partial(in_order, shard(large, ranks)) for ranks in (8, 512)}, 3)
    start, late = firsts[large].seconds / firsts[small].seconds, seeks["last"].seconds / seeks["first"].seconds
    private, wider = firsts[large].peak_bytes / 1e6, steady[512].seconds / steady[8].seconds

    def ms(run: Run) -> str:
        return f"{figure(1000 * run.seconds)} ms"

    rows = [
        ("planning, once", f"{figure(planned[1].seconds)} s", f"{figure(planned[0].seconds)} s on the small store", ""),
        (
            "first batch, plan cached",
            ms(firsts[large]),
            f"{ms(firsts[small])} on the small store",
            verdict(f"{start:.2f}; at most 2", start <= 2),
        ),
        ("private memory", f"{private:.0f} MB", "", verdict("under 300", private < 300)),
        (
            "seeking a last step",
            ms(seeks["last"]),
            f"{ms(seeks['first'])} for a first",
            verdict(f"{late:.2f}; under 2", late < 2),
        ),
        (
            "a step of 8 rows out of 4,096",
            ms(steady[512]),
            f"{ms(steady[8])} for 8 out of 64",
            verdict(f"{wider:.2f}; level", wider < 1.3),
        ),
    ]
    print_table(
        "One rank of 512, on 10^11 tokens in 1,000 sparse parts", ("", "measured", "against", "ratio and target"), rows
    )
    for store in (small, large):
        shutil.rmtree(store)
