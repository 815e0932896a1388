"""A format that can't express the rows' loss is an error.

The loss comes from the layouts and from the transforms. Layouts, and transforms that declare what they do, are checked
when `Batches` is made. Any other transform is judged by each batch that it returns.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from agnostic_data.errors import DataError, listing
from agnostic_data.formats.counting import describes_call
from agnostic_data.formats.format import BatchView, Format
from agnostic_data.formats.transforms import Transform
from agnostic_data.layouts.layout import Layout


class Changes(NamedTuple):
    """What the transforms do to a batch, as far as a format must care."""

    added: Collection[str]  # The new fields.
    chooses_targets: bool  # The targets are the transforms' own, whatever the layout planned.
    weighted: bool = False  # Some weight is neither 0 nor 1.
    unlearned: bool = False  # More weights are 0 than the layout planned.
    unshifted: bool = False  # Each target is the token in its own place.


def declared_changes(transforms: Sequence[Transform]) -> Changes:
    """What the last transforms say that they do. One that says nothing may undo whatever came before it."""
    added: list[str] = []
    weighted = False
    for transform in reversed(transforms):
        names = getattr(transform, "adds", None)
        if not (isinstance(names, tuple) and describes_call(transform, "adds")):
            break
        added += names
        weighted |= getattr(transform, "weighs_targets", False) is True
    return Changes(added, "noise_mask" in added or "labels" in added, weighted)


def snapshot(format: Format, batch: BatchView) -> BatchView:
    """What `observed_changes` needs from before the transforms. It is a copy, since they may write to the arrays."""
    names = ("input_ids", "targets") * format.shifts_targets + ("loss_weights",) * (not format.marks_learned)
    return {name: batch[name].copy() for name in names}


def observed_changes(format: Format, before: BatchView, after: BatchView, added: Collection[str]) -> Changes:
    """What the transforms did to one batch. It doesn't look for what the format would express anyway."""
    weights = np.asarray(after.get("loss_weights", 1))
    return Changes(
        added,
        chooses_targets="noise_mask" in added,
        weighted=not format.keeps_weights and bool(((weights != 0) & (weights != 1)).any()),
        unlearned=not format.marks_learned and bool((weights == 0).sum() > (before["loss_weights"] == 0).sum()),
        unshifted=format.shifts_targets and "noise_mask" not in after and _are_unshifted(before, after, weights != 0),
    )


def check_rows(format: Format, layout: Layout) -> None:
    """Refuse a layout that has tokens which must not be learned, if the format's model would learn them."""
    if format.marks_learned:
        return
    if layout.context:
        raise _unmarked(format, "the targets that overlapping rows share", 'Pass overlap="learn", or leave')
    kind = layout.table.parts.corpus_type.kind
    if format.has_keys:  # These formats mark the padding and the first prompt.
        if kind == "chat":
            raise _unmarked(format, "what a chat has between and after its replies")
    elif kind != "text":
        raise _unmarked(format, "the prompts")
    elif not layout.train_on_padding and _has_padding_as_a_target(layout):
        raise _unmarked(format, "the padding", 'Use ad.blocks with tail="drop" and no isolate, or leave')


def check_filler(format: Format) -> None:
    """Refuse a short last batch, if the format's model would learn its filler."""
    if not format.has_keys:
        raise _unmarked(format, "the filler rows of a short last batch", 'Pass last="drop", or leave')


def check_changes(format: Format, changes: Changes) -> None:
    """Refuse what the transforms do, if the model would not get it."""
    added, name = changes.added, f'format="{format.name}"'
    has_noise = "noise_mask" in added
    if format.structure.has_context and changes.chooses_targets:
        raise DataError(
            'A transform chooses targets of its own, so overlap="context" can\'t score each token once. '
            'Leave stride= out, or pass overlap="learn".'
        )
    if has_noise and format.loses_from_noise:
        raise DataError(
            f"A transform masks some tokens, and {name} leaves out {format.loses_from_noise}. "
            "Leave format= out, and learn the targets by their loss_weights."
        )
    if changes.weighted and not format.keeps_weights:
        raise DataError(
            f"A transform gives loss_weights other than 0 and 1, and {name} has no place for them. "
            f"Leave format= out{_or_extras(format)}, and weigh the loss."
        )
    if changes.unlearned:
        raise _unmarked(format, "the targets to which a transform gives the weight 0")
    if added and not format.has_keys:
        raise DataError(
            f"A transform adds {listing(added)}, and {name} has no place for that. "
            "Leave format= out, or return only the six fields from the last transform."
        )
    if "labels" in added and "labels" in format.own_keys:
        raise DataError(f"A transform adds 'labels', which {name} makes itself. Leave format= out.")
    if changes.unshifted:
        raise DataError(
            f"A transform made the targets equal to the inputs, and {name} moves them one place to the right. "
            'To keep them in place, add a "noise_mask" that marks the learned places to what it returns. '
            "For a causal model, leave the targets as they were."
        )
    # No position_ids would suit every model: BERT counts from 0, and RoBERTa from 2.
    if has_noise and format.shifts_targets and format.structure.left and "position_ids" not in added:
        raise DataError(
            "A masked LM such as BERT counts positions from a row's first column, so padding on the left moves its "
            'tokens. Pass side="right" to ad.pad, or add a transform that returns "position_ids".'
        )


def _unmarked(format: Format, what: str, leave: str = "Leave") -> DataError:
    return DataError(
        f'format="{format.name}" can\'t say which targets are learned, so {what} would be learned too. '
        f"{leave} format= out{_or_extras(format)}, and weigh the loss by loss_weights."
    )


def _or_extras(format: Format) -> str:
    return ' or pass extras=["loss_weights"]' if format.has_keys else ""


def _has_padding_as_a_target(layout: Layout) -> bool:
    """An isolated document's last token has no target, and nor has that of a last row which the tokens just fill."""
    if layout.isolate or layout.stats.fill < 1:
        return True
    return layout.num_rows > 0 and bool(layout.pieces(np.array([layout.num_rows - 1])).sizes.sum() <= layout.length)


def _are_unshifted(before: BatchView, after: BatchView, learned: np.ndarray) -> bool:
    """Whether the learned targets are the inputs from before or after the transforms, and not the next tokens."""
    if not all(np.shape(after.get(name, ())) == before["targets"].shape for name in (*before, "loss_weights")):
        return False
    targets = np.asarray(after["targets"])[learned]

    def are(*fields: np.ndarray) -> bool:
        return any(np.array_equal(np.asarray(field)[learned], targets) for field in fields)

    ids = after["input_ids"]
    return not are(before["targets"]) and are(before["input_ids"], ids) and not are(np.roll(ids, -1, axis=1))
