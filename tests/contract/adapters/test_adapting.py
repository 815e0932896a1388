"""The names that adapters are written on. The loaders' own tests cover passes, workers and prefetching."""

import itertools
import pickle

import numpy as np
import pytest

import agnostic_data as ad
from agnostic_data import adapting
from helpers import numbered_rows, numbers


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 3}, {"batch_size": 3, "last": "drop"}, {"batch_size": {0: 2, 3: 4}, "skip": [(0, 1), (4, 6)]}],
    ids=str,
)
def test_seeking_a_step_is_the_same_as_walking_to_it(options):
    batches = ad.Batches(numbered_rows(10), epochs=3, **options)
    walking, seeking = iter(batches), adapting.Run(batches)
    for step in range(len(batches) + 1):
        seeking.seek(step)
        assert seeking.get_state() == walking.get_state()
        assert numbers(seeking) == numbers(list(batches)[step:])
        next(walking, None)
    with pytest.raises(ad.DataError, match="step is"):
        seeking.seek(len(batches) + 1)


def test_no_step_is_made_up_before_a_state_that_lies_inside_a_step():
    saved = iter(ad.Batches(numbered_rows(12), 5, shuffle=False))
    next(saved)
    run = adapting.Run(ad.Batches(numbered_rows(12), 2, shuffle=False))
    run.set_state(saved.get_state())
    assert numbers([run.batch_at(2)]) == [[6, 7]]
    with pytest.raises(ad.DataError, match="step is 1"):
        run.batch_at(1)


def test_a_pickled_run_goes_on_from_the_same_position():
    run = iter(ad.Batches(numbered_rows(10), 2))
    next(run)
    copied = pickle.loads(pickle.dumps(run))
    assert numbers(copied) == numbers(run) != []


def test_a_shard_that_is_set_late_keeps_the_position_and_replaces_the_last():
    batches = ad.Batches(numbered_rows(16), 4)
    run = iter(batches)
    next(run)
    before = run.worker_key
    run.set_shard(0, 4)
    run.set_shard(1, 2)
    assert run.worker_key != before
    assert numbers(run) == numbers(list(batches.shard(1, 2))[1:])


@pytest.mark.parametrize("width", ["fixed", "longest", [2, 4]], ids=str)
def test_the_spec_describes_the_batches_that_come(width):
    rows = ad.pad(ad.Corpus.from_tokens([[1] * size for size in (1, 1, 3, 3, 3, 3, 7, 7, 7, 7)]), 8)
    batches = ad.Batches(rows, {0: 2, 1: 4}, width=width, accumulate=2, shuffle=False)
    spec = adapting.batch_spec(batches)
    shapes = [batch["input_ids"].shape for batch in batches]
    assert sorted({shape[spec.row_axis] * spec.accumulate for shape in shapes}) == list(spec.batch_sizes)
    assert spec.widths == (None if width == "longest" else tuple(sorted({shape[-1] for shape in shapes})))
    assert (spec.length, spec.epochs, spec.fixed_shapes, spec.model_arguments) == (8, 1, True, False)


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("kind", ["causal", "prefix", "condition", "bidirectional"])
def test_the_mask_rule_agrees_with_the_whole_mask(kind, window):
    corpus = ad.Corpus.from_tokens([[1, 2], [3], [4, 5, 6]], conditions=[[7], [8, 9], [7, 7]])
    batch = ad.Batches(ad.pack(corpus, 7), 2)[0]
    allows, _ = adapting.mask_rule(batch, kind, window=window)
    whole = ad.attention_mask(batch, kind, window=window)
    for index in itertools.product(*map(range, whole.shape)):
        assert allows(*index) == whole[index]


def test_bad_arguments_are_refused():
    rows = numbered_rows(4)
    for function in (adapting.Run, adapting.batch_spec):
        with pytest.raises(ad.DataError, match="batches is a Rows"):
            function(rows)
    with pytest.raises(ad.DataError, match="id_dtype"):
        adapting.Run(ad.Batches(rows, 2), id_dtype=np.uint8)


def test_the_real_rows_are_counted_in_the_global_batch():
    rows = ad.pad(ad.Corpus.from_tokens([[number] for number in range(1, 8)]), 2)
    run = adapting.Run(ad.Batches(rows, {0: 2, 1: 4}, epochs=2).shard(1, 2))
    with pytest.raises(ad.DataError, match="num_real_rows describes the last batch"):
        run.num_real_rows()
    assert [run.num_real_rows() for _ in run] == [2, 4, 1, 4, 3]


def test_without_filler_a_short_batch_stays_short_and_an_empty_shard_gives_none():
    batches = ad.Batches(numbered_rows(5), 4, shuffle=False)
    assert numbers(adapting.Run(batches, filler=False)) == [[1, 2, 3, 4], [5]]
    second_half = adapting.Run(batches, filler=False)
    second_half.set_shard(1, 2)
    first, last = second_half
    assert numbers([first]) == [[3, 4]] and last is None
