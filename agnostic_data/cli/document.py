"""`inspect --document`: one document, from each source of a mixture that has it."""

import math
from typing import Any

from agnostic_data.config.pipeline import Pipeline
from agnostic_data.errors import DataError, listing, suggest
from agnostic_data.inspect import terminal
from agnostic_data.inspect.corpora import described_document
from agnostic_data.inspect.display import print_lines
from agnostic_data.inspect.extent import Extent
from agnostic_data.inspect.page import documents_html, write_page
from agnostic_data.inspect.report import Document
from agnostic_data.inspect.sampling import locate_document
from agnostic_data.inspect.text import print_json


def documents_numbered(
    pipeline: Pipeline, split: str, only: str | None, number: int, first_token: int, extent: Extent
) -> list[Document]:
    """`number` is the one that a step's view gives. `only` names the one source to look in."""
    sources = pipeline.sources(split)
    if only is not None:
        names = sorted(name for name in sources if name)
        if only not in names:
            remedy = f"Pass one of {listing(names)}." if names else "It is no mixture: leave --source out."
            raise DataError(f"The split {split!r} has no source {only!r}.{suggest(only, names)} {remedy}")
        sources = {only: sources[only]}
    found, lacking = [], []
    for name, source in sources.items():
        try:
            corpus, index, shown_number = locate_document(pipeline.data(source, split), number)
        except IndexError as error:
            lacking.append(f"{name!r} {error}" if name else f"the split {split!r} {error}")
            continue
        for document in described_document(corpus, index, first_token, extent):
            found.append(document.renamed(name, document.number - index + shown_number))
    if not found:
        raise DataError(f"There is no document {number}: {', and '.join(lacking)}. Pass another --document.")
    return found


def show_documents(documents: list[Document], extent: Extent, html: str | None, as_json: bool) -> None:
    if html is not None:
        write_page(html, documents_html(documents, extent))
    if as_json:
        print_json({"documents": [_as_json(document) for document in documents]})
    else:
        print_lines(lambda paint: terminal.document_lines(documents, extent, paint))


def _as_json(document: Document) -> dict[str, Any]:
    shown = [
        {"first_token": start, "ids": ids, "roles": roles, "text": "".join(texts) if document.has_text else None}
        for start, ids, roles, texts in document.stretches
    ]
    return {
        "document": document.number,
        "source": document.source or None,
        "kind": document.kind,
        **({"side": document.side} if document.side else {}),
        "origin": str(document.origin),
        "tokens": document.num_tokens,
        **{f"{role}_tokens": count for role, count in document.counts.items()},
        "learned_spans": document.learned,
        "columns": {name: _json_value(value) for name, value in document.columns.items()},
        "shown": shown,
    }


def _json_value(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
