import itertools
import re
import runpy
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import ROOT

EOS, FIRST_WORD = 1, 1000
SENTINELS = range(999, 899, -1)
UL2 = [
    {"weight": 2, "mode_id": 5},
    {"density": 0.5, "mean_span": 32, "mode_id": 6},
    {"density": 0.25, "mean_span": None, "mode_id": 7},
]


def corpus_of(lengths, eos=EOS):
    """Documents in which no word comes twice."""
    words = itertools.count(FIRST_WORD)
    return ad.Corpus.from_tokens([list(itertools.islice(words, length)) for length in lengths], eos=eos)


def undone(batch):
    """For each row: its mode or None, its text, and its spans."""
    for ids, mask, row in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        *inputs, last = ids[mask == 1].tolist()
        labels = row[row != -100].tolist()
        assert last == EOS and labels[-1:] in ([], [EOS])
        spans = {}
        for token in labels[:-1]:
            if token in SENTINELS:
                spans[token] = span = []
            else:
                span.append(token)
        assert list(spans) == [token for token in inputs if token in SENTINELS] == list(SENTINELS[: len(spans)])
        mode = inputs.pop(0) if inputs and inputs[0] in (5, 6, 7) else None
        yield mode, [word for token in inputs for word in spans.get(token, [token])], list(spans.values())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=8),
    st.integers(2, 70),
    st.floats(0.01, 0.99),
    st.floats(1, 9),
    st.sampled_from([None, UL2]),
)
def test_undoing_the_noise_gives_each_row_back(lengths, length, density, mean_span, mixture):
    rows = ad.blocks(corpus_of(lengths), length, tail="pad")
    batches = ad.Batches(rows, 5, transform=ad.SpanCorruption(SENTINELS, EOS, density, mean_span, settings=mixture))
    for step, (batch, plain) in enumerate(zip(batches, ad.Batches(rows, 5), strict=True)):
        texts = [ids[real > 0].tolist() for ids, real in zip(plain["input_ids"], plain["segment_ids"], strict=True)]
        assert [text for _, text, _ in undone(batch)] == texts
        assert all(all(spans) for _, _, spans in undone(batch))
        assert (batch["labels"][[len(text) < 2 for text in texts]] == -100).all()
        assert batches.num_targets(step) == (batch["labels"] != -100).sum()
        assert all(batch[name].shape == first.shape for name, first in batches[0].items())


def test_the_defaults_give_t5s_shapes_and_spare_each_documents_end():
    noise = ad.SpanCorruption(SENTINELS, EOS)
    assert noise.raw_length(512) == 568
    batch = ad.Batches(ad.blocks(corpus_of([9, 30, 4] * 900), 568, tail="drop"), 64, transform=noise)[0]
    assert batch["input_ids"].shape == (64, 512) and batch["labels"].shape == (64, 114)
    assert batch["attention_mask"].all()
    for _, _, spans in undone(batch):
        assert (len(spans), sum(map(len, spans))) == (28, 85) and not any(EOS in span for span in spans)


def test_every_way_to_cut_a_row_is_as_likely():
    rows = ad.blocks(corpus_of([54001], eos=None), 9)
    batch = ad.Batches(rows, 6000, transform=ad.SpanCorruption(SENTINELS, EOS, 5 / 9, 5 / 3))[0]
    ways = Counter(tuple(word - text[0] for span in spans for word in span) for _, text, spans in undone(batch))
    assert len(ways) == 6 * 3  # Five noise tokens in three runs, and four clean tokens in three runs.
    assert all(abs(count - 6000 / 18) < 65 for count in ways.values())


def test_a_mixture_follows_its_weights_and_each_row_its_setting():
    noise = ad.SpanCorruption(SENTINELS, EOS, settings=UL2)
    assert noise.raw_length(116) == 127
    batch = ad.Batches(ad.blocks(corpus_of([99] * 1300), 127), 1000, transform=noise)[0]
    assert batch["input_ids"].shape == (1000, 116)
    found = Counter((mode, len(spans), sum(map(len, spans))) for mode, _, spans in undone(batch))
    assert found == pytest.approx({(5, 6, 19): 500, (6, 2, 64): 250, (7, 1, 32): 250}, abs=45)
    assert all(spans == [text[-32:]] for mode, text, spans in undone(batch) if mode == 7)


