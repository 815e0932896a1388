"""Until its callers have moved."""

from agnostic_data.storage.failures import *  # noqa: F403
