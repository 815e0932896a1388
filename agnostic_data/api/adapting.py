"""What an adapter asks about `Batches`. The module `agnostic_data.adapting` offers these names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from agnostic_data.api.batches import Batches, Run, pipeline_of, with_pipeline
from agnostic_data.batches.lengths import Lengths
from agnostic_data.batches.pipeline import ordered
from agnostic_data.batches.ranks import compare_ranks
from agnostic_data.errors import DataError, advise
from agnostic_data.order.ramp import Ramp
from agnostic_data.order.schedule import Schedule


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
        columns: The columns with a value for each document that any source has, whether or not they are in `extras`.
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
    columns: tuple[str, ...]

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
    pipeline = pipeline_of(batches)
    finisher = pipeline.finisher
    length = pipeline.layout.length
    widths: tuple[int, ...] | None
    if pipeline.lengths.cuts_rows:
        widths = pipeline.lengths.distinct
    elif isinstance(pipeline.widths, str):
        widths = (length,) if pipeline.widths == "fixed" else None
    else:
        widths = tuple(pipeline.widths)
    return BatchSpec(
        batch_sizes=tuple(pipeline.schedule.sizes.values()),
        epochs=pipeline.epochs,
        accumulate=finisher.accumulate,
        length=length,
        widths=widths,
        fixed_shapes=finisher.format.fixed_shapes,
        model_arguments=finisher.model_arguments,
        extras=finisher.extra_names,
        preferences=pipeline.layout.info.corpus_type.sides == 2,
        unknown_length=pipeline.num_steps is None and pipeline.epochs is not None,
        streamed=any(source.open_ended for source in pipeline.rows.sources),
        row_counts=pipeline.lengths.row_counts(pipeline.schedule.sizes),
        columns=tuple({name: None for source in pipeline.rows.sources for name in source.layout.info.column_types}),
    )


def for_evaluation(batches: Batches) -> Batches:
    """The same batches, but with each row once and in the rows' own order, so that predictions line up with records.

    What only shapes a training run is left out: `shuffle`, `epochs`, `group_by_length`, `balance`, `skip` and
    `length`. A ramp gives way to its largest size. ``last="drop"`` still leaves out a short last batch, except with
    labels for regression, which need it in training. Blocks with ``reshuffle=True`` are those of the first epoch.

    Args:
        batches: The `Batches`, or a shard of them.

    >>> import agnostic_data as ad
    >>> batches = ad.Batches(ad.pad(ad.Corpus.from_tokens([[1], [2], [3]]), 1), 2, epochs=5)
    >>> [batch["input_ids"].tolist() for batch in for_evaluation(batches)]
    [[[1], [2]], [[3], [0]]]
    """
    pipeline = pipeline_of(batches)
    rows = ordered(pipeline.data, pipeline.seed, shuffle=False, epochs=1)
    if rows.endless:
        raise DataError(
            f"This mixture is endless, so an evaluation of it would never end. Give the mixture {advise('num_rows=')}."
        )
    lengths, ramp = Lengths.uncut(pipeline.lengths.whole), pipeline.schedule.ramp
    finisher = pipeline.finisher.for_length(lengths.whole)
    is_regression = finisher.format.is_regression
    schedule = Schedule(
        rows, Ramp(rows.num_rows, {0: max(ramp.sizes.values())}, ramp.drop_last and not is_regression), {}
    )
    key = f"{pipeline.key}/evaluation"
    return with_pipeline(
        batches,
        replace(pipeline, schedule=schedule, epochs=1, finisher=finisher, lengths=lengths, key=key, rotates=False),
    )


def check_ranks(
    batches: Batches, run: Run, rank: int, ranks: Sequence[int], set_default: Callable[[str, str], str], alone: str
) -> None:
    """Compare what this rank is about to serve with what the first rank to begin did, once.

    Args:
        batches: The global `Batches`.
        run: This rank's run over them, before its first batch.
        rank: This process's number among all processes.
        ranks: The numbers of the processes that share these batches.
        set_default: Takes a key and a value. It puts the value in a store that they all reach, unless the key has one,
            and returns the value that the key then has.
        alone: For the error, what to pass so that a rank shares its batches with no other.

    >>> import agnostic_data as ad
    >>> batches, store = ad.Batches(ad.pad(ad.Corpus.from_tokens([[1], [2]]), 1), 2), {}
    >>> check_ranks(batches, Run(batches), 0, range(2), store.setdefault, "pass world_size=1")
    """
    compare_ranks(pipeline_of(batches), run, rank, ranks, set_default, alone)
