"""What contract/layouts/test_layouts.py leaves out, because it takes private names."""

import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from agnostic_data.conformance import reference
from agnostic_data.layouts import cache as plans
from agnostic_data.layouts.best_fit import best_fit
from helpers import assert_same, random_corpus
from strategies import sources


@given(sources())
def test_stats_count_what_the_reference_keeps(source):
    expected = source.expected_rows()
    assume(expected)
    rows = source.rows()
    stats, corpus = rows.stats, rows.corpus
    cells = [cell for row in expected for segment in row for cell in segment]
    assert stats.tokens_kept + stats.tokens_cut + stats.tokens_dropped == corpus.num_tokens
    assert stats.documents_kept + stats.documents_dropped + stats.documents_empty == len(corpus)
    assert stats.fill == pytest.approx(len(cells) / (len(rows) * rows.length))
    if source.layout != "blocks":
        assert stats.documents_kept == len({cell.token.document for cell in cells})
        assert stats.max_segments == max(map(len, expected))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=200))
def test_best_fit_fills_its_bins_as_the_slow_way_does(sizes):
    sizes = np.sort(sizes)[::-1]
    loads = np.bincount(best_fit(sizes, 30), sizes)
    assert 0 < loads.min() <= loads.max() <= 30
    assert len(loads) == reference.best_fit_rows(sizes.tolist(), 30, 30)


@pytest.mark.parametrize("layout", [ad.blocks, ad.pack, ad.pad])
def test_a_large_plan_is_written_once_and_mapped(layout, tmp_path, cache, monkeypatch):
    corpus = random_corpus(300, pairs=True)
    layout = partial(
        layout, **({"isolate": False, "tail": "drop"} if layout is ad.blocks else {"overflow": "truncate"})
    )
    expected = list(ad.Batches(layout(corpus, 16), 64))
    monkeypatch.setattr("agnostic_data.store.writer.PART_DOCUMENTS", 1)
    monkeypatch.setattr("agnostic_data.store.documents._TOKENS_AT_ONCE", 500)
    corpus.save(tmp_path / "store")
    for module in ("layouts.cache", "store.documents"):
        monkeypatch.setattr(f"agnostic_data.{module}.SMALL", 10)
    rows = layout(ad.open_corpus(tmp_path / "store"), 16)
    assert len(documents_of(rows.corpus).manifest.parts) > 5
    assert_same(ad.Batches(rows, 64), expected)
    plan = next((cache / "plans").glob("*.plan"))
    plan.write_bytes(plan.read_bytes()[:-8])
    assert_same(ad.Batches(layout(rows.corpus, 16), 64), expected)
    monkeypatch.setattr(plans, "_save", None)
    assert_same(ad.Batches(pickle.loads(pickle.dumps(rows)), 64), expected)
