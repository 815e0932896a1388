"""Other tools' token files, mapped in place: Megatron's, llm.c's, `.npy` and raw `.bin`."""

import glob
import math
import os
import struct
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.corpus.manifest import MANIFEST, Index
from agnostic_data.corpus.memory import given_vocabulary, plain_index
from agnostic_data.corpus.table import Origin, Parts
from agnostic_data.errors import DataError, check_choice, check_int
from agnostic_data.hashing import digest
from agnostic_data.ragged import offsets_of
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import is_remote, stamp
from agnostic_data.storage.maps import Map, cached_map
from agnostic_data.tokenization.documents import MAX_ID

MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
LLMC_HEADER_BYTES = 1024
LLMC_KINDS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # Magic and version.
_RAW_TYPES = (None, "uint8", "uint16", "int32", "uint32", "int64")
_SAMPLES, _SAMPLE_BYTES, _SCAN_TOKENS = 16, 4096, 1 << 24


class _File(NamedTuple):
    path: str
    dtype: np.dtype
    first_byte: int
    offsets: np.ndarray
    indexed: bool = False
    separator_leads: bool = False


def find_token_files(locations: list[str]) -> list[str]:
    found: list[str] = []
    for location in locations:
        if is_remote(location):
            raise DataError(f"{location}: there is no {MANIFEST} here. Other token files must be on a local disk.")
        if os.path.isdir(location):
            raise DataError(
                f"{location}: this folder has no {MANIFEST}, so it is no finished store. "
                "For other token files, pass their path or a glob."
            )
        exact = [path for path in (location, f"{location}.idx") if os.path.isfile(path)]
        if not (matches := exact[:1] or sorted(glob.glob(location))):
            raise DataError(f"{location}: no such store or token file. Check the path.")
        found += dict.fromkeys(f"{path[:-4]}.bin" if path.endswith(".idx") else path for path in matches)
    if not found:
        raise DataError("The list of token files is empty. Pass at least one.")
    return found


class Foreign(Parts):
    def __init__(
        self, paths: list[str], dtype: str | None, separator: int | None, special: dict[str, int | None], cache: Folder
    ) -> None:
        check_choice("dtype", dtype, _RAW_TYPES)
        self._arguments, self.plan_cache = (paths, dtype, separator, special, cache), cache.child("plans")
        self.name, self.vocabulary = paths[0], given_vocabulary(None, **special)
        try:
            self._files = [_describe(path, dtype) for path in paths]
            self._stamps = [stamp(path) for path in paths]
        except OSError as error:
            raise DataError(f"{error.filename}: can't be read ({error.strerror}). Check the path.") from None
        self.dtype = self._files[0].dtype
        for file in self._files:
            if file.dtype != np.dtype(dtype or self.dtype):
                raise DataError(f"{file.path}: this file holds {file.dtype}, not {dtype or self.dtype}. Open it alone.")
        if separator is not None:
            check_int("separator", separator, 0, MAX_ID)
            self._files = [self._cut_at(part, separator) for part in range(len(paths))]
        super().__init__([len(file.offsets) - 1 for file in self._files], [file.offsets[-1] for file in self._files])
        if not self.num_tokens:
            raise DataError(f"{self.name}: the corpus is empty, as this file has no tokens. Check the path.")
        self.fingerprint = digest([self._sample(part) for part in range(len(paths))])

    def __reduce__(self) -> tuple[Any, ...]:
        return Foreign, self._arguments

    def buffer(self, part: int, scattered: bool) -> tuple[Any, int]:
        file, found = self._files[part], self._stamps[part]
        opened = cached_map(f"{file.path} {found.version}", lambda: Map(file.path, found.size))
        return opened.data(scattered), file.first_byte

    def index(self, part: int) -> Index:
        return plain_index(self._files[part].offsets)

    def origin(self, document: int, address: int) -> Origin:
        ((part, _, (number,)),) = self.by_part(np.array([document]))
        return Origin(self._files[part].path, int(number) + 1)

    def gather(self, *arguments: Any, **options: Any) -> np.ndarray:
        ids = super().gather(*arguments, **options)
        if not (np.can_cast(ids.dtype, np.uint16) or 0 <= ids.min(initial=0) <= ids.max(initial=0) <= MAX_ID):
            raise DataError(f"{self.name}: some ids are not from 0 to {MAX_ID:,}. Check the file, and dtype=.")
        return ids

    def _cut_at(self, part: int, separator: int) -> _File:
        """The separators stay in the documents, so the stream is unchanged."""
        file = self._files[part]
        if file.indexed:
            raise DataError(f"{file.path}: this file already says where its documents are. Leave separator= out.")
        data, first = self.buffer(part, scattered=False)
        tokens = np.frombuffer(data, file.dtype, file.offsets[-1], first)
        starts = range(0, len(tokens), _SCAN_TOKENS)
        cuts = [np.flatnonzero(tokens[at : at + _SCAN_TOKENS] == separator) + at for at in starts]
        edges = [file.offsets, *(found + (not file.separator_leads) for found in cuts)]
        return file._replace(offsets=np.unique(np.concatenate(edges)))

    def _sample(self, part: int) -> str:
        """These files carry no hash and may hold terabytes, so the index and a few pages stand for them."""
        data, _ = self.buffer(part, scattered=True)
        starts = np.linspace(0, max(len(data) - _SAMPLE_BYTES, 0), _SAMPLES, dtype=np.int64).tolist()
        return digest(self._files[part].offsets, self.dtype.str, *(data[at : at + _SAMPLE_BYTES] for at in starts))


