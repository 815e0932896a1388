"""`steps_of` undoes the order. Each test compares it with a walk through every step."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import agnostic_data as ad
import strategies
from agnostic_data.batches.tracing import steps_of_each
from agnostic_data.layouts import cache as plans
from agnostic_data.order import pools
from agnostic_data.order.interleaving import Interleaving
from agnostic_data.order.ramp import Cursor, StepPlaces
from agnostic_data.order.shuffle import permute, permute_locally, unpermute, unpermute_locally

SIZES = st.sampled_from([4, 8, {0: 4, 2: 8}, {0: 8, 1: 4, 3: 8}])
SHUFFLES = st.sampled_from([True, False, "local"])


def or_rejected(make, *arguments, **options):
    """Some drawn options leave no row or no step."""
    try:
        return make(*arguments, **options)
    except ad.DataError:
        assume(False)


def walked(batches, steps):
    """The steps of each source's documents, as `explain` tells them."""
    found = defaultdict(set)
    for step in steps:
        for trace in batches.explain(step):
            found[trace.source, trace.document].add(step)
    return found


def assert_inverts(batches, sources, epochs=1):
    epoch_of = batches._pipeline.schedule.epoch_of
    found = walked(batches, range(len(batches)))
    for (name, rows), epoch in itertools.product(sources.items(), range(epochs)):
        documents = range(len(rows.corpus))
        expected = [sorted(step for step in found[name, one] if epoch_of(step) == epoch) for one in documents]
        assert steps_of_each(batches._pipeline, documents, epoch, name) == expected
        assert batches.steps_of(documents[-1], epoch, source=name) == expected[-1]


def numbered(lengths, first=10, **options):
    """A corpus in which no id occurs twice."""
    ids = itertools.count(first)
    return ad.Corpus.from_tokens([list(itertools.islice(ids, length)) for length in lengths], **options)


@st.composite
def text_rows(draw, length):
    """Any layout of plain text, perhaps of a view of several stores."""
    lengths = st.lists(st.integers(0, 14), min_size=1, max_size=5).filter(any)
    corpora = [numbered(one, bos=1, eos=2) for one in draw(st.lists(lengths, min_size=1, max_size=6))]
    corpus = ad.concat(corpora)
    picks = st.lists(st.integers(0, len(corpus) - 1), min_size=1, max_size=12)
    corpus = draw(st.sampled_from([corpus, corpus, corpus.shuffle(3), or_rejected(corpus.select, draw(picks))]))
    layout = draw(st.sampled_from([ad.blocks, ad.pack, ad.pad]))
    options = {"bos": st.booleans(), "eos": st.booleans()}
    if layout is ad.blocks:
        options |= {"stride": st.just(length) | st.integers(1, 9), "isolate": st.booleans(), "reshuffle": st.booleans()}
        options |= {"tail": st.sampled_from(["drop", "pad"]), "overlap": st.sampled_from(["learn", "context"])}
    else:
        options["overflow"] = st.sampled_from(["split", "truncate", "drop"])
    if layout is ad.pack:
        options["window"] = st.integers(2, 9)
    return or_rejected(layout, corpus, length, **draw(st.fixed_dictionaries(options)))


@st.composite
def runs(draw, rows):
    """Batches of these rows, or a shard of them, and how many epochs they have."""
    skips = st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)).map(lambda one: (one[0], sum(one))), max_size=2)
    options = {
        "seed": st.integers(0, 2**64 - 1),
        "shuffle": SHUFFLES,
        "epochs": st.integers(1, 3),
        "last": st.sampled_from(["pad", "pad", "drop"]),
        "group_by_length": st.none() | st.integers(2, 9),
        "accumulate": st.sampled_from([None, 2]),
        "skip": skips,
    }
    options = draw(st.fixed_dictionaries(options))
    batches = or_rejected(ad.Batches, rows, draw(SIZES), **options)
    shard = draw(st.sampled_from([(0, 1), (0, 1), (0, 2), (1, 2), ([3, 0], 4)]))
    return or_rejected(batches.shard, *shard), options["epochs"]


