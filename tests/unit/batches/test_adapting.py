"""What contract/adapters/test_adapting.py leaves out, because it takes private names."""

import agnostic_data as ad
from agnostic_data.batches.pipeline import Pipeline
from helpers import numbered_rows, numbers


def test_steps_that_are_asked_for_in_order_share_their_reads(monkeypatch):
    sizes, reader = [], Pipeline.reader

    def recording_reader(self, steps, own):
        sizes.append(len(steps))
        return reader(self, steps, own)

    monkeypatch.setattr(Pipeline, "reader", recording_reader)
    monkeypatch.setattr("agnostic_data.batches.pipeline._SECONDS_TOGETHER", 1e9)  # So that the clock plays no part.
    batches = ad.Batches(numbered_rows(21), 1, shuffle=False)
    assert numbers(batches[step] for step in range(21)) == [[number] for number in range(1, 22)]
    assert sizes == [1, 4, 16]
