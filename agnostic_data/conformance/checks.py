"""What is asked of an adapter. Each check raises AssertionError, with the first difference."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import agnostic_data as ad
from agnostic_data.conformance import reference
from agnostic_data.conformance.scenarios import Scenario

Adapter = Callable[[ad.Batches, int, int, Any], Any]


def _arrays(batch: Any) -> dict[Any, np.ndarray]:
    """A dict's arrays by name, or a tuple's by position."""
    entries = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    return {key: np.asarray(value.cpu() if hasattr(value, "cpu") else value) for key, value in entries}


def compare(found: Iterable[Any], expected: list[Any], what: str) -> None:
    """`found` must have the steps, fields and values of `expected`. `what` starts the error's message."""
    # Take every batch before looking at any, to catch an adapter that reuses a buffer.
    batches = list(itertools.islice(found, len(expected) + 1))
    for step, (batch, right) in enumerate(zip(map(_arrays, batches), map(_arrays, expected), strict=False)):
        if batch.keys() != right.keys():
            raise AssertionError(f"{what}, step {step}: the fields are {list(batch)}, not {list(right)}.")
        for name, array in batch.items():
            _compare_arrays(array, right[name], f"{what}, step {step}: {name}")
    if len(batches) != len(expected):
        count = "too many" if len(batches) > len(expected) else len(batches)
        raise AssertionError(f"{what}: {count} steps, not {len(expected)}.")


def _compare_arrays(array: np.ndarray, right: np.ndarray, what: str) -> None:
    """Integers may come as int32 or as int64, whichever the framework wants. Other types must be exact."""
    allowed_types = (np.int32, np.int64) if right.dtype.kind == "i" else (right.dtype,)
    if array.dtype not in allowed_types or array.shape != right.shape:
        raise AssertionError(f"{what} is {array.dtype}{list(array.shape)}, not {right.dtype}{list(right.shape)}.")
    differences = np.argwhere(array != right)
    if len(differences):
        index = tuple(differences[0].tolist())
        raise AssertionError(f"{what}{list(index)} is {array[index]}, not {right[index]}.")


def check_shards(adapter: Adapter, scenario: Scenario, world_sizes: Iterable[int] = (1, 2, 4, 8)) -> None:
    """Every rank gets its own rows of every batch."""
    batches = scenario.batches()
    for world_size in world_sizes:
        for rank in range(world_size):
            found = adapter(batches, rank, world_size, None)
            compare(found, scenario.expected(rank, world_size), f"rank {rank} of {world_size}")


def check_resume(adapter: Adapter, scenario: Scenario) -> None:
    """A state that rank 1 of 2 saved after any step lets rank 3 of 4 go on from there."""
    batches = scenario.batches()
    expected = scenario.expected(rank=3, world_size=4)
    saving = adapter(batches, 1, 2, None)
    for step in range(len(expected)):
        state = json.loads(json.dumps(saving.get_state()))
        compare(adapter(batches, 3, 4, state), expected[step:], f"resumed after {step} steps")
        next(saving)


def check_resume_elsewhere(adapter: Adapter, scenario: Scenario) -> None:
    """A state is enough to go on from, on a machine that has prepared nothing."""
    expected = scenario.expected()
    saving = adapter(scenario.batches(), 0, 1, None)
    step = len(expected) // 3
    for _ in range(step):
        next(saving)
    state = json.loads(json.dumps(saving.get_state()))
    # A copy of a source has no cached corpus, so it builds one again in a new folder.
    unbuilt = {name: dataclasses.replace(source) for name, source in scenario.sources.items()}
    batches = dataclasses.replace(scenario, sources=unbuilt).batches()
    compare(adapter(batches, 0, 1, state), expected[step:], f"resumed on an empty cache after {step} steps")


def check_new_batch_size(adapter: Adapter, scenario: Scenario) -> None:
    """A run that is resumed with another batch size sees the same rows in the same order."""
    saving = adapter(scenario.batches(), 0, 1, None)
    seen = [_arrays(next(saving))]
    resumed = adapter(scenario.batches(batch_size=3), 0, 1, saving.get_state())
    seen += map(_arrays, resumed)
    compare([_without_filler(seen)], [_without_filler(scenario.expected())], "resumed with batches of 3")


def _without_filler(batches: list[Any]) -> dict[str, np.ndarray]:
    """All the real rows, as one batch."""
    joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    real = joined["segment_ids"].any(axis=1)
    return {name: array[real] for name, array in joined.items()}


def check_foreign_state(adapter: Adapter, scenario: Scenario) -> None:
    """A state that another run saved is refused."""
    state = adapter(scenario.batches(seed=99), 0, 1, None).get_state()
    try:
        next(adapter(scenario.batches(), 0, 1, state))
    except ad.DataError:
        return
    raise AssertionError("A state that was saved with another seed was accepted.")


def check_mask(adapter: Adapter, scenario: Scenario, kind: Any, window: int | None, **options: Any) -> None:
    """`attention_mask` gives the right mask from the adapter's own arrays. "earlier" stands for a predicate."""
    expected = []
    for batch in scenario.expected():
        sequences = zip(batch["segment_ids"].tolist(), batch["condition_mask"].tolist(), strict=True)
        masks = [reference.attention(*sequence, kind, window, **options) for sequence in sequences]
        expected.append({"mask": np.array(masks)})
    batches = adapter(scenario.batches(), 0, 1, None)
    given = (lambda query, key: key["positions"] < query["positions"]) if kind == "earlier" else kind
    found = ({"mask": ad.attention_mask(batch, given, window=window, **options)} for batch in batches)
    compare(found, expected, f"the {kind} mask")
