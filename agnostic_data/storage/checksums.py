"""Until its callers have moved."""

from agnostic_data.storage.folder import *  # noqa: F403
