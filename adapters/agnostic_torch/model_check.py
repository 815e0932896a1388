"""Checking that a model keeps packed documents apart."""

import functools
import inspect
import itertools
import math
import random
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import agnostic_data as ad
from agnostic_data.adapting import BatchSpec, batch_spec, map_arrays
from agnostic_torch.tensors import map_tensors

_DOCUMENTS = 8  # In each row of the probe.
_TOKENS = 3  # In each document.
_ENCODER_KEYS = ("input_ids", "attention_mask", "position_ids")
_PARTING_KEYS = (
    "position_ids",
    "use_cache",
    "seq_idx",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)
_USE_PAD = "Use ad.pad, which gives each document a row of its own."


def check_packing(model: Any, batches: ad.Batches | None = None) -> None:
    """Raise `DataError` unless a model from transformers keeps the documents of a packed row apart.

    For a causal LM, it changes every other document of two short rows, and checks that no layer's output moves for the
    rest. `TrainerMixin` does this by itself. If the model is sharded, call it on every rank.

    Args:
        model: The model. Its weights, gradients, buffers and mode are left as they were, and so is the random state.
        batches: For a masked LM, your packed batches in ``format="transformers"``. The documents of their first rows
            must then get the logits that they get alone. `TrainerMixin` checks one document, unless your own
            `attention_mask` is a dict or hides part of it.

    >>> import transformers
    >>> config = transformers.LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    >>> check_packing(transformers.LlamaForCausalLM(config))
    """
    embedding = model.get_input_embeddings().weight
    device = embedding.device
    if batches is None:
        _check_decoder(model, {"input_ids": torch.zeros(2, 1, device=device)})
        return
    batch = batches[0]
    if not (isinstance(batch, Mapping) and batch.keys() >= {*_ENCODER_KEYS, "labels"} and batch["labels"].ndim == 2):
        raise ad.DataError('These are not packed masked-LM batches in format="transformers", without micro-batches.')
    arrays = {key: batch[key] for key in _ENCODER_KEYS}
    inputs = map_arrays(lambda _, array: torch.as_tensor(array[:4], device=device), arrays)
    documents = [
        (row, columns)
        for row, positions in enumerate(inputs["position_ids"])
        for columns in _documents_in(positions)
        if (batch["labels"][row, columns] >= 0).any()  # Padding has no label.
    ]
    _check_encoder(model, inputs, documents, max(1e-3, 8 * torch.finfo(embedding.dtype).eps))


def check_trainer(trainer: Any, batches: ad.Batches) -> None:
    """Refuse a trainer that can't run these batches rightly. Its model is checked at the first packed batch."""
    spec = batch_spec(batches)
    check_parallelism(getattr(trainer.accelerator, "parallelism_config", None), spec)
    if not spec.fixed_shapes and not isinstance(trainer._prepare_inputs, _CheckedInputs):
        trainer._prepare_inputs = _CheckedInputs(trainer)


def check_parallelism(config: Any, spec: BatchSpec) -> None:
    """Refuse the ways of splitting a row among ranks that don't suit the batches. `config` is Accelerate's, or None."""
    if getattr(config, "sp_enabled", False):
        raise ad.DataError(
            "DeepSpeed's Ulysses can't take Batches: it drops their attention mask, and it reads ahead of their saved "
            "position. Set sp_size=1, or train on ad.pad(corpus, length).to_dataset()."
        )
    if getattr(config, "cp_enabled", False) and not spec.fixed_shapes:
        raise ad.DataError(
            "Accelerate's context parallelism drops the attention mask, so packed documents would see each other. "
            f"{_USE_PAD} Or set cp_size=1."
        )


