"""A state of version 2, with the rows that came next. The fixture is not to be regenerated."""

import json

import agnostic_data as ad
from helpers import ROOT, write_jsonl

FIXTURE = ROOT / "tests" / "fixtures" / "state-2.json"


def batches_of(folder):
    for file in range(2):
        write_jsonl(folder / f"{file}.jsonl", [{"text": letter} for letter in ("abcdef", "ghijkl")[file]])
    stream = ad.stream(
        folder / "*.jsonl", "bytes", era_bytes=60, filters=[("text", "!=", "c")], cache_dir=folder / "cache"
    )
    stored = ad.tokenize([{"text": letter} for letter in "uvwxyz"], "bytes")
    sources = {"stream": ad.pad(stream, 2), "stored": ad.pack(stored, 2)}
    mix = ad.mix(sources, {0: {"stream": 1}, 2: {"stream": 2, "stored": 1}}, num_rows=16)
    return ad.Batches(mix, 2, seed=7, shuffle="local", skip=[(5, 6)])


def test_a_state_of_version_2_is_saved_and_loaded_as_it_was(tmp_path):
    saved, batches = json.loads(FIXTURE.read_text()), batches_of(tmp_path)
    assert list(batches.state_at(3).items()) == list(saved["state"].items())
    run = iter(batches)
    run.set_state(saved["state"])
    steps = [sorted(saved["rest"][at : at + 2].encode()) for at in range(0, len(saved["rest"]), 2)]
    assert [sorted(batch["input_ids"][:, 0].tolist()) for batch in run] == steps
