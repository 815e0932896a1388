"""One of two JAX processes with four devices each. It writes what it saw."""

import dataclasses
import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pipeline
from jax._src import xla_bridge
from jax.experimental import multihost_utils

import agnostic_data as ad
import agnostic_jax
from agnostic_data.batches.pipeline import Pipeline

folder, address, process = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
# JAX gives Gloo no host name, so its listeners would not be on loopback.
xla_bridge._jax.make_gloo_tcp_collectives = functools.partial(
    xla_bridge._jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
jax.distributed.initialize(address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address)

built, places = set(), Pipeline.own_places


def recording_places(self, span):
    unrotated = dataclasses.replace(self, rotates=False)  # A mixture's step starts at a random row.
    built.update((places(unrotated, span) - span.start).tolist())
    return places(self, span)


def whole(batch):
    return multihost_utils.process_allgather(batch["input_ids"], tiled=True).tolist()


def sharding(devices, names, *spec):
    return jax.NamedSharding(jax.sharding.Mesh(devices, names), jax.P(*spec))


Pipeline.own_places = recording_places
by_process, seen = np.reshape(jax.devices(), (2, 4)), {}
for name, placed in {
    "default": None,
    "data": sharding(by_process.ravel(), ("data",), "data"),
    "model inside": sharding(by_process.reshape(4, 2), ("data", "model"), "data"),
    "model across": sharding(by_process, ("model", "data"), "data"),
    "sequence across": sharding(by_process, ("sequence", "data"), "data", "sequence"),
    "interleaved": sharding(by_process.T.ravel(), ("data",), "data"),
}.items():
    built.clear()
    seen[name] = {"batches": list(map(whole, agnostic_jax.dataset(pipeline.batches(), placed))), "built": sorted(built)}
seen["pmap"] = next(iter(agnostic_jax.dataset(pipeline.batches(), pmap=True)))["input_ids"].tolist()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Example:
    fields: list


numbered = ad.pad(ad.Corpus.from_tokens([[number] for number in range(8)]), 1)
(example,) = agnostic_jax.dataset(ad.Batches(numbered, 8, shuffle=False, format=lambda batch: Example([dict(batch)])))
seen["pytree"] = whole(example.fields[0]), example.fields[0]["input_ids"].shape

iterator = iter(agnostic_jax.dataset(pipeline.batches()))
iterator.set_state(json.loads((folder / "state.json").read_text()))
seen["resumed"] = [whole(next(iterator)) for _ in range(5)]
with ocp.CheckpointManager(folder / "orbax") as checkpoints:
    checkpoints.save(0, args=ocp.args.JsonSave(iterator.get_state()))
(folder / f"jax{process}.json").write_text(json.dumps(seen))
