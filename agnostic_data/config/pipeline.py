"""From a config's checked settings to its corpora and its `Batches`."""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

from agnostic_data.api.batches import Batches
from agnostic_data.api.corpus import Corpus, documents_of
from agnostic_data.api.layouts import Rows, info_of
from agnostic_data.api.mix import Mix, mix
from agnostic_data.api.stream import Stream
from agnostic_data.api.streaming import stream
from agnostic_data.api.tokenizing import concat, open_corpus, tokenize
from agnostic_data.build.training import train_tokenizer
from agnostic_data.config.checking import DATA_KEYS, LAYOUTS, TRANSFORMS, Checker, arguments_of
from agnostic_data.config.held_out import same_file, scoring_layout, shared_record, source_files
from agnostic_data.config.parsing import parse
from agnostic_data.config.shaping import COLUMN_KEYS, CONDITIONS, VIEW_KEYS, check_streamable, shaped, stream_options
from agnostic_data.errors import DataError, listing, marked, suggest, warn
from agnostic_data.schemas.detection import SCHEMAS
from agnostic_data.storage.locations import Location, check_location, is_remote
from agnostic_data.storage.urls import without_secrets

_NOT_FOR_TOKENIZE = (*VIEW_KEYS, "layout", "batches", "mix", "validation", "tokenizer", "schema", "stream")
_KEYS_THAT_CHOOSE_DATA = {*DATA_KEYS, "split"}
_KEYS_FOR_ROWS = ("layout", "batches", "validation")  # They play no part in which documents a source has.
_KEYS_THAT_DROP_RECORDS = ("filters", "map", "limit")
_KEYS_FOR_READING = tuple(arguments_of(tokenize, "source", "cache_dir", "storage_options", "executor"))
_INSTEAD_FOR_A_CORPUS = {
    "filters": "To choose documents by a column, write select: {where: ...}",
    "limit": "To take the first documents, write select: {stop: ...}",
    "tokenizer": "To decode token files, write corpus: {path: ..., tokenizer: ...}",
}
# What replaces the options of `Batches` in every split but "train".
_ONCE_IN_ORDER = {"shuffle": False, "epochs": 1, "last": "pad", "skip": (), "length": None}
_UNDER_VALIDATION = "For held-out data, such keys go under validation:."

Settings = dict[str, Any]


def load_config(path: Location) -> "Config":
    """Load a YAML or JSON file that describes a whole pipeline, from the source to the batches.

    The keys have the names of the Python arguments, and docs/config.md lists them. An unknown key or a value
    of the wrong type raises a `DataError` that gives its line. No data is read yet, but if the config has a `map` of
    your own, its module is run.

    Args:
        path: The config's file on the local disk. Paths inside the config are relative to this file's folder.

    Returns:
        A `Config`, whose `build` method gives the batches.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.txt").write_text("to be or not to be")
    ...     _ = pathlib.Path(folder, "a.yaml").write_text(
    ...         "{source: a.txt, tokenizer: bytes, layout: {kind: pack, length: 32}, batches: {batch_size: 1}}"
    ...     )
    ...     load_config(f"{folder}/a.yaml").build()[0]["input_ids"].shape
    (1, 32)
    """
    return Config(load_pipeline(path))


def load_pipeline(path: Location) -> "Pipeline":
    """Load a config as a `Pipeline`. The command line uses this, since it also needs the corpora."""
    name = os.path.expanduser(check_location("path", path))
    folder = os.path.dirname(os.path.abspath(name))
    return Pipeline(name, Checker(name, folder).config(parse(name)))


