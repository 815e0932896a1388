"""Fields that hold a list of numbers in each record, such as ids, labels and masks, as flat arrays."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.errors import RecordError, advise, counted, excerpt
from agnostic_data.ragged import offsets_of, ranges
from agnostic_data.schemas.fields import Field, are_missing, each, key_of, lengths_of, required, suspecting, values_at
from agnostic_data.sources.blocks import MISSING, Block
from agnostic_data.store.token_columns import joined_values
from agnostic_data.store.tokenized import checked_ids


class Lists:
    """Lists in one array: list i is ``flat[offsets[i]:offsets[i + 1]]``."""

    def __init__(self, flat: np.ndarray, offsets: np.ndarray) -> None:
        self.flat, self.offsets, self.lengths = flat, offsets, offsets[1:] - offsets[:-1]

    @classmethod
    def of(cls, arrays: Sequence[Any]) -> "Lists":
        return cls(np.concatenate(arrays), offsets_of(lengths_of(arrays)))

    @classmethod
    def join(cls, parts: Sequence["Lists"]) -> "Lists":
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.flat for part in parts]), offsets_of(lengths))

    def __getitem__(self, which: slice | np.ndarray) -> "Lists":
        starts, lengths = self.offsets[:-1][which], self.lengths[which]
        offsets = offsets_of(lengths)
        if isinstance(which, slice) and len(starts):
            return Lists(self.flat[starts[0] : starts[0] + offsets[-1]], offsets)
        return Lists(self.flat[ranges(starts, lengths)], offsets)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Each list's sum, given a number for each item."""
        return self._reduce(np.add, values, np.int64)

    def any(self, flags: np.ndarray) -> np.ndarray:
        """Whether each list has an item that is flagged."""
        return self._reduce(np.logical_or, flags, bool)

    def _reduce(self, function: np.ufunc, values: np.ndarray, dtype: type) -> np.ndarray:
        results: np.ndarray = np.zeros(len(self.lengths), dtype)
        filled = self.lengths > 0  # `reduceat` gives an empty list its neighbour's item.
        results[filled] = function.reduceat(values, self.offsets[:-1][filled], dtype=dtype)
        return results

    def where(self, kept: np.ndarray) -> "Lists":
        """Without the items that are not kept."""
        return self if kept.all() else Lists(self.flat[kept], offsets_of(self.sums(kept)))

    def owners(self, places: np.ndarray) -> np.ndarray:
        """The list that each of these places in `flat` lies in."""
        return self.offsets.searchsorted(places, "right") - 1


class Disagreement(Exception):
    """A block's records need different ways of reading, so those with each answer must be read by themselves."""

    def __init__(self, answers: np.ndarray) -> None:
        self.answers = answers


def agreed(answers: np.ndarray) -> bool:
    """The answer that every record gives. With this, code for a block can branch as if it had one record."""
    if (count := np.count_nonzero(answers)) not in (0, len(answers)):
        raise Disagreement(answers)
    return bool(count)


