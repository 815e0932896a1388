"""`Batches`, and the `Run` that goes through them."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from agnostic_data.api.corpus import Corpus
from agnostic_data.api.layouts import Rows
from agnostic_data.api.mix import Mix, data_of, for_classifier
from agnostic_data.batches import progress, tracing
from agnostic_data.batches.finishing import Finisher
from agnostic_data.batches.lengths import checked_lengths
from agnostic_data.batches.pipeline import Pipeline, Server, ordered
from agnostic_data.batches.ranks import with_key
from agnostic_data.batches.run import PipelineRun
from agnostic_data.batches.state import Checked, restored
from agnostic_data.batches.token_values import TARGET_INDEX
from agnostic_data.errors import DataError, a_type, advise, check_choice, check_index, check_int, counted
from agnostic_data.formats.transforms import Transform
from agnostic_data.layouts.layout import Layout
from agnostic_data.order.balancing import BalancedRows
from agnostic_data.order.mix import Mixture
from agnostic_data.order.ramp import Cursor, Ramp, StepPlaces, check_fills_a_batch
from agnostic_data.order.schedule import Schedule
from agnostic_data.order.skips import checked_skip, rows_of
from agnostic_data.order.source import Shuffle, UnknownLengthError, needs_whole_corpus

MAX_BATCH_SIZE = 2**24
_MOST_EPOCHS_LEFT = 1000  # `unseen` makes a view for each.


class Batches:
    """Numbered batches of numpy arrays. Any step is as quick to reach as the first, except in a stream.

    ``batches[step]`` builds one batch, and iterating builds them all in order. With no `format`, a batch is a dict of
    ``[rows, length]`` arrays: `input_ids`, `targets`, `loss_weights`, `segment_ids`, `positions` and `condition_mask`.

    Args:
        rows: What `blocks`, `pack`, `pad` or `mix` returns.
        batch_size: The number of rows in a step, on all ranks together. A ramp is ``{first_step: size}``.
        seed: Decides the shuffle, and every random choice of a transform.
        shuffle: True shuffles all rows anew in each epoch, and False keeps their order. "local" shuffles a few parts
            of the store at a time, which suits remote stores.
        epochs: How many times to go through the rows. None is endless.
        last: What to do with an epoch's short last batch. "pad" fills it with rows of weight 0, and "drop" leaves it
            out.
        width: "fixed" makes every batch as wide as the layout's length, and "longest" as wide as its longest row.
            With a list of widths, each batch takes the smallest that fits.
        length: Cut each of the layout's rows into rows of this length, which must divide it. A schedule is
            ``{first_step: length}``. `batch_size` counts the rows before the cut, so every step keeps its tokens.
        group_by_length: Sort each pool of this many rows by length, so that batches need little padding.
        balance: Deal the rows of each so many steps so that all ranks have about the same attention cost in every
            micro-batch, at any world size. With 1, each step keeps its rows. More steps balance better, but each
            micro-batch then holds documents of more like lengths.
        accumulate: Split each batch into this many micro-batches, as ``[accumulate, rows / accumulate, length]``.
        skip: ``(start, stop)`` ranges of steps to leave out. Later steps move up.
        transform: A function ``fn(batch, random)`` that returns the changed batch, or a list of such functions.
        format: "xy", "transformers", "maxtext", "megatron", "conditional", "conditional_flat", "encoder_decoder",
            "generation", "classification", or a function that turns the batch into what your model takes.
        extras: More fields: "document", "source" (an index into a mixture's `names`) and the names of columns. Each is
            ``[rows]`` under `pad`. Otherwise it is ``[rows, length]``, and describes the tokens of `input_ids`.
            A token column stands where its token is a learned target, and is 0 elsewhere. "target_index" has the
            place of each such target in its corpus, and -1 elsewhere.

    >>> import agnostic_data as ad
    >>> batches = Batches(ad.pad(ad.Corpus.from_tokens([[1, 2], [3], [4]]), 2), batch_size=2, shuffle=False)
    >>> len(batches), batches[0]["input_ids"].tolist(), batches.shard(1, 2)[0]["input_ids"].tolist()
    (2, [[1, 2], [3, 0]], [[3, 0]])
    """

    def __init__(
        self,
        rows: Rows | Mix,
        batch_size: int | Mapping[int, int],
        *,
        seed: int = 0,
        shuffle: Shuffle = True,
        epochs: int | None = 1,
        last: Literal["pad", "drop"] = "pad",
        width: Literal["fixed", "longest"] | Sequence[int] = "fixed",
        length: int | Mapping[int, int] | None = None,
        group_by_length: int | None = None,
        balance: int | None = None,
        accumulate: int | None = None,
        skip: Sequence[range | tuple[int, int]] | None = (),
        transform: Transform | Sequence[Transform] | None = None,
        format: str | Callable[[Any], Any] | None = None,
        extras: str | Sequence[str] | None = (),
    ) -> None:
        check_choice("shuffle", shuffle, (True, False, "local"))
        check_choice("last", last, ("pad", "drop"))
        seed = check_int("seed", seed, 0, 2**64 - 1)
        pool = None if group_by_length is None else check_int("group_by_length", group_by_length, 2)
        accumulate = None if accumulate is None else check_int("accumulate", accumulate)
        epochs = None if epochs is None else check_int("epochs", epochs)
        if not isinstance(rows, Rows | Mix):
            raise DataError(
                f"rows is {a_type(rows)}. Pass what {advise('ad.blocks')}, {advise('ad.pack')}, {advise('ad.pad')} "
                "or ad.mix returns."
            )
        self._rows = for_classifier(rows) if format == "classification" else rows
        data = data_of(self._rows)
        if isinstance(data, Mixture) and data.is_capped and epochs != 1:
            raise DataError(
                f"A second epoch of this mixture would go past its max_epochs. Leave {advise('epochs=')} out, and "
                "make the mixture longer."
            )
        source = ordered(data, seed, shuffle, pool, epochs)
        sizes = _checked_sizes(batch_size, accumulate or 1)
        by_name = {one.name: one.layout for one in source.sources}
        layouts = list(by_name.values())
        widths = _checked_widths(width, layouts[0].length)
        lengths = checked_lengths(length, layouts, widths)
        _check_multiples([*lengths.distinct, *([] if isinstance(widths, str) else widths)], layouts)
        finisher = Finisher(by_name, seed, transform, format, accumulate, extras, lengths.distinct)
        if TARGET_INDEX in finisher.extra_names:
            for one in source.sources:
                one.whole_plan(TARGET_INDEX)
        if last == "drop" and source.num_rows is not None:
            check_fills_a_batch(source.num_rows, sizes)
        ramp = Ramp(source.num_rows, sizes, last == "drop")
        if balance is not None:
            source = BalancedRows(source, ramp, check_int("balance", balance), accumulate or 1)
        schedule = Schedule(source, ramp, {steps: rows_of(steps, ramp, Cursor()) for steps in checked_skip(skip)})
        rotates = len(layouts) > 1 and shuffle is not False and balance is None
        epochs = None if source.endless else epochs
        pipeline = with_key(Pipeline(data, schedule, epochs, finisher, widths, lengths, rotates=rotates))
        if pipeline.num_steps == 0:
            raise DataError("skip leaves out every step. Skip fewer, or raise epochs.")
        may_end_short = source.open_ended and last == "pad" and max(sizes.values()) > 1
        finisher.format.report_filler(layouts, may_end_short or ramp.has_filler(pipeline.epochs))
        self._pipeline, self._server = pipeline, Server(pipeline)

    def __len__(self) -> int:
        if self._pipeline.rows.open_ended:
            raise UnknownLengthError(needs_whole_corpus("len(batches)"))
        if (length := self._pipeline.num_steps) is None:
            remedy = "Pass num_rows= to ad.mix." if self._pipeline.rows.endless else "Pass a number as epochs=."
            raise TypeError(f"These batches are endless, so they have no length. {remedy}")
        if length > sys.maxsize:
            raise DataError(
                f"There are {length:,} steps, which len can't count. Pass {advise(epochs=None)} for no end."
            )
        return length

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, step: int) -> Any:
        return self._server.batch(self._pipeline.checked_step(step))

    def __iter__(self) -> Iterator[Any]:
        """The iterator is an `adapting.Run`, so it also has `get_state`, `set_state` and `close`."""
        return Run(self)

    def __repr__(self) -> str:
        pipeline = self._pipeline
        sizes, (indices, count) = pipeline.schedule.sizes, pipeline.shards
        no_length = "endless" if pipeline.epochs is None else f"{counted(pipeline.epochs, 'epoch')} of unknown length"
        steps = no_length if pipeline.num_steps is None else counted(pipeline.num_steps, "step")
        shard = f", shard {', '.join(map(str, indices))} of {count}" if count > 1 else ""
        size = sizes[0] if len(sizes) == 1 else sizes
        return f"Batches({steps}, batch_size={size}, seed={pipeline.seed}{shard}, of {self.rows!r})"

    @property
    def rows(self) -> Rows | Mix:
        """What the batches are drawn from."""
        return self._rows

    def shard(self, index: int | Sequence[int], count: int) -> "Batches":
        """The same steps, with only a share of each batch's rows. Only those rows are built.

        Args:
            index: Which share, from 0. With a list, those shares are joined in that order.
            count: How many equal shares there are, usually the number of ranks.

        >>> import agnostic_data as ad
        >>> batches = Batches(ad.pad(ad.Corpus.from_tokens([[1], [2], [3], [4]]), 1), 4, shuffle=False)
        >>> batches.shard(1, 2)[0]["input_ids"].tolist()
        [[3], [4]]
        """
        return with_pipeline(self, self._pipeline.shard(index, count))

    def num_targets(self, step: int) -> int:
        """How many targets the step's global batch has, on all ranks and micro-batches together.

        Divide the summed, weighted loss by this. It counts the targets whose weight is not 0, and doesn't add up the
        weights. A transform with a `num_targets` method, such as an objective, says what the divisor is. It reads no
        tokens, unless a transform or the format needs them to tell.

        Args:
            step: The step, as in ``batches[step]``.

        >>> import agnostic_data as ad
        >>> Batches(ad.pack(ad.Corpus.from_tokens([[1, 2, 3], [4, 5]]), 8), 1).num_targets(0)
        3
        """
        return self._server.num_targets(self._pipeline.checked_step(step))

    def explain(self, step: int) -> list[tracing.Trace]:
        """Where the tokens of a step came from, with an entry for each piece of this shard's rows.

        An entry says that the columns from `start` to `stop` of its `row` hold a part of `document`, which begins at
        that document's token number `first_token`. `source` is the source's name in a mixture, and `origin` is the
        file and line.

        Args:
            step: The step, as in ``batches[step]``.

        >>> import agnostic_data as ad
        >>> trace = Batches(ad.pack(ad.tokenize([{"text": "hi"}], "bytes"), 4), 1).explain(0)[0]
        >>> trace.row, trace.start, trace.stop, trace.document, str(trace.origin)
        (0, 0, 3, 0, '<records>:1')
        """
        return tracing.traces_of(self._pipeline, self._places_of(step))

    def steps_of(self, document: int, epoch: int = 0, *, source: str | None = None) -> list[int]:
        """The steps of an epoch whose `explain` names a document, in rising order. It doesn't go through the others.

        The list is empty if the document was dropped or its steps were skipped. A shard gives only the steps in which
        its own rows hold the document. A stream is refused.

        Args:
            document: The document's index in `rows.corpus`, from 0.
            epoch: Which epoch, from 0. An endless mixture has none, so there it counts the source's own epochs.
            source: The name of the source that the document is in, if the rows are a mixture.

        >>> import agnostic_data as ad
        >>> rows = ad.pad(ad.Corpus.from_tokens([[1], [2, 3, 4]]), 2)
        >>> batches = Batches(rows, 1, shuffle=False, epochs=2)
        >>> batches.steps_of(1), batches.steps_of(1, epoch=1)
        ([1, 2], [4, 5])
        """
        return tracing.steps_of_each(self._pipeline, [document], epoch, source)[0]

    def show(self, step: int = 0, *, max_rows: int = 3, max_display: int | None = None, sft: bool = False) -> None:
        """Show what a model will see at a step, and where it came from, in a terminal or a notebook.

        Args:
            step: The step, as in ``batches[step]``.
            max_rows: How many of its rows to show.
            max_display: How many tokens of each row. By default 20 in a terminal, and 1,024 in a notebook.
            sft: Show a few tokens on each side of every place where learning starts or stops.
        """
        from agnostic_data.inspect.show import show_step  # It loads Rich and Jinja.

        step = self._pipeline.checked_step(step)
        show_step(self._pipeline, step, self[step], max_rows, max_display, sft)

    def usage(self, steps: int) -> dict[str, progress.Usage]:
        """The `rows`, `tokens` and `epochs` that each source of a mixture has given so far.

        Args:
            steps: How many steps have been taken. Rows that are skipped or dropped don't count.

        >>> import agnostic_data as ad
        >>> rows = ad.pad(ad.Corpus.from_tokens([[1, 2]] * 4), 2)
        >>> Batches(ad.mix({"web": rows, "code": rows}, {"web": 3, "code": 1}), 4).usage(2)["web"]
        Usage(rows=6, tokens=12, epochs=1.5)
        """
        pipeline = self._pipeline
        for source in pipeline.rows.sources:
            source.whole_plan("batches.usage")
        steps = check_int("steps", steps, 0, pipeline.num_steps or sys.maxsize)
        return progress.usage(pipeline.schedule, pipeline.schedule.cursor_before(steps))

    def unseen(self, state: Mapping[str, Any], *, epochs: int | Mapping[str, int] | None = None) -> Any:
        """What a run of these batches has not trained on in its current epoch, as a view. No token is read.

        Lay it out anew to go on at another length, or without some files. It is a `Corpus`, or for a mixture a dict
        with one for each source, whose epochs are its own. One whose epoch has just ended is empty.

        A document that was partly seen gives each of its other stretches as a document. A token is seen once it has
        been in `input_ids`, so skipped steps and what the layout left out are unseen. Pairs and chats that the layout
        never splits stay whole. A stream is refused.

        Args:
            state: A state of that run, from any adapter.
            epochs: Give what is left of so many whole epochs, in place of the current one, for all sources or for some
                by name. Pass a recipe's `max_epochs`: in one pass over the result no token is an input more often.

        >>> import agnostic_data as ad
        >>> batches = Batches(ad.blocks(ad.Corpus.from_tokens([[1, 2, 3], [4, 5]]), 2), 1, shuffle=False)
        >>> [ids.tolist() for ids in batches.unseen(batches.state_at(1))]
        [[3], [4, 5]]
        """
        for source in self._pipeline.rows.sources:
            source.whole_plan("batches.unseen")
        names = [source.name for source in self._pipeline.rows.sources]
        given = epochs if isinstance(epochs, Mapping) else {} if epochs is None else dict.fromkeys(names, epochs)
        for name in given:
            check_choice("A source in epochs", name, names)
        counts = {name: check_int("epochs", count, 1, _MOST_EPOCHS_LEFT) for name, count in given.items()}
        cursor, schedule = restored(self._pipeline.schedule, state, _upgraded)
        views = {name: Corpus(view) for name, view in progress.unseen(schedule, cursor, counts).items()}
        return views if self._pipeline.mixture else views[""]

    def state_at(self, step: int) -> dict[str, Any]:
        """The state of a run that is about to take this step. Any iterator or adapter can load it.

        Args:
            step: The step, as in ``batches[step]``. ``len(batches)`` gives the state of a finished run.

        >>> import agnostic_data as ad
        >>> batches = Batches(ad.pad(ad.Corpus.from_tokens([[1], [2], [3]]), 2), 1, shuffle=False)
        >>> run = iter(batches)
        >>> run.set_state(batches.state_at(2))
        >>> next(run)["input_ids"].tolist()
        [[3, 0]]
        """
        run = Run(self)
        step = check_index("step", step)
        # The step itself need not exist, and we don't wait for its era.
        is_within = 0 <= step <= (self._pipeline.schedule.length(self._pipeline.epochs, step) or step)
        run.seek(step if is_within else self._pipeline.checked_step(step))
        return run.get_state()

    def _places_of(self, step: int) -> StepPlaces:
        return self._pipeline.schedule.places_of(self._pipeline.checked_step(step))


class Run(PipelineRun):
    """An iterator over `Batches` that knows its position. ``iter(batches)`` returns one.

    The position counts the batches that were handed out, never those that were built ahead. Most adapters need only
    `next`, `get_state` and `set_state`.

    A loader that is iterated again and again, as PyTorch's is, calls `take_pass` in place of `next`. A *pass* goes
    once through the `Batches`, with all their `epochs`. The next pass takes as many new epochs, and its steps go on
    from the last one's numbers. Endless batches have a single pass.

    A loader with worker processes gets the steps from `begin_pass`, and each worker calls `batch_at` on its own copy of
    the run. `worker_key` tells when those copies are out of date.

    Args:
        batches: The `Batches` to go through, or a shard of them.
        deliver: A function that turns a numpy batch into what `next` returns. With it, `next` prefetches: batches
            are built and delivered ahead of time, on a thread.
        id_dtype: The type of token ids and labels, `np.int32` or `np.int64`. A function given as `format` gets its ids
            in this type, and what it returns is kept.
        filler: Whether a short last batch is filled up with rows of weight 0. With False, it has only its real rows,
            and a shard that gets none of them gives None for that step.

    >>> import agnostic_data as ad
    >>> run = Run(ad.Batches(ad.pad(ad.Corpus.from_tokens([[1], [2], [3]]), 2), 1, shuffle=False))
    >>> run.seek(1)
    >>> next(run)["input_ids"].tolist(), run.get_state()["rows"]
    ([[2, 0]], 2)
    """

    def __init__(
        self,
        batches: Batches,
        *,
        deliver: Callable[[Any], Any] | None = None,
        id_dtype: Any = np.int32,
        filler: bool = True,
    ) -> None:
        pipeline = pipeline_of(batches)
        if id_dtype not in (np.int32, np.int64):
            raise DataError(f"id_dtype is {id_dtype!r}. Pass np.int32 or np.int64.")
        super().__init__(replace(pipeline, id_dtype=id_dtype, filler=filler), _upgraded, deliver)


def pipeline_of(batches: Batches) -> Pipeline:
    """What builds these batches. Anything but `Batches` is refused."""
    if not isinstance(batches, Batches):
        raise DataError(f"batches is {a_type(batches)}. Pass ad.Batches(rows, batch_size).")
    return batches._pipeline


def with_pipeline(batches: Batches, pipeline: Pipeline) -> Batches:
    """Batches of the same rows, which another pipeline builds."""
    other = copy.copy(batches)
    other._pipeline, other._server = pipeline, Server(pipeline)
    return other


def _upgraded(schedule: Schedule, state: Mapping[str, Any]) -> Checked:
    from agnostic_data.migrations.states import upgraded  # It loads all that reads and tokenizes.

    return upgraded(schedule, state)


def _checked_sizes(batch_size: int | Mapping[int, int], accumulate: int) -> dict[int, int]:
    """Each batch size by the step at which it starts, in order."""
    given = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
    sizes = {check_int("A ramp's step", step, 0): check_int("batch_size", size) for step, size in given.items()}
    if 0 not in sizes:
        raise DataError(f"batch_size is {batch_size!r}, which gives no size for step 0. Add one.")
    for size in sizes.values():
        if size > MAX_BATCH_SIZE:
            raise DataError(f"batch_size is {size:,}, and a batch may have {MAX_BATCH_SIZE:,} rows. Lower it.")
        if size % accumulate:
            raise DataError(
                f"batch_size is {size}, which {advise(f'accumulate={accumulate}')} does not divide. Pass a multiple."
            )
    return dict(sorted(sizes.items()))


def _checked_widths(width: Any, length: int) -> str | list[int]:
    """A list of widths is sorted and gains `length`, so that every row fits one of them."""
    if isinstance(width, str) or not isinstance(width, Sequence):
        check_choice("width", width, ("fixed", "longest"))
        return width
    return sorted({length, *(check_int("A width", one, 1, length) for one in width)})


def _check_multiples(widths: list[int], layouts: list[Layout]) -> None:
    multiple = max(layout.multiple_of for layout in layouts)
    if odd := [width for width in widths if width % multiple]:
        raise DataError(f"width or length has {odd[0]}, and the rows have multiple_of={multiple}. Pass a multiple.")
