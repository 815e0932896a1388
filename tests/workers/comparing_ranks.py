"""Two ranks of PyTorch or JAX that agree, or don't. Each writes the rows that it got, or its refusal."""

import json
import os
import sys
import time
from pathlib import Path

import agnostic_data as ad

framework, folder, address, rank = sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4])
seen = {}


def batches(first=0, length=1, batch_size=4, **options):
    return ad.Batches(ad.pad(ad.Corpus.from_tokens([[first + n] for n in range(8)]), length), batch_size, **options)


def wait_for(name):
    deadline = time.monotonic() + 60
    while not (folder / name).exists():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def case(name, *loaders):
    """Rank 1 begins only when rank 0 has finished, so a rank that waited for the other would never return."""
    if rank:
        wait_for(name)
    try:
        seen[name] = [number for loader in loaders for batch in loader for number in own_rows(batch["input_ids"])]
    except ad.DataError as error:
        seen[name] = str(error)
    (folder / name).touch()


if framework == "torch":
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    from agnostic_torch import dataloader as load

    host, port = address.split(":")
    listener = {"master_listen_fd": int(sys.argv[5])} if rank == 0 else {}  # Its own would not be on loopback.
    store = dist.TCPStore(host, int(port), 2, rank == 0, **listener)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    alone = {"rank": 0, "world_size": 1}

    def own_rows(ids):
        return ids[:, 0].tolist()

    def resumed(batches, step):
        loader = load(batches)
        loader.load_state_dict(batches.state_at(step))
        return loader

    case("explicit ranks", load(batches(seed=42 + rank), rank=rank, world_size=2))
    case("group", load(batches(seed=42 + rank), group=dist.new_group([0, 1])))
    case("mesh", load(batches(seed=42 + rank), group=init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))))
    case("stages", load(batches(8 * rank), group=init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))))
else:
    import functools

    import jax
    from jax._src import xla_bridge

    from agnostic_jax import dataset as load

    # JAX gives Gloo no host name, so its listeners would not be on loopback.
    xla_bridge._jax.make_gloo_tcp_collectives = functools.partial(
        xla_bridge._jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    alone = {"sharding": jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), ("data",)), jax.P("data"))}

    def own_rows(ids):
        return (ids.addressable_data(0)[:, 0] if isinstance(ids, jax.Array) else ids.ravel()).tolist()

    def resumed(batches, step):
        iterator = iter(load(batches))
        iterator.set_state(batches.state_at(step))
        return iterator

    case("pmap", load(batches(seed=42 + rank), pmap=True))

case("seed", load(batches(seed=42 + rank)))
case("data", load(batches(8 * rank)))
case("layout", load(batches(length=1 + rank)))
case("batch size", load(batches(batch_size=4 + 4 * rank)))
case("sharded twice", load(batches().shard(rank, 2)))
case("position", resumed(batches(), rank))

case("same", load(batches(seed=42)))
case("own batches", load(batches(8 * rank), **alone))
case("rank 0 only", *([] if rank else [load(batches(8))]), load(batches()))
training, validation = batches(), batches(8)
case("another order", *map(load, (validation, training) if rank else (training, validation)))
by_split = [batches(first) for first in ((8, 0) if rank else (0, 8))]
case("made in another order", *map(load, by_split))
looked_at = batches()
if rank == 0:
    next(iter(load(looked_at)))
case("a look before a resume", resumed(looked_at, 1))
loader = load(batches())
if rank == 0:
    next(iter(loader))
case("a look", loader)

if framework == "torch":
    from agnostic_torch import ranks

    if rank:
        wait_for("restarted")
        ranks._IMPORTED_AT = time.time()  # As in a process that torchrun has started anew, with the store kept.
    case("restarted", resumed(batches(), rank))
    if rank:
        (folder / "rank 0 may end").touch()
        case("after rank 0 has ended", load(batches()))

(folder / f"{rank}.json").write_text(json.dumps(seen))
if framework == "torch":
    if rank == 0:
        wait_for("rank 0 may end")
    os._exit(0)  # Gloo's threads can outlive their group, and then they sometimes abort Python's exit.
