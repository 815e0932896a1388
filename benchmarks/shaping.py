"""What filters, a map, views and extras cost."""

import itertools
import json
import os
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from benchmarks import data
from benchmarks.measuring import OURS, Run, check_target, figure, in_new_process, print_speeds, print_table, race, timed
from benchmarks.tokenizing import with_hash_of

BATCH, LENGTH, NUM_PARTS = 32, 1024, 10
LEAST_SCORE, LEAST_CHARACTERS = 1, 620


def write_shards(folder: Path, size: int) -> dict[str, Path]:
    """The same records in two formats. The scores are 0 to 4, in turn."""
    import pyarrow.parquet

    texts = data.texts_in(data.jsonl(folder, size))
    records = [{"text": text, "score": score} for text, score in zip(texts, itertools.cycle(range(5)))]
    paths = {"JSONL": folder / "scored.jsonl", "Parquet": folder / "scored.parquet"}
    paths["JSONL"].write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), paths["Parquet"], row_group_size=2000)
    return paths


def clean(record: dict[str, Any]) -> dict[str, Any] | None:
    text = record["text"].replace("\t", "    ").strip()
    return {"text": text} if len(text) >= LEAST_CHARACTERS else None


def ours(path: Path, definition: str, **shaping: Any) -> Run:
    with tempfile.TemporaryDirectory() as cache:
        run = timed(lambda: ad.tokenize(path, definition, cache_dir=cache, **shaping))
        return with_hash_of(run, run.result)


def with_datasets(path: Path, definition: str) -> Run:
    """Its quickest form: batched, on every core, and with one pass to clean and tokenize."""
    import datasets
    from transformers import PreTrainedTokenizerFast

    def work() -> datasets.Dataset:
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=definition, split_special_tokens=True)  # As we do.

        def encode(texts: list[str]) -> Any:
            kept = [record["text"] for text in texts if (record := clean({"text": text}))]
            return tokenizer(kept, add_special_tokens=False, return_attention_mask=False)

        records = datasets.Dataset.from_json(str(path), cache_dir=cache)
        good = records.filter(lambda scores: np.array(scores) >= LEAST_SCORE, input_columns="score", batched=True)
        return good.map(
            encode, input_columns="text", batched=True, remove_columns=good.column_names, num_proc=os.cpu_count()
        )

    with tempfile.TemporaryDirectory() as cache:
        run = timed(work)
        return with_hash_of(run, (chunk.flatten() for chunk in run.result.data["input_ids"].chunks))


def filter_map_and_tokenize(path: Path, definition: str) -> None:
    shaped = partial(ours, filters=[("score", ">=", LEAST_SCORE)], map=clean)
    peer = f"datasets' filter and map, num_proc={os.cpu_count()}"
    ways = {OURS: shaped, f"{OURS}, with map_version": partial(shaped, map_version="1"), peer: with_datasets}
    runs = race({name: partial(in_new_process, way, path, definition) for name, way in ways.items()}, rounds=2)
    megabytes = path.stat().st_size / 1e6
    print_speeds(f"Filter, map and tokenize {megabytes:.0f} MB of JSONL, GPT-2", "MB/s", megabytes, runs, {peer: 10})


def filters_alone(paths: dict[str, Path], definition: str) -> None:
    """The filter keeps every record, so that both sides tokenize the same text."""
    ways = {"plain": ours, "filtered": partial(ours, filters=[("score", ">=", 0)])}
    rows = []
    for kind, path in paths.items():
        runs = race({name: partial(in_new_process, way, path, definition) for name, way in ways.items()}, rounds=3)
        plain, filtered = (run.seconds for run in runs.values())
        cost = filtered / plain - 1
        check_target(f"{kind}: % of time added by a filter", 100 * cost, at_most=15)
        rows.append([kind, figure(plain), figure(filtered), f"{cost:+.1%}"])
    header = ["", "seconds without the filter", "seconds with it", "change"]
    print_table("Tokenizing with a filter that keeps every record", header, rows)


