"""Joined corpora, with their offsets in memory and in files."""

import pickle

import numpy as np
import pytest

import agnostic_data as ad
from contract.shaping.test_concat import batches
from helpers import assert_same, documents, random_corpus


@pytest.mark.parametrize("layout", [ad.pad, ad.pack, ad.blocks])
@pytest.mark.parametrize("small", [4, 1 << 18])
def test_ids_of_any_width_are_served_as_one_corpus_would_be(tmp_path, monkeypatch, layout, small):
    for module in ("store.documents", "layouts.cache"):
        monkeypatch.setattr(f"agnostic_data.{module}.SMALL", small)
    members = [ad.Corpus.from_tokens([range(300), [], [70_000] * 20], eos=1), random_corpus(eos=1).chunk(3)[::-1]]
    for dtype in ("u1", ">i2", "<u8"):
        np.save(path := tmp_path / f"{dtype[-1]}.npy", np.arange(2, 252).reshape(1, -1).repeat(3, 0).astype(dtype))
        members.append(ad.open_corpus(path))
    joined = ad.concat([ad.concat(members[:2])[:], ad.concat(members[2:]), members[0]])
    expected = [ids for member in [*members, members[0]] for ids in documents(member)]
    assert documents(joined) == expected
    assert (joined.num_tokens, joined.lengths.tolist()) == (sum(map(len, expected)), list(map(len, expected)))
    whole = ad.Corpus.from_tokens(expected, eos=1, pad=joined.special.pad, bos=joined.special.bos)
    assert_same(batches(pickle.loads(pickle.dumps(joined)), layout), batches(whole, layout))
