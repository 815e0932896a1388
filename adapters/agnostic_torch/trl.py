"""What TRL's SFT, DPO and reward trainers need, beyond what Trainer does, to take `Batches`.

It relies on the private methods through which they pass a data set: `_prepare_dataset` and `_precompute_ref_logps`.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from agnostic_data import Batches, DataError
from agnostic_data.adapting import batch_spec
from agnostic_torch.tensors import IGNORED

_TRAINERS = ("SFTTrainer", "DPOTrainer", "RewardTrainer")
_USUAL_MAX_LENGTH = 1024
_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")
_COLUMNS = {"DPOTrainer": _REFERENCE, "RewardTrainer": ("margin",)}  # Those that each trainer's loss reads.

# The options by which TRL prepares data: the values that ask for nothing, and what does the same job for Batches.
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "max_length": ((_USUAL_MAX_LENGTH,), "Give the length to ad.pack or ad.pad"),
    "truncation_mode": (("keep_start",), 'Pass cut="start" to ad.pack or ad.pad'),
    "packing": ((False,), "Lay the rows out with ad.pack"),
    "eval_packing": ((), "Choose ad.pack or ad.pad for the evaluation's rows"),
    "packing_strategy": (("bfd",), "Choose ad.pack or ad.blocks"),
    "padding_free": ((False,), 'Pass width="longest" to Batches for less padding'),
    "pad_to_multiple_of": (("auto", 128), "Give Batches a list of widths as width="),  # TRL turns "auto" into 128.
    "shuffle_dataset": ((False,), "Batches shuffles by itself"),
    "assistant_only_loss": ((False,), "ad.Chat learns only the assistant's turns by default"),
    "completion_only_loss": ((), "The schema decides what is learned: ad.Pair the response, and ad.Text everything"),
    "dataset_text_field": (("text",), "Name the field in ad.Text"),
    "chat_template_path": ((), "Give the template to the schema as template="),
    "eos_token": ((), "Give ad.tokenize a tokenizer with that EOS"),
    "formatting_func": ((), "Pass the function to ad.tokenize as map="),
    "data_collator": ((), "Change the batches with transform="),
}


class TRLMixin:
    """The part of `TrainerMixin` that builds one of TRL's trainers. Any other trainer is built as usual."""

    args: Any
    train_dataset: Any
    compute_loss: Callable[..., Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bases = (base.__name__ for base in type(self).__mro__ if base.__module__.startswith("trl."))
        kind = next((name for name in bases if name in _TRAINERS), None)
        if kind is None:
            super().__init__(*args, **kwargs)
            return

        names = list(inspect.signature(super().__init__).parameters)[: len(args)]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        train, evaluation = given.get("train_dataset"), given.get("eval_dataset")
        data_sets = [train, *(evaluation.values() if isinstance(evaluation, Mapping) else [evaluation])]
        ours = [batches for batches in data_sets if isinstance(batches, Batches)]
        changes = {}
        for batches in ours:
            _check(batches, kind, given.get("args"))
        if isinstance(train, Batches):
            changes["train_dataset"] = _stand_in(has_prompt=given.get("formatting_func") is None)
        if ours and all(data is None or isinstance(data, Batches) for data in data_sets):
            _refuse_idle_options(given, ours)  # With another kind of data set, they are for that one.
            if getattr(given.get("args"), "dataset_kwargs", None):  # They make TRL look for a data set's columns.
                changes["args"] = copy.copy(given["args"])
                changes["args"].dataset_kwargs = None
        stand_in = changes.get("train_dataset")
        self._let_batches_through("_prepare_dataset", kind, stand_in, is_needed=bool(ours))
        stored = [kind == "DPOTrainer" and _has_reference(data) for data in data_sets if data is not None]
        self._let_batches_through("_precompute_ref_logps", kind, stand_in, is_needed=any(stored))
        config = changes.get("args", given.get("args"))
        needs_no_reference = any(stored) and all(stored) and config is not None

        args = (*(changes.pop(name, value) for name, value in zip(names, args, strict=False)), *args[len(names) :])
        # With this option, TRL loads no reference model.
        with replaced(config, precompute_ref_log_probs=True) if needs_no_reference else contextlib.nullcontext():
            super().__init__(*args, **{**kwargs, **changes})
        if needs_no_reference:  # Or `evaluate` would take no data once the model is trained. PairLoss sets it anew.
            self.precompute_ref_logps = False
        if isinstance(train, Batches):
            self.train_dataset = train
        if kind != "SFTTrainer" and (ours or loss_package(self) == "trl"):
            # This wraps a subclass's own loss too, so that it gets the inputs that TRL would give it.
            self.compute_loss = PairLoss(self, is_reward=kind == "RewardTrainer")

    def _let_batches_through(self, method: str, kind: str, stand_in: Any, is_needed: bool) -> None:
        """Keep a method of TRL's from preparing `Batches`, both while it is built and when `evaluate` is given some."""
        try:
            prepare = getattr(self, method)
        except AttributeError:
            if not is_needed:
                return
            raise DataError(
                f"In this version of TRL, {kind} has no {method}, which TrainerMixin needs. "
                "Install trl==1.20.0, or give the trainer rows.to_dataset()."
            ) from None

        def prepare_unless_ours(dataset: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(dataset, Batches):
                _check(dataset, kind, getattr(self, "args", None))
            elif dataset is not stand_in:
                return prepare(dataset, *args, **kwargs)
            return dataset

        setattr(self, method, prepare_unless_ours)


def loss_package(trainer: Any, below: type | None = None) -> str:
    """The package that defines the trainer's `compute_loss`, leaving out our mixin and any class before `below`."""
    bases = type(trainer).__mro__
    owners = (base for base in bases[bases.index(below) if below else 0 :] if "compute_loss" in vars(base))
    packages = (base.__module__.partition(".")[0] for base in owners)
    return next(package for package in packages if package != "agnostic_torch")


def _stand_in(has_prompt: bool) -> Any:
    """TRL insists on a `Dataset` while it is built, and looks at its first row. Nothing is trained on this one."""
    import datasets

    # Without these two columns, SFTTrainer would score the prompts of an evaluation set that it prepares itself.
    # It refuses them beside a formatting_func.
    texts = {"prompt": [""], "completion": [""]} if has_prompt else {}
    return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]], **texts})


