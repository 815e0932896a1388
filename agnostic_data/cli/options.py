"""The options that several commands share, the pipeline that they describe, and the output that they ask for."""

import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

from agnostic_data.api.batches import Batches, pipeline_of
from agnostic_data.api.corpus import Corpus, documents_of
from agnostic_data.api.layouts import info_of
from agnostic_data.api.stream import eras_of
from agnostic_data.cli.advice import as_settings, respelled
from agnostic_data.config.checking import Checker
from agnostic_data.config.parsing import Section, parse_text
from agnostic_data.config.pipeline import Pipeline, load_pipeline
from agnostic_data.errors import DataError
from agnostic_data.inspect.as_json import print_json
from agnostic_data.inspect.report import Extent, Report
from agnostic_data.inspect.terminal import Terminal
from agnostic_data.order.stream import Eras
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import absolute
from agnostic_data.store.documents import Documents
from agnostic_data.store.manifest import MANIFEST

TOKENIZER_HELP = 'The tokenizer: a hub name, a folder, a file, "bytes", or "none" for records that hold ids.'

Target = Annotated[str, Argument(help="A YAML or JSON config, a store, or data to read with --tokenizer.")]
TokenizerName = Annotated[str | None, Option("--tokenizer", help=TOKENIZER_HELP)]
Schema = Annotated[
    str | None, Option(help="Which fields to read and learn, such as chat or '{kind: pair, prompt: q, response: a}'.")
]
Limit = Annotated[int | None, Option(min=1, help="Read only this many records.")]
Filter = Annotated[
    list[str] | None,
    Option(
        "--filter",
        metavar="CONDITION",
        help="Keep the records that pass, as in 'score >= 3' or 'lang in [en, de]'. Repeat it for more.",
    ),
]
CacheDir = Annotated[
    str | None, Option(help="The cache's folder. By default $AGNOSTIC_DATA_CACHE, or ~/.cache/agnostic-data.")
]
ConfigSplit = Annotated[str, Option("--split", help="Which of a config's splits to show.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set any key that a config takes, such as encoding=cp1252. A dot reaches into a section.",
    ),
]
MinLength = Annotated[int | None, Option(min=0, help="Drop documents with fewer tokens than this.")]
MaxLength = Annotated[int | None, Option(min=0, help="Drop documents with more tokens than this.")]
Unique = Annotated[bool, Option("--unique", help="Keep only the first of equal documents.")]
AsStream = Annotated[bool, Option("--stream", help="Tokenize only as much of the data as is needed.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

_CONDITION = re.compile(r"\s*([^<>=!]+?)(\s*(?:[<>=!]=|[<>=])|\s+(?:not\s+)?in\b(?=\s*\[))\s*([^<>=\s].*)")


def filters_setting(conditions: list[str] | None) -> list[Any] | None:
    """The `filters` that these --filter options stand for. A value is read as in a config.

    >>> filters_setting(["score>=3", "meta.lang not in [en, de]"])
    [['score', '>=', 3], ['meta.lang', 'not in', ['en', 'de']]]
    """
    filters = []
    for condition in conditions or ():
        if not (found := _CONDITION.fullmatch(condition)) or re.search(r"\s(and|or)\s.*([<>=]|\sin\s)", found[3], re.I):
            raise DataError(
                f"--filter {condition!r}: write a field, an operator and a value, as in 'score >= 3' or "
                "'lang in [en, de]'. Give each condition its own --filter."
            )
        field, operator, value = found.groups()
        filters.append([field, " ".join(operator.split()), parse_text("--filter", f"value: {value}")["value"]])
    return filters or None


def view_settings(min_length: int | None, max_length: int | None, unique: bool) -> list[str]:
    """These options, as --set would take them."""
    given = {"select.min_length": min_length, "select.max_length": max_length, "unique": unique or None}
    return [f"{key}={value}" for key, value in given.items() if value is not None]


def pipeline_from_options(options: dict[str, Any], schema: str | None, settings: list[str] | None) -> Pipeline:
    """Write the options as a YAML config, so that they are checked as a config's keys are."""
    if options.get("filters") and any(setting.startswith("filters=") for setting in settings or ()):
        raise DataError("--filter and --set filters both say which records to keep. Keep one.")
    overridden = {setting.partition("=")[0] for setting in settings or ()}
    kept = {key: value for key, value in options.items() if value is not None and key not in overridden}
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in kept.items()]
    if schema:
        lines.append(f"schema: {schema}")
    inner_lines: list[str] = []
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals:
            raise DataError(f"--set {setting}: write a key and its value, as in --set encoding=cp1252.")
        if key == "delimiter":  # Quoted, since "|", "," and a tab all mean something to YAML.
            value = json.dumps(value)
        (inner_lines if "." in key else lines).append(f"{key}: {value}")
    name = "the options"
    config = parse_text(name, "\n".join(lines))
    for line in inner_lines:
        for path, value in parse_text(name, line).items():
            *outer, key = str(path).split(".")
            functools.reduce(_section_in, outer, config).add(key, value, 1)
    return Pipeline(name, Checker("", os.getcwd()).config(config))


def _section_in(config: Section, name: str) -> Section:
    """The section that a key such as `layout.eos` is in. It is made if it is absent, or was given in its short form."""
    if not isinstance(short := config.get(name), Section):
        if name == "select" and short is not None:
            raise DataError("select has both indices and conditions. Keep one kind.")
        config.add(name, Section(1), 1)
        if short is not None and name != "stream":
            config[name].add("path" if name == "corpus" else "kind", short, 1)
    return config[name]


def is_config(target: str, tokenizer: str | None) -> bool:
    """Whether a command reads its target as a config."""
    return tokenizer is None and target.lower().endswith((".yaml", ".yml", ".json"))


def tokenizer_setting(name: str | None) -> str | None:
    return None if name == "none" else name


class Inspected:
    """What `inspect` or `stats` looks at: a config, a store or data.

    Args:
        arguments: The command's, by name.
        sections: Those that complete a config when the target is a store or data.
        sets_sections: Whether the user passed an option for them, which a config would set itself.
    """

    def __init__(self, arguments: Mapping[str, Any], sections: dict[str, Any], sets_sections: bool = False) -> None:
        target, tokenizer, schema = arguments["target"], arguments["tokenizer"], arguments["schema"]
        views = view_settings(arguments["min_length"], arguments["max_length"], arguments["unique"])
        settings = [*(arguments["settings"] or ()), *views]
        given = {key: arguments[key] or None for key in ("limit", "filters", "stream", "cache_dir")}
        given["filters"] = filters_setting(given["filters"])
        self._as_json, self._in_config = arguments["as_json"], is_config(target, tokenizer)
        if self._in_config:
            if schema or settings or sets_sections or any(value is not None for value in given.values()):
                raise DataError(
                    f"{target} is read as a config, so put these options in it. For data, pass --tokenizer."
                )
            self.config = load_pipeline(target)
            return
        if tokenizer is not None:
            data = {"source": target, "tokenizer": tokenizer_setting(tokenizer)}
        elif target.endswith((".bin", ".idx", ".npy")) or Folder(absolute(target)).size(MANIFEST) is not None:
            data = {"corpus": target}
        else:
            raise DataError(f"{target}: this is no config and no store. To read it as data, pass --tokenizer.")
        self.config = pipeline_from_options(data | sections | given, schema, settings)

    def data(self, source: dict[str, Any], split: str) -> Documents | Eras:
        data = self.config.data(source, split)
        info_of(data)  # It refuses the empty corpus that `unseen` may give.
        return documents_of(data) if isinstance(data, Corpus) else eras_of(data)

    def batches(self, split: str) -> Batches:
        """Their streams build no era before a step needs it."""
        batches = self.config.batches(split)
        for source in pipeline_of(batches).rows.sources:
            source.builds_ahead = False
        return batches

    def respell(self, message: object) -> str:
        return respelled(message, self._in_config)

    def print(self, report: Report, extent: Extent) -> None:
        if self._as_json:
            print_json(report, extent.max_display)
        else:
            Terminal(extent, as_settings=functools.partial(as_settings, in_config=self._in_config)).print(report)
