"""States that 27ed50d saved on a stream of each schema, with the batch that came next."""

import datetime
import json

import pytest

import agnostic_data as ad
from helpers import MARKERS, ROOT, chat, write_jsonl

FIXTURE = ROOT / "tests" / "fixtures" / "stream-states-by-schema.json"
FILTERS = [
    [("score", ">", 0.5), ("kind", "in", ["a", "b", None]), ("kind", "!=", "c")],
    [("good", "==", True), ("day", ">=", datetime.date(2024, 1, 5))],
    [("kind", "in", [None])],
]
SHAPINGS = {
    "plain": {},
    "filters": {"filters": FILTERS},
    "one filter": {"filters": [("score", ">", 0)]},
    "columns": {"columns": ["score", "kind", "good"]},
    "map": {"map": dict, "map_version": 1},
    "all": {"filters": FILTERS, "columns": ["score"], "map": dict, "seed": 5, "format": "jsonl"},
}
CASES = {
    "text": (lambda n: {"text": f"text {n}"}, None),
    "named text": (lambda n: {"a": f"{n}", "b": "x"}, ad.Text("{a}: {b}")),
    "pair": (lambda n: {"prompt": f"{n}+1=", "completion": f"{n + 1}"}, None),
    "alpaca": (lambda n: {"instruction": "Add one.", "input": f"{n}", "output": f"{n + 1}"}, None),
    "named pair": (lambda n: {"q": [f"{n}", "+1="], "a": f"{n + 1}"}, ad.Pair("q", "a", join=" ", joined=True)),
    "chat": (lambda n: chat(f"{n}?", f"{n}!"), ad.Chat(template=MARKERS)),
    "chat with options": (
        lambda n: chat(f"{n}?", f"{n}!", "and?", "no"),
        ad.Chat(template=MARKERS, per_turn=True, system="Hi", allow_special=["<pad>"], max_tokens=99, reasoning="drop"),
    ),
    "chat of sides": (lambda n: {"question": f"{n}?", "answer": f"{n}!"}, ad.Chat(template=MARKERS)),
    "preference": (lambda n: {"prompt": f"{n}?", "chosen": "yes", "rejected": "no"}, None),
    "templated preference": (
        lambda n: {"input": f"{n}?", "chosen": "y", "rejected": "n"},
        ad.Preference(template=MARKERS),
    ),
    "prompt": (lambda n: {"question": f"{n}?"}, ad.Prompt()),
    "templated prompt": (lambda n: {"q": f"{n}?"}, ad.Prompt("q", template=MARKERS)),
    "ids": (lambda n: {"input_ids": [n + 3, 4]}, None),
    "labelled ids": (lambda n: {"input_ids": [n + 3, 4], "labels": [-100, 4]}, None),
    "named ids": (lambda n: {"x": [n + 3, 4], "c": [9], "m": [0, 1]}, ad.Tokens(ids="x", condition="c", mask="m")),
}


def batches_of(folder, case, shaping):
    make, schema = CASES[case]
    (folder / "source").mkdir()
    for file in range(3):
        beside = [
            (n, {"score": n % 3 + 0.25, "kind": "abc"[n % 3], "good": n % 2 == 0, "day": f"2024-01-{n % 9 + 1:02}"})
            for n in range(file * 10, file * 10 + 10)
        ]
        write_jsonl(folder / "source" / f"{file}.jsonl", [{**make(n), **more} for n, more in beside])
    options = {"schema": schema, "era_bytes": 1500, "cache_dir": folder / "cache", **SHAPINGS[shaping]}
    return ad.Batches(ad.pad(ad.stream(folder / "source", "bytes", **options), 80, side="right"), 2)


def next_ids(iterator):
    batch = next(iterator)
    return [bytes(row[row < 256].tolist()).hex() for key in sorted(batch) if "input_ids" in key for row in batch[key]]


@pytest.mark.parametrize("shaping", SHAPINGS)
@pytest.mark.parametrize("case", CASES)
def test_a_released_state_goes_on_with_the_same_batch(tmp_path, case, shaping):
    saved = json.loads(FIXTURE.read_text())[f"{case}, {shaping}"]
    iterator = iter(batches_of(tmp_path, case, shaping))
    iterator.set_state(saved["state"])
    assert next_ids(iterator) == saved["next"]
