"""What a stream is made of: its eras, each of which can be built and opened on its own."""

import contextlib
import dataclasses
import functools
import os
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from agnostic_data.background import check_wanted
from agnostic_data.build.build import build_store, rerun_map, sound_manifest, unseen_fields
from agnostic_data.build.columns import as_arrays, values_of, with_floats
from agnostic_data.build.mapping import Mapper
from agnostic_data.build.opening import READERS
from agnostic_data.build.source import Source, first_result
from agnostic_data.build.tasks import Input, Receipt, Task
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError, advise, listing
from agnostic_data.hashing import Hasher, digest
from agnostic_data.order.description import Summary
from agnostic_data.schemas.number_lists import FieldValues
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.cutting import group_into_tasks
from agnostic_data.storage.checked import recall
from agnostic_data.storage.folder import Folder
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.manifest import MANIFEST, Manifest, token_type
from agnostic_data.store.origins import Notice, Origins
from agnostic_data.store.reader import Store
from agnostic_data.store.token_columns import WEIGHTS, common_type, type_of
from agnostic_data.store.tokenized import PLAIN, CorpusType, Definition, Vocabulary
from agnostic_data.streaming.identity import stream_options
from agnostic_data.streaming.listing import ListedFile, summary
from agnostic_data.streaming.slices import STRAY, Slicing, locate
from agnostic_data.tokenizers.loading import from_definition
from agnostic_data.tokenizers.python_tokenizer import PythonTokenizer
from agnostic_data.tokenizers.tokenizer import Tokenizer

_STRAY_FILE = "this file is not data, so it is skipped. To read it, pass a list of all the files as the source."


class Eras:
    """A listed source, cut into eras.

    Attributes:
        key: Identifies its stores in a cache. It covers the files, where they lie, and the options.
        facts_key: Names what is remembered of the eras, such as their numbers of rows. It covers `key` and the files'
            versions. If a file or the `map` has no version it is random, since that may have been edited.
        info: The vocabulary, tokenizer, corpus type and column types of every era.
    """

    def __init__(
        self,
        files: list[ListedFile],
        source: Source,
        tokenizer: Tokenizer | None,
        workers: Workers,
        *,
        seed: int,
        era_bytes: int,
    ) -> None:
        self.listed, self._workers = files, workers
        self.recipe = recipe = source.recipe
        self.slicing = Slicing(files, recipe.options, seed, era_bytes)
        self.seed, self.era_bytes = seed, era_bytes
        map_key = _map_key(recipe.mapper) if recipe.mapper else None
        marks = [(file.file.label, file.mark) for file in files]
        self.key = digest(recipe.key(tokenizer), marks, seed, era_bytes, map_key, recipe.skipping)
        is_versioned = not recipe.reruns_map and all(file.is_versioned for file in files)
        self.facts_key = digest(self.key, [file.version for file in files]) if is_versioned else os.urandom(16).hex()
        self.info = _stream_info(source, tokenizer)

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
        options = stream_options(self.recipe, self.tokenizer, self.seed, self.era_bytes)
        options |= {"on_error": "skip"} if self.recipe.skipping else {}
        return marks[:16], summary(self.listed), options, digest(self.slicing.counts)[:16]

    def build(self, era: int, folder: Folder) -> None:
        """Write an era's store, reusing the tasks that an earlier build finished. The caller holds any lock.

        If this thread is told to stop meanwhile, this raises `concurrent.futures.CancelledError`.
        """
        stale = sound_manifest(folder)
        folder.remove(MANIFEST)
        tasks, strays = self._tasks(era)
        manifest = build_store(
            folder,
            Source([share.listed.file for share in self.slicing.shares(era)], self.recipe),
            tasks,
            self.tokenizer,
            self._workers,
            label=digest(self.key, era),
            conclude=functools.partial(self._conclude, strays),
            mapped=rerun_map(self.recipe, tasks, [folder], self._workers),
        )
        check_wanted()
        manifest.write(folder)
        folder.remove_unfinished()
        manifest.forget_maps()
        folder.write(self._marker_name(manifest), b"{}")
        for name in {blob.name for blob in (stale.blobs() if stale else ())} - {blob.name for blob in manifest.blobs()}:
            folder.remove(name)

    def open(self, era: int, folder: Folder) -> Store | None:
        """An era's store, or None if it is not built, or is damaged or stale."""
        if (manifest := sound_manifest(folder)) is None or manifest.sources != digest(self.key, era):
            return None
        store = Store(folder, manifest, folder, READERS, tokenizer=self.tokenizer)
        if folder.size(self._marker_name(manifest)) is None:
            if not self._is_current(era, folder, store.lineages[0].origins):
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
        for name, usual in self.info.token_columns.items():
            if common_type([usual, own := store.info.token_columns.get(name, usual)]) != usual:
                raise DataError(
                    f"{listing(self.files(era), 3)}: the token column {name!r} is {own.base} in era {era}, but the "
                    f"stream's first values are {usual.base}. Give it one type in every record."
                )
        store.info = dataclasses.replace(store.info, column_types={**store.info.column_types, **self.info.column_types})

    def _tasks(self, era: int) -> tuple[list[Task], list[int]]:
        """An era's tasks, and the places of its stray files. Its store lists a file once for each share of it."""
        shares = self.slicing.shares(era)
        located = self._workers.run(functools.partial(locate, self.recipe.options), shares)
        inputs = [
            Input(number, shares[number].listed.file, version, slice, format)
            for number, (slice, format, version) in enumerate(located)
            if slice is not None
        ]
        slices, key = [input.slice for input in inputs], digest(self.key, era)
        groups = group_into_tasks(slices, sum(slice.size for slice in slices))
        tasks = [Task(digest(key, slices[at.start : at.stop]), inputs[at.start : at.stop]) for at in groups]
        return tasks, [number for number, (_, format, _) in enumerate(located) if format == STRAY]

    def _is_current(self, era: int, folder: Folder, origins: Origins | None) -> bool:
        """Whether a store with these origins holds what the files, and any `map` without a version, give now."""
        tasks, _ = self._tasks(era)
        slices = [input.slice for task in tasks for input in task.inputs]
        if origins is None or [origin.slice for origin in origins.slices] != slices:
            return False
        if not self.recipe.reruns_map:
            return True
        mapped = rerun_map(self.recipe, tasks, [folder], self._workers)
        receipts = {task.key: recall(folder, task.receipt_name, Receipt) for task in tasks}
        return all(receipt and receipt.mapped == mapped.get(key) for key, receipt in receipts.items())

    def _conclude(self, strays: list[int], origins: Origins, receipts: list[Receipt]) -> tuple[Origins, CorpusType]:
        """Give notices where a whole source would get errors, since one era may well be empty or lack a field."""
        corpus_type = self.info.corpus_type
        if corpus_type.kind == "text" and any(receipt.conditioned for receipt in receipts):
            raise DataError(
                f"{origins.files[0].label}: this era has records with a condition or a loss mask, but the "
                "stream's first record has none, so it was taken for plain text. Put such a record first, or use "
                "ad.tokenize."
            )
        if self.tokenizer and not corpus_type.templated and any(receipt.finished for receipt in receipts):
            raise DataError(
                f"{origins.files[0].label}: this era has records that are packed or masked, and so hold their "
                "special tokens, but the stream's first record is not. Put such a record first, or use ad.tokenize."
            )
        notices = [Notice(STRAY, _STRAY_FILE, file=number) for number in strays[:1]]
        for field in unseen_fields(receipts):
            text = f"no record of this era has the field {field!r}. Check its name in the filters."
            notices.append(Notice(f"unseen {field}", text))
        return replace(origins, notices=[*origins.notices, *notices]), corpus_type


