"""numpy to tensors, and tensors to a device."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch

from agnostic_data import DataError
from agnostic_data.adapting import map_arrays, prefetched

IGNORED = -100  # The label that torch's cross-entropy passes over.


def to_tensors(batch: Any) -> Any:
    """The batch with a tensor in place of each numpy array."""
    return map_arrays(lambda _, array: torch.from_numpy(array), batch)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    """The batch with ``change(tensor)`` in place of each tensor."""
    return map_arrays(lambda _, tensor: change(tensor), batch, array_type=torch.Tensor)


def checked_device(device: str | int | torch.device | None) -> torch.device | None:
    """The device that the user named, if torch has it."""
    try:
        found = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise DataError(f"device is {device!r} ({error}).") from None
    if found is not None and found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise DataError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} GPUs. Leave device= out.")
    return found


def on_device(batches: Iterable[Any], device: torch.device | None) -> Generator[Any]:
    """Move batches of tensors to the device, ahead of time."""
    if device is None or device.type == "cpu":
        return prefetched(batches)
    if device.type == "cuda":
        return _on_cuda(batches, device)
    return _on_callers_thread(batches, device)


def _on_callers_thread(batches: Iterable[Any], device: torch.device) -> Generator[Any]:
    """Only the building is done ahead. MPS is not safe to use from two threads, and each has its own current device."""
    with contextlib.closing(prefetched(batches)) as built:
        for batch in built:
            yield map_tensors(lambda tensor: tensor.to(device), batch)


def _on_cuda(batches: Iterable[Any], device: torch.device) -> Generator[Any]:
    """Copy on a side stream, so that the next batch travels while the GPU works on this one."""
    side = torch.cuda.Stream(device)  # Made here, since another thread has another current device.
    caller = threading.current_thread()

    def start_copy(batch: Any) -> tuple[Any, list[torch.Tensor], torch.cuda.Event]:
        copies = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            copies.append(tensor.pin_memory().to(side.device, non_blocking=True))
            return copies[-1]

        # A new thread's current device is 0, and entering or leaving a stream would open a context there.
        if threading.current_thread() is not caller:
            torch.cuda.set_device(side.device)
        with torch.cuda.stream(side):
            moved = map_tensors(copy, batch)
            return moved, copies, side.record_event()

    copying = prefetched(start_copy(batch) for batch in batches)
    try:
        for batch, tensors, copied in copying:
            consumer = torch.cuda.current_stream(side.device)
            consumer.wait_event(copied)
            for tensor in tensors:  # Or the allocator may give this memory to the next copy while it is in use.
                tensor.record_stream(consumer)
            yield batch
    finally:
        copying.close()
