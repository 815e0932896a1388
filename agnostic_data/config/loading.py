"""From a config's settings to `Batches`."""

import os
from typing import Any

from agnostic_data.batching.batches import Batches
from agnostic_data.batching.mix import Mix, mix
from agnostic_data.config.checking import LAYOUTS, TRANSFORMS, Checker
from agnostic_data.config.parsing import parse
from agnostic_data.corpus.corpus import Corpus
from agnostic_data.corpus.entry import open_corpus, tokenize
from agnostic_data.errors import DataError, listing
from agnostic_data.layouts.layout import Rows
from agnostic_data.storage.locations import Location
from agnostic_data.tokenization.schemas import SCHEMAS
from agnostic_data.tokenization.training import train_tokenizer

_NOT_FOR_TOKENIZE = ("corpus", "chunk", "splits", "layout", "batches", "mix", "validation", "tokenizer", "schema")
_SAY_WHICH_DATA = {"source", "corpus", "split"}


def load_config(path: Location) -> "Config":
    """Read and check a YAML or JSON config. Its keys mirror the Python arguments; its paths are relative to it.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.txt").write_text("to be or not to be")
    ...     _ = pathlib.Path(folder, "a.yaml").write_text(
    ...         "{source: a.txt, tokenizer: bytes, layout: {kind: pack, length: 32}, batches: {batch_size: 1}}"
    ...     )
    ...     load_config(f"{folder}/a.yaml").build()[0]["input_ids"].shape
    (1, 32)
    """
    name = os.path.expanduser(os.fspath(path))
    return Config(name, Checker(name, os.path.dirname(os.path.abspath(name))).config(parse(name)))


class Config:
    """What `load_config` returns. Nothing is read or tokenized until `build` is called."""

    def __init__(self, path: str, settings: dict[str, Any]) -> None:
        self._path, self._settings = path, settings

    def __repr__(self) -> str:
        return f"Config({self._path!r}, {self._settings})"

    def build(self, split: str = "train") -> Batches:
        """The batches of "train", of "validation", or of another name under `splits`.

        Those of any split but "train" go once through their rows, in order, unless `validation` says otherwise.
        """
        options = dict(self._settings.get("batches", {}))
        if "batch_size" not in options:
            raise DataError(f"{self._path}: the config lacks batches: {{batch_size: ...}}. Add it.")
        if split != "train":
            if isinstance(ramp := options["batch_size"], dict) and ramp:
                options["batch_size"] = ramp[max(ramp)]
            options |= {"shuffle": False, "epochs": 1, "last": "pad", "skip": ()}
            options |= self._overrides(split).get("batches", {})
        rows = self._rows(split)
        transforms = [_transform(one, rows) for one in options.pop("transform", None) or ()]
        return Batches(rows, **options, transform=transforms)

    def _overrides(self, split: str) -> dict[str, Any]:
        return self._settings.get("validation", {}) if split == "validation" else {}

    def _streams(self, split: str) -> dict[str, dict[str, Any]]:
        """The settings of each source of rows. One that stands alone has no name."""
        overrides = self._overrides(split)
        if overrides.keys() & _SAY_WHICH_DATA:
            inherited = {key: value for key, value in self._settings.items() if key not in ("splits", "limit")}
            return {"": _layered(inherited, overrides)}
        sources = self._settings["mix"]["sources"] if "mix" in self._settings else {"": {}}
        streams = {name: _layered(_layered(self._settings, own), overrides) for name, own in sources.items()}
        found = {name: stream for name, stream in streams.items() if split in (stream.get("splits") or ["train"])}
        if not found or (split == "train" and found != streams):
            known = {name for stream in streams.values() for name in stream.get("splits") or ["train"]}
            raise DataError(
                f"{self._path}: there is no {split!r} data, only {listing(sorted(known))}. "
                f"Give {split!r} a share under splits:, or add validation: {{source: ...}}."
            )
        return found

    def _rows(self, split: str) -> Rows | Mix:
        rows = {}
        for name, stream in self._streams(split).items():
            if "layout" not in stream:
                raise DataError(
                    f"{self._path}: the config lacks a layout, such as {{kind: pack, length: 1024}}. Add it."
                )
            try:
                rows[name] = _made(LAYOUTS, stream["layout"], self._corpus(stream, split))
            except DataError as error:
                raise DataError(f"In the source {name!r}: {error}") if name else error from None
        if "" in rows:
            return rows[""]
        if split != "train":  # Shares by size, over as many rows as there are, give each row once.
            return mix(rows, num_rows=sum(map(len, rows.values())))
        return mix(**{**self._settings["mix"], "sources": rows})

    def _corpus(self, stream: dict[str, Any], split: str) -> Corpus:
        if "corpus" in stream:
            corpus = open_corpus(**stream["corpus"], cache_dir=stream.get("cache_dir"))
        elif "source" in stream:
            options = {key: value for key, value in stream.items() if key not in _NOT_FOR_TOKENIZE}
            corpus = tokenize(tokenizer=self._tokenizer(stream), schema=_schema(stream), **options)
        else:
            raise DataError(f"{self._path}: the config names no data. Add source:, corpus: or mix:.")
        corpus = corpus if stream.get("chunk") is None else corpus.chunk(stream["chunk"])
        return corpus.split(stream["splits"])[split] if stream.get("splits") else corpus

    def _tokenizer(self, stream: dict[str, Any]) -> Any:
        """One that is trained learns from the config's own source, even when it encodes another."""
        if not isinstance(given := stream.get("tokenizer"), dict):
            return given
        shared = ("split", "subset", "limit", "encoding", "source") if "source" not in given["train"] else ()
        options = {key: self._settings[key] for key in shared if key in self._settings} | given["train"]
        if "source" not in options:
            raise DataError(f"{self._path}: the tokenizer has nothing to train on. Add source: under train:.")
        return train_tokenizer(**options, schema=_schema(self._settings), cache_dir=stream.get("cache_dir"))


def _layered(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    replaced = ("source", "corpus") if over.keys() & {"source", "corpus"} else ()
    return {key: value for key, value in under.items() if key not in replaced} | over


def _made(kinds: dict[str, Any], section: dict[str, Any], *arguments: Any) -> Any:
    return kinds[section["kind"]](*arguments, **{key: value for key, value in section.items() if key != "kind"})


def _schema(stream: dict[str, Any]) -> Any:
    return _made(SCHEMAS, stream["schema"]) if stream.get("schema") else None


def _transform(section: dict[str, Any], rows: Rows | Mix) -> Any:
    if section["kind"] == "masked_lm":  # The corpus knows these.
        corpus = (rows if isinstance(rows, Rows) else next(iter(rows._sources.values()))).corpus
        special = corpus.special
        section = {
            "mask_id": special.mask,
            "vocab_size": corpus.vocab_size,
            "keep": [special.bos, special.eos],
            **section,
        }
    return _made(TRANSFORMS, section)
