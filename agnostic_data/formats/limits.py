"""The limit on arrays that grow faster than the batch that they are made from."""

import math
from typing import Any

from agnostic_data.errors import DataError

MAX_BYTES = 16 * 2**30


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