@st.composite
def mixtures(draw, **options):
    length = draw(st.integers(2, 6))
    sources = {name: draw(text_rows(length)) for name in "abc"}
    weights = {0: draw(strategies.mixture_weights()), draw(st.integers(1, 20)): draw(strategies.mixture_weights())}
    return or_rejected(ad.mix, sources, weights, by=draw(st.sampled_from(["rows", "tokens"])), **options), sources


@settings(max_examples=100)
@given(st.integers(1, 7).flatmap(text_rows), st.data())
def test_the_steps_are_those_that_explain_names(rows, data):
    batches, epochs = data.draw(runs(rows))
    assert_inverts(batches, {None: rows}, epochs)


@settings(max_examples=40)
@given(
    strategies.sources(strategies.chat_corpora() | strategies.preference_corpora() | strategies.prompt_corpora())
    | strategies.sources(),
    st.data(),
)
def test_pairs_chats_preferences_and_prompts_are_found(source, data):
    rows = or_rejected(source.rows)
    batches, epochs = data.draw(runs(rows))
    assert_inverts(batches, {None: rows}, epochs)


@settings(max_examples=50)
@given(st.integers(1, 60), st.sampled_from(["repeat", "repeat", "stop"]), st.data())
def test_a_mixture_gives_every_repeat_of_a_document_in_its_epoch(num_rows, when_exhausted, data):
    mixture, sources = data.draw(mixtures(num_rows=num_rows, when_exhausted=when_exhausted))
    batches, epochs = data.draw(runs(mixture))
    assert_inverts(batches, sources, epochs)


@settings(max_examples=25)
@given(mixtures(), st.data())
def test_the_epochs_of_an_endless_mixtures_source_hold_all_its_steps(drawn, data):
    mixture, sources = drawn
    batches, _ = data.draw(runs(mixture))
    found = walked(batches, range(8))
    usage = ad.Batches(mixture, 8).usage(18)  # A skip or a pool may bring rows forward from later steps.
    for name, rows in sources.items():
        documents = range(len(rows.corpus))
        by_epoch = [
            steps_of_each(batches._pipeline, documents, epoch, name) for epoch in range(int(usage[name].epochs) + 1)
        ]
        for document in documents:
            assert {step for steps in by_epoch for step in steps[document] if step < 8} == found[name, document]


def test_epoch_counts_the_sources_own_in_an_endless_mixture():
    sources = {"a": ad.pad(numbered([1, 1]), 2), "b": ad.pad(numbered([1] * 5), 2)}
    batches = ad.Batches(ad.mix(sources, {0: {"a": 1, "b": 1}, 9: {"b": 1}}), 1)
    steps = sorted(walked(batches, range(40))["a", 1])
    assert len(steps) >= 2
    assert [batches.steps_of(1, epoch, source="a") for epoch in range(len(steps))] == [[step] for step in steps]
    assert batches.steps_of(1, len(steps), source="a") == batches.steps_of(1, 2**63 - 1, source="a") == []
    (far,) = batches.steps_of(3, 10**15, source="b")
    assert walked(batches, [far]) == {("b", 3): {far}}


