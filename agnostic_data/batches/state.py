"""Saved state: a few numbers that any framework, world size and batch size can go on from."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from agnostic_data.errors import DataError, listing
from agnostic_data.order.description import (
    STATE_VERSION,
    Note,
    Phases,
    State,
    Steps,
    Streamed,
    Summary,
    changed_options,
    damaged,
    differences_of,
    layout_options,
    other_data,
    with_plain_numbers,
    written,
)
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.schedule import Schedule
from agnostic_data.order.shuffle import ORDER_VERSION
from agnostic_data.order.skips import Gap, Skips, carried_over
from agnostic_data.order.source import RowSource

_DEALING = "dealing"  # A note of what decided which rows the skipped steps had.
_MOST_LISTED_STREAMS = 16  # With more, a state only counts each one's files.

_ADVICE = [  # By the words of a difference.
    ("the pool of balance", " A pool that has begun must be finished, and balance=1 is enough for that."),
    ("length was", " To train on the rest of a corpus at another length, lay out the old batches' unseen(state)."),
    (
        "the mixture's phase",
        " To change a phase that has begun, as a cap does with any other, start on batches.unseen.",
    ),
]

# A state that belongs to some rows, and by stream what to advise if its era turns out to have other documents.
Checked = tuple[State, dict[str, str]]
Upgrade = Callable[[Schedule, Mapping[str, Any]], Checked]


def described(rows: RowSource, cursor: Cursor) -> State:
    """A state with all the settings that decided the order up to `cursor`."""
    sources, shuffle, phases, ending = rows.describe(cursor)
    layouts: dict[str, int] = {}
    entries = [source.entry(layouts.setdefault(source.layout.description, len(layouts))) for source in sources]
    streams = [entry for entry in entries if isinstance(entry, Streamed)]
    if len(streams) > _MOST_LISTED_STREAMS:
        for entry in streams:
            entry.files = Summary(entry.files.num_files, entry.files.revision)
    options, mixture = list(map(layout_options, layouts)), Phases(list(phases), written(dict(ending)))
    return State(
        STATE_VERSION, *cursor, sources[0].seed, written(shuffle), Steps(ORDER_VERSION), entries, options, mixture
    )


def state_of(schedule: Schedule, cursor: Cursor) -> dict[str, Any]:
    """The JSON object for a position."""
    state = described(schedule.rows, cursor)
    schedule = schedule.as_seen_from(cursor)
    if schedule.skips:
        state.order.skip = [(*steps, *gap.start, *gap.stop) for steps, gap in schedule.skips.items()]
        state.order.epoch_rows = schedule.ramp.num_rows
        state.order.notes = [(_DEALING, schedule.rows.dealing)] if schedule.rows.dealing else []
    schedule.rows.save(state, cursor)
    return _as_json(state)


def restored(schedule: Schedule, state: Mapping[str, Any], upgrade: Upgrade) -> tuple[Cursor, Schedule]:
    """The position that a state holds, and `schedule` with the rows that its skips have in the resumed run."""
    saved, advice = _checked(schedule, state, upgrade)
    rows, cursor = schedule.rows.holding(saved), saved.cursor
    if rows is not schedule.rows:
        schedule = Schedule(rows, schedule.ramp, schedule.skips)
    if saved.order.skip and (dealing := dict(saved.order.notes).get(_DEALING)) != rows.dealing:
        raise DataError(
            f"This state skips steps of a run with {dealing or 'no balance'}, and those steps would now have other "
            "rows. Restore those settings, or load a state from before skip was given."
        )
    rows.check_state(saved, advice)
    rows.restore(saved)
    num_rows = rows.reach(cursor.row)
    # An endless mixture has a single epoch, of any number of rows.
    if not (cursor.epoch == 0 if num_rows is None else cursor.row <= num_rows):
        raise DataError(f"This state is at row {cursor.row:,} of epoch {cursor.epoch}, which this data lacks.")
    known = schedule.as_seen_from(cursor)
    skips = carried_over(list(known.skips), known.ramp, _skips_of(saved.order), saved.order.epoch_rows, cursor)
    return cursor, schedule if skips == known.skips else known.with_skips(skips, cursor)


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


def _checked(schedule: Schedule, state: Mapping[str, Any], upgrade: Upgrade) -> Checked:
    if not isinstance(state, Mapping):
        state = {}
    version = state.get("version")
    if isinstance(version, int) and version > STATE_VERSION:
        raise DataError(f"This state has version {version}, from a later release. Upgrade agnostic-data.")
    if missing := [key for key in State.__struct_fields__ if key not in state]:
        raise DataError(f"This is no loader state: it lacks {listing(missing)}. Pass it as it was saved.")
    if version == 1:
        return upgrade(schedule, state)
    try:
        saved = msgspec.convert(with_plain_numbers(state), State)
    except msgspec.ValidationError as error:
        raise damaged(error) from None
    rows = schedule.rows.holding(saved)
    now = described(rows, saved.cursor)
    for source in rows.describe(saved.cursor).sources:
        source.check_files(saved)
    if found := differences_of(saved, now):
        raise other_data(found, "".join(advice for words, advice in _ADVICE if any(words in one for one in found)))
    # Some of a stream's options are allowed to change, and may yet have changed its documents.
    old, new = ({one.name: one.options for one in side.corpus if isinstance(one, Streamed)} for side in (saved, now))
    changed = {name: changed_options(options, new[name]) for name, options in old.items()}
    return saved, {name: f" Note that {'; '.join(clauses)}." for name, clauses in changed.items() if clauses}


def _as_json(value: msgspec.Struct) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def _skips_of(steps: Steps) -> Skips:
    skips = {(start, stop): Gap(Cursor(*rows[:2]), Cursor(*rows[2:])) for start, stop, *rows in steps.skip}
    for (start, stop), gap in skips.items():
        if start >= stop or gap.start >= gap.stop or (gap.stop.epoch and not steps.epoch_rows):
            raise damaged(f"its skip {start, stop} has no rows")
    return skips
