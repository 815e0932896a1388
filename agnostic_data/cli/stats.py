"""The command that describes a corpus, and what each layout would do with it."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from agnostic_data.api.batches import pipeline_of
from agnostic_data.api.corpus import Corpus
from agnostic_data.api.layouts import rows_of
from agnostic_data.cli import options
from agnostic_data.config.checking import LAYOUTS, arguments_of
from agnostic_data.errors import DataError
from agnostic_data.inspect.report import Extent, Refusal
from agnostic_data.inspect.stats import USUAL_LENGTHS, source_stats, stats_report
from agnostic_data.layouts.layout import Plan
from agnostic_data.store.documents import Documents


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
    arguments = dict(locals())
    # Every layout is tried, but `--set layout.eos=false` needs a whole one to stand in.
    sets_layout = any(setting.startswith("layout.") for setting in settings or ())
    sections = {"layout": {"kind": "pad", "length": max(length or USUAL_LENGTHS)}} if sets_layout else {}
    inspected = options.Inspected(arguments, sections)
    layouts = {kind: functools.partial(_plan, make) for kind, make in LAYOUTS.items()}
    sources = []
    for name, own in inspected.config.sources(split).items():
        read = functools.partial(inspected.data, own, split)
        sources.append(source_stats(name, read, own.get("layout", {}), layouts, length, vocab_size, inspected.respell))
    build = (lambda: pipeline_of(inspected.batches(split))) if "batches" in inspected.config.settings else None
    inspected.print(report := stats_report(sources, build, inspected.respell), Extent())
    if isinstance(report.run, Refusal):
        raise DataError(f"The batches can't be built. {report.run.error}")


def _plan(make: Callable[..., Any], documents: Documents, length: int, **settings: Any) -> Plan:
    own = {key: value for key, value in settings.items() if key in arguments_of(make)}
    plan = rows_of(make(Corpus(documents), length, **own))
    assert isinstance(plan, Plan)  # Only a stream's rows have none.
    return plan
