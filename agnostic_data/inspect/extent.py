"""Which tokens of a row or of a document a view shows."""

from collections.abc import Sequence
from typing import NamedTuple

from agnostic_data.errors import check_choice, check_int

GLANCE = 20  # How many of a row's tokens a terminal shows by default.
PAGEFUL = 1024  # How many are shown of a document, and of a row in a notebook.
_AROUND = 4  # How many are shown on each side of a place where learning starts or stops.

Span = tuple[int, int]


class Extent(NamedTuple):
    """How much the user asked to see. `in_python` says whether advice names arguments, or else options."""

    max_display: int | None = None
    sft: bool = False
    in_python: bool = False

    def windows(self, length: int, learned: Sequence[Span], first: int, default: int) -> list[range]:
        """The stretches of tokens to show, in order. With `sft`, there is one around each edge of the learned spans.

        >>> Extent().windows(100, [(50, 90)], 0, 20), Extent(sft=True).windows(100, [(50, 90)], 0, 20)
        ([range(0, 20)], [range(46, 54), range(86, 94)])
        """
        edges = [edge for span in learned for edge in span if edge >= first] if self.sft else []
        wanted = [(edge - _AROUND, edge + _AROUND) for edge in edges]
        if self.max_display is not None or not wanted:
            wanted.insert(0, (first, first + (self.max_display or default)))
        merged: list[range] = []
        for start, stop in wanted:
            window = range(max(start, first), min(stop, length))
            if merged and window.start <= merged[-1].stop + 1:  # A gap of one token would take as much room as it.
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, window.stop))
            elif window:
                merged.append(window)
        return merged

    def option(self, name: str, value: object = "") -> str:
        """An argument, as this user would write it.

        >>> Extent().option("max_display", 50), Extent(in_python=True).option("max_display", 50)
        ('--max-display 50', 'max_display=50')
        """
        return f"{name}={value}" if self.in_python else f"--{name.replace('_', '-')} {value}".rstrip()


def checked_extent(max_display: int | None, sft: bool) -> Extent:
    """The extent that the arguments of a `show` method ask for."""
    check_choice("sft", sft, (True, False))
    return Extent(None if max_display is None else check_int("max_display", max_display), sft, in_python=True)
