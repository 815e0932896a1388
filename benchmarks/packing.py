"""Packed rows of 2,048 with all their fields, planning included; and planning alone."""

import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import agnostic_data as ad
from agnostic_data.ragged import offsets_of
from benchmarks import data
from benchmarks.measuring import OURS, Run, check_target, figure, print_speeds, print_table, race, timed
from benchmarks.serving import zephon_pipeline

BATCH, LENGTH, EOS = 32, 2048, 50256


def ours(corpus: ad.Corpus) -> ad.Batches:
    return ad.Batches(ad.pack(corpus, LENGTH), BATCH)


def with_grain(documents: list[np.ndarray]) -> Any:
    """It gives ids, segment ids and positions. Targets and weights would cost it more."""
    import grain

    source = grain.MapDataset.source([{"input_ids": ids} for ids in documents]).shuffle(0)
    stream = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packed = grain.experimental.FirstFitPackIterDataset(
        stream, length_struct={"input_ids": LENGTH}, num_packing_bins=128
    )
    return packed.batch(BATCH, batch_fn=partial(grain.experimental.batch_and_pad, batch_size=BATCH))


def with_zephon(pipeline: Any) -> Iterator[Any]:
    packed = pipeline().pack_flat(LENGTH, num_bins=16, pad_token_id=0).batch(BATCH, drop_last=False)
    return (batch.to_training(dtype=np.int32) for batch in packed)


def _real_ids(batches: Iterable[Any]) -> int:
    """Their sum, which padding with 0 or with EOS leaves alone."""
    return sum(int(ids[ids != EOS].sum()) for ids in (np.asarray(batch["input_ids"]) for batch in batches))


def _compare(title: str, corpus: ad.Corpus, epochs: dict[str, Any], targets: dict[str, float]) -> None:
    sums = {name: _real_ids(epoch()) for name, epoch in epochs.items()}
    assert len(set(sums.values())) == 1, f"These did not serve the same tokens: {sums}"

    def drain(epoch: Any) -> None:
        for batch in epoch():
            if hasattr(batch["input_ids"], "block_until_ready"):
                batch["input_ids"].block_until_ready()

    runs = race({name: partial(timed, drain, epoch) for name, epoch in epochs.items()}, 3)
    print_speeds(title, "million tokens/s", (corpus.num_tokens + len(corpus)) / 1e6, runs, targets)


def _for_peers(corpus: ad.Corpus) -> list[np.ndarray]:
    """In memory, with EOS added and already split to fit, all of which ours does on the clock."""
    framed = (np.append(ids, np.int32(EOS)) for ids in corpus)
    return [ids[start : start + LENGTH] for ids in framed for start in range(0, len(ids), LENGTH)]


def run(folder: Path) -> None:
    import jax

    import agnostic_jax

    usual = ad.tokenize(data.jsonl(folder), data.GPT2, limit=40_000)
    ad.tokenize(data.jsonl(folder), data.GPT2, limit=8000).chunk(30).save(folder / "short")
    for corpus, target in ((usual, 30), (ad.open_corpus(folder / "short"), 10)):
        documents = _for_peers(corpus)
        peers = {
            "Grain's first-fit": partial(with_grain, documents),
            "Zephon's first-fit": partial(with_zephon, zephon_pipeline(documents)),
        }
        title = f"Packed rows of 2,048 from documents of {corpus.num_tokens / len(corpus):.0f} tokens"
        _compare(title, corpus, {OURS: partial(ours, corpus), **peers}, dict.fromkeys(peers, target))

    sharding, documents = (
        jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("data",)), jax.P("data")),
        _for_peers(usual),
    )
    peer = "Grain's first-fit, then device_put"
    epochs = {
        OURS: lambda: agnostic_jax.dataset(ours(usual), sharding),
        peer: lambda: with_grain(documents).map(lambda batch: jax.device_put(batch, sharding)),
    }
    _compare("Packed rows to 8 simulated JAX devices", usual, epochs, {peer: 10})
    _fill(folder)
    _plan(folder, np.minimum(data.corpus(folder).lengths[:100_000], LENGTH - 1))


def _fill(folder: Path) -> None:
    """Best-fit closes gaps with short documents, and the benchmark's text has none under 600 characters."""
    sources = {
        "Python source, in documents of at least 600 characters": (data.jsonl(folder), None),
        "torch's source files, whole": (f"{data.PACKAGES}/torch/**/*.py", None),
        "WikiText-2, by line": (sorted(data.SHARED.glob("wikitext2_*.txt")), ad.Text(per="line")),
    }
    rows = []
    for name, (source, schema) in list(sources.items())[: 2 + data.SHARED.exists()]:
        corpus = ad.tokenize(source, data.GPT2, schema=schema)
        packed = ad.pack(corpus, LENGTH)
        fill, fewest = packed.stats.fill, -(-(corpus.num_tokens + np.count_nonzero(corpus.lengths)) // LENGTH)
        check_target(f"{name}: % fill", 100 * fill, at_least=99.9)
        rows.append((name, f"{len(packed):,}", f"{fewest:,}", f"{fill:.3%}"))
    print_table("How full packed rows of 2,048 are", ("", "rows", "rows if there were no padding", "fill"), rows)


def _plan(folder: Path, lengths: np.ndarray) -> None:
    import datasets
    import pyarrow
    import trl

    def plan(store: Path) -> Run:
        shutil.rmtree(folder / "planning", ignore_errors=True)
        return timed(lambda: len(ad.pack(ad.open_corpus(store, cache_dir=folder / "planning"), LENGTH)))

    offsets = offsets_of(np.tile(lengths + 1, 10))
    column = pyarrow.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.uint16))
    dataset = datasets.Dataset(pyarrow.table({"input_ids": column}), fingerprint="made-up")
    peer, ten = "TRL's best-fit, which copies the tokens too", f"{OURS}, on ten million documents"
    contenders = {
        OURS: partial(plan, data.sparse_store(folder / "million", 10, lengths)),
        peer: partial(timed, lambda: len(trl.pack_dataset(dataset, LENGTH, "bfd"))),
        ten: partial(plan, data.sparse_store(folder / "ten-million", 100, lengths)),
    }
    runs = race(contenders, 3, same_result=False)
    faster, growth = runs[peer].seconds / runs[OURS].seconds, runs[ten].seconds / runs[OURS].seconds
    check_target("planning: our speed ÷ TRL's", faster, at_least=100)
    check_target("planning: our rows ÷ TRL's", runs[OURS].result / runs[peer].result, at_most=1)
    check_target("planning: time for ten million documents ÷ for one million", growth, at_most=13)
    rows = [(name, figure(run.seconds), f"{run.result:,}") for name, run in runs.items()]
    print_table("Planning how to pack a million documents", ("", "seconds", "packed rows"), rows)
