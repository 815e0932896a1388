"""Naming a default changes no fingerprint, and the states that the first release saved for such calls still load."""

import json
import pickle
import re
from dataclasses import replace

import pytest

import agnostic_data as ad
from agnostic_data.api.batches import pipeline_of, with_pipeline
from agnostic_data.migrations.fingerprints import fingerprint
from agnostic_data.order.ramp import Cursor
from first_cut_cases import CALLS, LINES, batches_of, next_batches, tokenized
from helpers import ROOT

SAVED = json.loads((ROOT / "tests" / "fixtures" / "first-cuts.json").read_text())


def resumed(batches, saved):
    # Only a hash of the rows was saved, so they can't be sorted. A mixture's steps then had no rotation.
    run = iter(with_pipeline(batches, replace(pipeline_of(batches), rotates=False)))
    run.set_state(saved["state"])
    return next_batches(run)


def state_of(corpus):
    return iter(ad.Batches(ad.blocks(corpus, 64), 2)).get_state()


def test_arguments_that_say_what_is_detected_keep_the_fingerprint(tmp_path):
    (tmp_path / "a.jsonl").write_text(CALLS["utf-8"][1])
    (tmp_path / "a.csv").write_text("id,text\n" + "".join(f'1,"{line}"\n' for line in LINES))
    encodings = [{"encoding": name} for name in ("utf-8", "UTF8", "u8", "utf_8_sig")]
    for name, spellings in {
        "a.jsonl": [*encodings, {"format": "jsonl"}],
        "a.csv": [{"format": "csv", "delimiter": ",", "header": True, "quotes": True, "encoding": "utf8"}],
    }.items():
        plain = state_of(ad.tokenize(tmp_path / name, "bytes", cache_dir=tmp_path / "cache"))
        for options in spellings:
            assert state_of(ad.tokenize(tmp_path / name, "bytes", cache_dir=tmp_path / "cache", **options)) == plain


@pytest.mark.parametrize("call", ["utf-8", "sound cuts"])
def test_a_first_state_resumes_where_the_documents_are_the_same(call, tmp_path):
    corpus = pickle.loads(pickle.dumps(tokenized(call, tmp_path)))
    assert (
        fingerprint(batches_of(corpus)["plain"]._pipeline.rows, Cursor())["corpus"]
        != SAVED[call]["plain"]["state"]["corpus"]
    )
    batches = batches_of(corpus)
    for kind in ("plain", "mix of views"):
        assert resumed(batches[kind], SAVED[call][kind]) == SAVED[call][kind]["next"]
    with pytest.raises(ad.DataError, match="saved for other data"):
        resumed(batches["plain"], SAVED["wrong cuts"]["plain"])


@pytest.mark.parametrize(
    ("call", "kind", "reason"),
    [("wrong cuts", "plain", "in two"), ("wrong cuts", "mix of views", "in two"), ("utf-8", "local", "goes by parts")],
)
def test_a_first_state_with_other_batches_is_refused_with_a_store_that_resumes(call, kind, reason, tmp_path):
    saved = SAVED[call][kind]
    with pytest.raises(ad.DataError, match=reason) as refusal:
        resumed(batches_of(tokenized(call, tmp_path))[kind], saved)
    path = re.search(r"open_corpus\('(.*)'\)", str(refusal.value))[1]
    assert resumed(batches_of(ad.open_corpus(path))[kind], saved) == saved["next"]
