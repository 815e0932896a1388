"""Noise against a per-row numpy version and transformers' collator, and each transform's speed through `Batches`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import agnostic_data as ad
from benchmarks import data
from benchmarks.measuring import OURS, check_target, figure, print_speeds, print_table, race, race_epochs, timed

BATCH, LENGTH, ROUNDS = 64, 512, 5
EOS, MASK, VOCAB_SIZE = 50256, 50257, 50400
SENTINELS = range(VOCAB_SIZE - 1, MASK, -1)
DENSITY, MEAN_SPAN, IGNORED = 0.15, 3, -100
Batch = Mapping[str, Any]
Epoch = Callable[[], Iterable[Batch]]


def _runs(total: int, count: int, random: np.random.Generator) -> np.ndarray:
    """The lengths of `count` runs that add up to `total`."""
    return np.diff(np.sort(random.permutation(total - 1)[: count - 1]) + 1, prepend=0, append=total)


def corrupt_row(row: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    num_noise = round(len(row) * DENSITY)
    num_spans = round(num_noise / MEAN_SPAN)
    lengths = np.stack([_runs(size, num_spans, random) for size in (len(row) - num_noise, num_noise)], axis=1).ravel()
    is_noise = np.repeat(np.arange(2 * num_spans) % 2 == 1, lengths)
    starts = (np.cumsum(lengths) - lengths).reshape(-1, 2)
    sentinels = SENTINELS[0] - np.arange(num_spans)

    def keeping(kept: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        ids = row.astype(np.int64)
        ids[gaps], kept[gaps] = sentinels, True
        return np.append(ids[kept], EOS)

    inputs, labels = keeping(~is_noise, starts[:, 1]), keeping(is_noise.copy(), starts[:, 0])
    return {"input_ids": inputs, "attention_mask": np.ones_like(inputs), "labels": labels}


def mask_row(row: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    chosen = (random.random(len(row)) < DENSITY) & (row != EOS)
    action = random.random(len(row))
    replacements = np.where(action < 0.8, MASK, random.integers(VOCAB_SIZE, size=len(row)))
    inputs = np.where(chosen & (action < 0.9), replacements, row)
    return {"input_ids": inputs, "attention_mask": np.ones_like(inputs), "labels": np.where(chosen, row, IGNORED)}


def _shuffled(rows: np.ndarray) -> np.ndarray:
    """The row numbers of each whole batch."""
    return np.random.default_rng(0).permutation(len(rows))[: len(rows) // BATCH * BATCH].reshape(-1, BATCH)


def row_by_row(noise: Callable[..., dict[str, np.ndarray]], rows: np.ndarray) -> Iterator[Batch]:
    random = np.random.default_rng(0)
    for numbers in _shuffled(rows):
        noised = [noise(rows[number], random) for number in numbers]
        yield {name: np.stack([one[name] for one in noised]) for name in noised[0]}


def with_collator(rows: np.ndarray) -> Epoch:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(data.GPT2, mask_token="<mask>", pad_token="<|endoftext|>")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, return_tensors="np")
    records = [{"input_ids": row, "special_tokens_mask": row == EOS} for row in rows]
    return lambda: (collator([records[number] for number in numbers]) for numbers in _shuffled(rows))


def _in_memory(rows: ad.Rows) -> np.ndarray:
    return np.concatenate([batch["input_ids"] for batch in _batches(rows)]).astype(np.int64)


def _batches(rows: ad.Rows, transform: Any = None, **options: Any) -> ad.Batches:
    return ad.Batches(rows, BATCH, transform=transform, last="drop", epochs=1, **options)


def race_noise(title: str, rows: np.ndarray, epochs: Mapping[str, Epoch], labels_per_row: float) -> None:
    for name, epoch in epochs.items():
        learned = np.count_nonzero(next(iter(epoch()))["labels"] != IGNORED) / BATCH
        if abs(learned / labels_per_row - 1) > 0.05:
            raise AssertionError(f"{name} gave {learned} labels a row, and not about {labels_per_row}.")
    targets = {name: 5 for name in epochs if name != OURS}
    print_speeds(title, "million tokens/s", rows.size / 1e6, race_epochs(epochs, ROUNDS), targets)


def span_corruption(corpus: ad.Corpus) -> None:
    noise = ad.SpanCorruption(SENTINELS, EOS)
    blocks = ad.blocks(corpus, noise.raw_length(LENGTH))
    rows = _in_memory(blocks)
    epochs = {OURS: partial(_batches, blocks, noise), "numpy, row by row": partial(row_by_row, corrupt_row, rows)}
    race_noise(f"Span corruption, {rows.shape[1]} tokens to {LENGTH} inputs", rows, epochs, 114)


def masked_lm(corpus: ad.Corpus) -> None:
    blocks = ad.blocks(corpus, LENGTH)
    rows = _in_memory(blocks)
    epochs = {
        OURS: partial(_batches, blocks, ad.MaskedLM(MASK, VOCAB_SIZE, keep=[EOS]), format="transformers"),
        "numpy, row by row": partial(row_by_row, mask_row, rows),
        "transformers' collator": with_collator(rows),
    }
    race_noise(f"Masked-LM noise on rows of {LENGTH}", rows, epochs, DENSITY * LENGTH)


def each_transform(corpus: ad.Corpus, texts: list[str]) -> None:
    spans, masked = ad.SpanCorruption(SENTINELS, EOS), ad.MaskedLM(MASK, VOCAB_SIZE, keep=[EOS])
    blocks, packed = ad.blocks(corpus, LENGTH), ad.pack(corpus, LENGTH)
    raw_length = spans.raw_length(LENGTH)
    runs = {
        "no transform, blocks": (_batches(blocks), LENGTH),
        "SpanCorruption": (_batches(ad.blocks(corpus, raw_length), spans), raw_length),
        "MaskedLM, blocks": (_batches(blocks, masked), LENGTH),
        "MaskedLM, packed": (_batches(packed, masked), LENGTH),
        "MaskedDiffusion, packed": (_batches(packed, ad.MaskedDiffusion(MASK)), LENGTH),
        "MaskedDiffusion, packed, block=32": (_batches(packed, ad.MaskedDiffusion(MASK, block=32)), LENGTH),
        "LabelDrop, packed": (_batches(packed, ad.LabelDrop(0.1)), LENGTH),
        "a length schedule, blocks cut to 128": (_batches(blocks, length={0: 128}), LENGTH),
    }
    fill_in_middle = ad.FillInMiddle("<fim-before>", "<fim-between>", "<fim-after>")  # The text must not spell them.

    def serve(batches: ad.Batches, length: int) -> int:
        return sum(BATCH * length for _ in batches)

    def rearrange() -> int:
        for text in texts:
            fill_in_middle({"text": text})
        return corpus.num_tokens

    contenders = {name: partial(timed, serve, *run) for name, run in runs.items()}
    table = []
    for name, run in race({**contenders, "FillInMiddle": partial(timed, rearrange)}, ROUNDS, False).items():
        speed = run.result / run.seconds / 1e6
        check_target(f"{name}: million tokens/s", speed, at_least=20)
        table.append([name, figure(speed)])
    print_table("Each transform, through Batches", ["", "million tokens/s"], table)


def run(folder: Path, text_bytes: int = 10**7) -> None:
    source = data.jsonl(folder, text_bytes)
    corpus = ad.tokenize(source, data.GPT2)
    span_corruption(corpus)
    masked_lm(corpus)
    each_transform(corpus, data.texts_in(source))
