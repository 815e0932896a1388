"""The first look at a source: which of its files hold data, a hash of their content, and what their records mean."""

import contextlib
import functools
import itertools
import json
import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from agnostic_data.background import thread_pool
from agnostic_data.build.columns import Column, past_nulls, settle_columns
from agnostic_data.build.filters import NONE_KEPT, check_fields_were_seen, filters_key
from agnostic_data.build.mapping import ALL_DROPPED, pack, unpack
from agnostic_data.build.reading import Reading
from agnostic_data.build.recipe import Recipe
from agnostic_data.build.request import Request
from agnostic_data.build.tasks import Input, Task
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError, Doubt, RecordError, advise, counted, marked
from agnostic_data.hashing import digest
from agnostic_data.schemas.detection import check_needs_no_template, detect, make_encoder, read_options_for
from agnostic_data.schemas.schema import Encoder, Schema, needs_a_record
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.cutting import can_split, group_into_tasks
from agnostic_data.sources.file_formats import WHOLE_FILE, format_of, is_stray, may_be_stray
from agnostic_data.sources.scanning import Scan, Scanner, scan_start
from agnostic_data.sources.types import LongText, ReadOptions
from agnostic_data.storage.checked import recall, seal
from agnostic_data.storage.folder import Folder
from agnostic_data.store.origins import IN_MEMORY, Notice, Slice, SourceFile
from agnostic_data.tokenizers.byte_tokenizer import ByteTokenizer
from agnostic_data.tokenizers.special_spellings import SpellingSearch, spellable
from agnostic_data.tokenizers.tokenizer import SPLITS_SPECIAL, Tokenizer

T = TypeVar("T")

_RECORDS_TO_TRY = 100
_SAMPLED_FILES = 8
_SAMPLED_RECORDS = 2000
_KEPT_CHARACTERS = 12  # Of each string in an outline. It is enough for the name of a role.
_QUICK_SCAN_SECONDS = 0.03
_SCAN_BYTES = 4 << 20  # Scanning a group of files takes about as long as tokenizing this much.
_SEARCHED_RECORDS = 1000
_MOST_SPELLING = 0.01  # The largest share of those records that can spell a special token by chance.
_ENOUGH_CHARACTERS = 1 << 22  # If this much text spells none, large records are read no further.


