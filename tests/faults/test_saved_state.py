"""What a saved state survives, and what its refusal says."""

import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.batches.state import note_of, with_note
from helpers import write_jsonl

KEYS = {"version", "epoch", "rows", "order", "corpus", "layout", "mixture", "seed", "shuffle"}


def rows(first=1, count=40, **options):
    return ad.pad(ad.Corpus.from_tokens([[first + n] for n in range(count)]), 2, **options)


def shards(folder, count=4, records=20, padding=""):
    """Files of one size, in which each record has a number of its own."""
    folder.mkdir()
    for file in range(count):
        numbers = range(1000 + file * records, 1000 + (file + 1) * records)
        write_jsonl(folder / f"{file}.jsonl", [{"input_ids": [n], "id": padding} for n in numbers])
    return folder


def streamed(folder, **options):
    options = {"era_bytes": 700, "cache_dir": folder.parent / "cache", **options}
    return ad.pad(ad.stream(folder, None, **options), 2)


def ids(batches):
    return [n for batch in batches for n in batch["input_ids"][:, 0].tolist() if n]


def resumed(batches, state):
    run = iter(batches)
    run.set_state(json.loads(json.dumps(state)))
    return run


def refusal(batches, state):
    with pytest.raises(ad.DataError) as error:
        resumed(batches, state)
    assert "0.1" not in str(error.value)
    return str(error.value)


def test_a_stream_goes_on_after_max_record_bytes_is_raised_as_its_error_advises(tmp_path):
    folder = shards(tmp_path / "data")
    write_jsonl(folder / "4.jsonl", [{"input_ids": [7]}, {"input_ids": [8], "id": "x" * 500}])
    run, before = iter(ad.Batches(streamed(folder, max_record_bytes=200, seed=3), 1)), []
    with pytest.raises(ad.DataError, match="raise max_record_bytes"):
        before.extend(run)
    after = resumed(ad.Batches(streamed(folder, max_record_bytes=2000, seed=3), 1), run.get_state())
    assert before and sorted(ids(before) + ids(after)) == [7, 8, *range(1000, 1080)]


@pytest.mark.parametrize("named", [{"format": "jsonl"}, {"encoding": "utf-8"}, {"on_error": "skip"}], ids=str)
def test_a_stream_goes_on_after_what_was_detected_is_named(tmp_path, named):
    folder = shards(tmp_path / "data")
    one, other = (ad.Batches(streamed(folder, **options), 4, epochs=2) for options in ({}, named))
    for saving, loading, step in [(one, other, 3), (other, one, 3), (one, other, 25)]:
        assert ids(resumed(loading, saving.state_at(step))) == ids(one)[4 * step :]


def test_a_format_that_cuts_the_files_elsewhere_is_refused_by_name(tmp_path):
    folder = shards(tmp_path / "data")
    for path in folder.iterdir():
        path.rename(path.with_suffix(".txt"))
    state = ad.Batches(streamed(folder), 4).state_at(5)
    assert "format was unset and is jsonl" in refusal(ad.Batches(streamed(folder, format="jsonl"), 4), state)


def test_a_limit_that_skips_records_stays_once_the_epoch_is_counted(tmp_path):
    folder = shards(tmp_path / "data")
    low, high = (ad.Batches(streamed(folder, on_error="skip", max_record_bytes=n), 4, epochs=2) for n in (100, 200))
    assert ids(resumed(high, low.state_at(3))) == ids(low)[12:]
    assert "max_record_bytes was 100 and is 200" in refusal(high, low.state_at(25))


@pytest.mark.parametrize(("count", "padding"), [(4, "x" * 2000), (40, "")], ids=["large", "many"])
def test_swapped_shards_of_one_size_are_refused_and_copies_are_not(tmp_path, count, padding):
    def batches(folder):
        return ad.Batches(streamed(folder, era_bytes=20_000), 4)

    def swap():
        for old, new in [("1.jsonl", "x"), ("2.jsonl", "1.jsonl"), ("x", "2.jsonl")]:
            (copy / old).rename(copy / new)

    first = batches(shards(tmp_path / "data", count, padding=padding))
    states, expected = [first.state_at(0), first.state_at(3)], ids(first)[12:]
    (tmp_path / "mount").mkdir()
    copy = shutil.copytree(tmp_path / "data", tmp_path / "mount" / "other")
    swap()
    for state in states:
        assert f"changed: '{copy / '1.jsonl'}', '{copy / '2.jsonl'}'." in refusal(batches(copy), state)
    swap()
    for path in copy.iterdir():
        os.utime(path, (1, 1))
        path.chmod(0o400)
    assert ids(resumed(batches(copy), states[1])) == expected


