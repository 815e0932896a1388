"""Write documents into a store's parts."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import msgspec
import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.ragged import offsets_of
from agnostic_data.storage.folder import BlobWriter, Folder
from agnostic_data.store.columns import write_columns
from agnostic_data.store.manifest import Index, Part, PartColumns, StoredTokenColumn, TokenType
from agnostic_data.store.token_columns import (
    WEIGHTS,
    blank,
    common_type,
    type_of,
)
from agnostic_data.store.tokenized import LossMasks, Tokenized

# A part ends with the batch that brings it to either size. Fingerprints depend on where parts end, so these are frozen.
PART_TOKENS = 1 << 26
PART_DOCUMENTS = 1 << 20
_EMPTY = np.zeros(0, np.int64)
_PLACES_AT_ONCE = 1 << 20


class PartWriter:
    """Writes documents to parts named after `name`, and starts a new part whenever one is full.

    Tokens go straight to disk. Only the current part's index is kept in memory. Get one from `writing_parts`.
    """

    def __init__(self, folder: Folder, name: str, dtype: TokenType, files: contextlib.ExitStack) -> None:
        self._folder = folder
        self._name = name
        self._files = files  # Holds the files that are being written.
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self.parts: list[Part] = []  # Those that are finished.
        self._begin_part()

    def _begin_part(self) -> None:
        self._tokens: BlobWriter | None = None
        self._entries: list[np.ndarray] = []  # Each is [3, documents]: their lengths, records and lines.
        self._columns: list[Mapping[str, np.ndarray]] = []
        self._values: dict[str, tuple[BlobWriter, np.dtype]] = {}  # The file and the type of each token column.
        self._masks: list[LossMasks] = []
        self._marks: list[tuple[int, int]] = []  # See `Index.marks`.
        self._num_tokens = 0
        self._num_documents = 0

    def add(
        self,
        documents: Tokenized,
        records: Iterable[int],
        lines: Iterable[int],
        marks: Iterable[tuple[int, int]] = (),
        *,
        columns: Mapping[str, np.ndarray],
    ) -> None:
        """Append documents to the current part, with the record and the line that each came from.

        `marks` are as in `Index.marks`, with offsets that count from the first of these tokens. `columns` has each
        column's value for each document.
        """
        values = documents.values
        held = [(dtype, type_of(values[name])) for name, (_, dtype) in self._values.items() if name in values]
        if any(common_type(types) != types[0] for types in held):  # As when fractions follow whole numbers.
            self.finish_part()
        self._write_values(values, len(documents.tokens.ids) + len(documents.tokens.offsets) - 1)
        self._marks += [(self._num_tokens + offset, newlines) for offset, newlines in marks]
        self._write_tokens(documents.tokens.ids)
        if documents.masks is not None:
            self._masks.append(documents.masks)
        lengths = np.diff(documents.tokens.offsets)
        self._add_to_index(np.array([lengths, records, lines], np.int64), columns)

    def add_long(
        self,
        passages: Iterable[tuple[np.ndarray, str]],
        record: int,
        line: int,
        columns: Mapping[str, np.ndarray],
        weight: float,
    ) -> None:
        """Append one document of plain text that is too long to hold, given as the ids and text of each passage."""
        start = self._num_tokens
        newlines = 0

        def weigh(num_places: int) -> None:
            self._write_values({} if weight == 1 else {WEIGHTS: np.full(num_places, weight, np.float32)}, num_places)

        weigh(1)  # For its EOS.
        for ids, text in passages:
            weigh(len(ids))
            if len(ids):
                self._marks.append((self._num_tokens, newlines))
            self._write_tokens(ids)
            newlines += text.count("\n")
        length = self._num_tokens - start
        self._add_to_index(np.array([[length], [record], [line]], np.int64), columns)

    def _write_values(self, values: Mapping[str, np.ndarray], num_places: int) -> None:
        """Only weights may be missing for some documents, which then weigh 1."""
        for name in sorted(values.keys() - self._values.keys()):
            file_name = f"{self._name}-{len(self.parts)}.{len(self._values)}.values"
            file, dtype = self._files.enter_context(self._folder.create(file_name)), type_of(values[name])
            self._values[name] = file, dtype
            num_before = self._num_tokens + self._num_documents
            for start in range(0, num_before, _PLACES_AT_ONCE):
                file.write(blank(name, min(_PLACES_AT_ONCE, num_before - start), dtype))
        for name, (file, dtype) in self._values.items():
            own = values[name] if name in values else blank(name, num_places, dtype)
            file.write(np.ascontiguousarray(own, dtype.base.newbyteorder("<")).reshape(-1))

    def _write_tokens(self, ids: np.ndarray) -> None:
        if self._tokens is None:
            file_name = f"{self._name}-{len(self.parts)}.tokens"
            self._tokens = self._files.enter_context(self._folder.create(file_name))
        if (largest := ids.max(initial=0)) > np.iinfo(self._dtype).max:
            raise DataError(f"The tokenizer gave the id {largest}, which is not in its vocabulary. Fix the tokenizer.")
        self._tokens.write(ids.astype(self._dtype, copy=False))
        self._num_tokens += len(ids)

    def _add_to_index(self, entries: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        """Note the documents whose tokens were just written, and finish the part if they have filled it."""
        self._entries.append(entries)
        self._columns.append(columns)
        self._num_documents += entries.shape[1]
        if self._num_tokens >= PART_TOKENS or self._num_documents >= PART_DOCUMENTS:
            self.finish_part()

    def finish_part(self) -> None:
        """Close the token file and write its index. Does nothing if no document was added since the last part."""
        if self._tokens is None:
            return
        self._files.close()
        lengths, records, lines = np.concatenate(self._entries, axis=1)
        masks = [_EMPTY] * 3
        if self._masks:
            conditions, span_counts, spans = map(np.concatenate, zip(*self._masks, strict=True))
            masks = [conditions, offsets_of(span_counts), spans]
        index = Index(offsets_of(lengths), records, lines, np.array(self._marks, np.int64), *masks)
        with self._folder.create(f"{self._name}-{len(self.parts)}.index") as file:
            for array in index:
                file.write(np.ascontiguousarray(array, "<i8").reshape(-1))
        part = Part(
            tokens=self._tokens.blob,
            index=file.blob,
            num_documents=self._num_documents,
            num_tokens=self._num_tokens,
            num_marks=len(self._marks),
            num_spans=len(index.spans) if self._masks else None,
            fingerprint=digest(self._tokens.blob.hash, index.offsets, *masks),
            columns=self._write_columns(),
            token_columns={
                name: StoredTokenColumn(values.blob, dtype.base.name, dtype.shape)
                for name, (values, dtype) in self._values.items()
            }
            or msgspec.UNSET,
        )
        self.parts.append(part)
        self._begin_part()

    def _write_columns(self) -> PartColumns | msgspec.UnsetType:
        columns = {name: np.concatenate([added[name] for added in self._columns]) for name in self._columns[0]}
        if not columns:
            return msgspec.UNSET
        return write_columns(self._folder, f"{self._name}-{len(self.parts)}.columns", columns)


@contextlib.contextmanager
def writing_parts(folder: Folder, name: str, dtype: TokenType) -> Iterator[PartWriter]:
    """Gives a `PartWriter`, and finishes its last part unless the block raises an error."""
    with contextlib.ExitStack() as files:
        writer = PartWriter(folder, name, dtype, files)
        yield writer
        writer.finish_part()
