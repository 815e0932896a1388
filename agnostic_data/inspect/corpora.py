"""Facts about a corpus that the inspector needs, and that no public method gives."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from agnostic_data.api.corpus import Corpus, origins_of
from agnostic_data.inspect.extent import Extent
from agnostic_data.inspect.report import Document
from agnostic_data.sources.rereading import lines_before
from agnostic_data.store.origins import RECORDS_PER_MEMBER, Origins

_TYPE_NAMES = {"b": "boolean", "i": "integer", "f": "float", "O": "text"}
_DROPPING_TOPICS = ("filters", "map")


def column_types_of(corpus: Corpus) -> dict[str, str]:
    """Each column's name, and what it holds."""
    return {name: _TYPE_NAMES[dtype.kind] for name, dtype in corpus._table.parts.column_types.items()}


def notes_of(corpus: Corpus) -> list[dict[str, Any]]:
    """What was left out or handled when the corpus's stores were made: a count for each cause, and its first case."""
    notes: dict[str, dict[str, Any]] = {}
    for origins in origins_of(corpus):
        cases = [
            ("on_error" if one.is_record else "not a record", one.file, one.line, one.text, 1, "", 0)
            for one in origins.remarks
        ]
        cases += [
            (one.topic, one.file, one.line, one.text, one.num_records, one.unit, one.amount) for one in origins.notices
        ]
        for cause, file, line, text, count, unit, amount in cases:
            if cause not in notes:
                noun = "line" if cause == "not a record" else "record"
                first = _place(origins, file, line)
                notes[cause] = {"cause": cause, "count": 0, "unit": noun, "first": first, "reason": text}
            notes[cause]["count"] += count
            if unit:
                notes[cause] |= {"amount": notes[cause].get("amount", 0) + amount, "amount_unit": unit}
    return list(notes.values())


def _place(origins: Origins, file: int, line: int) -> str:
    first = next((origin for origin in origins.slices if origin.file == file), None)
    return f"{origins.files[file].label}:{line + (lines_before(origins.files[file], first.slice) if first else 0)}"


def _file_starts(corpus: Corpus) -> list[tuple[int, str]]:
    """The number of each source file's first record, and the file's name, in order."""
    starts = []
    for member, lineage in enumerate(corpus._table.parts.lineages):
        if origins := lineage.origins:
            firsts = {origin.file: origin.first_record for origin in reversed(origins.slices)}
            own = [(origins.files[file].label, first) for file, first in sorted(firsts.items())]
        else:
            own = lineage.member.token_files
        starts += [(member * RECORDS_PER_MEMBER + first, name) for name, first in own]
    return starts


def files_of(corpus: Corpus) -> list[str]:
    """The files that the corpus's stores were made from. A view may hold nothing of some of them."""
    return [name for _, name in _file_starts(corpus)]


def records_by_file(corpus: Corpus) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each file's name, the documents that came from it, and the numbers of their records within it."""
    table, starts = corpus._table, _file_starts(corpus)
    records, _ = table.parts.records_and_lines(table.roots(np.arange(len(corpus))))
    order = np.argsort(records, kind="stable")
    edges = records[order].searchsorted([first for first, _ in starts[1:]])
    for (first, name), documents in zip(starts, np.split(order, edges), strict=True):
        yield name, documents, records[documents] - first


def shaping(corpus: Corpus) -> dict[str, Any]:
    """A corpus's columns, and how many records were dropped on purpose."""
    dropped = {note["cause"]: note["count"] for note in notes_of(corpus) if note["cause"] in _DROPPING_TOPICS}
    return {"columns": column_types_of(corpus), "dropped_records": dropped}


def described_document(corpus: Corpus, document: int, first_token: int, extent: Extent) -> list[Document]:
    """What `Corpus.show` shows."""
    from agnostic_data.inspect.documents import described  # It imports rich, which is slow to load.

    return described(corpus._table, document, first_token, extent)
