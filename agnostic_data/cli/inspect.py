"""The command that shows batches."""

import contextlib
from collections.abc import Callable, Iterator
from inspect import signature
from typing import Annotated, Any, get_args

from typer import Option

from agnostic_data.api.batches import Batches, pipeline_of
from agnostic_data.batches.pipeline import Pipeline
from agnostic_data.cli import options
from agnostic_data.errors import DataError, check_choice, listing, suggest
from agnostic_data.formats.masks import Kind
from agnostic_data.inspect.documents import documents_report
from agnostic_data.inspect.dropped import dropped_report
from agnostic_data.inspect.find import SplitSource, find_report
from agnostic_data.inspect.page import check_page_path, write_page
from agnostic_data.inspect.report import GLANCE, DocumentsReport, Extent, Report, StepsReport
from agnostic_data.inspect.steps import steps_report

_KEYS_THAT_LEAVE_OUT = ("select", "unique", "chunk", "concat")  # Items of a concat may have the others.
# The options that do nothing with another option, or without it.
_IDLE = (
    ("with", "dropped", "step num-samples rank device backend sft html document world-size"),
    ("with", "find", "document step max-rows max-display backend device sft dropped html"),
    ("without", "document", "source first-token"),
    ("with", "document", "step num-samples max-rows rank world-size backend device mask"),
)


