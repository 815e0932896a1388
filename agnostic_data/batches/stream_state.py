"""What saved state holds for each stream: the era that it is in, so that no earlier one is needed to go on."""

from collections.abc import Mapping

from agnostic_data.batches.description import Anchor, State, Streamed, changed_options
from agnostic_data.errors import DataError
from agnostic_data.order.eras import EraOrder
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor
from agnostic_data.streaming.listing import ListedFile, Summary, changes

_DAMAGED = "The state's streams are missing or damaged. Pass the state as it was saved."
_START_AGAIN = "Restore the source, or start this data from its beginning, without the state."


def streams_of(state: State) -> dict[str, Streamed]:
    return {source.name: source for source in state.corpus if isinstance(source, Streamed)}


def add_anchors(order: Order, state: State) -> None:
    """Note in a state where each of its streams stands."""
    streams = streams_of(state)
    for eras, cursor in order.stream_cursors(Cursor(state.epoch, state.rows)):
        turn, first_row, content = eras.standing_at(cursor)
        era = eras.era_at(cursor.epoch, turn) if turn < eras.num_eras else None
        epoch_rows = eras.num_rows if cursor.epoch else None
        streams[eras.name].anchor = Anchor(cursor.epoch, turn, era, first_row, content, epoch_rows)


def check_files(order: Order, saved: State, now: State) -> None:
    """Refuse a state by naming the files that have changed, where it can tell which."""
    old, new = streams_of(saved), streams_of(now)
    for eras in order.streams.values():
        if eras.name in old.keys() & new and old[eras.name].fingerprint != new[eras.name].fingerprint:
            check_listing(eras.name, old[eras.name].files, eras.rows._stream._eras._files)


def check_listing(name: str, saved: Summary, files: list[ListedFile]) -> None:
    if change := changes(saved, files):
        source = f"The source {name!r}" if name else "The source"
        raise DataError(f"{source} has changed since this state was saved: {change}. {_START_AGAIN}")


def changed_reading(saved: State, now: State) -> dict[str, str]:
    """For each stream, a sentence on the options that were allowed to change, in case they changed its documents."""
    new = streams_of(now)
    found = {name: changed_options(old.options, new[name].options) for name, old in streams_of(saved).items()}
    return {name: f" Note that {'; '.join(clauses)}." for name, clauses in found.items() if clauses}


def restore_anchors(order: Order, state: State, advice: Mapping[str, str]) -> None:
    """Tell each stream where it stands, once its era is seen to hold what it held when the state was saved."""
    streams = streams_of(state)
    anchors: dict[EraOrder, Anchor] = {}
    for eras in order.streams_begun(Cursor(state.epoch, state.rows)):
        if (anchor := streams[eras.name].anchor) is None:
            raise DataError(_DAMAGED)
        epoch, turn = anchor.epoch, anchor.turn
        era = eras.era_at(epoch, turn) if turn < eras.num_eras else None
        if era != anchor.era or turn > eras.num_eras or bool(epoch) != bool(anchor.epoch_rows):
            raise DataError(_DAMAGED)
        remedy = _START_AGAIN + advice.get(eras.name, "")
        if era is not None and anchor.content and eras.enter(epoch, turn).content != anchor.content:
            raise DataError(
                f"{eras.rows._files_of(era)}: the stream's era {era} has other documents than when this state was "
                f"saved. {remedy}"
            )
        if eras.contradicts(epoch, turn, anchor.first_row, anchor.epoch_rows):
            raise DataError(f"The eras before this state had other rows when it was saved. {remedy}")
        anchors[eras] = anchor
    for eras, anchor in anchors.items():
        eras.anchor(anchor.epoch, anchor.turn, anchor.first_row, anchor.epoch_rows)
        order.num_anchors += 1
