"""`inspect --find`, against the text of the batches themselves."""

import json

import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import write_jsonl

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("ignore::agnostic_data.DataWarning")]


def printed(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def found(config, text, *more):
    return json.loads(printed(config, "--find", text, "--json", *more))


def source(folder, texts, name="a"):
    return str(write_jsonl(folder / f"{name}.jsonl", [{"text": text} for text in texts]))


def config(folder, **settings):
    usual = {"tokenizer": "bytes", "layout": {"kind": "pack", "length": 16}, "batches": {"batch_size": 2}}
    (path := folder / "config.yaml").write_text(json.dumps(usual | settings))
    return path


def steps_with(batches, character):
    return [step for step, batch in enumerate(batches) if (batch["input_ids"] == ord(character)).any()]


@pytest.mark.parametrize("kind", ["pack", "blocks", "pad"])
def test_it_names_the_steps_that_hold_the_match_itself(tmp_path, kind):
    texts = ["short", "x" * 70 + "Q" + "x" * 90 + "Q" + "x" * 40, "y" * 50]
    path = config(tmp_path, source=source(tmp_path, texts), layout={"kind": kind, "length": 16})
    (hit,) = found(path, "Q")["documents"]
    batches = ad.load_config(path).build()
    assert hit["steps"] == steps_with(batches, "Q") != []
    assert hit["document_steps"] == steps_with(batches, "x") != hit["steps"]
    assert (hit["document"], hit["num_matches"], hit["first_token"], hit["status"]) == (1, 2, 70, "in steps")
    assert hit["origin"].endswith("a.jsonl:2")
    assert hit["excerpt"] == {"before": "x" * 12, "match": "Q", "after": "x" * 12}
    assert "The document is in steps" in printed(path, "--find", "Q")


@pytest.mark.parametrize(("overflow", "status"), [("truncate", "cut"), ("drop", "dropped")])
def test_it_says_when_the_layout_loses_the_match(tmp_path, overflow, status):
    layout = {"kind": "pad", "length": 16, "overflow": overflow}
    path = config(tmp_path, source=source(tmp_path, ["a", "b", "c", "x" * 30 + "Q"]), layout=layout)
    (hit,) = found(path, "Q")["documents"]
    assert (hit["status"], hit["steps"], steps_with(ad.load_config(path).build(), "Q")) == (status, [], [])
    assert "In no step" in printed(path, "--find", "Q")


def test_each_record_is_trained_on_or_held_out_or_left_out(tmp_path):
    texts = [f"Q{number}" for number in range(20)] + ["Q0", "none"]
    path = config(tmp_path, source=source(tmp_path, texts), unique=True, splits={"train": 1, "test": 1})
    report = found(path, "Q", "--num-samples", 99)
    status = {int(hit["origin"].rpartition(":")[2]): hit["status"] for hit in report["documents"]}
    assert sorted(status) == list(range(1, 22))
    assert report["num_documents"] == 21
    assert status.pop(21) == "left out"
    test = ad.tokenize(tmp_path / "a.jsonl", "bytes").unique().split({"train": 1, "test": 1})["test"]
    held_out = {test.origin(number).line for number in range(len(test))}
    assert status == {line: "held out" if line in held_out else "in steps" for line in status}


def test_a_match_that_chunks_cut_through_is_still_told(tmp_path):
    (hit,) = found(config(tmp_path, source=source(tmp_path, ["abcdefgh" * 9 + "xyQRz"]), chunk=5), "QR")["documents"]
    assert (hit["status"], hit["document"]) == ("left out", None)


def test_a_mixture_and_its_validation_data(tmp_path):
    sources = {name: {"source": source(tmp_path, [name * 12] * 5 + [f"Q{name.upper()}"], name)} for name in "ab"}
    path = config(
        tmp_path, mix={"sources": sources, "num_rows": 24}, validation={"source": source(tmp_path, ["Q"], "c")}
    )
    first, second, third = found(path, "Q")["documents"]
    batches = ad.load_config(path).build()
    assert (first["source"], first["steps"]) == ("a", steps_with(batches, "A"))
    assert (second["source"], second["steps"]) == ("b", steps_with(batches, "B"))
    assert (third["split"], third["status"]) == ("validation", "held out")


def test_many_hits_are_capped_and_text_stays_text(tmp_path):
    path = source(tmp_path, ["\x1b[2J[bold]{x}\n"] * 30)
    output = printed(path, "--tokenizer", "bytes", "--find", "\x1b[2J", "--num-samples", 2)
    assert "is in 30 documents" in output
    assert output.count(r">>\x1b[2J<<[bold]{x}\n") == 2
    assert "28 more documents" in output
    assert "\x1b" not in output
    assert "is in 0 documents" in printed(path, "--tokenizer", "bytes", "--find", "absent")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "is empty"), (["a", "--stream"], "Turn stream off"), (["a", "--step", 3], "with --find")],
)
def test_what_cannot_be_done_is_refused(tmp_path, arguments, message):
    with pytest.raises(ad.DataError, match=message):
        printed(source(tmp_path, ["a"]), "--tokenizer", "bytes", "--find", *arguments)


