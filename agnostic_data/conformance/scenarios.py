"""A whole pipeline, described once and built twice: by the library and by the reference."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import agnostic_data as ad
from agnostic_data.conformance import reference, reference_formats, reference_order
from agnostic_data.conformance.reference import Fields, Row
from agnostic_data.conformance.reference_transforms import Draws, MaskedDiffusion, MaskedLM, Transform
from agnostic_data.conformance.sources import Source, StreamSource


class Drawn(NamedTuple):
    """A row, and the name of the source that gave it."""

    source: str
    row: Row


@dataclass(frozen=True)
class Scenario:
    sources: Mapping[str, Source]  # One source named "", or those of a mixture.
    batch_size: int | Mapping[int, int]
    options: Mapping[str, Any] = field(default_factory=dict)  # Keyword arguments of `Batches`.
    phases: Mapping[int, Mapping[str, int]] | None = None  # A mixture's weights.
    num_rows: int = 0  # In an epoch of a mixture.
    transforms: Sequence[Transform] = ()

    @property
    def packed(self) -> bool:
        return any(source.packed for source in self.sources.values())

    def batches(self, **changes: Any) -> ad.Batches:
        """The library's batches, with `changes` to the arguments of `Batches`."""
        rows = {name: source.rows() for name, source in self.sources.items()}
        drawn = ad.mix(rows, self.phases, num_rows=self.num_rows) if self.phases else rows[""]
        transforms = [transform.build() for transform in self.transforms]
        arguments = {"batch_size": self.batch_size, "transform": transforms, **self.options, **changes}
        return ad.Batches(drawn, **arguments)

    def expected(self, rank: int = 0, world_size: int = 1) -> list[Any]:
        """The reference's batches for one rank. By default, the global batches."""
        return [self._batch(rows, rank, world_size) for rows in self._steps]

    @property
    def _first(self) -> Source:
        """The first source. Read from it what all sources have in common, such as their length and padding."""
        return next(iter(self.sources.values()))

    @property
    def _names(self) -> list[str]:
        """The sources, sorted by the phase in which each first has a weight, and then by name."""
        phases = self.phases or {}

        def first_phase(name: str) -> float:
            return min((start for start, weights in phases.items() if weights.get(name)), default=math.inf)

        return sorted(sorted(self.sources), key=first_phase)

    def _batch(self, rows: list[Fields], rank: int, world_size: int) -> Any:
        """One rank's batch. It takes an equal share of each micro-batch, in consecutive rows."""
        accumulate = self.options.get("accumulate")
        micro_batches = [_equal_runs(micro, world_size)[rank] for micro in _equal_runs(rows, accumulate or 1)]
        batch: Fields = {}
        for name in rows[0]:
            array = reference_formats.stacked([[row[name] for row in micro] for micro in micro_batches])
            batch[name] = array if accumulate else array[0]
        return tuple(batch.values()) if self.options.get("format") == "xy" else batch

    @cached_property
    def _steps(self) -> list[list[Fields]]:
        """The finished rows of each global batch."""
        epochs = self._rows_in_order()
        num_rows = len(epochs[0])
        sizes = self.batch_size if isinstance(self.batch_size, Mapping) else {0: self.batch_size}
        schedule = list(reference_order.steps(num_rows, sizes, len(epochs), self.options.get("last", "pad")))
        if "balance" in self.options:
            self._deal_as_the_library_does(epochs, schedule)
        rotates = len(self.sources) > 1 and self.options.get("shuffle", True) and "balance" not in self.options
        filler = Drawn(next(iter(self.sources)), [])
        steps = []
        for step, (epoch, places) in enumerate(schedule):
            if any(start <= step < stop for start, stop in self.options.get("skip", ())):
                continue
            order = reference_order.rotated(places, num_rows, self.options.get("seed", 0), epoch) if rotates else places
            rows = {place: epochs[epoch][place] if place < num_rows else filler for place in order}
            width = self._width(max(map(self._size, rows.values())))
            if lengths := self.options.get("length"):
                width = lengths[max(first for first in lengths if first <= step)]
                rows = self._cut(rows, width)
            steps.append([self._finished(row, width, epoch, place) for place, row in rows.items()])
        return steps

    def _deal_as_the_library_does(self, epochs: list[list[Drawn]], schedule: list[tuple[int, range]]) -> None:
        """Many dealings are about as even, so ask the library where each row goes. Each must stay in its pool.

        A pool is `balance` steps of one epoch and one size. A short last step keeps its rows as they are.
        """
        batches = self.batches(skip=(), length=None, width="fixed", transform=(), format=None, extras=())
        count, first = self.options["balance"], self._first
        for (epoch, _), group in itertools.groupby(enumerate(schedule), lambda step: (step[1][0], len(step[1][1]))):
            rows = epochs[epoch]
            whole = [(step, places) for step, (_, places) in group if places.stop <= len(rows)]
            for pool in (whole[start : start + count] for start in range(0, len(whole), count)):
                unused = [rows[place] for _, places in pool for place in places]
                for step, places in pool:
                    traces, batch = batches.explain(step), batches[step]
                    for number, place in enumerate(places):
                        trace = next(trace for trace in traces if trace.row == number)
                        if not (alike := [drawn for drawn in unused if _starts_as(drawn, trace)]):
                            raise AssertionError(f"balance gives step {step} a row that its pool lacks: {trace}.")
                        # `explain` can't tell a BOS from the token after it. The fields can.
                        found = {name: array.reshape(len(places), -1)[number].tolist() for name, array in batch.items()}
                        alike.sort(key=lambda drawn: reference.fields(drawn.row, first.length, first.pad) == found)
                        rows[place] = alike[-1]
                        unused.remove(alike[-1])

    def _cut(self, rows: dict[int, Drawn], length: int) -> dict[int, Drawn]:
        """Cut each row into rows of `length`.

        The keys are places in the epoch, which seed the transforms. A short row's key is -1 minus the number of its
        first cell in the epoch, so that it differs from that of every whole row.
        """
        whole = self._first.length
        if length == whole:
            return rows
        return {
            -1 - (place * whole + start): Drawn(source, reference.stretch(row, start, start + length))
            for place, (source, row) in rows.items()
            for start in range(0, whole, length)
        }

    def _finished(self, drawn: Drawn, width: int, epoch: int, place: int) -> Fields:
        """A row's fields, after the transforms and the format."""
        first = self._first
        padding_side = first.side
        finished = {}
        for side, sequence in self._sequences(drawn.row).items():
            fields = reference.fields(
                sequence, width, first.pad, padding_side, first.options.get("train_on_padding", False)
            )
            documents = [cell.token.document for segment in sequence for cell in segment]
            documents = reference.padded(documents, width, -1, padding_side)
            extras = self.options.get("extras", ())
            for name in extras:
                if name not in self._token_extras:
                    fields[name] = self._extra(name, drawn.source, documents)
                elif name != "loss_weights":
                    values = reference.token_values(sequence, name, self._token_extras[name], self._predicts_in_place)
                    fields[name] = reference.padded(values, width, self._token_extras[name], padding_side)
            for transform in self.transforms:
                fields = transform.apply(fields, Draws(self.options.get("seed", 0), epoch, place, side))
            is_labelled = sequence and self.options.get("format") == "classification"
            label = self._extra("label", drawn.source, documents) if is_labelled else None
            context = self._context._replace(documents=documents, label=label)
            formatted = reference_formats.FORMATS[self.options.get("format")](fields, context)
            formatted = formatted | reference_formats.passed_on(fields, self.options.get("format"))
            if self.options.get("format") == "transformers" and not self._predicts_in_place:
                for name in self._token_extras.keys() & extras:
                    formatted |= reference_formats.beside_labels(name, fields[name], self._token_extras[name], context)
            prefix = f"{side}_" if side else ""
            finished.update({prefix + name: value for name, value in formatted.items()})
        return finished

    @cached_property
    def _token_extras(self) -> Fields:
        """The extras that have a value for each token, and what each holds where there is none."""
        columns = self._first.corpus.documents()[0].values
        return {"target_index": -1, "loss_weights": 0.0} | {name: np.zeros_like(columns[name][0]) for name in columns}

    @property
    def _predicts_in_place(self) -> bool:
        has_noise = any(isinstance(transform, MaskedLM | MaskedDiffusion) for transform in self.transforms)
        return has_noise or self.options.get("format") in reference_formats.IN_PLACE

    def _extra(self, name: str, source: str, documents: list[int]) -> Any:
        """An extra's value for each slot of a sequence, or under `pad` its one value. `documents` is -1 in padding."""
        corpus = self.sources[source].corpus
        count = len(corpus.documents())
        if name == "document":
            values, in_padding = list(range(count)), -1
        elif name == "source":
            values, in_padding = [self._names.index(source)] * count, -1
        else:
            values = corpus.column(name)
            in_padding = type(values[0])(0)
        by_slot = [values[document] if document >= 0 else in_padding for document in documents]
        if all(source.layout == "pad" for source in self.sources.values()):
            return by_slot[documents.index(max(documents))]
        return by_slot

    @cached_property
    def _context(self) -> reference_formats.Context:
        """What is the same for every sequence."""
        first = self._first
        return reference_formats.Context(
            documents=[],
            label=None,
            frame=first.frame,
            pad=first.pad,
            left=first.side == "left",
            packed=self.packed,
            continues="length" in self.options or any(source.continues for source in self.sources.values()),
            multiple_of=max(source.options.get("multiple_of", 1) for source in self.sources.values()),
        )

    def _sequences(self, row: Row) -> dict[str, Row]:
        if self._first.has_two_sequences:
            return {"chosen": row[:1], "rejected": row[1:]}
        return {"": row}

    def _size(self, drawn: Drawn) -> int:
        """The least width that holds a row."""
        return max(reference.num_cells(sequence) for sequence in self._sequences(drawn.row).values())

    def _width(self, longest: int) -> int:
        rule = self.options.get("width", "fixed")
        if rule == "longest":
            return longest
        allowed = [] if rule == "fixed" else rule
        return min(width for width in [*allowed, self._first.length] if width >= longest)

    def _rows_in_order(self) -> list[list[Drawn]]:
        """The rows of each epoch. A mixture's sources go on where its last epoch left them."""
        if self.phases:
            names = reference_order.interleaved(self.phases, self.num_rows)
        else:
            names = [""] * len(self._first.expected_rows())
        supplies = {name: self._endless_rows(name) for name in self.sources}
        epochs = [[next(supplies[name]) for name in names] for _ in range(self.options.get("epochs", 1))]
        return [self._grouped_by_length(rows) for rows in epochs]

    def _endless_rows(self, name: str) -> Iterator[Drawn]:
        """One source's rows, epoch after epoch."""
        source = self.sources[name]
        rows = source.expected_rows()
        seed = self.options.get("seed", 0)
        shuffle = self.options.get("shuffle", True)
        if not rows:
            raise AssertionError("The reference has no rows to draw from.")
        for epoch in itertools.count():
            if source.options.get("reshuffle"):
                num_documents = len(source.corpus.documents())
                rows = source.blocks_in_order(reference_order.reshuffled(num_documents, seed, epoch, name))
            if shuffle and isinstance(source, StreamSource):
                order = reference_order.shuffled_by_era(list(map(len, source.rows_by_era)), seed, epoch, name)
            elif shuffle == "local":
                runs, together = source.local_runs()
                order = reference_order.shuffled_locally(runs, together, seed, epoch, name)
            elif shuffle:
                order = reference_order.shuffled(len(rows), seed, epoch, name)
            else:
                order = list(range(len(rows)))
            yield from (Drawn(name, rows[number]) for number in order)

    def _grouped_by_length(self, rows: list[Drawn]) -> list[Drawn]:
        pool = self.options.get("group_by_length", 1)
        grouped = []
        for start in range(0, len(rows), pool):
            grouped += sorted(rows[start : start + pool], key=self._size, reverse=True)
        return grouped


def _starts_as(drawn: Drawn, trace: Any) -> bool:
    token = drawn.row[0][0].token
    return (drawn.source, token.document, token.number) == (trace.source or "", trace.document, trace.first_token)


def _equal_runs(rows: list[Fields], count: int) -> list[list[Fields]]:
    size = len(rows) // count
    return [rows[number * size : (number + 1) * size] for number in range(count)]