class Config:
    """A checked config file. Get one from `load_config`, and call `build` for the batches of each split."""

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline = pipeline

    def __repr__(self) -> str:
        return f"Config({self._pipeline.name!r}, {self._pipeline.shown_settings()})"

    def build(self, split: str = "train", *, source: str | None = None) -> Batches:
        """Tokenize or open the data, lay it out, and return its batches.

        Args:
            split: "train", "validation", or another name under the config's `splits`. Every split except "train"
                goes once through its rows, in order, and scores each token once. The `layout` and `batches` of the
                config's `validation` section can change that. A record that is both trained on and held out is refused.
            source: The name of one source of a mixture, to get only that source's rows. Use it to measure
                a loss for each source.
        """
        return self._pipeline.batches(split, source)


class Pipeline:
    """Checked settings, and each stage that they describe. `name` is what errors call the config."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = _with_training_split(settings, settings)
        if "mix" in settings:
            sources = {key: _with_training_split(own, self.settings) for key, own in settings["mix"]["sources"].items()}
            self.settings = self.settings | {"mix": settings["mix"] | {"sources": sources}}
        self._refuse_idle_keys()
        self._unseen: dict[tuple[Any, ...], Any] = {}  # By its arguments. One answer serves all the sources.
        self._later: tuple[str, ...] = ()  # The configs that go on from this one.

    def _refuse_idle_keys(self) -> None:
        sources = [source for split in self.splits() for source in self.sources(split).values()]
        for source in sources:
            if stream_options(source) is not None:
                check_streamable(self.name, source)
        for key in ("split_by", "split_seed"):
            if any(one.get(key) is not None for one in sources) and not any(one.get("splits") for one in sources):
                remedy = "Add splits: {train: 0.99, validation: 0.01}, or take it out."
                raise DataError(f"{self.name}: {key} does nothing without splits. {remedy}")
        leaves = [leaf for source in sources for leaf in _leaves(source)]
        for leaf, key in itertools.product(leaves, _KEYS_FOR_READING):
            if "corpus" not in leaf or leaf.get(key) in (None, []):
                continue
            # A corpus may inherit a key that is meant for a source, unless that would drop some of its records too.
            is_used = any("source" in other and other.get(key) == leaf[key] for other in leaves)
            if key in _KEYS_THAT_DROP_RECORDS or not is_used:
                instead = f" {_INSTEAD_FOR_A_CORPUS[key]}." if key in _INSTEAD_FOR_A_CORPUS else ""
                raise DataError(
                    f"{self.name}: {key} does nothing to a corpus, which has tokens already. "
                    f"Take it out, or move it beside a source.{instead}"
                )

    def shown_settings(self) -> Settings:
        """The settings, fit to print: without the values of `storage_options`, or the secrets of any URL."""
        return {key: _shown(key, value) for key, value in self.settings.items()}

    def sources(self, split: str) -> dict[str, Settings]:
        """The full settings of each source that has data for this split. Without a mixture, the one source is named "".

        Each of these overrides the one before: the top-level keys, the source's own keys, the top-level `validation`
        section, and the source's own `validation` section.
        """
        overrides = _overrides(self.settings, split)
        given = self.settings["mix"]["sources"] if "mix" in self.settings else {"": {}}
        if self._replaces_mixture(overrides, any(_overrides(own, split) for own in given.values())):
            given = {"": {}}
        sources, found = {}, {}
        for name, own in given.items():
            changes = _layered(overrides, _overrides(own, split))
            source = _without(
                _layered(self.settings, own), *COLUMN_KEYS * (split != "train")
            )  # They describe one view.
            sources[name] = _named(_overridden(source, changes), name)
            if changes.keys() & _KEYS_THAT_CHOOSE_DATA == {"split"} and _has_store(sources[name]):
                raise DataError(
                    f"{self.name}: validation takes the split {changes['split']!r}, but a corpus has none, and would "
                    "give its training data. Name the data to validate on, as in validation: {corpus: ...}."
                )
            if changes.keys() & _KEYS_THAT_CHOOSE_DATA or split in _splits_of(sources[name]):
                found[name] = sources[name]
        if not found or (split == "train" and found != sources):
            known = {name for source in sources.values() for name in _splits_of(source)}
            raise DataError(
                f"{self.name}: there is no {split!r} data, only {listing(sorted(known))}. "
                f"Give {split!r} a share under splits:, or add validation: {{source: ...}}."
            )
        return found

    def splits(self) -> list[str]:
        """The name of each split that has data."""
        given = self.settings["mix"]["sources"].values() if "mix" in self.settings else [{}]
        names = [name for own in given for name in _splits_of(_layered(self.settings, own))]
        if any(_overrides(one, "validation").keys() & _KEYS_THAT_CHOOSE_DATA for one in (self.settings, *given)):
            names.append("validation")
        return list(dict.fromkeys(names))

    def _replaces_mixture(self, overrides: Settings, sources_have_own: bool) -> bool:
        """Whether validation is one set of data, and not a set for each source of the mixture."""
        if not overrides.keys() & DATA_KEYS:
            return "split" in overrides and bool(self.settings.keys() & DATA_KEYS) and not sources_have_own
        if sources_have_own:
            raise DataError(f"{self.name}: validation names one set of data, and a source has its own. Keep one way.")
        return True

    def data(self, source: Settings, split: str) -> Corpus | Stream:
        """One of the `sources` as a stream, if it asks to be one, and else as a corpus."""
        own_options = stream_options(source)
        if own_options is None:
            return self.corpus(source, split)
        if "source" not in source:
            raise DataError(f"{self.name}: the stream names no data. Add source: beside it.")
        options = _without(source, *_NOT_FOR_TOKENIZE) | own_options
        return stream(tokenizer=self._tokenizer(source), schema=_schema(source), **options)

    def corpus(self, source: Settings, split: str, executor: Executor | None = None) -> Corpus:
        """Open, tokenize or join the data of one of the `sources`, and take this split of it."""
        if "corpus" in source:
            corpus = self._opened(source)
        elif "concat" in source:
            corpus = concat([self.corpus(item, split, executor) for item in _items(source)])
        elif "source" in source:
            options = _without(source, *_NOT_FOR_TOKENIZE)
            corpus = tokenize(tokenizer=self._tokenizer(source), schema=_schema(source), executor=executor, **options)
        else:
            raise DataError(f"{self.name}: the config names no data. Add source:, corpus:, concat: or mix:.")
        return shaped(corpus, source, split)

    def _opened(self, source: Settings) -> Corpus:
        if "state" in source["corpus"]:
            return self._unseen_by(**source["corpus"])
        inherited = {key: source.get(key) for key in ("cache_dir", "storage_options")}
        if not any(map(is_remote, _listed(source["corpus"]["path"]))):  # The options may be meant for another source.
            del inherited["storage_options"]
        return open_corpus(**inherited | source["corpus"])

    def _unseen_by(self, config: str, state: str, name: str = "", epochs: int | None = None) -> Corpus:
        """What the run of an earlier config had not seen in that state. `name` chooses a source of its mixture."""
        if (config, state, epochs) not in self._unseen:
            earlier = load_pipeline(config)
            earlier._later = (*self._later, os.path.realpath(self.name))
            if os.path.realpath(config) in earlier._later:
                raise DataError(f"{self.name}: unseen leads back to {config}. Name the earlier run's config.")
            try:
                with open(state, "rb") as file:
                    saved = json.load(file)
            except (OSError, ValueError) as error:
                raise DataError(f"{state}: this state can't be read ({error}). Save it as a JSON file.") from None
            self._unseen[config, state, epochs] = earlier.batches("train").unseen(saved, epochs=epochs)
        found = self._unseen[config, state, epochs]
        if isinstance(found, dict) and name not in found:
            remedy = f"Under unseen, give name: as one of {listing(found)}."
            raise DataError(f"{config} has no source {name!r}.{suggest(name, found)} {remedy}")
        return found[name] if isinstance(found, dict) else found

    def _files(self, source: Settings, download: bool) -> set[str]:
        """The files that a source reads, or that its stores were made from."""
        names = []
        for leaf in _leaves(source):
            if "corpus" in leaf:
                names += documents_of(self._opened(leaf)).source_files()
            elif "source" in leaf:
                names += source_files(leaf, download)
        return set(map(same_file, names))

    def batches(self, split: str, only: str | None = None) -> Batches:
        """The batches of a split, or of the one source of it that `only` names."""
        options = self._batch_options(split)
        sources = self.sources(split)
        if only is not None:
            names = sorted(name for name in sources if name)
            if only not in names:
                remedy = (
                    f"Pass source= as one of {listing(names)}." if names else "It is no mixture: leave source= out."
                )
                raise DataError(f"{self.name}: {split!r} has no source {only!r}.{suggest(only, names)} {remedy}")
            sources = {only: sources[only]}
        self._refuse_overlap(split)
        rows = {name: self._rows(name, source, split, options.get("format")) for name, source in sources.items()}
        joined = self._joined(rows, split) if only is None else _alone(only, rows[only])
        first_corpus = rows[min(rows)].corpus  # A mixture orders its sources by name.
        transforms = [_transform(section, first_corpus) for section in options.pop("transform", None) or ()]
        try:
            return Batches(joined, **options, transform=transforms)
        except DataError as error:
            if split == "train":
                raise
            raise DataError(f"In the split {split!r}: {marked(error)} {_UNDER_VALIDATION}") from error.__cause__

    def _refuse_overlap(self, split: str) -> None:
        """Refuse training data that is held out too. Only sources that share a file are tokenized to find out."""
        splits = self.splits()
        others = [one for one in splits if one != "train" and split in ("train", one)]
        if "train" not in splits or not others:
            return
        sources = {
            (one, name): _without(source, "prompts")  # Prompts are compared by the chats that they come from.
            for one in ("train", *others)
            for name, source in self.sources(one).items()
        }
        download = all(stream_options(source) is None for source in sources.values())
        files = functools.cache(lambda key: self._files(sources[key], download))
        corpus = functools.cache(lambda key: self.corpus(sources[key], key[0]))
        for ours, theirs in itertools.product(sources, sources):
            training, held = sources[ours], sources[theirs]
            are_shares = training.get("splits") and held.get("splits")
            if ours[0] != "train" or theirs[0] == "train" or (are_shares and _same_documents(training, held)):
                continue
            place = min(files(ours) & files(theirs), default=None)
            if place and _may_take_other_records(training, held):
                is_stream = stream_options(training) is not None or stream_options(held) is not None
                # A stream is never read whole, so its filters are trusted.
                place = None if is_stream else shared_record(corpus(ours), corpus(theirs))
            if place:
                trained = f" of {ours[1]!r}" if ours[1] else ""
                remedy = "Keep it out of the training source, or hold out a share with splits: alone."
                if are_shares:
                    remedy = "Give both the same splits and split_seed, with split_by: content."
                raise DataError(
                    f"{self.name}: {place} is in the training data{trained}, and also in {theirs[0]!r}. {remedy}"
                )

    def _batch_options(self, split: str) -> Settings:
        options = dict(self.settings.get("batches", {}))
        if "batch_size" not in options:
            raise DataError(f"{self.name}: the config lacks batches: {{batch_size: ...}}. Add it.")
        if split == "train":
            return options
        ramp = options["batch_size"]
        if isinstance(ramp, dict) and ramp:
            options["batch_size"] = ramp[max(ramp)]
        added = [_added_columns(self.sources(one)) for one in ("train", split)]
        if extras := options.get("extras"):  # A column that describes the training view is no part of this one.
            options["extras"] = [name for name in _listed(extras) if name not in added[0] - added[1]]
        return options | _ONCE_IN_ORDER | _overrides(self.settings, split).get("batches", {})

    def _rows(self, name: str, source: Settings, split: str, format: str | None) -> Rows:
        if "layout" not in source:
            raise DataError(f"{self.name}: the config lacks a layout, such as {{kind: pack, length: 1024}}. Add it.")
        try:
            data, layout = self.data(source, split), source["layout"]
            if split != "train":
                own = self.settings["mix"]["sources"].get(name, {}) if "mix" in self.settings else {}
                is_own = any("layout" in _overrides(section, split) for section in (self.settings, own))
                layout = scoring_layout(layout, is_own, info_of(data).corpus_type, format)
            return _call_kind(LAYOUTS, layout, data)
        except DataError as error:
            if not name:
                raise
            raise DataError(f"In the source {name!r}: {marked(error)}") from error.__cause__

    def _joined(self, rows: dict[str, Rows], split: str) -> Rows | Mix:
        """The rows of all the sources together. Only training uses the mixture's weights."""
        if "" in rows:
            return rows[""]
        if split == "train":
            return mix(rows, **_without(self.settings["mix"], "sources"))
        if streamed := [name for name, own in rows.items() if isinstance(own.corpus, Stream)]:
            raise DataError(
                f"{self.name}: {split} takes each row of a mixture once, so it needs the whole of {streamed[0]!r}, "
                f"which is a stream. Set stream to false under {split}, to tokenize it all first."
            )
        # Without weights each source's share is its size, so a mixture of this length has each row once.
        return mix(rows, num_rows=sum(map(len, rows.values())))

    def _tokenizer(self, source: Settings) -> Any:
        """The source's tokenizer. A new one trains on the top-level source, so that every split gets the same one."""
        given = source.get("tokenizer")
        if not isinstance(given, dict):
            return given
        options = given["train"]
        if "source" not in options:
            shared = ("split", "subset", "revision", "storage_options", "limit", "filters", "encoding", "source")
            options = {key: self.settings[key] for key in shared if key in self.settings} | options
        if "source" not in options:
            raise DataError(f"{self.name}: the tokenizer has nothing to train on. Add source: under train:.")
        if stream_options(source) is not None and not given["train"].keys() & {"source", "limit"}:
            warn("The tokenizer trains on all of the source before the stream starts. Give train: a limit or a source.")
        return train_tokenizer(**options, schema=_schema(self.settings), cache_dir=source.get("cache_dir"))


