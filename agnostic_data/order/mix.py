"""Several sources' rows, interleaved in exact shares."""

import bisect
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from agnostic_data.errors import DataError, advise
from agnostic_data.layouts.frame import Intervals
from agnostic_data.layouts.layout import Plan
from agnostic_data.order.description import State
from agnostic_data.order.interleaving import Interleaving
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.source import Description, RowSource, Selection, Source, Taken
from agnostic_data.order.stream import StreamPlan
from agnostic_data.ragged import groups
from agnostic_data.store.documents import Documents
from agnostic_data.store.info import CorpusInfo

_MAX_DRAWS = 2**62  # So that the number of a row fits in 64 bits.
_MAX_REPEATS = 2**20  # The inverse looks into each of a source's own epochs, and more would take many minutes.
_FEW_TOKENS = 1 << 24
_NUM_SAMPLES, _SAMPLE_TOKENS = 64, 4096


@dataclass(frozen=True, eq=False)
class Mixture:
    """What is mixed, and in which shares. It has no order until `MixedRows` gives it one."""

    plans: dict[str, Plan | StreamPlan]  # In the order of their names.
    interleaving: Interleaving
    num_rows: int | None  # In an epoch. None if the mixture is endless.
    repeats: bool  # Whether a source that runs out starts again.
    is_capped: bool = False  # Whether the user has limited how often some source is gone through.

    @property
    def names(self) -> list[str]:
        """The names by the phase in which each first has a weight. The extra "source" is an index into them."""
        names = list(self.plans)
        weighted = [names[source] for phase in self.interleaving.phases for source, _ in phase.weights]
        return list(dict.fromkeys([*weighted, *names]))


