"""Counts of what was rightly left out of a source, or changed in it. `stats` lists them."""

from collections.abc import Iterable

import msgspec

from agnostic_data.store.origins import Notice


class Notices:
    """Collects the notices of a block's records, as they are read one after another."""

    def __init__(self) -> None:
        self.pending: dict[str, Notice] = {}
        self.placed: list[tuple[int, Notice]] = []  # Those of the earlier records, each with its record's place.

    def tell(self, topic: str, text: str, amount: int = 1, unit: str = "") -> None:
        """Note something about the current record. `text` follows "file:line: ", so it starts in lower case."""
        if topic in self.pending:
            self.pending[topic].amount += amount
        else:
            self.pending[topic] = Notice(topic, text, unit, amount)

    def end_record(self, place: int) -> None:
        """Say which record the pending notices are about."""
        self.placed += [(place, notice) for notice in self.pending.values()]
        self.pending.clear()


def add_notices(totals: dict[str, Notice], notices: Iterable[Notice]) -> None:
    """Add later notices to `totals`, which has one for each topic."""
    for notice in notices:
        if (total := totals.get(notice.topic)) is None:
            totals[notice.topic] = msgspec.structs.replace(notice)
        else:
            total.amount += notice.amount
            total.num_records += notice.num_records