def making_views(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    store = data.sparse_store(folder / "to-view", NUM_PARTS, random.integers(1, 16, count // NUM_PARTS))
    half = data.sparse_store(folder / "to-join", NUM_PARTS // 2, random.integers(1, 16, count // NUM_PARTS))
    lengths, half_tokens = ad.open_corpus(store).lengths, ad.open_corpus(half).num_tokens
    mask, indices = random.random(count) < 0.9, random.permutation(count)
    views: dict[str, tuple[Callable[[], ad.Corpus], int]] = {
        "select, by a mask that keeps 90%": (lambda: ad.open_corpus(store).select(mask), lengths[mask].sum()),
        "select, by indices in a random order": (lambda: ad.open_corpus(store).select(indices), lengths.sum()),
        "concat, of two halves": (lambda: ad.concat([ad.open_corpus(half), ad.open_corpus(half)]), 2 * half_tokens),
        "shuffle": (lambda: ad.open_corpus(store).shuffle(0), lengths.sum()),
    }

    def use(make: Callable[[], ad.Corpus]) -> int:
        """Ask for all that a layout would, so that no work is put off until after the timing."""
        view = make()
        assert documents_of(view).fingerprint and len(view[-1])
        return view.num_tokens

    rows = []
    for name, (make, num_tokens) in views.items():
        run = timed(use, make)
        assert run.result == num_tokens, f"{name} has other documents"
        tracemalloc.start()
        use(make)
        peak = tracemalloc.get_traced_memory()[1] / count
        tracemalloc.stop()
        check_target(f"{name}: seconds", run.seconds, at_most=2)
        check_target(f"{name}: peak bytes a document", peak, at_most=16)
        rows.append([name, figure(run.seconds), figure(peak)])
    print_table(f"Making a view of {count:,} documents", ["", "seconds", "peak memory, bytes a document"], rows)


def _sum_of_ids(batches: ad.Batches) -> int:
    return sum(int(batch["input_ids"].sum(where=batch["segment_ids"] > 0)) for batch in batches)


def _epoch(batches: ad.Batches) -> Run:
    return timed(lambda: sum(1 for _ in batches))


def _ways_to_serve(corpus: ad.Corpus, layout: Callable[..., ad.Rows]) -> Iterator[tuple[str, ad.Batches]]:
    """Every view holds all the documents. `source` needs a mixture, so each goes through one."""
    indices, middle = np.random.default_rng(0).permutation(len(corpus)), len(corpus) // 2
    for name, view, extras in (
        ("plain", corpus, []),
        ("select, in a random order", corpus.select(indices), []),
        ("shuffle", corpus.shuffle(0), []),
        ("concat of two slices", ad.concat([corpus[middle:], corpus[:middle]]), []),
        ("extras: document, source and score", corpus, ["document", "source", "score"]),
    ):
        yield name, ad.Batches(ad.mix({"all": layout(view, LENGTH)}, when_exhausted="stop"), BATCH, extras=extras)


def serving(corpus: ad.Corpus) -> None:
    rows = []
    # A row of blocks ends wherever it is full, so the last token of the last document is only ever a target.
    expected = sum(int(ids.sum()) for ids in corpus) + len(corpus) * corpus.special.eos
    for kind, layout in {"pack": ad.pack, "blocks": partial(ad.blocks, tail="pad")}.items():
        ways = dict(_ways_to_serve(corpus, layout))
        for name, batches in ways.items():
            assert expected - _sum_of_ids(batches) in (0, corpus.special.eos), f"{name} serves other tokens"
        runs = race({name: partial(_epoch, batches) for name, batches in ways.items()}, 5, same_result=False)
        for name, run in runs.items():
            kept = runs["plain"].seconds / run.seconds
            if name != "plain":
                check_target(f"{kind}, {name}: % of the plain speed", 100 * kept, at_least=70)
            rows.append([kind, name, figure(corpus.num_tokens / 1e6 / run.seconds), f"{kept:.0%}"])
    header = ["layout", "corpus", "million tokens/s", "share of the plain corpus's speed"]
    print_table(f"Serving shuffled batches of {BATCH} × {LENGTH:,}", header, rows)


def run(folder: Path, size: int = data.TEXT_BYTES // 2, num_documents: int = 10**7) -> None:
    from huggingface_hub import hf_hub_download

    paths, definition = write_shards(folder, size), hf_hub_download(data.GPT2, "tokenizer.json")
    filter_map_and_tokenize(paths["JSONL"], definition)
    filters_alone(paths, definition)
    making_views(folder, num_documents)
    serving(ad.tokenize(paths["JSONL"], data.GPT2, columns=["score"]))
