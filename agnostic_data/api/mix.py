"""Several sets of rows, interleaved in exact shares."""

import bisect
import math
import sys
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from agnostic_data.api.layouts import Exportable, Rows, rows_for_classifier, rows_of
from agnostic_data.api.stream import Stream
from agnostic_data.batches.pipeline import Data
from agnostic_data.errors import DataError, advise, check_choice, check_int, check_number, counted, listing, suggest
from agnostic_data.layouts.layout import Layout, Plan
from agnostic_data.order.budget import Budget, never_starts
from agnostic_data.order.interleaving import Interleaving
from agnostic_data.order.mix import Mixture, check_ids
from agnostic_data.order.source import needs_whole_corpus

_MOST_ROWS = 1 << 60  # Where the search for a mixture's end gives up.


class Mix(Exportable):
    """A mixture of rows, which `Batches` takes in place of `Rows`. An endless one has no `len`.

    Call `mix` to get one; don't construct this class.

    Args:
        sources: The rows of each source, in the order of their names.
        mixture: Their plans and shares.
        options: The arguments of `mix`, besides the sources.
    """

    def __init__(self, sources: dict[str, Rows], mixture: Mixture, options: dict[str, Any]) -> None:
        super().__init__(mixture)
        self._sources = sources
        self._mixture = mixture
        self._options = options

    @property
    def names(self) -> list[str]:
        """The sources' names, which the extra field `source` is an index into.

        They are sorted by the phase in which each first has a weight, and then by name. So adding a source in a later
        phase changes no number that a run has used.
        """
        return self._mixture.names

    def __len__(self) -> int:
        if self._mixture.num_rows is None:
            raise TypeError("This mixture is endless, so it has no length. Pass num_rows= to ad.mix.")
        return self._mixture.num_rows

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        names = list(self._sources)
        per_row = [float(_per_row(rows, self._options["by"])) for rows in self._sources.values()]
        phases = []
        for first_row, row_weights, _ in self._mixture.interleaving.phases:
            weights = [(source, weight * per_row[source]) for source, weight in row_weights]
            total = sum(weight for _, weight in weights)
            shares = ", ".join(f"{names[source]} {weight / total:.1%}" for source, weight in weights)
            phases.append(f"from row {first_row:,}: {shares}" if first_row else shares)
        size = "endless" if self._mixture.num_rows is None else counted(self._mixture.num_rows, "row")
        unit = ", by tokens" if self._options["by"] == "tokens" else ""
        return f"Mix({size}{unit}; {'; '.join(phases)})"