def _without(settings: Settings, *keys: str) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def _added_columns(sources: dict[str, Settings]) -> set[str]:
    return {name for source in sources.values() for key in COLUMN_KEYS for name in source.get(key, ())}


def _shown(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: "..." if key == "storage_options" else _shown(name, inner) for name, inner in value.items()}
    if isinstance(value, str):
        return without_secrets(value)
    return [_shown(key, item) for item in value] if isinstance(value, list) else value


def _alone(name: str, rows: Rows) -> Rows | Mix:
    """One epoch of one source of a mixture. A stream has no length to give a mixture, so it stands by itself."""
    return rows if isinstance(rows.corpus, Stream) else mix({name: rows}, num_rows=len(rows))


def _layered(under: Settings, over: Settings) -> Settings:
    """The settings `under`, with those of `over` in their place wherever both have a key."""
    if over.keys() & DATA_KEYS:  # Data is named once, so a `corpus` also replaces a `source`.
        under = _without(under, *DATA_KEYS)
    if "corpus" in over:  # A corpus is tokenized already, so it doesn't inherit `stream`.
        under = _without(under, "stream")
    if "map" in over:  # The inherited version belongs to the function that is replaced.
        under = _without(under, "map_version")
    return under | over


def _overrides(settings: Settings, split: str) -> Settings:
    """The keys that this split changes. All held-out splits take the `layout` and `batches` of validation."""
    section = {} if split == "train" else settings.get("validation", {})
    return {key: value for key, value in section.items() if split == "validation" or key in _KEYS_FOR_ROWS}


