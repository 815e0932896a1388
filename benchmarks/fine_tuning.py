"""Padded pairs against a per-row numpy collate."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import agnostic_data as ad
from benchmarks import data
from benchmarks.measuring import OURS, print_speeds, race_epochs

BATCH, LENGTH = 64, 512


def collated(pairs: list[tuple[np.ndarray, np.ndarray]], square: bool) -> Iterator[dict[str, np.ndarray]]:
    """What people write by hand: join, cut and pad each row, then derive the masks from the lengths."""
    order, columns = np.random.default_rng(0).permutation(len(pairs)), np.arange(LENGTH)
    for start in range(0, len(order), BATCH):
        rows, given, used = [], [], []
        for condition, target in (pairs[at] for at in order[start : start + BATCH]):
            ids = np.concatenate([condition, target])[:LENGTH]
            rows.append(np.concatenate([ids, np.zeros(LENGTH - len(ids), ids.dtype)]))
            given.append(len(condition))
            used.append(len(ids))
        valid, cond = columns < np.array(used)[:, None], columns < np.array(given)[:, None]
        batch = {
            "input_ids": np.stack(rows),
            "attention_mask": valid.astype(np.float32),
            "cond_seq_mask": cond.astype(np.float32),
        }
        if square:
            allowed = (cond[:, :, None] & cond[:, None]) | (~cond[:, :, None] & valid[:, None])
            batch["encoder_attention_mask"] = allowed.astype(np.float32)
        yield batch


def _pairs() -> None:
    path, count = data.SHARED / "gsm8k_test.jsonl", 1319 // BATCH * BATCH
    rows = ad.pad(ad.tokenize(path, data.GPT2, limit=count), LENGTH, eos=False, pad_id=0)
    sides = (
        [np.array(ids, np.int64) for ids in ad.tokenize(path, data.GPT2, schema=ad.Text(side), limit=count)]
        for side in ("question", "answer")
    )
    pairs, peer = list(zip(*sides, strict=True)), "a per-row numpy collate"
    for format, title, rounds, target in (
        ("conditional_flat", "flat masks", 51, 3),
        ("conditional", "the square mask", 7, 1),
    ):
        epochs = {
            OURS: partial(ad.Batches, rows, BATCH, format=format),
            peer: partial(collated, pairs, format == "conditional"),
        }
        names = list(next(epochs[peer]()))
        sums = [
            [sum(batch[name].sum(dtype=np.int64) for batch in epoch()) for name in names] for epoch in epochs.values()
        ]
        assert sums[0] == sums[1], "The two give other arrays"
        runs = race_epochs(epochs, rounds)
        print_speeds(
            f"An epoch of GSM8K pairs at 64 × 512, with {title}", "batches/s", count / BATCH, runs, {peer: target}
        )


def run(folder: Path) -> None:
    if not data.SHARED.exists():
        return print("\nThe fine-tuning benchmarks need ../shared/data, which is not here.")
    return _pairs()
