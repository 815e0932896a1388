"""A config never trains on what it holds out, scores all of it, and has no key that does nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import texts, write_jsonl

ROWS = "layout: {kind: pad, length: 32}\nbatches: {batch_size: 4}\n"
BASE = "tokenizer: bytes\n" + ROWS
TRAIN, TEST = ([f"{name} {at}" for at in range(count)] for name, count in (("train", 30), ("test", 5)))


@pytest.fixture(autouse=True)
def in_a_folder_of_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, names in (("named", ("train", "test")), ("parts", ("a", "b"))):
        Path(folder).mkdir()
        for name, lines in zip(names, (TRAIN, TEST), strict=True):
            records = [{"text": text, "fold": at % 3} for at, text in enumerate(lines)]
            write_jsonl(Path(folder, f"{name}.jsonl"), records)


def load(text):
    Path("config.yaml").write_text(text)
    return ad.load_config("config.yaml")


def sides(text):
    config = load(text)
    batches = [config.build(split) for split in ("train", "validation")]
    return [texts(one.rows.corpus) for one in batches]


def scored(batches):
    return [token for batch in batches for token in batch["targets"][batch["loss_weights"] > 0].tolist()]


@pytest.mark.parametrize("data", ["source: named", "source: named/*.jsonl", "concat: [{source: named}]"])
def test_training_takes_train_when_validation_takes_another_split(data):
    assert sides(f"{BASE}{data}\nvalidation: {{split: test}}") == [TRAIN, TEST]


@pytest.mark.parametrize(
    "mixture",
    ["{a: {source: named, validation: {split: test}}}}", "{a: {source: named}}}\nvalidation: {split: test}"],
)
def test_a_source_of_a_mixture_trains_on_train_too(mixture):
    batches = load(f"{BASE}mix: {{num_rows: 30, sources: {mixture}").build()
    paths = {Path(trace.origin.path).name for step in range(len(batches)) for trace in batches.explain(step)}
    assert paths == {"train.jsonl"}


def test_a_trained_tokenizer_never_sees_the_named_validation_split():
    config = load(ROWS + "tokenizer: {train: {vocab_size: 263}}\nsource: named\nvalidation: {split: test}")
    expected = ad.train_tokenizer("named/train.jsonl", 263)
    assert config.build("validation").rows.corpus[0].tolist() == expected.encode(TEST[0]).ids


def test_a_file_that_validation_names_does_not_inherit_the_training_split():
    assert sides(BASE + "source: named\nsplit: train\nvalidation: {source: named/test.jsonl}") == [TRAIN, TEST]


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize(
    "text",
    [
        "source: parts/*.jsonl\nvalidation: {source: parts/b.jsonl}",
        "source: parts\nstream: true\nvalidation: {source: parts/b.jsonl}",
        "source: parts\nvalidation: {source: link.jsonl}",
        "source: parts\nfilters: [[fold, '>', 0]]\nvalidation: {source: parts/b.jsonl, filters: [[fold, '<', 2]]}",
        "source: parts\nselect: {start: 1}\nvalidation: {source: parts/b.jsonl}",
        "concat: [{source: parts/a.jsonl}, {source: parts/b.jsonl}]\nvalidation: {source: parts/b.jsonl}",
        "corpus: store\nvalidation: {source: parts/b.jsonl}",
        "source: parts/b.jsonl\nvalidation: {corpus: store}",
        "mix: {sources: {a: {source: parts}, b: {source: parts/a.jsonl, validation: {source: parts/b.jsonl}}}}",
    ],
)
def test_a_validation_file_among_the_training_data_is_refused(text, split):
    Path("link.jsonl").symlink_to("parts/b.jsonl")
    ad.tokenize("parts", "bytes").save("store")
    with pytest.raises(ad.DataError, match=r"b\.jsonl(:\d)? is in the training data.*Keep it out of the training"):
        load(BASE + text).build(split)
    assert sides(BASE + "source: parts/a*.jsonl\nvalidation: {source: parts/b.jsonl}") == [TRAIN, TEST]


def test_the_same_split_or_store_on_both_sides_is_refused():
    ad.Corpus.from_tokens([[1, 2], [3, 4]]).save("store")
    for text in (
        BASE + "source: named\nvalidation: {split: train}",
        ROWS + "corpus: store\nvalidation: {corpus: store}",
    ):
        with pytest.raises(ad.DataError, match="is in the training data"):
            load(text).build()


def test_shares_that_are_drawn_apart_are_refused_and_splitting_by_content_settles_it():
    text = (
        BASE + "splits: {train: 1, validation: 1}\nmix: {sources: {all: {source: parts}, b: {source: parts/b.jsonl}}}"
    )
    with pytest.raises(ad.DataError, match="split_by: content"):
        load(text).build()
    config = load(text + "\nsplit_by: content")
    training, validation = config.build(), config.build("validation")
    seen = {trace.origin for step in range(20) for trace in training.explain(step)}
    held = {trace.origin for step in range(len(validation)) for trace in validation.explain(step)}
    assert (len(seen | held), seen & held) == (35, set())


@pytest.mark.parametrize(
    "text",
    [
        "filters: [[fold, '>', 0]]\nvalidation: {source: parts, filters: [[fold, '==', 0]]}",
        "select: {start: 5}\nvalidation: {source: parts, select: {stop: 5}}",
        "limit: 30\nvalidation: {source: parts/b.jsonl}",
    ],
)
def test_one_file_may_serve_both_sides_with_other_records(text):
    training, validation = sides(f"{BASE}source: parts\n{text}")
    assert sorted(training + validation) == sorted(TRAIN + TEST)


def test_saved_splits_of_one_source_and_stores_of_other_records_are_accepted():
    halves = ad.tokenize("parts", "bytes").split({"one": 1, "two": 1})
    in_memory = [ad.tokenize([{"text": text} for text in lines], "bytes") for lines in (TRAIN, TEST)]
    for at, corpora in enumerate((list(halves.values()), in_memory)):
        for name, corpus in zip("ab", corpora, strict=True):
            corpus.save(f"{name}{at}")
        assert sides(f"{ROWS}corpus: a{at}\nvalidation: {{corpus: b{at}}}") == list(map(texts, corpora))


def test_a_named_split_of_a_corpus_is_refused_when_the_config_is_loaded():
    for split in ("train", "test"):
        ad.tokenize(f"named/{split}.jsonl", "bytes").save(split)
    with pytest.raises(ad.DataError, match="a corpus has none.*validation: {corpus: "):
        load(ROWS + "corpus: train\nvalidation: {split: test}")
    assert sides(ROWS + "corpus: train\nvalidation: {corpus: test}") == [TRAIN, TEST]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("corpus: store\nfilters: [[fold, '==', 0]]", "filters"),
        ("corpus: store\nlimit: 3", "limit"),
        ("corpus: store\nschema: chat", "schema"),
        ("corpus: store\ntokenizer: bytes", "tokenizer"),
        ("corpus: store\nsplit: train", "split"),
        ("concat: [{corpus: store}, {source: parts}]\ntokenizer: bytes\nfilters: [[fold, '==', 0]]", "filters"),
        ("mix: {sources: {a: {corpus: store, columns: [fold]}}}", "columns"),
        ("corpus: store\nsplit_by: content", "split_by"),
        ("corpus: store\nsplit_seed: 0", "split_seed"),
    ],
)
def test_a_key_that_does_nothing_is_refused_when_the_config_is_loaded(text, key):
    with pytest.raises(ad.DataError, match=f"config.yaml: {key} does nothing"):
        load(ROWS + text)


def test_select_does_to_a_corpus_what_filters_and_limit_do_to_a_source():
    ad.tokenize("parts/a.jsonl", "bytes", columns=["fold"]).save("store")
    config = load(ROWS + "corpus: store\nselect: {where: [[fold, '==', 0]], stop: 4}")
    assert texts(config.build().rows.corpus) == TRAIN[::3][:4]


def test_the_training_sources_filters_leave_a_validation_corpus_alone():
    ad.tokenize("parts/b.jsonl", "bytes").save("store")
    text = BASE + "source: parts/a.jsonl\nfilters: [[fold, '==', 0]]\nvalidation: {corpus: store}"
    assert sides(text) == [TRAIN[::3], TEST]


HELD = "tokenizer: bytes\nsource: parts/a.jsonl\nbatches: {batch_size: 4, last: drop}\n"


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(2, 50), st.none() | st.integers(1, 60))
def test_validation_in_blocks_scores_each_token_once(length, stride):
    layout = json.dumps({"kind": "blocks", "length": length, "stride": stride, "tail": "drop"})
    config = load(f"{HELD}layout: {layout}\nvalidation: {{source: parts/b.jsonl}}")
    batches = config.build("validation")
    expected = [token for text in TEST for token in (*text.encode(), batches.rows.corpus.special.eos)]
    assert scored(batches) == expected[1:]


@pytest.mark.parametrize("kind", ["pack", "pad"])
@pytest.mark.parametrize("overflow", ["drop", "truncate"])
def test_validation_splits_the_long_texts_that_training_leaves_out(kind, overflow):
    config = load(f"{HELD}layout: {{kind: {kind}, length: 4, overflow: {overflow}}}\nsplits: {{train: 1, test: 1}}")
    rows = config.build("test").rows
    assert rows.stats.tokens_kept == rows.corpus.num_tokens


def test_validation_scores_whole_responses():
    for name in "ab":
        write_jsonl(Path(f"parts/{name}.jsonl"), [{"prompt": name, "completion": "0123456789"}])
    config = load(HELD + "layout: {kind: pad, length: 16, max_response: 4}\nvalidation: {source: parts/b.jsonl}")
    assert bytes(scored(config.build("validation"))[:-1]) == b"0123456789"


def test_a_layout_under_validation_may_ask_to_drop_its_tail():
    text = HELD + "layout: {kind: blocks, length: 8}\nvalidation: {source: parts/b.jsonl, layout: {kind: blocks, %s}}"
    num_slots = sum(len(one) + 1 for one in TEST)
    assert len(scored(load(text % "length: 16").build("validation"))) == num_slots - 1
    assert len(scored(load(text % "length: 16, tail: drop").build("validation"))) == (num_slots - 1) // 16 * 16
    assert np.all(load(text % "length: 16").build()[0]["loss_weights"] == 1)


def test_validation_in_a_format_that_cannot_mark_padding_is_refused_until_it_has_another_or_drops_its_end():
    text = HELD.replace("last:", "format: xy, last:") + "layout: {kind: blocks, length: 4, tail: drop}\n"
    text += "validation: {source: parts/b.jsonl, %s}"
    with pytest.raises(ad.DataError, match="In the split 'validation'.*padding.*under validation"):
        load(text % "").build("validation")
    assert len(scored(load(text % "batches: {format: null}").build("validation"))) == 34
    dropping = "layout: {kind: blocks, length: 4, tail: drop}, batches: {last: drop}"
    assert [x.shape for x, _ in load(text % dropping).build("validation")] == [(4, 4)] * 2
