"""Other tools' token files: map Megatron's, llm.c's, `.npy` and raw ones in place, and write the first two."""

import math
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from agnostic_data.corpus.memory import given_vocabulary, plain_index
from agnostic_data.errors import DataError, advise, check_choice, check_int, listing
from agnostic_data.hashing import Hasher, digest
from agnostic_data.ragged import offsets_of
from agnostic_data.storage.checked import Map, cached_map
from agnostic_data.storage.failures import refuse_pointer
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import open_binary, stamp
from agnostic_data.store.documents import SMALL, Documents, Parts
from agnostic_data.store.info import CorpusInfo, Decoder
from agnostic_data.store.manifest import Index, token_type
from agnostic_data.store.origins import Origin
from agnostic_data.store.token_columns import (
    WEIGHTS,
)
from agnostic_data.store.tokenized import FINISHED_TEXT, MAX_ID, CorpusType, Definition, Vocabulary

# The magic, the version, the code of the token type, and the numbers of sequences and of document bounds.
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
LLMC_HEADER_BYTES = 1024
LLMC_KINDS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # Magic and version.
_RAW_TYPES = (None, "uint8", "uint16", "int32", "uint32", "int64")
_NUM_SAMPLES = 16  # How many places in a file go into its fingerprint.
_SAMPLE_BYTES = 4096
_FIRST_IDS = 4096  # How many ids of each file are compared with the tokenizer when it is opened.
_HIGH_HALF = 32  # No vocabulary has an id whose upper 16 bits reach this.
_SCAN_TOKENS = 1 << 24  # How many tokens are searched for separators at a time.


class _File(NamedTuple):
    """Where the tokens and documents lie in one token file."""

    path: str
    dtype: np.dtype
    first_byte: int  # Where the tokens start, after any header.
    offsets: np.ndarray  # [documents + 1]: where each document starts among the tokens.
    indexed: bool = False  # The file itself says where its documents are.
    separator_leads: bool = False  # A separator starts a document, as in llm.c. Otherwise it ends one.


class Foreign(Parts):
    """Other tools' token files, read where they lie. Each file is one part.

    Args:
        paths: The files, which must all have the same token type.
        dtype: That type. It is needed only for files with no header or index.
        separator: The id at which to cut files into documents. Without it, a file with no index is one document.
        special: The ids of the special tokens, by role.
        cache: The local cache, in which layouts keep their plans.
        tokenizer: The definition and the vocabulary of the tokenizer that made the files, if the user named it, and
            what loads it from that definition.
    """

    def __init__(
        self,
        paths: list[str],
        dtype: str | None,
        separator: int | None,
        special: dict[str, int | None],
        cache: Folder,
        tokenizer: tuple[Definition, Vocabulary, Callable[[Definition], Decoder]] | None = None,
    ) -> None:
        check_choice("dtype", dtype, _RAW_TYPES)
        self._arguments = (paths, dtype, separator, special, cache, tokenizer)
        self.plan_cache = cache.child("plans")
        try:
            self._files = [_describe(path, dtype) for path in paths]
            self._stamps = [stamp(path) for path in paths]
        except OSError as error:
            raise DataError(f"{error.filename}: can't be read ({error.strerror}). Check the path.") from None
        own = self._files[0].dtype
        info = CorpusInfo(paths[0], CorpusType("text"), given_vocabulary(None, **special), own)
        if tokenizer:
            info = _with_tokenizer(info, *tokenizer, special)
        self.trusted_ids = tokenizer is None and np.can_cast(own, np.uint16)
        for file in self._files:
            if file.dtype != np.dtype(dtype or own):
                raise DataError(f"{file.path}: this file holds {file.dtype}, not {dtype or own}. Open it alone.")
        if separator is not None:
            check_int("separator", separator, 0, MAX_ID)
            self._files = [self._cut_at(part, separator) for part in range(len(paths))]
        documents_per_part = [len(file.offsets) - 1 for file in self._files]
        tokens_per_part = [file.offsets[-1] for file in self._files]
        super().__init__(info, documents_per_part, tokens_per_part)
        if not self.num_tokens:
            raise DataError(f"{self.info.name}: the corpus is empty, as this file has no tokens. Check the path.")
        self.fingerprint = digest([self._fingerprint_of(part) for part in range(len(paths))])
        if tokenizer:  # Reading checks the ids, so read a few now to catch a wrong tokenizer before training starts.
            for address, count in zip(self._first_tokens.tolist(), tokens_per_part, strict=False):
                self.read(address, min(count, _FIRST_IDS))

    def __reduce__(self) -> tuple[Any, ...]:
        return Foreign, self._arguments

    def buffer(self, part: int, scattered: bool) -> tuple[Any, int]:
        file = self._files[part]
        file_stamp = self._stamps[part]
        opened = cached_map(f"{file.path} {file_stamp.version}", lambda: Map(file.path, file_stamp.size))
        return opened.data(scattered), file.first_byte

    def index(self, part: int) -> Index:
        return plain_index(self._files[part].offsets)

    def origin_at(self, document: int, address: int) -> Origin:
        part, number = self.part_of(document)
        return Origin(self._files[part].path, number + 1)

    def _cut_at(self, part: int, separator: int) -> _File:
        """Cut a file into documents at `separator`. Separators stay in the documents, so no token is lost."""
        file = self._files[part]
        if file.indexed:
            raise DataError(
                f"{file.path}: this file already says where its documents are. Leave {advise('separator=')} out."
            )
        data, first_byte = self.buffer(part, scattered=False)
        tokens = np.frombuffer(data, file.dtype, file.offsets[-1], first_byte)
        edges = [file.offsets]
        for start in range(0, len(tokens), _SCAN_TOKENS):
            separators = np.flatnonzero(tokens[start : start + _SCAN_TOKENS] == separator) + start
            edges.append(separators if file.separator_leads else separators + 1)
        return file._replace(offsets=np.unique(np.concatenate(edges)))

    def _fingerprint_of(self, part: int) -> str:
        """Hash a file's offsets and a few samples of its bytes. It may hold terabytes, too much to hash whole."""
        data, _ = self.buffer(part, scattered=True)
        starts = np.linspace(0, max(len(data) - _SAMPLE_BYTES, 0), _NUM_SAMPLES, dtype=np.int64).tolist()
        samples = [data[start : start + _SAMPLE_BYTES] for start in starts]
        return digest(self._files[part].offsets, self.info.dtype.str, *samples)


def _with_tokenizer(
    info: CorpusInfo,
    definition: Definition,
    vocabulary: Vocabulary,
    load: Callable[[Definition], Decoder],
    special: dict[str, int | None],
) -> CorpusInfo:
    """Take a tokenizer's vocabulary. Layouts still add only the BOS and EOS that the user gave."""
    largest = (vocabulary.size or MAX_ID + 1) - 1
    given = {role: check_int(role, token, 0, largest) for role, token in special.items() if token is not None}
    ids = replace(vocabulary.special, **given)
    if "bos" in given or "eos" in given:
        corpus_type = info.corpus_type
        vocabulary = Vocabulary(vocabulary.size, replace(ids, eos=given.get("eos")), "bos" in given)
    else:
        corpus_type, vocabulary = FINISHED_TEXT, replace(vocabulary, special=ids)
    hashed = Hasher(definition.data).hexdigest()  # As a store does it, so that joins and mixtures can compare the two.
    return CorpusInfo(info.name, corpus_type, vocabulary, info.dtype, {}, hashed, partial(load, definition))


