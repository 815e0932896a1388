"""Saved state knows a corpus by a fingerprint that depends on where its parts end, so those places must never move.

The values in fixtures/fingerprints.json come from the first release, and are not to be regenerated.
"""

import gzip
import json
import lzma
from pathlib import Path

import pytest

import agnostic_data as ad
from agnostic_data.migrations.fingerprints import fingerprint
from agnostic_data.order.ramp import Cursor
from helpers import MARKERS, ROOT, chat

FIXTURES = ROOT / "tests" / "fixtures"
BY_LINE = {"schema": ad.Text(per="line")}


def sentences(count):
    return [f"{number} " + "word " * (number * 7919 % 397) for number in range(count)]


def as_jsonl(records, newline="\n"):
    return "".join(json.dumps(record) + newline for record in records).encode()


def text_records(count=6000):
    return [{"text": text} for text in sentences(count)]


# For each kind of source: its files' contents by name, and the arguments of `tokenize`.
SOURCES = {
    "jsonl": lambda: ({"a.jsonl": as_jsonl(text_records())}, {}),
    "jsonl with CRLF": lambda: ({"a.jsonl": as_jsonl(text_records(), "\r\n")}, {}),
    "jsonl with a limit": lambda: ({f"{n}.jsonl": as_jsonl(text_records(3000 + n)) for n in range(3)}, {"limit": 7000}),
    "text by line": lambda: ({"a.txt": "\n".join(sentences(6000)).encode()}, BY_LINE),
    "pairs": lambda: ({"a.jsonl": as_jsonl({"input": text, "output": text[:9]} for text in sentences(6000))}, {}),
    "chats": lambda: (
        {"a.jsonl": as_jsonl(chat(text * 8, "yes") for text in sentences(400))},
        {"schema": ad.Chat(template=MARKERS)},
    ),
    # The bytes that pyarrow writes change with its version, so this file is kept.
    "parquet": lambda: ({"a.parquet": lzma.decompress((FIXTURES / "row-groups.parquet.xz").read_bytes())}, {}),
    "many small files": lambda: ({f"{n}.txt": (text * 20).encode() for n, text in enumerate(sentences(300))}, {}),
    "one task with many documents": lambda: ({"a.txt.gz": gzip.compress(b"a\nbc\n" * 530_000, mtime=0)}, BY_LINE),
    "one task with many tokens": lambda: (
        {"a.jsonl.gz": gzip.compress(as_jsonl(text_records(1000)) * 70, 1, mtime=0)},
        {},
    ),
}


def described(kind, folder):
    files, options = SOURCES[kind]()
    (folder / "source").mkdir()
    for name, data in files.items():
        (folder / "source" / name).write_bytes(data)
    corpus = ad.tokenize(folder / "source", "bytes", cache_dir=folder / "cache", **options)
    manifest = json.loads(Path(corpus.path, "manifest.json").read_text())
    order = ad.Batches(ad.blocks(corpus, 64, isolate=False, tail="drop"), 2)._pipeline.rows
    return {
        "documents in each part": [part["num_documents"] for part in manifest["parts"]],
        "state": fingerprint(order, Cursor())["corpus"],
    }


@pytest.mark.parametrize("kind", SOURCES)
def test_a_store_of_several_parts_has_the_fingerprint_of_the_first_release(kind, tmp_path):
    found = described(kind, tmp_path)
    assert len(found["documents in each part"]) > 1
    assert found == json.loads((FIXTURES / "fingerprints.json").read_text())[kind]
