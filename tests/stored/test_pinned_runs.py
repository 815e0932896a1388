"""The batches and the saved state of each way to order rows or add noise, and the newer kinds of store.

The values in fixtures/runs.json and fixtures/concat-1 are not to be regenerated. A new kind of run adds an entry.
"""

import json

import numpy as np
import pytest
import xxhash

import agnostic_data as ad
from helpers import ROOT, chat, documents, texts, write_jsonl

FIXTURES = ROOT / "tests" / "fixtures"
HALVES = {"a": 1, "b": 1}
SENTINELS = range(99, 89, -1)
DENOISERS = [
    {"mode_id": 80, "weight": 2},
    {"mode_id": 81, "density": 0.5, "mean_span": 2},
    {"mode_id": 82, "density": 0.25, "mean_span": None},
]


def corpus(count=12, first=10):
    """Document n repeats the id `first` + n, from 1 to 5 times."""
    return ad.Corpus.from_tokens([[first + n] * (n * 3 % 5 + 1) for n in range(count)], eos=2)


def counting(count):
    return ad.Corpus.from_tokens([range(10, 10 + count)], eos=2)


def pairs():
    """Every pair has the same ids as one other, but its prompt ends elsewhere."""
    ids = [[10 + n // 2, 3, 4] for n in range(12)]
    cut = [(one[: 1 + n % 2], one[1 + n % 2 :]) for n, one in enumerate(ids)]
    return ad.Corpus.from_tokens([rest for _, rest in cut], conditions=[start for start, _ in cut])


def stream(folder, num_files=3):
    """A few eras, each made of slices from several files."""
    (folder / "source").mkdir()
    for file in range(num_files):
        numbers = range(file, 36, num_files)
        write_jsonl(folder / "source" / f"{file}.jsonl", [{"input_ids": [10 + n] * (1 + n % 3)} for n in numbers])
    return ad.stream(folder / "source", None, seed=2, era_bytes=240, cache_dir=folder / "cache")


def tokenized_stream(folder, record, **options):
    """A stream's state knows it by its schema and its options, so each schema is pinned."""
    source = write_jsonl(folder / "a.jsonl", [{**record(letter), "n": n} for n, letter in enumerate("abcd")])
    return run(ad.pad(ad.stream(source, "bytes", cache_dir=folder / "cache", **options), 5), epochs=1)


def preferences(folder):
    records = [{"prompt": "p", "chosen": chosen, "rejected": rejected} for chosen in "abc" for rejected in "xyz"]
    return ad.tokenize(records, "bytes", cache_dir=folder)


def code(folder):
    noise = ad.FillInMiddle("\1", "\2", "\3", rate=0.7, seed=3, max_bytes=12)
    records = [{"text": "x = 1\ny = 22\nz = é\nreturn x + y\n"}, {"text": "pass"}, {"text": "import this"}]
    return ad.tokenize(records, "bytes", map=noise, cache_dir=folder)


def firsts(view):
    """Batches that show the first id of each of a view's documents, in order."""
    return ad.Batches(ad.pad(view, 1, overflow="truncate"), max(len(view) // 2, 1), shuffle=False)


def run(rows, batch_size=2, **options):
    return ad.Batches(rows, batch_size, seed=7, **{"epochs": 2, **options})


def mixed(rows, **options):
    return ad.mix({"a": rows, "b": ad.pad(corpus(3, first=60), rows.length)}, {"a": 2, "b": 1}, **options)


# Each takes an empty folder.
RUNS = {
    "reshuffled blocks": lambda _: run(ad.blocks(corpus(), 8, reshuffle=True, tail="drop")),
    "reshuffled blocks, local shuffle": lambda _: run(
        ad.blocks(ad.concat([corpus(5), corpus(5, first=30)]), 6, reshuffle=True, tail="drop"), shuffle="local"
    ),
    "reshuffled blocks in a mixture": lambda _: run(
        mixed(ad.blocks(corpus(6), 6, reshuffle=True, tail="drop"), num_rows=9), 3
    ),
    "overlap as context": lambda _: run(ad.blocks(counting(12), 4, stride=3, overlap="context", tail="pad")),
    "length schedule": lambda _: run(ad.pack(corpus(), 8), length={0: 2, 1: 4, 3: 8}),
    "length schedule with noise": lambda _: run(
        ad.blocks(counting(32), 8), length={0: 4, 2: 8}, transform=ad.MaskedLM(3, 9, probability=0.5)
    ),
    "skipped steps": lambda _: run(ad.pad(corpus(), 1, overflow="truncate"), 3, skip=[(1, 2), (3, 5)]),
    "corpus.shuffle": lambda _: firsts(corpus().shuffle(7)),
    "corpus.shuffle, large": lambda _: firsts(corpus(5000).shuffle(7).select(range(8))),
    "select": lambda _: firsts(corpus().select([7, 0, 7, 3])),
    "split by record": lambda _: firsts(corpus().chunk(2).split(HALVES, seed=1, by="record")["a"]),
    "split by content": lambda _: firsts(corpus().split(HALVES, seed=1, by="content")["a"]),
    "split of pairs by content": lambda _: run(ad.pad(pairs().split(HALVES, by="content")["a"], 3), shuffle=False),
    "split of preferences by content": lambda folder: run(
        ad.pad(preferences(folder).split(HALVES, by="content")["a"], 3), epochs=1
    ),
    "split of a split": lambda _: firsts(corpus(30).split(HALVES, by="record")["a"].split(HALVES, by="record")["a"]),
    "unique": lambda _: firsts(ad.Corpus.from_tokens([[n * n % 7 + 3] for n in range(12)]).unique()),
    "concat": lambda _: run(ad.pack(ad.concat([corpus(4), corpus(8, first=30).select([5, 1, 6])]), 8)),
    "split of a concat": lambda _: firsts(ad.concat([corpus(8), corpus(8, first=30)]).split(HALVES)["a"]),
    "mixture by tokens": lambda _: run(mixed(ad.pack(corpus(), 8), by="tokens", num_rows=9), 3, epochs=1),
    "mixture sorted by length": lambda _: run(mixed(ad.pad(corpus(), 6), num_rows=7), group_by_length=8, epochs=1),
    "stream, packed": lambda folder: run(ad.pack(stream(folder), 8), 3),
    "stream, reshuffled blocks": lambda folder: run(ad.blocks(stream(folder), 6, reshuffle=True, tail="drop"), 3),
    "stream, local shuffle": lambda folder: run(ad.pack(stream(folder), 8), 3, shuffle="local", epochs=1),
    "stream of many files": lambda folder: run(ad.pack(stream(folder, 36), 8), 3, epochs=1),
    "stream in a mixture": lambda folder: run(mixed(ad.pad(stream(folder), 3, pad_id=2), num_rows=66), 11, epochs=1),
    "stream of text, filtered": lambda folder: tokenized_stream(
        folder, lambda letter: {"text": letter}, filters=[("n", ">", 0)], columns=["n"]
    ),
    "stream of pairs": lambda folder: tokenized_stream(folder, lambda letter: {"input": "q", "output": letter}),
    "stream of chats": lambda folder: tokenized_stream(
        folder, lambda letter: chat("q", letter), schema=ad.Chat(template={"user": "U", "assistant": "A"})
    ),
    "MaskedLM on packed rows": lambda _: run(
        ad.pack(corpus(6), 8), transform=ad.MaskedLM(3, 9, probability=0.6, keep=[2])
    ),
    "SpanCorruption": lambda _: run(ad.blocks(counting(48), 12), transform=ad.SpanCorruption(SENTINELS, 2, 0.4, 2)),
    "SpanCorruption around EOS": lambda _: run(
        ad.blocks(corpus(), 12, tail="drop"), transform=ad.SpanCorruption(SENTINELS, 2, 0.4, 2)
    ),
    "SpanCorruption's mixture": lambda _: run(
        ad.blocks(counting(48), 12), transform=ad.SpanCorruption(SENTINELS, 2, settings=DENOISERS)
    ),
    "MaskedDiffusion": lambda _: run(ad.pack(corpus(6), 8), transform=ad.MaskedDiffusion(3)),
    "MaskedDiffusion in blocks": lambda _: run(ad.blocks(counting(32), 8), transform=ad.MaskedDiffusion(3, block=4)),
    "FillInMiddle": lambda folder: run(ad.pad(code(folder), 16), epochs=1),
}


def pinned_fields(batch):
    """The ids and what is learned, with each field's rows on one line."""
    names = [name for name in sorted(batch) if name.endswith(("input_ids", "labels", "loss_weights"))]
    return [" | ".join(" ".join(f"{value:.4g}" for value in row) for row in batch[name].tolist()) for name in names]


def in_any_order(steps):
    """Each step's rows, sorted. A row keeps its fields together."""
    return [sorted(zip(*(field.split(" | ") for field in step), strict=True)) for step in steps]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_keeps_its_batches_and_goes_on_from_its_saved_state(name, tmp_path):
    pinned = json.loads((FIXTURES / "runs.json").read_text())[name]
    batches, step = RUNS[name](tmp_path), pinned["step"]
    resumed = iter(batches)
    resumed.set_state(pinned["state"])
    compared = in_any_order if isinstance(batches.rows, ad.Mix) else list  # A mixture's step may start at any row.
    assert compared(map(pinned_fields, resumed)) == compared(pinned["batches"][step:])
    assert compared(map(pinned_fields, batches)) == compared(pinned["batches"])
    resumed.set_state(pinned["state"])
    assert batches.state_at(step) == resumed.get_state()


def joined():
    """What fixtures/concat-1 was saved from. Its members are a store, and chunks of a split of another store."""
    first = ad.tokenize([{"text": "ab", "n": 0}, {"text": "cde", "n": 1}], "bytes", columns=["n"])
    records = [{"text": letter * 3, "n": n} for n, letter in enumerate("fghijk", 2)]
    second = ad.tokenize(records, "bytes", columns=["n"]).split(HALVES, by="record")["a"].chunk(2)
    return ad.concat([first, second])


@pytest.mark.parametrize("opened", [lambda: ad.open_corpus(FIXTURES / "concat-1"), joined], ids=["stored", "rebuilt"])
def test_a_saved_concat_keeps_its_origins_its_splits_and_its_state(opened):
    corpus, pinned = opened(), json.loads((FIXTURES / "concat-1.json").read_text())
    assert described(corpus) == pinned["corpus"]
    resumed = iter(run(ad.pad(corpus, 4), shuffle="local"))
    resumed.set_state(pinned["state"])
    assert list(map(pinned_fields, resumed)) == pinned["rest"]


def described(corpus):
    splits = {None: "chunk", "record": "record", "content": "chunk_content"}
    return {
        "texts": texts(corpus),
        "lines": [corpus.origin(document).line for document in range(len(corpus))],
        "records": [corpus.record(document)["text"] for document in range(len(corpus))],
        "column": corpus.column("n").tolist(),
        **{f"split by {name}": documents(corpus.split(HALVES, by=by)["a"]) for name, by in splits.items()},
    }


def test_a_large_files_sums_are_as_the_manual_describes(tmp_path):
    ad.Corpus.from_tokens([np.arange(70_000)]).save(tmp_path)
    (tokens,) = tmp_path.glob("*.tokens")
    data = tokens.read_bytes()
    sums = [xxhash.xxh3_64_intdigest(data[start : start + 4096]) for start in range(0, len(data), 4096)]
    assert np.fromfile(tmp_path / f"{xxhash.xxh3_128_hexdigest(data)}.sums", ">u8").tolist() == sums
