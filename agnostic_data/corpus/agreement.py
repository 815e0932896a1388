"""Check that some corpora can be joined, and work out the type, vocabulary and columns of the result."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.schemas.documents import CorpusType
from agnostic_data.store.table import Parts
from agnostic_data.tokenizers.tokenizer import ROLES, Special, Vocabulary

_TEXT = CorpusType("text")
FINISHED_TEXT = CorpusType("text", templated=True)  # Text that has its special tokens in it.


class Traits(NamedTuple):
    """What all the documents of a joined corpus have in common."""

    corpus_type: CorpusType
    vocabulary: Vocabulary
    column_types: dict[str, np.dtype]


def agree(members: list[Parts]) -> Traits:
    """The traits of these corpora once they are joined. Raises a `DataError` if they can't be."""
    labelled = {f"corpus {number} ({member.name})": member for number, member in enumerate(members)}
    return Traits(_corpus_type(labelled), _vocabulary(labelled), _column_types(labelled))


def _shared(aspect: str, values: Iterable[tuple[str, Any]], remedy: str) -> Any:
    """The value that all the members have. It is an error if two differ. None means unknown, and agrees with any."""
    known = [(label, value) for label, value in values if value is not None]
    first_label, first = known[0] if known else ("", None)
    for label, value in known:
        if value != first:
            raise DataError(
                f"Can't join {first_label} and {label}. They differ in {aspect}: {first} and {value}. {remedy}"
            )
    return first


def _corpus_type(members: dict[str, Parts]) -> CorpusType:
    types = {label: member.corpus_type for label, member in members.items()}
    if set(types.values()) == {_TEXT, FINISHED_TEXT}:
        return _TEXT
    remedy = "A layout treats all its documents alike, so give each corpus its own, and join the rows with ad.mix."
    if len({one.sides for one in types.values()}) > 1:
        remedy = "Preferences can't share a batch with other documents, so give each corpus its own Batches."
    _shared("type", ((label, _described(one)) for label, one in types.items()), remedy)
    return next(iter(types.values()))


def _described(corpus_type: CorpusType) -> str:
    kind = f"{corpus_type.kind} preference" if corpus_type.sides == 2 else corpus_type.kind
    return f"{kind} documents" + " with special tokens in them" * corpus_type.templated


def _vocabulary(members: dict[str, Parts]) -> Vocabulary:
    """The joined vocabulary. A member with no tokenizer takes the others' tokenizer, and any special id it lacks."""
    remedy = "Make them with one tokenizer, and the same special ids."
    _shared("tokenizer", ((label, member.tokenizer_hash) for label, member in members.items()), remedy)
    vocabularies = {label: member.vocabulary for label, member in members.items()}
    ids = {}
    for role in ROLES:
        given = [(label, getattr(vocabulary.special, role)) for label, vocabulary in vocabularies.items()]
        ids[role] = _shared(f"{role.upper()} id", given, remedy)
    tokenized = {label: vocabularies[label] for label, member in members.items() if member.tokenizer_hash}
    if not tokenized:
        sizes = [vocabulary.size or 0 for vocabulary in vocabularies.values()]
        return Vocabulary(max(sizes) if all(sizes) else None, Special(**ids), adds_bos=ids["bos"] is not None)
    adds_bos = _shared("whether BOS is added", ((label, one.adds_bos) for label, one in tokenized.items()), remedy)
    size = max(vocabulary.size or 0 for vocabulary in tokenized.values())
    for label, vocabulary in vocabularies.items():
        special_ids = [getattr(vocabulary.special, role) or 0 for role in ROLES]
        if (largest := max((vocabulary.size or 0) - 1, *special_ids)) >= size:
            raise DataError(
                f"Can't join {label}. It has the id {largest:,}, and the tokenizer of {next(iter(tokenized))} "
                f"ends at {size - 1:,}. {remedy}"
            )
    return Vocabulary(size, Special(**ids), adds_bos)


def _column_types(members: dict[str, Parts]) -> dict[str, np.dtype]:
    """The columns that every member has. Whole numbers become floats if another member has floats."""
    kinds = {"b": "booleans", "i": "numbers", "f": "numbers", "O": "strings"}
    kept = {}
    for name in dict.fromkeys(name for member in members.values() for name in member.column_types):
        types = {label: member.column_types[name] for label, member in members.items() if name in member.column_types}
        if len(types) < len(members):
            continue
        held = [(label, kinds[dtype.kind]) for label, dtype in types.items()]
        _shared(f"the column {name!r}", held, "Give it one type in every source, or don't keep it.")
        kept[name] = np.result_type(*set(types.values()))
    return kept
