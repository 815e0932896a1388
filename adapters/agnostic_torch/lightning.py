"""What Lightning's Trainer and Fabric must learn from a loader, and it from them. Nothing here imports Lightning."""

import contextlib
import sys
from collections.abc import Generator
from typing import Any

from agnostic_data.adapting import DataError
from agnostic_torch.callers import callers_in

_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")


def lightning_is_imported() -> bool:
    """Whether a Trainer or a Fabric could exist in this process."""
    return any(package in sys.modules for package in _PACKAGES)


def caller_with(method: str) -> Any:
    """The object of Lightning's that has called us and has this method, or None."""
    return next((caller for caller in callers_in(_PACKAGES) if hasattr(type(caller), method)), None)


def rank_of_caller() -> tuple[int, int] | None:
    """The data-parallel rank and world size of the Trainer or Fabric that has called us, if one has.

    Lightning gives these only to a sampler of its own making, and keeps them in no global.
    """
    strategy = getattr(caller_with("strategy"), "strategy", None)
    sharding = getattr(strategy, "distributed_sampler_kwargs", None)
    return (sharding["rank"], sharding["num_replicas"]) if sharding else None


def check_no_tensor_parallel_peers() -> None:
    """Refuse to go on if Lightning has made a tensor-parallel mesh that this loader was never told of.

    The mesh may be an earlier run's, so we don't take our rank from it.
    """
    from torch.distributed.distributed_c10d import _world, get_world_size  # Nothing public lists the process groups.

    sizes = [group.size() for group in _world.pg_map if getattr(group, "group_desc", "") == "mesh_data_parallel"]
    if any(size < get_world_size() for size in sizes):
        raise DataError(
            "This process has tensor-parallel peers, but each would get different rows from this loader. "
            "Pass group=fabric.strategy.device_mesh, or give the loader to fabric.setup_dataloaders. "
            "If that mesh is not this run's, pass rank= and world_size=."
        )


def trainer_of(sampler: Any) -> Any:
    """The Trainer that has called us, if it trains on this sampler's loader and no other."""
    trainer = caller_with("fit")
    is_ours = getattr(getattr(trainer, "train_dataloader", None), "sampler", None) is sampler
    return trainer if is_ours and trainer.training else None


def load_pending_state(trainer: Any) -> None:
    """Lightning forgets to load a loader's state if `estimated_stepping_batches` made it set the loader up early."""
    getattr(trainer.fit_loop, "_load_combined_loader_states", lambda: None)()


def count_batches_anew(trainer: Any, num_behind: int) -> None:
    """Lightning ends a resumed epoch by its own count of batches, which may be of another size than ours."""
    progress, length = trainer.fit_loop.epoch_loop.batch_progress, trainer.num_training_batches
    shift = (length if progress.is_last_batch else min(num_behind, length - 1)) - progress.current.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress.current, name, getattr(progress.current, name) + shift)


def reported(loader: Any, batches: Generator[Any]) -> Generator[Any]:
    """Yield a pass. If its length is not known, tell the Trainer that trains on it, if any, when the last batch is out.

    It then ends a short accumulation, validates, and steps the schedulers that go by epochs.
    """
    trainer = trainer_of(loader.sampler) if loader.dataset.run.pass_length is None else None
    if trainer is None:
        yield from batches
        return
    _refuse_shares_of_an_epoch(trainer, has_end=loader.dataset.spec.epochs is not None)
    loop = trainer.fit_loop
    planned = loop.max_batches, trainer.val_check_batch
    try:
        with contextlib.closing(batches):
            for batch in batches:
                if loader.dataset.has_ended_pass():
                    loop.max_batches = loop.epoch_loop.batch_progress.current.ready + 1
                    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
                        trainer.val_check_batch = loop.max_batches
                yield batch
    finally:
        loop.max_batches, trainer.val_check_batch = planned


def _refuse_shares_of_an_epoch(trainer: Any, has_end: bool) -> None:
    limit, interval = trainer.limit_train_batches, trainer.val_check_interval
    if isinstance(limit, int):
        return
    if limit < 1:
        raise DataError(
            f"limit_train_batches is {limit}, a share of an epoch, but these batches have no known length. "
            "Set it to a number of batches."
        )
    validates = trainer.enable_validation and trainer.val_check_batch is not None  # None if it goes by the clock.
    if validates and isinstance(interval, float) and (interval < 1 or not has_end):
        raise DataError(
            f"val_check_interval is {interval}, a share of an epoch, but these batches have no known length, so "
            "Lightning would never validate. Set it to a number of batches."
        )
