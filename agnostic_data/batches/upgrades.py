"""Load a state from before a default changed, or name the argument with which it would load."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from agnostic_data.hashing import digest
from agnostic_data.order.order import Order

_MOST_TRIED = 10_000
_TOKENS_MAY_DIFFER = (
    " If version 0.1 saved it, see CHANGELOG.md: pass allow_special=True to the schema if a text spells a special "
    "token, joined=False for pairs under a tokenizer that puts a space before each text, named fields if a response "
    'is empty, filters=[("weight", "not in", [])] if a field such as weight leaves records out, or a list of the '
    "files that were read."
)


def fits_former_streams(order: Order, state: Mapping[str, Any], differing: Collection[str]) -> bool:
    """Whether the state was saved on these streams, before the user added an argument that settles a doubt."""
    if not order.streams or set(differing) != {"corpus"}:
        return False
    choices = [
        order.streams[source].rows._stream._eras.former_fingerprints()
        if source in order.streams
        else [order.layouts[source].table.fingerprint]
        for source in order._sources_begun(state["epoch"], state["rows"])
    ]
    ways = itertools.islice(itertools.product(*choices), _MOST_TRIED)
    return any(digest(way) == state["corpus"] for way in ways)


def upgrade_steps(differing: Collection[str]) -> str:
    """What to add to a refusal, where a default that has changed could be its cause."""
    steps = _TOKENS_MAY_DIFFER if "corpus" in differing else ""
    if "layout" in differing:
        steps += (
            ' If version 0.1 saved it, see CHANGELOG.md: pass side="right" to ad.pad for prompts, and bos=True or '
            "eos=True to the layout for documents that hold their own."
        )
    return steps
