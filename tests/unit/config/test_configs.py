"""What contract/config/test_configs.py leaves out, because it takes private names."""

import pytest

from agnostic_data.config.parsing import parse_text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[1e-3, 010, 1_000, TRUE, false, Null, ~]", [0.001, 10, 1000, True, False, None, None]),
        ("[yes, no, 1:30, 2024-01-01, '1', !!str 1]", ["yes", "no", "1:30", "2024-01-01", "1", "1"]),
        ("[&a 1, *a, &a 2, *a]", [1, 1, 2, 2]),
        ("[&a {b: 1}, &c {<<: *a, c: 2}]", [{"b": 1}, {"c": 2, "b": 1}]),
        ("{a: 1, <<: [{a: 2, b: 2}, {b: 3, c: 3}]}", {"a": 1, "b": 2, "c": 3}),
    ],
)
def test_scalars_anchors_and_merges_mean_what_they_seem_to(text, value):
    assert repr(parse_text("a.yaml", text)) == repr(value)
