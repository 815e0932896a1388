"""Check a config's keys and types against the Python arguments that they mirror, before any work starts."""

import functools
import importlib
import inspect
import os
import re
import runpy
import sys
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec

from agnostic_data.api.batches import Batches
from agnostic_data.api.layouts import blocks, pack, pad
from agnostic_data.api.mix import mix
from agnostic_data.api.streaming import stream
from agnostic_data.api.tokenizing import open_corpus, tokenize
from agnostic_data.build.filters import COMPARISONS, parse_filters
from agnostic_data.build.training import train_tokenizer
from agnostic_data.chat.schema import is_jinja
from agnostic_data.config.parsing import Section
from agnostic_data.config.shaping import COLUMN_KEYS, FILE_KEYS, MEMBERSHIPS, STREAM_KEYS
from agnostic_data.errors import DataError, excerpt, listing, marked, suggest
from agnostic_data.objectives.fill_in_middle import FillInMiddle
from agnostic_data.objectives.label_drop import LabelDrop
from agnostic_data.objectives.masked_diffusion import MaskedDiffusion
from agnostic_data.objectives.masked_lm import MaskedLM
from agnostic_data.objectives.span_corruption import SpanCorruption
from agnostic_data.schemas.detection import SCHEMAS
from agnostic_data.storage.locations import absolute
from agnostic_data.storage.urls import revealed, without_secrets

LAYOUTS: dict[str, Callable[..., Any]] = {"blocks": blocks, "pack": pack, "pad": pad}
TRANSFORMS: dict[str, Callable[..., Any]] = {
    "label_drop": LabelDrop,
    "masked_diffusion": MaskedDiffusion,
    "masked_lm": MaskedLM,
    "span_corruption": SpanCorruption,
}
MAPS: dict[str, Callable[..., Any]] = {"fill_in_middle": FillInMiddle}
DATA_KEYS = ("source", "corpus", "concat", "unseen")  # The ways to name data. A section may have only one.
_PATHS = str | list[str]
_COUNT = Annotated[int, msgspec.Meta(ge=0)]
_SCALAR = bool | int | float | str

# The keys that a section of each kind must have. Other arguments have a default, or get one from the corpus.
_REQUIRED = dict.fromkeys(LAYOUTS, ("length",)) | {
    "fill_in_middle": ("prefix", "middle", "suffix"),
    "label_drop": ("probability",),
    "span_corruption": ("sentinel_ids",),
}

# The types of the keys that mirror no Python argument. A key of type `Any` is checked by a method of `Checker`.
_VIEWS = {"select": Any, "unique": bool, "chunk": int | None, "prompts": bool, "shuffle": bool | _COUNT | None}
_VIEWS |= dict.fromkeys(COLUMN_KEYS, dict[str, str])
_FOR_ROWS = {
    "splits": dict[str, float] | None,
    "split_by": str | None,
    "split_seed": _COUNT | None,
    "layout": Any,
    "stream": Any,
}
_SELECT = {
    "min_length": _COUNT,
    "max_length": _COUNT,
    "where": list[tuple[str, str, _SCALAR | list[_SCALAR]]],
    **dict.fromkeys(FILE_KEYS, _PATHS),
    "start": int,
    "stop": int,
    "step": Annotated[int, msgspec.Meta(ge=1)],
}


def _load_function(name: str, folder: str) -> Any:
    """The module is a file in `folder`, or else anything that can be imported from there."""
    module, _, path = name.rpartition(":")
    if not module or not path:
        raise DataError(f"map is {name!r}. Write it as module:function, such as cleaning:clean for cleaning.py.")
    sys.path.insert(0, folder)
    try:
        names = _names_in(module, folder)
    finally:
        sys.path.remove(folder)
    first, *rest = path.split(".")
    try:
        return functools.reduce(getattr, rest, names[first])
    except (KeyError, AttributeError):
        raise DataError(f"map is {name!r}, but {module} has no {path!r}.{suggest(path, names)}") from None


def _names_in(module: str, folder: str) -> dict[str, Any]:
    file = os.path.join(folder, module if module.endswith(".py") else f"{module}.py")
    try:
        if os.path.isfile(file):
            # An import would be cached, and miss later edits. Running the file also lets its functions be pickled
            # by value, so workers don't need the file.
            return runpy.run_path(file)
        return vars(importlib.import_module(module))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise DataError(f"map names the module {module!r}, which is not in {folder} or installed.") from None
        raise DataError(f"map names the module {module!r}, which raised {type(error).__name__}: {error}") from error


