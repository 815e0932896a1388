"""However a file is cut up to be read, it gives the same documents, lines and skipped records."""

import sys

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import agnostic_data as ad
from helpers import texts

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd
DICTIONARY = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())


def outcome(path, cache, **options):
    try:
        corpus = ad.tokenize(path, "bytes", cache_dir=cache, on_error="skip", **options)
    except ad.DataError as error:
        return str(error)
    return texts(corpus), [corpus.origin(at).line for at in range(len(corpus))], corpus.skipped


def test_a_large_file_is_cut_only_at_its_separators(tmp_path):
    stories = [f"{number}\n" + "word " * 120 + "\nend" for number in range(4000)]
    (path := tmp_path / "a.txt").write_text("\n<s>\n".join(stories))
    found = outcome(path, tmp_path / "cache", schema=ad.Text(per="line", separator="<s>"))
    assert found == (stories, list(range(1, 16_000, 4)), [])


def test_lines_stay_right_after_a_record_that_is_too_large(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\n<s>\n" + "b\n" * 20 + "<s>\nc")
    found, lines, skipped = outcome(path, tmp_path / "cache", schema=ad.Text(separator="<s>"), max_record_bytes=9)
    assert (found, lines, [record.line for record in skipped]) == (["a", "c"], [1, 24], [3])


def test_zstd_with_the_largest_window_is_read(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    (path := tmp_path / "a.txt.zst").write_bytes(compressor.compress(b"far") + compressor.flush())
    assert outcome(path, tmp_path / "cache") == (["far"], [1], [])


@pytest.mark.parametrize("kind", [pyarrow.string_view(), DICTIONARY])
def test_rows_that_share_storage_are_measured_alone(kind, tmp_path):
    rows = [f"{number:50}" for number in range(20)]
    table = pyarrow.table({"text": pyarrow.array([*rows, "x" * 200], kind)})
    pyarrow.feather.write_feather(table, path := tmp_path / "a.arrow")
    found, _, skipped = outcome(path, tmp_path / "cache", max_record_bytes=100)
    assert (found, [record.line for record in skipped]) == (rows, [21])


@pytest.mark.parametrize("pattern", ["Doc: {text}.", "{text}|{text}"])
def test_a_format_string_takes_a_file_that_is_streamed(pattern, tmp_path):
    (path := tmp_path / "a.txt").write_text(text := "some words\n" * 100_000)
    assert outcome(path, tmp_path / "cache", schema=ad.Text(pattern))[0] == [pattern.format(text=text)]


def test_one_zero_byte_is_reported_at_its_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"a\n" + b"\n" * 898 + b"b\0")
    assert outcome(path, tmp_path / "cache").startswith(f"{path}:900: this line holds a zero byte")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,id\na\0,1\n", "2: this line holds a zero byte"),
        ("上海的上面\n".encode("utf-16-le"), "1: this file holds zero bytes"),  # Each 上 holds the byte of LF.
        ("中文\n中文".encode("utf-16-le"), "1: this file holds zero bytes"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "1: this file holds zero bytes"),
    ],
)
def test_a_stray_zero_byte_is_told_from_utf16_and_binary_files(content, message, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(content)
    assert outcome(path, tmp_path / "cache").startswith(f"{path}:{message}")


@pytest.mark.parametrize("delimiter", ",;")
def test_a_table_with_too_many_columns_is_refused(delimiter, tmp_path):
    (path := tmp_path / "a.csv").write_text("text" + f"{delimiter}a" * 100_000)
    assert "100,001 columns, and the limit is 100,000" in outcome(path, tmp_path / "cache")
