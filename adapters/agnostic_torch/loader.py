"""The DataLoader.

Each item of its data set is a whole batch, and the loader takes one item at a time. This is the one arrangement that
both Trainer and Lightning can resume.
"""

import contextlib
import functools
import itertools
import multiprocessing
import operator
import os
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from agnostic_data import Batches
from agnostic_data.adapting import Run, batch_spec, check_int, note_of, with_note
from agnostic_torch import accelerate, lightning
from agnostic_torch.ranks import RankChoice
from agnostic_torch.tensors import checked_device, on_device, to_tensors

ENDLESS = 2**31 - 1  # The length of an endless loader, and a stream's. With none, Lightning skips a batch at a resume.
_OVERFIT_EPOCH = "overfit_epoch"  # In a state, the epoch that Lightning was in while the first pass was repeated.
_METHODS = ("state_dict", "load_state_dict", "set_epoch", "num_targets", "num_real_rows")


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

    Args:
        batches: The global batches.
        device: Where to put the tensors. On CUDA, they are pinned and copied ahead on a side stream.
        rank: This process's data-parallel rank. By default Lightning's, or else torch.distributed's, read when
            iteration starts.
        world_size: The number of data-parallel ranks. Pass it with `rank`.
        group: A process group or a `DeviceMesh` to take the data-parallel rank from. Of a mesh's several dimensions,
            those count whose names start with dp, data, ddp, fsdp, batch or replica.
        num_workers: How many processes build batches. They help only when a transform or the disk is slow.

    >>> import agnostic_data as ad
    >>> rows = ad.blocks(ad.Corpus.from_tokens([[1, 2, 3]]), 2)
    >>> list(dataloader(ad.Batches(rows, 1, format="xy")))
    [(tensor([[1, 2]]), tensor([[2, 3]]))]
    """
    steps = _Steps(batches, RankChoice(rank, world_size, group))
    return Loader(steps, checked_device(device), check_int("num_workers", num_workers, 0))


class _StreamStep(NamedTuple):
    """A step that may lie past the end of its pass. The worker that gets it finds out, and then hands it back."""

    step: int
    pass_number: int


class _Steps(Dataset[Any]):
    """Item i is this rank's share of step i. Steps are counted across passes, so a worker needs to know no epoch."""

    def __init__(self, batches: Batches, rank_choice: RankChoice, filler: bool = True) -> None:
        self.run = Run(batches, id_dtype=np.int64, filler=filler)
        self.spec = batch_spec(batches)
        self._batches = batches
        self._given_choice = self._rank_choice = rank_choice
        if rank_choice.is_known and not rank_choice.may_be_lightnings:
            self.follow_rank()  # A batch size that the ranks don't divide is then refused at once.

    def follow_lightning(self) -> None:
        """Take the data-parallel rank of the Trainer or Fabric that is calling, unless the user gave one."""
        if self._given_choice.may_be_lightnings and (found := lightning.rank_of_caller()):
            self._rank_choice = RankChoice(*found, None)

    def begin(self) -> None:
        """Settle the rank for a pass, and compare with the other ranks."""
        self.follow_lightning()
        if self._rank_choice.may_be_lightnings:
            lightning.check_no_tensor_parallel_peers()
        self.follow_rank()
        self._given_choice.check_others(self._batches, self.run)

    def without_filler(self) -> "_Steps":
        """The same steps from the start, with only their real rows."""
        return _Steps(self._batches, self._given_choice, filler=False)

    def follow_rank(self) -> None:
        """Make the run build the rows of the rank that this process has now."""
        rank, self.world_size = self._rank_choice.resolve()
        self.run.set_shard(rank, self.world_size)

    def rows_per_rank(self) -> int:
        """The most rows that one rank gets in a micro-batch."""
        return max(self.spec.row_counts) // (self.spec.accumulate or 1) // self._rank_choice.resolve()[1]

    def __len__(self) -> int:
        length = self.run.pass_length
        return ENDLESS if length is None else length

    def has_ended_pass(self) -> bool:
        """Whether the batch that was handed out last is the last of its pass. A stream may wait for an era to tell."""
        try:
            return self.run.pass_of(self.run.next_step) != self.run.pass_of(self.run.next_step - 1)
        except Exception:  # The next era can't be built. The step that needs it will try again, and raise.
            return False

    def __getitem__(self, step: int | _StreamStep) -> Any:
        if isinstance(step, _StreamStep):
            return self[step.step] if self.run.pass_of(step.step) == step.pass_number else step
        self.follow_rank()
        return to_tensors(self.run.batch_at(step))

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group, so it is given the rank as a number."""
        state = dict(vars(self))
        if self._rank_choice.is_known:
            rank, world_size = self._rank_choice.resolve()
            state["_rank_choice"] = RankChoice(rank, world_size, None)
            if not self._given_choice.is_default:
                state["_given_choice"] = state["_rank_choice"]  # A process group can't be pickled.
        return state


class _Sampler(DistributedSampler[Any]):
    """Lightning shards a second time unless the sampler is of this class."""

    def __init__(self, steps: _Steps, repeats: bool) -> None:
        self.dataset: _Steps = steps
        self.repeats = repeats  # Whether every pass is the first one again.
        self.chosen: int | None = None  # The epoch that was set last, if one was since a state was loaded.
        self.loaded_in: int | None = None  # The epoch in which that state was saved, where its position can't tell.
        self.shuffle = self.drop_last = False
        self.follows_set_epoch = True
        self.epoch = 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int | _StreamStep]:
        run = self.dataset.run
        steps: Iterable[int | _StreamStep] = run.begin_pass()
        if self.dataset.spec.unknown_length:
            # DataLoader draws steps ahead of time, so looking for the end here would wait, or fail, too early.
            steps = map(_StreamStep, itertools.count(run.next_step), itertools.repeat(run.pass_of(run.next_step)))
        yield from steps

    def set_epoch(self, epoch: int) -> None:
        if not self.follows_set_epoch:
            return
        trainer = lightning.trainer_of(self)
        resumes = trainer is not None and trainer.fit_loop.restarting
        if resumes:
            lightning.load_pending_state(trainer)
        self.choose(epoch)
        if resumes and not self.repeats and self.dataset.run.pass_length is not None:
            lightning.count_batches_anew(trainer, len(self) - operator.length_hint(self.dataset.run.begin_pass()))

    def choose(self, epoch: int) -> None:
        self.epoch = self.chosen = check_int("epoch", epoch, 0)
        if self.chosen != self.loaded_in:
            self.loaded_in = None
            if not self.repeats:
                self.dataset.run.set_pass(self.chosen)

    def begin(self) -> bool:
        """Whether the pass has steps left. A stream's state may have been saved after the last, with no way to tell."""
        run = self.dataset.run
        resumes = self.loaded_in is not None and self.loaded_in == self.chosen
        self.loaded_in = None
        if self.repeats and not resumes:
            run.seek(0)
        self.dataset.begin()
        return self.repeats or not resumes or run.pass_of(run.next_step) == self.chosen

    def load(self, state: Mapping[str, Any]) -> None:
        self.dataset.run.set_state(state, any_pass=True)
        spec, self.chosen, self.loaded_in = self.dataset.spec, None, None
        if self.repeats:
            self.loaded_in = note_of(state, _OVERFIT_EPOCH)
        elif spec.unknown_length and spec.epochs:
            self.loaded_in = state["epoch"] // spec.epochs


