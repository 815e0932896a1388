"""What contract/streams/test_stream_order.py leaves out, because it takes private names."""

import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.adapting import Run, batch_spec, for_evaluation
from agnostic_data.schemas import unused_fields
from agnostic_data.streaming.era_cache import EraCache
from agnostic_data.streaming.eras import Eras
from contract.streams import test_stream_order as public
from contract.streams.test_stream_order import FIXTURE, SIZES, numbers, resumed, stream_of, taken

source = public.source

NUM_ROWS = sum(SIZES)


@pytest.fixture(scope="module")
def stream(source):
    stream = stream_of(source, source.parent / "cache", columns=["file"])
    assert len(stream._eras) >= 4
    return stream


@pytest.fixture
def asked(monkeypatch):
    """The eras that are waited for or prepared, in order."""
    asked = []
    for name in ("get", "prepare"):
        method = getattr(EraCache, name)
        monkeypatch.setattr(EraCache, name, lambda self, era, method=method: asked.append(era) or method(self, era))
    return asked


def joined(steps):
    return list(itertools.chain.from_iterable(steps))


def mixture(stream, **options):
    stored = ad.pad(ad.Corpus.from_tokens([[200 + n] for n in range(5)]), 4)
    return ad.mix({"stream": ad.pad(stream, 4), "stored": stored}, {"stream": 3, "stored": 1}, **options)


def test_each_row_comes_once_an_epoch_and_later_epochs_take_the_eras_in_a_new_order(stream):
    steps = taken(ad.Batches(ad.pad(stream, 4), 5, epochs=3, extras="document"))
    assert [len(step) for step in steps] == ([5] * 8 + [3]) * 3
    era_of = {ids[0] - 100: era for era in range(len(stream._eras)) for ids in ad.Corpus(stream._eras.get(era))}
    visits = []
    for epoch in np.reshape(joined(steps), (3, -1)).tolist():
        assert sorted(epoch) == list(range(NUM_ROWS))
        visits.append([era for era, _ in itertools.groupby(epoch, era_of.get)])
    assert visits[0] == sorted(visits[1]) == sorted(visits[2]) == sorted(set(era_of.values()))
    assert len(set(map(tuple, visits))) == 3


@pytest.mark.parametrize("layout", [ad.pack, lambda *given: ad.blocks(*given, tail="pad", isolate=True)])
def test_a_streams_rows_are_its_eras_rows_end_to_end(stream, layout):
    eras = (ad.Corpus(stream._eras.get(era)) for era in range(len(stream._eras)))
    expected = [batch for era in eras if len(era) for batch in ad.Batches(layout(era, 6), 1, shuffle=False)]
    found = list(ad.Batches(layout(stream, 6), 1, shuffle=False))
    np.testing.assert_equal(found, expected)


OPTIONS = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([1, 4, 7, NUM_ROWS, {0: 2, 3: 6, 11: 4}]),
        "last": st.sampled_from(["pad", "drop"]),
        "epochs": st.integers(1, 3),
        "group_by_length": st.sampled_from([None, 6, 100]),
        "skip": st.sampled_from([(), [(1, 2)], [(2, 4), (9, 13)]]),
        "width": st.sampled_from(["fixed", "longest"]),
    }
)


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(options=OPTIONS, data=st.data())
def test_steps_and_states_match_those_of_a_corpus_in_the_same_order(stream, options, data):
    def batches(rows, **changes):
        return ad.Batches(rows, shuffle=False, **{**options, **changes})

    rows = ad.pad(stream, 4)
    order = joined(taken(ad.Batches(rows, 50, shuffle=False)))
    stored = ad.pad(ad.Corpus.from_tokens([[100 + n] * (1 + n % 4) for n in order]), 4)
    expected = list(batches(stored))
    run, states = iter(batches(rows)), []
    for batch in expected:
        states.append(run.get_state())
        np.testing.assert_equal(next(run), batch)
    states.append(run.get_state())
    assert next(run, None) is None
    step = data.draw(st.integers(0, len(expected)))
    assert batches(rows).state_at(step) == states[step]
    np.testing.assert_equal(list(resumed(batches(rows), states[step])), expected[step:])
    if step < len(expected):
        np.testing.assert_equal(batches(rows)[step], expected[step])
    if not options["skip"] or isinstance(options["batch_size"], int):
        theirs = resumed(batches(stored, batch_size=3), batches(stored).state_at(step))
        assert taken(resumed(batches(rows, batch_size=3), states[step])) == taken(theirs)
    with pytest.raises(IndexError, match=f"The last step is {len(expected) - 1}"):
        batches(rows)[len(expected)]