def _with_training_split(section: Settings, top: Settings) -> Settings:
    """Where validation takes a named split of the same data, training takes "train" unless it names another."""
    takes_split = section.get("validation", {}).keys() & _KEYS_THAT_CHOOSE_DATA == {"split"}
    return section | {"split": "train"} if takes_split and not (section.get("split") or top.get("split")) else section


def _items(source: Settings) -> list[Settings]:
    """The full settings of each item of a `concat`."""
    return [_layered(_without(source, *VIEW_KEYS), item) for item in source["concat"]]


def _leaves(source: Settings) -> Iterator[Settings]:
    """The full settings of each `source` and `corpus` that this one is made of."""
    if "concat" not in source:
        yield source
    else:
        for item in _items(source):
            yield from _leaves(item)


def _has_store(source: Settings) -> bool:
    return any("corpus" in leaf for leaf in _leaves(source))


def _named(source: Settings, name: str) -> Settings:
    """In a mixture, each `unseen` takes the earlier source of the same name, unless it names another."""
    if "concat" in source:
        return source | {"concat": [_named(item, name) for item in source["concat"]]}
    return source | {"corpus": {"name": name} | source["corpus"]} if "state" in source.get("corpus", ()) else source


def _same_documents(one: Settings, other: Settings) -> bool:
    return _without(one, *_KEYS_FOR_ROWS, *COLUMN_KEYS) == _without(other, *_KEYS_FOR_ROWS, *COLUMN_KEYS)


