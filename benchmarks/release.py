"""This tree against the last release, on the same work in the same run. It needs the git history."""

import csv
import json
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.measuring import Run, check_target, figure, print_table, race
from benchmarks.release_jobs import JOBS

RELEASE = "27ed50d"
ROOT = Path(__file__).parents[1]
ROUNDS = 3
_NUM_ID_ROWS = 20_000


def _run_in(tree: Path, *arguments: object) -> Run:
    """Time one job in a new process that imports the library from `tree`."""
    environment = {**os.environ, "PYTHONPATH": f"{tree}{os.pathsep}{tree / 'adapters'}"}
    command = [sys.executable, ROOT / "benchmarks" / "release_jobs.py", tree, *arguments]
    output = subprocess.run(list(map(str, command)), env=environment, check=True, stdout=subprocess.PIPE).stdout
    return Run(*pickle.loads(output))


def _write_sources(folder: Path, texts: list[str]) -> None:
    import pyarrow.parquet

    texts = [text for text in texts if "<|" not in text]  # The release reads such spellings as special tokens.
    (folder / "text.txt").write_text("".join(texts), encoding="utf-8")
    with (folder / "text.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    for name, records in {
        "text.jsonl": ({"text": text, "score": number % 10} for number, text in enumerate(texts)),
        "pairs.jsonl": ({"prompt": text[:200], "completion": f"{text[200:]}."} for text in texts),
    }.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    ids = np.random.default_rng(0).integers(0, 50_000, (_NUM_ID_ROWS, 500))
    columns = {"input_ids": list(ids), "labels": list(np.where(np.arange(500) < 100, -100, ids))}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "ids.parquet", row_group_size=1000)


def run(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    released = folder / "release"
    released.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
    _write_sources(released, data.texts_in(data.jsonl(folder, 40 * 10**6)))
    tokenizer, trees, rows = hf_hub_download(data.GPT2, "tokenizer.json"), {"now": ROOT, RELEASE: released}, []
    for job in JOBS:
        runs = race({name: partial(_run_in, tree, job, released, tokenizer) for name, tree in trees.items()}, ROUNDS)
        now, then = (runs[name].seconds for name in trees)
        check_target(f"{job}: our speed ÷ {RELEASE}'s", then / now, at_least=5 if job.startswith("Ids") else 1)
        rows.append([job, figure(now), figure(then), figure(then / now)])
    print_table("Against version 0.1, on 40 MB of text", ["", "seconds now", "seconds in 0.1", "speed-up"], rows)