class FieldValues:
    """One field of a block's records. Where the block has it as an array, no Python lists are made."""

    def __init__(self, block: Block, field: Field) -> None:
        self._block, self.field = block, field
        key = key_of(block, field)
        self._is_absent = key is MISSING and "." not in str(field)
        found = None if key is None or key is MISSING else block.number_lists(key)
        self._key, self._lists = key, found and Lists(*found)

    @cached_property
    def values(self) -> list[Any]:
        return values_at(self._block, self.field)

    def required(self) -> "FieldValues":
        if self._lists is None and (missing := are_missing(self.values)).any():
            required(self._block.record(int(missing.argmax())), self.field)
        return self

    @cached_property
    def is_given(self) -> bool:
        """Whether the records have the field, and it is not null."""
        if self._lists or self._is_absent:
            return not self._is_absent
        return agreed(each(lambda value: value is not None and value is not MISSING, self.values))

    @cached_property
    def is_list(self) -> bool:
        if self._lists or self._is_absent:
            return not self._is_absent
        return agreed(each(lambda value: isinstance(value, list), self.values))

    def counts(self) -> np.ndarray | None:
        """The values, if they are whole numbers and not negative."""
        if self._lists or not agreed(each(lambda value: type(value) is int and value >= 0, self.values)):
            return None
        return np.array([min(value, 2**62) for value in self.values])

    def list_lengths(self) -> np.ndarray:
        """The length of each value that `is_number_list`, and 0 for the others."""
        if self._lists:
            return np.where(self._lists.lengths > 1, self._lists.lengths, 0)
        if not any(issubclass(kind, list) for kind in set(map(type, self.values))):
            return np.zeros(len(self.values), np.int64)
        return np.array([len(value) if is_number_list(value) else 0 for value in self.values])

    def ids(self, padding: int | None = None) -> Lists:
        """The values as token ids, without any that equal `padding`."""
        what, lists = f"the field {self.field!r}", self._lists
        if lists is None or lists.flat.dtype.kind not in "iu":
            with suspecting(self._block, lambda: [type(value) is not list for value in self.values]):
                return Lists.of([checked_ids(value, what, padding) for value in self.values])
        ids = lists if padding is None else lists.where(lists.flat != padding)
        with suspecting(self._block, lambda: ids.any(ids.flat < 0)):
            return Lists(checked_ids(ids.flat, what), ids.offsets)

    @cached_property
    def numbers(self) -> Lists | None:
        """The values, if they are flat lists of whole numbers. Booleans and floats such as 1.0 count."""
        if (lists := self._lists) is None:
            arrays = list(map(whole_numbers, self.values))
            return Lists.of(arrays) if agreed(each(lambda array: array is not None, arrays)) else None
        if lists.flat.dtype.kind != "f":
            return lists
        return None if agreed(lists.any(~_are_whole(lists.flat))) else Lists(lists.flat.astype(np.int64), lists.offsets)

    def one_for_each(self, ids: Lists) -> np.ndarray:
        """The numbers, of which there must be one for each id."""
        if self.numbers is None:
            found = excerpt(self.values[0])
            raise RecordError(f"the field {self.field!r} is {found}, not a list of whole numbers. Fix the record.")
        return self.checked(self.numbers, ids)

    def checked(self, lists: Lists, ids: Lists) -> np.ndarray:
        """The items of this field's `lists`, of which there must be one for each id."""
        if (lists.lengths != ids.lengths).any():
            raise RecordError(
                f"the field {self.field!r} has {counted(len(lists.flat), 'value')} for "
                f"{counted(len(ids.flat), 'id')}. Give it one for each id."
            )
        return lists.flat

    def rows(self, shape: tuple[int, ...]) -> Lists:
        """The values, which must be lists of numbers, or of rows that have this `shape`. They keep their type."""
        lists = self.required()._lists
        if lists is None and self._key not in (None, MISSING) and (typed := self._block.typed_lists(self._key)):
            lists = Lists(*typed)
        if lists is not None and lists.flat.shape[1:] == shape:
            return lists
        arrays = [checked_rows(value, self.field, shape) for value in self.values]
        return Lists(joined_values(arrays), offsets_of(lengths_of(arrays)))

    def as_weights(self, ids: Lists) -> np.ndarray:
        """A mask's weight for each id. One above 1 is more likely a label, unless the field's name says otherwise."""
        weights = self.checked(self.rows(()), ids)
        most = np.finfo(np.float32).max if re.search("loss|weight", str(self.field).lower()) else 1
        if not (fit := (weights >= 0) & (weights <= most)).all():
            raise RecordError(
                f"the field {self.field!r} holds {weights[~fit][0]}, but a mask holds only 0 and 1, or weights between "
                f"them. If these are labels, pass {advise(f'schema=ad.Tokens(labels={self.field!r})')}."
            )
        return weights


def checked_rows(value: Any, field: Field, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """One record's list of numbers, or of rows of numbers, which must have this `shape` if one is given."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise RecordError(f"the rows of the field {field!r} differ in length. Give each the same.") from None
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or 0 in array.shape[1:]:
        remedy = f"Fix the record, or put a number in place of each null with {advise('map=')}."
        raise RecordError(f"the field {field!r} is {excerpt(value)}, not a list of numbers. {remedy}")
    if not len(array):
        if shape is None:
            raise RecordError(f"the field {field!r} is empty, and the first record must show its shape. Move it down.")
        return np.zeros((0, *shape), bool)
    if shape is not None and array.shape[1:] != shape:
        found, wanted = (
            f"a row of {counted(one[0], 'number')}" if one else "a number" for one in (array.shape[1:], shape)
        )
        raise RecordError(f"the field {field!r} has {found} for each id, and the first record's has {wanted}. Fix one.")
    if isinstance(value, list) and array.dtype == np.float64:  # They have no type of their own, so take a batch's.
        if (np.isfinite(array) & (abs(array) > np.finfo(np.float32).max)).any():
            raise RecordError(f"the field {field!r} holds a number that is too large for float32. Scale it down.")
        return array.astype(np.float32)
    return array


def whole_numbers(value: Any) -> np.ndarray | None:
    """`value` as int64, if it is a flat list of whole numbers. Booleans and floats such as 1.0 count."""
    try:
        numbers = np.asarray(value)
    except ValueError:
        return None
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        return None
    return None if numbers.dtype.kind == "f" and not _are_whole(numbers).all() else numbers.astype(np.int64)


def _are_whole(floats: np.ndarray) -> np.ndarray:
    return (floats == floats.round()) & (abs(floats) < np.float64(2**53))


def is_number_list(value: Any) -> bool:
    """Whether this is a list of several numbers, or of lists of them. A `tf.train.Example` keeps a scalar as a list."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    while isinstance(value, list):
        value = next((item for item in value if item is not None and item != []), None)
    return isinstance(value, int | float)
