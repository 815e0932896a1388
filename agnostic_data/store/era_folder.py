"""Until its callers have moved."""

from agnostic_data.store.cache import *  # noqa: F403
