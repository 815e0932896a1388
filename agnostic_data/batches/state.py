"""Saved state: a few numbers that any framework, world size and batch size can go on from."""

from collections.abc import Mapping
from typing import Any

import msgspec

from agnostic_data.batches.description import (
    STATE_VERSION,
    Note,
    State,
    Steps,
    damaged,
    described,
    differences_of,
    other_data,
    with_plain_numbers,
)
from agnostic_data.batches.stream_state import add_anchors, changed_reading, check_files, restore_anchors
from agnostic_data.errors import DataError, listing
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.schedule import Schedule
from agnostic_data.order.skips import Gap, Skips, carried_over


def state_of(order: Order, cursor: Cursor, schedule: Schedule) -> dict[str, Any]:
    """The JSON object for a position, with a description of all that decided the order up to there."""
    state = described(order, cursor)
    schedule = schedule.as_seen_from(cursor)
    skips, num_rows = schedule.skips, schedule.ramp.num_rows
    state.order.skip = [(*steps, *gap.start, *gap.stop) for steps, gap in skips.items()]
    if num_rows is not None and (skips or order.began_short_pool(cursor.epoch, cursor.row, num_rows)):
        state.order.epoch_rows = num_rows
    add_anchors(order, state)
    return _as_json(state)


def with_note(state: Mapping[str, Any], name: str, value: Note) -> dict[str, Any]:
    """A copy of a state that also holds a value of an adapter's own. Its keys stay the same, and loading ignores it.

    Args:
        state: What `get_state` returned.
        name: What `note_of` finds the value by.
        value: A number, a string, a boolean or None.
    """
    steps = msgspec.convert(state["order"], Steps)
    steps.notes = list({**dict(steps.notes), name: value}.items())
    return {**state, "order": _as_json(steps)}


def note_of(state: Mapping[str, Any], name: str) -> Any:
    """The value that `with_note` put in a state, or None.

    Args:
        state: A saved state.
        name: The value's name.
    """
    try:
        if state["version"] == 1:
            return state.get(name)
        return dict(msgspec.convert(state["order"], Steps).notes).get(name)
    except (KeyError, TypeError, msgspec.ValidationError):  # Loading the state says what is wrong with it.
        return None


def restored(order: Order, schedule: Schedule, state: Mapping[str, Any]) -> tuple[Cursor, Schedule]:
    """The position that a state holds, and `schedule` with the rows that its skips have in the resumed run."""
    saved, advice = _checked(order, schedule, state)
    cursor = Cursor(saved.epoch, saved.rows)
    restore_anchors(order, saved, advice)
    if order.lone_stream:
        order.lone_stream.reach(cursor.row)
    num_rows = (order.lone_stream or order).num_rows
    # An endless mixture has a single epoch, of any number of rows.
    if not (cursor.epoch == 0 if num_rows is None else cursor.row <= num_rows):
        raise DataError(f"This state is at row {cursor.row:,} of epoch {cursor.epoch}, which this data lacks.")
    num_rows = saved.order.epoch_rows
    if num_rows and num_rows != order.num_rows and order.began_short_pool(cursor.epoch, cursor.row, num_rows):
        raise DataError(
            f"This state was saved in the last pool of a mixture of {num_rows:,} rows, and group_by_length would sort "
            "that pool anew for another length. Restore num_rows, or load a state from before that pool."
        )
    seen = schedule.as_seen_from(cursor)
    skips = carried_over(list(seen.skips), seen.ramp, _skips_of(saved.order), num_rows, cursor)
    return cursor, schedule if skips == seen.skips else seen.with_skips(skips, cursor)


def _checked(order: Order, schedule: Schedule, state: Mapping[str, Any]) -> tuple[State, dict[str, str]]:
    """A state that belongs to this order. With it comes, by stream, what to advise if its era has other documents."""
    if not isinstance(state, Mapping):
        state = {}
    version = state.get("version")
    if isinstance(version, int) and version > STATE_VERSION:
        raise DataError(f"This state has version {version}, from a later release. Upgrade agnostic-data.")
    if missing := [key for key in State.__struct_fields__ if key not in state]:
        raise DataError(f"This is no loader state: it lacks {listing(missing)}. Pass it as it was saved.")
    if version == 1:
        from agnostic_data.migrations.states import upgraded

        return upgraded(order, state, skips=bool(schedule.skips))
    saved = _parsed(state)
    now = described(order, Cursor(saved.epoch, saved.rows))
    check_files(order, saved, now)
    if found := differences_of(saved, now):
        raise other_data(found)
    return saved, changed_reading(saved, now)


def _parsed(state: Mapping[str, Any]) -> State:
    try:
        return msgspec.convert(with_plain_numbers(state), State)
    except msgspec.ValidationError as error:
        raise damaged(error) from None


def _as_json(value: msgspec.Struct) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def _skips_of(steps: Steps) -> Skips:
    skips = {(start, stop): Gap(Cursor(*rows[:2]), Cursor(*rows[2:])) for start, stop, *rows in steps.skip}
    for (start, stop), gap in skips.items():
        if start >= stop or gap.start >= gap.stop or (gap.stop.epoch and not steps.epoch_rows):
            raise damaged(f"its skip {start, stop} has no rows")
    return skips