class MixedRows(RowSource):
    """The children take turns. A *draw* is the number of a row among all that its child has given.

    Each child goes through epochs of its own, and is shuffled anew for each.
    """

    resizable = True

    def __init__(self, mixture: Mixture, sources: Sequence[Source]) -> None:
        self.children = self.sources = list(sources)
        self._mixture = mixture
        self._interleaving = mixture.interleaving
        # How far an epoch moves each child on. If the mixture stops, each starts a new epoch of its own.
        own_epochs = [source.num_rows or 0 for source in sources]
        self._draws_per_epoch = self.counts(mixture.num_rows or 0) if mixture.repeats else own_epochs
        self._open_ended = [number for number, source in enumerate(sources) if source.open_ended]
        self._checked_eras: set[tuple[int, int]] = set()  # Each after its child's number.

    @property
    def num_rows(self) -> int | None:
        return self._mixture.num_rows

    def counts(self, num_rows: int) -> list[int]:
        return self._interleaving.counts(num_rows)

    def take(self, epoch: int, places: np.ndarray) -> Selection:
        numbers, draws = self._interleaving.at(places)
        parts = []
        for number, indices in groups(numbers):
            source, own = self.sources[number], draws[indices] + epoch * self._draws_per_epoch[number]
            epochs, own_places = np.divmod(own, source.num_rows or source.reach(int(own.max()) + 1) or _MAX_DRAWS)
            for own_epoch, in_epoch in groups(epochs):
                parts.append((indices[in_epoch], taken := source.take(own_epoch, own_places[in_epoch])))
                if source.open_ended:
                    self._check_eras(number, taken)
        return Selection.joined(len(places), parts)

    def places_with(self, source: Source, epoch: int, wanted: Intervals) -> tuple[int, np.ndarray, np.ndarray]:
        number, num_rows = self.sources.index(source), source.whole_plan("batches.steps_of").num_rows
        # The epoch takes the source's draws from `first` to `stop`. `earlier` were taken before its first place.
        if self.num_rows is None:
            first, stop = epoch * num_rows, min((epoch + 1) * num_rows, self.counts(_MAX_DRAWS)[number])
            epoch = earlier = 0
        else:
            self.check_reach(Cursor(epoch, self.num_rows))
            first = earlier = epoch * self._draws_per_epoch[number]
            stop = first + self.counts(self.num_rows)[number]
        if stop - first > _MAX_REPEATS * num_rows:
            raise DataError(
                f"An epoch of this mixture goes through {source.name!r} {(stop - first) // num_rows:,} times, too "
                f"often to list its steps. Leave out {advise('num_rows=')}, and epoch= will choose one of those "
                "times."
            )
        found = [np.zeros((2, 0), np.int64)]
        own_epochs = range(first // num_rows, -(-stop // num_rows) if stop > first else 0)
        for own_epoch, (indices, places) in zip(own_epochs, source.places_by_epoch(own_epochs, wanted), strict=True):
            start = own_epoch * num_rows
            is_drawn = (places >= first - start) & (places < stop - start)
            found.append(np.stack([indices, places + (start - earlier)])[:, is_drawn])
        indices, draws = np.concatenate(found, axis=1)
        return epoch, indices, self._interleaving.rows_of(number, draws)

    def by_source(self, taken: Taken) -> Iterator[tuple[Source, int, Callable[[int], np.ndarray]]]:
        end, at_holes = taken.end, functools.cache(lambda epoch: self._interleaving.at(taken.holes(epoch)))
        in_whole_epoch = self.counts(self.num_rows or 0)

        def places_in(number: int, num_draws: int, own_epoch: int) -> np.ndarray:
            num_rows, per_epoch = self.sources[number].num_rows or 0, self._draws_per_epoch[number]
            first = own_epoch * num_rows
            stop = min(first + (num_rows if self._mixture.repeats else in_whole_epoch[number]), num_draws)
            drawn = np.arange(first, stop)
            for epoch in range(first // per_epoch, (stop - 1) // per_epoch + 1) if per_epoch else [0]:
                numbers, draws = at_holes(epoch)
                drawn = np.setdiff1d(drawn, draws[numbers == number] + epoch * per_epoch, assume_unique=True)
            return drawn - first

        for number, (source, count) in enumerate(zip(self.sources, self.counts(end.row), strict=True)):
            num_draws = end.epoch * self._draws_per_epoch[number] + count
            own = functools.partial(places_in, number, num_draws)
            last = max(num_draws - 1, 0) // (source.num_rows or 1) if self._mixture.repeats else end.epoch
            while self._mixture.repeats and last and not len(own(last)):  # All its rows so far may be holes.
                last -= 1
            yield source, last, own

    def ready_until(self, cursor: Cursor) -> int | None:
        if not self._open_ended:
            return None
        if cursor.row >= (self.num_rows or _MAX_DRAWS):
            return self.num_rows
        drawn, limits = self.counts(cursor.row), {}
        for number in self._open_ended:
            own = self._own_cursor(number, cursor.epoch, drawn)
            if (end := self.sources[number].ready_until(own)) is not None:
                limits[number] = drawn[number] + end - own.row

        def is_too_far(num_rows: int) -> bool:
            counts = self.counts(num_rows)
            return any(counts[number] > limit for number, limit in limits.items())

        return bisect.bisect_left(range((self.num_rows or _MAX_DRAWS) + 1), True, lo=cursor.row, key=is_too_far) - 1

    def check_reach(self, cursor: Cursor) -> None:
        if cursor.epoch * (self.num_rows or 0) + cursor.row > _MAX_DRAWS:
            raise DataError(f"This step lies beyond row {_MAX_DRAWS:,}, where a mixture ends. Take an earlier one.")

    def describe(self, cursor: Cursor) -> Description:
        reached = np.inf if cursor.epoch else max(cursor.row, 1)  # The first phase always counts.
        weights = {
            phase.first_row: dict(phase.weights) for phase in self._interleaving.phases if phase.first_row < reached
        }
        begun = sorted(set[int]().union(*weights.values()))
        phases = [(row, [own.get(number, 0) for number in begun]) for row, own in weights.items()]
        ending = {"num_rows": self.num_rows, "when_exhausted": "repeat" if self._mixture.repeats else "stop"}
        sources = [self.sources[number] for number in begun]
        return Description(sources, {"shuffle": sources[0].shuffle}, phases, ending if cursor.epoch else {})

    def save(self, state: State, cursor: Cursor) -> None:
        drawn = self.counts(cursor.row) if self._open_ended else []
        for number in self._open_ended:  # Where the others stand follows from the cursor.
            self.sources[number].save(state, self._own_cursor(number, cursor.epoch, drawn))

    def _own_cursor(self, number: int, epoch: int, drawn: list[int]) -> Cursor:
        """Where a child stands once it has given its count in `drawn`. An epoch that just ended is not yet over."""
        num_draws = epoch * self._draws_per_epoch[number] + drawn[number]
        num_rows = self.sources[number].reach(num_draws)
        if num_rows is None or num_draws <= num_rows:
            return Cursor(0, num_draws)
        own_epoch, last_row = divmod(num_draws - 1, num_rows)
        return Cursor(own_epoch, last_row + 1)

    def _check_eras(self, number: int, taken: Selection) -> None:
        for source, plan, era in taken.editions:
            if (number, era) not in self._checked_eras:
                check_ids({one.name: one.info for one in self.sources}, source.name, plan.documents)
                self._checked_eras.add((number, era))


def check_ids(infos: Mapping[str, CorpusInfo], name: str, documents: Documents) -> None:
    """Refuse a source that came as ids, with no tokenizer, if they lie beyond the tokenizer of the other sources."""
    if documents.info.tokenizer_hash:
        return
    sizes = {other: info.vocabulary.size for other, info in infos.items() if info.tokenizer_hash}
    other, size = next(((other, size) for other, size in sizes.items() if size), ("", 0))
    if size and (largest := _largest_id(documents)) >= size:
        raise DataError(
            f"{documents.info.name}: the source {name!r} has the id {largest:,}, and the tokenizer of {other!r} ends "
            f"at {size - 1:,}. Make every source with one tokenizer, or leave one of the two out."
        )


def _largest_id(documents: Documents) -> int:
    """Token files don't say how large their ids are, so they are read. Of large ones, only some stretches are."""
    vocabulary = documents.info.vocabulary
    if vocabulary.size or not documents.num_tokens:
        return (vocabulary.size or 0) - 1
    added = max(vocabulary.special.bos or 0, vocabulary.special.eos or 0)
    if documents.num_tokens <= _FEW_TOKENS:
        return max(added, *(int(some.tokens.ids.max(initial=0)) for _, some in documents.scan()))
    addresses, lengths = documents.locate(np.linspace(0, documents.num_documents - 1, _NUM_SAMPLES, dtype=np.int64))
    counts = np.minimum(lengths, _SAMPLE_TOKENS)
    addresses = addresses + (lengths - counts) * np.arange(_NUM_SAMPLES) // (_NUM_SAMPLES - 1)
    places = np.arange(_NUM_SAMPLES) * _SAMPLE_TOKENS
    ids = documents.gather(addresses, counts, places, _NUM_SAMPLES * _SAMPLE_TOKENS, scattered=True)
    return max(added, int(ids.max()))