@settings(max_examples=80)
@given(st.lists(st.integers(1, 16), min_size=1, max_size=6), st.integers(1, 9), st.data())
def test_a_range_of_tokens_is_found_in_the_steps_whose_inputs_hold_any(lengths, length, data):
    plain = numbered(lengths, bos=1, eos=2)
    prompts = [list(range(1000 + 20 * one, 1000 + 20 * one + size)) for one, size in enumerate(reversed(lengths))]
    pairs = ad.Corpus.from_tokens(list(plain), conditions=prompts, bos=1, eos=2)
    layout, corpus, options = data.draw(
        st.sampled_from(
            [
                (ad.blocks, plain, {"stride": 3, "reshuffle": True, "tail": "pad"}),
                (ad.blocks, plain, {"tail": "drop"}),
                (ad.pack, plain, {"window": 4}),
                (ad.pack, pairs, {"overflow": "truncate", "cut": "start", "max_response": 3}),
                (ad.pad, plain, {"overflow": "truncate", "side": "left"}),
                (ad.pad, pairs, {"max_prompt": 2, "overflow": "split"}),
                (ad.pad, pairs, {"overflow": "truncate", "cut": "start"}),
            ]
        )
    )
    batches = ad.Batches(or_rejected(layout, corpus, length, bos=data.draw(st.booleans()), **options), 2)
    inputs = [batch["input_ids"] for batch in batches]
    wanted = st.tuples(st.integers(0, len(corpus) - 1), st.tuples(st.integers(0, 18), st.integers(0, 34)))
    documents, tokens = zip(*data.draw(st.lists(wanted, min_size=4, max_size=12)), strict=True)
    assert steps_of_each(batches._pipeline, documents, tokens=tokens) == [
        [step for step, ids in enumerate(inputs) if np.isin(corpus[document][start:stop], ids).any()]
        for document, (start, stop) in zip(documents, tokens, strict=True)
    ]


def test_chunks_and_rows_that_length_cuts_are_found():
    corpus = ad.tokenize([{"text": "one two three four five"}, {"text": "six seven"}], "bytes").chunk(5)
    rows = ad.pack(corpus, 8)
    assert len(corpus) > 2
    assert_inverts(ad.Batches(rows, 2, length={0: 2, 1: 8}).shard(1, 2), {None: rows})


@pytest.mark.parametrize(
    ("layout", "options"), [(ad.pack, {"window": 6}), (ad.pad, {}), (ad.blocks, {"reshuffle": True, "tail": "drop"})]
)
def test_a_cached_plan_is_undone_too(layout, options, cache, monkeypatch):
    monkeypatch.setattr(plans, "SMALL", 4)
    rows = layout(ad.tokenize([{"text": "a" * (size % 11 + 1)} for size in range(25)], "bytes"), 7, **options)
    assert list(cache.rglob("*.plan"))
    assert_inverts(ad.Batches(rows, 4, epochs=2), {None: rows}, epochs=2)


@pytest.mark.parametrize("shuffle", [True, "local"])
@pytest.mark.parametrize(
    "layout", [ad.pack, ad.pad, lambda corpus, length: ad.blocks(corpus, length, reshuffle=True, tail="drop")]
)
def test_orders_too_large_to_be_built_are_undone(layout, shuffle, monkeypatch):
    monkeypatch.setattr(pools, "_PLACES_AT_ONCE", 1000)
    corpus = numbered(np.random.default_rng(0).integers(1, 9, 6000))
    batches = ad.Batches(layout(corpus, 4), 256, shuffle=shuffle, group_by_length=300)
    step_of_id = np.full(corpus.num_tokens + 10, -1)
    for step, batch in enumerate(batches):
        step_of_id[batch["input_ids"]] = step
    expected = [sorted(set(step_of_id[ids].tolist()) - {-1}) for ids in corpus]
    assert steps_of_each(batches._pipeline, range(len(corpus))) == expected


