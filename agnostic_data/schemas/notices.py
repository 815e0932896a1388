"""Counts of what was rightly left out of a source, or changed in it. `stats` lists them."""

from collections.abc import Iterable

import msgspec

from agnostic_data.errors import counted


class Notice(msgspec.Struct, gc=False):
    """One count, over all the records that it applies to. A store keeps it."""

    topic: str  # Notices with the same topic are added up, and told in the words of the first.
    text: str  # What was found, and what became of it.
    unit: str = ""  # What `amount` counts, such as "turn". Without a unit, only records are counted.
    amount: int = 1
    num_records: int = 1
    file: int = 0  # Where it was first found: the file's place among the source's files, and the line.
    line: int = 1

    def message(self, path: str) -> str:
        amount = f"{counted(self.amount, self.unit)} in " if self.unit else ""
        return f"{path}:{self.line}: {self.text} In all: {amount}{counted(self.num_records, 'record')}."


class Notices:
    """Collects notices while a record is being read. Whoever knows that record's line then takes them."""

    def __init__(self) -> None:
        self.pending: dict[str, Notice] = {}

    def tell(self, topic: str, text: str, amount: int = 1, unit: str = "") -> None:
        """Note something about the current record. `text` follows "file:line: ", so it starts in lower case."""
        if topic in self.pending:
            self.pending[topic].amount += amount
        else:
            self.pending[topic] = Notice(topic, text, unit, amount)

    def take(self, file: int, line: int) -> list[Notice]:
        """The current record's notices, with its place filled in."""
        taken = [msgspec.structs.replace(notice, file=file, line=line) for notice in self.pending.values()]
        self.pending.clear()
        return taken


def add_notices(totals: dict[str, Notice], notices: Iterable[Notice]) -> None:
    """Add later notices to `totals`, which has one for each topic."""
    for notice in notices:
        if (total := totals.get(notice.topic)) is None:
            totals[notice.topic] = msgspec.structs.replace(notice)
        else:
            total.amount += notice.amount
            total.num_records += notice.num_records
