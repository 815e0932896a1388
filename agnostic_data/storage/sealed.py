"""Until its callers have moved."""

from agnostic_data.storage.checked import *  # noqa: F403
