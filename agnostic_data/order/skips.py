"""Which rows `skip` leaves out.

The user gives ranges of steps. Each is turned into rows once, and saved state keeps those. So a run that resumes at
another batch size still leaves out the same rows.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from agnostic_data.errors import DataError, check_int, excerpt
from agnostic_data.order.ramp import Cursor, Ramp


class Gap(NamedTuple):
    """The rows from one cursor up to another."""

    start: Cursor
    stop: Cursor


Steps = tuple[int, int]  # A range of steps, as the user gave it.
Skips = dict[Steps, Gap]


def checked_skip(skip: Any) -> list[Steps]:
    """The user's ranges of steps, in order."""
    given = [] if skip is None else list(skip) if isinstance(skip, Iterable) else [skip]
    pairs = [(one.start, one.stop) if isinstance(one, range) and one.step == 1 else one for one in given]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise DataError(f"skip is {excerpt(skip)}. Pass a list of ranges of steps, as in [(1200, 1400)].")
    starts = [(check_int("A skip's start", start, 0), stop) for start, stop in pairs]
    return sorted({(start, check_int("A skip's stop", stop, start + 1)) for start, stop in starts})


def rows_of(steps: Steps, ramp: Ramp, cursor: Cursor) -> Gap:
    """The rows that these steps take, in a run that goes on from `cursor`."""
    resumed, next_step = ramp.resumed(cursor)
    first, last = ((ramp if step < next_step else resumed).places_of(step) for step in (steps[0], steps[1] - 1))
    return Gap(first.before, last.after)


def gaps_of(skips: Skips, ramp: Ramp) -> list[Gap]:
    """The rows that are left out, in order, with gaps that touch joined."""
    wrapped = sorted((ramp.wrapped(start), ramp.wrapped(stop)) for start, stop in skips.values())
    return [Gap(start, stop) for start, stop in _joined(wrapped) if start < stop]


def carried_over(wanted: list[Steps], ramp: Ramp, saved: Skips, saved_num_rows: int | None, cursor: Cursor) -> Skips:
    """The rows of each range in `wanted`, for a run that loads a state. Those that the state knows keep their rows.

    Args:
        wanted: The ranges that the run was given.
        ramp: Its steps.
        saved: The skips of the run that saved the state.
        saved_num_rows: How many rows an epoch had in that run.
        cursor: Where that run stood.
    """
    skips = {}
    for steps in wanted:
        if steps not in saved:
            skips[steps] = rows_of(steps, ramp, cursor)
        elif saved_num_rows == ramp.num_rows or saved[steps].stop.epoch == 0:
            skips[steps] = saved[steps]
        elif rows_of(steps, ramp.for_rows(saved_num_rows), cursor) == saved[steps]:
            skips[steps] = rows_of(steps, ramp, cursor)  # The later epochs have moved, but the steps have not.
        else:
            raise DataError(
                f"skip has {steps}, which reached past the mixture's first epoch when this state was saved. Its rows "
                "can't be known once both the steps and num_rows differ. Restore num_rows, or take the range out."
            )
    for old in saved.keys() - skips.keys():
        if rows_of(old, ramp, cursor) != saved[old]:
            _check_not_edited(old, saved, skips, cursor)
    return skips


def _check_not_edited(old: Steps, saved: Skips, skips: Skips, cursor: Cursor) -> None:
    """Refuse a new range that overlaps `old`. Its steps could be meant at the earlier batch size or at this one."""

    def ahead(gap: Gap) -> Gap:
        return Gap(max(gap.start, cursor), max(gap.stop, cursor))

    for steps, gap in skips.items():
        overlaps = steps not in saved and steps[0] < old[1] and old[0] < steps[1]
        if overlaps and ahead(gap) != ahead(saved[old]):
            raise DataError(
                f"skip had {old} when this state was saved, and has {steps}. The batch size has changed too, so its "
                f"rows can't be known. Keep {old} in skip, and give further steps as a range of their own."
            )


def _joined(ranges: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Sorted ranges, with those that touch or overlap made one."""
    joined: list[tuple[Any, Any]] = []
    for start, stop in ranges:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined
