"""What a batch format is, and what it refuses. The formats themselves are in builtin.py.

A format that can't express the rows' loss is an error. The loss comes from the layouts and from the transforms.
Layouts, and transforms that declare what they do, are checked when `Batches` is made. Any other transform is judged by
each batch that it returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.errors import DataError, advise, listing
from agnostic_data.formats.masks import Kind
from agnostic_data.layouts.frame import Frame
from agnostic_data.layouts.layout import Layout

# A batch that is only read. Unlike the dict that a transform gets, it may build a field when that is first read.
BatchView = Mapping[str, np.ndarray]
# Gives document numbers: one for each cell if its argument is True, else one for each sequence.
DocumentNumbers = Callable[[bool], np.ndarray]


class RowStructure(NamedTuple):
    """What is true of every row of a run.

    A format chooses its keys from this and not from the data, so every step and every rank has the same keys.
    """

    frame: Frame
    packed: bool  # A sequence may hold several segments.
    continues: bool  # A sequence's last cell may have a target.
    left: bool  # The padding is on the left.
    max_response: int | None = None  # The longest response, if every layout caps them.
    has_context: bool = False  # Rows overlap, and the tokens that they share are learned only once.
    multiple_of: int = 1  # Each segment starts at a multiple of this column.

    @classmethod
    def of(cls, layouts: list[Layout], is_cut: bool = False) -> "RowStructure":
        packed = any(layout.packed for layout in layouts)
        continues = is_cut or any(layout.continues for layout in layouts)
        caps = [layout.trim.max_response or 0 for layout in layouts]
        has_context = any(layout.context for layout in layouts)
        longest, multiple = max(caps) if all(caps) else None, max(layout.multiple_of for layout in layouts)
        return cls(layouts[0].frame, packed, continues, layouts[0].left, longest, has_context, multiple)


class Changes(NamedTuple):
    """What the transforms do to a batch, as far as a format must care."""

    added: Collection[str]  # The new fields.
    chooses_targets: bool  # The targets are the transforms' own, whatever the layout planned.
    weighted: bool = False  # Some weight is neither 0 nor 1.
    unlearned: bool = False  # More weights are 0 than the layout planned.
    unshifted: bool = False  # Each target is the token in its own place.


class Format(ABC):
    """Turns the fields into the batch that one kind of model takes.

    A format asks for a field by reading it in `make`. Only the fields that are read are built.
    """

    name: str | None = None  # What the user called it.
    fixed_shapes = True  # Whether a batch's size and width settle the shape of everything in it.
    model_arguments = True  # Whether the keys can be handed to a model as keyword arguments.
    mask_kind: Kind = "causal"  # The attention that this format's models use.
    changes_targets = False  # Whether `count_targets` can differ from the number of targets that the layout planned.
    predicts_in_place = False  # Whether its model predicts each token in its own column, a segment's first included.
    values_in_place = False  # Whether `make` and `aligned` get a token's values at that token, and not at its target.
    is_regression = False  # Whether each row has a label that is a float.
    runs_user_code = False
    needs_whole_rows = False  # Whether a row means nothing once it is cut into shorter ones.
    keeps_weights = False  # Whether the values of `loss_weights` reach the user, and not only which of them are 0.
    marks_learned = True  # Whether its batches say which targets are learned.
    loses_from_noise: str | None = None  # What a model needs to learn from masked tokens, and this format leaves out.
    shifts_targets = False  # Whether it takes each target for the next token, unless the batch has a `noise_mask`.
    has_keys = True  # Whether the batch is a dict, which extras can join.
    own_keys: tuple[str, ...] = ()  # The names that mean something to this format, so that no extra may have them.
    columns: tuple[str, ...] = ()  # The columns that `make` reads.

    def __init__(self, structure: RowStructure) -> None:
        self.structure = structure

    def check_layout(self, layout: Layout) -> None:  # noqa: B027 (most formats suit every layout)
        """Raise a DataError if this format can't express the layout's rows."""

    def report_filler(self, layouts: list[Layout], has_filler_rows: bool) -> None:  # noqa: B027 (most formats mark it)
        """Raise a DataError if there are filler rows, and this format can't tell them from data."""

    @abstractmethod
    def make(self, batch: BatchView, documents: DocumentNumbers) -> Any:
        """The formatted batch, from fields of shape ``[sequences, width]``. Its arrays keep that first axis."""

    def weights(self, batch: BatchView) -> dict[str, np.ndarray]:
        """What ``extras=["loss_weights"]`` adds to the formatted batch. It lines up with what the model learns."""
        return self.aligned(batch, "loss_weights", 0)

    def aligned(self, batch: BatchView, name: str, blank: int) -> dict[str, np.ndarray]:
        """What a field with a value for each token adds to the formatted batch. `blank` stands for no value."""
        return {name: batch[name]}

    def complete(self, formatted: Any, in_micro_batches: bool) -> Any:
        """Add what describes a whole forward pass. This runs last, after any split into micro-batches."""
        return formatted

    def count_targets(self, batch: BatchView, documents: DocumentNumbers) -> int:
        """How many targets the model will learn from these fields."""
        return int((batch["loss_weights"] != 0).sum())

    def snapshot(self, batch: BatchView) -> BatchView:
        """What `observed_changes` needs from before the transforms. It is a copy, since they may write to arrays."""
        names = ("input_ids", "targets") * self.shifts_targets + ("loss_weights",) * (not self.marks_learned)
        return {name: batch[name].copy() for name in names}

    def observed_changes(self, before: BatchView, after: BatchView, added: Collection[str]) -> Changes:
        """What the transforms did to one batch. It doesn't look for what the format would express anyway."""
        weights = np.asarray(after.get("loss_weights", 1))
        return Changes(
            added,
            chooses_targets="noise_mask" in added,
            weighted=not self.keeps_weights and bool(((weights != 0) & (weights != 1)).any()),
            unlearned=not self.marks_learned and bool((weights == 0).sum() > (before["loss_weights"] == 0).sum()),
            unshifted=self.shifts_targets and "noise_mask" not in after and _are_unshifted(before, after, weights != 0),
        )

    def check_learned(self, layout: Layout) -> None:
        """Refuse a layout that has tokens which must not be learned, if this format's model would learn them."""
        if self.marks_learned:
            return
        if layout.context:
            raise self._unmarked("the targets that overlapping rows share", f"Pass {advise(overlap='learn')}, or leave")
        kind = layout.info.corpus_type.kind
        if self.has_keys:  # These formats mark the padding and the first prompt.
            if kind == "chat":
                raise self._unmarked("what a chat has between and after its replies")
        elif kind != "text":
            raise self._unmarked("the prompts")
        elif not layout.train_on_padding and layout.has_padding_targets:
            raise self._unmarked(
                "the padding", f"Use {advise('ad.blocks')} with {advise(tail='drop')} and no isolate, or leave"
            )

    def check_filler(self) -> None:
        """Refuse a short last batch, if this format's model would learn its filler."""
        if not self.has_keys:
            raise self._unmarked("the filler rows of a short last batch", f"Pass {advise(last='drop')}, or leave")

    def check_changes(self, changes: Changes) -> None:
        """Refuse what the transforms do, if the model would not get it."""
        added, name = changes.added, advise(format=self.name)
        has_noise = "noise_mask" in added
        if self.structure.has_context and changes.chooses_targets:
            raise DataError(
                f"A transform chooses targets of its own, so {advise(overlap='context')} can't score each token "
                f"once. Leave {advise('stride=')} out, or pass {advise(overlap='learn')}."
            )
        if has_noise and self.loses_from_noise:
            raise DataError(
                f"A transform masks some tokens, and {name} leaves out {self.loses_from_noise}. Leave "
                f"{advise('format=')} out, and learn the targets by their loss_weights."
            )
        if changes.weighted:
            self.check_weights("A transform gives")
        if changes.unlearned:
            raise self._unmarked("the targets to which a transform gives the weight 0")
        if added and not self.has_keys:
            raise DataError(
                f"A transform adds {listing(added)}, and {name} has no place for that. Leave {advise('format=')} "
                "out, or return only the six fields from the last transform."
            )
        if "labels" in added and "labels" in self.own_keys:
            raise DataError(f"A transform adds 'labels', which {name} makes itself. Leave {advise('format=')} out.")
        if changes.unshifted:
            raise DataError(
                f"A transform made the targets equal to the inputs, and {name} moves them one place to the right. "
                'To keep them in place, add a "noise_mask" that marks the learned places to what it returns. '
                "For a causal model, leave the targets as they were."
            )
        # No position_ids would suit every model: BERT counts from 0, and RoBERTa from 2.
        if has_noise and self.shifts_targets and self.structure.left and "position_ids" not in added:
            raise DataError(
                "A masked LM such as BERT counts positions from a row's first column, so padding on the left moves "
                f"its tokens. Pass {advise(side='right')} to {advise('ad.pad')}, or add a transform that returns "
                '"position_ids".'
            )

    def check_weights(self, cause: str) -> None:
        """Refuse weights other than 0 and 1, if the model would not get them."""
        if not self.keeps_weights:
            raise DataError(
                f"{cause} loss_weights other than 0 and 1, and {advise(format=self.name)} has no place for them. Leave "
                f"{advise('format=')} out{self._or_extras()}, and weigh the loss."
            )

    def _unmarked(self, what: str, leave: str = "Leave") -> DataError:
        return DataError(
            f"{advise(format=self.name)} can't say which targets are learned, so {what} would be learned too. "
            f"{leave} {advise('format=')} out{self._or_extras()}, and weigh the loss by loss_weights."
        )

    def _or_extras(self) -> str:
        return (" or pass " + advise('extras=["loss_weights"]')) if self.has_keys else ""


