"""Where blocks end changes nothing: not the documents, not the faults, and not where parts end."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.storage.folder import Folder
from agnostic_data.store.manifest import read_manifest


def copies(record):
    return [{"text": text} for text in record["texts"]]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(["a", "bcd", "efghijk", None]), max_size=4), max_size=30))
def test_a_part_ends_with_the_record_that_fills_its_batch(tmp_path_factory, groups):
    groups = [["first"], *groups]
    expected, size, count = [], 0, 0
    for texts in (texts for texts in groups if None not in texts):
        size, count = size + len("".join(texts)), count + len(texts)
        if size >= 12 or count >= 5:
            expected, size, count = [*expected, count], 0, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agnostic_data.build.recipe.BATCH_CHARACTERS", 12)
        patch.setattr("agnostic_data.build.recipe.BATCH_EXAMPLES", 5)
        patch.setattr("agnostic_data.store.writer.PART_DOCUMENTS", 1)
        records, cache = [{"texts": texts} for texts in groups], tmp_path_factory.mktemp("cache")
        corpus = ad.tokenize(records, "bytes", map=copies, on_error="skip", cache_dir=cache)
    parts = read_manifest(Folder(str(corpus.path))).parts
    assert [part.num_documents for part in parts] == expected + [count] * bool(count)
    assert [corpus.decode(ids) for ids in corpus] == [text for texts in groups if None not in texts for text in texts]
    assert [one.line for one in corpus.skipped] == [line for line, texts in enumerate(groups, 1) if None in texts]


def test_a_file_that_is_read_while_it_is_encoded_keeps_its_order_and_its_faults(tmp_path):
    texts = [f"{number} " * (400_000 if number == 700 else 300) for number in range(1500)]
    lines = [json.dumps({"text": text}) for text in texts]
    path = tmp_path / "data.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join([*lines, '{"text": 3}']).encode(), compresslevel=0))
    with pytest.raises(ad.DataError, match=r"data\.jsonl\.gz:1501: the field 'text' is 3"):
        ad.tokenize(path, "bytes")
    corpus = ad.tokenize(path, "bytes", on_error="skip")
    assert [corpus.decode(ids) for ids in corpus] == texts
