"""What contract/adapters/test_adapting.py leaves out, because it takes private names."""

import agnostic_data as ad
from agnostic_data.batches.pipeline import Builder
from helpers import numbered_rows, numbers


def test_steps_that_are_asked_for_in_order_share_their_bursts(monkeypatch):
    sizes, burst = [], Builder.burst

    def recording_burst(self, steps):
        sizes.append(len(steps))
        return burst(self, steps)

    monkeypatch.setattr(Builder, "burst", recording_burst)
    monkeypatch.setattr("agnostic_data.batches.pipeline._BURST_SECONDS", 1e9)  # So that the clock plays no part.
    batches = ad.Batches(numbered_rows(21), 1, shuffle=False)
    assert numbers(batches[step] for step in range(21)) == [[number] for number in range(1, 22)]
    assert sizes == [1, 4, 16]