def inspect(
    target: options.Target,
    tokenizer: options.TokenizerName = None,
    layout: Annotated[str | None, Option(help="Without a config: blocks, pack (the default) or pad.")] = None,
    length: Annotated[int | None, Option(help="Without a config: tokens in a row. By default 512.")] = None,
    batch_size: Annotated[int | None, Option(help="Without a config: rows in a step. By default 8.")] = None,
    extras: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Without a config: extra fields, such as document,score.")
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
    step: Annotated[int, Option(help="The first step to show. -1 is the last.")] = 0,
    num_samples: Annotated[int, Option(min=1, help="How many steps to show, or documents for --find.")] = 10,
    max_rows: Annotated[int, Option(min=0, help="How many rows of each step to show, or documents for --dropped.")] = 3,
    max_display: Annotated[
        int | None, Option(min=1, help="How many tokens to show. By default 20 of a row, or 1,024 of a document.")
    ] = None,
    rank: Annotated[int, Option(help="Show the rows that this rank gets, counting from 0.")] = 0,
    world_size: Annotated[int, Option(min=1, help="How many ranks share each batch.")] = 1,
    backend: Annotated[str, Option(help="Pass the batches through an adapter: numpy, torch or jax.")] = "numpy",
    device: Annotated[str | None, Option(help="The device for --backend, such as cpu or cuda:0.")] = None,
    sft: Annotated[bool, Option("--sft", help="List the tokens where learning starts and stops.")] = False,
    dropped: Annotated[bool, Option("--dropped", help="List what is cut or left out, and no steps.")] = False,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write the report as an HTML page.")] = None,
    mask: Annotated[
        str | None, Option(metavar="KIND", help="For --html: the attention mask to draw, such as prefix.")
    ] = None,
    block: Annotated[int | None, Option(min=1, help="For --mask block_causal: the tokens in a block.")] = None,
    document: Annotated[int | None, Option(metavar="N", help="Show only this document. -1 is the last.")] = None,
    source: Annotated[str | None, Option(metavar="NAME", help="For --document: which source of a mixture.")] = None,
    first_token: Annotated[int, Option(help="For --document: the token to start at. -1 is the last.")] = 0,
    find: Annotated[
        str | None, Option(metavar="TEXT", help="List the documents and steps that hold this text.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show what a model will see, and where it came from."""
    arguments = dict(locals())
    check_choice("--backend", backend, ("numpy", "torch", "jax"))
    kind = _checked_mask(mask, block, html)
    _refuse_idle(arguments)
    if html is not None:
        check_page_path(html)
    sections: dict[str, dict[str, Any]] = {
        "layout": {"kind": layout or "pack", "length": 512 if length is None else length},
        "batches": {"batch_size": 8 if batch_size is None else batch_size},
    }
    if extras:
        sections["batches"]["extras"] = [name.strip() for names in extras for name in names.split(",")]
    inspected = options.Inspected(arguments, sections, (layout, length, batch_size, extras or None) != (None,) * 4)
    config, extent = inspected.config, Extent(max_display, sft)
    report: Report
    if document is not None:
        data = {name: inspected.data(own, split) for name, own in _sources(inspected, split, source).items()}
        report = documents_report(data, split, document, first_token, extent)
    else:
        batches = inspected.batches(split).shard(rank, world_size)
        pipeline = pipeline_of(batches)
        if dropped:
            report = dropped_report(pipeline, max_rows, max_display or GLANCE, inspected.respell)
        elif find is not None:
            report = find_report(pipeline, split, _all_sources(inspected, split), find, num_samples, world_size > 1)
        else:
            draw = _drawer(batches, backend, device)
            drawn = ((number, draw(number)) for number in _steps_to_show(pipeline, step, num_samples))
            report = steps_report(pipeline, drawn, max_rows, config.shown_settings(), html is not None, kind, block)
    if html is not None and isinstance(report, StepsReport | DocumentsReport):
        write_page(html, report, extent)
    inspected.print(report, extent)


def _sources(inspected: options.Inspected, split: str, only: str | None) -> dict[str, Any]:
    """The settings of a split's sources, or of the one that `only` names."""
    sources = inspected.config.sources(split)
    names = sorted(name for name in sources if name)
    if only is not None and only not in names:
        remedy = f"Pass one of {listing(names)}." if names else "It is no mixture: leave --source out."
        raise DataError(f"The split {split!r} has no source {only!r}.{suggest(only, names)} {remedy}")
    return sources if only is None else {only: sources[only]}


def _all_sources(inspected: options.Inspected, first: str) -> Iterator[SplitSource]:
    for split in dict.fromkeys([first, *inspected.config.splits()]):
        for name, source in inspected.config.sources(split).items():
            data = None if split == first else inspected.data(source, split)
            yield SplitSource(split, name, data, any(source.get(key) for key in _KEYS_THAT_LEAVE_OUT))


def _refuse_idle(arguments: dict[str, Any]) -> None:
    parameters = signature(inspect).parameters.values()
    is_given = {one.name.replace("_", "-"): arguments[one.name] != one.default for one in parameters}
    for when, option, idle in _IDLE:
        if is_given[option] == (when == "with") and (name := next(filter(is_given.get, idle.split()), None)):
            raise DataError(f"--{name} does nothing {when} --{option}. Leave it out.")


def _checked_mask(mask: Any, block: int | None, html: str | None) -> Kind | None:
    if mask is not None:
        check_choice("--mask", mask, get_args(Kind))
    if (mask == "block_causal") != (block is not None):
        raise DataError("--block and --mask block_causal go together. Pass --mask block_causal --block 32, or neither.")
    if mask is not None and html is None:
        raise DataError("--mask is drawn on the page, and there is none. Pass --html page.html.")
    return mask


def _steps_to_show(pipeline: Pipeline, step: int, count: int) -> Iterator[int]:
    """They come one at a time, since a stream has to build a step's era to know that the step exists."""
    try:
        first = pipeline.checked_step(step)
    except IndexError as error:
        raise DataError(f"{error} Pass a lower --step, or raise epochs.") from None
    with contextlib.suppress(IndexError):
        for number in range(first, first + count):
            yield pipeline.checked_step(number)


def _drawer(batches: Batches, backend: str, device: str | None) -> Callable[[int], Any]:
    """A function that gives any step's batch as the backend's adapter delivers it.

    It resumes the adapter at each step, so that the adapter does not read ahead into steps that are not shown.
    """
    if backend == "torch":
        import agnostic_torch

        loader = agnostic_torch.dataloader(batches, device=device, rank=0, world_size=1)

        def draw(step: int) -> Any:
            loader.load_state_dict(batches.state_at(step))
            return next(iter(loader))

        return draw
    if backend == "numpy" and device is not None:
        raise DataError("--device needs an adapter. Pass --backend torch or --backend jax.")
    iterator: Any = iter(_jax_dataset(batches, device) if backend == "jax" else batches)

    def draw_from_state(step: int) -> Any:
        iterator.set_state(batches.state_at(step))
        return next(iterator)

    return draw_from_state


def _jax_dataset(batches: Batches, device: str | None) -> Any:
    import agnostic_jax
    import jax  # isort: skip (the adapter says how to install it)

    platform, _, number = (device or "").partition(":")
    try:
        found = jax.devices(platform or None)[int(number or 0)]
    except (RuntimeError, IndexError, ValueError):
        raise DataError(f"--device is {device!r}, but JAX has {jax.devices()}. Pass one, such as cpu:0.") from None
    return agnostic_jax.dataset(batches, jax.sharding.SingleDeviceSharding(found))
