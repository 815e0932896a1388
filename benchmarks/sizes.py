"""Whether time per byte and memory stay level from 100 MB to 1 GB, and what the cache saves."""

import itertools
import json
import shutil
from functools import partial
from pathlib import Path

import agnostic_data as ad
from benchmarks import data
from benchmarks.measuring import Run, figure, in_new_process, print_table, race, timed, verdict

SIZES, NUM_FILES = (10**8, 10**9), 10_000


def write_source(folder: Path, shape: str, size: int, texts: list[str]) -> Path:
    """1 GB repeats the text, so each document is numbered: equal stretches would be tokenized only once."""
    numbered = (f"{number} {text}" for number, text in enumerate(itertools.cycle(texts)))
    count = NUM_FILES if shape == "small files" else 1
    (source := folder / f"{shape}-{size}").mkdir()
    for number in range(count):
        with (source / f"{number:05}.{'jsonl' if shape == 'JSONL' else 'txt'}").open("w", encoding="utf-8") as file:
            left = size // count
            while left > 0:
                left -= file.write(json.dumps({"text": next(numbered)}) + "\n" if shape == "JSONL" else next(numbered))
    return source


def build(source: Path, cache: Path, fresh: bool) -> Run:
    if fresh:
        shutil.rmtree(cache, ignore_errors=True)
    return timed(lambda: ad.tokenize(source, data.GPT2, cache_dir=cache).num_tokens)


def run(folder: Path) -> None:
    texts, rows, cache = data.texts_in(data.jsonl(folder)), [], folder / "sizes-cache"
    for shape in ("JSONL", "one text file", "small files"):
        sources = {size: write_source(folder, shape, size, texts) for size in SIZES}
        runs = race(
            {
                size: partial(
                    in_new_process, build, sources[size], cache if size == SIZES[1] else folder / "smaller", True
                )
                for size in SIZES
            },
            3,
            False,
        )
        small, large = (
            sum(file.stat().st_size for file in sources[size].iterdir()) / 1e6 / runs[size].seconds for size in SIZES
        )
        peak, built = max(run.peak_bytes for run in runs.values()) / 1e6, runs[SIZES[1]].seconds
        hit = in_new_process(build, sources[SIZES[1]], cache, False).seconds / built
        added = ""
        if shape == "small files":
            (sources[SIZES[1]] / "05000b.txt").write_text("".join(texts[:100]), encoding="utf-8")
            before = set(cache.glob("*/*.tokens"))
            seconds = in_new_process(build, sources[SIZES[1]], cache, False).seconds
            new = [path for path in set(cache.glob("*/*.tokens")) - before if path.stat().st_nlink == 1]
            share = sum(path.stat().st_size for path in new) / (2 * runs[SIZES[1]].result)
            added = f"{share:.1%} tokenized again, in {seconds / built:.0%} of the time"
        ratio = max(small / large, large / small)
        level, bounded = verdict(figure(ratio), ratio <= 1.3), verdict(f"{peak:.0f}", peak < 400)
        rows.append([shape, figure(small), figure(large), level, bounded, verdict(f"{hit:.1%}", hit < 0.05), added])
        for source in sources.values():
            shutil.rmtree(source)
    header = [
        "",
        "MB/s at 100 MB",
        "MB/s at 1 GB",
        "ratio, within 1.3",
        "peak MB, under 400",
        "cache hit, under 5%",
        "one more file",
    ]
    print_table(f"From 100 MB to 1 GB, GPT-2 ({NUM_FILES:,} small files)", header, rows)
