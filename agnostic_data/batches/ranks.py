"""Refuse ranks that would take their shares from different batches.

No rank waits for another, since some may never iterate. The first to begin leaves a description of its batches in a
key-value store, and each later one compares its own with that.

A program may have several `Batches`, on some ranks only or in any order, and nothing in them tells another source from
a wrong one. So those are compared that the ranks made at the same place in the program.
"""

import collections
import itertools
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import msgspec

from agnostic_data.batches.pipeline import Pipeline
from agnostic_data.batches.run import PipelineRun
from agnostic_data.batches.state import described
from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.order.description import State, changed_options, differences_of
from agnostic_data.order.ramp import Cursor

_MOST_SAID = 6
_num_made: collections.Counter[str] = collections.Counter()  # By place in the program.
_made_at: weakref.WeakKeyDictionary[Pipeline, str] = weakref.WeakKeyDictionary()
_compared: set[str] = set()  # The keys that this process is done with.


def with_key(pipeline: Pipeline) -> Pipeline:
    """A new pipeline with its `key`, which is the same on every rank that runs the same lines."""
    place = _place_in_program(with_libraries=True)
    _num_made[place] += 1
    pipeline = replace(pipeline, key=f"{place}/{_num_made[place]}")
    _made_at[pipeline] = place
    return pipeline


def compare_ranks(
    pipeline: Pipeline,
    run: PipelineRun,
    rank: int,
    ranks: Sequence[int],
    set_default: Callable[[str, str], str],
    alone: str,
) -> None:
    """What `adapting.check_ranks` does."""
    key = f"agnostic_data/{digest(list(ranks))}/{pipeline.key}"

    def of_first(key: str, own: Any, kind: Any) -> Any:
        """The rank that was first to come here, and what it said."""
        found = set_default(key, msgspec.json.encode([rank, own]).decode())
        return msgspec.json.decode(found, type=tuple[int, kind])

    if key not in _compared:
        first, theirs = of_first(key, _settings(pipeline), tuple[State, list[str]])
        if found := _differences(theirs, pipeline):
            # One line may make several, such as one for each split, and each rank may make them in its own order.
            siblings = [other for other, place in list(_made_at.items()) if pipeline.key.startswith(place)]
            if any(not _differences(theirs, other) for other in siblings):
                return
            raise DataError(
                f"Ranks {first} and {rank} have different batches, so they would repeat some rows and miss others. "
                f"From rank {first} to rank {rank}: {'; '.join(found[:_MOST_SAID])}. "
                "Give every rank the same data and arguments, the seed too: each gets its own rows of every batch. "
                f"If each rank is meant to have batches of its own, {alone}."
            )
        _compared.add(key)

    # One rank may look at a batch before all of them load a state, so positions are compared loop by loop.
    if (key := f"{key}/{_place_in_program(with_libraries=False)}") not in _compared:
        position = "row {rows:,} of epoch {epoch}".format_map(run.get_state())
        first, theirs = of_first(key, position, str)
        if theirs != position:
            raise DataError(
                f"Rank {first} began at {theirs}, but rank {rank} is at {position}, so they would repeat some rows and "
                "miss others. Load the same state, and set the same epoch, on every rank."
            )
        _compared.add(key)


def _settings(pipeline: Pipeline) -> tuple[State, list[str]]:
    """What a state would describe after an epoch, when every phase has begun; and the options that it leaves free."""
    schedule = pipeline.schedule
    options = {
        "batch_size": schedule.sizes[0] if len(schedule.sizes) == 1 else schedule.sizes,
        "epochs": pipeline.epochs,
        "last": "drop" if schedule.ramp.drop_last else "pad",
        "skip": list(schedule.skips),
        "balance": pipeline.rows.dealing,
        "the shard": "{} of {}".format(*pipeline.shards),
    }
    return described(pipeline.rows, Cursor(1)), [f"{name}={value}" for name, value in options.items()]


def _differences(theirs: tuple[State, list[str]], pipeline: Pipeline) -> list[str]:
    state, options = _settings(pipeline)
    return differences_of(theirs[0], state) + changed_options(theirs[1], options)


def _place_in_program(with_libraries: bool) -> str:
    """A hash of the call stack. It leaves out paths, which may differ between machines.

    The user's own frames can be asked for alone, since a progress bar runs other lines on rank 0 than on the rest.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return digest([_call(frame) for frame in frames if with_libraries or "-packages" not in frame.f_code.co_filename])


def _call(frame: FrameType) -> tuple[Any, ...]:
    """The function's name, and the lines and columns of the call that it is in. An instruction has two bytes."""
    return frame.f_code.co_name, next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
