"""The store format, as docs/store-format.md describes it. A change that misleads a reader needs a new version."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from agnostic_data.errors import DataError
from agnostic_data.storage.checked import BrokenSealError, forget_maps, seal, unseal
from agnostic_data.storage.failures import damaged, obstacle
from agnostic_data.storage.folder import Blob, Folder
from agnostic_data.store.tokenized import CorpusType, Definition, Vocabulary

FORMAT = "agnostic-data"
VERSION = 2  # Only a store that has token columns says so. Any other is written as version 1.
MANIFEST = "manifest.json"
# Matches the name of every file that a store, finished or not, may hold.
STORE_FILE = re.compile(
    r"([0-9a-f]{32}(\.json|\.sums|\.keys|-\d+\.(tokens|index|columns|\d+\.values))|manifest\.json"
    r"|origins-[0-9a-f]{16}\.json|records(-[0-9a-f]{16})?\.jsonl"
    r"|tokenizer\.(json|bytes|sentencepiece|tiktoken|python))(\.[0-9a-f]{16}\.tmp)?"
)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
TokenType = Literal["uint16", "uint32"]
ColumnType = Literal["bool", "int64", "float64", "string"]


class Index(NamedTuple):
    """A part's index file: these arrays of little-endian int64, one after another."""

    offsets: np.ndarray  # [documents + 1]: where each document starts among the part's tokens.
    records: np.ndarray  # [documents]: the number of each document's record, minus the part's `first_record`.
    lines: np.ndarray  # [documents]: the line of the source on which each document starts.
    # [marks, 2]: a token's offset in the part, and how many newlines its document has before it. Only long documents
    # have marks. They let us find a token's line without reading its document from the start.
    marks: np.ndarray
    # These three describe the loss masks. They are empty in a part that has none.
    conditions: np.ndarray  # [documents]: how many leading tokens are the condition.
    span_offsets: np.ndarray  # [documents + 1]: where each document's spans start in `spans`.
    spans: np.ndarray  # [spans, 2]: the start and stop of each span, within its document.


class StoredColumn(msgspec.Struct, frozen=True, gc=False):
    type: ColumnType
    start: Count  # The 8-byte word of the file at which its values start.


class PartColumns(msgspec.Struct, frozen=True, gc=False):
    """The manifest's entry for a part's columns file. See columns.py."""

    file: Blob
    entries: dict[str, StoredColumn]


class StoredTokenColumn(msgspec.Struct, frozen=True, gc=False):
    """The manifest's entry for a file of little-endian values, with a row for each place of a part."""

    file: Blob
    type: Annotated[str, msgspec.Meta(pattern="^(bool|u?int(8|16|32|64)|float(16|32|64))$")]
    shape: tuple[Count, ...]  # Of a row.

    @property
    def dtype(self) -> np.dtype:
        return np.dtype((np.dtype(self.type).newbyteorder("<"), self.shape))


