"""What contract/cache/test_token_files.py leaves out, because it takes private names."""

import numpy as np

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from contract.cache.test_token_files import megatron_index
from helpers import documents


def test_a_megatron_file_is_read_at_offsets_beyond_32_bits(tmp_path):
    (tmp_path / "a.idx").write_bytes(megatron_index([2**30, 2**30, 5], [0, 1, 2, 3], "uint16"))
    with (tmp_path / "a.bin").open("wb") as file:
        file.seek(2**32)
        file.write(np.arange(1, 6, dtype=np.uint16).tobytes())
    corpus = ad.open_corpus(tmp_path / "a")
    assert (documents_of(corpus).locate(np.arange(3))[0] * 2).tolist() == [0, 2**31, 2**32]
    assert corpus[2].tolist() == [1, 2, 3, 4, 5]
    assert ad.Batches(ad.blocks(corpus, 4), 1, shuffle=False)[-1]["targets"].tolist() == [[2, 3, 4, 5]]


def test_a_large_llmc_export_is_sharded_and_a_foreign_file_can_become_a_store(tmp_path, monkeypatch):
    monkeypatch.setattr("agnostic_data.corpus.token_files.LLMC_SHARD_TOKENS", 3)
    shards = ad.Corpus.from_tokens([[1, 2, 3, 4], [5, 6, 7]]).export(tmp_path / "l", "llm.c")
    ad.open_corpus(shards).save(tmp_path / "store")
    assert documents(ad.open_corpus(tmp_path / "store")) == [[1, 2, 3], [4, 5, 6], [7]]
