"""Until its callers have moved."""

from agnostic_data.storage.urls import *  # noqa: F403
