"""Trainer's evaluation loop, with filler left out and the loss weighed by its targets.

The loop takes a mean of batch means and keeps every row that it gathers. Its body changes from release to release, so
it is not rewritten here. The public attributes that it calls are replaced while it runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from agnostic_torch.loader import Loader
from agnostic_torch.tensors import IGNORED, map_tensors


class Evaluation:
    """One run of a Trainer's evaluation loop.

    Args:
        trainer: The Trainer.
        loader: This rank's loader.
        batch_size: The number of rows in each global batch.
        rank: This process's data-parallel rank.
        world_size: The number of data-parallel ranks.
    """

    def __init__(self, trainer: Any, loader: Loader, batch_size: int, rank: int, world_size: int) -> None:
        self._trainer = trainer
        self._loader = loader
        self._rank = rank
        self._rows_per_rank = batch_size // world_size
        # Tensor-parallel peers hold the same rows, so one process speaks for each rank.
        ranks = trainer.accelerator.gather(torch.tensor([rank], device=trainer.args.device)).tolist()
        self._num_processes = len(ranks)
        self._speakers = [ranks.index(one) for one in range(world_size)]
        self._num_rows = 0
        self._weighed_losses: list[torch.Tensor] = []  # For each step, its summed loss and its number of targets.
        self._loss_comes_next = False

    def run(self, loop: Callable[[], Any], loss_name: str) -> Any:
        """Run the loop, and correct its output.

        Args:
            loop: Trainer's `evaluation_loop`, with its arguments given.
            loss_name: The name of the loss among the metrics.
        """
        trainer = self._trainer
        stand_ins: dict[str, Any] = {
            "prediction_step": functools.partial(self._step, trainer.prediction_step),
            "compute_loss": functools.partial(self._mean_loss, trainer.compute_loss),
            "gather_function": self._gather,
        }
        if trainer.args.batch_eval_metrics and trainer.compute_metrics is not None:
            stand_ins["compute_metrics"] = functools.partial(self._batch_metrics, trainer.compute_metrics)
        with replaced(trainer, **stand_ins), replaced(trainer.args, average_tokens_across_devices=False):
            output = loop()
        trainer.gather_function = trainer.accelerator.gather_for_metrics  # As the loop itself leaves it.
        if self._weighed_losses:
            steps = trainer.accelerator.gather(torch.stack(self._weighed_losses))
            loss, num_targets = steps.cpu().double().sum(dim=0)
            output.metrics[loss_name] = (loss / num_targets).item()
        return type(output)(output.predictions, output.label_ids, output.metrics, num_samples=self._num_rows)

    def _step(self, prediction_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._num_rows += self._loader.num_real_rows()
        num_real = min(max(self._loader.num_real_rows() - self._rank * self._rows_per_rank, 0), self._rows_per_rank)
        num_kept = self._rows_per_rank
        if _is_regression(inputs):
            # This loss has no label that it ignores. A rank with only filler keeps a row, since the others wait for it.
            num_kept = max(num_real, 1)
            inputs = _resized(inputs, self._rows_per_rank, num_kept)
        num_targets = _count_targets(inputs)
        weight = num_real if num_targets is None or not num_real else num_targets

        loss, logits, labels = prediction_step(model, inputs, *args, **kwargs)

        if loss is not None:
            loss = loss.detach().float().mean() if weight else loss.new_zeros((), dtype=torch.float32)
            self._weighed_losses.append(torch.stack([loss * weight, loss.new_tensor(weight)]))
            self._loss_comes_next = True
        return loss, *_resized((logits, labels), num_kept, self._rows_per_rank)

    def _mean_loss(self, compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The mean over this rank's targets. What Trainer counts, and on which ranks, depends on its release."""
        given, num_targets = kwargs.get("num_items_in_batch"), _count_targets(inputs)
        if given is not None and num_targets is not None:
            per_device = max(num_targets, 1) / max(self._trainer.args.n_gpu, 1)  # DataParallel averages its devices.
            kwargs["num_items_in_batch"] = torch.full_like(torch.as_tensor(given), per_device, dtype=torch.float32)
        return compute_loss(model, inputs, *args, **kwargs)

    def _gather(self, values: Any) -> Any:
        """The real rows of all ranks, in order."""
        if self._loss_comes_next:  # The loop gathers the loss first, repeated to a batch size that is not ours.
            self._loss_comes_next = False
            values = values[:1].repeat(self._rows_per_rank)
        return map_tensors(self._gather_rows, values)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered: torch.Tensor = self._trainer.accelerator.gather(tensor)
        if tensor.ndim == 0 or len(tensor) not in (self._rows_per_rank, 2 * self._rows_per_rank):
            return gathered
        # A preference has two sides, and all the chosen ones stand above the rejected ones.
        by_rank = gathered.unflatten(0, (self._num_processes, -1, self._rows_per_rank))[self._speakers]
        by_side = by_rank.transpose(0, 1).flatten(1, 2)
        return by_side[:, : self._loader.num_real_rows()].flatten(0, 1)

    def _batch_metrics(self, compute_metrics: Callable[..., Any], found: Any, compute_result: bool) -> Any:
        """Trainer asks Accelerate whether a batch is the last, and hands over this rank's inputs, filler and all."""
        if found.inputs is not None:
            inputs = {name: self._gathered_input(value) for name, value in found.inputs.items()}
            found = type(found)(found.predictions, found.label_ids, inputs, found.losses)
        return compute_metrics(found, compute_result=self._loader.dataset.has_ended_pass())

    def _gathered_input(self, value: Any) -> Any:
        """The ends of packed documents stay as they are, since each rank has another number of them."""
        if not isinstance(value, torch.Tensor) or (value.ndim == 1 and value.dtype == torch.int32):
            return value
        return self._gather_rows(value.to(self._trainer.args.device))


def _count_targets(inputs: Any) -> int | None:
    """How many terms the batch's loss is a mean of. None if its fields don't say, and then each row is one."""
    if not isinstance(inputs, Mapping) or _is_regression(inputs):
        return None
    for name, ignored in (("shift_labels", IGNORED), ("labels", IGNORED), ("loss_weights", 0)):
        if isinstance(inputs.get(name), torch.Tensor):
            return int((inputs[name] != ignored).sum())
    return None


def _is_regression(inputs: Any) -> bool:
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    return isinstance(labels, torch.Tensor) and labels.is_floating_point()


def _resized(values: Any, num_rows: int, wanted: int) -> Any:
    """Cut each tensor of `num_rows` rows to the `wanted` number, or repeat its last row until it has as many."""
    if num_rows == wanted:
        return values
    rows = [min(row, num_rows - 1) for row in range(wanted)]
    return map_tensors(lambda one: one[rows] if one.shape[:1] == (num_rows,) else one, values)


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes for a while. Those that hid a method of the class are then removed."""
    before = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)
