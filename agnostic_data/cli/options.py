"""The options that several commands share, and the pipeline that they describe."""

import json
import os
from typing import Annotated, Any

from typer import Argument, Option

from agnostic_data.config.checking import Checker
from agnostic_data.config.loading import Config, load_config
from agnostic_data.config.parsing import parse_text
from agnostic_data.corpus.manifest import MANIFEST
from agnostic_data.errors import DataError
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import absolute

Target = Annotated[str, Argument(help="A YAML or JSON config, a store, or data to read with --tokenizer.")]
TokenizerName = Annotated[str | None, Option("--tokenizer", help='A hub name, a folder, a file, "bytes" or "none".')]
Schema = Annotated[str | None, Option(help="As in a config: chat, or '{kind: pair, prompt: q, response: a}'.")]
Limit = Annotated[int | None, Option(min=1, help="Read only the first records.")]
CacheDir = Annotated[str | None, Option(help="By default $AGNOSTIC_DATA_CACHE, or ~/.cache/agnostic-data.")]
ConfigSplit = Annotated[str, Option("--split", help="Which of a config's splits.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any other key of a config, such as encoding=cp1252 or on_error=skip."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def config_from_options(plain: dict[str, Any], schema: str | None, settings: list[str] | None) -> Config:
    """Options are a config of their own, so that they are checked in the same way."""
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in plain.items() if value is not None]
    for setting in [*([f"schema={schema}"] if schema else []), *(settings or ())]:
        key, equals, value = setting.partition("=")
        if not equals:
            raise DataError(f"--set {setting}: write a key and its value, as in --set encoding=cp1252.")
        lines.append(f"{key}: {json.dumps(value) if key == 'delimiter' else value}")
    name = "the options"
    return Config(name, Checker("", os.getcwd()).config(parse_text(name, "\n".join(lines))))


def tokenizer_setting(name: str | None) -> str | None:
    return None if name == "none" else name


def config_for(
    target: str, tokenizer: str | None, plain: dict[str, Any], usual: dict[str, Any], schema: Any, settings: Any
) -> Config:
    """`plain` holds the options that were given. `usual` is what data needs besides, to be a whole config."""
    if tokenizer is not None:
        data = {"source": target, "tokenizer": tokenizer_setting(tokenizer)}
    elif target.lower().endswith((".yaml", ".yml", ".json")):
        if schema or settings or any(value is not None for value in plain.values()):
            raise DataError(f"{target} is read as a config, so put these options in it. For data, pass --tokenizer.")
        return load_config(target)
    elif target.endswith((".bin", ".idx", ".npy")) or Folder(absolute(target)).size(MANIFEST) is not None:
        data = {"corpus": target}
    else:
        raise DataError(f"{target}: this is no config and no store. To read it as data, pass --tokenizer.")
    own = {setting.partition("=")[0] for setting in settings or ()}
    given = {key: value for key, value in (data | plain | usual).items() if key not in own}
    return config_from_options(given, schema, settings)
