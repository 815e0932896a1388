"""The recipe: how a source's records become documents.

What a task gives depends only on the recipe and on the content of its inputs, never on which worker runs it, or when.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from agnostic_data.background import thread_pool
from agnostic_data.build.columns import Column, as_arrays
from agnostic_data.build.examples import ExampleReader
from agnostic_data.build.filters import FILTERED, TOPIC, Filters, filters_key
from agnostic_data.build.mapping import DROPPED, Mapper
from agnostic_data.build.reading import Reading
from agnostic_data.build.tasks import Input, Receipt, Task
from agnostic_data.build.workers import ahead, report
from agnostic_data.errors import DataError, Doubt, RecordError, advise, marked
from agnostic_data.hashing import digest
from agnostic_data.schemas.notices import add_notices
from agnostic_data.schemas.schema import Encoder, Examples
from agnostic_data.schemas.unused_fields import is_a_weight
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.cutting import BATCH_CHARACTERS, BATCH_EXAMPLES
from agnostic_data.sources.file_formats import format_of
from agnostic_data.sources.rereading import lines_before
from agnostic_data.sources.scanning import check_unchanged
from agnostic_data.sources.types import ReadOptions
from agnostic_data.store.manifest import VERSION
from agnostic_data.store.origins import Notice, SkippedLine
from agnostic_data.store.token_columns import WEIGHTS
from agnostic_data.store.tokenized import PLAIN, Encoded, Tokenized
from agnostic_data.store.writer import PartWriter
from agnostic_data.tokenizers.long_text import encode_long
from agnostic_data.tokenizers.special_spellings import allowing
from agnostic_data.tokenizers.tokenizer import Tokenizer

# Raise this with any fix that changes the tokens or the notices of some record, so that no cache serves the old ones.
RULES_VERSION = 5
UNKNOWN = {"unknown tokens": "text", "unknown responses": "response"}  # By the topic of the notice that counts them.
_LONG_STRETCH = 50_000  # In tokens.
_WORTH_A_THREAD = 1 << 20  # In bytes of source.

Load = Callable[[], Any]  # Gives the tokenizer, or None if there is none. It is small to send to another process.


class Recipe(msgspec.Struct, frozen=True):
    """All that decides a source's documents, besides its content and the tokenizer."""

    options: ReadOptions
    encoder: Encoder
    filters: Filters | None = None
    mapper: Mapper | None = None
    columns: tuple[Column, ...] = ()
    max_unknown: float = 1.0
    skipping: bool = False  # Whether bad records are left out. If not, the first one is an error.

    def key(self, tokenizer: Tokenizer | None) -> str:
        """A hash for the cache. It leaves out `skipping`, since a store lists the records that were skipped."""
        fingerprint = (tokenizer.fingerprint, tokenizer.definition.names) if tokenizer else None
        shaping = [self.max_unknown, self.columns, filters_key(self.filters), self.mapper and self.mapper.key]
        return digest(VERSION, RULES_VERSION, fingerprint, self.options, self.encoder, shaping)[:16]

    @property
    def reruns_map(self) -> bool:
        """Whether the `map` has no version, and so is known only by what it gives."""
        return self.mapper is not None and self.mapper.version is None

    def reading(self, trial: bool = False) -> Reading:
        return Reading(self.options, self.filters, self.mapper, trial)

    def example_reader(self, tokenizer: Tokenizer | None) -> ExampleReader:
        filters = self.filters or Filters(())
        filtered = [field for field in filters.fields if field in filters.waived or not is_a_weight(field)]
        return ExampleReader(self.encoder, tokenizer, self.columns, [*(one.name for one in self.columns), *filtered])

    def run(self, task: Task, load: Load, writer: PartWriter) -> Receipt:
        """Take a task's slices to documents, and give them to `writer`. The caller fills in the receipt's parts."""
        return _Run(self, task, load).write(writer)

    def hash_mapped(self, task: Task) -> str:
        """The `Receipt.mapped` that running the task would give. Bad records are left for that run to report."""
        reading = self.reading()
        for input in task.inputs:
            with _unchanged(input):
                for _ in reading.over(len, input.file, input.slice, input.format):
                    pass
        return reading.map.digest() if reading.map else ""


