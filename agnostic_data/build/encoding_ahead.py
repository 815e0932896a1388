"""Share a task's records among processes, which encode them ahead of the task.

The task still takes the records one by one, in order, and writes the parts itself. A record that could not be encoded
ahead reaches it as it was read. So the parts, the errors and the notices are those that one process would give.
"""

import collections
import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec
import numpy as np

from agnostic_data.build.filtering import FILTERED_OUT
from agnostic_data.build.mapping import Several
from agnostic_data.build.processes import Processes, worker_processes
from agnostic_data.errors import DataError, RecordError
from agnostic_data.ragged import offsets_of
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.schema import Encoder
from agnostic_data.sources.types import NOT_RECORDS, Records
from agnostic_data.store.origins import Notice
from agnostic_data.store.tokenized import Definition, Encoded, LossMasks, Tokenized
from agnostic_data.tokenizers.loading import from_definition
from agnostic_data.tokenizers.tokenizer import Tokenizer

# A *bundle* is the records that one call encodes. It ends when it reaches either size.
_BUNDLE_BYTES = 1 << 18
_BUNDLE_RECORDS = 1 << 11


class EncodedExample(msgspec.Struct, gc=False):
    """Stands in for an example that was encoded ahead."""

    size: int  # The example's own, since that decides where parts end.
    documents: Tokenized  # Those of its whole bundle.
    number: int  # Its place among them.

    def __len__(self) -> int:
        return self.size


class EncodedRecord(msgspec.Struct, gc=False):
    """A record, with what reading and encoding it gave."""

    record: Any
    examples: list[EncodedExample]
    notices: dict[str, Notice]


class _EncodedBundle(NamedTuple):
    outcomes: dict[int, tuple[list[int], dict[str, Notice]]]  # By a record's place: its examples' sizes, its notices.
    documents: Tokenized


def encoding_processes(
    count: int, encoder: Encoder, tokenizer: Tokenizer
) -> contextlib.AbstractContextManager[Processes]:
    """Processes for `encoded_ahead`, to use in a `with`."""
    here = functools.partial(_encode_bundle, encoder, tokenizer)
    return worker_processes(count, here, functools.partial(_load_in_worker, encoder, tokenizer.definition))


def _load_in_worker(encoder: Encoder, definition: Definition) -> Callable[[Any], Any]:
    tokenizer = from_definition(definition)
    with contextlib.suppress(DataError):  # The parent loads the same tokenizer, and reports what is wrong with it.
        tokenizer.warm_up()
    return functools.partial(_encode_bundle, encoder, tokenizer)


def _encode_bundle(encoder: Encoder, tokenizer: Tokenizer, pickled: dict[int, bytes]) -> _EncodedBundle | None:
    """Errors are left for the task to meet, since it knows their lines and whether to skip them."""
    outcomes = {}
    examples: list[Any] = []
    with contextlib.suppress(DataError):
        for place, record in pickled.items():
            notices = Notices()
            try:
                own = encoder.read(pickle.loads(record), tokenizer, notices)
            except RecordError:
                continue
            outcomes[place] = [len(example) for example in own], notices.pending
            examples += own
        if examples:
            return _EncodedBundle(outcomes, encoder.encode(examples, tokenizer))
    return None


def encoded_ahead(processes: Processes, records: Records) -> Records:
    """What a reader yields, in its order, with an `EncodedRecord` in place of each record that could be encoded."""
    under_way: collections.deque[tuple[list[tuple[int, Any]], Future[Any]]] = collections.deque()
    failure = None
    try:
        for bundle, pickled in _bundles(records):
            under_way.append((bundle, processes.submit(pickled)))
            while under_way and (under_way[0][1].done() or len(under_way) > processes.capacity):
                yield from _with_results(*under_way.popleft())
    except DataError as error:  # The file is damaged here, but a bad record before this place comes first.
        failure = error
    while under_way:
        yield from _with_results(*under_way.popleft())
    if failure is not None:
        raise failure


def _bundles(records: Records) -> Iterator[tuple[list[tuple[int, Any]], dict[int, bytes]]]:
    """Stretches of what a reader yields, each with its records pickled, by their places in it."""
    bundle: list[tuple[int, Any]] = []
    pickled: dict[int, bytes] = {}
    size = 0
    try:
        for line, record in records:
            if record is not FILTERED_OUT and not isinstance(record, (*NOT_RECORDS, RecordError, Several)):
                with contextlib.suppress(RecursionError):  # JSON can be nested more deeply than a pickle.
                    pickled[len(bundle)] = data = pickle.dumps(record)
                    size += len(data)
            bundle.append((line, record))
            if size >= _BUNDLE_BYTES or len(bundle) >= _BUNDLE_RECORDS:
                yield bundle, pickled
                bundle, pickled, size = [], {}, 0
    except DataError:
        yield bundle, pickled
        raise
    yield bundle, pickled


def _with_results(bundle: list[tuple[int, Any]], future: Future[_EncodedBundle | None]) -> Iterator[tuple[int, Any]]:
    encoded, numbers = future.result(), itertools.count()
    for place, (line, record) in enumerate(bundle):
        if encoded is None or place not in encoded.outcomes:
            yield line, record
            continue
        sizes, notices = encoded.outcomes[place]
        examples = [EncodedExample(size, encoded.documents, next(numbers)) for size in sizes]
        yield line, EncodedRecord(record, examples, notices)


def finish_encoding(examples: list[Any], encode: Callable[[list[Any]], Tokenized]) -> Tokenized:
    """The documents of a batch of examples. Those that were not encoded ahead go to `encode`."""

    def bundle_of(example: Any) -> int | None:
        return id(example.documents) if isinstance(example, EncodedExample) else None

    stretches = []
    for bundle, group in itertools.groupby(examples, bundle_of):
        run = list(group)
        stretches.append(encode(run) if bundle is None else _cut(run[0].documents, run[0].number, run[-1].number + 1))
    return _joined(stretches)


def _cut(documents: Tokenized, start: int, stop: int) -> Tokenized:
    (ids, offsets), masks = documents
    tokens = Encoded(ids[offsets[start] : offsets[stop]], offsets[start : stop + 1] - offsets[start])
    if masks is None:
        return Tokenized(tokens)
    first_span, last_span = offsets_of(masks.span_counts)[[start, stop]]
    spans = masks.spans[first_span:last_span]
    return Tokenized(tokens, LossMasks(masks.conditions[start:stop], masks.span_counts[start:stop], spans))


def _joined(stretches: list[Tokenized]) -> Tokenized:
    if len(stretches) == 1:
        return stretches[0]
    ids = np.concatenate([stretch.tokens.ids for stretch in stretches])
    lengths = np.concatenate([np.diff(stretch.tokens.offsets) for stretch in stretches])
    masks = [stretch.masks for stretch in stretches if stretch.masks is not None]
    joined_masks = LossMasks(*map(np.concatenate, zip(*masks, strict=True))) if masks else None
    return Tokenized(Encoded(ids, offsets_of(lengths)), joined_masks)
