"""Which rows this process builds, and how they become arrays on its devices."""

import copy
import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from agnostic_data import Batches, DataError
from agnostic_data.adapting import Run, batch_spec, check_ranks, map_arrays

NOT_IN_WORKERS = (
    "Arrays on devices can't come from another process. Call mp_prefetch directly on agnostic_jax.dataset(...), and "
    "map after it. For numpy work that the workers should do, pass transform= or format= to ad.Batches."
)


def placement_for(batches: Batches, sharding: Any, pmap: bool) -> "Placement":
    """Choose the placement that `dataset`'s arguments ask for."""
    placement = _chosen_placement(batches, sharding, pmap)
    spec = batch_spec(batches)
    # A resumed stream must not tokenize its first era, so its batches are checked only as they come.
    if not spec.fixed_shapes and not spec.streamed:
        _check_fixed_shapes(placement.local[0])
    return placement


def _check_fixed_shapes(batch: Any) -> None:
    """Refuse a causal model's packing arguments. A masked LM's packed rows have a square mask in their place."""
    if "cu_seq_lens_q" in batch or "cu_seqlens" in batch:
        raise DataError("Packed rows in this format have keys of varying shape. Use the default format.")


def _chosen_placement(batches: Batches, sharding: Any, pmap: bool) -> "Placement":
    if pmap:
        if sharding is not None:
            raise DataError("pmap places the arrays itself. Pass a sharding or pmap=True, not both.")
        return ForPmap(batches)
    if sharding is None and jax.process_count() > 1:
        sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    if isinstance(sharding, NamedSharding):
        return OnMesh(batches, sharding)
    if sharding is None or isinstance(sharding, jax.sharding.SingleDeviceSharding):
        return Placement(batches, sharding)
    raise DataError(f"sharding has type {type(sharding).__name__}. Pass NamedSharding(mesh, PartitionSpec('data')).")


class Placement:
    """Puts the whole batch on one device. Subclasses split it. `local` is the shard that this process builds."""

    uses_devices = True

    def __init__(self, batches: Batches, sharding: Any = None) -> None:
        self.local = self._whole = batches
        self._sharding = sharding
        self._sharing = sorted({device.process_index for device in sharding.device_set}) if sharding else []
        self._spec = batch_spec(batches)
        self._row_axis = self._spec.row_axis
        self._process = os.getpid()  # To notice a fork, which JAX's threads don't survive.

    def __getstate__(self) -> dict[str, Any]:
        if self._sharding is not None:  # Devices can't be pickled.
            raise DataError(NOT_IN_WORKERS)
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned process starts JAX for itself."""
        vars(self).update(state, _process=os.getpid())

    def check_others(self, run: Run) -> None:
        """Refuse to begin if a process that has another share of these batches began with other settings."""
        if len(self._sharing) > 1 and distributed.global_state.client and self._process == os.getpid():
            alone = "pass a sharding over jax.local_devices()"
            check_ranks(self._whole, run, jax.process_index(), self._sharing, _set_default, alone)

    def deliver(self, batch: Any) -> Any:
        """Turn a numpy batch of `local` into what the user gets."""
        if self.uses_devices and self._process != os.getpid():
            raise DataError(
                "This process was forked from one that uses JAX, and JAX can hang after a fork. "
                'Start it with multiprocessing.get_context("spawn"), or iterate over the numpy batches here.'
            )
        return self._map(lambda name, array: self._place(name, _narrowed(name, array)), batch)

    def described(self, describe: Callable[[tuple[int | None, ...], Any], Any]) -> Any:
        """A delivered batch with ``describe(shape, dtype)`` for each array. A size that may vary is None."""

        def description(name: str, array: np.ndarray) -> Any:
            placed = self._place(name, _narrowed(name, array))
            shape: list[int | None] = list(placed.shape)
            row_axis = self._row_axis + placed.ndim - array.ndim  # pmap puts an axis before the rows.
            for axis in range(row_axis, len(shape)):
                sizes = self._spec.row_counts if axis == row_axis else self._spec.widths
                if sizes is None or len(set(sizes)) > 1:
                    shape[axis] = None
            return describe(tuple(shape), placed.dtype)

        return self._map(description, self.local[0])

    def _map(self, change: Callable[[str, np.ndarray], Any], batch: Any) -> Any:
        """Change each array of a batch.

        The core splits only the arrays in dicts, tuples and lists into micro-batches. Those in other pytrees, such as
        dataclasses, are split here.
        """
        if not self._spec.fixed_shapes:
            _check_fixed_shapes(batch)
        accumulate = self._spec.accumulate
        if accumulate is None:
            return map_pytree(change, batch)
        done: set[int] = set()
        map_arrays(lambda _, array: done.add(id(array)), batch)

        def in_micro_batches(name: str, array: np.ndarray) -> Any:
            if id(array) in done:
                return change(name, array)
            if array.ndim == 0 or len(array) % accumulate:
                raise DataError(
                    f"{name or 'An array'} has the shape {array.shape}. accumulate needs a row on its first axis."
                )
            return change(name, array.reshape(accumulate, -1, *array.shape[1:]))

        return map_pytree(in_micro_batches, batch)

    def _place(self, name: str, array: np.ndarray) -> Any:
        return jax.device_put(array, self._sharding)


def _set_default(key: str, value: str) -> str:
    """The value that the first process gave this key in JAX's coordination service, which has no public name."""
    client: Any = distributed.global_state.client
    try:
        client.key_value_set(key, value)
    except jax.errors.JaxRuntimeError:  # It has a value.
        return str(client.key_value_try_get(key))
    return value


