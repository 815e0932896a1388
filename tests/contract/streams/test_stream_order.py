"""The rows, order and saved state of streams, against stored corpora and against plain iteration."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import agnostic_data as ad
from helpers import ROOT, write_jsonl

FIXTURE = ROOT / "tests" / "fixtures" / "stream-state-1.json"
SIZES = (9, 4, 13, 7, 10)  # The records in each file.


def write_source(folder):
    """Record n starts with the id 100 + n, and has from 1 to 4 ids."""
    folder.mkdir()
    numbers = itertools.count()
    for file, size in enumerate(SIZES):
        records = [{"input_ids": [100 + n] * (1 + n % 4), "file": file} for n in itertools.islice(numbers, size)]
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def stream_of(source, cache, **options):
    return ad.stream(source, None, era_bytes=300, cache_dir=cache, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("stream") / "source")


def numbers(batch):
    """The record in each row that is not filler."""
    return [int(row[0]) - 100 for row in batch["input_ids"].reshape(-1, batch["input_ids"].shape[-1]) if row[0]]


def taken(batches):
    return [numbers(batch) for batch in batches]


def resumed(batches, state):
    run = iter(batches)
    run.set_state(json.loads(json.dumps(state)))
    return run


def test_eras_without_rows_are_passed_over(source, tmp_path):
    def batches(files):
        return ad.Batches(ad.pack(stream_of(source, tmp_path, filters=[("file", "in", files)]), 4), 1, epochs=2)

    steps = list(batches([1, 3]))
    ids = {int(token) - 100 for batch in steps for token in batch["input_ids"].ravel() if token}
    assert ids == {*range(9, 13), *range(26, 33)}
    for step in range(0, len(steps) + 1, 3):
        np.testing.assert_equal(list(resumed(batches([1, 3]), batches([1, 3]).state_at(step))), steps[step:])


def test_a_loss_by_default_is_told_once(tmp_path):
    for number in range(3):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"prompt": "a", "completion": "bcdef"}] * 4)
    stream = ad.stream(tmp_path / "*.jsonl", "bytes", cache_dir=tmp_path / "cache", era_bytes=100)
    with pytest.warns(ad.DataWarning, match="In era 0 of the stream, pad cut") as told:
        list(ad.Batches(ad.pad(stream, 4), 4, epochs=2))
    assert len(told) == 1


@pytest.mark.parametrize("edit", [lambda text: text + text, lambda text: text.replace("[1", "[9")])
def test_a_source_that_changed_behind_a_state_is_refused_by_name(source, tmp_path, edit):
    batches = ad.Batches(ad.pad(stream_of(source, source.parent / "cache"), 4), 1)
    state, name = batches.state_at(1), Path(batches.explain(0)[0].origin.path).name
    changed = shutil.copytree(source, tmp_path / "source")
    (changed / name).write_text(edit((changed / name).read_text()))
    with pytest.raises(ad.DataError, match=name):
        resumed(ad.Batches(ad.pad(stream_of(changed, tmp_path / "cache"), 4), 1), state)


@pytest.mark.parametrize("change", [{"era": 99}, {"turn": "1"}, {"listing": {}}, {"epoch": 0}])
def test_a_damaged_state_of_version_1_is_refused(source, tmp_path, change):
    state = json.loads(FIXTURE.read_text())["state"]
    state["streams"][""].update(change)
    with pytest.raises(ad.DataError, match="as it was saved"):
        resumed(ad.Batches(ad.pad(stream_of(source, tmp_path), 4), 8, seed=3, epochs=2), state)


def test_the_order_and_a_saved_state_stay_as_they_are(source, tmp_path):
    saved = json.loads(FIXTURE.read_text())
    batches = ad.Batches(ad.pad(stream_of(source, tmp_path), 4), 8, seed=3, epochs=2)
    assert taken(resumed(batches, saved["state"])) == saved["steps"][10:]
    assert taken(batches) == saved["steps"] and batches.state_at(10) == resumed(batches, saved["state"]).get_state()
