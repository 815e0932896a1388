"""A block's columns, the records that are read again, and the scan of a large file, each against a plain loop."""

import gzip
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.sources import blocks, cutting, decoding, rereading, scanning
from agnostic_data.sources.blocks import MISSING, Block
from agnostic_data.sources.file_formats import WHOLE_FILE, read_blocks
from agnostic_data.sources.finding import source_file
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.folder import Folder

quick = settings(max_examples=40, deadline=None, derandomize=True)
VALUES = st.none() | st.just("x") | st.lists(st.sampled_from([1, -5, True, 1.0, 2**70]), max_size=2)


def read(path):
    return list(read_blocks(source_file(str(path)), WHOLE_FILE, ReadOptions()))


def as_lists(found):
    return found and [one.tolist() for one in np.split(found[0], found[1][1:-1])]


@quick
@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES) | VALUES, min_size=1, max_size=4))
def test_a_block_gives_what_its_records_do(records):
    block = Block(records, np.arange(len(records)))
    values = [record.get("a", MISSING) if isinstance(record, dict) else MISSING for record in records]
    assert block.values("a") == values
    assert block.values(0) == [one[0] if isinstance(one, list) and one else MISSING for one in records]
    keys = [tuple(record) if isinstance(record, dict) else None for record in records]
    assert block.key_sets() == list(dict.fromkeys(keys))
    are_ids = all(type(one) is list and all(isinstance(id, int) and id < 2**63 for id in one) for one in values)
    are_ids = are_ids and not any(one and one[0] is True for one in values)
    assert as_lists(block.number_lists("a")) == (values if are_ids else None)


@pytest.mark.parametrize("which", [slice(None), slice(300, 305), np.array([599, 2, 2]), np.arange(600) % 7 == 0])
def test_rows_of_arrow_are_taken_as_those_of_a_list_are(tmp_path, which):
    ids = [list(range(at, at + at % 4)) for at in range(600)]
    table = pa.table(
        {
            "text": list(map(str, range(600))),
            "ids": pa.array(ids, pa.large_list(pa.uint16())),
            "mask": [[id % 3 == 0 for id in one] for one in ids],
            "holes": [[None, 1]] * 600,
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=250)
    (whole,) = read(tmp_path / "a.parquet")
    block, rows = whole.take(which), np.arange(600)[which]
    expected = table.take(rows).to_pylist()
    assert (block.records(), block.record(1), block.lines.tolist()) == (expected, expected[1], (rows + 1).tolist())
    for key in ("ids", "mask"):
        assert as_lists(block.number_lists(key)) == block.values(key) == [row[key] for row in expected]
    assert block.number_lists("holes") is block.number_lists("text") is None


@quick
@given(
    st.lists(st.sampled_from(["good", "good", " good", "", " \t", "{", " " * 50, "x" * 50]), max_size=25),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["a.jsonl", "a.jsonl.gz"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.randoms(use_true_random=False),
)
def test_records_are_read_again_in_any_order(kinds, newline, name, encoding, order):
    lines = [kind.replace("good", json.dumps({"text": str(at)})) for at, kind in enumerate([*kinds, "good"])]
    data = newline.join(lines).encode(encoding)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CHUNK_BYTES", 64)
        patch.setattr(rereading, "_MARK_BYTES", 16)
        (path := Path(folder, name)).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
        corpus = ad.tokenize(path, "bytes", format="jsonl", on_error="skip", max_record_bytes=40, cache_dir=folder)
        expected = [json.loads(line) for line in lines if "text" in line]
        for at in [*order.sample(range(len(expected)), len(expected)), *range(len(expected))]:
            assert corpus.record(at) == expected[at]


def test_records_of_parquet_are_read_again_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_BYTES", 1)
    monkeypatch.setattr(rereading, "_HELD_TABLES", 3)
    rows = [{"text": f"row {at}", "id": at} for at in range(2000)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    corpus = ad.tokenize(tmp_path / "a.parquet", "bytes")
    order = random.Random(0).sample(range(2000), 50)
    assert [corpus.record(at) for at in order] == [rows[at] for at in order]


@quick
@given(st.text("ab\n\r", min_size=1, max_size=80), st.sampled_from([4, 8, 16]))
def test_a_file_scanned_in_stretches_is_cut_as_in_one_pass(text, slice_bytes):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutting, "BLOCK_BYTES", 4)
        patch.setattr(scanning, "share_of_work", lambda size: slice_bytes)
        patch.setattr(scanning, "_GROUP_BYTES", 0)
        (path := Path(folder, "a.txt")).write_bytes(data := text.encode())
        file = source_file(str(path))
        (scan,) = scanning.Scanner(Folder(folder)).scan([file], map)
        assert scan == scanning.scan_file(file)
        assert all(one.first_line == 1 + len(data[: one.start].splitlines()) for one in scan.slices)


def test_gzip_that_is_cut_or_damaged_anywhere_is_refused(tmp_path):
    text = b"to be, or not to be\n" * 20
    member = gzip.compress(text, mtime=0)
    file = source_file(str(path := tmp_path / "a.txt.gz"))
    path.write_bytes(member + member + b"\0" * 9)
    assert b"".join(decoding.raw_chunks(file)) == text * 2
    cut = [member + member[:size] for size in range(1, len(member))]
    flipped = [member + member[:at] + bytes([member[at] ^ 1]) + member[at + 1 :] for at in (0, 1, 2, 15, 25, -6, -2)]
    for data in [*cut, *flipped]:
        path.write_bytes(data)
        with pytest.raises(ad.DataError, match="cut short or damaged"):
            list(decoding.raw_chunks(file))
