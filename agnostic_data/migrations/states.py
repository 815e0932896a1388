"""Check a state of version 1 against its hashes, and turn it into one of the present version.

It has the same nine keys, but one hash or text for all the sources in each of `corpus`, `layout` and `mixture`. A run
that needs them adds `skip`, `epoch_rows` and `streams`, which torch.distributed.checkpoint.load leaves out.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from agnostic_data.batches.state import described
from agnostic_data.errors import DataError, listing
from agnostic_data.hashing import digest
from agnostic_data.layouts.layout import Layout
from agnostic_data.migrations.fingerprints import data_hash, eras_in, fingerprint
from agnostic_data.migrations.first_cuts import fits_first_cuts
from agnostic_data.migrations.stream_identity import former_identities
from agnostic_data.order.description import (
    Anchor,
    Count,
    State,
    Streamed,
    Summary,
    changed_options,
    damaged,
    layout_options,
    other_data,
    with_plain_numbers,
)
from agnostic_data.order.ramp import Cursor
from agnostic_data.order.schedule import Schedule
from agnostic_data.order.source import RowSource
from agnostic_data.order.stream import refuse_changes
from agnostic_data.streaming.listing import changes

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


def upgraded(schedule: Schedule, state: Mapping[str, Any]) -> tuple[State, dict[str, str]]:
    """The state as it would be saved now, and for each stream the upgrade steps that may restore its documents."""
    state = with_plain_numbers(state)
    try:
        old = msgspec.convert(state, _Position)
    except msgspec.ValidationError as error:
        raise damaged(error) from None
    rows, cursor = schedule.rows, Cursor(old.epoch, old.rows)
    advice = {}
    for source in rows.sources:
        if source.open_ended and (stream := old.streams.get(source.name)):  # First, since this can name a changed file.
            saved = Summary(
                stream.listing.files,
                stream.listing.revision,
                list(stream.listing.marks.items()),
                stream.listing.buckets,
            )
            refuse_changes(source.name, changes(saved, [file._replace(sample="") for file in eras_in(source).listed]))
            advice[source.name] = _steps_for_documents([source.layout]) + _steps_for_layouts([source.layout], None)
    _check_hashes(rows, cursor, state)
    # Keys in the present order mean that the values were loaded into a fresh state, which has no place for "skip".
    if schedule.skips and tuple(state) == State.__struct_fields__:
        raise _lacks("skip", "which rows the saved run's skip= left out, if it had one")
    new = described(rows, cursor)
    new.order.epoch_rows, new.order.skip = old.epoch_rows, old.skip
    for name, streamed in ((one.name, one) for one in new.corpus if isinstance(one, Streamed)):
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


def _check_hashes(rows: RowSource, cursor: Cursor, state: Mapping[str, Any]) -> None:
    now = fingerprint(rows, cursor)
    differing = [key for key, value in now.items() if state[key] != value]
    if not differing or fits_first_cuts(rows, state):
        return
    description = rows.describe(cursor)
    begun = description.sources
    if any(source.open_ended for source in begun) and "corpus" in differing:
        choices = [former_identities(eras_in(source)) if source.open_ended else [data_hash(source)] for source in begun]
        if any(digest(way) == state["corpus"] for way in itertools.islice(itertools.product(*choices), _MOST_TRIED)):
            differing.remove("corpus")
    if not differing:
        return
    # These hashes cover all the sources together, so they can't tell which one differs.
    names = f" of one of {listing([source.name for source in begun], 5)}" if description.phases else ""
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
    layouts = [source.layout for source in begun]
    advice = _steps_for_documents(layouts) if "corpus" in differing else ""
    advice += _steps_for_layouts(layouts, options) if "layout" in differing else ""
    raise other_data([words.get(key) or f"{key} was {state[key]} and is {now[key]}" for key in differing], advice)


def _steps_for_documents(layouts: Sequence[Layout]) -> str:
    """The upgrade steps that can apply to these layouts' kinds of documents."""
    types = [layout.info.corpus_type for layout in layouts]
    has_text = any(layout.info.tokenizer_hash for layout in layouts)
    has_pairs = any(one.kind == "pair" and not one.templated for one in types)
    steps = {
        "allow_special=True to the schema if a text spells a special token": has_text,
        "joined=False under a tokenizer that puts a space before each text": has_text and has_pairs,
        "per_turn=False to the schema if the chat template rewrites earlier turns": any(
            one.templated and one.kind == "chat" for one in types
        ),
        "named fields if a response is empty": any(one.kind in ("pair", "chat") for one in types),
        'filters=[("weight", "not in", [])] if a field such as weight leaves records out': True,
        "a list of the files that were read": True,
    }
    return _advice(steps)


def _steps_for_layouts(layouts: Sequence[Layout], saved: Sequence[str] | None) -> str:
    """The upgrade steps that can apply to these layouts. `saved` has the options of the state's, if those are known."""
    has_left = any(layout.left for layout in layouts)
    has_cut = any(layout.truncates and layout.one_per_sequence for layout in layouts)
    steps = {
        'side="right" to ad.pad for prompts': has_left and (saved is None or "side=right" in saved),
        'overflow="split" to ad.pad under format="classification"': has_cut
        and (saved is None or "overflow=split" in saved),
        "bos=True or eos=True to the layout for documents that hold their own": saved is None
        or any(layout.own_specials for layout in layouts),
    }
    return _advice(steps)


def _advice(steps: dict[str, bool]) -> str:
    apt = [step for step, applies in steps.items() if applies]
    return f" Version 0.1 had other defaults (see CHANGELOG.md), so pass {', or '.join(apt)}." if apt else ""