def _check(batches: Batches, kind: str, config: Any) -> None:
    """Refuse batches that this trainer can't learn from."""
    keys = _keys_of(batches)
    if kind == "SFTTrainer":
        if batch_spec(batches).preferences:
            raise DataError("SFTTrainer can't learn preferences. Use DPOTrainer, or read one side with ad.Pair.")
        if not {"input_ids", "labels"} <= keys:
            raise DataError('SFTTrainer needs input_ids and labels. Pass format="transformers" to Batches.')
    elif not {"chosen_labels", "chosen_attention_mask"} <= keys:
        has_sides = "chosen_input_ids" in keys
        layout = "" if has_sides else "Read the records with ad.Preference, and lay them out with ad.pad. "
        raise DataError(
            f'{kind} needs a chosen and a rejected side in each row. {layout}Pass format="transformers" to Batches.'
        )
    spec, wanted = batch_spec(batches), _COLUMNS.get(kind, ())
    found = [name for name in wanted if name in spec.columns or f"chosen_{name}" in keys]
    if lacking := [name for name in wanted if found and name not in found]:
        raise DataError(
            f"The corpus has the column {found[0]}, and {kind} needs {lacking[0]} with it. Add that to columns= in "
            "ad.tokenize, or with corpus.with_column."
        )
    if unread := [name for name in found if name not in spec.extras and f"chosen_{name}" not in keys]:
        raise DataError(
            f"The corpus has {' and '.join(unread)}, which {kind}'s loss reads, but the batches don't. Pass "
            f"extras={[*spec.extras, *unread]} to Batches."
        )
    if getattr(config, "precompute_ref_log_probs", False) and not found:
        raise DataError(
            "precompute_ref_log_probs adds columns to a data set, and can't add them to Batches. Leave it out: the "
            "reference model then scores each batch, and the loss is the same."
        )
    if getattr(config, "sync_ref_model", False) and found:
        raise DataError(
            "sync_ref_model changes the reference model, and these batches have its log-probabilities stored. "
            "Leave sync_ref_model out, or use a corpus without those columns."
        )


def _has_reference(data: Any) -> bool:
    """Whether these are `Batches` that hold the reference model's log-probabilities."""
    return isinstance(data, Batches) and set(_REFERENCE) <= set(batch_spec(data).extras)


def _keys_of(batches: Batches) -> set[str]:
    """The keys of a batch. A stream's are told from its spec, since a resumed run must not tokenize its first era."""
    spec = batch_spec(batches)
    if not spec.streamed:
        first = batches[0]
        return set(first) if isinstance(first, Mapping) else set()
    keys = {"input_ids"}
    if spec.model_arguments:
        keys |= {"labels", "attention_mask" if spec.fixed_shapes else "cu_seq_lens_q"}
    return {f"chosen_{key}" for key in keys} if spec.preferences and spec.fixed_shapes else keys


def _refuse_idle_options(given: Mapping[str, Any], ours: list[Batches]) -> None:
    """Refuse an option that asks TRL for something which the batches don't already do."""
    values = {name: given.get(name, getattr(given.get("args"), name, None)) for name in _OPTIONS}
    if all(batch_spec(batches).length <= (values["max_length"] or 0) for batches in ours):
        del values["max_length"]
    if "cu_seq_lens_q" in _keys_of(ours[0]):  # The rows are packed.
        del values["packing"], values["padding_free"]
    for name, value in values.items():
        usual, remedy = _OPTIONS[name]
        if value is not None and value not in usual:
            message = f"TRL's {name} does not change Batches, which are already tokenized and laid out."
            raise DataError(f"{message} {remedy}. Leave {name} out.")


