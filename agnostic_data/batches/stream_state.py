"""What saved state holds for each stream: the era that it is in, so that no earlier one is needed to go on."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from agnostic_data.batches.upgrades import upgrade_steps
from agnostic_data.errors import DataError
from agnostic_data.order.eras import EraOrder
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor

_Count = Annotated[int, msgspec.Meta(ge=0)]
_DAMAGED = "The state's streams are missing or damaged. Pass the state as it was saved."
_START_AGAIN = "Restore the source, or start this data from its beginning, without the state."


class Anchor(msgspec.Struct):
    """Where one stream stands. It depends only on the position, and never on what has been built ahead."""

    epoch: _Count  # The stream's own.
    turn: _Count  # How many eras of that epoch are behind it.
    era: _Count | None  # None after the epoch's last.
    first_row: _Count
    content: str  # The era's fingerprint, or "" if none of its rows has been drawn.
    epoch_rows: _Count | None  # None in the stream's first epoch.
    listing: dict[str, Any]


def anchors_of(order: Order, cursor: Cursor) -> dict[str, Any]:
    """Each stream's anchor as JSON, by its name."""
    standing = order.stream_cursors(cursor)
    return {eras.name: msgspec.to_builtins(_anchor_at(eras, own)) for eras, own in standing}


def _anchor_at(eras: EraOrder, cursor: Cursor) -> Anchor:
    epoch = cursor.epoch
    turn, first_row, content = eras.standing_at(cursor)
    era = eras.era_at(epoch, turn) if turn < eras.num_eras else None
    listing = eras.rows._stream._eras.listing
    return Anchor(epoch, turn, era, first_row, content, eras.num_rows if epoch else None, listing)


def saved_anchors(order: Order, state: Mapping[str, Any]) -> dict[EraOrder, Anchor]:
    """The anchors that a state has for this order's streams. One whose files have changed is refused by name."""
    try:
        by_name = msgspec.convert(state.get("streams", {}), dict[str, Anchor])
    except msgspec.ValidationError:
        raise DataError(_DAMAGED) from None
    anchors = {eras: by_name[eras.name] for eras in order.streams.values() if eras.name in by_name}
    for eras, anchor in anchors.items():
        try:
            change = eras.rows._stream._eras.changes(anchor.listing)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise DataError(_DAMAGED) from None
        if change:
            raise DataError(f"The source has changed since this state was saved: {change}. {_START_AGAIN}")
    return anchors


def restore_anchors(order: Order, cursor: Cursor, anchors: Mapping[EraOrder, Anchor]) -> None:
    """Tell each stream where it stands, once its era is seen to hold what it held when the state was saved."""
    if any(eras not in anchors for eras in order.streams_begun(cursor)):
        raise DataError(_DAMAGED)
    for eras, anchor in anchors.items():
        epoch, turn = anchor.epoch, anchor.turn
        era = eras.era_at(epoch, turn) if turn < eras.num_eras else None
        if era != anchor.era or turn > eras.num_eras or bool(epoch) != bool(anchor.epoch_rows):
            raise DataError(_DAMAGED)
        if era is not None and anchor.content and eras.enter(epoch, turn).content != anchor.content:
            raise DataError(
                f"{eras.rows._files_of(era)}: the stream's era {era} has other documents than when this state was "
                f"saved. {_START_AGAIN}{upgrade_steps(['corpus', 'layout'])}"
            )
        if eras.contradicts(epoch, turn, anchor.first_row, anchor.epoch_rows):
            raise DataError(f"The eras before this state had other rows when it was saved. {_START_AGAIN}")
    for eras, anchor in anchors.items():
        eras.anchor(anchor.epoch, anchor.turn, anchor.first_row, anchor.epoch_rows)
        order.num_anchors += 1