def mix(
    sources: Mapping[str, Rows],
    weights: Mapping[str, float] | Mapping[Any, Mapping[str, float]] | None = None,
    *,
    num_rows: int | None = None,
    num_tokens: float | None = None,
    max_epochs: float | Mapping[str, float] | None = None,
    temperature: float = 1.0,
    when_exhausted: Literal["repeat", "stop"] = "repeat",
    by: Literal["rows", "tokens"] = "rows",
) -> Mix:
    """Interleave the rows of several sources in given shares. Pass the result to `Batches`.

    The sources take turns in a fixed pattern, so each share is met to within a few rows at every point.

    Args:
        sources: A dict from names to what `blocks`, `pack` or `pad` returns. All must have the same length, tokenizer,
            pad id and padding side.
        weights: Each source's share, as ``{name: weight}``. By default it is the source's size. To change the shares
            partway, give each phase by its first row, or by the share of the run that comes before it:
            ``{0: {name: weight}, 0.9: {name: weight}}``.
        num_rows: How many rows an epoch has. Without it or `num_tokens`, a mixture that repeats its sources is endless.
        num_tokens: That length in tokens, with BOS and EOS but no padding. Each row counts as its source's mean.
        max_epochs: How often a source may be gone through, by its name or for all. A source that would exceed it is
            scaled down alike in every phase, and the others make up for it by their weights.
        temperature: Weights are raised to the power ``1 / temperature``, so a value above 1 evens them out.
        when_exhausted: What happens when a source runs out. With "repeat" it starts a new epoch of its own, and with
            "stop" the mixture ends.
        by: What the weights are shares of: "rows", or "tokens" other than padding. By tokens, a source whose rows hold
            more padding gives more rows. `num_rows` and whole keys count rows either way.

    >>> import agnostic_data as ad
    >>> rows = {name: ad.pad(ad.Corpus.from_tokens([[token]]), 1) for name, token in (("a", 1), ("b", 2))}
    >>> ad.Batches(mix(rows, {"a": 3, "b": 1}), 8, shuffle=False)[0]["input_ids"].ravel().tolist()
    [1, 1, 2, 1, 1, 1, 2, 1]
    """
    check_choice("when_exhausted", when_exhausted, ("repeat", "stop"))
    check_choice("by", by, ("rows", "tokens"))
    if not check_number("temperature", temperature):
        raise DataError("temperature is 0. Pass a number above 0; 1 leaves the weights as they are.")
    options = {
        "weights": weights,
        "num_rows": num_rows,
        "num_tokens": num_tokens,
        "max_epochs": max_epochs,
        "temperature": temperature,
        "when_exhausted": when_exhausted,
        "by": by,
    }
    sorted_sources = _checked_sources(sources)
    _check_sizes_known(sorted_sources, weights, when_exhausted, by, num_tokens)
    per_row = {name: _per_row(rows, by) for name, rows in sorted_sources.items()}
    if weights is None:
        weights = {name: int(len(rows) * per_row[name]) for name, rows in sorted_sources.items()}
    given = _checked_phases(weights, list(sorted_sources), temperature)
    phases = {key: _for_rows(phase, per_row.values()) for key, phase in given.items()}
    num_rows = None if num_rows is None else check_int("num_rows", num_rows, 1, sys.maxsize)
    if num_rows or num_tokens is not None:
        interleaving, num_rows = _budget(sorted_sources, phases, num_rows, num_tokens, max_epochs).plan()
    elif max_epochs is not None or any(0 < key < 1 for key in phases):
        what = "A phase's share" if max_epochs is None else "max_epochs"
        raise DataError(f"{what} needs the run's length. Pass {advise('num_tokens=')} or {advise('num_rows=')}.")
    else:
        interleaving = Interleaving({int(row): weights for row, weights in phases.items()})
    if when_exhausted == "stop":
        num_rows = _until_exhausted(sorted_sources, interleaving, num_rows)
        if interleaving.phases[-1].first_row >= num_rows:
            raise never_starts(max(phases), num_rows)
    plans = {name: rows_of(rows) for name, rows in sorted_sources.items()}
    return Mix(
        sorted_sources, Mixture(plans, interleaving, num_rows, when_exhausted == "repeat", bool(max_epochs)), options
    )


def data_of(rows: Rows | Mix) -> Data:
    """The plan or the mixture that these rows stand for."""
    return rows._mixture if isinstance(rows, Mix) else rows_of(rows)


def for_classifier(rows: Rows | Mix) -> Rows | Mix:
    """The rows with long texts truncated and not split, and with room for a separator in each pair."""
    if not isinstance(rows, Mix):
        return rows_for_classifier(rows)
    sources = {name: rows_for_classifier(source) for name, source in rows._sources.items()}
    return rows if sources == rows._sources else mix(sources, **rows._options)


def _budget(
    sources: dict[str, Rows],
    phases: dict[float, list[Fraction]],
    num_rows: int | None,
    num_tokens: Any,
    max_epochs: Any,
) -> Budget:
    if num_tokens is not None:
        if num_rows:
            raise DataError("num_rows and num_tokens both give the mixture's length. Pass one.")
        is_whole = isinstance(num_tokens, float) and num_tokens.is_integer()  # As 20e9 is.
        num_tokens = check_int("num_tokens", int(num_tokens) if is_whole else num_tokens, 1, 2**53)
    if not isinstance(max_epochs, Mapping):
        max_epochs = {} if max_epochs is None else dict.fromkeys(sources, max_epochs)
    caps = dict.fromkeys(sources, math.inf)
    for name, epochs in max_epochs.items():
        if name not in sources:
            raise DataError(f"There is no source {name!r} to cap.{suggest(name, sources)} They are {listing(sources)}.")
        if epochs == math.inf:
            continue
        if (size := rows_of(sources[name]).num_rows) is None:
            raise DataError(f"The source {name!r} is a stream. {needs_whole_corpus('max_epochs')}")
        caps[name] = int(Fraction(str(check_number(f"max_epochs of {name!r}", epochs))) * size)
        if not caps[name]:
            raise DataError(f"max_epochs of {name!r} is {epochs}, which is not one row. Raise it, or weigh it 0.")
    per_row = [_per_row(rows, "tokens" if num_tokens else "rows") for rows in sources.values()]
    return Budget(list(sources), phases, num_rows, num_tokens, per_row, list(caps.values()))


