"""The command line spells the remedies that an error carries, and leaves every other word as it is."""

import json
import pickle
from pathlib import Path

import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from agnostic_data.cli.advice import respelled
from agnostic_data.errors import RecordError, advise, marked, warn
from command import app

SKIP = f"Pass {advise(on_error='skip')}."


@pytest.mark.parametrize("name", ["run seed=1.jsonl", "run ad.pad header=True .jsonl", 'a on_error="skip" b.jsonl'])
@pytest.mark.parametrize(
    ("in_config", "remedy"), [(False, "pass --set on_error=skip."), (True, "pass on_error: skip.")]
)
def test_a_path_that_looks_like_advice_is_shown_as_it_is(name, in_config, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text('{"text": "a"}\n{"text": 5}\n')
    Path("config.json").write_text(json.dumps({"source": name, "tokenizer": "bytes"}))
    arguments = ["config.json"] if in_config else [name, "--tokenizer", "bytes"]
    with pytest.raises(ad.DataError) as refusal:
        CliRunner().invoke(app, ["stats", *arguments], catch_exceptions=False)
    assert str(refusal.value).startswith(f"{tmp_path / name}:2: ") and str(refusal.value).endswith(remedy)


def test_a_remedy_outlasts_pickling_and_wrapping():
    inner = pickle.loads(pickle.dumps(RecordError(f"it is bad. {SKIP}")))
    error = ad.DataError(f"run seed=1.jsonl:3: {marked(inner)}")
    assert str(error) == f"{error}" == error.args[0] == 'run seed=1.jsonl:3: it is bad. Pass on_error="skip".'
    assert respelled(error, in_config=False) == "run seed=1.jsonl:3: it is bad. Pass --set on_error=skip."


def test_a_warning_carries_its_remedy():
    with pytest.warns(ad.DataWarning, match='^Pass on_error="skip".$') as caught:
        warn(SKIP)
    assert respelled(caught[0].message, in_config=True) == "Pass on_error: skip."


def test_advice_that_only_words_can_give_has_a_form_for_each_user():
    error = ad.DataError(f"Split it {advise('with corpus.chunk(size)', elsewhere='with the key chunk')}.")
    assert str(error) == "Split it with corpus.chunk(size)."
    assert respelled(error, in_config=True) == "Split it with the key chunk."
