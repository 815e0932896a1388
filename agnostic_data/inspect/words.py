"""The phrases that reports and their drawings share."""

from typing import Any

import numpy as np

from agnostic_data.errors import counted, excerpt
from agnostic_data.inspect.report import Contents, Counts, Document, Extent, Sample, Source
from agnostic_data.inspect.text import near

# Each cause's short name, and what it means.
CAUSES = {
    "too_long": ("too long", "They don't fit in a row, and overflow is set to drop them."),
    "no_target_left": ("no target left", "Once they were cut to fit, nothing was left to learn, so they were dropped."),
    "no_target": ("nothing to learn", "They have no token to learn, however long the rows are."),
    "other_side": ("other side lost", "Each is one side of a preference whose other side is dropped or empty."),
    "truncated": ("truncated", "They don't fit in a row, so their ends were cut off."),
    "cut_start": ("start of prompt cut", "They don't fit in a row, and cut is set to take the start of the prompt."),
    "max_prompt": ("over max_prompt", "Their prompts are longer than max_prompt allows."),
    "max_response": ("over max_response", "Their responses are longer than max_response allows."),
    "stride": ("between rows", "The stride is longer than a row, so some tokens fall between rows."),
    "tail": ("tail of blocks", "These tokens come after the last row, and are too few for another."),
    "empty": ("empty", "They have no tokens."),
}
BEFORE_LAYOUT = {
    "on_error": ("record", "skipped as bad"),
    "filters": ("record", "dropped by filters"),
    "map": ("record", "dropped by map"),
    "no_reply": ("record", "left out for having no reply to learn"),
    "max_tokens": ("record", "cut to the latest turns by max_tokens"),
    "view": ("stored document", "left out by select, unique or splits"),
}
WHY_IN_NO_STEP = {
    "cut": "The document is in these batches, but the match was cut off or is in rows that they don't take.",
    "dropped": "The layout dropped the document, or it is in rows that these batches don't take.",
    "held out": "It is held out, in another split.",
    "left out": "select or unique left the document out, or chunk cut through the match.",
}
_MOST_SPANS = 12
_MOST_NUMBERS = 4  # How many are shown of a token's row of numbers.


def named(source: str | None, sample: Sample | None = None) -> str:
    """Words to go before a source's figures: its name in a mixture, and for a stream the era that they describe."""
    era = f"a stream of {counted(sample.eras, 'era')}, whose era {sample.era:,} has " if sample else ""
    return f"{source}: {era}" if source else era


def place(split: str | None, source: str | None) -> str:
    return ", ".join(filter(None, [split or "no split", source and f"source {source}"]))


def describe_source(source: Source) -> str:
    if (contents := source.contents) is None:
        eras = counted(source.sample.eras if source.sample else 0, "era")
        return f"{named(source.name)}a stream of {eras}, which has no row in the last step shown"
    sizes = f"{counted(contents.documents, 'document')}, {counted(contents.tokens, 'token')}, "
    sizes += f"{counted(source.rows or 0, 'row')} ({source.fill:.1%} full){describe_shaping(contents)}"
    if source.name and source.drawn:
        sizes += f"; {source.drawn.rows:,} rows ({source.drawn.epochs:.2f} epochs) drawn by the last step shown"
    return named(source.name, source.sample) + sizes


def describe_counts(counts: Counts) -> str:
    special = ", ".join(f"{role} {count:,}" for role, count in counts.special_tokens.items() if role != "pad")
    tokens = f"{counted(counts.tokens, 'token')}, {counts.trained_tokens:,} learned, {counts.padding_tokens:,} padding"
    return f"{tokens}; {special}" if special else tokens


def describe_shaping(contents: Contents) -> str:
    """Words to follow a source's size. They are empty if there is nothing to say."""
    columns = ", ".join(f"{name} ({kind})" for name, kind in contents.columns.items())
    dropped = [f"; {counted(count, 'record')} dropped by {cause}" for cause, count in contents.dropped_records.items()]
    return (f"; columns: {columns}" if columns else "") + "".join(dropped)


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
    facts += [("column", f"{name} = {excerpt(value, 200)}") for name, value in document.columns.items()]
    return facts + [
        ("column", f"{name} has a value for each token, and {token_value(value)} for an added EOS")
        for name, value in document.eos_values.items()
    ]


def token_value(value: Any) -> str:
    """What a token column holds for one token.

    >>> token_value(0.123456), token_value(np.arange(50_000, 50_008))
    ('0.1235', '[50000 50001 50002 50003 ...]')
    """
    if np.ndim(value):
        return f"[{' '.join(map(token_value, value[:_MOST_NUMBERS]))}{' ...' * (len(value) > _MOST_NUMBERS)}]"
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)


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
