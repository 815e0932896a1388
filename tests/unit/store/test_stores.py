"""What contract/cache/test_stores.py leaves out, because it takes private names."""

import shutil

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from agnostic_data.storage import checked
from helpers import assert_same, files_in, random_corpus, write_jsonl


def test_no_change_reuses_the_cache_and_writes_nothing(tmp_path, cache, encoded):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}, {"text": "two"}])
    ad.tokenize(path, "bytes")
    before = {entry: entry.stat().st_mtime_ns for entry in [cache, *cache.rglob("*")]}
    moved = shutil.move(path, tmp_path / "b.jsonl")
    corpus = ad.tokenize(moved, "bytes", schema=ad.Text())
    assert encoded == ["one", "two"]
    assert {entry: entry.stat().st_mtime_ns for entry in [cache, *cache.rglob("*")]} == before
    assert (corpus.origin(1), corpus.record(1)) == ((str(moved), 2), {"text": "two"})


def test_one_more_file_tokenizes_little_more_than_that_file(tmp_path, cache, encoded):
    (tmp_path / "data").mkdir()
    for number in range(300):
        (tmp_path / "data" / f"{number:03}.txt").write_text(f"{number} " * 20_000)
    ad.tokenize(tmp_path / "data", "bytes")
    (tmp_path / "data" / "150b.txt").write_text("new")
    encoded.clear()
    corpus = ad.tokenize(tmp_path / "data", "bytes")
    assert "new" in encoded and len(encoded) < 40
    assert files_in(corpus.path) == files_in(ad.tokenize(tmp_path / "data", "bytes", cache_dir=tmp_path / "fresh").path)


def test_few_parts_are_mapped_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("agnostic_data.store.writer.PART_DOCUMENTS", 1)
    monkeypatch.setattr("agnostic_data.store.documents._TOKENS_AT_ONCE", 20)
    monkeypatch.setattr(checked, "MAX_MAPS", 4)
    monkeypatch.setattr(checked, "_open", type(checked._open)())
    corpus = random_corpus()
    corpus.save(tmp_path / "store")
    opened = ad.open_corpus(tmp_path / "store")
    assert not checked._open
    assert_same(ad.Batches(ad.pack(opened, 32), 8), ad.Batches(ad.pack(corpus, 32), 8))
    assert len(checked._open) == 4 < len(documents_of(opened).manifest.parts)