def test_shards_transforms_extras_and_traces_agree_with_the_whole_batch(stream):
    def doubled(batch, random):
        return {**batch, "loss_weights": batch["loss_weights"] * 2}

    options = {"accumulate": 2, "extras": ["document", "file"], "transform": doubled, "width": [2]}
    whole = ad.Batches(ad.pad(stream, 4), 8, **options)
    shards = [list(whole.shard(rank, 2)) for rank in range(2)]
    documents = []
    for step, batch in enumerate(whole):
        for name, field in batch.items():
            np.testing.assert_equal(np.concatenate([shard[step][name] for shard in shards], axis=1), field)
        assert whole.num_targets(step) == sum(n % 4 for n in numbers(batch))
        traces = whole.explain(step)
        assert [trace.document for trace in traces] == batch["document"][batch["document"] >= 0].tolist()
        for trace, n, file in zip(traces, numbers(batch), batch["file"].ravel(), strict=False):
            assert str(trace.origin).endswith(f"{file}.jsonl:{n - sum(SIZES[:file]) + 1}")
        documents += [trace.document for trace in traces]
    assert len(set(documents)) == NUM_ROWS


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("step", [6, 20])
def test_resuming_on_an_empty_cache_builds_no_earlier_era(source, tmp_path, asked, mixed, step):
    def batches(cache, size):
        stream = stream_of(source, cache)
        return ad.Batches(mixture(stream) if mixed else ad.pad(stream, 4), size, epochs=2)

    first = batches(source.parent / "cache", 4)
    expected = joined(taken(itertools.islice(first, step, step + 2)))[:6]
    if mixed:  # The row at which its steps start depends on their size.
        expected = joined(taken(itertools.islice(batches(source.parent / "cache", 2), 2 * step, 2 * step + 3)))
    state = first.state_at(step)
    epoch, turns, era, *_ = state["corpus"][-1][-1]
    assert epoch == (step > 10) and turns > 0
    eras = first._pipeline.rows.sources[int(mixed)]
    behind = {eras.era_at(epoch, turn) for turn in range(turns)}
    asked.clear()
    second = batches(tmp_path, 2)
    assert not asked
    runs = [pickle.loads(pickle.dumps(resumed(second.shard(rank, 2), state))) for rank in range(2)]
    assert [n for _ in range(3) for run in runs for n in numbers(next(run))] == expected
    assert asked[0] == era and not behind & set(asked)
    for run in runs:
        run.close()


@pytest.mark.parametrize("options", [{}, {"group_by_length": 10}])
def test_a_mixture_takes_a_stream_through_its_epochs_and_resumes_at_any_step(stream, options):
    def batches():
        return ad.Batches(mixture(stream, num_rows=64), 8, epochs=2, **options)

    steps = taken(batches())
    assert len(steps) == len(batches()) == 16
    assert sum(n < 100 for n in joined(steps)) == 96
    if not options:
        turns = taken(ad.Batches(mixture(stream, num_rows=64), 1, epochs=2))
        assert list(map(sorted, steps)) == [sorted(joined(turns[at : at + 8])) for at in range(0, 128, 8)]
        streamed = [n for n in joined(turns) if n < 100]
        assert sorted(streamed[:NUM_ROWS]) == sorted(streamed[NUM_ROWS : 2 * NUM_ROWS]) == list(range(NUM_ROWS))
    for step in range(0, 17, 2):
        assert taken(resumed(batches(), batches().state_at(step))) == steps[step:]


def test_passes_end_with_the_stream_and_take_new_epochs(stream):
    batches = ad.Batches(ad.pad(stream, 4), 5)
    run = Run(batches)
    assert run.pass_length is None and batch_spec(batches).unknown_length
    assert list(Run(ad.Batches(batches.rows, 5)).begin_pass()) == list(range(9))
    assert taken(run.take_pass()) + taken(run.take_pass()) == taken(ad.Batches(batches.rows, 5, epochs=2))
    assert taken(for_evaluation(batches)) == taken(ad.Batches(batches.rows, 5, shuffle=False))