def weights_in_place(batch: BatchView) -> np.ndarray:
    """Each token's weight in its own column. No column predicts a segment's first, so it has the next one's, or 1."""
    weights, is_response = batch["loss_weights"], (batch["segment_ids"] > 0) & ~batch["condition_mask"]
    return np.where(batch["positions"] == 0, is_response * np.where(weights, weights, 1), np.roll(weights, 1, axis=1))


def padding_mask(is_token: np.ndarray) -> np.ndarray:
    """1 at tokens and 0 at padding. A row with no tokens gets a 1 at its end, since some kernels would give NaN."""
    mask = is_token.astype(np.int32)
    mask[~is_token.any(axis=1), -1] = 1
    return mask


def _are_unshifted(before: BatchView, after: BatchView, learned: np.ndarray) -> bool:
    """Whether the learned targets are the inputs from before or after the transforms, and not the next tokens."""
    if not all(np.shape(after.get(name, ())) == before["targets"].shape for name in (*before, "loss_weights")):
        return False
    targets = np.asarray(after["targets"])[learned]

    def are(*fields: np.ndarray) -> bool:
        return any(np.array_equal(np.asarray(field)[learned], targets) for field in fields)

    ids = after["input_ids"]
    return not are(before["targets"]) and are(before["input_ids"], ids) and not are(np.roll(ids, -1, axis=1))
