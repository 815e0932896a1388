"""What layouts, mixtures and batches do when no argument says otherwise."""

import pickle

import numpy as np
import pytest
import tokenizers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import MARKERS, assert_same, chat, hub, hub_file, write_jsonl

T = ad.Corpus.from_tokens
ROBERTA = "FacebookAI/roberta-base"
pytestmark = pytest.mark.filterwarnings("error::agnostic_data.DataWarning")


def tokens(rows, **options):
    """Each row's ids, without padding."""
    batches = ad.Batches(rows, 1, shuffle=False, **options)
    return [batch["input_ids"][batch["segment_ids"] > 0].tolist() for batch in batches]


def pairs():
    return T([[7, 8, 9], [7]], conditions=[[5] * 6, [5]], eos=2)


@pytest.mark.parametrize(
    ("make", "cut", "dropped"),
    [
        (lambda: ad.pack(T([[5] * 20, []], eos=2), 8), 0, 0),
        (lambda: ad.pack(T([[5] * 20]), 8, overflow="truncate"), 12, 0),
        (lambda: ad.pad(pairs(), 8, overflow="drop"), 0, 9),
        (lambda: ad.pad(pairs(), 8, cut="start"), 2, 0),
        (lambda: ad.pad(pairs(), 8, max_prompt=3), 3, 0),
        (lambda: ad.pad(pairs(), 8, max_response=2), 1, 0),
        (lambda: ad.blocks(T([[5] * 20]), 8, tail="drop"), 3, 0),
        (lambda: ad.blocks(T([[5] * 1000]), 8), 7, 0),
        (lambda: ad.blocks(T([[5] * 13]), 2, stride=10), 7, 0),
    ],
)
def test_a_loss_that_was_asked_for_is_counted_in_silence(make, cut, dropped):
    stats = make().stats
    assert (stats.tokens_cut, stats.tokens_dropped) == (cut, dropped)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda **more: ad.pack(pairs(), 8, **more), {"overflow": "truncate"}),
        (lambda **more: ad.pad(pairs(), 7, max_prompt=5, **more), {"overflow": "truncate"}),
        (lambda **more: ad.blocks(T([[5] * 20]), 8, **more), {"tail": "drop"}),
    ],
)
def test_a_loss_by_default_warns_and_naming_it_keeps_the_state(make, remedy):
    with pytest.warns(ad.DataWarning, match='{}="{}"'.format(*next(iter(remedy.items())))):
        unasked = make()
    assert ad.Batches(unasked, 1).state_at(1) == ad.Batches(make(**remedy), 1).state_at(1)


IDS = st.lists(st.integers(5, 9), min_size=1, max_size=7)
OF_TEXT = [
    (ad.blocks, {"tail": "pad"}),
    (ad.blocks, {"tail": "drop", "stride": 3, "isolate": True}),
    (ad.blocks, {"tail": "pad", "reshuffle": True}),
    (ad.pack, {}),
    (ad.pad, {"overflow": "truncate", "side": "left"}),
]
OF_PAIRS = [
    (ad.blocks, {"tail": "pad", "isolate": False}),
    (ad.pack, {"overflow": "truncate", "cut": "start"}),
    (ad.pack, {"overflow": "split", "max_response": 3}),
    (ad.pad, {"overflow": "drop", "max_prompt": 0}),
    (ad.pad, {"overflow": "truncate", "max_prompt": 2}),
    (ad.pad, {"overflow": "truncate", "max_prompt": 2, "cut": "start"}),
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(IDS, IDS, st.booleans(), st.booleans()), min_size=1, max_size=6),
    st.sampled_from(OF_TEXT + OF_PAIRS),
    st.integers(3, 12),
)
def test_ids_that_hold_bos_or_eos_give_the_batches_of_those_that_dont(records, call, length):
    def corpus(holding):
        starts = [[1] * (bos and holding) + prompt for prompt, _, bos, _ in records]
        ends = [response + [2] * (eos and holding) for _, response, _, eos in records]
        if call in OF_PAIRS:
            return T(ends, conditions=starts, bos=1, eos=2, pad=0)
        return T([start + end for start, end in zip(starts, ends, strict=True)], bos=1, eos=2, pad=0)

    layout, options = call
    try:
        expected = layout(corpus(False), length, **options)
    except ad.DataError:
        assume(False)
    rows = pickle.loads(pickle.dumps(layout(corpus(True), length, **options)))
    assert_same(ad.Batches(rows, 4, epochs=2), list(ad.Batches(expected, 4, epochs=2)))
    assert rows.stats.tokens_kept + rows.stats.tokens_cut + rows.stats.tokens_dropped == rows.corpus.num_tokens
    losses = rows._plan.losses(np.arange(len(records)), rows.corpus.lengths).stretches.values()
    assert (
        sum((stops - starts).sum() for _, starts, stops in losses) == rows.stats.tokens_cut + rows.stats.tokens_dropped
    )


