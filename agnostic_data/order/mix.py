"""Several sets of rows, interleaved in exact shares."""

import bisect
import sys
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import partial
from typing import Any, Literal

import numpy as np

from agnostic_data.errors import DataError, check_choice, check_int, check_number, counted, listing, suggest
from agnostic_data.layouts.layout import Layout
from agnostic_data.layouts.rows import Exportable, Rows
from agnostic_data.layouts.streamed import StreamRows
from agnostic_data.order.interleaving import Interleaving
from agnostic_data.store.documents import Table
from agnostic_data.streaming.stream import Stream, needs_whole_corpus

_FEW_TOKENS = 1 << 24
_NUM_SAMPLES, _SAMPLE_TOKENS = 64, 4096
_MOST_ROWS = 1 << 60  # Where the search for a mixture's end gives up.


class Mix(Exportable):
    """A mixture of rows, which `Batches` takes in place of `Rows`. An endless one has no `len`.

    Call `mix` to get one; don't construct this class.

    Args:
        sources: The rows of each source, in the order of their names.
        interleaving: Which source gives each row.
        num_rows: How many rows an epoch has, or None if the mixture is endless.
        repeats: Whether a source that runs out starts again.
        by: What the user's weights were shares of.
        remake: Makes the same mixture of other sources.
    """

    def __init__(
        self,
        sources: dict[str, Rows],
        interleaving: Interleaving,
        num_rows: int | None,
        repeats: bool,
        by: str,
        remake: Callable[[Mapping[str, Rows]], "Mix"],
    ) -> None:
        self._sources = sources
        self._interleaving = interleaving
        self._num_rows = num_rows
        self._repeats = repeats
        self._by = by
        self._remake = remake

    @property
    def names(self) -> list[str]:
        """The sources' names, which the extra field `source` is an index into.

        They are sorted by the phase in which each first has a weight, and then by name. So adding a source in a later
        phase changes no number that a run has used.
        """
        names = list(self._sources)
        weighted = [names[source] for phase in self._interleaving.phases for source, _ in phase.weights]
        return list(dict.fromkeys([*weighted, *names]))

    def __len__(self) -> int:
        if self._num_rows is None:
            raise TypeError("This mixture is endless, so it has no length. Pass num_rows= to ad.mix.")
        return self._num_rows

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        names = list(self._sources)
        per_row = [float(_per_row(rows, self._by)) for rows in self._sources.values()]
        phases = []
        for first_row, row_weights, _ in self._interleaving.phases:
            weights = [(source, weight * per_row[source]) for source, weight in row_weights]
            total = sum(weight for _, weight in weights)
            shares = ", ".join(f"{names[source]} {weight / total:.1%}" for source, weight in weights)
            phases.append(f"from row {first_row:,}: {shares}" if first_row else shares)
        size = "endless" if self._num_rows is None else counted(self._num_rows, "row")
        unit = ", by tokens" if self._by == "tokens" else ""
        return f"Mix({size}{unit}; {'; '.join(phases)})"


