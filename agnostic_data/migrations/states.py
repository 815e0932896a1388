"""Check a state of version 1 against its hashes, and turn it into one of the present version."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from agnostic_data.batches.description import (
    Anchor,
    Count,
    State,
    changed_options,
    damaged,
    described,
    layout_options,
    other_data,
    with_plain_numbers,
)
from agnostic_data.batches.stream_state import check_listing, streams_of
from agnostic_data.errors import DataError, listing
from agnostic_data.hashing import digest
from agnostic_data.migrations.fingerprints import fingerprint
from agnostic_data.migrations.first_cuts import fits_first_cuts
from agnostic_data.migrations.former_identities import former_identities
from agnostic_data.migrations.upgrades import steps_for_documents, steps_for_layouts
from agnostic_data.order.order import Order
from agnostic_data.order.ramp import Cursor
from agnostic_data.streaming.listing import Summary

_MOST_TRIED = 10_000


class _Listing(msgspec.Struct):
    files: Count
    revision: str = ""
    marks: dict[str, int | str] = {}
    buckets: str = ""


class _Stream(Anchor, array_like=False):
    listing: _Listing


class _Position(msgspec.Struct):
    epoch: Count
    rows: Count
    epoch_rows: Annotated[int, msgspec.Meta(ge=1)] | None = None
    skip: list[tuple[Count, Count, Count, Count, Count, Count]] = []
    streams: dict[str, _Stream] = {}


def upgraded(order: Order, state: Mapping[str, Any], *, skips: bool) -> tuple[State, dict[str, str]]:
    """The state as it would be saved now, and for each stream the upgrade steps that may restore its documents.

    `skips` says whether the run that loads it has any.
    """
    state = with_plain_numbers(state)
    try:
        old = msgspec.convert(state, _Position)
    except msgspec.ValidationError as error:
        raise damaged(error) from None
    cursor = Cursor(old.epoch, old.rows)
    advice = {}
    for source, eras in order.streams.items():
        if stream := old.streams.get(eras.name):  # First, since this can name a file that has changed.
            saved = stream.listing
            files = [file._replace(sample="") for file in eras.rows._stream._eras._files]
            check_listing(
                eras.name, Summary(saved.files, saved.revision, list(saved.marks.items()), saved.buckets), files
            )
            layouts = [order.layouts[source]]
            advice[eras.name] = steps_for_documents(layouts) + steps_for_layouts(layouts, None)
    _check_hashes(order, cursor, state)
    # Keys in the present order mean that the values were loaded into a fresh state, which has no place for "skip".
    if skips and tuple(state) == State.__struct_fields__:
        raise _lacks("skip", "which rows the saved run's skip= left out, if it had one")
    new = described(order, cursor)
    new.order.epoch_rows, new.order.skip = old.epoch_rows, old.skip
    for name, streamed in streams_of(new).items():
        if name not in old.streams and cursor != Cursor():
            raise _lacks("streams", "where each stream stands")
        streamed.anchor = old.streams.get(name) or Anchor(0, 0, 0, 0, "", None)
    return new, advice


def _lacks(key: str, meaning: str) -> DataError:
    return DataError(
        f'This state from version 0.1 lacks the key "{key}", which says {meaning}. torch.distributed.checkpoint.load '
        'leaves that key out. Call torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, "all.pt") once, '
        "and load the loader's entry of that file, as it was saved. Or, if batch_size has never changed, load "
        "batches.state_at(step)."
    )


def _check_hashes(order: Order, cursor: Cursor, state: Mapping[str, Any]) -> None:
    now = fingerprint(order, cursor)
    differing = [key for key, value in now.items() if state[key] != value]
    if not differing or fits_first_cuts(order, state):
        return
    begun = order.sources_begun(cursor)
    if order.streams and "corpus" in differing:
        choices = [
            former_identities(order.streams[source].rows._stream._eras)
            if source in order.streams
            else [order.layouts[source].table.fingerprint]
            for source in begun
        ]
        if any(digest(way) == state["corpus"] for way in itertools.islice(itertools.product(*choices), _MOST_TRIED)):
            differing.remove("corpus")
    if not differing:
        return
    # These hashes cover all the sources together, so they can't tell which one differs.
    names = f" of one of {listing([order.names[source] for source in begun], 5)}" if order.mix else ""
    words = {
        "corpus": f"the corpus{names} has other documents, or is read with other options",
        "layout": f"the layout{names} has other options",
        "mixture": "the mixture has other sources, weights or num_rows in the phases that have begun",
    }
    options = None
    if "layout" in differing and len(begun) == 1:
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):  # It is a mixture's hash.
            options = layout_options(state["layout"])
            words["layout"] = "; ".join(changed_options(options, layout_options(now["layout"]), kind="the layout's "))
    layouts = [order.layouts[source] for source in begun]
    advice = steps_for_documents(layouts) if "corpus" in differing else ""
    advice += steps_for_layouts(layouts, options) if "layout" in differing else ""
    raise other_data([words.get(key) or f"{key} was {state[key]} and is {now[key]}" for key in differing], advice)
