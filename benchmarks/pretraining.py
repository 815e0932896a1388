"""A pretraining run: how even the ranks' work is, what many sources cost, `unseen`, and the masks of long rows."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import agnostic_data as ad
from agnostic_data.hashing import digest
from benchmarks import data
from benchmarks.measuring import OURS, check_target, figure, print_speeds, print_table, race, timed

BALANCED = ((8192, 1, 4, 1.15), (32_768, 32, 1, 1.1))  # The length, `balance`, a rank's rows, and the target.
NUM_SOURCES, NUM_RANKS = 200, 512
PLAIN = "one broadcast expression"


def real_lengths(num_files: int = 2000) -> np.ndarray:
    """The lengths of whole source files, in GPT-2's tokens. As on the web, most are short and a few are very long."""
    paths = sorted(data.PACKAGES.rglob("*.py"), key=lambda path: digest(path.parts[-3:]))[:num_files]
    texts = (path.read_text("utf-8", errors="replace") for path in paths)
    return ad.tokenize([{"text": text} for text in texts if text.strip()], data.GPT2).lengths


def corpus_of(path: Path, lengths: np.ndarray, num_tokens: int) -> ad.Corpus:
    """A store that repeats these lengths until it has so many tokens."""
    return ad.open_corpus(data.sparse_store(path, num_tokens // int(lengths.sum()) + 1, lengths))


def slowest_over_mean(batches: ad.Batches, num_ranks: int, num_steps: int) -> float:
    """A rank's cost in a step is the sum of the squares of its segments' lengths."""
    costs = [
        np.reshape([(np.bincount(row)[1:] ** 2).sum() for row in batch["segment_ids"]], (num_ranks, -1)).sum(axis=1)
        for batch in itertools.islice(batches, num_steps)
    ]
    return float(np.max(costs, axis=1).sum() / np.mean(costs, axis=1).sum())


def balance(corpus: ad.Corpus, num_steps: int = 128) -> None:
    table = []
    for (length, pool, own_rows, target), num_ranks in itertools.product(BALANCED, (8, 64)):
        rows = ad.pack(corpus, length)
        plain, balanced = (
            slowest_over_mean(ad.Batches(rows, own_rows * num_ranks, balance=one), num_ranks, num_steps)
            for one in (None, pool)
        )
        what = f"The slowest of {num_ranks} ranks ÷ the mean, at {own_rows} × {length:,} with balance={pool}"
        check_target(what, balanced, at_most=target)
        table.append([f"{own_rows} × {length:,}", num_ranks, pool, f"{plain:.3f}", f"{balanced:.3f}"])
    header = ["a rank's rows", "ranks", "balance", "without", "with"]
    print_table("The slowest rank's attention cost ÷ the mean, at the lengths of source files", header, table)


def take(batches: ad.Batches, num_steps: int, counts_targets: bool = False) -> None:
    for step, _ in zip(range(num_steps), batches, strict=False):
        if counts_targets:
            batches.num_targets(step)


def many_sources(folder: Path, lengths: np.ndarray, length: int = 4096, num_steps: int = 2000) -> None:
    random = np.random.default_rng(0)
    stores = [data.sparse_store(folder / f"source-{at}", 1, random.choice(lengths, 500)) for at in range(NUM_SOURCES)]
    sources = {store.name: ad.pack(ad.open_corpus(store), length) for store in stores}

    def batches(count: int, batch_size: int) -> ad.Batches:
        own = dict(itertools.islice(sources.items(), count))
        return ad.Batches(ad.mix(own, {name: 1 + at % 7 for at, name in enumerate(own)}), batch_size)

    work = {
        "2 sources, 64 rows": partial(take, batches(2, 64), num_steps),
        f"{NUM_SOURCES} sources, 64 rows": partial(take, batches(NUM_SOURCES, 64), num_steps),
        f"{NUM_SOURCES} sources, one rank of {NUM_RANKS} with 2 rows each, and num_targets": partial(
            take, batches(NUM_SOURCES, 2 * NUM_RANKS).shard(0, NUM_RANKS), num_steps, True
        ),
    }
    runs = race({name: partial(timed, one) for name, one in work.items()}, 3)
    few, many, rank = times = [run.seconds / num_steps * 1e3 for run in runs.values()]
    check_target(f"A step of {NUM_SOURCES} sources ÷ a step of 2", many / few, at_most=3)
    check_target(f"A step of one rank of {NUM_RANKS}, with num_targets, in ms", rank, at_most=5)
    print_table(f"A step of a mixture, at {length:,} tokens", ["", "ms"], zip(runs, map(figure, times), strict=True))


def unseen(folder: Path, lengths: np.ndarray, num_parts: int = 100, per_part: int = 10**5) -> None:
    """An eighth of each length gives documents about as long as web pages."""
    drawn = np.random.default_rng(0).choice(lengths // 8 + 1, per_part)
    corpus, table = ad.open_corpus(data.sparse_store(folder / "unseen", num_parts, drawn)), []
    for layout in (ad.pack, ad.blocks):
        batches = ad.Batches(layout(corpus, 4096), 512)
        run = timed(batches.unseen, batches.state_at(len(batches) // 2))
        assert 0.49 < run.result.num_tokens / corpus.num_tokens < 0.51, "It isn't the other half"
        check_target(f"unseen on {len(corpus):,} documents under {layout.__name__}, in s", run.seconds, at_most=10)
        table.append([layout.__name__, figure(run.seconds)])
    print_table(f"unseen, halfway through {len(corpus):,} documents", ["layout", "seconds"], table)


def broadcast_mask(batch: dict[str, Any]) -> np.ndarray:
    segments = batch["segment_ids"]
    columns = np.arange(segments.shape[-1])
    return (segments[:, :, None] == segments[:, None, :]) & (columns[:, None] >= columns)


def masks(corpus: ad.Corpus, length: int = 8192, num_rows: int = 16) -> None:
    batches = list(itertools.islice(ad.Batches(ad.pack(corpus, length), 2), num_rows // 2))
    makers = {OURS: partial(ad.attention_mask, kind="causal"), PLAIN: broadcast_mask}
    assert np.array_equal(*(make(batches[0]) for make in makers.values())), "They give other masks"

    def count(make: Any) -> int:
        return sum(len(make(batch)) for batch in batches)

    runs = race({name: partial(timed, count, make) for name, make in makers.items()}, 5)
    print_speeds(f"Causal masks in numpy, for packed rows of {length:,}", "rows/s", num_rows, runs, {PLAIN: 5})


def run(folder: Path) -> None:
    lengths = real_lengths()
    corpus = corpus_of(folder / "source-files", lengths, 3 * 10**8)
    balance(corpus)
    many_sources(folder, lengths)
    unseen(folder, lengths)
    masks(corpus)
