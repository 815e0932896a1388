"""No split trains on a sibling of what it holds out, and filler is no document."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from helpers import MARKERS, chat, documents, texts

HALVES = {"a": 1, "b": 1}


def lines(corpus):
    return {corpus.origin(at).line for at in range(len(corpus))}


def essays(**options):
    records = [{"text": f"{n:02} " * 10, "author": f"name {n % 9}", "year": n % 9} for n in range(40)]
    return ad.tokenize(records, "bytes", **options)


def saved(corpus, folder):
    corpus.save(folder)
    return ad.open_corpus(folder)


SIBLINGS = {
    "chunks": lambda folder: essays().chunk(12),
    "a view of chunks": lambda folder: essays().chunk(12).shuffle()[3:],
    "joined chunks": lambda folder: ad.concat([essays()[:5], essays()[5:].chunk(12)]),
    "saved chunks": lambda folder: saved(essays().chunk(12), folder),
    "a corpus joined to itself": lambda folder: ad.concat([essays(), essays()]),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_a_split_that_would_part_a_record_is_refused(name, tmp_path):
    corpus = SIBLINGS[name](tmp_path)
    with pytest.raises(ad.DataError, match='by="record".*by="chunk"'):
        corpus.split(HALVES)
    a, b = map(lines, corpus.split(HALVES, by="record").values())
    assert not a & b and a | b == lines(corpus)
    a, b = map(lines, corpus.split(HALVES, by="chunk").values())
    assert a & b


def test_views_that_part_no_record_are_split_without_by():
    corpus = essays()
    for view in (corpus.select([*range(40), *range(40)]), ad.concat([corpus[:20], corpus[20:]]), corpus.chunk(30)):
        a, b = map(lines, view.split(HALVES).values())
        assert not a & b and len(a | b) == 40


def test_one_long_text_is_told_to_split_by_chunk():
    corpus = ad.Corpus.from_tokens([range(1000)])
    for view, by in [(corpus, None), (corpus.chunk(10), "record")]:
        with pytest.raises(ad.DataError, match='by="chunk"'):
            view.split(HALVES, by=by)
    assert sum(side.num_tokens for side in corpus.chunk(10).split(HALVES, by="chunk").values()) == 1000


@pytest.mark.parametrize("column", ["author", "year"])
def test_equal_values_of_a_column_stay_together(column):
    corpus = essays(columns=[column])
    a, b = (set(side.column(column)) for side in corpus.chunk(12).split(HALVES, by=column).values())
    assert not a & b and len(a | b) == 9
    assert set(corpus[::-1][:20].split(HALVES, by=column)["a"].column(column)) == a


def test_no_value_moves_when_a_column_becomes_floats():
    corpus = essays(columns=["year"])
    wider = ad.concat([ad.tokenize([{"text": "a", "year": 0.5}], "bytes", columns=["year"]), corpus])
    before, after = (set(one.split(HALVES, by="year")["a"].column("year")) for one in (corpus, wider))
    assert after - {0.5} == before


def test_a_field_that_is_no_column_is_refused():
    with pytest.raises(ad.DataError, match="by is 'author'.*columns="):
        essays().split(HALVES, by="author")


def test_by_content_the_turns_of_a_chat_stay_together():
    chats = [chat(*(f"{n % 30} {turn}" for turn in range(8))) for n in range(60)]
    corpus = ad.tokenize(chats, "bytes", schema=ad.Chat(template=MARKERS, per_turn=True))
    a, b = corpus.split(HALVES, by="content").values()
    assert not lines(a) & lines(b) and not set(texts(a)) & set(texts(b))
    assert len(a) + len(b) == 240 and 60 < len(a) < 180


@given(st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=3), min_size=20, max_size=40), st.integers(0, 9))
def test_by_content_linked_records_go_where_one_of_their_documents_would(records, seed):
    corpus = ad.Corpus.from_tokens([*records, *([n] for n in range(100, 140))]).chunk(1)
    groups = []
    for record in map(set, records):
        groups = [group for group in groups if not group & record] + [record.union(*filter(record.__and__, groups))]
    held, alone = (
        {ids[0] for ids in documents(corpus.split(HALVES, seed=seed, by=by)["a"])}
        for by in ("content", "chunk_content")
    )
    for group in groups:
        assert (group <= held and group & alone) or (not group & held and group - alone)
    assert {n for n in held if n >= 100} == {n for n in alone if n >= 100}


def test_records_that_all_share_a_document_are_told_to_split_by_record():
    corpus = ad.Corpus.from_tokens([[0, n] for n in range(1, 30)]).chunk(1)
    with pytest.raises(ad.DataError, match='by="record", since records that share a document'):
        corpus.split(HALVES, by="content")
    assert sum(map(len, corpus.split(HALVES, by="record").values())) == 58


def test_fillers_document_is_refused():
    corpus = ad.tokenize([{"text": "a"}, {"text": "b"}], "bytes")
    numbers = ad.Batches(ad.pad(corpus, 4), 3, shuffle=False, extras=["document"])[0]["document"]
    calls = [(method, filler) for method in (corpus.record, corpus.origin, corpus.show) for filler in (numbers[2], -1)]
    for method, filler in [*calls, (corpus.__getitem__, numbers[2]), (corpus.select, numbers)]:
        with pytest.raises(ad.DataError, match=r"filler.*len\(corpus\) - 1"):
            method(filler)
    assert [corpus.record(number)["text"] for number in numbers[numbers >= 0]] == ["a", "b"]
    assert corpus.record(len(corpus) - 1) == {"text": "b"}
    assert documents(corpus.select([-1])) == [corpus[-1].tolist()] == [[98]]


@pytest.mark.filterwarnings("error")
def test_what_views_leave_out_is_counted_in_silence():
    corpus = ad.Corpus.from_tokens([[1, 2], [3], [1, 2], [4, 5, 6], [7]])
    view = corpus.select(np.array([0, 0, 2, 3, 1])).unique().shuffle().chunk(2)
    assert documents_of(view).left_out() == {
        ("select", "documents"): 1,
        ("select", "tokens"): 1,
        ("unique", "documents"): 2,
        ("unique", "tokens"): 4,
    }
    assert documents_of(ad.concat([corpus[1:], corpus[:3]])).left_out() == {
        ("select", "documents"): 3,
        ("select", "tokens"): 6,
    }
    assert documents_of(corpus[::-1].split(HALVES, by="record")["a"]).left_out() == {}
