"""What an adapter can know about every batch before it builds one."""

from dataclasses import dataclass

from agnostic_data.batches.batches import Batches
from agnostic_data.batches.run import check_batches


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    """What `batch_spec` returns. It is the same for every shard.

    Attributes:
        batch_sizes: The global batch size, or each size of a ramp in turn. It counts the layout's rows.
        epochs: How many epochs the batches cover. None if they are endless.
        accumulate: The size of the leading axis of micro-batches. None if there is no such axis.
        length: The length of the layout's rows.
        widths: The widths that a batch may have, in rising order. None if it may have any, up to `length`.
        fixed_shapes: Whether the number of rows and the width are sure to decide the shape of every field. They are not
            for packed rows in ``format="transformers"``, where a causal model's arguments list each document.
        model_arguments: Whether a batch is meant to be passed as ``model(**batch)``.
        extras: The names that were given as `extras`. They are not meant for the model.
        preferences: Whether the rows hold chosen and rejected sides, padded or packed.
        unknown_length: Whether the batches end at a step that is not known beforehand, as a stream's do.
        streamed: Whether any source is a stream. If so, resume with `Run.set_state`, because `Run.seek` may have to
            tokenize all that lies before the step.
        row_counts: How many rows a global batch may have, in rising order. A schedule of lengths cuts each of the
            layout's rows into several, so these can exceed `batch_sizes`.
    """

    batch_sizes: tuple[int, ...]
    epochs: int | None
    accumulate: int | None
    length: int
    widths: tuple[int, ...] | None
    fixed_shapes: bool
    model_arguments: bool
    extras: tuple[str, ...]
    preferences: bool
    unknown_length: bool
    streamed: bool
    row_counts: tuple[int, ...]

    @property
    def row_axis(self) -> int:
        """The axis along which shards divide each array."""
        return 0 if self.accumulate is None else 1


def batch_spec(batches: Batches) -> BatchSpec:
    """Describe the batches without building one.

    Args:
        batches: The `Batches`, or a shard of them. Anything else is a `DataError`.

    >>> import agnostic_data as ad
    >>> spec = batch_spec(ad.Batches(ad.pad(ad.Corpus.from_tokens([[1], [2]]), 8), 2, width=[4], accumulate=2))
    >>> spec.widths, spec.row_axis
    ((4, 8), 1)
    """
    check_batches(batches)
    builder = batches._builder
    finisher = builder.finisher
    length = builder.order.layouts[0].length
    widths: tuple[int, ...] | None
    if builder.lengths.cuts_rows:
        widths = builder.lengths.distinct
    elif isinstance(builder.widths, str):
        widths = (length,) if builder.widths == "fixed" else None
    else:
        widths = tuple(builder.widths)
    return BatchSpec(
        batch_sizes=tuple(batches._schedule.sizes.values()),
        epochs=batches._epochs,
        accumulate=finisher.accumulate,
        length=length,
        widths=widths,
        fixed_shapes=finisher.format.fixed_shapes,
        model_arguments=finisher.model_arguments,
        extras=finisher.extra_names,
        preferences=builder.order.layouts[0].table.parts.corpus_type.sides == 2,
        unknown_length=batches._length is None and batches._epochs is not None,
        streamed=bool(builder.order.streams),
        row_counts=builder.lengths.row_counts(batches._schedule.sizes),
    )
