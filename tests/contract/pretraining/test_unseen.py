import collections
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import shared, write_jsonl

LAYOUTS = [
    lambda corpus: ad.blocks(corpus, 6, tail="drop"),
    lambda corpus: ad.blocks(corpus, 6, tail="pad", stride=4, isolate=True),
    lambda corpus: ad.blocks(corpus, 6, tail="drop", stride=9, reshuffle=True),
    lambda corpus: ad.pack(corpus, 6, multiple_of=2),
    lambda corpus: ad.pack(corpus, 6, overflow="drop"),
    lambda corpus: ad.pad(corpus, 6, overflow="truncate", side="left"),
]
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "shuffle": st.sampled_from([False, "local"]),
        "last": st.just("drop"),
        "balance": st.integers(1, 3),
        "group_by_length": st.just(5),
        "skip": st.sampled_from([[(1, 2)], [(2, 9)]]),
    },
)


def counting(first, seed=0):
    """No two tokens have one id, and a document's ids run on by one."""
    edges = first + np.cumsum([0, 2, *np.random.default_rng(seed).integers(0, 12, 30)]) + np.arange(32)
    return ad.Corpus.from_tokens([range(a, b - 1) for a, b in itertools.pairwise(edges)], bos=1, eos=2, pad=0)


def ids(documents):
    return sorted(int(token) for document in documents for token in np.ravel(document) if token > 2)


@given(st.sampled_from(LAYOUTS), OPTIONS, st.integers(0, 99), st.floats(0, 1))
def test_what_is_unseen_is_what_the_epochs_batches_did_not_hold(layout, options, seed, share):
    corpus = counting(10, seed)
    batches = ad.Batches(layout(corpus), 2, epochs=4, seed=seed, **options)
    step = int(share * len(batches))
    state = batches.state_at(step)
    in_epoch = [at for at in range(step) if batches.state_at(at + 1)["epoch"] == state["epoch"]]
    unseen = batches.unseen(state)
    assert ids(unseen) == sorted(set(ids(corpus)) - set(ids(batches[at]["input_ids"] for at in in_epoch)))
    assert all((np.diff(stretch) == 1).all() for stretch in unseen)
    assert not {int(one[0]) for one in unseen} & {int(one[-1]) + 1 for one in unseen}


@given(OPTIONS, st.integers(0, 40), st.sampled_from([{}, {"num_rows": 13}]))
def test_each_source_of_a_mixture_has_an_epoch_of_its_own(options, step, end):
    corpora = {"a": counting(10)[:6], "b": counting(1000), "late": counting(2000)}
    rows = {name: ad.pack(corpus, 6) for name, corpus in corpora.items()}
    mixture = ad.mix(rows, {"a": 2, "b": 1, "late": 0}, **end)
    batches = ad.Batches(mixture, 2, epochs=None, **options)
    unseen = batches.unseen(batches.state_at(step))
    assert ids(unseen["late"]) == ids(corpora["late"])
    counts = collections.Counter(ids(batches[at]["input_ids"] for at in range(step)))
    for name in ("a", "b"):
        own, left = ids(corpora[name]), set(ids(unseen[name]))
        assert {token for token in own if not counts[token]} <= left
        assert any(counts[token] for token in own) == (len(left) < len(own))
        if options.keys() <= {"shuffle"}:  # Otherwise an earlier epoch may have gaps.
            epochs = max(1, *(counts[token] for token in own))
            assert left == {token for token in own if counts[token] < epochs}


@given(OPTIONS, st.integers(0, 24), st.sampled_from(["repeat", "stop"]))
def test_what_is_left_of_some_epochs_brings_each_token_to_that_many(options, step, ending):
    corpora = {"a": counting(10)[:6], "b": counting(1000)}
    rows = {name: ad.pack(corpus, 6) for name, corpus in corpora.items()}
    batches = ad.Batches(ad.mix(rows, {"a": 2, "b": 1}, num_rows=13, when_exhausted=ending), 2, epochs=None, **options)
    rest = batches.unseen(batches.state_at(step), epochs=40)
    counts = collections.Counter(ids([*(batches[at]["input_ids"] for at in range(step)), *rest["a"], *rest["b"]]))
    assert counts == dict.fromkeys(ids([*corpora["a"], *corpora["b"]]), 40)


def test_the_view_keeps_origins_columns_and_values(tmp_path):
    records = [{"input_ids": [n * 10, n * 10 + 1, n * 10 + 2], "v": [1, 2, 3], "n": n} for n in (1, 2)]
    corpus = ad.tokenize(write_jsonl(tmp_path / "a.jsonl", records), None, columns=["n"], token_columns=["v"])
    batches = ad.Batches(ad.blocks(corpus, 4, tail="pad"), 1, shuffle=False)
    batches.unseen(batches.state_at(1)).save(tmp_path / "rest")
    rest = ad.open_corpus(tmp_path / "rest")
    assert rest[0].tolist() == [21, 22] and rest.origin(0).line == 2 and rest.column("n").tolist() == [2]
    assert ad.Batches(ad.pad(rest, 2), 1, extras=["v"])[0]["v"].tolist() == [[3, 0]]


def test_pairs_stay_whole_unless_the_layout_splits_them():
    corpus = ad.tokenize([{"input": "ab", "output": "cdefg"}, {"input": "h", "output": "i"}], "bytes")
    for overflow, expected in (("truncate", ["hi"]), ("split", ["efg", "hi"])):
        batches = ad.Batches(ad.pad(corpus, 4, overflow=overflow), 1, shuffle=False)
        rest = batches.unseen(batches.state_at(1))
        batch = ad.Batches(ad.pad(rest, 4), 2, shuffle=False)[0]
        assert [rest.decode(one) for one in rest] == expected
        assert rest.decode(batch["targets"][batch["loss_weights"] > 0]) == "fg<eos>" * (overflow == "split") + "i<eos>"
        assert rest.prompts().reference(len(rest) - 1).tolist() == [ord("i")]