class PairLoss:
    """Wraps a trainer's `compute_loss`, so that the loss is a mean over the real pairs of all ranks."""

    def __init__(self, trainer: Any, is_reward: bool) -> None:
        self._trainer = trainer
        self._is_reward = is_reward
        self._trls_loss = trainer.compute_loss

    def __call__(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        if "chosen_labels" not in inputs:
            return self._compute_loss(model, inputs, False, return_outputs=return_outputs, **kwargs)
        is_real = (inputs["chosen_labels"] != IGNORED).any(dim=1)
        counts = self._trainer.accelerator.gather(is_real.sum()[None]).tolist()
        count = int(is_real.sum())
        is_uneven = len(set(counts)) > 1
        with self._gathering_real_pairs(counts) if is_uneven else contextlib.nullcontext():
            stacked = self._stacked(inputs, is_real)
            is_stored = not self._is_reward and _REFERENCE[0] in stacked
            result = self._compute_loss(model, stacked, is_stored, return_outputs=return_outputs, **kwargs)
        loss = result[0] if return_outputs else result

        if self._trainer.model.training:  # Trainer averages the ranks' gradients. Evaluation weighs by itself.
            loss = loss * (count * len(counts) / max(sum(counts), 1))
        if not return_outputs:
            return loss
        outputs = result[1]
        # Predictions have one entry for each row, with its two sides on the axis after the tokens'.
        logits = outputs.logits.squeeze(-1) if self._is_reward else outputs.logits
        paired = torch.stack(logits.chunk(2), dim=1 if self._is_reward else 2)
        by_row = paired.new_zeros((len(is_real), *paired.shape[1:]))
        by_row[is_real] = paired[:count]
        inputs["input_ids"] = torch.stack([inputs["chosen_input_ids"], inputs["rejected_input_ids"]], dim=2)
        return loss, type(outputs)(logits=by_row)  # DPOTrainer takes those ids as the labels.

    def _compute_loss(self, model: Any, inputs: Any, is_stored: bool, **kwargs: Any) -> Any:
        """The trainer's own, which runs no reference model if the inputs have its log-probabilities stored."""
        from accelerate.utils import is_peft_model

        trainer = self._trainer
        needs_reference = not (is_stored or getattr(trainer, "precompute_ref_logps", True))
        if needs_reference and trainer.ref_model is None and not is_peft_model(trainer.model):
            raise DataError(
                "This data has no stored log-probabilities. The trainer's own data has them, so it loaded no "
                f"reference model. Give the trainer a ref_model, or use Batches with extras={list(_REFERENCE)}."
            )
        with replaced(trainer, precompute_ref_logps=True) if is_stored else contextlib.nullcontext():
            return self._trls_loss(model, inputs, **kwargs)

    def _stacked(self, inputs: Any, is_real: torch.Tensor) -> dict[str, torch.Tensor]:
        """The real rows, with the chosen sides above the rejected ones."""
        has_pairs = bool(is_real.any())
        rows = is_real if has_pairs else slice(1)
        stacked = {name.removeprefix("chosen_"): inputs[name][rows] for name in inputs if name.startswith("chosen_")}
        for name, chosen in stacked.items():
            if chosen.ndim > 1:  # It is about tokens. The others have one value for each pair.
                stacked[name] = torch.cat([chosen, inputs[f"rejected_{name}"][rows]])
            elif name == "ref_rejected_logps":
                stacked[name] = inputs[f"rejected_{name}"][rows]
        is_learned = stacked.pop("labels") != IGNORED
        if not has_pairs:  # This rank still has to join the others' passes. Its loss counts for 0, so must be finite.
            stacked["attention_mask"] = torch.ones_like(stacked["attention_mask"])
            is_learned[:, -1] = True
        if self._is_reward:  # The model finds a row's end by its own padding id, which may not be the layout's.
            pad_id = self._trainer.model.config.get_text_config().pad_token_id
            stacked["input_ids"] = stacked["input_ids"].masked_fill(stacked["attention_mask"] == 0, pad_id)
        else:
            stacked["completion_mask"] = is_learned.long()
        return stacked

    def _gathering_real_pairs(self, counts: list[int]) -> contextlib.AbstractContextManager[None]:
        """Let TRL gather its metrics from ranks with unequal numbers of pairs, on which Accelerate's gather hangs."""
        from accelerate.utils import gather_object

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            shares = gather_object([torch.atleast_1d(tensor.detach()).cpu()])
            # RewardTrainer averages the ranks' means, so each mean has to count once for each of its pairs.
            is_mean = self._is_reward and tensor.ndim == 0 and tensor.is_floating_point()
            real = [(share, count) for share, count in zip(shares, counts, strict=True) if count]
            return torch.cat([share.repeat(count) if is_mean else share for share, count in real]).to(tensor.device)

        return replaced(self._trainer.accelerator, gather=gather)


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
