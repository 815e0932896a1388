"""Hugging Face's Trainer, fed by `Batches`."""

import functools
import inspect
import itertools
import weakref
from typing import Any

from agnostic_data import Batches, DataError
from agnostic_data.adapting import batch_spec, for_evaluation
from agnostic_torch.evaluation import Evaluation
from agnostic_torch.loader import Loader, dataloader
from agnostic_torch.ranks import RankChoice
from agnostic_torch.trl import TRLMixin

# The global batch size of each loader that was made for an evaluation.
_evaluation_sizes: weakref.WeakKeyDictionary[Loader, int] = weakref.WeakKeyDictionary()


class TrainerMixin(TRLMixin):
    """Lets a Trainer take `Batches` as its data sets: ``class MyTrainer(TrainerMixin, transformers.Trainer)``.

    `batch_size` is then the global size of a micro-batch, and Trainer's own batch sizes and seed don't affect the data.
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
    _withheld: frozenset[str] = frozenset()  # The extras that the model does not take.
    _withholding_hook: Any = None
    _ignores_saved_position = False  # The user's `ignore_data_skip`, while `train` has its own in that place.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's own. A position in a stream is saved with each checkpoint, and restored from it.

        Args:
            args: Trainer's arguments.
            kwargs: Those that are passed by name.
        """
        if not _reads_stream(self.train_dataset):
            return super().train(*args, **kwargs)  # type: ignore[misc]
        from agnostic_torch.trainer_streams import resuming_by_state

        self._ignores_saved_position = self.args.ignore_data_skip
        with resuming_by_state(self):
            return super().train(*args, **kwargs)  # type: ignore[misc]

    def get_train_dataloader(self) -> Any:
        """This rank's loader for `train_dataset`."""
        if _reads_stream(self.train_dataset):
            from agnostic_torch.trainer_streams import EndlessLoader

            one_pass = self._loader_for(self.train_dataset)
            loader = EndlessLoader(one_pass.dataset, one_pass.device, one_pass.num_workers)
            loader.starts_again = self._ignores_saved_position
            return loader
        if isinstance(self.train_dataset, Batches):
            spec = batch_spec(self.train_dataset)
            has_ramp = len(spec.batch_sizes) > 1
            takes_one_pass = self.args.num_train_epochs <= 1 and self.args.max_steps < 0
            if has_ramp and spec.epochs is not None and not takes_one_pass:
                raise DataError(
                    "Trainer takes every epoch to have as many steps as the first, which a ramp of batch sizes breaks. "
                    "Pass epochs=None to Batches, and max_steps to Trainer."
                )
        return self._loader_for(self.train_dataset) or super().get_train_dataloader()  # type: ignore[misc]

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """The micro-batches of one update, and Trainer's count of their targets.

        A row's last target is only in `shift_labels`, which transformers 4 does not count.

        Args:
            epoch_iterator: The iterator of the training loader.
            num_batches: How many micro-batches to take.
            device: Where to put the count.
        """
        take = super().get_batch_samples  # type: ignore[misc]
        is_stock = take.__module__.startswith("transformers")  # Some of TRL's trainers rewrite the batches here.
        if not is_stock or not isinstance(self.train_dataset, Batches):
            return take(epoch_iterator, num_batches, device)
        batches = list(itertools.islice(epoch_iterator, num_batches))
        _, num_targets = take(map(_with_shifted_labels, batches), num_batches, device)
        return batches, num_targets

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
        return evaluation.run(loop, f"{metric_key_prefix}_loss")

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's own step. `generate` refuses keys that it doesn't know, so it gets no extras or document numbers.

        Args:
            model: The model to evaluate.
            inputs: The batch.
            args: Trainer's other arguments.
            kwargs: Those that it passes by name.
        """
        if getattr(self.args, "predict_with_generate", False):
            unknown = {"document"} - set(inspect.signature(self.model.forward).parameters)
            _, inputs = _without(self._withheld | unknown, model, (), inputs)
        return super().prediction_step(model, inputs, *args, **kwargs)  # type: ignore[misc]

    def _withhold(self, extras: tuple[str, ...]) -> None:
        """Take the extras out as the model is called. A hook works with any `compute_loss`, which still sees them."""
        self._withheld |= set(extras) - set(inspect.signature(self.model.forward).parameters)
        if self._withholding_hook is not None:
            self._withholding_hook.remove()
        hook = functools.partial(_without, self._withheld)
        self._withholding_hook = self.model.register_forward_pre_hook(hook, with_kwargs=True)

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
        has_stock_loss = type(self).compute_loss.__module__.startswith("transformers")
        if has_stock_loss and not spec.model_arguments:
            raise DataError('Trainer hands every field to the model. Pass format="transformers" to Batches.')
        if spec.extras:
            self._withhold(spec.extras)
        has_own_loss = not type(self).compute_loss.__module__.startswith(("transformers.", "trl."))
        if "loss_weights" in spec.extras and "loss_weights" in self._withheld and not has_own_loss:
            raise DataError(
                "The batches have loss_weights, which neither the trainer's loss nor the model takes. "
                "Override compute_loss to apply them."
            )
        rank, world_size, group = self._rank_choice()
        workers = self.args.dataloader_num_workers
        return dataloader(batches, rank=rank, world_size=world_size, group=group, num_workers=workers)

    def _rank_choice(self) -> RankChoice:
        mesh = getattr(self.accelerator, "torch_device_mesh", None)
        if mesh is not None and not any(name.startswith("dp") for name in mesh.mesh_dim_names):
            # No dimension is data-parallel, so every process needs all the rows.
            return RankChoice(rank=0, world_size=1, group=None)
        return RankChoice(rank=None, world_size=None, group=mesh)


def _reads_stream(data_set: Any) -> bool:
    return isinstance(data_set, Batches) and batch_spec(data_set).streamed


def _with_shifted_labels(batch: Any) -> Any:
    """The batch with its `shift_labels`, if it has any, in the place of its labels."""
    has_shifted = isinstance(batch, dict) and "shift_labels" in batch
    return {**batch, "labels": batch["shift_labels"]} if has_shifted else batch


def _without(names: frozenset[str], model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a call to the model, less some of those that are passed by name."""
    return args, {name: value for name, value in kwargs.items() if name not in names}