def _narrowed(name: str, array: np.ndarray) -> np.ndarray:
    """The array in 32 bits, unless JAX has 64-bit types on. `device_put` would spoil large values in silence.

    Floats may be rounded, but none may become infinite.
    """
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    spoiled = narrow != array if dtype.kind in "iu" else np.isinf(narrow) != np.isinf(array)
    if spoiled.any():
        raise DataError(f"{name or 'An array'} holds values beyond {dtype}. Turn jax_enable_x64 on.")
    return narrow


class OnHost(Placement):
    """Leaves the batch as it is, for a worker to send to the process that has the devices."""

    uses_devices = False

    def deliver(self, batch: Any) -> Any:
        return batch

    def described(self, describe: Callable[[tuple[int | None, ...], Any], Any]) -> None:
        """Nothing, since the process that places the batch describes it."""


class ForPmap(Placement):
    """Gives numpy arrays with a leading axis for this process's devices."""

    uses_devices = False

    def __init__(self, batches: Batches) -> None:
        self._num_devices = jax.local_device_count()
        first = sum(device.process_index < jax.process_index() for device in jax.devices())
        super().__init__(batches)
        self.local = batches.shard(range(first, first + self._num_devices), jax.device_count())
        self._sharing = list(range(jax.process_count()))

    def _place(self, name: str, array: np.ndarray) -> np.ndarray:
        return np.stack(np.split(array, self._num_devices, self._row_axis))


