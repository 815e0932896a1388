"""What contract/shaping/test_map.py leaves out, because it takes private names."""

import re

from agnostic_data.api.corpus import documents_of
from agnostic_data.build import recipe
from contract.shaping import test_map as public
from contract.shaping.test_map import RECORDS, body
from helpers import texts
from internals import notices

source = public.source
build = public.build


def test_records_are_dropped_and_multiplied_and_still_traced(build, source):
    def repeat(record):
        return [{"text": f"{record['n']}/{copy}"} for copy in range(record["n"] % 3)] or None

    for _ in ("built", "found in the cache"):
        corpus = build(repeat)
        (notice,) = notices(corpus)
        assert re.search(r"a.jsonl:1: map gave nothing.* 14 records", notice)
    numbers = [number for number in range(40) for _ in range(number % 3)]
    assert texts(corpus) == [f"{number}/{copy}" for number in range(40) for copy in range(number % 3)]
    assert [corpus.origin(at) for at in range(len(corpus))] == [(str(source), number + 1) for number in numbers]
    assert [corpus.record(at) for at in range(len(corpus))] == [RECORDS[number] for number in numbers]
    sides = [{text.split("/")[0] for text in texts(side)} for side in corpus.split({"a": 1, "b": 1}).values()]
    assert sides[0].isdisjoint(sides[1])


def test_a_changed_result_gives_fresh_tokens_and_an_unchanged_one_tokenizes_nothing(build, monkeypatch, tmp_path):
    ending, seen = "!", []

    def shout(record):
        seen.append(record["n"])
        return {"text": record["body"] + ending}

    first = build(shout)
    assert seen == list(range(40))
    ending = "?"
    assert texts(build(shout)) == [record["body"] + "?" for record in RECORDS]
    monkeypatch.setattr(recipe.Recipe, "run", None)
    assert build(lambda record: {"text": record["body"] + "!"}).path == first.path
    assert texts(first)[0] == "the record number 0!"
    assert len([path for path in (tmp_path / "cache").iterdir() if "-" in path.name]) == 2


def test_a_version_lets_a_cache_hit_skip_the_function(build, tmp_path):
    seen = []

    def note(record):
        seen.append(record["n"])
        return body(record)

    corpus = build(note, map_version=1)
    assert build(note, map_version="1").path == corpus.path
    assert seen == list(range(40))
    build(note, map_version=2)
    assert len(seen) == 80
    assert documents_of(corpus).fingerprint == documents_of(build(note)).fingerprint
    assert texts(build(lambda record: {"text": "other"}, map_version=1))[0] == "other"
    assert not any(b"the record number" in path.read_bytes() for path in tmp_path.glob("cache/*/*"))
