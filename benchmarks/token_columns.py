"""What a value for each token costs, and a teacher's top 64 against datasets with a collator."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import agnostic_data as ad
from benchmarks.measuring import OURS, print_speeds, race_epochs

BATCH, LENGTH, TOP = 32, 1024, 64
WITH, WITHOUT = "with one float32 column", "with no column"


def stored(folder: Path, num_documents: int, shape: tuple[int, ...], dtype: type) -> tuple[ad.Corpus, np.ndarray]:
    """A store of documents that each fit a row, and the array of its token column `values`."""
    random = np.random.default_rng(0)
    documents = [random.integers(1, 50_000, size) for size in random.integers(LENGTH // 8, LENGTH, num_documents)]
    corpus = ad.Corpus.from_tokens(documents, eos=0)
    values = random.random((corpus.num_tokens + len(corpus), *shape), np.float32).astype(dtype)
    corpus.with_token_column("values", values).save(folder)
    return ad.open_corpus(folder), values


def one_column(folder: Path, num_documents: int = 32_768) -> None:
    corpus, _ = stored(folder / "one-column", num_documents, (), np.float32)
    for layout in (partial(ad.blocks, tail="pad"), partial(ad.pack), partial(ad.pad)):
        rows = layout(corpus, LENGTH)
        epochs = {OURS: partial(ad.Batches, rows, BATCH, extras="values"), WITHOUT: partial(ad.Batches, rows, BATCH)}
        title = f"An epoch of {layout.func.__name__} at {BATCH} × {LENGTH:,}, {WITH}"
        print_speeds(title, "batches/s", len(epochs[OURS]()), race_epochs(epochs, 9), {WITHOUT: 0.7})


def collate(examples: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Pad the ids and the values, as ``format="transformers"`` gives them."""
    shape = (len(examples["ids"]), LENGTH)
    ids, mask, labels = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, -100, np.int64)
    values = np.zeros((*shape, TOP), np.float16)
    for row, (own_ids, own_values) in enumerate(zip(examples["ids"], examples["values"], strict=True)):
        size = len(own_ids)
        ids[row, :size], mask[row, :size], labels[row, 1:size] = own_ids, 1, own_ids[1:]
        values[row, 1:size] = own_values.reshape(size, TOP)[1:]
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "values": values}


def with_datasets(corpus: ad.Corpus, values: np.ndarray, folder: Path) -> dict[str, Callable[[], Iterable[Any]]]:
    """Each document's values are one flat list, which datasets reads far quicker than a list of lists."""
    import datasets
    import pyarrow

    edges = np.append(0, np.cumsum(corpus.lengths + 1)).astype(np.int32)
    ids = np.concatenate([np.append(one, 0) for one in corpus]).astype(np.int32)
    columns = {
        "ids": pyarrow.ListArray.from_arrays(edges, ids),
        "values": pyarrow.ListArray.from_arrays(edges * TOP, values.reshape(-1)),
    }
    datasets.Dataset(pyarrow.table(columns)).save_to_disk(folder)
    dataset = datasets.load_from_disk(folder)
    order = np.random.default_rng(0).permutation(len(corpus)).reshape(-1, BATCH).tolist()
    # By default, the numpy format would widen the values to float32, and the collator would narrow them again.
    as_numpy, as_arrow = dataset.with_format("numpy", dtype=None), dataset.with_format("arrow")

    def views(table: Any) -> dict[str, Any]:
        return {name: [cell.values.to_numpy() for cell in table[name]] for name in columns}

    # As a teacher's pass would most often store them: a list of rows for each document.
    rows_of_values = pyarrow.FixedSizeListArray.from_arrays(values.reshape(-1), TOP)
    nested = pyarrow.table(columns | {"values": pyarrow.ListArray.from_arrays(edges, rows_of_values)})
    datasets.Dataset(nested).save_to_disk(folder / "nested")
    as_rows = datasets.load_from_disk(folder / "nested").with_format("numpy", dtype=None)

    return {
        "datasets with a list of rows, and a collator": lambda: (collate(as_rows[rows]) for rows in order),
        "datasets in its numpy format, with a collator": lambda: (collate(as_numpy[rows]) for rows in order),
        "datasets in its arrow format, with a collator": lambda: (collate(views(as_arrow[rows])) for rows in order),
    }


def top_values(folder: Path, num_documents: int = 4096) -> None:
    corpus, values = stored(folder / "top-values", num_documents, (TOP,), np.float16)
    peers = with_datasets(corpus, values, folder / "top-values-datasets")
    epochs = {OURS: partial(ad.Batches, ad.pad(corpus, LENGTH), BATCH, format="transformers", extras="values"), **peers}
    sums = {
        tuple(
            sum(batch[name].view(np.uint16).sum(dtype=np.int64) for batch in epoch()) for name in ("labels", "values")
        )
        for epoch in epochs.values()
    }
    assert len(sums) == 1, "They give other arrays"
    title = f"An epoch of padded rows at {BATCH} × {LENGTH:,}, with {TOP} float16 values for each token"
    print_speeds(title, "batches/s", num_documents / BATCH, race_epochs(epochs, 3), dict.fromkeys(peers, 3))


def run(folder: Path) -> None:
    one_column(folder)
    top_values(folder)
