"""Find a source's store in the cache, or build whatever of it is missing."""

import contextlib

import msgspec
from msgspec.structs import replace

from agnostic_data.build import filtering as sieve
from agnostic_data.build.filters import filters_key
from agnostic_data.build.mapping import ALL_DROPPED
from agnostic_data.build.running import UNKNOWN, Job, check_known
from agnostic_data.build.source import ScannedSource, check_has_tokenizer, no_documents
from agnostic_data.build.spelling_check import check_spellings
from agnostic_data.build.tasks import Receipt, Task, cut_into_tasks
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError, warn
from agnostic_data.hashing import digest
from agnostic_data.schemas.notices import add_notices
from agnostic_data.sources.in_memory import RECORDS_FILE
from agnostic_data.sources.rereading import lines_before
from agnostic_data.storage.checked import recall
from agnostic_data.storage.folder import Blob, Folder, sums_name
from agnostic_data.storage.locks import work_lock
from agnostic_data.store.manifest import (
    MANIFEST,
    VERSION,
    Manifest,
    NewerStoreError,
    Part,
    StoredTokenizer,
    read_manifest,
    token_type,
)
from agnostic_data.store.origins import IN_MEMORY, Notice, Origins, SkippedLine, SliceOrigin
from agnostic_data.store.reader import is_altered
from agnostic_data.store.tokenized import CorpusType, Vocabulary
from agnostic_data.tokenizers.tokenizer import Tokenizer

# Raise this with any fix that changes the tokens or the notices of some record, so that no cache serves the old ones.
RULES_VERSION = 3
# A cache hit hashes a store of up to this many bytes. Larger ones are checked as they are read.
_CHECKED_AT_ONCE = 8 << 20


