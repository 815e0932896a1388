import itertools
from collections import Counter

import pytest

import agnostic_data as ad
from helpers import numbers


def source(first, count):
    return ad.pad(ad.Corpus.from_tokens([[first + number, 0] for number in range(count)]), 2)


SOURCES = {"small": source(100, 2), "large": source(200, 10)}


def drawn(mixture, count, **options):
    """Rows in their turns, which a step of several would start at a random one of."""
    return [row for step in numbers(itertools.islice(ad.Batches(mixture, 1, **options), count)) for row in step]


def test_an_empty_source_is_an_error_that_names_it(tmp_path):
    with pytest.raises(ad.DataError, match="source 'none' is empty"):
        ad.mix({**SOURCES, "none": []}, {"small": 1, "large": 1, "none": 1})
    (tmp_path / "short.txt").write_text("a")
    config = tmp_path / "mix.yaml"
    config.write_text(
        "{tokenizer: bytes, layout: {kind: blocks, length: 4}, batches: {batch_size: 1},"
        " mix: {sources: {full: {source: mix.yaml, format: text}, none: {source: short.txt}}}}"
    )
    with pytest.raises(ad.DataError, match="source 'none'.*gives no rows"):
        ad.load_config(config).build()


def test_a_small_source_repeats_or_ends_the_mixture():
    rows = drawn(ad.mix(SOURCES, {"small": 1, "large": 1}), 20)
    assert sorted(rows[::2]) == list(range(200, 210))
    assert all(sorted(rows[at : at + 4][1::2]) == [100, 101] for at in range(0, 20, 4))
    stopping = ad.mix(SOURCES, {"small": 1, "large": 1}, when_exhausted="stop")
    assert len(stopping) == len(set(drawn(stopping, 8))) == 5


def test_weights_by_size_and_with_a_temperature():
    sources = {"a": source(100, 9), "b": source(200, 81)}
    assert sorted(drawn(ad.mix(sources), 90)) == [*range(100, 109), *range(200, 281)]
    assert Counter(row // 100 for row in drawn(ad.mix(sources, temperature=2), 400)) == {1: 100, 2: 300}


def test_the_order_in_which_sources_are_written_does_not_matter():
    backwards = dict(reversed(SOURCES.items()))
    assert drawn(ad.mix(SOURCES, {"small": 0.3, "large": 0.7}), 30) == drawn(
        ad.mix(backwards, {"large": 7, "small": 3}), 30
    )


def test_usage_and_explain_agree_with_the_batches():
    phases = {0: {"small": 1, "large": 3}, 10: {"small": 1}}
    batches = ad.Batches(ad.mix(SOURCES, phases, num_rows=18), 4, epochs=2)
    names = [["small" if row < 200 else "large" for row in batch] for batch in numbers(batches)]
    for step in range(len(batches) + 1):
        counts = Counter(itertools.chain(*names[:step]))
        assert batches.usage(step) == {
            name: (counts[name], 2 * counts[name], counts[name] / len(SOURCES[name])) for name in SOURCES
        }
    assert [[trace.source for trace in batches.explain(step)] for step in range(len(batches))] == names


def test_appending_a_future_phase_keeps_a_state_valid_and_changing_the_past_does_not():
    first = {0: {"small": 1, "large": 2}}
    iterator = iter(ad.Batches(ad.mix(SOURCES, first, num_rows=12), 4))
    seen = numbers(itertools.islice(iterator, 3))
    more = {**SOURCES, "new": source(300, 5)}
    longer = ad.Batches(ad.mix(more, {**first, 12: {"new": 1, "large": 1}}, num_rows=24), 4)
    resumed = iter(longer)
    resumed.set_state(iterator.get_state())
    assert seen + numbers(resumed) == numbers(longer)
    with pytest.raises(ad.DataError, match="the mixture's"):
        iter(ad.Batches(ad.mix(more, {**first, 11: {"new": 1}}), 4)).set_state(iterator.get_state())


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        (SOURCES, {"smal": 1, "large": 1}, "Did you mean 'small'"),
        (SOURCES, {"large": 1}, "say nothing of 'small'"),
        (SOURCES, {"small": 0, "large": 0}, "all zero"),
        (SOURCES, {"small": -1, "large": float("nan")}, "weight of 'large'"),
        (SOURCES, {5: {"small": 1, "large": 1}}, "Add one for row 0"),
        ({**SOURCES, "wide": ad.pad(SOURCES["small"].corpus, 3)}, None, "differ in length: 2 and 3"),
    ],
)
def test_bad_mixtures_are_refused(sources, weights, message):
    with pytest.raises(ad.DataError, match=message):
        ad.mix(sources, weights)


def test_sources_must_share_a_tokenizer():
    records = [{"text": "to be or not"}]
    rows = {str(size): ad.pad(ad.tokenize(records, ad.train_tokenizer(records, size)), 16) for size in (260, 261)}
    with pytest.raises(ad.DataError, match="differ in tokenizer"):
        ad.mix(rows)


def test_a_source_with_no_tokenizer_hides_no_difference_between_the_others():
    records = [{"text": "to be or not"}]
    corpora = [ad.tokenize(records, ad.train_tokenizer(records, size)) for size in (260, 261)]
    rows = [ad.pad(corpus, 16, pad_id=0) for corpus in (ad.Corpus.from_tokens([[1, 2]]), *corpora)]
    for order in itertools.permutations(rows):
        with pytest.raises(ad.DataError, match="differ in tokenizer"):
            ad.mix(dict(zip("abc", order, strict=True)))


def test_an_encoder_needs_every_source_framed_alike():
    pairs = ad.Corpus.from_tokens([[7]], conditions=[[5]], bos=1, eos=2)
    mixture = ad.mix({"a": ad.pad(pairs, 8), "b": ad.pad(pairs, 8, bos=False)})
    with pytest.raises(ad.DataError, match="same BOS and EOS"):
        ad.Batches(mixture, 2, format="encoder_decoder")


def test_len_of_endless_batches_names_the_one_remedy_that_works():
    rows = ad.pad(ad.Corpus.from_tokens([[1, 2], [3]]), 2)
    with pytest.raises(TypeError, match=r"length. Pass num_rows= to ad.mix.$"):
        len(ad.Batches(ad.mix({"a": rows}), 1, epochs=1))
    with pytest.raises(TypeError, match=r"length. Pass a number as epochs=.$"):
        len(ad.Batches(ad.mix({"a": rows}, num_rows=4), 1, epochs=None))
    assert len(ad.Batches(ad.mix({"a": rows}, num_rows=4), 1, epochs=1)) == 4
