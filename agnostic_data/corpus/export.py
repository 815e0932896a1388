"""Write a corpus as Megatron's or llm.c's token files."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from agnostic_data.corpus.token_files import (
    LLMC_HEADER_BYTES,
    LLMC_KINDS,
    MEGATRON_HEADER,
    MEGATRON_MAGIC,
    MEGATRON_TYPES,
)
from agnostic_data.errors import DataError, listing
from agnostic_data.ragged import offsets_of
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import open_binary
from agnostic_data.store.documents import SMALL, Documents
from agnostic_data.store.manifest import token_type

LLMC_SHARD_TOKENS = 10**8
_MEGATRON_UINT16_BELOW = 65500  # Megatron itself chooses uint16 for vocabularies smaller than this.

Files = dict[str, Iterable[Any]]  # Each file's name, and its content in pieces. They must be read in this order.


def check_all_is_learned(corpus: Documents, format: str) -> None:
    """Refuse documents that would mean something else as plain text."""
    has_sides = corpus.info.corpus_type.sides == 2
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
        raise DataError(f"Ids go up to {largest:,}, and uint16 holds only 65,535. Leave dtype= out.")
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
