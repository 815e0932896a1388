"""The built-in batch formats. To add one, write a `Format` and give it a name in `FORMATS`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, advise, check_choice
from agnostic_data.formats.arrays import check_fits
from agnostic_data.formats.format import (
    BatchView,
    DocumentNumbers,
    Format,
    RowStructure,
    padding_mask,
    weights_in_place,
)
from agnostic_data.formats.masks import attention_mask, conditional_square
from agnostic_data.layouts.layout import Layout
from agnostic_data.store.token_columns import (
    LABELS,
)
from agnostic_data.store.tokenized import IGNORED


class DefaultFormat(Format):
    """Every field, under its own name."""

    model_arguments = False
    keeps_weights = True

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        return {name: batch[name] for name in batch}


class XYFormat(Format):
    """A tuple of the inputs and the targets."""

    model_arguments = False
    has_keys = False
    marks_learned = False
    loses_from_noise = "which tokens are to be learned"

    def check_layout(self, layout: Layout) -> None:
        if layout.sequences_per_row == 2:
            raise DataError(
                f"{advise(format='xy')} has no place for the two sides of a preference. Leave {advise('format=')} out."
            )

    def report_filler(self, layouts: list[Layout], has_filler_rows: bool) -> None:
        if has_filler_rows:
            self.check_filler()

    def make(self, batch: BatchView, documents: DocumentNumbers) -> tuple[np.ndarray, np.ndarray]:
        return batch["input_ids"], batch["targets"]


class TransformersFormat(Format):
    """The arguments of a transformers model."""

    shifts_targets = True
    own_keys = (
        *("attention_mask", "labels", "shift_labels", "shift_loss_weights", "position_ids", "noise_mask"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "use_cache"),
    )

    def __init__(self, structure: RowStructure) -> None:
        super().__init__(structure)
        self.fixed_shapes = not structure.packed  # A causal LM's packing arguments have an entry for each document.

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        is_token = batch["segment_ids"] > 0
        targets = np.where(batch["loss_weights"] != 0, batch["targets"], np.int64(IGNORED))
        arguments = self._for_masked_lm if "noise_mask" in batch else self._for_causal_lm
        return arguments(batch, is_token, targets)

    def _for_masked_lm(self, batch: BatchView, is_token: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        """A masked LM predicts each token in its own place, so nothing is shifted."""
        attention = _encoder_packing(batch) if self.structure.packed else {"attention_mask": padding_mask(is_token)}
        return {"input_ids": batch["input_ids"], **attention, "labels": targets}

    def _for_causal_lm(self, batch: BatchView, is_token: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        formatted = {"input_ids": batch["input_ids"], "labels": _shifted_right(targets, IGNORED)}
        if self.structure.continues:  # `labels` has no place for a row's last target.
            formatted["shift_labels"] = targets
        if self.structure.packed:
            # The model finds documents by their positions only if it gets no attention_mask.
            formatted["position_ids"] = _counting_positions(batch, self.structure.multiple_of)
            return formatted
        formatted["attention_mask"] = padding_mask(is_token)
        if self.structure.left:
            formatted["position_ids"] = batch["positions"]
        return formatted

    def aligned(self, batch: BatchView, name: str, blank: int) -> dict[str, np.ndarray]:
        if "noise_mask" in batch:
            return {name: batch[name]}
        for_shift_labels = {f"shift_{name}": batch[name]} if self.structure.continues else {}
        return {name: _shifted_right(batch[name], blank), **for_shift_labels}

    def complete(self, formatted: Any, in_micro_batches: bool) -> Any:
        """Add the packing arguments to packed rows that have no mask. With micro-batches, most are lists."""
        if not self.structure.packed or "attention_mask" in formatted:
            return formatted
        positions = formatted["position_ids"]
        is_start = positions == positions[..., :1]  # A transform's may not count from 0.
        # Convolutions and state-space layers find documents by this, and not by their positions.
        formatted = {**formatted, "seq_idx": is_start.cumsum(axis=-1, dtype=np.int32) - 1}
        return {**formatted, **_for_each_pass(_packing_arguments, is_start, in_micro_batches)}


def _counting_positions(batch: BatchView, multiple: int) -> np.ndarray:
    """Positions that go on through the padding between documents. That at a row's end is one more document."""
    is_token, columns = batch["segment_ids"] > 0, np.arange(batch["segment_ids"].shape[1], dtype=np.int32)
    num_used = is_token[:, ::multiple].sum(axis=1, keepdims=True, dtype=np.int32) * multiple
    positions = batch["positions"]
    if multiple > 1:
        positions = np.where(is_token, positions, positions[:, ::multiple].repeat(multiple, 1) + columns % multiple)
    return np.where(is_token if multiple == 1 else columns < num_used, positions, columns - num_used)


