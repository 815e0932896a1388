"""The jobs that release.py times. They use only the last release's public names, so they run in either tree."""

import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import agnostic_data as ad


def tokenizing(name: str, folder: Path, tokenizer: str | None, **options: Any) -> Callable[[], int]:
    tokenize = ad.tokenize

    def work() -> int:
        with tempfile.TemporaryDirectory() as cache:
            return tokenize(folder / name, tokenizer, cache_dir=cache, **options).num_tokens

    return work


def serving(folder: Path, tokenizer: str) -> Callable[[], int]:
    import agnostic_torch

    rows = ad.blocks(ad.tokenize(folder / "text.jsonl", tokenizer), 1024)
    batches = ad.Batches(rows, 32, epochs=8, last="drop", format="xy")
    return lambda: sum(1 for _ in agnostic_torch.dataloader(batches))


def packing(folder: Path, tokenizer: str) -> Callable[[], int]:
    corpus = ad.tokenize(folder / "text.jsonl", tokenizer)
    return lambda: sum(1 for _ in range(5) for _ in ad.Batches(ad.pack(corpus, 2048), 16))


def stripped(record: dict[str, Any]) -> dict[str, Any]:
    return {"text": record["text"].strip()}


JOBS: dict[str, Callable[[Path, str], Callable[[], int]]] = {
    "JSONL": partial(tokenizing, "text.jsonl"),
    "CSV": partial(tokenizing, "text.csv"),
    "Lines of text": partial(tokenizing, "text.txt", schema=ad.Text(per="line")),
    "Pairs": partial(tokenizing, "pairs.jsonl"),
    "A filter": partial(tokenizing, "text.jsonl", filters=[("score", ">", 0)]),
    "A map": partial(tokenizing, "text.jsonl", map=stripped),
    "Ids with labels, from Parquet": lambda folder, _: tokenizing("ids.parquet", folder, None),
    "Serving blocks through the DataLoader": serving,
    "Planning and serving packed rows": packing,
}

if __name__ == "__main__":
    tree, job, folder, tokenizer = sys.argv[1:]
    assert Path(ad.__file__).is_relative_to(tree), f"agnostic_data came from {ad.__file__}"
    work = JOBS[job](Path(folder), tokenizer)
    started = time.perf_counter()
    result = work()
    sys.stdout.buffer.write(pickle.dumps((time.perf_counter() - started, result)))
