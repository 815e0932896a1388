"""What is asked of an adapter. Each check raises AssertionError, with the first difference."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import agnostic_data as ad
from agnostic_data.conformance import reference
from agnostic_data.conformance.scenarios import Scenario

Adapter = Callable[[ad.Batches, int, int, Any], Any]


def to_numpy(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)


def _arrays(batch: Any) -> dict[Any, np.ndarray]:
    return {key: to_numpy(value) for key, value in (batch.items() if isinstance(batch, Mapping) else enumerate(batch))}


def compare(found: Iterable[Any], expected: list[Any], what: str) -> None:
    """Integer fields may come as int32 or as int64, whichever the framework wants. Other types must be exact."""
    batches = list(itertools.islice(found, len(expected) + 1))  # Held, so that a buffer which is reused shows.
    for step, (batch, right) in enumerate(zip(map(_arrays, batches), map(_arrays, expected), strict=False)):
        if batch.keys() != right.keys():
            raise AssertionError(f"{what}, step {step}: the fields are {list(batch)}, not {list(right)}.")
        for name, array in batch.items():
            allowed = (np.int32, np.int64) if right[name].dtype.kind == "i" else (right[name].dtype,)
            if array.dtype not in allowed or array.shape != right[name].shape:
                fault = f"{array.dtype}{list(array.shape)}, not {right[name].dtype}{list(right[name].shape)}"
                raise AssertionError(f"{what}, step {step}: {name} is {fault}.")
            if len(wrong := np.argwhere(array != right[name])):
                at = tuple(wrong[0].tolist())
                raise AssertionError(f"{what}, step {step}: {name}{list(at)} is {array[at]}, not {right[name][at]}.")
    if len(batches) != len(expected):
        raise AssertionError(
            f"{what}: {'too many' if len(batches) > len(expected) else len(batches)} steps, not {len(expected)}."
        )


def _share(batches: list[Any], rank: int, world_size: int, axis: int) -> list[Any]:
    return [{name: np.split(array, world_size, axis)[rank] for name, array in _arrays(one).items()} for one in batches]


def check_shards(adapter: Adapter, scenario: Scenario, world_sizes: Iterable[int] = (1, 2, 4, 8)) -> None:
    batches, expected, axis = scenario.batches(), scenario.expected(), int("accumulate" in scenario.options)
    for world_size in world_sizes:
        for rank in range(world_size):
            found = adapter(batches, rank, world_size, None)
            compare(found, _share(expected, rank, world_size, axis), f"rank {rank} of {world_size}")


def check_resume(adapter: Adapter, scenario: Scenario) -> None:
    """Save after every step on one world size, and go on with another."""
    batches, expected = scenario.batches(), scenario.expected()
    iterator = adapter(batches, 1, 2, None)
    for step in range(len(expected)):
        state = json.loads(json.dumps(iterator.get_state()))
        compare(adapter(batches, 3, 4, state), _share(expected[step:], 3, 4, 0), f"resumed after {step} steps")
        next(iterator)


def check_new_batch_size(adapter: Adapter, scenario: Scenario) -> None:
    iterator = adapter(scenario.batches(), 0, 1, None)
    seen = [_arrays(next(iterator))]
    seen += map(_arrays, adapter(scenario.batches(batch_size=3), 0, 1, iterator.get_state()))

    def real_rows(batches: list[Any]) -> dict[str, np.ndarray]:
        joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        return {name: array[joined["segment_ids"].any(axis=1)] for name, array in joined.items()}

    compare([real_rows(seen)], [real_rows(scenario.expected())], "resumed with batches of 3")


def check_foreign_state(adapter: Adapter, scenario: Scenario) -> None:
    state = adapter(scenario.batches(seed=99), 0, 1, None).get_state()
    try:
        next(adapter(scenario.batches(), 0, 1, state))
    except ad.DataError:
        return
    raise AssertionError("A state that was saved with another seed was accepted.")


def check_mask(adapter: Adapter, scenario: Scenario, kind: Any, window: int | None) -> None:
    expected = [
        [np.array([reference.attention(*row, kind, window) for row in zip(*lists, strict=True)])]
        for lists in (
            (batch["segment_ids"].tolist(), batch["condition_mask"].tolist()) for batch in scenario.expected()
        )
    ]
    found = ([ad.attention_mask(batch, kind, window=window)] for batch in adapter(scenario.batches(), 0, 1, None))
    compare(found, expected, f"the {kind} mask")


def check_as_numpy(adapter: Adapter, scenario: Scenario, **options: Any) -> None:
    """For formats and transforms: each rank has its rows of what the core builds for the global batch."""
    batches = scenario.batches(**options)
    for rank in range(2):
        compare(adapter(batches, rank, 2, None), _share(list(batches), rank, 2, 0), f"rank {rank} of 2")