def arguments_of(function: Callable[..., Any], *left_out: str) -> dict[str, Any]:
    """The annotated type of each of a function's or class's arguments, by name."""
    is_plain_class = isinstance(function, type) and not issubclass(function, msgspec.Struct)
    hints = typing.get_type_hints(function.__init__ if is_plain_class else function)
    return {name: hints[name] for name in inspect.signature(function).parameters if name not in left_out}


def _literal_words(kind: Any) -> list[str]:
    """The strings that a `Literal` type allows, whether it stands alone or in a union."""
    members = (kind, *typing.get_args(kind))
    return [word for member in members for word in typing.get_args(member) if isinstance(word, str)]


def _is_schedule(kind: Any) -> bool:
    """Whether a type is a mapping with numbers as keys, or a union that has one."""
    mappings = [one for one in (kind, *typing.get_args(kind)) if typing.get_origin(one) in (dict, Mapping)]
    return any(typing.get_args(one)[0] in (int, int | float) for one in mappings)


def _schedule_key(key: Any) -> Any:
    """JSON writes its keys as strings. 1.0 stays a float, since it is meant as a share and not as row 1."""
    if isinstance(key, str) and re.fullmatch(r"\d*\.?\d+([eE][-+]?\d+)?", key):
        key = int(key) if key.isdecimal() else float(key)
    return key if key == 1 else _whole(key)


