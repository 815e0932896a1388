"""The exact order of a pretraining run's rows, and a state from within a pool. The fixture is not to be regenerated."""

import json

import pytest

import agnostic_data as ad
from helpers import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "pretraining.json"


def corpus(count, first=10):
    """Document n repeats the id `first` + n, from 1 to 11 times."""
    return ad.Corpus.from_tokens([[first + n] * (n * 7 % 11 + 1) for n in range(count)], eos=2)


def mixed(weights, **options):
    sources = {"a": ad.pack(corpus(30), 12), "b": ad.pad(corpus(5, 50), 12), "c": ad.pad(corpus(9, 70), 12)}
    return ad.mix(sources, weights, **options)


def balanced(batch_size):
    return ad.Batches(ad.pad(corpus(53), 12), batch_size, seed=7, epochs=2, balance=3)


WEIGHTS = {"a": 4, "b": 3, "c": 1}
RECIPE = {"weights": {0: WEIGHTS, 0.75: {"a": 1, "b": 1}}, "num_tokens": 400, "max_epochs": {"b": 1.5}}
RUNS = {
    "rotation": lambda: ad.Batches(mixed(WEIGHTS, num_rows=21), 8, seed=7, epochs=2),
    "balance": lambda: balanced(6),
    "balance of a mixture, in micro-batches": lambda: ad.Batches(
        mixed(WEIGHTS, num_rows=50), 24, seed=7, balance=1, accumulate=2
    ),
    "a capped mixture with phases by share": lambda: ad.Batches(mixed(**RECIPE), 8, shuffle=False),
    "a capped mixture by tokens": lambda: ad.Batches(mixed(**RECIPE, by="tokens"), 8, seed=7),
    "multiple_of and max_segments": lambda: ad.Batches(
        ad.pack(corpus(30), 24, multiple_of=4, max_segments=3), 4, shuffle=False
    ),
}


def lines(batches):
    """Each step's ids, with a bar between rows."""
    steps = (batch["input_ids"].reshape(-1, batch["input_ids"].shape[-1]) for batch in batches)
    return [" | ".join(" ".join(map(str, row)) for row in rows) for rows in steps]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_keeps_its_order(name):
    assert lines(RUNS[name]()) == json.loads(FIXTURE.read_text())["runs"][name]


@pytest.mark.parametrize("batch_size", [6, 4])
def test_a_state_from_within_a_balanced_pool_goes_on_at_any_batch_size(batch_size):
    pinned = json.loads(FIXTURE.read_text())
    assert balanced(6).state_at(4) == pinned["state"]
    run = iter(balanced(batch_size))
    run.set_state(pinned["state"])
    assert lines(run) == (pinned["runs"]["balance"][4:] if batch_size == 6 else pinned["rest in steps of 4"])
