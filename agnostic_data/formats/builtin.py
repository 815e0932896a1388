"""The built-in batch formats. To add one, write a `Format` and give it a name in `FORMATS`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, check_choice
from agnostic_data.formats.classification import ClassificationFormat
from agnostic_data.formats.expressing import check_filler, check_rows
from agnostic_data.formats.format import BatchView, Documents, Format, RowStructure, padding_mask, weights_in_place
from agnostic_data.formats.limits import check_fits
from agnostic_data.formats.masks import conditional_square
from agnostic_data.formats.transformers_format import TransformersFormat
from agnostic_data.layouts.layout import Layout
from agnostic_data.schemas.token_masks import IGNORED


class DefaultFormat(Format):
    """Every field, under its own name."""

    model_arguments = False
    keeps_weights = True

    def make(self, batch: BatchView, documents: Documents) -> dict[str, np.ndarray]:
        return {name: batch[name] for name in batch}


class XYFormat(Format):
    """A tuple of the inputs and the targets."""

    model_arguments = False
    has_keys = False
    marks_learned = False
    loses_from_noise = "which tokens are to be learned"

    def check_layout(self, layout: Layout) -> None:
        if layout.sequences_per_row == 2:
            raise DataError('format="xy" has no place for the two sides of a preference. Leave format= out.')

    def report_filler(self, layouts: list[Layout], has_filler_rows: bool) -> None:
        if has_filler_rows:
            check_filler(self)

    def make(self, batch: BatchView, documents: Documents) -> tuple[np.ndarray, np.ndarray]:
        return batch["input_ids"], batch["targets"]


class MaxTextFormat(Format):
    """MaxText's names. It learns a target wherever `targets_segmentation` is not 0."""

    model_arguments = False
    own_keys = ("inputs", "inputs_position", "inputs_segmentation", "targets_position", "targets_segmentation")

    def make(self, batch: BatchView, documents: Documents) -> dict[str, np.ndarray]:
        return {
            "inputs": batch["input_ids"],
            "inputs_position": batch["positions"],
            "inputs_segmentation": batch["segment_ids"],
            "targets": batch["targets"],
            "targets_position": batch["positions"].copy(),
            "targets_segmentation": batch["segment_ids"] * (batch["loss_weights"] != 0),
        }


class ConditionalFlatFormat(Format):
    """For models that denoise a response, given a condition. The model builds its own square mask."""

    mask_kind = "condition"
    predicts_in_place = True
    marks_learned = False
    loses_from_noise = "the clean tokens"
    own_keys = ("attention_mask", "cond_seq_mask", "encoder_attention_mask")

    def make(self, batch: BatchView, documents: Documents) -> dict[str, np.ndarray]:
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

    def count_targets(self, batch: BatchView, documents: Documents) -> int:
        if self.keeps_weights:
            return int(np.count_nonzero(weights_in_place(batch)))
        return int(np.count_nonzero((batch["segment_ids"] > 0) & ~batch["condition_mask"]))


class ConditionalFormat(ConditionalFlatFormat):
    """The flat format, and the square mask ``[rows, query, key]`` as well."""

    def make(self, batch: BatchView, documents: Documents) -> dict[str, np.ndarray]:
        return {**super().make(batch, documents), "encoder_attention_mask": conditional_square(batch)}


class EncoderDecoderFormat(Format):
    """A pair's condition as `input_ids` and its response as `labels`, from which the model makes its decoder's inputs.

    Each side has the BOS and EOS that the tokenizer would give it alone. `labels` is `max_response` wide, if set.
    """

    changes_targets = True
    needs_whole_rows = True
    marks_learned = False
    loses_from_noise = "the clean tokens, so its labels hold the noise"
    own_keys = ("attention_mask", "labels")

    def check_layout(self, layout: Layout) -> None:
        plainly_padded = layout.name == "pad" and not (layout.continues or layout.train_on_padding or layout.left)
        if not (plainly_padded and layout.table.parts.corpus_type.kind == "pair"):
            raise DataError('format="encoder_decoder" needs one whole pair in each row. Use ad.pad on pairs.')
        if (layout.frame.bos, layout.frame.eos) != (self.structure.frame.bos, self.structure.frame.eos):
            raise DataError('For format="encoder_decoder", give every source of a mixture the same BOS and EOS.')

    def make(self, batch: BatchView, documents: Documents) -> dict[str, np.ndarray]:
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
        labels = self._as_labels(batch, ids, np.int64(IGNORED))
        return {"input_ids": encoder_ids, "attention_mask": padding_mask(attended), "labels": labels}

    def weights(self, batch: BatchView) -> dict[str, np.ndarray]:
        weights = weights_in_place(batch)
        weights[:, : self.structure.frame.num_bos] = 1  # As a label, BOS is no part of the condition.
        return {"loss_weights": self._as_labels(batch, weights, np.float32(0))}

    def _as_labels(self, batch: BatchView, field: np.ndarray, in_padding: np.generic) -> np.ndarray:
        """A field's values for the labels, which keep the row's BOS and then skip over the condition."""
        num_rows, width = field.shape
        frame, num_labels = self.structure.frame, self.structure.max_response or width
        check_fits(field, "labels", (num_rows, num_labels), 8, "Lower max_response.")
        condition_ends = np.count_nonzero(batch["condition_mask"], axis=1, keepdims=True)
        row_ends = np.count_nonzero(batch["segment_ids"], axis=1, keepdims=True)
        num_bos: np.ndarray | int = frame.num_bos
        if frame.auto_bos:  # A response may start with its own. A lone token is its EOS, which may have the same id.
            first = np.take_along_axis(batch["input_ids"], np.minimum(condition_ends, width - 1), axis=1)
            num_bos = ((first != frame.bos) | (row_ends <= condition_ends + 1)).astype(np.int64)
        places = np.arange(num_labels)
        columns = np.where(places < num_bos, places, places + np.maximum(condition_ends - num_bos, 0))
        values = np.take_along_axis(field, np.minimum(columns, width - 1), axis=1)
        return np.where(columns < row_ends, values, in_padding)

    def count_targets(self, batch: BatchView, documents: Documents) -> int:
        return int((self.make(batch, documents)["labels"] != IGNORED).sum())


class GenerationFormat(Format):
    """Prompts for `generate`, with the number of each one's document."""

    own_keys = ("attention_mask",)

    def check_layout(self, layout: Layout) -> None:
        if layout.table.parts.corpus_type.kind != "prompt":
            raise DataError('format="generation" needs prompts without their answers. Pass schema=ad.Prompt().')

    def make(self, batch: BatchView, documents: Documents) -> dict[str, np.ndarray]:
        attention_mask = padding_mask(batch["segment_ids"] > 0)
        return {"input_ids": batch["input_ids"], "attention_mask": attention_mask, "document": documents(False)}


class FunctionFormat(Format):
    """A function that the user gave as `format`."""

    runs_user_code = True
    keeps_weights = True

    def __init__(self, structure: RowStructure, function: Callable[[BatchView], Any]) -> None:
        super().__init__(structure)
        self._function = function

    def make(self, batch: BatchView, documents: Documents) -> Any:
        return self._function(batch)


FORMATS: dict[str | None, type[Format]] = {
    None: DefaultFormat,
    "xy": XYFormat,
    "transformers": TransformersFormat,
    "maxtext": MaxTextFormat,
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
        check_rows(format, layout)
    return format
