"""The data: Python sources as real text that does not repeat, and sparse stores for sizes that no disk here holds."""

import functools
import gzip
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import agnostic_data as ad
from agnostic_data.hashing import Hasher, digest
from agnostic_data.ragged import offsets_of
from agnostic_data.storage.folder import Blob, Folder, Summer, sums_name
from agnostic_data.store.manifest import Manifest, Part
from agnostic_data.store.tokenized import CorpusType, Special, Vocabulary

GPT2, T5, SMOL = "openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_BYTES = 128 * 10**6
TEXT_FILE = "text-{}.jsonl"
PACKAGES = Path(np.__file__).parents[1]
_ROTATIONS = 50  # How many different indexes a sparse store has, each of which must be hashed.
SHARED = Path(__file__).parents[2] / "shared" / "data"


def documents() -> Iterator[str]:
    """The installed packages' sources, cut at blank lines into documents of about 1 kB, each of which comes once."""
    seen = set()
    for path in sorted(PACKAGES.rglob("*.py"), key=lambda path: digest(path.parts[-3:])):
        held = ""
        for paragraph in path.read_text("utf-8", errors="replace").split("\n\n"):
            held += paragraph + "\n\n"
            if len(held) > 600:
                if hash(held) not in seen and len(held) < 50_000:
                    seen.add(hash(held))
                    yield held
                held = ""


def jsonl(folder: Path, size: int = TEXT_BYTES) -> Path:
    """A file of the first `size` bytes of documents. It is written once, for all the groups of a run."""
    if not (path := folder / TEXT_FILE.format(size)).exists():
        with (unfinished := path.with_suffix(".unfinished")).open("w", encoding="utf-8") as file:
            for text in documents():
                size -= file.write(json.dumps({"text": text}) + "\n")
                if size <= 0:
                    break
            else:
                raise RuntimeError("The installed packages have too little source. Run: make benchmarks")
        unfinished.rename(path)
    return path


def write_texts(path: Path, texts: Iterator[str]) -> Path:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": list(texts)}), path, row_group_size=50_000)
        return path
    with (functools.partial(gzip.open, compresslevel=3) if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def texts_in(path: Path) -> list[str]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def corpus(folder: Path) -> ad.Corpus:
    return ad.tokenize(jsonl(folder), GPT2)


def _hash_and_write_sums(folder: Folder, start: bytes, size: int) -> str:
    """For a file that has zeros after `start`."""
    data = start.ljust(size, b"\0")
    content_hash = Hasher(data).hexdigest()
    folder.write(sums_name(content_hash), Summer().update(data).sums())
    return content_hash


def sparse_store(path: Path, num_parts: int, lengths: np.ndarray) -> Path:
    """A valid store whose parts each have documents of these lengths, in turn rotated. Every token is 0."""
    folder, parts, count, num_tokens = Folder(str(path)), [], len(lengths), int(lengths.sum())
    path.mkdir()
    hash_of = functools.cache(functools.partial(_hash_and_write_sums, folder))
    for number, shift in zip(range(num_parts), itertools.count(0, 7919)):
        offsets = offsets_of(np.roll(lengths, shift % (_ROTATIONS * 7919)))
        sizes = {f"{number}.index": 8 * (3 * count + 1), f"{number}.tokens": 2 * num_tokens}
        blobs = []
        for (name, size), data in zip(sizes.items(), (offsets.tobytes(), b""), strict=True):
            with (path / name).open("wb") as file:
                file.write(data)
                file.truncate(size)
            blobs.append(Blob(name, size, hash_of(data, size)))
        index, tokens = blobs
        parts.append(Part(tokens, index, count, num_tokens, 0, None, digest(number), number * count))
    vocabulary = Vocabulary(50257, Special(eos=50256))
    described = {"dtype": "uint16", "vocabulary": vocabulary, "corpus_type": CorpusType("text"), "tokenizer": None}
    Manifest(fingerprint=digest(num_parts, lengths), parts=parts, **described).write(folder)
    return path
