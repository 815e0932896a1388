"""Saved state: a few numbers that any framework, world size and batch size can go on from."""

from collections.abc import Mapping
from typing import Any

from agnostic_data.batches.first_cuts import fits_first_cuts
from agnostic_data.batches.stream_state import anchors_of, restore_anchors, saved_anchors
from agnostic_data.batches.upgrades import fits_former_streams, upgrade_steps
from agnostic_data.errors import DataError, check_int, excerpt, listing
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.schedule import Schedule
from agnostic_data.order.skips import Gap, Skips, carried_over

STATE_VERSION = 1


def state_of(order: Order, cursor: Cursor, schedule: Schedule) -> dict[str, Any]:
    """The JSON object for a position, with a fingerprint of all that decided the order up to there.

    Only a run that needs them gets the keys "skip", "epoch_rows" and "streams".
    """
    state = _common_state(order, cursor)
    schedule = schedule.as_seen_from(cursor)
    skips, num_rows = schedule.skips, schedule.ramp.num_rows
    if skips:
        state["skip"] = [[*steps, *gap.start, *gap.stop] for steps, gap in skips.items()]
    if num_rows is not None and (skips or order.began_short_pool(cursor.epoch, cursor.row, num_rows)):
        state["epoch_rows"] = num_rows
    if order.streams:
        state["streams"] = anchors_of(order, cursor)
    return state


def _common_state(order: Order, cursor: Cursor) -> dict[str, Any]:
    """What every state has."""
    return {"version": STATE_VERSION, "epoch": cursor.epoch, "rows": cursor.row, **order.fingerprint(*cursor)}


def restored(order: Order, schedule: Schedule, state: Mapping[str, Any]) -> tuple[Cursor, Schedule]:
    """The position that a state holds, and `schedule` with the rows that its skips have in the resumed run."""
    cursor = _cursor_of(order, state)
    num_rows = check_int("The state's epoch_rows", state["epoch_rows"]) if "epoch_rows" in state else None
    if num_rows and num_rows != order.num_rows and order.began_short_pool(cursor.epoch, cursor.row, num_rows):
        raise DataError(
            f"This state was saved in the last pool of a mixture of {num_rows:,} rows, and group_by_length would sort "
            "that pool anew for another length. Restore num_rows, or load a state from before that pool."
        )
    seen = schedule.as_seen_from(cursor)
    skips = carried_over(list(seen.skips), seen.ramp, _skips_of(state), num_rows, cursor)
    return cursor, schedule if skips == seen.skips else seen.with_skips(skips, cursor)


def _skips_of(state: Mapping[str, Any]) -> Skips:
    """Each entry has a range of steps, and then the epoch and row at which its gap starts and stops."""
    entries = state.get("skip", [])
    damaged = DataError(f"The state's skip is {excerpt(entries)}. Pass the state as it was saved.")
    if not isinstance(entries, list | tuple):
        raise damaged
    skips = {}
    for entry in entries:
        if not isinstance(entry, list | tuple) or len(entry) != 6:
            raise damaged
        start, stop, *rows = (check_int("A number in the state's skip", number, 0) for number in entry)
        gap = Gap(Cursor(*rows[:2]), Cursor(*rows[2:]))
        if start >= stop or gap.start >= gap.stop or (gap.stop.epoch and "epoch_rows" not in state):
            raise damaged
        skips[start, stop] = gap
    return skips


def _cursor_of(order: Order, state: Mapping[str, Any]) -> Cursor:
    """The position that a state holds. A state that is damaged, or was saved for other data, is refused."""
    if not isinstance(state, Mapping):
        state = {}
    version = state.get("version")
    if isinstance(version, int) and version > STATE_VERSION:
        raise DataError(f"This state has version {version}, from a later release. Upgrade agnostic-data.")
    missing = [key for key in _common_state(order, Cursor()) if key not in state]
    if missing:
        raise DataError(f"This is no loader state: it lacks {listing(missing)}. Pass it as it was saved.")

    epoch = check_int("The state's epoch", state["epoch"], 0)
    row = check_int("The state's rows", state["rows"], 0)
    anchors = saved_anchors(order, state)  # First, since this can name a file that has changed.
    now = order.fingerprint(epoch, row)
    differing = {key: f"{key} was {state[key]} and is {value}" for key, value in now.items() if state[key] != value}
    if differing and not fits_first_cuts(order, state) and not fits_former_streams(order, state, differing):
        raise DataError(
            f"This state was saved for other data: {'; '.join(differing.values())}. "
            "Restore those settings, or start this data from its beginning, without the state."
            + upgrade_steps(differing)
        )
    restore_anchors(order, Cursor(epoch, row), anchors)
    if order.lone_stream:
        order.lone_stream.reach(row)
    num_rows = (order.lone_stream or order).num_rows
    # An endless mixture has a single epoch, of any number of rows.
    exists = epoch == 0 if num_rows is None else row <= num_rows
    if not exists:
        raise DataError(f"This state is at row {row:,} of epoch {epoch}, which this data lacks.")
    return Cursor(epoch, row)
