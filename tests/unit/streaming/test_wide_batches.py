"""A batch that draws on more of a stream's eras than its cache has room for."""

import json

import pytest

import agnostic_data as ad


def test_a_batch_wider_than_the_cache_is_whole_and_the_warning_names_it(tmp_path):
    texts = [f"{number} {'x' * 2000}" for number in range(8)]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps({"text": text}) + "\n")
    source = ad.stream(tmp_path / "*.jsonl", "bytes", era_bytes=2000, max_cache_bytes=45_000)
    with pytest.warns(ad.DataWarning, match="by a batch that spans several"):
        batch = ad.Batches(ad.pad(source, 2048, bos=False), 8)[0]
    assert sorted(bytes(row[:2002].tolist()).decode() for row in batch["input_ids"]) == texts
