"""A pretraining run in a config: its recipe, what `stats` says of it, and going on after an incident."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import assert_same, texts, write_jsonl

FILES = {f"{name}/{part}.jsonl": [f"{name}{part}" + "." * at for at in range(20)] for name in "ab" for part in (0, 1)}
LAYOUT = {"kind": "pack", "length": 32, "multiple_of": 4, "max_segments": 3}
BASE = {"tokenizer": "bytes", "layout": LAYOUT, "batches": {"batch_size": 4}}
SOURCES = {"a": {"source": "a"}, "b": {"source": "b"}}
PHASES = {0: {"a": 1, "b": 1}, 0.9: {"a": 1, "b": 4}}
RECIPE = {"weights": PHASES, "num_tokens": 4e3, "max_epochs": {"b": 1.5}}
UNSEEN = {"config": "first.json", "state": "state.json"}


@pytest.fixture(autouse=True)
def in_a_folder_of_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, own in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / name, [{"text": text} for text in own])


def build(name="config.json", **settings):
    Path(name).write_text(json.dumps(BASE | settings))
    return ad.load_config(name).build()


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout


def test_a_recipe_in_yaml_or_json_gives_the_batches_of_python():
    rows = {name: ad.pack(ad.tokenize(name, "bytes"), 32, multiple_of=4, max_segments=3) for name in "ab"}
    options = {"batch_size": 4, "balance": 2, "format": "megatron"}
    expected = ad.Batches(ad.mix(rows, **RECIPE), **options)
    assert_same(build(mix={"sources": SOURCES, **RECIPE}, batches=options), expected)
    Path("a.yaml").write_text(Path("config.json").read_text().replace('"0.9"', "0.9").replace("4000.0", "4e3"))
    assert_same(ad.load_config("a.yaml").build(), expected)
    with pytest.raises(ad.DataError, match=r"1\.0"):
        build(mix={"sources": SOURCES, "weights": {0: PHASES[0], 1.0: PHASES[0.9]}, "num_rows": 9})


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ({"in_files": "a/*", "not_in_files": ["0.jsonl"]}, FILES["a/1.jsonl"]),
        ({"in_files": "../b/0.jsonl", "min_length": 4, "stop": 3}, FILES["b/0.jsonl"][2:5]),
    ],
)
def test_select_keeps_and_leaves_out_files(select, expected):
    assert texts(build("a/config.yaml", source="../*/*.jsonl", select=select).rows.corpus) == expected


def first_run(**settings):
    """The ids that each source gave in the steps before the saved state."""
    run, seen = iter(build("first.json", batches={"batch_size": 4, "extras": "source"}, **settings)), Counter()
    for _ in range(3):
        seen += ids_in([next(run)])
    Path("state.json").write_text(json.dumps(run.get_state()))
    return seen


def ids_in(batches):
    return Counter(np.concatenate([batch["input_ids"][batch["segment_ids"] > 0] for batch in batches]).tolist())


@pytest.mark.parametrize(("layout", "epochs"), [(LAYOUT, 1), ({"kind": "pad", "length": 64}, 2)])
def test_each_source_goes_on_with_what_its_namesake_has_not_seen(layout, epochs):
    seen = first_run(mix={"sources": SOURCES})
    unseen = UNSEEN | ({"epochs": epochs} if epochs > 1 else {})
    sources = {"a": {}, "other": {"unseen": unseen | {"name": "b"}}}
    rest = build(tokenizer=None, unseen=unseen, layout=layout, mix={"sources": sources, "when_exhausted": "stop"})
    whole = Counter("".join(map("".join, FILES.values())).encode() * epochs) + Counter({256: 80 * epochs})
    assert seen + ids_in(rest) == whole


def test_what_is_unseen_can_lose_a_file_and_be_joined():
    seen = first_run(mix={"sources": SOURCES})
    joined = {"concat": [{"unseen": UNSEEN, "select": {"not_in_files": "0.jsonl"}}, {"source": "b/1.jsonl"}]}
    rest = ids_in(build(mix={"sources": {"a": joined}, "when_exhausted": "stop"}))
    assert not rest[ord("0")] and seen[ord("1")] and rest[ord("b")] == 20 and 0 < rest[ord("a")] < 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unseen": UNSEEN}, "give name: as one of 'a'"),
        ({"unseen": UNSEEN | {"state": "a/0.jsonl"}}, "this state can't be read"),
        ({"unseen": UNSEEN | {"config": "config.json"}}, "leads back"),
        ({"unseen": {"config": "first.json"}}, "lacks the key 'state'"),
        ({"unseen": UNSEEN, "source": "a"}, "both say where"),
        ({"unseen": UNSEEN, "limit": 3}, "limit does nothing"),
        ({"unseen": UNSEEN | {"name": "a"}, "validation": {"source": "a/0.jsonl"}}, "is in the training data"),
    ],
)
def test_a_wrong_unseen_is_refused(settings, message):
    first_run(mix={"sources": SOURCES})
    with pytest.raises(ad.DataError, match=message):
        build(tokenizer="bytes" if "validation" in settings else None, **settings)


def test_stats_tells_what_each_source_will_give_in_each_phase():
    batches = build(mix={"sources": SOURCES, **RECIPE}, batches={"batch_size": 1, "extras": "source"})
    given = ["ab"[batch["source"].max()] for batch in batches]
    report = json.loads(invoke("stats", "config.json", "--json"))
    (first, second), total = report["mixture"]["phases"], report["mixture"]["total"]
    assert first["rows"] == second["first_row"] and abs(first["tokens"] - 3600) < 32 > total["tokens"] - 4000 >= 0
    lines = [line.split() for line in invoke("stats", "config.json").splitlines()]
    for name, source in zip("ab", report["run"]["sources"], strict=True):
        cells = [name]
        for part in (total, first, second):
            own, count = part["sources"][name], given[part["first_row"] :][: part["rows"]].count(name)
            assert (own["rows"], own["epochs"]) == (count, count / source["rows"])
            assert own["tokens"] == round(own["epochs"] * (source["tokens"] + source["documents"]))
            cells += f"{own['tokens']:,}", f"{own['epochs']:.3f}"
        assert cells in lines
    assert total["sources"]["b"]["epochs"] <= 1.5


def test_stats_gives_shares_for_a_stream_and_for_a_phase_with_no_end():
    build(mix={"sources": SOURCES | {"b": {"source": "b", "stream": True}}, "weights": {0: PHASES[0], 8: PHASES[0.9]}})
    lines = [line.split() for line in invoke("stats", "config.json").splitlines()]
    assert ["b", "50.00%", "80.00%"] in lines and "Phase 2: from row 8, with no end." in map(" ".join, lines)


def test_stats_has_one_line_for_each_of_many_sources():
    build(source="a/0.jsonl", mix={"sources": {f"s{at}": {} for at in range(12)}, "num_rows": 24})
    lines = invoke("stats", "config.json").splitlines()
    assert len(lines) < 20 and sum(line.startswith("s") and "0." in line for line in lines) == 12


@pytest.mark.parametrize("balance", [None, 3])
def test_the_inspector_shows_the_rows_that_megatron_gets(balance):
    options = {"batch_size": 4, "balance": balance, "format": "megatron"}
    batches = build(mix={"sources": SOURCES, **RECIPE}, batches=options)
    report = json.loads(invoke("inspect", "config.json", "--json", "--max-rows", "4", "--max-display", "32"))
    for step in report["batches"]:
        batch = batches[step["step"]]
        assert step["trained_tokens"] == batch["loss_mask"].sum()
        for row, ids, mask in zip(step["first_rows"], batch["tokens"].tolist(), batch["loss_mask"], strict=True):
            roles = ["padding"] * 32
            for piece in row["segments"]:
                text = texts(ad.tokenize(piece["source"], "bytes"))[piece["document"]]
                assert ids[piece["start"] : piece["stop"]] == [*text.encode(), 256] and piece["start"] % 4 == 0
                roles[piece["start"] : piece["stop"]] = ["context", *["learned"] * len(text)]
            assert (row["input_ids"], row["roles"], row["weights"][1:]) == (ids, roles, mask[:-1].tolist())
