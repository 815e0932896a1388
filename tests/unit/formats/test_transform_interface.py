"""What contract/objectives/test_transform_interface.py leaves out, because it takes private names."""

import numpy as np
import pytest

import agnostic_data as ad
from agnostic_data.batches.fields import FieldReader
from agnostic_data.conformance.reference_transforms import Draws
from agnostic_data.formats.transforms import Random
from contract.objectives.test_transform_interface import ROWS


@pytest.mark.parametrize(
    "chain", [[ad.LabelDrop(0.5)], [ad.LabelDrop(0.5), ad.MaskedLM(259, 260, keep=()), ad.LabelDrop(0.5)]]
)
def test_counting_reads_no_tokens(chain, monkeypatch):
    pairs = [{"prompt": "2+2=", "chosen": "four", "rejected": "five or six"}] * 4
    for rows in (ROWS, ad.pad(ad.tokenize(pairs, "bytes"), 20)):
        batches = ad.Batches(rows, 4, transform=chain)
        expected = sum(np.count_nonzero(field) for name, field in batches[0].items() if "loss_weights" in name)
        with monkeypatch.context() as patch:
            patch.delattr(FieldReader, "slots")
            assert batches.shard(0, 2).num_targets(0) == expected


@pytest.mark.parametrize("width", [1, 5000, 20_000])
def test_both_ways_to_draw_give_the_references_numbers(width):
    places = np.arange(7) * 11
    random, rows, columns = Random(3, 1, places, ""), np.arange(7), np.arange(7) * 2999 % width
    expected = [Draws(3, 1, int(place), "").uniform("x", int(at)) for place, at in zip(places, columns, strict=True)]
    assert random.uniform("x", (7, width))[rows, columns].tolist() == expected
    assert random.uniform_at("x", rows, columns).tolist() == expected
