"""Load a config file."""

import os

from agnostic_data.batches.batches import Batches
from agnostic_data.config.checking import Checker
from agnostic_data.config.parsing import parse
from agnostic_data.config.pipeline import Pipeline
from agnostic_data.storage.locations import Location, check_location


def load_config(path: Location) -> "Config":
    """Load a YAML or JSON file that describes a whole pipeline, from the source to the batches.

    The keys have the names of the Python arguments, and docs/config.md lists them. An unknown key or a value
    of the wrong type raises a `DataError` that gives its line. No data is read yet, but if the config has a `map` of
    your own, its module is run.

    Args:
        path: The config's file on the local disk. Paths inside the config are relative to this file's folder.

    Returns:
        A `Config`, whose `build` method gives the batches.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.txt").write_text("to be or not to be")
    ...     _ = pathlib.Path(folder, "a.yaml").write_text(
    ...         "{source: a.txt, tokenizer: bytes, layout: {kind: pack, length: 32}, batches: {batch_size: 1}}"
    ...     )
    ...     load_config(f"{folder}/a.yaml").build()[0]["input_ids"].shape
    (1, 32)
    """
    return Config(load_pipeline(path))


def load_pipeline(path: Location) -> Pipeline:
    """Load a config as a `Pipeline`. The command line uses this, since it also needs the corpora."""
    name = os.path.expanduser(check_location("path", path))
    folder = os.path.dirname(os.path.abspath(name))
    return Pipeline(name, Checker(name, folder).config(parse(name)))


class Config:
    """A checked config file. Get one from `load_config`, and call `build` for the batches of each split."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __repr__(self) -> str:
        return f"Config({self._pipeline.name!r}, {self._pipeline.shown_settings()})"

    def build(self, split: str = "train", *, source: str | None = None) -> Batches:
        """Tokenize or open the data, lay it out, and return its batches.

        Args:
            split: "train", "validation", or another name under the config's `splits`. Every split except "train"
                goes once through its rows, in order, and scores each token once. The `layout` and `batches` of the
                config's `validation` section can change that. A record that is both trained on and held out is refused.
            source: The name of one source of a mixture, to get only that source's rows. Use it to measure
                a loss for each source.
        """
        return self._pipeline.batches(split, source)
