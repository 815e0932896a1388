"""A schedule of lengths cuts the layout's rows, and changes nothing else about a run."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.adapting import batch_spec, for_evaluation

SCHEDULE = {0: 2, 2: 4, 3: 8}
LAYOUTS = {
    "blocks": lambda corpus: ad.blocks(corpus, 8, tail="drop"),
    "isolated blocks": lambda corpus: ad.blocks(corpus, 8, isolate=True, tail="drop"),
    "pack": lambda corpus: ad.pack(corpus, 8),
    "pad": lambda corpus: ad.pad(corpus, 8),
    "left pad": lambda corpus: ad.pad(corpus, 8, side="left"),
    "mix": lambda corpus: ad.mix({"a": ad.pack(corpus, 8), "b": ad.pad(corpus, 8)}, {"a": 1, "b": 1}, num_rows=19),
}


def corpus_of(sizes=(3, 7, 1, 5, 2, 6, 4) * 4):
    """No two tokens are alike."""
    return ad.Corpus.from_tokens(np.split(np.arange(sum(sizes)) + 10, np.cumsum(sizes)[:-1]), eos=1)


def as_lists(batch):
    return {name: np.asarray(field).tolist() for name, field in batch.items()}


def plainly_cut(batch, length):
    cut = {name: field.reshape(-1, length).tolist() for name, field in batch.items()}
    for segments, positions in zip(cut["segment_ids"], cut["positions"], strict=True):
        old = list(segments)
        for column, segment in enumerate(old):
            segments[column] = segment and sorted(set(old) - {0}).index(segment) + 1
            positions[column] = segment and old[:column].count(segment)
    return cut


def noise(batch, random):
    return {**batch, "noise": random.uniform("noise", batch["input_ids"].shape)}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 7), min_size=9, max_size=20), st.sampled_from(list(LAYOUTS)), st.sampled_from([1, 2, 4]))
def test_a_step_is_the_whole_step_cut_up(sizes, layout, length):
    rows = LAYOUTS[layout](corpus_of(sizes))
    whole, cut = ad.Batches(rows, 2), ad.Batches(rows, 2, length={0: length, 2: 8})
    assert len(cut) == len(whole)
    for step, batch in enumerate(cut):
        assert as_lists(batch) == plainly_cut(whole[step], length if step < 2 else 8)
        assert {name: field.dtype for name, field in batch.items()} == {n: f.dtype for n, f in whole[step].items()}
        assert cut.num_targets(step) == whole.num_targets(step)
        assert cut.state_at(step) == whole.state_at(step)


@pytest.mark.parametrize("layout", ["blocks", "pack", "pad"])
def test_transformers_learns_the_targets_across_cuts(layout):
    rows = LAYOUTS[layout](corpus_of())
    cut = ad.Batches(rows, 2, length=SCHEDULE, format="transformers")
    for batch, whole in zip(cut, ad.Batches(rows, 2), strict=True):
        labels = batch["shift_labels"]
        assert labels[labels != -100].tolist() == whole["targets"][whole["loss_weights"] > 0].tolist()
        assert (batch["labels"][:, 1:] == labels[:, :-1]).all()
        if layout == "pack":
            assert batch["max_length_q"] <= labels.shape[1]
            assert not batch["position_ids"][:, 0].any()


@pytest.mark.parametrize("step", range(5))
def test_a_resume_is_exact_at_any_world_size(step):
    batches = ad.Batches(LAYOUTS["pack"](corpus_of()), 4, length=SCHEDULE, epochs=2, accumulate=2, transform=noise)
    runs = [iter(pickle.loads(pickle.dumps(batches.shard(rank, 2)))) for rank in range(2)]
    for run in runs:
        run.set_state(batches.state_at(step))
    for expected, *shards in zip(list(batches)[step:], *runs, strict=True):
        joined = {name: np.concatenate([shard[name] for shard in shards], axis=1) for name in expected}
        assert as_lists(joined) == as_lists(expected)
    assert batches[0]["input_ids"].shape == (2, 8, 2)


def test_no_two_rows_share_random_numbers_and_whole_rows_keep_theirs():
    rows = LAYOUTS["pad"](corpus_of())
    batches = ad.Batches(rows, 2, length=SCHEDULE, transform=noise)
    drawn = np.concatenate([batch["noise"].ravel() for batch in batches])
    assert len(set(drawn)) == len(drawn)
    assert as_lists(batches[3]) == as_lists(ad.Batches(rows, 2, transform=noise)[3])


def test_num_targets_counts_the_noise_of_short_rows():
    batches = ad.Batches(LAYOUTS["pack"](corpus_of()), 4, length=SCHEDULE, transform=ad.MaskedLM(2, 9, probability=0.5))
    for step, batch in enumerate(batches):
        assert batches.shard(1, 2).num_targets(step) == batch["loss_weights"].sum()


class KnowsItsLength:
    def __init__(self, length=None):
        self.length = length

    def check(self, rows):
        if rows.length == 1:
            raise ad.DataError("Too short.")
        return KnowsItsLength(rows.length)

    def __call__(self, batch, random):
        return {**batch, "length": np.full(len(batch["input_ids"]), self.length)}


def test_a_transform_checks_each_length():
    rows = LAYOUTS["pack"](corpus_of())
    batches = pickle.loads(pickle.dumps(ad.Batches(rows, 2, length={0: 2, 2: 4}, transform=KnowsItsLength())))
    assert [batches[step]["length"][0] for step in range(3)] == [2, 2, 4]
    assert for_evaluation(batches)[0]["length"].tolist() == [8, 8]
    with pytest.raises(ad.DataError, match="Too short"):
        ad.Batches(rows, 2, length={0: 8, 3: 1}, transform=KnowsItsLength())


def test_steps_count_as_a_ramps_do():
    batches = ad.Batches(LAYOUTS["pad"](corpus_of()), {0: 1, 3: 3}, length=SCHEDULE, skip=[(0, 1)])
    assert [batches[step]["input_ids"].shape for step in range(3)] == [(4, 2), (2, 4), (3, 8)]
    spec = batch_spec(batches)
    assert (spec.batch_sizes, spec.row_counts, spec.widths) == ((1, 3), (2, 3, 4), (2, 4, 8))


def test_extras_and_filler_follow_the_short_rows():
    rows = LAYOUTS["pad"](corpus_of([2, 5, 1]))
    run = iter(ad.Batches(rows, 4, length=4, shuffle=False, extras="document"))
    assert next(run)["document"].tolist() == [0, -1, 1, 1, 2, -1, -1, -1]
    assert run.num_real_rows() == 6
    flat = ad.Batches(rows, 4, length=4, shuffle=False, format="conditional_flat")
    assert flat[0]["document"].tolist() == [0, -1, 1, 1, 2, -1, -1, -1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_explain_describes_the_short_rows(layout):
    corpus = corpus_of()
    batches = ad.Batches(LAYOUTS[layout](corpus), 4, length=SCHEDULE).shard(1, 2)
    for step in range(4):
        ids = batches[step]["input_ids"]
        traced = np.zeros(ids.shape, bool)
        for trace in batches.explain(step):
            held = [token for token in ids[trace.row, trace.start : trace.stop].tolist() if token != 1]
            assert held == list(corpus[trace.document][trace.first_token :][: len(held)])
            traced[trace.row, trace.start : trace.stop] = True
        assert (traced == (batches[step]["segment_ids"] > 0)).all()


def test_evaluation_takes_whole_rows():
    rows = LAYOUTS["pack"](corpus_of())
    evaluated = for_evaluation(ad.Batches(rows, 2, length=2))
    assert list(map(as_lists, evaluated)) == list(map(as_lists, ad.Batches(rows, 2, shuffle=False)))
    assert batch_spec(evaluated).widths == (8,)


def test_streams_and_configs_take_a_schedule(tmp_path):
    source = tmp_path / "text.jsonl"
    source.write_text("".join(json.dumps({"text": f"line {number}"}) + "\n" for number in range(12)))
    rows = ad.pack(ad.stream(source, "bytes", cache_dir=tmp_path / "cache"), 8)
    lengths = [2, 2, 4, 8, 8, 8]
    for cut, whole, length in zip(ad.Batches(rows, 2, length=SCHEDULE), ad.Batches(rows, 2), lengths, strict=True):
        assert as_lists(cut) == plainly_cut(whole, length)
    (tmp_path / "other.jsonl").write_text(source.read_text().replace("line", "note"))
    (tmp_path / "run.yaml").write_text(
        "source: text.jsonl\ntokenizer: bytes\ncache_dir: cache\nlayout: {kind: pack, length: 8}\n"
        "batches: {batch_size: 2, length: {0: 2, 2: 4, 3: 8}}\nvalidation: {source: other.jsonl}\n"
    )
    config = ad.load_config(tmp_path / "run.yaml")
    assert [batch["input_ids"].shape[1] for batch in config.build()] == lengths
    assert config.build("validation")[0]["input_ids"].shape == (2, 8)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"length": {0: 3}}, "does not divide .* Use 2 or 4"),
        ({"length": {0: 4, 5: 16}}, "does not divide .* Use 8"),
        ({"length": {1: 4}}, "no length for step 0"),
        ({"length": 0}, "length"),
        ({"length": 4, "width": "longest"}, 'width="fixed"'),
        ({"length": 4, "width": [4]}, 'width="fixed"'),
        ({"length": 4, "format": "classification"}, "needs whole"),
        ({"length": 4, "format": "encoder_decoder"}, "needs whole"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(options, says):
    with pytest.raises(ad.DataError, match=says):
        ad.Batches(LAYOUTS["pad"](corpus_of()), 2, **options)


def test_preferences_and_prompts_are_refused():
    preferences = ad.tokenize([{"prompt": "a", "chosen": "b", "rejected": "c"}], "bytes")
    for rows in (ad.pad(preferences, 8), ad.pack(preferences, 8)):
        with pytest.raises(ad.DataError, match="preferences"):
            ad.Batches(rows, 1, length=4)
    with pytest.raises(ad.DataError, match="prompts"):
        ad.Batches(ad.pad(ad.tokenize([{"prompt": "a"}], "bytes", schema=ad.Prompt()), 8), 1, length=4)


def test_the_torch_loader_resumes_across_the_change():
    import agnostic_torch

    batches = ad.Batches(LAYOUTS["pack"](corpus_of()), 4, length=SCHEDULE)
    loader = agnostic_torch.dataloader(batches, rank=1, world_size=2)
    loader.load_state_dict(batches.state_at(1))
    assert list(map(as_lists, loader)) == list(map(as_lists, batches.shard(1, 2)))[1:]


def test_jax_shards_every_shape_and_resumes_across_the_change():
    import grain
    import jax

    import agnostic_jax

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    batches = ad.Batches(LAYOUTS["pack"](corpus_of()), 4, length=SCHEDULE)
    dataset = agnostic_jax.dataset(batches, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data")))
    assert grain.experimental.get_element_spec(dataset)["input_ids"].shape == (None, None)
    iterator = iter(dataset)
    iterator.set_state(batches.state_at(1))
    assert list(map(as_lists, iterator)) == list(map(as_lists, batches))[1:]
    constant = agnostic_jax.dataset(ad.Batches(batches.rows, 4, length=2))
    assert grain.experimental.get_element_spec(constant)["input_ids"].shape == (16, 2)
    columns = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "data"))
    with pytest.raises(ad.DataError, match=r"lengths \[1, 8\]"):
        agnostic_jax.dataset(ad.Batches(batches.rows, 4, length={0: 1, 2: 8}), columns)
