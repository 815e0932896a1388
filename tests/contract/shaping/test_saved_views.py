"""A corpus that is saved and opened acts as the one that was saved."""

import json
import tempfile

import pytest
import tokenizers

import agnostic_data as ad
from helpers import ROOT, documents, random_corpus

HALVES = {"a": 1, "b": 1}


def reopened(corpus, parent):
    corpus.save(folder := tempfile.mkdtemp(dir=parent), records=True)
    return ad.open_corpus(folder)


def test_the_chunks_of_one_record_fall_on_both_sides_unless_it_is_split_first():
    sides = ad.Corpus.from_tokens([range(1000)]).chunk(10).split(HALVES, by="chunk")
    assert all(30 < len(side) < 70 for side in sides.values())
    whole = ad.Corpus.from_tokens([[number] * 30 for number in range(40)])
    a, b = ({ids[0] for ids in documents(side.chunk(10))} for side in whole.split(HALVES).values())
    assert a and b and not a & b


def test_lines_within_a_long_text_are_kept_though_the_tokenizer_drops_newlines(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    (tmp_path / "long.txt").write_text(("word" * 10 + " and\n") * 26_000)
    live = ad.tokenize(tmp_path / "long.txt", tokenizer, max_unknown=1).chunk(9000)
    saved = reopened(reopened(live, tmp_path).chunk(5000), tmp_path)
    places = [(at, token) for at in range(len(saved) - 1) for token in (0, 1500, 3999)]
    lines = [saved.origin(*place).line for place in places]
    assert lines == [live.chunk(5000).origin(*place).line for place in places]
    assert len(set(lines)) > 2 * len(saved)


def test_damaged_keys_are_refused(tmp_path):
    random_corpus().chunk(3).save(tmp_path)
    (keys,) = tmp_path.glob("*.keys")
    keys.write_bytes(b"\1" + keys.read_bytes()[1:])
    with pytest.raises(ad.DataError, match=r"\.keys: this file"):
        ad.open_corpus(tmp_path).split(HALVES)


def test_a_view_from_the_first_release_keeps_its_split_and_its_state():
    folder = ROOT / "tests" / "fixtures" / "view-1"
    expected = json.loads(folder.with_suffix(".json").read_text())
    corpus = ad.open_corpus(folder)
    assert documents(corpus.split(HALVES)["a"]) == expected["split"]
    run = iter(ad.Batches(ad.pad(corpus, 4), 4, shuffle="local"))
    run.set_state(expected["state"])
    assert [batch["input_ids"].tolist() for batch in run] == expected["rest"]
