"""What Accelerate does for the loaders that it wraps, done for ours, which it must not wrap.

Accelerate is imported only where the program has imported it already.
"""

import contextlib
import math
import sys
import weakref
from collections.abc import Generator
from typing import Any

from agnostic_data.adapting import DataError
from agnostic_torch.callers import callers_in
from agnostic_torch.model_check import check_parallelism

PEER_DIMENSIONS = ("tp", "cp")  # Along these dimensions of a mesh, ranks need the same rows.

# These references are weak and kept outside the loader, so that it can be copied and a model can be freed.
_accelerator_of: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


class PreparedFlag:
    """An attribute that is always True, and notes which Accelerator reads it.

    `Accelerator.prepare` has no hook. Reading this flag is all that it does to a loader that needs no wrapping.
    """

    def __get__(self, loader: Any, owner: Any = None) -> bool:
        reader = next(callers_in(["accelerate"]), None)
        if loader is not None and reader is not None and isinstance(reader, sys.modules["accelerate"].Accelerator):
            _prepare(loader, reader)
        return True

    def __set__(self, loader: Any, value: bool) -> None:
        """`prepare` sets the flag too, which would otherwise hide it from the next Accelerator."""


def _prepare(loader: Any, accelerator: Any) -> None:
    check_parallelism(getattr(accelerator, "parallelism_config", None), loader.dataset.spec)
    _accelerator_of[loader] = weakref.ref(accelerator)
    # DeepSpeed's settings are filled in from this. With split_batches, it is first divided among the processes.
    parts = accelerator.num_processes if accelerator.split_batches else 1
    vars(loader)["batch_size"] = loader.dataset.rows_per_rank() * parts
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    if parts < accelerator.num_processes and plugin and plugin.is_auto("scheduler.params.total_num_steps"):
        raise _too_fast(f"divide the length of DeepSpeed's schedule by {accelerator.num_processes}")


def num_peers() -> int:
    """How many neighbouring ranks need the same rows, under Accelerate's tensor and context parallelism."""
    module = sys.modules.get("accelerate.state")
    if module is None or not module.is_initialized():
        return 1
    state = module.AcceleratorState()
    mesh = getattr(state, "ds_device_mesh", None) or getattr(state, "device_mesh", None)  # DeepSpeed has its own.
    if mesh is None:
        return 1
    return math.prod(mesh.size(at) for at, name in enumerate(mesh.mesh_dim_names) if name in PEER_DIMENSIONS)


def reported(loader: Any, batches: Generator[Any]) -> Generator[Any]:
    """Yield a pass, and tell the Accelerator that prepared the loader, if any, when the last batch is out.

    It then ends a short accumulation, and drops filler rows in `gather_for_metrics`.

    Args:
        loader: The loader that may have been prepared.
        batches: Its next pass, which has not begun.
    """
    accelerator = _accelerator_of[loader]() if loader in _accelerator_of else None
    if accelerator is None:
        yield from batches
        return
    from accelerate.data_loader import DataLoaderStateMixin

    _refuse_fast_schedules(accelerator)
    run, spec = loader.dataset.run, loader.dataset.spec
    gathers_global_batch = loader.dataset.world_size == accelerator.num_processes and spec.row_axis == 0
    progress: Any = DataLoaderStateMixin()
    progress.gradient_state = accelerator.gradient_state
    progress.begin()
    progress.remainder = 0  # No filler.
    try:
        with contextlib.closing(batches):
            for batch in batches:
                if loader.dataset.has_ended_pass():
                    progress.end_of_dataloader = True
                    if gathers_global_batch and run.num_real_rows() < max(spec.row_counts):
                        progress.remainder = run.num_real_rows()  # Accelerate keeps this many of whatever it gathers.
                yield batch
    finally:
        progress.end()


def _refuse_fast_schedules(accelerator: Any) -> None:
    """The schedule can't be put right from here, since a program may have lengthened it to make up for this."""
    from accelerate.scheduler import AcceleratedScheduler

    # An Accelerator lists what it has prepared, under no public name. DeepSpeed steps its own kind of scheduler.
    prepared = (item for items in vars(accelerator).values() if isinstance(items, list) for item in items)
    for scheduler in (item for item in prepared if type(item) is AcceleratedScheduler):
        if accelerator.num_processes > 1 and scheduler.step_with_optimizer and not scheduler.split_batches:
            raise _too_fast(f"step this scheduler {accelerator.num_processes} times for each update")


def _too_fast(cause: str) -> DataError:
    return DataError(
        f"Accelerate would {cause}, so a schedule as long as the loader would end early. Set split_batches to True in "
        "the Accelerator's DataLoaderConfiguration, and give the schedule one step for each update."
    )
