"""Apply the user's `map` to what a reader yields, and hash what it gives."""

import functools
import json
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from agnostic_data.build.filtering import FILTERED_OUT
from agnostic_data.build.map_facts import MapFacts
from agnostic_data.errors import DataError, RecordError, excerpt, marked
from agnostic_data.hashing import Hasher, digest
from agnostic_data.hooks import after_check
from agnostic_data.schemas.detection import read_options_for
from agnostic_data.schemas.schema import Encoder, Schema
from agnostic_data.sources.in_memory import as_json_value
from agnostic_data.sources.types import EVERY_COLUMN, NOT_RECORDS, LongText, ReadOptions, Records, too_large
from agnostic_data.tokenizers.tokenizer import Tokenizer

DROPPED = "map gave nothing for this record, so it is left out."
ALL_DROPPED = "Check that map returns a record for some of them."
_MOST_TRIED = 4096
_AS_JSON = b"\xc1"  # No MessagePack starts with this byte.

Function = Callable[[Any], Any]


class Several(msgspec.Struct, gc=False):
    """Stands in the place of a record for which the function gave no record, or more than one."""

    records: list[Any]


class Chain:
    """Several functions as one. Each gets the records that the one before it gave."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self._functions = functions
        self.__name__ = ", ".join(map(_name_of, functions))

    def __call__(self, record: Any) -> list[Any]:
        records = [record]
        for function in self._functions:
            records = [result for one in records for result in _records_in(function(one))]
        return records

    def check(self, facts: MapFacts) -> "Chain | None":
        checked = [after_check(function, facts, "map") for function in self._functions]
        return None if all(map(operator.is_, checked, self._functions)) else Chain(checked)


class Mapper:
    """The user's function. It can be pickled even if that is a lambda or a closure."""

    def __init__(self, function: Function, version: str | None) -> None:
        self.function, self.version = function, version
        self._name = _name_of(function)  # It stays if `check` replaces the function.
        # What the function gave while the schema was detected, by each record's hash. It need not see those again.
        self.tried: dict[str, list[bytes]] = {}

    @property
    def key(self) -> list[Any]:
        """What the function adds to the cache key. Its name tells apart two that have the same version."""
        if self.version is None:
            return ["map"]
        return ["map", self.version, self._name]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.pickled, self.version), {"tried": self.tried}

    @functools.cached_property
    def pickled(self) -> bytes:
        import cloudpickle

        try:
            return cloudpickle.dumps(self.function)
        except (pickle.PicklingError, TypeError) as error:
            raise DataError(f"map can't be sent to the workers ({error}). Make that object inside it.") from None

    def results(self, record: Any) -> list[bytes]:
        """The records that the function gives for one, packed."""
        try:
            given = self.function(record)
            if type(given) is dict:
                return [pack(given)]
            return [pack(one) for one in _records_in(given)]
        except RecordError:
            raise
        except DataError as error:  # The function calls this record bad, in its own words.
            raise RecordError(marked(error)) from error
        except Exception as error:
            raise RecordError(f"map raised {type(error).__name__}: {str(error).rstrip('.')}.") from error

    def check(self, tokenizer: Tokenizer | None, encoder: Encoder) -> Encoder:
        """Let the function check the tokenizer and the schema, and name another function to use in its place.

        Returns the encoder, with the function's markers among its allowed tokens.
        """
        markers: set[str] = set()
        checked = after_check(self.function, MapFacts(tokenizer, encoder, markers), "map")
        if checked is not self.function:
            self.function, self.tried = checked, {}
            vars(self).pop("pickled", None)
        return replace(encoder, allow_special=tuple(sorted({*encoder.allow_special, *markers}))) if markers else encoder

    def trying(self, options: ReadOptions, records: Records) -> Records:
        """Yield each record that the function gives, on its own, and note it in `tried`."""
        for line, record in records:
            if isinstance(record, (*NOT_RECORDS, RecordError)):
                yield line, record
                continue
            try:
                whole = _whole(record, options.max_record_bytes)
                key = digest(pack(whole))  # Before the function has a chance to change it.
                results = self.results(whole)
            except RecordError as error:
                yield line, error
                continue
            if len(self.tried) < _MOST_TRIED:
                self.tried[key] = results
            yield from ((line, unpack(result)) for result in results)