def _whole(value: Any) -> Any:
    """A float such as 1e6 as an int, and any other value as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


class Checker:
    """Each method checks one section, and returns it as plain values with its paths made absolute.

    Errors name `path`, which is empty when the settings came from the command line. Paths are relative to `folder`.
    """

    def __init__(self, path: str, folder: str) -> None:
        self._path, self._folder = path, folder

    def config(self, given: Any) -> dict[str, Any]:
        """Check a whole config."""
        if not isinstance(given, Section):
            raise DataError(
                f"{self._path}:1: a config is a mapping, such as {{source: ...}}. For data, pass a tokenizer."
            )
        settings = self._source(given, "the config", batches=Any, mix=Any, validation=Any)
        for key, check in (("batches", self._batches), ("mix", self._mix), ("validation", self._validation)):
            if key in given:
                settings[key] = check(self._inner(given, key))
        return settings

    def _source(self, given: Section, name: str, **more: Any) -> dict[str, Any]:
        """Check the keys that make one set of rows. `more` gives the types of any others that may stand here."""
        if isinstance(splits := given.get("splits"), Section) and isinstance(splits.get("by"), str):
            raise self._error(splits, "by", f"splits holds only shares. Write split_by: {splits['by']} beside it.")
        if key := next((key for key in given if key in STREAM_KEYS and "stream" in given), None):
            raise self._error(given, key, f"{key} belongs under stream. Write stream: {{{key}: {given[key]}}}.")
        settings = self._corpus(given, name, **_FOR_ROWS, **more)
        if "stream" in given:
            settings["stream"] = self._stream(given)
        if "layout" in given:
            settings["layout"] = self._of_kind(given, "layout", given["layout"], LAYOUTS)
        return settings

    def _corpus(self, given: Section, name: str, **more: Any) -> dict[str, Any]:
        """Check the keys that make one corpus. `more` gives the types of any others that may stand here."""
        own = {"source": _PATHS, "tokenizer": Any, "schema": Any, "cache_dir": str | None, "corpus": Any}
        own |= {"concat": Any, "map": Any, "unseen": Any}
        settings = self._section(given, name, {**arguments_of(tokenize, "executor"), **own, **_VIEWS, **more})
        if settings.get("map") is not None:
            several = isinstance(given["map"], list)
            functions = [self._function(given, one) for one in (given["map"] if several else [given["map"]])]
            settings["map"] = functions if several else functions[0]
        if len(data := [key for key in DATA_KEYS if key in given]) > 1:
            raise self._error(given, data[1], f"{data[0]} and {data[1]} both say where the data is. Keep one.")
        if isinstance(given.get("corpus"), Section):
            types = {**arguments_of(open_corpus, "cache_dir"), "path": _PATHS, "tokenizer": str | None}
            settings["corpus"] = self._section(given["corpus"], "corpus", types, required=("path",))
            if given["corpus"].get("tokenizer") is not None:
                settings["corpus"]["tokenizer"] = self._tokenizer(given["corpus"])
        elif "corpus" in given:
            settings["corpus"] = {"path": self._absolute(self._typed(given, "corpus", _PATHS))}
        elif "unseen" in given:  # From here on it is one more corpus.
            types = {"config": str, "state": str, "name": str, "epochs": int}
            settings["corpus"] = self._section(self._inner(given, "unseen"), "unseen", types, ("config", "state"))
            del settings["unseen"]
        if given.get("tokenizer") is not None:
            settings["tokenizer"] = self._tokenizer(given)
        if given.get("schema") is not None:
            settings["schema"] = self._of_kind(given, "schema", given["schema"], SCHEMAS)
        if "concat" in given:
            settings["concat"] = self._concat(given)
        if given.get("select") is not None:
            settings["select"] = self._select(given)
        for key in settings.keys() & COLUMN_KEYS:
            settings[key] = {column: self._absolute(path) for column, path in settings[key].items()}
        return settings

    def _stream(self, given: Section) -> bool | dict[str, Any]:
        if isinstance(given["stream"], bool):
            return given["stream"]
        if not isinstance(given["stream"], Section):
            remedy = "Give it true, false or a mapping such as {seed: 1}, and name the data under source."
            raise self._error(given, "stream", f"stream is {excerpt(given['stream'])}. {remedy}")
        types = arguments_of(stream)
        return self._section(given["stream"], "stream", {key: types[key] for key in STREAM_KEYS})

    def _concat(self, given: Section) -> list[dict[str, Any]]:
        items = given["concat"]
        are_sections = isinstance(items, list) and all(isinstance(item, Section) for item in items)
        if not are_sections or not items or not all(item.keys() & DATA_KEYS for item in items):
            remedy = "Give it a list in which each item names its data, as in [{source: a.jsonl}, {corpus: store}]."
            raise self._error(given, "concat", f"concat is {excerpt(items)}. {remedy}")
        return [self._corpus(item, "an item of concat") for item in items]

    def _select(self, given: Section) -> dict[str, Any]:
        if isinstance(given["select"], list):
            return {"indices": self._typed(given, "select", Annotated[list[int], msgspec.Meta(min_length=1)])}
        select = self._inner(given, "select")
        settings = self._section(select, "select", _SELECT)
        for key in settings.keys() & FILE_KEYS:  # Other patterns match the end of a path.
            patterns = [settings[key]] if isinstance(settings[key], str) else settings[key]
            settings[key] = [self._absolute(one) if one.startswith(("./", "../", "~")) else one for one in patterns]
        for _, comparison, value in settings.get("where", ()):
            if comparison not in (MEMBERSHIPS if isinstance(value, list) else COMPARISONS):
                remedy = f"Use {listing(COMPARISONS)} with one value, and {listing(MEMBERSHIPS)} with a list."
                raise self._error(select, "where", f"where has {comparison!r} with {excerpt(value)}. {remedy}")
        return settings

    def _function(self, outer: Section, given: Any) -> Any:
        """One function of `map`: the user's own, by its name, or one of `MAPS`."""
        if isinstance(given, str) and given not in MAPS:
            make = functools.partial(_load_function, given, self._folder)
        else:
            settings = self._of_kind(outer, "map", given, MAPS)
            make = functools.partial(MAPS[settings.pop("kind")], **settings)
        try:
            return make()
        except DataError as error:
            raise self._error(outer, "map", marked(error)) from error.__cause__

    def _tokenizer(self, given: Section) -> Any:
        """A name, a path or a `train` section. Names on the hub have slashes too, so a slash doesn't mark a path."""
        if not isinstance(given["tokenizer"], Section):
            name = self._typed(given, "tokenizer", str)
            path = self._absolute(name)
            is_path = os.path.exists(path) or name.startswith((".", "~")) or name.endswith((".json", ".model"))
            return path if is_path and name != "bytes" else name
        self._section(given["tokenizer"], "tokenizer", {"train": Any}, required=("train",))
        types = {**arguments_of(train_tokenizer, "cache_dir", "schema"), "source": _PATHS}
        train = self._section(self._inner(given["tokenizer"], "train"), "train", types, required=("vocab_size",))
        return {"train": train}

    def _batches(self, given: Section) -> dict[str, Any]:
        own = {"transform": Any, "format": str | None, "skip": list[tuple[int, int]]}
        settings = self._section(given, "batches", {**arguments_of(Batches, "rows"), **own})
        if transforms := given.get("transform"):
            listed = transforms if isinstance(transforms, list) else [transforms]
            settings["transform"] = [self._of_kind(given, "transform", one, TRANSFORMS) for one in listed]
        return settings

    def _mix(self, given: Section) -> dict[str, Any]:
        types = {**arguments_of(mix), "sources": Any, "weights": Any}
        settings = self._section(given, "mix", types, required=("sources",))
        sources = self._inner(given, "sources")
        settings["sources"] = {
            str(name): self._mixed_source(self._inner(sources, name), f"{name!r}") for name in sources
        }
        if given.get("weights") is not None:
            phased = any(isinstance(value, Section) for value in self._inner(given, "weights").values())
            weights_type = dict[int | float, dict[str, float]] if phased else dict[str, float]
            settings["weights"] = self._typed(given, "weights", weights_type)
        return settings

    def _mixed_source(self, given: Section, name: str) -> dict[str, Any]:
        settings = self._source(given, name, validation=Any)
        if "validation" in given:
            settings["validation"] = self._source(self._inner(given, "validation"), f"the validation of {name}")
        return settings

    def _validation(self, given: Section) -> dict[str, Any]:
        settings = self._source(given, "validation", batches=Any)
        settings["batches"] = self._batches(self._inner(given, "batches")) if "batches" in given else {}
        return settings

    def _of_kind(self, outer: Section, key: str, given: Any, kinds: Mapping[str, Any]) -> dict[str, Any]:
        """Check a section whose `kind` chooses one of `kinds`, and whose other keys are that one's arguments."""
        if isinstance(given, str):  # `schema: chat` is short for `schema: {kind: chat}`.
            section = Section(outer.lines[key])
            section.add("kind", given, section.line)
            given = section
        kind = given.get("kind") if isinstance(given, Section) else None
        if not isinstance(kind, str) or kind not in kinds:
            fault = f"{key} has no kind." if kind is None else f"the kind of {key} is {kind!r}.{suggest(kind, kinds)}"
            raise self._error(outer, key, f"{fault} Give it kind: as one of {listing(kinds)}.")
        types = {"kind": str, **arguments_of(kinds[kind], "corpus")}
        return self._section(given, f"a {kind} {key}", types, _REQUIRED.get(kind, ()))

    def _inner(self, outer: Section, key: Any) -> Section:
        """The value of a key that must hold a mapping."""
        if not isinstance(outer[key], Section):
            raise self._error(outer, key, f"{key} is {excerpt(outer[key])}. Give it a mapping, as in {{key: value}}.")
        return outer[key]

    def _section(
        self, given: Section, name: str, types: dict[str, Any], required: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """Check that each key is one of `types` and has that type. `name` is what errors call the section."""
        for key in given:
            if key not in types:
                hint = f"{suggest(key, types)} Its keys are {listing(types, 40)}."
                raise self._error(given, key, f"{name} has no key {key!r}.{hint}")
        for key in required:
            if key not in given:
                raise self._error_at(given.line, f"{name} lacks the key {key!r}. Add it.")
        settings = {key: self._typed(given, key, types[key]) for key in given}
        for key, value in settings.items():
            is_file = key == "template" and isinstance(value, str) and not is_jinja(value)
            if is_file or (key in ("source", "path", "cache_dir", "config", "state") and value):
                settings[key] = self._absolute(value)
        try:
            parse_filters(settings.get("filters"))
        except DataError as error:
            raise self._error(given, "filters", marked(error)) from None
        return settings

    def _typed(self, given: Section, key: str, kind: Any) -> Any:
        """The value of a key, converted to the type `kind`."""
        value = given[key]
        if isinstance(value, dict) and _is_schedule(kind):
            value = {_schedule_key(step): inner for step, inner in value.items()}
        value = _whole(value)
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            words = _literal_words(kind)
            choices = f"{suggest(value, words)} It may be {listing(words)}." if words else " Fix it."
            shown = "not a mapping" if key == "storage_options" else excerpt(value)  # It may hold a secret.
            raise self._error(given, key, f"{key} is {shown} ({error}).{choices}") from None

    def _absolute(self, location: Any) -> Any:
        """Make paths start from the config's folder. URLs keep their secrets, for a config that goes to a worker."""
        if isinstance(location, list):
            return list(map(self._absolute, location))
        return revealed(absolute(location, self._folder))

    def _error(self, section: Section, key: Any, message: str) -> DataError:
        return self._error_at(section.lines[key], message)

    def _error_at(self, line: int, message: str) -> DataError:
        return DataError(without_secrets(f"{self._path}:{line}: {message}" if self._path else message))
