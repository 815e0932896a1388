"""Helpers that use private names, which contract/ may not import."""

from agnostic_data.api.corpus import documents_of


def notices(corpus):
    """What the corpus's stores count as left out or changed, which `stats` lists."""
    return [
        one.message(origins.files[one.file].label)
        for origins in documents_of(corpus).origins()
        for one in origins.notices
    ]
