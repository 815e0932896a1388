"""However a file is cut up to be read, it gives the same documents, lines and skipped records."""

import json
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.sources import columnar, cutting, decoding, scanning
from agnostic_data.sources.file_formats import WHOLE_FILE
from agnostic_data.sources.reading import map_records
from agnostic_data.sources.types import MAX_RECORD_BYTES, ReadOptions, SourceFile
from helpers import texts

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WORDS = st.lists(st.sampled_from(["a", "é", " ", "\n", "\n", "\r", "<s>", "long " * 9]), max_size=8).map("".join)
WRITERS = {
    "text": "\n".join,
    "jsonl": lambda cells: "\r\n".join(json.dumps({"text": cell}) for cell in cells),
    "json": lambda cells: json.dumps([{"text": cell} for cell in cells], indent=1),
    "csv": lambda cells: "text,id\n" + "".join(f'"{cell}",1\n' for cell in cells),
    "tsv": lambda cells: "text\tid\n" + "".join(f'"{cell}"\t1\n' for cell in cells),
}
SCHEMAS = st.builds(
    ad.Text,
    per=st.sampled_from(["line", "paragraph", "file"]),
    separator=st.sampled_from([None, "<s>", "\n\n"]),
    newlines=st.sampled_from(["lf", "keep"]),
)
LIMITS = st.none() | st.integers(1, 9)
DICTIONARY = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
MAGIC_BYTES = 8  # A binary format is known by the first chunk, which must hold this many.
COLUMNAR = ["parquet", "arrow", "arrow stream"]


def write_columnar(format, table, path, rows):
    """Write the table in row groups or batches of this many rows."""
    if format == "parquet":
        return pyarrow.parquet.write_table(table, path, row_group_size=rows)
    with (pyarrow.ipc.new_file if format == "arrow" else pyarrow.ipc.new_stream)(path, table.schema) as writer:
        return writer.write_table(table, max_chunksize=rows)


def outcome(path, cache, **options):
    try:
        corpus = ad.tokenize(path, "bytes", cache_dir=cache, on_error="skip", **options)
    except ad.DataError as error:
        return str(error)
    return texts(corpus), [corpus.origin(at).line for at in range(len(corpus))], corpus.skipped


def sliced_outcome(path, cache, chunk_bytes=5, **options):
    """The outcome when every buffer, slice and task is tiny."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (cutting, scanning):
            patch.setattr(module, "BLOCK_BYTES", 7)
            patch.setattr(module, "share_of_work", lambda size: 7)
        patch.setattr(decoding, "CHUNK_BYTES", chunk_bytes)
        patch.setattr(columnar, "_BATCH_ROWS", 2)
        patch.setattr(columnar, "_BATCH_BYTES", 150)
        return outcome(path, cache, **options)


@pytest.mark.parametrize("format", WRITERS)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(WORDS, min_size=3, max_size=8),
    SCHEMAS,
    st.sampled_from([30, 1000]),
    st.sampled_from([None, "utf-8", "utf-16", "cp1252"]),
    LIMITS,
)
def test_tiny_slices_give_what_the_whole_file_does(format, cells, schema, most, encoding, limit):
    options = {"schema": schema, "format": format, "max_record_bytes": most, "encoding": encoding, "limit": limit}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data")).write_bytes(WRITERS[format](cells).encode(encoding or "utf-8"))
        assert sliced_outcome(path, Path(folder, "sliced"), **options) == outcome(
            path, Path(folder, "whole"), **options
        )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(WORDS, min_size=3, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_tiny_slices_give_the_same_table_under_every_option(cells, delimiter, ending, header, quotes, data):
    quote = '"' if quotes else ""
    rows = [f"{quote}{cell}{quote}{delimiter}{number}" for number, cell in enumerate(cells)]
    rows = [f"text{delimiter}id"] * header + [f"first{delimiter}0", *rows, "short"]
    choices = {
        "format": st.sampled_from(["csv", "tsv"]),
        "delimiter": st.sampled_from([delimiter, None]),
        "header": st.sampled_from([header, None]),
        "quotes": st.sampled_from([quotes, None]),
        "schema": st.builds(ad.Text, st.just("text" if header else 0), newlines=st.sampled_from(["lf", "keep"])),
        "limit": LIMITS,
    }
    options = data.draw(st.fixed_dictionaries(choices))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data")).write_bytes(ending.join(rows).encode())
        assert sliced_outcome(path, Path(folder, "sliced"), **options) == outcome(
            path, Path(folder, "whole"), **options
        )


@pytest.mark.parametrize("format", COLUMNAR)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(WORDS | st.none(), min_size=3, max_size=8),
    st.sampled_from([pyarrow.string(), pyarrow.large_string(), pyarrow.string_view(), DICTIONARY]),
    st.integers(1, 3),
    st.sampled_from([30, 1000]),
    LIMITS,
)
def test_tiny_row_groups_give_what_one_does(format, cells, kind, rows, most, limit):
    table = pyarrow.table({"text": pyarrow.array(["first", *cells], kind), "id": range(len(cells) + 1)})
    options = {"max_record_bytes": most, "limit": limit}
    with tempfile.TemporaryDirectory() as folder:
        write_columnar(format, table, path := Path(folder, "data"), len(table))
        whole = outcome(path, Path(folder, "whole"), **options)
        assert (whole[0][0], whole[1][0]) == ("first", 1)
        write_columnar(format, table, path, rows)
        assert sliced_outcome(path, Path(folder, "sliced"), MAGIC_BYTES, **options) == whole


@pytest.mark.parametrize("format", COLUMNAR)
@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.large_string(), pyarrow.string_view(), DICTIONARY], ids=str)
def test_whether_a_row_is_too_large_does_not_depend_on_its_neighbours(format, kind, tmp_path):
    table = pyarrow.table({"text": pyarrow.array([*("x" * size for size in range(1, 34)), None], kind)})
    write_columnar(format, table, path := tmp_path / "data", len(table))
    whole = outcome(path, tmp_path / "whole", max_record_bytes=30)
    assert 20 < len(whole[0]) <= 30
    write_columnar(format, table, path, 17)
    assert sliced_outcome(path, tmp_path / "sliced", MAGIC_BYTES, max_record_bytes=30) == whole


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


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.parametrize("kind", [pyarrow.string_view(), DICTIONARY], ids=["string_view", "dictionary"])
def test_a_column_of_70_mb_in_small_rows_is_read(format, kind, tmp_path):
    rows = [f"{number:1000}" for number in range(70_000)]
    table = pyarrow.table({"text": pyarrow.array(rows, kind)})
    assert table.slice(0, 1).nbytes > MAX_RECORD_BYTES
    write_columnar(format, table, path := tmp_path / "data", len(table))
    found = map_records(lambda record: record["text"], SourceFile(str(path), "data", ""), WHOLE_FILE, ReadOptions())
    assert list(found) == list(enumerate(rows, 1))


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
