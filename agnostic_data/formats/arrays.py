"""The arrays of a batch, in numpy, torch or JAX: how to reach them, which hold ids, and how large one may be."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, a_type, advise, excerpt, listing

MAX_BYTES = 16 * 2**30  # The limit on arrays that grow faster than the batch that they are made from.
_ENDINGS_WITHOUT_IDS = (
    "segment_ids",
    "seq_idx",
    "positions",
    "position_ids",
    "_position",
    "_segmentation",
    "_mask",
)
_PARTS_WITHOUT_IDS = ("seqlen", "seq_len")  # Attention kernels want these lengths as int32.


def field_of(batch: Mapping[str, Any], *names: str) -> Any:
    """A field that formats call by different `names`."""
    if isinstance(batch, Mapping):
        for name in names:
            if name in batch:
                return checked_array(name, batch[name])
        instead = f"its fields are {listing(batch)}"
    else:
        instead = f"it is {a_type(batch)}"
    raise DataError(
        f"This batch has no {names[0]}; {instead}. Leave {advise('format=')} out, or use a format that keeps it."
    )


def is_array(value: Any) -> bool:
    return _is_torch(value) or hasattr(value, "__array_namespace__")


def checked_array(name: str, array: Any) -> Any:
    if not is_array(array):
        raise DataError(f"{name} is {excerpt(array)}. Pass an array of numpy, torch or JAX.")
    return array


def _is_torch(array: Any) -> bool:
    """This doesn't import torch. If nothing else has imported it, the array can't be a tensor."""
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(array: Any) -> Any:
    return sys.modules["torch"] if _is_torch(array) else array.__array_namespace__()


def arange(like: Any, count: int) -> Any:
    """``arange(count)`` as int32, in the library and on the device of the array `like`."""
    library = library_of(like)
    return library.arange(count, dtype=library.int32, **({"device": like.device} if _is_torch(like) else {}))


def running_max(array: Any) -> Any:
    """The largest value so far, along the last axis."""
    return array.cummax(-1).values if _is_torch(array) else library_of(array).maximum.accumulate(array, axis=-1)


def on_every_device(array: Any) -> Any:
    """Undo any JAX sharding of the last axis, so that the array can serve as the keys.

    On an explicit mesh, one mesh axis can't split both the queries and the keys.
    """
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(array, jax.Array):
        return array
    sharding = jax.typeof(array).sharding
    if len(sharding.spec) < array.ndim or sharding.spec[-1] is None:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec(*sharding.spec[:-1])))


def map_arrays(change: Callable[[str, Any], Any], batch: Any, *, array_type: type = np.ndarray) -> Any:
    """Replace each array in nested dicts, tuples and lists with ``change(name, array)``.

    Args:
        change: Gets the nearest dict key above an array, or "" if there is none, and the array. It returns what takes
            the array's place.
        batch: An array, or any nesting of them. Values that are not arrays are kept as they are.
        array_type: The type that counts as an array, such as `torch.Tensor`.

    >>> map_arrays(lambda name, array: f"{name}: {array.shape}", {"ids": [np.zeros(3)], "use_cache": False})
    {'ids': ['ids: (3,)'], 'use_cache': False}
    """
    return _mapped(change, batch, "", array_type)


def _mapped(change: Callable[[str, Any], Any], node: Any, name: str, array_type: type) -> Any:
    if isinstance(node, array_type):
        return change(name, node)
    if isinstance(node, (tuple, list)):
        # Testing for an array here saves a call, which counts when the batch is small.
        changed = [
            change(name, one) if type(one) is array_type else _mapped(change, one, name, array_type) for one in node
        ]
        return node._make(changed) if hasattr(node, "_make") else type(node)(changed)
    if isinstance(node, Mapping):
        return {key: _mapped(change, value, str(key), array_type) for key, value in node.items()}
    return node


def holds_ids(name: str) -> bool:
    """Whether an integer field holds token ids or labels, which some frameworks want as int64.

    It goes by the name. Positions, segment numbers, masks and lengths hold no ids. Any other field is taken to hold
    them, even one that a transform adds.

    Args:
        name: The field's name, as `map_arrays` gives it.

    >>> holds_ids("chosen_input_ids"), holds_ids("position_ids"), holds_ids("cu_seqlens")
    (True, False, False)
    """
    return not name.endswith(_ENDINGS_WITHOUT_IDS) and not any(part in name for part in _PARTS_WITHOUT_IDS)


def with_id_dtype(batch: Any, dtype: Any) -> Any:
    """The batch with its int32 ids as `dtype`."""
    if dtype == np.int32:
        return batch
    # "i" is int32.
    return map_arrays(lambda name, one: one.astype(dtype) if one.dtype.char == "i" and holds_ids(name) else one, batch)


def check_fits(like: Any, name: str, shape: tuple[int, ...], item_size: int, remedy: str) -> None:
    """Refuse to make an array that is too large. One on an accelerator, or under `jax.jit`, is up to its library.

    Args:
        like: An array on the device where the new one would be.
        name: What the message calls the new array.
        shape: Its shape.
        item_size: The number of bytes in each of its values.
        remedy: What the user can do.
    """
    size = math.prod(shape) * item_size
    if size > MAX_BYTES and "cpu" in str(getattr(like, "device", "")).lower():
        raise DataError(
            f"The {name} would have the shape {shape} and take {-(-size // 2**30):,} GiB, and the limit is "
            f"{MAX_BYTES // 2**30} GiB. {remedy}"
        )
