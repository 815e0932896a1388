import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import write_jsonl


def numbered(count, first=1):
    """Each row's first id names it, and its length is skewed as real documents' are."""
    lengths = np.random.default_rng(first).pareto(1, count) * 4 + 1
    return ad.pad(ad.Corpus.from_tokens([[first + at] * int(min(size, 32)) for at, size in enumerate(lengths)]), 32)


def names(batches):
    return [[name for name in batch["input_ids"][..., 0].ravel().tolist() if name] for batch in batches]


def costs(batch):
    return (batch["segment_ids"] > 0).sum(axis=-1) ** 2


def test_with_one_step_in_a_pool_each_step_keeps_its_rows_and_any_ranks_are_nearer_even():
    plain, balanced = (ad.Batches(numbered(2000), 48, last="drop", balance=balance) for balance in (None, 1))
    assert list(map(sorted, names(plain))) == list(map(sorted, names(balanced)))
    for ranks in (2, 3, 4, 6, 12):
        before, after = (
            np.mean([(own := costs(batch).reshape(ranks, -1).sum(axis=1)).max() / own.mean() for batch in batches])
            for batches in (plain, balanced)
        )
        assert after - 1 < (before - 1) / 2


def test_a_pool_evens_out_each_micro_batch_and_its_steps_are_not_sorted():
    batches = ad.Batches(numbered(4096), 8, accumulate=2, balance=64)
    found = np.array([costs(batch) for batch in batches])
    assert found.max(axis=-1).sum() / found.mean(axis=-1).sum() < 1.05
    assert abs(np.corrcoef(np.arange(len(found)) % 64, found.sum(axis=(1, 2)))[0, 1]) < 0.15


def test_no_rank_always_gets_the_longest_row():
    slowest = [costs(batch).argmax() for batch in ad.Batches(numbered(4000), 8, balance=1)]
    assert np.bincount(slowest).max() < len(slowest) / 4


def test_any_step_is_as_near_as_the_first_and_shards_join():
    batches = ad.Batches(numbered(100), 8, balance=4, epochs=None)
    shards = [pickle.loads(pickle.dumps(batches.shard(rank, 4)))[10**12]["input_ids"] for rank in range(4)]
    assert np.concatenate(shards).tolist() == batches[10**12]["input_ids"].tolist()


SIZES = st.sampled_from([2, 4, 6, 10, {0: 2, 3: 6, 5: 4}])


@given(st.lists(st.tuples(SIZES, st.integers(1, 5), st.integers(0, 9)), min_size=1, max_size=4), st.booleans())
def test_each_row_comes_once_however_often_the_batch_size_and_the_pool_change(legs, is_mixed):
    rows = numbered(61)
    if is_mixed:
        rows = ad.mix({"a": numbered(30), "b": numbered(31, first=31)}, num_rows=61)
    seen, state = [], None
    for size, balance, steps in [*legs, (4, 2, 999)]:
        run = iter(batches := ad.Batches(rows, size, balance=balance, epochs=2))
        if state:
            run.set_state(state)
        seen += [name for _, batch in zip(range(steps), run, strict=False) for name in names([batch])[0]]
        state = run.get_state()
        again = iter(batches)
        again.set_state(state)
        if not isinstance(size, dict):
            assert names(again) == names(run)
    assert sorted(seen[:61]) == sorted(seen[61:]) == list(range(1, 62))


def test_steps_of_and_skip_follow_the_dealt_rows():
    options = {"balance": 3, "group_by_length": 5, "epochs": 2}
    batches, skipping = ad.Batches(numbered(50), 4, **options), ad.Batches(numbered(50), 4, skip=[(1, 5)], **options)
    steps = names(batches)
    assert names(skipping) == steps[:1] + steps[5:]
    assert all(document + 1 in steps[batches.steps_of(document, 1)[0]] for document in range(50))
    with pytest.raises(ad.DataError, match="would now have other rows"):
        iter(ad.Batches(numbered(50), 2, skip=[(1, 5)], **options)).set_state(skipping.state_at(0))


def test_balance_can_be_turned_on_at_any_step_and_off_at_the_end_of_a_pool():
    plain, balanced = ad.Batches(numbered(48), 4), ad.Batches(numbered(48), 4, balance=3)
    for first, second, step in ((plain, balanced, 2), (balanced, plain, 3)):
        (run := iter(second)).set_state(first.state_at(step))
        assert sorted(name for own in names(first)[:step] + names(run) for name in own) == list(range(1, 49))
    with pytest.raises(ad.DataError, match="balance"):
        iter(plain).set_state(balanced.state_at(2))


def test_a_stream_is_balanced_across_its_eras_and_resumes(tmp_path):
    for file in range(6):
        write_jsonl(tmp_path / f"{file}.jsonl", [{"input_ids": [file * 11 + at + 1] * (at + 1)} for at in range(11)])

    def batches(size):
        return ad.Batches(ad.pad(ad.stream(f"{tmp_path}/*.jsonl", None, era_bytes=600), 11), size, balance=3, epochs=2)

    for stop in (1, 5, 16, 18):
        first, second = iter(batches(4)), iter(batches(6))
        seen = names(next(first) for _ in range(stop))
        second.set_state(first.get_state())
        seen = [name for own in seen + names(second) for name in own]
        assert sorted(seen[:66]) == sorted(seen[66:]) == list(range(1, 67))
