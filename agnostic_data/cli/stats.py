"""The command that describes a corpus, and what each layout would do with it."""

import math
import warnings
from typing import Annotated, Any

import msgspec
import numpy as np
from typer import Option

from agnostic_data.api.corpus import Corpus, left_out_of, unused_keys_of
from agnostic_data.cli import options
from agnostic_data.cli.advice import respelled
from agnostic_data.cli.dropped import CAUSES, lines_on_rows
from agnostic_data.cli.mistakes import likely_mistakes
from agnostic_data.config.checking import LAYOUTS
from agnostic_data.config.pipeline import Pipeline
from agnostic_data.errors import DataError, DataWarning, counted, listing
from agnostic_data.inspect.corpora import notes_of, shaping
from agnostic_data.inspect.dropped import dropped
from agnostic_data.inspect.report import histogram
from agnostic_data.inspect.runs import build_nothing_ahead
from agnostic_data.inspect.sampling import sample_of
from agnostic_data.inspect.survey import survey
from agnostic_data.inspect.text import near, print_json, print_table, visible
from agnostic_data.inspect.words import describe_era, describe_shaping

_PERCENTILES = (0, 25, 50, 75, 90, 99, 100)
_USUAL_LENGTHS = (512, 2048, 8192)
_FRAMING = ("bos", "eos")
_LOSSES = ("tokens_cut", "tokens_dropped", "documents_split", "documents_dropped")
_LONGEST_BAR = 40
_VIEWS = {"select": "They are not among those selected.", "unique": "They are copies of earlier ones."}


def stats(
    target: options.Target,
    tokenizer: options.TokenizerName = None,
    length: Annotated[
        list[int] | None,
        Option(min=1, metavar="N", help="A row length to try. Repeat it for more. By default 512, 2048 and 8192."),
    ] = None,
    vocab_size: Annotated[
        int | None, Option(min=1, help="The model's vocabulary size, to check that every id is below it.")
    ] = None,
    schema: options.Schema = None,
    limit: options.Limit = None,
    filters: options.Filter = None,
    min_length: options.MinLength = None,
    max_length: options.MaxLength = None,
    unique: options.Unique = False,
    stream: options.AsStream = False,
    cache_dir: options.CacheDir = None,
    settings: options.Settings = None,
    split: options.ConfigSplit = "train",
    as_json: options.AsJson = False,
) -> None:
    """Measure the data, and count all that is left out.

    It shows the lengths of the documents, what each layout would cut, drop or pad, and likely mistakes.
    """
    settings = [*(settings or ()), *options.view_settings(min_length, max_length, unique)]
    # Every layout is tried, but `--set layout.eos=false` needs a whole one to stand in.
    sets_layout = any(setting.startswith("layout.") for setting in settings)
    for_data = {"layout": {"kind": "pad", "length": max(length or _USUAL_LENGTHS)}} if sets_layout else {}
    given = {
        "limit": limit,
        "filters": options.filters_setting(filters),
        "stream": stream or None,
        "cache_dir": cache_dir,
    }
    pipeline = options.pipeline_for(target, tokenizer, given, for_data, schema, settings)
    in_config = options.is_config(target, tokenizer)
    sources = []
    for name, source in pipeline.sources(split).items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            corpus, sample = sample_of(pipeline.data(source, split))
        facts = _describe(corpus, source, length, vocab_size)
        told = [str(warning.message) for warning in caught if issubclass(warning.category, DataWarning)]
        facts["warnings"] = [respelled(text, in_config) for text in told + facts["warnings"]]
        facts["notes"] = [note | {"reason": respelled(note["reason"], in_config)} for note in notes_of(corpus)]
        facts["notes"] += [
            _note(key, _VIEWS[key], lost["documents"], lost["tokens"]) for key, lost in left_out_of(corpus).items()
        ]
        sources.append({"name": name, **sample, **facts})
    run = _run_losses(pipeline, split, in_config)
    for source in sources:
        source["notes"] += _layout_notes(run, source["name"])
    if as_json:
        return print_json({"sources": sources, "run": run})
    for source in sources:
        _show(source)
    if run and "error" in run:
        print(f"warning: The batches can't be built. {visible(run['error'])}")
    elif run:
        for line in lines_on_rows(run, in_config):
            print(visible(line))
    if not any(source["warnings"] for source in sources) and "error" not in (run or {}):
        print("No likely mistakes found.")
    return None


def _note(cause: str, reason: str, documents: int, tokens: int, first: str | None = None) -> dict[str, Any]:
    """A loss of documents or their tokens, in the form that `notes_of` gives."""
    counts = {"count": documents, "unit": "document", "amount": tokens, "amount_unit": "token"}
    return {"cause": cause, **counts, "first": first, "reason": reason}


