"""Each built-in format, for one sequence at a time, in lists.

The keys that packed rows get for a whole forward pass, such as `cu_seqlens`, are left out, as no case has them.

A value's Python type gives its array's type: an int becomes int32, a float float32, and a bool stays bool.
A token column's values are numpy's, and keep their type.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.conformance import reference
from agnostic_data.conformance.reference import Fields

IGNORED = -100  # Not imported, so that the reference stays independent of the code that it checks.
_ARRAY_TYPES = {"int64": np.int32, "float64": np.float32}
IN_PLACE = ("classification", "conditional", "conditional_flat", "generation")  # Their models predict no next token.


class Context(NamedTuple):
    """What a format knows about a sequence besides its fields."""

    documents: list[int]  # The document of each slot, and -1 in padding.
    label: Any  # The document's column `label`, where the format reads it. None for filler.
    frame: reference.Frame
    pad: int
    left: bool  # The padding is on the left.
    packed: bool  # Some layout may put several segments in a row.
    continues: bool  # Some row's last position may have a target.
    multiple_of: int


def _default(fields: Fields, context: Context) -> Fields:
    return fields


def _xy(fields: Fields, context: Context) -> Fields:
    return {"x": fields["input_ids"], "y": fields["targets"]}


def _transformers(fields: Fields, context: Context) -> Fields:
    ids = fields["input_ids"]
    weights = fields["loss_weights"]
    targets = [target if weight else IGNORED for target, weight in zip(fields["targets"], weights, strict=True)]
    attention_mask = _attention_mask([segment > 0 for segment in fields["segment_ids"]])
    if "noise_mask" in fields:  # A masked LM predicts each token in its own position.
        return {"input_ids": ids, "attention_mask": attention_mask, "labels": targets}

    # The model shifts the labels itself, so a token is its own label if the position before it has weight.
    labels = [token if column > 0 and weights[column - 1] else IGNORED for column, token in enumerate(ids)]
    formatted = {"input_ids": ids, "labels": labels}
    if context.continues:
        formatted["shift_labels"] = targets
    if context.packed:
        formatted["position_ids"] = _counting_positions(fields, context)
        formatted["seq_idx"] = [
            count - 1 for count in itertools.accumulate(at == 0 for at in formatted["position_ids"])
        ]
    else:
        formatted["attention_mask"] = attention_mask
        if context.left:
            formatted["position_ids"] = fields["positions"]
    return formatted


def _counting_positions(fields: Fields, context: Context) -> list[int]:
    """They go on through the gap after a segment, and start again in the next one and in the padding at the end."""
    segments = fields["segment_ids"]
    owners = [segments[column - column % context.multiple_of] for column in range(len(segments))]
    return [position for _, run in itertools.groupby(owners) for position, _ in enumerate(run)]


def _megatron(fields: Fields, context: Context) -> Fields:
    return {
        "tokens": fields["input_ids"],
        "labels": fields["targets"],
        "loss_mask": fields["loss_weights"],
        "position_ids": _counting_positions(fields, context),
    }


def beside_labels(name: str, values: list[Any], nothing: Any, context: Context) -> Fields:
    """The values of a sequence's targets, lined up with the `labels` and `shift_labels` of "transformers"."""
    return {name: [nothing, *values[:-1]], **({f"shift_{name}": values} if context.continues else {})}


def _maxtext(fields: Fields, context: Context) -> Fields:
    segments = fields["segment_ids"]
    learned = [segment if weight else 0 for segment, weight in zip(segments, fields["loss_weights"], strict=True)]
    return {
        "inputs": fields["input_ids"],
        "inputs_position": fields["positions"],
        "inputs_segmentation": segments,
        "targets": fields["targets"],
        "targets_position": fields["positions"],
        "targets_segmentation": learned,
    }