def _check_sizes_known(
    sources: Mapping[str, Rows], weights: Any, when_exhausted: str, by: str, num_tokens: Any
) -> None:
    """Refuse the options that need each source's size, if a source is a stream."""
    needs = [
        (weights is None, "Weighing by size", "pass weights="),
        (num_tokens is not None, "num_tokens", f"pass {advise('num_rows=')} in its place"),
        (by == "tokens", advise(by="tokens"), f"leave {advise('by=')} out"),
        (
            when_exhausted == "stop",
            advise(when_exhausted="stop"),
            f"end the mixture with {advise('num_rows=')} in its place",
        ),
    ]
    for name, rows in sources.items():
        for is_asked_for, what, remedy in needs:
            if is_asked_for and rows_of(rows).num_rows is None:
                raise DataError(f"The source {name!r} is a stream. {needs_whole_corpus(what)} Or {remedy}.")


def _per_row(rows: Rows, by: str) -> Fraction:
    """The mean tokens in a row, or 1 if weights count rows."""
    return plan.tokens_per_row if by == "tokens" and isinstance(plan := rows_of(rows), Plan) else Fraction(1)


def _for_rows(weights: list[float], per_row: Iterable[Fraction]) -> list[Fraction]:
    """The weights of rows that give these shares. A weight is taken as it is written, so 0.1 is exactly a tenth."""
    return [Fraction(str(weight)) / amount for weight, amount in zip(weights, per_row, strict=True)]


def _checked_phases(weights: Any, names: list[str], temperature: float) -> dict[float, list[float]]:
    """The user's `weights` in one form: for each phase's key in rising order, a list with each source's weight."""
    if not isinstance(weights, Mapping) or not weights:
        raise DataError(f"weights is {weights!r}. Pass {{name: weight}}, or {{first_row: {{name: weight}}}}.")
    phases = weights if all(isinstance(value, Mapping) for value in weights.values()) else {0: weights}
    keys = {
        key: float(key)
        if isinstance(key, float | np.floating) and 0 <= key < 1
        else check_int("A phase's first row", key, 0)
        for key in phases
    }
    if 0 not in keys:
        raise DataError(f"The first phase of the weights starts at row {min(phases):,}. Add one for row 0.")
    if max(keys) >= 1 and any(0 < key < 1 for key in keys):
        raise DataError(f"The phases' keys, {listing(keys)}, are both shares and rows. Give them all in one way.")
    if unweighted := [name for name in names if not any(name in phase for phase in phases.values())]:
        _weights(phases[0], names, temperature)  # If a name is misspelt, this raises a more helpful error.
        raise DataError(f"The weights say nothing of {listing(unweighted)}. Give each source one, even if it is 0.")
    return {keys[key] or 0: _weights(phases[key], names, temperature) for key in sorted(phases)}


def _checked_sources(sources: Mapping[str, Rows]) -> dict[str, Rows]:
    """The sources sorted by name, so that the order in which the user wrote them doesn't change the batches."""
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise DataError(
            f"The sources of a mixture must be a dict from names to rows, as in {{'web': {advise('ad.pack(...)')}}}."
        )
    for name, rows in sources.items():
        if not isinstance(rows, Rows):
            is_empty = hasattr(rows, "__len__") and not isinstance(rows, Mix | Stream) and not len(rows)
            fault = "empty" if is_empty else "no Rows"
            raise DataError(f"The source {name!r} is {fault}. Pass what blocks, pack or pad returns, or leave it out.")
    first_known: dict[str, tuple[str, Any]] = {}  # For each aspect, the first source that has a value, and that value.
    for name, rows in sources.items():
        for aspect, value in _must_agree(rows_of(rows).layout).items():
            if value is None:
                continue
            first_name, expected = first_known.setdefault(aspect, (name, value))
            if value != expected:
                raise DataError(
                    f"The sources {first_name!r} and {name!r} differ in {aspect}: {expected} and {value}. "
                    "Rows that share a batch must agree in that."
                )
    infos = {name: rows_of(rows).layout.info for name, rows in sources.items()}
    for name, rows in sources.items():
        if isinstance(plan := rows_of(rows), Plan):  # A stream's eras are checked as they are reached.
            check_ids(infos, name, plan.documents)
    return dict(sorted(sources.items()))


def _must_agree(layout: Layout) -> dict[str, Any]:
    """What the sources of one mixture must have in common. A value of None is unknown, and agrees with any."""
    return {
        "length": layout.length,
        "tokenizer": layout.info.tokenizer_hash,
        "pad id": layout.frame.pad,
        "multiple_of": layout.multiple_of if layout.packed else None,
        "padding side": "left" if layout.left else "right",
        "documents per record": layout.info.corpus_type.sides,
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
