"""Refuse ranks that would take their shares from different batches.

No rank waits for another, since some may never iterate. The first to begin leaves a description of its batches in a
key-value store, and each later one compares its own with that.

A program may have several `Batches`, on some ranks only or in any order, and nothing in them tells another source from
a wrong one. So those are compared that the ranks made at the same place in the program.
"""

import collections
import json
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from agnostic_data.batches.run import Run
from agnostic_data.batches.state import differences as state_differences
from agnostic_data.errors import DataError
from agnostic_data.hashing import digest

_num_made: collections.Counter[str] = collections.Counter()  # By place in the program.
_agreed: set[str] = set()  # The keys that this process has compared.


def new_key() -> str:
    """A name for the `Batches` that are being made, which is the same on every rank that runs the same lines."""
    place = _place_in_program(with_libraries=True)
    _num_made[place] += 1
    return f"{place}/{_num_made[place]}"


def _place_in_program(with_libraries: bool) -> str:
    """A hash of the call stack. It leaves out paths, which may differ between machines."""
    lines = ((frame.f_code, line) for frame, line in traceback.walk_stack(None))
    return digest([(code.co_name, line) for code, line in lines if with_libraries or _is_users(code.co_filename)])


def _is_users(path: str) -> bool:
    return "-packages" not in path  # A progress bar, for one, runs other lines on rank 0 than on the rest.


def check_ranks(
    batches: Any, run: Run, rank: int, ranks: Sequence[int], set_default: Callable[[str, str], str], alone: str
) -> None:
    """Compare what this rank is about to serve with what the first rank to begin did, once.

    Args:
        batches: The global `Batches`.
        run: This rank's run over them, before its first batch.
        rank: This process's number among all processes.
        ranks: The numbers of the processes that share these batches.
        set_default: Takes a key and a value. It puts the value in a store that they all reach, unless the key has one,
            and returns the value that the key then has.
        alone: For the error, what to pass so that a rank shares its batches with no other.

    >>> import agnostic_data as ad
    >>> batches, store = ad.Batches(ad.pad(ad.Corpus.from_tokens([[1], [2]]), 1), 2), {}
    >>> check_ranks(batches, Run(batches), 0, range(2), store.setdefault, "pass world_size=1")
    """

    def compare(key: str, describe: Callable[[], dict[str, Any]], remedy: str) -> None:
        if key in _agreed:
            return
        own = json.dumps([rank, describe()])
        first, theirs = json.loads(set_default(key, own))
        ours = json.loads(own)[1]
        differences = [
            f"from rank {first} to rank {rank}, {clause}"
            for clause in (state_differences(theirs.pop("data"), ours.pop("data")) if "data" in ours else ())
        ]
        differences += [
            f"{name} is {ours.get(name)} on rank {rank} and {theirs.get(name)} on rank {first}"
            for name in {**ours, **theirs}
            if ours.get(name) != theirs.get(name)
        ]
        if differences:
            raise DataError(
                f"The ranks would take their shares from different batches, and so repeat some rows and miss others: "
                f"{'; '.join(differences)}. {remedy}"
            )
        _agreed.add(key)

    key = f"agnostic_data/{digest(list(ranks))}/{batches._key}"
    compare(
        key,
        lambda: _settings(batches),
        "Give every rank the same data and arguments, the seed too: each then gets its own rows of every batch. "
        "If one line makes several Batches, let it make them in the same order on every rank. "
        f"If each rank is meant to have batches of its own, {alone}.",
    )
    # One rank may look at a batch before all of them load a state, so positions are compared loop by loop.
    compare(f"{key}/{_place_in_program(False)}", lambda: _position(run), "Load the same state on every rank.")


def _settings(batches: Any) -> dict[str, Any]:
    sizes = batches._schedule.sizes
    return {
        "data": batches.state_at(0),
        "batch_size": sizes[0] if len(sizes) == 1 else sizes,
        "epochs": batches._epochs,
        "last": "drop" if batches._schedule.ramp.drop_last else "pad",
        "the shard": "{} of {}".format(*batches._builder.shards),
    }


def _position(run: Run) -> dict[str, Any]:
    state = run.get_state()
    return {"the position": f"row {state['rows']:,} of epoch {state['epoch']}", "skip": state["order"][2] or None}
