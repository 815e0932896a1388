"""A finished store, opened for reading."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.ragged import groups, ranges
from agnostic_data.storage.checked import QUICK_TO_HASH, CheckedArray, CheckedFile
from agnostic_data.storage.failures import obstacle
from agnostic_data.storage.folder import BLOCK_BYTES, HASHED_WHOLE, Blob, Folder
from agnostic_data.storage.mirror import Mirror
from agnostic_data.store.cache import hold
from agnostic_data.store.columns import column_types, read_values, token_column_types
from agnostic_data.store.documents import SMALL, Parts
from agnostic_data.store.gather import copy_runs
from agnostic_data.store.info import CorpusInfo, Decoder
from agnostic_data.store.manifest import MANIFEST, Index, Manifest, StoredTokenizer, read_manifest
from agnostic_data.store.origins import RECORDS_PER_MEMBER, Lineage, Origin, Readers, SourceFile
from agnostic_data.store.token_columns import (
    Runs,
)

MAX_CACHE_BYTES = 32 << 30


class Store(Parts):
    """The documents of a store. A part's files are mapped, and downloaded if remote, only when they are needed.

    Args:
        folder: Where the store is.
        manifest: The store's manifest.
        local_cache: Where to keep plans, and copies of remote parts.
        readers: What loads its tokenizer and reads its source again. Without them, the store gives only tokens.
        max_cache_bytes: How much room those copies may take.
        moved_files: Where the source files are now, if they were elsewhere when the store was built.
        recut: Builds this store with the other cuts that a state of version 1 may know. It is for `migrations`.
        tokenizer: The store's tokenizer, if this process has it loaded.
    """

    def __init__(
        self,
        folder: Folder,
        manifest: Manifest,
        local_cache: Folder,
        readers: Readers | None,
        max_cache_bytes: int = MAX_CACHE_BYTES,
        moved_files: list[SourceFile] | None = None,
        recut: Callable[["Store"], "Store"] | None = None,
        *,
        tokenizer: Decoder | None = None,
    ) -> None:
        stored = manifest.tokenizer
        info = CorpusInfo(
            folder.location,
            manifest.corpus_type,
            manifest.vocabulary,
            np.dtype(manifest.dtype).newbyteorder("<"),
            column_types(manifest.parts),
            stored.file.hash if stored else None,
            partial(_load_tokenizer, readers, folder, stored) if readers and stored else None,
            tokenizer,
            token_column_types(manifest.parts),
        )
        documents_per_part = [part.num_documents for part in manifest.parts]
        super().__init__(info, documents_per_part, [part.num_tokens for part in manifest.parts])
        self.folder = folder
        self.manifest = manifest
        self.local_cache = local_cache
        self.recut = recut
        self.fingerprint = manifest.fingerprint
        self.plan_cache = local_cache.child("plans")
        self.remote = folder.remote
        self.num_splits = manifest.inherited.num_splits if manifest.inherited else 0
        self._options = (local_cache, readers, max_cache_bytes, moved_files, recut)
        self._readers = readers
        self._use = hold(folder)
        self._moved_files = moved_files
        self._mirror = Mirror(folder, local_cache.child("copies"), max_cache_bytes) if folder.remote else None
        self._files: dict[Blob, CheckedFile] = {}
        self._small_columns: dict[str, np.ndarray] = {}
        self._tokens = _PartFiles([part.tokens for part in manifest.parts], [info.dtype] * len(manifest.parts))
        self._values: dict[str, _PartFiles] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.fingerprint, *self._options)

    def _file(self, blob: Blob) -> CheckedFile:
        if (file := self._files.get(blob)) is None:
            file = self._mirror.copy_of(blob) if self._mirror else CheckedFile(self.folder, blob)
            if not (self._mirror or self.manifest.checksum):
                self._settle_without_sums(file)
            self._files[blob] = file
        return file

    def _settle_without_sums(self, file: CheckedFile) -> None:
        """A store without a checksum has no sums either. Hash a file if that is quick, or leave it to `verify`."""
        blob = file.blob
        is_small = blob.size <= HASHED_WHOLE or self.num_tokens * self.info.dtype.itemsize <= QUICK_TO_HASH
        if blob.size <= QUICK_TO_HASH and is_altered(self.folder, blob, thorough=is_small):
            file.open()  # This has the better message for a file that is missing or cut.
            raise self.folder.refusal(blob)
        file.settled = True

    def buffer(self, part: int, scattered: bool) -> tuple[Any, int]:
        return self._file(self.manifest.parts[part].tokens).map().data(scattered), 0

    def checked_buffers(
        self, parts: np.ndarray, starts: np.ndarray, counts: np.ndarray, scattered: bool
    ) -> Callable[[int], tuple[Any, int]]:
        return self._checked(self._tokens, parts, starts, counts, scattered)

    def _checked(
        self, files: "_PartFiles", parts: np.ndarray, starts: np.ndarray, counts: np.ndarray, scattered: bool
    ) -> Callable[[int], tuple[Any, int]]:
        if not files.unsettled[parts].any():
            return lambda part: (self._file(files.blobs[part]).map().data(scattered), 0)
        row_bytes = files.row_bytes[parts]
        first_blocks = starts * row_bytes // BLOCK_BYTES
        blocks_per_run = ((starts + counts) * row_bytes - 1) // BLOCK_BYTES + 1 - first_blocks
        blocks = ranges(first_blocks, blocks_per_run)
        places_by_part = dict(groups(parts.repeat(blocks_per_run)))

        def checked_buffer(part: int) -> tuple[Any, int]:
            file = self._file(files.blobs[part])
            mapped = file.map()
            mapped.data(scattered)
            mapped = file.checked(mapped, blocks[places_by_part[part]])
            files.unsettled[part] = not file.settled
            return mapped.buffer, 0

        return checked_buffer

    def copy_values(self, name: str, runs: Runs, target: np.ndarray) -> None:
        if (files := self._values.get(name)) is None:
            entries = [(part.token_columns or {}).get(name) for part in self.manifest.parts]
            blobs, types = (
                [one and one.file for one in entries],
                [one.dtype if one else np.dtype("V0") for one in entries],
            )
            files = self._values[name] = _PartFiles(blobs, types)
        parts = self._first_documents.searchsorted(runs.documents, "right") - 1
        if not (is_stored := files.row_bytes[parts] > 0).all():  # A part in which every weight is 1 has no file.
            runs, parts = runs.at(is_stored), parts[is_stored]
        if len(parts):
            starts = runs.addresses + runs.documents - self._first_tokens[parts] - self._first_documents[parts]
            # A document's values fill many pages, so it pays to let the system read ahead.
            buffers = self._checked(files, parts, starts, runs.counts, scattered=target[0].nbytes <= 8)
            copy_runs(buffers, parts, starts, runs.counts, target, runs.destinations, files.types)

    def index(self, part: int) -> Index:
        entry = self.manifest.parts[part]
        file = self._file(entry.index)
        is_settled = file.settled  # Asked first, since another thread may settle it by replacing a damaged map.
        mapped = file.map()
        data = mapped.data()
        if is_settled:
            return entry.parse_index(lambda first_byte, shape: np.ndarray(shape, "<i8", data, first_byte))
        return entry.parse_index(partial(CheckedArray, file, mapped))

    def column(self, name: str, documents: np.ndarray) -> np.ndarray:
        if self.num_documents > SMALL or self.info.column_types[name].hasobject:
            return self._gather_column(name, documents)
        if name not in self._small_columns:  # As with the offsets, a small copy saves a visit to each part.
            self._small_columns[name] = self._gather_column(name, np.arange(self.num_documents))
        return self._small_columns[name][documents]

    def _gather_column(self, name: str, documents: np.ndarray) -> np.ndarray:
        values = np.empty(len(documents), self.info.column_types[name])
        for part, places, numbers in self.by_part(documents):
            columns = self.manifest.parts[part].columns
            assert columns, "Every part has every column."
            file = self._file(columns.file)
            mapped = file.map()
            mapped.data()  # This refuses a file that was cut since it was mapped.
            words = CheckedArray(file, mapped, 0, (columns.file.size // 8,))
            values[places] = read_values(words, columns.entries[name], numbers)
        return values

    def read_ahead(self, documents: np.ndarray) -> None:
        if self._mirror:
            numbers = dict.fromkeys((self._first_documents.searchsorted(documents, "right") - 1).tolist())
            parts = [self.manifest.parts[number] for number in numbers]
            self._mirror.read_ahead([blob for part in parts for blob in part.blobs()])

    @cached_property
    def lineages(self) -> list[Lineage]:
        return [
            Lineage(self.info.name, member, self.folder, self._readers, self._moved_files)
            for member in self.manifest.members()
        ]

    def records_and_lines(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        records, lines = np.empty((2, len(documents)), np.int64)
        for part, places, numbers in self.by_part(documents):
            index = self.index(part)
            records[places] = index.records[numbers] + self.manifest.parts[part].first_record
            lines[places] = index.lines[numbers]
        return records, lines

    def _trace(self, document: int) -> tuple[Lineage, int, int]:
        """A document's lineage, the number of its record there, and its line."""
        part, number = self.part_of(document)
        index = self.index(part)
        member, record = divmod(int(index.records[number]) + self.manifest.parts[part].first_record, RECORDS_PER_MEMBER)
        return self.lineages[member], record, int(index.lines[number])

    def part_starts(self) -> np.ndarray:
        inherited = self.manifest.inherited
        return np.array(inherited.part_starts) if inherited else super().part_starts()

    def record_keys(self) -> np.ndarray:
        if (inherited := self.manifest.inherited) and inherited.keys:
            return np.frombuffer(self.folder.read_whole(inherited.keys), "<u8")
        return self.records_and_lines(np.arange(self.num_documents))[0]

    def origin_at(self, document: int, address: int) -> Origin:
        lineage, record, line = self._trace(document)
        path, line, is_plain_text = lineage.place(record, line)
        return Origin(path, line + (self._newlines_before(document, address) if is_plain_text else 0))

    def _newlines_before(self, document: int, address: int) -> int:
        """Count the newlines in a document before the token at `address`."""
        part, number = self.part_of(document)
        index = self.index(part)
        part_address = int(self._first_tokens[part])
        offset = address - part_address
        # Count from the document's last mark before the token. If it has none, count from its start.
        start = int(index.offsets[number])
        newlines = 0
        mark = index.marks[:, 0].searchsorted(offset, "right") - 1
        if mark >= 0 and index.marks[mark, 0] > start:
            start, newlines = index.marks[mark].tolist()
        if offset == start or self.info.tokenizer is None:
            return newlines
        ids, counts = np.unique(self.read(part_address + start, offset - start), return_counts=True)
        newlines_per_id = [self.info.tokenizer.newlines_in(token) for token in ids.tolist()]
        return newlines + int(counts @ newlines_per_id)

    def record(self, document: int) -> Any:
        lineage, record, _ = self._trace(document)
        return lineage.record(record)


