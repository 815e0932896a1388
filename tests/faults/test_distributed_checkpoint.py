"""torch.distributed.checkpoint loads only the keys that a fresh loader has."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import agnostic_data as ad
from agnostic_torch import dataloader
from helpers import ROOT, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
ROWS = ad.pad(ad.Corpus.from_tokens([[n] for n in range(1, 41)]), 2)
FIXTURES = ROOT / "tests" / "fixtures"


def ids(batches):
    return [n for batch in batches for n in batch["input_ids"][:, 0].tolist()]


def loaded(state, batches, folder):
    dcp.save({"loader": state}, checkpoint_id=folder)
    dcp.load({"loader": (loader := dataloader(batches))}, checkpoint_id=folder)
    return loader


def converted(batches, folder):
    dcp_to_torch_save(folder, folder / "all.pt")
    (loader := dataloader(batches)).load_state_dict(torch.load(folder / "all.pt")["loader"])
    return loader


def test_a_checkpoint_loads_into_a_run_with_a_first_skip(tmp_path):
    plain = ad.Batches(ROWS, 4)
    loader = loaded(plain.state_at(2), ad.Batches(ROWS, 4, skip=[(3, 5)]), tmp_path)
    assert ids(loader) == ids(plain)[8:12] + ids(plain)[20:]


def test_a_checkpoint_keeps_the_rows_of_a_skip_at_another_batch_size(tmp_path):
    skipping = ad.Batches(ROWS, 4, skip=[(3, 5)])
    assert ids(loaded(skipping.state_at(2), ad.Batches(ROWS, 2, skip=[(3, 5)]), tmp_path)) == ids(skipping)[8:]


@pytest.mark.parametrize("step", [1, 4])
def test_a_checkpoint_loads_whether_or_not_a_stream_has_begun(tmp_path, step):
    def batches():
        stream = ad.stream(path, None, era_bytes=100, cache_dir=tmp_path / "cache")
        phases = {0: {"a": 1}, 8: {"a": 1, "b": 3}}
        return ad.Batches(ad.mix({"a": ROWS, "b": ad.pad(stream, 2)}, phases, num_rows=32), 4)

    path = write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [n]} for n in range(100, 130)])
    assert ids(loaded(batches().state_at(step), batches(), tmp_path / "saved")) == ids(batches())[4 * step :]


def test_a_checkpoint_of_version_1_loads_and_with_a_skip_it_is_converted_first(tmp_path):
    def batches(size, **options):
        return ad.Batches(ROWS, size, shuffle=False, **options)

    state = {
        "version": 1,
        "epoch": 0,
        "rows": 8,
        "order": 1,
        "corpus": "f872d3aee38b7be679598a11e63870af",
        "layout": 'pad 2 ["split","right",false,{"bos":null,"eos":null,"pad":0,"max_prompt":null}]',
        "mixture": "",
        "seed": 0,
        "shuffle": "False",
    }
    assert ids(loaded(state, batches(2), tmp_path / "plain")) == list(range(9, 41))
    state |= {"skip": [[3, 5, 0, 12, 0, 20]], "epoch_rows": 40}
    with pytest.raises(ad.DataError, match="dcp_to_torch_save"):
        loaded(state, batches(2, skip=[(3, 5)]), tmp_path / "skip")
    assert ids(converted(batches(2, skip=[(3, 5)]), tmp_path / "skip")) == [*range(9, 13), *range(21, 41)]


def test_a_streams_checkpoint_of_version_1_is_converted_first(tmp_path):
    saved = json.loads((FIXTURES / "states-before-right-defaults.json").read_text())["context, stream"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "Age?", "answer": "7", "context": "Bob"}] * 6)
    stream = ad.stream(path, "bytes", schema=ad.Pair("question", "answer"), format="jsonl", max_record_bytes=1 << 30)
    batches = ad.Batches(ad.pack(stream, 40), 1, epochs=None)
    with pytest.raises(ad.DataError, match="dcp_to_torch_save"):
        loaded(saved["state"], batches, tmp_path / "saved")
    assert next(iter(converted(batches, tmp_path / "saved")))["input_ids"].tolist() == saved["next"]
