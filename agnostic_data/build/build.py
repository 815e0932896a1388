"""Build a store from its tasks, and find one in the cache."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from agnostic_data import forks
from agnostic_data.build.filters import NONE_KEPT, TOPIC, check_fields_were_seen
from agnostic_data.build.mapping import ALL_DROPPED
from agnostic_data.build.recipe import UNKNOWN, Recipe, check_known
from agnostic_data.build.source import Source, check_start, no_documents
from agnostic_data.build.tasks import Receipt, Task
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError, warn
from agnostic_data.hashing import digest
from agnostic_data.schemas.notices import add_notices
from agnostic_data.sources.in_memory import RECORDS_FILE
from agnostic_data.sources.rereading import lines_before
from agnostic_data.storage.checked import recall, seal
from agnostic_data.storage.folder import Folder, sums_name
from agnostic_data.storage.locks import work_lock
from agnostic_data.store.cache import remove
from agnostic_data.store.manifest import (
    MANIFEST,
    Manifest,
    NewerStoreError,
    Part,
    StoredTokenizer,
    TokenType,
    read_manifest,
    token_type,
)
from agnostic_data.store.origins import IN_MEMORY, Notice, Origins, SkippedLine, SliceOrigin
from agnostic_data.store.reader import is_altered
from agnostic_data.store.tokenized import CorpusType, Vocabulary
from agnostic_data.store.writer import writing_parts
from agnostic_data.tokenizers.loading import from_definition
from agnostic_data.tokenizers.python_tokenizer import PythonTokenizer
from agnostic_data.tokenizers.tokenizer import Tokenizer

# A cache hit hashes a store of up to this many bytes. Larger ones are checked as they are read.
_CHECKED_AT_ONCE = 8 << 20
_WORTH_AN_ENGINE = 1 << 18  # Fewer bytes than this are encoded sooner than a fast engine loads.
_LOADING = forks.Lock()

# Checks what all the tasks gave, and returns the origins to keep and the corpus's type.
Conclude = Callable[[Origins, list[Receipt]], tuple[Origins, CorpusType]]
_WORTH_MAPPING_APART = 64 << 20  # In bytes of source.


def build_store(
    folder: Folder,
    source: Source,
    tasks: list[Task],
    tokenizer: Tokenizer | None,
    workers: Workers,
    *,
    label: str,
    conclude: Conclude,
    donors: Sequence[Folder] = (),
    mapped: dict[str, str],
) -> Manifest:
    """Run the tasks that are not finished, and join the parts of all. The caller writes the manifest, last.

    Args:
        label: What the manifest keeps as `sources`.
        donors: Other stores of the same recipe. Their finished tasks are reused, like those of a stopped build here.
        mapped: What `rerun_map` gave. The hashes of the tasks that run are put in it.
    """
    recipe = source.recipe
    _warm_up(recipe, tasks, tokenizer, workers)
    vocabulary = tokenizer.vocabulary if tokenizer else Vocabulary()
    dtype = token_type(vocabulary.size)
    stored = StoredTokenizer.write(folder, tokenizer.definition) if tokenizer else None
    receipts = _finished(folder, donors, tasks, mapped if recipe.reruns_map else None)
    # Tasks with the same content need to run only once.
    missing = {task.key: task for task in reversed(tasks) if task.key not in receipts}
    to_run = [task for task in tasks if missing.get(task.key) is task]
    load = _Tokenizer(folder, stored, tokenizer)
    # Most maps are quick, and a small source would be done before a worker had loaded the tokenizer.
    maps_much = recipe.mapper is not None and sum(task.size for task in to_run) > _WORTH_MAPPING_APART
    done = workers.run(
        functools.partial(_run_task, recipe, load, folder, dtype),
        to_run,
        sizes=[task.size for task in to_run],
        holds_gil=recipe.encoder.corpus_type.templated or maps_much,
        portable=not isinstance(tokenizer, PythonTokenizer),  # It may need the user's main module.
        mapper=recipe.mapper,
        warm_up=load.warm_up,
        bar=True,
    )
    receipts.update(zip((task.key for task in to_run), done, strict=True))
    mapped.update((key, receipt.mapped) for key, receipt in receipts.items())
    in_order = [receipts[task.key] for task in tasks]
    parts, origins = _join(source, tasks, in_order)
    origins, corpus_type = conclude(origins, in_order)
    for notice in origins.notices:
        if notice.topic in UNKNOWN:
            total = sum(receipt.num_tokens.get(notice.topic, 0) for receipt in in_order)
            check_known(f"{origins.files[notice.file].label}:{notice.line}", notice, total, recipe.max_unknown)
    described = msgspec.json.encode(origins)
    return Manifest(
        fingerprint=digest([part.fingerprint for part in parts], corpus_type),
        dtype=dtype,
        vocabulary=vocabulary,
        corpus_type=corpus_type,
        tokenizer=stored,
        origins=folder.write(f"origins-{digest(described)[:16]}.json", described),
        records=None,
        sources=label,
        num_notices=len(origins.skipped_lines) + len(origins.notices),
        parts=parts,
    )


def sound_manifest(folder: Folder) -> Manifest | None:
    """A finished store's manifest, if all its files are sound. This takes no lock and writes nothing."""
    try:
        manifest = read_manifest(folder)
    except NewerStoreError:
        raise
    except DataError:
        return None
    if manifest is None:
        return None
    if folder.remote:  # Hashes are checked as parts are fetched.
        sizes = folder.sizes()
        return manifest if all(sizes.get(blob.name) == blob.size for blob in manifest.blobs()) else None
    thorough = sum(blob.size for blob in manifest.blobs()) <= _CHECKED_AT_ONCE
    altered = [blob for blob in manifest.blobs() if is_altered(folder, blob, thorough)]
    return None if altered else manifest


