"""What contract/schemas/test_unused_fields.py leaves out, because it takes private names."""

import pytest

import agnostic_data as ad
from contract.schemas.test_unused_fields import CHAT, PAIR, QA, write_parquet
from helpers import chat, texts, write_jsonl
from internals import notices


@pytest.mark.parametrize("write", [write_jsonl, write_parquet])
def test_records_that_are_turned_off_are_counted_and_on_a_cache_hit(write, tmp_path):
    path = write(tmp_path / "a", [{**PAIR, "masked": masked} for masked in (False, True, True)])
    for _ in ("built", "cached"):
        corpus = ad.tokenize(path, "bytes")
        assert len(corpus) == 1
        assert notices(corpus) == [f"{path}:2: its 'masked' is True, so this record is left out. In all: 2 records."]


@pytest.mark.parametrize(
    ("record", "schema", "text"),
    [
        ({**QA, "id": 1, "url": "u", "timestamp": "t", "title": "Sky"}, None, "Colour?blue"),
        ({**QA, "context": "", "system": None, "label": True, "weight": 1.0, "images": []}, None, "Colour?blue"),
        ({**QA, "context": "It is blue."}, ad.Pair("question", "answer"), "Colour?blue"),
        ({**PAIR, "prompt_length": 1, "label": [0, 3]}, None, "2+2=5"),
        ({"text": "A dull film.", "label": 0, "labels": [0, 3]}, None, "A dull film."),
        ({**chat("Why?", "So."), "prompt": "Why?"}, CHAT, "<user>Why?<assistant>So.<eos>"),
        ({"instruction": "a", "input": "b", "context": "c", "output": "d"}, None, "a\n\nb\n\ncd"),
        ({**QA, "rationale": "The sky."}, ad.Prompt(), "Colour?"),
    ],
    ids=str,
)
def test_metadata_and_harmless_values_are_ordinary(record, schema, text):
    corpus = ad.tokenize([record], "bytes", schema=schema)
    assert (texts(corpus), notices(corpus)) == ([text], [])