# torch's iterators end their workers when they are freed. So a fork's child holds on to those of its parent.
_with_workers: weakref.WeakSet[Any] = weakref.WeakSet()
_of_the_parent: set[Any] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _of_the_parent.update(_with_workers))


def _unwrap(items: list[Any]) -> Any:
    return items[0]


class Loader(DataLoader[Any]):
    """A `DataLoader` over `Batches`. Call `dataloader` to get one; don't construct this class.

    Each time that you iterate over it, it makes one pass: it goes through all of the `Batches`, with new epochs.

    >>> import agnostic_data as ad
    >>> batches = ad.Batches(ad.pad(ad.Corpus.from_tokens([[1], [2], [3]]), 2), 2, shuffle=False)
    >>> loader, resumed = dataloader(batches), dataloader(batches)
    >>> first = next(iter(loader))
    >>> resumed.load_state_dict(loader.state_dict())
    >>> [(batch["input_ids"].tolist(), resumed.num_real_rows()) for batch in resumed]
    [([[3, 0], [0, 0]], 1)]
    """

    dataset: _Steps
    sampler: _Sampler
    # These two tell Accelerate not to shard or wrap the loader, and to save its state.
    _is_accelerate_prepared = accelerate.PreparedFlag()
    use_stateful_dataloader = True

    def __init__(self, dataset: _Steps, device: torch.device | None, num_workers: int = 0, **rebuilt: Any) -> None:
        # Lightning rebuilds a loader by calling this with its attributes. It adds a sequential sampler to overfit,
        # and a batch sampler to predict. We use neither, but they tell us what it wants.
        overfits = isinstance(rebuilt.get("sampler"), SequentialSampler)
        predicts = rebuilt.get("batch_sampler") is not None
        steps = dataset.without_filler() if predicts else dataset
        super().__init__(
            steps,
            batch_size=1,
            sampler=_Sampler(steps, repeats=overfits or predicts),
            collate_fn=_unwrap,
            num_workers=num_workers,
            persistent_workers=num_workers > 0,
            generator=torch.Generator(),  # Without its own, each pass would advance the global generator.
        )
        self.device = device
        self._predicts = predicts
        self._key_of_workers: object = None
        # To resume, Trainer builds a plain DataLoader around this object, and would otherwise replay epoch 0.
        self.batch_sampler.set_epoch = self.sampler.set_epoch  # type: ignore[union-attr]

    @property
    def worker_init_fn(self) -> Any:
        """As in DataLoader. Trainer and Fabric read this of each loader that they set up, so here we learn of them."""
        self.dataset.follow_lightning()
        if lightning.caller_with("setup_dataloaders"):
            # Fabric's wrapper sets the epoch to its own count of loops, which knows nothing of a loaded state.
            self.sampler.follows_set_epoch = False
            # It copies a loader's attributes, but not its methods.
            vars(self).update({name: getattr(self, name) for name in _METHODS})
        return vars(self)["worker_init_fn"]

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        vars(self)["worker_init_fn"] = function

    def __iter__(self) -> Generator[Any]:  # type: ignore[override]
        """Nothing happens until the first batch is drawn, since Lightning sets the epoch after it calls this."""
        if not self.sampler.begin():
            return
        one_pass = self.dataset.run.take_pass(functools.partial(self._delivered, os.getpid()))
        with contextlib.closing(accelerate.reported(self, lightning.reported(self, one_pass))) as batches:
            yield from (batch for batch in batches if batch is not None) if self._predicts else batches

    def _delivered(self, began_in: int, numpy_batches: Iterator[Any]) -> Generator[Any]:
        """A fork's child builds the rest of a pass itself, since the workers serve the process that began it."""
        may_have_children = not multiprocessing.current_process().daemon
        has_workers = self.num_workers and began_in == os.getpid() and may_have_children
        tensors = self._from_workers() if has_workers else map(to_tensors, numpy_batches)
        return on_device(tensors, self.device)

    def _from_workers(self) -> Iterator[Any]:
        """The pass's batches. Workers last from pass to pass, unless their copies of the run are out of date."""
        key = self.dataset.run.worker_key, os.getpid()
        if key != self._key_of_workers:
            self._iterator = None  # DataLoader then starts new workers.
            self._key_of_workers = key
        iterator = super().__iter__()
        _with_workers.add(iterator)
        return itertools.takewhile(lambda batch: not isinstance(batch, _StreamStep), iterator)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. A state that was loaded within that pass keeps its position.

        Args:
            epoch: The number of the pass, from 0.
        """
        self.sampler.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A small JSON object that counts the batches handed out. It is the same on every rank."""
        state = self.dataset.run.get_state()
        return with_note(state, _OVERFIT_EPOCH, self.sampler.chosen) if self.sampler.repeats else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved state.

        Args:
            state: A state saved in any framework, at any world size and batch size.
        """
        self.sampler.load(state)

    def num_targets(self) -> int:
        """The divisor of the loss for the batch that was handed out last. See `Batches.num_targets`."""
        return self.dataset.run.num_targets()

    def num_real_rows(self) -> int:
        """How many rows are not filler in the batch that was handed out last, on all ranks together.

        Filler comes last, once the ranks' rows are joined in order.
        """
        return self.dataset.run.num_real_rows()
