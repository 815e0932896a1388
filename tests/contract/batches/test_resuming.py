"""The changes that a saved state allows, in any combination."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.adapting import Run
from helpers import is_rotation


def rows_from(first, count):
    return ad.pad(ad.Corpus.from_tokens([[first + at] * (2 + at % 3) for at in range(count)]), 4)


FORTY = rows_from(1, 40)
SOURCES = {"a": rows_from(100, 7), "b": rows_from(200, 11), "new": rows_from(300, 5)}


def run_of(size, state=None, rows=FORTY, **options):
    run = iter(ad.Batches(rows, size, shuffle=False, **options))
    if state:
        run.set_state(json.loads(json.dumps(state)))
    return run


def saved_after(steps, run):
    list(itertools.islice(run, steps))
    return run.get_state()


def places(run):
    return [[int(first) - 1 for first in batch["input_ids"][:, 0] if first] for batch in run]


def test_a_skip_that_is_done_is_not_done_again_at_a_larger_batch_size():
    state = saved_after(4, run_of(2, skip=[(3, 5)]))
    assert places(run_of(4, state, skip=[(3, 5)])) == [list(range(at, at + 4)) for at in range(12, 40, 4)]


def test_a_skip_that_lies_ahead_keeps_its_rows():
    state = saved_after(2, run_of(2, skip=[(3, 5)]))
    assert places(run_of(4, state, skip=[(3, 5)], last="drop"))[:2] == [[4, 5, 10, 11], [12, 13, 14, 15]]


def test_later_passes_keep_a_skips_rows_and_their_length_counts_them():
    run = Run(ad.Batches(FORTY, 4, shuffle=False, skip=[(21, 23)]))
    run.set_state(saved_after(1, run_of(2, skip=[(21, 23)])), any_pass=True)
    list(run.take_pass())
    run.set_pass(1)
    assert run.pass_length == 9
    assert list(itertools.chain(*places(run.take_pass()))) == [0, 1, *range(6, 40)]


def test_a_range_that_is_edited_along_with_the_batch_size_is_refused_unless_its_rows_are_the_same():
    state = saved_after(1, run_of(2, skip=[(2, 8)]))
    with pytest.raises(ad.DataError, match=r"can't be known. Keep \(2, 8\)"):
        run_of(4, state, skip=[(2, 9)])
    assert places(run_of(4, state, skip=[(2, 8), (8, 9)]))[0] == [2, 3, 16, 17]
    assert places(run_of(2, state, skip=[(2, 9)]))[1] == [18, 19]
    state = saved_after(2, run_of(2, skip=[(2, 8)]))
    assert places(run_of(4, state, skip=[(1, 4)]))[0] == [16, 17, 18, 19]


def test_a_skip_in_a_later_epoch_needs_the_same_steps_or_the_same_num_rows():
    short, long = (ad.mix({"a": FORTY}, num_rows=count) for count in (8, 16))
    state = saved_after(1, run_of(2, rows=short, epochs=2, skip=[(5, 7)]))
    assert places(run_of(2, state, long, skip=[(5, 7)])) == [[2, 3], [4, 5], [6, 7], [8, 9], [14, 15]]
    with pytest.raises(ad.DataError, match="Restore num_rows"):
        run_of(4, state, long, skip=[(5, 7)])


def test_num_rows_cannot_change_under_a_pool_that_has_begun():
    short, long = (ad.mix({"a": FORTY}, num_rows=count) for count in (10, 20))
    options = {"group_by_length": 6}
    before, within = (saved_after(steps, run_of(2, rows=short, **options)) for steps in (3, 4))
    assert sorted(itertools.chain(*places(run_of(2, before, long, **options)))) == list(range(6, 20))
    assert len(places(run_of(2, within, short, **options))) == 1
    with pytest.raises(ad.DataError, match="last pool"):
        run_of(2, within, long, **options)


def test_a_state_holds_the_rows_of_its_skips():
    plain, skipping = saved_after(4, run_of(2)), saved_after(4, run_of(2, skip=[(3, 5)]))
    assert skipping == {**plain, "rows": 12, "order": [1, 40, [[3, 5, 0, 6, 0, 10]], []]}
    assert places(run_of(2, {**plain, "rows": 12}, skip=[(3, 5)]))[0] == [12, 13]


@pytest.mark.parametrize("skip", [None, 3, [[3, 5]], [[3, 5, 0, 6, 0, "x"]], [[3, 5, 0, 6, 0, 2]]], ids=str)
def test_a_damaged_skip_in_a_state_is_refused(skip):
    with pytest.raises(ad.DataError, match="damaged"):
        run_of(2, {**run_of(2).get_state(), "order": [1, 40, skip, []]})


def walk(position, step, sizes, epoch_rows, drop):
    """Yield the number and rows of each step, one row at a time. Rows are numbered on through the epochs."""
    while True:
        size = sizes[max(first for first in sizes if first <= step)]
        rows = range(position, min(position + size, (position // epoch_rows + 1) * epoch_rows))
        position = rows.stop
        if len(rows) == size or not drop:
            yield step, rows
            step += 1


def rows_of_steps(start, stop, position, *ramp):
    """The rows ahead that these steps take, in a run that goes on from `position`."""
    next_step = next(step for step, rows in walk(0, 0, *ramp) if rows.stop > position)
    steps = itertools.takewhile(lambda one: one[0] < stop, walk(position, next_step, *ramp))
    taken = [rows for step, rows in steps if step >= start]
    return set(range(taken[0].start, taken[-1].stop)) if taken else set()


LEGS = st.fixed_dictionaries(
    {
        "sizes": st.dictionaries(st.integers(1, 9), st.integers(1, 4), max_size=2),
        "first_size": st.integers(1, 4),
        "ranks": st.integers(1, 2),
        "accumulate": st.sampled_from([None, 2]),
        "width": st.sampled_from(["fixed", "longest", [3]]),
        "format": st.sampled_from([None, "transformers", "conditional_flat"]),
        "last": st.sampled_from(["pad", "drop"]),
        "new_skips": st.lists(st.tuples(st.integers(0, 14), st.integers(1, 3)), max_size=2),
        "more_rows": st.sampled_from([0, 0, 5]),
        "new_phase": st.booleans(),
        "steps": st.integers(0, 4),
    }
)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.lists(LEGS, min_size=2, max_size=4), st.integers(17, 40), st.booleans())
def test_no_row_is_lost_or_repeated_across_any_changes(legs, epoch_rows, mixed):
    state, position, skipped = None, 0, {}
    phases = {0: {"a": 1, "b": 2}}
    plain = rows_from(1, epoch_rows)
    for number, leg in enumerate(legs):
        if mixed and (state is None or state["epoch"] == 0):
            if all(last_epoch == 0 for *_, last_epoch, _ in (state["order"][2] if state else [])):
                epoch_rows += leg["more_rows"]
            if leg["new_phase"] and position + 1 < epoch_rows:
                phases = {**phases, position + 1: {"new": 1, "a": 1 + number}}
        sources = {name: SOURCES[name] for phase in phases.values() for name in phase}
        rows = ad.mix(sources, phases, num_rows=epoch_rows) if mixed else plain
        unit = leg["ranks"] * (leg["accumulate"] or 1)
        sizes = {step: size * unit for step, size in {0: leg["first_size"], **leg["sizes"]}.items()}
        drop = leg["last"] == "drop"
        for start, count in leg["new_skips"]:
            if (start, start + count) not in skipped:
                skipped[start, start + count] = rows_of_steps(start, start + count, position, sizes, epoch_rows, drop)
        left_out = set().union(*skipped.values())
        epochs = 30 + number
        options = {name: leg[name] for name in ("accumulate", "width", "format", "last")}
        batches = ad.Batches(rows, sizes, epochs=epochs, skip=list(skipped), **options)
        one_by_one = ad.Batches(rows, 1, epochs=epochs)
        runs = [iter(batches.shard(rank, leg["ranks"])) for rank in range(leg["ranks"])]
        for run in runs if state else ():
            run.set_state(json.loads(json.dumps(state)))

        for _ in range(leg["steps"]):
            shares = [next(run)["input_ids"][..., 0].reshape(leg["accumulate"] or 1, -1).tolist() for run in runs]
            found = [first for micro_batch in zip(*shares, strict=True) for share in micro_batch for first in share]
            assert len(found) in sizes.values()
            while True:  # Find the next rows that are not left out. Only last="drop" may pass over an epoch's end.
                epoch = position // epoch_rows
                due = [at for at in range(position, (epoch + 1) * epoch_rows) if at not in left_out][: len(found)]
                if len(due) == len(found) or (due and not drop):
                    break
                position = (epoch + 1) * epoch_rows
            real, expected = found[: len(due)], [one_by_one[at]["input_ids"][0, 0] for at in due]
            assert (is_rotation(real, expected) if mixed else real == expected) and not any(found[len(due) :])
            position = due[-1] + 1
        state = runs[0].get_state()
        assert all(run.get_state() == state for run in runs)
        saved_position = state["epoch"] * epoch_rows + state["rows"]
        assert saved_position >= position and left_out >= set(range(position, saved_position))
        position = saved_position
