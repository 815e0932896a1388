"""What contract/inspecting/test_dropped_documents.py leaves out, because it takes private names."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.api.batches import pipeline_of
from agnostic_data.inspect.as_json import plain
from agnostic_data.inspect.dropped import dropped_report
from agnostic_data.layouts.cache import windows
from contract.inspecting.test_dropped_documents import listed
from strategies import chat_corpora, preference_corpora, prompt_corpora

pytestmark = pytest.mark.filterwarnings("ignore::agnostic_data.DataWarning")
ALL = 10**6


@st.composite
def numbered(draw, pairs):
    """A corpus in which no id occurs twice, so that an id in a batch says which token it is."""
    ids = itertools.count(10)
    sizes = draw(st.lists(st.tuples(st.integers(0, 12), st.none() | st.integers(0, 9)), min_size=1, max_size=9))
    documents = [list(itertools.islice(ids, size)) for size, _ in sizes]
    conditions = [None if size is None else list(itertools.islice(ids, size)) for _, size in sizes]
    assume(any(documents))
    special = {"bos": draw(st.sampled_from([None, 1])), "eos": draw(st.sampled_from([None, 2]))}
    return ad.Corpus.from_tokens(documents, conditions=conditions if pairs else None, **special)


def dropped(batches, max_listed, max_ids):
    return plain(dropped_report(pipeline_of(batches), max_listed, max_ids))


def laid_out(layout, corpus, options):
    try:
        return layout(corpus, **options)
    except ad.DataError:  # These options don't suit this corpus, or they leave no row.
        assume(False)


def remaining(corpus, source):
    """Each document's ids, without those that the report says are lost. No token may be lost twice."""
    times = [np.zeros(length, int) for length in corpus.lengths]
    for _, entry in listed(source):
        ids = corpus[entry["document"]]
        for start, stop in entry["stretches"]:
            times[entry["document"]][start:stop] += 1
        assert entry["ids"] == ids[slice(*(entry["stretches"] or [(0, 0)])[0])].tolist()
    assert all(lost.max(initial=0) <= 1 for lost in times)
    return [ids[lost == 0].tolist() for ids, lost in zip(corpus, times, strict=True)]


def held(rows):
    """The ids in each document's cells, by `explain`."""
    batches = ad.Batches(rows, len(rows), shuffle=False)
    batch, found = batches[0], defaultdict(list)
    for trace in batches.explain(0):
        key = "input_ids" if "input_ids" in batch else ("chosen_input_ids", "rejected_input_ids")[trace.document % 2]
        found[trace.document] += batch[key][trace.row, trace.start : trace.stop].tolist()
    return found


def assert_totals(source, stats):
    assert source["totals"] == {name: getattr(stats, name) for name in source["totals"]}
    assert sum(entry["tokens_lost"] for _, entry in listed(source)) == stats.tokens_cut + stats.tokens_dropped


def check_whole_documents(layout, corpus, options):
    rows = laid_out(layout, corpus, options)
    (source,) = dropped(ad.Batches(rows, 1), ALL, ALL)["sources"]
    assert_totals(source, rows.stats)
    found, special = held(rows), {corpus.special.bos, corpus.special.eos}
    for document, ids in enumerate(remaining(corpus, source)):
        in_batches = found.get(document, [])
        assert Counter(id for id in ids if id not in special) == Counter(id for id in in_batches if id not in special)
    absent = {entry["document"] for cause, entry in listed(source) if entry["dropped"] or cause == "empty"}
    assert absent == set(range(len(corpus))) - found.keys()

    def is_lost(document, changes):
        (after,) = dropped(ad.Batches(layout(corpus, **options | changes), 1), ALL, 1)["sources"]
        return any(entry["document"] == document for _, entry in listed(after))

    for cause in source["causes"]:
        for entry in cause["listed"][:2]:
            if entry["keep"]:
                assert not is_lost(entry["document"], entry["keep"]) and not is_lost(entry["document"], cause["keep"])
            else:
                caps = {name: 500 for name in ("length", "max_prompt", "max_response") if name in options}
                assert is_lost(entry["document"], caps)


