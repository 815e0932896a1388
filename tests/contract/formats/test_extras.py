"""Extras, the classification format, and weights that are not 0 or 1."""

import json
import pickle
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app

EXTRAS = ["document", "source", "score"]


def lettered(letters, **columns):
    """Document i repeats letter i, so a token tells which document it is from. Its score is half the letter's code."""
    records = [{"text": letter * (1 + 3 * i % 7), "score": ord(letter) / 2} for i, letter in enumerate(letters)]
    for name, values in columns.items():
        records = [{**record, name: value} for record, value in zip(records, values, strict=True)]
    return ad.tokenize(records, "bytes", schema=ad.Text("text"), columns=["score", *columns])


def expected_extras(batches, step, shape):
    """The extras for each cell, from `explain` and the letters."""
    expected = {"document": np.full(shape, -1), "source": np.full(shape, -1), "score": np.zeros(shape)}
    for trace in batches.explain(step):
        source = int(trace.source == "upper")
        values = trace.document, source, (ord("aA"[source]) + trace.document) / 2
        for name, value in zip(EXTRAS, values, strict=True):
            expected[name][trace.row, trace.start : trace.stop] = value
    return expected


LAYOUTS = {
    "blocks": lambda corpus: ad.blocks(corpus, 6, tail="pad"),
    "windows": lambda corpus: ad.blocks(corpus, 6, stride=2, isolate=True),
    "pack": lambda corpus: ad.pack(corpus, 6),
    "pad": lambda corpus: ad.pad(corpus, 6),
    "left": lambda corpus: ad.pad(corpus, 6, side="left"),
}


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"width": "longest"}])
@pytest.mark.parametrize("kinds", [*((kind, kind) for kind in LAYOUTS), ("pad", "blocks"), ("pack",), ("left",)])
def test_extras_agree_with_the_traces_in_every_shard(kinds, options):
    rows = [LAYOUTS[kind](lettered(text)) for kind, text in zip(kinds, ("abcdefghijk", "ABCDEFG"), strict=False)]
    rows = ad.mix({"lower": rows[0], "upper": rows[1]}, num_rows=25) if len(rows) == 2 else rows[0]
    whole = ad.Batches(rows, 8, extras=EXTRAS, **options)
    for batches in (whole, pickle.loads(pickle.dumps(whole.shard(3, 4)))):
        for step, batch in enumerate(batches):
            *leading, width = batch["input_ids"].shape
            assert [batch[name].dtype for name in EXTRAS] == [np.int64, np.int32, np.float32]
            for name, flat in expected_extras(batches, step, (np.prod(leading), width)).items():
                cells = flat.reshape(*leading, width)
                assert batch[name].tolist() == (cells.max(-1) if kinds[-1] in ("pad", "left") else cells).tolist()


def test_in_plain_blocks_extras_follow_the_inputs_and_not_the_targets():
    rows = ad.blocks(ad.Corpus.from_tokens([[10, 11], [20, 21, 22], [30]]), 5)
    batch = ad.Batches(rows, 1, extras=["document", "source"])[0]
    assert (batch["input_ids"].tolist(), batch["targets"].tolist()) == ([[10, 11, 20, 21, 22]], [[11, 20, 21, 22, 30]])
    assert (batch["document"].tolist(), batch["source"].tolist()) == ([[0, 0, 1, 1, 1]], [[0] * 5])


def test_every_learned_target_has_its_source():
    ones, twos = (ad.Corpus.from_tokens([[token] * size for size in (3, 6, 4)]) for token in (1, 2))
    sources = {"a": ad.pad(ones, 6, train_on_padding=True, pad_id=1), "b": ad.blocks(twos, 6, tail="pad", pad_id=1)}
    for batch in ad.Batches(ad.mix(sources, num_rows=9), 4, extras="source"):
        learned = batch["loss_weights"] > 0
        assert (batch["source"][learned] + 1).tolist() == batch["targets"][learned].tolist()


def test_each_side_of_a_preference_has_its_extras():
    records = [{"prompt": "q", "chosen": "a", "rejected": "bb", "margin": margin} for margin in (3, 4)]
    corpus = ad.tokenize(records, "bytes", columns=["margin"])
    batch = ad.Batches(ad.pad(corpus, 4), 3, shuffle=False, extras=["document", "margin"], format="transformers")[0]
    assert batch["chosen_margin"].tolist() == batch["rejected_margin"].tolist() == [3, 4, 0]
    assert (batch["chosen_document"].tolist(), batch["rejected_document"].tolist()) == ([0, 2, -1], [1, 3, -1])
    packed = ad.Batches(ad.pack(corpus, 15), 1, extras=["margin"])[0]
    assert packed["margin"].tolist() == [[3] * 7 + [4] * 7 + [0]]


@pytest.mark.parametrize(
    "format",
    [None, "transformers", "maxtext", "conditional", "conditional_flat", "encoder_decoder", "generation", dict],
)
def test_a_dict_format_passes_extras_on_and_refuses_its_own_keys_as_names(format):
    records = [{"prompt": "q", "completion": "a", "flag": flag} for flag in (True, False)]
    schema = ad.Prompt() if format == "generation" else None
    corpus = ad.tokenize(records, "bytes", schema=schema, columns=["flag"])
    batch = ad.Batches(ad.pad(corpus, 4), 3, shuffle=False, format=format, extras=["flag", "document"])[0]
    assert (batch["flag"].tolist(), batch["document"].tolist()) == ([True, False, False], [0, 1, -1])
    for rows in (ad.pad(corpus, 4), *([ad.blocks(corpus, 4, isolate=True)] if format == "transformers" else [])):
        for name in set(ad.Batches(rows, 1, format=format)[0]) - {"document", "loss_weights"}:
            with pytest.raises(ad.DataError, match="own fields"):
                ad.Batches(rows, 1, format=format, extras=[name])


