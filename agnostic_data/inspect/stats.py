"""Gather the report of a corpus's lengths, of what each layout would do with it, and of likely mistakes."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agnostic_data.batches.pipeline import Pipeline
from agnostic_data.batches.progress import Usage
from agnostic_data.errors import DataError, DataWarning, advise
from agnostic_data.inspect.dropped import Respell, dropped_report
from agnostic_data.inspect.report import Amount, Drawn, Phase, Recipe, Refusal, SourceStats, StatsReport, Tally, Trial
from agnostic_data.inspect.sources import contents_of, histogram, sample_of, tallies_of
from agnostic_data.layouts.frame import first_token, frame_for, trim_for
from agnostic_data.layouts.held import find_held
from agnostic_data.layouts.layout import Plan
from agnostic_data.order.mix import Mixture
from agnostic_data.order.stream import Eras
from agnostic_data.store.documents import Documents

USUAL_LENGTHS = (512, 2048, 8192)
_TRIED_WITH = ("bos", "eos", "cut", "multiple_of", "max_segments")  # The options that trials take from a config.
_PERCENTILES = (0, 25, 50, 75, 90, 99, 100)
_VIEWS = {"select": "They are not among those selected.", "unique": "They are copies of earlier ones."}
# Shares below these are usual, and earn no warning.
_MANY_UNKNOWN = 0.01
_MANY_CUT = 0.05


def source_stats(
    name: str,
    read: Callable[[], Documents | Eras],
    options: Mapping[str, Any],
    layouts: Mapping[str, Callable[..., Plan]],
    lengths: Sequence[int] | None,
    vocab_size: int | None,
    respell: Respell,
) -> SourceStats:
    """Measure one source. This reads every token.

    Args:
        name: Its name in a mixture.
        read: Gives its data. What that warns of goes into the report.
        options: Those of its own layout, if it has one.
        layouts: The layouts to try. Each takes documents, a length and options, and ignores those that it lacks.
        lengths: Those that the user asked to try.
        vocab_size: The model's, if it is known.
        respell: For warnings and reasons.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        documents, sample = sample_of(read())
    told: list[object] = [warning.message for warning in caught if issubclass(warning.category, DataWarning)]
    own_length = [options["length"]] if options else []
    tried = sorted({*(lengths or USUAL_LENGTHS), *own_length})
    trials = [_trial(documents, kind, plan, length, options) for length in tried for kind, plan in layouts.items()]
    told += _likely_mistakes(documents, lengths or own_length or tried, options, vocab_size)
    tallies, left_out = tallies_of(documents), documents.left_out()
    for tally in tallies:
        tally.reason = respell(tally.reason)
    for view in dict.fromkeys(view for view, _ in left_out):
        tallies.append(_tally(view, _VIEWS[view], left_out[view, "documents"], left_out[view, "tokens"]))
    sizes = documents.lengths(0, documents.num_documents)
    return SourceStats(
        name=name,
        sample=sample,
        contents=contents_of(documents),
        percentiles=dict(zip(_PERCENTILES, np.percentile(sizes, _PERCENTILES, method="nearest").tolist(), strict=True)),
        histogram=histogram(sizes),
        layouts=trials,
        unused_keys=documents.unused_keys(),
        skipped=documents.skipped(),
        warnings=list(map(respell, told)),
        notes=tallies,
    )


def stats_report(sources: list[SourceStats], build: Callable[[], Pipeline] | None, respell: Respell) -> StatsReport:
    """Add what the config's own layout and batches leave out, if it has batches to `build`."""
    if build is None:
        return StatsReport(sources, None)
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # The report gives the same counts.
            run = dropped_report(pipeline := build(), max_listed=1, max_ids=0, respell=respell)
    except DataError as error:  # The lengths are of use even so, and may show the remedy.
        return StatsReport(sources, Refusal(respell(error)))
    causes = {source.name: source.causes for source in run.sources}
    for source in sources:
        source.notes += [
            _tally(one.cause, one.reason, one.documents, one.tokens_cut + one.tokens_dropped, str(one.listed[0].origin))
            for one in causes.get(source.name, ())
        ]
    return StatsReport(sources, run, _recipe(pipeline.mixture) if pipeline.mixture else None)


