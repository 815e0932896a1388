"""Until its callers have moved."""

from agnostic_data.sources.tfrecord import ARRAY_RECORD

__all__ = ["ARRAY_RECORD"]