def _run_losses(pipeline: Pipeline, split: str, in_config: bool) -> dict[str, Any] | None:
    """What the settings' own layout and batches leave out, if they have batches."""
    if "batches" not in pipeline.settings:
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # The report gives the same counts.
            batches = pipeline.batches(split)
            build_nothing_ahead(batches)
            return dropped(batches, max_listed=1, max_ids=0)
    except DataError as error:  # The lengths are of use even so, and may show the remedy.
        return {"sources": [], "error": respelled(str(error), in_config)}


def _layout_notes(run: dict[str, Any] | None, name: str) -> list[dict[str, Any]]:
    return [
        _note(
            one["cause"],
            CAUSES[one["cause"]][1],
            one["documents"],
            one["tokens_cut"] + one["tokens_dropped"],
            one["listed"][0]["origin"],
        )
        for source in (run["sources"] if run else ())
        if source["name"] == name
        for one in source["causes"]
    ]


def _describe(corpus: Corpus, source: dict[str, Any], lengths: list[int] | None, vocab_size: int | None) -> Any:
    """`source` holds the config's settings, and `lengths` are those that the user asked for."""
    layout = source.get("layout", {})
    cut = {"cut": layout["cut"]} if "cut" in layout else {}
    own_length = [layout["length"]] if layout else []
    framing = {key: layout[key] for key in _FRAMING if key in layout}
    percentiles = np.percentile(corpus.lengths, _PERCENTILES, method="nearest").tolist()
    tried = sorted({*(lengths or _USUAL_LENGTHS), *own_length})
    layouts = [
        _try_layout(corpus, kind, length, framing if kind == "blocks" else framing | cut)
        for length in tried
        for kind in LAYOUTS
    ]
    found = survey(corpus, lengths or own_length or tried, **framing, **cut, max_prompt=layout.get("max_prompt"))
    return {
        "documents": len(corpus),
        "tokens": corpus.num_tokens,
        **shaping(corpus),
        "percentiles": dict(zip(_PERCENTILES, percentiles, strict=True)),
        "histogram": histogram(corpus.lengths),
        "layouts": layouts,
        "unused_keys": unused_keys_of(corpus),
        "skipped": [record._asdict() for record in corpus.skipped],
        "warnings": likely_mistakes(corpus, found, vocab_size),
    }


def _try_layout(corpus: Corpus, kind: str, length: int, framing: dict[str, Any]) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # The table gives the same counts.
            rows = LAYOUTS[kind](corpus, length, **framing)
    except DataError as error:
        return {"layout": kind, "length": length, "rows": 0, "error": str(error)}
    return {"layout": kind, "length": length, "rows": len(rows), **msgspec.structs.asdict(rows.stats)}


def _show(source: dict[str, Any]) -> None:
    name = f"{visible(source['name'])}: " if source["name"] else ""
    name += describe_era(source)
    print(f"{name}{source['documents']:,} documents, {source['tokens']:,} tokens{visible(describe_shaping(source))}\n")
    print_table(["percentile", *map(str, source["percentiles"])], [["tokens", *source["percentiles"].values()]])
    print()
    _show_histogram(source["histogram"])
    print()
    _show_layouts(source["layouts"])
    print()
    if source["notes"]:
        print("Left out or handled:", *(f"  {visible(_note_in_words(note))}" for note in source["notes"]), sep="\n")
    if source["unused_keys"]:
        print(f"Unused keys: {visible(listing(source['unused_keys'], 40))}")
    for text in source["warnings"]:
        print(f"warning: {visible(text)}")


def _note_in_words(note: dict[str, Any]) -> str:
    amount = f"{counted(note['amount'], note['amount_unit'])} in " if note.get("amount") else ""
    first = f", first at {near(note['first'])}" if note["first"] else ""
    return f"{note['cause']}: {amount}{counted(note['count'], note['unit'])}{first}: {note['reason']}"


def _show_histogram(bins: list[tuple[int, int, int]]) -> None:
    most = max(count for _, _, count in bins)
    bars = [(low, high, count, "#" * math.ceil(_LONGEST_BAR * count / most)) for low, high, count in bins]
    print_table(("from", "to", "documents", ""), bars)


def _show_layouts(layouts: list[dict[str, Any]]) -> None:
    rows = []
    for layout in layouts:
        fill = f"{layout['fill']:.2%}" if layout["rows"] else ""
        rows.append((layout["length"], layout["layout"], layout["rows"], fill, *map(layout.get, _LOSSES)))
    print_table(("length", "layout", "rows", "fill", *(loss.replace("_", " ") for loss in _LOSSES)), rows)
    for error in dict.fromkeys(layout["error"] for layout in layouts if "error" in layout):
        if "gives no rows" not in error:  # The table shows that much.
            print(f"Refused: {visible(error.partition('. ')[0])}.")
