"""TFRecord and ArrayRecord files, as the `tfrecord` and `array_record` libraries write them."""

import gzip
import sys

import fsspec
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import agnostic_data as ad
from helpers import documents, texts

sys.modules.setdefault("tfrecord.torch", None)  # Otherwise the library imports torch, which takes seconds.
from tfrecord import TFRecordWriter  # noqa: E402

TEXTS = ["first", "café\r\n", "third one"]
C4 = [{"text": (text.encode(), "byte"), "id": (number, "int")} for number, text in enumerate(TEXTS)]
both = pytest.mark.parametrize("kind", ["tfrecord", "array_record"])


def write(folder, kind, records, name=None):
    path = folder / (name or f"c4-train.{kind}-00000-of-01024")
    is_array = kind == "array_record"
    writer = ArrayRecordWriter(str(path), "group_size:2") if is_array else TFRecordWriter(str(path))
    for record in records:
        writer.write(TFRecordWriter.serialize_tf_example(record) if is_array and isinstance(record, dict) else record)
    writer.close()
    return path


@both
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_examples_are_told_by_content_here_and_remotely(tmp_path, kind, compress):
    path = write(tmp_path, kind, C4, "shard")
    path.write_bytes(compress(path.read_bytes()))
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}/shard", path.read_bytes())
    for source in (path, url):
        corpus = ad.tokenize(source, "bytes")
        assert texts(corpus) == TEXTS
        assert corpus.record(1) == {"id": 1, "text": TEXTS[1]}
        assert str(corpus.origin(2)).endswith("shard:3")


@both
def test_a_folder_of_shards_can_be_limited_formatted_and_trained_on(tmp_path, kind):
    (folder := tmp_path / "c4").mkdir()
    for number, records in enumerate([C4, [], C4[:1]]):
        write(folder, kind, records, f"c4-train.{kind}-0000{number}-of-00003")
    assert texts(ad.tokenize(folder, "bytes")) == [*TEXTS, "first"]
    assert texts(ad.tokenize(folder, "bytes", limit=2)) == TEXTS[:2]
    assert texts(ad.tokenize(folder, "bytes", limit=1, schema=ad.Text("{id}: {text}"))) == ["0: first"]
    expected = ad.train_tokenizer([{"text": text} for text in [*TEXTS, "first"]], 265)
    assert ad.train_tokenizer(folder, 265).get_vocab() == expected.get_vocab()


@both
def test_ids_stay_lists_even_when_there_is_one(tmp_path, kind):
    rows = [[7], [1, 2, 3]]
    path = write(tmp_path, kind, [{"input_ids": (ids, "int"), "labels": (ids, "int")} for ids in rows])
    assert documents(ad.tokenize(path, None)) == rows
    path = write(tmp_path, kind, [{"targets": (ids, "int")} for ids in rows], "other")
    assert documents(ad.tokenize(path, None, schema=ad.Tokens("targets"))) == rows


@both
def test_bad_records_are_named_or_skipped(tmp_path, kind):
    path = write(tmp_path, kind, [C4[0], {"text": (b"a" * 500, "byte")}, {"text": (b"\xff", "byte")}, C4[2]])
    with pytest.raises(ad.DataError, match="01024:2: .*max_record_bytes"):
        ad.tokenize(path, "bytes", max_record_bytes=100)
    with pytest.raises(ad.DataError, match="01024:3: .*not valid UTF-8"):
        ad.tokenize(path, "bytes")
    assert texts(ad.tokenize(path, "bytes", max_record_bytes=100, on_error="skip")) == ["first", "third one"]


@both
def test_damage_never_changes_the_records_in_silence(tmp_path, kind):
    (folder := tmp_path / "c4").mkdir()
    write(folder, kind, C4, "sound")
    path = write(folder, kind, C4, f"c4-train.{kind}-00000-of-00001")
    data = path.read_bytes()
    places = [at for at in range(len(data)) if any(data[at : at + 4])]  # Most of an ArrayRecord is padding.
    refused = 0
    for at in places[:: len(places) // 30]:
        for damaged in (data[: at + 1], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            path.write_bytes(damaged)
            try:
                found = texts(ad.tokenize(folder, "bytes"))
            except ad.DataError as error:
                assert path.name in str(error) and ("damaged" in str(error) or "cut short" in str(error))
                refused += 1
            else:  # A TFRecord that is cut between two records is a sound file.
                is_cut = kind == "tfrecord" and len(damaged) < len(data)
                assert found in ([TEXTS[:1] + TEXTS, TEXTS[:2] + TEXTS] if is_cut else [TEXTS * 2])
    assert refused > 40


def test_a_record_that_fails_its_checksum_can_be_skipped(tmp_path):
    path = write(tmp_path, "tfrecord", C4)
    path.write_bytes(path.read_bytes().replace(b"caf", b"cav"))
    assert texts(ad.tokenize(path, "bytes", on_error="skip")) == ["first", "third one"]


def test_a_length_that_looks_like_gzip_is_read(tmp_path):
    path = write(tmp_path, "tfrecord", [{"text": (b"a" * 35589, "byte")}])
    assert path.read_bytes().startswith(b"\x1f\x8b")
    assert texts(ad.tokenize(path, "bytes")) == ["a" * 35589]


def test_an_array_record_may_hold_text_or_json(tmp_path):
    path = write(tmp_path, "array_record", [b"hi", b"\n\nline", b'{"text": "json"}', b"\1\0\0\0"])
    assert texts(ad.tokenize(path, "bytes", limit=3)) == ["hi", "\n\nline", "json"]
    with pytest.raises(ad.DataError, match=":4: this record is not a tf.train.Example"):
        ad.tokenize(path, "bytes")


@pytest.mark.parametrize(
    ("kind", "name", "module"),
    [
        ("tfrecord", "TFRecord", "google_crc32c"),
        ("array_record", "ArrayRecord", "array_record.python.array_record_module"),
    ],
)
def test_without_the_extra_the_format_and_the_command_are_named(tmp_path, monkeypatch, kind, name, module):
    path = write(tmp_path, kind, C4)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf'{name} files .*pip install "\.\[tfrecord\]"'):
        ad.tokenize(path, "bytes")


def test_the_files_that_describe_a_tfds_folder_are_not_data(tmp_path):
    (folder := tmp_path / "c4").mkdir()
    write(folder, "tfrecord", C4, "c4-train.tfrecord-00000-of-00001")
    for name in ("features.json", "dataset_info.json", "label.labels.txt"):
        (folder / name).write_text('{"text": "about"}')
    (folder / "other").mkdir()
    (folder / "other" / "features.json").write_text('{"text": "data"}')
    assert texts(ad.tokenize(folder, "bytes", schema=ad.Text("text"))) == [*TEXTS, "data"]