PHASES = {0: {"code": 1, "web": 3}, 8: {"code": 1, "web": 1}}


def mixed(weights=PHASES, num_rows=32, **others):
    return ad.mix({"code": rows(), "web": rows(100), **others}, weights, num_rows=num_rows)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: mixed(web=rows(200)), "the source 'web' has other tokens"),
        (lambda: mixed(web=rows(100, 41)), "the source 'web' had 40 documents and has 41"),
        (lambda: mixed(web=rows(100, overflow="drop")), "overflow of the source 'web' was split and is drop"),
        (lambda: mixed(web=ad.pack(rows(100).corpus, 2)), "the layout of the source 'web' was pad and is pack"),
        (lambda: mixed({**PHASES, 8: {"code": 3, "web": 1}}), "row 8, the share of 'code' was 0.5 and is 0.75"),
        (lambda: mixed({**PHASES, 8: {"code": 1, "m": 1}}, m=rows()), "row 8, the share of 'web' was 0.5 and is 0;"),
        (lambda: mixed({0: PHASES[0]}), "phase at row 8 is gone"),
        (lambda: mixed({**PHASES, 4: {"web": 1}}), "phase at row 4 is new"),
        (lambda: mixed(num_rows=36), "num_rows was 32 and is 36"),
        (rows, "was a mixture of 'code', 'web' and is no mixture"),
    ],
)
def test_a_refusal_names_the_source_phase_or_option(other, words):
    said = refusal(ad.Batches(other(), 4, epochs=2), ad.Batches(mixed(), 4, epochs=2).state_at(9))
    assert words in said and said.count(";") <= 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seed": 2}, "seed was 0 and is 2"),
        ({"era_bytes": 800}, "era_bytes was 700 and is 800"),
        ({"filters": [("id", "!=", "a")]}, 'filters was unset and is [["id != a"]]'),
    ],
)
def test_a_refusal_names_a_streams_option(tmp_path, options, words):
    folder = shards(tmp_path / "data")
    state = ad.Batches(streamed(folder), 4).state_at(3)
    assert f"the stream's {words}." in refusal(ad.Batches(streamed(folder, **options), 4), state)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.permutations(["code", "math", "web"]), st.booleans())
def test_a_resume_that_adds_a_source_keeps_the_old_numbers(names, named_early):
    def batches(names, weights):
        mix = ad.mix({name: rows(firsts[name]) for name in names}, weights, num_rows=32)
        return ad.Batches(mix, 4, extras=["source"])

    def numbers(steps):
        return {(n // 100, s) for one in steps for n, s in zip(one["input_ids"][:, 0], one["source"], strict=True)}

    firsts, old = {"code": 100, "math": 200, "web": 300}, dict.fromkeys(names[:2], 1)
    first = batches(names[:2], old)
    second = batches(names, {0: old | ({names[2]: 0} if named_early else {}), 16: dict.fromkeys(names, 1)})
    after = numbers(resumed(second, first.state_at(3)))
    assert after == numbers(first) | {(firsts[names[2]] // 100, 2)}
    assert after == {(firsts[name] // 100, number) for number, name in enumerate(second.rows.names)}


def test_a_state_has_the_same_flat_keys_and_is_small_with_many_sources(tmp_path):
    one = rows()
    many = ad.Batches(ad.mix({f"source-{n}": one for n in range(300)}), 4, skip=[(1, 2)]).state_at(5)
    noted = with_note(ad.Batches(streamed(shards(tmp_path / "data")), 4).state_at(5), "seen", 3)
    for state in (many, noted):
        assert state.keys() == KEYS and json.dumps(state).count("{") == 1
    assert len(json.dumps(many)) < 300 * 70
    assert (note_of(noted, "seen"), note_of(many, "seen")) == (3, None)
