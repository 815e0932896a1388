"""Values that are kept beside the tokens."""

import json
import pickle
import re

import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import ROOT

pytestmark = pytest.mark.usefixtures("cache")

RECORDS = [
    {"text": "one", "id": 2**62, "score": 1, "good": True, "meta": {"lang": "français\0"}},
    {"text": "two two", "id": -1, "score": 2.5, "good": False, "meta": {"lang": ""}},
    {"text": "three", "id": 0, "score": 3, "good": True, "meta": {"lang": "français\0"}},
]
EXPECTED = {
    "id": ("int64", [2**62, -1, 0]),
    "score": ("float64", [1.0, 2.5, 3.0]),
    "good": ("bool", [True, False, True]),
    "meta.lang": ("object", ["français\0", "", "français\0"]),
}
NAMES = list(EXPECTED)


def columns(corpus, names=NAMES):
    return {name: (str(corpus.column(name).dtype), corpus.column(name).tolist()) for name in names}


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_columns_survive_pickling_saving_and_a_remote_store(tmp_path):
    corpus = ad.tokenize(RECORDS, "bytes", columns=NAMES)
    corpus.save(f"memory://{tmp_path}")
    assert columns(pickle.loads(pickle.dumps(ad.open_corpus(f"memory://{tmp_path}")))) == EXPECTED
    corpus.chunk(4).save(tmp_path / "chunks")
    chunked = {name: (type, [values[at] for at in (0, 1, 1, 2, 2)]) for name, (type, values) in EXPECTED.items()}
    assert columns(ad.open_corpus(tmp_path / "chunks")) == columns(corpus.chunk(4)) == chunked


def test_a_stored_fixture_keeps_its_columns():
    assert columns(ad.open_corpus(ROOT / "tests" / "fixtures" / "columns-1")) == EXPECTED


@pytest.mark.parametrize("bad", [{}, *({"n": value} for value in (None, "2", True, [2], 2**63))])
def test_a_missing_value_or_another_type_is_a_bad_record(tmp_path, bad):
    path = jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": 1}, {"text": "b"} | bad, {"text": "c", "n": 3}])
    with pytest.raises(ad.DataError, match=r"a\.jsonl:2: .*column 'n'"):
        ad.tokenize(path, "bytes", columns=["n"])
    corpus = ad.tokenize(path, "bytes", columns=["n"], on_error="skip")
    assert (corpus.column("n").tolist(), [record.line for record in corpus.skipped]) == ([1, 3], [2])


def test_a_cell_that_is_plainly_a_number_or_boolean_becomes_one(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label,score,good,zip\na,1,2,True,007\nb,0,-.5,false,123\n")
    assert columns(
        ad.tokenize(path, "bytes", columns=["label", "score", "good", "zip"]), ["label", "score", "good", "zip"]
    ) == {
        "label": ("int64", [1, 0]),
        "score": ("float64", [2.0, -0.5]),
        "good": ("bool", [True, False]),
        "zip": ("object", ["007", "123"]),
    }


def test_the_advice_for_an_unknown_column_works():
    with pytest.raises(ad.DataError, match=re.escape("columns=['id']")):
        ad.tokenize(RECORDS, "bytes").column("id")
    with pytest.raises(ad.DataError, match="Pass a list of names"):
        ad.tokenize(RECORDS, "bytes", columns="id")
    assert ad.tokenize(RECORDS, "bytes", columns=["id"]).column("id").tolist() == EXPECTED["id"][1]


@pytest.mark.parametrize("count", [3, 3000])
def test_a_damaged_columns_file_is_refused_found_and_rebuilt(tmp_path, cache, count):
    values = [f"{number:0100}" for number in range(count)]
    path = jsonl(tmp_path / "a.jsonl", [{"text": "a", "url": value} for value in values])
    runner = CliRunner()
    assert runner.invoke(app, ["prepare", str(path), "--tokenizer", "bytes", "--column", "url"]).exit_code == 0
    (file,) = cache.glob("*/*.columns")
    file.write_bytes(file.read_bytes()[:-8] + b"damaged!")
    with pytest.raises(ad.DataError, match=r"\.columns: this file"):
        ad.open_corpus(file.parent).column("url")
    assert runner.invoke(app, ["verify"]).exit_code == 1
    with pytest.warns(ad.DataWarning, match="built again"):
        assert ad.tokenize(path, "bytes", columns=["url"]).column("url").tolist() == values
    assert runner.invoke(app, ["cache", "remove", "--all"]).exit_code == 0
    assert not file.parent.exists()


def test_saving_over_a_store_loses_no_column(tmp_path):
    ad.tokenize(RECORDS, "bytes", columns=NAMES).save(tmp_path / "store")
    with pytest.raises(ad.DataError, match="holds other data"):
        ad.tokenize(RECORDS, "bytes").save(tmp_path / "store")
    assert columns(ad.open_corpus(tmp_path / "store")) == EXPECTED
