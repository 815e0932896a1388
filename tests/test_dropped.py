"""`inspect --dropped`, against what an epoch's batches hold."""

import itertools
import json
import re
import shlex
import warnings
from collections import Counter, defaultdict

import numpy as np
import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import agnostic_data as ad
from agnostic_data.cli.main import app
from agnostic_data.inspect.dropped import dropped
from agnostic_data.layouts import plans
from helpers import MARKERS, chat, write_jsonl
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


def laid_out(layout, corpus, options):
    try:
        return layout(corpus, **options)
    except ad.DataError:  # These options don't suit this corpus, or they leave no row.
        assume(False)


def listed(source):
    return [(cause["cause"], entry) for cause in source["causes"] for entry in cause["listed"]]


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
    monkeypatch.setattr("agnostic_data.inspect.dropped.windows", lambda table: plans.windows(table, 6))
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


def inspect(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments), "--dropped"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def pair(prompt, response):
    return {"prompt": prompt, "completion": response}


def preference(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.mark.parametrize(
    ("record", "layout", "causes"),
    [
        (pair("abcd", "0123456789"), "overflow=drop", [("too_long", "abcd0123456789")]),
        (pair("abcd", "0123456789"), "overflow=truncate", [("truncated", "6789")]),
        (pair("abcd", "012345"), "overflow=truncate", [("truncated", "")]),
        (pair("abcdefghijkl", "0"), "overflow=truncate", [("no_target_left", "abcdefghijkl0")]),
        (pair("abcdefghijkl", "0"), "cut=start", [("cut_start", "abcd")]),
        (pair("abcdefghijkl", "0"), "cut=start max_prompt=6", [("cut_start", "abcd"), ("max_prompt", "ef")]),
        (pair("abcdef", "0"), "max_prompt=2", [("max_prompt", "cdef")]),
        (pair("a", "01234"), "max_response=3", [("max_response", "34")]),
        (pair("abc", ""), "eos=false", [("no_target", "abc")]),
        (pair("", ""), "eos=true", [("empty", "")]),
        (preference("a", "", "x"), "eos=false", [("no_target", "a"), ("other_side", "ax")]),
        (preference("a", "0123456789", "x"), "overflow=drop", [("too_long", "a0123456789"), ("other_side", "ax")]),
        ({"text": "0123456789abc"}, "overflow=truncate", [("truncated", "abc")]),
        ({"text": "0123456789abc"}, "kind=blocks", [("tail", "89abc")]),
        ({"text": "0123456789abcdefghijklm"}, "kind=blocks stride=14", [("stride", "89a")]),
    ],
)
def test_each_cause_is_named_with_its_text_and_its_advice_works(tmp_path, record, layout, causes):
    path = write_jsonl(tmp_path / "a.jsonl", [dict.fromkeys(record, "ok"), record])
    command = [path, "--tokenizer", "bytes", "--layout", "pad", "--length", 10]
    if "completion" in record:  # A detected pair with no response never reaches the layout.
        command += ["--schema", "{kind: pair, prompt: prompt, response: completion}"]
    command += [word for setting in layout.split() for word in ("--set", f"layout.{setting}")]
    (source,) = json.loads(inspect(*command, "--json"))["sources"]
    assert [(cause, entry["text"]) for cause, entry in listed(source)][: len(causes)] == causes
    assert {entry["origin"] for _, entry in listed(source)} == {f"{path}:2"}
    shown = inspect(*command)
    assert all(f'lost: "{text}"' in shown for _, text in causes if text)
    advice = re.findall(r"To keep them whole, pass (.*)\.$", shown, re.M)
    assert bool(advice) == (causes[0][0] not in ("no_target", "empty"))
    for options in advice:
        assert inspect(*command, *shlex.split(options)).endswith("Nothing is lost.\n")


def test_lists_are_capped_and_counted_and_text_stays_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [pair("q", "1234567\x1b[2J" + "x" * size) for size in range(30, 37)])
    shown = inspect(path, "--tokenizer", "bytes", "--length", 8, "--max-rows", 2, "--max-display", 5)
    assert shown.count('lost: "\\x1b[2Jx"...') == 2 and "\x1b" not in shown
    assert "Truncated: 7 documents" in shown and "5 not listed. To list them all, pass --max-rows 7." in shown
    assert "kept whole by --set layout.length=43" in shown and "pass --set layout.length=49." in shown


