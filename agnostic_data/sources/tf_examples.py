"""What a record of a TFRecord or ArrayRecord file holds: a `tf.train.Example`, or else a JSON object or plain text."""

import functools
import json
import re
from typing import Any

from agnostic_data.errors import RecordError, require
from agnostic_data.sources.types import ReadOptions, fold, too_large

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


def require_for(format: str, module: str) -> Any:
    """Import a module that these formats need, or name the format and say how to install it."""
    try:
        return require(module, "tfrecord")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"Reading {format} files needs an extra. {error}", name=error.name) from None


@functools.cache
def _example_class(format: str) -> Any:
    """The class is kept in a pool of its own, where it can't clash with TensorFlow's."""
    description = require_for(format, "google.protobuf.descriptor_pb2").FileDescriptorProto()
    from google.protobuf import descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_MESSAGES, description))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


class Parser:
    """Turns the bytes of a record into a dict, or into the `RecordError` that stands in its place."""

    def __init__(self, format: str, options: ReadOptions) -> None:
        self._example = _example_class(format)
        self._decode_error = require_for(format, "google.protobuf.message").DecodeError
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
                values = list(map(_text_or_bytes, values))
            stays_a_list = len(values) != 1 or (kind == "ints" and has_ids)
            fields[key] = values if stays_a_list else values[0]
        return fields


def _text_or_bytes(data: bytes) -> str | bytes:
    """Bytes that are not text may be a picture that no one reads, so only the code that wants text refuses them."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _json_or_text(data: bytes) -> Any:
    text = _text_or_bytes(data)
    if isinstance(text, bytes) or _CONTROL_BYTE.search(data):
        return RecordError("this record is not a tf.train.Example with features, JSON or UTF-8 text. Write it as one.")
    if not _OPENS_JSON_OBJECT.match(data):
        return {"text": text}
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return RecordError(f"this record is not valid JSON ({error}). Fix it.")