def rerun_map(recipe: Recipe, tasks: Iterable[Task], folders: Iterable[Folder], workers: Workers) -> dict[str, str]:
    """By its key, a hash of what a `map` with no version now gives for each task that these folders have finished."""
    if not recipe.reruns_map:
        return {}
    names = {name for folder in folders for name in folder.names()}
    known = {task.key: task for task in tasks if task.receipt_name in names}
    sizes = [task.size for task in known.values()]
    hashes = workers.run(recipe.hash_mapped, list(known.values()), sizes=sizes, holds_gil=True, mapper=recipe.mapper)
    return dict(zip(known, hashes, strict=True))


def cached_store(
    cache: Folder, source: Source, tokenizer: Tokenizer | None, workers: Workers, on_miss: Callable[[], object] = bool
) -> tuple[Folder, Manifest]:
    """Find a whole source's store in the cache, or call `on_miss` and build whatever of it is missing.

    Its folder is named by two hashes: the recipe's, and one of the records. A `map` that has no version adds a hash of
    what it gives. So such a store is built as a draft, and named afterwards for what it holds, even if the function
    never gives the same result twice.
    """
    recipe, content = source.recipe, source.content()
    prefix = f"{recipe.key(tokenizer)}-"
    in_memory = source.files[0].label == IN_MEMORY
    mapped: dict[str, str] = {}
    tasks = functools.cache(source.tasks)

    def name(*details: object) -> str:
        return prefix + digest(content, *details)[:16]

    def siblings() -> list[Folder]:
        return [cache.child(name) for name in cache.names() if name.startswith(prefix)]

    def find() -> tuple[Folder, Manifest | None]:
        if not recipe.reruns_map:
            return (folder := cache.child(name())), sound_manifest(folder)
        unknown = [task for task in tasks() if task.key not in mapped]
        if recipe.mapper and unknown and (folders := siblings()):
            own = workers.without_executor() if in_memory else workers
            recipe.mapper.without_a_trace(lambda: mapped.update(rerun_map(recipe, unknown, folders, own)))
        folder = cache.child(name(mapped))
        return folder, sound_manifest(folder) if all(task.key in mapped for task in tasks()) else None

    folder, manifest = find()
    if manifest:
        return folder, manifest
    on_miss()
    # An object store has no locks, so there each build needs a draft of its own.
    draft_name = name(os.urandom(8).hex() if cache.remote else "draft") if recipe.reruns_map else name()
    draft = cache.child(draft_name)
    with work_lock(draft.location):
        folder, manifest = find()
        if manifest:  # Another process built it while this one waited.
            return folder, manifest
        if folder.size(MANIFEST) is not None:
            warn(f"{folder.location}: this store is damaged, so the damaged parts are being built again.")
        _warm_up(recipe, tasks(), tokenizer, workers)
        check_start(source, tokenizer)
        if recipe.mapper and recipe.mapper.keeps_state:  # It must see every record again, so no task can be reused.
            mapped.clear()
        # Workers and `Corpus.record` read records that were in memory from the store.
        records = draft.copy_in(RECORDS_FILE, source.files[0].location) if in_memory else None
        manifest = build_store(
            draft,
            source,
            source.read_from(draft.path(RECORDS_FILE)).tasks() if in_memory else tasks(),
            tokenizer,
            workers,
            label=source.paths_hash,
            conclude=functools.partial(_conclude, recipe, tokenizer),
            donors=siblings(),
            mapped=mapped,
        )
        manifest = replace(manifest, records=records)
        if not recipe.reruns_map:
            manifest.write(folder)
            folder.remove_unfinished()
        else:
            folder, same = find()
            manifest = same or _publish(draft, folder, manifest, tasks())
            remove(cache, draft_name)
    manifest.forget_maps()
    return folder, manifest


