"""A part's columns file, which holds each column's value for each of its documents. It is made of 8-byte words."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from agnostic_data.ragged import offsets_of, ranges
from agnostic_data.storage.folder import Folder
from agnostic_data.store.manifest import ColumnType, Part, PartColumns, StoredColumn
from agnostic_data.store.token_columns import (
    common_type,
)

_WORD = 8
_TYPES: dict[str, ColumnType] = {"b": "bool", "i": "int64", "f": "float64", "O": "string"}  # By numpy's `dtype.kind`.


def write_columns(folder: Folder, file_name: str, columns: Mapping[str, np.ndarray]) -> PartColumns:
    entries = {}
    with folder.create(file_name) as file:
        for name, values in columns.items():
            type, start = _TYPES[values.dtype.kind], file.blob.size
            if type == "string":
                file.write(_string_words(values, start // _WORD))
            else:
                file.write(values.astype("<f8" if type == "float64" else "<i8"))
            entries[name] = StoredColumn(type, start // _WORD)
    return PartColumns(file.blob, entries)


def _string_words(values: np.ndarray, first_word: int) -> bytes:
    """The word at which each document's string lies, and then each distinct string: its size, and its padded UTF-8."""
    numbers: dict[str, int] = {}
    chosen = [numbers.setdefault(value, len(numbers)) for value in values]
    encoded = (value.encode() for value in numbers)
    strings = [len(data).to_bytes(_WORD, "little") + data + bytes(-len(data) % _WORD) for data in encoded]
    starts = first_word + len(values) + offsets_of([len(string) // _WORD for string in strings])
    return starts[chosen].astype("<i8").tobytes() + b"".join(strings)


def read_values(words: Any, column: StoredColumn, numbers: np.ndarray) -> np.ndarray:
    """The values of the documents with these numbers in a part. `words` is its whole columns file, as int64."""
    found = words[numbers + column.start]
    if column.type == "string":
        return _strings_at(words, found)
    return found.view("<f8") if column.type == "float64" else found


def _strings_at(words: Any, starts: np.ndarray) -> np.ndarray:
    distinct, chosen = np.unique(starts, return_inverse=True)
    sizes = words[distinct]
    counts = -(-sizes // _WORD)  # Rounded up.
    data = words[ranges(distinct + 1, counts)].tobytes()
    firsts = (offsets_of(counts)[:-1] * _WORD).tolist()
    strings = [data[first : first + size].decode() for first, size in zip(firsts, sizes.tolist(), strict=True)]
    return np.array(strings, object)[chosen]


def column_types(parts: Iterable[Part]) -> dict[str, np.dtype]:
    """Each column's type in the whole store. A part may hold whole numbers where another holds fractions."""
    types: dict[str, np.dtype] = {}
    for part in parts:
        for name, column in part.columns.entries.items() if part.columns else ():
            own = np.dtype(object if column.type == "string" else column.type)
            types[name] = np.promote_types(types.get(name, own), own)
    return types


def token_column_types(parts: Iterable[Part]) -> dict[str, np.dtype]:
    """Each token column's type in the whole store."""
    entries = [entry for part in parts for entry in (part.token_columns or {}).items()]
    return {name: common_type(one.dtype for own, one in entries if own == name) for name in dict(entries)}
