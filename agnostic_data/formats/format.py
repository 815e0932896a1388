"""What a batch format is. The built-in formats are listed in formats.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.formats.mask_rules import Kind
from agnostic_data.layouts.frame import Frame
from agnostic_data.layouts.layout import Layout

# A batch that is only read. Unlike the dict that a transform gets, it may build a field when that is first read.
BatchView = Mapping[str, np.ndarray]
# Gives document numbers: one for each cell if its argument is True, else one for each sequence.
Documents = Callable[[bool], np.ndarray]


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

    @classmethod
    def of(cls, layouts: list[Layout], is_cut: bool = False) -> "RowStructure":
        packed = any(layout.packed for layout in layouts)
        continues = is_cut or any(layout.continues for layout in layouts)
        caps = [layout.trim.max_response or 0 for layout in layouts]
        has_context = any(layout.context for layout in layouts)
        return cls(layouts[0].frame, packed, continues, layouts[0].left, max(caps) if all(caps) else None, has_context)


class Format(ABC):
    """Turns the kernel's fields into the batch that one kind of model takes.

    A format asks for a field by reading it in `make`. The kernel builds only the fields that are read.
    """

    name: str | None = None  # What the user called it.
    fixed_shapes = True  # Whether a batch's size and width settle the shape of everything in it.
    model_arguments = True  # Whether the keys can be handed to a model as keyword arguments.
    mask_kind: Kind = "causal"  # The attention that this format's models use.
    changes_targets = False  # Whether `count_targets` can differ from the number of targets that the layout planned.
    predicts_in_place = False  # Whether its model predicts each token in its own column, a segment's first included.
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
    def make(self, batch: BatchView, documents: Documents) -> Any:
        """The formatted batch, from fields of shape ``[sequences, width]``. Its arrays keep that first axis."""

    def weights(self, batch: BatchView) -> dict[str, np.ndarray]:
        """What ``extras=["loss_weights"]`` adds to the formatted batch. It lines up with what the model learns."""
        return {"loss_weights": batch["loss_weights"]}

    def complete(self, formatted: Any, in_micro_batches: bool) -> Any:
        """Add what describes a whole forward pass. This runs last, after any split into micro-batches."""
        return formatted

    def count_targets(self, batch: BatchView, documents: Documents) -> int:
        """How many targets the model will learn from these fields."""
        return int((batch["loss_weights"] != 0).sum())


def weights_in_place(batch: BatchView) -> np.ndarray:
    """Each token's weight in its own column. No column predicts a segment's first, so it has 1 unless it is given."""
    is_response = (batch["segment_ids"] > 0) & ~batch["condition_mask"]
    return np.where(batch["positions"] == 0, is_response, np.roll(batch["loss_weights"], 1, axis=1))


def padding_mask(is_token: np.ndarray) -> np.ndarray:
    """1 at tokens and 0 at padding. A row with no tokens gets a 1 at its end, since some kernels would give NaN."""
    mask = is_token.astype(np.int32)
    mask[~is_token.any(axis=1), -1] = 1
    return mask