def _describe(path: str, dtype: str | None) -> _File:
    """Tell a file's format from the `.idx` beside it or from its first bytes. Any other file is raw `dtype`."""
    size = os.path.getsize(path)
    if os.path.exists(index := f"{os.path.splitext(path)[0]}.idx"):
        return _describe_megatron(path, index, size)
    with open(path, "rb") as file:
        head = file.read(_SAMPLE_BYTES)
    refuse_pointer(path, head)
    if head.startswith(b"\x93NUMPY"):
        return _describe_npy(path, size)
    magic, version, count = struct.unpack("<iii", head[:12].ljust(12, b"\0"))
    for name, (known_magic, known_version) in LLMC_KINDS.items():
        if magic == known_magic:
            if version != known_version:
                raise _broken(path, f"its llm.c header has version {version}, not {known_version}")
            _check_size(path, size, LLMC_HEADER_BYTES + count * np.dtype(name).itemsize, count)
            return _File(path, np.dtype(name), LLMC_HEADER_BYTES, np.array([0, count]), separator_leads=True)
    if dtype is None:
        raise DataError(
            f"{path}: this file has no header and no .idx beside it, so its token type is unknown. Pass "
            f"{advise(dtype='uint16')} if the vocabulary has at most 65,536 ids, as in nanoGPT's files, or else "
            f"{advise(dtype='uint32')}, as in OLMo's."
        )
    count, rest = divmod(size, np.dtype(dtype).itemsize)
    if rest:
        raise _broken(path, f"its {size:,} bytes are no whole number of {dtype} tokens")
    _check_width(path, np.frombuffer(head, dtype), size)
    return _File(path, np.dtype(dtype), 0, np.array([0, count]))


def _check_width(path: str, ids: np.ndarray, size: int) -> None:
    """Refuse a raw file whose first ids look like halves of wider ones, or like pairs of narrower ones."""
    low, high = ids[::2], ids[1::2]
    has_enough = len(high) >= 8 or (len(high) >= 2 and low.max() > 255)
    if has_enough and not size % (2 * ids.itemsize) and high.max() < _HIGH_HALF and np.mean(low >= _HIGH_HALF) > 1 / 3:
        fault, likely = "every second id is 0 or nearly so", {1: "uint16", 2: "uint32"}.get(ids.itemsize, "int64")
    elif len(ids) >= 4 and ids.itemsize > 2 and np.mean(ids.view(f"u{ids.itemsize}") >= _HIGH_HALF << 16) > 1 / 2:
        fault, likely = "most ids are in the millions", "uint16" if ids.itemsize == 4 else "uint32"
    else:
        return
    raise DataError(
        f"{path}: read as {ids.dtype}, it starts {', '.join(map(str, ids[:4]))}, and {fault}. Pass "
        f"{advise(dtype=likely)}. If the ids really are {ids.dtype}, save them with np.save, which records the "
        "type."
    )


def _describe_npy(path: str, size: int) -> _File:
    """A flat array is one document. In a two-dimensional array, each row is one."""
    with open(path, "rb") as file:
        try:
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            shape, by_column, dtype = read_header(file)
        except Exception as error:  # numpy parses the header as Python, and lets the parser's errors through.
            raise _broken(path, f"its header can't be read ({error})") from None
        first_byte = file.tell()
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (by_column and len(shape) == 2):
        raise DataError(
            f"{path}: the array has type {dtype} and shape {shape}. Save integers, flat or in C-order rows."
        )
    _check_size(path, size, first_byte + math.prod(shape) * dtype.itemsize, min(shape))
    has_rows = len(shape) == 2
    num_documents = shape[0] if has_rows and shape[1] else 1
    offsets = np.arange(num_documents + 1) * shape[-1]
    return _File(path, dtype, first_byte, offsets, indexed=has_rows)


