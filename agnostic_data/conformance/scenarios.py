"""A pipeline described once, and built twice: by the library and by the reference."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import agnostic_data as ad
from agnostic_data.conformance import reference, reference_order
from agnostic_data.conformance.reference import Document, Row


@dataclass(frozen=True)
class Source:
    documents: Sequence[Document]
    layout: str
    length: int
    options: Mapping[str, Any] = field(default_factory=dict)
    bos: int | None = None
    eos: int | None = 2

    @property
    def pad(self) -> int:
        return self.options.get("pad_id", self.eos or 0)

    def rows(self) -> ad.Rows:
        given = [None if condition is None else ids[:condition] for ids, condition, _ in self.documents]
        corpus = ad.Corpus.from_tokens(
            [ids[condition or 0 :] for ids, condition, _ in self.documents],
            conditions=given if any(one is not None for one in given) else None,
            bos=self.bos,
            eos=self.eos,
        )
        with warnings.catch_warnings(action="ignore", category=ad.DataWarning):
            return getattr(ad, self.layout)(corpus, self.length, **self.options)

    def expected_rows(self) -> list[Row]:
        options, length = self.options, self.length
        documents = reference.framed(self.documents, self.bos, self.eos, options.get("max_prompt"))
        if self.layout == "blocks":
            rules = options.get("stride", length), options.get("isolate", False), options.get("tail", "drop")
            return reference.block_rows(documents, length, *rules)
        plain = [document.condition is None for document in self.documents]
        overflow = options.get("overflow", "split" if all(plain) else "truncate")
        pieces = reference.pieces(documents, length, overflow, plain)
        return self._packed(pieces) if self.layout == "pack" and pieces else [[piece] for piece in pieces]

    def _packed(self, pieces: list[reference.Segment]) -> list[Row]:
        """Many packings are equally good. So take the library's choice of neighbours, and check that it is one."""
        seen: Counter[int] = Counter()
        unused = {}
        for piece in pieces:
            unused[piece[0].token.document, seen[piece[0].token.document]] = piece
            seen[piece[0].token.document] += len(piece)
        layout = self.rows()._layout
        rows: list[Row] = [[] for _ in range(layout.num_rows)]
        for row, document, start, _ in zip(*(one.tolist() for one in layout.pieces(np.arange(len(rows)))), strict=True):
            rows[row].append(unused.pop((document, start)))
        if unused or len(rows) != reference.best_fit_rows([len(piece) for piece in pieces], self.length):
            raise AssertionError(f"pack left out {len(unused)} pieces, or its {len(rows)} rows are not best-fit's.")
        return rows


@dataclass(frozen=True)
class Scenario:
    sources: Mapping[str, Source]  # One with no name, or a mixture's.
    batch_size: int | Mapping[int, int]
    options: Mapping[str, Any] = field(default_factory=dict)
    phases: Mapping[int, Mapping[str, int]] | None = None
    num_rows: int = 0  # Of a mixture.

    def batches(self, **changes: Any) -> ad.Batches:
        rows = {name: source.rows() for name, source in self.sources.items()}
        drawn = ad.mix(rows, self.phases, num_rows=self.num_rows) if self.phases else rows[""]
        with warnings.catch_warnings(action="ignore", category=ad.DataWarning):
            return ad.Batches(drawn, **{"batch_size": self.batch_size, **self.options, **changes})

    def expected(self) -> list[Any]:
        """Every global batch."""
        options, first = self.options, next(iter(self.sources.values()))
        epochs = self._rows_in_order()
        sizes = self.batch_size if isinstance(self.batch_size, Mapping) else {0: self.batch_size}
        found: list[Any] = []
        for epoch, places in reference_order.steps(len(epochs[0]), sizes, len(epochs), options.get("last", "pad")):
            rows = [[] if place is None else epochs[epoch][place] for place in places]
            padding = first.options.get("side", "right"), first.options.get("train_on_padding", False)
            batch = reference.fields(rows, self._width(rows, first.length), first.pad, *padding)
            if accumulate := options.get("accumulate"):
                batch = {name: np.stack(np.split(array, accumulate)) for name, array in batch.items()}
            found.append((batch["input_ids"], batch["targets"]) if options.get("format") == "xy" else batch)
        skipped = {step for start, stop in options.get("skip", ()) for step in range(start, stop)}
        return [batch for step, batch in enumerate(found) if step not in skipped]

    def _width(self, rows: list[Row], length: int) -> int:
        longest, rule = max(sum(map(len, row)) for row in rows), self.options.get("width", "fixed")
        if isinstance(rule, str):
            return longest if rule == "longest" else length
        return min(width for width in [*rule, length] if width >= longest)

    def _rows_in_order(self) -> list[list[Row]]:
        rows = {name: source.expected_rows() for name, source in self.sources.items()}
        names = reference_order.interleaved(self.phases, self.num_rows) if self.phases else [""] * len(rows[""])
        waiting: dict[str, list[int]] = {name: [] for name in rows}
        own_epochs: Counter[str] = Counter()

        def draw(name: str) -> Row:
            if not waiting[name]:
                order = reference_order.shuffled(len(rows[name]), self.options.get("seed", 0), own_epochs[name], name)
                waiting[name] = sorted(order, reverse=True) if self.options.get("shuffle") is False else order[::-1]
                own_epochs[name] += 1
            return rows[name][waiting[name].pop()]

        epochs = [[draw(name) for name in names] for _ in range(self.options.get("epochs", 1))]
        if pool := self.options.get("group_by_length"):
            for drawn in epochs:
                for start in range(0, len(drawn), pool):
                    drawn[start : start + pool] = sorted(
                        drawn[start : start + pool], key=lambda row: -sum(map(len, row))
                    )
        return epochs