class _PartFiles:
    """One file of each part, whose rows have these types: its tokens, or one token column."""

    def __init__(self, blobs: list[Any], types: list[np.dtype]) -> None:
        self.blobs = blobs
        self.types = [dtype.base for dtype in types]
        self.row_bytes = np.array([dtype.itemsize for dtype in types], np.int64)
        self.unsettled = np.ones(len(blobs), bool)  # Which are yet to be checked.


def is_altered(folder: Folder, blob: Blob, thorough: bool = False) -> bool:
    """Whether a file of a local store is missing, or has changed since the store was built.

    The manifest is written last, so a file that is older than it has not been edited. It is hashed only if
    `thorough`, which also finds the damage of a failing disk.
    """
    try:
        status = os.stat(folder.path(blob.name))
        manifest_status = os.stat(folder.path(MANIFEST))
        if status.st_size != blob.size:
            return True
        return (thorough or status.st_mtime_ns >= manifest_status.st_mtime_ns) and not folder.holds(blob)
    except OSError as error:
        if refusal := obstacle(folder.path(blob.name), error):
            raise refusal from None
        return True


def _load_tokenizer(readers: Readers, folder: Folder, stored: StoredTokenizer) -> Decoder:
    return readers.tokenizer(stored.read(folder))


def _reopen(folder: Folder, fingerprint: str, *options: Any) -> Store:
    """Unpickle a store. A pickle holds only its location, so check that the same store is still there."""
    manifest = read_manifest(folder)
    if manifest is None or manifest.fingerprint != fingerprint:
        raise DataError(f"{folder.location}: this store was removed or replaced while in use. Tokenize it again.")
    return Store(folder, manifest, *options)