def _describe_megatron(path: str, index: str, size: int) -> _File:
    """Read a Megatron index, in which a document is a run of what Megatron calls sequences.

    After the header come each sequence's length (int32), each sequence's first byte (int64), and each document's first
    sequence (int64). A multimodal index has one more byte for each sequence.
    """
    data = Map(index, os.path.getsize(index)).data()
    if len(data) < MEGATRON_HEADER.size or data[:9] != MEGATRON_MAGIC:
        raise _broken(index, "it does not start as a Megatron index does")
    _, version, code, num_sequences, num_bounds = MEGATRON_HEADER.unpack(data[: MEGATRON_HEADER.size])
    if version != 1 or code not in MEGATRON_TYPES:
        raise _broken(index, f"it has version {version} and type {code}, and only version 1 of integers is known")
    lengths_start = MEGATRON_HEADER.size
    pointers_start = lengths_start + 4 * num_sequences
    bounds_start = pointers_start + 8 * num_sequences
    index_size = bounds_start + 8 * num_bounds
    if num_sequences and len(data) == index_size + num_sequences:
        raise DataError(f"{index}: this index is multimodal, so not all its sequences are tokens. Export the text.")
    _check_size(index, len(data), index_size)
    dtype = np.dtype(MEGATRON_TYPES[code])
    lengths = np.frombuffer(data, "<i4", num_sequences, lengths_start).astype(np.int64)
    pointers = np.frombuffer(data, "<i8", num_sequences, pointers_start)
    bounds = np.frombuffer(data, "<i8", num_bounds, bounds_start)
    offsets = offsets_of(lengths)
    if (lengths < 0).any() or not np.array_equal(pointers, offsets[:-1] * dtype.itemsize):
        raise _broken(index, "its sequences don't lie end to end")
    if not num_bounds or bounds[0] != 0 or bounds[-1] != num_sequences or (bounds[1:] < bounds[:-1]).any():
        raise _broken(index, "its documents don't cover its sequences in order")
    _check_size(path, size, int(offsets[-1]) * dtype.itemsize)
    return _File(path, dtype, 0, offsets[bounds], indexed=True)


def _check_size(path: str, size: int, expected: int, count: int = 0) -> None:
    """Refuse a file that is not of the expected size, or whose header gave a negative `count` of tokens."""
    if size != expected or count < 0:
        raise _broken(path, f"it has {size:,} bytes, but its header or index calls for {expected:,}")


def _broken(path: str, fault: str) -> DataError:
    return DataError(f"{path}: this token file is cut short or damaged: {fault}. Fetch or write it again.")


LLMC_SHARD_TOKENS = 10**8
_MEGATRON_UINT16_BELOW = 65500  # Megatron itself chooses uint16 for vocabularies smaller than this.

Files = dict[str, Iterable[Any]]  # Each file's name, and its content in pieces. They must be read in this order.


def check_all_is_learned(corpus: Documents, format: str) -> None:
    """Refuse documents that would mean something else as plain text."""
    has_sides = corpus.info.corpus_type.sides == 2
    if WEIGHTS in corpus.info.token_columns:
        raise DataError(f"{format} files hold no weights. To drop them, pass drop_masks=True. Or use corpus.save.")
    if has_sides or (corpus.info.corpus_type.kind != "text" and _num_learned(corpus) < corpus.num_tokens):
        raise DataError(
            f"{format} files hold no loss masks, so whoever reads them would learn the "
            f"{'prompts and the rejected answers' if has_sides else 'prompts'} too. "
            "If you want that, pass drop_masks=True. To keep the masks, use corpus.save."
        )


def _num_learned(corpus: Documents) -> int:
    count = corpus.num_documents
    blocks = (corpus.masks(np.arange(start, min(start + SMALL, count))) for start in range(0, count, SMALL))
    return sum(int(np.diff(masks.spans).sum()) for masks in blocks if masks)


def export(corpus: Documents, prefix: str, format: str, eos: int | None, dtype: str | None) -> list[str]:
    """Write the documents in another tool's format, and return the paths of the files.

    Args:
        corpus: The documents.
        prefix: The path of the files, without a suffix.
        format: "megatron" or "llm.c".
        eos: The id to put between documents, or None for none.
        dtype: "uint16" or "uint32", or None to choose by the size of the vocabulary.
    """
    vocab_size = corpus.info.vocabulary.size or _largest_id(corpus) + 1
    largest = max(vocab_size - 1, eos or 0)
    if dtype == "uint16" and largest >= 2**16:
        raise DataError(f"Ids go up to {largest:,}, and uint16 holds only 65,535. Leave {advise('dtype=')} out.")
    location, _, name = prefix.rpartition("/")
    if format == "megatron":
        narrow = dtype == "uint16" or (dtype is None and vocab_size < _MEGATRON_UINT16_BELOW)
        files = _megatron_files(corpus, name, eos, np.dtype("<u2" if narrow else "<i4"))
    else:
        files = _llmc_files(corpus, name, eos, dtype or token_type(largest + 1))
    return _write(files, Folder(location), name)


