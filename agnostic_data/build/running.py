"""Run one task: read its records, filter and map them, encode them in batches, and write them as parts.

What a task writes depends only on the content of its inputs, never on which worker runs it, or when.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from agnostic_data.build.columns import Column, as_arrays, values_of
from agnostic_data.build.encoding_ahead import EncodedRecord, encoded_ahead, finish_encoding
from agnostic_data.build.filtering import FILTERED_OUT, Sieve
from agnostic_data.build.filters import Filters
from agnostic_data.build.mapping import DROPPED, Mapper, MapRun, Several
from agnostic_data.build.processes import Processes
from agnostic_data.build.tasks import Input, Receipt, Task
from agnostic_data.errors import DataError, Doubt, RecordError, advise, marked
from agnostic_data.schemas.notices import Notices, add_notices
from agnostic_data.schemas.schema import Encoder
from agnostic_data.schemas.unused_fields import UnusedFields
from agnostic_data.sources.cutting import BATCH_CHARACTERS, BATCH_EXAMPLES
from agnostic_data.sources.decoding import lines_before
from agnostic_data.sources.file_formats import format_of
from agnostic_data.sources.plain_text import TEXT
from agnostic_data.sources.reading import map_records
from agnostic_data.sources.scanning import check_unchanged
from agnostic_data.sources.types import LongText, ReadOptions, Records, UnreadColumns
from agnostic_data.storage.checked import seal
from agnostic_data.storage.folder import Folder
from agnostic_data.store.manifest import StoredTokenizer, TokenType
from agnostic_data.store.origins import Notice, SkippedLine
from agnostic_data.store.tokenized import PLAIN, Encoded, Tokenized
from agnostic_data.store.writer import PartWriter, writing_parts
from agnostic_data.tokenizers.loading import from_definition
from agnostic_data.tokenizers.long_text import encode_long
from agnostic_data.tokenizers.special_spellings import allowing
from agnostic_data.tokenizers.tokenizer import Tokenizer

UNKNOWN = {"unknown tokens": "text", "unknown responses": "response"}  # By the topic of the notice that counts them.
_LONG_STRETCH = 50_000  # In tokens.

Place = tuple[int, Input, int]  # An input's number in its task, the input, and a line.


class Job(msgspec.Struct, frozen=True):
    """What the tasks of one build share. It is small, since a worker loads the tokenizer from the folder."""

    folder: Folder
    options: ReadOptions
    encoder: Encoder
    dtype: TokenType
    skipping: bool
    tokenizer: StoredTokenizer | None
    columns: tuple[Column, ...] = ()
    filters: Filters | None = None
    mapper: Mapper | None = None
    max_unknown: float = 1.0


def bad_record(path: str, line: int, reason: Any) -> DataError:
    advice = (
        "" if isinstance(reason, Doubt) else f" To leave out and list such records, pass {advise(on_error='skip')}."
    )
    return DataError(f"{path}:{line}: {marked(reason)}{advice}")


def named_fields(columns: Sequence[Column], filters: Filters | None) -> list[str]:
    """The fields that the user has named outside the schema."""
    return [*(column.name for column in columns), *(filters.fields if filters else ())]


def check_known(place: str, notice: Notice, num_tokens: int, max_unknown: float) -> None:
    if notice.amount > max_unknown * num_tokens:
        raise DataError(
            f"{place}: {notice.text} {notice.amount / num_tokens:.0%} of {num_tokens:,} such tokens are its "
            f"unknown token, and max_unknown is {max_unknown:g}. Use a tokenizer that was made for this language, "
            f"or pass {advise(max_unknown=1)} to accept the loss."
        )


def run_task(
    job: Job,
    tokenizer: Tokenizer | None,
    task: Task,
    report: Callable[[int], None] | None = None,
    processes: Processes | None = None,
) -> Receipt:
    """Write a task's parts and its receipt.

    Args:
        job: What all the tasks of the build have in common.
        tokenizer: The tokenizer, or None to load it from the store's folder, if the job has one.
        task: What to read.
        report: Called often, with the number of characters encoded since the last call. It raises to stop the task.
        processes: Worker processes to encode records on. By default this thread encodes them all.
    """
    if tokenizer is None and job.tokenizer is not None:
        tokenizer = _stored_tokenizer(job.folder, msgspec.json.encode(job.tokenizer))
    with writing_parts(job.folder, task.key, job.dtype) as writer:
        worker = _TaskWorker(job, tokenizer, writer, report or (lambda _: None), processes)
        for place, input in enumerate(task.inputs):
            try:
                worker.read(place, input)
            finally:  # If the file was being written meanwhile, that is the cause of any other error.
                check_unchanged(input.file, input.version, input.slice)
        worker.finish()
    worker.receipt.parts = writer.parts
    job.folder.write(task.receipt_name, seal(worker.receipt))
    return worker.receipt


def hash_mapped(filters: Filters | None, mapper: Mapper, options: ReadOptions, task: Task) -> str:
    """The `Receipt.mapped` that running the task would give. Bad records are left for that run to report."""
    sieve, run = Sieve(filters, options), MapRun(mapper, options)

    def shaped(format: str, records: Records) -> Records:
        return run.over(sieve.sift(records, format))

    for input in task.inputs:
        try:
            format = input.format or format_of(input.file, options)
            ahead = functools.partial(shaped, format)
            for _ in map_records(id, input.file, input.slice, options, format=format, on_bad=lambda *_: 0, ahead=ahead):
                pass
        finally:
            check_unchanged(input.file, input.version, input.slice)
    return run.digest()


@functools.lru_cache(1)
def _stored_tokenizer(folder: Folder, described: bytes) -> Tokenizer:
    """A worker process loads the tokenizer once, however many tasks it runs."""
    return from_definition(msgspec.json.decode(described, type=StoredTokenizer).read(folder))


class _TaskWorker:
    """Gathers a task's examples into batches, and encodes and writes each batch."""

    def __init__(
        self, job: Job, tokenizer: Any, writer: PartWriter, report: Callable[[int], None], processes: Processes | None
    ) -> None:
        self._job, self._tokenizer, self._writer, self._report = job, tokenizer, writer, report
        self._processes = processes
        self._map = MapRun(job.mapper, job.options) if job.mapper else None
        self.receipt = Receipt()
        self._notices = Notices()
        self._sieve = Sieve(job.filters, job.options)
        self._unused = UnusedFields(job.encoder, self._notices, named_fields(job.columns, job.filters))
        # The columns' values for each example that was read and is yet to be added.
        self._waiting_values: collections.deque[list[Any]] = collections.deque()
        self._notice_totals: dict[str, Notice] = {}
        self._next_record = 0
        self._unknown = tokenizer.unknown if job.encoder.needs_tokenizer else None
        self._first_unknown: dict[str, Place] = {}
        self._start_batch()

    def _ahead(self, format: str, records: Records) -> Records:
        """Pass what the reader yields through the filters, the user's `map` and the worker processes."""
        records = self._sieve.sift(records, format)
        if self._map is not None:
            records = self._map.over(self._stoppable(records))
        return records if self._processes is None else encoded_ahead(self._processes, records)

    def _stoppable(self, records: Records) -> Records:
        """Look for a request to stop before each record, since a slow `map` could take minutes over a batch."""
        for record in records:
            self._report(0)
            yield record

    def _start_batch(self) -> None:
        self._examples: list[Any] = []
        self._records: list[int] = []  # The number of each example's record.
        self._lines: list[int] = []
        self._inputs: list[tuple[int, Input]] = []
        self._values: list[list[Any]] = []  # Each example's values, if there are columns.
        self._size = 0

    def read(self, place: int, input: Input) -> None:
        """Take in every record of the task's input number `place`."""
        job, tokenizer, skipped_lines = self._job, self._tokenizer, self.receipt.skipped_lines
        notices, unused = self._notices, self._unused
        format = input.format or format_of(input.file, job.options)
        unused.set_unread([])
        self._input, has_sides = (place, input), job.encoder.corpus_type.kind != "text"

        def on_bad(line: int, error: RecordError) -> Sequence[Any]:
            if isinstance(error, Doubt) or not job.skipping:
                line += lines_before(input.file, input.slice)
                raise bad_record(input.file.label, line, error) from error.__cause__
            skipped_lines.append(SkippedLine(place, line, str(error), is_record=True))
            notices.pending.clear()
            self._waiting_values.clear()
            self._report(0)  # So that a file of nothing but bad records can still be stopped.
            return ()

        def on_notice(line: int, notice: Notice | UnreadColumns) -> None:
            if isinstance(notice, UnreadColumns):
                unused.set_unread(notice.names)
            else:
                skipped_lines.append(SkippedLine(place, line, notice.text, is_record=False))

        def examples_of(record: Any) -> Sequence[Any]:
            examples: Sequence[Any]
            if record is FILTERED_OUT:
                if not self._next_record % BATCH_EXAMPLES:
                    self._report(0)  # So that a long run of these can still be stopped.
                return ()
            if isinstance(record, Several):
                if not record.records:
                    notices.tell("map", DROPPED)
                    self._report(0)  # So that a long run of these can still be stopped.
                return [example for one in record.records for example in examples_of(one)]
            ahead = record if isinstance(record, EncodedRecord) else None
            record = ahead.record if ahead else record
            if not unused.keeps(record):
                return ()
            if has_sides and job.encoder.lacks_response(record):
                notices.tell("empty response", "its response is empty, so this record is left out.")
                return ()
            if ahead:
                notices.pending.update(ahead.notices)
                examples = ahead.examples
            else:
                examples = job.encoder.read(record, tokenizer, notices)
            if job.columns:
                self._waiting_values += [values_of(job.columns, record, format)] * len(examples)
            return examples

        first_record = self._next_record
        results = map_records(
            examples_of,
            input.file,
            input.slice,
            job.options,
            format=format,
            on_bad=on_bad,
            on_notice=on_notice,
            ahead=functools.partial(self._ahead, format),
        )
        with contextlib.closing(results):
            for line, examples in results:
                try:
                    self._add(examples, line)
                except RecordError as error:  # A long text is written as it is read, so it is too late to skip it.
                    raise DataError(f"{input.file.label}:{line}: {marked(error)}") from None
                if notices.pending:
                    add_notices(self._notice_totals, notices.take(place, line))
        add_notices(self._notice_totals, self._sieve.take_notices(place))
        self.receipt.unseen_fields, self.receipt.first_keys = self._sieve.unseen, self._sieve.keys
        self.receipt.unused_keys = list(unused.names)
        self.receipt.num_records.append(self._next_record - first_record)
        # After a map, a document's newlines need not be the file's.
        self.receipt.plain_text.append(format == TEXT.name and self._map is None)
        self.receipt.mapped = self._map.digest() if self._map else ""

    def finish(self) -> None:
        self.flush()
        self.receipt.notices = list(self._notice_totals.values())

    def _add(self, examples: Sequence[Any], line: int) -> None:
        """Take in one record's examples. A record that was skipped has none, and still gets its number."""
        for example in examples:
            if isinstance(example, LongText):
                self.flush()
                columns = as_arrays(self._job.columns, [self._waiting_values.popleft()] if self._job.columns else [])
                self._writer.add_long(
                    self._encode_long(example, (*self._input, line)), self._next_record, line, columns
                )
                continue
            if self._waiting_values:
                self._values.append(self._waiting_values.popleft())
            self._examples.append(example)
            self._records.append(self._next_record)
            self._lines.append(line)
            self._inputs.append(self._input)
            self._size += len(example)
        self._next_record += 1
        if self._size >= BATCH_CHARACTERS or len(self._examples) >= BATCH_EXAMPLES:
            self.flush()

    def _encode_long(self, document: LongText, place: Place) -> Iterator[tuple[np.ndarray, str]]:
        for ids, text in encode_long(allowing(self._tokenizer, self._job.encoder.allow_special), document.chunks):
            self._count_unknown(Tokenized(Encoded(ids, np.array([0, len(ids)]))), lambda _: place)
            self._report(len(text))
            yield ids, text

    def _count_unknown(self, documents: Tokenized, place_of: Callable[[int], Place]) -> None:
        """Count the unknown tokens, and refuse a long stretch with too many without waiting for the build to end."""
        if self._unknown is None:
            return
        (ids, offsets), masks = documents
        found = np.flatnonzero(ids == self._unknown)
        owners = offsets.searchsorted(found, "right") - 1
        shares = [(owners, len(ids))]
        if masks is not None:  # A long prompt must not hide that the responses are lost.
            in_responses = found - offsets[owners] >= masks.conditions[owners]
            shares.append((owners[in_responses], len(ids) - int(masks.conditions.sum())))
        for topic, (owners, num_tokens) in zip(UNKNOWN, shares, strict=False):
            total = self.receipt.num_tokens[topic] = self.receipt.num_tokens.get(topic, 0) + num_tokens
            if not len(owners):
                continue
            file, input, line = self._first_unknown.setdefault(topic, place_of(int(owners[0])))
            text = f"the tokenizer does not know some of this {UNKNOWN[topic]}."
            add_notices(
                self._notice_totals, [Notice(topic, text, "unknown token", len(owners), len(set(owners)), file, line)]
            )
            notice, most = self._notice_totals[topic], self._job.max_unknown
            if total >= _LONG_STRETCH and notice.amount > most * total:
                check_known(f"{input.file.label}:{line + lines_before(input.file, input.slice)}", notice, total, most)

    def flush(self) -> None:
        if not self._examples:
            return
        try:
            documents = finish_encoding(
                self._examples, lambda examples: self._job.encoder.encode(examples, self._tokenizer)
            )
        except RecordError as error:  # It is not known which record is at fault, so none can be skipped.
            raise DataError(f"Between lines {self._lines[0]} and {self._lines[-1]}: {marked(error)}") from None
        self._count_unknown(documents, lambda example: (*self._inputs[example], self._lines[example]))
        self._writer.add(documents, self._records, self._lines, columns=as_arrays(self._job.columns, self._values))
        if documents.masks is not None and (documents.masks.conditions != PLAIN).any():
            self.receipt.conditioned = True
        self.receipt.finished |= self._job.encoder.are_finished(self._examples)
        self._report(self._size)
        self._start_batch()