class _CheckedInputs:
    """Trainer's `_prepare_inputs`, which checks the model first. No callback sees a batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._prepare = trainer, trainer._prepare_inputs
        self._passed: set[tuple[int, bool, bool]] = set()
        self._hook: Any = None

    def __call__(self, inputs: Any) -> Any:
        self._forget_hook()
        inputs, model = self._prepare(inputs), self._trainer.model
        if not isinstance(inputs, Mapping) or "position_ids" not in inputs:
            return inputs
        has_square_mask = getattr(inputs.get("attention_mask"), "ndim", None) == 4
        # Models choose their kernels by their mode, and by whether there are several rows.
        case = id(model), model.training, len(inputs["position_ids"]) > 1
        if case not in self._passed and ("seq_idx" in inputs or has_square_mask):
            with self._trainer.accelerator.autocast():
                (_check_masked_lm if has_square_mask else _check_decoder)(model, inputs)
            self._passed.add(case)
            if not has_square_mask:
                check = functools.partial(self._check_call, dict(inputs))
                self._hook = model.register_forward_pre_hook(check, with_kwargs=True, prepend=True)
        return inputs

    def _check_call(self, batch: Mapping[str, Any], model: Any, _: Any, given: Mapping[str, Any]) -> None:
        """Check again if the model's first call lacks some of the batch, as it may under the user's own loss."""
        self._forget_hook()
        mask = given.get("attention_mask")
        lacking = [key for key in _PARTING_KEYS if key in batch and given.get(key) is None]
        if getattr(mask, "ndim", 4) == 2:
            raise ad.DataError(
                "With an attention_mask of two dimensions, packed documents see each other. Leave it out."
            )
        if lacking and mask is None and (fault := _fault(model, batch, min(len(batch["input_ids"]), 2), lacking)):
            raise ad.DataError(
                f"Called without {', '.join(lacking)}, {type(model).__name__} {fault}. "
                "In compute_loss, pass the whole batch, as in model(**inputs)."
            )

    def _forget_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None


def _check_decoder(model: Any, like: Mapping[str, Any]) -> None:
    """Check the model on rows of our own, which are the same on every rank. `like` is a batch that it will get."""
    name, num_rows = type(model).__name__, min(len(like["input_ids"]), 2)
    fault = _fault(model, like, num_rows)
    if fault is None:
        return
    try:
        _first_outputs(model, _probe(model, like, num_rows, is_packed=False))
    except Exception as error:  # Then packing is not the cause.
        warnings.warn(
            f"Can't check that {name} keeps packed documents apart, since a trial on short rows failed ({error}). "
            "If in doubt, use ad.pad.",
            ad.DataWarning,
            stacklevel=3,
        )
        return
    one_row_works = num_rows > 1 and _fault(model, like, 1) is None
    other_remedy = " Or lower batch_size until each rank has one row, where they stay apart." if one_row_works else ""
    raise ad.DataError(f"{name} {fault}. {_USE_PAD}{other_remedy}")


def _fault(model: Any, like: Mapping[str, Any], num_rows: int, without: Collection[str] = ()) -> str | None:
    """What goes wrong with packed rows, if anything does."""
    batch = {key: value for key, value in _probe(model, like, num_rows, is_packed=True).items() if key not in without}
    # Every other document moves on to the next one's place, so each expert of a mixture keeps its number of tokens.
    pairs = batch["input_ids"].reshape(-1, 2, _TOKENS)
    changed = torch.stack([pairs[:, 0].roll(1, 0), pairs[:, 1]], dim=1).reshape(num_rows, -1)
    try:
        before, after = (_first_outputs(model, {**batch, "input_ids": ids}) for ids in (batch["input_ids"], changed))
    except Exception as error:  # Models refuse the keys of a packed batch with errors of many types.
        return f"can't run a packed batch ({error}), so its documents may see each other"

    # In bfloat16, a leak can be smaller than rounding by the time it reaches the logits. Where it starts, it is large.
    # Rounding grows slowly from layer to layer, and the median passes over a token that it sends to another expert.
    rounding = max([1e-3, *(2 * torch.finfo(output.dtype).eps for output in before.values())])
    earlier = 0.0
    for layer in filter(after.__contains__, before):
        old, new = before[layer].float(), after[layer].float()
        moved = float((new - old).norm(dim=-1).median() / old.norm(dim=-1).mean().clamp(min=1e-30))
        if moved > rounding + 10 * earlier:
            where = layer or "the model"
            return f"lets packed documents see each other: changing one moved the next by {moved:.1%} in {where}"
        earlier = max(earlier, moved)
    return None


def _probe(model: Any, like: Mapping[str, Any], num_rows: int, is_packed: bool) -> dict[str, Any]:
    """A few short rows, as arguments for the model."""
    try:
        num_ids = model.get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):
        num_ids = next((one.num_embeddings for one in model.modules() if isinstance(one, torch.nn.Embedding)), 2)
    # Special and untrained tokens lie at the ends of a vocabulary.
    ids = num_ids // 8 + np.arange(num_rows * _DOCUMENTS * _TOKENS) * 1009 % (num_ids // 2 | 1)
    length, device = _DOCUMENTS * _TOKENS, like["input_ids"].device
    rows = ad.pack(ad.Corpus.from_tokens(ids.reshape(-1, _TOKENS if is_packed else length)), length)
    batch = ad.Batches(rows, num_rows, format="transformers")[0]
    batch = map_arrays(lambda _, array: torch.as_tensor(array, device=device), batch)
    batch |= {key: batch[key].long() for key in ("input_ids", "position_ids")}

    parameters = inspect.signature(model.forward).parameters
    needed = {key for key, parameter in parameters.items() if parameter.default is parameter.empty}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    offered = batch.keys() - {"labels"} if is_packed else {"input_ids", "use_cache"}
    taken = needed | (offered if takes_any else offered & parameters.keys())
    arguments = {key: value for key, value in batch.items() if key in taken}

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:2] == like["input_ids"].shape:
            return tensor[:num_rows, torch.arange(length) % tensor.shape[1]]
        return tensor[:num_rows] if tensor.ndim else tensor

    return {**map_tensors(resized, {key: like[key] for key in needed & like.keys()}), **arguments}


def _first_outputs(model: Any, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Each module's output at the first token of every second document, in the order in which the modules end."""
    num_rows, length = batch["input_ids"].shape
    outputs: dict[str, torch.Tensor] = {}
    tuning: Any = getattr(model, "active_peft_config", None)  # Prompt tuning puts its own tokens before each row.
    is_longer = getattr(tuning, "is_prompt_learning", False) and tuning.peft_type != "PREFIX_TUNING"
    width = length + (tuning.num_virtual_tokens if is_longer else 0)

    def record(name: str, module: Any, arguments: Any, output: Any) -> None:
        values = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
        for value in values:
            is_hidden_state = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim == 3
            if is_hidden_state and value.shape[:2] == (num_rows, width) and not hasattr(value, "placements"):
                outputs.setdefault(name, value[:, width - length + _TOKENS :: 2 * _TOKENS].clone())

    hooks = [module.register_forward_hook(functools.partial(record, name)) for name, module in model.named_modules()]
    try:
        with _leaving_no_trace(model, batch["input_ids"].device):
            model(**batch)
    finally:
        for hook in hooks:
            hook.remove()
    if not outputs:
        raise ValueError("no module gave an output for each token")
    return outputs