def bad_record(path: str, line: int, reason: Any) -> DataError:
    advice = (
        "" if isinstance(reason, Doubt) else f" To leave out and list such records, pass {advise(on_error='skip')}."
    )
    return DataError(f"{path}:{line}: {marked(reason)}{advice}")


def check_known(place: str, notice: Notice, num_tokens: int, max_unknown: float) -> None:
    if notice.amount > max_unknown * num_tokens:
        raise DataError(
            f"{place}: {notice.text} {notice.amount / num_tokens:.0%} of {num_tokens:,} such tokens are its "
            f"unknown token, and max_unknown is {max_unknown:g}. Use a tokenizer that was made for this language, "
            f"or pass {advise(max_unknown=1)} to accept the loss."
        )


@contextlib.contextmanager
def _unchanged(input: Input) -> Iterator[None]:
    try:
        yield
    finally:  # If the file was being written meanwhile, that is the cause of any other error.
        check_unchanged(input.file, input.version, input.slice)


class _Stretch(NamedTuple):
    """Examples in a row from one input, with the number and the line of each one's record."""

    examples: Examples
    records: np.ndarray
    lines: np.ndarray
    input: int = 0  # Its place in the task.

    @property
    def is_long(self) -> bool:
        """Whether it starts with a text that is too long to hold."""
        return bool(self.examples.sizes[0] < 0)

    def cut(self, start: int, stop: int) -> "_Stretch":
        return _Stretch(self.examples.cut(start, stop), self.records[start:stop], self.lines[start:stop], self.input)


class _Batch(NamedTuple):
    """The documents of some stretches."""

    documents: Tokenized
    records: np.ndarray
    lines: np.ndarray
    inputs: np.ndarray
    columns: dict[str, np.ndarray]
    size: int  # The sum of the examples' sizes.
    finished: bool


class _Steps:
    """The work that depends on nothing before it, so that another process can do it."""

    def __init__(self, recipe: Recipe, load: Load) -> None:
        self._recipe, self._load = recipe, load

    def __reduce__(self) -> tuple[Any, ...]:
        return _Steps, (replace(self._recipe, mapper=None), self._load)

    @functools.cached_property
    def _reader(self) -> ExampleReader:
        return self._recipe.example_reader(self._load())

    def read(self, block: Block) -> tuple[_Stretch, list[Notice], list[str]]:
        """A block's examples, its notices, and the keys that have played no part so far."""
        examples = self._reader.read(block)
        notices: dict[str, Notice] = {}
        for _, own in itertools.groupby(examples.notices, lambda found: block.numbers[found[0]]):
            of_record: dict[str, Notice] = {}  # All that a `map` gave for one record counts as one.
            add_notices(of_record, (replace(notice, line=int(block.lines[at])) for at, notice in own))
            add_notices(notices, (replace(notice, num_records=1) for notice in of_record.values()))
        stretch = _Stretch(examples, block.numbers[examples.records], block.lines[examples.records])
        return stretch, list(notices.values()), self._reader.unused_keys

    def encode(self, batch: list[_Stretch]) -> _Batch | _Stretch:
        """A long text is given back as it is, since it is encoded while it is written."""
        encoder, examples = self._recipe.encoder, [stretch.examples for stretch in batch]
        if batch[0].is_long:
            return batch[0]
        lines = np.concatenate([stretch.lines for stretch in batch])
        try:
            documents = encoder.encode(examples, self._load())
        except RecordError as error:  # It is not known which record is at fault, so none can be skipped.
            raise DataError(f"Between lines {lines[0]} and {lines[-1]}: {marked(error)}") from None
        return _Batch(
            _weighed(documents, examples),
            np.concatenate([stretch.records for stretch in batch]),
            lines,
            np.repeat([stretch.input for stretch in batch], [len(stretch.lines) for stretch in batch]),
            as_arrays(self._recipe.columns, examples),
            int(np.concatenate([some.sizes for some in examples]).sum()),
            encoder.are_finished(examples),
        )


def _weighed(documents: Tokenized, batch: list[Examples]) -> Tokenized:
    """The documents with their records' weights applied. If every weight is then 1, they have none."""
    values = dict(documents.values)
    if any(some.weights is not None for some in batch):
        weights = np.concatenate(
            [np.ones(len(some), np.float32) if some.weights is None else some.weights for some in batch]
        )
        values[WEIGHTS] = weights.repeat(np.diff(documents.tokens.offsets) + 1) * values.get(WEIGHTS, 1)
    if WEIGHTS in values and (values[WEIGHTS] == 1).all():
        del values[WEIGHTS]
    return documents._replace(values=values)


