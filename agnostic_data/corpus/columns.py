"""Views that add a column or a token column from an array of the user's."""

import mmap
import os
from dataclasses import replace
from typing import Any

import numpy as np

from agnostic_data.corpus.views import View
from agnostic_data.errors import DataError, counted, excerpt
from agnostic_data.ragged import ranges
from agnostic_data.store.documents import Documents
from agnostic_data.store.gather import copy_runs
from agnostic_data.store.token_columns import WEIGHTS, Runs, type_of

_COLUMN_TYPES = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64, "U": object, "O": object}


class _Added(View):
    """The documents of `whole`, with one more column. It takes the place of any that has its name."""

    def __init__(self, whole: Documents, name: str, array: np.ndarray) -> None:
        super().__init__(whole)
        if not isinstance(name, str) or not name:
            raise DataError(f"name is {excerpt(name)}. Pass a string that is not empty.")
        self._name, self._array = name, array
        self.fingerprint, self.num_documents, self.num_tokens = whole.fingerprint, whole.num_documents, whole.num_tokens
        self._columns, self._token_columns = (
            {other: dtype for other, dtype in types.items() if other != name}
            for types in (whole.info.column_types, whole.info.token_columns)
        )
        self.info = replace(whole.info, column_types=self._columns, token_columns=self._token_columns)

    def lengths(self, start: int, stop: int) -> np.ndarray:
        return self.whole.lengths(start, stop)

    def places(self, documents: np.ndarray) -> np.ndarray:
        return self.whole.places(documents)


class WithColumn(_Added):
    def __init__(self, whole: Documents, name: str, values: Any) -> None:
        array, count = _as_array(name, values), whole.num_documents
        kind = array.dtype.kind
        is_mixed = kind == "O" and not all(isinstance(value, str) for value in array.flat)
        if kind not in _COLUMN_TYPES or is_mixed or array.ndim != 1:
            raise DataError(f"{name!r} is {excerpt(values)}. Pass a flat list of numbers, of booleans or of strings.")
        if len(array) not in (count, count // whole.info.corpus_type.sides):
            raise DataError(
                f"{name!r} has {counted(len(array), 'value')}, and this corpus has {counted(count, 'document')}. "
                "Pass one for each."
            )
        array = array.astype(_COLUMN_TYPES[kind]).repeat(
            count // len(array)
        )  # The sides of a preference may share one.
        if kind == "f" and np.isnan(array).any():
            raise DataError(f"{name!r} is NaN for document {np.isnan(array).argmax():,}. Give it a value.")
        super().__init__(whole, name, array)
        self._columns[name] = array.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return WithColumn, (self.whole, self._name, self._array)

    def column(self, name: str, documents: np.ndarray) -> np.ndarray:
        return self._array[documents] if name == self._name else self.whole.column(name, documents)


class WithTokenColumn(_Added):
    def __init__(self, whole: Documents, name: str, values: Any) -> None:
        array, num_places = _as_array(name, values), whole.num_tokens + whole.num_documents
        if array.dtype.kind not in "biuf" or not array.dtype.isnative or array.ndim not in (1, 2) or not array.size:
            raise DataError(
                f"{name!r} has the type {array.dtype} and the shape {array.shape}. Pass numbers of one of numpy's own "
                "types, as [places] or [places, k]."
            )
        if len(array) != num_places:
            raise DataError(
                f"{name!r} has {counted(len(array), 'row')}, and this corpus needs {num_places:,}: one for each token, "
                "and one after each document for its EOS. Add the array to the corpus or view that it was made for."
            )
        if name == WEIGHTS and array.ndim != 1:
            raise DataError(f"{name!r} has the shape {array.shape}. Pass one weight for each place.")
        super().__init__(whole, name, array)
        self._token_columns[name] = type_of(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return WithTokenColumn, (self.whole, self._name, _Mapped.of(self._array))

    def copy_values(self, name: str, runs: Runs, target: np.ndarray) -> None:
        if name != self._name:
            return self.whole.copy_values(name, runs, target)
        array, (documents, addresses, counts, destinations) = self._array, runs
        starts = self.places(documents) + addresses - self.locate(documents)[0]
        if array.flags.c_contiguous:
            buffer = np.asarray(array).reshape(-1).view(np.uint8), 0
            copy_runs(lambda _: buffer, np.zeros_like(starts), starts, counts, target, destinations, [array.dtype])
        else:
            target[ranges(destinations, counts)] = array[ranges(starts, counts)]


def _as_array(name: str, values: Any) -> np.ndarray:
    """A path is mapped, and an array is not copied."""
    try:
        return np.load(values, "r") if isinstance(values, str | os.PathLike) else np.asanyarray(values)
    except (OSError, EOFError, TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name!r} can't be read as an array ({error}). Pass one, or a .npy file's path.") from None


class _Mapped:
    """Pickles as the array that a file holds, so that workers map the file and get no copy."""

    def __init__(self, array: np.ndarray, file: np.memmap) -> None:
        start = file.offset + array.ctypes.data - file.ctypes.data
        self._arguments = file.filename, array.shape, array.dtype, start, array.strides

    @classmethod
    def of(cls, array: np.ndarray) -> Any:
        file = array
        while isinstance(file.base, np.ndarray):
            file = file.base
        is_file = isinstance(file, np.memmap) and isinstance(file.base, mmap.mmap) and file.mode != "c"
        return cls(array, file) if is_file and os.path.exists(file.filename or "") else array  # type: ignore[attr-defined, arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_again, self._arguments


def _map_again(path: str, shape: tuple[int, ...], dtype: np.dtype, start: int, strides: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)