def _check_masked_lm(model: Any, batch: Mapping[str, Any]) -> None:
    """Check the first row's longest document. That is two forward passes on every rank, as a sharded model needs."""
    if not any(type(module).__name__.endswith("ForMaskedLM") for module in model.modules()):
        return
    inputs = {key: batch[key][:1] for key in _ENCODER_KEYS}
    columns = max(_documents_in(inputs["position_ids"][0]), key=lambda one: one.stop - one.start)
    # A mask of the user's own may be meant to change the logits, and padding has none that matter.
    is_plain = not inputs["attention_mask"][0, :, columns, columns].any() and columns.stop - columns.start > 1
    _check_encoder(model, inputs, [(0, columns)], 8 * torch.finfo(torch.bfloat16).eps if is_plain else math.inf)


def _documents_in(positions: torch.Tensor) -> list[slice]:
    """The columns of each document in a row."""
    edges = [0, *((positions.diff() <= 0).nonzero().flatten() + 1).tolist(), len(positions)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _check_encoder(model: Any, inputs: dict[str, Any], documents: list[tuple[int, slice]], tolerance: float) -> None:
    """Compare the logits of packed documents with those that each gets alone, to this share of the largest."""
    moved = 0.0
    with _leaving_no_trace(model, inputs["input_ids"].device):
        packed = model.eval()(**inputs).logits
        for row, columns in documents:
            alone = model(input_ids=inputs["input_ids"][row, columns][None]).logits[0]
            moved = np.maximum(moved, float((packed[row, columns] - alone).abs().max()))
    if not moved <= tolerance * float(packed.abs().max()):  # NaN fails too.
        raise ad.DataError(
            f"Packing moves the logits of {type(model).__name__} by {moved:.2g}. If it counts positions from above 0 "
            'or has a sliding window, add a transform that returns its "position_ids" or "attention_mask". '
            "Otherwise use ad.pad."
        )


@contextmanager
def _leaving_no_trace(model: Any, device: torch.device) -> Iterator[None]:
    """Run without gradients or compilation. Then put back the modes, the buffers and every random state."""
    modes = {module: module.training for module in model.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= 2**16 and not buffer.is_meta  # Larger ones are masks or quantized weights, which stay.
    ]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kind = device.type if hasattr(getattr(torch, device.type, None), "get_rng_state") else "cpu"
    devices = {one for one in (device, *(weight.device for weight in model.parameters())) if one.type == kind != "cpu"}
    try:
        for module in modes:
            if isinstance(module, torch.nn.Dropout):  # In an expert, it would drop other values once the tokens move.
                module.eval()
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices, device_type=kind),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # Checkpointing and FlexAttention warn of the two settings above.
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, training in modes.items():
            module.training = training
            if hasattr(type(module), "reshard"):  # FSDP2's root stays whole until a backward pass.
                module.reshard()
        for module, name, buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
            if name not in module._non_persistent_buffers_set:  # The others are caches, which the module keeps in step.
                setattr(module, name, buffer)