def _batches(stretches: Iterator[_Stretch]) -> Iterator[list[_Stretch]]:
    """Gather examples into batches, each of which ends with the record that fills it. A long text is a batch alone.

    Parts end only where batches do, so this rule is frozen: see sources/cutting.py.
    """
    batch: list[_Stretch] = []
    room, places = BATCH_CHARACTERS, BATCH_EXAMPLES
    for stretch in stretches:
        sizes, records, start = stretch.examples.sizes, stretch.records, 0
        if len(sizes) < places and sizes.min() >= 0 and (size := int(sizes.sum())) < room:
            batch.append(stretch)
            room, places = room - size, places - len(sizes)
            continue
        while start < len(sizes):
            ends = np.maximum(sizes[start:], 0).cumsum()
            filling = start + min(int(ends.searchsorted(room)), places - 1)
            stop = int(records.searchsorted(records[filling], "right")) if filling < len(sizes) else len(sizes)
            if has_long := sizes[start:stop].min() < 0:
                stop = start + int(sizes[start:stop].argmin())
            if stop > start:
                batch.append(stretch.cut(start, stop))
                room, places = room - int(ends[stop - start - 1]), places - (stop - start)
            if batch and (has_long or room <= 0 or places <= 0):
                yield batch
                batch, room, places = [], BATCH_CHARACTERS, BATCH_EXAMPLES
            if has_long:
                yield [stretch.cut(stop, stop + 1)]
            start = stop + bool(has_long)
    if batch:
        yield batch


def _one_ahead(encode: Callable[[list[_Stretch]], Any], batches: Iterator[list[_Stretch]]) -> Iterator[Any]:
    """Like `map`, but each batch is encoded on another thread while the next one is read."""
    under_way: collections.deque[Future[Any]] = collections.deque()
    with thread_pool(1) as pool:
        while True:
            try:
                batch = next(batches)
            except (StopIteration, DataError) as end:  # A fault in the batch before comes first.
                yield from (future.result() for future in under_way)
                if isinstance(end, DataError):
                    raise
                return
            under_way.append(pool.submit(encode, batch))
            while len(under_way) > (not batch[0].is_long):  # A long text must be read before the next record is.
                yield under_way.popleft().result()