def _recipe(mixture: Mixture) -> Recipe:
    interleaving, end = mixture.interleaving, mixture.num_rows

    def between(start: int, stop: int | None) -> Phase:
        names, drawn = list(mixture.plans), {}
        if stop is None:
            weights = dict(interleaving.phases[-1].weights)
            drawn = {names[number]: Drawn(weight / sum(weights.values())) for number, weight in weights.items()}
            return Phase(start, None, None, drawn)
        for name, before, after in zip(names, interleaving.counts(start), interleaving.counts(stop), strict=True):
            if rows := after - before:
                plan = mixture.plans[name]
                drawn[name] = Drawn(rows / (stop - start), *Usage.of(plan, rows) if isinstance(plan, Plan) else (rows,))
        tokens = [one.tokens for one in drawn.values()]
        return Phase(start, stop - start, None if None in tokens else sum(filter(None, tokens)), drawn)

    starts = [phase.first_row for phase in interleaving.phases]
    return Recipe(list(map(between, starts, [*starts[1:], end])), between(0, end) if end else None)


def _tally(cause: str, reason: str, documents: int, tokens: int, first: str | None = None) -> Tally:
    return Tally(cause, documents, "document", first, reason, Amount(tokens, "token"))


def _trial(
    documents: Documents, kind: str, plan: Callable[..., Plan], length: int, options: Mapping[str, Any]
) -> Trial:
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # The table gives the same counts.
            planned = plan(documents, length, **{key: options[key] for key in _TRIED_WITH if key in options})
    except DataError as error:
        return Trial(kind, length, error=str(error))
    return Trial(kind, length, planned.num_rows, planned.stats)


def _likely_mistakes(
    documents: Documents, lengths: Sequence[int], options: Mapping[str, Any], vocab_size: int | None
) -> Iterator[str]:
    """A warning with its remedy for each mistake that rows of these lengths would train on without an error."""
    info, cut = documents.info, options.get("cut", "end")
    special, kind = info.vocabulary.special, info.corpus_type.kind
    frame = frame_for(
        info, options.get("bos", "auto"), options.get("eos", "auto"), None, options.get("max_prompt"), cut
    )
    trim = trim_for(info, cut, None, lambda: first_token(documents))
    held = find_held(documents, frame, joined=False).flags
    largest_id = max(frame.bos or 0, frame.eos or 0, frame.pad)
    without_eos = unknown_tokens = 0
    cut_replies = dict.fromkeys(lengths if kind in ("pair", "chat") else (), 0)
    for numbers, ((ids, offsets), *_) in documents.scan():
        sizes = np.diff(offsets)
        largest_id = max(largest_id, int(ids.max(initial=0)))
        owners_of_eos = offsets.searchsorted(np.flatnonzero(ids == special.eos), "right")
        without_eos += int(np.count_nonzero(sizes)) - len(np.unique(owners_of_eos))
        if special.unk not in (special.eos, special.bos):  # GPT-2 and SmolLM2 name another token as their unknown one.
            unknown_tokens += int((ids == special.unk).sum())
        for length in cut_replies:
            spans = trim.framed(documents, frame, numbers, sizes, length, False, held).learned().nonempty()
            cut_replies[length] += len(np.unique(spans.owners[spans.stops > length]))

    of_all = f"of {documents.num_documents:,} documents"
    if frame.eos is None and kind != "prompt" and without_eos > documents.num_documents / 2:
        remedy = (
            "Use a tokenizer that has one."
            if special.eos is None
            else f"Pass {advise(eos=True)}, or fix the chat template."
        )
        yield f"{without_eos:,} {of_all} have no EOS, so nothing teaches the model to write one. {remedy}"
    if unknown_tokens > _MANY_UNKNOWN * documents.num_tokens:
        yield f"{unknown_tokens / documents.num_tokens:.1%} of the tokens are unknown. Use another tokenizer."
    for length, count in cut_replies.items():
        if count > _MANY_CUT * documents.num_documents:
            yield f"At length {length:,}, {count:,} {of_all} have their replies truncated. Raise length."
    if vocab_size is not None and largest_id >= vocab_size:
        remedy = f"Give the model {largest_id + 1:,} or more."
        yield f"The id {largest_id:,} is beyond a vocabulary of {vocab_size:,}. {remedy}"