def mix(
    sources: Mapping[str, Rows],
    weights: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
    *,
    num_rows: int | None = None,
    temperature: float = 1.0,
    when_exhausted: Literal["repeat", "stop"] = "repeat",
    by: Literal["rows", "tokens"] = "rows",
) -> Mix:
    """Interleave the rows of several sources in given shares. Pass the result to `Batches`.

    The sources take turns in a fixed pattern, so each share is met to within a few rows at every point.

    Args:
        sources: A dict from names to what `blocks`, `pack` or `pad` returns. All must have the same length, tokenizer,
            pad id and padding side.
        weights: Each source's share, as ``{name: weight}``. To change the shares partway, give each phase by its first
            row: ``{0: {name: weight}, 1000: {name: weight}}``. By default a source's weight is its size.
        num_rows: How many rows an epoch has. Without it, a mixture that repeats its sources is endless.
        temperature: Weights are raised to the power ``1 / temperature``, so a value above 1 evens them out.
        when_exhausted: What happens when a source runs out. With "repeat" it starts a new epoch of its own, and with
            "stop" the mixture ends.
        by: What the weights are shares of: "rows", or "tokens" other than padding. By tokens, a source whose rows hold
            more padding gives more rows. The phases' keys and `num_rows` count rows either way.

    >>> import agnostic_data as ad
    >>> rows = {name: ad.pad(ad.Corpus.from_tokens([[token]]), 1) for name, token in (("a", 1), ("b", 2))}
    >>> ad.Batches(mix(rows, {"a": 3, "b": 1}), 8)[0]["input_ids"].ravel().tolist()
    [1, 1, 2, 1, 1, 1, 2, 1]
    """
    check_choice("when_exhausted", when_exhausted, ("repeat", "stop"))
    check_choice("by", by, ("rows", "tokens"))
    if not check_number("temperature", temperature):
        raise DataError("temperature is 0. Pass a number above 0; 1 leaves the weights as they are.")
    remake = partial(
        mix, weights=weights, num_rows=num_rows, temperature=temperature, when_exhausted=when_exhausted, by=by
    )
    sorted_sources = _checked_sources(sources)
    _check_sizes_known(sorted_sources, weights, when_exhausted, by)
    per_row = {name: _per_row(rows, by) for name, rows in sorted_sources.items()}
    if weights is None:
        weights = {name: int(len(rows) * per_row[name]) for name, rows in sorted_sources.items()}
    phases = _checked_phases(weights, list(sorted_sources), temperature)
    interleaving = Interleaving({row: _for_rows(phase, per_row.values()) for row, phase in phases.items()})
    num_rows = None if num_rows is None else check_int("num_rows", num_rows, 1, sys.maxsize)
    if when_exhausted == "stop":
        num_rows = _until_exhausted(sorted_sources, interleaving, num_rows)
    return Mix(sorted_sources, interleaving, num_rows, when_exhausted == "repeat", by, remake)


def _check_sizes_known(sources: Mapping[str, Rows], weights: Any, when_exhausted: str, by: str) -> None:
    """Refuse the options that need each source's size, if a source is a stream."""
    needs = [
        (weights is None, "Weighing by size", "pass weights="),
        (by == "tokens", 'by="tokens"', "leave by= out"),
        (when_exhausted == "stop", 'when_exhausted="stop"', "end the mixture with num_rows= in its place"),
    ]
    for name, rows in sources.items():
        for is_asked_for, what, remedy in needs:
            if is_asked_for and isinstance(rows, StreamRows):
                raise DataError(f"The source {name!r} is a stream. {needs_whole_corpus(what)} Or {remedy}.")


def _per_row(rows: Rows, by: str) -> Fraction:
    """The mean tokens in a row, or 1 if weights count rows. It is exact, so every machine gets the same order."""
    if by == "rows":
        return Fraction(1)
    num_slots = len(rows) * rows.length * rows._layout.sequences_per_row
    return Fraction(round(rows.stats.fill * num_slots), len(rows))


def _for_rows(weights: list[float], per_row: Iterable[Fraction]) -> list[Fraction]:
    """The weights of rows that give these shares. A weight is taken as it is written, so 0.1 is exactly a tenth."""
    return [Fraction(str(weight)) / amount for weight, amount in zip(weights, per_row, strict=True)]


def _checked_phases(weights: Any, names: list[str], temperature: float) -> dict[int, list[float]]:
    """The user's `weights` in one form: for each phase's first row, a list with each source's weight."""
    if not isinstance(weights, Mapping) or not weights:
        raise DataError(f"weights is {weights!r}. Pass {{name: weight}}, or {{first_row: {{name: weight}}}}.")
    phases = weights if all(isinstance(value, Mapping) for value in weights.values()) else {0: weights}
    first_rows = [check_int("A phase's first row", row, 0) for row in phases]
    if 0 not in first_rows:
        raise DataError(f"The first phase of the weights starts at row {min(phases):,}. Add one for row 0.")
    if unweighted := [name for name in names if not any(name in phase for phase in phases.values())]:
        _weights(phases[0], names, temperature)  # If a name is misspelt, this raises a more helpful error.
        raise DataError(f"The weights say nothing of {listing(unweighted)}. Give each source one, even if it is 0.")
    return {int(row): _weights(phases[row], names, temperature) for row in phases}


