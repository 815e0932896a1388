"""What the rest of the core sees of a corpus: where each document lies, and a way to copy tokens out.

`Parts` hold the tokens. Any other `Documents` are a view, which presents the tokens of some `Parts` as other documents.
A token's *address* is its index among all the tokens, as if the parts lay end to end.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, advise
from agnostic_data.ragged import groups, offsets_of, ranges
from agnostic_data.storage.folder import Folder
from agnostic_data.store.gather import copy_runs, spill_runs
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.manifest import Index, Member
from agnostic_data.store.origins import RECORDS_PER_MEMBER, Lineage, Origin, Origins, Skipped
from agnostic_data.store.token_columns import (
    Runs,
    blank,
)
from agnostic_data.store.tokenized import MAX_ID, Encoded, LossMasks, Tokenized

# Up to this many documents, each process keeps offsets and plans in memory. For more, they are mapped from files.
SMALL = 1 << 18
_TOKENS_AT_ONCE = 1 << 22  # About how many tokens `Documents.scan` reads at a time.
_OWN_AND_NEXT = np.array([[0], [1]])  # Added to documents' numbers, to look up where they start and stop.


class Documents(ABC):
    """Numbered documents, and where their tokens lie.

    A `documents` argument is a flat array of document numbers, and the arrays that come back have the same shape.
    """

    info: CorpusInfo  # What the documents have in common. Most views have the info of what they show.
    parts: "Parts"  # What holds the tokens. It is only for the packages `store` and `corpus`.
    fingerprint: str  # A hash that identifies these documents, for plans and saved states.
    num_documents: int
    num_tokens: int
    remote = False  # Whether to read a document may download its whole part.
    plan_cache: Folder | None = None  # Where layouts may keep their plans.
    num_splits = 0  # How many splits by record, content or a column led here. Each further one uses other hashes.

    @abstractmethod
    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The address of each document's first token, and its number of tokens."""

    @abstractmethod
    def roots(self, documents: np.ndarray) -> np.ndarray:
        """The number that each document has in `base`. For a chunk, that of the document it was cut from."""

    @abstractmethod
    def record_keys(self) -> np.ndarray:
        """A key for each document, which `Corpus.split` hashes. Documents with equal keys stay together."""

    @abstractmethod
    def part_starts(self) -> np.ndarray:
        """``[parts + 1]``: the number of each part's first document, followed by `num_documents`.

        ``shuffle="local"`` uses these. A saved corpus keeps the ones that it had before it was saved. In a view that
        reorders documents, a "part" is just a stretch with as many documents as the view takes from that part.
        """

    @property
    def base(self) -> "Documents":
        """The documents under every view, as `roots` numbers them. Documents that are no view are their own base."""
        return self.parts

    @property
    def lineages(self) -> list[Lineage]:
        """Where the records came from. There is one lineage, unless corpora were joined."""
        return self.parts.lineages

    def gather(
        self,
        addresses: np.ndarray,
        counts: np.ndarray,
        places: np.ndarray,
        size: int,
        fill: int | None = 0,
        scattered: bool = False,
    ) -> np.ndarray:
        """Copy runs of tokens into a new array of shape ``[size]`` and type `info.dtype`.

        Args:
            addresses: ``[runs]``, the address of each run's first token. A run lies within one part.
            counts: ``[runs]``, each run's number of tokens.
            places: ``[runs]``, where each run starts in the result.
            size: The length of the result.
            fill: The id to put wherever no run is copied. None is quicker, and leaves arbitrary ids there. The runs
                must then be in the order that `spill_runs` needs, with room after the last one.
            scattered: Whether the runs lie far apart. See `Parts.buffer`.
        """
        return self.parts.gather(addresses, counts, places, size, fill, scattered)

    def peek(self, addresses: np.ndarray) -> np.ndarray:
        """The token at each address, as int64. This is quick but unchecked, so none of them may reach a batch."""
        return self.parts.peek(addresses)

    def read(self, address: int, count: int) -> np.ndarray:
        """A copy of the `count` tokens that start at `address`."""
        return self.gather(np.array([address]), np.array([count]), np.array([0]), count)

    def read_ahead(self, documents: np.ndarray) -> None:
        """A hint that these documents will be needed soon. Only remote ones have a use for it."""
        self.parts.read_ahead(self.roots(documents))

    def origin_of(self, document: int, token: int = 0) -> Origin:
        """The file and line of a document. In plain text, the line is that of the document's `token`."""
        numbers = np.array([document])
        return self.parts.origin_at(int(self.roots(numbers)[0]), int(self.locate(numbers)[0][0]) + token)

    def record(self, document: int) -> Any:
        """The source record that a document was made from."""
        return self.parts.record(int(self.roots(np.array([document]))[0]))

    def records_and_lines(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of the record that each document came from, and the line on which it starts."""
        return self.parts.records_and_lines(self.roots(documents))

    def origins(self) -> list[Origins]:
        """The origins of each store that these documents lie in. A store that was joined twice is listed once."""
        return [lineage.origins for lineage in self._distinct_lineages() if lineage.origins]

    def skipped(self) -> list[Skipped]:
        """The bad records that were left out of those stores."""
        return [skipped for lineage in self._distinct_lineages() for skipped in lineage.skipped()]

    def _distinct_lineages(self) -> list[Lineage]:
        return list({lineage.member.origins: lineage for lineage in self.lineages}.values())

    def unused_keys(self) -> list[str]:
        """The keys of the source's records that played no part in the tokens."""
        return list(dict.fromkeys(key for origins in self.origins() for key in origins.unused_keys))

    def source_files(self) -> list[str]:
        """The files that the stores were made from. A view may hold nothing of some of them."""
        return [name for lineage in self.lineages for name, _ in lineage.file_starts()]

    def files_of(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `source_files` each document came from, and the number of its record within that file."""
        starts = [lineage.file_starts() for lineage in self.lineages]
        firsts = np.array(
            [member * RECORDS_PER_MEMBER + first for member, own in enumerate(starts) for _, first in own]
        )
        records, _ = self.records_and_lines(documents)
        files = firsts.searchsorted(records, "right") - 1
        return files, records - firsts[files]

    def records_by_file(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """The name of each source file that has documents here, those documents, and their records' numbers in it."""
        names, (files, records) = self.source_files(), self.files_of(np.arange(self.num_documents))
        return ((names[file], documents, records[documents]) for file, documents in groups(files))

    def left_out(self) -> Counter[tuple[str, str]]:
        """What the views that led here left out, by their method ("select" or "unique") and "documents" or "tokens"."""
        return Counter()

    def lengths(self, start: int, stop: int) -> np.ndarray:
        """The number of tokens in each document of ``range(start, stop)``."""
        _, lengths = self.locate(np.arange(start, stop))
        return lengths

    def masks(self, documents: np.ndarray) -> LossMasks | None:
        """The loss masks of these documents. None for plain text, all of which is learned."""
        if self.info.corpus_type.kind == "text":
            return None
        if self.info.corpus_type.kind == "prompt":  # It may be the start of a stored chat, whose masks are not its own.
            _, lengths = self.locate(documents)
            return LossMasks(lengths, np.zeros_like(lengths), np.zeros((0, 2), np.int64))
        return self.read_masks(documents)

    @abstractmethod
    def read_masks(self, documents: np.ndarray) -> LossMasks:
        """The masks that are stored for these documents, whatever kind they are shown as."""

    def column(self, name: str, documents: np.ndarray) -> np.ndarray:
        """These documents' values in one of `info.column_types`, as a new array of that type."""
        raise KeyError(name)

    def copy_values(self, name: str, runs: Runs, target: np.ndarray) -> None:
        """Copy runs of one of `info.token_columns` into `target`. There must be a run, and none may be empty."""
        raise KeyError(name)

    def token_values(self, name: str, documents: np.ndarray) -> np.ndarray:
        """A token column's values for all the places of these documents, of which there must be one."""
        addresses, lengths = self.locate(documents)
        offsets = offsets_of(lengths + 1)
        values = blank(name, offsets[-1], self.info.token_columns[name])
        self.copy_values(name, Runs(documents, addresses, lengths + 1, offsets[:-1]), values)
        return values

    def places(self, documents: np.ndarray) -> np.ndarray:
        """The place of each document's first token. See token_columns.py."""
        return self._first_places[documents]

    @cached_property
    def _first_places(self) -> np.ndarray:
        return offsets_of(self.lengths(0, self.num_documents) + 1)

    def scan(
        self, start: int = 0, stop: int | None = None, values: bool = False
    ) -> Iterator[tuple[np.ndarray, Tokenized]]:
        """Read the documents in order, a few million tokens at a time. Yields their numbers and the documents.

        With `values`, their token columns are read too.
        """
        stop = self.num_documents if stop is None else stop
        types = self.info.token_columns if values else {}
        at_once = _TOKENS_AT_ONCE // (1 + sum(dtype.itemsize for dtype in types.values()) // 16)
        for first in range(start, stop, SMALL):
            numbers = np.arange(first, min(first + SMALL, stop))
            addresses, lengths = self.locate(numbers)
            group_keys = offsets_of(lengths)[:-1] // at_once
            for _, group in groups(group_keys):
                offsets = offsets_of(lengths[group])
                ids = self.gather(addresses[group], lengths[group], offsets[:-1], offsets[-1])
                found = {name: self.token_values(name, numbers[group]) for name in types}
                yield numbers[group], Tokenized(Encoded(ids, offsets), self.masks(numbers[group]), found)


class Parts(Documents):
    """Documents that lie end to end in one or more flat buffers. A subclass supplies `buffer` and `index`."""

    part_types: list[np.dtype] | None = None  # The type of each part's tokens, if they don't all have `dtype`.
    trusted_ids = True  # If not, the ids could be any numbers, so they are checked as they are read.

    def __init__(self, info: CorpusInfo, documents_per_part: list[int], tokens_per_part: list[int]) -> None:
        self.info = info
        self._first_documents = offsets_of(documents_per_part)
        self._first_tokens = offsets_of(tokens_per_part)
        self.num_documents = int(self._first_documents[-1])
        self.num_tokens = int(self._first_tokens[-1])

    @property
    def parts(self) -> "Parts":  # type: ignore[override]
        return self

    @abstractmethod
    def buffer(self, part: int, scattered: bool) -> tuple[Any, int]:
        """A part's buffer of bytes, and the byte at which its tokens start.

        `scattered` says that the reads will jump about, so the operating system should not read ahead.
        """

    @abstractmethod
    def index(self, part: int) -> Index:
        """Where a part's documents lie in it, with their origins and loss masks."""

    def checked_buffers(
        self, parts: np.ndarray, starts: np.ndarray, counts: np.ndarray, scattered: bool
    ) -> Callable[[int], tuple[Any, int]]:
        """A function like `buffer`, which first checks these runs of tokens for damage. Only a store can."""
        return lambda part: self.buffer(part, scattered)

    def origin_at(self, document: int, address: int) -> Origin:
        """The file and line of the token at `address` in `document`. With no source, documents count as lines."""
        return Origin(self.info.name, document + 1)

    def record(self, document: int) -> Any:
        """The source record that a document was made from."""
        raise DataError(f"{self.info.name}: this corpus was made from ids, so it has no records. Use corpus[i].")

    def places(self, documents: np.ndarray) -> np.ndarray:
        return self.locate(documents)[0] + documents

    def records_and_lines(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of the record that each document came from, and the line on which it starts."""
        return documents, documents + 1

    @cached_property
    def lineages(self) -> list[Lineage]:
        """Where the records came from. There is one lineage, unless corpora were joined."""
        firsts = np.unique(self._first_documents)[:-1]
        places = zip(firsts.tolist(), self.locate(firsts)[0].tolist(), strict=True)
        token_files = [(self.origin_at(first, address).path, first) for first, address in places]
        return [Lineage(self.info.name, Member(None, None, token_files))]

    def read_ahead(self, documents: np.ndarray) -> None:
        """A hint that these documents will be needed soon. Only remote parts have a use for it."""

    def roots(self, documents: np.ndarray) -> np.ndarray:
        return documents

    def record_keys(self) -> np.ndarray:
        return np.arange(self.num_documents)

    def part_starts(self) -> np.ndarray:
        return self._first_documents

    def part_sizes(self) -> np.ndarray:
        """``[2, parts]``: each part's number of documents, and its number of tokens."""
        return np.diff([self._first_documents, self._first_tokens])

    def part_of(self, document: int) -> tuple[int, int]:
        """The part that holds a document, and the document's number within that part."""
        part = int(self._first_documents.searchsorted(document, "right")) - 1
        return part, int(document - self._first_documents[part])

    def by_part(self, documents: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Group documents by the part that holds them.

        Yields the part, the indices in `documents` of those that it holds, and their numbers within the part.
        """
        for part, places in groups(self._first_documents.searchsorted(documents, "right") - 1):
            yield part, places, documents[places] - self._first_documents[part]

    def _offsets(self, start: int, stop: int) -> np.ndarray:
        """``[stop - start + 1]``: the address of each document in ``range(start, stop)``, then where the last ends."""
        first_part = self._first_documents.searchsorted(start, "right") - 1
        stop_part = self._first_documents.searchsorted(stop)
        addresses = []
        for part in range(first_part, stop_part):
            first_document = self._first_documents[part]
            offsets = self.index(part).offsets[max(start - first_document, 0) : stop - first_document + 1]
            if part > first_part:
                offsets = offsets[1:]  # The part before this one ended at the same address.
            addresses.append(offsets + self._first_tokens[part])
        return np.concatenate(addresses or [np.zeros(1, np.int64)])  # An era may have no parts.

    @cached_property
    def _all_offsets(self) -> np.ndarray:
        return self._offsets(0, self.num_documents)

    def lengths(self, start: int, stop: int) -> np.ndarray:
        return np.diff(self._offsets(start, stop)) if stop > start else np.zeros(0, np.int64)

    def locate(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.num_documents <= SMALL:
            addresses = self._all_offsets[documents]
            return addresses, self._all_offsets[1:][documents] - addresses
        addresses, ends = edges = np.empty((2, len(documents)), np.int64)
        for part, places, numbers in self.by_part(documents):
            offsets = self.index(part).offsets
            part_address = self._first_tokens[part]
            edges[:, places] = offsets[numbers + _OWN_AND_NEXT] + part_address
        return addresses, ends - addresses

    def read_masks(self, documents: np.ndarray) -> LossMasks:
        found = []
        for part, places, numbers in self.by_part(documents):
            index = self.index(part)
            first_spans, stop_spans = index.span_offsets[numbers + _OWN_AND_NEXT]
            counts = stop_spans - first_spans
            found.append(
                (places, LossMasks(index.conditions[numbers], counts, index.spans[ranges(first_spans, counts)]))
            )
        return LossMasks.merged(len(documents), found)

    def gather(
        self,
        addresses: np.ndarray,
        counts: np.ndarray,
        places: np.ndarray,
        size: int,
        fill: int | None = 0,
        scattered: bool = False,
    ) -> np.ndarray:
        if not counts.all():
            nonempty = counts != 0
            addresses = addresses[nonempty]
            places = places[nonempty]
            counts = counts[nonempty]
        spills = fill is None and self.trusted_ids and self.part_types is None
        tokens = np.empty(size, self.info.dtype) if spills else np.full(size, fill or 0, self.info.dtype)
        if len(counts):
            parts = self._first_tokens.searchsorted(addresses, "right") - 1
            try:
                starts = addresses - self._first_tokens[parts]
                buffers = self.checked_buffers(parts, starts, counts, scattered)
                if spills:
                    spill_runs(buffers, parts, starts, counts, tokens, places)
                else:
                    copy_runs(buffers, parts, starts, counts, tokens, places, self.part_types)
            except IndexError:
                raise DataError(
                    f"{self.info.name}: the index points outside the tokens. Run agnostic-data verify."
                ) from None
            if not self.trusted_ids:
                self._check_ids(tokens, parts, places, counts)
        return tokens

    def peek(self, addresses: np.ndarray) -> np.ndarray:
        tokens = np.empty(len(addresses), np.int64)
        for part, places in groups(self._first_tokens.searchsorted(addresses, "right") - 1):
            buffer, first_byte = self.buffer(part, True)
            dtype = self.info.dtype if self.part_types is None else self.part_types[part]
            stored = np.frombuffer(buffer, dtype, (len(buffer) - first_byte) // dtype.itemsize, first_byte)
            tokens[places] = stored.take(addresses[places] - self._first_tokens[part], mode="clip")
        return tokens

    def _check_ids(self, tokens: np.ndarray, parts: np.ndarray, places: np.ndarray, counts: np.ndarray) -> None:
        """Refuse any id outside the vocabulary, among the runs that `gather` has copied."""
        largest = self.info.vocabulary.size - 1 if self.info.vocabulary.size else MAX_ID
        if int(tokens.max()) <= largest and (tokens.dtype.kind == "u" or tokens.min() >= 0):
            return
        ids = tokens[ranges(places, counts)].astype(np.int64)  # The padding between the runs may be any id.
        if len(wrong := np.flatnonzero((ids < 0) | (ids > largest))):
            part = parts.repeat(counts)[wrong[0]]
            path = self.origin_at(int(self._first_documents[part]), int(self._first_tokens[part])).path
            more = "" if self.info.tokenizer_hash is None else " Check too that this tokenizer made it."
            raise DataError(
                f"{path}: some ids are not from 0 to {largest:,}, such as {ids[wrong[0]]:,}. Check the file, and "
                f"{advise('dtype=')}.{more}"
            )
