"""`inspect --find`: the documents that hold a text, and the steps that they are in."""

from typing import Any, NamedTuple

from agnostic_data.api.batches import Batches
from agnostic_data.api.corpus import Corpus
from agnostic_data.config.pipeline import Pipeline
from agnostic_data.errors import counted
from agnostic_data.inspect.hits import Found, Hit, corpora_of, steps_of_matches
from agnostic_data.inspect.text import near, print_json, visible

_KEYS_THAT_LEAVE_OUT = ("select", "unique", "chunk", "concat")  # Items of a concat may have the others.
_MOST_STEPS = 12  # How many the terminal lists for one document.
_WHY_IN_NO_STEP = {
    "cut": "The document is in these batches, but the match was cut off or is in rows that they don't take.",
    "dropped": "The layout dropped the document, or it is in rows that these batches don't take.",
    "held out": "It is held out, in another split.",
    "left out": "select or unique left the document out, or chunk cut through the match.",
}


class _Search(NamedTuple):
    split: str | None  # None for stored documents that are in no split.
    source: str
    found: Found


def print_found(
    pipeline: Pipeline, batches: Batches, split: str, text: str, max_documents: int, is_shard: bool, as_json: bool
) -> None:
    """Print where a text is. The documents of `split` come first, then those that are held out or left out."""
    searches, streams = _searches(pipeline, batches, split, text)
    shown: list[dict[str, Any]] = []
    for search in searches:
        hits = search.found.hits(max_documents - len(shown))
        in_batches = search.split == split
        steps = steps_of_matches(batches, search.source, hits) if in_batches else [([], []) for _ in hits]
        shown += [_described(hit, search, in_batches, *own) for hit, own in zip(hits, steps, strict=True)]
    counts = [
        {"split": search.split, "source": search.source or None, "num_documents": len(search.found.documents)}
        for search in searches
    ]
    total = sum(len(search.found.documents) for search in searches)
    report = {"text": text, "split": split, "epoch": 0, "num_documents": total, "counts": counts, "documents": shown}
    report["not_searched"] = streams
    return print_json(report) if as_json else _print_report(report, is_shard)


def _searches(pipeline: Pipeline, batches: Batches, split: str, text: str) -> tuple[list[_Search], list[str]]:
    """The searches, and the places of the streams, which can't be searched."""
    own = corpora_of(batches)
    searches, shaped, streams = [], [], []
    for one in dict.fromkeys([split, *pipeline.splits()]):
        for name, source in pipeline.sources(one).items():
            data = own.get(name) if one == split else pipeline.data(source, one)
            if not isinstance(data, Corpus):
                streams.append(_place(one, name))
                continue
            searches.append(_Search(one, name, Found(data, text)))
            if any(source.get(key) for key in _KEYS_THAT_LEAVE_OUT):
                shaped.append(searches[-1])
    views = [search.found for search in searches]
    by_store = {search.found.store: search for search in shaped}
    left_out = [_Search(None, search.source, search.found.left_out(views)) for search in by_store.values()]
    return searches + left_out, streams


def _described(
    hit: Hit, search: _Search, in_batches: bool, steps: list[int], document_steps: list[int]
) -> dict[str, Any]:
    if in_batches:
        status = "in steps" if steps else "cut" if document_steps else "dropped"
    else:
        status = "held out" if search.split else "left out"
    return {
        "split": search.split,
        "source": search.source or None,
        "document": hit.document if search.split else None,
        "origin": str(hit.origin),
        "num_matches": len(hit.matches),
        "first_token": hit.matches[0][0],
        "excerpt": dict(zip(("before", "match", "after"), hit.excerpt, strict=True)),
        "status": status,
        "steps": steps,
        "document_steps": document_steps,
    }


def _print_report(report: dict[str, Any], is_shard: bool) -> None:
    print(visible(f'"{report["text"]}" is in {counted(report["num_documents"], "document")}.'))
    if len(report["counts"]) > 1:
        for count in report["counts"]:
            print(visible(f"  {_place(count['split'], count['source'])}: {count['num_documents']:,}"))
    for place in report["not_searched"]:
        print(visible(f"  {place}: not searched, since it is a stream"))
    for one in report["documents"]:
        document = "A document" if one["document"] is None else f"Document {one['document']}"
        times = f", {one['num_matches']:,} times" if one["num_matches"] > 1 else ""
        print("\n" + visible(f"{document} ({_place(one['split'], one['source'])}), {near(one['origin'])}{times}"))
        print(visible("  {before}>>{match}<<{after}".format_map(one["excerpt"])))
        if is_shard and one["status"] in ("cut", "dropped"):
            print("  In no step of epoch 0 on this rank. To search every rank, leave out --rank and --world-size.")
        elif not one["steps"]:
            print(f"  In no step of epoch 0. {_WHY_IN_NO_STEP[one['status']]}")
        elif one["steps"] == one["document_steps"]:
            print(f"  In {_listed(one['steps'])} of epoch 0.")
        else:
            print(f"  In {_listed(one['steps'])} of epoch 0. The document is in {_listed(one['document_steps'])}.")
    if more := report["num_documents"] - len(report["documents"]):
        print(f"\n{counted(more, 'more document')} not shown. Raise --num-samples to see more.")


def _place(split: str | None, source: str | None) -> str:
    return ", ".join(filter(None, [split or "no split", source and f"source {source}"]))


def _listed(steps: list[int]) -> str:
    more = f" and {len(steps) - _MOST_STEPS:,} more" if len(steps) > _MOST_STEPS else ""
    return f"{'steps' if len(steps) > 1 else 'step'} {', '.join(map(str, steps[:_MOST_STEPS]))}{more}"