def _checked_sources(sources: Mapping[str, Rows]) -> dict[str, Rows]:
    """The sources sorted by name, so that the order in which the user wrote them doesn't change the batches."""
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise DataError("The sources of a mixture must be a dict from names to rows, as in {'web': ad.pack(...)}.")
    for name, rows in sources.items():
        if not isinstance(rows, Rows):
            is_empty = hasattr(rows, "__len__") and not isinstance(rows, Mix | Stream) and not len(rows)
            fault = "empty" if is_empty else "no Rows"
            raise DataError(f"The source {name!r} is {fault}. Pass what blocks, pack or pad returns, or leave it out.")
    first_known: dict[str, tuple[str, Any]] = {}  # For each aspect, the first source that has a value, and that value.
    for name, rows in sources.items():
        for aspect, value in _must_agree(rows._layout).items():
            if value is None:
                continue
            first_name, expected = first_known.setdefault(aspect, (name, value))
            if value != expected:
                raise DataError(
                    f"The sources {first_name!r} and {name!r} differ in {aspect}: {expected} and {value}. "
                    "Rows that share a batch must agree in that."
                )
    for name, rows in sources.items():
        if not isinstance(rows, StreamRows):  # A stream's eras are checked as they are reached.
            check_ids(sources, name, rows._layout.table)
    return dict(sorted(sources.items()))


def check_ids(sources: Mapping[str, Rows], name: str, table: Table) -> None:
    """Refuse a source that came as ids, with no tokenizer, if they lie beyond the tokenizer of the other sources."""
    if table.parts.tokenizer_hash:
        return
    for other, rows in sources.items():
        parts = rows._layout.table.parts
        if parts.tokenizer_hash and (size := parts.vocabulary.size) and (largest := _largest_id(table)) >= size:
            raise DataError(
                f"{table.parts.name}: the source {name!r} has the id {largest:,}, and the tokenizer of {other!r} ends "
                f"at {size - 1:,}. Make every source with one tokenizer, or leave one of the two out."
            )


def _largest_id(table: Table) -> int:
    """Token files don't say how large their ids are, so they are read. Of large ones, only some stretches are."""
    vocabulary = table.parts.vocabulary
    if vocabulary.size or not table.num_tokens:
        return (vocabulary.size or 0) - 1
    added = max(vocabulary.special.bos or 0, vocabulary.special.eos or 0)
    if table.num_tokens <= _FEW_TOKENS:
        return max(added, *(int(documents.tokens.ids.max(initial=0)) for _, documents in table.scan()))
    documents = np.linspace(0, table.num_documents - 1, _NUM_SAMPLES, dtype=np.int64)
    addresses, lengths = table.locate(documents)
    counts = np.minimum(lengths, _SAMPLE_TOKENS)
    addresses = addresses + (lengths - counts) * np.arange(_NUM_SAMPLES) // (_NUM_SAMPLES - 1)
    places = np.arange(_NUM_SAMPLES) * _SAMPLE_TOKENS
    ids = table.parts.gather(addresses, counts, places, _NUM_SAMPLES * _SAMPLE_TOKENS, scattered=True)
    return max(added, int(ids.max()))


def _must_agree(layout: Layout) -> dict[str, Any]:
    """What the sources of one mixture must have in common. A value of None is unknown, and agrees with any."""
    parts = layout.table.parts
    return {
        "length": layout.length,
        "tokenizer": parts.tokenizer_hash,
        "pad id": layout.frame.pad,
        "padding side": "left" if layout.left else "right",
        "documents per record": parts.corpus_type.sides,
        "arrays per field": layout.sequences_per_row,
    }


def _weights(given: Mapping[str, float], names: list[str], temperature: float) -> list[float]:
    """One phase's weights, checked and tempered, in the order of `names`. A source that is left out gets 0."""
    for name in given:
        if name not in names:
            raise DataError(f"There is no source {name!r} to weigh.{suggest(name, names)} They are {listing(names)}.")
    weights = [check_number(f"The weight of {name!r}", given.get(name, 0)) for name in names]
    if not any(weights):
        raise DataError(f"The weights {dict(given)} are all zero. Give at least one source a weight.")
    return weights if temperature == 1 else [(weight / max(weights)) ** (1 / temperature) for weight in weights]


def _until_exhausted(sources: dict[str, Rows], interleaving: Interleaving, limit: int | None) -> int:
    """How many rows the mixture gives before a source runs out, but at most `limit`."""
    sizes = [len(rows) for rows in sources.values()]

    def is_overdrawn(num_rows: int) -> bool:
        return any(count > size for count, size in zip(interleaving.counts(num_rows), sizes, strict=True))

    end = bisect.bisect_left(range(_MOST_ROWS), True, key=is_overdrawn) - 1
    return end if limit is None else min(limit, end)