@pytest.mark.parametrize("read", [ad.tokenize, ad.stream])
def test_a_tokenizers_own_output_comes_out_as_it_went_in(read, tmp_path, cache):
    own = tokenizers.Tokenizer.from_file(hub_file(ROBERTA))
    texts = ["A dog runs.", "It moves", "Yes"]
    expected = [own.encode(text).ids for text in texts]
    given = [expected[0][1:-1], expected[1], expected[2][:-1]]
    corpus = read(write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in given]), hub(ROBERTA))
    assert tokens(ad.pad(corpus, 16)) == expected
    assert tokens(ad.pad(corpus, 16, bos=True, eos=True)) == [[0, *ids, 2] for ids in given]


def test_the_state_of_rows_with_two_of_each_loads_only_where_both_are_asked_for():
    corpus = T([[1, 5, 2], [1, 6, 2]], bos=1, eos=2)
    state = ad.Batches(ad.pad(corpus, 8, bos=True, eos=True), 1).state_at(1)
    assert state["layout"] == ad.Batches(ad.pad(T([[5]], bos=1, eos=2), 8), 1).state_at(1)["layout"]
    for options in ({}, {"bos": True}, {"eos": True}):
        with pytest.raises(ad.DataError, match="layout"):
            iter(ad.Batches(ad.pad(corpus, 8, **options), 1)).set_state(state)


def test_a_stream_of_ids_with_their_own_eos_resumes_only_as_it_was_laid_out(tmp_path, cache):
    stream = ad.stream(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [at, 256]} for at in range(6)]), "bytes")
    once, twice = (ad.Batches(ad.pad(stream, 4, eos=eos), 2) for eos in ("auto", True))
    for batches in (once, twice):
        run = iter(batches)
        run.set_state(batches.state_at(1))
        assert_same(run, list(batches)[1:])
    with pytest.raises(ad.DataError):
        iter(once).set_state(twice.state_at(1))


def test_one_token_is_not_both_bos_and_eos_and_a_conditions_eos_closes_no_response():
    assert tokens(ad.pad(T([[3], [3, 5, 3], [5, 3]], bos=3, eos=3), 4)) == [[3, 3], [3, 5, 3], [3, 5, 3]]
    assert tokens(ad.pad(T([[], [6, 2]], conditions=[[5, 2], [5]], eos=2), 4)) == [[5, 2, 2], [5, 6, 2]]


@pytest.mark.parametrize("ids", [[5, 6, 9, 7, 9, 8, 9], [9, 5, 6, 9, 7, 9, 8]])
def test_a_token_file_keeps_one_separator_between_documents(ids, tmp_path, cache):
    header = np.array([20240520, 1, len(ids), *[0] * 253], "<i4").tobytes() if ids[0] == 9 else b""
    (tmp_path / "a.bin").write_bytes(header + np.array(ids, "<u2").tobytes())
    corpus = ad.open_corpus(tmp_path / "a.bin", dtype="uint16", separator=9, eos=9)
    assert tokens(ad.blocks(corpus, 16, tail="pad")) == [ids if ids[-1] == 9 else [*ids, 9]]


def test_a_large_corpus_is_read_through_once_a_sample_finds_its_own_eos(tmp_path, cache, monkeypatch):
    T([[5, 2] if number in (0, 9876) else [5] for number in range(10_000)], eos=2).save(tmp_path / "store")
    for name in ("cache.SMALL", "held.SMALL", "held._FEW_TOKENS"):
        monkeypatch.setattr(f"agnostic_data.layouts.{name}", 10)
    for layout in (ad.pad, ad.pad, ad.blocks):  # The second takes its plan from the cache.
        rows = layout(ad.open_corpus(tmp_path / "store"), 4)
        assert (ad.Batches(rows, len(rows))[0]["input_ids"][:, :2] == [5, 2]).all()
        assert rows.stats.fill == (0.5 if layout is ad.pad else 1)


@pytest.mark.parametrize("kind", ["tokens", "store", "file", "stream"])
def test_a_mixture_refuses_ids_beyond_its_tokenizer(kind, tmp_path, cache):
    def mixed(largest):
        ids, path = [5] * 9000 + [largest] + [5] * 9000, tmp_path / f"{largest}"
        if kind == "file":
            np.save(path, ids)
            corpus = ad.open_corpus(f"{path}.npy")
        elif kind == "tokens":
            corpus = T([ids])
        else:
            read = ad.stream if kind == "stream" else ad.tokenize
            corpus = read(write_jsonl(path.with_suffix(".jsonl"), [{"input_ids": ids}]), None)
        sources = {"ids": corpus, "text": ad.tokenize([{"text": "aaa"}], "bytes")}
        mixture = ad.mix({name: ad.pack(one, 4, pad_id=0) for name, one in sources.items()}, {"ids": 1, "text": 1})
        return ad.Batches(mixture, 2, shuffle=False)[0]["input_ids"].tolist()

    with pytest.raises(ad.DataError, match="'ids' has the id 999, and the tokenizer of 'text' ends at 25"):
        mixed(999)
    assert mixed(200) == [[5] * 4, [97, 97, 97, 256]]