def _warm_up(recipe: Recipe, tasks: list[Task], tokenizer: Tokenizer | None, workers: Workers) -> None:
    """A tokenizer's engines load side by side, but only if they are asked for before anything uses one."""
    is_used = recipe.encoder.needs_tokenizer and workers.works_here
    if tokenizer is not None and is_used and sum(task.size for task in tasks) >= _WORTH_AN_ENGINE:
        tokenizer.warm_up()


class _Tokenizer:
    """Gives the tokenizer when it is called. A pickled copy is small, since it loads the tokenizer from the store."""

    def __init__(self, folder: Folder, stored: StoredTokenizer | None, loaded: Tokenizer | None) -> None:
        self._folder, self._stored, self._loaded = folder, stored, loaded

    def __reduce__(self) -> tuple[Any, ...]:
        # One that is written in Python can't be stored, so it is sent along.
        to_send = self._loaded if isinstance(self._loaded, PythonTokenizer) else None
        return _Tokenizer, (self._folder, self._stored, to_send)

    def __call__(self) -> Tokenizer | None:
        if self._loaded is None and self._stored is not None:
            with _LOADING.here():
                self._loaded = _stored_tokenizer(self._folder, msgspec.json.encode(self._stored))
        return self._loaded

    def warm_up(self) -> None:
        if (tokenizer := self()) is not None:
            tokenizer.warm_up()


@functools.lru_cache(1)
def _stored_tokenizer(folder: Folder, described: bytes) -> Tokenizer:
    """A worker process loads the tokenizer once, however many tasks it runs."""
    return from_definition(msgspec.json.decode(described, type=StoredTokenizer).read(folder))


def _run_task(recipe: Recipe, load: _Tokenizer, folder: Folder, dtype: TokenType, task: Task) -> Receipt:
    with writing_parts(folder, task.key, dtype) as writer:
        receipt = recipe.run(task, load, writer)
    receipt.parts = writer.parts
    folder.write(task.receipt_name, seal(receipt))
    return receipt


def _finished(
    folder: Folder, donors: Sequence[Folder], tasks: list[Task], mapped: dict[str, str] | None
) -> dict[str, Receipt]:
    """The receipts of the tasks that need not run. Their parts are checked, and linked into `folder`."""
    wanted, receipts = {task.receipt_name: task.key for task in tasks}, {}
    for donor in dict.fromkeys([folder, *donors]):
        for name in wanted.keys() & donor.names():
            with contextlib.suppress(OSError):
                receipt = recall(donor, name, Receipt)
                if receipt is None or (mapped is not None and receipt.mapped != mapped.get(wanted[name])):
                    continue
                blobs = [blob for part in receipt.parts for blob in part.blobs()]
                if not all(map(donor.holds, blobs)):
                    continue
                if donor != folder:
                    sums = [sums_name(blob.hash) for blob in blobs if donor.size(sums_name(blob.hash))]
                    for shared in (*(blob.name for blob in blobs), *sums, name):
                        folder.link_in(shared, donor.path(shared))
                receipts[wanted.pop(name)] = receipt
    return receipts


