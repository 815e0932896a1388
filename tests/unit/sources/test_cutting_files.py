"""What contract/sources/test_cutting_files.py leaves out, because it takes private names."""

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
from agnostic_data.sources.file_formats import WHOLE_FILE, read_blocks
from agnostic_data.sources.types import MAX_RECORD_BYTES, ReadOptions, SourceFile
from contract.sources.test_cutting_files import DICTIONARY, outcome

if sys.version_info >= (3, 14):
    pass
else:
    pass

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
MAGIC_BYTES = 8  # A binary format is known by the first chunk, which must hold this many.
COLUMNAR = ["parquet", "arrow", "arrow stream"]


def write_columnar(format, table, path, rows):
    """Write the table in row groups or batches of this many rows."""
    if format == "parquet":
        return pyarrow.parquet.write_table(table, path, row_group_size=rows)
    with (pyarrow.ipc.new_file if format == "arrow" else pyarrow.ipc.new_stream)(path, table.schema) as writer:
        return writer.write_table(table, max_chunksize=rows)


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


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.parametrize("kind", [pyarrow.string_view(), DICTIONARY], ids=["string_view", "dictionary"])
def test_a_column_of_70_mb_in_small_rows_is_read(format, kind, tmp_path):
    rows = [f"{number:1000}" for number in range(70_000)]
    table = pyarrow.table({"text": pyarrow.array(rows, kind)})
    assert table.slice(0, 1).nbytes > MAX_RECORD_BYTES
    write_columnar(format, table, path := tmp_path / "data", len(table))
    blocks = read_blocks(SourceFile(str(path), "data", ""), WHOLE_FILE, ReadOptions())
    found = [pair for block in blocks for pair in zip(block.lines.tolist(), block.values("text"), strict=True)]
    assert found == list(enumerate(rows, 1))