def _describe(path: str, dtype: str | None) -> _File:
    size = os.path.getsize(path)
    if os.path.exists(index := f"{os.path.splitext(path)[0]}.idx"):
        return _megatron(path, index, size)
    with open(path, "rb") as file:
        head = file.read(12)
    if head.startswith(b"\x93NUMPY"):
        return _npy(path, size)
    magic, version, count = struct.unpack("<iii", head.ljust(12, b"\0"))
    for name, (known_magic, known_version) in LLMC_KINDS.items():
        if magic == known_magic:
            if version != known_version:
                raise _broken(path, f"its llm.c header has version {version}, not {known_version}")
            _check_size(path, size, LLMC_HEADER_BYTES + count * np.dtype(name).itemsize, count)
            return _File(path, np.dtype(name), LLMC_HEADER_BYTES, np.array([0, count]), separator_leads=True)
    if dtype is None:
        raise DataError(
            f"{path}: this file has no header and no .idx beside it, so its token type is unknown. "
            'Pass it, as in dtype="uint16" for nanoGPT\'s files.'
        )
    count, rest = divmod(size, np.dtype(dtype).itemsize)
    if rest:
        raise _broken(path, f"its {size:,} bytes are no whole number of {dtype} tokens")
    return _File(path, np.dtype(dtype), 0, np.array([0, count]))


def _npy(path: str, size: int) -> _File:
    with open(path, "rb") as file:
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, by_column, dtype = read_header(file)
        except Exception as error:  # numpy parses the header as Python, and lets the parser's errors through.
            raise _broken(path, f"its header can't be read ({error})") from None
        first_byte = file.tell()
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (by_column and len(shape) == 2):
        raise DataError(f"{path}: this is a {dtype} array of shape {shape}. Save integers, flat or in C-order rows.")
    _check_size(path, size, first_byte + math.prod(shape) * dtype.itemsize, min(shape))
    rows = shape[0] if len(shape) == 2 and shape[1] else 1
    return _File(path, dtype, first_byte, np.arange(rows + 1) * shape[-1], indexed=len(shape) == 2)


def _megatron(path: str, index: str, size: int) -> _File:
    data = Map(index, os.path.getsize(index)).data()
    if len(data) < MEGATRON_HEADER.size or data[:9] != MEGATRON_MAGIC:
        raise _broken(index, "it does not start as a Megatron index does")
    _, version, code, sequences, bounds = MEGATRON_HEADER.unpack(data[: MEGATRON_HEADER.size])
    if version != 1 or code not in MEGATRON_TYPES:
        raise _broken(index, f"it has version {version} and type {code}, and only version 1 of integers is known")
    at = MEGATRON_HEADER.size
    if len(data) == at + 13 * sequences + 8 * bounds and sequences:
        raise DataError(f"{index}: this index is multimodal, so not all its sequences are tokens. Export the text.")
    _check_size(index, len(data), at + 12 * sequences + 8 * bounds, 0)
    dtype = np.dtype(MEGATRON_TYPES[code])
    lengths = np.frombuffer(data, "<i4", sequences, at).astype(np.int64)
    pointers = np.frombuffer(data, "<i8", sequences, at + 4 * sequences)
    firsts = np.frombuffer(data, "<i8", bounds, at + 12 * sequences)
    offsets = offsets_of(lengths)
    if (lengths < 0).any() or not np.array_equal(pointers, offsets[:-1] * dtype.itemsize):
        raise _broken(index, "its sequences don't lie end to end")
    if not bounds or firsts[0] != 0 or firsts[-1] != sequences or (firsts[1:] < firsts[:-1]).any():
        raise _broken(index, "its documents don't cover its sequences in order")
    _check_size(path, size, int(offsets[-1]) * dtype.itemsize, 0)
    return _File(path, dtype, 0, offsets[firsts], indexed=True)


def _check_size(path: str, size: int, expected: int, count: int) -> None:
    if size != expected or count < 0:
        raise _broken(path, f"it has {size:,} bytes, but its header or index calls for {expected:,}")


def _broken(path: str, fault: str) -> DataError:
    return DataError(f"{path}: this token file is cut short or damaged: {fault}. Fetch or write it again.")