def test_a_failure_comes_at_the_step_that_needs_its_era(stream, monkeypatch):
    rows_before = sum(stream._eras.get(era).num_documents for era in range(3))
    get = EraCache.get
    monkeypatch.setattr(EraCache, "get", lambda self, era: 1 / 0 if era == 3 else get(self, era))
    run = iter(ad.Batches(ad.pad(stream, 5), 1))
    assert len(list(itertools.islice(run, rows_before))) == run.get_state()["rows"] == rows_before
    with pytest.raises(ZeroDivisionError):
        next(run)


def test_a_stream_with_too_few_rows_says_so_at_its_end(stream):
    with pytest.raises(ad.DataError, match="blocks gives no rows from any era"):
        next(iter(ad.Batches(ad.blocks(stream, 1000, tail="drop"), 1)))
    with pytest.raises(ad.DataError, match="43 rows, too few for a batch of 50"):
        next(iter(ad.Batches(ad.pad(stream, 4), 50, last="drop")))


@pytest.mark.parametrize(("field", "value"), [(0, 1), (1, "1"), (2, 99)])
def test_a_damaged_anchor_is_refused(stream, field, value):
    state = ad.Batches(ad.pad(stream, 4), 4).state_at(5)
    state["corpus"][0][-1][field] = value
    with pytest.raises(ad.DataError, match="as it was saved"):
        resumed(ad.Batches(ad.pad(stream, 4), 4), state)


@pytest.mark.parametrize(
    "use",
    [
        len,
        lambda rows: rows.to_dataset(),
        lambda rows: ad.concat([rows.corpus, rows.corpus]),
        lambda rows: ad.mix({"a": rows}),
        lambda rows: ad.mix({"a": rows}, {"a": 1}, by="tokens"),
        lambda rows: ad.mix({"a": rows}, {"a": 1}, when_exhausted="stop"),
        lambda rows: len(ad.Batches(rows, 2)),
        lambda rows: ad.Batches(rows, 2)[-1],
        lambda rows: ad.Batches(rows, 2).state_at(-1),
        lambda rows: ad.Batches(rows, 2).usage(1),
    ],
)
def test_what_needs_the_whole_corpus_points_to_tokenize(stream, asked, use):
    with pytest.raises(ad.DataError, match=r"needs the whole corpus.*ad\.tokenize"):
        use(ad.pad(stream, 4))
    assert not asked


def test_eviction_changes_no_batch_and_builds_no_era_twice_in_an_epoch(stream, source, tmp_path, monkeypatch):
    expected = taken(ad.Batches(ad.pad(stream, 4), 4, width="longest"))
    built, build = [], Eras.build
    monkeypatch.setattr(Eras, "build", lambda self, era, *rest: build(self, era, *rest) or built.append(era))
    small = stream_of(source, tmp_path, max_cache_bytes=16_000)
    assert taken(ad.Batches(ad.pad(small, 4), 4, width="longest")) == expected
    assert built == list(range(len(stream._eras)))


@pytest.mark.parametrize("layout", [ad.pad, ad.pack])
def test_a_preferences_sides_stay_neighbours_in_every_era(tmp_path, layout):
    records = [{"prompt": f"p{n}", "chosen": "yes", "rejected": "no", "n": n} for n in range(20)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    stream = ad.stream(tmp_path / "a.jsonl", "bytes", era_bytes=200, filters=[("n", "in", [0, 9, 19])])
    assert len(stream._eras) > 3
    traces = ad.Batches(layout(stream, 16), 4).explain(0)
    assert [trace.document % 2 for trace in traces] == [0, 1] * 3
    assert len({trace.document // 2 for trace in traces}) == 3


def test_the_advice_for_mixing_a_stream_works(stream):
    with pytest.raises(ad.DataError, match="num_rows="):
        mixture(stream, when_exhausted="stop")
    assert len(taken(ad.Batches(mixture(stream, num_rows=8), 4, shuffle="local"))) == 2


def test_a_saved_state_still_loads_when_we_learn_more_names_of_fields(source, tmp_path, monkeypatch):
    monkeypatch.setitem(unused_fields.BEARINGS, "anewname", unused_fields.Bearing.WEIGHT)
    monkeypatch.setattr(ad.Text, "_usual_keys", ("text", "another_new_name"))
    saved = json.loads(FIXTURE.read_text())
    batches = ad.Batches(ad.pad(stream_of(source, tmp_path), 4), 8, seed=3, epochs=2)
    assert taken(resumed(batches, saved["state"])) == saved["steps"][10:]