def _for_each_pass(arguments: Callable[[np.ndarray], dict[str, Any]], is_start: np.ndarray, several: bool) -> Any:
    """The arguments for a forward pass, from its documents' starts. For `several` micro-batches, each is a list."""
    found = [arguments(one) for one in (is_start if several else [is_start])]
    return {name: [one[name] for one in found] for name in found[0]} if several else found[0]


def _shifted_right(field: np.ndarray, first: int) -> np.ndarray:
    """A causal model shifts its labels left, so we shift what is about our targets right."""
    shifted = np.empty_like(field)
    shifted[:, 0] = first
    shifted[:, 1:] = field[:, :-1]
    return shifted


def _encoder_packing(batch: BatchView) -> dict[str, np.ndarray]:
    """The arguments that keep packed documents apart in an encoder."""
    if "attention_mask" in batch:  # A transform's own takes the place of ours, so we don't build it.
        return {"position_ids": batch["positions"]}
    # Eager attention adds the mask to its scores, so a boolean one would hide nothing.
    mask = attention_mask(batch, "bidirectional", additive=True)
    return {"attention_mask": mask[:, None], "position_ids": batch["positions"]}


def _packing_arguments(is_start: np.ndarray) -> dict[str, Any]:
    """The arguments that keep packed documents apart in one forward pass of a transformers model."""
    edges = np.append(np.flatnonzero(is_start), is_start.size).astype(np.int32)
    longest = int(np.diff(edges).max())
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }


class MaxTextFormat(Format):
    """MaxText's names. It learns a target wherever `targets_segmentation` is not 0."""

    model_arguments = False
    own_keys = ("inputs", "inputs_position", "inputs_segmentation", "targets_position", "targets_segmentation")

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        return {
            "inputs": batch["input_ids"],
            "inputs_position": batch["positions"],
            "inputs_segmentation": batch["segment_ids"],
            "targets": batch["targets"],
            "targets_position": batch["positions"].copy(),
            "targets_segmentation": batch["segment_ids"] * (batch["loss_weights"] != 0),
        }


class MegatronFormat(Format):
    """What Megatron's GPT step takes from an external loader. Padding counts with the document before it."""

    model_arguments = False
    keeps_weights = True
    loses_from_noise = "that its targets are not shifted"
    own_keys = ("tokens", "labels", "loss_mask", "position_ids", "cu_seqlens", "cu_seqlens_padded", "max_seqlen")

    def __init__(self, structure: RowStructure) -> None:
        super().__init__(structure)
        self.fixed_shapes = not structure.packed

    def check_layout(self, layout: Layout) -> None:
        if layout.left or layout.sequences_per_row == 2:
            raise DataError(
                f"{advise(format='megatron')} has no mask for padding on the left, and no place for two sides. Use "
                f"{advise('ad.pack')}."
            )

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        return {
            "tokens": batch["input_ids"].astype(np.int64, copy=False),
            "labels": batch["targets"].astype(np.int64, copy=False),
            "loss_mask": batch["loss_weights"],
            "position_ids": _counting_positions(batch, self.structure.multiple_of).astype(np.int64),
        }

    def complete(self, formatted: Any, in_micro_batches: bool) -> Any:
        def arguments(is_start: np.ndarray) -> dict[str, np.ndarray]:
            # Megatron joins the rows itself. It takes each row's own edges, filled up with copies of the last.
            counts = is_start.sum(axis=1, keepdims=True)
            edges = np.full((len(counts), counts.max(initial=1) + 1), is_start.shape[1], np.int32)
            edges[np.arange(edges.shape[1]) < counts] = np.nonzero(is_start)[1]
            return {"cu_seqlens": edges, "cu_seqlens_padded": edges.copy(), "max_seqlen": np.diff(edges).max(axis=1)}

        if not self.structure.packed:
            return formatted
        return {**formatted, **_for_each_pass(arguments, formatted["position_ids"] == 0, in_micro_batches)}