def _write(files: Files, folder: Folder, name: str) -> list[str]:
    """Write the files that are missing. Any that has this prefix must be what this same export wrote before."""
    found = list(filter(re.compile(rf"{re.escape(name)}(\.idx|(_\d{{6}})?\.bin)").fullmatch, folder.names()))
    done = list(files)[: len(found)]
    if set(found) != set(done) or not all(_holds(folder.path(file), files[file]) for file in done):
        raise DataError(
            f"{folder.location}: this folder already has {listing(found, 3)}, with other data than this export. "
            "Choose another prefix, or delete what is there."
        )
    for file in list(files)[len(found) :]:
        with folder.create(file) as writer:
            for piece in files[file]:
                writer.write(piece)
    return list(map(folder.path, files))


def _holds(path: str, pieces: Iterable[Any]) -> bool:
    try:
        with open_binary(path, fresh=True) as file:
            return all(file.read(len(data)) == data for data in map(bytes, pieces)) and not file.read(1)
    except OSError:
        return False


def _largest_id(corpus: Documents) -> int:
    return max(int(documents.tokens.ids.max(initial=0)) for _, documents in corpus.scan())


def _with_separators(
    corpus: Documents, separator: int | None, dtype: np.dtype, *, leading: bool
) -> Iterator[np.ndarray]:
    """Yield all the ids in order, with `separator` before (if `leading`) or after each document that has any."""
    for _, documents in corpus.scan():
        ids = documents.tokens.ids.astype(dtype)
        if separator is not None:
            offsets = documents.tokens.offsets
            edges = offsets[:-1] if leading else offsets[1:]
            ids = np.insert(ids, edges[np.diff(offsets) > 0], separator)
        yield ids


def _megatron_files(corpus: Documents, name: str, eos: int | None, dtype: np.dtype) -> Files:
    """A `.bin` of tokens and its `.idx`, in which each document is one of Megatron's sequences."""
    lengths = corpus.lengths(0, corpus.num_documents)
    if eos is not None:
        lengths = lengths + (lengths > 0)
    if lengths.max() >= 2**31:
        raise DataError(f"A document has {lengths.max():,} tokens, too many for Megatron's index. Chunk the corpus.")
    type_code = next(code for code, type_name in MEGATRON_TYPES.items() if type_name == dtype.name)
    first_bytes = offsets_of(lengths)[:-1] * dtype.itemsize
    first_sequences = np.arange(len(lengths) + 1, dtype="<i8")
    header = MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, type_code, len(lengths), len(first_sequences))
    return {
        f"{name}.bin": _with_separators(corpus, eos, dtype, leading=False),
        f"{name}.idx": [header, lengths.astype("<i4"), first_bytes.astype("<i8"), first_sequences],
    }


def _llmc_files(corpus: Documents, name: str, eos: int | None, dtype: str) -> Files:
    """One file, or numbered shards if there are more than `LLMC_SHARD_TOKENS` tokens."""
    num_separators = 0 if eos is None else int(np.count_nonzero(corpus.lengths(0, corpus.num_documents)))
    num_tokens = corpus.num_tokens + num_separators
    magic, version = LLMC_KINDS[dtype]
    runs = _with_separators(corpus, eos, np.dtype(dtype).newbyteorder("<"), leading=True)
    unwritten = next(runs)

    def shard(room: int) -> Iterator[Any]:
        nonlocal unwritten
        yield np.array([magic, version, room], "<i4").tobytes().ljust(LLMC_HEADER_BYTES, b"\0")
        while room:
            if not len(unwritten):
                unwritten = next(runs)
            ids, unwritten = unwritten[:room], unwritten[room:]
            room -= len(ids)
            yield ids

    if num_tokens <= LLMC_SHARD_TOKENS:
        return {f"{name}.bin": shard(num_tokens)}
    starts = enumerate(range(0, num_tokens, LLMC_SHARD_TOKENS))
    return {f"{name}_{number:06d}.bin": shard(min(num_tokens - start, LLMC_SHARD_TOKENS)) for number, start in starts}