class Source(NamedTuple):
    """A source that is ready to be read: its files, their recipe, and a scan of each, unless it is a stream's."""

    files: list[SourceFile]
    recipe: Recipe
    scans: Sequence[Scan] = ()
    cut_options: ReadOptions | None = None  # If set, these decide which files are cut, in place of the recipe's.

    @property
    def paths_hash(self) -> str:
        return digest([file.label for file in self.files])

    def content(self) -> list[Any]:
        """All that decides which records are read. A file's name counts only as a hint at its format."""
        recipe, cut_options = self.recipe, [self.cut_options] if self.cut_options else []
        hashes = _hashes(self.files, self.scans)
        return [hashes, recipe.options, recipe.encoder, *cut_options, *filters_key(recipe.filters)]

    def read_from(self, location: str) -> "Source":
        """A source of one file, read from a copy of it."""
        return self._replace(
            files=[replace(self.files[0], location=location)], scans=[replace(self.scans[0], version="")]
        )

    def tasks(self) -> list[Task]:
        """The tasks, in reading order. Where they end is frozen: see sources/cutting.py."""
        options, inputs = self.recipe.options, []
        for number, (file, scan) in enumerate(zip(self.files, self.scans, strict=True)):
            if scan.slices and can_split(format := format_of(file, options), self.cut_options or options):
                inputs += [Input(number, file, scan.version, slice, format) for slice in scan.slices]
            else:
                inputs.append(Input(number, file, scan.version, scan.whole))
        groups = group_into_tasks([input.slice for input in inputs], sum(scan.whole.size for scan in self.scans))
        members = (inputs[group.start : group.stop] for group in groups)
        return [Task(digest([(one.slice, one.file.suffix, one.format) for one in own]), own) for own in members]

    def sample(self, step: Callable[[Block], T]) -> Iterator[T]:
        """What `step` gives for the first good records of a few files from all over the source."""
        files = [self.files[0], *(file for file in self.files[1:] if not may_be_stray(file))]
        files = files[:: math.ceil(len(files) / _SAMPLED_FILES)]
        start = replace(WHOLE_FILE, take=_SAMPLED_RECORDS // len(files))
        with contextlib.closing(_trial(self.recipe.reading(trial=True), step, files, start)) as results:
            yield from (result for _, result in results if not isinstance(result, RecordError))


def scan_source(
    files: list[SourceFile],
    request: Request,
    tokenizer: Tokenizer | None,
    scanner: Scanner,
    workers: Workers,
    cache: Folder,
) -> Source:
    """Hash the files, leave out those that are not data, and call `settle_source` on the rest."""
    request = request._replace(user_options=replace(request.user_options, shapes=files[0].shapes))
    if request.limit is not None:
        scanned = list(_scan_up_to(files, request.options, request.limit))
    else:
        spread = map if files[0].label == IN_MEMORY else functools.partial(_scan_and_warm_up, workers, tokenizer)
        scanned = list(zip(files, scanner.scan(files, spread), strict=True))
    # A binary file, such as an image, may merely lie in the same folder as the data.
    if not (kept := [(file, scan) for file, scan in scanned if not (scan.binary and may_be_stray(file))]):
        raise no_documents(files)
    return settle_source([file for file, _ in kept], request, tokenizer, [scan for _, scan in kept], cache)


def _scan_and_warm_up(
    workers: Workers, tokenizer: Tokenizer | None, scan: Callable[[Any], T], work: list[Any]
) -> list[T]:
    """Files that take a while to hash are new, and so will need the tokenizer. It loads meanwhile."""
    if not work:
        return []
    done = threading.Event()

    def warm_up(tokenizer: Tokenizer) -> None:
        if not done.wait(_QUICK_SCAN_SECONDS):
            tokenizer.warm_up()

    with thread_pool(1) as pool:
        if tokenizer is not None and workers.works_here:  # If it fails, it fails again where it is needed.
            pool.submit(warm_up, tokenizer)
        try:
            return workers.run(scan, work, sizes=[_SCAN_BYTES] * len(work))
        finally:
            done.set()


def _scan_up_to(files: list[SourceFile], options: ReadOptions, limit: int) -> Iterator[tuple[SourceFile, Scan]]:
    """Scan only the files that hold the first `limit` records."""
    for file in itertools.filterfalse(is_stray, files):
        scan = scan_start(file, options, limit)
        if scan.whole.take:
            yield file, scan
            limit -= scan.whole.take
        if not limit:
            return


def _hashes(files: list[SourceFile], scans: Sequence[Scan]) -> list[tuple[Slice, str]]:
    return [(scan.whole, file.suffix) for file, scan in zip(files, scans, strict=True)]


def settle_source(
    files: list[SourceFile],
    request: Request,
    tokenizer: Tokenizer | None,
    scans: Sequence[Scan] = (),
    cache: Folder | None = None,
) -> Source:
    """Work out the schema and the columns' types from the first record that the filters and the `map` let through.

    If the `map` has a version, `cache` remembers what it gave for these `scans`, so that it need not be called again.
    A stream has neither a cache for this nor scans.
    """
    schema, user_options, _, filters, names, mapper, skipping, max_unknown, token_columns = request
    options = request.options

    def settle(record: Any) -> tuple[Schema, Encoder]:
        chosen = schema or detect(record)
        encoder = make_encoder(chosen, record, tokenizer)
        if schema is None:
            check_needs_no_template(encoder, tokenizer)
        return chosen, encoder.keeping(token_columns, record) if token_columns else encoder

    def settle_all(first: Block) -> tuple[Encoder, tuple[Column, ...]]:
        return settle(first.record(0))[1], settle_columns(names, first)

    def of_first(step: Callable[[Block], T]) -> T:
        return first_result(step, files, Reading(options, filters, mapper, trial=True), skipping)

    if mapper is None:
        found = of_first(lambda first: settle(first.record(0))) if needs_a_record(schema) else settle(None)
        settled, encoder = found
        # A detected schema reads with the options of the same one spelled out, so that the two share a cache entry.
        options = read_options_for(settled, user_options)
        columns = of_first(functools.partial(settle_columns, names)) if names else ()
    else:
        if not (names or needs_a_record(schema)):
            encoder, columns = settle(None)[1], ()
        elif mapper.version is None or cache is None:
            encoder, columns = of_first(settle_all)
        else:
            key = digest(mapper.key, _hashes(files, scans), options, schema, names, skipping, *filters_key(filters))
            encoder, columns = _settled_once(cache.child("scans"), f"{key}.json", settle_all, of_first)
        encoder = mapper.check(tokenizer, encoder)
    source = Source(files, Recipe(options, encoder, filters, mapper, (), max_unknown, skipping), scans)
    return source._replace(recipe=replace(source.recipe, columns=past_nulls(columns, source.sample)))


class _Outline(msgspec.Struct):
    """The first record that a `map` gave, with its strings cut short."""

    format: str
    record: bytes

    def block(self) -> Block:
        block = Block([unpack(self.record)], np.ones(1, np.int64))
        block.format = self.format
        return block


def _settled_once(
    folder: Folder, name: str, settle: Callable[[Block], T], of_first: Callable[[Callable[[Block], T]], T]
) -> T:
    """``of_first(settle)``. The record's outline is kept in a file, so that a cache hit need not run the `map`."""
    if outline := recall(folder, name, _Outline):
        with contextlib.suppress(RecordError):
            return settle(outline.block())

    def settle_and_remember(first: Block) -> T:
        settled, outline = settle(first), _Outline(first.format, pack(first.record(0)))
        with contextlib.suppress(DataError):
            if settle((short := _Outline(first.format, pack(_shortened(first.record(0))))).block()) == settled:
                outline = short
        with contextlib.suppress(DataError, OSError):  # The cache may be read-only.
            folder.write(name, seal(outline))
        return settled

    return of_first(settle_and_remember)


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    return value[:_KEPT_CHARACTERS] if isinstance(value, str) else value


def _trial(
    reading: Reading,
    step: Callable[[Block], T],
    files: list[SourceFile],
    slice: Slice = WHOLE_FILE,
    singly: bool = False,
) -> Generator[tuple[str, T | RecordError]]:
    """What `reading` gives for this slice of each file, with its file and line."""
    for file in files:
        with contextlib.closing(reading.over(step, file, slice, singly=singly)) as results:
            yield from ((f"{file.label}:{line}", result) for line, result in results if not isinstance(result, Notice))


def first_result(step: Callable[[Block], T], files: list[SourceFile], reading: Reading, skipping: bool) -> T:
    """What `step` gives for a block of the source's first record, after the filters and the `map`.

    When `skipping`, a record for which it raises `RecordError` is passed over, and the next one is tried.
    """
    faults: list[DataError] = []
    with contextlib.closing(_trial(reading, step, files, singly=True)) as results:
        for place, result in results:
            if not isinstance(result, RecordError):
                return result
            faults.append(DataError(f"{place}: {marked(result)}"))
            faults[-1].__cause__ = result.__cause__
            if isinstance(result, Doubt):
                raise faults[-1]
            if not skipping or len(faults) == _RECORDS_TO_TRY:
                break
    if faults:
        raise faults[0]
    if not reading.has_filtered:
        raise no_documents(files, ALL_DROPPED if reading.map else "")
    check_fields_were_seen(files[0].label, reading.filter.unseen, reading.filter.keys)
    raise no_documents(files, f"Loosen the filters. {ALL_DROPPED}" if reading.map else NONE_KEPT)


def no_documents(files: list[SourceFile], detail: str = "") -> DataError:
    others = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
    return DataError(
        f"{files[0].label}{others}: the corpus is empty, as no record has any tokens. "
        f"{detail or 'Check that this is the right source, and that the schema names the right field.'}"
    )


def check_start(source: Source, tokenizer: Tokenizer | None) -> None:
    """Before anything is tokenized, refuse text with no tokenizer, or whose special tokens are in doubt."""
    encoder = source.recipe.encoder
    if tokenizer is None:
        if encoder.needs_tokenizer:
            raise DataError(
                'These records hold text, so they need a tokenizer. Pass one, such as "bytes" or a hub name.'
            )
        return
    # No data is written for the special tokens of "bytes". And a tokenizer's own settings may say what they mean.
    if (
        encoder.doubts_spellings
        and not isinstance(tokenizer, ByteTokenizer)
        and SPLITS_SPECIAL not in tokenizer.definition.roles
    ):
        _check_spellings(source, tokenizer)


def _check_spellings(source: Source, tokenizer: Tokenizer) -> None:
    """Refuse a source whose first records spell special tokens so often that they may be meant."""
    encoder = source.recipe.encoder
    if not (tokens := [token for token in spellable(tokenizer) if token not in encoder.allow_special]):
        return
    search = SpellingSearch(tokens)

    def spelled_in(block: Block) -> tuple[int, int, list[str]]:
        block = block.take(slice(0, _SEARCHED_RECORDS))
        texts = list(_stretches(encoder.texts(block)))
        if (spelled := search.all_in("\0".join(texts))) and len(block) > 1:
            raise RecordError("some of these records spell a special token.")  # So that each is looked at alone.
        if spelled and encoder.corpus_type.templated and not _is_hidden(encoder, tokenizer, block):
            spelled = []
        return len(block), sum(map(len, texts)), spelled

    places: dict[str, str] = {}  # Where each token was first spelled.
    num_read = num_spelling = num_characters = 0
    results = _trial(source.recipe.reading(trial=True), spelled_in, source.files)
    with contextlib.closing(results), contextlib.suppress(DataError):  # The build reports a damaged file.
        for place, result in results:
            count, size, spelled = (1, 0, []) if isinstance(result, RecordError) else result
            num_read, num_characters = min(num_read + count, _SEARCHED_RECORDS), num_characters + size
            num_spelling += bool(spelled)
            places |= {token: place for token in spelled if token not in places}
            is_clear = (
                num_spelling > _MOST_SPELLING * _SEARCHED_RECORDS if places else num_characters > _ENOUGH_CHARACTERS
            )
            if is_clear or num_read == _SEARCHED_RECORDS:
                break
    if num_spelling > _MOST_SPELLING * num_read:
        token, place = next(iter(places.items()))
        listed = json.dumps([*places], ensure_ascii=False)
        raise DataError(
            f"{place}: this record spells the special token {token!r}. With {num_spelling:,} such among the first "
            f"{counted(num_read, 'record')}, it may be meant. To give it its id, pass "
            f"{advise(f'schema=ad.{encoder.schema_name}', allow_special=True)}, or a list such as {listed}. To "
            f"keep it as text, pass {advise(f'schema=ad.{encoder.schema_name}', allow_special=False)}."
        )


def _stretches(texts: Any) -> Iterator[str]:
    """The texts, with only the start of each very long one."""
    for text in texts:
        if isinstance(text, LongText):
            size = 0
            for chunk in text.chunks:
                yield chunk
                if (size := size + len(chunk)) > _ENOUGH_CHARACTERS:
                    break
        else:
            yield text


def _is_hidden(encoder: Encoder, tokenizer: Tokenizer, block: Block) -> bool:
    """Whether a chat's spelling would stay text. A template may read the tags around reasoning, and write its own."""
    from agnostic_data.chat.tokenizing import TOPIC  # It imports jinja2, which is slow to load.

    return any(notice.topic == TOPIC for _, notice in encoder.read(block, tokenizer).notices)