class OnMesh(Placement):
    """Gives global arrays. The mesh cuts the rows into equal shares, and this process builds those that it holds."""

    def __init__(self, batches: Batches, sharding: NamedSharding) -> None:
        super().__init__(batches, sharding)
        self._partitions = tuple(sharding.spec)
        if self._row_axis and self._partitions and self._partitions[0] is not None:
            self._partitions = (None, *self._partitions)  # The axis of micro-batches is not split.
        row_axes, column_axes = (*self._partitions[self._row_axis :], None, None)[:2]

        # Ask JAX which elements this process would hold of an array that has one element for each share.
        self._num_shares = self._num_devices_along(row_axes)
        by_row = sharding.update(spec=PartitionSpec(row_axes))
        held = by_row.addressable_devices_indices_map((self._num_shares,))
        self._own_shares = sorted({index[0].start or 0 for index in held.values() if index})
        self.local = batches.shard(self._own_shares, self._num_shares)
        _check_widths(batches, self._num_devices_along(column_axes))
        self._by_shape: dict[tuple[int, ...], tuple[tuple[int, ...], NamedSharding]] = {}

    def _num_devices_along(self, axes: Any) -> int:
        """Into how many one entry of a `PartitionSpec` splits its axis."""
        if axes is None:
            return 1
        names = axes if isinstance(axes, tuple) else (axes,)
        return math.prod(self._sharding.mesh.shape[name] for name in names)

    def _global(self, name: str, local_shape: tuple[int, ...]) -> tuple[tuple[int, ...], NamedSharding]:
        """The shape and the sharding of the global array of which this process builds `local_shape`."""
        shape = list(local_shape)
        partitions = self._partitions[: len(shape)]
        has_rows = len(shape) > self._row_axis
        if has_rows:
            shape[self._row_axis] = shape[self._row_axis] * self._num_shares // len(self._own_shares)
        uneven = any(size % self._num_devices_along(axes) for size, axes in zip(shape, partitions, strict=False))
        if uneven or not has_rows:
            raise DataError(
                f"{name or 'An array'} has the shape {tuple(shape)}, which {partitions} can't split. Reshape it."
            )
        return tuple(shape), self._sharding.update(spec=PartitionSpec(*partitions))

    def _place(self, name: str, array: np.ndarray) -> jax.Array:
        if array.shape not in self._by_shape:
            self._by_shape[array.shape] = self._global(name, array.shape)
        shape, sharding = self._by_shape[array.shape]
        if shape == array.shape:
            return jax.make_array_from_callback(shape, sharding, array.__getitem__, array.dtype)
        axis = self._row_axis
        rows_per_share = shape[axis] // self._num_shares

        def held_by_device(index: Any) -> np.ndarray:
            """`index` counts global rows, and `array` has only this process's."""
            share = index[axis].start // rows_per_share
            start = self._own_shares.index(share) * rows_per_share
            return array[(*index[:axis], slice(start, start + rows_per_share), *index[axis + 1 :])]

        return jax.make_array_from_callback(shape, sharding, held_by_device, array.dtype)


def _check_widths(batches: Batches, num_devices: int) -> None:
    """Every width that a batch may have must divide among the devices that split the sequence axis."""
    spec = batch_spec(batches)
    if num_devices == 1 or (spec.widths is not None and all(width % num_devices == 0 for width in spec.widths)):
        return
    if spec.widths is not None and set(spec.row_counts) != set(spec.batch_sizes):
        raise DataError(
            f"The sequence axis is split over {num_devices} devices, but the rows are cut to the lengths "
            f"{list(spec.widths)}. Make each of them a multiple of {num_devices}."
        )
    width: Any = "longest"  # As the user passed it to Batches.
    if spec.widths is not None:
        width = "fixed" if len(spec.widths) == 1 else list(spec.widths)
    raise DataError(
        f"The sequence axis is split over {num_devices} devices, but length is {spec.length} and width is {width!r}. "
        f"Make length, and every width in a list, a multiple of {num_devices}."
    )


def map_pytree(change: Callable[[str, np.ndarray], Any], node: Any, name: str = "") -> Any:
    """Replace each numpy array with ``change(name, array)``, where `name` is the nearest key or field above it.

    Unlike `jax.tree.map`, this keeps the order of a dict's keys, and enters dataclasses that are not registered.
    """
    if isinstance(node, np.ndarray):
        return change(name, node)
    if type(node) is dict:
        return {key: map_pytree(change, value, str(key)) for key, value in node.items()}
    if not jax.tree_util.all_leaves([node]):
        children, structure = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
        mapped = [map_pytree(change, child, _name_of(path[0], name)) for path, child in children]
        return jax.tree_util.tree_unflatten(structure, mapped)
    if isinstance(node, Mapping):
        return map_pytree(change, dict(node))
    if isinstance(node, list | tuple):
        return type(node)([map_pytree(change, value, name) for value in node])
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        changed = copy.copy(node)
        for field in dataclasses.fields(node):
            if hasattr(node, field.name):
                object.__setattr__(changed, field.name, map_pytree(change, getattr(node, field.name), field.name))
        return changed
    if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(list(getattr(node, "__dict__", {}).values()))):
        raise DataError(
            f"format returned the type {type(node).__name__}, which is not a pytree, so its arrays can't be placed. "
            "Return a dict or a dataclass, or register the class with jax.tree_util."
        )
    return node


def _name_of(key: Any, otherwise: str) -> str:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return key.name
    return str(key.key) if isinstance(key, jax.tree_util.DictKey) else otherwise