def _stream_info(source: Source, tokenizer: Tokenizer | None) -> CorpusInfo:
    """What all the eras have in common, as the first records show it."""
    recipe, encoder = source.recipe, source.recipe.encoder

    def of_first(first: Block) -> tuple[CorpusType, dict[str, np.ndarray]]:
        """The type and the columns of a store that held only this record."""
        recipe.example_reader(tokenizer).read(first)  # It raises for a field that leaves a doubt.
        corpus_type, examples = encoder.corpus_type, encoder.read(first, tokenizer)
        if corpus_type.kind == "pair" and len(examples):
            masks = encoder.encode([examples], tokenizer).masks
            if masks is None or (masks.conditions == PLAIN).all():
                corpus_type = CorpusType("text")
        if tokenizer and encoder.are_finished([examples]):
            corpus_type = corpus_type._replace(templated=True)
        values = {column.name: values_of(column, first) for column in recipe.columns}
        return corpus_type, as_arrays(recipe.columns, [dataclasses.replace(examples, columns=values)])

    corpus_type, first_values = first_result(of_first, source.files, recipe.reading(trial=True), recipe.skipping)
    vocabulary = tokenizer.vocabulary if tokenizer else Vocabulary()
    dtype = np.dtype(token_type(vocabulary.size)).newbyteorder("<")
    column_types = {name: values.dtype for name, values in with_floats(first_values, source.sample).items()}
    traits = (source.files[0].label, corpus_type, vocabulary, dtype, column_types)
    token_columns = _sampled_token_columns(source)
    if tokenizer is None:
        return CorpusInfo(*traits, token_columns=token_columns)
    # A tokenizer travels as its definition, unless it is written in Python and has none to be loaded from.
    load = functools.partial(_loaded, tokenizer if isinstance(tokenizer, PythonTokenizer) else tokenizer.definition)
    return CorpusInfo(*traits, Hasher(tokenizer.definition.data).hexdigest(), load, tokenizer, token_columns)


def _sampled_token_columns(source: Source) -> dict[str, np.dtype]:
    """The types that a sample of the records has. Weights are left out, since any era may have them or not."""
    given = getattr(source.recipe.encoder, "token_columns", {})

    def sampled(name: str, shape: tuple[int, ...]) -> np.dtype:
        found = source.sample(lambda block: FieldValues(block, name).rows(shape).flat)
        return common_type([type_of(rows) for rows in found if len(rows)] or [np.dtype((np.float32, shape))])

    return {name: sampled(name, shape) for name, shape in given.items() if name != WEIGHTS}


def _loaded(tokenizer: Tokenizer | Definition) -> Tokenizer:
    return from_definition(tokenizer) if isinstance(tokenizer, Definition) else tokenizer


def _map_key(mapper: Mapper) -> list[Any]:
    """Part of the cache key, so that different functions get different stores.

    A function's pickle does not change when a module that it imports does. So `Eras.open` checks its results too.
    """
    if mapper.version is None:
        with contextlib.suppress(DataError):  # It can't be pickled.
            return [*mapper.key, digest(mapper.pickled)]
    return mapper.key
