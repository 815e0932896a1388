"""Mixtures whose weights are shares of tokens, and the state at any step."""

import itertools
import json
import pickle

import numpy as np
import pytest

import agnostic_data as ad
from helpers import assert_same, numbered_rows


def sources():
    """Source 1 has 40 tokens in 20 rows, and source 2 has 160 in 20."""
    long = ad.Corpus.from_tokens([[2] * 8] * 20)
    short = ad.Corpus.from_tokens([[1], [1, 1, 1]] * 10)
    return {"short": ad.pad(short, 8), "long": ad.pad(long, 8)}


def tokens_in(mixture, start, stop):
    ids = np.array([batch["input_ids"] for batch in itertools.islice(ad.Batches(mixture, 1), start, stop)])
    return np.count_nonzero(ids == 1), np.count_nonzero(ids == 2)


def test_names_are_sorted():
    assert ad.mix(sources()).names == ["long", "short"]


@pytest.mark.parametrize(
    ("options", "num_rows", "expected"),
    [
        ({"weights": {"short": 0.5, "long": 0.5}}, 100, (160, 160)),
        ({"weights": {"short": 3, "long": 1}}, 260, (480, 160)),
        ({}, 40, (40, 160)),
        ({"temperature": 2}, 60, (80, 160)),
        ({"weights": {"short": 9, "long": 1}, "temperature": 2}, 260, (480, 160)),
    ],
)
def test_weights_are_shares_of_real_tokens(options, num_rows, expected):
    assert tokens_in(ad.mix(sources(), by="tokens", **options), 0, num_rows) == expected


def test_phases_start_at_rows_and_a_later_one_may_change():
    even = {"short": 1, "long": 1}
    mixture = ad.mix(sources(), {0: even, 100: {"short": 1, "long": 4}}, by="tokens")
    assert (tokens_in(mixture, 0, 100), tokens_in(mixture, 100, 140)) == ((160, 160), (40, 160))
    assert repr(mixture) == "Mix(endless, by tokens; long 50.0%, short 50.0%; from row 100: long 80.0%, short 20.0%)"
    state = ad.Batches(ad.mix(sources(), even, by="tokens"), 10).state_at(3)
    run = iter(ad.Batches(pickle.loads(pickle.dumps(mixture)), 10))
    run.set_state(state)
    assert_same([next(run)], [ad.Batches(mixture, 10)[3]])
    with pytest.raises(ad.DataError, match="the mixture's phase"):
        iter(ad.Batches(ad.mix(sources(), even), 10)).set_state(state)


def test_both_sides_of_a_preference_count():
    def rows(text):
        return ad.pad(ad.tokenize([{"prompt": "p", "chosen": "c", "rejected": text}], "bytes"), 16, eos=False)

    mixture = ad.mix({"a": rows("r"), "b": rows("r" * 9)}, {"a": 1, "b": 1}, by="tokens")
    assert [used[:2] for used in ad.Batches(mixture, 4).usage(1).values()] == [(3, 12), (1, 12)]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "epochs": 3},
        {"batch_size": {0: 2, 3: 6}, "epochs": 3, "skip": [(1, 2), (4, 7)]},
        {"batch_size": 2, "epochs": 2, "skip": [(0, 1), (8, 99)], "group_by_length": 4},
        {"batch_size": 4, "epochs": None, "skip": [(2, 3)]},
    ],
)
@pytest.mark.parametrize("mixed", [False, True])
def test_state_at_is_the_state_of_a_run_that_got_there(options, mixed):
    rows = ad.mix(sources(), {0: {"long": 1}, 6: {"short": 1}}, num_rows=11) if mixed else numbered_rows(11)
    batches = ad.Batches(rows, **options)
    run = iter(batches)
    states = [run.get_state(), *(run.get_state() for _ in itertools.islice(run, 20))]
    for view in (batches, batches.shard(1, 2)):
        assert [json.loads(json.dumps(view.state_at(step))) for step in range(len(states))] == states
    if options["epochs"]:
        assert batches.state_at(-1) == states[-2]
        with pytest.raises(IndexError):
            batches.state_at(len(batches) + 1)


@pytest.mark.parametrize("skip", [(3, 100), (3, 5)])
def test_a_skip_counts_only_steps_that_exist(skip):
    assert len(ad.Batches(numbered_rows(9), 2, skip=[skip])) == 3
