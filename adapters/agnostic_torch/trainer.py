"""Hugging Face's Trainer, fed by `Batches`."""

import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from agnostic_data import Batches, DataError
from agnostic_data.adapting import batch_spec, for_evaluation
from agnostic_torch.loader import ENDLESS, Loader, dataloader
from agnostic_torch.model_check import check_trainer
from agnostic_torch.ranks import RankChoice
from agnostic_torch.tensors import IGNORED, map_tensors
from agnostic_torch.trl import TRLMixin, loss_package, replaced

# What the formats give any model. Another field is an extra, `token_type_ids`, or was added by a transform.
_MODEL_ARGUMENTS = {
    *("input_ids", "attention_mask", "position_ids", "labels", "shift_labels", "use_cache"),
    *("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}

# The global batch size of each loader that was made for an evaluation.
_evaluation_sizes: weakref.WeakKeyDictionary[Loader, int] = weakref.WeakKeyDictionary()


class TrainerMixin(TRLMixin):
    """Lets a Trainer take `Batches` as its data sets: ``class MyTrainer(TrainerMixin, transformers.Trainer)``.

    `batch_size` is then the global size of a micro-batch, and Trainer's own batch sizes and seed don't affect the data.
    Each checkpoint holds the position in the data, so a run may resume at another batch size. One that holds none is
    resumed by counting steps, so keep the data, `batch_size` and accumulation for that resume.
    Your own `compute_loss` gets the extras. The model gets only those that its `forward` names.

    It also works with TRL's `SFTTrainer`, `DPOTrainer` and `RewardTrainer`. Its methods override Trainer's own.

    Args:
        args: The trainer's arguments, with `Batches` as `train_dataset` or `eval_dataset`.
        kwargs: Those that are passed by name.

    >>> import tempfile, transformers, agnostic_data as ad
    >>> class MyTrainer(TrainerMixin, transformers.Trainer):
    ...     pass
    >>> config = transformers.LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    >>> batches = ad.Batches(ad.pack(ad.Corpus.from_tokens([[3, 4, 5]] * 8), 6), 2, format="transformers")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     args = transformers.TrainingArguments(folder, report_to=[])
    ...     trainer = MyTrainer(transformers.LlamaForCausalLM(config), args, train_dataset=batches)
    ...     len(trainer.get_train_dataloader())
    2
    """

    args: Any
    accelerator: Any
    train_dataset: Any
    eval_dataset: Any
    model: Any
    callback_handler: Any
    compute_loss_func: Any
    label_smoother: Any
    _withheld: frozenset[str] = frozenset()  # The fields that the model does not take.
    _withholding_hook: Any = None
    _evaluates_batches = False
    _checkpoint: str | None = None  # What `train` resumes from.
    _training_loader: Any = None  # The loader whose state is saved, while `train` runs.
    _target_weight: Any = None  # What each target of this update counts for, if Trainer would average the means.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trainer's own. The position in the data is saved with each checkpoint, and restored from it.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last one.
            args: Trainer's other arguments.
            kwargs: Those that are passed by name.
        """
        from transformers.trainer_utils import get_last_checkpoint

        from agnostic_torch.trainer_resuming import StreamPosition

        takes_last = resume_from_checkpoint is True
        self._checkpoint = get_last_checkpoint(self.args.output_dir) if takes_last else resume_from_checkpoint
        try:
            with replaced(self.args, ignore_data_skip=self.args.ignore_data_skip):
                return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        finally:
            self._checkpoint = self._training_loader = self._target_weight = None
            self.callback_handler.pop_callback(StreamPosition)

    def get_train_dataloader(self) -> Any:
        """This rank's loader for `train_dataset`."""
        from agnostic_torch.trainer_resuming import TrainingLoader

        loader = self._loader_for(self.train_dataset)
        if loader is None:
            return super().get_train_dataloader()  # type: ignore[misc]
        is_stock_model = type(self._inner_model()).forward.__module__.startswith("transformers")
        if loader.dataset.spec.preferences and is_stock_model and self._takes_models_loss():
            raise DataError(
                "Trainer's own loss would learn the rejected side of each preference too. Use TRL's DPOTrainer on "
                "ad.pad rows, override compute_loss, or read only the chosen side with ad.Pair."
            )
        return TrainingLoader(loader.dataset, loader.device, loader.num_workers)

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **kwargs: Any) -> Any:
        """Trainer's counts of epochs and updates, with the rest of the run planned from the loader's position.

        Args:
            args: Trainer's arguments.
            dataloader: The training loader.
            more: What else this release of Trainer passes.
            kwargs: What it passes by name.
        """
        from agnostic_torch.trainer_resuming import StreamPosition, TrainingLoader

        values = super().set_initial_training_values(args, dataloader, *more, **kwargs)  # type: ignore[misc]
        if not isinstance(dataloader, TrainingLoader):
            return values
        _check_end(args, dataloader)
        num_epochs, max_steps = dataloader.plan(args, self._checkpoint)
        self._training_loader, args.ignore_data_skip = dataloader, True
        self.callback_handler.pop_callback(StreamPosition)
        self.callback_handler.add_callback(StreamPosition)
        return num_epochs, *values[1:-1], max_steps

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        """Give transformers 5 the length of each epoch, which transformers 4 asks the loader for."""
        if (loader := self._training_loader) is not None and {"epoch", "steps_in_epoch"} <= kwargs.keys():
            loader.set_epoch(kwargs["epoch"])
            kwargs["steps_in_epoch"] = len(loader)
            kwargs["num_update_steps_per_epoch"] = math.ceil(len(loader) / self.args.gradient_accumulation_steps)
        return super()._run_epoch(*args, **kwargs)  # type: ignore[misc]

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """The micro-batches of one update, and the count of their targets.

        Args:
            epoch_iterator: The iterator of the training loader.
            num_batches: How many micro-batches to take.
            device: Where to put the count.
        """
        from agnostic_torch.trainer_resuming import StreamPosition

        # Ours corrects the epoch that the others see. Trainer moves it to the end if it restores callbacks.
        self.callback_handler.callbacks.sort(key=lambda callback: not isinstance(callback, StreamPosition))
        take = super().get_batch_samples  # type: ignore[misc]
        is_stock = take.__module__.startswith("transformers")  # Some of TRL's trainers rewrite the batches here.
        if not is_stock or not isinstance(self.train_dataset, Batches):
            return take(epoch_iterator, num_batches, device)
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if not batches or not isinstance(batches[0], Mapping):
            return take(iter(batches), num_batches, device)
        self._withhold_added(batches[0])
        if "labels" not in batches[0]:
            return take(iter(batches), num_batches, device)
        if self.compute_loss_func is not None:  # It gets only `labels`, which lack a row's last target.
            counted = [{"labels": batch["labels"]} for batch in batches]
        else:  # Each release of Trainer counts under one of these names.
            counted = [dict.fromkeys(("labels", "shift_labels"), _targets(batch)) for batch in batches]
        _, num_targets = take(iter(counted), num_batches, device)
        if num_targets is None:
            total = torch.stack([_count(batch) for batch in batches]).sum().to(device).float()
            if self.args.average_tokens_across_devices:
                total = self.accelerator.gather(total).mean()
            self._target_weight = len(batches) / total.clamp(min=1)
        return batches, num_targets

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's own, in which each target of an update counts the same, whichever micro-batch it is in.

        Args:
            model: The model to run.
            inputs: The micro-batch.
            args: Trainer's other arguments.
            kwargs: Those that it passes by name.
        """
        compute = functools.partial(super().compute_loss, model, inputs)
        if not isinstance(inputs, Mapping) or "labels" not in inputs:
            return compute(*args, **kwargs)
        options = {**dict(zip(("return_outputs", "num_items_in_batch"), args, strict=False)), **kwargs}
        share, total = None, options.get("num_items_in_batch")
        is_ours = isinstance(self.train_dataset, Batches) and self.model.training
        if is_ours and total is not None and self._takes_models_loss(below=TrainerMixin):
            # Some models divide by the count that they get, and others take a mean. Given their own count, all agree.
            count = _count(inputs) / max(self.args.n_gpu, 1)  # DataParallel averages its devices.
            total = torch.as_tensor(total, device=count.device)
            options["num_items_in_batch"] = torch.where(count > 0, count, 1).expand(total.shape)
            share = torch.where(count > 0, count / total.flatten()[0], 0)
        elif is_ours and self._target_weight is not None and self._takes_models_loss():
            share = _count(inputs) * self._target_weight
        if (smoother := self.label_smoother) is not None:
            smoother = functools.partial(_smoothed, smoother, dict(inputs), options.get("num_items_in_batch"))
        with replaced(self, label_smoother=smoother):
            result = compute(**options)
        if share is None:
            return result
        loss = result[0] if options.get("return_outputs") else result
        share = share.to(loss.device)
        loss = torch.where(share > 0, loss, 0) * share  # The mean of no targets is NaN.
        return (loss, result[1]) if options.get("return_outputs") else loss

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """This rank's loader for `eval_dataset`.

        Args:
            eval_dataset: A data set, or the name of one in the Trainer's `eval_dataset`. None takes the Trainer's own.
        """
        given = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        loader = self._evaluation_loader(self.eval_dataset if given is None else given)
        return loader or super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """This rank's loader for `test_dataset`.

        Args:
            test_dataset: The data set to predict on.
        """
        return self._evaluation_loader(test_dataset) or super().get_test_dataloader(test_dataset)  # type: ignore[misc]

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Trainer's own loop, with no filler in the predictions, and the loss as a mean over targets.

        Args:
            dataloader: The loader to go through.
            description: What the log calls this loop.
            prediction_loss_only: Whether to keep no predictions. None takes the Trainer's setting.
            ignore_keys: The model's outputs that are not predictions.
            metric_key_prefix: What the name of each metric starts with.
        """
        options = prediction_loss_only, ignore_keys, metric_key_prefix
        loop = functools.partial(super().evaluation_loop, dataloader, description, *options)  # type: ignore[misc]
        if dataloader not in _evaluation_sizes:
            return loop()
        evaluation = Evaluation(self, dataloader, _evaluation_sizes[dataloader], *self._rank_choice().resolve())
        with replaced(self, _evaluates_batches=True):
            return evaluation.run(loop, f"{metric_key_prefix}_loss")

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's own step. `generate` refuses keys that it doesn't know, so it gets no extras or document numbers.

        Args:
            model: The model to evaluate.
            inputs: The batch.
            args: Trainer's other arguments.
            kwargs: Those that it passes by name.
        """
        if self._evaluates_batches and isinstance(inputs, Mapping):
            self._withhold_added(inputs)
            if getattr(self.args, "predict_with_generate", False):
                inputs = _without(self._unnamed(inputs.keys() - _MODEL_ARGUMENTS), model, (), dict(inputs))[1]
        return super().prediction_step(model, inputs, *args, **kwargs)  # type: ignore[misc]

    def _takes_models_loss(self, below: type | None = None) -> bool:
        """Whether the loss is the one that Trainer takes from the model, or its label smoother's."""
        return loss_package(self, below) == "transformers" and self.compute_loss_func is None

    def _inner_model(self) -> Any:
        """The model inside any wrappers, whose own `forward` takes every argument and hands it on."""
        model = self.accelerator.unwrap_model(self.model)
        model = getattr(model, "_orig_mod", model)  # Under torch.compile.
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _unnamed(self, names: Iterable[str]) -> frozenset[str]:
        model = self._inner_model()  # TRL may have put a function that names nothing in the place of its `forward`.
        forwards = model.forward, type(model).forward
        return frozenset(names).difference(*(inspect.signature(forward).parameters for forward in forwards))

    def _withhold(self, names: Iterable[str]) -> None:
        """Take fields out as the model is called. A hook works with any `compute_loss`, which still sees them."""
        self._withheld = self._unnamed({*self._withheld, *names})
        if self._withholding_hook is not None:
            self._withholding_hook.remove()
        if self._withheld:
            hook = functools.partial(_without, self._withheld)
            self._withholding_hook = self.model.register_forward_pre_hook(hook, with_kwargs=True)

    def _withhold_added(self, batch: Mapping[str, Any]) -> None:
        """A transform's fields may be meant for the model's ``**kwargs``, so only a model without them is spared."""
        if added := batch.keys() - _MODEL_ARGUMENTS - self._withheld:
            parameters = inspect.signature(self._inner_model().forward).parameters
            if any(one.kind == one.VAR_KEYWORD for one in parameters.values()):
                # A model that lists its inputs lists these if it has a use for them. A mere wrapper lists none.
                added &= {"token_type_ids"} if "input_ids" in parameters else set()
            if added - set(parameters):
                self._withhold(added)

    def _evaluation_loader(self, batches: Any) -> Any:
        """A loader that takes each row once and in order. None for any other kind of data set."""
        if not isinstance(batches, Batches):
            return None
        ordered = for_evaluation(batches)
        loader = self._loader_for(ordered)
        (_evaluation_sizes[loader],) = batch_spec(ordered).batch_sizes
        return loader

    def _loader_for(self, batches: Any) -> Any:
        """None for any other kind of data set, which Trainer then loads in its own way."""
        if not isinstance(batches, Batches):
            return None
        spec = batch_spec(batches)
        if spec.accumulate is not None:
            raise DataError(
                "Trainer accumulates by itself. Leave accumulate= out, and set gradient_accumulation_steps."
            )
        if loss_package(self) == "transformers" and not spec.model_arguments:
            raise DataError('Trainer hands every field to the model. Pass format="transformers" to Batches.')
        self._withhold([*spec.extras, *(f"shift_{name}" for name in spec.extras if name != "labels")])
        has_own_loss = loss_package(self) not in ("transformers", "trl")
        if "loss_weights" in spec.extras and "loss_weights" in self._withheld and not has_own_loss:
            raise DataError(
                "The batches have loss_weights, which neither the trainer's loss nor the model takes. "
                "Override compute_loss to apply them."
            )
        check_trainer(self, batches)
        rank, world_size, group = self._rank_choice()
        workers = self.args.dataloader_num_workers
        return dataloader(batches, rank=rank, world_size=world_size, group=group, num_workers=workers)

    def _rank_choice(self) -> RankChoice:
        mesh = getattr(self.accelerator, "torch_device_mesh", None)
        if mesh is not None and not any(name.startswith("dp") for name in mesh.mesh_dim_names):
            # No dimension is data-parallel, so every process needs all the rows.
            return RankChoice(rank=0, world_size=1, group=None)
        return RankChoice(rank=None, world_size=None, group=mesh)


def _check_end(args: Any, loader: Loader) -> None:
    """Refuse a run whose number of updates is unknown, or is counted twice."""
    spec = loader.dataset.spec
    if args.max_steps > 0:
        return
    if len(loader) == ENDLESS:
        cause = "A stream's length is unknown" if spec.unknown_length else "These batches have no end"
        raise DataError(f"{cause}, so Trainer can't count in epochs. Set max_steps in its arguments.")
    if spec.epochs and spec.epochs > 1 and args.num_train_epochs > 1:
        raise DataError(
            f"Batches has epochs={spec.epochs}, and Trainer would go through them num_train_epochs="
            f"{args.num_train_epochs:g} times. Leave epochs= out of Batches, or set num_train_epochs=1."
        )


def _targets(batch: Mapping[str, Any]) -> torch.Tensor:
    """The labels that are learned. A row's last target is only in `shift_labels`."""
    targets: torch.Tensor = batch.get("shift_labels", batch["labels"])
    return targets


def _count(batch: Mapping[str, Any]) -> torch.Tensor:
    return (_targets(batch) != IGNORED).sum()


def _smoothed(smoother: Any, batch: Mapping[str, Any], total: Any, outputs: Any, labels: Any, **options: Any) -> Any:
    """Trainer's label smoother, on all of the batch's targets, as their share of the update's `total`."""
    if "shift_labels" in batch:
        labels, options["shift_labels"] = batch["shift_labels"], False
    loss = smoother(outputs, labels, **options)
    if total is None or "num_items_in_batch" in options:
        return loss
    # transformers 4.57 doesn't tell the smoother the total, and yet adds the micro-batches' losses up.
    count = ((labels[..., 1:] if options.get("shift_labels") else labels) != IGNORED).sum()
    return torch.where(count > 0, loss, 0) * count / torch.as_tensor(total, device=loss.device).clamp(min=1)


def _without(names: frozenset[str], model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a call to the model, less some of those that are passed by name."""
    return args, {name: value for name, value in kwargs.items() if name not in names}


class Evaluation:
    """One run of a Trainer's evaluation loop, with filler left out and the loss weighed by its targets.

    The loop takes a mean of batch means and keeps every row that it gathers. Its body changes from release to release,
    so it is not rewritten here. The public attributes that it calls are replaced while it runs.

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
