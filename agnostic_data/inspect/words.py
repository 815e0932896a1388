"""The phrases that the terminal and the page share."""

from typing import Any

from agnostic_data.errors import counted, excerpt
from agnostic_data.inspect.extent import Extent
from agnostic_data.inspect.report import Document
from agnostic_data.inspect.text import near

_MOST_SPANS = 12


def describe_source(source: dict[str, Any]) -> str:
    name = f"{source['name']}: " if source["name"] else ""
    if "documents" not in source:
        return f"{name}a stream of {counted(source['eras'], 'era')}, which has no row in the last step shown"
    sizes = ", ".join(counted(source[f"{noun}s"], noun) for noun in ("document", "token", "row"))
    sizes += f" ({source['fill']:.1%} full){describe_shaping(source)}"
    if name and "drawn" in source:
        sizes += "; {rows:,} rows ({epochs:.2f} epochs) drawn by the last step shown".format(**source["drawn"])
    return f"{name}{describe_era(source)}{sizes}"


def describe_counts(counts: dict[str, Any]) -> str:
    special = ", ".join(f"{role} {count:,}" for role, count in counts["special_tokens"].items() if role != "pad")
    tokens = counted(counts["tokens"], "token")
    tokens += ", {trained_tokens:,} learned, {padding_tokens:,} padding".format(**counts)
    return f"{tokens}; {special}" if special else tokens


def describe_shaping(source: dict[str, Any]) -> str:
    """What `shaping` found, as words to follow a source's size. It is empty if there is nothing to say."""
    columns = ", ".join(f"{name} ({kind})" for name, kind in source["columns"].items())
    dropped = [f"; {counted(count, 'record')} dropped by {cause}" for cause, count in source["dropped_records"].items()]
    return (f"; columns: {columns}" if columns else "") + "".join(dropped)


def describe_era(source: dict[str, Any]) -> str:
    """Words to go before a stream's figures, which are those of one era. They are empty for a corpus."""
    return f"a stream of {counted(source['eras'], 'era')}, whose era {source['era']:,} has " if "era" in source else ""


def document_title(document: Document) -> str:
    source = f" of {document.source}" if document.source else ""
    return f"Document {document.number}{source} ({', '.join(filter(None, (document.kind, document.side)))})"


def describe_document(document: Document) -> list[tuple[str, str]]:
    """A label and a phrase for each fact about the whole document."""
    roles = ", ".join(f"{count:,} {role}" for role, count in document.counts.items() if count)
    facts = [("origin", near(document.origin)), ("tokens", f"{document.num_tokens:,}: {roles}" if roles else "none")]
    if document.learned not in ([], [(0, document.num_tokens)]):
        spans = ", ".join(f"{start}-{stop - 1}" for start, stop in document.learned[:_MOST_SPANS])
        more = len(document.learned) - _MOST_SPANS
        facts.append(("learned", f"{spans} and {counted(more, 'more span')}" if more > 0 else spans))
    return facts + [("column", f"{name} = {excerpt(value, 200)}") for name, value in document.columns.items()]


def describe_cut(document: Document, extent: Extent) -> str:
    """What is left out of the document's view, and how to see it. It is empty if nothing is."""
    if extent.sft or not document.num_tokens:  # With `sft`, the view itself marks each gap.
        return ""
    if not document.stretches:
        return f"It ends before that token. Pass a lower {extent.option('first_token')} to see it."
    start, ids, *_ = document.stretches[0]
    stop, length = start + len(ids), document.num_tokens
    if len(ids) == length:
        return ""
    cut = f"These are tokens {start:,} to {stop - 1:,} of {length:,}."
    if stop == length:
        return cut
    more, rest = extent.option("first_token", stop), extent.option("max_display", length - start)
    return f"{cut} Pass {more} for the next ones, or {rest} for all the rest."
