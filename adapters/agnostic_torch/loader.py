"""The DataLoader. Its odd shape, a batch of one whole batch, is the one that Trainer and Lightning both resume."""

from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from agnostic_data.batching.batches import Batches, check_batches
from agnostic_data.batching.builder import Builder, StepReader
from agnostic_data.batching.passes import Passes
from agnostic_data.errors import DataError, check_int
from agnostic_torch.ranks import Placement
from agnostic_torch.tensors import checked_device, on_device, to_tensors


def dataloader(
    batches: Batches,
    *,
    device: str | int | torch.device | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    group: Any = None,
    num_workers: int = 0,
) -> "Loader":
    """This rank's rows of each batch, as tensors. Ids, targets and labels are int64.

    The rank is torch.distributed's, or the data-parallel one of `group`, a process group or a `DeviceMesh`. On CUDA,
    batches are pinned and copied ahead on a side stream. Workers help only when a transform or the disk is slow.

    >>> import agnostic_data as ad
    >>> rows = ad.blocks(ad.Corpus.from_tokens([[1, 2, 3]]), 2)
    >>> list(dataloader(ad.Batches(rows, 1, format="xy")))
    [(tensor([[1, 2]]), tensor([[2, 3]]))]
    """
    check_batches(batches)
    placement = Placement(rank, world_size, group)
    return Loader(_Steps(batches, placement), checked_device(device), check_int("num_workers", num_workers, 0))


class _Steps(Dataset[Any]):
    """Item i is this rank's share of step i, counted across passes, so a worker needs to know no epoch."""

    def __init__(self, batches: Batches, placement: Placement) -> None:
        self._batches, self.placement, self._reader = batches, placement, StepReader()
        self.passes = Passes(batches._builder.order, batches._schedule, batches._epochs)
        self._shard: tuple[tuple[int, int], Builder] | None = None
        if placement.is_known:
            self.builder()  # So that a batch which the ranks don't divide is refused at once.

    def builder(self) -> Builder:
        place = self.placement.resolve()
        if self._shard is None or self._shard[0] != place:
            self._shard = place, self._batches.shard(*place)._builder
        return self._shard[1]

    def __len__(self) -> int:
        return len(self.passes)

    def __getitem__(self, step: int) -> Any:
        return to_tensors(self._reader.read(self.builder(), self.passes.schedule, step, np.int64))

    def __getstate__(self) -> dict[str, Any]:
        known = Placement(*self.placement.resolve(), None) if self.placement.is_known else self.placement
        return {**vars(self), "placement": known}  # A spawned worker is in no process group.


class _Sampler(DistributedSampler[int]):
    """Lightning shards a second time unless the sampler is of this class."""

    def __init__(self, steps: _Steps) -> None:
        self.dataset: _Steps = steps
        self.shuffle = self.drop_last = False

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        yield from self.dataset.passes.begin()

    def set_epoch(self, epoch: int) -> None:
        self.dataset.passes.go_to(check_int("epoch", epoch, 0))


def _unwrap(items: list[Any]) -> Any:
    return items[0]


class Loader(DataLoader[Any]):
    """What `dataloader` returns. A pass goes through all of the `Batches`, and the next one has new epochs."""

    dataset: _Steps
    sampler: _Sampler
    # Accelerate then neither shards it again nor wraps it, and saves its state.
    _is_accelerate_prepared = use_stateful_dataloader = True

    def __init__(self, steps: _Steps, device: torch.device | None, num_workers: int) -> None:
        super().__init__(
            steps,
            batch_size=1,
            sampler=_Sampler(steps),
            collate_fn=_unwrap,
            num_workers=num_workers,
            persistent_workers=num_workers > 0,
            generator=torch.Generator(),  # Or each pass would advance the global one.
        )
        self._device, self._workers_know = device, (None, None)
        # To resume, Trainer builds a plain DataLoader around this object, and would otherwise replay epoch 0.
        self.batch_sampler.set_epoch = self.sampler.set_epoch  # type: ignore[union-attr]

    def __iter__(self) -> Generator[Any]:  # type: ignore[override]
        """Nothing happens until the first batch is drawn, since Lightning sets the epoch after it calls this."""
        passes, builder = self.dataset.passes, self.dataset.builder()
        steps, schedule = passes.begin(), passes.schedule
        if self.num_workers:
            if self._workers_know != (builder, schedule):
                self._iterator, self._workers_know = None, (builder, schedule)  # type: ignore[assignment]
            built: Iterator[Any] = super().__iter__()
        else:
            built = map(to_tensors, builder.batches(map(schedule.span, steps), np.int64))
        coming = on_device(built, self._device)
        try:
            for handed, batch in enumerate(coming, passes.step + 1):
                passes.schedule, passes.step = schedule, handed
                yield batch
        finally:
            coming.close()

    def set_epoch(self, epoch: int) -> None:
        """Make pass number `epoch` the next. A state that was loaded within that pass keeps its place."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A small JSON object that counts the batches handed out. It is the same on every rank."""
        return self.dataset.passes.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a state saved in any framework, at any world size and batch size."""
        self.dataset.passes.seek(self.dataset.passes.checked_cursor(state))

    def num_targets(self) -> int:
        """`Batches.num_targets` for the batch that was handed out last."""
        passes = self.dataset.passes
        if not passes.has_moved:
            raise DataError("num_targets describes the last batch, and none has been drawn yet. Call it in the loop.")
        return self.dataset.builder().count_targets(passes.schedule.span(passes.step - 1))