def _may_take_other_records(one: Settings, other: Settings) -> bool:
    """Whether two sources that read the same file may still have no record in common."""
    if any(one.get(key) != other.get(key) for key in ("filters", "map")):
        return True
    has_stream = stream_options(one) is not None or stream_options(other) is not None
    keys = ("corpus", "concat", "select", "splits", "limit")
    return not has_stream and any(source.get(key) for source in (one, other) for key in keys)


def _listed(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


def _overridden(source: Settings, overrides: Settings) -> Settings:
    """A source's settings with a `validation` section applied.

    If that section names other data, the keys that pick a portion of the training data are dropped. So is `stream`,
    since an evaluation needs to know its length.
    """
    if overrides.keys() & _KEYS_THAT_CHOOSE_DATA:
        conditions = {key: value for key, value in (source.get("select") or {}).items() if key in CONDITIONS}
        source = _without(source, "splits", "split_by", "split_seed", "limit", "stream") | {"select": conditions}
    if "corpus" in overrides:
        source = _without(source, "filters", "map", "map_version")
    if "source" in overrides and all(map(os.path.isfile, _listed(overrides["source"]))):
        source = _without(source, "split", "subset", "revision")  # They pick files, and these are named outright.
    if "concat" in source:  # Override each item too, or one with its own `split` would give its training data.
        for_items = _without(overrides, *VIEW_KEYS, *DATA_KEYS)
        source = source | {"concat": [_overridden(item, for_items) for item in source["concat"]]}
    return _layered(source, overrides)


def _splits_of(source: Settings) -> list[str]:
    return list(source.get("splits") or ["train"])


def _call_kind(kinds: dict[str, Any], section: Settings, *arguments: Any) -> Any:
    """Call what the section's `kind` names, with its other keys as options."""
    return kinds[section["kind"]](*arguments, **_without(section, "kind"))


def _schema(source: Settings) -> Any:
    return _call_kind(SCHEMAS, source["schema"]) if source.get("schema") else None


def _transform(section: Settings, corpus: Corpus | Stream) -> Any:
    """Make a transform. Special ids that its section leaves out come from the corpus."""
    if section["kind"] == "masked_lm":
        section = {"mask_id": corpus.special.mask, "vocab_size": corpus.vocab_size} | section
    if section["kind"] == "masked_diffusion":
        section = {"mask_id": corpus.special.mask} | section
    if section["kind"] == "span_corruption":
        section = {"eos_id": corpus.special.eos} | section
    return _call_kind(TRANSFORMS, section)
