"""What contract/inspecting/test_showing_documents.py leaves out, because it takes private names."""

from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.inspect.report import Extent
from agnostic_data.store.documents import Parts
from contract.inspecting import test_showing_documents as public

shown = public.shown


def test_a_huge_document_is_cut_and_only_what_is_shown_is_read(monkeypatch, shown):
    corpus, counts, read = ad.tokenize([{"text": "猫" * 100_000 + "end"}], "bytes"), [], Parts.read
    monkeypatch.setattr(Parts, "read", lambda self, address, count: counts.append(count) or read(self, address, count))
    start = shown(corpus, 0)
    assert "tokens 0 to 1,023 of 300,003. Pass first_token=1024 for the next ones, or max_display=300003" in start
    # The cut falls inside a character, which is shown once, with its last byte.
    assert f"«{'猫' * 341}»" in start and "«猫猫»" in shown(corpus, 0, first_token=1024, max_display=5)
    assert "«猫end»" in shown(corpus, 0, first_token=-6) and max(counts) < 1100


@given(st.sets(st.integers(0, 60)), st.integers(0, 59), st.none() | st.integers(1, 70))
def test_windows_are_apart_and_hold_all_that_was_asked_for(edges, first, most):
    spans = list(zip(*[iter(sorted(edges))] * 2, strict=False))
    places = [at for window in Extent(most, sft=True).windows(60, spans, first, 20) for at in window]
    wanted = {at for span in spans for edge in span if edge >= first for at in range(edge - 4, edge + 4)}
    assert places == sorted(set(places)) and set(places) <= set(range(first, 60))
    assert (wanted | set(range(first, first + (most or 0)))) & set(range(first, 60)) <= set(places)
