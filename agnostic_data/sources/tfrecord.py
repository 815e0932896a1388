"""TFRecord and ArrayRecord files, whose records each hold a `tf.train.Example`, a JSON object or plain text.

They have no lines, so a record's number, from 1, is given as its line.
"""

import contextlib
import functools
import itertools
import json
import re
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

from agnostic_data.errors import DataError, RecordError, require
from agnostic_data.sources.blocks import Blocks, in_blocks
from agnostic_data.sources.decoding import CHUNK_BYTES, compression_of, inflate, raw_chunks, unreadable
from agnostic_data.sources.restoring import text_or
from agnostic_data.sources.types import FileFormat, ReadOptions, fold, too_large
from agnostic_data.storage.locations import is_remote
from agnostic_data.store.origins import NOT_A_RECORD, Notice, Slice, SourceFile

# The layout of an Example. A map is stored as a list of entries, and we declare it as one.
_MESSAGES = """
name: "example.proto"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
    name: "Feature"
    field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
    field { name: "floats" number: 2 type_name: "Floats" oneof_index: 0 }
    field { name: "ints" number: 3 type_name: "Ints" oneof_index: 0 }
    oneof_decl { name: "kind" }
}
message_type {
    name: "Entry"
    field { name: "key" number: 1 type: TYPE_BYTES }
    field { name: "feature" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type {
    name: "Example"
    field { name: "features" number: 1 type_name: "Features" }
    field { name: "sequences" number: 2 type: TYPE_BYTES }
}
"""
_OPENS_JSON_OBJECT = re.compile(rb'\s*\{\s*"')
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_NO_THREADS = "readahead_buffer_size:0,max_parallelism:0"  # Tasks already run side by side.

_Found = Generator[tuple[int, Any, int]]


def _read(find: Callable[..., _Found], file: SourceFile, slice: Slice, options: ReadOptions) -> Blocks:
    with contextlib.closing(find(file, options)) as found:
        yield from in_blocks(found)


def _tfrecords(file: SourceFile, options: ReadOptions) -> _Found:
    """A record is stored as its length in 8 bytes, a checksum of that, its bytes, and a checksum of those.

    We step through these ourselves, since the readers that do without TensorFlow skip the checksums, or take only local
    files.
    """
    crc32c = _require_for("TFRecord", "google_crc32c").value
    parser = _Parser("TFRecord", options)

    def is_sound(data: bytes, checksum: bytes) -> bool:
        crc = crc32c(data)
        masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF  # The format stores each CRC in this form.
        return masked == int.from_bytes(checksum, "little")

    with contextlib.closing(raw_chunks(file)) as chunks:
        head = next(chunks, b"")
        whole = itertools.chain([head], chunks)
        is_packed = not is_sound(head[:8], head[8:12]) and inflated_start(head)
        stream = _Stream(inflate(file, whole) if is_packed else whole)
        if not stream.has(1):
            yield 1, Notice(NOT_A_RECORD, "this TFRecord file is empty."), 0
        for line in itertools.count(1):
            if not stream.has(1):
                return
            try:
                header = stream.take(12)
                if not is_sound(header[:8], header[8:]):
                    raise _damaged(file, line, "the record's length fails its checksum")
                size = int.from_bytes(header[:8], "little")
                if size > options.max_record_bytes:
                    yield line, too_large(options.max_record_bytes), 0
                    stream.skip(size + 4)
                elif is_sound(data := stream.take(size), stream.take(4)):
                    yield line, parser.parse(data), size
                else:
                    yield line, RecordError("this record is damaged: it fails its checksum. Fetch the file again."), 0
            except EOFError:
                raise _damaged(file, line, "it ends inside this record") from None


TFRECORD = FileFormat(
    name="tfrecord",
    suffixes=(".tfrecord", ".tfrecords", ".tfrec"),
    read=functools.partial(_read, _tfrecords),
    binary=True,
    # The format has no signature. This is a length under 4 GiB, a checksum, and the way that an Example starts.
    magic=re.compile(rb".{4}\0{4}.{4}\n[\x80-\xff]{0,4}[\0-\x7f]\n", re.DOTALL),
)


def inflated_start(head: bytes) -> bytes:
    """The first bytes of a file that was written with ``compression_type="ZLIB"``. It is empty for any other."""
    try:
        return zlib.decompressobj().decompress(head, 32)
    except zlib.error:
        return b""


def _damaged(file: SourceFile, line: int, cause: str) -> DataError:
    return DataError(
        f"{file.label}:{line}: this TFRecord file is cut short or damaged ({cause}). Fetch or write it again."
    )