def whole_options(longest):
    optional = {
        "overflow": st.sampled_from(["split", "truncate", "drop"]),
        "cut": st.just("start"),
        "max_response": st.integers(1, longest // 2),
        "bos": st.booleans(),
    }
    required = {"length": st.integers(1, longest)}
    for_pad = st.fixed_dictionaries(required, optional=optional | {"max_prompt": st.integers(0, longest)})
    for_pack = st.fixed_dictionaries(required, optional=optional)
    return st.tuples(st.just(ad.pad), for_pad) | st.tuples(st.just(ad.pack), for_pack)


@settings(max_examples=settings().max_examples * 3)
@given(numbered(pairs=True) | numbered(pairs=False), whole_options(12))
def test_the_losses_of_ids_are_what_the_batches_lack_and_each_setting_keeps_its_document(corpus, call):
    check_whole_documents(call[0], corpus, call[1])


@settings(max_examples=settings().max_examples // 2)
@given(chat_corpora() | preference_corpora() | prompt_corpora(), whole_options(48))
def test_the_losses_of_chats_preferences_and_prompts_are_what_the_batches_lack(described, call):
    check_whole_documents(call[0], described.build(), call[1])


@given(
    numbered(pairs=False),
    st.fixed_dictionaries(
        {"length": st.integers(1, 7)},
        optional={
            "stride": st.integers(1, 11),
            "tail": st.just("pad"),
            "reshuffle": st.just(True),
            "bos": st.booleans(),
        },
    ),
)
def test_the_losses_of_blocks_are_the_ids_that_are_neither_input_nor_target(corpus, options):
    rows = laid_out(ad.blocks, corpus, options)
    batches = ad.Batches(rows, len(rows), seed=3, format=lambda batch: (batch["input_ids"], batch["targets"]))
    (source,) = dropped(batches, ALL, ALL)["sources"]
    assert {id for ids in remaining(corpus, source) for id in ids} == {id for id in np.ravel(batches[0]) if id >= 10}
    if "reshuffle" not in options:
        assert_totals(source, rows.stats)
    for cause in source["causes"]:
        if cause["cause"] != "empty":
            assert ad.blocks(corpus, **options | cause["keep"]).stats.tokens_kept == corpus.num_tokens


def test_windows_do_not_change_the_report(monkeypatch):
    corpus = ad.Corpus.from_tokens([[5] * (size % 11) for size in range(40)], conditions=[[6] * 3] * 40)
    runs = [
        ad.Batches(rows, 2)
        for rows in (
            ad.pad(corpus, 7, max_prompt=2, overflow="truncate"),
            ad.blocks(corpus, 3, stride=9, isolate=False, tail="drop"),
        )
    ]
    whole = [dropped(batches, 9, 4) for batches in runs]
    monkeypatch.setattr("agnostic_data.inspect.dropped.windows", lambda table: windows(table, 6))
    assert [dropped(batches, 9, 4) for batches in runs] == whole


@given(
    st.integers(8, 30),
    st.sampled_from([3, 4, {0: 2, 3: 5}]),
    st.sampled_from(["pad", "drop"]),
    st.lists(st.tuples(st.integers(0, 25), st.integers(1, 12)), max_size=3),
    st.integers(1, 3),
)
def test_rows_left_out_are_those_that_no_step_holds(num_rows, size, last, skips, epochs):
    rows = ad.pad(ad.Corpus.from_tokens([[5]] * num_rows), 2)

    def documents_in(batches):
        return [trace.document for step in range(len(batches)) for trace in batches.explain(step)]

    whole = ad.Batches(rows, size, last=last, epochs=epochs)
    skip = [(start, start + count) for start, count in skips]
    batches = laid_out(ad.Batches, rows, {"batch_size": size, "last": last, "epochs": epochs, "skip": skip})
    report = dropped(batches, ALL, 1)
    missing = sorted(set(range(num_rows)) - set(documents_in(ad.Batches(rows, size, last=last))))
    left_out = report["last"] or {"rows": 0, "listed": []}
    assert (left_out["rows"], [one["document"] for one in left_out["listed"]]) == (len(missing), missing)
    skipped = report["skip"] or {"steps": 0, "rows": 0}
    assert skipped["steps"] == len(whole) - len(batches)
    assert skipped["rows"] == len(documents_in(whole)) - len(documents_in(batches))
