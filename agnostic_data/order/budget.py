"""From a mixture's recipe to its phases in rows: a length in tokens, phases by their share, and caps on repeats.

The arithmetic is exact or correctly rounded, so every machine gets the same rows.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from agnostic_data.errors import DataError, advise, listing
from agnostic_data.order.interleaving import Interleaving

_MOST_ROUNDS = 2000


@dataclass(frozen=True)
class Budget:
    """What the user asked of a mixture that has an end.

    Attributes:
        names: The sources' names. The other lists have an entry for each.
        phases: The weights of rows, by each phase's first row or by the share of the run that comes before it.
        num_rows: The length in rows, unless it is given in tokens.
        num_tokens: The length in tokens.
        per_row: The mean tokens in a row. It is needed only with `num_tokens`.
        caps: The most rows that a source may give.
    """

    names: list[str]
    phases: Mapping[float, Sequence[Fraction]]
    num_rows: int | None
    num_tokens: int | None
    per_row: list[Fraction]
    caps: list[float]

    def plan(self) -> tuple[Interleaving, int]:
        """The interleaving, and the number of rows."""
        weights: list[Any] = list(self.phases.values())
        sizes = self._sizes(weights)
        interleaving, num_rows = self._interleaved(sizes, weights)
        if all(count <= cap for count, cap in zip(interleaving.counts(num_rows), self.caps, strict=True)):
            return interleaving, num_rows
        quotas = self._quotas(self._capped_shares())
        return self._interleaved(list(map(sum, quotas)), quotas)

    def _interleaved(self, sizes: list[int], weights: list[Any]) -> tuple[Interleaving, int]:
        *first_rows, num_rows = itertools.accumulate(sizes, initial=0)
        if min(sizes) < 1:
            raise never_starts(list(self.phases)[sizes.index(min(sizes))], num_rows)
        return Interleaving(dict(zip(first_rows, weights, strict=True))), num_rows

    def _sizes(self, weights: Sequence[Sequence[Any]]) -> list[int]:
        """Each phase's number of rows, under these weights."""
        total, sizes, spent = self.num_tokens or self.num_rows or 0, list[int](), 0.0
        for end, own in itertools.zip_longest(list(self.phases)[1:], weights):
            mean = 1.0
            if self.num_tokens:
                mean = math.fsum(a * b for a, b in zip(own, self.per_row, strict=True)) / math.fsum(own)
            if end is None:
                sizes.append(math.ceil((total - spent) / mean - 1e-6) if self.num_tokens else total - sum(sizes))
            else:
                sizes.append(int(end) - sum(sizes) if end >= 1 else round((end * total - spent) / mean))
            spent += sizes[-1] * mean
        return sizes

    def _capped_shares(self) -> list[list[float]]:
        """Each phase's shares, with every source that is over its cap scaled down alike in all the phases."""
        given, scales = [list(map(float, own)) for own in self.phases.values()], [1.0] * len(self.caps)
        for _ in range(_MOST_ROUNDS):
            scaled = [[weight * scale for weight, scale in zip(own, scales, strict=True)] for own in given]
            shares = [[weight / total for weight in own] for own in scaled if (total := math.fsum(own))]
            sizes = self._sizes(shares)
            totals = [math.fsum(a * b for a, b in zip(sizes, own, strict=True)) for own in zip(*shares, strict=True)]
            if all(total < cap + 0.01 for total, cap in zip(totals, self.caps, strict=True)) or min(scales) < 1e-99:
                break
            scales = [
                scale * cap / total if total > cap else scale
                for scale, cap, total in zip(scales, self.caps, totals, strict=True)
            ]
        return shares

    def _quotas(self, shares: list[list[float]]) -> list[list[int]]:
        """Each source's rows in each phase. Used as weights, they are met exactly at the phase's end."""
        sizes, room, quotas = self._sizes(shares), list(self.caps), []
        for size, own in zip(sizes, shares, strict=True):
            quotas.append([int(min(max(size, 0) * share + 1e-6, left)) for share, left in zip(own, room, strict=True)])
            room = [left - quota for left, quota in zip(room, quotas[-1], strict=True)]
        # What rounding left over goes to those with room. A phase with few sources has the fewest ways, so it is first.
        for phase in sorted(range(len(sizes)), key=lambda phase: sum(map(bool, shares[phase]))):
            size, own, quota = sizes[phase], shares[phase], quotas[phase]
            while (lacking := size - sum(quota)) > 0 and (
                able := [at for at, one in enumerate(own) if one and room[at]]
            ):
                for at in sorted(able, key=lambda at: quota[at] - size * own[at])[:lacking]:
                    more = int(min(max(lacking // len(able), 1), room[at]))
                    quota[at], room[at] = quota[at] + more, room[at] - more
        rows = list(map(sum, zip(*quotas, strict=True)))
        has = sum(a * b for a, b in zip(rows, self.per_row, strict=True)) if self.num_tokens else sum(rows)
        if sum(rows) < sum(sizes) and has < (self.num_tokens or self.num_rows or 0):
            full = [name for name, left in zip(self.names, room, strict=True) if not left]
            raise DataError(
                f"Under max_epochs, {listing(full, 5)} can't fill their phases: the mixture would have only about "
                f"{round(has):,} {'tokens' if self.num_tokens else 'rows'}. Raise max_epochs, shorten the run, or give "
                "each phase a source that has no cap."
            )
        return quotas


def never_starts(key: float, num_rows: int) -> DataError:
    return DataError(
        f"The phase at {key:,} gets no rows of this mixture's {num_rows:,}. A key of 1 or more counts rows, and not "
        f"tokens or steps. Pass its first row, or its share of the run, as in {advise('{0: main, 0.9: anneal}')}."
    )
