"""Which share of each batch belongs to this process, and which ranks have the other shares."""

import copy
import math
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from agnostic_data import Batches, DataError
from agnostic_data.adapting import Run, check_int, check_ranks
from agnostic_torch import lightning
from agnostic_torch.accelerate import PEER_DIMENSIONS, num_peers

_DATA_DIMENSIONS = ("dp", "data", "ddp", "fsdp", "batch", "replica")
_IMPORTED_AT = time.time()


class RankChoice(NamedTuple):
    """What the user said about this process's rank. All None means torch.distributed's."""

    rank: int | None
    world_size: int | None
    group: Any

    @property
    def is_default(self) -> bool:
        """Whether the user said nothing."""
        return self == (None, None, None)

    @property
    def may_be_lightnings(self) -> bool:
        """Whether a strategy of Lightning's could have fewer data-parallel ranks than torch.distributed has."""
        return self.is_default and _started() and lightning.lightning_is_imported()

    @property
    def is_known(self) -> bool:
        """Lightning makes loaders before it starts the process group, so a default rank may have to wait."""
        return not self.is_default or _started()

    def resolve(self) -> tuple[int, int]:
        """The rank and the world size, as they are now."""
        only_one_given = (self.rank is None) != (self.world_size is None)
        if only_one_given or (self.rank is not None and self.group is not None):
            raise DataError("Pass both rank and world_size, or a group, or none of them.")
        if self.world_size is not None:
            world_size = check_int("world_size", self.world_size)
            return check_int("rank", self.rank, 0, world_size - 1), world_size
        if hasattr(self.group, "mesh_dim_names"):
            return _in_mesh(self.group)
        if self.group is not None or _started():
            peers = num_peers() if self.group is None else 1
            return dist.get_rank(self.group) // peers, dist.get_world_size(self.group) // peers
        if (xla := sys.modules.get("torch_xla.runtime")) and xla.world_size() > 1:  # It needs no process group.
            return xla.global_ordinal(), xla.world_size()
        if (size := os.environ.get("WORLD_SIZE", "")) not in ("", "1"):
            raise DataError(
                f"WORLD_SIZE is {size}, but torch.distributed has not started, so every process would get every row. "
                "Call torch.distributed.init_process_group first, or pass rank= and world_size= to dataloader."
            )
        return 0, 1

    def check_others(self, batches: Batches, run: Run) -> None:
        """Refuse to begin if a rank that has another share of these batches began with other settings."""
        if _started() and len(ranks := self._sharing()) > 1:
            run = copy.copy(run)
            run.begin_pass()  # It takes back a look at one batch, which this rank alone may have had.
            check_ranks(batches, run, dist.get_rank(), ranks, _set_default, "pass rank=0, world_size=1 to dataloader")

    def _sharing(self) -> Sequence[int]:
        """The ranks that are known to share their batches with this one."""
        if hasattr(self.group, "mesh_dim_names"):
            data = _data_dimensions(self.group)
            own = [slice(None) if at in data else index for at, index in enumerate(self.group.get_coordinate())]
            return sorted(self.group.mesh[tuple(own)].flatten().tolist())
        if self.group is not None:
            return dist.get_process_group_ranks(self.group)
        return range(dist.get_world_size()) if self.world_size in (None, dist.get_world_size()) else ()


def _set_default(key: str, value: str) -> str:
    """The value that the first rank gave this key in the process group's store, which has no public name."""
    store: Any = dist.distributed_c10d._get_default_store()
    stamped = f"{time.time()} {value}"
    try:
        found = store.compare_set(key, "", stamped).decode()
        if float(found.partition(" ")[0]) < _IMPORTED_AT:  # torchrun keeps its store when it restarts the ranks.
            found = store.compare_set(key, found, stamped).decode()
    except RuntimeError:  # The store ends with the rank that holds it, and the others may still have work to do.
        return value
    return found.partition(" ")[2]


def _started() -> bool:
    return dist.is_available() and dist.is_initialized()


def _in_mesh(mesh: Any) -> tuple[int, int]:
    dimensions = _data_dimensions(mesh)
    if not dimensions:
        return 0, 1
    sizes = [mesh.size(at) for at in dimensions]
    coordinates = [mesh.get_local_rank(at) for at in dimensions]
    return int(np.ravel_multi_index(coordinates, sizes)), math.prod(sizes)


def _data_dimensions(mesh: Any) -> list[int]:
    """Tensor- and context-parallel peers must get the same rows, so only these dimensions share out a batch."""
    names = mesh.mesh_dim_names or ()
    dimensions = [at for at, name in enumerate(names) if name.lower().startswith(_DATA_DIMENSIONS)]
    if names and set(names) <= set(PEER_DIMENSIONS):
        return []
    if not dimensions and mesh.ndim > 1:
        raise DataError(
            f"It is not clear which of the mesh's dimensions ({', '.join(map(repr, names))}) are data-parallel. "
            'Name them "dp" or "dp_...", or pass that sub-mesh.'
        )
    return dimensions or [0]
