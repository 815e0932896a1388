"""The lists that stand beside a record's ids: which ids are padding, which are learned, and where documents start."""

from typing import Any

import numpy as np

from agnostic_data.errors import RecordError, advise, counted, excerpt
from agnostic_data.schemas.fields import Field, optional
from agnostic_data.store.tokenized import IGNORED

MASK_KEYS = ("completion_mask", "assistant_masks", "loss_mask")
# A companion is a list that describes a record's ids.
COMPANION_KEYS = ("labels", *MASK_KEYS, "attention_mask", "seq_lengths", "position_ids")


def whole_numbers(value: Any) -> np.ndarray | None:
    """`value` as int64, if it is a flat list of whole numbers. Booleans and floats such as 1.0 count."""
    try:
        numbers = np.asarray(value)
    except ValueError:
        return None
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        return None
    if numbers.dtype.kind == "f" and not ((numbers == numbers.round()) & (abs(numbers) < 2**53)).all():
        return None
    return numbers.astype(np.int64)


def one_for_each(value: Any, field: Field, num_ids: int) -> np.ndarray:
    """A field's numbers, of which there must be one for each id."""
    numbers = whole_numbers(value)
    if numbers is None:
        raise RecordError(f"the field {field!r} is {excerpt(value)}, not a list of whole numbers. Fix the record.")
    if len(numbers) != num_ids:
        raise RecordError(
            f"the field {field!r} has {counted(len(numbers), 'value')} for {counted(num_ids, 'id')}. "
            "Give it one for each id."
        )
    return numbers


def learned_by_mask(value: Any, field: Field, num_ids: int) -> np.ndarray:
    """For each id, whether a mask of ones and zeros marks it as learned."""
    mask = one_for_each(value, field, num_ids)
    if len(others := mask[(mask != 0) & (mask != 1)]):
        raise RecordError(
            f"the field {field!r} holds {others[0]}, but a mask holds only 0 and 1. If these are labels, pass "
            f"{advise(f'schema=ad.Tokens(labels={field!r})')}."
        )
    return mask == 1


def are_shifted(labels: np.ndarray, ids: np.ndarray) -> bool:
    """Whether each label is the id after its own, as in the `x` and `y` of a training loop."""
    given = labels[:-1] != IGNORED
    return bool(given.any() and (labels[:-1] == ids[1:])[given].all())


def is_number_list(value: Any) -> bool:
    """Whether this is a list of several numbers, or of lists of them. A `tf.train.Example` keeps a scalar as a list."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    while isinstance(value, list):
        value = next((item for item in value if item is not None and item != []), None)
    return isinstance(value, int | float)


def has_a_mask(record: Any) -> bool:
    """Whether the record says which of its ids to learn."""
    labels = whole_numbers(optional(record, "labels"))
    return (labels is not None and IGNORED in labels) or whole_numbers(optional(record, *MASK_KEYS)) is not None


def runs_of(learned: np.ndarray) -> np.ndarray:
    """``[runs, 2]``: the start and stop of each run of True.

    >>> runs_of(np.array([True, False, True, True])).tolist()
    [[0, 1], [2, 4]]
    """
    padded = np.concatenate([[False], learned, [False]])
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2)


def numbered_by_lengths(value: Any, num_ids: int) -> np.ndarray | None:
    """For each id of a packed row, its document's number. None unless `value` lists lengths that fit the ids."""
    lengths = whole_numbers(value)
    if lengths is None or not ((lengths >= 0) & (lengths <= num_ids)).all() or lengths.sum() != num_ids:
        return None
    return np.repeat(np.arange(len(lengths)), lengths)


def numbered_by_positions(value: Any, num_ids: int) -> np.ndarray | None:
    """For each id, its document's number, found from positions that are 0 where a document starts."""
    positions = whole_numbers(value)
    return None if positions is None or len(positions) != num_ids else np.cumsum(positions == 0)