def test_extras_move_with_the_inputs_in_micro_batches():
    rows = ad.blocks(corpus_of([10] * 9), 20, tail="pad")
    batch = ad.Batches(rows, 6, accumulate=2, extras=["document"], transform=ad.SpanCorruption(SENTINELS, EOS))[0]
    is_word = batch["input_ids"] >= FIRST_WORD
    assert batch["document"].shape == (2, 3, 19)
    assert (batch["document"][is_word] == (batch["input_ids"][is_word] - FIRST_WORD) // 10).all()
    assert (batch["document"][batch["attention_mask"] == 0] == -1).all()


def test_the_noise_of_a_seed_never_changes():
    rows = ad.blocks(corpus_of([13]), 12)
    batch = ad.Batches(rows, 1, transform=ad.SpanCorruption(SENTINELS, EOS, 0.5, 2))[0]
    assert batch["input_ids"].tolist() == [[1000, 1001, 1002, 999, 1007, 998, 1009, 1010, 997, 1]]
    assert batch["labels"].tolist() == [[999, 1003, 1004, 1005, 1006, 998, 1008, 997, 1011, 1]]


@pytest.mark.parametrize(
    ("says", "layout", "arguments"),
    [
        ("up to 28 spans, and sentinel_ids has 27", ad.blocks, {"sentinel_ids": SENTINELS[:27]}),
        ("up to 142 spans", ad.blocks, {"settings": [{}, {"density": 0.5, "mean_span": 2}]}),
        ("Use ad.blocks", ad.pack, {}),
        ("Use ad.blocks", ad.pad, {}),
        ("leave isolate out", lambda *given: ad.blocks(*given, isolate=True), {}),
        ("repeats an id", ad.blocks, {"sentinel_ids": [9] * 100}),
        ("density is 1", ad.blocks, {"density": 1}),
        ("mean_span is 0.5", ad.blocks, {"mean_span": 0.5}),
        ("Pass one of 'weight', 'density'", ad.blocks, {"settings": [{"densty": 0.5}]}),
        ("Every weight", ad.blocks, {"settings": [{"weight": 0}]}),
    ],
)
def test_a_bad_setting_is_refused_before_any_batch(says, layout, arguments):
    rows = layout(corpus_of([567, 567, 568]), 568)
    with pytest.raises(ad.DataError, match=says):
        ad.Batches(rows, 1, transform=ad.SpanCorruption(**{"sentinel_ids": SENTINELS, "eos_id": EOS, **arguments}))


def test_the_batch_is_in_transformers_format_already_and_takes_no_other():
    rows, noise = ad.blocks(corpus_of([20]), 20), ad.SpanCorruption(SENTINELS, EOS)
    plain = ad.Batches(rows, 1, transform=noise)[0]
    np.testing.assert_equal(ad.Batches(rows, 1, transform=noise, format="transformers")[0], plain)
    with pytest.raises(ad.DataError, match="Leave format= out"):
        ad.Batches(rows, 1, transform=noise, format="xy")


def test_a_config_gives_the_same_batches(tmp_path):
    (tmp_path / "a.txt").write_text("to be or not to be " * 9)
    (tmp_path / "a.yaml").write_text(
        "source: a.txt\ntokenizer: bytes\nlayout: {kind: blocks, length: 20, tail: pad}\n"
        "batches: {batch_size: 4, transform: {kind: span_corruption, sentinel_ids: [300, 301],\n"
        "  settings: [{weight: 2}, {density: 0.25, mean_span: null, mode_id: 302}]}}"
    )
    corpus = ad.tokenize(tmp_path / "a.txt", "bytes")
    mixture = [{"weight": 2}, {"density": 0.25, "mean_span": None, "mode_id": 302}]
    noise = ad.SpanCorruption([300, 301], corpus.special.eos, settings=mixture)
    expected = ad.Batches(ad.blocks(corpus, 20, tail="pad"), 4, transform=noise)[0]
    np.testing.assert_equal(ad.load_config(tmp_path / "a.yaml").build()[0], expected)


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)
def test_the_examples_t5_learns(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_text("to be or not to be " * 60)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["t5", "a.txt", "--length", "32", "--steps", "20"])
    runpy.run_path(str(ROOT / "examples" / "t5_span_corruption.py"), run_name="__main__")
    losses = [float(value) for value in re.findall(r"'loss': '?([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] - 1
