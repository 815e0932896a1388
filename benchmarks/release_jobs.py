"""The jobs that release.py times. They use only the first release's public names, so they run in either tree."""

import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import agnostic_data as ad


def tokenizing(source: str, tokenizer: str) -> Callable[[], int]:
    def work() -> int:
        with tempfile.TemporaryDirectory() as cache:
            return ad.tokenize(source, tokenizer, cache_dir=cache).num_tokens

    return work


def serving(source: str, tokenizer: str) -> Callable[[], int]:
    import agnostic_torch

    batches = ad.Batches(ad.blocks(ad.tokenize(source, tokenizer), 1024), 32, epochs=8, last="drop", format="xy")
    return lambda: sum(1 for _ in agnostic_torch.dataloader(batches))


def packing(source: str, tokenizer: str) -> Callable[[], int]:
    corpus = ad.tokenize(source, tokenizer)
    return lambda: sum(1 for _ in range(5) for _ in ad.Batches(ad.pack(corpus, 2048), 16))


if __name__ == "__main__":
    tree, job, *arguments = sys.argv[1:]
    assert Path(ad.__file__).is_relative_to(tree), f"agnostic_data came from {ad.__file__}"
    work = {"tokenizing": tokenizing, "serving": serving, "packing": packing}[job](*arguments)
    started = time.perf_counter()
    result = work()
    sys.stdout.buffer.write(pickle.dumps((time.perf_counter() - started, result)))
