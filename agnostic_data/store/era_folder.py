"""Until its callers have moved."""

from agnostic_data.store.cache import EraFolder

Shelf = EraFolder
