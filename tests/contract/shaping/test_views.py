"""Views that select, drop repeats, shuffle and split, compared with plain lists."""

import numpy as np
import pytest

import agnostic_data as ad
from helpers import documents

HALVES = {"a": 1, "b": 1}


def numbered(count):
    return ad.Corpus.from_tokens([[number] for number in range(count)])


def firsts(corpus):
    return [ids[0] for ids in documents(corpus)]


def lines(corpus):
    return [corpus.origin(at).line for at in range(len(corpus))]


@pytest.fixture(scope="module")
def preferences(tmp_path_factory):
    records = [{"prompt": "p", "chosen": a, "rejected": b} for a, b in ["ab", "ac", "ab", "ba", ("a", "long")]]
    return ad.tokenize(records, "bytes", cache_dir=tmp_path_factory.mktemp("cache"))


def test_the_shuffle_and_the_splits_are_pinned():
    corpus = numbered(12)
    drawn = [corpus.shuffle(7), *(corpus.split(HALVES, by=by)["a"] for by in ("record", "content"))]
    assert list(map(firsts, drawn)) == [
        [5, 7, 6, 11, 4, 3, 10, 0, 1, 9, 8, 2],
        [2, 4, 6, 7, 8, 10, 11],
        [0, 1, 2, 3, 4, 7, 8, 10],
    ]


def test_unique_tells_loss_masks_apart(tmp_path):
    masks = [[0, 1, 0, 1, 1], [0, 1, 1, 0, 1], [0, 1, 1, 1, 1], [0, 1, 1, 0, 1]]
    records = [{"input_ids": [5, 6, 7, 8, 9], "loss_mask": mask} for mask in masks]
    assert lines(ad.tokenize(records, "bytes", cache_dir=tmp_path).unique()) == [1, 2, 3]


def test_the_sides_of_a_preference_stay_together(preferences):
    def records(view):
        numbers = lines(view)[::2]
        assert documents(view) == [preferences[2 * line - 2 + side].tolist() for line in numbers for side in (0, 1)]
        return numbers

    assert records(preferences.unique()) == [1, 2, 4, 5]
    assert records(preferences[::-1]) == [5, 4, 3, 2, 1]
    assert records(preferences.select([2, 3, 2, 3, 0, 1])) == [2, 2, 1]
    assert sorted(records(preferences.shuffle(1))) == [1, 2, 3, 4, 5]
    for by in ("record", "content"):
        a, b = preferences.split(HALVES, by=by, seed=1).values()
        assert sorted(records(a) + records(b)) == [1, 2, 3, 4, 5]
    assert records(preferences.select([7, 0])) == [4, 1]
    assert records(preferences.select(preferences.lengths < 4)) == [1, 2, 3, 4]


def test_by_content_no_document_moves_when_others_are_added():
    before = firsts(numbered(100).split(HALVES, by="content")["a"])
    wider = ad.Corpus.from_tokens([[70_000], *documents(numbered(200))[::-1]])
    assert sorted(first for first in firsts(wider.split(HALVES, by="content")["a"]) if first < 100) == before


@pytest.mark.parametrize("by", ["record", "content"])
def test_a_side_can_be_split_again_with_the_same_seed(by):
    side = numbered(1000).split(HALVES, by=by)["a"].shuffle().chunk(1)
    assert all(200 < len(quarter) < 300 for quarter in side.split(HALVES, by=by).values())


@pytest.mark.parametrize(
    ("which", "says"),
    [([3], "no document 3"), ([-4], "no document -4"), ([True], "mask has 1 value"), ([], "no tokens")]
    + [(which, "flat list") for which in ([0.5], [[0]], 1, "a", None)],
)
def test_a_bad_selection_is_refused(which, says):
    with pytest.raises(ad.DataError, match=says):
        numbered(3).select(which)


def test_a_view_keeps_its_own_indices_and_its_own_state():
    indices = np.array([2, 0])
    view = numbered(3).select(indices)
    indices[:] = 1
    assert firsts(view) == [2, 0]
    one, other = (iter(ad.Batches(ad.pad(corpus, 1), 1)) for corpus in (view, numbered(3).select([0, 2])))
    with pytest.raises(ad.DataError, match="corpus"):
        other.set_state(one.get_state())
