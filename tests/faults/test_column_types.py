"""A column's type does not hang on its first value alone."""

import pytest

import agnostic_data as ad
from helpers import write_jsonl

pytestmark = pytest.mark.usefixtures("cache")


def table(path, cells):
    path.write_text("text,n\n" + "".join(f"word,{cell}\n" for cell in cells))
    return path


def streamed(source, **options):
    """The types of the batches' column, and all its values."""
    stream = ad.stream(source, "bytes", columns=["n"], **options)
    values = [batch["n"] for batch in ad.Batches(ad.pad(stream, 8), 1, extras=["n"])]
    return {one.dtype.kind for one in values}, sorted(one.item() for one in values)


@pytest.mark.parametrize("options", [{}, {"map": dict}, {"map": dict, "map_version": 1}], ids=str)
@pytest.mark.parametrize("missing", [["NA"], ["null", "N/A", "NaN"]])
def test_a_missing_first_number_is_a_bad_record(tmp_path, missing, options):
    path = table(tmp_path / "a.csv", [*missing, 4, 10])
    with pytest.raises(ad.DataError, match=r"a\.csv:2: the column 'n' has no value"):
        ad.tokenize(path, "bytes", columns=["n"], **options)
    corpus = ad.tokenize(path, "bytes", columns=["n"], on_error="skip", **options)
    assert (corpus.column("n").tolist(), len(corpus.skipped)) == ([4, 10], len(missing))
    assert streamed(path, on_error="skip", **options) == ({"i"}, [4, 10])


def test_skipping_a_missing_first_number_keeps_the_numbers_in_json():
    records = [{"text": "word", "n": value} for value in ("NA", 4, 10)]
    assert ad.tokenize(records, "bytes", columns=["n"], on_error="skip").column("n").tolist() == [4, 10]


@pytest.mark.parametrize("cells", [["NA", "US", "NA"], ["none", "none"], ["None", "mild", "3"]])
def test_such_a_word_in_a_column_of_text_stays_text(tmp_path, cells):
    assert ad.tokenize(table(tmp_path / "a.csv", cells), "bytes", columns=["n"]).column("n").tolist() == cells


def test_a_stream_with_a_whole_first_value_has_floats_in_every_era(tmp_path):
    assert streamed(table(tmp_path / "a.csv", [1, 0.5, 2.75])) == ({"f"}, [0.5, 1.0, 2.75])
    for file, values in enumerate([[1, 2], [3, 4], [0.5, 2.75]]):
        write_jsonl(tmp_path / f"{file}.jsonl", [{"text": "word", "n": value} for value in values])
    assert streamed(f"{tmp_path}/*.jsonl", era_bytes=50) == ({"f"}, [0.5, 1.0, 2.0, 2.75, 3.0, 4.0])


def test_a_stream_of_whole_numbers_keeps_them_exact(tmp_path):
    values = [0, 1, 2**62 + 1]
    assert streamed(table(tmp_path / "a.csv", values)) == ({"i"}, values)


def test_a_float_beyond_a_streams_sample_is_refused_until_a_map_makes_them_all_floats(tmp_path):
    path = table(tmp_path / "a.csv", [1] * 2500 + [0.5])

    def total(**options):
        rows = ad.pad(ad.stream(path, "bytes", columns=["n"], on_error="skip", **options), 8)
        return sum(batch["n"].sum() for batch in ad.Batches(rows, 2501, extras=["n"]))

    with pytest.raises(ad.DataError, match=r"a\.csv.*the column 'n' has floats.*map="):
        total()
    assert total(map=lambda record: {**record, "n": float(record["n"])}) == 2500.5
