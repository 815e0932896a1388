"""What contract/schemas/test_columns.py leaves out, because it takes private names."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from agnostic_data.tokenizers.long_text import LONG
from contract.schemas.test_columns import EXPECTED, NAMES, RECORDS, columns, jsonl
from helpers import MARKERS, chat

pytestmark = pytest.mark.usefixtures("cache")


def parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return path


@pytest.mark.parametrize("write", [jsonl, parquet, lambda path, records: records])
@pytest.mark.parametrize("limit", [None, 3])
def test_columns_are_kept_and_never_stale_and_leave_the_fingerprint(tmp_path, write, limit):
    corpus = ad.tokenize(write(tmp_path / "a", RECORDS), "bytes", columns=NAMES, limit=limit)
    assert columns(corpus) == EXPECTED
    assert documents_of(corpus).unused_keys() == []
    edited = write(tmp_path / "a", [record | {"id": 7} for record in RECORDS])
    assert ad.tokenize(edited, "bytes", columns=NAMES, limit=limit).column("id").tolist() == [7, 7, 7]
    assert documents_of(ad.tokenize(edited, "bytes", limit=limit)).fingerprint == documents_of(corpus).fingerprint


@pytest.mark.parametrize("small", [0, 100])
def test_a_fraction_in_a_later_part_makes_the_whole_column_float(monkeypatch, small):
    monkeypatch.setattr("agnostic_data.store.writer.PART_DOCUMENTS", 1)
    monkeypatch.setattr("agnostic_data.build.recipe.BATCH_EXAMPLES", 1)
    monkeypatch.setattr("agnostic_data.store.reader.SMALL", small)
    corpus = ad.tokenize(RECORDS, "bytes", columns=NAMES)
    assert len(documents_of(corpus).manifest.parts) == 3
    assert columns(corpus) == EXPECTED
    assert documents_of(corpus).column("score", np.array([2, 0, 1, 2])).tolist() == [3.0, 1.0, 2.5, 3.0]


@pytest.mark.parametrize(
    ("record", "schema", "count"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, None, 2),
        (chat("a", "b", "c", "d"), ad.Chat(template=MARKERS, per_turn=True), 2),
        ({"text": "a " * LONG}, None, 1),
    ],
)
def test_every_document_of_a_record_gets_its_value(record, schema, count):
    corpus = ad.tokenize([record | {"n": 1}, record | {"n": 2}], "bytes", schema=schema, columns=["n"])
    assert corpus.column("n").tolist() == [1] * count + [2] * count