class ConditionalFlatFormat(Format):
    """For models that denoise a response, given a condition. The model builds its own square mask."""

    mask_kind = "condition"
    predicts_in_place = values_in_place = True
    marks_learned = False
    loses_from_noise = "the clean tokens"
    own_keys = ("attention_mask", "cond_seq_mask", "encoder_attention_mask")

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        formatted: dict[str, np.ndarray] = {
            "input_ids": batch["input_ids"].astype(np.int64, copy=False),
            "attention_mask": (batch["segment_ids"] > 0).astype(np.float32),
            "cond_seq_mask": batch["condition_mask"].astype(np.float32),
        }
        if self.structure.packed:
            formatted["segment_ids"] = batch["segment_ids"]
        formatted["document"] = documents(self.structure.packed)
        return formatted

    def weights(self, batch: BatchView) -> dict[str, np.ndarray]:
        return {"loss_weights": weights_in_place(batch)}

    def count_targets(self, batch: BatchView, documents: DocumentNumbers) -> int:
        if self.keeps_weights:
            return int(np.count_nonzero(weights_in_place(batch)))
        return int(np.count_nonzero((batch["segment_ids"] > 0) & ~batch["condition_mask"]))


class ConditionalFormat(ConditionalFlatFormat):
    """The flat format, and the square mask ``[rows, query, key]`` as well."""

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        return {**super().make(batch, documents), "encoder_attention_mask": conditional_square(batch)}


class EncoderDecoderFormat(Format):
    """A pair's condition as `input_ids` and its response as `labels`, from which the model makes its decoder's inputs.

    Each side has the BOS and EOS that the tokenizer would give it alone. With `max_response`, `labels` is just wide
    enough for a BOS and the longest response.
    """

    changes_targets = needs_whole_rows = values_in_place = True
    marks_learned = False
    loses_from_noise = "the clean tokens, so its labels hold the noise"
    own_keys = ("attention_mask", "labels")

    def check_layout(self, layout: Layout) -> None:
        plainly_padded = layout.one_per_sequence and not (layout.continues or layout.train_on_padding or layout.left)
        if not (plainly_padded and layout.info.corpus_type.kind == "pair"):
            raise DataError(
                f"{advise(format='encoder_decoder')} needs one whole pair in each row. Use {advise('ad.pad')} on pairs."
            )
        if (layout.frame.bos, layout.frame.eos) != (self.structure.frame.bos, self.structure.frame.eos):
            raise DataError(
                f"For {advise(format='encoder_decoder')}, give every source of a mixture the same BOS and EOS."
            )

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        ids = batch["input_ids"]  # Each row is BOS, condition, response, EOS and padding.
        frame = self.structure.frame
        columns = np.arange(ids.shape[1])
        condition_ends = np.count_nonzero(batch["condition_mask"], axis=1, keepdims=True)
        needs_eos = (batch["segment_ids"][:, :1] > 0) & (frame.eos is not None)
        if frame.auto_eos:  # A condition that a tokenizer has closed already gets no second one.
            last = np.take_along_axis(ids, np.maximum(condition_ends - 1, 0), axis=1)
            needs_eos &= (last != frame.eos) | (condition_ends <= frame.num_bos)

        encoder_ids = np.where(columns < condition_ends, ids, frame.pad)
        encoder_ids[(columns == condition_ends) & needs_eos] = frame.eos or 0
        attended = columns < condition_ends + needs_eos
        labels = self._as_labels(batch, ids.astype(np.int64, copy=False), IGNORED)
        return {"input_ids": encoder_ids, "attention_mask": padding_mask(attended), "labels": labels}

    def weights(self, batch: BatchView) -> dict[str, np.ndarray]:
        weights = weights_in_place(batch)
        most = weights.max(axis=1, keepdims=True)
        weights[:, : self.structure.frame.num_bos] = np.where(most, most, 1)  # As a label, BOS is learned.
        return {"loss_weights": self._as_labels(batch, weights, 0)}

    def aligned(self, batch: BatchView, name: str, blank: int) -> dict[str, np.ndarray]:
        return {name: self._as_labels(batch, batch[name], blank)}

    def _as_labels(self, batch: BatchView, field: np.ndarray, in_padding: int) -> np.ndarray:
        """A field's values for the labels, which keep the row's BOS and then skip over the condition."""
        num_rows, width = field.shape[:2]
        frame, max_response = self.structure.frame, self.structure.max_response
        num_labels = max_response + frame.num_bos if max_response else width
        check_fits(field, "labels", (num_rows, num_labels), 8, "Lower max_response.")
        condition_ends = np.count_nonzero(batch["condition_mask"], axis=1, keepdims=True)
        row_ends = np.count_nonzero(batch["segment_ids"], axis=1, keepdims=True)
        num_bos: np.ndarray | int = frame.num_bos
        if frame.auto_bos:  # A response may start with its own. A lone token is its EOS, which may have the same id.
            first = np.take_along_axis(batch["input_ids"], np.minimum(condition_ends, width - 1), axis=1)
            num_bos = ((first != frame.bos) | (row_ends <= condition_ends + 1)).astype(np.int64)
        places = np.arange(num_labels)
        columns = np.where(places < num_bos, places, places + np.maximum(condition_ends - num_bos, 0))
        return _taken(field, columns, columns < row_ends, in_padding)

    def count_targets(self, batch: BatchView, documents: DocumentNumbers) -> int:
        return int((self.make(batch, documents)["labels"] != IGNORED).sum())