class MapRun:
    """One task's use of a `Mapper`."""

    def __init__(self, mapper: Mapper, options: ReadOptions) -> None:
        self._mapper, self._limit = mapper, options.max_record_bytes
        self._tried = dict(mapper.tried)
        self._hasher = Hasher()

    def digest(self) -> str:
        """A hash of all that the function has given."""
        return self._hasher.hexdigest()

    def over(self, records: Records) -> Records:
        """What a reader yields, with the function's record, a `Several` or an error in the place of each record."""
        update, not_for_the_function = self._hasher.update, (*NOT_RECORDS, RecordError)
        for line, record in records:
            if record is FILTERED_OUT or isinstance(record, not_for_the_function):
                yield line, record
                continue
            try:
                results = self._results(_whole(record, self._limit))
            except RecordError as error:
                update(b"!" + pack(str(error)))
                yield line, error
                continue
            update(b"%d:" % len(results))
            for result in results:
                update(result)
            yield line, unpack(results[0]) if len(results) == 1 else Several(list(map(unpack, results)))

    def _results(self, record: Any) -> list[bytes]:
        if self._tried:
            if (results := self._tried.pop(digest(pack(record)), None)) is not None:
                return results
            self._tried.clear()  # Only the source's first records were tried.
        return self._mapper.results(record)


def mapper_for(function: Any, version: Any) -> Mapper | None:
    """Check the arguments `map` and `map_version`."""
    if function is None:
        if version is not None:
            raise DataError(f"map_version is {version!r}, but there is no map. Give both, or neither.")
        return None
    if isinstance(function, list | tuple) and function and all(map(callable, function)):
        function = Chain(function)
    if not callable(function):
        raise DataError(f"map is {excerpt(function)}. Pass a function that takes a record, or a list of such.")
    if not isinstance(version, str | int | float | None):
        raise DataError(f"map_version is {excerpt(version)}. Pass a string or a number.")
    return Mapper(function, None if version is None else str(version))


def options_for_map(schema: Schema | None, options: ReadOptions) -> ReadOptions:
    """The function gets whole records. The schema's fields are in what it gives, and the files may lack them."""
    options = read_options_for(None, read_options_for(schema, options))
    return replace(options, plain_text=True, numbered=False, whole_records=True, extra_columns=(EVERY_COLUMN,))


def _plain(value: Any) -> Any:
    return str.__str__(value) if isinstance(value, str) else as_json_value(value)


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
_decode = msgspec.msgpack.Decoder().decode


def pack(record: Any) -> bytes:
    """A record as bytes. These are both hashed and unpacked, so the hash covers all that the tokens depend on."""
    try:
        return _encode(record)
    except (UnicodeEncodeError, OverflowError):  # Half of a surrogate pair, or a number of more than 64 bits.
        return _AS_JSON + json.dumps(record, default=_plain).encode()


def unpack(data: bytes) -> Any:
    return json.loads(data[1:]) if data.startswith(_AS_JSON) else _decode(data)


def _name_of(function: Function) -> str:
    named = function.func if isinstance(function, functools.partial) else function
    return getattr(named, "__name__", type(named).__name__)


def _records_in(given: Any) -> Iterable[Any]:
    """The records in what a function gave."""
    if given is None:
        return ()
    return map(_checked, given if isinstance(given, list | tuple | Iterator) else [given])


def _checked(result: Any) -> Any:
    if not isinstance(result, Mapping):
        raise RecordError(f"map gave {excerpt(result)}. Make it return a dict, a list of dicts, or None.")
    return result


def _whole(record: Any, limit: int) -> Any:
    """The record with its text as one string, even if that is a large file which the reader streams."""
    if type(record) is not dict or type(record.get("text")) is not LongText:
        return record
    chunks, size = [], 0
    for chunk in record["text"].chunks:
        chunks.append(chunk)
        size += len(chunk.encode())
        if size > limit:
            raise too_large(limit)
    return {"text": "".join(chunks)}


def _unpickled(function: bytes, version: str | None) -> Mapper:
    return Mapper(pickle.loads(function), version)
