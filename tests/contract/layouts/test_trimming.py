import pickle

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import MARKERS, ROBERTA, SMOL, assert_same, chat, hub, learned, shared, texts, write_jsonl


def whole(rows, **options):
    return ad.Batches(rows, len(rows), shuffle=False, **options)[0]


def segments(batch, side=""):
    ids, numbers = batch[f"{side}input_ids"], batch[f"{side}segment_ids"]
    return [row[own == n].tolist() for row, own in zip(ids, numbers, strict=True) for n in range(1, own.max() + 1)]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=5),
    st.integers(4, 50),
    st.sampled_from([ad.pad, ad.pack]),
    st.sampled_from(["start", "end"]),
    st.none() | st.integers(1, 9),
    st.sampled_from([None, 1]),
)
def test_trimming_keeps_what_a_slow_reference_keeps(sizes, length, layout, cut, max_response, bos):
    prompts = [list(range(100, 100 + size)) for size, _ in sizes]
    responses = [list(range(200, 200 + size)) for _, size in sizes]
    expected = []
    for prompt, response in zip(prompts, responses, strict=True):
        start, end, kept = [bos] if bos else [], [*response, 2][:max_response], list(prompt)
        while cut == "start" and len(start + kept + end) > length and len(kept) > max(length // 16, 1):
            kept.pop(0)
        if len(start + kept) < length:
            expected.append((start + kept + end)[:length])
    assume(expected)
    corpus = ad.Corpus.from_tokens(responses, conditions=prompts, bos=bos, eos=2)
    rows = layout(corpus, length, overflow="truncate", cut=cut, max_response=max_response)
    batch = whole(pickle.loads(pickle.dumps(rows)))
    assert sorted(segments(batch)) == sorted(expected)
    tokens = [token for row in expected for token in row]
    assert sorted(batch["targets"][batch["loss_weights"] > 0]) == sorted(t for t in tokens if t == 2 or t >= 200)
    assert batch["condition_mask"].sum() == sum(t == 1 or 100 <= t < 200 for t in tokens)
    assert rows.stats.tokens_kept == sum(token > 2 for token in tokens)


def test_a_chat_keeps_its_last_reply_and_learns_what_is_left_of_earlier_ones():
    corpus = ad.tokenize([chat("first", "abcdef", "q", "xyz")], "bytes", schema=ad.Chat(template=MARKERS))
    length = len(corpus[0]) - texts(corpus)[0].index("def")
    batch = whole(ad.pad(corpus, length, cut="start"))
    assert segments(batch) == [corpus[0][-length:].tolist()]
    assert corpus.decode(batch["targets"][batch["loss_weights"] > 0]) == "".join(learned(corpus)[0])[4:]


def test_a_bos_that_the_documents_hold_outlasts_the_cut():
    corpus = ad.tokenize([{"input_ids": [0, 11, 12, 13, 14], "loss_mask": [0, 0, 0, 0, 1]}], hub(ROBERTA))
    assert segments(whole(ad.pad(corpus, 3, cut="start"))) == [[0, 13, 14]]


def test_both_sides_of_a_preference_keep_the_same_prompt():
    corpus = ad.tokenize([{"prompt": "ABCDEFGH", "chosen": "x", "rejected": "yyy"}], "bytes")
    padded = whole(ad.pad(corpus, 7, cut="start"))
    expected = ["FGHx<eos>", "FGHyyy<eos>"]
    assert [corpus.decode(segments(padded, side)[0]) for side in ("chosen_", "rejected_")] == expected
    assert list(map(corpus.decode, segments(whole(ad.pack(corpus, 13, cut="start"))))) == expected


def test_cutting_the_start_drops_no_real_preference():
    corpus = ad.tokenize(shared("data/sharegpt_dpo_en.json"), hub(SMOL))
    assert len(ad.pad(corpus, 512, overflow="truncate")) < 70
    assert len(ad.pad(corpus, 512, overflow="truncate", cut="start")) == 100
    assert ad.pack(corpus, 512, overflow="truncate", cut="start").stats.documents_dropped == 0


def test_prompts_for_generation_keep_their_end():
    corpus = ad.tokenize([{"prompt": "ABCDEF"}], "bytes", schema=ad.Prompt())
    assert segments(whole(ad.pad(corpus, 3, cut="start", side="left"))) == [list(b"DEF")]


def test_a_config_takes_the_same_options(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "abcdefgh", "completion": "xyz"}])
    (tmp_path / "run.yaml").write_text(
        "{source: a.jsonl, tokenizer: bytes, schema: {kind: pair, joined: true}, batches: {batch_size: 1},"
        " layout: {kind: pad, length: 6, cut: start, max_response: 2}}"
    )
    assert segments(ad.load_config(tmp_path / "run.yaml").build()[0]) == [list(b"efghxy")]


def test_max_response_is_the_width_of_the_labels_after_their_bos():
    corpus = ad.Corpus.from_tokens([[7], [7, 8, 9, 9]], conditions=[[5], [6]], bos=1, eos=2)
    batch = whole(ad.pad(corpus, 8, max_response=3, bos=False), format="encoder_decoder")
    assert batch["labels"].tolist() == [[7, 2, -100], [7, 8, 9]]
    rows = ad.pad(corpus, 8, max_response=3)
    assert whole(rows, format="encoder_decoder")["labels"].tolist() == [[1, 7, 2, -100], [1, 7, 8, 9]]


@pytest.mark.parametrize("layout", [ad.pad, ad.pack])
def test_the_advice_for_no_rows_works(layout):
    corpus = ad.Corpus.from_tokens([[7]], conditions=[[3, 4, 5, 6]])
    with pytest.raises(ad.DataError, match='pass cut="start"'):
        layout(corpus, 3)
    assert_same(
        [whole(layout(corpus, 3, cut="start"))], [whole(layout(ad.Corpus.from_tokens([[7]], conditions=[[5, 6]]), 3))]
    )