def test_a_finished_epoch_leaves_nothing_and_a_stream_is_refused(tmp_path):
    batches = ad.Batches(ad.pack(counting(10), 6), 4)
    with pytest.raises(ad.DataError, match="had seen all of it"):
        ad.pack(batches.unseen(batches.state_at(len(batches))), 6)
    streamed = ad.Batches(ad.pack(ad.stream(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), "bytes"), 4), 1)
    with pytest.raises(ad.DataError, match="batches.unseen needs the whole corpus"):
        streamed.unseen(streamed.state_at(0))


def test_in_files_takes_paths_their_ends_and_globs(tmp_path):
    paths = [write_jsonl(tmp_path / name, [{"text": name}] * 2) for name in ("a[1].jsonl", "ba.jsonl", "a.jsonl")]
    corpus = ad.concat([ad.tokenize(paths[:2], "bytes"), ad.tokenize(paths[2], "bytes")]).shuffle().chunk(99)
    for pattern, expected in (("a.jsonl", 1), (paths[0], 1), ("a[1].jsonl", 1), ("*a.jsonl", 2), (paths, 3)):
        chosen = {corpus.decode(one) for one in corpus.select(corpus.in_files(pattern))}
        assert len(chosen) == expected and corpus.in_files(pattern).sum() == 2 * expected
    with pytest.raises(ad.DataError, match="None of this corpus's files is 'c.jsonl'"):
        corpus.in_files("c.jsonl")


def test_a_run_from_its_recipe_to_an_incident_and_on(tmp_path):
    """Five sources of real text stop at a third, lose a file, and go on at four times the length on other ranks."""
    for shard, lines in enumerate(np.array_split(shared("data/c4_sample.jsonl").read_text().splitlines()[:120], 4)):
        write_jsonl(tmp_path / f"web-{shard}.jsonl", map(json.loads, lines))
    paragraphs = {"schema": ad.Text(per="paragraph"), "limit": 400}
    corpora = {
        "web": ad.tokenize(f"{tmp_path}/web-*.jsonl", "bytes"),
        "plays": ad.tokenize(shared("data/tinyshakespeare.txt"), "bytes", **paragraphs),
        "wiki": ad.tokenize(shared("data/wikitext2_valid.txt"), "bytes", schema=ad.Text(per="line"), limit=300),
        "story": ad.tokenize(shared("data/the_verdict.txt"), "bytes"),
        "math": ad.tokenize(shared("data/gsm8k_test.jsonl"), "bytes", schema=ad.Text("{question} {answer}"), limit=15),
    }
    # Each token carries its own number, through every view.
    places = {name: corpus.num_tokens + len(corpus) for name, corpus in corpora.items()}
    corpora = {
        name: corpus.with_token_column("place", np.arange(1, places[name] + 1)) for name, corpus in corpora.items()
    }
    main = {"web": 6, "plays": 1, "wiki": 2, "story": 0.5, "math": 2}
    anneal = {"web": 1, "wiki": 1, "math": 2}
    caps, budget = dict.fromkeys(corpora, 1) | {"math": 2}, 180_000
    trained = {name: np.zeros(count + 1, int) for name, count in places.items()}

    def recipe(corpora, length, anneal_at, **options):
        rows = {name: ad.pack(corpus, length, multiple_of=4) for name, corpus in corpora.items()}
        mixture = ad.mix(rows, {0: main, anneal_at: anneal}, by="tokens", **options)
        return ad.Batches(mixture, 8, balance=4, extras=["source", "place"])

    def train(batches, world_size, num_steps):
        names, num_tokens = batches.rows.names, 0
        for rank in range(world_size):
            for batch in itertools.islice(run := iter(batches.shard(rank, world_size)), num_steps):
                num_tokens += (batch["segment_ids"] > 0).sum()
                for number, name in enumerate(names):
                    np.add.at(trained[name], batch["place"][batch["source"] == number], 1)
        return run.get_state(), num_tokens

    first = recipe(corpora, 64, 0.9, num_tokens=budget, max_epochs=caps)
    assert 1.99 < first.usage(len(first))["math"].epochs <= 2
    state, spent = train(first, 4, len(first) // 3)
    before = trained["web"].copy()

    rest = first.unseen(state, epochs=caps)
    rest["web"] = rest["web"].select(~rest["web"].in_files("web-2.jsonl"))
    second = recipe(rest, 256, 0.85, num_tokens=budget - int(spent), max_epochs=1)
    spent += train(second, 2, len(second))[1]

    assert abs(spent - budget) < 0.01 * budget
    assert {name: counts[1:].max() for name, counts in trained.items()} == caps
    is_dropped = np.append(False, corpora["web"].in_files("web-2.jsonl").repeat(corpora["web"].lengths + 1))
    assert before[is_dropped].any() and (trained["web"] == before)[is_dropped].all()


def test_a_state_at_another_length_is_refused_with_unseen_as_the_remedy():
    corpus = ad.Corpus.from_tokens([range(1, 14)], eos=0)
    state = ad.Batches(ad.blocks(corpus, 4, tail="pad"), 1).state_at(1)
    with pytest.raises(ad.DataError, match=r"length was 4.*unseen\(state\)"):
        iter(ad.Batches(ad.blocks(corpus, 8, tail="pad"), 1)).set_state(state)
