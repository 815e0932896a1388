"""JSONL to tokens on disk. Each run is a new process, and its time includes loading the tokenizer but not imports."""

import importlib
import os
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import agnostic_data as ad
from agnostic_data.hashing import Hasher
from benchmarks import data
from benchmarks.measuring import OURS, Run, in_new_process, print_speeds, race, timed
from benchmarks.peak_memory import memory

_BATCH = 512


def with_hash_of(run: Run, arrays: Iterable[Any]) -> Run:
    """The result becomes a hash of all the ids, so every contender must give exactly the same ones."""
    peak, hasher = memory("VmHWM"), Hasher()
    for ids in arrays:
        hasher.update(np.asarray(ids, np.uint32))
    return Run(run.seconds, hasher.hexdigest(), peak)


def ours(path: Path, definition: str) -> Run:
    for module in ("fastokens", "tokenizers", *["pyarrow.parquet"] * (path.suffix == ".parquet")):
        importlib.import_module(module)  # No contender's imports are timed.
    tokenize = ad.tokenize
    with tempfile.TemporaryDirectory() as cache:
        run = timed(lambda: tokenize(path, definition, cache_dir=cache))
        return with_hash_of(run, run.result)


def datasets_map(path: Path, definition: str, processes: int | None) -> Run:
    import datasets
    from transformers import PreTrainedTokenizerFast

    def work() -> datasets.Dataset:
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=definition, split_special_tokens=True)  # As we do.
        encode = partial(tokenizer, add_special_tokens=False, return_attention_mask=False)
        records = datasets.Dataset.from_json(str(path), cache_dir=cache)
        return records.map(encode, input_columns="text", batched=True, remove_columns="text", num_proc=processes)

    with tempfile.TemporaryDirectory() as cache:
        run = timed(work)
        return with_hash_of(run, (chunk.flatten() for chunk in run.result.data["input_ids"].chunks))


def datasets_map_with_fastokens(path: Path, definition: str) -> Run:
    """datasets on the engine that we use, which shows how much of our lead is the engine's."""
    import datasets
    import fastokens
    import pyarrow

    def work() -> datasets.Dataset:
        engine = fastokens.Tokenizer.from_file(definition)

        def encode(batch: pyarrow.Table) -> pyarrow.Table:
            ids, offsets = engine.encode_batch_flat(batch["text"].to_pylist())
            column = pyarrow.ListArray.from_arrays(np.frombuffer(offsets, np.int64), np.frombuffer(ids, np.int32))
            return pyarrow.table({"input_ids": column})

        read = datasets.Dataset.from_parquet if path.suffix == ".parquet" else datasets.Dataset.from_json
        records = read(str(path), cache_dir=cache).with_format("arrow")
        # With a fingerprint given, datasets doesn't try to pickle the engine.
        return records.map(encode, batched=True, remove_columns="text", new_fingerprint="tokenized")

    with tempfile.TemporaryDirectory() as cache:
        run = timed(work)
        return with_hash_of(run, (chunk.flatten() for chunk in run.result.data["input_ids"].chunks))


def bare_engine(path: Path, definition: str) -> Run:
    """The text is already in memory, and nothing is written."""
    import tokenizers

    texts = data.texts_in(path)
    batches = [texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH)]

    def by_tokenizers() -> list[list[int]]:
        engine = tokenizers.Tokenizer.from_file(definition)
        engine.encode_special_tokens = True  # A special token's spelling stays text, as with us.
        return [one.ids for batch in batches for one in engine.encode_batch_fast(batch, add_special_tokens=False)]

    run = timed(by_tokenizers)
    return with_hash_of(run, run.result)


def run(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    one, several = "datasets.map", f"datasets.map, num_proc={os.cpu_count()}"
    mapping = {one: partial(datasets_map, processes=None), several: partial(datasets_map, processes=os.cpu_count())}
    path, definition = data.jsonl(folder, data.TEXT_BYTES // 2), hf_hub_download(data.SMOL, "tokenizer.json")
    contenders = {who: partial(in_new_process, how, path, definition) for who, how in {OURS: ours, **mapping}.items()}
    runs = race(contenders, rounds=5)
    print_speeds("Tokenizing 64 MB of JSONL, SmolLM2", "MB/s", path.stat().st_size / 1e6, runs, {one: 10, several: 10})
