"""The JAX dataset keeps Grain's contract, and places any pytree."""

import ast
import collections
import dataclasses
import json
import types
from pathlib import Path

import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import agnostic_data as ad
import agnostic_jax
from agnostic_jax import dataset
from helpers import assert_same, numbered_rows

TWO_WORKERS = grain.multiprocessing.MultiprocessingOptions(num_workers=2)
needs_specs = pytest.mark.skipif(not hasattr(grain.experimental, "get_element_spec"), reason="This Grain has no specs.")


def by_row():
    return NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))


def five_steps(**options):
    return ad.Batches(numbered_rows(80), 16, **options)


def test_no_private_name_of_grain_is_used():
    def names(folder):
        for path in folder.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                yield from (getattr(node, "attr", ""), getattr(node, "name", None) or "")
                if (getattr(node, "module", None) or "").startswith("grain"):
                    yield from node.module.split(".")

    parent = grain.MapDataset.range(1).to_iter_dataset()
    wrapped = grain.experimental.WithOptionsIterDataset(parent, grain.experimental.DatasetOptions())
    theirs = {"_src", *dir(wrapped), *dir(grain.DatasetIterator), "_closed", "_ctx"}
    ours = set(names(Path(agnostic_jax.__file__).parent))
    assert "get_state" in ours & theirs
    assert {name for name in ours & theirs if name.startswith("_") and not name.endswith("__")} == set()


def test_workers_give_the_same_global_arrays_and_resume():
    iterator = iter(dataset(five_steps(), by_row()).mp_prefetch(TWO_WORKERS).map(dict))
    states, found = [], []
    for _ in range(5):
        states.append(json.dumps(iterator.get_state()))
        found.append(next(iterator))
    assert_same(found, five_steps())
    assert found[0]["input_ids"].sharding == by_row()
    iterator.set_state(json.loads(states[1]))
    assert_same(list(iterator), list(five_steps())[1:])


def test_a_worker_takes_its_share_and_refuses_the_state_of_another_split():
    def worker(count):
        share = dataset(five_steps(), pmap=True)
        share.set_slice(slice(1, None, count))
        return iter(share)

    assert_same(list(worker(2)), list(dataset(five_steps(), pmap=True))[1::2])
    with pytest.raises(ad.DataError, match="same batch_size and num_workers"):
        worker(3).set_state(worker(2).get_state())


def test_device_arrays_in_workers_are_refused_with_the_route_that_works():
    with pytest.raises(ad.DataError, match="Call mp_prefetch directly"):
        next(iter(dataset(five_steps(), by_row()).map(dict).mp_prefetch(TWO_WORKERS)))
    with pytest.raises(ad.DataError, match="Call mp_prefetch directly"):
        dataset(five_steps()).set_slice(slice(0, None, 2))


@needs_specs
def test_the_element_spec_has_global_shapes_and_none_for_what_varies():
    def shape(found):
        spec = grain.experimental.get_element_spec(found)["input_ids"]
        assert spec.dtype == np.int32
        return spec.shape

    placed = dataset(five_steps(), by_row())
    assert shape(placed) == shape(placed.mp_prefetch(TWO_WORKERS)) == (16, 2)
    assert shape(placed.batch(2, drop_remainder=True)) == (2, 16, 2)
    assert shape(dataset(five_steps(width="longest", accumulate=2))) == (2, 8, None)
    assert shape(dataset(ad.Batches(numbered_rows(80), {0: 8, 2: 16}), pmap=True)) == (8, None, 2)


def test_start_prefetch_moves_no_state_and_close_ends_the_iterator():
    batches = five_steps()
    iterator = iter(dataset(batches))
    iterator.start_prefetch()
    assert iterator.get_state() == batches.state_at(0)
    assert_same([next(iterator)], [batches[0]])
    iterator.start_prefetch()
    iterator.set_state(batches.state_at(3))
    assert_same([next(iterator)], [batches[3]])
    iterator.start_prefetch()
    iterator.close()
    assert iterator.get_state() == batches.state_at(4)
    with pytest.raises(ValueError, match="closed"):
        next(iterator)


def test_grain_can_batch_it_and_checkpoint_it(tmp_path):
    pairs = dataset(five_steps()).batch(2)
    first, second = iter(pairs), iter(pairs)
    next(first)
    grain.checkpoint.CheckpointHandler().save(tmp_path, first)
    grain.checkpoint.CheckpointHandler().restore(tmp_path, second)
    assert next(second)["input_ids"].tolist() == [five_steps()[step]["input_ids"].tolist() for step in (2, 3)]


def test_a_second_pass_repeats_the_first_and_batches_are_a_source():
    placed = dataset(five_steps())
    assert_same([*placed, *placed], [*five_steps()] * 2)
    assert_same(list(grain.MapDataset.source(five_steps())), five_steps())


Named = collections.namedtuple("Named", "ids")


@dataclasses.dataclass(frozen=True)
class Unregistered:
    ids: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    ids: object


@jax.tree_util.register_pytree_node_class
class Custom:
    def __init__(self, ids):
        self.ids = ids

    def tree_flatten(self):
        return [self.ids], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize("accumulate", [None, 2])
@pytest.mark.parametrize("kind", [Named, Unregistered, Registered, Custom])
def test_any_pytree_is_placed(kind, accumulate):
    def nested(batch):
        return {"z": [kind({"inner": Custom(batch["input_ids"])})], "a": (None, "text")}

    batch = next(iter(dataset(five_steps(format=nested, accumulate=accumulate), by_row())))
    expected = next(iter(dataset(five_steps(accumulate=accumulate), by_row())))["input_ids"]
    assert (list(batch), type(batch["z"][0]), batch["a"]) == (["z", "a"], kind, (None, "text"))
    found = batch["z"][0].ids["inner"].ids
    assert (found.tolist(), found.sharding) == (expected.tolist(), expected.sharding)


def test_arrays_that_would_stay_on_the_host_are_refused():
    with pytest.raises(ad.DataError, match="SimpleNamespace, which is not a pytree"):
        next(iter(dataset(five_steps(format=lambda batch: types.SimpleNamespace(**batch)))))
