"""Build one era's store, with the same tasks as any other store."""

import functools
import threading
from concurrent.futures import CancelledError

from msgspec.structs import replace

from agnostic_data.build.build import Build
from agnostic_data.build.running import hash_mapped
from agnostic_data.build.source import ScannedSource
from agnostic_data.build.tasks import Input, Receipt, Task
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.schemas.notices import Notice
from agnostic_data.sources.cutting import group_into_tasks
from agnostic_data.storage.checked import recall
from agnostic_data.storage.folder import Folder
from agnostic_data.store.manifest import Part
from agnostic_data.store.origins import Origins
from agnostic_data.store.tokenized import CorpusType
from agnostic_data.streaming.slices import STRAY, Share, locate
from agnostic_data.tokenizers.tokenizer import Tokenizer

_STRAY_FILE = "this file is not data, so it is skipped. To read it, pass a list of all the files as the source."


class EraBuild(Build):
    """The store of some shares of files. Its origins list a file once for each share, in the order of the shares.

    Args:
        folder: Where the store is.
        source: How to read and encode records. Its own files are not used.
        shares: What to read.
        corpus_type: That of the whole stream.
        key: A hash of all that the tokens depend on, besides the files' content. The manifest keeps it as `sources`.
    """

    def __init__(
        self,
        folder: Folder,
        source: ScannedSource,
        tokenizer: Tokenizer | None,
        workers: Workers,
        *,
        shares: list[Share],
        corpus_type: CorpusType,
        key: str,
    ) -> None:
        self.folder, self.paths_hash = folder, key
        self._source = source._replace(files=[share.listed.file for share in shares], scans=[])
        self._tokenizer, self._workers, self._shares, self._stream_type = tokenizer, workers, shares, corpus_type
        self._strays: list[int] = []

    def write(self, skipping: bool, stop: threading.Event) -> None:
        """Build the store. If `stop` is set meanwhile, raise `CancelledError` and keep the tasks that are finished."""
        self._workers = self._workers.stopped_by(stop)
        num_bytes = sum(task.size for task in self._cut)
        with self._workers.ready_for(self._source.encoder, self._tokenizer, num_bytes):
            manifest = self._build(self._workers, skipping)
        if stop.is_set():
            raise CancelledError
        manifest.write(self.folder)
        self.folder.remove_unfinished()

    def is_current(self, origins: Origins | None) -> bool:
        """Whether a store with these origins holds what the files, and any `map` without a version, give now."""
        slices = [input.slice for task in self._cut for input in task.inputs]
        if origins is None or [origin.slice for origin in origins.slices] != slices:
            return False
        if self._source.mapper is None or self._source.mapper.version is not None:
            return True
        return all(self._workers.map(functools.partial(_is_current, self.folder, self._source), self._cut))

    @functools.cached_property
    def _cut(self) -> list[Task]:
        located = self._workers.map(functools.partial(locate, self._source.options), self._shares)
        self._strays = [number for number, (_, format, _) in enumerate(located) if format == STRAY]
        inputs = [
            Input(number, self._source.files[number], version, slice, format)
            for number, (slice, format, version) in enumerate(located)
            if slice is not None
        ]
        slices = [input.slice for input in inputs]
        groups = group_into_tasks(slices, sum(slice.size for slice in slices))
        return [Task(digest(self.paths_hash, slices[at.start : at.stop]), inputs[at.start : at.stop]) for at in groups]

    def _check_first_records(self) -> None:
        """`stream` has done so."""

    def _tasks_to_run(self, source: ScannedSource) -> list[Task]:
        return self._cut

    def _finished(self, tasks: list[Task]) -> dict[str, Receipt]:
        if self._source.mapper is not None and self._source.mapper.version is None:
            current = self._workers.map(functools.partial(_is_current, self.folder, self._source), tasks)
            tasks = [task for task, is_current in zip(tasks, current, strict=True) if is_current]
        return super()._finished(tasks)

    def _siblings(self) -> list[Folder]:
        return []

    def _corpus_type(self, receipts: list[Receipt]) -> CorpusType:
        if self._stream_type.kind == "text" and any(receipt.conditioned for receipt in receipts):
            raise DataError(
                f"{self._source.files[0].label}: this era has records with a condition or a loss mask, but the "
                "stream's first record has none, so it was taken for plain text. Put such a record first, or use "
                "ad.tokenize."
            )
        if self._tokenizer and not self._stream_type.templated and any(receipt.finished for receipt in receipts):
            raise DataError(
                f"{self._source.files[0].label}: this era has records that are packed or masked, and so hold their "
                "special tokens, but the stream's first record is not. Put such a record first, or use ad.tokenize."
            )
        return self._stream_type

    def _check(self, parts: list[Part], origins: Origins, receipts: list[Receipt]) -> Origins:
        """Give notices where a whole source would get errors, since one era may well be empty or lack a field."""
        notices = [Notice(STRAY, _STRAY_FILE, file=number) for number in self._strays[:1]]
        if any(any(receipt.num_records) for receipt in receipts):
            for field in sorted(set.intersection(*(set(receipt.unseen_fields) for receipt in receipts))):
                text = f"no record of this era has the field {field!r}. Check its name in the filters."
                notices.append(Notice(f"unseen {field}", text))
        return replace(origins, notices=[*origins.notices, *notices])


def _is_current(folder: Folder, source: ScannedSource, task: Task) -> bool:
    """Whether a task is finished, with what the user's `map` gives now."""
    assert source.mapper is not None
    receipt = recall(folder, task.receipt_name, Receipt)
    return receipt is not None and receipt.mapped == hash_mapped(source.filters, source.mapper, source.options, task)
