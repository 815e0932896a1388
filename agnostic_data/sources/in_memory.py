"""Records that were passed in memory are written to a JSONL file, and then read as any file's are.

That file's bytes decide where parts end, and saved state depends on that, so how a record is written is frozen. Bytes
become text in the fields that the schema may use. If the records came from Arrow, `restoring` undoes its changes when
the file is read.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.sources.restoring import UNREADABLE_BYTES, with_bytes_as_text
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.store.origins import IN_MEMORY, Shape, SourceFile

RECORDS_FILE = "records.jsonl"


def write_records(
    records: Iterable[Any], shapes: tuple[Shape, ...], options: ReadOptions, scratch: Folder
) -> SourceFile:
    """Write the file in `scratch`. `shapes` are those of the records' columns, if they came from Arrow."""
    encode = msgspec.json.Encoder(enc_hook=as_json_value).encode
    may_use = functools.lru_cache(4096)(lambda key: options.may_use(key) or options.is_filtered(key))
    is_filtered = functools.lru_cache(4096)(options.is_filtered)
    with scratch.create(RECORDS_FILE) as writer:
        for number, given in enumerate(records, 1):
            try:
                record = _without_bytes(given, may_use)
                writer.write(encode(_with_exact_floats(record, is_filtered) if options.filtered else record) + b"\n")
            except UnicodeEncodeError:
                # msgspec refuses half of a surrogate pair. Write it escaped, since the schema may not use that field.
                writer.write(json.dumps(record, default=as_json_value).encode() + b"\n")
            except (TypeError, RecursionError) as error:
                raise DataError(
                    f"{IN_MEMORY}:{number}: this record can't be read ({error}). Pass plain dicts."
                ) from None
    return SourceFile(scratch.path(RECORDS_FILE), IN_MEMORY, ".jsonl", shapes=shapes)


def _without_bytes(record: Any, may_use: Callable[[Any], bool]) -> Any:
    """msgspec would write bytes as base64, which a schema would take for text."""
    if not isinstance(record, Mapping):
        return with_bytes_as_text(record)
    fields = dict(record)
    for key, value in record.items():
        if type(value) is str:
            continue
        if may_use(key):
            fields[key] = with_bytes_as_text(value)
        elif type(value) is bytes:
            fields[key] = UNREADABLE_BYTES
    return fields


def _with_exact_floats(record: Any, is_filtered: Callable[[Any], bool]) -> Any:
    """msgspec would write NaN and infinity as null, which a filter must tell apart from them."""
    if isinstance(record, dict):
        return {key: _exact(value) if is_filtered(key) else value for key, value in record.items()}
    return _exact(record)


def _exact(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        return value if math.isfinite(value) else msgspec.Raw(json.dumps(float(value)))
    if isinstance(value, dict):
        return {key: _exact(item) for key, item in value.items()}
    return list(map(_exact, value)) if isinstance(value, list | tuple) else value


def as_json_value(value: Any) -> Any:
    """Stand in for a value that JSON lacks: a list for an array, a dict for a mapping, or else a marker."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else {"unreadable": type(value).__name__}
