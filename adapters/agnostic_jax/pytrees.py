"""Reach every array in what a `format` returns."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from agnostic_data.adapting import DataError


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
