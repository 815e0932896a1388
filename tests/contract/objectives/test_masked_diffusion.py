import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import MARKERS, assert_same, chat, random_corpus

MASK = 999


def noised(rows, batch_size=4, block=None, **options):
    return ad.Batches(rows, batch_size, transform=ad.MaskedDiffusion(MASK, block), **options)


def joined(corpus, length):
    return ad.blocks(corpus, length, isolate=False, tail="drop")


def ever_masked(rows):
    """The tokens, row after row, that some epoch masks. There are as many as `num_targets` says."""
    batches = noised(rows, len(rows) + 1, shuffle=False, last="pad", epochs=None)
    masked = np.any([batches[step]["noise_mask"] for step in range(30)], axis=0)
    assert batches.num_targets(0) == masked.sum()
    return batches[0]["targets"][masked].tolist()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([ad.pack, ad.pad, joined]), st.booleans(), st.sampled_from([None, 1, 8]), st.integers(0, 99))
def test_the_noise_can_be_undone_and_each_block_has_one_level(layout, pairs, block, seed):
    rows = layout(random_corpus(20, seed=seed, pairs=pairs, bos=1), 40)
    clean, batch = ad.Batches(rows, 4, seed=seed)[0], noised(rows, 4, block, seed=seed)[0]
    masked, levels, real = batch["noise_mask"], batch["noise_level"], clean["segment_ids"] > 0
    assert np.array_equal(batch["input_ids"] == MASK, masked)
    assert np.array_equal(np.where(masked, batch["targets"], batch["input_ids"]), clean["input_ids"])
    assert not masked[~real | clean["condition_mask"] | (clean["input_ids"] == 1)].any()
    assert np.array_equal(batch["loss_weights"][masked], 1 / levels[masked])
    assert not batch["loss_weights"][~masked].any() and not levels[~real].any()
    blocks = np.stack([real.nonzero()[0], clean["segment_ids"][real], clean["positions"][real] // (block or 40)], 1)
    drawn = set(zip(map(tuple, blocks.tolist()), levels[real].tolist(), strict=True))
    assert len(drawn) == len(np.unique(blocks, axis=0)) == len(np.unique(levels[real]))


def test_levels_are_uniform_and_are_the_rates_of_masking():
    batches = noised(ad.pad(ad.Corpus.from_tokens([[5] * 64] * 4000), 64), 4000, block=16)
    batch = batches[0]
    levels = batch["noise_level"]
    assert levels.min() >= 0.001 and levels.max() <= 1
    for tenth in range(10):
        within = (tenth / 10 <= levels) & (levels < (tenth + 1) / 10)
        assert within.mean() == pytest.approx(0.1, abs=0.01)
        assert batch["noise_mask"][within].mean() == pytest.approx(levels[within].mean(), abs=0.01)
    assert batch["loss_weights"].sum() / batches.num_targets(0) == pytest.approx(1, abs=0.02)


def test_golden_values():
    batch = noised(ad.pack(ad.Corpus.from_tokens([[5, 6, 7, 8], [3, 4]], eos=2), 8), 1, block=4)[0]
    assert batch["input_ids"].tolist() == [[999, 6, 7, 8, 2, 3, 999, 2]]
    assert batch["noise_level"][0, [0, 4, 5]].tolist() == pytest.approx([0.216318, 0.794579, 0.444758], abs=1e-6)


@pytest.mark.parametrize("layout", [ad.pack, ad.pad, lambda *args, **more: ad.blocks(*args, tail="pad", **more)])
@pytest.mark.parametrize(("bos", "added"), [(None, False), (1, True), (1, False), (2, True), (2, False)])
def test_all_of_a_text_can_be_masked_but_its_bos_even_if_eos_has_the_same_id(layout, bos, added):
    corpus = ad.Corpus.from_tokens([[5, 6, 7], [8, 9]], bos=bos, eos=2)
    assert sorted(ever_masked(layout(corpus, 12, bos=added))) == [2, 2, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [7, 8, 2]), ({"side": "left"}, [7, 8, 2]), ({"train_on_padding": True}, [7, 8, 2, 2, 2])],
)
def test_the_response_ends_with_eos_and_any_learned_padding(options, expected):
    corpus = ad.Corpus.from_tokens([[7, 8]], conditions=[[5, 6]], bos=2, eos=2)
    assert ever_masked(ad.pad(corpus, 8, bos=True, **options)) == expected


def test_only_the_replies_of_a_chat_can_be_masked():
    corpus = ad.tokenize([chat("a", "bc", "d", "ef")], "bytes", schema=ad.Chat(template=MARKERS))
    rows = ad.pack(corpus, 64)
    clean = ad.Batches(rows, 1)[0]
    replies = clean["targets"][clean["loss_weights"] > 0].tolist()
    assert ever_masked(rows) == replies and ord("b") in replies and ord("d") not in replies
    assert set(ever_masked(ad.blocks(corpus, 2, isolate=False, tail="drop"))) <= set(
        replies
    )  # Rows start within the user's turns too.


def test_a_mixture_respects_each_of_its_sources():
    text = ad.blocks(ad.Corpus.from_tokens([[3], [4], [3], [4]], bos=1, eos=2), 6, bos=True, tail="drop")
    pairs = ad.pack(ad.Corpus.from_tokens([[7, 8]], conditions=[[5]], bos=1, eos=2), 6, bos=False)
    for sources in ({"a": text, "b": pairs}, {"a": pairs, "b": text}):
        batch = noised(ad.mix(sources, {"a": 1, "b": 1}, num_rows=100), 100)[0]
        assert set(batch["targets"][batch["noise_mask"]].tolist()) == {2, 3, 4, 7, 8}


def test_a_block_that_does_not_divide_the_row_is_refused_at_once():
    with pytest.raises(ad.DataError, match=r"Blocks of 9 tokens don't divide rows of 40.*block to 8"):
        noised(ad.pack(random_corpus(), 40), block=9)


@pytest.mark.parametrize(("key", "source"), [("false", ad.tokenize), ("true", ad.stream)])
def test_a_config_gives_the_same_batches_from_a_corpus_or_a_stream(tmp_path, key, source):
    (tmp_path / "a.jsonl").write_text('{"text": "to be or not to be"}\n' * 8)
    (tmp_path / "run.yaml").write_text(
        f"source: a.jsonl\ntokenizer: bytes\nstream: {key}\nlayout: {{kind: pack, length: 40}}\n"
        f"batches: {{batch_size: 4, transform: {{kind: masked_diffusion, mask_id: {MASK}, block: 8}}}}"
    )
    batch = next(iter(ad.load_config(tmp_path / "run.yaml").build()))
    assert_same([batch], [next(iter(noised(ad.pack(source(tmp_path / "a.jsonl", "bytes"), 40), block=8)))])
    assert batch["noise_mask"].any()
