import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import agnostic_data as ad
import agnostic_torch
from agnostic_jax import dataset
from helpers import assert_same, numbered_rows, random_corpus

KINDS = ["causal", "prefix", "condition", "bidirectional"]
SPECS = [
    P("data"),
    P(("data", "model")),
    P("data", "sequence"),
    P(None, "sequence"),
    P(("model", "data"), "sequence"),
    P(),
]


def on_mesh(spec, axis_type=AxisType.Auto):
    devices = np.reshape(jax.devices("cpu"), (2, 2, 2))
    return NamedSharding(Mesh(devices, ("data", "model", "sequence"), axis_types=(axis_type,) * 3), spec)


def packed(**options):
    return ad.Batches(ad.pack(random_corpus(pairs=True), 32, overflow="truncate"), 8, **options)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_any_named_sharding_gives_the_global_batch(spec):
    found = list(dataset(packed(), on_mesh(spec)))
    assert_same(found, packed())
    for name, array in found[0].items():
        assert array.sharding.is_equivalent_to(on_mesh(spec), 2) and array.dtype == packed()[0][name].dtype


@pytest.mark.parametrize("accumulate", [None, 2])
def test_a_packed_masked_lm_has_fixed_shapes_in_the_transformers_format(accumulate):
    batches = packed(format="transformers", transform=ad.MaskedLM(3, 10), accumulate=accumulate)
    found = list(dataset(batches, on_mesh(P("data"))))
    assert found[0]["attention_mask"].shape[-3:] == (1, 32, 32)
    assert_same(found, batches)


def test_a_stream_with_keys_of_varying_shape_is_refused_at_its_first_batch(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "to be"}\n' * 8)
    batches = ad.Batches(ad.pack(ad.stream(tmp_path / "a.jsonl", "bytes"), 16), 2, format="transformers")
    with pytest.raises(ad.DataError, match="varying shape"):
        next(iter(dataset(batches)))


def test_fields_of_other_ranks_and_micro_batches_are_split_by_row():
    batches = packed(format="conditional", transform=ad.LabelDrop(0.5))
    assert_same(dataset(batches, on_mesh(P("data", "sequence"))), batches)
    for spec in (P("data"), P(None, "data")):
        first = next(iter(dataset(packed(accumulate=2), on_mesh(spec))))
        assert first["input_ids"].addressable_shards[0].data.shape == (2, 2, 32)
        assert_same([first], [packed(accumulate=2)[0]])


def test_it_is_a_grain_dataset_that_can_be_mapped_prefetched_and_restored():
    mapped = dataset(packed(), on_mesh(P("data"))).map(lambda batch: {"x": batch["input_ids"] + 1})
    assert isinstance(mapped, grain.IterDataset)
    mapped = grain.experimental.ThreadPrefetchIterDataset(mapped, prefetch_buffer_size=2)
    first, second = iter(mapped), iter(mapped)
    seen = [next(first), next(first)]
    second.set_state(first.get_state())
    assert_same([*seen, *second], [{"x": batch["input_ids"] + 1} for batch in packed()])
    first.close()
    second.close()


def test_pmap_gets_a_leading_device_axis():
    batches = ad.Batches(numbered_rows(16), 16, format="maxtext")
    (batch,) = dataset(batches, pmap=True)
    assert batch["inputs"].shape == (jax.local_device_count(), 16 // jax.local_device_count(), 2)
    assert batch["inputs"].reshape(16, 2).tolist() == batches[0]["inputs"].tolist()
    assert jax.pmap(lambda batch: jax.lax.psum(batch["inputs"].sum(), "i"), "i")(batch)[0] == 136


@pytest.mark.parametrize(
    ("batches", "spec", "message"),
    [
        (
            lambda: ad.Batches(numbered_rows(8), 6),
            P(("data", "model")),
            "batch_size is 6.*among 4.*batch_size of 4 or 8",
        ),
        (lambda: ad.Batches(numbered_rows(8, 3), 4), P("data", "sequence"), "length is 3.*multiple of 2"),
        (lambda: packed(width="longest"), P("data", "sequence"), "'longest'"),
        (lambda: packed(format="transformers"), P("data"), "varying shape"),
    ],
)
def test_what_the_devices_cannot_share_is_refused_at_once(batches, spec, message):
    with pytest.raises(ad.DataError, match=message):
        dataset(batches(), on_mesh(spec))


def test_large_integers_are_not_wrapped():
    with pytest.raises(ad.DataError, match="big holds values beyond int32"):
        next(iter(dataset(packed(format=lambda batch: {"big": np.full(8, 2**40)}))))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("kind", KINDS)
def test_masks_are_built_under_jit_from_sharded_input(kind, axis_type):
    sharding = on_mesh(P("data", "sequence"), axis_type)
    batch = next(iter(dataset(packed(), sharding)))
    for options in ({}, {"window": 3, "additive": True}, {"padding_sees_tokens": True}):
        set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh  # Its name in JAX 0.7.0.
        with set_mesh(sharding.mesh):
            mask = jax.jit(lambda batch, options=options: ad.attention_mask(batch, kind, **options))(batch)
        assert mask.addressable_shards[0].data.shape[0] == 4
        np.testing.assert_array_equal(mask, ad.attention_mask(packed()[0], kind, **options))


def test_segment_sums_agree_in_all_three_libraries():
    batch, count = packed()[0], packed().rows.stats.max_segments
    expected = [
        [int((targets * weights)[segments == segment].sum()) for segment in range(1, count + 1)]
        for targets, weights, segments in zip(
            batch["targets"], batch["loss_weights"], batch["segment_ids"], strict=True
        )
    ]

    def sums(batch):
        return ad.segment_sums(batch["targets"], batch, count)

    assert sums(batch).tolist() == sums(next(iter(agnostic_torch.dataloader(packed())))).tolist() == expected
    assert jax.jit(sums)(next(iter(dataset(packed(), on_mesh(P("data")))))).tolist() == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_an_attention_layer_gives_the_same_outputs_packed_and_alone(backend, kind):
    tokens, places = np.random.default_rng(0).normal(size=(2, 64, 8)).astype(np.float32)

    def outputs(rows):
        batches = ad.Batches(rows, 64)
        (batch,) = agnostic_torch.dataloader(batches) if backend == "torch" else dataset(batches)
        mask, array = ad.attention_mask(batch, kind)[:, None], torch.tensor if backend == "torch" else jnp.array
        x = array(tokens)[batch["input_ids"]] + array(places)[batch["positions"]]
        if backend == "torch":
            y = torch.nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, mask)[:, 0]
        else:
            with jax.default_matmul_precision("highest"):
                y = jax.nn.dot_product_attention(*[x[:, :, None]] * 3, mask=mask)[:, :, 0]
        traces = sorted(batches.explain(0), key=lambda trace: trace.document)
        return np.concatenate([np.asarray(y)[trace.row, trace.start : trace.stop] for trace in traces])

    corpus = random_corpus(30, longest=10, pairs=True)
    np.testing.assert_allclose(outputs(ad.pack(corpus, 64)), outputs(ad.pad(corpus, 24)), atol=1e-5)
