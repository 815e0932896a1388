"""A document's own EOS is found wherever it lies in a corpus that is looked through in stretches."""

import numpy as np
import pytest

import agnostic_data as ad

COUNT = 70_000


@pytest.mark.parametrize("where", [1, 16_383, 16_384, COUNT - 1])
@pytest.mark.parametrize("own", [[5, 2], [2, 5]])
def test_one_separator_among_many_documents_is_not_doubled(tmp_path, cache, where, own):
    documents = np.full((COUNT, 2), 5)
    documents[where] = own
    ad.Corpus.from_tokens(documents, eos=2).save(tmp_path / "store")
    for _ in range(2):  # The second time, what was found comes from the cache.
        rows = ad.blocks(ad.open_corpus(tmp_path / "store"), 3 * COUNT, tail="pad")
        batch = ad.Batches(rows, 1)[0]
        assert (batch["input_ids"][batch["segment_ids"] > 0] == 2).sum() == COUNT
