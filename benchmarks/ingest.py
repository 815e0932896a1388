"""Files of each kind to tokens on disk, beside the fastest peers. It is measured as `tokenizing` is."""

import itertools
import resource
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import agnostic_data as ad
from benchmarks import data
from benchmarks.measuring import OURS, Run, check_target, figure, in_new_process, print_table, race, timed
from benchmarks.peak_memory import memory
from benchmarks.tokenizing import datasets_map_with_fastokens, ours, with_hash_of

GIGATOKEN, DATASETS = "gigatoken", "datasets.map with fastokens"
# Each source's file name, its MB of text, the characters in a record, and the ratio wanted against the faster peer.
SOURCES = {
    "500 MB of JSONL, 2 kB a record": ("long.jsonl", 500, 2000, 1.5),
    "120 MB of JSONL, 80 bytes a record": ("short.jsonl", 120, 80, 0.8),
    "120 MB in Parquet, 80 bytes a record": ("short.parquet", 120, 80, 0.8),
    "60 MB of JSONL, 2 kB a record": ("small.jsonl", 60, 2000, 0.8),
    "The same, gzipped": ("small.jsonl.gz", 60, 2000, 0.8),
}


def records(text: str, megabytes: int, characters: int) -> Iterator[str]:
    """Beyond the text's end it repeats, so each record is numbered: equal stretches would be tokenized only once."""
    starts = itertools.cycle(range(0, len(text) - characters, characters))
    for number, start in zip(range(megabytes * 10**6 // characters), starts, strict=False):
        yield f"{number} {text[start : start + characters]}"[:characters]


def gigatoken_to_disk(path: Path, definition: str) -> Run:
    """As Megatron's tools/preprocess_data_fast.py uses it: all the ids, then the documents' lengths."""
    import awkward
    import gigatoken

    def work() -> np.ndarray:
        source = gigatoken.ParquetFileSource if path.suffix == ".parquet" else gigatoken.JsonlFileSource
        documents = gigatoken.Tokenizer(definition).encode_files(source([str(path)]))
        ids = awkward.to_numpy(awkward.flatten(documents)).astype(np.uint16)
        ids.tofile(f"{folder}/tokens.bin")
        awkward.to_numpy(awkward.num(documents)).tofile(f"{folder}/tokens.idx")
        return ids

    with tempfile.TemporaryDirectory() as folder:
        run = timed(work)
        return with_hash_of(run, [run.result])


def parents_share(path: Path, definition: str) -> Run:
    """The share of all CPU time that the calling process takes, when worker processes do the work."""

    def seconds() -> np.ndarray:
        return np.array([sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)])

    tokenize, before = ad.tokenize, seconds()
    with tempfile.TemporaryDirectory() as cache:
        run = timed(lambda: tokenize(path, definition, cache_dir=cache, executor="processes"))
        own, workers = seconds() - before
    return Run(run.seconds, own / (own + workers))


def reading_records(path: Path) -> Run:
    """The seconds that `corpus.record` takes, in order and at random."""
    corpus = ad.tokenize(path, "bytes")
    corpus.record(0)
    orders = range(len(corpus) // 2, len(corpus) // 2 + 10_000), np.random.default_rng(0).integers(0, len(corpus), 500)
    return Run(0, [timed(list, map(corpus.record, order)).seconds / len(order) for order in orders])


def twenty_streams(path: Path, definition: str) -> Run:
    streams = [ad.stream(path, definition, seed=seed, era_bytes=1 << 20) for seed in range(20)]
    ad.Batches(
        ad.mix({str(n): ad.pack(one, 1024) for n, one in enumerate(streams)}, dict.fromkeys(map(str, range(20)), 1)), 40
    )[0]
    return Run(0, memory("VmHWM"))


def run(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    definition, text = hf_hub_download(data.GPT2, "tokenizer.json"), "".join(data.texts_in(data.jsonl(folder)))
    text = text.replace("<|endoftext|>", "")  # The peers would read it as the special token.
    (own := folder / "ingest").mkdir()
    ways, rows = {OURS: ours, GIGATOKEN: gigatoken_to_disk, DATASETS: datasets_map_with_fastokens}, []
    for title, (name, megabytes, characters, wanted) in SOURCES.items():
        path = data.write_texts(own / name, records(text, megabytes, characters))
        runs = race({who: partial(in_new_process, how, path, definition) for who, how in ways.items()}, 3)
        ratio = min(runs[GIGATOKEN].seconds, runs[DATASETS].seconds) / runs[OURS].seconds
        check_target(f"{title}: our speed ÷ the faster peer's", ratio, at_least=wanted)
        check_target(f"{title}: peak memory, MB", runs[OURS].peak_bytes / 1e6, at_most=400)
        cells = [f"{figure(megabytes / one.seconds)} in {one.peak_bytes / 1e6:,.0f} MB" for one in runs.values()]
        rows.append([title, *cells, f"{figure(ratio)}×"])
    print_table("MB of text a second, and peak memory, GPT-2", ["", *ways, "our speed ÷ the faster peer's"], rows)

    in_order, at_random = in_new_process(reading_records, own / "long.jsonl").result
    streams = in_new_process(twenty_streams, own / "small.jsonl", definition).result
    shutil.rmtree(own)
    share = in_new_process(
        parents_share, data.write_texts(folder / "2-gb.jsonl", records(text, 2000, 2000)), definition
    ).result
    figures = [
        ("The calling process's share of the CPU time on 2 GB, with worker processes, %", 100 * share, 5),
        ("corpus.record in order, on 500 MB, ms", 1e3 * in_order, 0.1),
        ("corpus.record at random, ms", 1e3 * at_random, 2),
        ("Peak memory of twenty streams on one tokenizer, MB", streams / 1e6, 400),
    ]
    for what, value, most in figures:
        check_target(what, value, at_most=most)
    print_table(
        "Many cores, records and streams", ["", "measured"], [(what, figure(value)) for what, value, _ in figures]
    )
