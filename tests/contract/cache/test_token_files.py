import contextlib
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import documents

CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
SEQUENCES = st.lists(st.lists(st.integers(0, 255), min_size=1, max_size=4), min_size=1, max_size=3)


def megatron_index(lengths, bounds, dtype):
    """Written from Megatron's description, with none of the library's code."""
    starts = [sum(lengths[:at]) * np.dtype(dtype).itemsize for at in range(len(lengths))]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(bounds))
    return header + struct.pack(f"<{len(lengths)}i{len(starts)}q{len(bounds)}q", *lengths, *starts, *bounds)


def write_megatron(folder, docs, dtype):
    sequences = [sequence for doc in docs for sequence in doc]
    bounds = np.cumsum([0, *map(len, docs)]).tolist()
    Path(folder, "a.idx").write_bytes(megatron_index(list(map(len, sequences)), bounds, dtype))
    Path(folder, "a.bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())


def llmc(ids, magic=20240520, version=1, dtype="uint16"):
    return struct.pack("<256i", magic, version, len(ids), *[0] * 253) + np.array(ids, dtype).tobytes()


@given(
    st.lists(SEQUENCES, min_size=1, max_size=5), st.sampled_from(list(CODES)), st.sampled_from(["a", "a.bin", "a.idx"])
)
def test_megatron_files_are_read_in_place(docs, dtype, name):
    with tempfile.TemporaryDirectory() as folder:
        write_megatron(folder, docs, dtype)
        corpus = ad.open_corpus(Path(folder, name), eos=300)
        joined = [[token for sequence in doc for token in sequence] for doc in docs]
        assert documents(corpus) == joined
        row = ad.Batches(ad.blocks(corpus, 99, tail="pad"), 1, width="longest")[0]["input_ids"][0]
        assert row.tolist() == [token for ids in joined for token in (*ids, 300)]


@given(st.sampled_from(["a.idx", "b.bin", "c.npy"]), st.integers(0, 100), st.integers(1, 255), st.booleans())
def test_a_damaged_header_gives_a_clear_error_or_the_same_tokens(name, place, flip, cut):
    ids = [1, 2, 3, 4, 5]
    with tempfile.TemporaryDirectory() as folder:
        write_megatron(folder, [[ids[:2]], [ids[2:]]], "uint16")
        Path(folder, "b.bin").write_bytes(llmc(ids))
        np.save(Path(folder, "c.npy"), np.array(ids, np.uint16))
        path = Path(folder, name)
        data = bytearray(path.read_bytes())
        data[place % len(data)] ^= flip * (not cut)
        path.write_bytes(data[: place % len(data)] if cut else data)
        found = None
        with contextlib.suppress(ad.DataError):
            found = np.concatenate(list(ad.open_corpus(path))).tolist()
        assert found is None or (not cut and (found == ids or b"'>u2'" in data))


def test_llmc_shards_are_one_stream_that_a_separator_can_cut(tmp_path):
    (tmp_path / "a_0.bin").write_bytes(llmc([9, 1, 2, 9, 3]))
    (tmp_path / "a_1.bin").write_bytes(llmc([4, 9, 5]))
    (tmp_path / "wide.bin").write_bytes(llmc([128000, 1], 20240801, 7, "uint32"))
    assert documents(ad.open_corpus(tmp_path / "a_*.bin")) == [[9, 1, 2, 9, 3], [4, 9, 5]]
    assert documents(ad.open_corpus(tmp_path / "a_*.bin", separator=9)) == [[9, 1, 2], [9, 3], [4], [9, 5]]
    assert documents(ad.open_corpus(tmp_path / "wide.bin")) == [[128000, 1]]
    with pytest.raises(ad.DataError, match="wide.bin: this file holds uint32"):
        ad.open_corpus(tmp_path / "*.bin")


def test_raw_and_npy_files(tmp_path):
    np.array([1, 9, 2, 9], np.uint16).tofile(tmp_path / "train.bin")
    with pytest.raises(ad.DataError, match='dtype="uint16"'):
        ad.open_corpus(tmp_path / "train.bin")
    assert documents(ad.open_corpus(tmp_path / "train.bin", dtype="uint16", separator=9)) == [[1, 9], [2, 9]]
    np.save(tmp_path / "rows.npy", np.array([[1, 2], [3, 70000]], ">i8"))
    assert documents(ad.open_corpus(tmp_path / "rows.npy")) == [[1, 2], [3, 70000]]
    np.save(tmp_path / "labels.npy", np.array([1, -100]))
    with pytest.raises(ad.DataError, match="not from 0"):
        ad.open_corpus(tmp_path / "labels.npy")[0]


@pytest.mark.parametrize(
    ("largest", "megatron_type", "llmc_kind"), [(7, "uint16", ()), (70000, "int32", (20240801, 7, "uint32"))]
)
def test_exports_are_byte_for_byte_what_the_formats_describe(tmp_path, largest, megatron_type, llmc_kind):
    corpus = ad.Corpus.from_tokens([[5, 6], [], [largest]], eos=2)
    data, index = corpus.export(tmp_path / "m", "megatron")
    assert Path(data).read_bytes() == np.array([5, 6, 2, largest, 2], megatron_type).tobytes()
    assert Path(index).read_bytes() == megatron_index([3, 0, 2], [0, 1, 2, 3], megatron_type)
    (shard,) = corpus.export(tmp_path / "l", "llm.c")
    assert Path(shard).read_bytes() == llmc([2, 5, 6, 2, largest], *llmc_kind)


def test_an_array_of_three_axes_is_refused_with_its_type_and_shape(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((1, 2, 3), np.int32))
    with pytest.raises(ad.DataError, match=r"a\.npy: the array has type int32 and shape \(1, 2, 3\)"):
        ad.open_corpus(tmp_path / "a.npy")
