"""What a stream is made of: its eras, each of which can be built and opened on its own."""

import contextlib
import functools
import os
import threading
from dataclasses import replace
from typing import Any, cast

import numpy as np

from agnostic_data.build.build import RULES_VERSION
from agnostic_data.build.mapping import Mapper
from agnostic_data.build.opening import READERS
from agnostic_data.build.source import ScannedSource
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError, advise, listing
from agnostic_data.hashing import digest
from agnostic_data.order.description import Summary
from agnostic_data.storage.folder import Folder
from agnostic_data.store.manifest import MANIFEST, VERSION, Manifest
from agnostic_data.store.reader import Store
from agnostic_data.streaming.era_build import EraBuild
from agnostic_data.streaming.identity import identity, stream_options
from agnostic_data.streaming.info import stream_info
from agnostic_data.streaming.listing import ListedFile, summary
from agnostic_data.streaming.slices import Slicing
from agnostic_data.tokenizers.tokenizer import Tokenizer


class Eras:
    """A listed source, cut into eras.

    Attributes:
        fingerprint: A hash of its files and options. It is the same wherever the files lie.
        key: Identifies its stores in a cache. It also covers where the files lie.
        facts_key: Names what is remembered of the eras, such as their numbers of rows. It covers `key` and the files'
            versions. If a file or the `map` has no version it is random, since that may have been edited.
        info: The vocabulary, tokenizer, corpus type and column types of every era.
    """

    def __init__(
        self,
        files: list[ListedFile],
        source: ScannedSource,
        tokenizer: Tokenizer | None,
        workers: Workers,
        *,
        seed: int,
        era_bytes: int,
        skipping: bool,
    ) -> None:
        self.listed, self._workers, self._skipping = files, workers, skipping
        self.source = source._replace(files=[], scans=[])
        self.slicing = Slicing(files, source.options, seed, era_bytes)
        self.seed, self.era_bytes = seed, era_bytes
        self.fingerprint = identity(files, source, tokenizer, seed, era_bytes)
        map_key = _map_key(source.mapper) if source.mapper else None
        reading = [source.options, source.encoder, source.columns, source.max_unknown, map_key, skipping]
        self.key = digest(VERSION, RULES_VERSION, self.fingerprint, [file.file.label for file in files], reading)
        map_is_versioned = source.mapper is None or source.mapper.version is not None
        is_versioned = map_is_versioned and all(file.is_versioned for file in files)
        self.facts_key = digest(self.key, [file.version for file in files]) if is_versioned else os.urandom(16).hex()
        self.info = stream_info(source, tokenizer, skipping)

    def __len__(self) -> int:
        return len(self.slicing)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_workers": self._workers.without_executor()}

    @property
    def tokenizer(self) -> Tokenizer | None:
        return cast("Tokenizer | None", self.info.tokenizer)

    def size(self, era: int) -> int:
        """About how many bytes of source an era has."""
        return self.slicing.era_sizes[era]

    def files(self, era: int) -> list[str]:
        """The labels of the files that an era reads."""
        return list(dict.fromkeys(share.listed.file.label for share in self.slicing.shares(era)))

    @functools.cached_property
    def description(self) -> tuple[str, Summary, dict[str, str], str]:
        """For saved state: a hash of the files, their summary, the options, and a hash of how the files are sliced."""
        marks = digest([(file.name, file.mark) for file in self.listed])
        options = stream_options(self.source, self.tokenizer, self.seed, self.era_bytes)
        options |= {"on_error": "skip"} if self._skipping else {}
        return marks[:16], summary(self.listed), options, digest(self.slicing.counts)[:16]

    def build(self, era: int, folder: Folder, stop: threading.Event) -> None:
        """Write an era's store, reusing the tasks that an earlier build finished. The caller holds any lock.

        If `stop` is set meanwhile, this raises `concurrent.futures.CancelledError`.
        """
        build = self._build_of(era, folder)
        stale = build.cached()
        folder.remove(MANIFEST)
        build.write(self._skipping, stop)
        if manifest := build.cached():
            manifest.forget_maps()
            folder.write(self._marker_name(manifest), b"{}")
            kept = {blob.name for blob in manifest.blobs()}
            for name in {blob.name for blob in (stale.blobs() if stale else ())} - kept:
                folder.remove(name)

    def open(self, era: int, folder: Folder) -> Store | None:
        """An era's store, or None if it is not built, or is damaged or stale."""
        build = self._build_of(era, folder)
        if (manifest := build.cached()) is None or manifest.sources != build.paths_hash:
            return None
        store = Store(folder, manifest, folder, READERS, tokenizer=self.tokenizer)
        if folder.size(self._marker_name(manifest)) is None:
            if not build.is_current(store.lineages[0].origins):
                return None
            folder.write(self._marker_name(manifest), b"{}")
        self._settle_columns(store, era)
        return store

    def _marker_name(self, manifest: Manifest) -> str:
        """The name of an empty marker file, which says that the store holds what this stream's files give.

        Other processes find it, and so need not hash the slices, or run the `map`, to check.
        """
        return f"{digest(self.facts_key, manifest.parts, manifest.origins)}.json"

    def _settle_columns(self, store: Store, era: int) -> None:
        """Give columns the stream's types, even in an era that has only whole numbers, or no documents."""
        for name, usual in self.info.column_types.items():
            if np.promote_types(usual, store.info.column_types.get(name, usual)) != usual:
                raise DataError(
                    f"{listing(self.files(era), 3)}: the column {name!r} has floats in era {era}, but the stream's "
                    "first values are whole numbers. Make each value a float, in the records or with "
                    f"{advise('map=')}."
                )
        store.info = replace(store.info, column_types={**store.info.column_types, **self.info.column_types})

    def _build_of(self, era: int, folder: Folder) -> EraBuild:
        return EraBuild(
            folder,
            self.source,
            self.tokenizer,
            self._workers,
            shares=self.slicing.shares(era),
            corpus_type=self.info.corpus_type,
            key=digest(self.key, era),
        )


def _map_key(mapper: Mapper) -> list[Any]:
    """Part of the cache key, so that different functions get different stores.

    A function's pickle does not change when a module that it imports does. So `Eras.open` checks its results too.
    """
    if mapper.version is None:
        with contextlib.suppress(DataError):  # It can't be pickled.
            return [*mapper.key, digest(mapper.pickled)]
    return mapper.key