def _conditional_flat(fields: Fields, context: Context) -> Fields:
    formatted = {
        "input_ids": fields["input_ids"],
        "attention_mask": [float(segment > 0) for segment in fields["segment_ids"]],
        "cond_seq_mask": [float(given) for given in fields["condition_mask"]],
    }
    if context.packed:
        return {**formatted, "segment_ids": fields["segment_ids"], "document": context.documents}
    return {**formatted, "document": _first_document(context)}


def _conditional(fields: Fields, context: Context) -> Fields:
    segments = fields["segment_ids"]
    square = reference.attention(segments, fields["condition_mask"], "condition", window=None)
    real = [segment > 0 for segment in segments]
    for query in range(len(segments)):
        if not real[query] and any(real):  # Padding sees the real tokens. Filler has none, so it sees itself.
            square[query] = real
    as_floats = [[float(seen) for seen in keys] for keys in square]
    return {**_conditional_flat(fields, context), "encoder_attention_mask": as_floats}


def _encoder_decoder(fields: Fields, context: Context) -> Fields:
    """The prompt goes to the encoder and the response to the labels, each with the BOS and EOS of the layout."""
    prompt: list[int] = []
    response: list[int] = []
    for token, segment, given in zip(fields["input_ids"], fields["segment_ids"], fields["condition_mask"], strict=True):
        if segment > 0:
            (prompt if given else response).append(token)
    frame = context.frame
    has_bos = frame.auto_bos and len(response) > 1 and response[0] == frame.bos
    has_eos = frame.auto_eos and len(prompt) > (frame.bos is not None) and prompt[-1] == frame.eos
    if frame.bos is not None and not has_bos:  # The row's one BOS is the prompt's first token.
        response = prompt[:1] + response
    if frame.eos is not None and not has_eos and any(fields["segment_ids"]):  # Filler stays empty.
        prompt.append(frame.eos)
    width = len(fields["input_ids"])
    return {
        "input_ids": reference.padded(prompt, width, context.pad),
        "attention_mask": _attention_mask([column < len(prompt) for column in range(width)]),
        "labels": reference.padded(response, width, IGNORED),
    }


def _generation(fields: Fields, context: Context) -> Fields:
    return {
        "input_ids": fields["input_ids"],
        "attention_mask": _attention_mask([segment > 0 for segment in fields["segment_ids"]]),
        "document": _first_document(context),
    }


def _classification(fields: Fields, context: Context) -> Fields:
    ids = fields["input_ids"]
    if context.frame.eos is not None and not context.continues and fields["segment_ids"][-1]:  # A cut text is closed.
        ids = [*ids[:-1], context.frame.eos]
    return {
        "input_ids": ids,
        "attention_mask": _attention_mask([segment > 0 for segment in fields["segment_ids"]]),
        "labels": IGNORED if context.label is None else context.label,
    }


def _attention_mask(real: list[bool]) -> list[int]:
    """A sequence with no token attends to its last slot, since attention over nothing gives NaN."""
    if not any(real):
        return [0] * (len(real) - 1) + [1]
    return [int(flag) for flag in real]


def _first_document(context: Context) -> int:
    return next((document for document in context.documents if document >= 0), -1)


def passed_on(fields: Fields, format: str | None) -> Fields:
    """The extras and whatever transforms have added. A model's arguments have the noise in their labels instead."""
    left_out = [*reference.in_padding(0), *(() if format in (None, "maxtext") else ["noise_mask"])]
    return {name: value for name, value in fields.items() if name not in left_out}


def stacked(values: list[Any]) -> np.ndarray:
    """One field of several sequences, as an array."""
    array = np.array(values)
    return array.astype(_ARRAY_TYPES.get(array.dtype.name, array.dtype))


FORMATS: dict[str | None, Callable[[Fields, Context], Fields]] = {
    None: _default,
    "xy": _xy,
    "transformers": _transformers,
    "maxtext": _maxtext,
    "megatron": _megatron,
    "conditional": _conditional,
    "conditional_flat": _conditional_flat,
    "encoder_decoder": _encoder_decoder,
    "generation": _generation,
    "classification": _classification,
}