@pytest.mark.parametrize("record", [{"prompt": "abc", "completion": "def"}, chat("abc", "def")])
def test_responses_are_cut_from_their_prompts_only_on_request(record):
    schema = ad.Chat(template={"user": "U", "assistant": "A"}) if "messages" in record else None
    corpus = ad.tokenize([record] * 2, "bytes", schema=schema)
    with pytest.raises(ad.DataError, match="ad.pack.*isolate=True or isolate=False"):
        ad.blocks(corpus, 4)
    with pytest.raises(ad.DataError, match="ad.pack.*ad.blocks with isolate=True"):
        ad.Batches(ad.pack(corpus, 16), 1, length={0: 4, 1: 16})
    whole = [token for row in tokens(ad.pack(corpus, 16)) for token in row]
    for isolate in (False, True):
        rows = ad.blocks(corpus, 32, isolate=isolate, tail="pad")
        assert tokens(rows) == tokens(rows, length=4) == [whole]


def test_prompts_are_padded_on_the_left():
    corpus = ad.tokenize([{"prompt": "a"}, {"prompt": "abc"}], "bytes", schema=ad.Prompt())

    def mask(**side):
        return ad.Batches(ad.pad(corpus, 3, **side), 2, shuffle=False, format="generation")[0]["attention_mask"]

    assert mask().tolist() == [[0, 0, 1], [1, 1, 1]]
    assert mask(side="right").tolist() == [[1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("way", ["default", "truncate", "stream", "mixture"])
def test_a_classifier_gets_a_long_text_as_its_tokenizer_truncates_it(way, tmp_path, cache):
    texts = [" ".join(["word"] * count) for count in (1, 5, 6, 7, 30)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "label": at} for at, text in enumerate(texts)])
    corpus = (ad.stream if way == "stream" else ad.tokenize)(path, hub(ROBERTA), columns=["label"])
    rows = ad.pad(corpus, 8, overflow="truncate" if way == "truncate" else None)
    rows = ad.mix({"a": rows}, when_exhausted="stop") if way == "mixture" else rows
    (batch,) = ad.Batches(rows, 5, shuffle=False, format="classification")
    own = tokenizers.Tokenizer.from_file(hub_file(ROBERTA))
    own.enable_truncation(8)
    own.enable_padding(pad_id=1)
    assert batch["input_ids"].tolist() == [one.ids for one in own.encode_batch(texts)]
    assert batch["attention_mask"].tolist() == [one.attention_mask for one in own.encode_batch(texts)]
    assert batch["labels"].tolist() == [0, 1, 2, 3, 4]


def test_a_classifier_gets_every_piece_of_a_text_on_request():
    corpus = ad.tokenize([{"text": "abcde", "label": 1}], "bytes", columns=["label"])
    (batch,) = ad.Batches(ad.pad(corpus, 3, overflow="split"), 2, shuffle=False, format="classification")
    assert [corpus.decode(ids) for ids in batch["input_ids"]] == ["abc", "de<eos>"]


def test_float_labels_are_never_filler():
    rows = ad.pad(ad.tokenize([{"text": "a", "label": 0.5}] * 3, "bytes", columns=["label"]), 4)
    with pytest.raises(ad.DataError, match='last="drop"'):
        ad.Batches(rows, 2, format="classification")
    (batch,) = ad.Batches(rows, 2, format="classification", last="drop")
    assert batch["labels"].tolist() == [0.5, 0.5]


def test_a_classifier_gets_a_pair_with_its_separator(cache):
    def ids(schema):
        records = [{"first": "A dog runs.", "second": "It moves.", "label": 1}]
        rows = ad.pad(ad.tokenize(records, hub(ROBERTA), schema=schema, columns=["label"]), 32)
        return ad.Batches(rows, 1, width="longest", format="classification")[0]["input_ids"][0].tolist()

    own = tokenizers.Tokenizer.from_file(hub_file(ROBERTA))
    assert ids(ad.Pair("first", "second")) == own.encode("A dog runs.", "It moves.").ids
    assert ids(ad.Text("{first}</s></s>{second}", allow_special=True)) == own.encode("A dog runs.", "It moves.").ids


def test_a_stream_of_chats_keeps_its_bos_when_prompts_are_cut(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("What is it? " * 20, "It is so.")])
    tokenizer = hub("google-bert/bert-base-uncased")  # It puts id 101 before each text.
    rows = [
        ad.pad(read(path, tokenizer, schema=ad.Chat(template=MARKERS)), 32, cut="start")
        for read in (ad.tokenize, ad.stream)
    ]
    stored, streamed = (ad.Batches(one, 1)[0]["input_ids"][0].tolist() for one in rows)
    assert streamed == stored and streamed[0] == 101