class _Stream:
    """Chunks of any size, from which exact numbers of bytes are taken."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._held = bytearray()

    def has(self, count: int) -> bool:
        while len(self._held) < count and (chunk := next(self._chunks, None)) is not None:
            self._held += chunk
        return len(self._held) >= count

    def take(self, count: int) -> bytes:
        if not self.has(count):
            raise EOFError
        data = bytes(self._held[:count])
        del self._held[:count]
        return data

    def skip(self, count: int) -> None:
        for done in range(0, count, CHUNK_BYTES):
            self.take(min(CHUNK_BYTES, count - done))


def _array_records(file: SourceFile, options: ReadOptions) -> _Found:
    library = _require_for("ArrayRecord", "array_record.python.array_record_module")
    parser = _Parser("ArrayRecord", options)
    with _local_path(file) as path:
        try:
            reader = library.ArrayRecordReader(path, _NO_THREADS)
            for line in range(1, reader.num_records() + 1):
                data = reader.read()
                yield line, parser.parse(data), len(data)
            reader.close()  # This raises any failure that the reader has kept to itself, as of a damaged index.
        except (RuntimeError, IndexError, ValueError) as error:
            raise DataError(
                f"{file.label}: this ArrayRecord file is cut short or damaged ({error}). Fetch or write it again."
            ) from None


ARRAY_RECORD = FileFormat(
    name="array_record",
    suffixes=(".array_record", ".arrayrecord"),
    read=functools.partial(_read, _array_records),
    binary=True,
    magic=re.compile(rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"),  # That of Riegeli, the container that it is built on.
)


@contextlib.contextmanager
def _local_path(file: SourceFile) -> Iterator[str]:
    """The library reads only plain files on a disk, so a remote or compressed one is copied to a temporary file."""
    try:
        if not is_remote(file.location):
            with open(file.location, "rb") as stream:
                is_plain = not compression_of(stream.read(16))
            if is_plain:
                yield file.location
                return
        with tempfile.NamedTemporaryFile() as copy:
            copy.writelines(raw_chunks(file))
            copy.flush()
            yield copy.name
    except OSError as error:
        raise unreadable(file, error) from None


def _require_for(format: str, module: str) -> Any:
    """Import a module that these formats need, or name the format and say how to install it."""
    try:
        return require(module, "tfrecord")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"Reading {format} files needs an extra. {error}", name=error.name) from None


@functools.cache
def _example_class(format: str) -> Any:
    """The class is kept in a pool of its own, where it can't clash with TensorFlow's."""
    description = _require_for(format, "google.protobuf.descriptor_pb2").FileDescriptorProto()
    from google.protobuf import descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_MESSAGES, description))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


class _Parser:
    """Turns the bytes of a record into a dict, or into the `RecordError` that stands in its place."""

    def __init__(self, format: str, options: ReadOptions) -> None:
        self._example = _example_class(format)
        self._decode_error = _require_for(format, "google.protobuf.message").DecodeError
        self._options = options

    def parse(self, data: bytes) -> Any:
        if len(data) > self._options.max_record_bytes:
            return too_large(self._options.max_record_bytes)
        try:
            example = self._example.FromString(data)
        except self._decode_error:
            return _json_or_text(data)
        if not example.features.entries:  # Some short texts parse as a message with unknown fields.
            return _json_or_text(data)
        if example.sequences:
            return RecordError("this is a tf.train.SequenceExample. Write its lists as the features of an Example.")
        return self._fields({entry.key.decode(errors="replace"): entry.feature for entry in example.features.entries})

    def _fields(self, features: dict[str, Any]) -> dict[str, Any]:
        """Every feature is stored as a list. A list of one becomes its item, but ids and their masks stay lists."""
        kinds = {key: features[key].WhichOneof("kind") for key in sorted(features)}  # Writers keep no order.
        has_ids = any(kind == "ints" and fold(key) in self._options.columns for key, kind in kinds.items())
        fields = {}
        for key, kind in kinds.items():
            values = getattr(features[key], kind).value[:] if kind else []
            if kind == "bytes":
                values = [text_or(value, value) for value in values]
            stays_a_list = len(values) != 1 or (kind == "ints" and has_ids)
            fields[key] = values if stays_a_list else values[0]
        return fields


def _json_or_text(data: bytes) -> Any:
    if (text := text_or(data, None)) is None or _CONTROL_BYTE.search(data):
        return RecordError("this record is not a tf.train.Example with features, JSON or UTF-8 text. Write it as one.")
    if not _OPENS_JSON_OBJECT.match(data):
        return {"text": text}
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return RecordError(f"this record is not valid JSON ({error}). Fix it.")