class Part(msgspec.Struct, frozen=True, gc=False):
    """The manifest's entry for one token file, its index file, and the files of any columns."""

    tokens: Blob
    index: Blob
    num_documents: Count
    num_tokens: Count
    num_marks: Count
    num_spans: Count | None  # None if the part has no loss masks.
    fingerprint: str  # A hash of the tokens, offsets and masks. Records and lines don't affect batches.
    first_record: Count = 0
    columns: PartColumns | msgspec.UnsetType = msgspec.UNSET
    token_columns: dict[str, StoredTokenColumn] | msgspec.UnsetType = msgspec.UNSET

    def blobs(self) -> list[Blob]:
        """The part's files."""
        columns = [self.columns, *(self.token_columns or {}).values()]
        return [self.tokens, self.index, *(one.file for one in columns if one)]

    def index_sizes(self) -> list[int]:
        """How many int64 values each array of the `Index` has, in order."""
        count = self.num_documents
        masks = [0, 0, 0] if self.num_spans is None else [count, count + 1, 2 * self.num_spans]
        return [count + 1, count, count, 2 * self.num_marks, *masks]

    def parse_index(self, array_at: Callable[[int, tuple[int, ...]], Any]) -> Index:
        """Cut the index file into its arrays. `array_at` gives the array that starts at a byte and has a shape."""
        arrays = []
        start = 0
        for name, size in zip(Index._fields, self.index_sizes(), strict=True):
            arrays.append(array_at(start, (size // 2, 2) if name in ("marks", "spans") else (size,)))
            start += 8 * size
        return Index(*arrays)


class StoredTokenizer(msgspec.Struct, frozen=True):
    """The manifest's entry for a tokenizer: its `Definition`, with the data in a file of its own."""

    kind: str
    file: Blob
    roles: dict[str, str | int]

    @classmethod
    def write(cls, folder: Folder, definition: Definition) -> "StoredTokenizer":
        name = "tokenizer.json" if definition.kind == "tokenizers" else f"tokenizer.{definition.kind}"
        return cls(definition.kind, folder.write(name, definition.data), definition.roles)

    def read(self, folder: Folder) -> Definition:
        return Definition(self.kind, folder.read_whole(self.file), self.roles)


class Member(msgspec.Struct, frozen=True):
    """Where the records of one member of a joined corpus came from. The fields are as in `Manifest` and `Inherited`."""

    origins: Blob | None
    records: Blob | None
    token_files: list[tuple[str, Count]]


class Inherited(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a store that `save` wrote afresh needs, besides its parts, to act as the corpus that was saved."""

    keys: Blob | None  # Its `Documents.record_keys`, as little-endian uint64. None if they are the records' numbers.
    part_starts: list[Count]  # Its `Documents.part_starts`, which decide the order of a local shuffle.
    # For ids that came from no records: the name of each file of them, and the number of its first document.
    token_files: list[tuple[str, Count]]
    num_splits: Count = 0  # Its `Documents.num_splits`.
    members: list[Member] = []  # Only for a joined corpus, which has no origins of its own.


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Describes a store. It is written last, so a folder that has one holds a finished store."""

    checksum: str | msgspec.UnsetType = msgspec.UNSET  # As it was read. In version 1 it is optional.
    format: str = FORMAT
    version: int = 1
    fingerprint: str
    dtype: TokenType
    vocabulary: Vocabulary
    corpus_type: CorpusType = msgspec.field(name="traits")
    tokenizer: StoredTokenizer | None
    origins: Blob | None = None  # Says which source file each record came from.
    records: Blob | None = None  # A copy of the records, if they came from memory and not from files.
    sources: str = ""  # A hash of the source files' paths.
    num_notices: Count = msgspec.field(default=0, name="num_remarks")  # The length of `Origins.all_notices`.
    inherited: Inherited | None = None
    parts: list[Part]

    def members(self) -> list[Member]:
        """Where the records came from. A store that was not joined from others is its own only member."""
        if self.inherited and self.inherited.members:
            return self.inherited.members
        return [Member(self.origins, self.records, self.inherited.token_files if self.inherited else [])]

    def blobs(self) -> list[Blob]:
        """Every file that the manifest names."""
        part_files = [blob for part in self.parts for blob in part.blobs()]
        other_files = [self.tokenizer.file if self.tokenizer else None]
        other_files += [blob for member in self.members() for blob in (member.origins, member.records)]
        other_files.append(self.inherited.keys if self.inherited else None)
        return part_files + [blob for blob in other_files if blob]

    def forget_maps(self) -> None:
        """Drop this process's maps of the store's files. After a rebuild they would still show the damaged ones."""
        for blob in self.blobs():
            forget_maps(blob.hash)

    def write(self, folder: Folder) -> None:
        version = 2 if any(part.token_columns for part in self.parts) else 1  # Version 1's readers would drop weights.
        unsealed = replace(self, checksum=msgspec.UNSET, version=version)
        folder.write(MANIFEST, msgspec.json.format(seal(unsealed), indent=1))


class NewerStoreError(DataError):
    """A later release wrote this store. It is not damaged, so it must not be rebuilt and overwritten."""


class _Header(msgspec.Struct):
    """The fields that every version of the manifest has. They are read first, since the others may differ."""

    format: Literal["agnostic-data"]
    version: int


def read_manifest(folder: Folder) -> Manifest | None:
    """Read and check a store's manifest. None if the folder has none."""
    path = folder.path(MANIFEST)
    try:
        if (data := folder.read(MANIFEST)) is None:
            return None
        if (version := msgspec.json.decode(data, type=_Header).version) > VERSION:
            raise NewerStoreError(
                f"{path}: this store has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade agnostic-data. If no later release wrote it, it is damaged: delete it and tokenize again."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, f"is not a valid manifest ({error})") from None
    except OSError as error:
        unreadable = DataError(f"{path}: can't be read ({error.strerror}). Check its permissions.")
        raise obstacle(path, error) or unreadable from None
    token_bytes = np.dtype(manifest.dtype).itemsize
    for part in manifest.parts:
        tokens_size = part.num_tokens * token_bytes
        index_size = sum(part.index_sizes()) * 8
        columns, num_places = (part.token_columns or {}).values(), part.num_tokens + part.num_documents
        values_fit = all(one.file.size == num_places * one.dtype.itemsize for one in columns)
        if part.tokens.size != tokens_size or part.index.size != index_size or not values_fit:
            raise damaged(path, f"gives counts for {part.tokens.name} that don't fit its size")
    try:
        unseal(data)
    except BrokenSealError:
        raise damaged(path, "does not have its own checksum") from None
    return manifest


def token_type(vocab_size: int | None) -> TokenType:
    """The narrowest type of a store that holds every id of the vocabulary."""
    return "uint16" if vocab_size is not None and vocab_size <= 2**16 else "uint32"