class _Run:
    """One task: its blocks become examples, then batches, then documents. The receipt counts what is met on the way."""

    def __init__(self, recipe: Recipe, task: Task, load: Load) -> None:
        self._recipe, self._inputs, self._tokenizer = recipe, task.inputs, load()
        self._steps, self._reading = _Steps(recipe, load), recipe.reading()
        # Only chats cost enough, for each byte, to be worth sending to idle processes.
        self._spread: Any = ahead if recipe.encoder.corpus_type.templated else map
        self._unknown = self._tokenizer.unknown if recipe.encoder.needs_tokenizer else None
        self._receipt = Receipt()
        self._notices: dict[str, Notice] = {}

    def write(self, writer: PartWriter) -> Receipt:
        receipt, reading = self._receipt, self._reading
        # A file that can't be cut, such as a compressed one, may be all the work there is.
        is_uncut = any(input.slice.stop is None and input.slice.size > _WORTH_A_THREAD for input in self._inputs)
        spread = _one_ahead if is_uncut and self._spread is map else self._spread
        with contextlib.closing(self._stretches()) as stretches:
            for batch in spread(self._steps.encode, _batches(stretches)):
                if isinstance(batch, _Stretch):
                    self._write_long(batch, writer)
                    continue
                self._count_unknown(batch.documents, batch.inputs, batch.lines)
                writer.add(batch.documents, batch.records, batch.lines, columns=batch.columns)
                masks = batch.documents.masks
                receipt.conditioned |= masks is not None and bool((masks.conditions != PLAIN).any())
                receipt.finished |= bool(batch.finished)
                report(batch.size)
        receipt.notices = sorted(
            self._notices.values(), key=lambda one: (one.topic in UNKNOWN, one.file, one.topic == TOPIC, one.line)
        )
        receipt.unseen_fields, receipt.first_keys = reading.filter.unseen, reading.filter.keys
        receipt.mapped = reading.map.digest() if reading.map else ""
        return receipt

    def _stretches(self) -> Generator[_Stretch]:
        receipt, reading, first_record = self._receipt, self._reading, 0
        unused_keys: dict[str, None] = {}
        for place, input in enumerate(self._inputs):
            with _unchanged(input):
                format = input.format or format_of(input.file, self._recipe.options)
                results = reading.over(self._steps.read, input.file, input.slice, format, spread=self._spread)
                with contextlib.closing(results):
                    for line, result in results:
                        if isinstance(result, RecordError | Notice):
                            self._pass_over(place, line, result)
                            continue
                        stretch, notices, keys = result
                        unused_keys |= dict.fromkeys(keys)
                        add_notices(self._notices, (replace(notice, file=place) for notice in notices))
                        if len(stretch.lines):
                            yield stretch._replace(records=stretch.records + first_record, input=place)
            for topic, text, dropped in (("map", DROPPED, reading.unmapped), (TOPIC, FILTERED, reading.filtered)):
                if count := dropped.count:
                    add_notices(self._notices, [Notice(topic, text, "", count, count, place, dropped.first_line)])
            first_record += reading.num_records
            receipt.num_records.append(reading.num_records)
            # After a map, a document's newlines need not be the file's.
            receipt.plain_text.append(format == "text" and reading.map is None)
        receipt.unused_keys = list(unused_keys)

    def _pass_over(self, place: int, line: int, found: RecordError | Notice) -> None:
        if isinstance(found, Notice):
            self._receipt.skipped_lines.append(SkippedLine(place, line, found.text, is_record=False))
        elif self._recipe.skipping and not isinstance(found, Doubt):
            self._receipt.skipped_lines.append(SkippedLine(place, line, str(found), is_record=True))
        else:
            file, slice = self._inputs[place].file, self._inputs[place].slice
            raise bad_record(file.label, line + lines_before(file, slice), found) from found.__cause__

    def _write_long(self, stretch: _Stretch, writer: PartWriter) -> None:
        recipe, line = self._recipe, int(stretch.lines[0])

        def passages() -> Iterator[tuple[np.ndarray, str]]:
            tokenizer = allowing(self._tokenizer, recipe.encoder.allow_special)
            for ids, text in encode_long(tokenizer, stretch.examples.items[0].chunks):
                self._count_unknown(Tokenized(Encoded(ids, np.array([0, len(ids)]))), [stretch.input], [line])
                report(len(text))
                yield ids, text

        try:
            columns, weights = as_arrays(recipe.columns, [stretch.examples]), stretch.examples.weights
            writer.add_long(passages(), int(stretch.records[0]), line, columns, 1 if weights is None else weights[0])
        except RecordError as error:  # It is written as it is read, so it is too late to skip it.
            raise DataError(f"{self._inputs[stretch.input].file.label}:{line}: {marked(error)}") from None

    def _count_unknown(self, documents: Tokenized, inputs: Any, lines: Any) -> None:
        """Count the unknown tokens, and refuse a long stretch with too many without waiting for the build to end."""
        if self._unknown is None:
            return
        (ids, offsets), masks, _ = documents
        found = np.flatnonzero(ids == self._unknown)
        owners = offsets.searchsorted(found, "right") - 1
        shares = [(owners, len(ids))]
        if masks is not None:  # A long prompt must not hide that the responses are lost.
            in_responses = found - offsets[owners] >= masks.conditions[owners]
            shares.append((owners[in_responses], len(ids) - int(masks.conditions.sum())))
        for topic, (owners, num_tokens) in zip(UNKNOWN, shares, strict=False):
            total = self._receipt.num_tokens[topic] = self._receipt.num_tokens.get(topic, 0) + num_tokens
            if not len(owners):
                continue
            text = f"the tokenizer does not know some of this {UNKNOWN[topic]}."
            place = int(inputs[owners[0]]), int(lines[owners[0]])
            add_notices(
                self._notices, [Notice(topic, text, "unknown token", len(owners), len(np.unique(owners)), *place)]
            )
            notice, most = self._notices[topic], self._recipe.max_unknown
            if total >= _LONG_STRETCH and notice.amount > most * total:
                file, slice = self._inputs[notice.file].file, self._inputs[notice.file].slice
                check_known(f"{file.label}:{notice.line + lines_before(file, slice)}", notice, total, most)