def _join(source: Source, tasks: list[Task], receipts: list[Receipt]) -> tuple[list[Part], Origins]:
    """Put the tasks' results end to end, numbering their records and files across the whole source."""
    parts: list[Part] = []
    slices: list[SliceOrigin] = []
    skipped_lines: list[SkippedLine] = []
    notices: dict[str, Notice] = {}
    record = 0
    for task, receipt in zip(tasks, receipts, strict=True):
        parts += [replace(part, first_record=record) for part in receipt.parts]
        skipped_lines += [replace(line, file=task.inputs[line.file].number) for line in receipt.skipped_lines]
        add_notices(notices, (replace(notice, file=task.inputs[notice.file].number) for notice in receipt.notices))
        for input, count, plain_text in zip(task.inputs, receipt.num_records, receipt.plain_text, strict=True):
            slices.append(SliceOrigin(input.number, input.slice, record, plain_text))
            record += count
    files = [replace(file, location=file.label) for file in source.files]
    unused_keys = list(dict.fromkeys(key for receipt in receipts for key in receipt.unused_keys))
    options = msgspec.to_builtins(source.recipe.options)
    return parts, Origins(files, slices, options, skipped_lines, list(notices.values()), unused_keys)


def unseen_fields(receipts: list[Receipt]) -> list[str]:
    """The filters' fields that no record had, if there was any record."""
    if not any(any(receipt.num_records) for receipt in receipts):
        return []
    return sorted(set.intersection(*(set(receipt.unseen_fields) for receipt in receipts)))


def _conclude(
    recipe: Recipe, tokenizer: Tokenizer | None, origins: Origins, receipts: list[Receipt]
) -> tuple[Origins, CorpusType]:
    """Refuse a source that gave nothing, or a filter that is surely wrong."""
    files, notices = origins.files, {notice.topic: notice for notice in origins.notices}
    if unseen := unseen_fields(receipts):
        check_fields_were_seen(files[0].label, unseen, receipts[0].first_keys)
    if TOPIC in notices and notices[TOPIC].num_records == sum(sum(receipt.num_records) for receipt in receipts):
        raise no_documents(files, NONE_KEPT)
    if not any(part.num_tokens for receipt in receipts for part in receipt.parts):
        skipped = origins.skipped(lines_before)
        detail = f"All were skipped, the first at line {skipped[0].line}: {skipped[0].reason}" if skipped else ""
        for notice in origins.notices[:1]:
            detail = detail or (ALL_DROPPED if "map" in notices else f"At line {notice.line}, {notice.text}")
        raise no_documents(files, detail)
    corpus_type = recipe.encoder.corpus_type
    if corpus_type.kind == "pair" and not any(receipt.conditioned for receipt in receipts):
        corpus_type = CorpusType("text")
    # Without a tokenizer there is no BOS or EOS to hold back, and the fingerprint must not depend on it.
    if tokenizer is not None and any(receipt.finished for receipt in receipts):
        corpus_type = corpus_type._replace(templated=True)
    return origins, corpus_type


def _publish(draft: Folder, folder: Folder, manifest: Manifest, tasks: list[Task]) -> Manifest:
    """Link a draft's files into the folder that is named for them."""
    needed = {*(task.receipt_name for task in tasks), *(blob.name for blob in manifest.blobs())}
    if not needed <= (present := set(draft.names())):
        raise DataError(f"{draft.location}: this store was removed while it was being built. Tokenize it again.")
    for name in needed | present.intersection(sums_name(blob.hash) for blob in manifest.blobs()):
        folder.link_in(name, draft.path(name))
    manifest.write(folder)
    return manifest