def _taken(field: np.ndarray, columns: np.ndarray, is_taken: np.ndarray, elsewhere: Any) -> np.ndarray:
    """Each row's values at its `columns` where `is_taken`."""
    values = field[np.arange(len(field))[:, None], columns.clip(0, field.shape[1] - 1)]
    values[~is_taken] = elsewhere
    return values


class GenerationFormat(Format):
    """Prompts for `generate`, with the number of each one's document."""

    values_in_place = True
    own_keys = ("attention_mask",)

    def check_layout(self, layout: Layout) -> None:
        if layout.info.corpus_type.kind != "prompt":
            raise DataError(
                f"{advise(format='generation')} needs prompts without their answers. Pass "
                f"{advise('schema=ad.Prompt()')}."
            )

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        attended = padding_mask(batch["segment_ids"] > 0)
        return {"input_ids": batch["input_ids"], "attention_mask": attended, "document": documents(False)}


class ClassificationFormat(Format):
    """Each document with its `label`, or with one for each token: int64 for classes, or float32 for regression."""

    mask_kind = "bidirectional"
    changes_targets = needs_whole_rows = values_in_place = True
    own_keys = ("attention_mask", "labels", "token_type_ids")
    columns: tuple[str, ...] = ("label",)

    def check_layout(self, layout: Layout) -> None:
        if not layout.one_per_sequence or layout.sequences_per_row == 2:
            raise DataError(
                f"{advise(format='classification')} needs one document in each row. Use {advise('ad.pad')} on text."
            )
        if (layout.frame.eos, layout.frame.pair) != (self.structure.frame.eos, self.structure.frame.pair):
            raise DataError(
                f"For {advise(format='classification')}, give every source of a mixture the same EOS, and either "
                "pairs or single texts."
            )
        if layout.frame.pair.separator and layout.continues:
            raise DataError(f"A classifier needs each pair in one row. Leave {advise('overflow=')} out.")
        info = layout.info
        self.columns = next(((name,) for name in LABELS if name in info.token_columns), self.columns)
        self.is_regression |= not info.token_columns.keys() & LABELS and info.column_types.get("label") == np.float64

    def report_filler(self, layouts: list[Layout], has_filler_rows: bool) -> None:
        if has_filler_rows and self.is_regression:
            raise DataError(
                f"The labels are floats, and a loss for regression would learn the {IGNORED} of a short last "
                f"batch's filler rows. Pass {advise(last='drop')}, or a batch_size that divides the number of rows."
            )

    def make(self, batch: BatchView, documents: DocumentNumbers) -> dict[str, np.ndarray]:
        is_token = batch["segment_ids"] > 0
        labels = batch[name := self.columns[0]]
        labels = labels if labels.ndim == 1 else self.aligned(batch, name, IGNORED)[name]
        labels = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
        labels[~is_token.any(axis=1)] = IGNORED
        frame, (columns, is_own, is_closing) = self.structure.frame, self._moves(batch)
        formatted = {"input_ids": _taken(batch["input_ids"], columns, is_own | ~is_token, frame.pad)}
        if separator := frame.pair.separator:
            # Each column's stage is 0 in the first text, then counts through the separator, and stays for the second.
            stages = np.clip(np.arange(is_token.shape[1]) - self._seams(batch) + 1, 0, len(separator) + 1) * is_token
            formatted["token_type_ids"] = np.array(frame.pair.type_ids, np.int32)[stages]
            between = is_token & ~is_own
            formatted["input_ids"][between] = np.take(separator, stages[between] - 1, mode="clip")
            formatted["input_ids"][~is_token] = frame.pad
        formatted["input_ids"][is_closing] = frame.eos or 0
        return {**formatted, "attention_mask": padding_mask(is_token), "labels": labels}

    def aligned(self, batch: BatchView, name: str, blank: int) -> dict[str, np.ndarray]:
        return {name: _taken(batch[name], *self._moves(batch)[:2], blank)}

    def _seams(self, batch: BatchView) -> np.ndarray:
        """``[rows, 1]``: the column at which a pair's separator goes. It is beyond a row that has no pair."""
        is_token, num_given = batch["segment_ids"] > 0, batch["condition_mask"].sum(axis=1, keepdims=True)
        is_pair = (num_given > 0) | (self.structure.frame.bos is None)
        return np.where(is_pair, is_token.argmax(axis=1, keepdims=True) + num_given, is_token.shape[1])

    def _moves(self, batch: BatchView) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each cell: the column that its token comes from, whether it has one, and whether EOS replaces that."""
        frame, is_own = self.structure.frame, batch["segment_ids"] > 0
        columns, is_closing = np.broadcast_to(np.arange(is_own.shape[1]), is_own.shape), np.zeros_like(is_own)
        is_last = is_own & ~np.roll(is_own, -1, axis=1) if frame.pair.separator else is_closing.copy()
        is_last[:, -1] = is_own[:, -1]
        if size := len(frame.pair.separator):
            seams = self._seams(batch)
            is_own &= (columns < seams) | (columns >= seams + size)
            columns = columns - size * (columns >= seams)
        if frame.eos is not None and not self.structure.continues:
            # Like a tokenizer's own truncation, we still close a text that was cut.
            is_closing = is_last & (_taken(batch["input_ids"], columns, is_own, -1) != frame.eos)
        return columns, is_own & ~is_closing, is_closing

    def count_targets(self, batch: BatchView, documents: DocumentNumbers) -> int:
        return int((self.make(batch, documents)["labels"] != IGNORED).sum())


class FunctionFormat(Format):
    """A function that the user gave as `format`."""

    runs_user_code = True
    keeps_weights = True

    def __init__(self, structure: RowStructure, function: Callable[[BatchView], Any]) -> None:
        super().__init__(structure)
        self._function = function

    def make(self, batch: BatchView, documents: DocumentNumbers) -> Any:
        return self._function(batch)


FORMATS: dict[str | None, type[Format]] = {
    None: DefaultFormat,
    "xy": XYFormat,
    "transformers": TransformersFormat,
    "maxtext": MaxTextFormat,
    "megatron": MegatronFormat,
    "conditional": ConditionalFormat,
    "conditional_flat": ConditionalFlatFormat,
    "encoder_decoder": EncoderDecoderFormat,
    "generation": GenerationFormat,
    "classification": ClassificationFormat,
}


def format_for(
    choice: str | Callable[[BatchView], Any] | None, layouts: list[Layout], is_cut: bool, with_weights: bool
) -> Format:
    """The format that the user chose by name or as a function. It is refused unless it suits every layout.

    `is_cut` says whether a schedule of lengths cuts the layouts' rows into shorter ones, and `with_weights` whether the
    extras name `loss_weights`.
    """
    structure = RowStructure.of(layouts, is_cut)
    if callable(choice):
        return FunctionFormat(structure, choice)
    check_choice("format", choice, FORMATS)
    format = FORMATS[choice](structure)
    format.name = choice
    if with_weights and format.has_keys:
        format.keeps_weights = format.marks_learned = True
    if is_cut and format.needs_whole_rows:
        raise DataError(
            f"length would cut the documents that the format {choice!r} needs whole. "
            "Take length out of the batches' settings."
        )
    for layout in layouts:
        format.check_layout(layout)
        format.check_learned(layout)
    return format
