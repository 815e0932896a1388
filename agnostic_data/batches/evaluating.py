"""The batches that an evaluation takes."""

import copy

from agnostic_data.batches.batches import Batches, schedule_for
from agnostic_data.batches.builder import Builder
from agnostic_data.batches.lengths import Lengths
from agnostic_data.batches.run import Run, check_batches
from agnostic_data.errors import DataError
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Ramp


def for_evaluation(batches: Batches) -> Batches:
    """The same batches, but with each row once and in the rows' own order, so that predictions line up with records.

    What only shapes a training run is left out: `shuffle`, `epochs`, `group_by_length`, `skip` and `length`. A ramp
    gives way to its largest size. ``last="drop"`` still leaves out a short last batch, except with labels for
    regression, which need it in training. Blocks with ``reshuffle=True`` are those of the first epoch.

    Args:
        batches: The `Batches`, or a shard of them.

    >>> import agnostic_data as ad
    >>> batches = ad.Batches(ad.pad(ad.Corpus.from_tokens([[1], [2], [3]]), 1), 2, epochs=5)
    >>> [batch["input_ids"].tolist() for batch in for_evaluation(batches)]
    [[[1], [2]], [[3], [0]]]
    """
    check_batches(batches)
    builder, ramp = batches._builder, batches._schedule.ramp
    order = Order(batches.rows, builder.order.seed, shuffle=False, pool=None, epochs=1)
    if order.num_rows is None and not order.lone_stream:
        raise DataError("This mixture is endless, so an evaluation of it would never end. Give the mixture num_rows=.")
    ordered = copy.copy(batches)
    lengths = Lengths.uncut(builder.lengths.whole)
    finisher = builder.finisher.for_length(lengths.whole)
    ordered._builder = Builder(order, finisher, builder.widths, lengths, builder.shards)
    is_regression = finisher.format.name == "classification" and finisher.extras.types["label"].kind == "f"
    drop_last = ramp.drop_last and not is_regression
    ordered._schedule = schedule_for(order, Ramp(order.num_rows, {0: max(ramp.sizes.values())}, drop_last), {})
    ordered._epochs = 1
    ordered._key = f"{batches._key}/evaluation"
    ordered._length = None if order.lone_stream else ordered._schedule.first_step(1)
    ordered._reader = Run(ordered)
    return ordered
