"""Which ranks Lightning treats as data-parallel. Nothing here imports Lightning."""

import gc
import sys

from torch.distributed.device_mesh import DeviceMesh

from agnostic_data.adapting import DataError
from agnostic_torch.callers import callers_in

_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")


def lightning_is_imported() -> bool:
    """Whether a Trainer or a Fabric could exist in this process."""
    return any(package in sys.modules for package in _PACKAGES)


def rank_of_caller() -> tuple[int, int] | None:
    """The data-parallel rank and world size of the Trainer or Fabric that has called us, if one has.

    Lightning gives these only to a sampler of its own making, and keeps them in no global.
    """
    for caller in callers_in(_PACKAGES):
        if sharding := getattr(getattr(caller, "strategy", None), "distributed_sampler_kwargs", None):
            return sharding["rank"], sharding["num_replicas"]
    return None


def check_no_tensor_parallel_peers() -> None:
    """Refuse to go on if Lightning has made a tensor-parallel mesh that this loader was never told of.

    A mesh that is still alive may be an earlier run's, so we don't take our rank from it.
    """
    if _has_tensor_parallel_mesh():
        gc.collect()  # It may be garbage.
        if _has_tensor_parallel_mesh():
            raise DataError(
                "This process has tensor-parallel peers, but each would get different rows from this loader. "
                "Pass group=fabric.strategy.device_mesh, or give the loader to fabric.setup_dataloaders. "
                "If that mesh is not this run's, pass rank= and world_size=."
            )


def _has_tensor_parallel_mesh() -> bool:
    """Nothing public lists the meshes, so we ask the garbage collector."""
    meshes = [found for found in gc.get_referrers(DeviceMesh) if type(found) is DeviceMesh]
    sizes = [dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)) for mesh in meshes]
    return any(size.get("tensor_parallel", 1) > 1 for size in sizes)
