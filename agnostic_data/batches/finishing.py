"""From a step's fields to what the user gets: transforms, then the format, then micro-batches."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from agnostic_data.batches.fields import BUILT_IN, FIELDS, Extras, Fields
from agnostic_data.batches.token_values import TARGET_INDEX, blank_of
from agnostic_data.errors import DataError, a_type, advise, excerpt, listing, suggest
from agnostic_data.formats.arrays import map_arrays, with_id_dtype
from agnostic_data.formats.builtin import format_for
from agnostic_data.formats.format import BatchView, Changes, DocumentNumbers, Format
from agnostic_data.formats.transforms import (
    Random,
    Transform,
    checked_transforms,
    declared_changes,
    declared_count,
    only_adds,
)
from agnostic_data.layouts.layout import Layout
from agnostic_data.store.token_columns import (
    LABELS,
    WEIGHTS,
    common_type,
)
from agnostic_data.store.tokenized import SIDES


class Finisher:
    """Turns one step's fields into the user's batch.

    The batch is ``formatted(transformed(fields, epoch, places), fields)``. The methods take the step's `epoch` and
    the `places` of its rows, from which transforms draw their random numbers.

    Args:
        sources: Each source's layout by its name, which is "" outside a mixture.
        seed: The run's seed.
        transform: The argument of `Batches`, as the user gave it. So are `format` and `extras`.
        format: A format's name, a function or None.
        accumulate: The number of micro-batches, if there are any.
        extras: The names of the extras.
        lengths: Each length that rows may have, in rising order. This finisher is for the first; see `for_length`.
    """

    def __init__(
        self,
        sources: Mapping[str, Layout],
        seed: int,
        transform: Any,
        format: Any,
        accumulate: int | None,
        extras: Any,
        lengths: tuple[int, ...],
    ) -> None:
        layouts = list(sources.values())
        self._checked_transforms = partial(checked_transforms, transform, layouts)
        self._transforms = self._checked_transforms(lengths[0])
        makes_arguments = any(getattr(one, "model_arguments", False) is True for one in self._transforms)
        if makes_arguments and isinstance(format, str):
            if format != "transformers":
                raise DataError(
                    f"{advise(format=format)} can't follow a transform that makes labels. Leave "
                    f"{advise('format=')} out."
                )
            format = None  # The transform has done this format's work.
        self.extra_names = _checked_names(extras)
        self.format = format_for(format, layouts, lengths != (layouts[0].length,), "loss_weights" in self.extra_names)
        self.model_arguments = makes_arguments or self.format.model_arguments
        changes = declared_changes(self._transforms)
        in_place = self.format.values_in_place or "noise_mask" in changes.added
        self.extras = _extras_for(self.extra_names, self.format, sources, in_place)
        if self.format.shifts_targets and not (self._transforms or self.format.structure.continues):
            self.extras = self.extras._replace(as_labels=True)
        if self.extra_names and not (self.format.has_keys or self._transforms):
            raise DataError(
                f"{advise(format=format)} has no place for extras, and no transform reads them. Leave "
                f"{advise('format=')} out."
            )
        self._check_changes(changes)
        self._drops_weights = changes.chooses_targets and not changes.weighted
        if any(WEIGHTS in layout.info.token_columns for layout in layouts):
            self._check_weights()
        self._seed = seed
        self._two_sides = layouts[0].sequences_per_row == 2
        self.accumulate = accumulate
        self.runs_user_code = bool(self._transforms) or self.format.runs_user_code
        self._only_formats = not (self.runs_user_code or self._two_sides or self.extra_names or accumulate)
        self._by_length = {lengths[0]: self}
        for length in lengths:  # So that a transform refuses a bad length now, and not in the middle of a run.
            self.for_length(length)

    @property
    def changes_targets(self) -> bool:
        """Whether `count_targets` can differ from the number of targets that the layout planned."""
        format = self.format
        return not all(map(only_adds, self._transforms)) or format.changes_targets or format.predicts_in_place

    def for_length(self, length: int) -> "Finisher":
        """The finisher for rows of this length. A transform's `check` may give another transform for each."""
        if length not in self._by_length:
            other = copy.copy(self)
            other._transforms = self._checked_transforms(length)
            self._by_length[length] = other
        return self._by_length[length]

    def transformed(self, fields: Fields, epoch: int, places: np.ndarray) -> list[BatchView]:
        """The fields after the transforms: one batch, or one for each side of a padded preference."""
        if not (self._transforms or self._two_sides):
            return [fields]  # Not copied to a dict, which would build the fields that the format never reads.
        return [self._transform(side, random) for side, random in self._sides(fields, epoch, places)]

    def formatted(self, sides: list[BatchView], fields: Fields, id_dtype: Any = np.int32) -> Any:
        """The batch as the user gets it, with ids of the type `id_dtype`. `sides` are `fields` after the transforms."""
        if fields.reader.weighted:  # A stream may have had no weights at its start.
            self._check_weights()
        if self._only_formats:
            return with_id_dtype(self.format.complete(self.format.make(fields, fields.documents), False), id_dtype)
        if self.format.runs_user_code:  # The user's function gets the ids in that type, and what it returns is kept.
            sides, id_dtype = with_id_dtype(sides, id_dtype), np.int32
        batch = self._format_sides(sides, fields) if self._two_sides else self._format(sides[0], fields.documents)
        if self.accumulate is not None:
            batch = map_arrays(partial(self._in_micro_batches, fields.shape[0] // len(sides)), batch)
        return with_id_dtype(self.format.complete(batch, self.accumulate is not None), id_dtype)

    def count_targets(self, fields: Fields, epoch: int, places: np.ndarray) -> int:
        """The divisor of the loss: what a transform says it is, or else how many targets are left to learn."""
        return sum(self._count(side, random, fields.documents) for side, random in self._sides(fields, epoch, places))

    def _check_weights(self) -> None:
        if self._drops_weights:
            raise DataError(
                "These documents have weights, and a transform chooses targets of its own, which would all weigh 1. "
                f"Remove the weights with {advise('map=')}, or keep a record's as a column with {advise('columns=')}."
            )
        self.format.check_weights("These documents have")

    def _check_changes(self, changes: Changes) -> None:
        self.format.check_changes(changes)
        stays_aligned = self.extras.in_place and "labels" not in changes.added
        if self.extras.by_token and changes.chooses_targets and not stays_aligned:
            raise DataError(
                f"A transform chooses targets of its own, so {listing(sorted(self.extras.by_token))} would stand at "
                'other tokens. Leave that out of extras. If no token moves, give the transform adds = ("noise_mask",).'
            )

    def _sides(self, fields: Fields, epoch: int, places: np.ndarray) -> list[tuple[BatchView, Random]]:
        if not self._two_sides:
            return [(fields, Random(self._seed, epoch, places, ""))]
        return [(_Side(fields, number), Random(self._seed, epoch, places, side)) for number, side in enumerate(SIDES)]

    def _count(self, batch: BatchView, random: Random, documents: DocumentNumbers) -> int:
        if not self.format.changes_targets:  # Such a format makes labels of its own, whatever the transforms did.
            count = declared_count(self._transforms, batch, random, partial(self._apply, random))
            if count is not None:
                return count
        if self._transforms:
            batch = self._transform(batch, random)
        with self._needing_fields("num_targets", batch):
            return self.format.count_targets(batch, documents)

    def _apply(self, random: Random, transforms: Sequence[Transform], fields: BatchView) -> BatchView:
        batch = dict(fields)
        for transform in transforms:
            with self._needing_fields("a later transform", batch):
                batch = transform(batch, random)
            if not isinstance(batch, Mapping):
                raise DataError(f"The transform returned {a_type(batch)}. Return the batch, a dict.")
        return batch

    def _transform(self, batch: BatchView, random: Random) -> BatchView:
        if not self._transforms:
            return dict(batch)
        before = self.format.snapshot(batch)
        batch = self._apply(random, self._transforms, batch)
        self._check_changes(self.format.observed_changes(before, batch, self._added(batch)))
        return batch

    def _added(self, batch: BatchView) -> list[str]:
        """The fields that transforms have added."""
        return [name for name in batch if name not in FIELDS and name not in self.extras.types]

    def _format(self, batch: BatchView, documents: DocumentNumbers) -> Any:
        if not self.runs_user_code:
            return self._with_extras(self.format.make(batch, documents), batch)
        with self._needing_fields("the format", batch):
            formatted = self._with_extras(self.format.make(batch, documents), batch)
        # A user's function may return views, but adapters need contiguous arrays that can be written to.
        return map_arrays(lambda _, array: np.require(array, requirements=["C", "W"]), formatted)

    def _with_extras(self, formatted: Any, batch: BatchView) -> Any:
        """Add the extras that the transforms kept, and their own fields. Only a named format has left those out."""
        if self.format.name is None or not self.format.has_keys:
            return formatted
        # For a model, the noise is in the labels.
        added = [name for name in self._added(batch) if name != "noise_mask" or not self.format.model_arguments]
        passed = {name: batch[name] for name in (*self.extra_names, *added) if name in batch}
        for name in [name for name in passed if name in self.extras.by_token and not self.extras.as_labels]:
            passed |= self.format.aligned(batch, name, blank_of(name, self.extras.in_place))
        return {**formatted, **passed, **(self.format.weights(batch) if "loss_weights" in passed else {})}

    def _format_sides(self, sides: list[BatchView], fields: Fields) -> dict[str, Any]:
        """Both sides of padded preferences in one dict, with the side's name before each key."""
        batch = {}
        for number, side in enumerate(sides):
            formatted = self._format(side, partial(_documents_of_side, fields, number))
            if not isinstance(formatted, Mapping):
                raise DataError("For padded preferences, format must return a dict, whose keys get each side's name.")
            batch.update({f"{SIDES[number]}_{name}": value for name, value in formatted.items()})
        return batch

    def _in_micro_batches(self, num_rows: int, name: str, array: np.ndarray) -> np.ndarray:
        """Reshape ``[rows, ...]`` to ``[accumulate, rows / accumulate, ...]``."""
        if array.shape[:1] != (num_rows,):
            raise DataError(
                f"{name or 'An array'} has the shape {array.shape}. accumulate needs a row on its first axis."
            )
        return array.reshape(self.accumulate or 1, -1, *array.shape[1:])

    @contextmanager
    def _needing_fields(self, reader: str, *batches: BatchView) -> Iterator[None]:
        """Explain the KeyError of a `reader` that asks for a field which a transform has dropped."""
        dropped = [name for name in (*FIELDS, *self.extras.types) if any(name not in batch for batch in batches)]
        try:
            yield
        except KeyError as error:
            if not any(name in error.args for name in dropped):
                raise
            raise DataError(
                f"A transform dropped {listing(error.args)}, which {reader} needs. Keep that field in what it returns."
            ) from error


class _Side(Mapping[str, np.ndarray]):
    """One side of padded preferences, whose sequences alternate between chosen and rejected."""

    def __init__(self, fields: Fields, number: int) -> None:
        self._fields = fields
        self._number = number

    def __getitem__(self, name: str) -> np.ndarray:
        return self._fields[name][self._number :: 2].copy()

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _documents_of_side(fields: Fields, number: int, packed: bool) -> np.ndarray:
    return fields.documents(packed)[number::2]


def _checked_names(extras: Any) -> tuple[str, ...]:
    """The names in the argument `extras`, each once."""
    if extras is None:
        return ()
    names = list(extras) if isinstance(extras, Iterable) and not isinstance(extras, str) else [extras]
    if isinstance(extras, Mapping) or not all(isinstance(name, str) for name in names):
        raise DataError(f'extras is {excerpt(extras)}. Pass a list of names, such as ["document", "source"].')
    return tuple(dict.fromkeys(map(str, names)))


def _extras_for(names: tuple[str, ...], format: Format, sources: Mapping[str, Layout], in_place: bool) -> Extras:
    """The extras to build: those in `names`, and the columns that the format reads."""
    types, by_token = {}, set()
    for name in dict.fromkeys((*names, *format.columns)):
        if name == "loss_weights":  # It is one of the six fields.
            continue
        if name in names and name in (*FIELDS, *format.own_keys):
            raise DataError(
                f"extras has {name!r}, which is the name of one of the batch's own fields. Leave it out. If you "
                f"mean a column, give it another name with {advise('map=')} in ad.tokenize."
            )
        if name == TARGET_INDEX or any(name in layout.info.token_columns for layout in sources.values()):
            types[name] = _token_column_type(name, sources, is_label=in_place and name in LABELS)
            by_token.add(name)
            continue
        if name not in BUILT_IN:
            reader = "extras" if name in names else "The format"
            stored = np.result_type(*(_column_type(name, reader, *source) for source in sources.items()))
            # JAX would round float64 and PyTorch would not, so their batches would differ.
            types[name] = np.dtype(np.float32) if stored.kind == "f" else stored
            continue
        types[name] = BUILT_IN[name]
        columns = (layout.info.column_types.get(name) for layout in sources.values())
        # A batch can't hold a column of text, so that is no doubt. But "source" would say nothing outside a mixture.
        if any(one is not None and (one.kind in "biuf" or (name == "source" and "" in sources)) for one in columns):
            raise DataError(
                f"extras has {name!r}, which is both the number of each token's {name} and a column. For the "
                f"column, give it another name with {advise('map=')} in ad.tokenize. For the number, leave it out "
                f"of {advise('columns=')}."
            )
    return Extras(types, all(layout.one_per_sequence for layout in sources.values()), frozenset(by_token), in_place)


def _token_column_type(name: str, sources: Mapping[str, Layout], is_label: bool) -> np.dtype:
    """The type of a cell's value. A label's must hold -100."""
    if name == TARGET_INDEX:
        return np.dtype(np.int64)
    types = {source: layout.info.token_columns.get(name) for source, layout in sources.items()}
    owner, first = next((source, dtype) for source, dtype in types.items() if dtype is not None)
    for source, dtype in types.items():
        if dtype is None or dtype.shape != first.shape:
            raise DataError(
                f"The source {owner!r} has the token column {name!r}, and {source!r} has none of the same shape. "
                f"Give each source one, with {advise('token_columns=')} or {advise('corpus.with_token_column')}."
            )
    common = common_type(
        [*(one for one in types.values() if one is not None), *[np.dtype((np.int64, first.shape))] * is_label]
    )
    return np.dtype((np.float32, first.shape)) if common.base == np.float64 else common


def _column_type(name: str, reader: str, source: str, layout: Layout) -> np.dtype:
    """The type of a column that a batch can hold. `reader` is what asks for it, and `source` is "" outside a mix."""
    types = layout.info.column_types
    owner = f"the source {source!r}" if source else "the corpus"
    if name not in types:
        hint = suggest(name, [*BUILT_IN, TARGET_INDEX, *types, *layout.info.token_columns])
        others = f" Its columns are {listing(types)}." if types else ""
        raise DataError(
            f"{reader} needs the column {name!r}, which {owner} lacks.{hint}{others} "
            f"Pass {advise(f'columns={[*types, name]!r}')} to ad.tokenize. If the records have no such field, add "
            f"it with {advise('map=')}."
        )
    if types[name].kind not in "biuf":
        raise DataError(
            f"{reader} needs the column {name!r}, which is text in {owner}, and a batch holds only numbers. "
            "Number the values in ad.tokenize, as in "
            f"map=lambda record: {{**record, {name!r}: names.index(record[{name!r}])}}."
        )
    return types[name]