class Build:
    """One source's store in the cache.

    Its folder is named by two hashes. The first, the *recipe*, covers how records become tokens, and the second covers
    the records. Stores with the same recipe can share the parts that they have in common.
    """

    def __init__(self, cache: Folder, source: ScannedSource, tokenizer: Tokenizer | None) -> None:
        self._cache, self._source, self._tokenizer = cache, source, tokenizer
        fingerprint = (tokenizer.fingerprint, tokenizer.definition.names) if tokenizer else None
        shaping = [source.max_unknown, *source.columns, *filters_key(source.filters)]
        self._recipe = digest(VERSION, RULES_VERSION, fingerprint, source.options, source.encoder, *shaping)[:16]
        if source.mapper:
            self._recipe = digest(self._recipe, source.mapper.key)[:16]
        self.folder = cache.child(f"{self._recipe}-{digest(source.content())[:16]}")
        self.paths_hash = digest([file.label for file in source.files])

    def cached(self) -> Manifest | None:
        """The finished store's manifest, if all its files are sound. This takes no lock and writes nothing."""
        try:
            manifest = read_manifest(self.folder)
        except NewerStoreError:
            raise
        except DataError:
            return None
        return None if manifest is None or self._damaged_files(manifest) else manifest

    def _damaged_files(self, manifest: Manifest) -> list[Blob]:
        if self.folder.remote:  # Hashes are checked as parts are fetched.
            sizes = self.folder.sizes()
            return [blob for blob in manifest.blobs() if sizes.get(blob.name) != blob.size]
        thorough = sum(blob.size for blob in manifest.blobs()) <= _CHECKED_AT_ONCE
        return [blob for blob in manifest.blobs() if is_altered(self.folder, blob, thorough)]

    def run(self, workers: Workers, skipping: bool) -> Manifest:
        with work_lock(self.folder.location):
            if manifest := self.cached():  # Another process built it while this one waited.
                return manifest
            if self.folder.size(MANIFEST) is not None:
                warn(f"{self.folder.location}: this store is damaged, so the damaged parts are being built again.")
            num_bytes = sum(scan.whole.size for scan in self._source.scans)
            with workers.ready_for(self._source.encoder, self._tokenizer, num_bytes):
                manifest = self._build(workers, skipping)
            manifest.write(self.folder)
            self.folder.remove_unfinished()
        manifest.forget_maps()
        return manifest

    def _build(self, workers: Workers, skipping: bool) -> Manifest:
        source, tokenizer, folder = self._source, self._tokenizer, self.folder
        check_has_tokenizer(source, tokenizer)
        if tokenizer is not None:
            tokenizer.warm_up()
        self._check_first_records()
        vocabulary = tokenizer.vocabulary if tokenizer else Vocabulary()
        stored = StoredTokenizer.write(folder, tokenizer.definition) if tokenizer else None
        records = None
        if source.files[0].label == IN_MEMORY:  # Workers and `Corpus.record` read them from the store.
            records = folder.copy_in(RECORDS_FILE, source.files[0].location)
            file = replace(source.files[0], location=folder.path(RECORDS_FILE))
            source = source._replace(files=[file], scans=[replace(source.scans[0], version="")])
        job = Job(
            folder,
            source.options,
            source.encoder,
            token_type(vocabulary.size),
            skipping,
            stored,
            source.columns,
            filters=source.filters,
            mapper=source.mapper,
            max_unknown=source.max_unknown,
        )
        tasks = self._tasks_to_run(source)
        receipts = self._finished(tasks)
        missing: dict[str, Task] = {}
        for task in tasks:
            if task.key not in receipts:
                missing.setdefault(task.key, task)  # Tasks with the same content need to run only once.
        receipts.update(zip(missing, workers.run(job, tokenizer, list(missing.values())), strict=True))
        parts, origins = self._join([(task, receipts[task.key]) for task in tasks])
        for notice in origins.notices:
            if notice.topic in UNKNOWN:
                total = sum(receipts[task.key].num_tokens.get(notice.topic, 0) for task in tasks)
                check_known(f"{origins.files[notice.file].label}:{notice.line}", notice, total, source.max_unknown)
        corpus_type = self._corpus_type(list(receipts.values()))
        described = msgspec.json.encode(origins)
        return Manifest(
            fingerprint=digest([part.fingerprint for part in parts], corpus_type),
            dtype=job.dtype,
            vocabulary=vocabulary,
            corpus_type=corpus_type,
            tokenizer=stored,
            origins=folder.write(f"origins-{digest(described)[:16]}.json", described),
            records=records,
            sources=self.paths_hash,
            num_notices=len(origins.skipped_lines) + len(origins.notices),
            parts=parts,
        )

    def _check_first_records(self) -> None:
        check_spellings(self._source, self._tokenizer)

    def _tasks_to_run(self, source: ScannedSource) -> list[Task]:
        return cut_into_tasks(source)

    def _corpus_type(self, receipts: list[Receipt]) -> CorpusType:
        corpus_type = self._source.encoder.corpus_type
        if corpus_type.kind == "pair" and not any(receipt.conditioned for receipt in receipts):
            corpus_type = CorpusType("text")
        # Without a tokenizer there is no BOS or EOS to hold back, and the fingerprint must not depend on it.
        if self._tokenizer is not None and any(receipt.finished for receipt in receipts):
            corpus_type = corpus_type._replace(templated=True)
        return corpus_type

    def _siblings(self) -> list[Folder]:
        return [self._cache.child(name) for name in self._cache.names() if name.startswith(f"{self._recipe}-")]

    def _finished(self, tasks: list[Task]) -> dict[str, Receipt]:
        """The receipts of tasks that need not run: a stopped build left their parts here, or another store has them."""
        wanted, receipts = {task.receipt_name: task.key for task in tasks}, {}
        for folder in dict.fromkeys([self.folder, *self._siblings()]):
            for name in wanted.keys() & folder.names():
                with contextlib.suppress(OSError):
                    if receipt := self._adopt(folder, name):
                        receipts[wanted.pop(name)] = receipt
        return receipts

    def _adopt(self, folder: Folder, name: str) -> Receipt | None:
        """Check the parts that a receipt in `folder` lists, and link them into this store."""
        receipt: Receipt | None = recall(folder, name, Receipt)
        if receipt is None:
            return None
        blobs = [blob for part in receipt.parts for blob in part.blobs()]
        if not all(map(folder.holds, blobs)):
            return None
        if folder != self.folder:
            sums = [sums_name(blob.hash) for blob in blobs if folder.size(sums_name(blob.hash))]
            for shared in (*(blob.name for blob in blobs), *sums, name):
                self.folder.link_in(shared, folder.path(shared))
        return receipt

    def _join(self, done: list[tuple[Task, Receipt]]) -> tuple[list[Part], Origins]:
        """Put the tasks' results end to end, numbering their records and files across the whole source."""
        parts: list[Part] = []
        slices: list[SliceOrigin] = []
        skipped_lines: list[SkippedLine] = []
        notices: dict[str, Notice] = {}
        record = 0
        for task, receipt in done:
            parts += [replace(part, first_record=record) for part in receipt.parts]
            skipped_lines += [replace(line, file=task.inputs[line.file].number) for line in receipt.skipped_lines]
            add_notices(notices, (replace(notice, file=task.inputs[notice.file].number) for notice in receipt.notices))
            for input, count, plain_text in zip(task.inputs, receipt.num_records, receipt.plain_text, strict=True):
                slices.append(SliceOrigin(input.number, input.slice, record, plain_text))
                record += count
        files = [replace(file, location=file.label) for file in self._source.files]
        unused_keys = list(dict.fromkeys(key for _, receipt in done for key in receipt.unused_keys))
        options = msgspec.to_builtins(self._source.options)
        origins = Origins(files, slices, options, skipped_lines, list(notices.values()), unused_keys)
        return parts, self._check(parts, origins, [receipt for _, receipt in done])

    def _check(self, parts: list[Part], origins: Origins, receipts: list[Receipt]) -> Origins:
        """Refuse a source that gave nothing, or a filter that is surely wrong. Returns the origins to keep."""
        files, notices = origins.files, {notice.topic: notice for notice in origins.notices}
        if num_records := sum(sum(receipt.num_records) for receipt in receipts):
            unseen = set.intersection(*(set(receipt.unseen_fields) for receipt in receipts))
            sieve.check_fields_were_seen(files[0].label, sorted(unseen), receipts[0].first_keys)
        if sieve.TOPIC in notices and notices[sieve.TOPIC].num_records == num_records:
            raise no_documents(files, sieve.NONE_KEPT)
        if not any(part.num_tokens for part in parts):
            skipped = origins.skipped(lines_before)
            detail = f"All were skipped, the first at line {skipped[0].line}: {skipped[0].reason}" if skipped else ""
            for notice in origins.notices[:1]:
                why = ALL_DROPPED if "map" in notices else f"At line {notice.line}, {notice.text}"
                detail = detail or why
            raise no_documents(files, detail)
        return origins
