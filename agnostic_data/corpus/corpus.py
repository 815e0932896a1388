"""Until its callers have moved."""

from agnostic_data.api.corpus import Corpus, fingerprint_of, left_out_of, origins_of, unused_keys_of  # noqa: F401
