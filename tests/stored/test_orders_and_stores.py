"""What later releases must keep: the names, the order of batches, and what users have stored.

These values are not to be regenerated. A new argument or name is added to them; nothing is changed or removed.
"""

import json

import numpy as np
import pytest

import agnostic_data as ad
from agnostic_data.hashing import digest
from agnostic_data.order.shuffle import permute
from helpers import ROOT, chat, is_rotation, learned, numbered_rows, numbers, run_python, texts

FIXTURES = ROOT / "tests" / "fixtures"


def order_vectors():
    corpus = ad.Corpus.from_tokens([[number + 3] * (number * 7 % 11 + 1) for number in range(24)], eos=2)
    sources = {"a": numbered_rows(3), "b": ad.pad(ad.Corpus.from_tokens([[number + 50] for number in range(5)]), 2)}
    mixture = ad.mix(sources, {0: {"a": 0.3, "b": 0.7}, 10: {"a": 2, "b": 1}})
    packed = ad.Batches(ad.pack(corpus, 16), 16, shuffle=False).explain(0)
    many = ad.Corpus.from_tokens([[1] * (number * 7919 % 97 + 1) for number in range(5000)])
    drawn = ad.Batches(numbered_rows(8), 8, seed=1, transform=lambda batch, random: {"u": random.uniform("x", 8)})[0]
    return {
        "small shuffle": numbers(ad.Batches(numbered_rows(10), 10, seed=7, epochs=2)),
        "large shuffle": numbers([ad.Batches(numbered_rows(5000), 8, seed=7)[3]]),
        "huge shuffle": permute(np.arange(3), 10**12, 7).tolist(),
        "local shuffle": numbers(ad.Batches(numbered_rows(10), 10, shuffle="local")),
        "pack": [[trace.row, trace.document] for trace in packed],
        "large pack": digest([trace[:5] for trace in ad.Batches(ad.pack(many, 64, window=2048), 5000).explain(0)]),
        "split": [int(ids[0]) - 3 for ids in corpus.split({"train": 3, "validation": 1})["validation"]],
        "mix": numbers([ad.Batches(mixture, 16, seed=7)[0]]),
        "transform": (drawn["u"] * 2**20).astype(int).tolist(),
    }


def test_the_golden_vectors_of_order():
    found, pinned = order_vectors(), json.loads((FIXTURES / "order.json").read_text())
    assert is_rotation(*found.pop("mix"), *pinned.pop("mix")) and found == pinned


def fixture_corpus():
    turns = chat("q", "a", "r", "b")["messages"]
    records = [{"messages": turns[:2], "id": 0}, {"messages": None}, {"messages": turns, "id": 2}] * 2
    return ad.tokenize(records, "bytes", schema=ad.Chat(template={"user": "U:", "assistant": "A:"}), on_error="skip")


def test_a_store_of_format_1_opens_whole():
    corpus = ad.open_corpus(FIXTURES / "store-1")
    assert texts(corpus) == ["U:qA:a<eos>", "U:qA:a<eos>U:rA:b<eos>"] * 2
    assert learned(corpus) == [["a<eos>"], ["a<eos>", "b<eos>"]] * 2
    assert (corpus.origin(1), corpus.record(1)["id"], corpus.special.eos) == (("<records>", 3), 2, 256)
    assert [record.line for record in corpus.skipped] == [2, 5]


@pytest.mark.parametrize(
    "corpus", [lambda: ad.open_corpus(FIXTURES / "store-1"), fixture_corpus], ids=["stored", "rebuilt"]
)
def test_a_state_of_version_1_goes_on_where_it_was(corpus):
    batches = ad.Batches(ad.pad(corpus(), 16), 1, seed=5, epochs=2)
    iterator = iter(batches)
    iterator.set_state(json.loads((FIXTURES / "state-1.json").read_text()))
    assert [batch["input_ids"].tolist() for batch in iterator] == [
        batches[step]["input_ids"].tolist() for step in (5, 6, 7)
    ]


def test_a_store_of_format_2_opens_with_its_token_columns():
    rows = ad.pad(ad.open_corpus(FIXTURES / "token-columns-2"), 3)
    batch = ad.Batches(rows, 2, shuffle=False, extras=["advantages", "top"])[0]
    assert batch["loss_weights"].tolist() == [[0.5, 1, 0], [1, 0, 0]]
    assert batch["advantages"].tolist() == [[1.5, -2, 0], [4, 0, 0]]
    assert batch["top"][:, 0].tolist() == [[2, 3], [10, 11]] and batch["top"].dtype == "float16"


def test_the_core_is_light():
    code = "ad.Batches(ad.pack(ad.tokenize([{'text': 'a'}], 'bytes'), 4), 1)[0]; print(*sys.modules)"
    heavy = {"torch", "jax", "grain", "transformers", "datasets", "pyarrow", "fsspec", "rich", "jinja2", "yaml"}
    assert not heavy & set(run_python(code).stdout.split())
