"""Check the user's `map`, call it on records, and hash what it gives."""

import contextlib
import functools
import json
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from agnostic_data.build.worker_process import Unportable, pickled
from agnostic_data.build.workers import report
from agnostic_data.errors import DataError, RecordError, excerpt, listing, marked
from agnostic_data.hashing import Hasher, digest
from agnostic_data.hooks import after_check
from agnostic_data.schemas.detection import read_options_for
from agnostic_data.schemas.fields import top_level_names
from agnostic_data.schemas.schema import Encoder, Schema
from agnostic_data.sources.in_memory import as_json_value
from agnostic_data.sources.types import EVERY_COLUMN, LongText, ReadOptions, too_large
from agnostic_data.tokenizers.tokenizer import Tokenizer

DROPPED = "map gave nothing for this record, so it is left out."
ALL_DROPPED = "Check that map returns a record for some of them."
_MOST_TRIED = 4096
_MOST_BYTES = 1 << 20  # Of results that are held at once.
_AS_JSON = b"\xc1"  # No MessagePack starts with this byte.

Function = Callable[[Any], Any]


class MapFacts:
    """What a map's `check` is given.

    Attributes:
        fields: The fields that the schema reads, spelled as the schema has them.
    """

    def __init__(self, tokenizer: Tokenizer | None, encoder: Encoder, markers: set[str]) -> None:
        """`markers` collects the texts that are given to `check_marker`."""
        self._tokenizer = tokenizer
        self.fields = tuple(encoder.used_fields())
        self._markers = markers

    def reads(self, field: str | int) -> bool:
        """Whether the schema reads a field, or another part of the same column.

        Args:
            field: A key, a dotted path or a column number.
        """
        return any(name in top_level_names(read) for read in self.fields for name in top_level_names(field))

    def check_marker(self, marker: str) -> None:
        """Raise a `DataError` unless a text is always one token, and leaves the white space beside it alone.

        The marker then becomes its id, whatever the schema's `allow_special` says.

        Args:
            marker: The text of a token that the map writes, such as "<fim_prefix>".
        """
        if (tokenizer := self._tokenizer) is None:
            return
        if not _is_one_token(marker, tokenizer):
            added = [text for text in tokenizer.added_tokens if _is_one_token(text, tokenizer)]
            added.sort(key=lambda text: "fim" not in text.lower())
            raise DataError(
                f"The marker {marker!r} is not always one token of this tokenizer. Add it to the tokenizer as a "
                f"special token{f', or use those that it has: {listing(added)}' if added else ''}."
            )
        if _swallows_space(marker, tokenizer):
            raise DataError(
                f"The token {marker!r} swallows the white space beside it, so text would be lost. "
                "Use a token that has neither lstrip nor rstrip set."
            )
        self._markers.add(marker)


def _ids(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode([text]).ids.tolist()


def _is_one_token(marker: str, tokenizer: Tokenizer) -> bool:
    """Whether it is a token by itself, and does not merge with its neighbours."""
    ids = _ids(marker, tokenizer)
    if not ids or ids[-1] == tokenizer.vocabulary.special.unk:
        return False
    *before, token = ids
    # SentencePiece puts a space before a text.
    if before and (len(before) > 1 or tokenizer.token_bytes(before[0]) != b" "):
        return False
    return all(token in _ids(f"{beside}{marker}{beside}", tokenizer) for beside in "e \n(=.")


def _swallows_space(marker: str, tokenizer: Tokenizer) -> bool:
    if _ids("a\n\nb", tokenizer) == _ids("a b", tokenizer):  # This tokenizer keeps no white space anywhere.
        return False
    bare = _ids(f"a{marker}b", tokenizer)
    return bare in (_ids(f"a\n{marker}b", tokenizer), _ids(f"a{marker}\nb", tokenizer))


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
        self.keeps_state = False  # Whether `without_a_trace` has seen the function change.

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

    def without_a_trace(self, work: Callable[[], object]) -> None:
        """Do work that calls the function, and then put back what it holds, such as a set of seen texts.

        A function that can't be pickled can't be put back, so the work is then left undone.
        """
        if (before := self._snapshot()) is None:
            return
        work()
        if self._snapshot() != before:
            self.function, self.keeps_state = pickle.loads(before), True
            vars(self).pop("pickled", None)

    def _snapshot(self) -> bytes | None:
        with contextlib.suppress(Unportable):
            return pickled(self.function, users_code=True)
        return None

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


class MapRun:
    """One pass's use of a `Mapper`. In a `trial`, what the function gives is noted in `Mapper.tried`."""

    def __init__(self, mapper: Mapper, options: ReadOptions, trial: bool) -> None:
        self._mapper, self._limit, self._trial = mapper, options.max_record_bytes, trial
        self._tried = mapper.tried if trial else dict(mapper.tried)
        self._hasher = Hasher()

    def digest(self) -> str:
        """A hash of all that the function has given."""
        return self._hasher.hexdigest()

    def over(self, records: list[Any]) -> Iterator[tuple[int, np.ndarray, list[Any], RecordError | None]]:
        """Call the function on each record, and yield what it gave for each run of them.

        A run has the place of its first record, how many records each one gave, and all of those. It ends at the last
        record, once it is large, or just before a bad record, whose error then comes with it.
        """
        start = size = 0
        counts: list[int] = []
        given: list[bytes] = []
        error = None
        for stop, record in enumerate(records, 1):
            report()  # A slow function could take minutes over a block.
            try:
                results = self._results(_whole(record, self._limit))
            except RecordError as raised:
                self._hasher.update(b"!" + pack(str(error := raised)))
            else:
                self._hasher.update(data := b"%d:%b" % (len(results), b"".join(results)))
                size += len(data)
                counts.append(len(results))
                given += results
            if error is not None or size > _MOST_BYTES or stop == len(records):
                yield start, np.array(counts, np.int64), list(map(unpack, given)), error
                start, size, counts, given, error = stop, 0, [], [], None

    def _results(self, record: Any) -> list[bytes]:
        if not (self._tried or self._trial):
            return self._mapper.results(record)
        key = digest(pack(record))  # Before the function has a chance to change it.
        if (results := self._tried.get(key) if self._trial else self._tried.pop(key, None)) is None:
            results = self._mapper.results(record)
            if not self._trial:
                self._tried.clear()  # Only the source's first records were tried.
            elif len(self._tried) < _MOST_TRIED:
                self._tried[key] = results
        return results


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
