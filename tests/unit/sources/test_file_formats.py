"""What contract/sources/test_file_formats.py leaves out, because it takes private names."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from agnostic_data.errors import RecordError
from agnostic_data.sources import cutting, decoding
from agnostic_data.sources import file_formats as formats
from agnostic_data.sources.blocks import in_blocks
from agnostic_data.sources.finding import source_file
from agnostic_data.sources.types import FileFormat, ReadOptions, Slice
from contract.sources.test_file_formats import BINARY_FORMATS, PAIR, ROWS, TEXT_FORMATS, content, joined, read
from helpers import texts

if sys.version_info >= (3, 14):
    pass
else:
    pass


CELL = st.text(st.sampled_from('ab ,;\t"\n|{}[\\é猫\u2028\x85\x0b'), max_size=8)


@pytest.mark.parametrize("name", [*TEXT_FORMATS, *BINARY_FORMATS])
@given(rows=st.lists(st.tuples(CELL.map("x{}".format), CELL), min_size=1, max_size=6), chunk=st.integers(200, 260))
def test_every_reader_gives_back_what_was_written(name, rows, chunk):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CHUNK_BYTES", chunk)
        assert texts(read(folder, name, content(name, rows), schema=PAIR, cache_dir=folder)) == joined(rows)


@given(st.text(st.sampled_from("ab \n\r\u2028\x85\x0c猫"), max_size=40).map("x{}".format), st.integers(4, 9))
def test_plain_text_by_file_line_and_paragraph(text, chunk):
    clean = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = [line if line.strip(" \x0c") else "" for line in clean.split("\n")]
    expected = {
        "file": [clean],
        "line": [line for line in lines if line],
        "paragraph": [one.strip("\n") for one in "\n".join(lines).split("\n\n") if one.strip("\n")],
    }
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CHUNK_BYTES", chunk)
        for per, right in expected.items():
            assert texts(read(folder, "a.txt", text, schema=ad.Text(per=per), cache_dir=folder)) == right
        assert texts(read(folder, "a.txt", text, schema=ad.Text(newlines="keep"), cache_dir=folder)) == [text]


@given(
    st.lists(st.text("ab", max_size=7).map(str.encode)),
    st.sampled_from([b"a", b"ab", b"abb", b"aab"]),
    st.integers(1, 9),
)
def test_splitting_chunks_is_splitting_the_whole(chunks, marker, limit):
    *stretches, last = b"".join(chunks).split(marker)
    expected = [None if len(one) > limit else one for one in [*stretches, *[last] * bool(last)]]
    if marker == b"a":
        assert list(decoding.split_lines([chunk.replace(b"a", b"\n") for chunk in chunks], limit)) == expected
    marked = b"".join(fragment + b"|" * is_last for fragment, is_last in decoding.fragments(chunks, marker))
    assert marked == b"|".join([*stretches, last, b""])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_big_file_is_read_in_pieces_with_the_right_lines(tmp_path, newline):
    lines = [json.dumps({"text": f"{number} " + "x" * 500}) for number in range(8000)]
    corpus = read(tmp_path, "a.jsonl", newline.join(lines))
    assert len(documents_of(corpus).manifest.parts) > 2
    assert texts(corpus) == [json.loads(line)["text"] for line in lines]
    assert [(corpus.origin(at).line, corpus.record(at)["text"].split()[0]) for at in (0, 4321, 7999)] == [
        (1, "0"),
        (4322, "4321"),
        (8000, "7999"),
    ]
    with pytest.raises(ad.DataError, match="a.jsonl:8001: "):
        read(tmp_path, "a.jsonl", newline.join([*lines, "{"]))


def test_bad_records_and_notices_come_before_their_block_and_only_records_are_numbered(tmp_path):
    (tmp_path / "a.csv").write_text("A title\nid,text\n1,a\n\n2,too,wide\nid,text\n3,b\n4,c\n5,d\n")
    file = source_file(str(tmp_path / "a.csv"))
    seen = []
    for block in formats.read_blocks(file, Slice("", 0, take=4), ReadOptions(columns=("text",))):
        seen += [(line, isinstance(found, RecordError)) for line, found in block.skipped]
        seen += zip(block.lines.tolist(), block.numbers.tolist(), block.values("text"), strict=True)
    assert seen == [(1, False), (3, 0, "a"), (5, True), (6, False), (7, 2, "b"), (8, 3, "c")]
    assert block.stop == 4


@pytest.mark.parametrize("take", [None, 2])
@pytest.mark.parametrize("name", [*TEXT_FORMATS, *BINARY_FORMATS])
def test_closing_the_blocks_closes_the_file(tmp_path, monkeypatch, name, take):
    opened = []

    def recording_open(*arguments):
        opened.append(open(*arguments))  # noqa: SIM115
        return opened[-1]

    (tmp_path / name).write_bytes(content(name, ROWS * 100))
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 64)
    monkeypatch.setattr("agnostic_data.sources.blocks._MOST_BYTES", 64)
    monkeypatch.setattr("agnostic_data.sources.tables._SAMPLE_LINES", 2)
    monkeypatch.setattr("agnostic_data.storage.locations.open", recording_open, raising=False)
    options = ReadOptions(columns=("input",))
    results = formats.read_blocks(source_file(str(tmp_path / name)), Slice("", 0, take=take), options)
    assert next(results).record(0)["input"] == "007"
    assert not opened[-1].closed
    results.close()
    assert all(stream.closed for stream in opened)


def test_which_formats_are_split_is_frozen():
    def splittable(**options):
        return [name for name in formats.FORMATS if cutting.can_split(name, ReadOptions(**options))]

    assert splittable() == splittable(per="paragraph") == ["jsonl", "parquet"]
    assert splittable(per="line") == ["text", "jsonl", "parquet"]
    assert splittable(per="line", keep_newlines=True) == ["jsonl", "parquet"]
    assert splittable(per="line", encoding="cp1252") == ["parquet"]


def test_a_new_format_needs_only_its_own_object(tmp_path, monkeypatch):
    def read_words(file, slice, options):
        words = Path(file.location).read_bytes().split(b"\0")
        return in_blocks((number, {"text": word.decode()}, len(word)) for number, word in enumerate(words, 1))

    words = FileFormat(name="words", suffixes=(".words",), read=read_words, binary=True)
    monkeypatch.setitem(formats.FORMATS, "words", words)
    monkeypatch.setitem(formats.DATA_SUFFIXES, ".words", words)
    corpus = read(tmp_path, "a.words", b"a\0b")
    assert (texts(corpus), corpus.origin(1).line, corpus.record(1)) == (["a", "b"], 2, {"text": "b"})
    assert texts(read(tmp_path, "a.bin", b"c\0d", format="words")) == ["c", "d"]
