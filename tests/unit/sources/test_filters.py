"""What contract/shaping/test_filters.py leaves out, because it takes private names."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import agnostic_data as ad
from agnostic_data.sources import columnar
from contract.shaping.test_filters import HIGH, SCORED
from helpers import MARKERS, chat, texts, write_jsonl
from internals import notices


def test_what_is_dropped_is_counted_and_origins_stay_right(tmp_path):
    paths = [write_jsonl(tmp_path / name, SCORED) for name in ("a.jsonl", "b.jsonl")]
    for _ in ("built", "cached"):
        corpus = ad.tokenize(paths, "bytes", filters=HIGH)
        assert notices(corpus) == [
            f"{paths[0]}:1: this is the first record that the filters leave out. In all: 4 records."
        ]
        assert [corpus.origin(at).line for at in range(4)] == [2, 4, 2, 4]
        assert [corpus.record(at) for at in range(4)] == [SCORED[1], SCORED[3]] * 2


@pytest.mark.parametrize("limit", [None, 2])
def test_parquet_is_read_by_the_needed_columns_and_never_stale(limit, tmp_path, monkeypatch):
    read, blocks = set(), columnar._blocks
    monkeypatch.setattr(
        columnar, "_blocks", lambda table, *rest: read.update(table.schema.names) or blocks(table, *rest)
    )
    for scores, expected in ([1, 5], ["b"]), ([5, 1], ["a"]):
        table = pa.table({"text": ["a", "b"], "meta": [{"score": score} for score in scores], "html": ["x", "y"]})
        pq.write_table(table, tmp_path / "a.parquet")
        corpus = ad.tokenize(tmp_path / "a.parquet", "bytes", filters=[("meta.score", ">", 3)], limit=limit)
        assert texts(corpus) == expected
    assert read == {"text", "meta"}
    assert corpus.record(0) == {"text": "a", "meta": {"score": 5}, "html": "x"}


def test_other_processes_give_the_same_store(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{**chat("q", f"a{at}"), "score": at % 5} for at in range(50)])
    options = {"schema": ad.Chat(template=MARKERS), "filters": HIGH}
    alone = ad.tokenize(path, "bytes", cache_dir=tmp_path / "alone", threads=1, **options)
    assert [alone.origin(at).line for at in range(len(alone))] == [at + 1 for at in range(50) if at % 5 >= 3]
    assert notices(alone)[0].endswith("In all: 30 records.")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        pooled = ad.tokenize(path, "bytes", cache_dir=tmp_path / "pool", executor=executor, **options)
    shared = ad.tokenize(path, "bytes", cache_dir=tmp_path / "shared", executor="processes", **options)
    for corpus in pooled, shared:
        assert (texts(corpus), notices(corpus), corpus.record(3)) == (texts(alone), notices(alone), alone.record(3))
