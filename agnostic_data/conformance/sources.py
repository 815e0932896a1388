"""A description of a corpus or a stream, and its layout. It gives both the library's rows and the reference's."""

import json
import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import agnostic_data as ad
from agnostic_data.conformance import reference, reference_order
from agnostic_data.conformance.corpora import Described, Records, scratch_folder
from agnostic_data.conformance.reference import Row, Segment

_DEFAULT_OVERFLOW = {
    "text": "split",
    "pair": "truncate",
    "chat": "truncate",
    "preference": "truncate",
    "prompt": "drop",
}
_DEFAULT_WINDOW = 1 << 20
_PARTS_SHUFFLED_TOGETHER = 4


@dataclass(frozen=True)
class Source:
    corpus: Described
    layout: str  # "blocks", "pack" or "pad".
    length: int
    options: Mapping[str, Any] = field(default_factory=dict)  # The layout's keyword arguments.

    @property
    def frame(self) -> reference.Frame:
        options, special = self.options, self.corpus.special
        bos = special.bos if options.get("bos", special.adds_bos) else None
        eos = special.eos if options.get("eos", special.adds_eos) else None
        return reference.Frame(bos, eos, "bos" not in options, "eos" not in options, options.get("max_prompt"))

    @property
    def side(self) -> str:
        """Where the padding is."""
        return self.options.get("side", "left" if (self.layout, self.corpus.kind) == ("pad", "prompt") else "right")

    @property
    def pad(self) -> int:
        return self.options.get("pad_id", self.corpus.special.pad)

    @property
    def packed(self) -> bool:
        """Whether a sequence may have several segments."""
        return self.layout == "pack" or self.options.get("isolate", False)

    @property
    def continues(self) -> bool:
        """Whether a row's last position may have a target, as it does in blocks and where a document is split."""
        return self.layout == "blocks" or any(row[-1][-1].target for row in self.expected_rows())

    @property
    def has_two_sequences(self) -> bool:
        """Whether each row is a padded preference, whose two segments go to separate fields."""
        return self.corpus.kind == "preference" and self.layout == "pad"

    def rows(self) -> ad.Rows:
        """The library's rows. Where a default loses tokens, it is named, since the loss is meant."""
        if self.layout == "blocks":
            loss = {"tail": "drop"}
        else:
            loss = {} if self.corpus.kind == "text" else {"overflow": _DEFAULT_OVERFLOW[self.corpus.kind]}
        return getattr(ad, self.layout)(self._built_corpus, self.length, **{**loss, **self.options})

    def expected_rows(self) -> list[Row]:
        """The reference's rows."""
        return self._expected_rows

    def blocks_in_order(self, order: Iterable[int]) -> list[Row]:
        """The reference's blocks, with the documents joined in this order."""
        joined = self.corpus.kind == "text" and not (self.packed or self.options.get("reshuffle"))
        framed = reference.framed(self.corpus.documents(), self.frame, joined)
        stride = self.options.get("stride", self.length)
        tail, overlap = self.options.get("tail", "drop"), self.options.get("overlap", "learn")
        return reference.block_rows([framed[one] for one in order], self.length, stride, self.packed, tail, overlap)

    def local_runs(self) -> tuple[list[list[int]], int]:
        """The runs of rows that a local shuffle visits, and how many of them it mixes at a time."""
        if self.layout == "pack":
            run_of_document = [number // self._window for number in range(len(self.corpus.documents()))]
        else:
            run_of_document = [number for number, part in enumerate(self.corpus.parts()) for _ in part]
        runs: list[list[int]] = [[] for _ in range(run_of_document[-1] + 1)]
        for number, row in enumerate(self.expected_rows()):
            runs[run_of_document[_first_document(row)]].append(number)
        return runs, 1 if self.layout == "pack" else _PARTS_SHUFFLED_TOGETHER

    @cached_property
    def _built_corpus(self) -> ad.Corpus:
        return self.corpus.build()

    @property
    def _window(self) -> int:
        """`pack` rounds its window down to an even number of documents."""
        return self.options.get("window", _DEFAULT_WINDOW) // 2 * 2

    @cached_property
    def _expected_rows(self) -> list[Row]:
        options = self.options
        if self.layout == "blocks":
            return self.blocks_in_order(range(len(self.corpus.documents())))
        framed = reference.framed(self.corpus.documents(), self.frame)
        if "cut" in options or "max_response" in options:
            framed = self._trimmed(framed)
        items = [reference.spaced(item, options.get("multiple_of", 1)) for item in self._items(framed)]
        if self.layout == "pad" or not items:
            return items
        rows = self._packed_as_the_library_does(items)
        self._check_best_fit(rows, items)
        return rows

    def _trimmed(self, framed: list[list[reference.Token]]) -> list[list[reference.Token]]:
        """The documents after the options `cut` and `max_response`."""
        count = 2 if self.corpus.kind == "preference" else 1
        records = [framed[start : start + count] for start in range(0, len(framed), count)]
        num_bos = int(self.frame.bos is not None)
        how = (num_bos, self.packed, self.options.get("cut", "end"), self.options.get("max_response"))
        return [tokens for sides in records for tokens in reference.trimmed(sides, self.length, *how)]

    def _items(self, framed: list[list[reference.Token]]) -> list[Row]:
        """The units of a layout: a piece of a document, or both sides of a preference. No item spans two rows."""
        kind = self.corpus.kind
        overflow = self.options.get("overflow", _DEFAULT_OVERFLOW[kind])
        if kind == "preference":
            preferences = [
                reference.preference_pieces(chosen, rejected, self.length, overflow, self.packed)
                for chosen, rejected in zip(framed[::2], framed[1::2], strict=True)
            ]
            return [sides for sides in preferences if sides]
        items = []
        for document, tokens in zip(self.corpus.documents(), framed, strict=True):
            needs_target = document.condition is not None and kind != "prompt"
            items += [[piece] for piece in reference.document_pieces(tokens, self.length, overflow, needs_target)]
        return items

    def _packed_as_the_library_does(self, items: list[Row]) -> list[Row]:
        """Many packings are equally good, so ask the library which items share a row. Each must be used once."""
        planned = self.rows()
        in_order = ad.Batches(planned, len(planned), shuffle=False)
        unused: dict[tuple[int, int, int], list[Row]] = {}
        for item in items:
            unused.setdefault(_identity(item[0]), []).append(item)

        rows: list[Row] = [[] for _ in range(len(planned))]
        for trace in in_order.explain(0):
            row = rows[trace.row]
            if trace.start < reference.num_cells(row):  # A rejected side, which came with its chosen one.
                continue
            candidates = unused.get((trace.document, trace.first_token, trace.stop - trace.start))
            if not candidates:
                raise AssertionError(f"pack has a piece that the reference does not: {trace}.")
            if len(candidates) > 1:
                # In rows of one slot, `explain` can't tell BOS or EOS from the token beside it. The fields can.
                found = {name: array[trace.row].tolist() for name, array in in_order[0].items()}
                candidates.sort(key=lambda item: reference.fields(item, self.length, self.pad) == found)
            row += candidates.pop()
        if any(unused.values()):
            raise AssertionError(f"pack left out {sum(map(len, unused.values()))} pieces.")
        return rows

    def _check_best_fit(self, rows: list[Row], items: list[Row]) -> None:
        """The windows must come in order, each with as many rows as best-fit needs for it."""
        sizes: list[list[int]] = [[] for _ in range(math.ceil(len(self.corpus.documents()) / self._window))]
        for item in items:
            sizes[_first_document(item) // self._window].append(reference.num_cells(item))
        expected = []
        most = self.options.get("max_segments", self.length) // (2 if self.corpus.kind == "preference" else 1)
        for window, own_sizes in enumerate(sizes):
            expected += [{window}] * reference.best_fit_rows(own_sizes, self.length, most)
        rows = [[piece for piece in row if piece[0] is not reference.GAP] for row in rows]
        if max(map(len, rows)) > self.options.get("max_segments", self.length):
            raise AssertionError("pack has a row with more than max_segments.")
        found = [{piece[0].token.document // self._window for piece in row} for row in rows]
        if found != expected:
            raise AssertionError(f"pack's rows draw on the windows {found}, but best-fit's draw on {expected}.")


def _first_document(row: Row) -> int:
    return row[0][0].token.document


def _identity(piece: Segment) -> tuple[int, int, int]:
    """A piece as `explain` describes it: its document, the number of its first token, and its size."""
    first = piece[0].token
    return first.document, first.number, len(piece)


_SLICES_IN_AN_ERA = 4  # With eras as small as these, a slice holds at most a quarter of an era.


@dataclass(frozen=True)
class StreamSource(Source):
    """The records of `corpus`, dealt into JSONL files and streamed from there."""

    corpus: Records
    num_files: int = 3
    era_bytes: int = 200
    seed: int = 0

    def expected_rows(self) -> list[Row]:
        return [row for rows in self.rows_by_era for row in rows]

    @cached_property
    def rows_by_era(self) -> list[list[Row]]:
        """The reference's rows. An era may have none."""
        corpora = [replace(self.corpus, records=records) for records in self._records_by_era()]
        return [
            Source(corpus, self.layout, self.length, self.options).expected_rows() if corpus.records else []
            for corpus in corpora
        ]

    def _records_by_era(self) -> list[list[dict[str, Any]]]:
        """Slices come in a random order, and an era takes them until it has `era_bytes`."""
        slices = [one for lines in self._files() for one in self._slices(lines)]
        eras: list[list[dict[str, Any]]] = []
        filled = self.era_bytes
        for number in reference_order.shuffled_slices(len(slices), self.seed):
            if filled >= self.era_bytes:
                eras.append([])
                filled = 0
            size, lines = slices[number]
            eras[-1] += map(json.loads, lines)
            filled += size
        return eras

    def _slices(self, lines: Sequence[str]) -> list[tuple[int, list[str]]]:
        """Cut a file into equal ranges of bytes. For each, give its size and the lines that start in it."""
        size = sum(map(len, lines))
        count = math.ceil(size / (self.era_bytes // _SLICES_IN_AN_ERA))
        starts = [sum(map(len, lines[:number])) for number in range(len(lines))]
        shares = [range(size * number // count, size * (number + 1) // count) for number in range(count)]
        return [
            (size // count, [line for line, start in zip(lines, starts, strict=True) if start in share])
            for share in shares
        ]

    def _files(self) -> list[list[str]]:
        """Each file's lines. They are ASCII, so a character is a byte."""
        lines = [json.dumps(record) + "\n" for record in self.corpus.records]
        return [lines[first :: self.num_files] for first in range(self.num_files)]

    @cached_property
    def _built_corpus(self) -> Any:
        folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
        paths = [folder / f"{number:04}.jsonl" for number in range(self.num_files)]
        for path, lines in zip(paths, self._files(), strict=True):
            path.write_bytes("".join(lines).encode())
        return ad.stream(
            paths,
            "bytes",
            seed=self.seed,
            era_bytes=self.era_bytes,
            schema=self.corpus.schema(),
            columns=self.corpus.columns,
            cache_dir=folder / "cache",
            threads=1,
        )