@pytest.mark.parametrize("shift", range(3))
def test_an_excerpt_shows_no_broken_characters_at_its_ends(tmp_path, shift):
    text = "猫" * 9 + "." * shift + "Q" + "." * shift + "犬" * 9
    (hit,) = found(config(tmp_path, source=source(tmp_path, [text])), "Q")["documents"]
    assert "".join(hit["excerpt"].values()) in text
    assert "猫猫猫" in hit["excerpt"]["before"]
    assert "犬犬犬" in hit["excerpt"]["after"]


def test_lost_text_shows_no_broken_characters_at_its_ends(tmp_path):
    layout = {"kind": "pad", "length": 16, "overflow": "truncate"}
    path = config(tmp_path, source=source(tmp_path, ["abcde" + "猫" * 20]), layout=layout)
    assert f'lost: "{"猫" * 3}"...' in printed(path, "--dropped", "--max-display", 9)


def test_each_of_many_hits_has_its_own_steps_under_group_by_length(tmp_path):
    texts = [(letter * 9 + "!") * (1 + number % 4) for number, letter in enumerate("abcdefghijklmnopqrst")]
    layout, grouped = {"kind": "pad", "length": 16}, {"batch_size": 2, "group_by_length": 3}
    path = config(tmp_path, source=source(tmp_path, texts), layout=layout, batches=grouped)
    rows = [
        (step, bytes(row[row < 256].tolist()).decode())
        for step, batch in enumerate(ad.load_config(path).build())
        for row in batch["input_ids"]
    ]
    hits = found(path, "!", "--num-samples", 99)["documents"]
    assert [hit["steps"] for hit in hits] == [
        sorted({step for step, row in rows if text[0] in row and "!" in row}) for text in texts
    ]


def test_a_document_on_another_rank_is_not_said_to_be_dropped(tmp_path):
    layout, in_order = {"kind": "pad", "length": 16}, {"batch_size": 2, "shuffle": False}
    path = config(tmp_path, source=source(tmp_path, ["Q", "x"]), layout=layout, batches=in_order)
    assert "In step 0" in printed(path, "--find", "Q", "--world-size", 2)
    assert "In no step of epoch 0 on this rank" in printed(path, "--find", "Q", "--world-size", 2, "--rank", 1)
    with pytest.raises(ad.DataError, match="--world-size does nothing with --dropped"):
        printed(path, "--dropped", "--world-size", 2)


def test_a_page_spells_out_direction_marks_in_the_name_of_a_source(tmp_path):
    sources = {"a\u202eb": {"source": source(tmp_path, ["text"])}}
    printed(config(tmp_path, mix={"sources": sources}), "--num-samples", 1, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "a\\u202eb: " in page
    assert "\u202e" not in page
