"""agnostic-data's batches as a Grain dataset of global `jax.Array`s.

Start reading at datasets.py. placement.py decides which rows this process builds, and puts them on its devices.
"""

try:
    import jax  # noqa: F401, I001 (first, so that the error names it)
    import grain  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'{error.name} is not installed. In your clone of agnostic-data, run: pip install ".[jax]"', name=error.name
    ) from None

from agnostic_jax.datasets import dataset

__all__ = ["dataset"]
