"""`inspect --dropped`: put into words what never reaches a batch, and which setting would keep it."""

from typing import Any

from agnostic_data.api.batches import Batches
from agnostic_data.cli.advice import as_settings, respelled
from agnostic_data.errors import counted
from agnostic_data.inspect.dropped import dropped
from agnostic_data.inspect.text import near, print_json, print_table, visible
from agnostic_data.inspect.words import describe_era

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
_BEFORE_LAYOUT = {
    "on_error": ("record", "skipped as bad"),
    "filters": ("record", "dropped by filters"),
    "map": ("record", "dropped by map"),
    "no_reply": ("record", "left out for having no reply to learn"),
    "max_tokens": ("record", "cut to the latest turns by max_tokens"),
    "view": ("stored document", "left out by select, unique or splits"),
}


def show_dropped(batches: Batches, in_config: bool, max_listed: int, max_display: int, as_json: bool) -> None:
    """Print the report. `in_config` says whether settings are spelled as a config's keys, or as options."""
    report = dropped(batches, max_listed, max_display)
    for source in report["sources"]:
        for record in (record for group in source["before_layout"] for record in group["listed"]):
            record["reason"] = respelled(record["reason"], in_config)
        for cause in source["causes"]:
            cause["reason"] = CAUSES[cause["cause"]][1]
    if as_json:
        return print_json(report)
    for number, source in enumerate(report["sources"]):
        print(end="\n" if number else "")
        _show_source(source, in_config)
    if lines := lines_on_rows(report, in_config):
        print("", *map(visible, lines), sep="\n")
    elif not any(source["causes"] or source["before_layout"] for source in report["sources"]):
        is_sample = any("era" in source for source in report["sources"])
        print("Nothing is lost in what was read." if is_sample else "Nothing is lost.")
    return None


def _show_source(source: dict[str, Any], in_config: bool) -> None:
    name = f"{visible(source['name'])}: " if source["name"] else ""
    size = f"{counted(source['documents'], 'document')} and {counted(source['tokens'], 'token')}"
    rows = f"{counted(source['rows'], 'row')} of {source['length']:,}"
    print(f"{name}{describe_era(source)}{size}, which {source['layout']} puts in {rows}.")
    for group in source["before_layout"]:
        unit, fate = _BEFORE_LAYOUT.get(group["cause"], ("record", f"left out or cut ({visible(group['cause'])})"))
        print(f"Before the layout: {counted(group['count'], unit)} {fate}.")
        for record in group["listed"]:
            print(visible(f"  {near(record['origin'])}: {record['reason']}"))
        if group["cause"] == "on_error":
            _show_rest(group["count"], group["listed"])
    if not source["causes"]:
        print("The layout keeps every token.")
        return
    if source["reshuffle"]:
        print("These are the first epoch's losses. With reshuffle, each epoch loses other tokens.")
    totals = source["totals"]
    counts = ("documents", "tokens_cut", "tokens_dropped")
    table = [(CAUSES[cause["cause"]][0], *(cause[count] for count in counts)) for cause in source["causes"]]
    num_documents = totals["documents_cut"] + totals["documents_dropped"] + totals["documents_empty"]
    table.append(("in all", num_documents, totals["tokens_cut"], totals["tokens_dropped"]))
    print()
    print_table(("cause", "documents", "tokens cut", "tokens dropped"), table)
    for cause in source["causes"]:
        _show_cause(cause, in_config)


def _show_cause(cause: dict[str, Any], in_config: bool) -> None:
    print(f"\n{CAUSES[cause['cause']][0].capitalize()}: {counted(cause['documents'], 'document')}. {cause['reason']}")
    if cause["keep"]:
        print(f"To keep them whole, pass {as_settings('layout', cause['keep'], in_config)}.")
    else:
        print("No length would keep them. Mend their records, or take them out.")
    for entry in cause["listed"]:
        place = f"document {entry['document']}, {visible(near(entry['origin']))}"
        print(f"  {place}: {_loss(entry)}" if entry["length"] else f"  {place}")
        if entry["ids"]:
            more = "..." if entry["tokens_lost"] > len(entry["ids"]) else ""
            print(f'    lost: "{visible(entry["text"])}"{more}')
        if entry["keep"] != cause["keep"]:
            setting = as_settings("layout", entry["keep"], in_config)
            print(f"    kept whole by {setting}" if entry["keep"] else "    no length would keep it")
    _show_rest(cause["documents"], cause["listed"])


def _loss(entry: dict[str, Any]) -> str:
    length = counted(entry["length"], "token")
    if not entry["tokens_lost"]:
        return f"loses only the EOS after its {length}"
    if entry["tokens_lost"] == entry["length"]:
        return f"loses all {length}"
    where = f"from token {entry['stretches'][0][0]:,}"
    if entry["num_stretches"] > 1:
        where = f"in {entry['num_stretches']:,} stretches, the first {where}"
    return f"loses {entry['tokens_lost']:,} of {length}, {where}"


def _show_rest(count: int, listed: list[Any]) -> None:
    if count > len(listed):
        print(f"  {count - len(listed):,} not listed. To list them all, pass --max-rows {count}.")


def lines_on_rows(report: dict[str, Any], in_config: bool) -> list[str]:
    """A line for each reason why rows that were laid out are in no step."""
    lines = [
        f"The mixture leaves out {source['rows_not_drawn']:,} of the {counted(source['rows'], 'row')} of "
        f"{source['name']!r}. To draw more of them, raise its weight or make the mixture longer."
        for source in report["sources"]
        if source["rows_not_drawn"]
    ]
    if last := report["last"]:
        rows = counted(last["rows"], "row")
        left_out = f"{rows} of the first epoch{_held(last)}" if last["exact"] else f"up to {rows} in each epoch"
        remedy = as_settings("batches", {"last": "pad"}, in_config)
        lines.append(f"Dropping the short last batch leaves out {left_out}. To keep it, pass {remedy}.")
    if skip := report["skip"]:
        left_out = f"{'' if skip['exact'] else 'up to '}{counted(skip['steps'], 'step')}"
        lines.append(f"skip leaves out {left_out}, with {counted(skip['rows'], 'row')}. To keep them, take skip out.")
    return lines


def _held(last: dict[str, Any]) -> str:
    names = [f"{one['source']} {one['document']}".lstrip() for one in last["listed"]]
    if len(names) < last["documents"]:
        names.append("...")
    return f", with text of {counted(last['documents'], 'document')} ({', '.join(names)})"