@given(st.integers(1, 9000) | st.integers(1, 2**61), st.integers(0, 2**64 - 1), st.data())
def test_a_permutation_of_any_size_is_undone(count, key, data):
    places = np.array(data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=5)))
    assert unpermute(permute(places, count, key), count, key).tolist() == places.tolist()
    edges = np.array([0, 0, count // 5, count // 2, count // 2, count])
    assert unpermute_locally(permute_locally(places, edges, 2, key), edges, 2, key).tolist() == places.tolist()


@given(st.lists(st.floats(1e-9, 1), min_size=1, max_size=7), st.lists(st.integers(0, 2**62), min_size=1, max_size=9))
def test_an_interleaving_is_undone_at_any_row(weights, rows):
    interleaving = Interleaving({0: weights, 2**40: weights[::-1]})
    for row, source, draw in zip(rows, *interleaving.at(np.array(rows)), strict=True):
        assert interleaving.rows_of(source, np.array([draw])).tolist() == [row]


def test_a_step_that_bridges_gaps_knows_the_row_of_each_place():
    step = StepPlaces(epoch=1, start=2, stop=11, size=4, planned=0, gaps=((3, 5), (7, 10)))
    rows = {place: step.row_at(Cursor(1, place)) for place in range(13)}
    assert {place: row for place, row in rows.items() if row is not None} == {2: 0, 5: 1, 6: 2, 10: 3}
    assert step.row_at(Cursor(0, 2)) is None


def test_a_dropped_an_empty_and_a_skipped_document_have_no_steps():
    rows = ad.pad(numbered([9, 0, 1, 1, 1, 1, 1]), 2, overflow="drop")
    batches = ad.Batches(rows, 2, shuffle=False, skip=[(0, 1)], last="drop")
    assert [batches.steps_of(document) for document in np.arange(7)] == [[], [], [], [], [0], [0], []]
    assert steps_of_each(batches._pipeline, []) == steps_of_each(batches._pipeline, [], tokens=[]) == []


@pytest.mark.parametrize(
    "layout", [ad.pad, lambda corpus, length: ad.blocks(corpus, length, reshuffle=True, tail="drop")]
)
def test_a_far_epoch_is_as_near_as_the_first(layout):
    batches = ad.Batches(layout(numbered([3] * 9), 3), 1, epochs=None)
    steps = batches.steps_of(4, 2**63 - 1)
    assert steps[0] > 2**63
    assert walked(batches, range(steps[0] - 1, steps[-1] + 2))[None, 4] >= set(steps)


@pytest.mark.parametrize(
    ("mixed", "arguments", "message"),
    [
        (False, {"document": 2}, "document is 2. Pass a whole number from 0 to 1"),
        (False, {"document": -1}, "document is -1"),
        (False, {"document": "text"}, "document is 'text'"),
        (False, {"document": [0]}, r"document is \[0\]"),
        (False, {"document": True}, "document is True"),
        (False, {"epoch": 1}, "these batches have 1 epoch, counted from 0"),
        (False, {"epoch": -1}, "epoch is -1"),
        (False, {"epoch": None}, "epoch is None"),
        (False, {"source": "web"}, "not a mixture"),
        (True, {}, "Pass source=: 'code', 'web'"),
        (True, {"source": "webb"}, "Did you mean 'web'"),
        (True, {"source": 0}, "There is no source 0"),
        (True, {"source": "web"}, "goes through 'web' 250,000,000,000 times"),
    ],
)
def test_a_bad_argument_is_refused(mixed, arguments, message):
    rows = ad.pad(numbered([1, 1]), 2)
    batches = ad.Batches(ad.mix({"web": rows, "code": rows}, num_rows=10**12) if mixed else rows, 1)
    with pytest.raises(ad.DataError, match=message):
        batches.steps_of(**{"document": 0, **arguments})


def test_a_stream_is_refused_but_a_corpus_beside_it_is_found(tmp_path, cache):
    path = tmp_path / "texts.jsonl"
    path.write_text('{"text": "abc"}\n' * 3)
    streamed, stored = ad.pad(ad.stream(path, "bytes"), 4), ad.pad(ad.tokenize(path, "bytes"), 4)
    mixture = ad.mix({"stream": streamed, "stored": stored}, {"stream": 1, "stored": 2}, num_rows=12)
    with pytest.raises(ad.DataError, match="steps_of needs the whole corpus"):
        ad.Batches(streamed, 2).steps_of(0)
    with pytest.raises(ad.DataError, match="steps_of needs the whole corpus"):
        ad.Batches(mixture, 2).steps_of(0, source="stream")
    with pytest.raises(ad.DataError, match="leave out group_by_length"):
        ad.Batches(mixture, 2, group_by_length=4).steps_of(0, source="stored")
    assert_inverts(ad.Batches(mixture, 2, epochs=2), {"stored": stored}, epochs=2)