def test_records_lost_before_the_layout_are_counted(tmp_path):
    records = [{**chat("a" * size, "b"), "score": size} for size in (0, 1, 2, 2, 3)]
    records += [{**chat("a" * 40, "b", "c", "d"), "score": 9}, {**chat("a"), "score": 9}]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    path.write_text(path.read_text() + "{broken\n")
    schema = json.dumps({"kind": "chat", "template": MARKERS, "max_tokens": 30})
    command = [path, "--tokenizer", "bytes", "--schema", schema, "--filter", "score > 0", "--unique"]
    command += ["--set", "on_error=skip"]
    (source,) = json.loads(inspect(*command, "--json"))["sources"]
    counts = {group["cause"]: group["count"] for group in source["before_layout"]}
    assert counts.pop("on_error") + counts.pop("no_reply", 0) == 2
    assert counts == {"filters": 1, "max_tokens": 1, "view": 1}
    shown = inspect(*command)
    assert "a.jsonl:8: " in shown and "The layout keeps every token." in shown and "Nothing is lost" not in shown


def test_each_source_of_a_mixture_is_reported_with_a_configs_keys(tmp_path):
    write_jsonl(tmp_path / "long.jsonl", [pair("q", "x" * 20)] * 9)
    write_jsonl(tmp_path / "short.jsonl", [pair("q", "x")] * 9)
    sources = {name: {"source": f"{name}.jsonl"} for name in ("long", "short")}
    config = {"tokenizer": "bytes", "layout": {"kind": "pad", "length": 8}}
    config |= {"mix": {"sources": sources, "weights": {"long": 1, "short": 4}, "num_rows": 15}}
    config |= {"batches": {"batch_size": 4, "last": "drop", "skip": [[1, 2]]}}
    (path := tmp_path / "mix.yaml").write_text(yaml.safe_dump(config))
    long, short = json.loads(inspect(path, "--json"))["sources"]
    assert (long["totals"]["tokens_cut"], long["rows_not_drawn"]) == (9 * 13, 6)
    assert (short["causes"], short["rows_not_drawn"]) == ([], 0)
    shown = inspect(path)
    assert "pass layout: {length: 22}." in shown and "leaves out 6 of the 9 rows of 'long'" in shown
    assert "3 rows of the first epoch" in shown and "pass batches: {last: pad}." in shown
    assert "skip leaves out 1 step, with 4 rows" in shown


def test_a_stream_is_reported_by_its_first_era(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [pair("q", "x" * (at % 12 + 1)) for at in range(200)])
    command = [path, "--tokenizer", "bytes", "--layout", "pad", "--length", 8, "--stream", "--max-rows", 200]
    command += ["--set", "batches.last=drop", "--set", "batches.skip=[[1, 3]]"]
    report = json.loads(inspect(*command, "--json"))
    (source,) = report["sources"]
    with warnings.catch_warnings(action="ignore"):
        batches = ad.Batches(ad.pad(ad.stream(path, "bytes"), 8), 200)
        origins = {trace.document: str(trace.origin) for trace in batches.explain(0)}
    assert source["era"] == 0 and listed(source)
    assert all(origins[entry["document"]] == entry["origin"] for _, entry in listed(source))
    assert (report["last"]["rows"], report["skip"]["rows"]) == (7, 16)
    assert "whose era 0 has" in (shown := inspect(*command)) and "up to 7 rows in each epoch" in shown


def test_options_that_show_batches_are_refused(tmp_path):
    with pytest.raises(ad.DataError, match="--sft does nothing with --dropped"):
        inspect(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), "--tokenizer", "bytes", "--sft")