def test_xy_takes_extras_only_for_a_transform():
    rows = ad.blocks(ad.Corpus.from_tokens([[1, 2], [3, 4]]), 3)
    with pytest.raises(ad.DataError, match="no place for extras"):
        ad.Batches(rows, 1, format="xy", extras=["document"])

    def mark(batch, random):
        return {**batch, "input_ids": batch["document"]}

    assert ad.Batches(rows, 1, format="xy", extras=["document"], transform=mark)[0][0].tolist() == [[0, 0, 1]]


def test_bad_extras_are_refused_at_once():
    rows = ad.pad(lettered("ab", lang=["en", "de"]), 8)
    bare = ad.pad(ad.tokenize([{"text": "a"}], "bytes"), 8)
    for given, extras, says in [
        (rows, ["lang"], "'lang', which is text"),
        (rows, ["scores"], "Did you mean 'score'"),
        (rows, [3], "list of names"),
        (ad.mix({"a": rows, "b": bare}), ["score"], r"source 'b' lacks.*columns=\['score'\]"),
    ]:
        with pytest.raises(ad.DataError, match=says):
            ad.Batches(given, 1, extras=extras)


@pytest.mark.parametrize("value", [7, "wiki"])
def test_a_column_that_has_a_built_in_name_is_refused_until_it_is_renamed(value):
    with pytest.raises(ad.DataError, match="both the number of each token's source and a column"):
        ad.Batches(ad.pad(lettered("a", source=[value]), 8), 1, extras=["source"])
    assert ad.Batches(ad.pad(lettered("a", origin=[7]), 8), 1, extras=["origin"])[0]["origin"].tolist() == [7]


def test_a_column_of_text_is_no_rival_to_a_mixtures_source():
    rows = ad.pad(lettered("a", source=["wiki"]), 8)
    assert sorted(ad.Batches(ad.mix({"a": rows, "b": rows}), 2, extras=["source"])[0]["source"]) == [0, 1]


def test_a_column_that_is_whole_in_one_source_keeps_the_fractions_of_another():
    sources = {name: ad.pad(lettered("a", size=[size]), 8) for name, size in (("a", 2), ("b", 0.5))}
    assert sorted(ad.Batches(ad.mix(sources, num_rows=2), 2, extras=["size"])[0]["size"]) == [0.5, 2]


@pytest.mark.parametrize(("labels", "dtype"), [([2, 0], np.int64), ([True, False], np.int64), ([0.5, 3.0], np.float32)])
def test_classification_gives_a_label_for_each_row(labels, dtype):
    rows = ad.pad(lettered("ab", label=labels), 5)
    batches = ad.Batches(rows, 2, shuffle=False, format="classification")
    batch = batches[0]
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0, 0], [1] * 5]
    assert (batch["labels"].tolist(), batch["labels"].dtype, batches.num_targets(0)) == (labels, dtype, 2)
    if dtype == np.int64:
        assert ad.Batches(rows, 3, format="classification")[0]["labels"][-1] == -100


def test_classification_says_what_it_needs():
    for rows, says in [
        (ad.pack(lettered("a", label=[1]), 8), "Use ad.pad"),
        (ad.pad(lettered("a"), 8), r"columns=\['score', 'label'\]"),
        (ad.pad(lettered("a", label=["good"]), 8), "is text.*map="),
    ]:
        with pytest.raises(ad.DataError, match=says):
            ad.Batches(rows, 1, format="classification")


def halve(batch, random):
    return {**batch, "loss_weights": batch["loss_weights"] / 2}


def test_counts_and_sums_take_any_weight_but_0_as_1():
    batches = ad.Batches(ad.pack(ad.Corpus.from_tokens([[1, 2, 3], [4, 7]]), 6), 1, transform=halve)
    batch = batches[0]
    assert batches.num_targets(0) == 3
    assert ad.segment_sums(batch["targets"], batch).tolist() == [[5, 7]]
    assert ad.segment_sums(batch["targets"] * batch["loss_weights"], batch).tolist() == [[2.5, 3.5]]


def test_inspect_takes_extras_from_a_flag_or_a_config(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "hi"}\n')
    (tmp_path / "a.yaml").write_text(
        "source: a.jsonl\ntokenizer: bytes\nlayout: {kind: pad, length: 4}\n"
        "batches: {batch_size: 1, extras: [document, source]}"
    )
    for target, *flags in (["a.yaml"], ["a.jsonl", "--tokenizer", "bytes", "--extras", "document,source"]):
        result = CliRunner().invoke(app, ["inspect", str(tmp_path / target), *flags, "--json"])
        assert [field["name"] for field in json.loads(result.stdout)["batches"][0]["fields"]][6:] == EXTRAS[:2]


def test_the_advice_for_a_missing_label_and_for_one_that_is_text_works():
    records, names = [{"text": "a", "label": "bad"}, {"text": "b", "label": "good"}], ["good", "bad"]

    def labels(**options):
        rows = ad.pad(ad.tokenize(records, "bytes", **options), 2)
        return ad.Batches(rows, 2, shuffle=False, format="classification")[0]["labels"].tolist()

    options = {}
    for pattern in (r"(columns=.*?\])", r"(map=.*)\.$"):
        with pytest.raises(ad.DataError) as raised:
            labels(**options)
        options |= eval(f"dict({re.search(pattern, str(raised.value))[1]})", {"names": names})
    assert labels(**options) == [1, 0]
